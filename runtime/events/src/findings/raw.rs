//! A mistake as the running program knows it, and the runtime's exchange with `simrun-explain`.

use std::ffi::OsString;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use simrun_plugin_api::{Reporter, Urgency};

use super::{Finding, HostPointer, ImplicitScalar, Key, Kind, MappingHistory, SourceFrame};

/// An instruction on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The executable or library that holds it.
    pub object: String,
    /// Whether it lies in that file's device image. With no `object`, the runtime finds the file.
    pub in_image: bool,
    /// Where the code was loaded.
    pub base: usize,
    /// An address inside the instruction, less `base`.
    pub offset: usize,
}

impl Frame {
    /// The frame of an instruction on a device. Only the runtime can tell whose image that is in.
    pub fn in_some_image(instruction: usize) -> Self {
        Self { in_image: true, offset: instruction, ..Self::default() }
    }
}

/// A line of source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourcePlace {
    /// The path of its file.
    pub file: String,
    /// Its number, from 1.
    pub line: u32,
}

impl SourcePlace {
    /// The line of a construct, if the compiler has given it.
    pub fn of(site: crate::Site<'_>) -> Option<Self> {
        site.place().map(|(file, line)| Self { file: file.into(), line })
    }
}

/// The mapping or allocation that a mistake concerns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    /// The item as its clause spells it.
    pub name: Option<String>,
    /// Its extent, or zero if only its name is known.
    pub bytes: usize,
    /// The construct that mapped it.
    pub mapped_at: Option<SourcePlace>,
}

/// The other party to a mistake.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Other {
    /// What it did.
    pub label: String,
    /// Its stack or just its instruction, unless it was a copy or a whole kernel.
    pub stack: Vec<Frame>,
    /// Its stack, if its device knows the source lines itself.
    #[serde(default)]
    pub source_stack: Vec<SourceFrame>,
    /// Its construct, unless it was the host.
    pub construct: Option<SourcePlace>,
}

/// A mistake, before its addresses have been turned into source lines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RawFinding {
    /// Its kind.
    pub kind: Kind,
    /// What happened, in one line.
    pub message: String,
    /// The instruction that did it and its callers, if it was caught in the act.
    pub stack: Vec<Frame>,
    /// The same from a device that knows the source lines itself. Functions have their symbols' names.
    pub source_stack: Vec<SourceFrame>,
    /// The construct that was running.
    pub construct: Option<SourcePlace>,
    /// The host's stack at that construct, or at the routine that went wrong.
    pub callers: Vec<Frame>,
    /// The device's OpenMP number.
    pub device: Option<u32>,
    /// The address that was used.
    pub address: Option<usize>,
    /// The device allocation in or beside which that lies.
    pub allocation: Option<Range<usize>>,
    /// What that allocation holds.
    pub variable: Option<Variable>,
    /// The host's stack when it was mapped.
    pub mapped_by: Vec<Frame>,
    /// Where its data starts on the host, if that is in an executable or a library and no name is known.
    pub host_data: Option<Frame>,
    /// The pointers that may have led the kernel to that host address, the likeliest first.
    pub host_pointers: Vec<HostPointer>,
    /// What has happened to the mapping whose stale or undefined bytes were read.
    pub history: Option<MappingHistory>,
    /// The scalars of which `construct` has got a copy without any clause. With these it is only a
    /// suspicion, and the source must show that the kernel leaves a result in one.
    pub implicit_scalars: Vec<ImplicitScalar>,
    /// The other party to a race, or whoever changed the other copy of stale data.
    pub other: Option<Other>,
    /// Any text that is the same for all findings with one cause, of which only the first is shown.
    pub cause: Option<String>,
    /// Further facts.
    pub notes: Vec<String>,
    /// The likely fix, where the usual one for the kind would not do.
    pub help: Option<String>,
    /// Whether a list item reaches outside its object on the host, and no access has gone wrong.
    pub is_item_too_long: bool,
    /// Whether it was seen only by the damage that it left, which the checker may have foreseen.
    pub is_damaged_canary: bool,
    /// Whether the operation in which it was seen fails because of it. The finding then stands for that
    /// operation's error.
    pub fails_operation: bool,
    /// The symbol of the kernel that `construct` launched.
    pub launched: Option<String>,
    /// For a load by an instrumented instruction, the offsets from it of the defined bytes nearby.
    pub defined_nearby: Option<Vec<isize>>,
    /// Whether such a read lies where the padding of a struct could.
    pub may_be_padding: bool,
    /// What is known of a race between two threads of one kernel.
    pub kernel_race: Option<KernelRace>,
    /// Whether it is a deadlock in which threads go round a loop, as those that wait for a lock do.
    pub is_endless_loop: bool,
}

/// What the virtual GPU has seen of a race between two threads of one kernel.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct KernelRace {
    /// Whether the finding's own access writes, and whether the other does.
    pub writes: [bool; 2],
    /// Whether threads of different teams took part, which no barrier can order.
    pub crosses_teams: bool,
    /// Whether the read is a plain load from GCC, which may be an `atomic read` in the source.
    pub may_be_atomic_read: bool,
}

impl RawFinding {
    /// A raw finding with nothing but its kind and message.
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), ..Self::default() }
    }

    /// Hands it to the runtime.
    pub fn send(&self, reporter: Reporter, urgency: Urgency) {
        let details = serde_json::to_string(self).unwrap_or_default();
        reporter.report(urgency, &self.kind.to_string(), &self.message, &details);
    }

    /// Hands it to the runtime, or prints its message and notes if no runtime listens.
    pub fn send_or_print(&self, reporter: Option<Reporter>, urgency: Urgency) {
        match reporter {
            Some(reporter) => self.send(reporter, urgency),
            None => {
                let notes = self.notes.iter().flat_map(|note| [": ", note]);
                simrun_sys::print("error", self.message.clone() + &notes.collect::<String>());
            }
        }
    }

    /// What a plugin or the checker has handed to the runtime. Whatever is wrong with it, it remains
    /// a finding, with a note of what could not be read.
    pub fn received(kind: &str, message: &str, details: &str) -> Self {
        let details = if details.is_empty() { "{}" } else { details };
        let mut raw = serde_json::from_str(details).unwrap_or_else(|cause| Self {
            notes: vec![format!("the plugin's details cannot be read: {cause}")],
            ..Self::default()
        });
        raw.kind = kind.parse().map_err(|cause| raw.notes.push(cause)).unwrap_or_default();
        Self { message: message.into(), ..raw }
    }
}

/// What the runtime writes to `simrun-explain`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// The mistake to explain.
    pub raw: RawFinding,
    /// The keys of the findings that this process has shown. None of them is shown again.
    pub shown: Vec<Key>,
    /// Whether one of those has the same [`RawFinding::cause`].
    pub has_known_cause: bool,
    /// The file of the user's suppressions, if there is one.
    pub suppressions: Option<OsString>,
}

/// What it answers to a raw finding.
#[derive(Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// It is a finding that has been shown now.
    New(Box<Finding>),
    /// It has the cause of a finding that was shown before.
    Repeat(Box<Finding>),
    /// The user has said that it is deliberate. It concerns this variable.
    Suppressed(Option<Variable>),
    /// It is no mistake.
    Harmless,
    /// The source shows no result in the `implicit_scalars`. Nor can it for the target regions on these
    /// lines of the same file, which therefore need no request of their own.
    NoResult(Vec<u32>),
}
