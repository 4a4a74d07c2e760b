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

/// A load of any of the bytes is no mistake.
const MAY_READ: u8 = 1;
/// A store to any of them is no mistake, and changes no state.
const MAY_WRITE: u8 = 2;
/// It has not been forgotten, and the bits above hold the lowest of its launch's number.
pub const IS_MADE: u8 = 4;
const LAUNCH_SHIFT: u32 = 3;

/// The flag of the summaries under which an access needs no check.
#[inline(always)]
pub fn flag_for(is_write: bool) -> u8 {
    if is_write { MAY_WRITE } else { MAY_READ }
}

impl Line<'_> {
    /// Whether an access that starts here and needs this flag needs no check.
    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.summary.load(Relaxed) & flag != 0
    }

    /// Call this after the states have changed. It stores even to a summary that seems to be forgotten,
    /// since [`Self::summarise`] may be just about to set that.
    #[inline(always)]
    pub fn forget(&self) {
        self.summary.store(0, Release);
    }

    /// Makes the summary anew, unless it has a flag or has been made during this launch.
    #[inline(always)]
    pub fn summarise(self, flag: u8, launch: usize, is_heap: bool) {
        let stamp = IS_MADE | (launch as u8) << LAUNCH_SHIFT;
        if self.summary.load(Relaxed) & !(MAY_READ | MAY_WRITE) != stamp && !self.has(flag) {
            self.make(stamp, is_heap);
        }
    }

    #[inline(never)]
    fn make(self, stamp: u8, is_heap: bool) {
        let flags = self.flags(is_heap);
        self.summary.swap(stamp | flags, AcqRel);
        // Another thread may have changed the states meanwhile. If it has forgotten the summary before
        // the swap, its change is visible now. Otherwise it has yet to do so.
        if flags != 0 && flags & !self.flags(is_heap) != 0 {
            self.forget();
        }
    }

    fn flags(&self, is_heap: bool) -> u8 {
        // SAFETY: threads share the states as they share the bytes that those describe.
        let states = unsafe { &*self.states.get() };
        let bits = Bits::of(states);
        let flag_if_settled = |is_write: bool| {
            let is_settled = bits.are_settled_for(is_write) || bits.any == 0 && !is_heap;
            if is_settled { flag_for(is_write) } else { 0 }
        };
        flag_if_settled(false) | flag_if_settled(true)
    }
}
