//! An allocator that keeps a few large blocks for the next construct.
//!
//! A construct with thousands of items builds several large vectors, and drops them when it ends. glibc
//! then gives their pages back to the system, and the next construct takes a page fault for each.
//! The blocks that are kept here need no lock, so they survive a `fork` at any moment.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The sizes that are kept. Each is rounded up to a power of two, and those are the size classes.
const SMALLEST: usize = 64 << 10;
const LARGEST: usize = 4 << 20;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
/// The most blocks of one class that are kept. All classes together thus hold under 32 MiB.
const KEPT: usize = 4;
/// The alignment of every block from `malloc`.
const ALIGN: usize = 16;

/// The system's allocator, with some freed blocks kept back from it.
pub struct Recycling([[AtomicPtr<u8>; KEPT]; CLASSES]);

impl Recycling {
    /// One that has no blocks yet.
    pub const fn empty() -> Self {
        Self([const { [const { AtomicPtr::new(null_mut()) }; KEPT] }; CLASSES])
    }

    /// What to ask of the system for a request, and the places for spare blocks of that size.
    #[inline]
    fn class_of(&self, layout: Layout) -> (Layout, &[AtomicPtr<u8>]) {
        if !(SMALLEST..=LARGEST).contains(&layout.size()) || layout.align() > ALIGN {
            return (layout, &[]);
        }
        let size = layout.size().next_power_of_two();
        let rounded = Layout::from_size_align(size, layout.align()).unwrap_or(layout);
        (rounded, &self.0[(size / SMALLEST).ilog2() as usize])
    }
}

#[inline]
fn take(spares: &[AtomicPtr<u8>]) -> Option<*mut u8> {
    spares.iter().map(|spare| spare.swap(null_mut(), Ordering::Acquire)).find(|it| !it.is_null())
}

// Inlined into every caller, these would add a sixth to the code of the shared library.
//
// SAFETY: a spare block has one owner at a time, and has the rounded size of every request in its class.
// The system's blocks of these sizes come from `malloc`, so any of them suits any alignment up to `ALIGN`.
unsafe impl GlobalAlloc for Recycling {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (rounded, spares) = self.class_of(layout);
        // SAFETY: the caller's promise.
        take(spares).unwrap_or_else(|| unsafe { System.alloc(rounded) })
    }

    #[inline(never)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let (rounded, spares) = self.class_of(layout);
        // SAFETY: the caller's promise, and a spare block is large enough.
        unsafe {
            let spare = take(spares).inspect(|block| block.write_bytes(0, layout.size()));
            spare.unwrap_or_else(|| System.alloc_zeroed(rounded))
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (rounded, spares) = self.class_of(layout);
        let keeps = |spare: &AtomicPtr<u8>| {
            spare.compare_exchange(null_mut(), block, Ordering::Release, Ordering::Relaxed).is_ok()
        };
        if !spares.iter().any(keeps) {
            // SAFETY: the block has this size, and the caller has given it up.
            unsafe { System.dealloc(block, rounded) }
        }
    }

    /// Without a spare block the system resizes the old one, so a table that only ever grows leaves no
    /// blocks behind.
    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the new size is valid, and that the block has the old one.
        unsafe {
            let (rounded, spares) =
                self.class_of(Layout::from_size_align_unchecked(size, layout.align()));
            let Some(spare) = take(spares) else {
                return System.realloc(block, self.class_of(layout).0, rounded.size());
            };
            spare.copy_from_nonoverlapping(block, size.min(layout.size()));
            self.dealloc(block, layout);
            spare
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_block_serves_its_whole_class_with_the_contents_that_are_due() {
        let (allocator, bytes) = (Recycling::empty(), |len| Layout::array::<u8>(len).unwrap());
        let (least, most) = (SMALLEST + 1, 2 * SMALLEST);
        // SAFETY: each block is used within the size that it was last asked for with.
        unsafe {
            let first = allocator.alloc(bytes(least));
            first.write_bytes(1, least);
            allocator.dealloc(first, bytes(least));
            assert_eq!(allocator.alloc_zeroed(bytes(most)), first);
            assert!(std::slice::from_raw_parts(first, most).iter().all(|byte| *byte == 0));
            allocator.dealloc(first, bytes(most));

            let small = allocator.alloc(bytes(8));
            small.write_bytes(7, 8);
            assert_eq!(allocator.realloc(small, bytes(8), most), first);
            assert_eq!(first.cast::<[u8; 8]>().read(), [7; 8]);
            assert_ne!(allocator.alloc(bytes(most)), first);
        }
    }
}
