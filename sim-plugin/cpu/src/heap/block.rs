//! One allocation, and the canaries on either side of it.

use std::fmt;
use std::ops::Range;

use simrun_events::findings::POISON;
use simrun_plugin_api::Allocation;

use super::space::Space;

/// The most bytes before an allocation that are its canary. The canary after it reaches to the guard
/// page, or to the end of its slot.
pub const CANARY_BYTES: usize = 64;
/// At most this much of each end of an allocation is poisoned, since writing poison commits real
/// memory.
const POISONED_END: usize = 128 << 20;

/// An allocation, which may have been freed.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: usize,
    pub size: usize,
    /// The first address of the slot or pages that it lies in.
    pub(super) floor: usize,
    /// The end of that slot or those pages.
    pub(super) limit: usize,
    pub live: bool,
}

/// A write to a canary.
#[derive(Clone, Copy, Debug)]
pub struct Damage {
    pub block: Block,
    is_before: bool,
}

impl Block {
    /// The place in `room` for a request that is as near to `end` as its alignment allows.
    #[inline]
    pub(super) fn ending_at(end: usize, room: Range<usize>, request: &Allocation) -> Self {
        let start = ((end - request.size - request.offset) & !(request.align - 1)) + request.offset;
        Self { start, size: request.size, floor: room.start, limit: room.end, live: true }
    }

    #[inline]
    pub fn holds(&self, address: usize, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.live && offset < self.size && len <= self.size - offset
    }

    /// How far an address lies outside it.
    pub(super) fn distance(&self, address: usize) -> usize {
        self.start.saturating_sub(address).max((address + 1).saturating_sub(self.start + self.size))
    }

    /// The start in the program's view and the length of each canary, with up to `reach` bytes of the
    /// one before the block.
    #[inline(always)]
    fn canaries(&self, space: &Space, reach: usize) -> [(*mut u8, usize); 2] {
        let before = reach.min(self.start - self.floor);
        let (start, after) = (space.view(self.start), self.limit - self.start - self.size);
        [(start.wrapping_sub(before), before), (start.wrapping_add(self.size), after)]
    }

    /// Writes its canaries.
    ///
    /// # Safety
    /// The block must be one of `space`, and not yet free for reuse.
    #[inline(always)]
    unsafe fn add_canaries(&self, space: &Space) {
        for (start, len) in self.canaries(space, CANARY_BYTES) {
            // SAFETY: the canaries are mapped.
            unsafe {
                match len {
                    0 => {}
                    // The compiler inlines a write whose length is constant.
                    CANARY_BYTES => start.write_bytes(POISON, CANARY_BYTES),
                    _ => start.write_bytes(POISON, len),
                }
            }
        }
    }

    /// The addresses that get poison: all its own, or those at each end.
    #[inline(always)]
    pub(super) fn poisoned_parts(&self) -> impl Iterator<Item = Range<usize>> {
        let (end, is_whole) = (self.start + self.size, self.size <= 2 * POISONED_END);
        let first = self.start..if is_whole { end } else { self.start + POISONED_END };
        std::iter::once(first).chain((!is_whole).then(|| end - POISONED_END..end))
    }

    /// Writes its canaries, and fills those parts with poison if it `needs_poison`.
    ///
    /// # Safety
    /// The block must be one of `space`, and nobody may be using its bytes.
    #[inline(always)]
    pub(super) unsafe fn prepare(&self, space: &Space, needs_poison: bool) {
        // SAFETY: the caller's promise, and the block is mapped.
        unsafe {
            self.add_canaries(space);
            if needs_poison {
                self.poisoned_parts()
                    .for_each(|it| space.view(it.start).write_bytes(POISON, it.len()));
            }
        }
    }

    /// Whether the canary after it and up to `reach` bytes of the one before it are as they were.
    ///
    /// # Safety
    /// The block must be one of `space`, and not yet free for reuse.
    #[inline(always)]
    pub(super) unsafe fn is_intact(&self, space: &Space, reach: usize) -> bool {
        let [before, after] = self.canaries(space, reach);
        // SAFETY: the canaries are mapped.
        unsafe { is_poison(before, reach) && is_poison(after, reach) }
    }

    /// Checks the same bytes. It repairs any damage, so that each is reported only once.
    ///
    /// # Safety
    /// As for `is_intact`.
    pub(super) unsafe fn inspect(&self, space: &Space, reach: usize) -> Option<Damage> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_intact(space, reach) {
                return None;
            }
            let is_before = !is_poison(self.canaries(space, reach)[0], reach);
            self.add_canaries(space);
            Some(Damage { block: *self, is_before })
        }
    }
}

/// Whether all these bytes still hold poison. The loop is unrolled for the length `usual`.
///
/// # Safety
/// The bytes must be mapped.
#[inline(always)]
unsafe fn is_poison((start, len): (*mut u8, usize), usual: usize) -> bool {
    // This avoids `memcmp`, whose masked loads are very slow next to a closed page.
    let check = |len| {
        // SAFETY: the caller's promise.
        let (words, rest) = unsafe { std::slice::from_raw_parts(start, len) }.as_chunks::<8>();
        let changes = |word: &[u8; 8]| u64::from_ne_bytes(*word) ^ u64::from_ne_bytes([POISON; 8]);
        words.iter().fold(0, |all, word| all | changes(word)) == 0
            && rest.iter().all(|it| *it == POISON)
    };
    len == 0 || if len == usual { check(usual) } else { check(len) }
}

impl Damage {
    pub fn side(&self) -> &'static str {
        if self.is_before { "before the start" } else { "past the end" }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Block { start, size, .. } = self.block;
        write!(f, "a kernel wrote {} of the {size} bytes at {start:#x}", self.side())
    }
}
