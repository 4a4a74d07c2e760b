//! Device operations in the terms that scenarios and recordings use.

use std::fmt;

use serde::{Deserialize, Serialize};
use simrun_image::KernelName;

/// An operation that a fault can strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// The start of the device.
    Init,
    /// Loading an image.
    Load,
    /// Allocating memory.
    Alloc,
    /// Freeing it.
    Free,
    /// A copy from the host.
    ToDevice,
    /// A copy to the host.
    FromDevice,
    /// A copy within the device, or from it to another.
    DeviceToDevice,
    /// Setting bytes to one value.
    Fill,
    /// Running a kernel.
    Launch,
    /// Waiting for queued work.
    Sync,
}

impl Op {
    /// Whether it copies data.
    pub fn is_copy(self) -> bool {
        matches!(self, Self::ToDevice | Self::FromDevice | Self::DeviceToDevice)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an operation or an event is about. What it has none of is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject<'a> {
    /// Its bytes.
    pub size: u64,
    /// A kernel's symbol.
    pub kernel: &'a str,
    /// A list item, as its clause spells it.
    pub variable: &'a str,
    /// The path of the executable or library that carries an image.
    pub image: &'a str,
}

impl<'a> Subject<'a> {
    /// Its kernel, variable or image in short, free of what changes from build to build.
    pub fn name(&self) -> &'a str {
        let kernel = KernelName::parse(self.kernel).map_or(self.kernel, |name| name.short);
        let image = crate::file_name(self.image);
        [kernel, self.variable, image].into_iter().find(|name| !name.is_empty()).unwrap_or_default()
    }
}

/// One call of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call<'a> {
    /// The device's position.
    pub device: u32,
    /// The operation.
    pub op: Op,
    /// Its place among the device's calls of that operation, from 1.
    pub nth: u64,
    /// What it is about.
    #[serde(borrow)]
    pub subject: Subject<'a>,
    /// Its construct's source line, or else the program's code that led to it, as `file+offset`.
    pub site: &'a str,
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, op, nth, subject, site } = self;
        write!(f, "{op} #{nth} on device {device}")?;
        match (subject.name(), subject.size) {
            ("", 0) => {}
            ("", size) => write!(f, " ({size} bytes)")?,
            (name, 0) => write!(f, " (`{name}`)")?,
            (name, size) => write!(f, " (`{name}`, {size} bytes)")?,
        }
        if site.is_empty() { Ok(()) } else { write!(f, " at {site}") }
    }
}

/// A point that threads pass one at a time, so that their order can be varied and replayed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// What the thread does.
    pub action: Action,
    /// libomp's number for the thread that begins a construct, unless it is a helper thread.
    pub thread: Option<i32>,
    /// Whether the step before it took so long that this one started alongside it.
    pub overlaps: bool,
    /// The milliseconds since the step before.
    pub gap: u32,
}

/// What a thread does in a [`Step`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    /// The position of the step that began its construct.
    pub construct: Option<usize>,
    /// The device's position.
    pub device: u32,
    /// The kind of step.
    pub kind: StepKind,
    /// A construct's site, or an operation's variable or kernel.
    pub name: String,
    /// An operation's bytes.
    pub size: u64,
}

/// The kinds of [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    /// A construct begins.
    Begin,
    /// A copy, a fill or a launch begins.
    Op(Op),
    /// A construct goes on after its kernel.
    Resume,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, kind, name, size, .. } = self;
        match kind {
            StepKind::Begin => write!(f, "the construct at {name}")?,
            StepKind::Resume => write!(f, "the end of kernel `{name}`")?,
            StepKind::Op(Op::Launch) => write!(f, "launch of `{name}`")?,
            StepKind::Op(op) if name.is_empty() => write!(f, "{op} of {size} bytes")?,
            StepKind::Op(op) => write!(f, "{op} of `{name}`, {size} bytes")?,
        }
        write!(f, " on device {device}")
    }
}
