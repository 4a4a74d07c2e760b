//! Real GPUs' sizes and peak speeds. `docs/scenarios.md` gives the sources.

use std::num::NonZeroU64;

use crate::config::{DeviceConfig, Link};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Profile {
    /// NVIDIA A100 SXM4, 40 GB.
    A100,
    /// NVIDIA H100 SXM5.
    H100,
    /// One die of an AMD MI250X, as in Frontier.
    Mi250x,
}

impl Profile {
    pub fn device(self) -> DeviceConfig {
        // GiB, multiprocessors or compute units, and GB/s each way.
        let (memory, multiprocessors, host, peer) = match self {
            Self::A100 => (40, 108, 32, 300),
            Self::H100 => (80, 132, 64, 450),
            Self::Mi250x => (64, 110, 36, 50),
        };
        let link = |rate: u64| Link {
            bandwidth: NonZeroU64::new(rate * 1_000_000_000),
            ..Link::default()
        };
        DeviceConfig {
            multiprocessors: Some(multiprocessors),
            to_device: link(host),
            from_device: link(host),
            to_peer: link(peer),
            ..DeviceConfig::with_memory(memory << 30)
        }
    }
}
