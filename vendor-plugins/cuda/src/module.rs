//! A loaded cubin or PTX image: its kernels, constructors and destructors.

use std::collections::BTreeSet;
use std::sync::Mutex;

use simrun_gpu::{
    GpuModule, GpuStream, Grid, ImageSymbols, KernelEnvironment, LaunchEnvironment, Limits,
    StreamPool, bad_image, missing_symbol, ptx_words, refuse_rpc,
};
use simrun_image::Target;
use simrun_plugin_api::{DeviceAddr, Global, Launch, Result};
use simrun_sys::lock;
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::calls::ModuleHandle;
use crate::context::Context;
use crate::owned::Owned;
use crate::raw::*;
use crate::stream::Stream;

pub struct Module {
    handle: Owned<ModuleHandle>,
    /// `None` for PTX, whose variables have no bytes until the driver has compiled it.
    symbols: Option<ImageSymbols>,
    constructors: FunctionArray,
    destructors: FunctionArray,
}

/// A kernel, which is valid while its module is loaded.
pub struct Kernel {
    function: CUfunction,
    environment: KernelEnvironment,
    limits: Limits,
    /// The dynamic shared memory that the driver allows it so far.
    allowed_shared_bytes: Mutex<u32>,
}

impl GpuModule for Module {
    type Stream = Stream;
    type Kernel = Kernel;

    fn load(streams: &StreamPool<Stream>, image: &[u8]) -> Result<Self> {
        let (context, target) = (&streams.context, Target::of(image));
        if context.gpu.rank(target) == 0 {
            let here = &context.gpu.info.architecture;
            return Err(bad_image(format!(
                "an {here} GPU cannot run this image, which is {target}"
            )));
        }
        let is_cubin = !matches!(target, Target::Ptx(_));
        let symbols = is_cubin.then(|| ImageSymbols::read(image)).transpose()?;
        let (names, kernels) = match &symbols {
            Some(symbols) => (symbols.names().collect(), symbols.cuda_kernels().collect()),
            None => ptx_names(image)?,
        };
        let constructors = FunctionArray::among("init", &names)?;
        let destructors = FunctionArray::among("fini", &names)?;
        let (terminated, memory) = ([image, &[0]].concat(), context.device_memory());
        let handle = Owned::new(&context.primary, |cuda| {
            // SAFETY: a cubin has been checked to be whole, and PTX ends in a zero.
            memory.retry_if_full(|| unsafe { cuda.load_module(&terminated) })
        })?;
        // The driver loads a kernel when it is first asked for, and may wait for all running
        // kernels to do so. One of those may in turn be waiting for the new one, so all are loaded
        // now.
        let cuda = context.enter()?;
        for name in kernels {
            memory.retry_if_full(|| cuda.function(&handle, name))?;
        }
        Ok(Self { handle, symbols, constructors, destructors })
    }

    fn variable(&self, name: &str) -> Result<Option<Global>> {
        self.handle.context.enter()?.global(&self.handle, name)
    }

    fn kernel(&self, streams: &StreamPool<Stream>, name: &str) -> Result<Kernel> {
        let cuda = streams.context.enter()?;
        let function =
            cuda.function(&self.handle, name)?.ok_or_else(|| missing_symbol("kernel", name))?;
        // SAFETY: the module is loaded.
        let attribute = |which| unsafe { cuda.function_attribute(function, which) };
        let max_threads = attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        let allowed_shared_bytes = attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        let (limits, static_bytes) =
            (streams.context.gpu.limits, attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?);
        let max_shared_bytes = limits.max_shared_bytes.saturating_sub(static_bytes);
        Ok(Kernel {
            function,
            environment: self.kernel_environment(streams, name)?,
            limits: Limits { max_threads, max_shared_bytes, ..limits },
            allowed_shared_bytes: Mutex::new(allowed_shared_bytes),
        })
    }

    fn bounds(kernel: &Kernel) -> (&KernelEnvironment, &Limits) {
        (&kernel.environment, &kernel.limits)
    }

    unsafe fn launch(
        context: &Context,
        stream: &mut Stream,
        kernel: &Kernel,
        launch: &Launch<'_>,
        grid: &Grid,
    ) -> Result<()> {
        let Launch { arguments, convention, .. } = launch;
        stream.flush_downloads(context)?;
        let mut dyn_ptr = LaunchEnvironment::NONE;
        if let Some(environment) = grid.launch_environment(&kernel.environment, *convention) {
            let block = stream.scratch(context, environment.block_bytes())?;
            stream.write(context, block, environment.words(block).as_bytes())?;
            dyn_ptr = block.0 as u64;
        }
        let parameters: SmallVec<[u64; 32]> = convention.parameters(dyn_ptr, arguments).collect();
        let cuda = context.enter()?;
        if grid.shared_bytes > 0 {
            let mut allowed = lock(&kernel.allowed_shared_bytes);
            if grid.shared_bytes > *allowed {
                // SAFETY: the caller's promise.
                unsafe { cuda.allow_shared_memory(kernel.function, grid.shared_bytes) }?;
                *allowed = grid.shared_bytes;
            }
        }
        // A kernel with a larger stack than those before it makes the driver allocate.
        context.device_memory().retry_if_full(|| {
            // SAFETY: the caller's promise.
            unsafe { cuda.launch(&stream.handle, kernel.function, grid, parameters.as_bytes()) }
        })
    }

