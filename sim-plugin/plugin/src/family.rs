//! What the started devices of one plugin share.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};

use simrun_plugin_api::{Error, ErrorKind, Result};

use crate::cannot;
use crate::heap::{Capacity, Heap, Layout, Space};
use crate::memory::Memory;
use simrun_sys::fork::Generation;

pub struct Family {
    pub generation: Generation,
    /// Host and shared memory: the program and every device see it at one address.
    pub pool: Heap,
    pool_file: OwnedFd,
    pool_identity: Option<(u64, u64)>,
    /// Each device's memory, by its index.
    members: Box<[OnceLock<Weak<Memory>>]>,
}

/// What tells a file from any other that the program may have opened under its descriptor since.
pub fn identity(file: impl AsFd) -> Option<(u64, u64)> {
    rustix::fs::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}

impl Family {
    pub fn new(devices: usize, pool_capacity: Capacity) -> Result<Self> {
        let (space, pool_file) = Space::pool(Layout::for_capacity(pool_capacity.bytes))
            .map_err(cannot("reserve address space for shared memory"))?;
        Ok(Self {
            generation: Generation::current(),
            pool: Heap::new(space, pool_capacity, 0),
            pool_identity: identity(&pool_file),
            pool_file,
            members: (0..devices).map(|_| OnceLock::new()).collect(),
        })
    }

    /// The pool's file, unless the program has closed descriptors that it did not open.
    pub fn pool_file(&self) -> Result<BorrowedFd<'_>> {
        if identity(&self.pool_file) != self.pool_identity {
            let cause = "the program has closed the descriptor of the devices' shared memory";
            return Err(Error::new(ErrorKind::Failed, cause));
        }
        Ok(self.pool_file.as_fd())
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn add(&self, index: u32, memory: &Arc<Memory>) {
        let _ = self.members[index as usize].set(Arc::downgrade(memory));
    }

    /// The memory of a device that has started.
    pub fn member(&self, index: u32) -> Option<Arc<Memory>> {
        self.members.get(index as usize)?.get()?.upgrade()
    }

    /// Whether an address is one that only a device process can reach.
    #[inline]
    pub fn is_isolated_memory(&self, address: usize) -> bool {
        Space::may_hold(address) && self.members().any(|it| it.is_isolated() && it.owns(address))
    }

    pub fn members(&self) -> impl Iterator<Item = Arc<Memory>> {
        (0..self.size() as u32).filter_map(|index| self.member(index))
    }
}
