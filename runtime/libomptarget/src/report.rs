//! Telling the user, and stopping the program.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};

use simrun_core::{Error, RoutineError, RoutineResult};
use simrun_events::findings::{EXIT_STATUS, UNTESTED_STATUS};
use simrun_events::tally::{self, Count};

use simrun_sys::print;

use crate::findings::{self, Explanation};
use crate::{fortran, ompt};

pub(crate) fn warn(message: impl Display) {
    print("warning", message);
}

/// Ends the program with an error. Its exit handlers do not run, since they may offload again.
pub(crate) fn stop(message: impl Display) -> ! {
    stop_with(Count::Stops, message)
}

/// Ends the program because Simrun cannot test it here, which is no fault of the program's.
pub(crate) fn stop_untested(message: impl Display) -> ! {
    stop_with(Count::DeviceFailures, message)
}

fn stop_with(reason: Count, message: impl Display) -> ! {
    let status = if matches!(reason, Count::DeviceFailures) { UNTESTED_STATUS } else { 1 };
    end_after(status, || {
        tally::count(reason);
        flush_all_streams();
        print("error", message);
    })
}

/// Ends the program for an error of the core's, which `cause` may already have explained.
pub(crate) fn stop_for(error: &Error, cause: Explanation, message: impl Display) -> ! {
    match cause {
        Explanation::Finding => {
            tally::count(Count::Stops);
            end_after(EXIT_STATUS, flush_all_streams)
        }
        Explanation::None if error.is_virtual_device_failure() && !findings::has_crashed() => {
            stop_untested(message)
        }
        Explanation::None | Explanation::Suppressed => stop(message),
    }
}

/// Ends it from beside a thread that has crashed, perhaps with a stream locked.
pub(crate) fn end_after_crash() -> ! {
    tally::count(Count::Stops);
    end_after(EXIT_STATUS, simrun_sys::stdio::try_flush_output)
}

fn flush_all_streams() {
    // SAFETY: a null stream means all streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

fn end_after(status: i32, last_words: impl FnOnce()) -> ! {
    // When many threads fail alike, the first speaks for them all. A forked child speaks anew.
    static ENDING: AtomicU32 = AtomicU32::new(0);
    while ENDING.swap(std::process::id(), Ordering::Relaxed) == std::process::id() {
        // SAFETY: it has no preconditions.
        unsafe { libc::pause() };
    }
    fortran::flush_output();
    last_words();
    findings::before_stop();
    simrun_sys::libomp::remove_marker_file();
    findings::exit_at_once(status)
}

/// Runs the body of a C entry point. No panic leaves it.
#[inline]
pub(crate) fn guarded<T>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        stop_with(Count::Panics, "the runtime panicked, which is a bug in Simrun")
    })
}

/// Runs a routine that can tell the program of its failure, by returning `failure`.
pub(crate) fn fallible<T>(routine: &str, failure: T, body: impl FnOnce() -> RoutineResult<T>) -> T {
    guarded(|| match with_findings(body) {
        (Ok(value), _) => value,
        (Err(RoutineError::Refused(_)), Explanation::Finding) => failure,
        (Err(RoutineError::Refused(error)), _) => {
            warn(format_args!("{routine}: {error}"));
            failure
        }
        (Err(RoutineError::Fatal(error)), cause) => {
            stop_for(&error, cause, format_args!("{routine}: {error}"))
        }
    })
}

/// Runs a routine whose failure the program could not notice, and so must not survive.
pub(crate) fn infallible<T>(routine: &str, body: impl FnOnce() -> RoutineResult<T>) -> T {
    guarded(|| match with_findings(body) {
        (Ok(value), _) => value,
        (Err(RoutineError::Refused(error) | RoutineError::Fatal(error)), cause) => {
            stop_for(&error, cause, format_args!("{routine}: {error}"))
        }
    })
}

/// A routine's outcome, and whether a finding has explained its error.
#[inline]
fn with_findings<T>(body: impl FnOnce() -> RoutineResult<T>) -> (RoutineResult<T>, Explanation) {
    let outcome = ompt::observed(false, body);
    let error =
        outcome.as_ref().err().map(|(RoutineError::Refused(it) | RoutineError::Fatal(it))| it);
    let cause = findings::report_pending(None, error);
    (outcome, cause)
}
