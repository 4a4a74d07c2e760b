//! Summaries, which say in one byte that a kernel's accesses to a line of memory need no check.
//!
//! Most data that kernels use is live and current, and stays so for many launches. Its states are as
//! large as the data, while its summaries stay in the processor's cache. Whoever changes states forgets
//! their summaries, and a kernel that has had to read the states makes them again.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU8, Ordering::*};

use crate::state::Bits;

/// The bytes that share a summary.
pub const LINE: usize = 512;
/// A summary also describes this many bytes of the next line, so that it holds for all of an access
/// which starts in its own, even one of the widest vectors.
pub const OVERLAP: usize = 64;

/// A summary, with the states that it describes.
pub struct Line<'a> {
    pub summary: &'a AtomicU8,
    pub states: &'a UnsafeCell<[u8; LINE + OVERLAP]>,
}

/// It has not been forgotten, and the bits from [`LAUNCH_SHIFT`] up hold the lowest of its launch's number.
pub const IS_MADE: u8 = 1;
/// A load of some of the bytes may be a mistake. Memory without states has the summary zero, so it passes.
const CHECK_READS: u8 = 2;
/// A store to some of them may be a mistake, or change a state.
const CHECK_WRITES: u8 = 4;
const LAUNCH_SHIFT: u32 = 3;
pub const FORGOTTEN: u8 = CHECK_READS | CHECK_WRITES;

/// The flag of the summaries under which an access needs a check.
#[inline(always)]
pub fn flag_for(is_write: bool) -> u8 {
    if is_write { CHECK_WRITES } else { CHECK_READS }
}

impl Line<'_> {
    /// Whether an access that starts here needs no check.
    #[inline(always)]
    pub fn passes(&self, is_write: bool) -> bool {
        self.summary.load(Relaxed) & flag_for(is_write) == 0
    }

    /// Call this after the states have changed. It stores even to a summary that seems to be forgotten,
    /// since [`Self::summarise`] may be just about to set that.
    #[inline(always)]
    pub fn forget(&self) {
        self.summary.store(FORGOTTEN, Release);
    }

    /// Makes the summary anew, unless it passes such an access or has been made during this launch.
    #[inline(always)]
    pub fn summarise(self, is_write: bool, launch: usize, is_heap: bool) {
        let stamp = IS_MADE | (launch as u8) << LAUNCH_SHIFT;
        if self.summary.load(Relaxed) & !FORGOTTEN != stamp && !self.passes(is_write) {
            self.make(stamp, is_heap);
        }
    }

    #[inline(never)]
    fn make(self, stamp: u8, is_heap: bool) {
        let flags = self.flags(is_heap);
        self.summary.swap(stamp | flags, AcqRel);
        // Another thread may have changed the states meanwhile. If it has forgotten the summary before
        // the swap, its change is visible now. Otherwise it has yet to do so.
        if flags != FORGOTTEN && self.flags(is_heap) & !flags != 0 {
            self.forget();
        }
    }

    fn flags(&self, is_heap: bool) -> u8 {
        // SAFETY: threads share the states as they share the bytes that those describe.
        let states = unsafe { &*self.states.get() };
        let bits = Bits::of(states);
        let flag_unless_settled = |is_write: bool| {
            let is_settled = bits.are_settled_for(is_write) || bits.any == 0 && !is_heap;
            if is_settled { 0 } else { flag_for(is_write) }
        };
        flag_unless_settled(false) | flag_unless_settled(true)
    }
}
