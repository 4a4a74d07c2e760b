//! Keeps `nowait` constructs moving on a crowded machine.
//!
//! libomp's helpers yield after each task, which there costs them a whole time slice. On a quiet
//! machine the usual slice is better, so a thread shortens its own only once it has often been late.

use std::cell::Cell;
use std::time::{Duration, Instant};

const LATE: Duration = Duration::from_micros(500);
/// A late construct adds this much to a thread's score, and a prompt one takes off 1.
const PENALTY: u32 = 8;
const ENOUGH: u32 = 8 * PENALTY;

thread_local! {
    static LAST: Cell<Option<Instant>> = const { Cell::new(None) };
    static SCORE: Cell<u32> = const { Cell::new(0) };
}

/// Called at the start of each `nowait` construct.
#[inline(never)]
pub(crate) fn note_nowait() {
    let score = SCORE.get();
    if score < ENOUGH {
        let now = Instant::now();
        let is_late = LAST.replace(Some(now)).is_some_and(|last| now - last > LATE);
        SCORE.set(if is_late { score + PENALTY } else { score.saturating_sub(1) });
        if SCORE.get() >= ENOUGH {
            simrun_time_slice::shorten();
        }
    }
}
