//! `--trace`, `--html` and the profile: asking the runtime for timed events, and showing them after.

mod activity;
mod chrome;
mod page;
mod process;
mod summary;
mod tracks;
mod waste;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use simrun_events::EventFile;
use simrun_events::findings::{REPORT_VARIABLE, Report};
use simrun_scenario::config::Config;
use tempfile::TempDir;

use self::page::Finding;
use self::process::Process;
use self::summary::Profile;
use crate::environment::{self, Variables, value_of};
use crate::observed::Observed;
use crate::outputs::{self, Output};

#[derive(clap::Args)]
pub struct ViewOptions {
    /// Write a trace for Perfetto, in Chrome's JSON format
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write one page with the timeline, memory use, profile and findings
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl ViewOptions {
    /// The files that this process is to write.
    pub fn files(&self) -> Vec<(outputs::Format, PathBuf)> {
        let asked = [(outputs::TRACE, &self.trace), (outputs::PAGE, &self.html)];
        asked
            .into_iter()
            .filter_map(|(format, path)| Some((format, outputs::for_this_rank(path.as_ref()?))))
            .collect()
    }
}

/// A run that is being recorded.
pub struct Observer {
    trace: Option<Output>,
    page: Option<Output>,
    prints_profile: bool,
    sim: Config,
    /// Where the findings will be, if there is a page.
    report: PathBuf,
    folder: TempDir,
    /// The folder in which someone else, such as a scenario that runs us, expects the events.
    other_folder: Option<PathBuf>,
    start: u64,
}

impl Observer {
    /// Adds what the runtime needs to `variables`, unless there is nothing to show.
    pub fn new(
        options: &ViewOptions,
        prints_profile: bool,
        variables: &mut Variables,
    ) -> Result<Option<Self>> {
        if options.trace.is_none() && options.html.is_none() && !prints_profile {
            return Ok(None);
        }
        let [trace, page] = [&options.trace, &options.html]
            .map(|path| path.as_deref().map(Output::claim).transpose());
        let (trace, page, folder) = (trace?, page?, crate::process::scratch_folder()?);
        // Hashing every copy is the one thing that costs much, and only wasted work needs it.
        let digests = if prints_profile || page.is_some() { "1" } else { "0" };
        let other_folder = value_of(variables, simrun_events::VARIABLE).map(PathBuf::from);
        variables.insert(simrun_events::VARIABLE.into(), folder.path().into());
        variables.insert(simrun_events::TIMING_VARIABLE.into(), "1".into());
        variables.insert(simrun_events::DIGESTS_VARIABLE.into(), digests.into());
        let sim = environment::sim_of(variables)?;
        let asked = value_of(variables, REPORT_VARIABLE).map(PathBuf::from);
        let report = asked.unwrap_or_else(|| folder.path().join("report.json"));
        if page.is_some() {
            variables.insert(REPORT_VARIABLE.into(), report.clone().into());
        }
        Ok(Some(Self {
            trace,
            page,
            prints_profile,
            sim,
            report,
            folder,
            other_folder,
            start: simrun_events::now(),
        }))
    }

    /// Shows the run of `command`, which has just ended.
    pub fn show(self, command: &[OsString]) -> Result<()> {
        let period = [self.start, simrun_events::now()];
        let observed = Observed::read(self.folder.path())?;
        let processes = Process::read_all(&observed.0, period)?;
        // One that cannot be written does not cost the others.
        let mut outcome = self.pass_events_on();
        if let Some(trace) = &self.trace {
            outcome = outcome.and(trace.write(|out| chrome::write_trace(&processes, out)));
        }
        if !self.prints_profile && self.page.is_none() {
            return outcome;
        }
        let profile = Profile::of(&processes, &self.sim);
        if let Some(page) = &self.page {
            let findings = self.findings()?;
            let command = command.join(" ".as_ref());
            let command = command.to_string_lossy();
            outcome = outcome.and(
                page.write(|out| page::write_page(&command, &processes, &profile, &findings, out)),
            );
        }
        if self.prints_profile {
            // In one piece, since other ranks print theirs too.
            io::stdout().write_all(format!("\n{profile}").as_bytes())?;
        }
        outcome
    }

    fn pass_events_on(&self) -> Result<()> {
        let Some(other) = &self.other_folder else { return Ok(()) };
        let copy = || {
            std::fs::create_dir_all(other)?;
            EventFile::paths_in(self.folder.path())?.iter().try_for_each(|path| {
                std::fs::copy(path, other.join(path.file_name().unwrap_or_default())).map(drop)
            })
        };
        copy().with_context(|| format!("cannot write events to {}", other.display()))
    }

    fn findings(&self) -> Result<Vec<Finding>> {
        let report = Report::read_or_empty(&self.report)
            .with_context(|| format!("cannot read {}", self.report.display()))?;
        let for_page = |found: simrun_events::findings::Finding| Finding {
            title: format!("{}: {}", found.kind, found.message),
            text: found.rendered,
        };
        Ok(report.findings.into_iter().map(for_page).collect())
    }
}
