//! The settings of virtual devices and faults, and the environment variable that carries them to a program.

mod fault;
mod recording;

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use simrun_events::{Action, Op, Step, StepKind, Subject};

pub use self::fault::{DEFAULT_HANG, Effect, Fault, Filter, When};
pub use self::recording::{MAX_RECORDING_SIZE, Recording, RecordingError};

/// The environment variable that holds a [`Config`] as JSON.
pub const VARIABLE: &str = "SIMRUN_SIM";

/// The number of devices when nothing else is asked for.
pub const DEFAULT_DEVICES: usize = 4;

/// The most devices that a [`Config`] may have.
pub const MAX_DEVICES: usize = 64;

/// The most faults that a [`Config`] may have. Linux limits the length of a variable.
pub const MAX_FAULTS: usize = 256;

/// The most memory that one device may have, in bytes: 256 GiB.
pub const MAX_MEMORY: u64 = 256 << 30;

/// The most multiprocessors that a virtual GPU may have.
pub const MAX_MULTIPROCESSORS: u32 = 1024;

/// The virtual devices of one program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where kernels run.
    pub isolation: Isolation,
    /// One entry for each device. There may be none.
    pub devices: Vec<DeviceConfig>,
    /// What goes wrong on purpose. Faults on the same operation take effect in this order.
    pub faults: Vec<Fault>,
    /// Decides every random choice.
    #[serde(skip_serializing_if = "is_default")]
    pub seed: u64,
    /// Whether slow operations only add up their time, and do not sleep.
    #[serde(skip_serializing_if = "is_default")]
    pub sleepless: bool,
    /// How threads take turns.
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Schedule,
    /// Whether every operation becomes a [`Called`](simrun_events::Event::Called) event.
    #[serde(skip_serializing_if = "is_default")]
    pub census: bool,
    /// Whether MPI may be given device addresses.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_aware_mpi: bool,
}

/// Where kernels run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "format", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    /// In a process for each device, which cannot reach the program's memory.
    #[default]
    Process,
    /// In the program's process, on separate copies of the data.
    None,
}

/// How threads take turns at the devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    /// They do not: each goes on as soon as it can.
    #[default]
    Free,
    /// One at a time, after pauses that the seed chooses.
    Varied,
    /// Likewise, in the order of the [`Recording`] at this path.
    Replay(String),
}

/// Why a [`Config`] cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// It is not JSON, or has an unknown key or a bad value.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// It has this many devices.
    #[error("{0} devices are more than the limit of {MAX_DEVICES}")]
    TooManyDevices(usize),
    /// It has this many faults.
    #[error("{0} faults are more than the limit of {MAX_FAULTS}")]
    TooManyFaults(usize),
    /// A device is too large.
    #[error("device {device} has {memory} bytes of memory, more than the limit of 256 GiB")]
    TooMuchMemory {
        /// Its position.
        device: usize,
        /// Its size in bytes.
        memory: u64,
    },
    /// The device at this position has no multiprocessors, or too many.
    #[error("device {0} must have from 1 to {MAX_MULTIPROCESSORS} multiprocessors")]
    Multiprocessors(usize),
    /// A fault names a device that does not exist.
    #[error("a fault names device {device}, but the number of devices is {count}")]
    NoSuchDevice {
        /// The position that the fault gives.
        device: u32,
        /// The number of devices.
        count: usize,
    },
}

impl Default for Config {
    fn default() -> Self {
        Self {
            isolation: Isolation::default(),
            devices: vec![DeviceConfig::default(); DEFAULT_DEVICES],
            faults: Vec::new(),
            seed: 0,
            sleepless: false,
            schedule: Schedule::Free,
            census: false,
            gpu_aware_mpi: false,
        }
    }
}

impl Config {
    /// The settings in [`VARIABLE`], or the default if it is unset or empty.
    pub fn from_env() -> Result<Self, ConfigError> {
        match std::env::var_os(VARIABLE) {
            Some(json) if !json.is_empty() => Self::from_json(&json.to_string_lossy()),
            _ => Ok(Self::default()),
        }
    }

