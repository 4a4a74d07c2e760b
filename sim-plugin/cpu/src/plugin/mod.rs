//! The plugin interface: the virtual devices before they start, and the operations of a started one.

mod bytes;
mod engine;
mod findings;
mod memory;
mod modules;
mod mpi;
mod signals;

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use simrun_image::Target;
use simrun_plugin_api::*;
use simrun_scenario::config::{Config, ConfigError, DeviceConfig, Isolation, VARIABLE};
use simrun_sys::lock;

use crate::cannot;
use crate::executor::Request;
use crate::heap::{Capacity, GUARDS, Heap, Layout, RESERVE, Space};
use crate::process::DeviceProcess;
use engine::{Engine, InProgram};
use memory::{DeviceGroup, Memory};
use modules::Modules;

struct SimPlugin {
    config: Result<Config>,
    device_executable: PathBuf,
    group: Mutex<Option<Arc<DeviceGroup>>>,
}

/// The virtual devices that `config` describes. `device_executable` is the path of `simrun-device`.
pub fn new(config: Config, device_executable: PathBuf) -> impl Plugin {
    with_config(config.check().map(|()| config), device_executable)
}

/// The virtual devices that the environment describes, with the executable beside this library.
pub fn from_environment() -> impl Plugin {
    simrun_sys::environment::remember();
    simrun_sys::thread::end_with_program();
    simrun_sys::libomp::find_places();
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
    SimPlugin { config, device_executable, group: Mutex::default() }
}

fn capacity(device: &DeviceConfig) -> Capacity {
    Capacity { bytes: device.memory_bytes() as usize, is_chosen: device.memory.is_some() }
}

impl SimPlugin {
    fn config(&self) -> Result<&Config> {
        self.config.as_ref().map_err(Error::clone)
    }

    /// What this process's devices share. A forked child gets its own.
    fn group(&self, devices: usize) -> Result<Arc<DeviceGroup>> {
        let mut group = lock(&self.group);
        if let Some(group) = group.as_ref().filter(|group| !group.generation.has_forked()) {
            return Ok(Arc::clone(group));
        }
        simrun_sys::libomp::remove_marker_file();
        let new = DeviceGroup::new(devices, capacity(&DeviceConfig::default()))?;
        std::mem::forget(group.replace(Arc::clone(&new)));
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
            memory: device.memory_bytes(),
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
        let capacity = capacity(settings);
        let group = self.group(config.devices.len())?;
        let unified = requirements.contains(Requirements::UNIFIED_SHARED_MEMORY);
        Ok(Box::new(if unified || config.isolation == Isolation::None {
            SimDevice::in_program(group, index, capacity, unified)?
        } else {
            SimDevice::in_process(group, index, capacity, &self.device_executable)?
        }))
    }

    fn connect(&self, reporter: Reporter) {
        findings::connect(reporter);
    }

    fn image_at(&self, instruction: usize) -> Option<(usize, &'static str)> {
        findings::image_at(instruction)
    }

    fn view(&self, index: u32, address: DeviceAddr, len: usize) -> Option<HostAddr> {
        let memory = DeviceGroup::current()?.member(index)?;
        memory.find(address, len).map(|view| HostAddr::from_ptr(view))
    }
}

/// A started virtual device. Every operation has finished when its call returns, so queues stay idle.
struct SimDevice(ManuallyDrop<Parts>);

struct Parts {
    modules: Modules,
    engine: Engine,
    memory: Arc<Memory>,
}

impl SimDevice {
    /// A device whose kernels run in the program's process.
    fn in_program(
        group: Arc<DeviceGroup>,
        index: u32,
        capacity: Capacity,
        unified: bool,
    ) -> Result<Self> {
        let space =
            Space::private(Layout::for_capacity(capacity.bytes)).map_err(cannot(RESERVE))?;
        // These devices share the program's limit on mappings.
        let heap = Heap::new(space, capacity, GUARDS / group.size().div_ceil(4));
        let memory = Memory::new(group, index, heap, None, unified);
        let engine = InProgram::new(&memory).map_err(cannot("prepare for kernels"))?;
        Ok(Self::new(Engine::InProgram(engine), memory))
    }

    /// A device with a process of its own.
    fn in_process(
        group: Arc<DeviceGroup>,
        index: u32,
        capacity: Capacity,
        executable: &Path,
    ) -> Result<Self> {
        if simrun_sys::limits::is_under_valgrind() {
            let cause = "Valgrind cannot start a device process: use `simrun exec --isolation none`, or build with `simrun cc --check` instead";
            return Err(Error::new(ErrorKind::Failed, cause));
        }
        let (space, process) =
            Space::remote(Layout::for_capacity(capacity.bytes), |arena, address| {
                let pool = (group.pool_file()?, group.pool.space().addresses().start);
                DeviceProcess::start(executable, (arena.as_fd(), address), pool)
            })?;
        let heap = Heap::new(space, capacity, GUARDS);
        let memory = Memory::new(group, index, heap, Some(Arc::clone(&process)), false);
        signals::report_device_pointers();
        Ok(Self::new(Engine::Process(process), memory))
    }

    fn new(engine: Engine, memory: Arc<Memory>) -> Self {
        mpi::attach();
        Self(ManuallyDrop::new(Parts { modules: Modules::default(), engine, memory }))
    }

