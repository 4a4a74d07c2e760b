//! Copies and fills on a CUDA stream.
//!
//! A copy to pageable host memory makes the driver wait for the stream. Small ones therefore go
//! through a page-locked staging buffer, so that any number of them cost one wait. Small copies to
//! the device need no staging: the driver queues them as they are, even from pageable memory.

use simrun_gpu::{GpuContext, GpuStream, Staging, WordFill};
use simrun_plugin_api::{DeviceAddr, Error, HostAddr, MemoryKind, Result, Route, Rows};

use crate::calls::{EventHandle, StreamHandle};
use crate::context::Context;
use crate::owned::Owned;

/// The largest copy that is staged.
const MAX_STAGED_COPY: usize = 64 << 10;
const STAGING_BYTES: usize = 512 << 10;

/// A stream of the driver's, and what its queued work holds.
pub struct Stream {
    pub handle: Owned<StreamHandle>,
    staging: Staging<STAGING_BYTES>,
    /// Device memory that is freed when the work has finished.
    scratch: Vec<DeviceAddr>,
    /// Copies of the bytes given to `write`, which are kept until the work has finished.
    written: Vec<Vec<u8>>,
}

impl Stream {
    /// Allocates device memory that lasts until the stream has finished.
    pub fn scratch(&mut self, context: &Context, size: usize) -> Result<DeviceAddr> {
        let address = context.device_memory().allocate_bytes(size)?;
        self.scratch.push(address);
        Ok(address)
    }

    /// Completes the staged copies to the host, if there are any. Every other operation calls this
    /// first, since it might read or write the host memory that they have yet to reach.
    pub fn flush_downloads(&mut self, context: &Context) -> Result<()> {
        if self.staging.has_downloads() { self.wait(context) } else { Ok(()) }
    }

    /// Waits for the work so far, and completes its staged copies.
    fn wait(&mut self, context: &Context) -> Result<()> {
        context.enter()?.wait_for_stream(&self.handle)?;
        // SAFETY: the work has finished, and the callers of `copy` keep their memory until `finish`.
        unsafe { self.staging.complete() };
        Ok(())
    }

    /// Queues as much of a copy as the driver takes in one call, and returns how much that is. The
    /// driver refuses a copy that crosses the start or the end of page-locked memory.
    ///
    /// # Safety
    /// As for [`GpuStream::copy`].
    unsafe fn copy_piece(&self, context: &Context, route: Route, len: usize) -> Result<usize> {
        let len = host_end(route).map_or(len, |at| context.pinned().until_edge(at, len));
        let (cuda, stream) = (context.enter()?, &self.handle);
        match route {
            // SAFETY: the caller's promise.
            Route::ToDevice { from, to } => unsafe { cuda.upload(stream, from, to, len) },
            // SAFETY: the caller's promise.
            Route::FromDevice { from, to } => unsafe { cuda.download(stream, from, to, len) },
            Route::OnDevice { from, to } => cuda.copy_within(stream, from, to, len),
            Route::ToPeer { from, to, peer } => {
                let peer = context.peer(peer)?;
                // SAFETY: `peer` retains its context.
                unsafe { cuda.copy_to_peer(stream, from, (peer.handle(), to), len) }
            }
        }?;
        Ok(len)
    }
}

impl GpuStream for Stream {
    type Context = Context;

    fn new(context: &Context) -> Result<Self> {
        let (staging, scratch, written) = Default::default();
        Ok(Self { handle: context.new_stream()?, staging, scratch, written })
    }

    unsafe fn copy(&mut self, context: &Context, route: Route, len: usize) -> Result<()> {
        if let Route::FromDevice { from, to } = route
            && len <= MAX_STAGED_COPY
        {
            if !self.staging.has_room(len) {
                self.wait(context)?;
            }
            let staged = self.staging.reserve(context.memory(MemoryKind::Host), len)?;
            // SAFETY: the staging buffer lives as long as the device.
            unsafe { context.enter()?.download(&self.handle, from, staged, len) }?;
            self.staging.add_download(staged, to, len);
            return Ok(());
        }
        self.flush_downloads(context)?;
        let mut done = 0;
        while done < len {
            // SAFETY: the caller's promise.
            done += unsafe { self.copy_piece(context, route.advanced(done, done), len - done) }?;
        }
        Ok(())
    }

    unsafe fn copy_rows(&mut self, context: &Context, route: Route, rows: Rows) -> Result<()> {
        let to_device = matches!(route, Route::ToDevice { .. });
        let host_pitch = if to_device { rows.from_pitch } else { rows.to_pitch };
        let span = host_pitch * (rows.count - 1) + rows.width;
        if rows.from_pitch.max(rows.to_pitch) > context.gpu.max_pitch
            || host_end(route).is_some_and(|at| context.pinned().until_edge(at, span) < span)
        {
            return Err(Error::unsupported());
        }
        self.flush_downloads(context)?;
        // SAFETY: the caller's promise.
        unsafe { context.enter()?.copy_rows(&self.handle, route, rows) }
    }

    fn write(&mut self, context: &Context, to: DeviceAddr, bytes: &[u8]) -> Result<()> {
        let from = HostAddr::from_ptr(self.written.push_mut(bytes.to_vec()).as_ptr());
        // SAFETY: the stream keeps its copy of the bytes until it has finished.
        unsafe { self.copy(context, Route::ToDevice { from, to }, bytes.len()) }
    }

    fn fill(&mut self, context: &Context, fill: WordFill) -> Result<()> {
        self.flush_downloads(context)?;
        let (cuda, (at, words)) = (context.enter()?, fill.words);
        if words > 0 {
            cuda.fill_words(&self.handle, at, u32::from_ne_bytes(fill.pattern), words)?;
        }
        let mut ends = fill.ends.into_iter().filter(|&(_, len)| len > 0);
        ends.try_for_each(|(at, len)| cuda.fill_bytes(&self.handle, at, fill.pattern[0], len))
    }

    fn record_event(&mut self, context: &Context) -> Result<Owned<EventHandle>> {
        self.flush_downloads(context)?;
        let event = context.idle_event()?;
        context.enter()?.record(&self.handle, &event)?;
        Ok(event)
    }

    fn finish(&mut self, context: &Context) -> Result<()> {
        // After a sticky error the driver runs nothing more, so there is nothing to wait for.
        context.health().check()?;
        self.wait(context)?;
        self.written.clear();
        self.scratch.drain(..).try_for_each(|at| context.device_memory().free(at))
    }
}

fn host_end(route: Route) -> Option<HostAddr> {
    match route {
        Route::ToDevice { from: at, .. } | Route::FromDevice { to: at, .. } => Some(at),
        Route::OnDevice { .. } | Route::ToPeer { .. } => None,
    }
}
