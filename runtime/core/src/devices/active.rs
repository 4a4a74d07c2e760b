//! A started device, as the rest of the core uses it.

use arrayvec::ArrayVec;
use simrun_plugin_api::{
    self as plugin, Allocation, Capabilities, Device, DeviceAddr, ErrorKind, HostAddr, MemoryKind,
    Note, taken,
};

use super::Slot;
use crate::listener::Events;
use crate::{Cause, Detail, DeviceEvent, Error, Event, Operation, Result, VariableName, Work};

/// The most operations that a device is offered at once.
const BATCH: usize = 32;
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
    #[inline(always)]
    pub(crate) fn emit<'e>(&self, event: impl FnOnce() -> DeviceEvent<'e>) {
        self.events.emit(|| Event::Device(self.number, event()));
    }

    #[inline]
    fn wants_notes(&self) -> bool {
        self.slot.info.capabilities.contains(Capabilities::NOTES)
    }

    /// Whether a region's small results are fetched behind its kernel. Timed work is waited for piece by
    /// piece, and a note must come right before its copy.
    #[inline]
    pub(crate) fn prefetches_results(&self) -> bool {
        self.slot.info.capabilities.contains(Capabilities::QUEUED_KERNELS) && self.batch_len() > 1
    }

    /// Tells the device what this thread is doing, if it wants to know.
    #[inline]
    pub(crate) fn note<T: AsRef<str>>(&self, note: Note, text: impl FnOnce() -> Option<T>) {
        if self.wants_notes() {
            self.backend.note(note, text().as_ref().map_or("", T::as_ref));
        }
    }

    /// Says what the next allocation or copy is for.
    #[inline]
    pub(crate) fn note_variable(&self, name: VariableName<'_>) {
        self.note(Note::Variable, || name.expression());
    }

    /// The most operations for one batch. A time or a note can belong only to a single operation.
    #[inline]
    pub(crate) fn batch_len(&self) -> usize {
        if self.events.wants(Detail::Timing) || self.wants_notes() { 1 } else { BATCH }
    }

    /// The one way in which a device gets work: `len` operations, each announced before and after.
    ///
    /// `together` offers them as a batch, and returns how many the device has done. `alone` then asks
    /// for each of the rest. It returns false if the operation was not done but the others may go on.
    /// All three closures work on `state`.
    #[inline(always)]
    pub(crate) fn batch<'w, S: ?Sized, E>(
        &self,
        (state, len): (&mut S, usize),
        describe: impl Fn(&S, usize) -> Work<'w>,
        together: impl FnOnce(&mut S) -> Result<usize, E>,
        mut alone: impl FnMut(&mut S, usize) -> Result<bool, E>,
    ) -> Result<(), E> {
        let is_watched = self.events.wants(Detail::Events) || self.wants_notes();
        if is_watched {
            (0..len).for_each(|index| self.announce(describe(state, index)));
        }
        let end = |state: &S, indices: std::ops::Range<usize>, is_done| {
            if is_watched {
                indices.for_each(|at| self.events.ended(self.number, describe(state, at), is_done));
            }
        };
        let done = together(state).inspect_err(|_| end(state, 0..len, false))?.min(len);
        end(state, 0..done, true);
        for index in done..len {
            let is_done = alone(state, index).inspect_err(|_| end(state, index..len, false))?;
            end(state, index..index + 1, is_done);
        }
        Ok(())
    }

    #[cold]
    fn announce(&self, work: Work<'_>) {
        self.emit(|| DeviceEvent::Starting(work));
        work.variable().inspect(|name| self.note_variable(*name));
    }

    /// Work that has no form for batches. `describe` is given the result once there is one.
    #[inline(always)]
    pub(crate) fn work<'w, T, E>(
        &self,
        describe: impl Fn(Option<&T>) -> Work<'w>,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let (mut result, mut body) = (None, Some(body));
        let run = |result: &mut Option<T>, _| {
            *result = body.take().map(|body| body()).transpose()?;
            Ok(true)
        };
        self.batch((&mut result, 1), |result, _| describe(result.as_ref()), |_| Ok(0), run)?;
        Ok(result.expect("the body has run"))
    }

    /// Allocates memory for the data at `host`. `in_use` is asked only to explain a lack of it.
    pub(crate) fn allocate(
        &self,
        request: Allocation,
        (host, name): (HostAddr, VariableName<'_>),
        in_use: impl FnOnce() -> usize,
    ) -> Result<DeviceAddr> {
        let describe = |address: Option<&DeviceAddr>| {
            let address = address.copied().unwrap_or_default();
            Work::Allocate { kind: request.kind, len: request.size, host, name, address }
        };
        self.work(describe, || self.backend.allocate(request))
            .map_err(|error| self.allocation_failed(request, error, in_use))
    }

    /// The error of a device that has not met a request, where `in_use` counts the bytes
    /// that are allocated. Counting them walks the whole table, so only a lack of memory does it.
    #[cold]
    pub(crate) fn allocation_failed(
        &self,
        Allocation { kind, size, .. }: Allocation,
        error: plugin::Error,
        in_use: impl FnOnce() -> usize,
    ) -> Error {
        if error.kind != ErrorKind::OutOfMemory || kind != MemoryKind::Device {
            return Operation::Allocate(size).failed(error);
        }
        let (in_use, capacity, is_injected) = (in_use(), self.slot.info.memory, error.is_injected);
        let lack = Error::from(Cause::OutOfMemory { asked: size, in_use, capacity, is_injected });
        // Unless the user has set the size, the plugin may know more about what is in the way.
        if is_injected { lack } else { lack.note(error.message) }
    }

    pub(crate) fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        self.work(|_| Work::Free(address), || self.backend.free(kind, address))
            .map_err(|error| Operation::Free.failed(error))
    }

    /// Frees device memory whose contents nobody needs. A failure loses no data, so it only warns.
    #[inline]
    pub(crate) fn discard(&self, addresses: &[DeviceAddr]) {
        if !addresses.is_empty() {
            self.discard_some(addresses);
        }
    }

    fn discard_some(&self, addresses: &[DeviceAddr]) {
        let mut first_failure = None;
        for batch in addresses.chunks(self.batch_len()) {
            let freed = self.batch(
                (&mut first_failure, batch.len()),
                |_, index| Work::Free(batch[index]),
                |_| taken(self.backend.free_many(batch)),
                |first_failure, index| {
                    let freed = self.backend.free(MemoryKind::Device, batch[index]);
                    Ok(freed.map_err(|error| _ = first_failure.get_or_insert(error)).is_ok())
                },
            );
            first_failure = first_failure.or(freed.err());
        }
        if let Some(error) = first_failure {
            self.events.warn(&self.slot.blame(Operation::Free.failed(error)));
        }
    }
}
