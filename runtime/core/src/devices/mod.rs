//! The devices: which exist, their numbers, and their start.

mod active;
mod slot;
mod table;

pub(crate) use active::{Active, Batch};
pub(crate) use slot::Slot;
pub(crate) use table::DeviceTable;
pub use table::PluginSlot;
