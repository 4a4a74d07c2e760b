//! The time that slow operations take: slept, or only added up.
//!
//! A slow copy returns at once, and takes effect only when its time is up. Nothing can rely on a copy
//! before it has waited for the queue, so the waiter does the copying, and no thread is needed.

use std::collections::BTreeMap;
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use simrun_plugin_api::{Device, Error, Queue, Result};
use simrun_sys::lock;

use crate::Layer;
use crate::work::Work;

/// Each device's total, if nothing sleeps. It is reported at exit, where no argument can be passed.
static TOTALS: Mutex<BTreeMap<u32, Duration>> = Mutex::new(BTreeMap::new());

impl Layer {
    /// Charges a device for some time, and returns how much of it must really pass.
    pub(crate) fn charge(&self, device: u32, time: Duration) -> Duration {
        if !self.config.sleepless || time.is_zero() {
            return time;
        }
        static REPORT: Once = Once::new();
        // SAFETY: the handler is a plain function, and the runtime is never unloaded.
        REPORT.call_once(|| _ = unsafe { libc::atexit(report_totals) });
        let mut totals = lock(&TOTALS);
        let total = totals.entry(device).or_default();
        *total = total.saturating_add(time);
        Duration::ZERO
    }

    pub(crate) fn wait(&self, device: u32, time: Duration) {
        std::thread::sleep(self.charge(device, time));
    }
}

extern "C" fn report_totals() {
    for (device, total) in &*lock(&TOTALS) {
        simrun_sys::print("info", format_args!("device {device} would have taken {total:?}"));
    }
}

/// What a queue of the layer's stands for.
#[derive(Default)]
pub struct SlowQueue {
    /// The wrapped device's queue.
    pub inner: Queue,
    /// When the first of `pending` was queued.
    start: Option<Instant>,
    /// Each copy with its end, as the time since `start`.
    pending: Vec<(Work, Duration)>,
    failure: Option<Error>,
}

impl SlowQueue {
    /// The one that a queue stands for. An idle queue gets a new one.
    pub fn of(queue: &mut Queue) -> &mut Self {
        if *queue == Queue::IDLE {
            queue.0 = Box::into_raw(Box::<Self>::default()).expose_provenance() as u64;
        }
        // SAFETY: a queue's value is its device's to set, and this one has set it above.
        unsafe { &mut *std::ptr::with_exposed_provenance_mut(queue.0 as usize) }
    }

    /// Takes it out of a queue, which is idle afterwards.
    pub fn take(queue: &mut Queue) -> Box<Self> {
        let slow = &raw mut *Self::of(queue);
        *queue = Queue::IDLE;
        // SAFETY: it is from `Box::into_raw`, and nothing refers to it any more.
        unsafe { Box::from_raw(slow) }
    }

    /// Queues work that takes `time` once all before it has ended.
    ///
    /// # Safety
    /// As for [`Device::copy`].
    pub unsafe fn defer(&mut self, work: Work, time: Duration) {
        let now = self.start.get_or_insert_with(Instant::now).elapsed();
        let begin = self.pending.last().map_or(now, |(_, end)| now.max(*end));
        self.pending.push((work, begin.saturating_add(time)));
    }

    /// Hands the pending work to the device, each at its time. A failure drops the rest, and stays.
    pub fn drain(&mut self, device: &dyn Device, alive: impl Fn() -> Result<()>) -> Result<()> {
        let start = self.start.take();
        for (work, end) in self.pending.drain(..) {
            if self.failure.is_none() {
                std::thread::sleep(end.saturating_sub(start.map_or(end, |start| start.elapsed())));
                // SAFETY: the promise made to `defer`.
                self.failure =
                    alive().and_then(|()| unsafe { work.queue(device, &mut self.inner) }).err();
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}
