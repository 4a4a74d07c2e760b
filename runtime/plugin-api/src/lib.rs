//! What the runtime asks of a device, and how a shared library offers it.
//!
//! A plugin implements [`Plugin`] and [`Device`] and calls [`export_plugin!`]. The runtime opens
//! it with [`LoadedPlugin::open`] and sees the same two traits. Between them lies the C table in
//! [`abi`]. Nothing here knows OpenMP's mapping rules.

pub mod abi;
mod address;
mod device;
mod error;
mod memory;
mod module;
mod plugin;

pub use abi::import::{LoadedPlugin, Location, OpenError, VIRTUAL_GPU};
pub use abi::{Reporter, Urgency};
pub use address::{DeviceAddr, HostAddr};
pub use device::{Device, Event, Interop, Note, Queue, taken};
pub use error::{Error, ErrorKind, Result};
pub use memory::{Allocation, MemoryKind, Order, Route, Rows, Transfer};
pub use module::{
    Convention, Fallback, Global, Image, IndirectCall, KernelId, Launch, LaunchSize, ModuleId,
};
pub use plugin::{Capabilities, DeviceInfo, Plugin, Requirements};
