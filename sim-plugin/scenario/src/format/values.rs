//! Single values, in the ways that people spell them.

use std::num::NonZeroU64;
use std::ops::{Deref, Range};
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};

use super::Exit;

/// A number of bytes.
pub struct Size(pub u64);

/// A length of time.
pub struct Time(pub Duration);

/// A whole number from 0 up.
pub struct Count(pub u64);

/// An argument, a path or a variable's value.
pub struct Word(pub String);

/// One of an enum's words, in any case.
pub struct Choice<T>(pub T);

/// One text, or a list of them.
#[derive(Default)]
pub struct Texts(pub Vec<String>);

/// Bytes in a second.
pub struct Rate(pub NonZeroU64);

/// A probability.
pub struct Chance(pub f64);

/// True or false.
pub struct Switch(pub bool);

/// A value and its place in the file.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(transparent)]
pub struct At<T> {
    spanned: Spanned<T>,
}

impl<T> At<T> {
    pub fn span(&self) -> Range<usize> {
        self.spanned.span()
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.spanned.get_ref()
    }
}

/// Reads any TOML value and converts it. The parser adds the place to an error.
fn convert<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    convert: impl FnOnce(Value) -> Result<T, String>,
) -> Result<T, D::Error> {
    convert(Value::deserialize(deserializer)?).map_err(D::Error::custom)
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::Integer(bytes @ 0..) => Ok(Self(bytes.unsigned_abs())),
            Value::String(text) => parse_size(&text).map(Self),
            _ => Err("expected a size such as \"256 MiB\", or a whole number of bytes".into()),
        })
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::Integer(bytes) => parse_rate(&bytes.to_string()).map(Self),
            Value::String(text) => parse_rate(&text).map(Self),
            _ => Err("expected a bandwidth such as \"12 GB/s\"".into()),
        })
    }
}

impl<'de> Deserialize<'de> for Chance {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| {
            let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
            let (number, whole) =
                text.strip_suffix('%').map_or((&*text, 1.0), |part| (part, 100.0));
            let chance = number.trim().parse().ok().map(|number: f64| number / whole);
            (chance.filter(|chance| (0.0..=1.0).contains(chance)).map(Self))
                .ok_or_else(|| "expected a probability from 0 to 1, such as 0.1 or \"10%\"".into())
        })
    }
}

impl<'de> Deserialize<'de> for Switch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::Boolean(switch) => Ok(Self(switch)),
            Value::String(text) if let Ok(switch) = text.trim().to_lowercase().parse() => {
                Ok(Self(switch))
            }
            _ => Err("expected true or false".into()),
        })
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::String(text) => parse_duration(&text).map(Self),
            _ => Err("expected a time with its unit, such as \"500ms\" or \"2s\"".into()),
        })
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::Integer(count @ 0..) => Ok(Self(count.unsigned_abs())),
            Value::String(text) if let Ok(count) = text.trim().parse() => Ok(Self(count)),
            _ => Err("expected a whole number from 0 up".into()),
        })
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Choice<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let word =
            String::deserialize(deserializer)?.trim().to_lowercase().replace([' ', '-'], "_");
        T::deserialize(word.into_deserializer()).map(Self)
    }
}

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| match value {
            Value::String(text) if text.contains('\0') => {
                Err("a program cannot be given a NUL character".into())
            }
            Value::String(text) => Ok(Self(text)),
            Value::Integer(number) => Ok(Self(number.to_string())),
            Value::Boolean(switch) => Ok(Self(switch.to_string())),
            _ => Err("expected a text in quotes".into()),
        })
    }
}

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = |value| match value {
            Value::String(text) if text.is_empty() => Err("any output contains \"\"".to_owned()),
            Value::String(text) => Ok(text),
            _ => Err("expected a text in quotes, or a list of them".to_owned()),
        };
        convert(deserializer, |value| match value {
            Value::Array(list) => list.into_iter().map(text).collect::<Result<_, _>>().map(Self),
            single => text(single).map(|text| Self(vec![text])),
        })
    }
}

impl<'de> Deserialize<'de> for Exit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, |value| {
            let exit = match &value {
                Value::Integer(status) => u8::try_from(*status).ok().map(Self::Status),
                Value::String(word) => match word.trim().to_lowercase().as_str() {
                    "success" => Some(Self::Status(0)),
                    "failure" => Some(Self::Failure),
                    "crash" => Some(Self::Crash),
                    status => status.parse().ok().map(Self::Status),
                },
                _ => None,
            };
            exit.ok_or_else(|| {
                "expected \"success\", \"failure\", \"crash\" or a status from 0 to 255".into()
            })
        })
    }
}

/// The name that is most like a word, unless none is like it at all.
pub(crate) fn nearest<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(100).collect();
    let likeness = |name: &'a str| (strsim::jaro_winkler(&word, &name.to_lowercase()), name);
    let alike = names.map(likeness).filter(|(likeness, _)| *likeness > 0.7);
    alike.min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, name)| name)
}

// Sizes, rates and times, with their units.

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
