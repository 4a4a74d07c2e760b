//! Findings as the workflow commands from which GitHub Actions makes annotations on source lines.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;

use simrun_events::findings::Finding;

use super::repository::Repository;
use crate::text::printable;

/// The annotations so far. Many runs of one command may have the same finding.
static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Whether this is a job on GitHub Actions. If another `simrun` runs this one, it is left to that one
/// to say which findings matter.
pub fn are_wanted() -> bool {
    std::env::var_os("GITHUB_ACTIONS").is_some_and(|value| value == "true")
        && std::env::var_os(simrun_events::tally::VARIABLE).is_none()
}

/// Prints an annotation for each finding, if they are wanted. The runner reads both streams, and
/// standard output may be the program's data.
pub fn print(findings: &[Finding]) {
    if findings.is_empty() || !are_wanted() {
        return;
    }
    let repository = Repository::of(findings);
    let mut printed = simrun_sys::lock(&PRINTED);
    let lines = findings.iter().map(|finding| annotation(finding, &repository));
    let new: String = lines.filter(|line| printed.insert(line.clone())).collect();
    if !new.is_empty() {
        // A command must start its line, and the program may not have finished its last one.
        _ = io::stderr().write_all(format!("\n{new}").as_bytes());
    }
}

fn annotation(finding: &Finding, repository: &Repository) -> String {
    let file = finding.file.as_ref().map(|file| repository.path_of(file).display().to_string());
    let properties = [
        ("file", file),
        ("line", finding.line.map(|line| line.to_string())),
        ("col", finding.column.map(|column| column.to_string())),
        ("title", Some(format!("Simrun: {}", finding.kind))),
    ];
    let properties: Vec<_> = (properties.into_iter())
        .filter_map(|(name, value)| Some(format!("{name}={}", escape_property(&value?))))
        .collect();
    format!("::error {}::{}\n", properties.join(","), escape(&super::summary(finding)))
}

/// Keeps a text on one line, so that no part of it can be taken for another command.
fn escape(text: &str) -> String {
    printable(text).replace('%', "%25").replace('\n', "%0A")
}

fn escape_property(text: &str) -> String {
    escape(text).replace(':', "%3A").replace(',', "%2C")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_ends_a_property_or_a_command() {
        assert_eq!(escape("5%0A\r\n::warning::x, y"), "5%250A%0A::warning::x, y");
        assert_eq!(escape_property("a,line=1::b\nc"), "a%2Cline=1%3A%3Ab%0Ac");
        assert!(!escape("a\rb").contains('\r'));
    }
}
