//! Loads x86-64 device images into this process and runs their kernels.
//!
//! The device process and the plugin's in-process mode both use it. The system's dynamic loader only
//! maps an image, so that debuggers, unwinding and thread-local storage work. Binding its imports and
//! running its constructors is done here, where it can be done for each device apart.

mod builtins;
mod checker;
pub mod crash;
mod flang;
mod image;
mod kernel;
mod libraries;
mod loader;
mod openmp;
mod program_openmp;
mod reach;
mod request;
mod stack;
mod teams;
mod thunks;

pub use checker::checker_board;
pub use image::{ParsedImage, Symbol, SymbolKind};
pub use kernel::{Kernel, OpenMpUse, flush_output};
pub use libraries::{Library, find_libraries};
pub use loader::Loader;
pub use program_openmp::{bound_processors, find_places};
pub use reach::stays_within;
pub use request::{Load, Loaded, Reply, Request};
pub use teams::stop_if_libomp_lacks_threads;
