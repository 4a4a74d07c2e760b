//! The file that `--report` writes, which all the processes of a run share.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Kind, SourcePlace, Variable};

/// The format's version. Keys may be added without a change to it.
const VERSION: u32 = 1;

/// What a run found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    /// False if something could not be added, for lack of room on the disk.
    #[serde(default = "yes")]
    pub complete: bool,
    /// How many kernels ran on a device.
    #[serde(default)]
    pub kernels: u64,
    /// One for each [`Finding::key`], in the order in which they happened.
    pub findings: Vec<Finding>,
    /// The repeats of those findings that happened on other lines. Suppressions must cover them too.
    #[serde(default)]
    pub repeats: Vec<Finding>,
    /// What was still mapped when its process ended.
    #[serde(default)]
    pub mappings_at_exit: Vec<LeftMapping>,
    /// The commands that were started with this report.
    #[serde(default)]
    pub processes: Vec<Process>,
}

fn yes() -> bool {
    true
}

/// A mistake, with its source lines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// The kind of mistake.
    pub kind: Kind,
    /// What happened, in one line.
    pub message: String,
    /// The file of the innermost place in the user's own source, or else of the construct.
    pub file: Option<String>,
    /// The line there.
    pub line: Option<u32>,
    /// The column there.
    pub column: Option<u32>,
    /// The device's OpenMP number.
    pub device: Option<u32>,
    /// The symbol of the kernel that made the mistake.
    pub kernel: Option<String>,
    /// The construct that was running.
    pub construct: Option<SourcePlace>,
    /// The data that the mistake concerns.
    pub variable: Option<Variable>,
    /// The stack when it was mapped, if that was in a function which has since returned.
    #[serde(default)]
    pub mapping_stack: Vec<SourceFrame>,
    /// The place of a race's other access, or of the change that has made data stale.
    pub other: Option<SourcePlace>,
    /// Whether it is a race between two threads of one kernel.
    #[serde(default, rename = "within_kernel")]
    pub is_within_kernel: bool,
    /// The stack, the innermost frame first.
    pub stack: Vec<SourceFrame>,
    /// Further facts.
    pub notes: Vec<String>,
    /// The likely fix.
    pub help: Option<String>,
    /// The processes that had it.
    pub pids: Vec<u32>,
    /// All of it as it was printed.
    pub rendered: String,
}

/// A function on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceFrame {
    /// The name of its function.
    pub function: Option<String>,
    /// Its source file.
    pub file: Option<String>,
    /// Its line.
    pub line: Option<u32>,
    /// Its column.
    pub column: Option<u32>,
    /// The executable or library that holds its code.
    pub object: String,
    /// Whether that code is in a device image.
    pub on_device: bool,
    /// Whether the compiler made the function from a target or parallel region.
    #[serde(default, rename = "outlined")]
    pub is_outlined: bool,
}

/// A mapping that no construct removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftMapping {
    /// The process.
    pub pid: u32,
    /// The device's OpenMP number.
    pub device: u32,
    /// The data.
    #[serde(flatten)]
    pub variable: Variable,
}

/// A command that `simrun exec` started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its process id.
    pub pid: u32,
    /// When it started, in the kernel's ticks: with `pid`, this names it for good.
    pub started: Option<u64>,
    /// Its rank, if a parallel launcher started it. Each rank has a report of its own.
    pub rank: Option<u32>,
}

impl Finding {
    /// What tells it from other findings. Those with equal keys are repeats.
    ///
    /// The line alone would not do: many mistakes go through one accessor or one kernel. So the key has
    /// the variable and the callers too. It leaves out how often a function is on the stack, and what
    /// lies outside a parallel region, since only one thread of a team has that on its stack.
    ///
    /// A variable that a kernel's threads should not share races on every line that uses it, so all
    /// those races have one key.
    pub fn key(&self) -> Key {
        let Self { kind, file, line, kernel, construct, variable, other, stack, .. } = self;
        let mut frames = BTreeSet::new();
        for part in stack.chunk_by(|inner, outer| inner.on_device == outer.on_device) {
            let len =
                part.iter().position(|frame| frame.is_outlined).map_or(part.len(), |at| at + 1);
            frames.extend(
                part[..len].iter().map(|it| {
                    (&it.file, it.line, it.function.as_ref().filter(|_| it.line.is_none()))
                }),
            );
        }
        // Whichever kernel or statement has made the data stale, the same update is missing.
        let other = other.as_ref().filter(|_| *kind == Kind::Race);
        let place = match variable.as_ref().and_then(|it| it.name.as_ref()) {
            Some(_) if self.is_within_kernel => format!("{kind} {:?}", (kernel, construct)),
            _ => format!("{kind} {:?}", (file, line, kernel, construct, other, frames)),
        };
        let mapped_by: Vec<_> = self.mapping_stack.iter().map(|it| (&it.file, it.line)).collect();
        let variable = variable.as_ref().map(|it| (&it.name, &it.mapped_at, mapped_by));
        Key {
            line: file.clone().zip(*line).filter(|_| !self.is_within_kernel),
            place,
            variable: format!("{variable:?}"),
        }
    }
}

