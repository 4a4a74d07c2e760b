//! The one stream of events that leaves the core.

use simrun_plugin_api::{DeviceAddr, DeviceInfo, HostAddr, LaunchSize, MemoryKind, Route};

use crate::sync::{AtomicBool, Ordering};
use crate::{Directive, Error, MapItem, Site, Symbol, VariableName, Work};

/// A mapping, as events and table dumps show it.
#[derive(Clone, Copy, Debug)]
pub struct MappingView<'a> {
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
    pub name: VariableName<'a>,
    /// The construct that created it.
    pub site: Site<'a>,
}

/// Something that the runtime did. `device` is an OpenMP device number.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Event<'a> {
    /// An executable or library offered its images.
    Registered { origin: &'a str, symbols: &'a [Symbol] },
    /// It withdrew them.
    Unregistered { origin: &'a str },
    /// A device got its number.
    Numbered { device: u32, plugin: &'a str, index: u32, info: &'a DeviceInfo },
    /// A device started. Eager starts come before numbering, so the plugin's own index names it.
    Started { plugin: &'a str, index: u32, info: &'a DeviceInfo },
    /// An image is ready on a device.
    Loaded { device: u32, origin: &'a str },
    /// It is gone again.
    Unloaded { device: u32, origin: &'a str },
    /// A construct is about to run on a device.
    Began { device: u32, directive: Directive, site: Site<'a>, items: &'a [MapItem<'a>] },
    /// It has finished.
    Ended { device: u32, directive: Directive },
    /// A mapping was made.
    Mapped { device: u32, mapping: MappingView<'a> },
    /// An existing mapping's count changed.
    Counted { device: u32, mapping: MappingView<'a> },
    /// A mapping was removed.
    Unmapped { device: u32, mapping: MappingView<'a> },
    /// An item that was looked up has no copy on the device.
    Absent { device: u32, item: &'a MapItem<'a> },
    /// The device copy of the host pointer at `pointer` now holds `value`.
    Attached { device: u32, pointer: HostAddr, value: DeviceAddr },
    /// Memory was allocated.
    Allocated { device: u32, kind: MemoryKind, address: DeviceAddr, len: usize },
    /// Memory was freed.
    Freed { device: u32, address: DeviceAddr },
    /// A copy was queued.
    Copied { device: u32, route: Route, len: usize, name: VariableName<'a> },
    /// A fill was queued.
    Filled { device: u32, address: DeviceAddr, byte: u8, len: usize },
    /// A kernel is about to be queued.
    Launched { device: u32, kernel: &'a str, size: LaunchSize },
    /// Work starts. Sent only after [`Runtime::follow_work`](crate::Runtime::follow_work).
    Working { device: u32, work: Work<'a> },
    /// It has ended, on the same thread.
    Worked { device: u32, work: Work<'a>, succeeded: bool },
}

/// Something that a verdict on the run depends on. Unlike events, these are always sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// A construct or routine has used a device, for the first time in this runtime.
    DeviceUsed,
    /// A kernel is about to be launched. This comes first, since the process may not outlive it.
    Launching,
    /// That kernel did not start after all.
    LaunchRefused,
    /// The host takes the place of a device that is missing or has failed.
    FellBack,
}

/// Receives events and warnings, on the thread that caused them. The runtime may hold locks
/// meanwhile, so a listener must not call it.
pub trait Listener: Send + Sync {
    /// Called only while [`Runtime::listen`](crate::Runtime::listen) is on.
    fn event(&self, event: &Event<'_>);

    /// Something went wrong, and the program goes on.
    fn warning(&self, warning: &Error);

    /// The run has reached a milestone.
    fn milestone(&self, _milestone: Milestone) {}
}

pub(crate) struct Events {
    listener: Box<dyn Listener>,
    wanted: AtomicBool,
    follows_work: AtomicBool,
}

impl Events {
    pub(crate) fn new(listener: Box<dyn Listener>) -> Self {
        Self { listener, wanted: AtomicBool::new(false), follows_work: AtomicBool::new(false) }
    }

    /// The same choice of events, for another listener.
    pub(crate) fn with_listener(&self, listener: Box<dyn Listener>) -> Self {
        let [wanted, follows_work] = [self.is_wanted(), self.follows_work()].map(AtomicBool::new);
        Self { listener, wanted, follows_work }
    }

    pub(crate) fn set_wanted(&self, wanted: bool) {
        self.wanted.store(wanted || self.follows_work(), Ordering::Relaxed);
    }

    pub(crate) fn follow_work(&self) {
        self.follows_work.store(true, Ordering::Relaxed);
        self.set_wanted(true);
    }

    #[inline]
    pub(crate) fn follows_work(&self) -> bool {
        self.follows_work.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn emit<'a>(&self, event: impl FnOnce() -> Event<'a>) {
        if self.is_wanted() {
            std::hint::cold_path();
            self.listener.event(&event());
        }
    }

    pub(crate) fn warn(&self, warning: &Error) {
        self.listener.warning(warning);
    }

    #[inline]
    pub(crate) fn milestone(&self, milestone: Milestone) {
        self.listener.milestone(milestone);
    }
}
