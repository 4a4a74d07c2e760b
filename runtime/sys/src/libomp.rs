//! LLVM's libomp, which a program loads beside Simrun's runtime.
//!
//! Its functions are looked up at run time, so that building needs no libomp. They come in three tables,
//! each of which is bound all at once, because a look-up takes the dynamic loader's lock: those that the
//! runtime calls, those that a virtual device builds its teams on, and those that describe places.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::loaded::{self, Handle};

/// Its SONAME in Debian's builds of LLVM, and in others.
pub const NAMES: [&str; 2] = ["libomp.so.5", "libomp.so"];

/// `ident_t`: where in the source a call comes from.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ident {
    /// The second word holds the flags, and the others are reserved.
    words: [i32; 4],
    /// `;file;function;line;column;;`, or null.
    pub text: *const c_char,
}

impl Ident {
    /// A place that the compiler did not record.
    pub const UNKNOWN: Self =
        Self { words: [0, 2, 0, 0], text: c";unknown;unknown;0;0;;".as_ptr() };
    /// The flag of a reduction for which the compiler has also made code with atomic updates.
    pub const ATOMIC_REDUCTION: i32 = 0x10;
    /// The flag of a `distribute` loop.
    pub const DISTRIBUTE: i32 = 0x800;

    /// Whether a flag is set.
    pub fn has(&self, flag: i32) -> bool {
        self.words[1] & flag != 0
    }

    /// A copy in which a flag is cleared.
    pub fn without(mut self, flag: i32) -> Self {
        self.words[1] &= !flag;
        self
    }
}

/// The source location that most of libomp's routines take first.
pub type Location = *const Ident;
/// A pointer that libomp only passes on.
pub type Pointer = *mut c_void;

/// The size of `kmp_task_t`.
pub const TASK_BYTES: usize = 40;
/// The flag of a tied task.
pub const TIED: c_int = 1;

/// `kmp_depend_info_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dependence {
    address: usize,
    len: usize,
    flags: u8,
}

/// `kmp_task_t`, followed by room that libomp leaves to its maker.
#[repr(C)]
struct Task {
    _libomp: [u8; TASK_BYTES],
    work: *mut Box<dyn FnOnce() + Send>,
}

type TaskEntry = unsafe extern "C" fn(i32, *mut Task) -> i32;

/// A function of libomp's that this process lacks.
#[derive(Clone, Copy, Debug)]
pub struct Missing(&'static CStr);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "LLVM's libomp is not loaded, or lacks {:?}; link with clang -fopenmp", self.0)
    }
}

