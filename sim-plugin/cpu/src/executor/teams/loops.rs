//! Loops that teams and threads share.

use std::ffi::c_int;
use std::ops::Range;

use simrun_sys::libomp::{BeginDynamic, BeginStatic, Ident, Location, Pointer};

use super::combined::note_combined_loop;
use super::league::Team;
use crate::executor::openmp::{self, libomp};

const TEAMS: u8 = 1;
const THREADS: u8 = 2;

pub fn find(name: &str) -> Option<*const ()> {
    Some(match name {
        "__kmpc_for_static_init_4" => begin_static::<i32> as _,
        "__kmpc_for_static_init_4u" => begin_static::<u32> as _,
        "__kmpc_for_static_init_8" => begin_static::<i64> as _,
        "__kmpc_for_static_init_8u" => begin_static::<u64> as _,
        "__kmpc_for_static_fini" => end_static as _,
        "__kmpc_dispatch_init_4" => begin_dynamic::<i32> as _,
        "__kmpc_dispatch_init_4u" => begin_dynamic::<u32> as _,
        "__kmpc_dispatch_init_8" => begin_dynamic::<i64> as _,
        "__kmpc_dispatch_init_8u" => begin_dynamic::<u64> as _,
        "__kmpc_distribute_static_loop_4u" => run_loop::<u32, TEAMS> as _,
        "__kmpc_distribute_static_loop_8u" => run_loop::<u64, TEAMS> as _,
        "__kmpc_for_static_loop_4u" => run_loop::<u32, THREADS> as _,
        "__kmpc_for_static_loop_8u" => run_loop::<u64, THREADS> as _,
        "__kmpc_distribute_for_static_loop_4u" => run_loop::<u32, { TEAMS | THREADS }> as _,
        "__kmpc_distribute_for_static_loop_8u" => run_loop::<u64, { TEAMS | THREADS }> as _,
        _ => return None,
    })
}

/// The type of a loop's counter. Steps and chunks have the signed type of its size, and are positive.
trait Counter: Copy + Into<i128> {
    /// The versions of libomp's routines that take it.
    fn routines() -> (BeginStatic<Self>, BeginDynamic<Self>);
    fn wrapping_from(value: i128) -> Self;
}

macro_rules! counters {
    ($($type:ty: $static:ident $dynamic:ident),*) => {$(
        impl Counter for $type {
            fn routines() -> (BeginStatic<Self>, BeginDynamic<Self>) {
                (libomp().$static, libomp().$dynamic)
            }
            fn wrapping_from(value: i128) -> Self {
                value as Self
            }
        }
    )*};
}
counters! {
    i32: static_i32 dynamic_i32, u32: static_u32 dynamic_u32,
    i64: static_i64 dynamic_i64, u64: static_u64 dynamic_u64
}

/// libomp's numbers for `dist_schedule(static, chunk)` and for `distribute` without a chunk.
const DISTRIBUTE_CHUNKS: c_int = 91;
const DISTRIBUTE_EVENLY: c_int = 92;

/// Narrows the inclusive bounds of one of clang's loops to the first chunk of this team or thread.
unsafe extern "C" fn begin_static<T: Counter>(
    at: Location,
    thread: c_int,
    schedule: c_int,
    has_last: *mut c_int,
    lower: *mut T,
    upper: *mut T,
    stride: *mut T,
    step: T,
    chunk: T,
) {
    // SAFETY: these are the compiler's arguments, and libomp's routine takes the same.
    unsafe {
        let first: i128 = lower.read().into();
        if ![DISTRIBUTE_CHUNKS, DISTRIBUTE_EVENLY].contains(&schedule) {
            if first != 0 {
                note_combined_loop();
            }
            let (begin, _) = T::routines();
            return begin(at, thread, schedule, has_last, lower, upper, stride, step, chunk);
        }
        // clang has rewritten the loop to count upwards in steps of one.
        let len = u64::try_from(upper.read().into() - first + 1).unwrap_or(0);
        let chunk =
            (schedule == DISTRIBUTE_CHUNKS).then(|| u64::try_from(chunk.into()).unwrap_or(1));
        let team = Team::current();
        let share = Share::of(len, chunk, team.number.into(), team.shape.teams.into());
        has_last.write(share.has_last.into());
        lower.write(T::wrapping_from(first + i128::from(share.first_chunk.start)));
        upper.write(T::wrapping_from(first + i128::from(share.first_chunk.end) - 1));
        stride.write(T::wrapping_from(share.stride.into()));
    }
}

unsafe extern "C" fn end_static(at: &Ident, thread: c_int) {
    if !at.has(Ident::DISTRIBUTE) {
        // SAFETY: the compiler's arguments.
        unsafe { (libomp().end_static)(at, thread) }
    }
}

