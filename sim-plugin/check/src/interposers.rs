//! The functions of the C library that the checker stands in front of.
//!
//! Threads and locks tell what happens before what, and `main` marks the end of the constructors.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use simrun_check_engine::SyncEvent;
use simrun_sys::loaded;

use crate::instance::{
    ENGINE, IS_INTERPOSING, give_up, keeping_errno, reset_after_fork, synchronise, with_thread,
};

/// The function of this name that the program would call without the checker.
macro_rules! next {
    ($name:expr, $type:ty) => {{
        static FOUND: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        std::mem::transmute::<usize, $type>($crate::interposers::find_next(
            &FOUND,
            concat!($name, "\0"),
        ))
    }};
}
pub(crate) use next;

#[inline]
pub fn find_next(found: &AtomicUsize, name: &str) -> usize {
    if found.load(Relaxed) == 0 {
        // glibc before 2.36 would give the oldest version of a condition variable's functions.
        let is_versioned = ["pthread_cond_wait\0", "pthread_cond_timedwait\0"].contains(&name);
        // SAFETY: the texts are terminated.
        let next = unsafe {
            match is_versioned {
                true => {
                    libc::dlvsym(libc::RTLD_NEXT, name.as_ptr().cast(), c"GLIBC_2.3.2".as_ptr())
                }
                false => libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()),
            }
        };
        if next.is_null() {
            found.store(find_in_runtimes(name), Relaxed);
        } else {
            found.store(next.addr(), Relaxed);
        }
    }
    found.load(Relaxed)
}

/// Looks in the C library and libomp by name, since they need not follow the checker in the search order.
#[cold]
fn find_in_runtimes(name: &str) -> usize {
    let find = |file: &std::ffi::CStr| {
        // SAFETY: the texts are terminated, and nothing is loaded.
        unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr().cast()).addr())
        }
    };
    let found = [c"libc.so.6", c"libomp.so.5", c"libomp.so"]
        .into_iter()
        .filter_map(find)
        .find(|it| *it != 0);
    found.unwrap_or_else(|| give_up(format_args!("find {}", name.trim_end_matches('\0'))))
}

type Main = unsafe extern "C-unwind" fn(c_int, usize, usize) -> c_int;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        crate::instance::create_allocator_key();
        let is_ours = |name| {
            loaded::symbol(name).is_some_and(|it| loaded::this_object().holds(it.addr().get()))
        };
        // Once a search has failed, `dlsym` frees its message, so `free` must be looked up before that.
        // SAFETY: this frees a new allocation.
        unsafe { libc::free(std::hint::black_box(libc::malloc(1))) };
        IS_INTERPOSING.store(is_ours(c"free") && is_ours(c"pthread_create"), Relaxed);
        // The runtime looks for the checker among the global libraries, and a checked library that is
        // opened with `RTLD_LOCAL` would not put it there.
        if !IS_INTERPOSING.load(Relaxed) {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL;
            // SAFETY: the name is a C string, and nothing new is loaded.
            unsafe { libc::dlopen(loaded::this_object().name.as_ptr(), flags) };
        }
        // SAFETY: the handler waits for no lock.
        unsafe { simrun_sys::fork::in_child(reset_after_fork) };
    }
    construct
};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __libc_start_main(
    main: usize,
    count: c_int,
    words: usize,
    init: usize,
    fini: usize,
    loader: usize,
    stack: usize,
) -> c_int {
    static MAIN: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C-unwind" fn start(count: c_int, words: usize, environment: usize) -> c_int {
        keeping_errno(|| ENGINE.constructors_have_run());
        // SAFETY: it is the program's `main`.
        let status = unsafe {
            std::mem::transmute::<usize, Main>(MAIN.load(Relaxed))(count, words, environment)
        };
        // No synchronisation follows the last statements of `main`, so their races are looked for here.
        synchronise(|_| Some(SyncEvent::Flush));
        status
    }
    type Start =
        unsafe extern "C-unwind" fn(Main, c_int, usize, usize, usize, usize, usize) -> c_int;
    MAIN.store(main, Relaxed);
    // SAFETY: these are the arguments of the program's entry point.
    unsafe { next!("__libc_start_main", Start)(start, count, words, init, fini, loader, stack) }
}

type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> c_int;

/// Whether an object is one of the runtimes, whose threads and locks order nothing that the program may rely on.
pub fn is_runtime(object: &loaded::Object) -> bool {
    object.is_named(&["libomp", "libiomp", "libsimrun_", "libcuda.so", "libgcc_s", "libarcher"])
}

fn is_programs(caller: usize) -> bool {
    /// The answers for recent callers. Each entry is a caller shifted left, with the answer in bit 0.
    static KNOWN: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; _];
    let slot = &KNOWN[caller % KNOWN.len()];
    let mut known = slot.load(Relaxed);
    if known >> 1 != caller {
        let is_runtime = loaded::containing(caller).is_some_and(|it| is_runtime(&it));
        known = caller << 1 | usize::from(!is_runtime);
        slot.store(known, Relaxed);
    }
    known & 1 != 0
}

fn step(is_wanted: bool, caller: usize, event: SyncEvent<'_>) {
    if is_wanted {
        synchronise(|_| is_programs(caller).then_some(event));
    }
}

/// Wraps functions of up to four arguments. Each group gives the index of the argument that is released
/// before the call, and of the one that is acquired after it.
macro_rules! wrap {
    ($($($name:literal)* => $released:expr, $acquired:expr;)*) => {$($(
        const _: () = {
            unsafe extern "C-unwind" fn body(a: usize, b: usize, c: usize, d: usize, caller: usize) -> c_int {
                let (released, acquired): (Option<usize>, Option<usize>) = ($released, $acquired);
                if let Some(index) = released {
                    step(ENGINE.is_recording(), caller, SyncEvent::Release([a, b][index]));
                }
                // SAFETY: the program asked for this.
                let result = unsafe { next!($name, Function)(a, b, c, d) };
                if let Some(index) = acquired {
                    step(ENGINE.is_recording(), caller, SyncEvent::Acquire([a, b][index]));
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
    step(true, caller, SyncEvent::ThreadCreate);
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
    step(error == 0, caller, SyncEvent::ThreadJoin(thread));
    error
}
with_caller!("pthread_join", "r8", join);

/// Only `nowait` constructs and asynchronous routines create their tasks with this function of libomp's.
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
    with_thread(|thread| thread.creates_nowait = true);
    task
}
