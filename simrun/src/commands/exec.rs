//! `simrun exec` and `simrun profile`. The program's streams and signals are its own, and so is its exit
//! status unless something was wrong.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow, ensure};
use simrun_events::findings::{EXIT_STATUS, REPORT_VARIABLE, STOP_VARIABLE, SUPPRESS_VARIABLE};
use simrun_events::tally::{Count, Tally};

use crate::environment::{self, DeviceOptions, Variables};
use crate::findings::{self, ExportOptions, RunExports, SuppressOption, SuppressionFile};
use crate::process::{self, Ending, Finisher};
use crate::profile::{Observer, ViewOptions};
use crate::run::{Outcome, RACES_NEED_GPU, Run};
use crate::runtime::Runtime;
use crate::{BAD_INPUT, outputs, text};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    devices: DeviceOptions,
    /// Write the findings, and the mappings left at exit, to this file as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    exports: ExportOptions,
    #[command(flatten)]
    suppress: SuppressOption,
    /// End each process at its first finding, and break there if it runs under a debugger
    #[arg(long)]
    stop_at_finding: bool,
    #[command(flatten)]
    views: ViewOptions,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: &Options, prints_profile: bool) -> Result<ExitCode> {
    let mut variables = options.devices.variables(&Runtime::unpack()?)?;
    variables.extend(options.stop_at_finding.then(|| (STOP_VARIABLE.into(), "1".into())));
    let inherited = findings::inherited_suppressions().filter(|_| {
        options.suppress.suppress.is_none() && !variables.contains_key(SUPPRESS_VARIABLE)
    });
    let suppressions = options.suppress.suppress.as_ref().or(inherited.as_ref());
    let suppressions =
        suppressions.map(|path| SuppressionFile::open(path, &mut variables)).transpose()?;
    let report = options.report.as_deref().map(outputs::for_this_rank);
    options.check_outputs(report.as_deref(), &variables)?;
    let exports = options.exports.open(suppressions.as_ref())?;
    let report = report.as_deref().map(findings::begin_report).transpose()?;
    variables.extend(report.iter().map(|path| (REPORT_VARIABLE.into(), path.into())));
    let exports = match process::is_debugged() && !exports.has_files() {
        true => None,
        false => RunExports::new(exports, report.as_deref(), &mut variables)?,
    };
    let observer = Observer::new(&options.views, prints_profile, &mut variables)?;

    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    if observer.is_none() && exports.is_none() && process::is_debugged() {
        if let Some(file) = suppressions.as_ref().and_then(|it| it.in_memory.as_ref()) {
            rustix::io::fcntl_setfd(file, rustix::io::FdFlags::empty())?;
        }
        return Ok(process::replace_with(command.envs(variables)));
    }
    let run = Run::new(command, &variables)?;
    let tally = run.tally();
    let files = Files { report, observer, exports };
    let write = |files: Files| files.write(&tally, &options.command);
    let (files, finisher) = if files.are_wanted() {
        let finish = |files| write(files).unwrap_or_else(|error| text::report_error(&error));
        // SAFETY: this command has started no thread.
        let (files, finisher) = unsafe { Finisher::start(files, prints_profile, finish) }?;
        (files, Some(finisher))
    } else {
        (files, None)
    };
    let outcome = match run.supervise(prints_profile)? {
        Ok(outcome) => outcome,
        Err(not_started) => return Ok(not_started.report()),
    };
    let written = write(files);
    drop(finisher);
    if let Some(path) = inherited.filter(|_| outcome.has(Count::Suppressed)) {
        text::warn(format_args!(
            "findings were passed over, since {SUPPRESS_VARIABLE} names {}",
            path.display()
        ));
    }
    let device_was_used = || if prints_profile { outcome.ensure_device_was_used() } else { Ok(()) };
    let checked = || {
        written
            .and_then(|()| device_was_used())
            .and_then(|()| options.ensure_faults_fired(&variables, &outcome))
    };
    Ok(conclude(&outcome, checked))
}

/// What is written when the program has ended, or when we are killed.
struct Files {
    report: Option<PathBuf>,
    observer: Option<Observer>,
    exports: Option<RunExports>,
}

