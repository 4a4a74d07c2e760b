//! Keeps constructs moving when more threads are busy than there are processors.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use simrun_core::Runtime;
use simrun_plugin_api::Capabilities;
use simrun_sys::libomp;
use simrun_sys::scheduler::{SHORTEST_SLICE, set_time_slice, time_kept_waiting};
use simrun_sys::thread::spawn_permanent;

/// Called after each kernel. Has the program's idle threads give way to those of a virtual device.
///
/// They yield at once only if libomp counts more threads than processors, so a sleeping thread is added
/// to stand for the device. Without it, the benchmark's `host_and_device_teams` takes over twice as long.
#[inline]
pub(crate) fn note_kernel(runtime: &Runtime) {
    static IS_SETTLED: AtomicBool = AtomicBool::new(false);
    if !IS_SETTLED.load(Relaxed)
        && libomp::just_fills_the_machine()
        && !IS_SETTLED.swap(true, Relaxed)
        && runtime.device_infos().iter().any(|it| it.capabilities.contains(Capabilities::VIRTUAL))
    {
        // The program must not exit while libomp takes the thread in.
        let is_counted = Arc::new(Barrier::new(2));
        let for_thread = Arc::clone(&is_counted);
        let join_libomp = move || _ = (libomp::thread_number(), for_thread.wait());
        if spawn_permanent(c"simrun-sleeper", join_libomp).is_ok() {
            is_counted.wait();
        }
    }
}

/// A construct is late if its thread was kept waiting this long since the one before.
const LATE: Duration = Duration::from_micros(500);
/// A late construct adds this much to a thread's score, and any other takes off 1.
const PENALTY: u32 = 8;
/// The score at which a thread shortens its time slice.
const THRESHOLD: u32 = 8 * PENALTY;
/// How long a thread keeps the short slice before it tries the usual one again.
const SHORTENED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Pace {
    /// When the last construct began, or when the slice was shortened.
    since: Instant,
    /// The thread's waiting time when that was last read.
    kept_waiting: Duration,
    score: u32,
}

/// Called at the start of each `nowait` construct.
///
/// libomp's helpers yield after each task, which on a crowded machine costs them a whole time slice. On a
/// quiet one the usual slice is better. So a thread shortens its own only after it has often been kept
/// waiting for a processor, and only for a while.
///
/// Without this, four copies of the benchmark's `nowait_chain` take over 4 times as long on two busy
/// cores (19.4 s against 4.2 s).
#[inline(never)]
pub(crate) fn note_nowait() {
    thread_local!(static PACE: Cell<Option<Pace>> = const { Cell::new(None) });
    let now = Instant::now();
    let mut pace =
        PACE.get().unwrap_or(Pace { since: now, kept_waiting: Duration::ZERO, score: 0 });
    let gap = now - pace.since;
    if pace.score >= THRESHOLD {
        if gap < SHORTENED_FOR {
            return;
        }
        set_time_slice(None);
        pace.score = 0;
    }
    // Most long gaps are the program's own doing, so the scheduler is asked what this one was.
    let waiting = (gap > LATE).then(time_kept_waiting).flatten().unwrap_or(pace.kept_waiting);
    let is_late = waiting.saturating_sub(pace.kept_waiting) > LATE.max(gap / 2);
    let score = if is_late { pace.score + PENALTY } else { pace.score.saturating_sub(1) };
    if score >= THRESHOLD {
        set_time_slice(Some(SHORTEST_SLICE));
    }
    PACE.set(Some(Pace { since: now, kept_waiting: waiting, score }));
}
