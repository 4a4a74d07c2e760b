//! Allocations of up to 1 MiB, in slabs of equal slots.
//!
//! A guarded slot is followed by a closed page. Each guard splits a mapping, and the system limits
//! those, so there is a budget; beyond it, slots are packed and end in a canary alone.
//!
//! Finding the slot of an address, and the record of what it holds, takes arithmetic and no lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use simrun_plugin_api::Allocation;
use simrun_sys::{Access, PAGE, Protection};

use super::block::Block;
use super::space::{SLAB_BYTES, Space};

/// The usual budget of guard pages. Half are for the smallest slots.
pub const GUARDS: usize = 4096;

const MAX_BYTES: usize = 1 << 20;
const GUARDED_CLASSES: usize = (MAX_BYTES / PAGE).ilog2() as usize + 1;
const SMALLEST_PACKED: usize = 32;
const PACKED_CLASSES: usize = (2 * MAX_BYTES / SMALLEST_PACKED).ilog2() as usize + 1;
/// The fewest bytes of canary after a block in a packed slot.
const PACKED_GAP: usize = 16;
/// The fewest and the most guard pages that one request closes. The number doubles with each
/// request, so a short program closes few that it never needs.
const GUARD_BATCH: (usize, usize) = (2, 64);
/// A freed slot waits until this many others, or this many bytes of them, have been freed.
const QUARANTINE: (usize, usize) = (64, 2 << 20);
/// Closing and reopening take system calls, so a freed slot is closed only when an argument points
/// into it. Of those that kernels reach only through other memory, this many are closed at once.
const CLOSED_WHEN_FREED: usize = 64;

/// All size classes: first those with a guard page, and then the packed ones.
fn classes() -> impl Iterator<Item = Class> {
    let guarded = (0..GUARDED_CLASSES).map(|step| (PAGE << step, PAGE));
    let packed = (0..PACKED_CLASSES).map(|step| (SMALLEST_PACKED << step, 0));
    let shapes = guarded.chain(packed).enumerate();
    shapes.map(|(index, (room, guard))| Class { index, stride: room + guard, room })
}

/// The free slots of one size class.
struct FreeList {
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

/// The mutable state of [`Small`], which lies behind the heap's lock. The slots' records change
/// only under that lock too.
pub struct FreeLists {
    by_class: Vec<FreeList>,
    slabs_used: usize,
    closings_left: usize,
}

impl FreeLists {
    pub fn new(guards: usize) -> Self {
        let list = |class: Class| FreeList {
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
            by_class: classes().map(list).collect(),
            slabs_used: 0,
            closings_left: CLOSED_WHEN_FREED,
        }
    }
}

pub struct Small {
    addresses: Range<usize>,
    /// In the order of their addresses.
    slabs: Box<[OnceLock<Box<Slab>>]>,
}

impl Small {
    pub fn new(addresses: Range<usize>) -> Self {
        let slabs = (0..addresses.len() / SLAB_BYTES).map(|_| OnceLock::new()).collect();
        Self { slabs, addresses }
    }

    #[inline]
    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// The slot in which an address lies.
    #[inline(always)]
    pub fn slot_at(&self, address: usize) -> Option<Slot<'_>> {
        let index = address.wrapping_sub(self.addresses.start) / SLAB_BYTES;
        self.slabs.get(index)?.get()?.slot_at(address)
    }

    /// Slabs and their slots are taken in order, so the search ends at the first that is unused.
    pub fn live_blocks(&self) -> impl Iterator<Item = Block> {
        let blocks = self.slabs.iter().map_while(OnceLock::get).flat_map(|slab| {
            (slab.start..).step_by(slab.class.stride).map_while(|at| slab.slot_at(at)?.block())
        });
        blocks.filter(|block| block.live)
    }

