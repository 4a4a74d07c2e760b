//! How many teams and threads a kernel gets.

use std::ffi::c_int;

use crate::executor::openmp::libomp;

/// No GPU has more threads in a team, whatever a clause says.
pub const MOST_THREADS: u32 = 1024;

/// Teams run side by side only as far as they have this many threads in all, or two for each
/// processor. Two teams always do.
const THREADS_AT_ONCE: u32 = 256;

/// The sizes of a league.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub teams: u32,
    pub teams_at_once: u32,
    pub thread_limit: u32,
    /// The size of a parallel region without `num_threads`.
    pub threads: u32,
    /// How many threads the device should keep busy: its `OMP_NUM_THREADS`.
    pub processors: u32,
}

impl Shape {
    /// Zero leaves `teams` or `limit` open. `most_threads` is a limit that no clause can lift.
    pub fn new(teams: u32, limit: u32, processors: u32, most_threads: u32) -> Self {
        // Only a team after the first can show that a region is a combined loop: see `combined`.
        let teams = if teams > 0 { teams } else { limit.clamp(1, 2) };
        let thread_limit = if limit > 0 { limit.min(most_threads) } else { most_threads };
        // Where there are processors for it, a team has two threads, so that races can show.
        let share = (processors / teams).max(processors.min(2));
        let threads = if limit > 0 { thread_limit } else { share.min(thread_limit) };
        let fitting = THREADS_AT_ONCE.max(2 * processors) / threads;
        let teams_at_once = fitting.min(processors).max(2).min(teams);
        Self { teams, teams_at_once, thread_limit, threads, processors }
    }

    /// The shape on this device, for a thread that has not changed its number of threads.
    pub fn on_device(teams: u32, limit: u32) -> Self {
        Self::new(teams, limit, count((libomp().max_threads)()).max(1), most_threads())
    }

    /// The threads for a region that cannot tell how many it has. With two, races can still show.
    pub fn enough_threads(&self) -> u32 {
        (self.processors / self.teams_at_once).max(2)
    }
}

/// libomp forms no region beyond `OMP_THREAD_LIMIT`.
pub fn most_threads() -> u32 {
    count((libomp().thread_limit)()).clamp(1, MOST_THREADS)
}

/// A number from the program, which counts as absent unless it is positive.
pub(super) fn count(number: c_int) -> u32 {
    number.try_into().unwrap_or(0)
}

pub(super) fn given_or(given: u32, default: u32) -> u32 {
    if given > 0 { given } else { default }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clauses_decide_the_shape_and_processors_only_what_they_leave_open() {
        // `num_teams`, `thread_limit` and processors; then teams, teams at once, limit and threads.
        for (asked, expected) in [
            ([0, 0, 16], [1, 1, 1024, 16]),
            ([0, 0, 1], [1, 1, 1024, 1]),
            ([0, 1, 16], [1, 1, 1, 1]),
            ([0, 64, 16], [2, 2, 64, 64]),
            ([4, 0, 16], [4, 4, 1024, 4]),
            ([1000, 0, 16], [1000, 16, 1024, 2]),
            ([1000, 64, 16], [1000, 4, 64, 64]),
            ([1000, 5000, 16], [1000, 2, 1024, 1024]),
            ([8, 64, 1], [8, 2, 64, 64]),
        ] {
            let shape = Shape::new(asked[0], asked[1], asked[2], MOST_THREADS);
            let Shape { teams, teams_at_once, thread_limit, threads, .. } = shape;
            assert_eq!([teams, teams_at_once, thread_limit, threads], expected, "{asked:?}");
        }
    }
}
