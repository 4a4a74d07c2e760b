//! Owners of the driver's objects, which release them when they are dropped.
//!
//! A drop has nobody to report to, and fails only when the device or the driver is gone.

use std::ops::Deref;
use std::sync::Arc;

use simrun_gpu::Allocator;
use simrun_plugin_api::{Allocation, DeviceAddr, MemoryKind, Result};

use crate::calls::{Current, Driver, Handle};
use crate::raw::{CUcontext, CUdevice};

/// A device's primary context, which the CUDA runtime uses too, so that pointers can be shared.
pub struct PrimaryContext {
    pub driver: Arc<Driver>,
    pub device: CUdevice,
    handle: CUcontext,
}

impl PrimaryContext {
    pub fn retain(driver: Arc<Driver>, device: CUdevice) -> Result<Self> {
        Ok(Self { handle: driver.retain_primary_context(device)?, driver, device })
    }

    /// Makes the context current, at least until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the result borrows `self`, which retains the context.
        unsafe { self.driver.enter_context(self.handle) }
    }

    /// Lets copies to a peer bypass the host, if the hardware can.
    pub fn connect(&self, peer: &Self) -> Result<()> {
        if !self.driver.can_access_peer(self.device, peer.device)? {
            return Ok(());
        }
        // SAFETY: `peer` retains its context.
        unsafe { self.enter()?.enable_peer_access(peer.handle) }
    }

    pub fn handle(&self) -> CUcontext {
        self.handle
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: `retain` retained it, and everything that was created in it keeps `self` alive.
        let _ = unsafe { self.driver.release_primary_context(self.device) };
    }
}

/// A stream, event or module, which keeps its context alive.
pub struct Owned<H: Handle> {
    pub context: Arc<PrimaryContext>,
    handle: H,
}

impl<H: Handle> Owned<H> {
    /// Owns what `create` makes while the context is current.
    pub fn new(
        context: &Arc<PrimaryContext>,
        create: impl FnOnce(&Current<'_>) -> Result<H>,
    ) -> Result<Self> {
        Ok(Self { handle: create(&context.enter()?)?, context: context.clone() })
    }
}

impl<H: Handle> Deref for Owned<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.handle
    }
}

impl<H: Handle> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        let _ = self.context.enter().and_then(|cuda| unsafe { self.handle.destroy(&cuda) });
    }
}

/// The driver's allocator for one kind of memory. The pool that holds it frees what it allocates.
pub struct DriverAllocator {
    pub context: Arc<PrimaryContext>,
    pub kind: MemoryKind,
}

impl Allocator for DriverAllocator {
    fn allocate(&self, size: usize) -> Result<DeviceAddr> {
        self.context.enter()?.allocate(self.kind, size)
    }

    fn is_exact(&self) -> bool {
        self.context.driver.is_virtual()
    }

    fn allocate_exactly(&self, request: Allocation) -> Result<DeviceAddr> {
        self.context.enter()?.allocate_exactly(Allocation { kind: self.kind, ..request })
    }

    fn free(&self, address: DeviceAddr) -> Result<()> {
        // SAFETY: the pool frees each of this allocator's chunks once.
        unsafe { self.context.enter()?.free(self.kind, address) }
    }
}
