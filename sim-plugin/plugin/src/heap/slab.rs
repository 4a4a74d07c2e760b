//! A slab of equal slots, and the record of what each one holds.
//!
//! Finding the slot of an address takes arithmetic and no lock.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

use simrun_sim_channel::{Access, Protection};

use super::Block;

pub const SLAB_BYTES: usize = 16 << 20;

/// A slot's record: zero until it is first used, then this bit, its block's offset and its size.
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

/// The slabs of a heap, by their order in its address space. Their places take no memory until
/// they are filled, which shows in the start-up time of a short program.
pub struct Slabs(Box<[AtomicPtr<Slab>]>);

impl Slabs {
    pub fn new(count: usize) -> Self {
        // SAFETY: all zeros is a null pointer.
        Self(unsafe { Box::new_zeroed_slice(count).assume_init() })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&Slab> {
        // SAFETY: a slab stays until `self` is dropped.
        unsafe { self.0.get(index)?.load(Ordering::Acquire).as_ref() }
    }

    /// Fills an empty place.
    pub fn set(&self, index: usize, slab: Slab) {
        self.0[index].store(Box::into_raw(Box::new(slab)), Ordering::Release);
    }
}

impl Drop for Slabs {
    fn drop(&mut self) {
        for slab in self.0.iter_mut().map(|place| *place.get_mut()).filter(|it| !it.is_null()) {
            // SAFETY: `set` gave up this box.
            drop(unsafe { Box::from_raw(slab) });
        }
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
    use crate::heap::small::classes;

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
