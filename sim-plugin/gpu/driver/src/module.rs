//! Loading images, and launching their kernels.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use simrun_events::findings::{Frame, RawFinding, Stack};
use simrun_events::tally::{self, Count};
use simrun_gpu_engine::{Cause, Gpu, Kernel, Launch, LoadError, Observer, Program};
use simrun_image::Target;
use simrun_sys::lock;

use crate::client::stop_untested;
use crate::cuda::Outcome;
use crate::cuda::status::*;
use crate::device::{MAX_BLOCK, MAX_GRID, SHARED_BYTES, SHARED_BYTES_ON_REQUEST};
use crate::driver::{Driver, Handle, MEMORY, State};
use crate::probe::LaunchRecord;
use crate::stream::Work;
use crate::{checker, findings, violations};

/// Starts the image that a link produces. The text of each module follows with a zero after it, and
/// then one more zero.
pub const LINKED_MAGIC: &[u8] = b"\x7fPTX";
/// A kernel's output is written when it ends, as on a GPU, or once there is this much of it.
const HELD_OUTPUT_BYTES: usize = 1 << 20;

pub struct Module {
    pub context: Handle,
    pub program: Arc<Program>,
    /// The functions that have been asked for, by name.
    functions: BTreeMap<String, Handle>,
}

pub struct Function {
    pub context: Handle,
    module: Handle,
    name: String,
    pub kernel: Kernel,
    /// The dynamic shared memory that a launch may give each block.
    pub allowed_shared_bytes: u32,
    launches: u64,
}

/// A link in progress. It only gathers texts, which are read when the result is loaded.
pub struct Link {
    pub image: Vec<u8>,
    /// The caller has a pointer to the image from then on, so nothing can be added.
    pub is_complete: bool,
}

/// Why an image cannot be loaded.
pub struct Refusal {
    pub status: u32,
    pub cause: String,
}

/// The sizes of a launch.
#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

/// A kernel that waits in a stream.
pub struct QueuedLaunch {
    engine: Arc<Gpu>,
    kernel: Kernel,
    parameters: Vec<u8>,
    seed: Option<u64>,
    record: LaunchRecord,
    /// The host's stack at the launch, where no runtime of ours knows the construct.
    callers: Vec<Frame>,
    observer: Option<Arc<dyn Observer>>,
}

/// Reads and links an image. With an `sm`, it must be one that a real GPU of that capability can run.
fn read(engine: &Gpu, image: &[u8], sm: Option<u32>) -> Result<Arc<Program>, Refusal> {
    let refusal =
        |status, cause: &dyn std::fmt::Display| Refusal { status, cause: cause.to_string() };
    let images = match image.strip_prefix(LINKED_MAGIC) {
        Some(texts) => texts.split(|byte| *byte == 0).filter(|text| !text.is_empty()).collect(),
        None => vec![image],
    };
    checker::connect();
    if simrun_ptx::embedded::is_checked(image) || checker::is_connected() {
        MEMORY.start_checking();
    }
    let mut modules = Vec::new();
    for image in images {
        let target = Target::of(image);
        let fits = |sm: &u32| match target {
            Target::Cubin(code) => code.sm / 10 == sm / 10 && code.sm <= *sm,
            Target::VirtualCubin(code) | Target::Ptx(code) => code.sm <= *sm,
            _ => true,
        };
        if let Some(sm) = sm.filter(|sm| !fits(sm)) {
            let cause = format!("an sm_{sm} GPU cannot run this image, which is {target}");
            return Err(refusal(NO_BINARY_FOR_GPU, &cause));
        }
        for text in
            simrun_ptx::embedded::modules_in(image).map_err(|it| refusal(INVALID_IMAGE, &it))?
        {
            modules.push(simrun_ptx::parse(text).map_err(|it| refusal(INVALID_PTX, &it))?);
        }
    }
    Program::load(engine, modules).map_err(|error| match error {
        LoadError::Ptx(_) => refusal(INVALID_PTX, &error),
        LoadError::Memory(_) => refusal(OUT_OF_MEMORY, &error),
    })
}

impl Driver {
    /// Loads an image into a context.
    pub fn load(&mut self, context: Handle, image: &[u8]) -> Result<Handle, Refusal> {
        let owner = &self.contexts[&context];
        // Simrun's runtime offers the virtual GPU for code of any architecture.
        let sm = (!self.client.is_attached).then_some(self.gpus[owner.gpu].sm);
        let engine = owner.engine.clone();
        let program = self.unlocked(|| read(&engine, image, sm)).inspect_err(|refusal| {
            // Another runtime would not show the cause, and might let the host run the regions.
            if self.client.is_foreign() {
                stop_untested(format_args!(
                    "the virtual GPU cannot load an image: {}",
                    refusal.cause
                ));
            }
        })?;
        let handle = self.new_handle();
        self.modules.insert(handle, Module { context, program, functions: BTreeMap::new() });
        Ok(handle)
    }

