//! The plugin for NVIDIA GPUs. It opens the driver's library at run time, so building needs no SDK.
//!
//! The driver is wrapped in three layers: `raw` declares what is used of its C interface, `calls`
//! turns each function into one that returns a `Result`, and `owned` releases what those calls
//! create. `machine` finds the GPUs, and `context`, `stream` and `module` implement the traits of
//! `simrun-gpu`, which builds a device from them.
//!
//! The library holds the plugin twice: as `cuda` it drives NVIDIA's driver, and as `sim-gpu` the
//! driver of Simrun's virtual GPU.

mod calls;
mod context;
mod machine;
mod module;
mod owned;
mod plugin;
mod raw;
mod stream;

pub use plugin::CudaPlugin;

simrun_plugin_api::export_plugin!(CudaPlugin::default());
simrun_plugin_api::export_plugin!(fn simrun_virtual_gpu_table = CudaPlugin::virtual_gpus());
