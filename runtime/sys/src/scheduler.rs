//! What a thread that works in short bursts asks of Linux's scheduler.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// The shortest time slice, which Linux grants since 6.12. A thread that has it runs ahead of a busy
/// one when it wakes, and gives up little when it yields.
pub const SHORTEST_SLICE: Duration = Duration::from_micros(100);

/// Asks for a time slice for the calling thread, or for the usual one. The threads that it starts
/// get the usual one.
pub fn set_time_slice(slice: Option<Duration>) {
    // SAFETY: all zeros is a valid `sched_attr`, and both calls are told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        // The reset would take a raised priority from the threads that this one starts.
        if is_known
            && attributes.sched_policy == libc::SCHED_OTHER as u32
            && attributes.sched_nice >= 0
        {
            attributes.sched_runtime = slice.map_or(0, |slice| slice.as_nanos() as u64);
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// How long the calling thread has so far been ready to run while others had the processor.
pub fn time_kept_waiting() -> Option<Duration> {
    let times = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    times.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}

/// How many processors the process may use. Finding that out takes several system calls, so it is done once.
pub fn processors() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if COUNT.load(Relaxed) == 0 {
        COUNT.store(std::thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    COUNT.load(Relaxed)
}

/// The processor that the calling thread is on.
#[inline]
pub fn processor() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sched_getcpu() as u32 }
}

/// Moves a thread away from another that it works with, if the two keep sharing a processor.
///
/// The scheduler leaves them together if every processor looks busy, as they do while libomp's idle
/// threads yield in a loop.
#[derive(Clone, Copy)]
pub struct Migration {
    /// How often the two have shared a processor since the last move, and how many moves there have been.
    shared: u32,
    moves: u32,
    /// How many times in a row all has gone well.
    good_run: u32,
}

thread_local! {
    static MIGRATION: Cell<Migration> = const { Cell::new(Migration { shared: 0, moves: 0, good_run: 0 }) };
}

impl Migration {
    /// How often the two may share a processor before the first move. Each move doubles it.
    const PATIENCE: u32 = 4;
    const MOST_MOVES: u32 = 12;
    /// This many good turns in a row show that the last move was a good one.
    const GOOD_RUN: u32 = 32;

    /// Notes whether the calling thread has just fared well on a processor of its own.
    #[inline]
    pub fn note_turn(is_good: bool) {
        let Self { shared, moves, good_run } = MIGRATION.get();
        let good_run = if is_good { Self::GOOD_RUN.min(good_run + 1) } else { 0 };
        MIGRATION.set(Self {
            shared,
            moves: if good_run == Self::GOOD_RUN { 0 } else { moves },
            good_run,
        });
    }

    /// Notes that it shares its processor. Returns whether it has now moved to another.
    #[cold]
    pub fn note_sharing() -> bool {
        let Self { shared, moves, .. } = MIGRATION.get();
        if shared + 1 < Self::PATIENCE << moves {
            MIGRATION.set(Self { shared: shared + 1, moves, good_run: 0 });
            return false;
        }
        MIGRATION.set(Self { shared: 0, moves: Self::MOST_MOVES.min(moves + 1), good_run: 0 });
        let Ok(allowed) = sched_getaffinity(None) else { return false };
        let mut others = allowed;
        others.unset(processor() as usize);
        sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed)).is_ok()
    }
}
