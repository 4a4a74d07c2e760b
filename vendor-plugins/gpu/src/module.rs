//! A loaded image, and the device environment that LLVM's device runtime in it expects.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use simrun_plugin_api::{
    DeviceAddr, Global, Image, IndirectCall, KernelId, Launch, LaunchSize, MemoryKind, Result,
};
use simrun_sys::lock;
use zerocopy::IntoBytes;

use crate::context::GpuContext;
use crate::environment::{DeviceEnvironment, Grid, KernelEnvironment};
use crate::image::bad_image;
use crate::settings::Settings;
use crate::sizing::Limits;
use crate::stream::{GpuStream, StreamPool};

/// An image that the driver has loaded.
pub trait GpuModule: Sized + Send + Sync + 'static {
    /// The streams that its kernels run on.
    type Stream: GpuStream;
    /// All that is needed to launch one of its kernels.
    type Kernel: Send + Sync;

    /// Loads an image without running any of its code. Refuses one that this GPU cannot run.
    fn load(streams: &StreamPool<Self::Stream>, image: &[u8]) -> Result<Self>;

    /// Finds a variable, if the image defines it.
    fn variable(&self, name: &str) -> Result<Option<Global>>;

    /// Finds a kernel that the image must define.
    fn kernel(&self, streams: &StreamPool<Self::Stream>, name: &str) -> Result<Self::Kernel>;

    /// What the compiler and the driver say about the sizes at which a kernel can be launched.
    fn bounds(kernel: &Self::Kernel) -> (&KernelEnvironment, &Limits);

    /// The grid on which a kernel is to be launched.
    fn grid(settings: &Settings, kernel: &Self::Kernel, asked: &LaunchSize) -> Result<Grid> {
        let (environment, limits) = Self::bounds(kernel);
        Grid::choose(environment, asked, limits, settings)
    }

    /// Queues a kernel.
    ///
    /// # Safety
    /// The kernel's module must stay loaded until the stream has finished, and the kernel may do
    /// anything to host memory.
    unsafe fn launch(
        context: &<Self::Stream as GpuStream>::Context,
        stream: &mut Self::Stream,
        kernel: &Self::Kernel,
        launch: &Launch<'_>,
        grid: &Grid,
    ) -> Result<()>;

    /// Runs the image's constructors to their end.
    fn run_constructors(&self, streams: &StreamPool<Self::Stream>) -> Result<()>;

    /// Runs the image's destructors to their end.
    fn run_destructors(&self, streams: &StreamPool<Self::Stream>) -> Result<()>;

    /// Unloads the code now, for a driver whose failure to do so should be reported. Otherwise
    /// dropping the module unloads it.
    fn unload(&self) -> Result<()> {
        Ok(())
    }
}

/// A module, with what is kept about it for either driver.
pub(crate) struct LoadedModule<M: GpuModule> {
    pub code: M,
    /// Each kernel has a box, since its address serves as its id.
    kernels: Mutex<BTreeMap<String, Box<M::Kernel>>>,
    /// Where its device environment is, and the contents apart from the table of indirect calls.
    environment: Option<(DeviceAddr, DeviceEnvironment)>,
    is_constructed: AtomicBool,
}

impl<M: GpuModule> LoadedModule<M> {
    pub fn load(
        streams: &StreamPool<M::Stream>,
        image: &Image<'_>,
        table: &IndirectTable,
    ) -> Result<Self> {
        let code = M::load(streams, image.bytes)?;
        let (symbol, settings) = (DeviceEnvironment::SYMBOL, streams.context.settings());
        let contents = DeviceEnvironment {
            debug_bits: settings.debug_bits,
            device_count: image.device_count,
            device_number: image.device_number,
            shared_bytes: settings.shared_bytes,
            ..streams.context.hardware_environment()
        };
        let environment = match code.variable(symbol)? {
            Some(Global { size, .. }) if size != size_of::<DeviceEnvironment>() => {
                return Err(bad_image(format!(
                    "{symbol} has {size} bytes, not the 48 of clang 18 to 22"
                )));
            }
            variable => variable.map(|variable| (variable.address, contents)),
        };
        let (kernels, is_constructed) = Default::default();
        let module = Self { code, kernels, environment, is_constructed };
        module.write_environment(streams, table)?;
        Ok(module)
    }

    fn write_environment(
        &self,
        streams: &StreamPool<M::Stream>,
        table: &IndirectTable,
    ) -> Result<()> {
        let Some((address, mut contents)) = self.environment else { return Ok(()) };
        contents.indirect_calls = table.address.0 as u64;
        contents.indirect_call_count = table.len as u64;
        streams.write(address, contents.as_bytes())
    }

    /// Finds a kernel. Its id is its address, so that a launch needs no look-up.
    pub fn kernel_id(&self, streams: &StreamPool<M::Stream>, name: &str) -> Result<KernelId> {
        let found = Box::new(self.code.kernel(streams, name)?);
        let mut kernels = lock(&self.kernels);
        let kernel = kernels.entry(name.into()).or_insert(found);
        Ok(KernelId((&raw const **kernel).expose_provenance() as u64))
    }

    /// # Safety
    /// The id must come from [`Self::kernel_id`] of a module that stays loaded for `'a`.
    pub unsafe fn kernel<'a>(id: KernelId) -> &'a M::Kernel {
        // SAFETY: the caller's promise, and a module never removes or replaces a kernel's box.
        unsafe { &*std::ptr::with_exposed_provenance(id.0 as usize) }
    }

    pub fn construct(&self, streams: &StreamPool<M::Stream>) -> Result<()> {
        self.code.run_constructors(streams)?;
        self.is_constructed.store(true, SeqCst);
        Ok(())
    }

    /// Runs the destructors if the constructors have run, and unloads the code either way.
    pub fn unload(&self, streams: &StreamPool<M::Stream>) -> Result<()> {
        let destructed = match self.is_constructed.load(SeqCst) {
            true => self.code.run_destructors(streams),
            false => Ok(()),
        };
        destructed.and(self.code.unload())
    }
}

/// The device's copy of the table of indirect calls, which all of its modules point to.
#[derive(Default)]
pub(crate) struct IndirectTable {
    address: DeviceAddr,
    len: usize,
    /// Earlier tables, which running kernels may still be searching.
    replaced: Vec<DeviceAddr>,
}

impl IndirectTable {
    /// Copies a new table to the device, and points each module's environment to it.
    pub fn replace<M: GpuModule>(
        &mut self,
        streams: &StreamPool<M::Stream>,
        modules: &[Arc<LoadedModule<M>>],
        calls: &[IndirectCall],
    ) -> Result<()> {
        let memory = streams.context.memory(MemoryKind::Device);
        let pairs: Vec<_> = calls.iter().map(|call| [call.host.0, call.device.0]).collect();
        let mut address = DeviceAddr::NULL;
        if !pairs.is_empty() {
            address = memory.allocate_bytes(pairs.as_bytes().len())?;
            streams.write(address, pairs.as_bytes())?;
        }
        self.replaced.extend(Some(self.address).filter(|old| !old.is_null()));
        (self.address, self.len) = (address, pairs.len());
        modules.iter().try_for_each(|module| module.write_environment(streams, self))?;
        if streams.all_idle() {
            self.replaced.drain(..).try_for_each(|old| memory.free(old))?;
        }
        Ok(())
    }
}
