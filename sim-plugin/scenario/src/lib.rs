//! Scenario files, and the [settings](config) of devices and faults that they become.

pub mod config;
#[cfg(feature = "format")]
mod format;

#[cfg(feature = "format")]
pub use format::*;
