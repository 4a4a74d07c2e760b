//! What a hook says about a call of an uninstrumented library: which bytes it reads and writes.
//!
//! Each function takes the address that the program's call returns to. A hook reports what is read
//! before the library can change it, and what was written once it knows how much that was.

use simrun_events::checker::BufferUse;

use crate::instance::{ENGINE, keeping_errno, with_thread};

/// The library only passes these bytes on, so they may be undefined, but must not be stale.
pub fn copies(address: usize, len: usize, caller: usize) {
    uses(address, len, BufferUse::Copy, caller);
}

/// The library looks at the values of these elements, each of which has `element` bytes.
pub fn computes_with(address: usize, len: usize, element: usize, caller: usize) {
    uses(address, len, BufferUse::Compute { element: element.max(1) }, caller);
}

/// The library writes these bytes. That counts even where it brings the values that were there.
pub fn writes(address: usize, len: usize, caller: usize) {
    uses(address, len, BufferUse::Write, caller);
}

/// The library uses these bytes in any of those ways.
pub fn uses(address: usize, len: usize, how: BufferUse, caller: usize) {
    if ENGINE.watches(address, len) && !crate::allocator::is_running() {
        let bytes = address..address.saturating_add(len);
        keeping_errno(|| {
            with_thread(|it| ENGINE.library_access(&mut it.state, bytes, how, caller))
        });
    }
}
