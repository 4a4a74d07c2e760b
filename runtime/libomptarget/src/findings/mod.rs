//! The program's mistakes: gathered while a construct or routine runs, and reported on its return.
//!
//! Waiting until then lets a sighting name the construct and its variables, while a call in which
//! nothing was seen pays for one load.

pub(crate) mod checker;
mod context;
mod ending;
mod explain;
pub(crate) mod witness;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use context::Scene;
pub(crate) use ending::{count_kernel, exit_at_once, remember_files, uncount_kernel};
use simrun_core::{Cause, Error};
use simrun_findings::{Kind, Sighting, Sink, Trace, Urgency};
use simrun_plugin_api::ErrorKind;
use simrun_sys::lock;

use crate::report;

pub(crate) const SINK: Sink = Sink(receive);

/// Sightings that wait, each with the thread that made it.
static WAITING: Mutex<Vec<(libc::pthread_t, Sighting)>> = Mutex::new(Vec::new());
static ANY_WAITING: AtomicBool = AtomicBool::new(false);

/// Held by the thread that is reporting, so that no other ends the program in the middle of that.
static REPORTING: Mutex<()> = Mutex::new(());
/// Whether a kernel's crash has been seen. The later failures of its device are no news.
static HAS_CRASHED: AtomicBool = AtomicBool::new(false);

/// When a kernel crashes, every thread that uses its device fails, and only one of them learns why.
/// The others give it this long to say so before they end the program.
const TIME_TO_EXPLAIN: Duration = Duration::from_millis(500);

/// What is known about the cause of an error.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Explanation {
    None,
    /// It is a mistake that the user has said to pass over.
    Suppressed,
    /// A finding has said all that there is to say.
    Finding,
}

pub(crate) fn has_crashed() -> bool {
    HAS_CRASHED.load(Ordering::Relaxed)
}

/// Whether no thread is in the middle of a finding. Never waits.
pub(crate) fn is_at_rest() -> bool {
    WAITING.try_lock().is_ok() && REPORTING.try_lock().is_ok() && explain::is_at_rest()
}

/// Gives a forked child a clean record.
pub(crate) fn start_afresh() {
    ending::forget_kernels();
    if let Ok(mut waiting) = WAITING.try_lock() {
        waiting.clear();
    }
}

/// Reports what other threads have seen and will not get to report, and completes the report.
pub(crate) fn before_stop() {
    if !crate::instance::is_torn() {
        let waiting = std::mem::take(&mut *lock(&WAITING));
        waiting.into_iter().for_each(|(_, sighting)| _ = explain::report(sighting));
        explain::wait_until_at_rest();
        ending::write_ending(Vec::new());
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

unsafe extern "C" fn receive(json: *const u8, len: usize, urgency: Urgency) {
    report::guarded(|| {
        // SAFETY: a sink is given this many bytes.
        let json = unsafe { std::slice::from_raw_parts(json, len) };
        let Ok(mut sighting) = serde_json::from_slice(json) else { return };
        if urgency == Urgency::Note {
            return note(sighting);
        }
        context::name_variable(&mut sighting, None);
        if explain::report(sighting) && urgency == Urgency::End {
            report::end_after_crash();
        }
    });
}

fn note(sighting: Sighting) {
    let mut waiting = lock(&WAITING);
    waiting.push((this_thread(), sighting));
    ANY_WAITING.store(true, Ordering::Release);
}

/// Reports what this thread has seen during a call that is about to return, perhaps with an `error`.
#[inline]
pub(crate) fn settle(scene: Option<&Scene<'_>>, error: Option<&Error>) -> Explanation {
    if error.is_none() && !ANY_WAITING.load(Ordering::Acquire) {
        return Explanation::None;
    }
    let cause = report_waiting(scene, error);
    let may_be_crash = |error: &Error| {
        error.is_virtual_device_failure()
            && matches!(error.kind(), Some(ErrorKind::Lost | ErrorKind::KernelFault))
    };
    if cause == Explanation::None && error.is_some_and(may_be_crash) {
        std::thread::sleep(TIME_TO_EXPLAIN);
        drop(lock(&REPORTING));
    }
    cause
}

#[cold]
fn report_waiting(scene: Option<&Scene<'_>>, error: Option<&Error>) -> Explanation {
    let _reporting = lock(&REPORTING);
    if let Some(cause @ Cause::InvalidFree(address)) = error.map(Error::cause) {
        let sighting = Sighting::new(Kind::InvalidFree, cause.to_string());
        note(Sighting { address: Some(address.0), fails_operation: true, ..sighting });
    }
    let mut waiting = lock(&WAITING);
    let mut ours: Vec<_> = waiting.extract_if(.., |(thread, _)| *thread == this_thread()).collect();
    ANY_WAITING.store(!waiting.is_empty(), Ordering::Release);
    drop(waiting);
    // The checker says more of an overrun than its damage does.
    ours.sort_by_key(|(_, sighting)| (sighting.is_aftermath, sighting.variable.is_none()));
    let mut cause = Explanation::None;
    for (_, mut sighting) in ours {
        sighting.callers = Trace::of_caller();
        context::name_variable(&mut sighting, scene);
        if let Some(scene) = scene {
            scene.describe(&mut sighting);
        }
        let fails_operation = sighting.fails_operation;
        let is_finding = explain::report(sighting);
        if fails_operation {
            cause =
                cause.max(if is_finding { Explanation::Finding } else { Explanation::Suppressed });
            let is_crash = error.and_then(Error::kind) == Some(ErrorKind::KernelFault);
            HAS_CRASHED.fetch_or(is_crash, Ordering::Relaxed);
        }
    }
    cause
}
