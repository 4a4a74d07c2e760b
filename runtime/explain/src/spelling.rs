//! How advice spells clauses, directives and places.

use simrun_events::file_name;
use simrun_events::findings::SourcePlace;

use crate::source::is_fortran_file;

/// The language in which advice is spelt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    Fortran,
}

impl Language {
    pub fn of(file: Option<&String>) -> Self {
        if file.is_some_and(|file| is_fortran_file(file)) { Self::Fortran } else { Self::C }
    }

    pub fn subscript(self, index: &str) -> String {
        if self == Self::Fortran { format!("({index})") } else { format!("[{index}]") }
    }

    /// The list item for so many elements behind a pointer. Fortran's pointers know their own length.
    pub fn section(self, pointer: &str, len: &str) -> String {
        if self == Self::Fortran { pointer.into() } else { format!("{pointer}[0:{len}]") }
    }

    /// A directive whose words start with `omp` or `acc`.
    pub fn directive(self, words: &str) -> String {
        format!("{}{words}", if self == Self::Fortran { "!$" } else { "#pragma " })
    }
}

/// A place as a sentence names it, to a reader who is looking at a file.
pub fn line_of(place: &SourcePlace, file: Option<&String>) -> String {
    match file.is_some_and(|file| file_name(file) == file_name(&place.file)) {
        true => format!("line {}", place.line),
        false => format!("{}:{}", file_name(&place.file), place.line),
    }
}
