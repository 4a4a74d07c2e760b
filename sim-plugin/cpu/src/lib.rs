//! The virtual CPU device. It runs x86-64 images on copies of the program's data, by default in a
//! process of its own. `docs/virtual-device.md` describes its behaviour.
//!
//! The crate builds two files. The plugin, `libsimrun_plugin_sim.so`, is loaded into the program. The
//! executable `simrun-device` is the device process, and uses only the public modules.
//!
//! | Module | Subject | Runs in |
//! |---|---|---|
//! | `plugin` | The plugin interface, address checks and findings | The program |
//! | `heap` | Device memory, with guard pages and canaries | The program |
//! | `process` | Starting and ending a device process, and forwarding its output | The program |
//! | [`channel`] | Commands and answers in shared memory | Both |
//! | [`failure`] | Why a kernel or a device process has failed | Both |
//! | [`executor`] | Loading images, and running kernels and their teams | Wherever kernels run |

pub mod channel;
pub mod executor;
pub mod failure;
mod heap;
mod plugin;
mod process;

use simrun_plugin_api::{Error, ErrorKind};

pub use plugin::new;

simrun_plugin_api::export_plugin!(plugin::from_environment());

/// Describes a failure of the system as "cannot `action`: cause".
fn cannot(action: &str) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::new(ErrorKind::Failed, format!("cannot {action}: {cause}"))
}
