//! The files that simrun writes for the user: their names, and the care not to overwrite any other.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::text;

/// A kind of file that simrun writes.
#[derive(Clone, Copy)]
pub struct Format {
    option: &'static str,
    endings: &'static [&'static str],
    /// A text near the start of every such file. A file that is only added to needs none.
    mark: Option<&'static str>,
}

pub const REPORT: Format =
    Format { option: "--report", endings: &["json"], mark: Some("\"findings\":") };
pub const SARIF: Format = Format {
    option: "--sarif",
    endings: &["sarif", "json"],
    mark: Some("/sarif-schema-2.1.0.json"),
};
pub const SUPPRESSIONS: Format =
    Format { option: "--write-suppressions", endings: &[], mark: None };
pub const TRACE: Format =
    Format { option: "--trace", endings: &["json"], mark: Some("\"traceEvents\"") };
pub const PAGE: Format = Format {
    option: "--html",
    endings: &["html", "htm"],
    mark: Some("<meta name=\"generator\" content=\"Simrun\">"),
};
pub const JUNIT: Format =
    Format { option: "--junit", endings: &["xml"], mark: Some("<testsuites name=\"simrun\"") };

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
}

/// Fails unless each output can be written, is a file of its own, and would replace nothing of value.
/// An option that has lost its value takes the next word for it, which is often the program.
pub fn check(outputs: &[(Format, PathBuf)], inputs: &[&Path]) -> Result<()> {
    // A link may lead to where another output will be, so the files must exist to be compared.
    let mut created = Vec::new();
    let mut check_each = || {
        for (at, (format, path)) in outputs.iter().enumerate().filter(|(_, it)| !is_special(&it.1))
        {
            let is_new = !path.exists();
            let opened = File::options().append(true).create(true).open(path);
            opened.with_context(|| format!("cannot write {}", path.display()))?;
            created.extend(path.canonicalize().ok().filter(|_| is_new));
            if let Some((other, _)) =
                outputs[..at].iter().find(|(_, other)| identity(other) == identity(path))
            {
                anyhow::bail!(
                    "{} and {} cannot both write {}",
                    other.option,
                    format.option,
                    path.display()
                );
            }
            ensure!(
                format.may_replace(path, inputs)?,
                "{} would overwrite {}, which it did not write: name another file after the option, or delete this one",
                format.option,
                path.display()
            );
        }
        Ok(())
    };
    let outcome = check_each();
    created.iter().for_each(|path| _ = fs::remove_file(path));
    outcome
}

impl Format {
    fn may_replace(self, path: &Path, inputs: &[&Path]) -> io::Result<bool> {
        let Some(mark) = self.mark else { return Ok(true) };
        let (mut head, file) = (Vec::new(), path.metadata()?);
        File::open(path)?.take(512).read_to_end(&mut head)?;
        let is_ours = head.starts_with(b"{") || head.starts_with(b"<");
        let is_ours = is_ours && memchr::memmem::find(&head, mark.as_bytes()).is_some();
        let is_named_so = path
            .extension()
            .is_some_and(|it| self.endings.iter().any(|end| it.eq_ignore_ascii_case(end)));
        let is_input = inputs.iter().any(|input| identity(input) == identity(path));
        Ok(file.len() == 0 || is_ours || is_named_so && !is_input)
    }
}

/// `run.json` with a tag, as `run.TAG.json`.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{tag}"));
    if let Some(extension) = path.extension() {
        name.extend([".".as_ref(), extension]);
    }
    path.with_file_name(name)
}

/// Whether `path` is something like a pipe or `/dev/stdout`, which all writers share.
fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file())
}

/// `run.json` as `run.rank2.json`, if a parallel launcher started this process as rank 2.
pub fn for_this_rank(path: &Path) -> PathBuf {
    match simrun_events::rank() {
        Some(rank) if !is_special(path) => tagged(path, &format!("rank{rank}")),
        _ => path.into(),
    }
}

/// A file that is written after a run, and that no other rank or run writes at the same time.
pub struct Output {
    path: PathBuf,
    file: File,
}

impl Output {
    /// Opens the file before the run, so that a bad path costs no run. It keeps its content until
    /// `write`.
    pub fn claim(asked: &Path) -> Result<Self> {
        let own = for_this_rank(asked);
        let (mut path, mut number) = (own.clone(), 1);
        loop {
            let file = File::options().write(true).create(true).truncate(false).open(&path);
            let file = file.with_context(|| format!("cannot write {}", path.display()))?;
            // A file system that has no locks leaves it to the rank to keep files apart.
            if is_special(&path) || !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                if number > 1 {
                    let (taken, path) = (own.display(), path.display());
                    text::warn(format_args!(
                        "another run is writing {taken}, so this one writes {path}"
                    ));
                }
                return Ok(Self { path, file });
            }
            number += 1;
            path = tagged(&own, &number.to_string());
        }
    }

    /// Replaces the file's content. `write` must flush.
    pub fn write(&self, write: impl FnOnce(BufWriter<&File>) -> io::Result<()>) -> Result<()> {
        let replace = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            write(BufWriter::with_capacity(1 << 16, &self.file))
        };
        replace().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
