//! Where a device's code runs: in a device process, or in the program's own.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use simrun_events::findings::{Frame, RawFinding};
use simrun_plugin_api::{Convention, Error, ErrorKind, Launch, Result};
use simrun_sys::lock;
use simrun_sys::stdio::flush_output;
use simrun_sys::thread::spawn;

use super::memory::Memory;
use super::{findings, signals};
use crate::cannot;
use crate::channel::{Channel, Client, Command, MAX_ARGUMENTS, outcome_of, serve, status_of};
use crate::executor::{Kernel, Loader, Reply, Request};
use crate::process::DeviceProcess;

pub enum Engine {
    InProgram(InProgram),
    Process(Arc<DeviceProcess>),
}

impl Engine {
    /// Changes the code on the device. `memory` serves to explain a crash.
    pub fn request(&self, request: Request, image: &[u8], memory: &Memory) -> Result<Reply> {
        match self {
            // SAFETY: constructors are the program's own code, and the runtime unloads an image only
            // when its kernels have finished.
            Self::InProgram(engine) => Ok(unsafe { engine.loader.handle(request, image) }),
            Self::Process(process) => {
                flush_output();
                let run = || {
                    process
                        .request(&request, image)
                        .map_err(|error| explain(process, error, memory))
                };
                memory.heap.while_kernel_runs(run)
            }
        }
    }

    /// Makes a request that has no result.
    pub fn request_without_result(&self, request: Request, memory: &Memory) -> Result<()> {
        let reply = self.request(request, &[], memory)?;
        reply.map(drop).map_err(|cause| Error::new(ErrorKind::Failed, cause))
    }

    /// Runs a kernel to its end.
    ///
    /// # Safety
    /// The kernel is the program's own code.
    #[inline]
    pub unsafe fn launch(&self, launch: &Launch<'_>, memory: &Memory) -> Result<()> {
        let Launch { kernel, arguments, convention, size } = *launch;
        if arguments.len() > MAX_ARGUMENTS {
            let count = arguments.len();
            let cause =
                format!("the kernel has {count} arguments, more than the limit of {MAX_ARGUMENTS}");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
        let Kernel(kernel) = match convention {
            Convention::EnvironmentFirst => Kernel(kernel.0),
            Convention::EnvironmentLast => Kernel(kernel.0).taking_table(),
        };
        let (teams, threads, shared_bytes) = (size.teams[0], size.threads[0], size.shared_bytes);
        let command = Command::Launch { kernel, teams, threads, shared_bytes, arguments };
        memory.heap.close_freed(arguments);
        let outcome = match self {
            // SAFETY: the caller's promise.
            Self::InProgram(engine) => unsafe { engine.launch(command) },
            Self::Process(process) => {
                // What the program has printed comes before what the kernel prints.
                flush_output();
                let run = || process.call(command).map_err(|error| explain(process, error, memory));
                let outcome = memory.heap.while_kernel_runs(run)?;
                process.flush_output();
                outcome
            }
        };
        if let Some(damage) = memory.heap.damage_near(arguments) {
            let stack = vec![Frame::in_some_image(Kernel(kernel).address())];
            if !findings::report(|| RawFinding { stack, ..findings::damage(damage) }) {
                return Err(Error::new(ErrorKind::KernelFault, damage.to_string()));
            }
        }
        outcome.map_err(cannot("start the kernel"))
    }
}

/// If a kernel's crash has ended the process, reports it, and says what the address was that it crashed on.
#[cold]
fn explain(process: &DeviceProcess, error: Error, memory: &Memory) -> Error {
    process.explain(error, |message, crash| {
        let Some((cause, stack)) = crash else { return message };
        let access = cause.access().map(|(kind, at)| (kind, at, memory.classify(at)));
        findings::report_failure(|| RawFinding { stack, ..findings::crash(cause, access) });
        access.map(|(.., place)| format!("{message}, which is {place}")).unwrap_or(message)
    })
}

/// Runs kernels in the program's own process.
pub struct InProgram {
    loader: Arc<Loader>,
    /// A channel to threads that libomp takes for initial threads. They run the kernels that the
    /// launching thread cannot, such as those launched inside a parallel region.
    helpers: OnceLock<Client>,
    starting_helpers: Mutex<()>,
}

impl InProgram {
    pub fn new(memory: &Arc<Memory>) -> io::Result<Self> {
        let loader = Arc::new(Loader::in_program()?);
        signals::report_crashes_of(&loader, memory);
        Ok(Self { loader, helpers: OnceLock::new(), starting_helpers: Mutex::default() })
    }

    /// # Safety
    /// The command's kernel is the program's own code.
    #[inline]
    pub unsafe fn launch(&self, command: Command<'_>) -> io::Result<()> {
        if matches!(command, Command::Launch { kernel, .. } if Kernel(kernel).needs_other_thread())
        {
            let answer = self.helpers()?.call(command);
            return outcome_of(answer.map_err(|_| io::Error::other("no thread can be started"))?);
        }
        // SAFETY: the caller's promise.
        unsafe { run(command) }
    }

    fn helpers(&self) -> io::Result<&Client> {
        if let Some(helpers) = self.helpers.get() {
            return Ok(helpers);
        }
        let _starting = lock(&self.starting_helpers);
        if let Some(helpers) = self.helpers.get() {
            return Ok(helpers);
        }
        let channel = Arc::new(Channel::local()?);
        let client = Client::new(Arc::clone(&channel));
        spawn(c"simrun-server", move || {
            // SAFETY: only `launch` sends commands.
            let _ = serve(&channel, |command| status_of(unsafe { run(command) }));
            channel.close();
        })?;
        Ok(self.helpers.get_or_init(|| client))
    }
}

impl Drop for InProgram {
    fn drop(&mut self) {
        if let Some(helpers) = self.helpers.get() {
            helpers.channel().close();
        }
    }
}

/// # Safety
/// The command's kernel is the program's own code.
#[inline]
unsafe fn run(command: Command<'_>) -> io::Result<()> {
    let Command::Launch { kernel, teams, threads, shared_bytes, arguments } = command else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    // SAFETY: the caller's promise.
    unsafe { Kernel(kernel).run(teams, threads, shared_bytes, arguments) }
}
