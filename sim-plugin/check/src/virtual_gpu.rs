//! Takes the accesses of kernels on the virtual GPU, whose code has no hooks and no addresses.
//!
//! The GPU's driver gives the source lines of each instruction instead, and gets a number that stands
//! for it wherever the engine expects a hook's caller.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;

use simrun_check_engine::{Access, CallPath, DeviceChecker, FindingKey, Platform};
use simrun_events::checker::{self, GpuAccess, GpuChecker};
use simrun_events::findings::{Frame, RawFinding, SourceFrame, Stack};
use simrun_sys::lock;

use crate::instance::{ENGINE, Process, with_thread};

#[unsafe(export_name = "simrun_gpu_checker")]
static CHECKER: GpuChecker = GpuChecker { number_instruction, begin_kernel, access, end_kernel };

/// The number of the first instruction, which is above every address of the program.
const FIRST_NUMBER: usize = 1 << 62;

/// The source lines of each instruction. A race may be found after its image has been unloaded.
static INSTRUCTIONS: Mutex<Vec<Vec<SourceFrame>>> = Mutex::new(Vec::new());

unsafe extern "C" fn number_instruction(bytes: *const u8, len: usize) -> usize {
    // SAFETY: the driver passes valid bytes.
    let stack = checker::decode(unsafe { std::slice::from_raw_parts(bytes, len) });
    let mut instructions = lock(&INSTRUCTIONS);
    instructions.push(stack.unwrap_or_default());
    // A frame has the address before its caller's, so the first caller is one above the first number.
    FIRST_NUMBER + instructions.len()
}

/// Replaces the numbers of the virtual GPU's instructions in a finding by their source lines.
pub fn add_source_lines(finding: &mut RawFinding) {
    let own = (&mut finding.stack, &mut finding.source_stack);
    let other = finding.other.as_mut().map(|it| (&mut it.stack, &mut it.source_stack));
    for (stack, source_stack) in other.into_iter().chain([own]) {
        let source = |frame: &Frame| {
            let index = frame.offset.checked_sub(FIRST_NUMBER)?;
            lock(&INSTRUCTIONS).get(index).cloned()
        };
        if let Some(source) = stack.first().and_then(source) {
            (*stack, *source_stack) = (Vec::new(), source);
        }
    }
}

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
