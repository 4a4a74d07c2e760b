//! Decides whether kernels that go round in circles are in a deadlock.
//!
//! A block is stuck if it comes back to a state that it has been in, with global memory as it was.
//! Only somebody else can then get it going. So it is a deadlock if every resident block of every
//! running kernel is stuck, no more blocks fit, and no thread of the host is in a state to act. A
//! long computation never repeats its state, and a host that sleeps, computes or reads may yet act.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use simrun_sys::lock;
use simrun_sys::process::{Activity, thread_activities};

/// How long all must stay stuck. A driver may have work queued that it starts a little later.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// The name for a driver's thread that does nothing but wake often, and start other threads for queued work.
/// If it counted as able to act whenever it is seen awake, a busy machine would never settle.
pub const TIMER_THREAD: &CStr = c"simrun-timer";

fn is_timer(name: &str) -> bool {
    name.trim_end().as_bytes() == TIMER_THREAD.to_bytes()
}

/// The host threads that are running kernels, on all the GPUs of one address space.
#[derive(Default)]
pub(crate) struct Cores(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each core that is stuck, by its thread's id: the era in which it last began to prove that.
    cores: BTreeMap<i32, Option<u64>>,
    /// It goes up whenever a core may have changed memory, which makes all earlier proofs void.
    era: u64,
    /// Since when all have been stuck, with the host blocked.
    stuck_since: Option<Instant>,
}

/// A core's entry, which lasts as long as it works on a launch.
pub(crate) struct Entry<'c> {
    cores: &'c Cores,
    thread: i32,
    is_stuck: bool,
}

impl Cores {
    pub(crate) fn enter(&self) -> Entry<'_> {
        // SAFETY: the call has no preconditions.
        let thread = unsafe { libc::gettid() };
        lock(&self.0).cores.insert(thread, None);
        Entry { cores: self, thread, is_stuck: false }
    }
}

impl State {
    fn begin_era(&mut self) {
        (self.era, self.stuck_since) = (self.era + 1, None);
    }
}

impl Entry<'_> {
    pub(crate) fn era(&self) -> u64 {
        lock(&self.cores.0).era
    }

    pub(crate) fn note_progress(&mut self) {
        if std::mem::take(&mut self.is_stuck) {
            lock(&self.cores.0).cores.insert(self.thread, None);
        }
    }

    /// Notes that all this core's blocks have proved stuck since some era. Says if that is a deadlock.
    pub(crate) fn note_stuck(&mut self, since: u64) -> bool {
        let mut state = lock(&self.cores.0);
        if !std::mem::replace(&mut self.is_stuck, true) {
            state.begin_era();
        }
        state.cores.insert(self.thread, Some(since));
        if state.cores.values().any(|proved_in| *proved_in != Some(state.era)) {
            return false;
        }
        // Simrun's own threads wake now and then, but only act on behalf of the program's.
        let may_act = |(thread, name, activity): &(i32, String, Activity)| match activity {
            _ if state.cores.contains_key(thread) || is_timer(name) => false,
            Activity::Blocked => false,
            Activity::Sleeping => !name.starts_with("simrun"),
            Activity::Running => true,
        };
        let Some(threads) = thread_activities().filter(|it| !it.iter().any(may_act)) else {
            state.begin_era();
            return false;
        };
        // A timer that is kept waiting for a processor may have work to start, but has changed nothing.
        let is_late = threads.iter().any(|it| is_timer(&it.1) && it.2 == Activity::Running);
        state.stuck_since.get_or_insert_with(Instant::now).elapsed() > SETTLING_TIME && !is_late
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.cores.0);
        state.cores.remove(&self.thread);
        state.begin_era();
    }
}
