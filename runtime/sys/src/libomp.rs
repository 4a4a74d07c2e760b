//! LLVM's libomp, which a program loads beside Simrun's runtime.
//!
//! Its functions are looked up at their first use, so that building needs no libomp.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::loaded;

/// Its SONAME in Debian's builds of LLVM, and in others.
pub const NAMES: [&str; 2] = ["libomp.so.5", "libomp.so"];

/// `ident_t`: where in the source a call comes from.
#[repr(C)]
pub struct Ident {
    _words: [i32; 4],
    /// `;file;function;line;column;;`, or null.
    pub text: *const c_char,
}

impl Ident {
    /// A place that the compiler did not record.
    pub const UNKNOWN: Self =
        Self { _words: [0, 2, 0, 0], text: c";unknown;unknown;0;0;;".as_ptr() };
}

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
    _libomp: [usize; 5],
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

/// No lock is held across `dlsym`: a library's constructor may be here with the loader's lock.
#[inline]
fn find(cache: &AtomicPtr<c_void>, name: &'static CStr) -> Result<*mut c_void, Missing> {
    let mut address = cache.load(Ordering::Relaxed);
    if address.is_null() {
        // The call that follows may be the one that starts libomp.
        crate::environment::ensure_list();
        address = loaded::symbol(name).ok_or(Missing(name))?.as_ptr();
        cache.store(address, Ordering::Relaxed);
    }
    Ok(address)
}

macro_rules! imports {
    ($(fn $name:ident = $symbol:literal($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        unsafe fn $name($($argument: $type),*) -> Result<$result, Missing> {
            static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            let address = find(&ADDRESS, $symbol)?;
            // SAFETY: libomp's function has this type, and the caller meets its needs.
            Ok(unsafe { std::mem::transmute::<*mut c_void, Function>(address)($($argument),*) })
        }
    )*};
}

imports! {
    fn get_target_offload = c"__kmpc_get_target_offload"() -> i32;
    fn get_default_device = c"omp_get_default_device"() -> i32;
    fn global_thread_num = c"__kmpc_global_thread_num"(at: *const Ident) -> i32;
    fn allocate_task = c"__kmpc_omp_target_task_alloc"(
        at: *const Ident, thread: i32, flags: i32, size: usize, shared: usize, entry: TaskEntry, device: i64
    ) -> *mut Task;
    fn start_task = c"__kmpc_omp_task_with_deps"(
        at: *const Ident, thread: i32, task: *mut Task, count: i32, list: *mut Dependence, more: i32, more_list: *mut Dependence
    ) -> i32;
    fn connect = c"ompt_libomp_connect"(connection: *const ToolResult) -> ();
    fn wait = c"__kmpc_omp_wait_deps"(
        at: *const Ident, thread: i32, count: i32, list: *mut Dependence, more: i32, more_list: *mut Dependence
    ) -> ();
}

/// Loads libomp into a program that lacks it. One that has nothing but target regions calls nothing
/// of libomp's itself, so a linker that is given `--as-needed` leaves it out.
pub fn load() {
    if loaded::symbol(c"__kmpc_get_target_offload").is_some() {
        return;
    }
    // The loader would search this library's folders, but libomp lies in one of the program's.
    let folders = loaded::program_search_path().into_iter().chain([PathBuf::new()]);
    let open = |path: PathBuf| {
        let path = CString::new(path.into_os_string().into_vec()).unwrap_or_default();
        // SAFETY: the path is a C string, and libomp is the library that the program was built for.
        !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL) }.is_null()
    };
    folders.flat_map(|folder| NAMES.map(|name| folder.join(name))).any(open);
    // SAFETY: it has no preconditions. The program's next `dlerror` must not report this search.
    unsafe { libc::dlerror() };
}

/// `OMP_TARGET_OFFLOAD` as libomp has parsed it: 0 is `disabled`, 1 `default` and 2 `mandatory`.
pub fn target_offload() -> Result<i32, Missing> {
    // SAFETY: it has no preconditions.
    unsafe { get_target_offload() }
}

/// The calling task's default device.
#[inline]
pub fn default_device() -> Result<i32, Missing> {
    // SAFETY: it has no preconditions.
    unsafe { get_default_device() }
}

/// libomp's number for the calling thread, which becomes one of libomp's if it is not yet.
pub fn thread_number() -> Result<i32, Missing> {
    // SAFETY: it has no preconditions.
    unsafe { global_thread_num(&Ident::UNKNOWN) }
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
    // SAFETY: it lives for ever, and libomp only reads it.
    _ = unsafe { connect(connection) };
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
    const TIED: i32 = 1;
    unsafe extern "C" fn run(_thread: i32, task: *mut Task) -> i32 {
        // SAFETY: libomp runs the task below once.
        let work = unsafe { Box::from_raw((*task).work) };
        work();
        0
    }

    let at: &'static Ident = &Ident::UNKNOWN;
    let (thread, count) = (thread_number()?, dependences.len() as i32);
    // SAFETY: the task has room for `work`, and libomp is done with the list when it returns.
    unsafe {
        let task = allocate_task(at, thread, TIED, size_of::<Task>(), 0, run, -1)?;
        (*task).work = Box::into_raw(Box::new(Box::new(work)));
        start_task(at, thread, task, count, dependences.as_mut_ptr(), 0, null_mut()).map(drop)
    }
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
    // SAFETY: the caller's promise.
    if count > 0 { unsafe { wait(at, thread, count, list, 0, null_mut()) } } else { Ok(()) }
}

/// Removes the file by which libomp marks this process when it starts. libomp does without it, and a
/// process that skips its exit handlers would leave it behind.
pub fn remove_marker_file() {
    let (process, user) = (std::process::id(), rustix::process::getuid().as_raw());
    for folder in ["/dev/shm", "/tmp"] {
        _ = std::fs::remove_file(format!("{folder}/__KMP_REGISTERED_LIB_{process}_{user}"));
    }
}
