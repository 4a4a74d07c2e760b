//! The output that flang's runtime holds back.

use simrun_sys::loaded::Handle;

/// What that runtime calls when it crashes. `simrun fc` makes programs export it.
const FLUSH: &std::ffi::CStr = c"_ZN7Fortran7runtime2io18FlushOutputOnCrashERKNS0_10TerminatorE";

/// Writes out a Fortran program's standard output and error, for a program that is about to stop.
pub(crate) fn flush_output() {
    // A `Terminator` is a place in the source, and zeros stand for none.
    type Flush = unsafe extern "C" fn(&[usize; 4]);
    // SAFETY: the name spells the function's type.
    unsafe {
        Handle::GLOBAL.bind::<Flush>(FLUSH).inspect(|flush| flush(&[0; 4]));
    }
}
