//! The libomp that kernels run their threads on.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::{Once, OnceLock};

use simrun_sim_channel::spawn;

use crate::OpenMpUse;
use crate::loader::SharedObject;

pub(crate) type Location = *const Ident;
pub(crate) type Pointer = *mut c_void;

/// libomp's `ident_t`: the place of a construct in the source, with flags in the second word.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Ident([i32; 4], *const c_char);

impl Ident {
    /// The compiler has made code that combines this reduction with atomic updates.
    pub const ATOMIC_REDUCTION: i32 = 0x10;
    /// The loop is a `distribute` loop.
    pub const DISTRIBUTE: i32 = 0x800;

    pub fn has(&self, flag: i32) -> bool {
        self.0[1] & flag != 0
    }

    pub fn without(mut self, flag: i32) -> Self {
        self.0[1] &= !flag;
        self
    }
}

/// The size of libomp's `kmp_task_t`, and the flag of a tied task.
const TASK_BYTES: usize = 40;
const TIED: c_int = 1;

/// A parallel region: the thread's global and local numbers, then what the region captures.
type Outlined = unsafe extern "C" fn(*const c_int, *const c_int, Pointer);
type Reduce =
    unsafe extern "C" fn(Location, c_int, c_int, usize, Pointer, Pointer, Pointer) -> c_int;
type Getter = extern "C" fn() -> c_int;
type Setter = extern "C" fn(c_int);

/// The routines of libomp that the device is built on.
pub(crate) struct Libomp {
    thread_id: unsafe extern "C" fn(Location) -> c_int,
    new_task: unsafe extern "C" fn(Location, c_int, c_int, usize, usize, usize) -> Pointer,
    begin_task: unsafe extern "C" fn(Location, c_int, Pointer),
    end_task: unsafe extern "C" fn(Location, c_int, Pointer),
    /// An address that belongs to the thread's current task. Since libomp 16.
    current_task: Option<extern "C" fn(c_int) -> usize>,
    in_explicit_task: Option<Getter>,
    pub push_threads: unsafe extern "C" fn(Location, c_int, c_int),
    pub fork: unsafe extern "C" fn(Location, c_int, Outlined, ...),
    pub begin_serial_region: unsafe extern "C" fn(Location, c_int),
    pub barrier: unsafe extern "C" fn(Location, c_int),
    /// Each without a barrier, and with one.
    pub reduce: [Reduce; 2],
    pub end_reduce: [unsafe extern "C" fn(Location, c_int, Pointer); 2],
    /// The addresses of the versions for counters of `i32`, `u32`, `i64` and `u64`.
    pub begin_static: [usize; 4],
    pub begin_dynamic: [usize; 4],
    pub end_static: unsafe extern "C" fn(Location, c_int),
    level: Getter,
    max_active_levels: Getter,
    pub thread_number: Getter,
    pub thread_count: Getter,
    pub thread_limit: Getter,
    pub max_threads: Getter,
    pub set_max_threads: Setter,
    pub is_dynamic: Getter,
    pub set_dynamic: Setter,
    /// How many milliseconds an idle thread stays awake.
    pub block_time: Getter,
    pub set_block_time: Setter,
}

static LIBOMP: OnceLock<Libomp> = OnceLock::new();

impl Libomp {
    fn of(library: SharedObject) -> Option<Self> {
        let versions = |name: &str| {
            let [a, b, c, d] =
                ["4", "4u", "8", "8u"].map(|it| library.find(&format!("{name}_{it}"), None));
            Some([a?, b?, c?, d?])
        };
        // SAFETY: the fields have the types that libomp's kmp.h and omp.h declare.
        unsafe {
            Some(Self {
                thread_id: library.function("__kmpc_global_thread_num")?,
                new_task: library.function("__kmpc_omp_task_alloc")?,
                begin_task: library.function("__kmpc_omp_task_begin_if0")?,
                end_task: library.function("__kmpc_omp_task_complete_if0")?,
                current_task: library.function("__kmpc_omp_get_target_async_handle_ptr"),
                in_explicit_task: library.function("omp_in_explicit_task"),
                push_threads: library.function("__kmpc_push_num_threads")?,
                fork: library.function("__kmpc_fork_call")?,
                begin_serial_region: library.function("__kmpc_serialized_parallel")?,
                barrier: library.function("__kmpc_barrier")?,
                reduce: [
                    library.function("__kmpc_reduce_nowait")?,
                    library.function("__kmpc_reduce")?,
                ],
                end_reduce: [
                    library.function("__kmpc_end_reduce_nowait")?,
                    library.function("__kmpc_end_reduce")?,
                ],
                begin_static: versions("__kmpc_for_static_init")?,
                begin_dynamic: versions("__kmpc_dispatch_init")?,
                end_static: library.function("__kmpc_for_static_fini")?,
                level: library.function("omp_get_level")?,
                max_active_levels: library.function("omp_get_max_active_levels")?,
                thread_number: library.function("omp_get_thread_num")?,
                thread_count: library.function("omp_get_num_threads")?,
                thread_limit: library.function("omp_get_thread_limit")?,
                max_threads: library.function("omp_get_max_threads")?,
                set_max_threads: library.function("omp_set_num_threads")?,
                is_dynamic: library.function("omp_get_dynamic")?,
                set_dynamic: library.function("omp_set_dynamic")?,
                block_time: library.function("kmp_get_blocktime")?,
                set_block_time: library.function("kmp_set_blocktime")?,
            })
        }
    }
}

