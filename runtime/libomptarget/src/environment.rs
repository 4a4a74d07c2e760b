//! Environment variables. A value that makes no sense gets a warning, and the default applies.

use crate::report;

pub(crate) const OFFLOAD_POLICY: &str = "OMP_TARGET_OFFLOAD";

fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let value = std::env::var_os(name)?;
    let text = value.to_string_lossy().trim().to_ascii_lowercase();
    if text.is_empty() {
        return None;
    }
    parse(&text).or_else(|| {
        report::warn(format_args!("ignoring {name}={value:?}: expected {expected}"));
        None
    })
}

/// A set of bits, where -1 means all. Zero if unset.
pub(crate) fn number(name: &str) -> u32 {
    let parse = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    parsed(name, "a number", parse).unwrap_or(0) as u32
}

pub(crate) fn switch(name: &str, default: bool) -> bool {
    let parse = |text: &str| match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    };
    parsed(name, "0 or 1", parse).unwrap_or(default)
}

/// For use before `main`, when asking libomp would start it.
pub(crate) fn offload_is_disabled() -> bool {
    offload_policy_at_start().as_deref() == Some("disabled")
}

/// `OMP_TARGET_OFFLOAD` as the program was started with it, in lower case.
pub(crate) fn offload_policy_at_start() -> Option<String> {
    let value = simrun_sys::environment::at_start(OFFLOAD_POLICY)?;
    Some(value.to_string_lossy().trim().to_ascii_lowercase())
}
