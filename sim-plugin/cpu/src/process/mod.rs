//! A device's own process as the program sees it: starting it, calling it, and ending it.
//!
//! The device processes are ended as the very last act of a program that exits, so that destructors and
//! exit handlers can still launch kernels.

mod monitor;
mod output;

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::Duration;

use simrun_events::findings::Frame;
use simrun_plugin_api::{Error, ErrorKind, Result};
use simrun_sys::fork::Generation;
use simrun_sys::thread::spawn;
use simrun_sys::{lock, unpoisoned};

use crate::cannot;
use crate::channel::{Channel, Client, Command, outcome_of};
use crate::executor::{Reply, Request};
use crate::failure::{Cause, Failure};
use monitor::{MonitorStatus, SpawnOptions, Termination};
use output::Output;

/// The program's handle on a device process. Dropping it ends the process.
pub struct DeviceProcess {
    client: Client,
    supervisor: Arc<Supervisor>,
    /// Held by the thread that has the channel's payload.
    payload: Mutex<()>,
    /// Why it ended, once that has been put in words.
    explanation: OnceLock<String>,
    /// Whether any image has code that could print. Looking for output after a launch takes system calls.
    may_print: AtomicBool,
}

/// Why a kernel has crashed, and its stack trace.
type Crash = (Cause, Vec<Frame>);

/// A file of memory, and the address at which the device maps it.
type SharedFile<'a> = (BorrowedFd<'a>, usize);

impl DeviceProcess {
    /// Starts the process, and waits until it answers.
    pub fn start(
        executable: &Path,
        arena: SharedFile<'_>,
        pool: SharedFile<'_>,
    ) -> Result<Arc<Self>> {
        let (channel, file) = Channel::create().map_err(cannot("make the device's channel"))?;
        let channel = Arc::new(channel);
        let (output, [stdout, stderr]) =
            Output::new().map_err(cannot("make the device's pipes"))?;
        let files = [stdout.as_fd(), stderr.as_fd(), file.as_fd(), arena.0, pool.0];
        let options = SpawnOptions::new(executable, files, [arena.1, pool.1]);
        let supervisor = Supervisor::begin(options, Arc::clone(&channel), output)
            .map_err(cannot("start a thread"))?;
        end_with_program(&supervisor);
        let (payload, explanation, may_print) = Default::default();
        let process =
            Self { client: Client::new(channel), supervisor, payload, explanation, may_print };
        match process.call(Command::Ping) {
            Ok(_) => {
                process.supervisor.follow_output().map_err(cannot("start a thread"))?;
                Ok(Arc::new(process))
            }
            Err(Error { message, .. }) => {
                let cause = format!("cannot start {}: {message}", executable.display());
                Err(Error::new(ErrorKind::Failed, cause))
            }
        }
    }

    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        if self.supervisor.has_ended() { Err(self.lost_error()) } else { Ok(()) }
    }

    /// Sends a command. The outer error says that the process has ended, perhaps in the middle of it.
    #[inline]
    pub fn call(&self, command: Command<'_>) -> Result<io::Result<()>> {
        self.client.call(command).map(outcome_of).map_err(|_| self.lost_error())
    }

    /// Notes that an image is about to be loaded whose code could print.
    pub fn expect_output(&self) {
        self.may_print.store(true, Ordering::Relaxed);
    }

    /// Writes out what the code that has just run has printed.
    #[inline]
    pub fn flush_output(&self) {
        if self.may_print.load(Ordering::Relaxed) {
            self.supervisor.output.flush();
        }
    }

    /// Sends a request to the device's loader.
    pub fn request(&self, request: &Request, image: &[u8]) -> Result<Reply> {
        let _payload = lock(&self.payload);
        let channel = self.client.channel();
        let send = || {
            // SAFETY: this thread has the payload.
            unsafe { channel.write_payload(&[&serde_json::to_vec(request)?, image]) }
        };
        if let Err(cause) = send() {
            return Ok(Err(cause.to_string()));
        }
        let answered = self.call(Command::Payload)?;
        self.flush_output();
        // SAFETY: this thread has the payload again.
        let reply =
            answered.and_then(|()| Ok(serde_json::from_slice(&unsafe { channel.payload() }?)?));
        reply.map_err(cannot("talk to the device process"))
    }

    /// Turns the loss of the process, while it may have been running the program's code, into a fault
    /// of that code. The first caller's `describe` gets the plain message and the crash, if it was one,
    /// and returns the message for this and every later error.
    #[cold]
    pub fn explain(
        &self,
        error: Error,
        describe: impl FnOnce(String, Option<Crash>) -> String,
    ) -> Error {
        if error.kind != ErrorKind::Lost {
            return error;
        }
        let explanation = self.explanation.get_or_init(|| describe(error.message, self.crash()));
        Error::new(ErrorKind::KernelFault, explanation)
    }

    /// The crash that has ended the process. Being killed from outside, or running out of threads, is no
    /// mistake of the program's, and so is no crash.
    fn crash(&self) -> Option<Crash> {
        match (self.supervisor.wait(), self.client.channel().failure()) {
            (_, Some((Failure::Crash(cause), stack))) => Some((cause, stack.frames())),
            (Termination::Killed(libc::SIGSEGV), None) => {
                Some((Cause::TeamStackOverflow, Vec::new()))
            }
            _ => None,
        }
    }

    /// The error for any operation once the process has ended.
    #[cold]
    fn lost_error(&self) -> Error {
        wait_if_program_is_ending();
        let termination = self.supervisor.wait();
        self.supervisor.output.flush();
        let cause = match (self.explanation.get(), self.client.channel().failure()) {
            (Some(explanation), _) => format!("the device was lost earlier: {explanation}"),
            (None, Some((failure, _))) => failure.to_string(),
            (None, None) => termination.to_string(),
        };
        Error::new(ErrorKind::Lost, cause)
    }
}

