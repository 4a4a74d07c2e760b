//! Parallel regions and reductions. libomp runs them, with as many threads as is decided here.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use simrun_sys::libomp::{Ident, Location, Pointer};
use simrun_sys::scheduler::{self, Migration};

use super::combined;
use super::league::Team;
use super::pool::{self, stop_for_lack_of_threads};
use super::shape::{count, given_or};
use crate::executor::openmp::{self, libomp};
use crate::executor::stack::{in_place, later_arguments, variadic_entry};

pub fn find(name: &str) -> Option<*const ()> {
    Some(match name {
        "__kmpc_push_num_threads" => push_threads as _,
        "__kmpc_push_num_threads_strict" => push_threads_strictly as _,
        "__kmpc_serialized_parallel" => begin_serial_region as _,
        "__kmpc_fork_call" => fork_entry as _,
        "__kmpc_fork_call_if" => fork_if as _,
        "__kmpc_parallel_60" => fork_as_on_gpu as _,
        "__kmpc_reduce" => begin_reduction::<true> as _,
        "__kmpc_reduce_nowait" => begin_reduction::<false> as _,
        "__kmpc_end_reduce" => end_reduction::<true> as _,
        "__kmpc_end_reduce_nowait" => end_reduction::<false> as _,
        _ => return None,
    })
}

thread_local! {
    /// The `num_threads` of the region that the thread is about to start, or zero.
    static CLAUSE: Cell<u32> = const { Cell::new(0) };
    /// The size of the region for which libomp is gathering threads on this thread, or zero.
    static FORMING_TEAM: Cell<u32> = const { Cell::new(0) };
    /// Held from the start of a reduction to its end. It has no destructor, so it works during exit.
    static REDUCTION_GUARD: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

extern "C" fn push_threads(_: Location, _: c_int, threads: c_int) {
    CLAUSE.set(count(threads));
}

/// `num_threads(strict : threads) severity(...) message(...)`
unsafe extern "C" fn push_threads_strictly(
    at: Location,
    thread: c_int,
    threads: c_int,
    severity: c_int,
    message: *const c_char,
) {
    const WARNING: c_int = 1;
    push_threads(at, thread, threads);
    let most = Team::current().threads_left;
    if count(threads) > most {
        // SAFETY: the compiler passes a C string or null.
        let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
        let message = message.unwrap_or(c"the thread limit is too low").to_string_lossy();
        simrun_sys::print(
            if severity == WARNING { "warning" } else { "error" },
            format_args!("a region that needs {threads} threads can have only {most}: {message}"),
        );
        if severity != WARNING {
            std::process::abort();
        }
    }
}

/// `#pragma omp parallel if(false)`. clang has passed its `num_threads` all the same.
unsafe extern "C" fn begin_serial_region(at: Location, thread: c_int) {
    CLAUSE.set(0);
    // SAFETY: the compiler's arguments.
    unsafe { (libomp().begin_serial_region)(at, thread) }
}

variadic_entry!(fork_entry, fork);

/// `#pragma omp parallel`, from clang.
unsafe extern "C" fn fork(at: Location, len: c_int, body: usize, captures: *const u64) {
    // SAFETY: the compiler's arguments.
    unsafe {
        run_region(
            at,
            CLAUSE.take(),
            body,
            std::slice::from_raw_parts(captures, count(len) as usize),
        );
    }
}

/// The same from clang's `-fopenmp-enable-irbuilder`, which puts all captures in one struct.
unsafe extern "C" fn fork_if(at: Location, _: c_int, body: usize, condition: c_int, captures: u64) {
    let clause = CLAUSE.take();
    // SAFETY: the compiler's arguments. A function without captures ignores the word.
    unsafe { run_region(at, if condition == 0 { 1 } else { clause }, body, &[captures]) }
}

/// The same from flang, which gives libomp the binding itself.
unsafe extern "C" fn fork_as_on_gpu(
    at: Location,
    _thread: c_int,
    condition: c_int,
    threads: c_int,
    _binding: c_int,
    body: usize,
    _wrapper: Pointer,
    captures: *const u64,
    len: usize,
) {
    // SAFETY: the compiler's arguments.
    unsafe {
        let captures = if len > 0 { std::slice::from_raw_parts(captures, len) } else { &[] };
        run_region(at, if condition == 0 { 1 } else { count(threads) }, body, captures);
    }
}

struct Region<'a> {
    team: Team,
    captures: &'a [u64],
    /// The processor of its first thread, if there are enough for each of the others to have its own.
    processor: Option<u32>,
}

