//! The kinds of mistake.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, EnumString, VariantNames};

/// A kind of mistake. Its name is part of the report's format, and SARIF files show its description.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumMessage,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", parse_err_ty = String, parse_err_fn = unknown)]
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
    /// A kernel uses an address that is not a multiple of the size of its access.
    MisalignedAccess,
    /// The threads of a kernel wait for each other, and none can go on.
    Deadlock,
}

impl Kind {
    /// The name of each kind, in the order of their declaration.
    pub const NAMES: &[&str] = Self::VARIANTS;
}

fn unknown(name: &str) -> String {
    format!("`{name}` is none of the kinds: {}", Kind::NAMES.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_is_that_of_the_format() {
        for &name in Kind::NAMES {
            let kind: Kind = name.parse().unwrap();
            assert_eq!(kind.to_string(), name);
            assert_eq!(serde_json::to_value(kind).unwrap(), name);
        }
    }
}
