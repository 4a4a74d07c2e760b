//! Where a device's code runs.

use std::sync::Arc;

use simrun_events::findings::{Frame, RawFinding};
use simrun_plugin_api::{Convention, Error, ErrorKind, Launch, Result};
use simrun_sim_channel::{Command, MAX_ARGUMENTS};
use simrun_sim_executor::{Kernel, Reply, Request, flush_output};

use crate::in_program::InProgram;
use crate::memory::Memory;
use crate::process::DeviceProcess;
use crate::{cannot, findings};

pub enum Engine {
    InProgram(Arc<InProgram>),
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
                process.request(&request, image).map_err(|error| process.explain(error, memory))
            }
        }
    }

    /// Makes a request that has no result.
    pub fn order(&self, request: Request, memory: &Memory) -> Result<()> {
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
                let outcome =
                    process.call(command).map_err(|error| process.explain(error, memory))?;
                process.flush_output();
                outcome
            }
        };
        if let Some(damage) = memory.heap.damage_near(arguments) {
            let stack = vec![Frame::in_some_image(Kernel(kernel).address())];
            if !findings::note(|| RawFinding { stack, ..findings::damage(damage) }) {
                return Err(Error::new(ErrorKind::KernelFault, damage.to_string()));
            }
        }
        outcome.map_err(cannot("start the kernel"))
    }
}
