//! One construct's or routine's queue on a device: where the core touches the
//! program's memory or hands it to a plugin.
//!
//! Every host address that arrives here comes from a [`Construct`](crate::Construct) or a
//! [`Location`](crate::Location), whose makers vouch for it, or from a buffer that the stream owns.
//! A stream is synced before either goes away, at the latest when it is dropped.

use simrun_plugin_api::{
    self as plugin, DeviceAddr, ErrorKind, HostAddr, Launch, Queue, Route, Rows, Transfer, taken,
};

use crate::devices::Active;
use crate::{Detail, DeviceEvent, Error, Operation, Result, VariableName, Work};

pub(crate) struct Stream<'a> {
    pub(crate) device: Active<'a>,
    queue: Queue,
    needs_sync: bool,
    uploads: Vec<Vec<u8>>,
    downloads: Vec<Staged>,
    /// Device memory that has been fetched ahead of the copies that want it, by its address.
    prefetched: Vec<(DeviceAddr, Vec<u8>)>,
}

fn copy_failed(route: Route, len: usize, error: plugin::Error) -> Error {
    let operation = match route {
        Route::ToDevice { .. } => Operation::ToDevice(len),
        Route::FromDevice { .. } => Operation::FromDevice(len),
        Route::OnDevice { .. } | Route::ToPeer { .. } => Operation::DeviceToDevice(len),
    };
    operation.failed(error)
}

/// Turns the answer that a device lacks an optional operation into none.
pub(crate) fn if_supported<T>(result: plugin::Result<T>) -> plugin::Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::Unsupported => Ok(None),
        result => result.map(Some),
    }
}

impl<'a> Stream<'a> {
    pub(crate) fn new(device: Active<'a>) -> Self {
        let (uploads, downloads, prefetched) = Default::default();
        Self { device, queue: Queue::IDLE, needs_sync: false, uploads, downloads, prefetched }
    }

    fn queue(&mut self) -> &mut Queue {
        self.needs_sync = true;
        &mut self.queue
    }

    /// Waits for the copy or fill that has just been queued, if work is timed.
    #[inline]
    fn wait_if_timed(&mut self) -> Result<()> {
        if !self.device.events.wants(Detail::Timing) {
            return Ok(());
        }
        // Not `sync_backend`: the listener may still read the buffers that it would free.
        self.device.backend.sync(self.queue()).map_err(|error| Operation::Sync.failed(error))
    }

    pub(crate) fn copy(&mut self, route: Route, len: usize, name: VariableName<'_>) -> Result<()> {
        self.copy_batch(&[Transfer { route, len }], |_| name, |_, error| error)
    }