    /// Returns `None` if the request is too large, or no slot can be had.
    #[inline(always)]
    pub fn allocate(
        &self,
        space: &Space,
        free_lists: &mut FreeLists,
        request: &Allocation,
    ) -> Option<Block> {
        let need = request.size + request.align - 1;
        if need > MAX_BYTES {
            return None;
        }
        let doublings = |need: usize, least: usize| ((need - 1) / least * 2 + 1).ilog2() as usize;
        let (start, gap) = match self.take_slot(space, free_lists, doublings(need, PAGE)) {
            Some(start) => (start, 0),
            None => {
                let packed = GUARDED_CLASSES + doublings(need + PACKED_GAP, SMALLEST_PACKED);
                (self.take_slot(space, free_lists, packed)?, PACKED_GAP)
            }
        };
        let slot = self.slot_at(start)?;
        if slot.is_closed() && !reopen(space, free_lists, slot) {
            return None;
        }
        let limit = start + slot.class.room;
        let block = Block::ending_at(limit - gap, start..limit, request);
        slot.fill(&block);
        Some(block)
    }

    #[inline(always)]
    fn take_slot(&self, space: &Space, free_lists: &mut FreeLists, class: usize) -> Option<usize> {
        let list = &mut free_lists.by_class[class];
        if list.freed.len() > list.quarantine {
            list.freed.pop_front()
        } else if list.budget > 0 {
            self.take_fresh(space, list, &mut free_lists.slabs_used)
        } else {
            None
        }
    }

    #[inline(never)]
    fn take_fresh(
        &self,
        space: &Space,
        list: &mut FreeList,
        slabs_used: &mut usize,
    ) -> Option<usize> {
        let Class { stride, room, .. } = list.class;
        if list.fresh.is_empty() {
            if *slabs_used == self.slabs.len() {
                return None;
            }
            let start = self.addresses.start + *slabs_used * SLAB_BYTES;
            space.map(start..start + SLAB_BYTES).ok()?;
            // SAFETY: the slab is new.
            unsafe { space.protect(Protection::of(start..start + SLAB_BYTES, Access::Full)) }
                .ok()?;
            self.slabs[*slabs_used].get_or_init(|| Box::new(Slab::new(start, list.class)));
            *slabs_used += 1;
            (list.fresh, list.guarded_end) = (start..start + SLAB_BYTES / stride * stride, start);
        }
        let slot = list.fresh.start;
        if list.class.is_guarded() && slot == list.guarded_end {
            let used = (slot - self.addresses.start) % SLAB_BYTES / stride;
            let count = used
                .clamp(GUARD_BATCH.0, GUARD_BATCH.1)
                .min(list.fresh.len() / stride)
                .min(list.budget);
            let guards =
                Protection { access: Access::None, start: slot + room, len: PAGE, stride, count };
            // SAFETY: no allocation lies on a guard page. If the system has no mappings left, these
            // slots do without.
            let _ = unsafe { space.protect(guards) };
            list.guarded_end += count * stride;
        }
        list.fresh.start += stride;
        list.budget -= 1;
        Some(slot)
    }
}

impl FreeLists {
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

    /// Closes a slot that is free and has pages of its own. The heap's lock keeps others from
    /// taking it meanwhile.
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
fn reopen(space: &Space, free_lists: &mut FreeLists, slot: Slot<'_>) -> bool {
    // SAFETY: the slot is the caller's.
    let is_open = unsafe { space.protect(slot.protection(Access::Full)) }.is_ok();
    if !is_open {
        free_lists.by_class[slot.class.index].freed.push_back(slot.start);
    }
    is_open
}

/// A slot's record is zero until the slot is first used. It then holds this bit while the block is
/// live, the block's offset from bit 32 on, and its size below that.
const LIVE: u64 = 1 << 63;
/// In the record of a freed slot whose pages are closed.
const CLOSED: u64 = 1 << 62;
/// Enough for the product of an offset and a stride's reciprocal to give their exact quotient.
const RECIPROCAL_BITS: u32 = 44;

/// The shape of a slab's slots.
#[derive(Clone, Copy)]
pub struct Class {
    pub index: usize,
    pub stride: usize,
    /// The bytes of a slot that are not its guard page.
    pub room: usize,
}

impl Class {
    pub fn is_guarded(&self) -> bool {
        self.stride > self.room
    }
}

pub struct Slab {
    start: usize,
    class: Class,
    reciprocal: usize,
    records: Box<[Record]>,
}

/// All zeros is an unused slot.
struct Record {
    /// It changes only under the heap's lock.
    word: AtomicU64,
    /// Whether a kernel's argument has pointed into the block.
    passed: AtomicBool,
}

impl Slab {
    /// The record of the slab at `start`, which takes memory only as its slots are used.
    pub fn new(start: usize, class: Class) -> Self {
        // SAFETY: all zeros is a record.
        let records = unsafe { Box::new_zeroed_slice(SLAB_BYTES / class.stride).assume_init() };
        Self { start, class, reciprocal: reciprocal(class.stride), records }
    }

