//! One construct's or routine's queue on a device: where the core touches the
//! program's memory or hands it to a plugin.
//!
//! Every host address that arrives here comes from a [`Construct`](crate::Construct) or a
//! [`Location`](crate::Location), whose makers vouch for it, or from a buffer that the stream owns.
//! A stream is synced before either goes away, at the latest when it is dropped.

mod staging;

use simrun_plugin_api::{
    self as plugin, DeviceAddr, ErrorKind, Launch, Queue, Route, Rows, Transfer,
};

use self::staging::Staged;
pub(crate) use self::staging::{POINTER_SIZE, gaps};
use crate::devices::Active;
use crate::{Error, Event, Operation, Result, VariableName, Work};

pub(crate) struct Stream<'a> {
    pub(crate) device: Active<'a>,
    queue: Queue,
    needs_sync: bool,
    uploads: Vec<Vec<u8>>,
    downloads: Vec<Staged>,
}

fn copy_failed(route: Route, len: usize, error: plugin::Error) -> Error {
    let operation = match route {
        Route::ToDevice { .. } => Operation::ToDevice(len),
        Route::FromDevice { .. } => Operation::FromDevice(len),
        Route::OnDevice { .. } | Route::ToPeer { .. } => Operation::DeviceToDevice(len),
    };
    operation.failed(error)
}

/// Turns the answer to an optional operation into none.
fn if_supported<T>(result: plugin::Result<T>) -> Option<plugin::Result<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::Unsupported => None,
        result => Some(result),
    }
}

impl<'a> Stream<'a> {
    pub(crate) fn new(device: Active<'a>) -> Self {
        Self { device, queue: Queue::IDLE, needs_sync: false, uploads: vec![], downloads: vec![] }
    }

    fn queue(&mut self) -> &mut Queue {
        self.needs_sync = true;
        &mut self.queue
    }

    fn copied(
        &self,
        route: Route,
        len: usize,
        name: VariableName<'_>,
        outcome: plugin::Result<()>,
    ) -> Result<()> {
        outcome.map_err(|error| copy_failed(route, len, error))?;
        self.device.events.emit(|| Event::Copied { device: self.device.number, route, len, name });
        Ok(())
    }

    /// Queues a piece of work, and waits for it if work is followed.
    #[inline]
    fn work<'w, T>(
        &mut self,
        describe: impl Fn() -> Work<'w>,
        queue: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let device = self.device;
        device.work(describe, || {
            let queued = queue(self)?;
            if device.events.follows_work() {
                // Not `sync_backend`: the listener may still read the buffers that it would free.
                (device.backend.sync(self.queue()))
                    .map_err(|error| Operation::Sync.failed(error))?;
            }
            Ok(queued)
        })
    }

    pub(crate) fn copy(&mut self, route: Route, len: usize, name: VariableName<'_>) -> Result<()> {
        let rows = Rows { width: len, count: 1, from_pitch: len, to_pitch: len };
        self.work(|| Work::Copy { route, rows, name }, |stream| stream.queue_copy(route, len, name))
    }

    fn queue_copy(&mut self, route: Route, len: usize, name: VariableName<'_>) -> Result<()> {
        self.device.note_variable(name);
        // SAFETY: see the top of this module.
        let outcome = unsafe { self.device.backend.copy(self.queue(), route, len) };
        self.copied(route, len, name, outcome)
    }

    /// Queues as many of these copies as the device takes at once, and returns their number.
    #[inline]
    pub(crate) fn copy_many(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let device = self.device;
        // SAFETY: see the top of this module.
        let batch = || unsafe { device.backend.copy_many(self.queue(), transfers) };
        let failed =
            |error| copy_failed(transfers[0].route, transfers.iter().map(|it| it.len).sum(), error);
        device.offer(transfers.len(), batch).map_err(failed)
    }

    /// Copies rows, in one operation if the device has one. False if it cannot take a peer route.
    pub(crate) fn copy_rows(
        &mut self,
        route: Route,
        rows: Rows,
        name: VariableName<'_>,
    ) -> Result<bool> {
        self.work(
            || Work::Copy { route, rows, name },
            |stream| stream.queue_rows(route, rows, name),
        )
    }

    fn queue_rows(&mut self, route: Route, rows: Rows, name: VariableName<'_>) -> Result<bool> {
        let backend = self.device.backend;
        if rows.count > 1 && rows.width <= rows.from_pitch.min(rows.to_pitch) {
            self.device.note_variable(name);
            // SAFETY: see the top of this module.
            let outcome = unsafe { backend.copy_rows(self.queue(), route, rows) };
            if let Some(outcome) = if_supported(outcome) {
                return self.copied(route, rows.width * rows.count, name, outcome).map(|()| true);
            }
        }
        for row in 0..rows.count {
            let route = route.advanced(row * rows.from_pitch, row * rows.to_pitch);
            self.device.note_variable(name);
            // SAFETY: see the top of this module.
            let outcome = unsafe { backend.copy(self.queue(), route, rows.width) };
            match (route, outcome) {
                (Route::ToPeer { .. }, Err(error)) if error.kind == ErrorKind::Unsupported => {
                    return Ok(false);
                }
                (_, outcome) => self.copied(route, rows.width, name, outcome)?,
            }
        }
        Ok(true)
    }

    pub(crate) fn fill(&mut self, address: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        self.work(|| Work::Fill { address, len }, |stream| stream.queue_fill(address, byte, len))
    }

    fn queue_fill(&mut self, address: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        const SEED: usize = 256;
        let device = self.device;
        match if_supported(device.backend.fill(self.queue(), address, byte, len)) {
            Some(outcome) => outcome.map_err(|error| Operation::Fill(len).failed(error))?,
            None => {
                let mut done = len.min(SEED);
                self.upload_bytes(vec![byte; done], address, VariableName::default())?;
                while done < len {
                    let step = done.min(len - done);
                    let route = Route::OnDevice { from: address, to: address + done };
                    self.copy(route, step, VariableName::default())?;
                    done += step;
                }
            }
        }
        device.events.emit(|| Event::Filled { device: device.number, address, byte, len });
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
        recorded.transpose().map_err(|error| Operation::Sync.failed(error))
    }

    #[inline]
    pub(crate) fn sync_backend(&mut self) -> plugin::Result<()> {
        if !std::mem::take(&mut self.needs_sync) {
            return Ok(());
        }
        let outcome = self.device.backend.sync(&mut self.queue);
        if !(self.uploads.is_empty() && self.downloads.is_empty()) {
            self.end_staging(outcome.is_ok());
        }
        outcome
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
