//! Choosing operations and events by their size and names.

use serde::{Deserialize, Serialize};
use simrun_image::KernelName;

use super::Subject;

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
        wanted == function || function.starts_with("_Z") && function.contains(&identifier)
    };
    name == symbol || KernelName::parse(symbol).is_some_and(is_its_function)
}

fn names_variable(name: &str, item: &str) -> bool {
    let squeezed = |text: &str| text.replace(' ', "");
    let item = squeezed(item);
    item.strip_prefix(&squeezed(name)).is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
}

fn names_image(name: &str, path: &str) -> bool {
    let rest = path.rsplit('/').next().and_then(|file| file.strip_prefix(name));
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
