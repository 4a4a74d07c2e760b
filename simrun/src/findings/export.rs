//! Handing a command's findings to other tools, once its programs have ended.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use simrun_events::findings::{REPORT_VARIABLE, Report};
use simrun_events::tally::{Count, Tally};
use tempfile::TempDir;

use super::baseline::Baseline;
use super::{SuppressionFile, annotations, sarif};
use crate::environment::{self, Variables};
use crate::outputs::{self, Format, Output};
use crate::{process, text};

#[derive(clap::Args)]
pub struct ExportOptions {
    /// Write the findings to this file as SARIF 2.1.0
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    /// Add a suppression for each finding to this file, for later use with --suppress
    #[arg(long, value_name = "FILE")]
    write_suppressions: Option<PathBuf>,
}

impl ExportOptions {
    /// The files that this process is to write.
    pub fn files(&self) -> Vec<(Format, PathBuf)> {
        let sarif = self.sarif.iter().map(|path| (outputs::SARIF, outputs::for_this_rank(path)));
        let baseline = self.write_suppressions.clone().map(|path| (outputs::SUPPRESSIONS, path));
        sarif.chain(baseline).collect()
    }

    /// Opens the files, for runs that have the suppressions `applied`.
    pub fn open(&self, applied: Option<&SuppressionFile>) -> Result<Exports> {
        let baseline = self.write_suppressions.as_deref().map(|path| Baseline::open(path, applied));
        let baseline = baseline.transpose()?;
        Ok(Exports { sarif: self.sarif.as_deref().map(Output::claim).transpose()?, baseline })
    }
}

/// Where the findings are to go.
pub struct Exports {
    sarif: Option<Output>,
    baseline: Option<Baseline>,
}

impl Exports {
    pub fn has_files(&self) -> bool {
        self.sarif.is_some() || self.baseline.is_some()
    }

    /// `was_stopped` says that the runtime has ended a program that had a finding.
    pub fn write(&self, report: &Report, was_stopped: bool) -> Result<()> {
        annotations::print(&report.findings);
        let write_sarif = |output: &Output| {
            output.write(|mut out| {
                serde_json::to_writer_pretty(&mut out, &sarif::log(report))?;
                writeln!(out).and_then(|()| out.flush())
            })
        };
        // One that cannot be written does not cost the other.
        let written = self.sarif.as_ref().map_or(Ok(()), write_sarif);
        let Some(baseline) = &self.baseline else { return written };
        baseline.add(report)?;
        if was_stopped {
            text::warn(
                "a program could not go on after its finding, and no suppression changes that: fix the mistake, then write the suppressions again",
            );
        } else if !report.complete {
            text::warn("the run's findings are not all known, so suppressions may be missing");
        }
        written
    }
}

/// The exports of a program that runs in our place, whose findings arrive in a report's file.
pub struct RunExports {
    exports: Exports,
    report: PathBuf,
    /// Holds that file, unless the user has asked for a report.
    _folder: Option<TempDir>,
    /// A report that someone else expects the findings in. It cannot serve as ours, since it may hold
    /// those of other runs.
    inherited: Option<PathBuf>,
}

impl RunExports {
    /// Names a report in `variables` if the run has none of its own. Returns none if nothing is wanted.
    pub fn new(
        exports: Exports,
        report: Option<&Path>,
        variables: &mut Variables,
    ) -> Result<Option<Self>> {
        if !exports.has_files() && !annotations::are_wanted() {
            return Ok(None);
        }
        if let Some(report) = report {
            let report = report.into();
            return Ok(Some(Self { exports, report, _folder: None, inherited: None }));
        }
        let folder = match process::scratch_folder() {
            // Nobody has asked for annotations, so they must not keep the program from running.
            Err(_) if !exports.has_files() => return Ok(None),
            folder => folder?,
        };
        let report = folder.path().join("report.json");
        let inherited = environment::value_of(variables, REPORT_VARIABLE).map(PathBuf::from);
        variables.insert(REPORT_VARIABLE.into(), report.clone().into());
        Ok(Some(Self { exports, report, _folder: Some(folder), inherited }))
    }

    pub fn write(self, tally: &Tally) -> Result<()> {
        let mut report =
            Report::read_or_empty(&self.report).context("cannot read the run's findings")?;
        // A process may have been killed between counting a finding and writing it, or may have a
        // report of its own.
        let lacks_findings = tally.any(Count::Findings) && report.findings.is_empty();
        report.complete &= !lacks_findings && !tally.any(Count::LostRecords);
        let was_stopped = tally.any(Count::Findings) && tally.any(Count::Stops);
        let written = self.exports.write(&report, was_stopped);
        let Some(path) = &self.inherited else { return written };
        let merge = |old: std::io::Result<Report>| {
            let mut old = old?;
            old.merge(report);
            Ok(old)
        };
        written.and(Report::update(path, merge).with_context(|| super::cannot_write(path)))
    }
}
