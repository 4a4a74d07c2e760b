//! The kinds of mistake.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A kind of mistake. Its name is part of the report's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A kernel, or the device's end of a copy, uses host memory.
    HostPointerOnDevice,
    /// The host uses device memory.
    DevicePointerOnHost,
    /// One device is given another's memory.
    WrongDevice,
    /// An access leaves its allocation or section.
    OutOfBounds,
    /// Device memory is used after it was unmapped or freed.
    UseAfterFree,
    /// An address is freed twice, or was never allocated.
    InvalidFree,
    /// Bytes are read that nothing has written.
    UninitializedRead,
    /// One side reads bytes that the other has since changed.
    StaleRead,
    /// Two accesses, one of them a write, use the same bytes and nothing orders them.
    Race,
    /// Any other crash of a kernel.
    #[default]
    DeviceFault,
}

impl Kind {
    /// The name of each kind, in the order of their declaration.
    pub const NAMES: [&str; 10] = [
        "host-pointer-on-device",
        "device-pointer-on-host",
        "wrong-device",
        "out-of-bounds",
        "use-after-free",
        "invalid-free",
        "uninitialized-read",
        "stale-read",
        "race",
        "device-fault",
    ];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        serde_json::from_value(name.into())
            .map_err(|_| format!("`{name}` is none of the kinds: {}", Self::NAMES.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_is_that_of_the_format() {
        for name in Kind::NAMES {
            assert_eq!(name.parse::<Kind>().unwrap().to_string(), name);
        }
    }
}
