//! A started device, as the rest of the core uses it.

use arrayvec::ArrayVec;
use simrun_plugin_api::{
    self as plugin, Allocation, Capabilities, Device, DeviceAddr, ErrorKind, HostAddr, MemoryKind,
    Note,
};

use super::Slot;
use crate::event::Events;
use crate::{Cause, Error, Event, Operation, Result, VariableName, Work};

/// The most operations that a device is offered at once.
pub(crate) const BATCH: usize = 32;
pub(crate) type Batch<T> = ArrayVec<T, BATCH>;

#[derive(Clone, Copy)]
pub(crate) struct Active<'a> {
    pub(crate) number: u32,
    /// Whether kernels reach all of the program's memory.
    pub(crate) unified: bool,
    pub(crate) backend: &'a dyn Device,
    pub(crate) slot: &'a Slot,
    pub(crate) events: &'a Events,
}

impl Active<'_> {
    /// Tells the device what this thread is doing, if it wants to know.
    #[inline]
    pub(crate) fn note<T: AsRef<str>>(&self, note: Note, text: impl FnOnce() -> Option<T>) {
        if self.slot.info.capabilities.contains(Capabilities::NOTES) {
            self.backend.note(note, text().as_ref().map_or("", T::as_ref));
        }
    }

    /// Says what the next allocation or copy is for.
    #[inline]
    pub(crate) fn note_variable(&self, name: VariableName<'_>) {
        self.note(Note::Variable, || name.expression());
    }

    /// Offers the device a batch of `len` operations, and returns how many it has done. The caller
    /// does the rest one by one, which is also how each gets its note and its events.
    #[inline]
    pub(crate) fn offer(
        &self,
        len: usize,
        batch: impl FnOnce() -> plugin::Result<usize>,
    ) -> plugin::Result<usize> {
        let is_watched =
            self.events.is_wanted() || self.slot.info.capabilities.contains(Capabilities::NOTES);
        if len == 0 || is_watched {
            return Ok(0);
        }
        match batch() {
            // The plugin has panicked or lost its device, perhaps half-way, so nothing may be repeated.
            Err(error) if matches!(error.kind, ErrorKind::KernelFault | ErrorKind::Lost) => {
                Err(error)
            }
            done => Ok(done.unwrap_or(0).min(len)),
        }
    }

    /// Allocates memory for the data at `host`. `in_use` is asked only to explain a lack of it.
    pub(crate) fn allocate(
        &self,
        request: Allocation,
        (host, name): (HostAddr, VariableName<'_>),
        in_use: impl FnOnce() -> usize,
    ) -> Result<DeviceAddr> {
        let Allocation { kind, size, .. } = request;
        self.note_variable(name);
        let describe = |address: Option<&DeviceAddr>| {
            let address = address.copied().unwrap_or_default();
            Work::Allocate { kind, len: size, host, name, address }
        };
        let allocated = self.events.work(self.number, describe, || self.backend.allocate(request));
        let address = allocated.map_err(|error| match error.kind {
            ErrorKind::OutOfMemory if kind == MemoryKind::Device => {
                let (capacity, is_injected) = (self.slot.info.memory, error.is_injected);
                let lack = Error::from(Cause::OutOfMemory {
                    asked: size,
                    in_use: in_use(),
                    capacity,
                    is_injected,
                });
                // Unless the user has set the size, the plugin may know more about what is in the way.
                if is_injected { lack } else { lack.note(error.message) }
            }
            _ => Operation::Allocate(size).failed(error),
        })?;
        self.events.emit(|| Event::Allocated { device: self.number, kind, address, len: size });
        Ok(address)
    }

    pub(crate) fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        (self.work(|| Work::Free { address }, || self.backend.free(kind, address)))
            .map_err(|error| Operation::Free.failed(error))?;
        self.events.emit(|| Event::Freed { device: self.number, address });
        Ok(())
    }

    /// Frees device memory whose contents nobody needs. A failure loses no data, so it only warns.
    #[inline]
    pub(crate) fn discard(&self, addresses: &[DeviceAddr]) {
        if !addresses.is_empty() {
            self.discard_some(addresses);
        }
    }

    fn discard_some(&self, addresses: &[DeviceAddr]) {
        let mut has_warned = false;
        let mut warn = |error| {
            if !std::mem::replace(&mut has_warned, true) {
                self.events.warn(&self.slot.blame(error));
            }
        };
        for batch in addresses.chunks(BATCH) {
            match self.offer(batch.len(), || self.backend.free_many(batch)) {
                Ok(done) => {
                    let alone = batch[done..].iter().map(|it| self.free(MemoryKind::Device, *it));
                    alone.filter_map(Result::err).for_each(&mut warn);
                }
                Err(error) => warn(Operation::Free.failed(error)),
            }
        }
    }
}
