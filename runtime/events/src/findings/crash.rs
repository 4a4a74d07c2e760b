//! Reporting a finding from the signal handler of a thread that has crashed.

use std::sync::{Mutex, mpsc};

use simrun_plugin_api::{Reporter, Urgency};
use simrun_sys::lock;

use super::{RawFinding, Stack};

/// Room for a stack trace, which is too large for a signal stack. Its lock also lets only one
/// thread report when a whole team crashes.
static TRACE: Mutex<Stack> = Mutex::new(Stack::EMPTY);

/// Ends the program with a finding, unless that is suppressed or there is no reporter.
/// `record_stack` adds the crashed thread's frames.
#[inline(never)]
pub fn report_crash(
    reporter: Option<Reporter>,
    record_stack: impl FnOnce(&mut Stack),
    raw: impl FnOnce() -> RawFinding + Send + 'static,
) {
    let mut trace = lock(&TRACE);
    simrun_sys::stdio::try_flush_output();
    record_stack(&mut trace);
    let stack = trace.frames();
    trace.clear();
    // Reporting needs more stack than a signal handler may have, so another thread does it.
    let (done, wait) = mpsc::channel::<()>();
    let _ = simrun_sys::thread::spawn(c"simrun-report", move || {
        RawFinding { stack, fails_operation: true, ..raw() }
            .send_or_print(reporter, Urgency::Fatal);
        drop(done);
    });
    let _ = wait.recv();
}
