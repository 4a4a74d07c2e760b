//! Operations that go wrong on purpose.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Filter, Op, is_default};

/// How long a hang lasts unless its fault says otherwise.
pub const DEFAULT_HANG: Duration = Duration::from_secs(5);

/// An operation that goes wrong on purpose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// The position of the device in [`Config::devices`](super::Config). Without it, every device.
    pub device: Option<u32>,
    /// The MPI rank of the process, where one without a rank counts as 0. Without it, every process.
    #[serde(skip_serializing_if = "is_default")]
    pub rank: Option<u32>,
    /// The operation.
    pub op: Op,
    /// Which calls of it count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub filter: Filter,
    /// Which of those are struck.
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: When,
    /// What happens to them.
    pub effect: Effect,
    /// Whether a scenario holds even if the fault never fires.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
}

/// Which calls a [`Fault`] strikes. Each device counts its own, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    /// All.
    #[default]
    Always,
    /// This one.
    Nth(u64),
    /// This one and all after it.
    FromNth(u64),
    /// Each with this chance, as the seed decides.
    Probability(f64),
}

/// What a [`Fault`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// The operation fails.
    Fail,
    /// The operation takes this much longer.
    Delay(Duration),
    /// The operation never returns, and the program is ended after this long.
    Hang(Duration),
    /// One byte of a copy or fill is inverted, or an image is cut short.
    Corrupt,
    /// The operation fails, as does every later one on its device.
    LoseDevice,
}

impl Fault {
    /// A fault that strikes every call of an operation, on every device.
    pub fn new(op: Op, effect: Effect) -> Self {
        let (filter, when) = Default::default();
        Self { device: None, rank: None, op, filter, when, effect, optional: false }
    }
}
