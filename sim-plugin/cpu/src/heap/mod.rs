//! Device memory that exposes mistakes: an allocation ends at a guard page, starts out poisoned,
//! and is not reused soon after it is freed. A page is called *closed* here while kernels cannot
//! access it.
//!
//! All bookkeeping is in the program's own memory, where no kernel in a device process can damage it.

mod block;
mod large;
mod small;
mod space;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use crossbeam::utils::CachePadded;
use simrun_plugin_api::{Allocation, DeviceAddr, Error, ErrorKind, MemoryKind, Order, Result};
use simrun_sys::{PAGE, limits, lock};

use block::CANARY_BYTES;
pub use block::{Block, Damage};
use large::{GUARD_BYTES, Large};
pub use small::GUARDS;
use small::{FreeLists, Slot, Small};
pub use space::{Layout, RESERVE, Space};

/// How many bytes before an allocation are checked after each kernel. A loop that starts too early
/// writes those nearest to it.
const NEAREST_BYTES: usize = 8;

/// The heap's use and its free lists. They share one lock, because each atomic operation shows in
/// the cost of a small allocation.
struct HeapState {
    in_use: usize,
    free_lists: FreeLists,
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
    state: Mutex<HeapState>,
    small: Small,
    large: Mutex<Large>,
    /// Whether some large blocks have yet to be [settled](Large::settle).
    is_unsettled: AtomicBool,
    /// How many kernels are running.
    kernels: CachePadded<AtomicUsize>,
}

