//! Takes the accesses of kernels on the virtual GPU, whose code has no hooks.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use simrun_check_engine::{Access, CallPath, DeviceChecker, FindingKey, Platform};
use simrun_events::checker::{GpuAccess, GpuChecker};
use simrun_events::findings::Stack;

use crate::instance::{ENGINE, Process, with_thread};
use crate::instructions::number_instruction;

#[unsafe(export_name = "simrun_gpu_checker")]
static CHECKER: GpuChecker = GpuChecker { number_instruction, begin_kernel, access, end_kernel };

extern "C" fn begin_kernel() -> *mut c_void {
    let checker = with_thread(|thread| {
        thread.has_launched_on_gpu = true;
        ENGINE.checker_for_kernel(&thread.state, VirtualGpu)
    });
    checker.flatten().map_or(null_mut(), |checker| Box::into_raw(Box::new(checker)).cast())
}

unsafe extern "C" fn access(kernel: *mut c_void, access: &GpuAccess) {
    let &GpuAccess { address, len, is_write, is_atomic, uses_poison, instruction } = access;
    // SAFETY: the driver passes what `begin_kernel` gave it.
    let checker = unsafe { &*kernel.cast::<DeviceChecker<VirtualGpu>>() };
    let access = Access { is_atomic, ..Access::new(address, len, is_write, instruction) };
    checker.access_in_bounds(access, uses_poison);
}

unsafe extern "C" fn end_kernel(kernel: *mut c_void) {
    // SAFETY: the driver passes what `begin_kernel` gave it, for the last time.
    drop(unsafe { Box::from_raw(kernel.cast::<DeviceChecker<VirtualGpu>>()) });
}

/// The virtual GPU, whose memory is not at its addresses and whose stacks are not the host's.
struct VirtualGpu;

impl Platform for VirtualGpu {
    fn bytes(&self, _: Range<usize>) -> &[u8] {
        &[]
    }

    fn try_read<'a>(&self, _: usize, _: &'a mut [u8]) -> Option<&'a [u8]> {
        None
    }

    fn call_path(&self, _: FindingKey, is_real: &mut dyn FnMut() -> bool) -> Option<CallPath> {
        is_real().then(CallPath::new)
    }

    fn unwind(&self, _: &mut Stack) {}

    fn kernel_thread_number(&self, next: impl FnOnce() -> usize) -> usize {
        Process.kernel_thread_number(next)
    }
}