impl Files {
    fn are_wanted(&self) -> bool {
        self.report.is_some() || self.observer.is_some() || self.exports.is_some()
    }

    fn write(self, tally: &Tally, command: &[OsString]) -> Result<()> {
        let (kernels, is_complete) = (tally.get(Count::Kernels), !tally.any(Count::LostRecords));
        // One that cannot be written does not cost the others.
        let ended =
            self.report.map_or(Ok(()), |it| findings::end_report(&it, kernels, is_complete));
        let shown = self.observer.map_or(Ok(()), |observer| observer.show(command));
        ended.and(shown).and(self.exports.map_or(Ok(()), |exports| exports.write(tally)))
    }
}

/// The exit status of a command that has run a program in its own place. `check` finds what else the
/// command has to complain of, which gives status 2.
pub fn conclude(outcome: &Outcome, check: impl FnOnce() -> Result<()>) -> ExitCode {
    let ending = outcome.finished.ending;
    let has_findings = outcome.has(Count::Findings);
    if outcome.has(Count::CheckedCpuKernels) && simrun_events::rank().is_none_or(|rank| rank == 0) {
        text::note(RACES_NEED_GPU);
    }
    let complaint = match outcome.obstacle() {
        Some(obstacle) => Some(anyhow!("{obstacle}")),
        None if outcome.needs_checks
            && ending == Ending::Exited(0)
            && !outcome.has(Count::Kernels) =>
        {
            Some(anyhow!(
                "--check was given, but no kernel ran on a virtual device, so nothing was checked"
            ))
        }
        None => check().err(),
    };
    // The runtime has said why it stopped, and nothing has come between it and us.
    let is_said = outcome.has(Count::DeviceFailures) && ending == Ending::Exited(BAD_INPUT.into());
    complaint.iter().filter(|_| !is_said).for_each(text::report_error);
    match ending {
        // A shell ends its loop on Ctrl-C only if it sees its child die of that.
        Ending::Interrupted(_) => process::end_like(ending),
        _ if has_findings => {
            if ending != Ending::Exited(EXIT_STATUS) {
                text::report_error(&anyhow!(
                    "the run had a finding, so its status is {EXIT_STATUS} (the program ended with: {ending})"
                ));
            }
            ExitCode::from(EXIT_STATUS as u8)
        }
        Ending::Exited(_) if complaint.is_some() => ExitCode::from(BAD_INPUT),
        _ if outcome.has(Count::DeviceFailures) => ExitCode::from(BAD_INPUT),
        Ending::Exited(0) if outcome.has(Count::Panics) => ExitCode::FAILURE,
        _ => process::end_like(ending),
    }
}

impl Options {
    fn check_outputs(&self, report: Option<&Path>, variables: &Variables) -> Result<()> {
        let inherited = || environment::value_of(variables, REPORT_VARIABLE).map(PathBuf::from);
        let mut files = [self.views.files(), self.exports.files()].concat();
        // An inherited report is its owner's business, unless other output is to go to the same file.
        let report =
            report.map(Path::to_owned).or_else(|| inherited().filter(|_| !files.is_empty()));
        files.extend(report.map(|path| (outputs::REPORT, path)));
        let given =
            self.suppress.suppress.as_deref().into_iter().chain(self.devices.scenario_path());
        outputs::check(&files, &self.command.iter().map(Path::new).chain(given).collect::<Vec<_>>())
    }

    fn ensure_faults_fired(&self, variables: &Variables, outcome: &Outcome) -> Result<()> {
        let mut unfired = self.devices.unfired_faults(variables, |at| outcome.has_fired(at))?;
        // One rank of many knows only about its own faults. Any other may have struck another rank.
        if let Some(rank) = simrun_events::rank() {
            let of_any_rank: Vec<_> =
                unfired.extract_if(.., |fault| fault.rank.is_none()).collect();
            if !of_any_rank.is_empty() {
                text::warn(format_args!(
                    "in rank {rank}, {}",
                    environment::describe_unfired(&of_any_rank)
                ));
            }
            unfired.retain(|fault| fault.rank == Some(rank));
        }
        ensure!(unfired.is_empty(), environment::describe_unfired(&unfired));
        Ok(())
    }
}
