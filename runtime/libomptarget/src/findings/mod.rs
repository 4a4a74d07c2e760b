//! The program's mistakes: gathered while a construct or routine runs, and reported on its return.
//!
//! Waiting until then lets a raw finding name the construct and its variables, while a call in which
//! nothing was seen pays for one load.

pub(crate) mod checker;
mod context;
mod ending;
mod explain;
mod pointers;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use context::RunningConstruct;
pub(crate) use ending::{count_kernel, exit_at_once, remember_files, uncount_kernel};
use simrun_core::{Cause, Error};
use simrun_events::findings::{Kind, RawFinding, Stack};
use simrun_plugin_api::abi::Receiver;
use simrun_plugin_api::{ErrorKind, HostAddr, Reporter, Urgency};
use simrun_sys::lock;

use crate::report;

/// Takes the findings of every plugin, and the checker's.
pub(crate) const REPORTER: Reporter = Reporter::to::<Findings>();

/// Lets the virtual GPU's driver report the mistakes of a program that has another offload runtime.
#[unsafe(no_mangle)]
extern "C" fn simrun_reporter() -> Reporter {
    REPORTER
}

/// The raw findings that have yet to be reported, each with the thread that made it.
static WAITING: Mutex<Vec<(libc::pthread_t, RawFinding)>> = Mutex::new(Vec::new());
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
pub(crate) fn reset_in_child() {
    ending::forget_kernels();
    if let Ok(mut waiting) = WAITING.try_lock() {
        waiting.clear();
    }
}

/// Reports what other threads have seen and will not get to report, and completes the report.
pub(crate) fn before_stop() {
    if !crate::instance::was_forked_mid_call() {
        let waiting = std::mem::take(&mut *lock(&WAITING));
        waiting.into_iter().for_each(|(_, raw)| _ = explain::report(raw));
        explain::wait_until_at_rest();
        ending::write_ending(Vec::new());
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

struct Findings;

impl Receiver for Findings {
    fn receive(urgency: Urgency, kind: &str, message: &str, details: &str) {
        report::guarded(|| {
            let mut raw = RawFinding::received(kind, message, details);
            // After these the construct goes on, and may remove the mapping before it returns.
            let goes_on = matches!(raw.kind, Kind::Race | Kind::UninitializedRead);
            if urgency != Urgency::OnReturn || goes_on {
                context::name_variable(&mut raw, None);
            }
            if urgency == Urgency::OnReturn {
                return note(raw);
            }
            if explain::report(raw) && urgency == Urgency::Fatal {
                report::end_after_crash();
            }
        });
    }
}

fn note(raw: RawFinding) {
    let mut waiting = lock(&WAITING);
    waiting.push((this_thread(), raw));
    ANY_WAITING.store(true, Ordering::Release);
}

/// Reports what this thread has seen during a call that is about to return, perhaps with an `error`.
#[inline]
pub(crate) fn report_pending(
    construct: Option<&RunningConstruct<'_>>,
    error: Option<&Error>,
) -> Explanation {
    if error.is_none() && !ANY_WAITING.load(Ordering::Acquire) {
        return Explanation::None;
    }
    let cause = report_waiting(construct, error);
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
fn report_waiting(construct: Option<&RunningConstruct<'_>>, error: Option<&Error>) -> Explanation {
    let _reporting = lock(&REPORTING);
    error.and_then(|error| finding_for(error.cause())).into_iter().for_each(note);
    let mut waiting = lock(&WAITING);
    let mut ours: Vec<_> = waiting.extract_if(.., |(thread, _)| *thread == this_thread()).collect();
    ANY_WAITING.store(!waiting.is_empty(), Ordering::Release);
    drop(waiting);
    // The checker says more of a mistake than the crash or the damage that it leads to.
    ours.sort_by_key(|(_, raw)| {
        (raw.is_damaged_canary, raw.fails_operation, raw.variable.is_none())
    });
    let is_explained: Vec<_> =
        ours.iter().map(|(_, raw)| ours.iter().any(|(_, other)| explains(other, raw))).collect();
    let mut cause = Explanation::None;
    for ((_, mut raw), _) in ours.into_iter().zip(is_explained).filter(|it| !it.1) {
        raw.callers = Stack::of_caller();
        context::name_variable(&mut raw, construct);
        if let Some(construct) = construct {
            construct.describe(&mut raw);
        }
        let fails_operation = raw.fails_operation;
        let is_finding = explain::report(raw);
        if fails_operation {
            cause =
                cause.max(if is_finding { Explanation::Finding } else { Explanation::Suppressed });
            let is_crash = error.and_then(Error::kind) == Some(ErrorKind::KernelFault);
            HAS_CRASHED.fetch_or(is_crash, Ordering::Relaxed);
        }
    }
    cause
}

/// Whether `better` says more about the mistake behind an undefined `read` of the same kernel.
fn explains(better: &RawFinding, read: &RawFinding) -> bool {
    let is_same_data = better.allocation.is_some() && better.allocation == read.allocation
        || better.variable.is_some() && better.variable == read.variable;
    let has_come_too_early =
        is_same_data && better.kernel_race.is_some_and(|it| !it.may_be_atomic_read);
    // The virtual GPU finds undefined reads by itself too, but only the checker knows their causes.
    let is_found_twice = (better.kind, better.source_stack.first())
        == (read.kind, read.source_stack.first())
        && better.cause.is_some()
        && read.cause.is_none();
    read.kind == Kind::UninitializedRead && (has_come_too_early || is_found_twice)
}

/// The finding for an error of the core's that is a mistake of the program's with its memory.
fn finding_for(cause: &Cause) -> Option<RawFinding> {
    let new =
        |kind| RawFinding { fails_operation: true, ..RawFinding::new(kind, cause.to_string()) };
    match *cause {
        Cause::InvalidFree(address) => {
            Some(RawFinding { address: Some(address.0), ..new(Kind::InvalidFree) })
        }
        Cause::PastArray { device, len, .. } => {
            let allocation = Some(device.0..device.0 + len);
            Some(RawFinding { allocation, is_item_too_long: true, ..new(Kind::OutOfBounds) })
        }
        _ => None,
    }
}

/// In a checked run, has the source of a target region searched for a result that it leaves in a scalar
/// which it got by value. That is done once for each region.
#[inline]
pub(crate) fn check_scalars(construct: &RunningConstruct<'_>) {
    static CHECKED: Mutex<BTreeSet<HostAddr>> = Mutex::new(BTreeSet::new());
    if checker::is_checked_run()
        && construct.region.is_some_and(|it| lock(&CHECKED).insert(it))
        && let implicit_scalars = construct.implicit_scalars()
        && !implicit_scalars.is_empty()
    {
        let mut raw = RawFinding { callers: Stack::of_caller(), ..RawFinding::default() };
        construct.describe(&mut raw);
        explain::suspect(RawFinding { implicit_scalars, ..raw });
    }
}
