//! Building and running one test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use simrun_events::findings::Report;
use simrun_events::tally::Count;

use super::outcome::{Kind, Outcome};
use super::{Options, openmp_vv};
use crate::builder::{self, Builder, Job, Source};
use crate::environment::{self, OFFLOAD_VARIABLE, Variables};
use crate::findings::SuppressionFile;
use crate::process;
use crate::run::{Run, Verdict};
use crate::runtime::Runtime;

pub struct Runner<'a> {
    options: &'a Options,
    builder: Builder<'a>,
    pub variables: Variables,
    fault_count: usize,
    pub suppressions: Option<SuppressionFile>,
    /// The deepest folder that holds every test. Below it, no two have the same path.
    common_folder: PathBuf,
}

impl<'a> Runner<'a> {
    pub fn new(options: &'a Options, tests: &[Source], runtime: &'a Runtime) -> Result<Self> {
        let mut variables = options.devices.variables(runtime)?;
        // A test that fell back to the host would pass without testing anything.
        variables.entry(OFFLOAD_VARIABLE.into()).or_insert("mandatory".into());
        let suppressions = options.suppress.open(&mut variables)?;
        let fault_count = environment::sim_of(&variables)?.faults.len();
        let paths = tests.iter().map(real_path).collect::<Result<Vec<_>>>()?;
        let common_folder = paths
            .iter()
            .take(1)
            .flat_map(|first| first.ancestors().skip(1))
            .find(|folder| paths.iter().all(|path| path.starts_with(folder)))
            .unwrap_or(Path::new("/"))
            .to_owned();
        Ok(Self {
            options,
            builder: Builder::new(runtime)?,
            variables,
            fault_count,
            suppressions,
            common_folder,
        })
    }

    /// Whatever the test does is in the outcome. An error means that no test can run.
    pub fn run(&self, test: &Source) -> Result<Outcome> {
        let start = Instant::now();
        let outcome = |kind, reason, last_step| Outcome {
            kind,
            reason,
            last_step,
            time: start.elapsed(),
            is_host_only: false,
            is_checked_on_cpu: false,
            fired: Vec::new(),
            report: Report::default(),
            was_stopped: false,
        };
        let path = real_path(test)?;
        let scratch = process::scratch_folder()?;
        let output = self.output_folder(&path, scratch.path())?;
        let build = self.builder.build(&Job {
            source: test,
            flags: self.options.flags_after(&openmp_vv::flags(&path)),
            base: Path::new("."),
            output: &output,
            scratch: scratch.path(),
            timeout: self.options.compile_timeout.unwrap_or(builder::DEFAULT_TIMEOUT),
        })?;
        if !build.succeeded() {
            return Ok(outcome(
                Kind::of_failed_build(build.ending),
                build.ending.to_string(),
                build,
            ));
        }
        let executable = output.join(builder::EXECUTABLE);
        if let Err(cause) = rustix::fs::access(&executable, rustix::fs::Access::EXEC_OK) {
            let reason =
                format!("cannot run ./{}: {}", builder::EXECUTABLE, std::io::Error::from(cause));
            return Ok(outcome(Kind::CompileError, reason, build));
        }
        let mut command = Command::new(executable);
        command.current_dir(&output).env("TMPDIR", scratch.path());
        let mut variables = self.variables.clone();
        variables
            .extend(openmp_vv::variables(&path).into_iter().map(|(name, it)| (name, it.into())));
        let limit = self.options.timeout.unwrap_or(process::DEFAULT_TIMEOUT);
        let run = Run::new(command, &variables)?
            .not_requiring_offload()
            .capture(limit, Default::default())?;
        let by_status = Kind::of_run(run.verdict());
        let (kind, reason) = match (run.verdict(), openmp_vv::printed_verdict(&run.finished)) {
            (Verdict::Findings, _) => (by_status, run.describe_findings()),
            (Verdict::Untested(obstacle), _) => (by_status, obstacle.to_string()),
            (Verdict::Passed | Verdict::Failed(_), Some(kind)) if kind != by_status => {
                (kind, format!("it says that it {}", kind.past_tense()))
            }
            _ => (by_status, run.finished.ending.to_string()),
        };
        let is_host_only = kind == Kind::Passed && !run.has(Count::DeviceUsers);
        let fired = (0..self.fault_count).filter(|at| run.has_fired(*at)).collect();
        let is_checked_on_cpu = run.has(Count::CheckedCpuKernels);
        Ok(Outcome {
            is_host_only,
            is_checked_on_cpu,
            fired,
            was_stopped: kind == Kind::Finding && run.has(Count::Stops),
            report: run.report,
            ..outcome(kind, reason, run.finished)
        })
    }

    fn output_folder(&self, test: &Path, scratch: &Path) -> Result<PathBuf> {
        let folder = match &self.options.keep {
            Some(keep) => std::path::absolute(keep)?.join(test.strip_prefix(&self.common_folder)?),
            None => scratch.join("test"),
        };
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        // An earlier run's executable must not stand in for one that this build fails to write.
        _ = fs::remove_file(folder.join(builder::EXECUTABLE));
        Ok(folder)
    }
}

fn real_path(test: &Source) -> Result<PathBuf> {
    test.path().canonicalize().with_context(|| format!("cannot read {}", test.path().display()))
}