    /// The slot in which an address of this slab lies.
    #[inline(always)]
    pub fn slot_at(&self, address: usize) -> Option<Slot<'_>> {
        let index = ((address - self.start) * self.reciprocal) >> RECIPROCAL_BITS;
        let (start, record) = (self.start + index * self.class.stride, self.records.get(index)?);
        Some(Slot { start, class: &self.class, record })
    }
}

fn reciprocal(stride: usize) -> usize {
    (1usize << RECIPROCAL_BITS).div_ceil(stride)
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub start: usize,
    pub class: &'a Class,
    record: &'a Record,
}

impl Slot<'_> {
    #[inline(always)]
    fn word(self) -> u64 {
        self.record.word.load(Ordering::Acquire)
    }

    /// The block that it holds, or held last.
    #[inline(always)]
    pub fn block(self) -> Option<Block> {
        Some(self.word()).filter(|word| *word != 0).map(|word| self.decode(word))
    }

    #[inline(always)]
    pub fn live_block(self) -> Option<Block> {
        Some(self.word()).filter(|word| word & LIVE != 0).map(|word| self.decode(word))
    }

    #[inline(always)]
    fn decode(self, word: u64) -> Block {
        Block {
            start: self.start + ((word & !(LIVE | CLOSED)) >> 32) as usize,
            size: word as u32 as usize,
            floor: self.start,
            limit: self.start + self.class.room,
            live: word & LIVE != 0,
        }
    }

    #[inline]
    pub fn fill(self, block: &Block) {
        let offset = (block.start - self.start) as u64;
        self.record.passed.store(false, Ordering::Relaxed);
        self.record.word.store(LIVE | offset << 32 | block.size as u64, Ordering::Release);
    }

    #[inline]
    pub fn empty(self) {
        self.record.word.store(self.word() & !LIVE, Ordering::Release);
    }

    #[inline]
    pub fn mark_passed(self) {
        // Threads that launch on the same data would otherwise fight for the cache line.
        if !self.was_passed() {
            self.record.passed.store(true, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn was_passed(self) -> bool {
        self.record.passed.load(Ordering::Relaxed)
    }

    /// Whether it is freed and has pages of its own, still open.
    #[inline]
    pub fn can_close(self) -> bool {
        let word = self.word();
        word & (LIVE | CLOSED) == 0 && word != 0 && self.class.is_guarded()
    }

    #[inline]
    pub fn is_closed(self) -> bool {
        self.word() & CLOSED != 0
    }

    pub fn mark_closed(self) {
        self.record.word.store(self.word() | CLOSED, Ordering::Release);
    }

    pub fn protection(self, access: Access) -> Protection {
        Protection::of(self.start..self.start + self.class.room, access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_and_last_byte_of_every_slot_lead_to_it() {
        for class in classes() {
            let slab = Slab::new(SLAB_BYTES, class);
            let end = SLAB_BYTES + SLAB_BYTES / class.stride * class.stride;
            for start in (SLAB_BYTES..end).step_by(class.stride) {
                for address in [start, start + class.stride - 1] {
                    assert_eq!(slab.slot_at(address).map(|slot| slot.start), Some(start));
                }
            }
            assert!(slab.slot_at(end).is_none());
        }
    }
}