/// Runs a parallel region. `clause` is its `num_threads`, or zero.
///
/// # Safety
/// `body` must be an outlined function that takes these captures.
unsafe fn run_region(at: Location, clause: u32, body: usize, captures: &[u64]) {
    let (libomp, team) = (libomp(), Team::current());
    let mut threads = given_or(clause, count((libomp.max_threads)())).clamp(1, team.threads_left);
    let inside = Team { region: body, threads_left: team.threads_left / threads, ..team };
    if combined::ignores_thread_count(body) {
        threads = threads.min(team.shape.enough_threads());
    }
    let has_room = (threads * team.shape.teams_at_once) as usize <= scheduler::processors();
    let region = Region { team: inside, captures, processor: has_room.then(scheduler::processor) };
    // With `OMP_DYNAMIC`, libomp would fit the region to the machine's load.
    let is_dynamic = (libomp.is_dynamic)() != 0;
    if is_dynamic {
        (libomp.set_dynamic)(0);
    }
    pool::note_region();
    FORMING_TEAM.set(threads);
    // SAFETY: the region outlasts its threads, and is what `run_thread` expects.
    unsafe {
        (libomp.push_threads)(at, openmp::thread_id(), threads as c_int);
        (libomp.fork)(at, 1, run_thread, &raw const region);
    }
    if is_dynamic {
        (libomp.set_dynamic)(1);
    }
    team.make_current();
}

unsafe extern "C" fn run_thread(thread: *const c_int, number: *const c_int, region: Pointer) {
    FORMING_TEAM.set(0);
    // SAFETY: libomp passes on the region from `run_region`, with this thread's numbers.
    unsafe {
        let Region { team, captures, processor } = *region.cast::<Region<'_>>();
        // libomp ends its workers only in `exit`, which a program whose main thread has called
        // `pthread_exit` would never reach while they are alive.
        if *number != 0 {
            simrun_sys::thread::mark_as_background();
            // Without this, the benchmark's `short_parallel_kernel` takes over twice as long in one run of three.
            match processor {
                Some(first) if first == scheduler::processor() => _ = Migration::note_sharing(),
                _ => Migration::note_turn(true),
            }
        }
        team.make_current();
        in_place(
            team.region,
            thread.expose_provenance() as u64,
            &later_arguments(number, captures),
        );
    }
}

/// For a signal handler to call first. libomp aborts when it cannot create a thread, and that must
/// end the run with an error instead of being reported as the kernel's crash.
pub fn stop_if_libomp_lacks_threads(signal: c_int) {
    if signal == libc::SIGABRT
        && let threads @ 1.. = FORMING_TEAM.get()
    {
        stop_for_lack_of_threads(format_args!("libomp failed to form a team of {threads}"));
    }
}

/// The answer to a thread that is to combine its part with the result, and then end the reduction.
const COMBINE: c_int = 1;

/// libomp combines the parts within a region. It knows nothing of other teams, which take a lock here.
unsafe extern "C" fn begin_reduction<const WAITS: bool>(
    at: &Ident,
    thread: c_int,
    count: c_int,
    size: usize,
    parts: Pointer,
    combine: Pointer,
    lock: Pointer,
) -> c_int {
    let team = Team::current();
    let is_shared = team.shape.teams > 1 && (team.region == 0 || team.regions_share_results);
    // Atomic updates by one team would race with another team that holds the lock.
    let at = if is_shared { &at.without(Ident::ATOMIC_REDUCTION) } else { at };
    let reduce = if WAITS { libomp().reduce } else { libomp().reduce_nowait };
    let answer = if team.region == 0 {
        COMBINE
    } else {
        // SAFETY: the compiler's arguments.
        unsafe { reduce(at, thread, count, size, parts, combine, lock) }
    };
    if is_shared && answer == COMBINE {
        REDUCTION_GUARD.set(Some(ManuallyDrop::new(pool::lock_reduction())));
    }
    answer
}

unsafe extern "C" fn end_reduction<const WAITS: bool>(at: Location, thread: c_int, lock: Pointer) {
    drop(REDUCTION_GUARD.take().map(ManuallyDrop::into_inner));
    if Team::current().region != 0 {
        let end = if WAITS { libomp().end_reduce } else { libomp().end_reduce_nowait };
        // SAFETY: the compiler's arguments.
        unsafe { end(at, thread, lock) }
    }
}
