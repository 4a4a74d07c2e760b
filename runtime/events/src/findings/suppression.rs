//! The file in which a user lists deliberate cases: one `KIND:PATTERN` a line.

use std::path::Path;

use super::{Finding, Kind};

/// The rules of one file.
#[derive(Debug, Default)]
pub struct Suppressions(Vec<(Option<Kind>, String)>);

impl Suppressions {
    /// Reads a file. An error names the file, and the line if it is about one.
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::from_text(path, &Self::read(path)?)
    }

    /// The text of a file.
    pub fn read(path: &Path) -> Result<String, String> {
        std::fs::read_to_string(path)
            .map_err(|cause| format!("cannot read the suppressions in {}: {cause}", path.display()))
    }

    /// The rules in the text of the file at `path`.
    pub fn from_text(path: &Path, text: &str) -> Result<Self, String> {
        Self::parse(text).map_err(|(line, cause)| format!("{}:{line}: {cause}", path.display()))
    }

    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let rule = |line: &str| {
            let parts = line.split_once(':').map(|(kind, pattern)| (kind.trim(), pattern.trim()));
            let (kind, pattern) = parts.filter(|(_, pattern)| !pattern.is_empty()).ok_or(
                "expected a kind, a colon and a file, line, function or variable, such as `stale-read:solver.c:40`",
            )?;
            Ok(((kind != "*").then(|| kind.parse()).transpose()?, pattern.to_owned()))
        };
        (text.lines().map(Self::rule_in).zip(1..))
            .filter(|(line, _)| !line.is_empty())
            .map(|(line, number)| rule(line).map_err(|cause| (number, cause)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// A line without its comment.
    pub fn rule_in(line: &str) -> &str {
        line.split('#').next().unwrap_or(line).trim_start_matches('\u{feff}').trim()
    }

    /// The rule for a kind and a name. The format has no escapes, so `*` stands in for each character
    /// that would start a comment, end the line or be trimmed.
    pub fn rule(kind: Kind, name: &str) -> String {
        let end = |is_spaced| if is_spaced { "*" } else { "" };
        let first = end(name.starts_with(char::is_whitespace));
        let last = end(name.ends_with(char::is_whitespace));
        let pattern = name.trim().replace(|letter: char| letter == '#' || letter.is_control(), "*");
        format!("{kind}:{first}{pattern}{last}")
    }

    /// Whether a rule names the finding's variable, or a file, line or function on its stack.
    pub fn cover(&self, finding: &Finding) -> bool {
        let mut names = Vec::new();
        let places = finding.stack.iter().map(|frame| (frame.file.as_deref(), frame.line));
        for (file, line) in places.chain([(finding.file.as_deref(), finding.line)]) {
            let Some(file) = file else { continue };
            // A rule may leave out any leading folders.
            for start in [0].into_iter().chain(file.match_indices('/').map(|(at, _)| at + 1)) {
                names.push(file[start..].to_owned());
                names.extend(line.map(|line| format!("{}:{line}", &file[start..])));
            }
        }
        let functions = finding.stack.iter().filter_map(|frame| frame.function.as_deref());
        for name in functions.chain(finding.variable.iter().filter_map(|it| it.name.as_deref())) {
            let bare = name.split(['(', '[']).next().unwrap_or(name);
            names.extend([name, bare].map(String::from));
        }
        (self.0.iter().filter(|(kind, _)| kind.is_none_or(|kind| kind == finding.kind)))
            .any(|(_, pattern)| pattern == "*" || names.iter().any(|name| matches(pattern, name)))
    }
}

/// Whether all of `text` fits a pattern in which `*` stands for anything.
fn matches(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    let rest = pieces.try_fold(rest, |rest, piece| rest.split_once(piece).map(|(_, rest)| rest));
    rest.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_anything() {
        assert!(matches("a*c*e", "abcde") && matches("*.c", "x.c") && matches("a*", "a"));
        assert!(!matches("a*a", "a") && !matches("a", "ab") && !matches("*.c", "x.cc"));
    }

    #[test]
    fn a_written_rule_matches_its_name_whatever_that_holds() {
        for name in ["a b/c#d.c:3", " a\nb*.c:3", "f(int*) ", "x:y.c:3"] {
            let rules = Suppressions::parse(&Suppressions::rule(Kind::Race, name)).unwrap();
            let [(Some(Kind::Race), pattern)] = &*rules.0 else { panic!("{rules:?}") };
            assert!(matches(pattern, name) && !matches(pattern, "other.c:3"), "{pattern}");
        }
    }

    #[test]
    fn a_file_from_windows_reads_alike_and_a_bad_line_is_numbered() {
        let rules = Suppressions::parse("\u{feff}# why\r\n\r\nrace : a.c:3 # ok\r\n*:f\r\n");
        assert_eq!(rules.unwrap().0, [(Some(Kind::Race), "a.c:3".into()), (None, "f".into())]);
        assert_eq!(Suppressions::parse("race:f\nstale:f").unwrap_err().0, 2);
        assert_eq!(Suppressions::parse("race:").unwrap_err().0, 1);
    }
}
