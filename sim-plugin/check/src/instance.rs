//! The one engine of this process, each thread's state, and the file that device processes share.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fmt::Arguments;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use simrun_check_engine::{
    Access, CallPath, DeviceChecker, Engine, FindingKey, Platform, Program, SharedMemory, SpaceId,
    Storage, SyncEvent, Thread,
};
use simrun_events::checker::{self, Checker, InlineCheck, Runtime};
use simrun_events::findings::{Frame, POISON, RawFinding, Stack, UNTESTED_STATUS};
use simrun_events::{DeviceEvent, Event, Work, tally};
use simrun_plugin_api::{DeviceAddr, Urgency};
use simrun_sys::thread::Key;
use simrun_sys::{Mapping, PAGE, libomp, limits, lock, memory_file};

#[unsafe(export_name = "simrun_checker")]
static CHECKER: Checker = Checker {
    version: simrun_events::VERSION,
    event: receive,
    shadow_memory: create,
    attach,
    inline_check,
};

pub static ENGINE: Engine<Process> = Engine::new(Process);
/// The runtime, from its first event on.
static RUNTIME: OnceLock<&Runtime> = OnceLock::new();

/// Whether the whole process calls the interposers, as it does if the executable links this library.
pub static IS_INTERPOSING: AtomicBool = AtomicBool::new(false);
/// Whether libomp has taken the checker as its OMPT tool. It takes only one.
pub static IS_OMPT_TOOL: AtomicBool = AtomicBool::new(false);
/// Whether this is the process of a device, in which only kernels run.
pub static IS_IN_DEVICE_PROCESS: AtomicBool = AtomicBool::new(false);
/// Set in a forked child that cannot trust the state that it has inherited.
pub static IS_OFF: AtomicBool = AtomicBool::new(false);

/// Ends a program that cannot be checked.
pub fn give_up(what: Arguments<'_>) -> ! {
    simrun_sys::print("error", format_args!("the checker cannot {what}"));
    tally::count(tally::Count::DeviceFailures);
    // SAFETY: ending the process has no preconditions.
    unsafe { libc::_exit(UNTESTED_STATUS) }
}

/// Runs work that may make system calls, which the program must not notice in `errno`.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the call has no preconditions, and the location is this thread's own.
    let (errno, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let outcome = work();
    // SAFETY: it is still this thread's.
    unsafe { *errno = before };
    outcome
}

/// # Safety
/// The bytes must be valid.
unsafe extern "C" fn receive(bytes: *const u8, len: usize, runtime: &'static Runtime) {
    RUNTIME.get_or_init(|| runtime);
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    keeping_errno(|| {
        let Some(event) = checker::decode(bytes) else {
            give_up(format_args!("go on after a bug"))
        };
        if let Event::Device(_, DeviceEvent::Began(..)) = event {
            ensure_checks_are_on();
        }
        with_thread(|thread| {
            if let Event::Device(device, DeviceEvent::Finished(Work::Kernel(..))) = event
                && !std::mem::take(&mut thread.has_launched_on_gpu)
                && ENGINE.follows(device)
            {
                tally::count(tally::Count::CheckedCpuKernels);
            }
            ENGINE.event(&mut thread.state, event);
        });
    });
}

/// Keeps a program that offloads from passing in silence when some checks cannot work.
fn ensure_checks_are_on() {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if IS_OFF.load(Relaxed) {
        give_up(format_args!("check this process: it was forked while another thread was busy"));
    }
    if !IS_INTERPOSING.load(Relaxed) {
        if !HAS_WARNED.swap(true, Relaxed) {
            simrun_sys::print(
                "warning",
                "the checker does not find races, maps that are longer than their objects, or reads after data is unmapped, because the executable was linked without --check or has an allocator of its own",
            );
        }
    } else if !IS_OMPT_TOOL.load(Relaxed) {
        // This starts libomp if need be, which chooses its tool as it starts.
        _ = libomp::thread_number();
        if !IS_OMPT_TOOL.load(Relaxed) {
            give_up(format_args!(
                "find races unless it is libomp's OMPT tool: leave the program's own `ompt_start_tool` out of a build with --check, and do not set OMP_TOOL=disabled"
            ));
        }
    }
}

/// What the checker keeps for each thread of the program.
pub struct ThreadRecord {
    pub state: Thread,
    /// Whether the next task that it creates is that of a nowait construct.
    pub creates_nowait: bool,
    /// Whether the kernel that it is waiting for runs on the virtual GPU.
    pub has_launched_on_gpu: bool,
    stack: Option<Range<usize>>,
}

