//! The hooks on calls of uninstrumented libraries, which say what bytes each call reads and writes.
//!
//! Each function that reports bytes takes the address that the program's call returns to. A hook reports what is read
//! before the library can change it, and what was written once it knows how much that was.

mod blas;
mod formats;
mod input_output;
mod mpi;
mod strings;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use simrun_events::checker::BufferUse;
use simrun_sys::intercept;
use simrun_sys::loaded::{self, Object};

use crate::instance::{ENGINE, IS_IN_DEVICE_PROCESS, keeping_errno, with_thread};
use crate::interposers::is_runtime;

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

/// Whether any bytes at all are watched. If not, a hook need not work out its buffers.
fn is_watching() -> bool {
    ENGINE.watches(0, usize::MAX)
}

/// Each checked file calls this from a constructor, so it follows the loading of all checked code.
#[unsafe(no_mangle)]
extern "C" fn __tsan_init() {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let loads = loaded::load_count();
    if LOADS.swap(loads, Relaxed) != loads && !IS_IN_DEVICE_PROCESS.load(Relaxed) {
        keeping_errno(install_hooks);
    }
}

fn install_hooks() {
    let is_checked = |object: &Object| object.imports().any(|(name, _)| name == c"__tsan_init");
    let choose = |object: Object| {
        let is_left_alone = is_runtime(&object)
            || is_named(&object, &["libc.so", "ld-linux"])
            || mpi::is_part_of_mpi(&object);
        let is_checked = !is_left_alone && is_checked(&object);
        // Another library's strings are its own, but its input and output may be the program's arrays.
        (!is_left_alone).then_some(move |name: &str| {
            input_output::hook(name).is_some()
                || blas::hook(name).is_some()
                || is_checked && (strings::hook(name).is_some() || formats::hook(name).is_some())
        })
    };
    let hook_for = |name: &str, library: Object| {
        // Any other library may mean something else by one of the standard libraries' names.
        if is_named(&library, &["libc.so", "libpthread.so", "libstdc++.so"]) {
            input_output::hook(name).or_else(|| strings::hook(name)).or_else(|| formats::hook(name))
        } else {
            blas::hook(name).filter(|_| !is_checked(&library))
        }
    };
    // SAFETY: each hook follows the standard prototype for its name, and the checker is never unloaded.
    unsafe { intercept::install(choose, hook_for) };
    mpi::attach();
}

/// Whether the name of an object's file has one of these starts.
pub fn is_named(object: &Object, starts: &[&str]) -> bool {
    starts.iter().any(|start| object.file_name().starts_with(start.as_bytes()))
}

/// The name of a C function without the marks of its variants, and whether it is a fortified one.
fn plain_name(symbol: &str) -> (&str, bool) {
    let name = ["__isoc99_", "__isoc23_", "__"]
        .iter()
        .find_map(|it| symbol.strip_prefix(it))
        .unwrap_or(symbol);
    let (name, is_fortified) = name.strip_suffix("_chk").map_or((name, false), |name| (name, true));
    (name.strip_suffix("_unlocked").unwrap_or(name), is_fortified)
}
