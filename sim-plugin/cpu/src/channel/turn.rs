//! Whose turn it is on a lane.
//!
//! # Protocol
//!
//! One word holds three bits.
//!
//! | Bit | Meaning | Set by | Cleared by |
//! |---|---|---|---|
//! | `SERVER` | The lane's message belongs to the server; otherwise to the client | the client | the server |
//! | `SLEEPING` | The side that waits is asleep, or about to be | the side that waits | the side that passes |
//! | `CLOSED` | The server is gone, or has to go | anyone | nobody |
//!
//! 1. Only the side whose turn it is touches the message. Passing the turn releases its writes, and
//!    seeing the turn acquires them.
//! 2. A waiter sleeps only on a value with `SLEEPING` set. Whoever changes such a value wakes it, so
//!    no wake-up is lost, and no system call is made while both sides spin.
//! 3. A turn counts before `CLOSED`: an answer given just before the end is still an answer.

#![cfg_attr(loom, allow(unused, reason = "the models leave out waiting awake"))]

use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::sync::{self, AtomicU32, Ordering};

const SERVER: u32 = 1;
const SLEEPING: u32 = 2;
const CLOSED: u32 = 4;

/// The other side is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Side {
    Client = 0,
    Server = SERVER,
}

/// All zeros is the client's turn.
#[derive(Default)]
#[repr(C)]
pub struct Turn {
    word: AtomicU32,
    /// The processor that each side last ran on. Only a hint for how to wait.
    processors: [AtomicU32; 2],
}

impl Turn {
    /// Hands the lane to `side`.
    #[inline]
    pub fn pass_to(&self, side: Side) {
        self.processors[side as usize ^ 1].store(processor(), Ordering::Relaxed);
        let pass = |word| Some(word & CLOSED | side as u32);
        let (Ok(old) | Err(old)) =
            self.word.fetch_update(Ordering::AcqRel, Ordering::Relaxed, pass);
        if old & SLEEPING != 0 {
            sync::wake(&self.word);
        }
    }

    /// Waits until the lane belongs to `side`.
    #[inline]
    pub fn wait_for(&self, side: Side, patience: &Patience) -> Result<(), Closed> {
        let settled = |word: u32| word & SERVER == side as u32 || word & CLOSED != 0;
        let [ours, theirs] = [side as usize, side as usize ^ 1]
            .map(|index| self.processors[index].load(Ordering::Relaxed));
        // This only saves time, and reads the clock, which loom cannot replay.
        #[cfg(not(loom))]
        patience.wait_awake(ours == theirs, matches!(side, Side::Server), || {
            settled(self.word.load(Ordering::Relaxed))
        });
        loop {
            let word = self.word.load(Ordering::Acquire);
            if settled(word) {
                return if word & SERVER == side as u32 { Ok(()) } else { Err(Closed) };
            }
            let asleep = word | SLEEPING;
            if self
                .word
                .compare_exchange(word, asleep, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
            {
                sync::sleep(&self.word, asleep);
            }
        }
    }

    /// Ends every wait, present and future.
    pub fn close(&self) {
        if self.word.fetch_or(CLOSED, Ordering::AcqRel) & SLEEPING != 0 {
            sync::wake(&self.word);
        }
    }
}

fn processor() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sched_getcpu() as u32 }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closing_wakes_a_sleeper() {
        let turn = Turn::default();
        std::thread::scope(|scope| {
            let server = scope.spawn(|| turn.wait_for(Side::Server, &Patience::default()));
            while turn.word.load(Ordering::Relaxed) & SLEEPING == 0 {
                sync::yield_now();
            }
            turn.close();
            assert_eq!(server.join().unwrap(), Err(Closed));
        });
    }

    #[test]
    fn an_answer_before_the_end_counts_and_none_after_it() {
        let (turn, patience) = (Turn::default(), Patience::default());
        turn.pass_to(Side::Server);
        turn.pass_to(Side::Client);
        turn.close();
        assert_eq!(turn.wait_for(Side::Client, &patience), Ok(()));
        turn.pass_to(Side::Server);
        assert_eq!(turn.wait_for(Side::Client, &patience), Err(Closed));
    }
}
