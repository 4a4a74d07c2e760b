//! The family of AMD GPUs.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use simrun_gpu::GpuDevice;
use simrun_image::Target;
use simrun_plugin_api::{Device, DeviceInfo, Error, ErrorKind, Plugin, Requirements, Result};

use crate::calls::Hsa;
use crate::context::Context;
use crate::machine::{Machine, watch_faults};
use crate::module::Module;

const LIBRARY: &str = "libhsa-runtime64.so.1";

/// The GPUs of one HSA runtime. The default is the runtime on the loader's path, or else ROCm's.
#[derive(Default)]
pub struct HsaPlugin {
    library: Option<PathBuf>,
    machine: OnceLock<Result<&'static Machine>>,
}

impl HsaPlugin {
    /// The GPUs of the runtime in this file.
    pub fn with_library(path: &Path) -> Self {
        Self { library: Some(path.into()), ..Self::default() }
    }

    fn candidates(&self) -> Vec<PathBuf> {
        if let Some(path) = &self.library {
            return vec![path.clone()];
        }
        let rocm = std::env::var_os("ROCM_PATH").filter(|path| !path.is_empty());
        let rocm = PathBuf::from(rocm.unwrap_or_else(|| "/opt/rocm".into()));
        vec![LIBRARY.into(), rocm.join("lib").join(LIBRARY)]
    }

    fn machine(&self) -> Result<&'static Machine> {
        let open = || {
            let machine = Machine::discover(Hsa::open(&self.candidates())?)?;
            let machine = &*Box::leak(Box::new(machine));
            watch_faults(machine).map(|()| machine)
        };
        self.machine.get_or_init(open).clone()
    }
}

impl Plugin for HsaPlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        matches!(Target::of(image), Target::Amd(_))
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(self.machine()?.gpus.iter().map(|gpu| gpu.info.clone()).collect())
    }

    fn rank_image(&self, index: u32, image: &[u8]) -> u32 {
        let Target::Amd(target) = Target::of(image) else { return 0 };
        let gpu = self.machine().ok().and_then(|machine| machine.gpus.get(index as usize));
        gpu.map_or(0, |gpu| gpu.isas.rank(&target))
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        let machine = self.machine()?;
        let gpu = machine.gpus.get(index as usize).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format!("there is no AMD GPU {index}"))
        })?;
        let refuse = |why: String| Err(Error::new(ErrorKind::Unsupported, why));
        if requirements.contains(Requirements::REVERSE_OFFLOAD) {
            return refuse("reverse_offload is not supported on AMD GPUs".into());
        }
        if requirements.contains(Requirements::UNIFIED_SHARED_MEMORY) && !gpu.isas.retries_faults()
        {
            let isa = gpu.isas.own();
            return refuse(format!(
                "unified_shared_memory needs xnack+, and the GPU is {isa}: \
                 set HSA_XNACK=1 if it has that feature"
            ));
        }
        Ok(Box::new(GpuDevice::<Module>::new(gpu.health.guard(|| Context::start(machine, gpu))?)))
    }
}
