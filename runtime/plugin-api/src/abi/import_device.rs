//! The [`Device`] trait over a plugin's C table.

use super::text::checked;
use super::*;
use crate::{Device, Error, Image, Launch, Result};

/// A device that `table.start` returned as `handle`.
pub(super) struct LoadedDevice {
    pub(super) table: Table,
    pub(super) handle: Handle,
}

// SAFETY: the table's contract lets any thread call a device at any time.
unsafe impl Send for LoadedDevice {}
// SAFETY: likewise.
unsafe impl Sync for LoadedDevice {}

/// Calls a function of the table on this device. With `-> out`, it also passes and returns a result.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),*) -> out) => {{
        let mut out = Default::default();
        call!($self.$function($($argument,)* &mut out)).map(|()| out)
    }};
    ($self:ident.$function:ident($($argument:expr),*)) => {
        match $self.table.$function {
            Some(function) => checked(|cause| {
                // SAFETY: the handle is live, the arguments are borrowed for the call, and the
                // callers of the trait's unsafe methods have made the promises that they need.
                unsafe { function($self.handle, $($argument,)* cause) }
            }),
            None => Err(Error::unsupported()),
        }
    };
}

impl Device for LoadedDevice {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        let raw = RawImage {
            bytes: Slice::of(image.bytes),
            origin: Slice::of(image.origin.as_bytes()),
            device_number: image.device_number,
            device_count: image.device_count,
        };
        call!(self.load(&raw) -> out)
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        call!(self.kernel(module, Slice::of(name.as_bytes())) -> out)
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        call!(self.global(module, Slice::of(name.as_bytes())) -> out)
    }

    fn set_indirect_calls(&self, table: &[IndirectCall]) -> Result<()> {
        call!(self.set_indirect_calls(Slice::of(table)))
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        call!(self.construct(module))
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        call!(self.unload(module))
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        call!(self.allocate(&request) -> out)
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        call!(self.free(kind, address))
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        call!(self.copy(queue, &route, len))
    }

    fn allocate_many(&self, orders: &mut [Order]) -> Result<usize> {
        call!(self.allocate_many(orders.as_mut_ptr(), orders.len()) -> out)
    }

    fn free_many(&self, addresses: &[DeviceAddr]) -> Result<usize> {
        call!(self.free_many(Slice::of(addresses)) -> out)
    }

    unsafe fn copy_many(&self, queue: &mut Queue, transfers: &[Transfer]) -> Result<usize> {
        call!(self.copy_many(queue, Slice::of(transfers)) -> out)
    }

    unsafe fn copy_rows(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        call!(self.copy_rows(queue, &route, &rows))
    }

    fn fill(&self, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        call!(self.fill(queue, at, byte, len))
    }

    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        let Launch { kernel, arguments, convention, size } = *launch;
        let raw = RawLaunch { kernel, arguments: Slice::of(arguments), convention, size };
        call!(self.launch(queue, &raw))
    }

    fn sync(&self, queue: &mut Queue) -> Result<()> {
        call!(self.sync(queue))
    }

    fn record_event(&self, queue: &mut Queue) -> Result<Event> {
        call!(self.record_event(queue) -> out)
    }

    fn wait_event(&self, event: Event) -> Result<()> {
        call!(self.wait_event(event))
    }

    fn release_event(&self, event: Event) -> Result<()> {
        call!(self.release_event(event))
    }

    fn open_interop(&self) -> Result<Interop> {
        call!(self.open_interop() -> out)
    }

    fn wait_interop(&self, interop: &Interop) -> Result<()> {
        call!(self.wait_interop(interop))
    }

    fn close_interop(&self, interop: &Interop) -> Result<()> {
        call!(self.close_interop(interop))
    }

    fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        call!(self.pin(at, len) -> out)
    }

    fn unpin(&self, at: HostAddr) -> Result<()> {
        call!(self.unpin(at))
    }

    fn note(&self, note: Note, text: &str) {
        let send = || -> Result<()> { call!(self.note(note, Slice::of(text.as_bytes()))) };
        _ = send();
    }
}

impl Drop for LoadedDevice {
    fn drop(&mut self) {
        if let Some(stop) = self.table.stop {
            // SAFETY: the handle is live, and not used again.
            unsafe { stop(self.handle) }
        }
    }
}
