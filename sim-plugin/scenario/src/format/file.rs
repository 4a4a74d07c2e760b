//! The tables and keys of a scenario file, as written. Their comments go into the JSON Schema.

use std::collections::BTreeMap;

use crate::config::{Isolation, Op};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::format::profile::Profile;
use crate::format::values::{At, Chance, Choice, Count, Rate, Size, Switch, Texts, Time, Word};
use crate::format::{EventKind, Exit};

/// A program, the virtual devices that it meets, and what should come of it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Simrun scenario")]
pub struct File {
    /// A line for the report.
    pub description: Option<String>,
    /// Decides every random choice.
    pub seed: Option<Count>,
    /// Where kernels run.
    pub isolation: Option<Choice<Isolation>>,
    /// Whether MPI may be given device addresses.
    pub gpu_aware_mpi: Option<Switch>,
    /// If false, slow operations only add up their time.
    pub sleep: Option<Switch>,
    /// Whether the seed varies the timing and order of device operations.
    pub jitter: Option<At<Switch>>,
    /// A recording whose order of device operations the run must follow.
    pub replay: Option<At<Word>>,
    pub program: Option<At<Program>>,
    #[serde(default)]
    pub library: Vec<At<Library>>,
    /// With no table there are four devices.
    pub device: Option<Vec<At<Device>>>,
    #[serde(default)]
    pub fault: Vec<At<Fault>>,
    #[serde(default)]
    pub expect: Expect,
}

/// What to run: a `source` or a `command`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [program] table")]
pub struct Program {
    /// A C or C++ file, or a folder with a build.sh.
    pub source: Option<At<Word>>,
    /// A program and its arguments.
    pub command: Option<At<Vec<Word>>>,
    /// More arguments.
    #[serde(default)]
    pub args: Vec<Word>,
    /// Compiler flags, for the libraries too.
    pub flags: Option<At<Vec<Word>>>,
    /// Environment variables.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Word>")]
    pub env: BTreeMap<At<String>, Word>,
    /// The folder to run in.
    pub directory: Option<At<Word>>,
    /// How long it may run.
    pub timeout: Option<At<Time>>,
}

/// A shared library with a device image of its own.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[library]] table")]
pub struct Library {
    /// It is built as libNAME.so. The default is the name of its source.
    pub name: Option<At<Word>>,
    /// A C or C++ file.
    pub source: At<Word>,
    /// Compiler flags for it alone.
    #[serde(default)]
    pub flags: Vec<Word>,
    /// Earlier libraries whose symbols it uses.
    #[serde(default)]
    pub needs: Vec<At<Word>>,
    /// Whether the program is linked to it. If not, the program can `dlopen` it by name.
    pub link: Option<Switch>,
}

/// A virtual device.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[device]] table")]
pub struct Device {
    /// How many such devices there are.
    pub count: Option<At<Count>>,
    /// A GPU whose size and bandwidths are the defaults.
    pub profile: Option<Choice<Profile>>,
    pub memory: Option<At<Size>>,
    /// How many multiprocessors it has as a virtual GPU.
    pub multiprocessors: Option<At<Count>>,
    /// For every direction.
    pub bandwidth: Option<Rate>,
    /// For every direction.
    pub latency: Option<Time>,
    pub to_device: Option<Link>,
    pub from_device: Option<Link>,
    pub to_peer: Option<Link>,
    /// How long its start takes.
    pub startup: Option<Time>,
    /// If false, copies to and from other devices pass through the host.
    pub peer_access: Option<Switch>,
    /// If false, it cannot start under `requires unified_shared_memory`.
    pub unified_memory: Option<Switch>,
    /// If false, images with no entries are not loaded.
    pub empty_images: Option<Switch>,
    /// If false, the runtime fills memory by copies.
    pub fill: Option<Switch>,
}

/// The speed of copies in one direction.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { bandwidth = \"12 GB/s\" }")]
pub struct Link {
    pub bandwidth: Option<Rate>,
    pub latency: Option<Time>,
}

/// An operation that goes wrong on purpose.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[fault]] table")]
pub struct Fault {
    /// The device's position, from 0. The default is every device.
    pub device: Option<At<Count>>,
    /// The MPI rank. The default is every process.
    pub rank: Option<At<Count>>,
    pub op: Choice<Op>,
    pub effect: At<Choice<Effect>>,
    /// How long a delay is.
    pub delay: Option<At<Time>>,
    /// How long a hang lasts before the program is ended.
    pub timeout: Option<At<Time>>,
    /// Strike only this call, counting from 1.
    pub nth: Option<At<Count>>,
    /// Strike this call and all after it.
    pub from_nth: Option<At<Count>>,
    /// Strike each call with this chance.
    pub probability: Option<At<Chance>>,
    /// Count only calls of exactly this size.
    pub size: Option<At<Size>>,
    pub min_size: Option<At<Size>>,
    pub max_size: Option<At<Size>>,
    /// Count only launches of regions in this function.
    pub kernel: Option<At<Word>>,
    /// Count only calls for this list item.
    pub variable: Option<At<Word>>,
    /// Count only loads and launches of this executable or library.
    pub image: Option<At<Word>>,
    /// Whether the scenario holds even if the fault never fires.
    pub optional: Option<Switch>,
}

/// What a fault does.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Fail,
    Delay,
    Hang,
    Corrupt,
    LoseDevice,
}

/// What should come of the run.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "an [expect] table")]
pub struct Expect {
    pub exit: Option<Exit>,
    pub stdout_contains: Texts,
    pub stderr_contains: Texts,
    pub stdout_lacks: Texts,
    pub stderr_lacks: Texts,
    /// All the findings, each as "KIND" or "KIND at FILE:LINE". Without this key there must be none, unless `exit` is 66.
    pub findings: Option<Vec<At<Word>>>,
    /// Events, and how often each happens.
    pub events: Vec<Event>,
    /// Events that happen in this order, with any others in between.
    pub order: Vec<Event>,
}

/// Events of the runtime. With no `count`, `min` or `max`, there must be at least one.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { event = \"launch\" }")]
pub struct Event {
    pub event: Choice<EventKind>,
    /// The device's position, from 0.
    pub device: Option<At<Count>>,
    pub size: Option<At<Size>>,
    pub kernel: Option<At<Word>>,
    pub variable: Option<At<Word>>,
    pub image: Option<At<Word>>,
    pub count: Option<At<Count>>,
    pub min: Option<At<Count>>,
    pub max: Option<At<Count>>,
}
