//! The compiler's notes on where constructs and variables come from, parsed only when shown.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// Where a construct is: `;file;function;line;column;;`. Empty or "unknown" without `-g`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site<'a>(#[serde(serialize_with = "as_bytes")] pub &'a [u8]);

/// A list item of a clause: `;expression;file;line;column;;`. Empty without `-g`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VariableName<'a>(#[serde(serialize_with = "as_bytes")] pub &'a [u8]);

/// The part of a path after its last slash.
pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// By default a slice is written one element at a time, which is much slower.
fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// What flang gives as any file, unless `simrun fc` has corrected that.
const NO_FILE: &str = "FIRModule";

/// Splits from the right, since the first field may hold semicolons of its own.
fn fields(text: &[u8]) -> Option<[Cow<'_, str>; 3]> {
    let inner = text.strip_prefix(b";")?.strip_suffix(b";;")?;
    let mut parts = inner.rsplitn(4, |&byte| byte == b';').skip(1).map(String::from_utf8_lossy);
    let (line, second, first) = (parts.next()?, parts.next()?, parts.next()?);
    (first != "unknown").then_some([first, second, line])
}

impl<'a> Site<'a> {
    /// The file and line, if the compiler recorded them.
    pub fn place(self) -> Option<(Cow<'a, str>, u32)> {
        let [file, _, line] = fields(self.0).filter(|[file, ..]| file != NO_FILE)?;
        Some((file, line.parse().ok()?))
    }

    /// `file:line in function`, if the compiler recorded them.
    pub fn describe(self) -> Option<String> {
        fields(self.0).map(|[file, function, line]| match &*file {
            NO_FILE => format!("line {line} in {function}"),
            _ => format!("{file}:{line} in {function}"),
        })
    }
}

impl<'a> VariableName<'a> {
    /// The item as the clause spells it, if the compiler recorded that.
    pub fn expression(self) -> Option<Cow<'a, str>> {
        // flang puts the file's absolute path first.
        let [first, second, _] = fields(self.0)?;
        Some(if first.starts_with('/') { second } else { first }).filter(|text| text != "unknown")
    }

    /// The line on which its variable, or its last member, is declared.
    pub fn declaration_line(self) -> Option<u32> {
        fields(self.0).and_then(|[.., line]| line.parse().ok())
    }

    /// The text that stands for a symbol of an image.
    pub fn text_for_symbol(symbol: &str) -> Vec<u8> {
        let name = simrun_image::unqualified_fortran_name(symbol).unwrap_or_else(|| symbol.into());
        format!(";{name};;0;0;;").into_bytes()
    }
}

impl fmt::Display for VariableName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.expression() {
            Some(expression) => write!(f, "`{expression}`"),
            None => f.write_str("a variable"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_keeps_a_semicolon_in_its_path() {
        assert_eq!(Site(b";a;b.c;main;7;1;;").describe().unwrap(), "a;b.c:7 in main");
    }

    #[test]
    fn flang_names_a_variable_after_its_file() {
        assert_eq!(VariableName(b";/src/a.f90;heat(1:n);6;18;;").to_string(), "`heat(1:n)`");
        assert_eq!(VariableName(&VariableName::text_for_symbol("_QMmEheat")).to_string(), "`heat`");
    }

    #[test]
    fn missing_debug_information_is_not_shown() {
        assert_eq!(Site(b";unknown;unknown;0;0;;").describe(), None);
        assert_eq!(Site(b";FIRModule;s;13;9;;").describe().unwrap(), "line 13 in s");
        assert_eq!(VariableName(b";/a.f90;unknown;9;1;;").to_string(), "a variable");
        assert_eq!(VariableName::default().to_string(), "a variable");
        assert_eq!(VariableName(b";p[0:4];a.c;6;18;;").to_string(), "`p[0:4]`");
    }
}
