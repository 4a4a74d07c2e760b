//! Starts a device process that the program cannot see, and that cannot outlive it.
//!
//! ```text
//! supervising thread --clone--> monitor --posix_spawn--> device process
//! ```
//!
//! A child that has called `exec` always shows up in its parent's `wait` and raises `SIGCHLD`. The
//! monitor never calls it, and is cloned to end without a signal, so it does neither. It shares the
//! program's memory rather than copying it, and borrows the thread-local storage of the supervising thread,
//! which only waits meanwhile. Each of the two processes is killed when its parent ends.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};
use std::fmt;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use rustix::thread::{CpuSet, sched_setaffinity};
use simrun_sys::libomp::bound_processors;
use simrun_sys::{Access, Mapping};

use crate::channel::descriptor;
use crate::failure::{Cause, Failure};

const STACK_BYTES: usize = 256 << 10;

/// How a device process has ended.
#[derive(Clone, Copy, Debug)]
pub enum Termination {
    /// It could not be started, for this error number.
    NotStarted(i32),
    Exited(i32),
    Killed(i32),
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotStarted(error) => simrun_sys::limits::explain(io::Error::from_raw_os_error(error)).fmt(f),
            Self::Exited(status) => write!(f, "the device process exited with status {status}"),
            // The device's handler reports any other SIGSEGV, but needs some stack to run on.
            Self::Killed(libc::SIGSEGV) => Failure::Crash(Cause::TeamStackOverflow).fmt(f),
            Self::Killed(libc::SIGKILL) => f.write_str(
                "the device process was killed by SIGKILL, by another process or for lack of memory",
            ),
            Self::Killed(signal) => {
                // SAFETY: the C library describes any number.
                let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
                write!(f, "the device process was killed by signal {signal} ({name})")
            }
        }
    }
}

/// How to start the process. The monitor must not allocate, so all is prepared here.
pub struct SpawnOptions {
    program: u32,
    executable: CString,
    addresses: [CString; 2],
    environment: Vec<CString>,
    /// The files that become its descriptors 1 to 5: standard output and error, the channel, the
    /// device's memory and the shared pool. They stay open until the device has answered or ended.
    files: [c_int; 5],
    processors: Option<CpuSet>,
}

/// What the monitor tells the program.
#[derive(Default)]
pub struct MonitorStatus {
    /// The device's process id while it exists.
    device: AtomicI32,
    is_known: AtomicBool,
    error: AtomicI32,
    status: AtomicI32,
}

impl MonitorStatus {
    /// The id of a device process that has answered, or 0 if it has ended since.
    pub fn device(&self) -> u32 {
        // The device can answer before `posix_spawn` has returned to the monitor.
        while !self.is_known.load(SeqCst) {
            std::thread::yield_now();
        }
        self.device.load(SeqCst) as u32
    }

    pub fn kill_device(&self) {
        if let Some(device) = rustix::process::Pid::from_raw(self.device.load(SeqCst)) {
            let _ = rustix::process::kill_process(device, rustix::process::Signal::KILL);
        }
    }
}

struct Job<'a> {
    options: &'a SpawnOptions,
    environment: &'a [*const c_char],
    report: &'a MonitorStatus,
}

fn c_string(text: impl Into<OsString>) -> CString {
    CString::new(text.into().into_vec()).unwrap_or_default()
}

