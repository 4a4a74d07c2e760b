//! The family of NVIDIA GPUs.

use std::ffi::OsString;
use std::sync::{Arc, OnceLock};

use simrun_gpu::GpuDevice;
use simrun_image::Target;
use simrun_plugin_api::{
    Capabilities, Device, DeviceInfo, Error, ErrorKind, Plugin, Requirements, Result,
};

use crate::calls::Driver;
use crate::context::Context;
use crate::machine::Machine;
use crate::module::Module;

/// The NVIDIA GPUs of this machine.
pub struct CudaPlugin {
    library: OsString,
    machine: OnceLock<Result<Arc<Machine>>>,
}

impl Default for CudaPlugin {
    fn default() -> Self {
        Self::with_driver("libcuda.so.1")
    }
}

impl CudaPlugin {
    /// A plugin that will open the driver's library by this name or path.
    pub fn with_driver(library: impl Into<OsString>) -> Self {
        Self { library: library.into(), machine: OnceLock::new() }
    }

    fn machine(&self) -> Result<&Arc<Machine>> {
        let discover = || Machine::discover(Driver::open(&self.library)?).map(Arc::new);
        self.machine.get_or_init(discover).as_ref().map_err(Error::clone)
    }
}

impl Plugin for CudaPlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        matches!(Target::of(image), Target::Cubin(_) | Target::Ptx(_))
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(self.machine()?.gpus.iter().map(|gpu| gpu.info.clone()).collect())
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        let gpu = self.machine().ok().and_then(|machine| machine.gpus.get(index as usize));
        gpu.map_or(0, |gpu| gpu.rank(Target::of(image)))
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        let machine = self.machine()?;
        let gpu = machine.gpus.get(index as usize).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format!("there is no NVIDIA GPU {index}"))
        })?;
        if requirements.contains(Requirements::UNIFIED_SHARED_MEMORY)
            && !gpu.info.capabilities.contains(Capabilities::UNIFIED_MEMORY)
        {
            let message = "the program requires unified_shared_memory, and this GPU cannot reach \
                           pageable host memory (its driver offers neither HMM nor ATS)";
            return Err(Error::new(ErrorKind::Failed, message));
        }
        Ok(Box::new(GpuDevice::<Module>::new(Context::start(machine, index)?)))
    }
}
