//! Operations that go wrong on purpose.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use simrun_image::{KernelName, fortran_name, unqualified_fortran_name};

use super::{Op, Subject, is_default};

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

// Choosing operations and events by their size and names.

/// Conditions on a [`Subject`], all of which must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// The fewest bytes.
    pub min_size: Option<u64>,
    /// The most bytes.
    pub max_size: Option<u64>,
    /// The function that holds the region, `function_lLINE`, or the whole symbol.
    pub kernel: Option<String>,
    /// A list item, with or without its array section.
    pub variable: Option<String>,
    /// A file's name, with or without its extensions.
    pub image: Option<String>,
}

impl Filter {
    /// Whether the subject meets every condition.
    pub fn admits(&self, subject: &Subject<'_>) -> bool {
        (self.min_size.unwrap_or(0)..=self.max_size.unwrap_or(u64::MAX)).contains(&subject.size)
            && self.kernel.as_ref().is_none_or(|name| names_kernel(name, subject.kernel))
            && self.variable.as_ref().is_none_or(|name| names_variable(name, subject.variable))
            && self.image.as_ref().is_none_or(|name| names_image(name, subject.image))
    }
}

fn names_kernel(name: &str, symbol: &str) -> bool {
    let is_its_function = |KernelName { short, function, .. }| {
        let wanted = name.strip_suffix(&short[str::len(function)..]).unwrap_or(name);
        // In a mangled name, each identifier follows its length.
        let identifier = format!("{}{wanted}", wanted.len());
        let in_fortran = [fortran_name(function), unqualified_fortran_name(function)];
        wanted == function
            || function.starts_with("_Z") && function.contains(&identifier)
            || in_fortran.iter().flatten().any(|it| it.eq_ignore_ascii_case(wanted))
    };
    name == symbol || KernelName::parse(symbol).is_some_and(is_its_function)
}

fn names_variable(name: &str, item: &str) -> bool {
    let squeezed = |text: &str| text.replace(' ', "");
    let item = squeezed(item);
    item.strip_prefix(&squeezed(name)).is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
}

fn names_image(name: &str, path: &str) -> bool {
    let rest = simrun_events::file_name(path).strip_prefix(name);
    name == path || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_whole_names_only() {
        let kernel = "__omp_offloading_fd01_2a_init_all_l15";
        for (name, holds) in [
            ("init_all", true),
            ("init_all_l15", true),
            (kernel, true),
            ("init", false),
            ("init_all_l1", false),
        ] {
            assert_eq!(names_kernel(name, kernel), holds, "{name}");
        }
        for (name, holds) in [("saxpy", true), ("saxpy_l9", true), ("sax", false)] {
            assert_eq!(names_kernel(name, "__omp_offloading_1_2__Z5saxpyPf_l9"), holds, "{name}");
        }
        for (name, holds) in [("xs", true), ("xs[0 : n]", true), ("x", false), ("xs[0:m]", false)] {
            assert_eq!(names_variable(name, "xs[0:n]"), holds, "{name}");
        }
        for (name, holds) in [("libbase", true), ("libbase.so", true), ("lib", false), ("a", false)]
        {
            assert_eq!(names_image(name, "/a/libbase.so.1"), holds, "{name}");
        }
    }
}
