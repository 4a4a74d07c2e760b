//! The output that the runtimes of flang and gfortran hold back.

use std::sync::mpsc;
use std::time::Duration;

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
    flush_gfortran();
}

/// gfortran locks a unit for the length of an output statement, and the thread that has failed may be
/// in one. So another thread does the flushing, and is not awaited for long.
fn flush_gfortran() {
    // SAFETY: this is gfortran's `FLUSH` subroutine, which flushes all units if it is given none.
    let flush =
        unsafe { Handle::GLOBAL.bind::<extern "C" fn(Option<&i32>)>(c"_gfortran_flush_i4") };
    let (Some(flush), (done, wait)) = (flush, mpsc::channel::<()>()) else { return };
    _ = simrun_sys::thread::spawn(c"simrun-flush", move || {
        flush(None);
        drop(done);
    });
    _ = wait.recv_timeout(Duration::from_secs(1));
}