impl ThreadRecord {
    /// The addresses of the thread's whole stack.
    pub fn stack(&mut self) -> Range<usize> {
        let find = || {
            let (mut attributes, mut start, mut len) =
                (std::mem::MaybeUninit::uninit(), null_mut(), 0);
            // SAFETY: the attributes are read and destroyed only once they are filled.
            unsafe {
                if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                    libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
                    libc::pthread_attr_destroy(attributes.as_mut_ptr());
                }
            }
            start.addr()..start.addr() + len
        };
        self.stack.get_or_insert_with(find).clone()
    }
}

/// Stands for the thread's record while that is in use, and once it is gone.
const UNAVAILABLE: *mut ThreadRecord = std::ptr::dangling_mut();

// These have no destructors, since hooks run until a thread's very end.
thread_local! {
    static THREAD: Cell<*mut ThreadRecord> = const { Cell::new(null_mut()) };
    static KERNEL_THREAD_NUMBER: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `work` on this thread's record, unless the checker itself or a signal has led here.
#[inline(always)]
pub fn with_thread<T>(work: impl FnOnce(&mut ThreadRecord) -> T) -> Option<T> {
    THREAD.with(|slot| {
        let thread = slot.replace(UNAVAILABLE);
        if thread == UNAVAILABLE || IS_OFF.load(Relaxed) {
            return None;
        }
        let thread = if thread.is_null() { create_record() } else { thread };
        // SAFETY: nothing else has the record while it is out of its slot.
        let outcome = catch_unwind(AssertUnwindSafe(|| work(unsafe { &mut *thread })));
        slot.set(thread);
        Some(outcome.unwrap_or_else(|_| give_up(format_args!("go on after a bug"))))
    })
}

#[cold]
fn create_record() -> *mut ThreadRecord {
    unsafe extern "C" fn end(thread: *mut c_void) {
        THREAD.set(UNAVAILABLE);
        // SAFETY: the key holds the box below, and the other call has no preconditions.
        let (mut thread, handle) =
            unsafe { (Box::from_raw(thread.cast::<ThreadRecord>()), libc::pthread_self()) };
        if !IS_OFF.load(Relaxed) {
            let event = SyncEvent::ThreadEnd(handle as usize, thread.stack());
            ENGINE.synchronise(&mut thread.state, event);
        }
    }
    static KEY: Key = Key::new(end);
    // SAFETY: neither call has preconditions.
    let state = Thread::new(unsafe { libc::gettid() == libc::getpid() });
    let thread = Box::into_raw(Box::new(ThreadRecord {
        state,
        creates_nowait: false,
        has_launched_on_gpu: false,
        stack: None,
    }));
    // SAFETY: `end` takes the value that is stored here. Without a key the record is merely kept.
    unsafe { KEY.set(thread.cast()) };
    thread
}

/// Holds a value that is not null for each thread that is in the allocator. A thread-local variable
/// would not do, since glibc may allocate to find one after a `dlopen`.
static IN_ALLOCATOR: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// Creates the key. The library's constructor calls this, before the program can have used up the
/// keys whose values glibc stores without allocating.
pub fn create_allocator_key() {
    const KEYS_IN_THREAD: libc::pthread_key_t = 32;
    let mut key = 0;
    // SAFETY: the key has no destructor.
    if unsafe { libc::pthread_key_create(&mut key, None) } == 0 && key < KEYS_IN_THREAD {
        IN_ALLOCATOR.get_or_init(|| key);
    }
}

/// Whether this thread is inside the allocator, or inside the checker's record of the heap.
#[inline]
pub fn is_in_allocator() -> bool {
    // SAFETY: the key is never deleted.
    IN_ALLOCATOR.get().is_some_and(|key| !unsafe { libc::pthread_getspecific(*key) }.is_null())
}

#[inline]
pub fn in_allocator<T>(work: impl FnOnce() -> T) -> T {
    let Some(&key) = IN_ALLOCATOR.get().filter(|_| !is_in_allocator()) else { return work() };
    // SAFETY: the key is never deleted, and nothing follows the pointer.
    unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    let outcome = work();
    // SAFETY: the key is never deleted.
    unsafe { libc::pthread_setspecific(key, std::ptr::null()) };
    outcome
}

/// Passes on the step of synchronisation that `event` makes of this thread's record, if it makes one.
pub fn synchronise<'a>(
    event: impl FnOnce(&mut ThreadRecord) -> Option<SyncEvent<'a>>,
) -> Option<u64> {
    let step = |thread: &mut ThreadRecord| {
        let event = event(thread)?;
        ENGINE.synchronise(&mut thread.state, event)
    };
    if is_in_allocator() {
        return None;
    }
    keeping_errno(|| with_thread(step))?
}

/// Passes on an access by the host.
#[inline]
pub fn host_access(access: Access) {
    #[inline(never)]
    fn slow_path(access: Access) {
        with_thread(|thread| ENGINE.host_access(&mut thread.state, access));
    }
    if ENGINE.watches(access.address, access.len) {
        slow_path(access);
    }
}

