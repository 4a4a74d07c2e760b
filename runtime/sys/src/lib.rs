//! What Simrun needs of Linux and glibc.
//!
//! This code runs inside users' programs, so it has to keep working after a `fork`, during `exit`,
//! under tight resource limits, and once the program has cleared its environment.

pub mod allocator;
pub mod dynamic;
pub mod environment;
pub mod fork;
pub mod fortran;
pub mod gpu;
pub mod intercept;
pub mod libgomp;
pub mod libomp;
pub mod limits;
pub mod loaded;
mod mapping;
pub mod process;
pub mod scheduler;
pub mod signal;
pub mod stack;
pub mod stdio;
pub mod sync;
pub mod thread;

use std::fmt::Display;
use std::fs::File;
use std::io::{Cursor, Write};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

pub use mapping::{
    Access, FIRST_FREE_DESCRIPTOR, HUGE_PAGE, Mapping, PAGE, Protection, memory_file,
};

pub use sync::{lock, read, unpoisoned, write};

/// Writes `simrun: LEVEL: MESSAGE` to stderr in one piece, so that threads' messages do not interleave.
/// It takes no lock, and allocates only for a line of over 512 bytes, so a signal handler may call it.
pub fn print(level: &str, message: impl Display) {
    // SAFETY: the descriptor is not closed here. `io::stderr` has a lock, which a fork leaves held.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let line = format_args!("simrun: {level}: {message}\n");
    let mut buffer = Cursor::new([0; 512]);
    // With stderr closed there is nobody to tell.
    let _ = match buffer.write_fmt(line) {
        Ok(()) => stderr.write_all(&buffer.get_ref()[..buffer.position() as usize]),
        Err(_) => stderr.write_all(line.to_string().as_bytes()),
    };
}
