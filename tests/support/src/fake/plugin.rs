//! A plugin whose devices live in this process, and finish queued work only when they must.

use std::sync::Arc;

use simrun_plugin_api::*;

use super::machine::{Block, Machine, Module};

/// What memory holds at first if the runtime has promised to overwrite it.
pub const UNWRITTEN: u8 = 0xee;

/// The plugin whose devices are those of a [`Machine`].
pub struct FakePlugin(pub Arc<Machine>);

impl Plugin for FakePlugin {
    fn recognises(&self, image: &[u8]) -> bool {
        image.strip_prefix(b"fake").is_some_and(|it| it.starts_with(self.0.family.as_bytes()))
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let info = |index| DeviceInfo {
            name: format!("fake {index}"),
            architecture: "fake".into(),
            memory: 1 << 20,
            capabilities: self.0.capabilities,
            ..DeviceInfo::default()
        };
        Ok((0..self.0.devices).map(info).collect())
    }

    fn rank_image(&self, _index: u32, image: &[u8]) -> u32 {
        image.len() as u32
    }

    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>> {
        self.0.call(index, &format!("start {}", requirements.bits()))?;
        Ok(Box::new(FakeDevice { machine: self.0.clone(), index }))
    }
}

struct FakeDevice {
    machine: Arc<Machine>,
    index: u32,
}

impl FakeDevice {
    fn call(&self, what: &str) -> Result<()> {
        self.machine.call(self.index, what)
    }

    fn module_call(&self, what: &str, module: ModuleId) -> Result<()> {
        let origin = self.machine.modules.lock().unwrap()[module.0 as usize].origin.clone();
        self.call(&format!("{what} {origin}"))
    }

    fn set_usable(&self, module: ModuleId, is_usable: bool) {
        self.machine.modules.lock().unwrap()[module.0 as usize].is_usable = is_usable;
    }

    /// Queues a copy. Its device ends must lie in live memory when its turn comes.
    fn queue_copy(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        let (what, ends, on_device) = match route {
            Route::ToDevice { from, to } => ("upload", [from.0, to.0], [false, true]),
            Route::FromDevice { from, to } => ("download", [from.0, to.0], [true, false]),
            Route::ToPeer { .. } if !self.machine.has_extras => return Err(Error::unsupported()),
            Route::OnDevice { from, to } | Route::ToPeer { from, to, .. } => {
                ("move", [from.0, to.0], [true, true])
            }
        };
        let Rows { width, count, from_pitch, to_pitch } = rows;
        assert!(width > 0 && count > 0 && width <= from_pitch.min(to_pitch), "{rows:?}");
        self.call(&format!("{what} {}", width * count))?;
        self.machine.queue(queue, move |machine| {
            for row in 0..count {
                let ends = [ends[0] + row * from_pitch, ends[1] + row * to_pitch];
                for (end, _) in ends.iter().zip(on_device).filter(|(_, on_device)| *on_device) {
                    machine.assert_live(DeviceAddr(*end), width);
                }
                let [from, to] = ends.map(|end| HostAddr(end).as_ptr::<u8>());
                // SAFETY: the host's ends stay valid until the queue is synced.
                unsafe { to.copy_from(from, width) };
            }
        });
        Ok(())
    }
}

impl Device for FakeDevice {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        self.call(&format!("load {} {}", image.origin, image.bytes.len()))?;
        let mut modules = self.machine.modules.lock().unwrap();
        let (origin, device_count) = (image.origin.into(), image.device_count);
        modules.push(Module { origin, device_count, is_usable: false });
        Ok(ModuleId(modules.len() as u64 - 1))
    }

    fn kernel(&self, module: ModuleId, _name: &str) -> Result<KernelId> {
        Ok(KernelId(module.0))
    }

    fn global(&self, _module: ModuleId, _name: &str) -> Result<Global> {
        let mut storage = vec![0; 8];
        let address = DeviceAddr::from_ptr(storage.as_mut_ptr());
        self.machine.globals.lock().unwrap().push(storage);
        Ok(Global { address, size: 8 })
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        self.module_call("construct", module).inspect(|()| self.set_usable(module, true))
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        self.set_usable(module, false);
        self.module_call("unload", module)
    }

    fn allocate(&self, Allocation { size, align, offset, .. }: Allocation) -> Result<DeviceAddr> {
        self.call("allocate")?;
        let mut storage = vec![0xdd; size + 2 * align];
        let address = DeviceAddr(
            DeviceAddr::from_ptr(storage.as_mut_ptr()).0.next_multiple_of(align) + offset,
        );
        self.machine.memory.lock().unwrap().insert(address, Block { size, _storage: storage });
        Ok(address)
    }

    fn free(&self, _kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        assert!(self.machine.memory.lock().unwrap().remove(&address).is_some(), "a bad free");
        Ok(())
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        self.queue_copy(queue, route, Rows::one(len))
    }

    fn allocate_many(&self, orders: &mut [Order]) -> Result<usize> {
        self.machine.batch(orders.len(), |index| {
            let Order { request, is_overwritten, address } = &mut orders[index];
            *address = self.allocate(*request)?;
            if *is_overwritten {
                // SAFETY: the memory is new.
                unsafe { address.as_ptr::<u8>().write_bytes(UNWRITTEN, request.size) };
            }
            Ok(())
        })
    }

    fn free_many(&self, addresses: &[DeviceAddr]) -> Result<usize> {
        self.machine.batch(addresses.len(), |index| self.free(MemoryKind::Device, addresses[index]))
    }

    unsafe fn copy_many(&self, queue: &mut Queue, transfers: &[Transfer]) -> Result<usize> {
        self.machine.batch(transfers.len(), |index| {
            // SAFETY: the caller's promise.
            unsafe { self.copy(queue, transfers[index].route, transfers[index].len) }
        })
    }

    unsafe fn copy_rows(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        if !self.machine.has_extras {
            return Err(Error::unsupported());
        }
        self.queue_copy(queue, route, rows)
    }

    fn fill(&self, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        if !self.machine.has_extras {
            return Err(Error::unsupported());
        }
        self.call(&format!("fill {len}"))?;
        self.machine.queue(queue, move |machine| {
            machine.assert_live(at, len);
            // SAFETY: the memory is live.
            unsafe { at.as_ptr::<u8>().write_bytes(byte, len) };
        });
        Ok(())
    }

    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        self.call("launch")?;
        let is_usable = self.machine.modules.lock().unwrap()[launch.kernel.0 as usize].is_usable;
        assert!(is_usable, "a kernel of an image that is not constructed, or is unloaded");
        self.machine.drain(queue.0);
        let kernel = self.machine.kernel.lock().unwrap().clone();
        kernel.inspect(|kernel| kernel(launch.arguments));
        Ok(())
    }

    fn sync(&self, queue: &mut Queue) -> Result<()> {
        let outcome = self.call("sync");
        self.machine.drain(std::mem::take(queue).0);
        outcome
    }

    fn record_event(&self, queue: &mut Queue) -> Result<Event> {
        if !self.machine.has_events {
            return Err(Error::unsupported());
        }
        self.call("record")?;
        let mut events = self.machine.events.lock().unwrap();
        events.push(Some(queue.0));
        Ok(Event(events.len() as u64 - 1))
    }

    fn wait_event(&self, event: Event) -> Result<()> {
        let queue = self.machine.events.lock().unwrap()[event.0 as usize];
        self.machine.drain(queue.expect("a live event"));
        Ok(())
    }

    fn release_event(&self, event: Event) -> Result<()> {
        assert!(self.machine.events.lock().unwrap()[event.0 as usize].take().is_some());
        Ok(())
    }
}
