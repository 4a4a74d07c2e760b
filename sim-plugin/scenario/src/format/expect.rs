//! What should come of a run.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::config::Filter;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use simrun_events::findings::Kind;

/// What should come of a run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expect {
    /// How the program ends.
    pub exit: Exit,
    /// What it writes to its standard output.
    pub stdout: Output,
    /// What it writes to its standard error.
    pub stderr: Output,
    /// All of its findings, if the file says.
    pub findings: Option<Vec<Finding>>,
    /// Events, and how often each happens.
    pub events: Vec<(Pattern, RangeInclusive<u64>)>,
    /// Events that happen in this order, with any others in between.
    pub order: Vec<Pattern>,
}

/// How a program should end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exits with this status.
    Status(u8),
    /// It exits with any status but 0.
    Failure,
    /// A signal kills it.
    Crash,
}

/// What a stream should carry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// Texts that it has.
    pub contains: Vec<String>,
    /// Texts that it does not have.
    pub lacks: Vec<String>,
}

/// A mistake that the runtime should report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Its kind.
    pub kind: Kind,
    /// The end of its file's path, and its line.
    pub place: Option<(PathBuf, u32)>,
}

/// A description of some of the runtime's events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Their kind.
    pub kind: EventKind,
    /// The position of their device among the scenario's.
    pub device: Option<u32>,
    /// Their size and names.
    pub filter: Filter,
}

/// A kind of event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// An executable or a library registers its images.
    Register,
    /// An executable or a library unregisters its images.
    Unregister,
    /// A device has started.
    Init,
    /// An image has been loaded on a device.
    Load,
    /// An image has been unloaded from a device.
    Unload,
    /// A `target` construct begins.
    Target,
    /// `target enter data` or `target data` begins.
    EnterData,
    /// `target exit data` begins, or `target data` ends.
    ExitData,
    /// `target update` begins.
    Update,
    /// A mapping is created.
    Map,
    /// A mapping is removed.
    Unmap,
    /// Memory has been allocated.
    Alloc,
    /// Memory has been freed.
    Free,
    /// A copy in any direction has been queued.
    Copy,
    /// A copy from the host has been queued.
    ToDevice,
    /// A copy to the host has been queued.
    FromDevice,
    /// A copy within a device, or to another, has been queued.
    DeviceToDevice,
    /// A memset has been queued.
    Fill,
    /// A kernel is about to start.
    Launch,
}

impl EventKind {
    /// Whether events of the other kind are of this one.
    pub fn includes(self, other: Self) -> bool {
        use EventKind::*;
        self == other || self == Copy && matches!(other, ToDevice | FromDevice | DeviceToDevice)
    }
}

impl Default for Exit {
    fn default() -> Self {
        Self::Status(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exit status {status}"),
            Self::Failure => f.write_str("an exit status other than 0"),
            Self::Crash => f.write_str("a crash"),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        self.place.iter().try_for_each(|(file, line)| write!(f, " at {}:{line}", file.display()))
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Filter { min_size, kernel, variable, image, .. } = &self.filter;
        write!(f, "{}", self.kind)?;
        [kernel, variable, image]
            .into_iter()
            .flatten()
            .try_for_each(|name| write!(f, " of `{name}`"))?;
        min_size.iter().try_for_each(|size| write!(f, " of {size} bytes"))?;
        self.device.iter().try_for_each(|device| write!(f, " on device {device}"))
    }
}
