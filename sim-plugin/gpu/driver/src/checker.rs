//! Passes kernels' accesses to the checker, in a program whose host code was built with `--check`.
//!
//! The checker follows the host's accesses and the runtime's copies too, so it finds what a kernel
//! alone does not show: stale data, races with the host, and undefined data that is copied back.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use simrun_events::checker::{self, GPU_CHECKER_SYMBOL, GpuAccess, GpuChecker};
use simrun_gpu_engine::{AccessKind, GlobalAccess, Observer, SourceFrame};

use crate::findings::source_stack;

static CHECKER: OnceLock<&GpuChecker> = OnceLock::new();

/// Looks for the checker, which the library of a new image may have brought along.
pub fn connect() {
    // SAFETY: the symbol has this type.
    if let Some(checker) = unsafe { checker::export(GPU_CHECKER_SYMBOL) } {
        CHECKER.get_or_init(|| checker);
    }
}

pub fn is_connected() -> bool {
    CHECKER.get().is_some()
}

/// The observer for the kernel that the calling thread's construct is launching, if it needs one.
pub fn observer() -> Option<Arc<dyn Observer>> {
    let checker = *CHECKER.get()?;
    let kernel = (checker.begin_kernel)();
    (!kernel.is_null()).then(|| Arc::new(CheckedKernel { checker, kernel }) as _)
}

struct CheckedKernel {
    checker: &'static GpuChecker,
    kernel: *mut c_void,
}

// SAFETY: the checker lets any threads use a kernel's handle, and at the same time.
unsafe impl Send for CheckedKernel {}
// SAFETY: likewise.
unsafe impl Sync for CheckedKernel {}

impl Observer for CheckedKernel {
    fn number_instruction(&self, stack: &[SourceFrame]) -> usize {
        self.checker.number(&source_stack(stack))
    }

    fn access(&self, access: GlobalAccess) {
        let GlobalAccess { bytes, kind, is_atomic, uses_poison, instruction } = access;
        let (address, len) = (bytes.start, bytes.len());
        let send = |is_write| {
            let access = GpuAccess { address, len, is_write, is_atomic, uses_poison, instruction };
            // SAFETY: the handle lasts until this value is dropped.
            unsafe { (self.checker.access)(self.kernel, &access) };
        };
        if kind == AccessKind::Update {
            send(false);
        }
        send(kind != AccessKind::Read);
    }
}

impl Drop for CheckedKernel {
    fn drop(&mut self) {
        // SAFETY: the handle came from `begin_kernel`, and is not used again.
        unsafe { (self.checker.end_kernel)(self.kernel) };
    }
}
