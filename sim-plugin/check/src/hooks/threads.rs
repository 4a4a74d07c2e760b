//! The program's own threads and locks. Those of the runtimes order nothing that it may rely on.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use simrun_events::findings::Stack;

use crate::order::{self, Strand};
use crate::thread;

type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> c_int;

const RUNTIMES: [&str; 5] = ["/libomp", "/libiomp", "/libsimrun_", "/libgcc_s", "/libarcher"];

fn is_programs(caller: usize) -> bool {
    /// Callers, each shifted to make room for the answer.
    static KNOWN: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; _];
    let slot = &KNOWN[caller % KNOWN.len()];
    let mut known = slot.load(Relaxed);
    if known >> 1 != caller {
        let frames = Stack::of_instruction(caller);
        let is_runtime =
            frames.iter().any(|it| RUNTIMES.iter().any(|name| it.object.contains(name)));
        known = caller << 1 | usize::from(!is_runtime);
        slot.store(known, Relaxed);
    }
    known & 1 != 0
}

fn step(is_wanted: bool, caller: usize, step: impl FnOnce(&mut Strand)) {
    if is_wanted {
        thread::with(|thread| is_programs(caller).then(|| step(&mut thread.strand)));
    }
}

/// Wraps functions, with the arguments that are released before each and acquired after it.
macro_rules! wrap {
    ($($($name:literal)* => $released:expr, $acquired:expr;)*) => {$($(
        const _: () = {
            unsafe extern "C-unwind" fn body(a: usize, b: usize, c: usize, d: usize, caller: usize) -> c_int {
                let (released, acquired): (Option<usize>, Option<usize>) = ($released, $acquired);
                if let Some(index) = released {
                    step(order::is_tracing(), caller, |strand| strand.release([a, b][index]));
                }
                // SAFETY: the program asked for this.
                let result = unsafe { next!($name, Function)(a, b, c, d) };
                if let Some(index) = acquired {
                    step(order::is_tracing(), caller, |strand| strand.acquire([a, b][index]));
                }
                result
            }
            with_caller!($name, "r8", body);
        };
    )*)*};
}

wrap! {
    "pthread_mutex_lock" "pthread_mutex_trylock" "pthread_mutex_timedlock" "pthread_mutex_clocklock"
    "pthread_rwlock_rdlock" "pthread_rwlock_tryrdlock" "pthread_rwlock_timedrdlock"
    "pthread_rwlock_wrlock" "pthread_rwlock_trywrlock" "pthread_rwlock_timedwrlock"
    "pthread_rwlock_clockrdlock" "pthread_rwlock_clockwrlock" "pthread_spin_lock" "pthread_spin_trylock"
    "sem_wait" "sem_trywait" "sem_timedwait" "sem_clockwait" => None, Some(0);
    "pthread_mutex_unlock" "pthread_rwlock_unlock" "pthread_spin_unlock" "sem_post" => Some(0), None;
    "pthread_cond_wait" "pthread_cond_timedwait" "pthread_cond_clockwait" => Some(1), Some(1);
    "pthread_barrier_wait" => Some(0), Some(0);
}

unsafe extern "C-unwind" fn create(a: usize, b: usize, c: usize, d: usize, caller: usize) -> c_int {
    step(true, caller, Strand::spawn);
    // SAFETY: the program asked for this.
    unsafe { next!("pthread_create", Function)(a, b, c, d) }
}
with_caller!("pthread_create", "r8", create);

unsafe extern "C-unwind" fn join(
    thread: usize,
    b: usize,
    c: usize,
    d: usize,
    caller: usize,
) -> c_int {
    // SAFETY: the program asked for this.
    let error = unsafe { next!("pthread_join", Function)(thread, b, c, d) };
    step(error == 0, caller, |strand| strand.join(thread));
    error
}
with_caller!("pthread_join", "r8", join);

/// Only `nowait` constructs and asynchronous routines make their tasks with this.
#[unsafe(no_mangle)]
unsafe extern "C" fn __kmpc_omp_target_task_alloc(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    device: usize,
) -> usize {
    type Allocate = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
    // SAFETY: these are the compiler's arguments.
    let task = unsafe { next!("__kmpc_omp_target_task_alloc", Allocate)(a, b, c, d, e, f, device) };
    thread::with(|thread| thread.strand.makes_nowait = true);
    task
}
