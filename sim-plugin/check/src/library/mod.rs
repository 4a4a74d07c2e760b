//! The hooks on calls of uninstrumented libraries, which say what bytes each call reads and writes.

mod blas;
mod formats;
mod hook;
mod input_output;
mod mpi;
mod strings;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use hook::uses;
use simrun_sys::intercept;
use simrun_sys::loaded::{self, Object};

use crate::instance::{IS_IN_DEVICE_PROCESS, keeping_errno};
use crate::interposers::is_runtime;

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
            || object.is_named(&["libc.so", "ld-linux"])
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
        if library.is_named(&["libc.so", "libpthread.so", "libstdc++.so"]) {
            input_output::hook(name).or_else(|| strings::hook(name)).or_else(|| formats::hook(name))
        } else {
            blas::hook(name).filter(|_| !is_checked(&library))
        }
    };
    // SAFETY: each hook follows the standard prototype for its name, and the checker is never unloaded.
    unsafe { intercept::install(choose, hook_for) };
    mpi::attach();
}
