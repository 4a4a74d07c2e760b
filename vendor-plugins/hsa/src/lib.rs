//! The plugin for AMD GPUs. It loads ROCm's HSA runtime (ROCr) when it is first asked for devices.
//!
//! The driver is wrapped in three layers: `raw` declares what is used of its C interface, `calls`
//! turns each function into one that returns a `Result`, and `owned` releases what those calls
//! create. `machine` finds the GPUs, and `context`, `stream` and `module` implement the traits of
//! `simrun-gpu`, which builds a device from them. `kernel` lays out arguments and dispatch packets,
//! which HSA leaves to its caller.

mod calls;
mod context;
mod kernel;
mod machine;
mod module;
mod owned;
mod plugin;
mod raw;
mod stream;

pub use plugin::HsaPlugin;

simrun_plugin_api::export_plugin!(HsaPlugin::default());
