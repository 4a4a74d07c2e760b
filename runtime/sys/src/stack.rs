//! Walking the calling thread's stack. Nothing here allocates, so a signal handler may do it.

use std::ffi::{c_int, c_void};
use std::ops::ControlFlow;

use crate::loaded::{self, Object};

/// A function on the stack.
#[derive(Clone, Copy)]
pub struct Frame {
    /// Where it will go on.
    pub resumes_at: usize,
    /// Whether a signal interrupted it there. Otherwise that is the return address of a call.
    pub was_interrupted: bool,
    /// Its stack pointer. The return address of its call lies just below.
    pub stack_pointer: usize,
}

impl Frame {
    /// An address inside the instruction that it is at. A return address is already past its call.
    pub fn instruction(self) -> usize {
        self.resumes_at.wrapping_sub(usize::from(!self.was_interrupted))
    }
}

type Visitor<'a> = &'a mut dyn FnMut(Frame) -> ControlFlow<()>;

unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIPInfo(context: *mut c_void, is_exact: *mut c_int) -> usize;
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

/// Shows `visit` the frames of the calling thread, the innermost first.
#[inline(always)]
pub fn walk(mut visit: impl FnMut(Frame) -> ControlFlow<()>) {
    unsafe extern "C" fn step(context: *mut c_void, visitor: *mut c_void) -> c_int {
        let mut is_exact = 0;
        // SAFETY: the context is the unwinder's, and the visitor is that below.
        unsafe {
            let resumes_at = _Unwind_GetIPInfo(context, &mut is_exact);
            let frame = Frame {
                resumes_at,
                was_interrupted: is_exact != 0,
                stack_pointer: _Unwind_GetCFA(context),
            };
            (resumes_at == 0 || (*visitor.cast::<Visitor<'_>>())(frame).is_break()).into()
        }
    }
    let mut visitor: Visitor<'_> = &mut visit;
    // SAFETY: `step` takes this visitor, which outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut visitor).cast()) };
}

/// The innermost return address on the calling thread's stack that lies outside `library`, and the
/// object that holds it. For the library that this runs in, that is the code that called it.
pub fn first_outside(library: Object) -> Option<(usize, Object)> {
    let mut found = None;
    walk(|frame| {
        found = Some(frame.resumes_at).filter(|address| !library.holds(*address));
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    Some((found?, loaded::containing(found?)?))
}
