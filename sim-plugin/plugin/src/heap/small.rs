//! Allocations of up to 1 MiB, in slabs of equal slots.
//!
//! A guarded slot is followed by a closed page. Each guard splits a mapping, and the system limits
//! those, so there is a budget; beyond it, slots are packed and end in a canary alone.

use std::collections::VecDeque;
use std::ops::Range;

use simrun_plugin_api::Allocation;
use simrun_sim_channel::{Access, PAGE, Protection};

use super::slab::{Class, SLAB_BYTES, Slab, Slabs, Slot};
use super::{Block, Space};

/// The usual budget of guard pages. Half are for the smallest slots.
pub const GUARDS: usize = 4096;

const MAX_BYTES: usize = 1 << 20;
const GUARDED_CLASSES: usize = (MAX_BYTES / PAGE).ilog2() as usize + 1;
const SMALLEST_PACKED: usize = 32;
const PACKED_CLASSES: usize = (2 * MAX_BYTES / SMALLEST_PACKED).ilog2() as usize + 1;
/// The least canary in a packed slot.
const PACKED_GAP: usize = 16;
/// The fewest and most guard pages that are closed in one go. It doubles, so few are closed in vain.
const GUARD_BATCH: (usize, usize) = (2, 64);
/// A freed slot waits until this many others, or this many bytes of them, have been freed.
const QUARANTINE: (usize, usize) = (64, 2 << 20);
/// Closing and reopening take system calls, so a freed slot is closed only when an argument points
/// into it. Of those that kernels reach only through other memory, this many are closed at once.
const CLOSED_WHEN_FREED: usize = 64;

/// The guarded classes, and then the packed.
pub(super) fn classes() -> impl Iterator<Item = Class> {
    let guarded = (0..GUARDED_CLASSES).map(|step| (PAGE << step, PAGE));
    let packed = (0..PACKED_CLASSES).map(|step| (SMALLEST_PACKED << step, 0));
    let shapes = guarded.chain(packed).enumerate();
    shapes.map(|(index, (room, guard))| Class { index, stride: room + guard, room })
}

/// The slots of one class that hold nothing.
struct Stock {
    class: Class,
    /// Freed slots, the oldest first, and how many of them must wait.
    freed: VecDeque<usize>,
    quarantine: usize,
    /// The slots of the newest slab that were never used.
    fresh: Range<usize>,
    /// Where the slots begin whose guards are not closed yet.
    guarded_end: usize,
    /// How many more slots the class may have.
    budget: usize,
}

/// All that changes in [`Small`] but its records, which change only with this in hand.
pub struct Stocks {
    by_class: Vec<Stock>,
    slabs_used: usize,
    closings_left: usize,
}

impl Stocks {
    pub fn new(guards: usize) -> Self {
        let stock = |class: Class| Stock {
            class,
            freed: VecDeque::new(),
            quarantine: (QUARANTINE.1 / class.room).min(QUARANTINE.0),
            fresh: 0..0,
            guarded_end: 0,
            budget: match class.index {
                0 => guards / 2,
                1..GUARDED_CLASSES => guards / 2 / (GUARDED_CLASSES - 1),
                _ => usize::MAX,
            },
        };
        Self {
            by_class: classes().map(stock).collect(),
            slabs_used: 0,
            closings_left: CLOSED_WHEN_FREED,
        }
    }
}

pub struct Small {
    addresses: Range<usize>,
    slabs: Slabs,
}

impl Small {
    pub fn new(addresses: Range<usize>) -> Self {
        Self { slabs: Slabs::new(addresses.len() / SLAB_BYTES), addresses }
    }

