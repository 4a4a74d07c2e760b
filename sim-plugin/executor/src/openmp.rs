//! The libomp that kernels run their teams and threads on.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

use simrun_sim_channel::spawn;

use crate::loader::SharedObject;
use crate::{OpenMpUse, flang, remove_marker_file};

pub(crate) type Location = *const Ident;
type Task = *mut c_void;

/// libomp's `ident_t`.
#[repr(C)]
pub(crate) struct Ident([i32; 4], *const c_char);

/// The size of libomp's `kmp_task_t`, and the flag of a tied task.
const TASK_BYTES: usize = 40;
const TIED: c_int = 1;

struct OpenMp {
    /// The level, and the control variables that shape a parallel region.
    situation: [extern "C" fn() -> c_int; 4],
    team_number: extern "C" fn() -> c_int,
    default_device: extern "C" fn() -> c_int,
    set_default_device: extern "C" fn(c_int),
    thread_id: unsafe extern "C" fn(Location) -> c_int,
    new_task: unsafe extern "C" fn(Location, c_int, c_int, usize, usize, usize) -> Task,
    begin_task: unsafe extern "C" fn(Location, c_int, Task),
    end_task: unsafe extern "C" fn(Location, c_int, Task),
    /// Since libomp 18.
    set_thread_limit: Option<unsafe extern "C" fn(Location, c_int, c_int)>,
}

static OPENMP: OnceLock<OpenMp> = OnceLock::new();

impl OpenMp {
    fn of(library: SharedObject) -> Option<Self> {
        // SAFETY: the fields have the types that libomp's kmp.h and omp.h declare.
        unsafe {
            Some(Self {
                thread_id: library.function("__kmpc_global_thread_num")?,
                situation: [
                    library.function("omp_get_level")?,
                    library.function("omp_get_max_threads")?,
                    library.function("omp_get_dynamic")?,
                    library.function("omp_get_max_active_levels")?,
                ],
                team_number: library.function("omp_get_team_num")?,
                default_device: library.function("omp_get_default_device")?,
                set_default_device: library.function("omp_set_default_device")?,
                new_task: library.function("__kmpc_omp_task_alloc")?,
                begin_task: library.function("__kmpc_omp_task_begin_if0")?,
                end_task: library.function("__kmpc_omp_task_complete_if0")?,
                set_thread_limit: library.function("__kmpc_set_thread_limit"),
            })
        }
    }
}

/// Whether a library is libomp or needs it. If so, kernels will run on that libomp.
pub(crate) fn attach(library: SharedObject, in_device_process: bool) -> bool {
    let Some(openmp) = OpenMp::of(library) else { return false };
    let start = openmp.situation[0];
    if OPENMP.get().is_none() {
        flang::attach(library);
    }
    if OPENMP.set(openmp).is_ok() && in_device_process {
        start();
        remove_marker_file();
        count_the_caller();
    }
    true
}

/// Adds to libomp's threads one that only sleeps. It stands for the program's thread, which needs a
/// processor between kernels: idle team threads yield at once only if libomp counts more threads than
/// processors, and otherwise hold up each launch by some 20 µs.
fn count_the_caller() {
    let Some(openmp) = OPENMP.get() else { return };
    // Without it kernels are only slower.
    let _ = spawn_for_good(c"simrun-caller", || {
        // SAFETY: it has no preconditions.
        unsafe { (openmp.thread_id)(std::ptr::null()) };
    });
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
    let is_libomp = name.starts_with("__kmpc_") || name.starts_with("omp_");
    if is_libomp && !name.starts_with("omp_set_") { OpenMpUse::Runs } else { OpenMpUse::Configures }
}

/// Whether libomp sees this thread as it would a new one: in no parallel region, as its hidden helper
/// threads always are, and with the control variables that the environment gives.
#[inline]
pub(crate) fn is_like_new_thread() -> bool {
    static ASKED: Once = Once::new();
    static OF_NEW_THREAD: OnceLock<[c_int; 4]> = OnceLock::new();
    let Some(openmp) = OPENMP.get() else { return true };
    let ask = || openmp.situation.map(|question| question());
    // This starts libomp, which takes the dynamic loader's lock. Only this thread may be holding that.
    let situation = ask();
    ASKED.call_once(|| {
        if spawn_for_good(c"simrun-probe", move || _ = OF_NEW_THREAD.set(ask())).is_ok() {
            OF_NEW_THREAD.wait();
        }
    });
    OF_NEW_THREAD.get() == Some(&situation)
}

/// Runs `kernel` in a task of its own, so that the control variables it starts with or sets end with it.
pub(crate) fn in_own_task<T>(threads: u32, shared_bytes: u32, kernel: impl FnOnce() -> T) -> T {
    let Some(openmp) = OPENMP.get() else { return kernel() };
    let location = &Ident([0, 2, 0, 0], c";unknown;unknown;0;0;;".as_ptr());
    // SAFETY: this is the sequence that clang emits for `#pragma omp task if(0)`.
    unsafe {
        let thread = (openmp.thread_id)(location);
        let task = (openmp.new_task)(location, thread, TIED, TASK_BYTES, 0, 0);
        (openmp.begin_task)(location, thread, task);
        if let (Some(set), Ok(limit @ 1..)) = (openmp.set_thread_limit, threads.try_into()) {
            set(location, thread, limit);
        }
        let launch = FIRST_LAUNCH + thread;
        if shared_bytes > 0 {
            (openmp.set_default_device)(launch);
            launches().insert(launch, TeamMemory { bytes: shared_bytes, teams: BTreeMap::new() });
        }
        let result = kernel();
        if shared_bytes > 0 {
            launches().remove(&launch);
        }
        (openmp.end_task)(location, thread, task);
        result
    }
}

/// A launch with team memory is named by a number in the default-device variable: every thread of
/// the kernel inherits that, and OpenMP gives it no meaning inside a target region.
const FIRST_LAUNCH: c_int = 1 << 30;

struct TeamMemory {
    bytes: u32,
    teams: BTreeMap<c_int, Vec<u128>>,
}

fn launches() -> MutexGuard<'static, BTreeMap<c_int, TeamMemory>> {
    static LAUNCHES: Mutex<BTreeMap<c_int, TeamMemory>> = Mutex::new(BTreeMap::new());
    LAUNCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The dynamic shared memory of the calling thread's team, or null if the launch asked for none.
pub(crate) extern "C" fn team_memory() -> *mut c_void {
    let Some(openmp) = OPENMP.get() else { return std::ptr::null_mut() };
    let (launch, team) = ((openmp.default_device)(), (openmp.team_number)());
    launches().get_mut(&launch).map_or(std::ptr::null_mut(), |TeamMemory { bytes, teams }| {
        let len = (*bytes as usize).div_ceil(size_of::<u128>());
        teams.entry(team).or_insert_with(|| vec![0; len]).as_mut_ptr().cast()
    })
}
