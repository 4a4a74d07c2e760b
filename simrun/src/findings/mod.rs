//! The options about findings: the report, the user's suppressions, and the forms that CI systems read.

pub mod annotations;
mod baseline;
mod export;
mod repository;
mod sarif;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use simrun_events::findings::{Finding, Process, Report, SUPPRESS_VARIABLE, Suppressions};
use simrun_sys::process::Status;

pub use self::export::{ExportOptions, RunExports};
use crate::environment::Variables;
use crate::text;

#[derive(clap::Args)]
pub struct SuppressOption {
    /// Pass over the findings that this file lists
    #[arg(long, value_name = "FILE")]
    pub suppress: Option<PathBuf>,
}

/// Suppressions that have been checked, in a file that every process of a run can read.
pub struct SuppressionFile {
    pub path: PathBuf,
    /// Holds them if they came through a pipe, which can be read only once.
    pub in_memory: Option<File>,
    text: String,
}

impl SuppressOption {
    /// The option's file, for a command that judges programs. The user's shell does not change a verdict.
    pub fn open(&self, variables: &mut Variables) -> Result<Option<SuppressionFile>> {
        if self.suppress.is_none()
            && inherited_suppressions().is_some()
            && !variables.contains_key(SUPPRESS_VARIABLE)
        {
            text::warn(format_args!(
                "this command ignores {SUPPRESS_VARIABLE}; give it --suppress instead"
            ));
        }
        self.suppress.as_deref().map(|path| SuppressionFile::open(path, variables)).transpose()
    }
}

pub fn inherited_suppressions() -> Option<PathBuf> {
    std::env::var_os(SUPPRESS_VARIABLE).filter(|path| !path.is_empty()).map(Into::into)
}

impl SuppressionFile {
    /// Checks a file, and names it in `variables`.
    pub fn open(path: &Path, variables: &mut Variables) -> Result<Self> {
        let text = Suppressions::read(path).map_err(|cause| anyhow!(cause))?;
        Suppressions::from_text(path, &text).map_err(|cause| anyhow!(cause))?;
        let file = match path.canonicalize().ok().filter(|real| real.is_file()) {
            Some(path) => Self { path, in_memory: None, text },
            None => {
                let mut file =
                    File::from(simrun_sys::memory_file(c"simrun-suppressions", text.len())?);
                file.write_all(text.as_bytes())?;
                Self {
                    path: simrun_sys::process::descriptor_path(file.as_raw_fd())?,
                    in_memory: Some(file),
                    text,
                }
            }
        };
        variables.insert(SUPPRESS_VARIABLE.into(), file.path.clone().into());
        Ok(file)
    }
}

/// A finding's kind and place.
pub fn describe(finding: &Finding) -> String {
    let name = finding.file.as_deref().map(simrun_events::file_name);
    match name.zip(finding.line) {
        Some((name, line)) => format!("{} at {name}:{line}", finding.kind),
        None => finding.kind.to_string(),
    }
}

/// A finding's words without its source lines, for a tool that shows them beside the source.
fn summary(finding: &Finding) -> String {
    let notes = finding.notes.iter().map(|note| format!("\nnote: {note}"));
    let help = finding.help.iter().map(|help| format!("\nhelp: {help}"));
    [finding.message.clone()].into_iter().chain(notes).chain(help).collect()
}

/// Enters this process in the report, which starts afresh unless it is that of the same run. The report
/// exists from here on, however the program ends. Returns its whole path.
pub fn begin_report(path: &Path) -> Result<PathBuf> {
    let start_time = |pid| Status::of(pid).filter(|it| !it.is_zombie).map(|it| it.started);
    let pid = std::process::id();
    let this = Process { pid, started: start_time(pid), rank: simrun_events::rank() };
    let is_running = |it: &Process| it.started.is_some() && start_time(it.pid) == it.started;
    let is_same_run = |report: &Report| report.processes.iter().any(is_running);
    let join = |old: io::Result<Report>| {
        let mut report = old.ok().filter(is_same_run).unwrap_or_default();
        report.processes.push(this);
        Ok(report)
    };
    let remove_if_empty = |_: &io::Error| {
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            _ = fs::remove_file(path);
        }
    };
    (Report::update(path, join).inspect_err(remove_if_empty).and_then(|()| path.canonicalize()))
        .with_context(|| cannot_write(path))
}

/// Adds what only the supervisor knows. A process adds its own kernels when it exits, but not if it is
/// killed or leaves by `_exit` or `exec`.
pub fn end_report(path: &Path, kernels: u64, is_complete: bool) -> Result<()> {
    let amend = |old: io::Result<Report>| {
        let mut report = old?;
        report.kernels = report.kernels.max(kernels);
        report.complete &= is_complete;
        Ok(report)
    };
    Report::update(path, amend).with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report {}", path.display())
}
