//! The virtual device: runs x86-64 images on copies of the program's data, by default in a process of
//! its own. `docs/virtual-device.md` describes its behaviour.

mod bytes;
mod device;
mod engine;
mod family;

mod findings;
mod heap;
mod in_program;
mod memory;
mod modules;
mod place;
mod plugin;
mod process;
mod signals;

use simrun_plugin_api::{Error, ErrorKind};
use simrun_sys::lock;

pub use plugin::new;

simrun_plugin_api::export_plugin!(plugin::from_environment());

/// Describes a failure of the system as "cannot `action`: cause".
fn cannot(action: &str) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::new(ErrorKind::Failed, format!("cannot {action}: {cause}"))
}