    #[inline]
    fn usable(&self) -> Result<&Parts> {
        self.0.memory.check_usable().map(|()| &*self.0)
    }

    /// Where the program finds the two ends of a copy, which span these many bytes.
    #[inline]
    fn ends(&self, route: Route, read: usize, written: usize) -> Result<(*mut u8, *mut u8)> {
        let memory = &self.usable()?.memory;
        Ok(match route {
            Route::ToDevice { from, to } => {
                (memory.host_view(from, read)?, memory.view(to, written)?)
            }
            Route::FromDevice { from, to } => {
                (memory.view(from, read)?, memory.host_view(to, written)?)
            }
            Route::OnDevice { from, to } => (memory.view(from, read)?, memory.view(to, written)?),
            Route::ToPeer { from, to, peer } => {
                let peer = memory.group.member(peer).ok_or_else(|| {
                    let cause = format!("virtual device {peer} has not started");
                    Error::new(ErrorKind::InvalidArgument, cause)
                })?;
                // The fault is the peer's: this device is not lost.
                let its_fault = |error: Error| Error::new(ErrorKind::Failed, error.message);
                peer.check_usable().map_err(its_fault)?;
                (memory.view(from, read)?, peer.view(to, written)?)
            }
        })
    }
}

impl Drop for SimDevice {
    fn drop(&mut self) {
        // In a forked child, releasing anything would take it from the parent.
        if !self.0.memory.group.generation.has_forked() {
            // SAFETY: nothing uses the parts again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

impl Device for SimDevice {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        let Parts { modules, engine, memory } = self.usable()?;
        modules.load(image, engine, memory)
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        self.usable()?.modules.kernel(module, name)
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        self.usable()?.modules.global(module, name)
    }

    fn set_indirect_calls(&self, table: &[IndirectCall]) -> Result<()> {
        let Parts { engine, memory, .. } = self.usable()?;
        let pairs = table.iter().map(|call| (call.host.0, call.device.0)).collect();
        engine.request_without_result(Request::SetIndirectCalls(pairs), memory)
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        let Parts { modules, engine, memory } = self.usable()?;
        modules.construct(module, engine, memory)
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        // A forked child that simply exits has done nothing wrong.
        if self.0.memory.group.generation.has_forked() {
            return Ok(());
        }
        let Parts { modules, engine, memory } = self.usable()?;
        // Images are unloaded when the program ends, which is the last chance for data that stays.
        for damage in memory.heap.damage_anywhere() {
            findings::report(|| findings::damage(damage));
        }
        modules.unload(module, engine, memory)
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        self.usable()?.memory.allocate(&request)
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        self.usable()?.memory.free(kind, address)
    }

    unsafe fn copy(&self, _: &mut Queue, route: Route, len: usize) -> Result<()> {
        let (from, to) = self.ends(route, len, len)?;
        // SAFETY: the device's ends are checked, and the host's is the caller's promise.
        unsafe { bytes::copy(from, to, len) };
        Ok(())
    }

    fn allocate_many(&self, orders: &mut [Order]) -> Result<usize> {
        Ok(self.usable()?.memory.heap.allocate_many(orders))
    }

    fn free_many(&self, addresses: &[DeviceAddr]) -> Result<usize> {
        Ok(self.usable()?.memory.heap.free_many(addresses))
    }

    unsafe fn copy_many(&self, _: &mut Queue, transfers: &[Transfer]) -> Result<usize> {
        let memory = &*self.usable()?.memory;
        for (done, &Transfer { route, len }) in transfers.iter().enumerate() {
            let ends = match route {
                Route::ToDevice { from, to } => memory.fast_path_ends(from, to, len),
                Route::FromDevice { from, to } => {
                    memory.fast_path_ends(to, from, len).map(|(host, device)| (device, host))
                }
                _ => None,
            };
            let Some((from, to)) = ends else { return Ok(done) };
            // SAFETY: the device's end is checked, and the host's is the caller's promise.
            unsafe { bytes::copy(from, to, len) };
        }
        Ok(transfers.len())
    }

    unsafe fn copy_rows(&self, _: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        let Rows { width, count, from_pitch, to_pitch } = rows;
        let span =
            |pitch: usize| count.saturating_sub(1).saturating_mul(pitch).saturating_add(width);
        let (from, to) = self.ends(route, span(from_pitch), span(to_pitch))?;
        for row in 0..count {
            // SAFETY: as for `copy`, over the span of all rows.
            unsafe { bytes::copy(from.add(row * from_pitch), to.add(row * to_pitch), width) };
        }
        Ok(())
    }

    fn fill(&self, _: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        let start = self.usable()?.memory.view(at, len)?;
        // SAFETY: the range is checked.
        unsafe { start.write_bytes(byte, len) };
        Ok(())
    }

    unsafe fn launch(&self, _: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        let Parts { engine, memory, .. } = self.usable()?;
        // SAFETY: the caller's promise.
        unsafe { engine.launch(launch, memory) }
    }

    fn sync(&self, _: &mut Queue) -> Result<()> {
        self.usable().map(drop)
    }

    fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        self.usable()?.memory.pin(at, len)
    }

    fn unpin(&self, at: HostAddr) -> Result<()> {
        self.usable()?.memory.unpin(at)
    }
}
