//! Finds the parallel regions that cannot tell how many threads they have, so that fewer will do.
//!
//! A region must pass two tests. First, it must be a *combined loop*: the region of `distribute parallel
//! for` or the like, which holds nothing but its loop. Any other could count its threads with an atomic
//! update. A region passes only by giving proof as it runs, so it starts out at its full size. With
//! flang, the proof is a call of the routine for such loops. With clang, it is a thread's loop that does
//! not start at zero: clang numbers the iterations of every loop from zero, and only a combined loop
//! hands its threads a team's part of them.
//!
//! Second, it must have no way to ask about threads. Either its image imports no routine for that, or
//! its machine code leads to none.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use simrun_sys::{loaded, lock};

use super::league::Team;
use crate::executor::openmp::OpenMpUse;
use crate::executor::{inlining, reach};

/// The outlined functions that are known to be combined loops, by a hash of their address. One that
/// loses its place to another runs at its full size once more.
static COMBINED_LOOPS: [AtomicUsize; 4093] = [const { AtomicUsize::new(0) }; _];

/// Added to an entry of that table unless the loop is known to have no way to ask about threads.
const MAY_ASK: usize = 1 << 63;

fn entry_of(region: usize) -> &'static AtomicUsize {
    &COMBINED_LOOPS[region % COMBINED_LOOPS.len()]
}

/// Whether the region with this outlined function does the same with any number of threads.
pub(super) fn ignores_thread_count(region: usize) -> bool {
    entry_of(region).load(Relaxed) == region
}

/// Notes that the calling thread's region has proved to be a combined loop.
pub(super) fn note_combined_loop() {
    let Team { region, launch, .. } = Team::current();
    let if_unknown = |entry: usize| (entry & !MAY_ASK != region).then_some(region | MAY_ASK);
    // Only the first of the region's threads to come here examines it.
    if region != 0
        && entry_of(region).fetch_update(Relaxed, Relaxed, if_unknown).is_ok()
        && (launch.openmp < OpenMpUse::CountsThreads || calls_only_agnostic_routines(region))
    {
        entry_of(region).store(region, Relaxed);
    }
}

/// Call this when an image has been mapped, since it may have the addresses of an earlier one.
pub(crate) fn forget_combined_loops() {
    let used = COMBINED_LOOPS.iter().filter(|entry| entry.load(Relaxed) != 0);
    used.for_each(|entry| entry.store(0, Relaxed));
}

/// The addresses of the imported routines that tell nothing about threads.
fn thread_agnostic_routines() -> MutexGuard<'static, BTreeSet<usize>> {
    static ROUTINES: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    lock(&ROUTINES)
}

/// Notes what an image may do by calling a routine of the device or of a plain library.
pub(crate) fn note_routine(address: usize, openmp: OpenMpUse) {
    if openmp < OpenMpUse::CountsThreads {
        thread_agnostic_routines().insert(address);
    }
}

fn calls_only_agnostic_routines(function: usize) -> bool {
    let segment_of = |address| loaded::find_map(|object| object.segment_at(address));
    let Some(segment) = segment_of(function) else { return false };
    // SAFETY: the function is running, so its image stays loaded.
    let code = unsafe { std::slice::from_raw_parts(segment.start as *const u8, segment.len()) };
    let is_agnostic = |offset: usize| {
        let pointer = segment.start.wrapping_add(offset);
        let is_readable =
            segment_of(pointer).is_some_and(|it| pointer + size_of::<usize>() <= it.end);
        // SAFETY: the word lies in a loaded segment.
        is_readable
            && thread_agnostic_routines()
                .contains(&unsafe { (pointer as *const usize).read_unaligned() })
    };
    let is_inline_check = |offset: usize| inlining::is_check(segment.start.wrapping_add(offset));
    reach::only_calls(code, function - segment.start, is_agnostic, is_inline_check).is_some()
}
