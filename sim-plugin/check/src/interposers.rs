//! The functions of the C library that the checker stands in front of.
//!
//! The allocator tells the extent of each object on the heap, and when it is gone. Threads and locks
//! tell what happens before what. Input counts as a write, and `main` marks the end of the constructors.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use simrun_check_engine::{Access, SyncEvent};
use simrun_sys::loaded;

use crate::instance::{
    ENGINE, IS_INTERPOSING, IS_OFF, give_up, host_access, keeping_errno, reset_after_fork,
    synchronise, with_thread,
};

/// The function of this name that the program would call without the checker.
macro_rules! next {
    ($name:expr, $type:ty) => {{
        static FOUND: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        std::mem::transmute::<usize, $type>(find_next(&FOUND, concat!($name, "\0")))
    }};
}

#[inline]
fn find_next(found: &AtomicUsize, name: &str) -> usize {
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

type Memory = *mut c_void;

unsafe extern "C" {
    fn __libc_memalign(align: usize, len: usize) -> Memory;
    fn __libc_calloc(count: usize, len: usize) -> Memory;
    fn __libc_free(memory: Memory);
}

/// The checker's own memory, which must not come through the functions below.
struct OwnAllocator;

#[global_allocator]
static ALLOCATOR: OwnAllocator = OwnAllocator;

// SAFETY: these are glibc's allocator, whose `calloc` aligns to 16 bytes.
unsafe impl GlobalAlloc for OwnAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout's alignment is a power of two.
        unsafe { __libc_memalign(layout.align(), layout.size()).cast() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: what is filled has just been allocated.
        unsafe {
            if layout.align() <= 16 {
                return __libc_calloc(1, layout.size()).cast();
            }
            let memory = self.alloc(layout);
            memory.as_mut().inspect(|_| memory.write_bytes(0, layout.size()));
            memory
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { __libc_free(memory.cast()) }
    }
}

/// An object is followed only if its `free` will come here too.
fn is_followed(memory: Memory) -> bool {
    !memory.is_null() && IS_INTERPOSING.load(Relaxed) && !IS_OFF.load(Relaxed)
}

fn allocated(memory: Memory, len: usize) -> Memory {
    if is_followed(memory) {
        ENGINE.add_heap_object(memory.addr(), len);
    }
    memory
}

fn freed(memory: Memory) {
    is_followed(memory).then(|| ENGINE.remove_heap_object(memory.addr()).map(release));
}

fn release(bytes: Range<usize>) {
    if ENGINE.watches(bytes.start, bytes.len()) {
        keeping_errno(|| with_thread(|thread| ENGINE.release(&mut thread.state, bytes)));
    }
}

macro_rules! allocators {
    ($($name:ident($($argument:ident),*) => $len:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> Memory {
            // SAFETY: the program asked for this.
            allocated(unsafe { next!(stringify!($name), unsafe extern "C" fn($($argument: usize),*) -> Memory)($($argument),*) }, $len)
        }
    )*};
}

allocators! {
    malloc(len) => len;
    calloc(count, len) => count.wrapping_mul(len);
    aligned_alloc(align, len) => len;
    memalign(align, len) => len;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(memory: *mut Memory, align: usize, len: usize) -> c_int {
    // SAFETY: the program asked for this.
    unsafe {
        let error = next!(
            "posix_memalign",
            unsafe extern "C" fn(*mut Memory, usize, usize) -> c_int
        )(memory, align, len);
        if error == 0 {
            allocated(*memory, len);
        }
        error
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(memory: Memory, len: usize) -> Memory {
    freed(memory);
    // SAFETY: the program asked for this.
    allocated(
        unsafe { next!("realloc", unsafe extern "C" fn(Memory, usize) -> Memory)(memory, len) },
        len,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(memory: Memory) {
    // `dlsym` itself frees null, and may be looking this function up.
    if !memory.is_null() {
        freed(memory);
        // SAFETY: the program asked for this.
        unsafe { next!("free", unsafe extern "C" fn(Memory))(memory) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(memory: Memory, len: usize) -> c_int {
    release(memory.addr()..memory.addr().saturating_add(len));
    // SAFETY: the program asked for this.
    unsafe { next!("munmap", unsafe extern "C" fn(Memory, usize) -> c_int)(memory, len) }
}

type Main = unsafe extern "C-unwind" fn(c_int, usize, usize) -> c_int;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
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

/// Input counts as a write even where it brings the bytes that were there.
macro_rules! inputs {
    ($($name:literal: |$($argument:ident),*; $result:ident| $start:expr, $len:expr;)*) => {$(
        const _: () = {
            unsafe extern "C-unwind" fn body($($argument: usize,)* caller: usize) -> isize {
                // SAFETY: the program asked for this.
                let result = unsafe { next!($name, unsafe extern "C-unwind" fn($($argument: usize),*) -> isize)($($argument),*) };
                let $result = result.max(0) as usize;
                host_access(Access::new($start, $len, true, caller));
                result
            }
            with_caller!($name, "r8", body);
        };
    )*};
}

inputs! {
    "fread": |to, size, count, stream; read| to, read * size;
    "read": |file, to, len, unused; read| to, read;
    "pread": |file, to, len, offset; read| to, read;
    "pread64": |file, to, len, offset; read| to, read;
    "recv": |socket, to, len, flags; read| to, read.min(len);
}

type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> c_int;

/// The threads and locks of these libraries order nothing that the program may rely on.
const RUNTIMES: [&str; 6] =
    ["/libomp", "/libiomp", "/libsimrun_", "/libcuda.so", "/libgcc_s", "/libarcher"];

fn is_programs(caller: usize) -> bool {
    /// The answers for recent callers. Each entry is a caller shifted left, with the answer in bit 0.
    static KNOWN: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; _];
    let slot = &KNOWN[caller % KNOWN.len()];
    let mut known = slot.load(Relaxed);
    if known >> 1 != caller {
        let file = loaded::containing(caller).map(|it| it.name.to_string_lossy());
        let is_runtime = file.is_some_and(|file| RUNTIMES.iter().any(|name| file.contains(name)));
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
