//! Loads x86-64 device images into this process and runs their kernels.
//!
//! The device process and the plugin's in-process mode both use it. The system's dynamic loader only
//! maps an image, so that debuggers, unwinding and thread-local storage work. Binding its imports and
//! running its constructors is done here, where it can be done for each device apart.

mod builtins;
pub mod crash;
mod image;
mod inlining;
mod kernel;
mod libraries;
mod loader;
mod openmp;
mod reach;
mod stack;
mod teams;

pub(crate) use image::{ParsedImage, Symbol, SymbolKind};
pub use kernel::Kernel;
pub use libraries::Library;
pub(crate) use libraries::find_libraries;
pub(crate) use loader::shadow_memory_path;
pub use loader::{Load, Loaded, Loader, Reply, Request};
pub use openmp::OpenMpUse;
pub(crate) use reach::stays_within;
pub use teams::stop_if_libomp_lacks_threads;
