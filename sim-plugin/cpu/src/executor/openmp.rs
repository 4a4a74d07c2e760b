//! The libomp that kernels run their threads on.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Once, OnceLock};

use serde::{Deserialize, Serialize};
use simrun_sys::libomp::{Ident, TASK_BYTES, TIED, TeamRoutines};
use simrun_sys::limits;
use simrun_sys::loaded::Handle;
use simrun_sys::thread::spawn_permanent;

/// What an image's code may do with libomp, judged by its imports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OpenMpUse {
    /// It does not use libomp, so any thread can run it.
    None,
    /// It starts teams and threads, or asks about teams.
    Runs,
    /// It may also ask for a thread's number, or how many there are.
    CountsThreads,
    /// It may also set control variables, or call a library that uses libomp in any way.
    Configures,
}

static LIBOMP: OnceLock<TeamRoutines> = OnceLock::new();

#[inline]
pub(crate) fn libomp() -> &'static TeamRoutines {
    LIBOMP.get().expect("an image that needs libomp loads only once there is one")
}

/// libomp's number for the calling thread, which it takes for an initial thread if it is new to it.
pub(crate) fn thread_id() -> c_int {
    // SAFETY: the location may be null.
    unsafe { (libomp().thread_id)(std::ptr::null()) }
}

/// A routine that any libomp has.
pub(crate) const ANY_ROUTINE: &str = "__kmpc_fork_call";

/// Whether a library is libomp or needs it. If so, kernels will run on that libomp.
pub(crate) fn attach(library: Handle, in_device_process: bool) -> bool {
    if LIBOMP.get().is_some() {
        return library.find(ANY_ROUTINE, None).is_some();
    }
    let Ok(found) = TeamRoutines::bind(library) else { return false };
    if LIBOMP.set(found).is_ok() && in_device_process {
        (libomp().level)();
        simrun_sys::libomp::remove_marker_file();
        fit_stacks_to_address_space();
        count_the_caller();
    }
    true
}

/// Under `ulimit -v`, shrinks the stacks of libomp's threads so that 4,096 of them fit in half of the
/// address space. By default each is as large as the main thread's, and one full team takes 8 GiB.
fn fit_stacks_to_address_space() {
    let is_chosen = ["OMP_STACKSIZE", "KMP_STACKSIZE", "GOMP_STACKSIZE"].map(std::env::var_os)
        != [None, None, None];
    if let Some(limit) = limits::address_space().filter(|_| !is_chosen) {
        (libomp().set_stack_size)((libomp().stack_size)().min((limit / 2 / 4096).max(1 << 20)));
    }
}

/// Adds to libomp's threads one that only sleeps. It stands for the program's thread, which needs a
/// processor between kernels: idle team threads yield at once only if libomp counts more threads than
/// processors, and otherwise hold up each launch. Without it, the benchmark's `short_parallel_kernel`
/// takes twice as long (60 µs against 31 µs on two busy cores).
fn count_the_caller() {
    // Without it kernels are only slower.
    let _ = spawn_permanent(c"simrun-caller", || _ = thread_id());
}

/// What a call may do with libomp, given that it goes to libomp or to a library that needs it.
pub(crate) fn use_of(name: &str) -> OpenMpUse {
    /// Parts of the names of routines whose answers or effects differ from thread to thread.
    const COUNTING: [&str; 7] = [
        "get_thread_num",
        "get_num_threads",
        "ancestor_thread_num",
        "team_size",
        "_affinity",
        "_bound_",
        "threadprivate",
    ];
    let is_libomp = ["__kmpc_", "omp_", "llvm_omp_"].iter().any(|start| name.starts_with(start));
    if !is_libomp || name.starts_with("omp_set_") {
        OpenMpUse::Configures
    } else if COUNTING.iter().any(|part| name.contains(part)) {
        OpenMpUse::CountsThreads
    } else {
        OpenMpUse::Runs
    }
}

/// Whether libomp sees this thread as it would a new one: in no parallel region, as its hidden helper
/// threads always are, and with the control variables that the environment gives.
#[inline]
pub(crate) fn is_like_new_thread() -> bool {
    static ASKED: Once = Once::new();
    static OF_NEW_THREAD: OnceLock<[c_int; 4]> = OnceLock::new();
    let Some(libomp) = LIBOMP.get() else { return true };
    let questions = [libomp.level, libomp.max_threads, libomp.is_dynamic, libomp.max_active_levels];
    let ask = move || questions.map(|question| question());
    // This may start libomp, which takes the dynamic loader's lock. This thread may be holding that
    // lock, so it must ask before the probing thread does.
    let situation = ask();
    ASKED.call_once(|| {
        if spawn_permanent(c"simrun-probe", move || _ = OF_NEW_THREAD.set(ask())).is_ok() {
            OF_NEW_THREAD.wait();
        }
    });
    OF_NEW_THREAD.get() == Some(&situation)
}

thread_local! {
    /// The innermost task that `in_own_task` has made on this thread.
    static OWN_TASK: Cell<Option<usize>> = const { Cell::new(None) };
}

fn current_task() -> Option<usize> {
    libomp().current_task.ok().map(|current| current(thread_id()))
}

/// `omp_in_explicit_task`. The task that `in_own_task` makes stands for a team's initial task.
pub(crate) extern "C" fn in_explicit_task() -> c_int {
    let is_explicit = libomp().in_explicit_task.is_ok_and(|ask| ask() != 0);
    (is_explicit && OWN_TASK.get().is_none_or(|own| Some(own) != current_task())).into()
}

/// Runs `work` in a task of its own, so that the control variables that it sets end with it.
pub(crate) fn in_own_task<T>(work: impl FnOnce() -> T) -> T {
    let (libomp, thread) = (libomp(), thread_id());
    let location: &'static Ident = &Ident::UNKNOWN;
    // SAFETY: this is the sequence that clang emits for `#pragma omp task if(0)`.
    unsafe {
        let task = (libomp.new_task)(location, thread, TIED, TASK_BYTES, 0, 0);
        (libomp.begin_task)(location, thread, task);
        let outer = OWN_TASK.replace(current_task());
        let result = work();
        OWN_TASK.set(outer);
        (libomp.end_task)(location, thread, task);
        result
    }
}
