//! How long to wait awake before going to sleep, and on which processor.

use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::sync::{self, AtomicU32, Ordering};

/// The fewest rounds of spinning: a few microseconds, enough for a short kernel elsewhere.
const SPINS: u32 = 128;
/// A server always has at least this many doublings. It must outlast libomp's work between two
/// `nowait` tasks, since a thread that yields among libomp's idle helpers is long in coming back.
const SERVER_DOUBLINGS: u32 = 2;
/// After this many spins in vain in a row, only one wait in that many spins. The processor may be
/// wanted by a thread of the kernel, or by another device.
const MISSES: u32 = 8;
/// While spinning pays, its limit doubles up to this many times.
const MOST_DOUBLINGS: u32 = 4;
/// How long to yield for: a little more than a wake-up costs.
const AWAKE: Duration = Duration::from_micros(100);
/// A yield that takes this long gave a whole time slice to a busy thread.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// The waits that go without yielding after that. A sleeper who is woken runs ahead of busy threads.
const PENALTY: u32 = 256;
/// The waits on the other side's processor before the first move away. Each move doubles it.
const SHARED_WAITS: u32 = 4;
const MOST_MOVES: u32 = 12;
/// This many waits in a row that spinning ended show that the last move was a good one.
const GOOD_RUN: u32 = 32;

/// Only its owner uses it, so it need not change atomically.
#[derive(Default)]
struct Count(AtomicU32);

impl Count {
    fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u32) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn raise_up_to(&self, most: u32) -> u32 {
        self.set(most.min(self.get() + 1));
        self.get()
    }
}

/// What one waiter has learnt about the machine's load. All zeros is a fresh one.
#[derive(Default)]
pub struct Patience {
    waits_without_yielding: Count,
    doublings: Count,
    good_run: Count,
    misses: Count,
    shared_waits: Count,
    moves: Count,
}

impl Patience {
    /// Returns when `done`, or when sleeping has become the better way to wait. A server may leave
    /// a processor that it keeps sharing with its client.
    #[inline]
    pub fn wait_awake(&self, same_processor: bool, is_server: bool, done: impl Fn() -> bool) {
        // Spinning on the same processor would only keep the other side from running.
        let is_apart = !same_processor || is_server && self.step_aside();
        if is_apart && self.spin(is_server, &done) || done() {
            return;
        }
        if let Some(left) = self.waits_without_yielding.get().checked_sub(1) {
            return self.waits_without_yielding.set(left);
        }
        let start = Instant::now();
        loop {
            sync::yield_now();
            let waited = start.elapsed();
            if waited > TIME_SLICE {
                self.waits_without_yielding.set(PENALTY);
            }
            if waited > AWAKE || done() {
                return;
            }
        }
    }

    #[inline]
    fn spin(&self, is_server: bool, done: impl Fn() -> bool) -> bool {
        let misses = self.misses.get();
        self.misses.set(misses.wrapping_add(1));
        if misses >= MISSES && !misses.is_multiple_of(MISSES) {
            return false;
        }
        let least = if is_server { SERVER_DOUBLINGS } else { 0 };
        for _ in 0..SPINS << self.doublings.get().max(least) {
            if done() {
                self.misses.set(0);
                self.doublings.raise_up_to(MOST_DOUBLINGS);
                if self.good_run.raise_up_to(GOOD_RUN) == GOOD_RUN {
                    self.moves.set(0);
                }
                return true;
            }
            sync::pause();
        }
        self.doublings.set(0);
        self.good_run.set(0);
        false
    }

    /// The scheduler leaves two threads together if every processor looks busy, as they do while
    /// libomp's idle helper threads yield in a loop. Each hand-over then waits for all of those.
    #[cold]
    fn step_aside(&self) -> bool {
        if self.shared_waits.raise_up_to(u32::MAX - 1) < SHARED_WAITS << self.moves.get() {
            return false;
        }
        self.shared_waits.set(0);
        self.moves.raise_up_to(MOST_MOVES);
        let Ok(allowed) = sched_getaffinity(None) else { return false };
        let mut others = allowed;
        others.unset(sched_getcpu());
        sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed)).is_ok()
    }
}
