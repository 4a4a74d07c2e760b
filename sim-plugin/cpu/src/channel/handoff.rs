//! Hands a command slot back and forth between the client and the server, and waits for it.
//!
//! # Protocol
//!
//! One word holds three bits.
//!
//! | Bit | Meaning | Set by | Cleared by |
//! |---|---|---|---|
//! | `SERVER` | The slot's message belongs to the server; otherwise to the client | the client | the server |
//! | `SLEEPING` | The side that waits is asleep, or about to be | the side that waits | the side that passes |
//! | `CLOSED` | The server is gone, or has to go | anyone | nobody |
//!
//! 1. Only the side that owns the slot touches the message. Handing the slot over releases that side's
//!    writes, and seeing that the slot has arrived acquires them.
//! 2. A waiter sleeps only on a value with `SLEEPING` set. Whoever changes such a value wakes it, so
//!    no wake-up is lost, and no system call is made while both sides spin.
//! 3. Ownership is checked before `CLOSED`, so an answer that was given just before the end arrives.

#![cfg_attr(loom, allow(unused, reason = "the models leave out waiting awake"))]

use std::time::{Duration, Instant};

use simrun_sys::scheduler::{Migration, processor};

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

/// Says which side owns a slot. All zeros means the client.
#[derive(Default)]
#[repr(C)]
pub struct Handoff {
    word: AtomicU32,
    /// The processor on which each side last ran. It is only a hint for choosing how to wait.
    processors: [AtomicU32; 2],
}

impl Handoff {
    /// Hands the slot to `side`.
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

    /// Waits until the slot belongs to `side`.
    #[inline]
    pub fn wait_for(&self, side: Side, backoff: &AdaptiveBackoff) -> Result<(), Closed> {
        let settled = |word: u32| word & SERVER == side as u32 || word & CLOSED != 0;
        let [ours, theirs] = [side as usize, side as usize ^ 1]
            .map(|index| self.processors[index].load(Ordering::Relaxed));
        // This only saves time, and reads the clock, which loom cannot replay.
        #[cfg(not(loom))]
        backoff.wait_awake(ours == theirs, matches!(side, Side::Server), || {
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

/// The fewest rounds of spinning: a few microseconds, enough for a short kernel elsewhere.
const SPINS: u32 = 128;
/// A server's limit on spinning is always doubled at least this many times. It must outlast
/// libomp's work between two `nowait` tasks, because a thread that yields among libomp's idle
/// helper threads waits long for its processor.
const SERVER_DOUBLINGS: u32 = 2;
/// Once this many waits in a row have spun without success, only one wait in `RETRY` still spins.
/// A thread of the kernel, or another device, may need the processor.
const MISSES: u32 = 8;
/// After those misses, one wait in this many spins, to find out whether spinning pays again.
const RETRY: u32 = 128;
/// Each wait that spinning ends doubles the limit on spinning, up to this many times.
const MOST_DOUBLINGS: u32 = 4;
/// How long a waiter yields before it sleeps. This is a little more than a wake-up costs.
const AWAKE: Duration = Duration::from_micros(100);
/// A yield that takes this long gave a whole time slice to a busy thread.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// After such a yield, this many waits skip yielding and sleep at once, because a thread that is
/// woken runs ahead of busy ones.
const PENALTY: u32 = 256;

/// A counter that only one thread uses at a time, so that its updates need not be atomic.
#[derive(Default)]
struct Counter(AtomicU32);

impl Counter {
    fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u32) {
        self.0.store(value, Ordering::Relaxed);
    }
}

/// Waits by spinning and then yielding, for as long as that has worked for this waiter's recent
/// waits. All zeros is a new one. crossbeam's `Backoff` has fixed limits, and so cannot adapt to
/// the load.
#[derive(Default)]
pub struct AdaptiveBackoff {
    waits_without_yielding: Counter,
    doublings: Counter,
    misses: Counter,
}

impl AdaptiveBackoff {
    /// Returns when `done`, or when sleeping has become the better way to wait. A server may leave
    /// a processor that it keeps sharing with its client. Without that, the benchmark's `nowait_chain`
    /// takes 5 times as long (a median of 22.5 µs against 4.1 µs on two cores).
    #[inline]
    pub fn wait_awake(&self, same_processor: bool, is_server: bool, done: impl Fn() -> bool) {
        // Spinning on the same processor would only keep the other side from running.
        let is_apart = !same_processor || is_server && Migration::note_sharing();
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
        if misses >= MISSES && !misses.is_multiple_of(RETRY) {
            return false;
        }
        let least = if is_server { SERVER_DOUBLINGS } else { 0 };
        for _ in 0..SPINS << self.doublings.get().max(least) {
            if done() {
                self.misses.set(0);
                self.doublings.set(MOST_DOUBLINGS.min(self.doublings.get() + 1));
                if is_server {
                    Migration::note_turn(true);
                }
                return true;
            }
            sync::pause();
        }
        self.doublings.set(0);
        if is_server {
            Migration::note_turn(false);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closing_wakes_a_sleeper() {
        let handoff = Handoff::default();
        std::thread::scope(|scope| {
            let server =
                scope.spawn(|| handoff.wait_for(Side::Server, &AdaptiveBackoff::default()));
            while handoff.word.load(Ordering::Relaxed) & SLEEPING == 0 {
                sync::yield_now();
            }
            handoff.close();
            assert_eq!(server.join().unwrap(), Err(Closed));
        });
    }

    #[test]
    fn an_answer_before_the_end_counts_and_none_after_it() {
        let (handoff, backoff) = (Handoff::default(), AdaptiveBackoff::default());
        handoff.pass_to(Side::Server);
        handoff.pass_to(Side::Client);
        handoff.close();
        assert_eq!(handoff.wait_for(Side::Client, &backoff), Ok(()));
        handoff.pass_to(Side::Server);
        assert_eq!(handoff.wait_for(Side::Client, &backoff), Err(Closed));
    }
}
