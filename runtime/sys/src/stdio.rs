//! The C library's standard output and error, which the program and its kernels print to.

use std::ffi::c_int;

use libc::FILE;

unsafe extern "C" {
    static mut stdout: *mut FILE;
    static mut stderr: *mut FILE;
    fn __fpending(stream: *mut FILE) -> usize;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
}

/// The present value of `stdout`. glibc never frees its standard streams, even when they are closed.
#[inline]
pub fn output() -> *mut FILE {
    // SAFETY: the variable is only read.
    unsafe { stdout }
}

/// The present value of `stderr`.
pub fn errors() -> *mut FILE {
    // SAFETY: the variable is only read.
    unsafe { stderr }
}

/// Writes out what standard output has buffered. It takes no lock if the buffer is empty.
#[inline]
pub fn flush_output() {
    // SAFETY: the stream is always valid.
    unsafe {
        if __fpending(output()) > 0 {
            libc::fflush(output());
        }
    }
}

/// Does the same unless another thread has locked the stream, so that a signal handler may call it.
pub fn try_flush_output() {
    // SAFETY: the stream is always valid, and is unlocked only if it was locked here.
    unsafe {
        if ftrylockfile(output()) == 0 {
            flush_output();
            funlockfile(output());
        }
    }
}
