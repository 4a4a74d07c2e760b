//! The report, and what happens at exit: the status of a program with findings, and the list of its
//! mappings.

use std::ffi::{OsString, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use simrun_events::findings::{
    EXIT_STATUS, LeftMapping, REPORT_VARIABLE, Report, SUPPRESS_VARIABLE,
};
use simrun_events::tally::{self, Count};

use super::context;
use crate::{instance, report};

/// The process that has a finding. A child that it forks starts with a clean record.
static FAULTY: AtomicU32 = AtomicU32::new(0);
/// The kernels that this process has yet to add to the report, if there is one.
static KERNELS: AtomicU64 = AtomicU64::new(0);

static REPORT: LazyLock<Option<PathBuf>> = LazyLock::new(|| path_in(REPORT_VARIABLE));
static SUPPRESSIONS: LazyLock<Option<PathBuf>> = LazyLock::new(|| path_in(SUPPRESS_VARIABLE));

fn path_in(variable: &str) -> Option<PathBuf> {
    std::path::absolute(simrun_sys::environment::at_start(variable)?).ok()
}

/// Resolves the user's files now, before the program can change its directory.
pub(crate) fn remember_files() {
    LazyLock::force(&REPORT);
    LazyLock::force(&SUPPRESSIONS);
}

pub(super) fn suppressions() -> Option<OsString> {
    SUPPRESSIONS.clone().map(Into::into)
}

#[inline]
pub(crate) fn count_kernel() {
    tally::count(Count::Kernels);
    REPORT.iter().for_each(|_| _ = KERNELS.fetch_add(1, Relaxed));
}

pub(crate) fn uncount_kernel() {
    tally::uncount(Count::Kernels);
    _ = KERNELS.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
}

pub(super) fn forget_kernels() {
    KERNELS.store(0, Relaxed);
}

pub(super) fn add_to_report(add: impl FnOnce(&mut Report)) {
    let Some(path) = &*REPORT else { return };
    let change = |old: std::io::Result<Report>| {
        let mut report = old?;
        add(&mut report);
        Ok(report)
    };
    if let Err(cause) = Report::update(path, change) {
        tally::count(Count::LostRecords);
        report::warn(format_args!("cannot write the report {}: {cause}", path.display()));
    }
}

/// Adds this process's kernels to the report, with the mappings that it leaves.
pub(super) fn write_ending(mappings: Vec<LeftMapping>) {
    add_to_report(|report| {
        report.kernels += KERNELS.swap(0, Relaxed);
        report.mappings_at_exit.extend(mappings);
    });
}

fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(), _: *mut c_void, owner: *mut c_void) -> c_int;
    }
    // SAFETY: this library is never unloaded.
    unsafe { __cxa_atexit(handler, null_mut(), null_mut()) };
}

fn is_faulty() -> bool {
    FAULTY.load(Relaxed) == std::process::id()
}

pub(super) fn mark_faulty() {
    unsafe extern "C" {
        fn __cxa_at_quick_exit(handler: extern "C" fn(), owner: *mut c_void) -> c_int;
    }
    extern "C" fn change_status() {
        if is_faulty() {
            // SAFETY: glibc lets a handler call `exit`, and goes on with the other handlers.
            unsafe { libc::exit(EXIT_STATUS) }
        }
    }
    extern "C" fn change_quick_status() {
        unsafe extern "C" {
            fn quick_exit(status: c_int) -> !;
        }
        if is_faulty() {
            // SAFETY: the same holds for `quick_exit`.
            unsafe { quick_exit(EXIT_STATUS) }
        }
    }
    if FAULTY.swap(std::process::id(), Relaxed) != std::process::id() {
        // A forked child may only be repeating what its parent had reported.
        tally::count(Count::Findings);
        at_exit(change_status);
        // SAFETY: this library is never unloaded.
        unsafe { __cxa_at_quick_exit(change_quick_status, null_mut()) };
    }
}

/// Ends the process without its exit handlers: with `status`, unless it has had a finding.
pub(crate) fn exit_at_once(status: c_int) -> ! {
    loop {
        // SAFETY: ending the process has no preconditions.
        unsafe {
            libc::syscall(libc::SYS_exit_group, if is_faulty() { EXIT_STATUS } else { status })
        };
    }
}

/// Stands in front of the C library's, so that a finding also fails a program that is run directly
/// and skips its exit handlers.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    exit_at_once(status)
}

/// Likewise.
#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) -> ! {
    exit_at_once(status)
}

/// Runs among the libraries' destructors, some of which may still unmap data. A handler that is
/// registered now runs after them all.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn register() {
        if REPORT.is_some() {
            at_exit(list_mappings);
        }
    }
    register
};

extern "C" fn list_mappings() {
    let Some(runtime) = instance::existing() else { return };
    report::guarded(|| {
        let (pid, mut left) = (std::process::id(), Vec::new());
        for device in 0..runtime.known_device_count() as u32 {
            runtime.visit_mappings(device.into(), |mapping| {
                if mapping.count.is_some() {
                    left.push(LeftMapping {
                        pid,
                        device,
                        variable: context::variable_of(&mapping),
                    });
                }
            });
        }
        write_ending(left);
    });
}
