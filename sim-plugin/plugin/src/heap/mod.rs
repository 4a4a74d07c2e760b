//! Allocations that end at a guard, start out poisoned and are reused late.
//!
//! All bookkeeping is in the program's own memory, where no kernel in a device process can damage it.

mod arguments;
mod batches;
mod block;
mod large;
mod slab;
mod small;
mod space;

use std::sync::Mutex;

use simrun_plugin_api::{Allocation, Error, ErrorKind, Result};
use simrun_sys::{PAGE, limits};

use crate::lock;
use block::CANARY_BYTES;
pub use block::{Block, Damage};
use large::{GUARD_BYTES, Large};
use slab::Slot;
pub use small::GUARDS;
use small::{Small, Stocks};
pub use space::{Layout, Space};

pub const RESERVE: &str = "reserve address space for the device's memory";

/// Under one lock, because each atomic operation shows in the cost of a small allocation.
struct Ledger {
    in_use: usize,
    stocks: Stocks,
}

/// The most bytes that a heap hands out at a time.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub bytes: usize,
    /// Whether the user chose it, so that running out is a fault that was asked for.
    pub is_chosen: bool,
}

pub struct Heap {
    space: Space,
    capacity: Capacity,
    ledger: Mutex<Ledger>,
    small: Small,
    large: Mutex<Large>,
}

#[inline]
fn is_sound(&Allocation { size, align, offset, .. }: &Allocation) -> bool {
    size > 0 && offset < align && align <= Allocation::MAX_ALIGN && align & (align - 1) == 0
}

#[cold]
fn no_addresses() -> Error {
    let is_limited = limits::address_space().is_some() || limits::file_size() < 1 << 40;
    let cause = match is_limited {
        true => {
            "the limit on address space (ulimit -v) or on file size (ulimit -f) leaves no room for it"
        }
        false => "the device's memory is too fragmented for it",
    };
    Error::new(ErrorKind::OutOfMemory, cause)
}

impl Heap {
    /// A heap in which up to `guards` small allocations at a time have a guard page.
    pub fn new(space: Space, capacity: Capacity, guards: usize) -> Self {
        let [small, large] = space.areas();
        space.prefer_huge_pages(large.clone());
        let (small, large) = (Small::new(small), Large::new(large).into());
        let ledger = Ledger { in_use: 0, stocks: Stocks::new(guards) }.into();
        Self { space, capacity, ledger, small, large }
    }

    #[inline]
    pub fn space(&self) -> &Space {
        &self.space
    }

    /// `is_overwritten` spares the poison, which nobody would see.
    pub fn allocate(&self, request: &Allocation, is_overwritten: bool) -> Result<usize> {
        let Allocation { size, align, offset, .. } = *request;
        if !is_sound(request) {
            let cause =
                format!("cannot allocate {size} bytes at offset {offset} from alignment {align}");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
        let mut ledger = lock(&self.ledger);
        let in_use = ledger.in_use;
        if size > self.capacity.bytes - in_use {
            let Capacity { bytes, is_chosen } = self.capacity;
            let cause = format!(
                "out of memory: asked for {size} bytes, with {in_use} of {bytes} bytes in use"
            );
            let remark = if is_chosen { "" } else { ", which is all that this machine has" };
            return Err(Error {
                is_injected: is_chosen,
                ..Error::new(ErrorKind::OutOfMemory, cause + remark)
            });
        }
        let small = self.small.allocate(&self.space, &mut ledger.stocks, request);
        ledger.in_use += size;
        drop(ledger);
        let large = || {
            let placed = lock(&self.large).allocate(&self.space, request);
            placed
                .and_then(|block| block.ok_or_else(no_addresses))
                .inspect_err(|_| lock(&self.ledger).in_use -= size)
        };
        let block = small.map_or_else(large, Ok)?;
        // SAFETY: nobody else has the block yet.
        unsafe { block.poison(&self.space, is_overwritten) };
        Ok(block.start)
    }

    /// Frees the allocation that starts at `address`, or returns `None` if none does.
    pub fn free(&self, address: usize) -> Option<std::result::Result<(), Damage>> {
        let mut damage = None;
        // SAFETY: the block is not yet free for reuse.
        let mut inspect = |it: &Block| damage = unsafe { it.inspect(&self.space, CANARY_BYTES) };
        if self.small.addresses().contains(&address) {
            let Ledger { in_use, stocks } = &mut *lock(&self.ledger);
            let (slot, block) = self.small_starting_at(address)?;
            inspect(&block);
            stocks.free(&self.space, slot);
            *in_use -= block.size;
        } else {
            let size = lock(&self.large).free(&self.space, address, &mut inspect)?;
            lock(&self.ledger).in_use -= size;
        }
        Some(damage.map_or(Ok(()), Err))
    }

    #[inline(always)]
    fn small_starting_at(&self, address: usize) -> Option<(Slot<'_>, Block)> {
        let slot = self.small.slot_at(address)?;
        Some((slot, slot.live_block().filter(|block| block.start == address)?))
    }

    /// Shows `look` the live allocation that holds `len` bytes at `address`.
    #[inline(always)]
    pub fn holding<T>(&self, address: usize, len: usize, look: impl Fn(Block) -> T) -> Option<T> {
        // Each arm has its own copy of `look`, so that a small block can stay in registers.
        match self.small.slot_at(address) {
            Some(slot) => slot.live_block().filter(|it| it.holds(address, len)).map(look),
            None if self.space.addresses().contains(&address) => {
                self.large_block_at(address).filter(|it| it.holds(address, len)).map(look)
            }
            None => None,
        }
    }

    /// The allocation that an address most likely belongs with: a guard lies between two.
    pub fn block_near(&self, address: usize) -> Option<Block> {
        let here = self.block_at(address);
        let guard = if self.small.addresses().contains(&address) { PAGE } else { GUARD_BYTES };
        let next = self.block_at(address + guard).filter(|block| block.live);
        let is_inside = |block: &Block| block.distance(address) == 0;
        let by_likelihood =
            |block: &Block| (!is_inside(block), !block.live, block.distance(address));
        here.into_iter().chain(next).min_by_key(by_likelihood)
    }

    /// Whether an address that has no block may have had one.
    pub fn was_used(&self, address: usize) -> bool {
        lock(&self.large).has_passed(address)
    }

    /// The allocation in whose slot or guard an address lies.
    fn block_at(&self, address: usize) -> Option<Block> {
        if self.small.addresses().contains(&address) {
            self.small.slot_at(address)?.block()
        } else if self.space.addresses().contains(&address) {
            self.large_block_at(address)
        } else {
            None
        }
    }

    #[inline(never)]
    fn large_block_at(&self, address: usize) -> Option<Block> {
        lock(&self.large).block_at(address)
    }

    /// Sets aside pages of zeros that count as no allocation, and are closed to kernels.
    pub fn reserve(&self, len: usize) -> Option<usize> {
        lock(&self.large).reserve(&self.space, len)
    }

    /// Gives back what [`Heap::reserve`] returned.
    pub fn release(&self, address: usize) {
        lock(&self.large).evict(&self.space, address);
    }
}