/// Defines a table of libomp's routines, and `bind`, which looks them all up in a library.
macro_rules! routines {
    (
        $(#[$about:meta])* $visibility:vis struct $table:ident;
        required { $($(#[$doc:meta])* $name:ident = $symbol:literal: $type:ty,)* }
        optional { $($(#[$maybe_doc:meta])* $maybe:ident = $maybe_symbol:literal: $maybe_type:ty,)* }
    ) => {
        $(#[$about])*
        $visibility struct $table {
            $(#[doc = concat!("`", stringify!($symbol), "`")] $(#[$doc])* pub $name: $type,)*
            $(#[doc = concat!("`", stringify!($maybe_symbol), "`")] $(#[$maybe_doc])*
            pub $maybe: Result<$maybe_type, Missing>,)*
        }

        impl $table {
            /// Looks the routines up in a library and in those that it needs.
            pub fn bind(library: Handle) -> Result<Self, Missing> {
                // SAFETY: the fields have the types that libomp's kmp.h and omp.h declare.
                unsafe {
                    Ok(Self {
                        $($name: library.bind($symbol).ok_or(Missing($symbol))?,)*
                        $($maybe: library.bind($maybe_symbol).ok_or(Missing($maybe_symbol)),)*
                    })
                }
            }
        }
    };
}

/// The body of a parallel region. It takes the thread's global and local numbers, and one capture.
pub type Outlined = unsafe extern "C" fn(*const c_int, *const c_int, Pointer);
type Reduce =
    unsafe extern "C" fn(Location, c_int, c_int, usize, Pointer, Pointer, Pointer) -> c_int;
type Getter = extern "C" fn() -> c_int;
type Setter = extern "C" fn(c_int);

routines! {
    /// The routines that the runtime calls.
    struct RuntimeRoutines;
    required {
        target_offload = c"__kmpc_get_target_offload": Getter,
        default_device = c"omp_get_default_device": Getter,
        thread_id = c"__kmpc_global_thread_num": unsafe extern "C" fn(Location) -> c_int,
        all_threads = c"__kmpc_global_num_threads": unsafe extern "C" fn(Location) -> c_int,
    }
    optional {
        new_task = c"__kmpc_omp_target_task_alloc":
            unsafe extern "C" fn(Location, c_int, c_int, usize, usize, TaskEntry, i64) -> *mut Task,
        start_task = c"__kmpc_omp_task_with_deps": unsafe extern "C" fn(
            Location, c_int, *mut Task, c_int, *mut Dependence, c_int, *mut Dependence
        ) -> c_int,
        wait = c"__kmpc_omp_wait_deps":
            unsafe extern "C" fn(Location, c_int, c_int, *mut Dependence, c_int, *mut Dependence),
        connect = c"ompt_libomp_connect": unsafe extern "C" fn(*const ToolResult),
    }
}

routines! {
    /// The routines that a virtual device builds its teams on.
    pub struct TeamRoutines;
    required {
        fork = c"__kmpc_fork_call": unsafe extern "C" fn(Location, c_int, Outlined, ...),
        thread_id = c"__kmpc_global_thread_num": unsafe extern "C" fn(Location) -> c_int,
        new_task = c"__kmpc_omp_task_alloc":
            unsafe extern "C" fn(Location, c_int, c_int, usize, usize, usize) -> Pointer,
        begin_task = c"__kmpc_omp_task_begin_if0": unsafe extern "C" fn(Location, c_int, Pointer),
        end_task = c"__kmpc_omp_task_complete_if0": unsafe extern "C" fn(Location, c_int, Pointer),
        push_threads = c"__kmpc_push_num_threads": unsafe extern "C" fn(Location, c_int, c_int),
        begin_serial_region = c"__kmpc_serialized_parallel": unsafe extern "C" fn(Location, c_int),
        barrier = c"__kmpc_barrier": unsafe extern "C" fn(Location, c_int),
        reduce = c"__kmpc_reduce": Reduce,
        reduce_nowait = c"__kmpc_reduce_nowait": Reduce,
        end_reduce = c"__kmpc_end_reduce": unsafe extern "C" fn(Location, c_int, Pointer),
        end_reduce_nowait = c"__kmpc_end_reduce_nowait": unsafe extern "C" fn(Location, c_int, Pointer),
        static_i32 = c"__kmpc_for_static_init_4": BeginStatic<i32>,
        static_u32 = c"__kmpc_for_static_init_4u": BeginStatic<u32>,
        static_i64 = c"__kmpc_for_static_init_8": BeginStatic<i64>,
        static_u64 = c"__kmpc_for_static_init_8u": BeginStatic<u64>,
        end_static = c"__kmpc_for_static_fini": unsafe extern "C" fn(Location, c_int),
        dynamic_i32 = c"__kmpc_dispatch_init_4": BeginDynamic<i32>,
        dynamic_u32 = c"__kmpc_dispatch_init_4u": BeginDynamic<u32>,
        dynamic_i64 = c"__kmpc_dispatch_init_8": BeginDynamic<i64>,
        dynamic_u64 = c"__kmpc_dispatch_init_8u": BeginDynamic<u64>,
        level = c"omp_get_level": Getter,
        max_active_levels = c"omp_get_max_active_levels": Getter,
        thread_number = c"omp_get_thread_num": Getter,
        thread_count = c"omp_get_num_threads": Getter,
        thread_limit = c"omp_get_thread_limit": Getter,
        max_threads = c"omp_get_max_threads": Getter,
        set_max_threads = c"omp_set_num_threads": Setter,
        is_dynamic = c"omp_get_dynamic": Getter,
        set_dynamic = c"omp_set_dynamic": Setter,
        /// gives the number of milliseconds for which an idle thread stays awake.
        block_time = c"kmp_get_blocktime": Getter,
        set_block_time = c"kmp_set_blocktime": Setter,
        stack_size = c"kmp_get_stacksize_s": extern "C" fn() -> usize,
        set_stack_size = c"kmp_set_stacksize_s": extern "C" fn(usize),
    }
    optional {
        /// gives an address that belongs to the thread's current task. It exists since libomp 16.
        current_task = c"__kmpc_omp_get_target_async_handle_ptr": extern "C" fn(c_int) -> usize,
        in_explicit_task = c"omp_in_explicit_task": Getter,
    }
}

/// Starts a loop with a static schedule. After the location and the thread it takes the schedule, where
/// to say whether the thread has the last iteration, the bounds and stride to narrow, the step and the chunk.
pub type BeginStatic<T> =
    unsafe extern "C" fn(Location, c_int, c_int, *mut c_int, *mut T, *mut T, *mut T, T, T);
/// Starts any other loop. After the location and the thread it takes the schedule, bounds, step and chunk.
pub type BeginDynamic<T> = unsafe extern "C" fn(Location, c_int, c_int, T, T, T, T);

routines! {
    /// The routines that describe the program's places.
    struct PlaceRoutines;
    required {
        count = c"omp_get_num_places": Getter,
        size = c"omp_get_place_num_procs": extern "C" fn(c_int) -> c_int,
        list = c"omp_get_place_proc_ids": unsafe extern "C" fn(c_int, *mut c_int),
    }
    optional {}
}

/// The program's libomp, bound at its first use.
#[inline]
fn runtime() -> Result<&'static RuntimeRoutines, Missing> {
    static ROUTINES: OnceLock<RuntimeRoutines> = OnceLock::new();
    // The call that follows may be the one that starts libomp.
    crate::environment::ensure_list();
    match ROUTINES.get() {
        Some(routines) => Ok(routines),
        // No lock is held across `dlsym`: a library's constructor may be here with the loader's lock.
        None => RuntimeRoutines::bind(Handle::GLOBAL).map(|bound| ROUTINES.get_or_init(|| bound)),
    }
}

/// Loads libomp into a program that lacks it. One that has nothing but target regions calls nothing
/// of libomp's itself, so a linker that is given `--as-needed` leaves it out.
pub fn load() {
    if loaded::symbol(c"__kmpc_get_target_offload").is_some() {
        return;
    }
    // The loader would search this library's folders, but libomp lies in one of the program's.
    let folders = loaded::program_search_path().into_iter().chain([PathBuf::new()]);
    // SAFETY: libomp is the library that the program was built for.
    let open = |path: PathBuf| unsafe { Handle::open(path.as_ref(), libc::RTLD_GLOBAL) }.is_ok();
    folders.flat_map(|folder| NAMES.map(|name| folder.join(name))).any(open);
}

/// `OMP_TARGET_OFFLOAD` as libomp has parsed it: 0 is `disabled`, 1 `default` and 2 `mandatory`.
pub fn target_offload() -> Result<i32, Missing> {
    Ok((runtime()?.target_offload)())
}

/// The calling task's default device.
#[inline]
pub fn default_device() -> Result<i32, Missing> {
    Ok((runtime()?.default_device)())
}

/// libomp's number for the calling thread, which becomes one of libomp's if it is not yet.
pub fn thread_number() -> Result<i32, Missing> {
    // SAFETY: it has no preconditions.
    Ok(unsafe { (runtime()?.thread_id)(&Ident::UNKNOWN) })
}

/// Whether libomp has several threads, and exactly one for each processor.
#[inline]
pub fn just_fills_the_machine() -> bool {
    runtime().is_ok_and(|libomp| {
        // SAFETY: it has no preconditions.
        let threads = unsafe { (libomp.all_threads)(&Ident::UNKNOWN) };
        // `omp_get_num_procs` would bind the calling thread to a place, under `OMP_PROC_BIND`.
        threads > 1 && threads as usize == crate::scheduler::processors()
    })
}

/// How many hidden helper threads libomp has room for. It numbers them from 1, after the first thread.
pub fn helper_threads() -> i32 {
    let asked = crate::environment::at_start("LIBOMP_NUM_HIDDEN_HELPER_THREADS");
    // These are the default and the limit in libomp's `kmp_settings.cpp`.
    asked.and_then(|count| count.to_str()?.trim().parse().ok()).unwrap_or(8).min(16)
}

/// `ompt_data_t`, and also `ompt_id_t`.
pub type ToolData = u64;
/// `ompt_function_lookup_t`
pub type ToolLookup = unsafe extern "C" fn(*const c_char) -> *mut c_void;

/// `ompt_start_tool_result_t`
#[repr(C)]
pub struct ToolResult {
    /// Called with the host's device number when OMPT starts. It returns 1 to stay active.
    pub initialize: unsafe extern "C" fn(ToolLookup, i32, *mut ToolData) -> i32,
    /// Called when OMPT ends.
    pub finalize: extern "C" fn(*mut ToolData),
    /// The word that both get.
    pub data: ToolData,
}

/// Starts libomp, which calls `initialize` if the program has an OMPT tool. A libomp that was built
/// without OMPT calls nothing.
pub fn connect_tool(connection: &'static ToolResult) {
    if let Ok(connect) = runtime().and_then(|libomp| libomp.connect) {
        // SAFETY: it lives for ever, and libomp only reads it.
        unsafe { connect(connection) };
    }
}

/// The dependences of some `omp_depend_t` objects.
///
/// # Safety
/// `objects` must hold `count` initialised depend objects.
pub unsafe fn dependences_of(objects: *const *const Dependence, count: usize) -> Vec<Dependence> {
    let of_object = |index| {
        // SAFETY: an object points to its dependences; the record before them holds their number.
        unsafe {
            let first = *objects.add(index);
            std::slice::from_raw_parts(first, (*first.sub(1)).address)
        }
    };
    (0..count).flat_map(of_object).copied().collect()
}

/// Runs `work` as a deferred target task, once its dependences are met. It must not panic.
pub fn defer(
    mut dependences: Vec<Dependence>,
    work: impl FnOnce() + Send + 'static,
) -> Result<(), Missing> {
    unsafe extern "C" fn run(_thread: i32, task: *mut Task) -> i32 {
        // SAFETY: libomp runs the task below once.
        let work = unsafe { Box::from_raw((*task).work) };
        work();
        0
    }

    let at: &'static Ident = &Ident::UNKNOWN;
    let (thread, count) = (thread_number()?, dependences.len() as i32);
    let (new_task, start_task) = (runtime()?.new_task?, runtime()?.start_task?);
    // SAFETY: the task has room for `work`, and libomp is done with the list when it returns.
    unsafe {
        let task = new_task(at, thread, TIED, size_of::<Task>(), 0, run, -1);
        (*task).work = Box::into_raw(Box::new(Box::new(work)));
        start_task(at, thread, task, count, dependences.as_mut_ptr(), 0, null_mut());
    }
    Ok(())
}

/// Waits for the tasks that a construct depends on.
///
/// # Safety
/// The arguments must be those that the compiler passed for a construct.
pub unsafe fn wait_for(
    at: *const Ident,
    thread: i32,
    count: i32,
    list: *mut Dependence,
) -> Result<(), Missing> {
    if count > 0 {
        // SAFETY: the caller's promise.
        unsafe { runtime()?.wait?(at, thread, count, list, 0, null_mut()) };
    }
    Ok(())
}

static PLACES: OnceLock<Option<PlaceRoutines>> = OnceLock::new();

/// Prepares for [`bound_processors`]. The look-ups take the dynamic loader's lock, so they cannot wait
/// until a device starts: a library's constructor may hold that lock while it waits for the same start.
pub fn find_places() {
    // A libomp that came with a library from `dlopen` is not among the global symbols.
    let by_name = || PlaceRoutines::bind(NAMES.into_iter().find_map(Handle::of_loaded)?).ok();
    PLACES.get_or_init(|| PlaceRoutines::bind(Handle::GLOBAL).ok().or_else(by_name));
}

/// The processors of all the program's OpenMP places, if it binds its threads. A process that one of
/// those threads starts would otherwise inherit that thread's place alone.
pub fn bound_processors() -> Option<Vec<usize>> {
    let binding = ["OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"];
    binding.iter().find_map(std::env::var_os)?;
    let places = PLACES.get()?.as_ref()?;
    let mut processors = Vec::new();
    for place in 0..(places.count)() {
        let mut members = vec![0; (places.size)(place) as usize];
        // SAFETY: the list has room for the place's processors.
        unsafe { (places.list)(place, members.as_mut_ptr()) };
        processors.extend(members.into_iter().map(|processor| processor as usize));
    }
    (!processors.is_empty()).then_some(processors)
}

/// Removes the file by which libomp marks this process when it starts. libomp does without it, and a
/// process that skips its exit handlers would leave it behind.
pub fn remove_marker_file() {
    let (process, user) = (std::process::id(), rustix::process::getuid().as_raw());
    for folder in ["/dev/shm", "/tmp"] {
        _ = std::fs::remove_file(format!("{folder}/__KMP_REGISTERED_LIB_{process}_{user}"));
    }
}
