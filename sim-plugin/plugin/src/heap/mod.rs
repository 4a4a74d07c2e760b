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

use std::ops::Range;
use std::sync::Mutex;

use simrun_plugin_api::{Allocation, Error, ErrorKind, Result};
use simrun_sim_channel::PAGE;

use crate::lock;
use block::CANARY_BYTES;
pub use block::{Block, Damage};
use large::{GUARD_BYTES, Large};
use slab::Slot;
pub use small::GUARDS;
use small::{Small, Stocks};
pub use space::Space;

pub const RESERVE: &str = "reserve address space for the device's memory";

/// Under one lock, because each atomic operation shows in the cost of a small allocation.
struct Ledger {
    in_use: usize,
    stocks: Stocks,
}

pub struct Heap {
    space: Space,
    capacity: usize,
    ledger: Mutex<Ledger>,
    small: Small,
    large: Mutex<Large>,
}

fn small_span(capacity: usize) -> usize {
    ((2 * capacity).min(64 << 30) + (1 << 30)).next_multiple_of(slab::SLAB_BYTES)
}

#[inline]
fn is_sound(&Allocation { size, align, offset, .. }: &Allocation) -> bool {
    size > 0 && offset < align && align <= Allocation::MAX_ALIGN && align & (align - 1) == 0
}

impl Heap {
    /// The address space that a heap needs, with room for guards, rounding and freed blocks.
    pub fn span(capacity: usize) -> usize {
        small_span(capacity) + (capacity + capacity / 2 + (4 << 30)).next_multiple_of(1 << 30)
    }

    /// A heap in which up to `guards` small allocations at a time have a guard page.
    pub fn new(space: Space, capacity: usize, guards: usize) -> Self {
        let Range { start, end } = *space.addresses();
        let middle = start + small_span(capacity);
        space.prefer_huge_pages(middle..end);
        let (small, large) = (Small::new(start..middle), Large::new(middle..end).into());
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
        if size > self.capacity - in_use {
            return Err(self.out_of_memory(size, in_use, ""));
        }
        let small = self.small.allocate(&self.space, &mut ledger.stocks, request);
        ledger.in_use += size;
        drop(ledger);
        let large = || {
            let fragmented = || self.out_of_memory(size, in_use, ", and the rest is fragmented");
            let placed = lock(&self.large).allocate(&self.space, request);
            placed
                .and_then(|block| block.ok_or_else(fragmented))
                .inspect_err(|_| lock(&self.ledger).in_use -= size)
        };
        let block = small.map_or_else(large, Ok)?;
        // SAFETY: nobody else has the block yet.
        unsafe { block.poison(&self.space, is_overwritten) };
        Ok(block.start)
    }

    #[cold]
    fn out_of_memory(&self, size: usize, in_use: usize, remark: &str) -> Error {
        let capacity = self.capacity;
        let cause = format!(
            "out of memory: asked for {size} bytes, with {in_use} of {capacity} bytes in use{remark}"
        );
        Error::new(ErrorKind::OutOfMemory, cause)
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