/// What tells a finding from every other. See [`Finding::key`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    /// Its file and line, unless it is a race inside a kernel.
    pub line: Option<(String, u32)>,
    /// Its kind, its stack and its construct.
    pub place: String,
    /// Its variable.
    pub variable: String,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            version: VERSION,
            complete: true,
            kernels: 0,
            findings: Vec::new(),
            repeats: Vec::new(),
            mappings_at_exit: Vec::new(),
            processes: Vec::new(),
        }
    }
}

impl Report {
    /// Reads a report, while no process is changing it.
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // A file system without locks still has the content.
        _ = file.lock_shared();
        Self::parse(io::read_to_string(&file)?.as_bytes())
    }

    /// As [`Report::read`], for a file that no process makes unless it has something to add.
    pub fn read_or_empty(path: &Path) -> io::Result<Self> {
        match Self::read(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            report => report,
        }
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let report =
            if bytes.is_empty() { Self::default() } else { serde_json::from_slice(bytes)? };
        match report.version {
            VERSION => Ok(report),
            other => Err(io::Error::other(format!("its version is {other}, not {VERSION}"))),
        }
    }

    /// Rewrites the file at `path` while no other process can. `change` is given what it held.
    ///
    /// If the new content does not fit on the disk, the file keeps the old and is marked incomplete.
    pub fn update(
        path: &Path,
        change: impl FnOnce(io::Result<Self>) -> io::Result<Self>,
    ) -> io::Result<()> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        file.lock()?;
        let rewrite = || {
            let mut old = Vec::new();
            (&file).read_to_end(&mut old)?;
            let new = serde_json::to_vec_pretty(&change(Self::parse(&old))?)?;
            replace_content(&file, old.len(), new).inspect_err(|_| {
                // Without its indentation, the old content leaves room for the mark.
                let marked = Self::parse(&old).map(|old| Self { complete: false, ..old });
                _ = marked
                    .and_then(|it| replace_content(&file, old.len(), serde_json::to_vec(&it)?));
            })
        };
        let outcome = rewrite();
        // Closing would not release the lock if another thread has forked meanwhile.
        outcome.and(file.unlock())
    }

    /// Adds a finding, or only its process if it is a repeat.
    pub fn add(&mut self, finding: Finding) {
        let key = finding.key();
        match self.findings.iter_mut().find(|earlier| earlier.key() == key) {
            Some(earlier) => {
                earlier.pids.extend(&finding.pids);
                self.add_repeat(finding);
            }
            None => self.findings.push(finding),
        }
    }

    /// Keeps a repeat of a finding, unless the report has one of its kind on the same lines.
    pub fn add_repeat(&mut self, repeat: Finding) {
        let is_alike = |it: &Finding| {
            (it.kind, &it.file, it.line, &it.other)
                == (repeat.kind, &repeat.file, repeat.line, &repeat.other)
        };
        if !self.findings.iter().chain(&self.repeats).any(is_alike) {
            self.repeats.push(repeat);
        }
    }

    /// Adds all that another run has found.
    pub fn merge(&mut self, other: Self) {
        self.complete &= other.complete;
        self.kernels += other.kernels;
        other.findings.into_iter().for_each(|finding| self.add(finding));
        other.repeats.into_iter().for_each(|repeat| self.add_repeat(repeat));
        self.mappings_at_exit.extend(other.mappings_at_exit);
    }
}

/// Replaces a file's JSON in such a way that it stays valid if the disk is full or this process is
/// killed: the file first grows by spaces, and spaces cover the rest of a longer one.
fn replace_content(file: &File, old_len: usize, mut new: Vec<u8>) -> io::Result<()> {
    new.push(b'\n');
    let len = new.len();
    simrun_sys::limits::check_file_size(len)?;
    let growth = vec![b' '; len.saturating_sub(old_len)];
    file.write_all_at(&growth, old_len as u64).inspect_err(|_| _ = file.set_len(old_len as u64))?;
    new.resize(len.max(old_len), b' ');
    file.write_all_at(&new, 0)?;
    file.set_len(len as u64)
}