    #[inline]
    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// The slot in which an address lies.
    #[inline(always)]
    pub fn slot_at(&self, address: usize) -> Option<Slot<'_>> {
        let index = address.wrapping_sub(self.addresses.start) / SLAB_BYTES;
        self.slabs.get(index)?.slot_at(address)
    }

    /// Returns `None` if the request is too large, or no slot can be had.
    #[inline(always)]
    pub fn allocate(
        &self,
        space: &Space,
        stocks: &mut Stocks,
        request: &Allocation,
    ) -> Option<Block> {
        let need = request.size + request.align - 1;
        if need > MAX_BYTES {
            return None;
        }
        let doublings = |need: usize, least: usize| ((need - 1) / least * 2 + 1).ilog2() as usize;
        let (start, gap) = match self.take_slot(space, stocks, doublings(need, PAGE)) {
            Some(start) => (start, 0),
            None => {
                let packed = GUARDED_CLASSES + doublings(need + PACKED_GAP, SMALLEST_PACKED);
                (self.take_slot(space, stocks, packed)?, PACKED_GAP)
            }
        };
        let slot = self.slot_at(start)?;
        if slot.is_closed() && !reopen(space, stocks, slot) {
            return None;
        }
        let limit = start + slot.class.room;
        let block = Block::ending_at(limit - gap, start..limit, request);
        slot.fill(&block);
        Some(block)
    }

    #[inline(always)]
    fn take_slot(&self, space: &Space, stocks: &mut Stocks, class: usize) -> Option<usize> {
        let stock = &mut stocks.by_class[class];
        if stock.freed.len() > stock.quarantine {
            stock.freed.pop_front()
        } else if stock.budget > 0 {
            self.take_fresh(space, stock, &mut stocks.slabs_used)
        } else {
            None
        }
    }

    #[inline(never)]
    fn take_fresh(
        &self,
        space: &Space,
        stock: &mut Stock,
        slabs_used: &mut usize,
    ) -> Option<usize> {
        let Class { stride, room, .. } = stock.class;
        if stock.fresh.is_empty() {
            if *slabs_used == self.slabs.len() {
                return None;
            }
            let start = self.addresses.start + *slabs_used * SLAB_BYTES;
            space.map(start..start + SLAB_BYTES).ok()?;
            // SAFETY: the slab is new.
            unsafe { space.protect(Protection::of(start..start + SLAB_BYTES, Access::Full)) }
                .ok()?;
            self.slabs.set(*slabs_used, Slab::new(start, stock.class));
            *slabs_used += 1;
            (stock.fresh, stock.guarded_end) = (start..start + SLAB_BYTES / stride * stride, start);
        }
        let slot = stock.fresh.start;
        if stock.class.is_guarded() && slot == stock.guarded_end {
            let used = (slot - self.addresses.start) % SLAB_BYTES / stride;
            let count = used
                .clamp(GUARD_BATCH.0, GUARD_BATCH.1)
                .min(stock.fresh.len() / stride)
                .min(stock.budget);
            let guards =
                Protection { access: Access::None, start: slot + room, len: PAGE, stride, count };
            // SAFETY: no allocation lies on a guard page. If the system has no mappings left, these
            // slots do without.
            let _ = unsafe { space.protect(guards) };
            stock.guarded_end += count * stride;
        }
        stock.fresh.start += stride;
        stock.budget -= 1;
        Some(slot)
    }
}

impl Stocks {
    /// Takes back a slot that holds a live block.
    #[inline(always)]
    pub fn free(&mut self, space: &Space, slot: Slot<'_>) {
        slot.empty();
        self.by_class[slot.class.index].freed.push_back(slot.start);
        if self.closings_left > 0 && !slot.was_passed() {
            self.closings_left -= 1;
            self.close_if_freed(space, slot);
        }
    }

    /// Closes a slot if it can be. With the stocks in hand, nobody takes it meanwhile.
    #[cold]
    pub fn close_if_freed(&mut self, space: &Space, slot: Slot<'_>) {
        if slot.can_close() {
            slot.mark_closed();
            // SAFETY: the slot is free. If it stays open, a stale pointer merely goes unnoticed.
            let _ = unsafe { space.protect(slot.protection(Access::None)) };
        }
    }
}

/// Opens a slot that has just been taken, or else gives it back.
#[cold]
fn reopen(space: &Space, stocks: &mut Stocks, slot: Slot<'_>) -> bool {
    // SAFETY: the slot is the caller's.
    let is_open = unsafe { space.protect(slot.protection(Access::Full)) }.is_ok();
    if !is_open {
        stocks.by_class[slot.class.index].freed.push_back(slot.start);
    }
    is_open
}
