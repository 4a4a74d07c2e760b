//! A loaded code object: its kernels, its constructors and destructors, and its heap.

use std::collections::BTreeMap;
use std::sync::Arc;

use simrun_gpu::{
    GpuModule, Grid, ImageSymbols, KernelEnvironment, Limits, StreamPool, amd_image_uses,
    bad_image, missing_symbol,
};
use simrun_image::Target;
use simrun_plugin_api::{Error, Global, Launch, Result};
use simrun_sys::lock;
use zerocopy::IntoBytes;

use crate::context::Context;
use crate::kernel::{Kernel, KernelMetadata, Metadata};
use crate::owned::{Block, Executable};
use crate::stream::Stream;

/// The kernels that call an image's constructors and its destructors.
const CONSTRUCTORS: &str = "amdgcn.device.init";
const DESTRUCTORS: &str = "amdgcn.device.fini";
/// The variable that holds the next free address and the limit of the memory behind `malloc`.
const HEAP_SYMBOL: &str = "__omp_rtl_device_memory_pool";
/// By default a heap has this size, or this fraction of the device's memory if that is less.
const HEAP_BYTES: usize = 512 << 20;
const HEAP_DIVISOR: usize = 64;
/// While one image has a heap of that size, each further one gets this fraction of it.
const FURTHER_HEAP_DIVISOR: usize = 16;

pub struct Module {
    executable: Executable,
    symbols: ImageSymbols,
    metadata: BTreeMap<String, KernelMetadata>,
    _heap: Option<Arc<Block>>,
}

impl GpuModule for Module {
    type Stream = Stream;
    type Kernel = Kernel;

    fn load(streams: &StreamPool<Stream>, image: &[u8]) -> Result<Self> {
        let Context { machine, gpu, .. } = streams.context;
        let target = match Target::of(image) {
            Target::Amd(target) if gpu.isas.rank(&target) > 0 => target,
            other => {
                return Err(bad_image(format!("{} cannot run code for {other}", gpu.isas.own())));
            }
        };
        let symbols = ImageSymbols::read(image)?;
        let kernels = Metadata::read(image, &target, &symbols)?.kernels;
        let executable = Executable::load(&machine.hsa, gpu, image).map_err(|error| {
            // A driver that is older than the compiler only says that the code object is invalid.
            let version = target.code_object_version;
            Error::new(error.kind, format!("{error} for a code object of version {version}"))
        })?;
        let metadata = kernels.into_iter().map(|kernel| (kernel.name.clone(), kernel)).collect();
        Ok(Self { _heap: make_heap(streams, &executable, image)?, executable, symbols, metadata })
    }

    fn variable(&self, name: &str) -> Result<Option<Global>> {
        let Some(global) = self.executable.variable(name)? else { return Ok(None) };
        // The driver's size has only 32 bits, so the symbol table's is preferred.
        Ok(Some(Global { size: self.symbols.size_of(name).unwrap_or(global.size), ..global }))
    }

    fn kernel(&self, streams: &StreamPool<Stream>, name: &str) -> Result<Kernel> {
        let metadata = self.metadata.get(name).ok_or_else(|| missing_symbol("kernel", name))?;
        let object = self.executable.kernel_object(&metadata.symbol)?;
        Kernel::new(&streams.context, metadata, self.symbols.environment(name), object)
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
        stream.launch(context, kernel, launch.arguments, launch.convention, grid)
    }

    fn run_constructors(&self, streams: &StreamPool<Stream>) -> Result<()> {
        self.run_if_present(streams, CONSTRUCTORS)
    }

    fn run_destructors(&self, streams: &StreamPool<Stream>) -> Result<()> {
        self.run_if_present(streams, DESTRUCTORS)
    }

    fn unload(&self) -> Result<()> {
        self.executable.release()
    }
}

impl Module {
    fn run_if_present(&self, streams: &StreamPool<Stream>, name: &str) -> Result<()> {
        if !self.metadata.contains_key(name) {
            return Ok(());
        }
        let (context, kernel) = (&streams.context, self.kernel(streams, name)?);
        streams
            .run(|stream| stream.launch(context, &kernel, &[], Default::default(), &Grid::SINGLE))
    }
}

/// Gives an image a heap if its code can allocate. Images cannot share one, since each has its own pointer
/// to the next free byte. So only one on each device has a large heap, unless the user sets the size.
fn make_heap(
    streams: &StreamPool<Stream>,
    executable: &Executable,
    image: &[u8],
) -> Result<Option<Arc<Block>>> {
    let Some(variable) = executable.variable(HEAP_SYMBOL)? else { return Ok(None) };
    if variable.size != size_of::<[usize; 2]>() {
        return Err(bad_image(format!("{HEAP_SYMBOL} has {} bytes, not 16", variable.size)));
    }
    if !amd_image_uses(image, HEAP_SYMBOL) {
        return Ok(None);
    }
    let context = &streams.context;
    let mut large_heap = lock(&context.large_heap);
    let is_first = large_heap.strong_count() == 0;
    let large = HEAP_BYTES.min(context.gpu.info.memory as usize / HEAP_DIVISOR);
    let default = if is_first { large } else { large / FURTHER_HEAP_DIVISOR };
    let size = context.settings.heap_bytes.unwrap_or(default);
    let heap = Block::new(&context.device_memory, size.max(1)).map(Arc::new).map_err(|error| {
        let what = format!("cannot allocate a heap of {size} bytes (LIBOMPTARGET_HEAP_SIZE)");
        Error::new(error.kind, format!("{what}: {error}"))
    })?;
    if is_first {
        *large_heap = Arc::downgrade(&heap);
    }
    // LLVM calls the second word a size, but its `malloc` adds it to the address of this variable.
    let limit = (heap.address + size) - variable.address;
    streams.write(variable.address, [heap.address.0, limit].as_bytes())?;
    Ok(Some(heap))
}
