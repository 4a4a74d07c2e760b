//! How events, warnings and milestones leave the core.

use simrun_sys::sync::{AtomicU8, Ordering};

use crate::{DeviceEvent, Error, Event, Work};

/// How much a listener wants to hear. Each level includes the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Every event. The core makes the same calls of its plugins as when nobody listens.
    Events = 1,
    /// Events whose times are true. Each batch then holds one operation, and each copy or fill is
    /// waited for before it counts as finished.
    Timing = 2,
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
/// meanwhile, so a listener may call only [`Runtime::view`](crate::Runtime::view), which takes none.
pub trait Listener: Send + Sync {
    /// Called only after [`Runtime::listen`](crate::Runtime::listen).
    fn event(&self, event: &Event<'_>);

    /// Something went wrong, and the program goes on.
    fn warning(&self, warning: &Error);

    /// The run has reached a milestone.
    fn milestone(&self, _milestone: Milestone) {}
}

pub(crate) struct Events {
    listener: Box<dyn Listener>,
    /// A [`Detail`], or zero while nobody listens.
    detail: AtomicU8,
}

impl Events {
    pub(crate) fn new(listener: Box<dyn Listener>) -> Self {
        Self { listener, detail: AtomicU8::new(0) }
    }

    /// The same level of detail, for another listener.
    pub(crate) fn with_listener(&self, listener: Box<dyn Listener>) -> Self {
        Self { listener, detail: AtomicU8::new(self.detail.load(Ordering::Relaxed)) }
    }

    pub(crate) fn listen(&self, detail: Detail) {
        self.detail.fetch_max(detail as u8, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn wants(&self, detail: Detail) -> bool {
        self.detail.load(Ordering::Relaxed) >= detail as u8
    }

    #[inline(always)]
    pub(crate) fn emit<'a>(&self, event: impl FnOnce() -> Event<'a>) {
        if self.wants(Detail::Events) {
            std::hint::cold_path();
            self.listener.event(&event());
        }
    }

    /// Says that a device has done some work, or has not.
    #[cold]
    pub(crate) fn ended(&self, device: u32, work: Work<'_>, is_done: bool) {
        let end = if is_done { DeviceEvent::Finished } else { DeviceEvent::Failed };
        self.emit(|| Event::Device(device, end(work)));
    }

    pub(crate) fn warn(&self, warning: &Error) {
        self.listener.warning(warning);
    }

    #[inline]
    pub(crate) fn milestone(&self, milestone: Milestone) {
        self.listener.milestone(milestone);
    }
}
