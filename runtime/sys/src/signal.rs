//! Handlers for the signals that code raises against itself.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP, siginfo_t, ucontext_t};

/// The signals that code raises against itself.
pub const CRASHES: [c_int; 6] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT];

/// A signal handler.
pub type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The present action for a signal.
pub fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: this only asks, and all zeros is a valid action.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}

/// Installs `handler`, to run on the signal stack. The signal mask and `SA_NODEFER` stay as they are.
///
/// # Safety
/// The handler must be fit to run as one.
pub unsafe fn catch(signal: c_int, handler: Handler) {
    let mut action = action(signal);
    action.sa_sigaction = handler as usize;
    action.sa_flags = action.sa_flags & libc::SA_NODEFER | libc::SA_SIGINFO | libc::SA_ONSTACK;
    // SAFETY: the caller's promise.
    unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
}

/// Stops the calling thread in the debugger that it runs under, if there is one.
pub fn break_in_debugger() {
    if crate::process::tracer().is_some() {
        let before = action(libc::SIGTRAP);
        // SAFETY: a tracer sees even a signal that is ignored, and one that passes it on then does no
        // harm. The earlier action is put back as it was.
        unsafe {
            libc::signal(libc::SIGTRAP, libc::SIG_IGN);
            libc::raise(libc::SIGTRAP);
            libc::sigaction(libc::SIGTRAP, &before, std::ptr::null_mut());
        }
    }
}

/// Runs `work`, and then puts back the handlers that [`CRASHES`] had. A library that is loaded or started
/// may install handlers of its own, as UCX does to print a backtrace, and those would hide a finding.
pub fn keeping_handlers<T>(work: impl FnOnce() -> T) -> T {
    let before = CRASHES.map(action);
    let outcome = work();
    for (signal, before) in CRASHES.into_iter().zip(before) {
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&before.sa_sigaction) {
            // SAFETY: this handler was installed in just this way a moment ago.
            unsafe { libc::sigaction(signal, &before, std::ptr::null_mut()) };
        }
    }
    outcome
}

/// What a thread was doing when it raised a signal.
#[derive(Clone, Copy, Debug)]
pub struct Interrupted {
    /// The instruction that raised it.
    pub instruction: usize,
    /// The top of the thread's stack.
    pub stack_pointer: usize,
    /// The address that the instruction could not reach, if that was the cause.
    pub address: Option<usize>,
    /// Whether it tried to write there.
    pub is_write: bool,
}

impl Interrupted {
    /// Reads a handler's arguments.
    pub fn new(info: &siginfo_t, context: &ucontext_t) -> Self {
        const WRITE: usize = 2;
        let [instruction, stack_pointer, error] = [libc::REG_RIP, libc::REG_RSP, libc::REG_ERR]
            .map(|register| context.uc_mcontext.gregs[register as usize] as usize);
        let has_address = [libc::SIGSEGV, libc::SIGBUS].contains(&info.si_signo)
            && (1..libc::SI_KERNEL).contains(&info.si_code);
        // SAFETY: the field is a plain word, whatever the signal.
        let address = has_address.then(|| unsafe { info.si_addr() }.addr());
        Self { instruction, stack_pointer, address, is_write: error & WRITE != 0 }
    }
}

/// What the program had chosen for a signal, before a handler of ours was put in front of that.
#[derive(Default)]
pub struct ProgramsAction(OnceLock<libc::sigaction>);

impl ProgramsAction {
    /// The record for a signal that has not been caught yet.
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Puts `handler` in front of the program's choice, unless the program ignores the signal. Only
    /// the first call counts.
    ///
    /// # Safety
    /// The handler must be fit to run as one, and must end with [`Self::pass_on`].
    pub unsafe fn precede(&self, signal: c_int, handler: Handler) {
        let action = action(signal);
        if self.0.set(action).is_ok() && action.sa_sigaction != libc::SIG_IGN {
            // SAFETY: the caller's promise.
            unsafe { catch(signal, handler) };
        }
    }

    /// Does what the system would have done for the program's own choice.
    ///
    /// # Safety
    /// The arguments must be those that the system passed to the running handler.
    pub unsafe fn pass_on(&self, signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let Some(previous) = self.0.get() else { return };
        let is_default = previous.sa_sigaction == libc::SIG_DFL;
        // SAFETY: the caller's promise, and the program has installed that function as a handler.
        unsafe {
            if is_default || previous.sa_flags & libc::SA_RESETHAND != 0 {
                libc::signal(signal, libc::SIG_DFL);
            }
            if !is_default {
                // A handler that takes the signal alone ignores the other two registers.
                std::mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, context);
            } else if (*info).si_code <= 0 || signal == libc::SIGTRAP {
                // A fault needs no `raise`: its instruction runs again and faults again, which is
                // where a debugger should stop.
                libc::raise(signal);
            }
        }
    }
}
