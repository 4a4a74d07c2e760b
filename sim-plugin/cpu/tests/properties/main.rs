//! The virtual device against models. See `docs/verification.md`.

mod allocator;
mod images;

use proptest::prelude::*;
use simrun_plugin_api::Plugin;
use simrun_scenario::config::{Config, DeviceConfig, Isolation};

const CAPACITY: usize = 8 << 20;

fn isolation() -> impl Strategy<Value = Isolation> {
    prop_oneof![Just(Isolation::Process), Just(Isolation::None)]
}

fn plugin(isolation: Isolation, devices: usize) -> impl Plugin {
    let device = DeviceConfig::with_memory(CAPACITY as u64);
    let config = Config { isolation, devices: vec![device; devices], ..Config::default() };
    simrun_plugin_sim::new(config, env!("CARGO_BIN_EXE_simrun-device").into())
}