    /// Queues at most [`Active::batch_len`] copies. `name` gives the list item of each, and `explain`
    /// adds to the error of the one that fails.
    #[inline]
    pub(crate) fn copy_batch<'n>(
        &mut self,
        transfers: &[Transfer],
        name: impl Fn(usize) -> VariableName<'n>,
        explain: impl Fn(usize, Error) -> Error,
    ) -> Result<()> {
        let device = self.device;
        let describe = |_: &Self, index: usize| {
            Work::Copy(transfers[index].route, Rows::one(transfers[index].len), name(index))
        };
        let together = |stream: &mut Self| {
            // Each of these copies is offered to the prefetched bytes first.
            if !stream.prefetched.is_empty() {
                return Ok(0);
            }
            // SAFETY: see the top of this module.
            let answer = unsafe { device.backend.copy_many(stream.queue(), transfers) };
            let len = || transfers.iter().map(|it| it.len).sum();
            let done =
                taken(answer).map_err(|error| copy_failed(transfers[0].route, len(), error))?;
            if done > 0 {
                stream.wait_if_timed().map_err(|error| explain(0, error))?;
            }
            Ok(done)
        };
        let alone = |stream: &mut Self, index: usize| {
            let Transfer { route, len } = transfers[index];
            if stream.copy_prefetched(route, len) {
                return Ok(true);
            }
            // SAFETY: see the top of this module.
            let queued = unsafe { device.backend.copy(stream.queue(), route, len) };
            let queued = queued.map_err(|error| copy_failed(route, len, error));
            queued.and_then(|()| stream.wait_if_timed()).map_err(|error| explain(index, error))?;
            Ok(true)
        };
        device.batch((self, transfers.len()), describe, together, alone)
    }

    /// Copies rows, in one operation if the device has one. False if it cannot take a peer route.
    pub(crate) fn copy_rows(
        &mut self,
        route: Route,
        rows: Rows,
        name: VariableName<'_>,
    ) -> Result<bool> {
        let device = self.device;
        let copy = || match self.queue_rows(route, rows, name) {
            Ok(()) => self.wait_if_timed(),
            Err((len, error)) => Err(copy_failed(route, len, error)),
        };
        let is_to_peer = matches!(route, Route::ToPeer { .. });
        match device.work(|_| Work::Copy(route, rows, name), copy) {
            Err(error) if is_to_peer && error.kind() == Some(ErrorKind::Unsupported) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// A failure comes with the number of bytes that the device was asked to copy.
    fn queue_rows(
        &mut self,
        route: Route,
        rows: Rows,
        name: VariableName<'_>,
    ) -> Result<(), (usize, plugin::Error)> {
        let backend = self.device.backend;
        if rows.count > 1 && rows.width <= rows.from_pitch.min(rows.to_pitch) {
            // SAFETY: see the top of this module.
            let outcome = unsafe { backend.copy_rows(self.queue(), route, rows) };
            if let Some(outcome) = if_supported(outcome).transpose() {
                return outcome.map_err(|error| (rows.bytes(), error));
            }
        }
        (0..rows.count).try_for_each(|row| {
            if rows.count > 1 {
                self.device.note_variable(name);
            }
            let route = route.advanced(row * rows.from_pitch, row * rows.to_pitch);
            // SAFETY: see the top of this module.
            unsafe { backend.copy(self.queue(), route, rows.width) }.map_err(|it| (rows.width, it))
        })
    }

    pub(crate) fn fill(&mut self, address: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        let device = self.device;
        let fill = || self.queue_fill(address, byte, len).and_then(|()| self.wait_if_timed());
        device.work(|_| Work::Fill { address, byte, len }, fill)
    }

    fn queue_fill(&mut self, address: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        /// A device with no fill gets this many bytes from the host, and then doubles them by copies.
        const SEED: usize = 256;
        let backend = self.device.backend;
        if let Some(outcome) =
            if_supported(backend.fill(self.queue(), address, byte, len)).transpose()
        {
            return outcome.map_err(|error| Operation::Fill(len).failed(error));
        }
        let mut done = len.min(SEED);
        self.upload_bytes(vec![byte; done], address, VariableName::default())?;
        while done < len {
            let step = done.min(len - done);
            let route = Route::OnDevice { from: address, to: address + done };
            self.copy(route, step, VariableName::default())?;
            done += step;
        }
        Ok(())
    }

    pub(crate) fn launch(&mut self, launch: &Launch<'_>) -> plugin::Result<()> {
        // SAFETY: the maker of the construct vouched for its kernel.
        unsafe { self.device.backend.launch(self.queue(), launch) }
    }

    /// Marks the work so far, if the device has events.
    #[inline]
    pub(crate) fn record_event(&mut self) -> Result<Option<plugin::Event>> {
        let recorded = if_supported(self.device.backend.record_event(self.queue()));
        recorded.map_err(|error| Operation::Sync.failed(error))
    }

    #[inline]
    pub(crate) fn sync_backend(&mut self) -> plugin::Result<()> {
        if !std::mem::take(&mut self.needs_sync) {
            return Ok(());
        }
        let outcome = self.device.backend.sync(&mut self.queue);
        if outcome.is_ok() {
            self.downloads.iter().rev().for_each(Staged::land);
        }
        self.device.emit(|| DeviceEvent::Synced(outcome.is_ok()));
        self.uploads.clear();
        self.downloads.clear();
        // Moving the whole result would stall the processor until all the copy's stores have arrived.
        outcome?;
        Ok(())
    }

    /// Waits for the queued work, also if queuing it failed, and keeps the first failure.
    #[inline]
    pub(crate) fn finish<T>(&mut self, queued: Result<T>) -> Result<T> {
        let synced = self.sync_backend().map_err(|error| Operation::Sync.failed(error));
        queued.and_then(|value| synced.map(|()| value))
    }
}

impl Drop for Stream<'_> {
    #[inline]
    fn drop(&mut self) {
        // Only a path that already has an error to report leaves work behind.
        let _ = self.sync_backend();
    }
}

// Results that are fetched behind their kernel. `mapping/prefetch.rs` says which, and why.