    fn run_constructors(&self, streams: &StreamPool<Stream>) -> Result<()> {
        self.run_array(streams, &self.constructors)
    }

    fn run_destructors(&self, streams: &StreamPool<Stream>) -> Result<()> {
        self.run_array(streams, &self.destructors)
    }
}

impl Module {
    /// The address of a variable that the image must define.
    fn address_of(&self, name: &str) -> Result<DeviceAddr> {
        Ok(self.variable(name)?.ok_or_else(|| missing_symbol("variable", name))?.address)
    }

    /// Reads a kernel's environment from a cubin's bytes, or for PTX from the device.
    fn kernel_environment(
        &self,
        streams: &StreamPool<Stream>,
        kernel: &str,
    ) -> Result<KernelEnvironment> {
        if let Some(symbols) = &self.symbols {
            return Ok(symbols.environment(kernel));
        }
        let Some(global) = self.variable(&format!("{kernel}{}", KernelEnvironment::SUFFIX))? else {
            return Ok(KernelEnvironment::default());
        };
        let mut bytes = vec![0; global.size];
        streams.read(global.address, &mut bytes)?;
        KernelEnvironment::decode(kernel, &bytes)
    }

    /// Builds an init or fini array on the device, and runs the kernel that calls its functions.
    fn run_array(&self, streams: &StreamPool<Stream>, array: &FunctionArray) -> Result<()> {
        let FunctionArray { phase, variables } = array;
        let Some(first) = variables.first() else { return Ok(()) };
        let (context, name) = (&streams.context, format!("nvptx$device${phase}"));
        let cuda = context.enter()?;
        let missing = || bad_image(format!("the image has {first}, but no {name} to run it"));
        let kernel = cuda.function(&self.handle, &name)?.ok_or_else(missing)?;
        let mut functions = vec![0u64; variables.len()];
        for (name, function) in variables.iter().zip(&mut functions) {
            streams.read(self.address_of(name)?, function.as_mut_bytes())?;
        }
        let bytes = functions.as_bytes();
        streams.run(|stream| {
            let start = stream.scratch(context, bytes.len())?;
            stream.write(context, start, bytes)?;
            for (bound, address) in [("start", start), ("end", start + bytes.len())] {
                let pointer = self.address_of(&format!("__{phase}_array_{bound}"))?;
                stream.write(context, pointer, address.0.as_bytes())?;
            }
            // SAFETY: the module is loaded, and this is the program's own code.
            unsafe { cuda.launch(&stream.handle, kernel, &Grid::SINGLE, &[]) }
        })
    }
}

/// The constructors of a module, or its destructors.
///
/// NVIDIA's linker builds no init or fini array. The compiler leaves one variable for each function
/// instead, and a kernel that walks whatever array it is pointed at.
struct FunctionArray {
    /// `init` or `fini`.
    phase: &'static str,
    /// The variables that point to the functions, in the array's order.
    variables: Vec<String>,
}

impl FunctionArray {
    /// Picks one phase's variables from an image's symbols, which come in order of definition.
    fn among(phase: &'static str, symbols: &[&str]) -> Result<Self> {
        let prefix = format!("__{phase}_array_object_");
        let mut ranked = Vec::new();
        for &name in symbols.iter().filter(|name| name.starts_with(&prefix)) {
            let priority = name.rsplit('_').next().and_then(|last| last.parse::<u32>().ok());
            let priority =
                priority.ok_or_else(|| bad_image(format!("{name} does not end in a priority")))?;
            ranked.push((priority, name.to_owned()));
        }
        ranked.sort_by_key(|&(priority, _)| priority);
        Ok(Self { phase, variables: ranked.into_iter().map(|(_, name)| name).collect() })
    }
}

/// The names starting with `__` that PTX mentions outside comments, in order, and the names of its
/// kernels. Refuses PTX that needs RPC.
fn ptx_names(image: &[u8]) -> Result<(Vec<&str>, Vec<&str>)> {
    let text = str::from_utf8(image)
        .map_err(|error| bad_image(format!("the PTX is not text: {error}")))?;
    refuse_rpc(image)?;
    let code = text.lines().filter_map(|line| line.split("//").next());
    let mut seen = BTreeSet::new();
    let names = code
        .clone()
        .flat_map(ptx_words)
        .filter(|word| word.starts_with("__") && seen.insert(*word));
    let kernels = code.filter_map(|line| ptx_words(line.split_once(".entry ")?.1.trim()).next());
    Ok((names.collect(), kernels.collect()))
}
