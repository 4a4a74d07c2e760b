//! One virtual device.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::is_default;

/// One device. The default is instant, and can do everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceConfig {
    /// Its memory in bytes, at most [`MAX_MEMORY`](super::MAX_MEMORY). The default is as much as
    /// the machine has.
    pub memory: Option<u64>,
    /// How long its start takes.
    #[serde(skip_serializing_if = "is_default")]
    pub startup: Duration,
    /// The way from the host to it.
    #[serde(skip_serializing_if = "is_default")]
    pub to_device: Link,
    /// The way from it to the host.
    #[serde(skip_serializing_if = "is_default")]
    pub from_device: Link,
    /// The way from it to another device.
    #[serde(skip_serializing_if = "is_default")]
    pub to_peer: Link,
    /// What it cannot do.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks: Vec<Feature>,
}

/// The speed of copies in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Link {
    /// Bytes in a second. Without it, size costs no time.
    pub bandwidth: Option<NonZeroU64>,
    /// What each copy takes, whatever its size.
    pub latency: Duration,
}

/// Something that not every device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    /// Copies to and from other devices that do not pass through the host.
    PeerAccess,
    /// Starting under `requires unified_shared_memory`.
    UnifiedMemory,
    /// Loading images that have no entries.
    EmptyImages,
    /// Filling memory in one operation.
    Fill,
}

impl DeviceConfig {
    /// A device with this many bytes of memory.
    pub fn with_memory(bytes: u64) -> Self {
        Self { memory: Some(bytes), ..Self::default() }
    }

    /// Whether it differs from the default in its memory at most.
    pub fn is_plain(&self) -> bool {
        *self == Self { memory: self.memory, ..Self::default() }
    }

    /// Whether it can do this.
    pub fn has(&self, feature: Feature) -> bool {
        !self.lacks.contains(&feature)
    }
}

impl Link {
    /// How long a copy of `len` bytes takes.
    pub fn time(self, len: u64) -> Duration {
        let nanos = |rate: NonZeroU64| {
            u64::try_from(u128::from(len) * 1_000_000_000 / u128::from(rate.get()))
        };
        let flow = self.bandwidth.map_or(0, |rate| nanos(rate).unwrap_or(u64::MAX));
        self.latency.saturating_add(Duration::from_nanos(flow))
    }
}
