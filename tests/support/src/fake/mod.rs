//! A device that can fail or block at any call, and a runtime on it. The core's tests, models,
//! properties and fuzz targets run on these.

mod harness;
mod machine;
mod plugin;

pub use harness::*;
pub use machine::Machine;
pub use plugin::{FakePlugin, UNWRITTEN};
