//! The one event type. The log, OMPT, the fault layer and the checker get each event as it happens,
//! and traces, profiles, scenarios and `sweep` read the same events from a file.

use serde::{Deserialize, Serialize};
use simrun_plugin_api::{DeviceAddr, HostAddr, LaunchSize, MemoryKind, Route, Rows};

use crate::{Call, Site, Step, VariableName};

/// The number in the events of a device that starts eagerly, which is before it gets its own.
pub const UNNUMBERED: u32 = u32::MAX;

/// Something that the runtime did, on the thread that did it.
///
/// The events of a thread between `Began` and `Ended` belong to that construct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event<'a> {
    /// An executable or library has offered its images. Its own constructors have not run yet.
    Registered {
        /// Its path.
        origin: &'a str,
        /// The address and size of each of its `declare target` variables.
        variables: Vec<(HostAddr, usize)>,
    },
    /// It has withdrawn them.
    Unregistered {
        /// Its path.
        origin: &'a str,
    },
    /// Something has happened on the device with this OpenMP device number.
    Device(u32, #[serde(borrow)] DeviceEvent<'a>),
    /// A hash of the bytes of the copy that has just finished, if `SIMRUN_DIGESTS` asks for those.
    Digest(u64),
    /// The fault layer has seen an operation. It says so only when `sweep` has asked it to.
    Called(Call<'a>),
    /// The fault at this position in the settings has struck an operation.
    Struck(usize, Call<'a>),
    /// A thread has taken a step, in a run whose order is varied or replayed.
    Stepped(Step),
    /// A replay cannot follow its recording any further.
    Departed,
}

/// What happens on one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DeviceEvent<'a> {
    /// The device has got its number.
    Numbered(#[serde(borrow)] DeviceName<'a>),
    /// The image of the executable or library with this path is gone from the device.
    Unloaded(&'a str),
    /// A construct is about to run. The runtime holds no lock.
    Began(Directive, Site<'a>, Vec<Item<'a>>),
    /// That construct has finished or failed. The runtime holds no lock.
    Ended(Directive),
    /// A mapping has been made.
    Mapped(Mapping<'a>),
    /// The reference count of an existing mapping has changed.
    Counted(Mapping<'a>),
    /// A mapping has been removed.
    Unmapped(Mapping<'a>),
    /// An item that was looked up has no copy on the device.
    Absent(Item<'a>),
    /// The device's copy of the host pointer at this address now holds this value.
    Attached(HostAddr, DeviceAddr),
    /// The device is about to be asked for some work.
    ///
    /// All the work of a batch starts, and then all of it finishes, in the same order. While work is
    /// timed a batch holds one piece, so each `Starting` and `Finished` then pair up like brackets.
    Starting(Work<'a>),
    /// The device has done that work. A copy or a fill may only be queued, unless work is timed.
    Finished(Work<'a>),
    /// The device has not done that work.
    Failed(Work<'a>),
    /// The thread has waited for all the copies and fills that it had queued. This says whether they
    /// have arrived.
    Synced(bool),
    /// The kernel with this symbol is about to start, with the size that the device has chosen if the
    /// device says. `Work::Kernel` has the size that the program asked for.
    Sized(&'a str, LaunchSize),
}

/// A device as its plugin knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceName<'a> {
    /// The plugin's name.
    pub plugin: &'a str,
    /// The device's position among that plugin's.
    pub index: u32,
    /// Its product name.
    pub product: &'a str,
    /// The code that it runs, such as `sm_90`.
    pub architecture: &'a str,
}

/// What a device is asked to do.
///
/// Work can nest: a load, a fill or an exchange may be done by copies. The core holds no lock at
/// either end of the outermost work, except for `Start`, `Load`, and `Allocate` in a construct.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work<'a> {
    /// Starting the device.
    Start(#[serde(borrow)] DeviceName<'a>),
    /// Loading an image, and running its constructors.
    Load {
        /// The path of the executable or library that carries it.
        origin: &'a str,
        /// Its first byte in the program.
        image: HostAddr,
        /// Its size.
        len: usize,
    },
    /// Allocating memory.
    Allocate {
        /// Where the memory lives.
        kind: MemoryKind,
        /// Its size.
        len: usize,
        /// The data that it is for, or null for a routine.
        host: HostAddr,
        /// The list item that it is for.
        name: VariableName<'a>,
        /// The device's answer, which is null until the work has finished.
        address: DeviceAddr,
    },
    /// Freeing the memory at this address.
    Free(DeviceAddr),
    /// Copying rows for a list item. A plain copy has one row.
    Copy(Route, Rows, VariableName<'a>),
    /// Copying to another device, directly or through the host.
    Exchange {
        /// The first byte on this device.
        from: DeviceAddr,
        /// The first byte on the other.
        to: DeviceAddr,
        /// The other device's number.
        destination: u32,
        /// The number of bytes.
        len: usize,
    },
    /// Setting bytes to one value.
    Fill {
        /// The first of them.
        address: DeviceAddr,
        /// The value.
        byte: u8,
        /// Their number.
        len: usize,
    },
    /// Running the kernel with this symbol to its end.
    Kernel(&'a str, LaunchSize),
    /// `omp_target_associate_ptr`
    Associate {
        /// The first byte on the host.
        host: HostAddr,
        /// The first byte on the device.
        address: DeviceAddr,
        /// The number of bytes.
        len: usize,
    },
    /// `omp_target_disassociate_ptr`
    Disassociate(HostAddr),
}

impl<'a> Work<'a> {
    /// The list item of an allocation or a copy.
    pub fn variable(&self) -> Option<VariableName<'a>> {
        match *self {
            Self::Allocate { name, .. } | Self::Copy(_, _, name) => Some(name),
            _ => None,
        }
    }
}

/// The four things that a construct can ask of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Directive {
    /// `target`
    Target,
    /// `target enter data`, or the start of `target data`.
    #[strum(to_string = "enter data")]
    EnterData,
    /// `target exit data`, or the end of `target data`.
    #[strum(to_string = "exit data")]
    ExitData,
    /// `target update`
    Update,
}

/// A list item of a construct.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item<'a> {
    /// What the construct does with it.
    pub clause: Clause,
    /// The address that the program indexes from: `p` in `p[2:3]`.
    pub base: HostAddr,
    /// Its first byte: `&p[2]`.
    pub begin: HostAddr,
    /// Its length in bytes.
    pub len: usize,
    /// Its name.
    #[serde(borrow)]
    pub name: VariableName<'a>,
    /// Whether the program gets its device address, as with `use_device_ptr`.
    pub returns_address: bool,
}

/// What a construct does with a list item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clause {
    /// It is mapped or updated, and copied to the device.
    To,
    /// It is mapped or updated, and copied from the device.
    From,
    /// It is mapped, and copied both ways.
    ToFrom,
    /// It is mapped or released with no copy. With no length, it is a pointer to look up.
    Alloc,
    /// Its mapping is removed with no copy, whatever the reference count.
    Delete,
    /// The kernel gets its value as an argument.
    ByValue,
    /// The kernel gets a copy of its own.
    Private,
    /// It is a pointer whose copy on the device is to be translated.
    Attach,
    /// A user-defined mapper has turned it into further items.
    Mapper,
    /// It is a strided section to update.
    Strided,
}

/// Host memory and its copy on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mapping<'a> {
    /// Its first byte on the host.
    pub host: HostAddr,
    /// Its first byte on the device.
    pub device: DeviceAddr,
    /// Its length in bytes.
    pub len: usize,
    /// Its reference count; none if no construct can remove it.
    pub count: Option<u64>,
    /// Its `ompx_hold` count.
    pub holds: u32,
    /// The item that created it.
    #[serde(borrow)]
    pub name: VariableName<'a>,
    /// The construct that created it.
    #[serde(borrow)]
    pub site: Site<'a>,
}
