//! What this library needs of LLVM's libomp, which the program has loaded beside it.
//!
//! The functions are looked up at their first use, so that building needs no libomp.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering};

use simrun_core::Policy;

use crate::{environment, loaded_file, report};
use simrun_decode::Ident;

/// `kmp_depend_info_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Dependence {
    address: usize,
    len: usize,
    flags: u8,
}

/// `kmp_task_t`, followed by room that libomp leaves to its maker.
#[repr(C)]
struct Task {
    _libomp: [usize; 5],
    work: *mut Box<dyn FnOnce() + Send>,
}

type TaskEntry = unsafe extern "C" fn(i32, *mut Task) -> i32;

/// Loads libomp into a program that lacks it. One that has nothing but target regions calls nothing
/// of libomp's itself, so a linker that is given `--as-needed` leaves it out.
pub(crate) fn load() {
    // SAFETY: the names are C strings, and libomp is the library that the program was built for.
    unsafe {
        if libc::dlsym(libc::RTLD_DEFAULT, c"__kmpc_get_target_offload".as_ptr()).is_null() {
            // Debian's builds of LLVM have the first name, and others the second.
            let names = ["libomp.so.5", "libomp.so"];
            // The loader would search this library's folders, but libomp lies in one of the program's.
            let folders = loaded_file::program_search_path().into_iter().chain([PathBuf::new()]);
            let mut paths = folders.flat_map(|folder| names.map(|name| folder.join(name)));
            let open = |path: PathBuf| {
                let path = CString::new(path.into_os_string().into_vec()).unwrap_or_default();
                !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL).is_null()
            };
            paths.any(open);
            // The program's next `dlerror` must not report this search.
            libc::dlerror();
        }
    }
}

/// No lock is held across `dlsym`: a library's constructor may be here with the loader's lock.
fn find(cache: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    let mut address = cache.load(Ordering::Relaxed);
    if address.is_null() {
        // The call that follows may be the one that starts libomp.
        simrun_sys::environment::ensure_list();
        // SAFETY: the name is a C string.
        address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        if address.is_null() {
            report::stop(format_args!(
                "LLVM's libomp is not loaded, or lacks {name:?}; link with clang -fopenmp"
            ));
        }
        cache.store(address, Ordering::Relaxed);
    }
    address
}

