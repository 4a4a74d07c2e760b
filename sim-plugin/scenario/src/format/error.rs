//! What is wrong with a scenario file, and where.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::format::values::{At, nearest};

/// A cause, and the bytes of the file that it is about.
#[derive(Debug)]
pub(crate) struct Mistake {
    cause: String,
    span: Option<Range<usize>>,
    /// The valid name that is nearest to the one given.
    nearest: Option<String>,
}

impl Mistake {
    pub fn at<T>(value: &At<T>, cause: impl Into<String>) -> Self {
        Self { span: Some(value.span()), ..Self::whole(cause) }
    }

    pub fn whole(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), span: None, nearest: None }
    }

    pub fn suggesting<'a>(self, word: &str, names: impl Iterator<Item = &'a str>) -> Self {
        Self { nearest: nearest(word, names).map(Into::into), ..self }
    }

    pub fn of_toml(error: toml::de::Error) -> Self {
        // Serde speaks of Rust's types.
        let cause = (error.message())
            .replacen("unknown field", "unknown key", 1)
            .replacen("missing field", "missing key", 1)
            .replacen("unknown variant", "unknown value", 1)
            .replacen("map, expected a sequence", "a [table], expected a [[table]]", 1)
            .replacen("expected a sequence", "expected a list in [brackets]", 1);
        let mistake = Self { span: error.span(), ..Self::whole(&cause) };
        // It lists the valid names after the unknown one, each between backquotes.
        match cause.strip_prefix("unknown ").and_then(|rest| rest.rsplit_once("`, expected")) {
            Some((word, names)) => {
                let word = word.split_once('`').map_or(word, |(_, word)| word);
                mistake.suggesting(word, names.split('`').skip(1).step_by(2))
            }
            None => mistake,
        }
    }

    /// Names a character on the mistake's line that only looks like one of TOML's.
    pub fn noting_lookalikes(mut self, text: &str) -> Self {
        let before = self.span.as_ref().and_then(|span| text.get(..span.start));
        let line = before.and_then(|before| text.split('\n').nth(before.matches('\n').count()));
        let is_lookalike = |letter: &char| {
            !letter.is_ascii() && letter.is_whitespace() || "“”‘’".contains(*letter)
        };
        if let Some(letter) = line.and_then(|line| line.chars().find(is_lookalike)) {
            let code = u32::from(letter);
            self.cause +=
                &format!(" (the line has U+{code:04X}; TOML takes only plain spaces and quotes)");
        }
        self
    }

    fn help(&self) -> Option<String> {
        self.nearest.as_ref().map(|name| format!("did you mean `{name}`?"))
    }

    pub fn in_one_line(self) -> String {
        self.help().map_or(self.cause.clone(), |help| format!("{}; {help}", self.cause))
    }
}

/// Why a scenario file cannot be used. It displays as a whole report, with `{:#}` in colour.
#[derive(Debug)]
pub struct Error {
    path: String,
    text: String,
    mistake: Mistake,
}

impl Error {
    /// An error about the file as a whole.
    pub fn of_file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::in_text(path, String::new(), Mistake::whole(cause.to_string()))
    }

    pub(crate) fn in_text(path: &Path, text: String, mistake: Mistake) -> Self {
        Self { path: path.display().to_string(), text, mistake }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mistake { cause, span, .. } = &self.mistake;
        let report = match span {
            Some(span) => Level::ERROR.primary_title(cause).element(
                Snippet::source(&self.text).path(&self.path).annotation(
                    AnnotationKind::Primary.span(span.clone()).label(self.mistake.help()),
                ),
            ),
            None => annotate_snippets::Group::with_title(
                Level::ERROR.primary_title(format!("{}: {cause}", self.path)),
            ),
        };
        let renderer = if f.alternate() { Renderer::styled() } else { Renderer::plain() };
        f.write_str(&renderer.render(&[report]))
    }
}

impl std::error::Error for Error {}
