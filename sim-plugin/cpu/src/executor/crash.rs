//! Catches the signals of a crash, works out its cause, and ends the process after device code has failed.

use std::fmt;
use std::sync::OnceLock;

use libc::{siginfo_t, ucontext_t};
use simrun_events::findings::{Stack, UNTESTED_STATUS};
use simrun_sys::signal::Interrupted;
use simrun_sys::stdio::try_flush_output;

use super::stack::{self, Position};
use crate::failure::{AccessKind, Cause};

/// A signal, as its handler sees it.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// What it would mean in device code.
    pub cause: Cause,
    /// The instruction that raised it.
    pub instruction: usize,
    stack_pointer: usize,
    /// Whether the thread was running device code on the stack for that. Team threads have their own.
    pub on_kernel_stack: bool,
}

impl Fault {
    /// Reads a handler's arguments.
    pub fn new(info: &siginfo_t, context: &ucontext_t) -> Self {
        let Interrupted { instruction, stack_pointer, address, is_write } =
            Interrupted::new(info, context);
        let signal = info.si_signo;
        let access = |kind, address| Cause::Access { signal, kind, address };
        let cause = match address {
            None => Cause::Signal(signal),
            Some(address) if stack::position(address) == Position::Guard => {
                Cause::StackOverflow(stack::stack_bytes())
            }
            Some(address) if address == instruction => access(AccessKind::Jump, address),
            Some(address) if is_write => access(AccessKind::Write, address),
            Some(address) => access(AccessKind::Read, address),
        };
        let on_kernel_stack = stack::position(stack_pointer) != Position::Elsewhere;
        Self { cause, instruction, stack_pointer, on_kernel_stack }
    }
}

/// Records the calling thread's stack: from the instruction of `fault`, if it is handling one.
pub fn record_stack(fault: Option<&Fault>, trace: &mut Stack) {
    match fault {
        None => trace.unwind(None),
        // There is no code at the instruction to unwind from, but the call has just pushed its
        // return address.
        Some(&Fault {
            cause: Cause::Access { kind: AccessKind::Jump, .. }, stack_pointer, ..
        }) => {
            // SAFETY: the top of the thread's stack is readable.
            trace.push(unsafe { (stack_pointer as *const usize).read() }.wrapping_sub(1));
        }
        Some(fault) => trace.unwind_from(fault.instruction),
    }
}

static REPORTER: OnceLock<fn(Cause, Option<&Fault>)> = OnceLock::new();

/// Sets who is told when device code ends this process. Only the first call counts.
pub fn set_reporter(reporter: fn(Cause, Option<&Fault>)) {
    REPORTER.get_or_init(|| reporter);
}

/// Reports a cause and ends this process, without running exit handlers.
pub fn end(cause: Cause, fault: Option<&Fault>) -> ! {
    try_flush_output();
    if let Some(report) = REPORTER.get() {
        report(cause, fault);
    }
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Ends this process with an error that is no fault of the device code. A signal handler may call it.
pub(crate) fn stop(error: fmt::Arguments<'_>) -> ! {
    static IS_SAID: std::sync::Once = std::sync::Once::new();
    try_flush_output();
    IS_SAID.call_once(|| simrun_sys::print("error", error));
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(UNTESTED_STATUS) }
}