#[inline]
pub(crate) fn libomp() -> &'static Libomp {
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
pub(crate) fn attach(library: SharedObject, in_device_process: bool) -> bool {
    if LIBOMP.get().is_some() {
        return library.find(ANY_ROUTINE, None).is_some();
    }
    let Some(found) = Libomp::of(library) else { return false };
    if LIBOMP.set(found).is_ok() && in_device_process {
        (libomp().level)();
        simrun_sys::libomp::remove_marker_file();
        fit_stacks_to_address_space(library);
        count_the_caller();
    }
    true
}

/// Under `ulimit -v`, shrinks the stacks of libomp's threads so that 4,096 of them fit in half of the
/// address space. By default each is as large as the main thread's, and one full team takes 8 GiB.
fn fit_stacks_to_address_space(library: SharedObject) {
    let is_chosen = ["OMP_STACKSIZE", "KMP_STACKSIZE", "GOMP_STACKSIZE"].map(std::env::var_os)
        != [None, None, None];
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current;
    // SAFETY: these are the types that omp.h declares.
    let routines = unsafe {
        (
            library.function::<extern "C" fn() -> usize>("kmp_get_stacksize_s"),
            library.function::<extern "C" fn(usize)>("kmp_set_stacksize_s"),
        )
    };
    if let (false, Some(limit), (Some(get), Some(set))) = (is_chosen, limit, routines) {
        set(get().min((limit as usize / 2 / 4096).max(1 << 20)));
    }
}

/// Adds to libomp's threads one that only sleeps. It stands for the program's thread, which needs a
/// processor between kernels: idle team threads yield at once only if libomp counts more threads than
/// processors, and otherwise hold up each launch by some 20 µs.
fn count_the_caller() {
    // Without it kernels are only slower.
    let _ = spawn_for_good(c"simrun-caller", || _ = thread_id());
}

/// Calls libomp on a new thread, which then sleeps for ever. When a thread that libomp has met ends,
/// libomp shuts down the helpers that run `nowait` constructs, and the next one crashes or hangs.
fn spawn_for_good(name: &'static CStr, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    spawn(name, || {
        job();
        loop {
            // SAFETY: it has no preconditions.
            unsafe { libc::pause() };
        }
    })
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
    // This starts libomp, which takes the dynamic loader's lock. Only this thread may be holding that.
    let situation = ask();
    ASKED.call_once(|| {
        if spawn_for_good(c"simrun-probe", move || _ = OF_NEW_THREAD.set(ask())).is_ok() {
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
    libomp().current_task.map(|current| current(thread_id()))
}

/// `omp_in_explicit_task`. The task that `in_own_task` makes stands for a team's initial task.
pub(crate) extern "C" fn in_explicit_task() -> c_int {
    let is_explicit = libomp().in_explicit_task.is_some_and(|ask| ask() != 0);
    (is_explicit && OWN_TASK.get().is_none_or(|own| Some(own) != current_task())).into()
}

/// Runs `work` in a task of its own, so that the control variables that it sets end with it.
pub(crate) fn in_own_task<T>(work: impl FnOnce() -> T) -> T {
    let (libomp, thread) = (libomp(), thread_id());
    let location = &Ident([0, 2, 0, 0], c";unknown;unknown;0;0;;".as_ptr());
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
