//! A mistake in a program, from the moment that it is seen to the report.
//!
//! A plugin, the checker or the runtime makes a [`RawFinding`], whose stack is bare addresses. The
//! runtime hands it to `simrun-explain`, which makes it a [`Finding`] with source lines, prints it
//! and adds it to the [`Report`]. `docs/findings.md` is the manual.

pub mod address;
mod clauses;
mod crash;
mod kind;
mod raw;
mod report;
mod stack;
mod suppression;

pub use address::{AccessKind, AddressKind};
pub use clauses::{Coverage, HostPointer, ImplicitScalar, ListItem, MappingHistory, Within};
pub use crash::report_crash;
pub use kind::Kind;
pub use raw::{Frame, KernelRace, Other, RawFinding, Request, SourcePlace, Variable, Verdict};
pub use report::{Finding, Key, LeftMapping, Process, Report, SourceFrame};
pub use stack::Stack;
pub use suppression::Suppressions;

/// The exit status of a program that has a finding.
pub const EXIT_STATUS: i32 = 66;
/// The exit status of a run that could not test its program, as when a virtual device fails to start.
pub const UNTESTED_STATUS: i32 = 2;

/// The variable that names the file of the [`Report`].
pub const REPORT_VARIABLE: &str = "SIMRUN_REPORT";
/// The variable that names the file of the [`Suppressions`].
pub const SUPPRESS_VARIABLE: &str = "SIMRUN_SUPPRESS";
/// The variable that makes a process stop at its first finding.
pub const STOP_VARIABLE: &str = "SIMRUN_STOP_AT_FINDING";
/// The variable that turns on the virtual GPU's checks, for a program that was built without them.
pub const CHECK_VARIABLE: &str = "SIMRUN_CHECK";
/// The symbol by which an executable or a library turns them on, if its compiler cannot mark its image.
pub const CHECK_SYMBOL: &std::ffi::CStr = c"simrun_checks_kernels";
/// What fills new device memory: huge as a float, negative as an integer, and no address.
pub const POISON: u8 = 0xfb;

/// Whether [`STOP_VARIABLE`] is set.
pub fn stops_at_first() -> bool {
    simrun_sys::environment::at_start(STOP_VARIABLE).is_some_and(|value| value == "1")
}