macro_rules! imports {
    ($(fn $name:ident = $symbol:literal($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name($($argument: $type),*) -> $result {
            static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: libomp's function has this type, and the caller meets its needs.
            unsafe { std::mem::transmute::<*mut c_void, Function>(find(&ADDRESS, $symbol))($($argument),*) }
        }
    )*};
}

imports! {
    fn target_offload = c"__kmpc_get_target_offload"() -> i32;
    fn get_default_device = c"omp_get_default_device"() -> i32;
    fn thread_number = c"__kmpc_global_thread_num"(at: *const Ident) -> i32;
    fn allocate_task = c"__kmpc_omp_target_task_alloc"(
        at: *const Ident, thread: i32, flags: i32, size: usize, shared: usize, entry: TaskEntry, device: i64
    ) -> *mut Task;
    fn start_task = c"__kmpc_omp_task_with_deps"(
        at: *const Ident, thread: i32, task: *mut Task, count: i32, list: *mut Dependence, more: i32, more_list: *mut Dependence
    ) -> i32;
    fn connect = c"ompt_libomp_connect"(connection: *const c_void) -> ();
    fn wait = c"__kmpc_omp_wait_deps"(
        at: *const Ident, thread: i32, count: i32, list: *mut Dependence, more: i32, more_list: *mut Dependence
    ) -> ();
}

/// `OMP_TARGET_OFFLOAD`, as libomp parsed it, or as it was before the program removed it.
pub(crate) fn policy() -> Policy {
    const DISABLED: u8 = 0;
    const MANDATORY: u8 = 2;
    const UNKNOWN: u8 = u8::MAX;
    static CACHED: AtomicU8 = AtomicU8::new(UNKNOWN);
    let mut value = CACHED.load(Ordering::Relaxed);
    if value == UNKNOWN {
        // SAFETY: it has no preconditions.
        let parsed = unsafe { target_offload() } as u8;
        let is_removed = std::env::var_os(environment::OFFLOAD_POLICY).is_none();
        value = match environment::offload_policy_at_start().as_deref() {
            Some("mandatory") if is_removed => MANDATORY,
            Some("disabled") if is_removed => DISABLED,
            _ => parsed,
        };
        CACHED.store(value, Ordering::Relaxed);
    }
    match value {
        DISABLED => Policy::Disabled,
        MANDATORY => Policy::Mandatory,
        _ => Policy::Default,
    }
}

/// The device of a construct, for which the compiler passes -1 if there is no `device` clause.
pub(crate) fn device_or_default(number: i64) -> i64 {
    // SAFETY: it has no preconditions.
    if number == -1 { unsafe { get_default_device() }.into() } else { number }
}

/// Makes this thread one of libomp's, if it is not yet.
pub(crate) fn introduce_thread() {
    // SAFETY: it has no preconditions.
    unsafe { thread_number(&Ident::UNKNOWN) };
}

/// Starts libomp and its tool. A libomp that was built without OMPT has none.
///
/// # Safety
/// `connection` must be an `ompt_start_tool_result_t` that lives for ever.
pub(crate) unsafe fn connect_tool(connection: *const c_void) {
    simrun_sys::environment::ensure_list();
    // SAFETY: the name is a C string, and the caller's promise.
    unsafe {
        if !libc::dlsym(libc::RTLD_DEFAULT, c"ompt_libomp_connect".as_ptr()).is_null() {
            connect(connection);
        }
    }
}

/// The dependences of some `omp_depend_t` objects.
///
/// # Safety
/// `objects` must hold `count` initialised depend objects.
pub(crate) unsafe fn dependences_of(
    objects: *const *const Dependence,
    count: usize,
) -> Vec<Dependence> {
    let of_object = |index| {
        // SAFETY: an object points to its dependences; the record before them holds their number.
        unsafe {
            let first = *objects.add(index);
            std::slice::from_raw_parts(first, (*first.sub(1)).address)
        }
    };
    (0..count).flat_map(of_object).copied().collect()
}

/// Runs `work` as a deferred target task, once its dependences are met.
pub(crate) fn defer(mut dependences: Vec<Dependence>, work: impl FnOnce() + Send + 'static) {
    const TIED: i32 = 1;
    unsafe extern "C" fn run(_thread: i32, task: *mut Task) -> i32 {
        // SAFETY: libomp runs the task below once.
        let work = unsafe { Box::from_raw((*task).work) };
        report::guarded(work);
        0
    }

    let at: &'static Ident = &Ident::UNKNOWN;
    // SAFETY: the task has room for `work`, and libomp is done with the list when it returns.
    unsafe {
        let thread = thread_number(at);
        let task = allocate_task(at, thread, TIED, size_of::<Task>(), 0, run, -1);
        (*task).work = Box::into_raw(Box::new(Box::new(work)));
        start_task(
            at,
            thread,
            task,
            dependences.len() as i32,
            dependences.as_mut_ptr(),
            0,
            std::ptr::null_mut(),
        );
    }
}

/// Waits for the tasks that a construct depends on.
///
/// # Safety
/// The arguments must be those that the compiler passed for a construct.
pub(crate) unsafe fn wait_for(at: *const Ident, thread: i32, count: i32, list: *mut Dependence) {
    if count > 0 {
        // SAFETY: the caller's promise.
        unsafe { wait(at, thread, count, list, 0, std::ptr::null_mut()) }
    }
}

/// Removes the file by which libomp marks this process, as its exit handler would have.
pub(crate) fn remove_marker_file() {
    // SAFETY: it has no preconditions.
    let user = unsafe { libc::getuid() };
    let _ = std::fs::remove_file(format!(
        "/dev/shm/__KMP_REGISTERED_LIB_{}_{user}",
        std::process::id()
    ));
}
