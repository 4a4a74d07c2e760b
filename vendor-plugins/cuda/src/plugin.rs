//! The family of NVIDIA GPUs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use simrun_gpu::GpuDevice;
use simrun_image::Target;
use simrun_plugin_api::{
    Capabilities, Device, DeviceAddr, DeviceInfo, Error, ErrorKind, HostAddr, Plugin, Reporter,
    Requirements, Result,
};

use crate::calls::Driver;
use crate::context::Context;
use crate::machine::Machine;
use crate::module::Module;

/// The NVIDIA GPUs of this machine.
pub struct CudaPlugin {
    library: OsString,
    is_virtual: bool,
    reporter: OnceLock<Reporter>,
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
        let (reporter, machine) = Default::default();
        Self { library: library.into(), is_virtual: false, reporter, machine }
    }

    /// A plugin for the virtual GPUs, whose driver is installed with this library.
    pub fn virtual_gpus() -> Self {
        Self { is_virtual: true, ..Self::with_driver(virtual_driver()) }
    }

    fn open_driver(&self) -> Result<Driver> {
        let mut driver = Driver::open(&self.library)?;
        if self.is_virtual {
            driver.attach_virtual(self.reporter.get().copied())?;
        } else if virtual_driver().canonicalize().is_ok_and(|path| Some(path) == driver.path()) {
            // It has the name of NVIDIA's library, so the loader hands it out once it is loaded.
            let message = "the only libcuda.so.1 in reach is that of the virtual GPU";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        driver.initialise().map(|()| driver)
    }

    fn machine(&self) -> Result<&Arc<Machine>> {
        let discover = || Machine::discover(self.open_driver()?).map(Arc::new);
        self.machine.get_or_init(discover).as_ref().map_err(Error::clone)
    }
}

fn virtual_driver() -> PathBuf {
    simrun_sys::loaded::this_object().path().with_file_name(simrun_sys::gpu::VIRTUAL_DRIVER)
}

impl Plugin for CudaPlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        match Target::of(image) {
            Target::Cubin(_) | Target::Ptx(_) => true,
            Target::VirtualCubin(_) => self.is_virtual,
            _ => false,
        }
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
        let is_unified = requirements.contains(Requirements::UNIFIED_SHARED_MEMORY);
        if is_unified && !gpu.info.capabilities.contains(Capabilities::UNIFIED_MEMORY) {
            let message = "the program requires unified_shared_memory, and this GPU cannot reach \
                           pageable host memory (its driver offers neither HMM nor ATS)";
            return Err(Error::new(ErrorKind::Failed, message));
        }
        let context = Context::start(machine, index)?;
        if is_unified {
            context.enter()?.reach_pageable_memory()?;
        }
        Ok(Box::new(GpuDevice::<Module>::new(context)))
    }

    fn view(&self, _index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        self.machine().ok()?.driver.view(address, len)
    }

    fn connect(&self, reporter: Reporter) {
        self.reporter.get_or_init(|| reporter);
    }
}