impl Drop for DeviceProcess {
    fn drop(&mut self) {
        self.supervisor.ask_to_end();
        self.supervisor.ensure_end();
    }
}

/// How long a process that was asked to end has for writing out its files.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The state of a device process, shared with the thread that starts it and waits for its end.
struct Supervisor {
    generation: Generation,
    channel: Arc<Channel>,
    output: Arc<Output>,
    report: MonitorStatus,
    has_ended: AtomicBool,
    termination: Mutex<Option<Termination>>,
    ended: Condvar,
}

impl Supervisor {
    /// Starts the process from a thread that waits for its end and then closes the channel. The
    /// thread must live that long, because the monitor is killed when its parent thread ends.
    fn begin(
        options: SpawnOptions,
        channel: Arc<Channel>,
        output: Arc<Output>,
    ) -> io::Result<Arc<Self>> {
        let (report, has_ended, termination, ended) = Default::default();
        let supervisor = Arc::new(Self {
            generation: Generation::current(),
            channel,
            output,
            report,
            has_ended,
            termination,
            ended,
        });
        let watched = Arc::clone(&supervisor);
        spawn(c"simrun-watch", move || {
            let termination = options.run(&watched.report);
            *lock(&watched.termination) = Some(termination);
            watched.has_ended.store(true, Ordering::Release);
            watched.ended.notify_all();
            watched.channel.close();
        })?;
        Ok(supervisor)
    }

    /// Starts forwarding the output of a process that has answered its first command.
    fn follow_output(&self) -> io::Result<()> {
        self.output.follow(self.report.device())
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    /// Waits until the process is gone.
    fn wait(&self) -> Termination {
        let mut termination = lock(&self.termination);
        loop {
            match *termination {
                Some(termination) => return termination,
                None => termination = unpoisoned(self.ended.wait(termination)),
            }
        }
    }

    /// Closes the channel, upon which the process writes out its files and exits.
    fn ask_to_end(&self) {
        self.channel.close();
    }

    /// Waits until the process is gone, and kills it if it takes too long.
    fn ensure_end(&self) {
        drop(self.ended.wait_timeout_while(lock(&self.termination), GRACE_PERIOD, |termination| {
            termination.is_none()
        }));
        self.report.kill_device();
        self.wait();
        self.output.flush();
    }
}

/// Every device process that this program has started.
static SUPERVISORS: Mutex<Vec<Weak<Supervisor>>> = Mutex::new(Vec::new());
/// The thread that is running `exit` and has ended the device processes, or zero.
static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);

fn end_with_program(supervisor: &Arc<Supervisor>) {
    let mut supervisors = lock(&SUPERVISORS);
    supervisors.retain(|supervisor| supervisor.strong_count() > 0);
    supervisors.push(Arc::downgrade(supervisor));
}

/// Blocks for ever if another thread is exiting. The exit cuts this thread's kernel short, and
/// reporting that would change the program's exit status.
fn wait_if_program_is_ending() {
    let exiting = EXITING_THREAD.load(Ordering::Acquire);
    if exiting != 0 && exiting != rustix::thread::gettid().as_raw_pid() {
        loop {
            // SAFETY: the call has no preconditions.
            unsafe { libc::pause() };
        }
    }
}

/// Runs among the libraries' destructors, some of which may still launch kernels. A handler that is
/// registered now runs after them all.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    unsafe extern "C" {
        fn __cxa_atexit(
            handler: extern "C" fn(),
            argument: *mut c_void,
            owner: *mut c_void,
        ) -> c_int;
    }
    extern "C" fn register() {
        // SAFETY: this library is never unloaded. With no owner, the handler is not run as part of it.
        unsafe { __cxa_atexit(end_all, std::ptr::null_mut(), std::ptr::null_mut()) };
    }
    register
};

extern "C" fn end_all() {
    // In a forked child the lock may be held for ever. The processes die with their program anyway.
    // `simrun-device` is linked with this code too, and there the list is always empty.
    let Ok(supervisors) = SUPERVISORS.try_lock() else { return };
    let ours = || {
        supervisors
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|supervisor| !supervisor.generation.has_forked())
    };
    EXITING_THREAD.store(rustix::thread::gettid().as_raw_pid(), Ordering::Release);
    ours().for_each(|supervisor| supervisor.ask_to_end());
    ours().for_each(|supervisor| supervisor.ensure_end());
}