/// The checker of the kernels that run in this process, or null before there is shared memory.
static DEVICE: AtomicPtr<DeviceChecker<Process>> = AtomicPtr::new(null_mut());
/// The file of the shared memory. It is sparse, so only the pages in use take memory.
static FILE: Mutex<Option<(OwnedFd, SharedMemory)>> = Mutex::new(None);
/// The size of that file where nothing limits it.
const FILE_BYTES: usize = 4 << 40;

#[inline(always)]
pub fn device() -> Option<&'static DeviceChecker<Process>> {
    // SAFETY: it is null or a leaked box.
    unsafe { DEVICE.load(Acquire).as_ref() }
}

/// Passes on an access by a kernel of the CPU device.
#[inline(always)]
pub fn kernel_access(access: Access) {
    if let Some(checker) = device() {
        checker.access(access);
    }
}

/// The mapping of the file. It is never dropped: a forked child lacks it, and its addresses may be
/// another mapping's there.
struct MappedFile(&'static Mapping);

// SAFETY: the mapping is of whole pages and lasts for good. Only checkers open its file, which is new.
unsafe impl Storage for MappedFile {
    fn addresses(&self) -> Range<usize> {
        self.0.range()
    }

    fn zero(&self, bytes: &mut [u8]) {
        const WORTH_A_CALL: usize = 1 << 20;
        if bytes.len() < WORTH_A_CALL {
            return bytes.fill(0);
        }
        let start = bytes.as_ptr().addr();
        let pages = start.next_multiple_of(PAGE)..(start + bytes.len()) / PAGE * PAGE;
        bytes[..pages.start - start].fill(0);
        bytes[pages.end - start..].fill(0);
        // SAFETY: these pages lie in the mapping, and hold nothing but those bytes.
        unsafe { self.0.discard(pages) };
    }
}

fn install(file: OwnedFd, space: SpaceId) -> std::io::Result<(OwnedFd, SharedMemory)> {
    let mapping = Mapping::shared(0, file.as_fd(), simrun_sys::Access::Full)?;
    mapping.keep_from_children();
    let shared = SharedMemory::new(Arc::new(MappedFile(Box::leak(Box::new(mapping)))));
    DEVICE.store(Box::into_raw(Box::new(DeviceChecker::new(&shared, space, Process))), Release);
    Ok((file, shared))
}

/// Creates the shared memory if need be.
fn shared_file() -> (c_int, SharedMemory) {
    let create = || {
        let len = limits::share_of_address_space(FILE_BYTES, (1, 4)).min(limits::file_size());
        install(
            memory_file(c"simrun-check", len.max(SharedMemory::bytes_for(0)))?,
            SpaceId::PROGRAM,
        )
    };
    let give_up = |cause| give_up(format_args!("reserve address space: {cause}"));
    let mut file = lock(&FILE);
    let (file, shared) = file.get_or_insert_with(|| create().unwrap_or_else(give_up));
    (file.as_raw_fd(), shared.clone())
}

extern "C" fn create() -> c_int {
    shared_file().0
}

/// Opens the program's shared memory in the process of a device. Returns zero or an error number.
unsafe extern "C" fn attach(path: *const c_char, number: u32) -> c_int {
    if device().is_some() {
        return 0;
    }
    // SAFETY: the device passes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    let file = File::options().read(true).write(true).open(path);
    match file.and_then(|file| install(file.into(), SpaceId::of_device(number))) {
        Ok(opened) => {
            *lock(&FILE) = Some(opened);
            IS_IN_DEVICE_PROCESS.store(true, Relaxed);
            0
        }
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    }
}

extern "C" fn inline_check(check: &mut InlineCheck) -> bool {
    // Where kernels run in the program, an image is loaded before its device has any memory.
    if device().is_none() {
        shared_file();
    }
    fn fallback<const IS_WRITE: bool>(len: usize) -> unsafe extern "C" fn() {
        match len {
            4 => after_inline_check::<4, IS_WRITE>,
            8 => after_inline_check::<8, IS_WRITE>,
            _ => after_inline_check::<0, IS_WRITE>,
        }
    }
    let fallback =
        if check.is_write { fallback::<true> } else { fallback::<false> }(check.len) as usize;
    let code = device().and_then(|checker| checker.machine_code(check, fallback));
    code.map(|code| check.code[..code.len()].copy_from_slice(&code)).is_some()
}

/// Where an inline check jumps to if it cannot pass an access, with the arguments of [`check_out_of_line`].
///
/// To an unwinder it looks as if the kernel had called it. It jumps back, since the processor would
/// mispredict a return that no call has led to.
#[unsafe(naked)]
unsafe extern "C" fn after_inline_check<const N: usize, const IS_WRITE: bool>() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rsi",
        "push rsi",
        ".cfi_def_cfa_offset 16",
        "call {body}",
        "pop rsi",
        "pop rsi",
        "jmp rsi",
        ".cfi_endproc",
        body = sym check_out_of_line::<N, IS_WRITE>,
    )
}

