//! A started GPU as its driver offers it, and whether it has been lost.

use std::sync::OnceLock;

use simrun_plugin_api::{Error, ErrorKind, Interop, MemoryKind, Result};

use crate::environment::DeviceEnvironment;
use crate::memory::{Allocator, MemoryPool};
use crate::pinning::{PageLocker, PinnedRanges};
use crate::settings::Settings;

/// The driver's state for one started GPU, which its streams and modules work with.
pub trait GpuContext: PageLocker + Send + Sync + 'static {
    /// The driver's allocator behind each pool.
    type Allocator: Allocator;
    /// A point in a stream that other threads can wait for.
    type Event: Send + Sync;
    /// A stream on which only the program queues work.
    type InteropStream: Send + Sync;

    /// Whether the GPU has been lost.
    fn health(&self) -> &Health;

    /// Fails in a forked child, for a driver that does not notice a fork itself.
    fn check_process(&self) -> Result<()> {
        Ok(())
    }

    /// Makes this the thread's GPU, for a driver whose libraries work on a current one.
    fn select(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the driver holds nothing any more for this process, which is exiting or was forked.
    fn is_shut_down(&self) -> bool;

    /// The user's settings, as they were when the GPU started.
    fn settings(&self) -> &Settings;

    /// The fields of the device environment that depend on the hardware. The others are zero.
    fn hardware_environment(&self) -> DeviceEnvironment;

    /// The most shared memory that a team can have, in bytes.
    fn shared_memory_limit(&self) -> usize;

    /// The pool for a kind of memory.
    fn memory(&self, kind: MemoryKind) -> &MemoryPool<Self::Allocator>;

    /// The page-locked ranges, which all of the plugin's GPUs share.
    fn pinned(&self) -> &PinnedRanges;

    /// Blocks until the work before an event has finished.
    fn wait_event(&self, event: &Self::Event) -> Result<()>;

    /// Takes back an event that nobody waits for any more.
    fn release_event(&self, _event: Self::Event) {}

    /// Creates a stream for the program, and gives the handles that the program sees.
    fn open_interop(&self) -> Result<(Interop, Self::InteropStream)>;

    /// Waits for all that the program has queued on such a stream.
    fn wait_interop(&self, stream: &Self::InteropStream) -> Result<()>;
}

/// Remembers the first sticky error of a GPU, so that nothing is retried once it is lost.
///
/// An error is sticky if it leaves the driver's state beyond use: a `KernelFault` or `Lost`.
#[derive(Debug, Default)]
pub struct Health {
    cause: OnceLock<String>,
}

impl Health {
    /// Fails with `Lost` and the first cause, if there is one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.cause.get() {
            None => Ok(()),
            Some(cause) => Err(Error::new(ErrorKind::Lost, format!("the device is lost: {cause}"))),
        }
    }

    /// Marks the GPU as lost if the error is sticky, and returns the error.
    pub fn record(&self, error: Error) -> Error {
        if matches!(error.kind, ErrorKind::KernelFault | ErrorKind::Lost) {
            self.cause.get_or_init(|| error.message.clone());
        }
        error
    }

    /// Runs an operation unless the device is lost, and records its error.
    #[inline]
    pub fn guard<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        operation().map_err(|error| self.record(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_sticky_error_loses_the_device() {
        let health = Health::default();
        health.record(Error::new(ErrorKind::OutOfMemory, "full"));
        assert_eq!(health.guard(|| Ok(1)), Ok(1));
        health.record(Error::new(ErrorKind::KernelFault, "first"));
        health.record(Error::new(ErrorKind::Lost, "second"));
        let outcome: Result<()> = health.guard(|| panic!("retried"));
        assert_eq!(outcome, Err(Error::new(ErrorKind::Lost, "the device is lost: first")));
    }
}
