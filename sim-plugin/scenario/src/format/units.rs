//! Sizes, rates and times, with their units.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;

use crate::format::error::nearest;

const SIZE_UNITS: [&str; 9] = ["B", "KiB", "MiB", "GiB", "TiB", "KB", "MB", "GB", "TB"];
const TIME_UNITS: [&str; 6] = ["s", "ms", "us", "ns", "min", "h"];

/// Reads a length of time with its unit, such as `2s`, `1.5 min` or `10 µs`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // The Greek letter and the micro sign look the same. To the parser, `M` would be months.
    let plain =
        text.trim().to_lowercase().replace(['μ', 'µ'], "u").replace(char::is_whitespace, " ");
    humantime::parse_duration(&plain).map_err(|_| refusal(text, text, "time", &TIME_UNITS, "500ms"))
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    bytes(text).ok_or_else(|| refusal(text, text, "size", &SIZE_UNITS, "1.5 GiB"))
}

pub fn parse_rate(text: &str) -> Result<NonZeroU64, String> {
    let (size, time) = text.split_once('/').unwrap_or((text, "s"));
    let size = size.trim().trim_end_matches("ps");
    if size.ends_with("bit") || size.ends_with('b') && size.contains(['K', 'M', 'G', 'T']) {
        return Err(format!("{text:?} may mean bits: write bytes, such as \"12 GB/s\""));
    }
    let is_per_second = ["s", "sec", "second"].contains(&&*time.trim().to_lowercase());
    match bytes(size).filter(|_| is_per_second) {
        Some(rate) => NonZeroU64::new(rate).ok_or_else(|| "a bandwidth must be more than 0".into()),
        None => Err(refusal(text, size, "bandwidth", &SIZE_UNITS, "12 GB/s")),
    }
}

fn bytes(text: &str) -> Option<u64> {
    let lower = text.trim().to_lowercase().replace(char::is_whitespace, " ");
    let bytes = lower.strip_suffix("bytes").unwrap_or(&lower).trim_end();
    bytes.parse().map(|size: ByteSize| size.0).ok()
}

/// `amount` is the part of the text that ends in one of `units`.
fn refusal(text: &str, amount: &str, what: &str, units: &[&str], example: &str) -> String {
    let unit = amount.trim().trim_start_matches(|letter: char| !letter.is_alphabetic());
    let advice = match nearest(unit, units.iter().copied())
        .filter(|near| !near.eq_ignore_ascii_case(unit))
    {
        Some(near) => format!("the nearest unit is `{near}`"),
        None => format!("write a number and a unit, such as {example:?}"),
    };
    format!("{text:?} is not a {what}: {advice}")
}
