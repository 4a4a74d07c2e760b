//! The checker's engine, which turns events and accesses into findings. `docs/findings.md` is its manual.
//!
//! An [`Engine`] follows the program: it takes the runtime's events, the host's accesses and the
//! synchronisation of tasks and threads. A [`DeviceChecker`] takes the accesses of kernels, in whichever
//! process runs them. The two meet in a [`SharedMemory`]. They have no global state, and reach the
//! world only through the traits [`Platform`] and [`Program`].
//!
//! This is a crate of its own, and not a feature of `simrun-check`, because Cargo merges the features
//! of all packages in a build. Any user of the engine would then get the hooks' `malloc` as well.

mod allocations;
mod authors;
mod checksums;
mod clauses;
mod clock;
mod construct;
mod device;
mod engine;
mod events;
mod history;
mod host;
mod inline;
mod library;
mod mapping;
mod messages;
mod order;
mod platform;
mod runs;
mod shadow;
mod state;
mod summary;
mod table;
#[cfg(test)]
mod tests;

pub use device::{DeviceChecker, SharedMemory};
pub use engine::{Engine, Program, Thread};
pub use order::{Dependence, Id, SyncEvent, TaskStatus};
pub use platform::{Access, CallPath, FindingKey, Platform};
pub use shadow::{SpaceId, Storage};
