//! A started virtual device. Every operation has finished when its call returns, so queues stay idle.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use simrun_plugin_api::*;
use simrun_sim_executor::Request;

use crate::engine::Engine;
use crate::family::Family;
use crate::heap::{Capacity, GUARDS, Heap, Layout, RESERVE, Space};
use crate::in_program::InProgram;
use crate::memory::Memory;
use crate::modules::Modules;
use crate::process::DeviceProcess;
use crate::{bytes, cannot};

pub struct SimDevice(ManuallyDrop<Parts>);

struct Parts {
    modules: Modules,
    engine: Engine,
    memory: Arc<Memory>,
}

impl SimDevice {
    /// A device whose kernels run in the program's process.
    pub fn in_program(
        family: Arc<Family>,
        index: u32,
        capacity: Capacity,
        unified: bool,
    ) -> Result<Self> {
        let space =
            Space::private(Layout::for_capacity(capacity.bytes)).map_err(cannot(RESERVE))?;
        // These devices share the program's limit on mappings.
        let heap = Heap::new(space, capacity, GUARDS / family.size().div_ceil(4));
        let memory = Memory::new(family, index, heap, None, unified);
        let engine = InProgram::new(&memory).map_err(cannot("prepare for kernels"))?;
        Ok(Self::new(Engine::InProgram(engine), memory))
    }

    /// A device with a process of its own.
    pub fn in_process(
        family: Arc<Family>,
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
                let pool = (family.pool_file()?, family.pool.space().addresses().start);
                DeviceProcess::start(executable, (arena.as_fd(), address), pool)
            })?;
        let heap = Heap::new(space, capacity, GUARDS);
        let memory = Memory::new(family, index, heap, Some(Arc::clone(&process)), false);
        crate::signals::report_device_pointers();
        Ok(Self::new(Engine::Process(process), memory))
    }

    fn new(engine: Engine, memory: Arc<Memory>) -> Self {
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
                let peer = memory.family.member(peer).ok_or_else(|| {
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
        if !self.0.memory.family.generation.has_forked() {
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
        engine.order(Request::SetIndirectCalls(pairs), memory)
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        let Parts { modules, engine, memory } = self.usable()?;
        modules.construct(module, engine, memory)
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        // A forked child that simply exits has done nothing wrong.
        if self.0.memory.family.generation.has_forked() {
            return Ok(());
        }
        let Parts { modules, engine, memory } = self.usable()?;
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
                Route::ToDevice { from, to } => memory.plain_ends(from, to, len),
                Route::FromDevice { from, to } => {
                    memory.plain_ends(to, from, len).map(|(host, device)| (device, host))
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
