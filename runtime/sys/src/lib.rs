//! What Simrun needs of Linux and glibc.
//!
//! This code runs inside users' programs, so it has to keep working after a `fork`, during `exit`,
//! under tight resource limits, and once the program has cleared its environment.

pub mod environment;
pub mod fork;
pub mod limits;
mod mapping;
pub mod process;
pub mod scheduler;
pub mod stack;
pub mod thread;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use mapping::{Access, FIRST_FREE_DESCRIPTOR, Mapping, PAGE, memory_file};

/// Locks a mutex and ignores poisoning: a panic has been reported where it happened.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
