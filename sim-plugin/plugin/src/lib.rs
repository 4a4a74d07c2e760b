//! The virtual device: runs x86-64 images on copies of the program's data, by default in a process of
//! its own. `docs/virtual-device.md` describes its behaviour.

mod bytes;
mod device;
mod engine;
mod family;
mod fork;
mod heap;
mod in_program;
mod memory;
mod modules;
mod place;
mod plugin;
mod process;
mod signals;
mod witness;

use std::sync::{Mutex, MutexGuard, PoisonError};

use simrun_plugin_api::{Error, ErrorKind};

pub use plugin::new;

simrun_plugin_api::export_plugin!(plugin::from_environment());

/// Locks a mutex. A panic has been reported where it happened, and need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Describes a failure of the system as "cannot `action`: cause".
fn cannot(action: &str) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::new(ErrorKind::Failed, format!("cannot {action}: {cause}"))
}
