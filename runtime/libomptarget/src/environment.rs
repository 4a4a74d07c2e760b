//! The program's settings: environment variables, and what libomp has made of them. A value that makes
//! no sense gets a warning, and the default applies.

use std::sync::atomic::{AtomicU8, Ordering};

use simrun_core::Policy;
use simrun_sys::libomp::{self, Missing};

use crate::report;

const OFFLOAD_POLICY: &str = "OMP_TARGET_OFFLOAD";

/// LLVM's variables that the runtime or a GPU's plugin obeys, without their common prefix.
const OBEYED: [&str; 9] = [
    "AMDGPU_STREAM_BUSYWAIT",
    "DEBUG",
    "DEVICE_RTL_DEBUG",
    "HEAP_SIZE",
    "INFO",
    "LAZY_DEVICE_INIT",
    "MEMORY_MANAGER_THRESHOLD",
    "SHARED_MEMORY_SIZE",
    "STACK_SIZE",
];

/// Names the other `LIBOMPTARGET_` variables that are set, so that nobody believes that they apply. Of
/// the ranks of a job, only the first does so.
pub(crate) fn warn_of_ignored() {
    let is_ignored =
        |name: &String| name.strip_prefix("LIBOMPTARGET_").is_some_and(|it| !OBEYED.contains(&it));
    let set = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let mut ignored: Vec<_> =
        set.filter_map(|(name, _)| name.into_string().ok()).filter(is_ignored).collect();
    if ignored.is_empty() || simrun_events::rank().is_some_and(|rank| rank > 0) {
        return;
    }
    ignored.sort();
    let has_profile = ignored.iter().any(|name| name == "LIBOMPTARGET_PROFILE");
    let advice = if has_profile { "; for a trace, use `simrun exec --trace FILE`" } else { "" };
    report::warn(format_args!("this runtime ignores {}{advice}", ignored.join(", ")));
}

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
fn offload_policy_at_start() -> Option<String> {
    let value = simrun_sys::environment::at_start(OFFLOAD_POLICY)?;
    Some(value.to_string_lossy().trim().to_ascii_lowercase())
}

/// The answer of a function of libomp's that the program cannot do without.
#[inline]
pub(crate) fn needed<T>(answer: Result<T, Missing>) -> T {
    answer.unwrap_or_else(|missing| report::stop(missing))
}

/// `OMP_TARGET_OFFLOAD`, as libomp parsed it, or as it was before the program removed it.
pub(crate) fn policy() -> Policy {
    const DISABLED: u8 = 0;
    const MANDATORY: u8 = 2;
    const UNKNOWN: u8 = u8::MAX;
    static CACHED: AtomicU8 = AtomicU8::new(UNKNOWN);
    let mut value = CACHED.load(Ordering::Relaxed);
    if value == UNKNOWN {
        let parsed = needed(libomp::target_offload()) as u8;
        let is_removed = std::env::var_os(OFFLOAD_POLICY).is_none();
        value = match offload_policy_at_start().as_deref() {
            Some("mandatory") if is_removed => MANDATORY,
            Some("disabled") if is_removed => DISABLED,
            _ => parsed,
        };
        CACHED.store(value, Ordering::Relaxed);
    }
    match value {
        DISABLED => Policy::Disabled,
        MANDATORY => Policy::Mandatory,
        _ => Policy::Default,
    }
}

/// The device of a construct, for which the compiler passes -1 if there is no `device` clause.
#[inline]
pub(crate) fn device_or_default(number: i64) -> i64 {
    if number == -1 { needed(libomp::default_device()).into() } else { number }
}