/// The commonest lengths have versions of their own, and `N` is zero for the others.
extern "C" fn check_out_of_line<const N: usize, const IS_WRITE: bool>(
    address: usize,
    caller: usize,
    len: usize,
) {
    kernel_access(Access::new(address, if N == 0 { len } else { N }, IS_WRITE, caller));
}

/// A forked child gets devices of its own, so it starts with no record of any. If another thread held
/// one of the checker's locks, the child cannot be checked, and it stops if it offloads.
pub extern "C" fn reset_after_fork() {
    DEVICE.store(null_mut(), Release);
    KERNEL_THREAD_NUMBER.set(None);
    let is_usable =
        FILE.try_lock().map(|mut file| *file = None).is_ok() && ENGINE.reset_after_fork();
    IS_OFF.fetch_or(!is_usable, Relaxed);
    with_thread(|thread| thread.state.reset_after_fork());
}

/// The process that this library is loaded into.
pub struct Process;

impl Platform for Process {
    fn bytes(&self, addresses: Range<usize>) -> &[u8] {
        // SAFETY: the engine asks only for pages that the program is about to access, and for views of
        // live device memory.
        unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) }
    }

    fn try_read<'a>(&self, address: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let read = simrun_sys::process::read_memory(address, buffer);
        if read.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT)) {
            // SAFETY: where a sandbox forbids the call, the program's clause has to be taken on trust.
            unsafe { buffer.as_mut_ptr().copy_from(address as *const u8, buffer.len()) };
            return Some(buffer);
        }
        (read.ok()? == buffer.len()).then_some(buffer)
    }

    fn call_path(&self, key: FindingKey, is_real: &mut dyn FnMut() -> bool) -> Option<CallPath> {
        crate::call_paths::if_new(key, is_real)
    }

    fn unwind(&self, stack: &mut Stack) {
        keeping_errno(|| stack.unwind(None));
    }

    fn kernel_erred(&self) {
        if simrun_events::findings::stops_at_first() {
            keeping_errno(simrun_sys::signal::break_in_debugger);
        }
    }

    #[inline]
    fn kernel_thread_number(&self, next: impl FnOnce() -> usize) -> usize {
        KERNEL_THREAD_NUMBER.with(|slot| {
            let number = slot.get().unwrap_or_else(next);
            slot.set(Some(number));
            number
        })
    }
}

impl Program for Process {
    const KERNEL_TIMEOUT: Duration = Duration::from_secs(2);

    fn shared_memory(&self) -> SharedMemory {
        shared_file().1
    }

    fn view(&self, device: u32, address: usize, len: usize) -> Option<usize> {
        let view = (RUNTIME.get()?.view)(device, DeviceAddr(address), len);
        (!view.is_null()).then_some(view.0)
    }

    fn poison(&self, view: Range<usize>) {
        // SAFETY: the allocation is new, so nothing else uses these bytes yet.
        unsafe { (view.start as *mut u8).write_bytes(POISON, view.len()) };
    }

    fn frames_of(&self, instruction: usize) -> Vec<Frame> {
        Stack::of_instruction(instruction)
    }

    fn tells_of_frees(&self) -> bool {
        IS_INTERPOSING.load(Relaxed)
    }

    fn tells_of_synchronisation(&self) -> bool {
        IS_OMPT_TOOL.load(Relaxed) && IS_INTERPOSING.load(Relaxed)
    }

    /// The wait has a limit because the other threads may be waiting for this one.
    fn wait_while(&self, is_pending: impl Fn() -> bool) {
        const TIMEOUT: Duration = Duration::from_millis(250);
        let start = Instant::now();
        while is_pending() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn report(&self, mut finding: RawFinding, urgency: Urgency) {
        crate::instructions::add_source_lines(&mut finding);
        RUNTIME.get().inspect(|it| keeping_errno(|| finding.send(it.reporter, urgency)));
    }

    fn kernels_overlapped(&self) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if !HAS_WARNED.swap(true, Relaxed) {
            let seconds = Self::KERNEL_TIMEOUT.as_secs();
            let text = format_args!(
                "a kernel has kept another waiting for {seconds} s, so both run at once, and the checker does not find races with their accesses"
            );
            simrun_sys::print("warning", text);
        }
    }

    fn give_up(&self, what: Arguments<'_>) -> ! {
        give_up(what)
    }
}
