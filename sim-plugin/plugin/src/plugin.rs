//! The virtual devices before they start.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use simrun_image::Target;
use simrun_plugin_api::{Capabilities, Device, DeviceInfo, Error, ErrorKind};
use simrun_plugin_api::{DeviceAddr, HostAddr, Plugin, Reporter, Requirements, Result};
use simrun_scenario::config::{Config, ConfigError, Isolation, MAX_MEMORY, VARIABLE};

use crate::device::SimDevice;
use crate::family::Family;
use crate::heap::Capacity;
use crate::{findings, lock};

struct SimPlugin {
    config: Result<Config>,
    device_executable: PathBuf,
    family: Mutex<Option<Arc<Family>>>,
}

/// The virtual devices that `config` describes. `device_executable` is the path of `simrun-device`.
pub fn new(config: Config, device_executable: PathBuf) -> impl Plugin {
    with_config(config.check().map(|()| config), device_executable)
}

/// The virtual devices that the environment describes, with the executable beside this library.
pub fn from_environment() -> impl Plugin {
    simrun_sys::environment::remember();
    simrun_sys::thread::end_with_program();
    simrun_sim_executor::find_places();
    // The path is taken now, since the program may change its directory before a device starts.
    with_config(
        Config::from_env(),
        simrun_sys::loaded::this_object().path().with_file_name("simrun-device"),
    )
}

fn with_config(
    config: std::result::Result<Config, ConfigError>,
    device_executable: PathBuf,
) -> SimPlugin {
    let config = config
        .map_err(|cause| Error::new(ErrorKind::Failed, format!("{VARIABLE} is invalid: {cause}")));
    SimPlugin { config, device_executable, family: Mutex::default() }
}

fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram * u64::from(machine.mem_unit)).min(MAX_MEMORY)
}

fn capacity(chosen: Option<u64>) -> Capacity {
    Capacity { bytes: chosen.unwrap_or_else(machine_memory) as usize, is_chosen: chosen.is_some() }
}

impl SimPlugin {
    fn config(&self) -> Result<&Config> {
        self.config.as_ref().map_err(Error::clone)
    }

    /// What this process's devices share. A forked child gets its own.
    fn family(&self, devices: usize) -> Result<Arc<Family>> {
        let mut family = lock(&self.family);
        if let Some(family) = family.as_ref().filter(|family| !family.generation.has_forked()) {
            return Ok(Arc::clone(family));
        }
        simrun_sys::libomp::remove_marker_file();
        let new = Arc::new(Family::new(devices, capacity(None))?);
        findings::watch(&new);
        std::mem::forget(family.replace(Arc::clone(&new)));
        Ok(new)
    }
}

impl Plugin for SimPlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        Target::of(image) == Target::X86_64
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let config = self.config()?;
        let (isolation, loading) = match config.isolation {
            Isolation::Process => ("process", Capabilities::DYNAMIC_LOADER_IF_UNIFIED),
            Isolation::None => ("none", Capabilities::DYNAMIC_LOADER),
        };
        let devices = config.devices.iter().enumerate().map(|(index, device)| DeviceInfo {
            name: "Simrun virtual device".into(),
            architecture: Target::X86_64.to_string(),
            uid: format!("sim-{index}"),
            details: format!("isolation: {isolation}"),
            memory: device.memory.unwrap_or_else(machine_memory),
            capabilities: loading
                | Capabilities::VIRTUAL
                | Capabilities::NO_FALLBACK
                | Capabilities::EMPTY_IMAGES
                | Capabilities::UNIFIED_MEMORY,
        });
        Ok(devices.collect())
    }

    fn rank_image(&self, _index: u32, image: &[u8]) -> u32 {
        self.recognises(image).into()
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        let config = self.config()?;
        let settings = config.devices.get(index as usize).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format!("there is no virtual device {index}"))
        })?;
        let capacity = capacity(settings.memory);
        let family = self.family(config.devices.len())?;
        let unified = requirements.contains(Requirements::UNIFIED_SHARED_MEMORY);
        Ok(Box::new(if unified || config.isolation == Isolation::None {
            SimDevice::in_program(family, index, capacity, unified)?
        } else {
            SimDevice::in_process(family, index, capacity, &self.device_executable)?
        }))
    }

    fn connect(&self, reporter: Reporter) {
        findings::connect(reporter);
    }

    fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        findings::image_at(instruction)
    }

    fn view(&self, index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        let memory = findings::family()?.member(index)?;
        memory.find(address, len).map(|view| HostAddr::from_ptr(view))
    }
}
