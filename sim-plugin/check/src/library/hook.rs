//! What all hooks on libraries have in common.
//!
//! Each function that reports bytes takes the address that the program's call returns to. A hook reports
//! what is read before the library can change it, and what was written once it knows how much that was.

use simrun_events::checker::BufferUse;

use crate::instance::{ENGINE, is_in_allocator, keeping_errno, with_thread};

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
    if ENGINE.watches(address, len) && !is_in_allocator() {
        let bytes = address..address.saturating_add(len);
        keeping_errno(|| {
            with_thread(|it| ENGINE.library_access(&mut it.state, bytes, how, caller))
        });
    }
}

/// Whether any bytes at all are watched. If not, a hook need not work out its buffers.
pub fn is_watching() -> bool {
    ENGINE.watches(0, usize::MAX)
}

/// The name of a C function without the marks of its variants, and whether it is a fortified one.
pub fn plain_name(symbol: &str) -> (&str, bool) {
    let name = ["__isoc99_", "__isoc23_", "__"]
        .iter()
        .find_map(|it| symbol.strip_prefix(it))
        .unwrap_or(symbol);
    let (name, is_fortified) = name.strip_suffix("_chk").map_or((name, false), |name| (name, true));
    (name.strip_suffix("_unlocked").unwrap_or(name), is_fortified)
}