impl SpawnOptions {
    pub fn new(executable: &Path, files: [BorrowedFd<'_>; 5], addresses: [usize; 2]) -> Self {
        let variables = simrun_sys::environment::for_helper_process().into_iter();
        let processors = bound_processors().map(|processors| {
            let mut set = CpuSet::new();
            processors.into_iter().filter(|it| *it < CpuSet::MAX_CPU).for_each(|it| set.set(it));
            set
        });
        Self {
            program: std::process::id(),
            executable: c_string(executable),
            addresses: addresses.map(|address| c_string(address.to_string())),
            environment: variables
                .map(|(name, value)| c_string([name, value].join("=".as_ref())))
                .collect(),
            files: files.map(|file| file.as_raw_fd()),
            processors,
        }
    }

    /// Runs the process to its end. The calling thread must have the program's signals blocked, and the
    /// two processes inherit that: Ctrl-C and the like are for the program to act on.
    pub fn run(&self, report: &MonitorStatus) -> Termination {
        let not_started = |error: io::Error| {
            Termination::NotStarted(error.raw_os_error().unwrap_or(libc::ENOMEM))
        };
        let stack = match Mapping::private(0, STACK_BYTES, Access::Full) {
            Ok(stack) => stack,
            Err(error) => return not_started(error),
        };
        if let Some(processors) = &self.processors {
            let _ = sched_setaffinity(None, processors);
        }
        let variables = self.environment.iter().map(|variable| variable.as_ptr());
        let environment: Vec<_> = variables.chain([std::ptr::null()]).collect();
        let mut job = Job { options: self, environment: &environment, report };
        report.status.store(libc::SIGKILL, SeqCst);
        // A debugger would take the monitor for a thread of the program.
        let flags = libc::CLONE_VM | libc::CLONE_UNTRACED;
        // SAFETY: the stack and the job last until the monitor has ended.
        let id =
            unsafe { libc::clone(monitor, stack.range().end as _, flags, (&raw mut job).cast()) };
        let Some(id) = rustix::process::Pid::from_raw(id.max(0)) else {
            return not_started(io::Error::last_os_error());
        };
        let clones = rustix::process::WaitOptions::from_bits_retain(libc::__WCLONE as u32);
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(id), clones));
        report.is_known.store(true, SeqCst);
        report.device.store(0, SeqCst);
        match (report.error.load(SeqCst), report.status.load(SeqCst)) {
            (0, status) if libc::WIFEXITED(status) => {
                Termination::Exited(libc::WEXITSTATUS(status))
            }
            (0, status) => Termination::Killed(libc::WTERMSIG(status)),
            (error, _) => Termination::NotStarted(error),
        }
    }
}

extern "C" fn monitor(job: *mut c_void) -> c_int {
    // SAFETY: `run` keeps the job. This process has its own descriptors and signal actions.
    unsafe {
        let Job { options, environment, report } = *job.cast::<Job<'_>>();
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        if libc::getppid() as u32 != options.program {
            return 0;
        }
        libc::prctl(libc::PR_SET_NAME, c"simrun-monitor".as_ptr());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        for (file, number) in options.files.into_iter().zip(libc::STDOUT_FILENO..) {
            libc::dup2(file, number);
        }
        close_from(descriptor::POOL + 1);
        keep_addresses_apart();

        let mut own_id = [0u8; 16];
        let _ = write!(&mut own_id[..], "{}", libc::getpid());
        let (executable, [arena, pool]) = (options.executable.as_ptr(), &options.addresses);
        let arguments =
            [executable, own_id.as_ptr().cast(), arena.as_ptr(), pool.as_ptr(), std::ptr::null()];
        let mut device = 0;
        let (arguments, environment) = (arguments.as_ptr().cast(), environment.as_ptr().cast());
        let error = libc::posix_spawn(
            &mut device,
            executable,
            std::ptr::null(),
            std::ptr::null(),
            arguments,
            environment,
        );
        report.error.store(error, SeqCst);
        if error == 0 {
            report.device.store(device, SeqCst);
            report.is_known.store(true, SeqCst);
            close_from(0);
            let mut status = 0;
            libc::syscall(libc::SYS_wait4, device, &raw mut status, 0, 0usize);
            report.device.store(0, SeqCst);
            report.status.store(status, SeqCst);
        }
    }
    0
}

/// # Safety
/// Nothing in this process may use the descriptors again.
unsafe fn close_from(first: c_int) {
    // SAFETY: the caller's promise.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) != 0 {
            // Before Linux 5.9.
            (first..libc::getdtablesize().min(1 << 16)).for_each(|file| _ = libc::close(file));
        }
    }
}

/// Makes the next executable's addresses differ from the program's. It is randomised even under a
/// debugger, and in the legacy layout, where libraries and heaps lie in quite another range.
fn keep_addresses_apart() {
    // SAFETY: a personality affects only this process and its children.
    unsafe {
        // Containers often forbid the layout.
        if libc::personality(libc::ADDR_COMPAT_LAYOUT as _) < 0 {
            libc::personality(0);
        }
    }
}