impl Stream<'_> {
    /// Queues a copy into a buffer, which must not be used before the stream has been synced. No event
    /// tells of it, since it is a copy to the host only once it is used.
    ///
    /// It fails only if the device is beyond use. After another error, the later copy asks again.
    pub(crate) fn prefetch(&mut self, from: DeviceAddr, len: usize) -> plugin::Result<()> {
        let mut buffer = vec![0; len];
        let route = Route::FromDevice { from, to: HostAddr::from_ptr(buffer.as_mut_ptr()) };
        // SAFETY: the stream keeps the buffer until it has been synced.
        let queued = unsafe { self.device.backend.copy(self.queue(), route, len) };
        match queued {
            Ok(()) => self.prefetched.push((from, buffer)),
            Err(_) => self.uploads.push(buffer),
        }
        taken(queued.map(|()| 1)).map(drop)
    }

    pub(crate) fn forget_prefetched(&mut self) {
        self.prefetched.clear();
    }

    /// Makes a copy from the prefetched bytes, if they hold all of it.
    #[inline]
    fn copy_prefetched(&mut self, route: Route, len: usize) -> bool {
        let Route::FromDevice { from, to } = route else { return false };
        let bytes = (self.prefetched.iter())
            .find_map(|(start, bytes)| bytes.get(from.0.checked_sub(start.0)?..)?.get(..len));
        let Some(bytes) = bytes else { return false };
        // SAFETY: see the top of this module.
        unsafe { to.as_ptr::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
        // A sync completes it as it does any other copy, and costs nothing on an idle queue.
        self.needs_sync = true;
        true
    }
}

// Copies that go through a buffer of the stream's, to change or spare the pointers in them.

pub(crate) const POINTER_SIZE: usize = size_of::<usize>();

/// A copy from the device that lands in a buffer first, and on the host at the next sync.
struct Staged {
    buffer: Vec<u8>,
    host: HostAddr,
    /// The offsets of pointers that keep their host values, in order.
    kept: Vec<usize>,
}

impl Staged {
    /// Hands the bytes to the host, once they have arrived.
    #[inline(never)]
    fn land(&self) {
        for gap in gaps(self.buffer.len(), self.kept.iter().copied()) {
            let (to, bytes) = (self.host + gap.start, &self.buffer[gap]);
            // SAFETY: see the top of this module.
            unsafe { to.as_ptr::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }
}

impl Stream<'_> {
    pub(crate) fn upload_bytes(
        &mut self,
        bytes: Vec<u8>,
        to: DeviceAddr,
        name: VariableName<'_>,
    ) -> Result<()> {
        let (from, len) = (HostAddr::from_ptr(bytes.as_ptr()), bytes.len());
        self.uploads.push(bytes);
        self.copy(Route::ToDevice { from, to }, len, name)
    }

    /// Uploads host bytes, with the pointers at the given offsets replaced.
    pub(crate) fn upload_patched(
        &mut self,
        (from, to): (HostAddr, DeviceAddr),
        len: usize,
        pointers: &[(usize, DeviceAddr)],
        name: VariableName<'_>,
    ) -> Result<()> {
        let mut bytes = vec![0; len];
        // SAFETY: see the top of this module.
        unsafe { from.as_ptr::<u8>().copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
        for (offset, value) in pointers {
            bytes[*offset..][..POINTER_SIZE].copy_from_slice(&value.0.to_ne_bytes());
        }
        self.upload_bytes(bytes, to, name)
    }

    /// Downloads bytes without ever writing the host's pointers at the offsets `kept`.
    pub(crate) fn download_around(
        &mut self,
        (from, host): (DeviceAddr, HostAddr),
        len: usize,
        kept: Vec<usize>,
        name: VariableName<'_>,
    ) -> Result<()> {
        let mut buffer = vec![0; len];
        let to = HostAddr::from_ptr(buffer.as_mut_ptr());
        self.downloads.push(Staged { buffer, host, kept });
        let queued = self.copy(Route::FromDevice { from, to }, len, name);
        if queued.is_err() {
            // The buffer must outlive the queue, but holds nothing for the host.
            self.uploads.extend(self.downloads.pop().map(|staged| staged.buffer));
        }
        queued
    }

    /// Reads a pointer that lies in device memory.
    pub(crate) fn read_pointer(&mut self, from: DeviceAddr) -> Result<DeviceAddr> {
        let mut value = DeviceAddr::NULL;
        let route = Route::FromDevice { from, to: HostAddr::from_ptr(&raw mut value) };
        let queued = self.copy(route, POINTER_SIZE, VariableName::default());
        self.finish(queued).map(|()| value)
    }
}

/// The non-empty ranges of `0..len` around the pointers at these ascending offsets.
pub(crate) fn gaps(
    len: usize,
    pointers: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = 0;
    (pointers.into_iter().chain([len]))
        .map(move |offset| std::mem::replace(&mut start, offset + POINTER_SIZE)..offset)
        .filter(|gap| !gap.is_empty())
}
