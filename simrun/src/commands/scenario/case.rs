//! One scenario, from its file to its verdict.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use simrun_scenario::config::{Recording, Schedule};
use simrun_scenario::{Code, Error, Output, Program, Scenario};

use super::build;
use super::judge::Verdict;
use crate::builder::Builder;
use crate::environment::DeviceOptions;
use crate::process::{self, Capture};
use crate::run::Run;
use crate::runtime::Runtime;

/// A scenario that has a program to run.
pub struct Case {
    pub path: PathBuf,
    pub scenario: Scenario,
    pub program: Program,
    /// What it replays.
    pub recording: Option<Recording>,
}

impl Case {
    pub fn load(path: PathBuf) -> Result<Self, Error> {
        let mut scenario = Scenario::load(&path)?;
        let program = scenario.program.take().ok_or_else(|| {
            let cause = "there is nothing to run: add a [program] with a `source` or a `command`";
            Error::of_file(&path, cause)
        })?;
        let recording = match &scenario.sim.schedule {
            Schedule::Replay(file) => Some(
                Recording::load(file.as_ref())
                    .map_err(|cause| Error::of_file(file.as_ref(), cause))?,
            ),
            Schedule::Free | Schedule::Varied => None,
        };
        Ok(Self { path, scenario, program, recording })
    }

    pub fn run(&self, runtime: &Runtime, builder: Option<&Builder>) -> Result<Verdict> {
        let Self { scenario, program, .. } = self;
        let scratch = process::scratch_folder()?;
        let directory =
            program.directory.iter().fold(scenario.folder.clone(), |base, it| base.join(it));
        let executable = match &program.code {
            Code::Source(source) => {
                let builder = builder.context("no compiler was chosen")?;
                build::executable(builder, source, &scenario.folder, scratch.path())?
            }
            Code::Command(path) if path.contains('/') => std::path::absolute(directory.join(path))?,
            Code::Command(name) => name.into(),
        };
        let mut command = Command::new(executable);
        command.args(&program.args).current_dir(directory);
        let run =
            Run::new(command, &DeviceOptions::default().variables_over(Some(scenario), runtime)?)?;
        let run = if self.needs_events() { run.with_events()? } else { run };
        let capture =
            |texts: &Output| Capture::watching(&[&*texts.contains, &texts.lacks].concat());
        let captures = [&scenario.expect.stdout, &scenario.expect.stderr].map(capture);
        let outcome = run.capture(program.timeout.unwrap_or(process::DEFAULT_TIMEOUT), captures)?;
        outcome.ensure_tested()?;
        Verdict::of(self, outcome)
    }

    fn needs_events(&self) -> bool {
        let Scenario { sim, expect, .. } = &self.scenario;
        self.recording.is_some()
            || !(sim.faults.is_empty() && expect.events.is_empty() && expect.order.is_empty())
    }
}