#[inline]
fn is_valid(&Allocation { size, align, offset, .. }: &Allocation) -> bool {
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
        let state = HeapState { in_use: 0, free_lists: FreeLists::new(guards) }.into();
        let (is_unsettled, kernels) = Default::default();
        Self { space, capacity, state, small, large, is_unsettled, kernels }
    }

    #[inline]
    pub fn space(&self) -> &Space {
        &self.space
    }

    /// Allocates a block. If a copy is about to overwrite all of it, as `is_overwritten` says, it
    /// is not poisoned.
    pub fn allocate(&self, request: &Allocation, is_overwritten: bool) -> Result<usize> {
        let Allocation { size, align, offset, .. } = *request;
        if !is_valid(request) {
            let cause =
                format!("cannot allocate {size} bytes at offset {offset} from alignment {align}");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
        let mut state = lock(&self.state);
        let in_use = state.in_use;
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
        let small = self.allocate_slot(&mut state.free_lists, request, is_overwritten);
        state.in_use += size;
        drop(state);
        if let Some(block) = small {
            return Ok(block.start);
        }
        let mut large = lock(&self.large);
        let placed = large.allocate(&self.space, request, is_overwritten).ok_or_else(no_addresses);
        let settled = placed.and_then(|start| {
            let outcome = self.settle_if_urgent(&mut large);
            outcome.map(|()| start).inspect_err(|_| _ = large.free(&self.space, start, |_| {}))
        });
        drop(large);
        settled.inspect_err(|_| lock(&self.state).in_use -= size)
    }

    /// Allocates a small block, under the heap's lock. Another thread may check the canaries of all live
    /// blocks as soon as that is free.
    #[inline(always)]
    fn allocate_slot(
        &self,
        lists: &mut FreeLists,
        request: &Allocation,
        is_overwritten: bool,
    ) -> Option<Block> {
        let block = self.small.allocate(&self.space, lists, request)?;
        // SAFETY: nobody else has the block yet.
        unsafe { block.prepare(&self.space, !is_overwritten) };
        Some(block)
    }

    /// Settles the large blocks after a change, unless nothing can use them before the next kernel does so.
    fn settle_if_urgent(&self, large: &mut Large) -> Result<()> {
        // Either this sees a kernel that is starting, or that kernel sees the flag.
        self.is_unsettled.store(true, SeqCst);
        match self.space.is_remote() && self.kernels.load(SeqCst) == 0 {
            true => Ok(()),
            false => self.settle(large),
        }
    }

    #[cold]
    fn settle(&self, large: &mut Large) -> Result<()> {
        large.settle(&self.space).inspect(|()| self.is_unsettled.store(false, SeqCst))
    }

    /// Runs code on the device, which finds each large block open and poisoned, or else closed.
    #[inline]
    pub fn while_kernel_runs<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        self.kernels.fetch_add(1, SeqCst);
        let settled = if self.is_unsettled.load(SeqCst) {
            self.settle(&mut lock(&self.large))
        } else {
            Ok(())
        };
        let outcome = settled.and_then(|()| run());
        self.kernels.fetch_sub(1, Relaxed);
        outcome
    }

    /// Frees the allocation that starts at `address`, or returns `None` if none does.
    pub fn free(&self, address: usize) -> Option<std::result::Result<(), Damage>> {
        let mut damage = None;
        // SAFETY: the block is not yet free for reuse.
        let mut inspect = |it: &Block| damage = unsafe { it.inspect(&self.space, CANARY_BYTES) };
        if self.small.addresses().contains(&address) {
            let HeapState { in_use, free_lists } = &mut *lock(&self.state);
            let (slot, block) = self.small_starting_at(address)?;
            inspect(&block);
            free_lists.free(&self.space, slot);
            *in_use -= block.size;
        } else {
            let mut large = lock(&self.large);
            let size = large.free(&self.space, address, &mut inspect)?;
            // If its pages stay open, a stale pointer merely goes unnoticed.
            _ = self.settle_if_urgent(&mut large);
            drop(large);
            lock(&self.state).in_use -= size;
        }
        Some(damage.map_or(Ok(()), Err))
    }

    /// Allocates the leading requests for device memory, up to the first that fails. Returns how
    /// many it did.
    #[inline]
    pub fn allocate_many(&self, orders: &mut [Order]) -> usize {
        let mut done = self.allocate_small(orders);
        while let Some(order) =
            orders.get_mut(done).filter(|it| it.request.kind == MemoryKind::Device)
            && let Ok(address) = self.allocate(&order.request, order.is_overwritten)
        {
            order.address = DeviceAddr(address);
            done += 1;
        }
        done
    }

    /// Allocates the leading small requests, taking the heap's lock once. Returns how many it did.
    #[inline]
    fn allocate_small(&self, orders: &mut [Order]) -> usize {
        let HeapState { in_use, free_lists } = &mut *lock(&self.state);
        for (done, Order { request, is_overwritten, address }) in orders.iter_mut().enumerate() {
            let fits =
                request.kind == MemoryKind::Device && request.size <= self.capacity.bytes - *in_use;
            if !(fits && is_valid(request)) {
                return done;
            }
            let Some(block) = self.allocate_slot(free_lists, request, *is_overwritten) else {
                return done;
            };
            *in_use += block.size;
            *address = DeviceAddr(block.start);
        }
        orders.len()
    }

    /// Frees the leading small allocations whose canaries are intact, taking the heap's lock once.
    /// Returns how many it did. The caller frees the others one by one.
    #[inline]
    pub fn free_many(&self, addresses: &[DeviceAddr]) -> usize {
        let HeapState { in_use, free_lists } = &mut *lock(&self.state);
        for (done, address) in addresses.iter().enumerate() {
            let Some((slot, block)) = self.small_starting_at(address.0) else { return done };
            // SAFETY: the block is live.
            if !unsafe { block.is_intact(&self.space, CANARY_BYTES) } {
                return done;
            }
            free_lists.free(&self.space, slot);
            *in_use -= block.size;
        }
        addresses.len()
    }

    /// Closes the freed allocations that a kernel's arguments point into, so that their use faults.
    #[inline]
    pub fn close_freed(&self, arguments: &[u64]) {
        for slot in arguments.iter().filter_map(|it| self.small.slot_at(*it as usize)) {
            slot.mark_passed();
            if slot.can_close() {
                lock(&self.state).free_lists.close_if_freed(&self.space, slot);
            }
        }
    }

    /// Checks the canaries of the allocations that a kernel's arguments point into. Doing so right
    /// after the kernel ties the damage to that kernel.
    #[inline]
    pub fn damage_near(&self, arguments: &[u64]) -> Option<Damage> {
        for address in arguments.iter().map(|argument| *argument as usize) {
            // SAFETY: what a kernel's argument points into stays allocated until its launch returns.
            let is_intact = |block: Block| unsafe { block.is_intact(&self.space, NEAREST_BYTES) };
            if self.holding(address, 1, is_intact) == Some(false) {
                // SAFETY: likewise.
                return unsafe { self.block_at(address)?.inspect(&self.space, NEAREST_BYTES) };
            }
        }
        None
    }

    /// Checks the canaries of all live allocations, since some are never freed.
    pub fn damage_anywhere(&self) -> Vec<Damage> {
        let (_state, large) = (lock(&self.state), lock(&self.large));
        let blocks = self.small.live_blocks().chain(large.live_blocks());
        // SAFETY: no block is freed while both locks are held.
        blocks.filter_map(|block| unsafe { block.inspect(&self.space, CANARY_BYTES) }).collect()
    }

    #[inline(always)]
    fn small_starting_at(&self, address: usize) -> Option<(Slot<'_>, Block)> {
        let slot = self.small.slot_at(address)?;
        Some((slot, slot.live_block().filter(|block| block.start == address)?))
    }

    /// Calls `look` with the live allocation that holds all of `len` bytes at `address`, if there
    /// is one. Its bytes are ready for use.
    #[inline(always)]
    pub fn holding<T>(&self, address: usize, len: usize, look: impl Fn(Block) -> T) -> Option<T> {
        // Each arm has its own copy of `look`, so that a small block can stay in registers.
        match self.small.slot_at(address) {
            Some(slot) => slot.live_block().filter(|it| it.holds(address, len)).map(look),
            None if self.space.addresses().contains(&address) => {
                self.large_block_for_use(address).filter(|it| it.holds(address, len)).map(look)
            }
            None => None,
        }
    }

    /// The allocation that an access to this address most likely meant. For an address in a guard,
    /// that may be the allocation on either side.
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
            lock(&self.large).block_at(address)
        } else {
            None
        }
    }

    #[inline(never)]
    fn large_block_for_use(&self, address: usize) -> Option<Block> {
        lock(&self.large).block_for_use(&self.space, address)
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