    /// Runs a kernel whose turn has come.
    pub fn run_kernel(&mut self, launch: QueuedLaunch, gpu: usize, is_in_call: bool) -> Outcome {
        let QueuedLaunch { engine, kernel, parameters, seed, record, callers, observer } = launch;
        let is_loaded = self.modules.contains_key(&record.module);
        self.require(is_loaded, ILLEGAL_ADDRESS, "a module was unloaded with a kernel queued")?;
        self.client.count(Count::Kernels);
        if self.modules[&record.module].program.is_checked {
            tally::count(Count::CheckedGpuKernels);
        }
        if let Some(hook) = self.probe.note_launch(&record)
            && let Some(outcome) = self.unlocked(|| hook(&record))
        {
            return outcome;
        }
        let output = Arc::new(Mutex::new(Vec::new()));
        let print = Arc::new({
            let output = output.clone();
            move |text: &[u8]| {
                let output = &mut *lock(&output);
                output.extend_from_slice(text);
                if output.len() > HELD_OUTPUT_BYTES {
                    write_output(output);
                }
            }
        });
        let LaunchRecord { teams: grid, threads: block, shared_bytes, .. } = record;
        let (shared_bytes, client) = (shared_bytes as usize, self.client);
        let outcome = self.unlocked(|| {
            let launch = Launch { kernel, grid, block, shared_bytes, parameters, seed, print };
            let outcome = engine.run_observed(launch, observer);
            write_output(&mut lock(&output));
            for raw in violations::findings(&outcome.violations, &record.kernel, gpu, &client) {
                client.send(RawFinding { callers: callers.clone(), ..raw }, gpu, is_in_call);
            }
            outcome
        });
        let Some(fault) = outcome.fault else { return Ok(()) };
        if let Cause::Unsupported(_) | Cause::BadLaunch(_) = fault.cause {
            let name = &record.kernel;
            stop_untested(format_args!(
                "the virtual GPU cannot run the kernel {name}: {}",
                fault.cause
            ));
        }
        let (status, mut raw) = findings::of_fault(&fault, gpu, &self.client);
        raw.callers = callers;
        self.client.report(raw, gpu, is_in_call);
        Err(status)
    }
}

/// Moves what a kernel has printed to the C library's standard output, as NVIDIA's driver does.
fn write_output(text: &mut Vec<u8>) {
    if !text.is_empty() {
        // SAFETY: the stream is always valid, and the bytes are the vector's.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), simrun_sys::stdio::output()) };
        text.clear();
    }
}

impl State {
    /// Requires a module of the current context.
    pub(crate) fn module(&mut self, handle: Handle) -> Outcome<&mut Module> {
        self.require_owner(self.modules.get(&handle).map(|module| module.context))?;
        self.modules.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn unload(&mut self, handle: Handle) -> Outcome {
        self.module(handle)?;
        self.functions.retain(|_, function| function.module != handle);
        self.modules.remove(&handle);
        Ok(())
    }

    pub(crate) fn find_function(&mut self, module: Handle, name: &str) -> Outcome<Handle> {
        let (context, handle) = (self.current()?, self.new_handle());
        let owner = self.module(module)?;
        if let Some(known) = owner.functions.get(name) {
            return Ok(*known);
        }
        let kernel = owner.program.kernel(name).ok_or(NOT_FOUND)?;
        owner.functions.insert(name.into(), handle);
        let static_bytes = kernel.static_shared_bytes();
        // NVIDIA's assembler would have refused it, and `simrun cc --gpu` runs none.
        if static_bytes > SHARED_BYTES as usize {
            let breach = format!(
                "{name} has {static_bytes} bytes of shared variables, and a GPU allows {SHARED_BYTES}"
            );
            return Err(self.refuse(INVALID_IMAGE, &breach));
        }
        let (name, allowed_shared_bytes) = (name.into(), SHARED_BYTES - static_bytes as u32);
        let function =
            Function { context, module, name, kernel, allowed_shared_bytes, launches: 0 };
        self.functions.insert(handle, function);
        Ok(handle)
    }

    /// Requires a function of the current context, which must not be lost.
    pub(crate) fn function(&mut self, handle: Handle) -> Outcome<&mut Function> {
        self.current()?;
        self.require_owner(self.functions.get(&handle).map(|function| function.context))?;
        self.functions.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn allow_shared_memory(&mut self, function: Handle, bytes: u32) -> Outcome {
        let function = self.function(function)?;
        if bytes as usize + function.kernel.static_shared_bytes() > SHARED_BYTES_ON_REQUEST as usize
        {
            return Err(INVALID_VALUE);
        }
        function.allowed_shared_bytes = bytes;
        Ok(())
    }

    /// Checks a launch against its kernel and the GPU's limits, and queues it.
    pub(crate) fn launch(
        &mut self,
        stream: Handle,
        function: Handle,
        shape: Shape,
        parameters: Vec<u8>,
    ) -> Outcome {
        let (Shape { grid, block, shared_bytes }, (context, stream)) =
            (shape, self.stream(stream)?);
        let function = self.function(function)?;
        let is_within =
            |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|at| (1..=most[at]).contains(&sizes[at]));
        let expected_bytes = function.kernel.parameters().last().map_or(0, |last| last.end);
        let rules = [
            (parameters.len() == expected_bytes, "the parameters have the wrong size"),
            (
                is_within(block, MAX_BLOCK)
                    && block.iter().product::<u32>() <= function.kernel.max_threads(),
                "the block is out of range",
            ),
            (is_within(grid, MAX_GRID), "the grid is out of range"),
            (
                shared_bytes <= function.allowed_shared_bytes,
                "that much shared memory was not requested",
            ),
        ];
        function.launches += 1;
        let (kernel, launches) = (function.kernel.clone(), function.launches);
        let record = LaunchRecord {
            kernel: function.name.clone(),
            module: function.module,
            teams: grid,
            threads: block,
            shared_bytes,
            arguments: parameters.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        };
        rules
            .iter()
            .try_for_each(|(is_kept, breach)| self.require(*is_kept, INVALID_VALUE, breach))?;
        let launch = QueuedLaunch {
            engine: self.contexts[&context].engine.clone(),
            kernel,
            parameters,
            // Each launch of a kernel gets another order, whatever other kernels have run meanwhile.
            seed: self.seed.map(|seed| seed.rotate_left(32) ^ launches),
            record,
            callers: self.client.is_foreign().then(Stack::of_caller).unwrap_or_default(),
            observer: checker::observer(),
        };
        self.enqueue(stream, Work::Kernel(Box::new(launch))).map(drop)
    }
}