    /// Reads and checks a value of [`VARIABLE`].
    pub fn from_json(json: &str) -> Result<Self, ConfigError> {
        let config: Self = serde_json::from_str(json)?;
        config.check()?;
        Ok(config)
    }

    /// The value of [`VARIABLE`] for these settings.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("every field has a JSON form")
    }

    /// Checks the limits, and that faults name devices that exist.
    pub fn check(&self) -> Result<(), ConfigError> {
        let count = self.devices.len();
        if count > MAX_DEVICES {
            return Err(ConfigError::TooManyDevices(count));
        }
        if self.faults.len() > MAX_FAULTS {
            return Err(ConfigError::TooManyFaults(self.faults.len()));
        }
        for (device, settings) in self.devices.iter().enumerate() {
            if let Some(memory) = settings.memory.filter(|memory| *memory > MAX_MEMORY) {
                return Err(ConfigError::TooMuchMemory { device, memory });
            }
            if settings.multiprocessors.is_some_and(|it| !(1..=MAX_MULTIPROCESSORS).contains(&it)) {
                return Err(ConfigError::Multiprocessors(device));
            }
        }
        let mut named = self.faults.iter().filter_map(|fault| fault.device);
        match named.find(|device| *device as usize >= count) {
            Some(device) => Err(ConfigError::NoSuchDevice { device, count }),
            None => Ok(()),
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

// One virtual device.

/// One device. The default is instant, and can do everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceConfig {
    /// Its memory in bytes, at most [`MAX_MEMORY`](super::MAX_MEMORY). The default is as much as
    /// the machine has.
    pub memory: Option<u64>,
    /// How many multiprocessors it has as a virtual GPU, from 1 to [`MAX_MULTIPROCESSORS`]. That
    /// decides how many teams can run at once.
    #[serde(skip_serializing_if = "is_default")]
    pub multiprocessors: Option<u32>,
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

    /// Its memory in bytes, chosen or not.
    pub fn memory_bytes(&self) -> u64 {
        self.memory.unwrap_or_else(|| simrun_sys::limits::machine_memory().min(MAX_MEMORY))
    }

    /// Whether it differs from the default in its size at most.
    pub fn is_plain(&self) -> bool {
        *self
            == Self {
                memory: self.memory,
                multiprocessors: self.multiprocessors,
                ..Self::default()
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_survive_the_variable() {
        let delay = Effect::Delay(std::time::Duration::from_millis(1500));
        let config = Config {
            isolation: Isolation::None,
            devices: vec![DeviceConfig::with_memory(1 << 20), DeviceConfig::default()],
            faults: vec![Fault {
                device: Some(1),
                when: When::Probability(0.1),
                ..Fault::new(Op::Init, delay)
            }],
            schedule: Schedule::Varied,
            ..Config::default()
        };
        assert_eq!(Config::from_json(&config.to_json()).unwrap(), config);
    }

    #[test]
    fn missing_keys_take_their_defaults() {
        assert_eq!(Config::from_json("{}").unwrap(), Config::default());
        assert_eq!(Config::from_json(r#"{"devices":[]}"#).unwrap().devices, []);
    }

    #[test]
    fn bad_settings_are_named() {
        let cause = |json: &str| Config::from_json(json).unwrap_err().to_string();
        assert!(cause(r#"{"isolaton":"none"}"#).contains("unknown field `isolaton`"));
        assert!(cause(r#"{"devices":[{"memory":999999999999}]}"#).contains("limit of 256 GiB"));
        assert!(cause(r#"{"devices":[{"multiprocessors":0}]}"#).contains("from 1 to 1024"));
        assert_eq!(
            cause(r#"{"faults":[{"device":4,"op":"init","effect":"fail"}]}"#),
            "a fault names device 4, but the number of devices is 4"
        );
        let devices = vec![DeviceConfig::default(); MAX_DEVICES + 1];
        let json = Config { devices, ..Config::default() }.to_json();
        assert_eq!(cause(&json), "65 devices are more than the limit of 64");
    }
}
