//! `--write-suppressions`: rules for today's findings, so that only new ones fail a run.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use simrun_events::findings::{Finding, Report, Suppressions};

use super::SuppressionFile;
use super::repository::Repository;
use crate::text::{self, counted, printable};

/// A file of suppressions that is only ever added to. All ranks of a job share it.
pub struct Baseline {
    path: PathBuf,
    file: File,
    /// The text of the suppressions that the run has. Their findings are never reported, and yet the
    /// file must cover them to take their place.
    applied: String,
}

impl Baseline {
    /// Fails now, before the run, if the file cannot be written or holds anything but suppressions.
    pub fn open(path: &Path, applied: Option<&SuppressionFile>) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| cannot_write(path))?;
        let applied = applied.map(|file| file.text.clone()).unwrap_or_default();
        let baseline = Self { path: path.into(), file, applied };
        baseline
            .locked(|| baseline.read().map(drop))
            .with_context(|| format!("--write-suppressions cannot add to {}", path.display()))?;
        Ok(baseline)
    }

    /// Adds rules for the findings that the file does not cover yet.
    pub fn add(&self, report: &Report) -> Result<()> {
        let repository = Repository::of(&report.findings);
        let count = self.locked(|| {
            let (old, old_rules) = self.read()?;
            let mut rules: BTreeSet<_> = old.lines().map(Suppressions::rule_in).collect();
            let findings = report.findings.iter().chain(&report.repeats);
            let mut new: Vec<_> = findings
                .filter(|finding| !old_rules.cover(finding))
                .flat_map(|finding| lines_for(finding, &repository))
                .collect();
            new.sort();
            let lines = self.applied.lines().chain(new.iter().map(String::as_str));
            // A line that is blank or only a comment is never new.
            rules.insert("");
            let lines: Vec<_> =
                lines.filter(|line| rules.insert(Suppressions::rule_in(line))).collect();
            if !lines.is_empty() {
                let start = if old.is_empty() || old.ends_with('\n') { "" } else { "\n" };
                self.append(&format!("{start}{}\n", lines.join("\n")), old.len())?;
            }
            Ok(lines.len())
        });
        let count = count.with_context(|| cannot_write(&self.path))?;
        if count > 0 {
            let (added, path) = (counted(count, "suppression"), self.path.display());
            text::note(format_args!("added {added} to {path}; pass that file with --suppress"));
        }
        Ok(())
    }

    fn locked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // A file system without locks still appends each write whole.
        _ = self.file.lock();
        let outcome = work();
        _ = self.file.unlock();
        outcome
    }

    fn read(&self) -> Result<(String, Suppressions)> {
        // Something like a pipe has no length, and so is not read.
        let mut bytes = vec![0; self.file.metadata()?.len() as usize];
        self.file.read_exact_at(&mut bytes, 0)?;
        let text = String::from_utf8(bytes).ok().context("it is not a text file")?;
        let rules = Suppressions::from_text(&self.path, &text).map_err(|cause| anyhow!(cause))?;
        Ok((text, rules))
    }

    /// Half a rule could hide other findings, so a write that fails is taken back.
    fn append(&self, text: &str, old_len: usize) -> io::Result<()> {
        (&self.file).write_all(text.as_bytes()).inspect_err(|_| _ = self.file.set_len(old_len as _))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The narrowest rules that cover a finding, each with a comment that says what it is for.
fn lines_for(finding: &Finding, repository: &Repository) -> Vec<String> {
    let place = |file: &str, line| format!("{}:{line}", portable_suffix(file, repository));
    let variable = finding.variable.as_ref().and_then(|variable| variable.name.clone());
    let function = finding.stack.iter().find_map(|frame| frame.function.clone());
    let own = (finding.file.as_deref().zip(finding.line))
        .map(|(file, line)| place(file, line))
        // Without lines, the races on one variable in several functions cannot be told apart.
        .or(variable.clone().filter(|_| finding.is_within_kernel))
        .or(function)
        .or(variable)
        .unwrap_or("*".into());
    // A race is reported at whichever access comes second, which may be the other one in the next run.
    let other = finding.other.as_ref().map(|other| place(&other.file, other.line));
    let comment = printable(&finding.message).replace('\n', " ");
    let line = |name: String| format!("{}  # {comment}", Suppressions::rule(finding.kind, &name));
    [own].into_iter().chain(other).map(line).collect()
}

/// The longest end of a file's recorded path that is the same in every checkout. The recorded path may
/// lead through `..` or a link, and a rule must match it as it is.
fn portable_suffix(file: &str, repository: &Repository) -> String {
    let (path, file) = (repository.path_of(file), Path::new(file));
    let most = if path.is_relative() { usize::MAX } else { 1 };
    let shared = path.iter().rev().zip(file.iter().rev()).take_while(|(ours, its)| ours == its);
    let mut names: Vec<_> = file.iter().rev().take(shared.count().clamp(1, most)).collect();
    names.reverse();
    PathBuf::from_iter(names).display().to_string()
}