/// Starts a loop of clang's whose chunks libomp hands to threads as they ask.
unsafe extern "C" fn begin_dynamic<T: Counter>(
    at: Location,
    thread: c_int,
    schedule: c_int,
    lower: T,
    upper: T,
    step: T,
    chunk: T,
) {
    if lower.into() != 0 {
        note_combined_loop();
    }
    let (_, begin) = T::routines();
    // SAFETY: these are the compiler's arguments, and libomp's routine takes the same.
    unsafe { begin(at, thread, schedule, lower, upper, step, chunk) }
}

/// Runs this thread's part of one of flang's loops. flang also passes chunk sizes, but always as zero:
/// `schedule` and `dist_schedule` leave no trace in a kernel.
///
/// A body with a 32-bit index reads the lower half of its register.
unsafe extern "C" fn run_loop<Count: Into<u64>, const AMONG: u8>(
    at: Location,
    body: unsafe extern "C" fn(u64, Pointer),
    captures: Pointer,
    count: Count,
) {
    let (libomp, team) = (libomp(), Team::current());
    let mut iterations = 0..count.into();
    if AMONG == TEAMS | THREADS {
        note_combined_loop();
    }
    if AMONG & TEAMS != 0 {
        iterations = part(iterations, team.number.into(), team.shape.teams.into());
    }
    if AMONG & THREADS != 0 {
        let (number, count) = ((libomp.thread_number)(), (libomp.thread_count)());
        iterations = part(iterations, number as u64, count as u64);
    }
    // SAFETY: these are the compiler's arguments, and all threads of a team meet the same loops.
    unsafe {
        iterations.for_each(|index| body(index, captures));
        // flang leaves out the barrier at the end of `do`. One too many, after `nowait`, only waits.
        if AMONG == THREADS {
            (libomp.barrier)(at, openmp::thread_id());
        }
    }
}

/// One of `parts` runs, whose lengths differ by one at most.
fn part(whole: Range<u64>, index: u64, parts: u64) -> Range<u64> {
    let len = whole.end - whole.start;
    let start_of = |index: u64| whole.start + index * (len / parts) + index.min(len % parts);
    start_of(index)..start_of(index + 1)
}

/// A team's iterations of a `distribute` loop.
#[derive(Debug, PartialEq, Eq)]
struct Share {
    /// It is empty, and lies at the end of the loop, if the team has nothing to do.
    first_chunk: Range<u64>,
    /// The distance to its next chunk. The compiler adds it to the bounds without checking for overflow,
    /// so after a team's only chunk it leads just past the end of the loop.
    stride: u64,
    /// Whether the loop's last iteration is among them, for `lastprivate`.
    has_last: bool,
}

impl Share {
    fn of(len: u64, chunk: Option<u64>, team: u64, teams: u64) -> Self {
        let Some(chunk) = chunk.map(|chunk| chunk.max(1)) else {
            let first_chunk = part(0..len, team, teams);
            let has_last = first_chunk.end == len && !first_chunk.is_empty();
            return Self { stride: (len - first_chunk.start).max(1), has_last, first_chunk };
        };
        let start = team.saturating_mul(chunk).min(len);
        Self {
            first_chunk: start..start.saturating_add(chunk).min(len),
            stride: teams.saturating_mul(chunk).min(len - start).max(1),
            has_last: len > 0 && (len - 1) / chunk % teams == team,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_are_even_and_leave_nothing_out() {
        let parts = |whole: Range<u64>| [0, 1, 2].map(|index| part(whole.clone(), index, 3));
        assert_eq!(parts(10..18), [10..13, 13..16, 16..18]);
        assert_eq!(parts(0..1), [0..1, 1..1, 1..1]);
        assert_eq!(parts(0..u64::MAX)[2], u64::MAX / 3 * 2..u64::MAX);
    }

    #[test]
    fn each_iteration_goes_to_one_team_and_the_last_is_marked() {
        for (len, teams) in (0..20).flat_map(|len| (1..7).map(move |teams| (len, teams))) {
            for chunk in [None, Some(1), Some(3), Some(u64::MAX)] {
                let mut owners = vec![vec![]; len as usize];
                for team in 0..teams {
                    let Share { first_chunk, stride, has_last } =
                        Share::of(len, chunk, team, teams);
                    let starts = (first_chunk.start..len).step_by(stride as usize);
                    let size = first_chunk.end - first_chunk.start;
                    let own: Vec<_> =
                        starts.flat_map(|start| start..len.min(start + size)).collect();
                    assert_eq!(has_last, own.last().is_some_and(|last| last + 1 == len));
                    assert!(
                        chunk.is_none_or(|chunk| own.iter().all(|it| it / chunk % teams == team))
                    );
                    own.iter().for_each(|index| owners[*index as usize].push(team));
                }
                assert!(owners.iter().all(|it| it.len() == 1), "{len} {teams} {chunk:?}");
            }
        }
    }
}
