//! A file of C, C++ or Fortran as tokens, with just enough structure to find statements and directives.
//!
//! Nothing is preprocessed, so macros stay as they are and both sides of an `#if` are seen. Whoever
//! reads the tokens must say nothing where they have an unexpected shape.

use std::ops::Range;
use std::path::Path;

/// The operators of more than one character, each before any that it starts with.
const OPERATORS: [&str; 28] = [
    ".and.", ".or.", ".gt.", ".lt.", ".ge.", ".le.", "<<=", ">>=", "++", "--", "+=", "-=", "*=",
    "/=", "%=", "&=", "|=", "^=", "==", "!=", "<=", ">=", "&&", "||", "<<", ">>", "->", "::",
];

/// A word, an operator or a whole directive. In Fortran it is in lower case, and the end of a statement
/// is a `;`.
#[derive(Default)]
pub struct Token {
    /// It is `omp` or `acc` for a directive.
    pub text: String,
    pub lines: Range<u32>,
    pub column: u32,
    /// The tokens of a directive that follow `omp` or `acc`.
    pub directive: Option<Vec<String>>,
}

pub struct Source {
    pub tokens: Vec<Token>,
    pub is_fortran: bool,
    /// Whether it is known to be C, in which a function cannot change a variable that it is given.
    pub is_c: bool,
    /// The line of each `#if`, `#else` and `#endif`, and how it changes the depth of their nesting.
    conditionals: Vec<(u32, i32)>,
}

pub fn is_fortran_file(path: &str) -> bool {
    Path::new(path).extension().is_some_and(|it| it.to_string_lossy().starts_with(['f', 'F']))
}

/// The variable that an expression starts with.
pub fn root(expression: &str) -> &str {
    let expression = expression.strip_prefix("this->").unwrap_or(expression);
    expression.split(|character| !is_word(character)).next().unwrap_or_default()
}

pub fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Whether a token is a name or a keyword.
pub fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| is_word(first) && !first.is_numeric())
}

/// The tokens of a line with their columns. `in_comment` says whether a `/*` is open.
fn split<'a>(line: &'a str, is_fortran: bool, in_comment: &mut bool) -> Vec<(&'a str, u32)> {
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(first) = line[at..].chars().next() {
        let rest = &line[at..];
        if *in_comment || !is_fortran && rest.starts_with("/*") {
            let end = rest.find("*/");
            (*in_comment, at) = (end.is_none(), at + end.map_or(rest.len(), |end| end + 2));
            continue;
        }
        let len = match first {
            _ if rest.starts_with(if is_fortran { "!" } else { "//" }) => break,
            '"' | '\'' => rest[1..].find(first).map_or(1, |end| end + 2),
            _ if is_word(first) => rest.find(|it| !is_word(it)).unwrap_or(rest.len()),
            _ => OPERATORS
                .iter()
                .find(|it| rest.starts_with(*it))
                .map_or(first.len_utf8(), |it| it.len()),
        };
        tokens.extend((!first.is_whitespace()).then_some((&rest[..len], at as u32 + 1)));
        at += len;
    }
    tokens
}

impl Token {
    /// Whether it is a directive with any of these names or clauses.
    pub fn has(&self, words: &[&str]) -> bool {
        self.parts().any(|(word, _)| words.contains(&word))
    }

    /// The names and clauses of a directive, each with the tokens between its parentheses.
    pub fn parts(&self) -> impl Iterator<Item = (&str, &[String])> {
        let mut rest = self.directive.as_deref().unwrap_or_default();
        std::iter::from_fn(move || {
            let (word, after) = rest.split_first()?;
            let has_list = after.first().is_some_and(|it| it == "(");
            let len = if has_list { bracketed_len(after.iter().map(|it| &**it)) } else { 0 };
            rest = &after[len..];
            Some((&**word, after.get(1..len.saturating_sub(1)).unwrap_or_default()))
        })
    }

    /// Whether it is a directive that shares out the iterations of the loop after it.
    pub fn is_loop_directive(&self) -> bool {
        self.has(&["for", "do", "loop", "distribute", "simd", "taskloop"]) && !self.has(&["end"])
    }
}

/// The number of tokens up to and with the bracket that closes the first, or 1 if that opens none.
fn bracketed_len<'a>(tokens: impl Iterator<Item = &'a str>) -> usize {
    let (mut depth, mut len) = (0, 0);
    for token in tokens {
        depth += i32::from(matches!(token, "(" | "[" | "{"))
            - i32::from(matches!(token, ")" | "]" | "}"));
        len += 1;
        if depth <= 0 {
            break;
        }
    }
    len
}

impl Source {
    /// There is none for Fortran's fixed form, whose comments and continuation lines would be misread.
    pub fn read(path: &str) -> Option<Self> {
        let extension = Path::new(path).extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(extension.to_str()?, "f" | "for" | "ftn" | "fpp" | "f77") {
            return None;
        }
        let text = std::fs::read(path).ok()?;
        Some(Self {
            is_c: path.ends_with(".c"),
            ..Self::new(&String::from_utf8_lossy(&text), is_fortran_file(path))
        })
    }

    pub fn new(text: &str, is_fortran: bool) -> Self {
        let text = if is_fortran { text.to_lowercase() } else { text.to_owned() };
        let (mut tokens, mut in_comment, mut conditionals) =
            (Vec::<Token>::new(), false, Vec::new());
        // The logical line so far, and whether it is for the preprocessor or a directive.
        let (mut logical, mut is_special) = (Vec::<Token>::new(), false);
        for (line, number) in text.lines().zip(1..) {
            let sentinel = line.trim_start().strip_prefix("!$");
            let sentinel = sentinel.filter(|it| it.starts_with("omp") || it.starts_with("acc"));
            let code = match sentinel.filter(|_| is_fortran) {
                Some(rest) if is_special => &rest[3..],
                rest => rest.unwrap_or(line),
            };
            is_special |= code.len() < line.len() || line.trim_start().starts_with('#');
            let mut words = split(code, is_fortran, &mut in_comment);
            let continues =
                words.last().is_some_and(|it| it.0 == if is_fortran { "&" } else { "\\" });
            words.retain(|(word, _)| *word != if is_fortran { "&" } else { "\\" });
            let token = |(text, column): (&str, u32)| Token {
                text: text.into(),
                lines: number..number + 1,
                column,
                directive: None,
            };
            logical.extend(words.into_iter().map(token));
            if continues || logical.is_empty() {
                continue;
            }
            let first_line = logical[0].lines.start;
            if std::mem::take(&mut is_special) {
                let mut words = logical
                    .drain(..)
                    .map(|it| it.text)
                    .skip_while(|it| it == "#" || it == "pragma");
                let text = words.next();
                conditionals.extend(match text.as_deref().unwrap_or_default() {
                    "if" | "ifdef" | "ifndef" => Some((first_line, 1)),
                    "else" | "elif" | "elifdef" | "elifndef" => Some((first_line, 0)),
                    "endif" => Some((first_line, -1)),
                    _ => None,
                });
                let text = text.filter(|it| it == "omp" || it == "acc");
                let (lines, directive) = (first_line..number + 1, Some(words.collect()));
                tokens.extend(text.map(|text| Token { text, lines, column: 1, directive }));
            } else {
                tokens.append(&mut logical);
                tokens.extend(is_fortran.then(|| token((";", line.len() as u32 + 1))));
            }
        }
        Self { tokens, is_fortran, is_c: false, conditionals }
    }

    /// The text of a token, which is empty beyond either end.
    pub fn text(&self, at: usize) -> &str {
        self.tokens.get(at).map_or("", |token| &token.text)
    }

    pub fn texts(&self, range: Range<usize>) -> Vec<&str> {
        range.map(|at| self.text(at)).collect()
    }

    /// The tokens on a line.
    pub fn on_line(&self, line: u32) -> Range<usize> {
        let start = self.tokens.partition_point(|it| it.lines.end <= line);
        start..self.tokens.partition_point(|it| it.lines.start <= line)
    }

    /// Whether a line has a word with `part` in it.
    pub fn has_on_line(&self, line: u32, part: &str) -> bool {
        let tokens = self.tokens[self.on_line(line)].iter();
        let mut words = tokens.flat_map(|it| it.directive.iter().flatten().chain([&it.text]));
        words.any(|word| word.contains(part))
    }

    /// The tokens of the target construct whose directive is on a line.
    pub fn target_region(&self, line: u32) -> Option<Range<usize>> {
        let start = self.on_line(line).find(|at| self.tokens[*at].has(&["target"]))?;
        Some(start..self.end_of(start))
    }

    /// Whether a token is a name in capitals, as macros are by custom.
    pub fn may_be_macro(&self, at: usize) -> bool {
        let text = self.text(at);
        is_name(text) && text.len() > 1 && !text.contains(char::is_lowercase)
    }

    /// Whether the preprocessor keeps a later token whenever it keeps an earlier one.
    pub fn is_compiled_with(&self, earlier: usize, later: usize) -> bool {
        let lines = self.tokens[earlier].lines.start..self.tokens[later].lines.start;
        let mut between = self.conditionals.iter().filter(|(line, _)| lines.contains(line));
        let step = |depth: i32, (_, change): &(u32, i32)| {
            (depth > 0 || *change != 0).then(|| (depth + change).max(0))
        };
        between.try_fold(0, step) == Some(0)
    }

    /// The opening braces around a token, the innermost first.
    fn braces_around(&self, at: usize) -> impl Iterator<Item = usize> {
        let mut depth = 0;
        (0..at).rev().filter(move |at| {
            depth += i32::from(self.text(*at) == "}") - i32::from(self.text(*at) == "{");
            let is_around = depth < 0;
            depth = depth.max(0);
            is_around
        })
    }

    /// The token after the block that a token lies in.
    pub fn end_of_block(&self, at: usize) -> Option<usize> {
        self.braces_around(at).next().map(|brace| self.skip(brace))
    }

    /// The tokens of the innermost function, lambda or procedure around a token, with its parameters.
    pub fn function_around(&self, at: usize) -> Option<Range<usize>> {
        if self.is_fortran {
            let is_limit = |at: &usize| {
                matches!(self.text(*at), "program" | "subroutine" | "function" | "contains")
            };
            let end = (at..self.tokens.len()).find(is_limit).unwrap_or(self.tokens.len());
            return Some((0..at).rfind(is_limit).unwrap_or(0)..end);
        }
        let head = |brace: usize| {
            // A `for` has semicolons of its own in its brackets.
            let closes = |at: &usize| self.text(*at) == "(" && self.skip(*at) == brace;
            let opening = (self.text(brace.wrapping_sub(1)) == ")")
                .then(|| (0..brace).rfind(closes))
                .flatten();
            let keyword = self.text(opening.unwrap_or(brace).wrapping_sub(1));
            let is_block = self.start_of_statement(brace) == brace
                || matches!(
                    keyword,
                    "for" | "while" | "if" | "constexpr" | "switch" | "else" | "do" | "try"
                );
            (!is_block).then(|| self.start_of_statement(opening.unwrap_or(brace))..self.skip(brace))
        };
        self.braces_around(at).find_map(head)
    }

    /// The token after the `if` statement that starts at a token, with all its branches.
    pub fn end_of_if(&self, start: usize) -> usize {
        let opens = |at: usize| self.text(at) == "if" && self.text(self.skip(at + 1)) == "then";
        match self.is_fortran {
            false => self.end_of(start),
            true if !opens(start) => self.end_of_expression(start),
            true => {
                let mut depth = 0;
                let mut tokens = start..self.tokens.len();
                let last = tokens.find(|at| {
                    let closes =
                        self.text(*at) == "endif" || self.texts(*at..at + 2) == ["end", "if"];
                    depth +=
                        i32::from(opens(*at) && self.text(at - 1) != "else") - i32::from(closes);
                    depth == 0
                });
                last.unwrap_or(self.tokens.len())
            }
        }
    }

    /// Whether the last directive before a token is OpenACC's.
    pub fn is_openacc_at(&self, at: usize) -> bool {
        let mut before = self.tokens.iter().take(at + 1);
        before.rfind(|it| it.directive.is_some()).is_some_and(|it| it.text == "acc")
    }

    /// The first token of the simple statement that has this one.
    pub fn start_of_statement(&self, at: usize) -> usize {
        let ends = |it: &Token| it.directive.is_some() || matches!(&*it.text, ";" | "{" | "}");
        self.tokens[..at].iter().rposition(ends).map_or(0, |before| before + 1)
    }

    /// The token after this one, or after the bracket that closes it.
    pub fn skip(&self, at: usize) -> usize {
        at + bracketed_len(self.tokens.iter().skip(at).map(|it| &*it.text)).max(1)
    }

    /// The `;` that ends an expression, or the bracket that closes around it.
    pub fn end_of_expression(&self, mut at: usize) -> usize {
        while !matches!(self.text(at), ";" | ")" | "}" | "") {
            at = self.skip(at);
        }
        at.min(self.tokens.len())
    }

    /// The token after the statement or the construct that starts at a token.
    pub fn end_of(&self, at: usize) -> usize {
        let Some(token) = self.tokens.get(at) else { return self.tokens.len() };
        match &*token.text {
            _ if token.directive.is_some() && (!self.is_fortran || token.is_loop_directive()) => {
                self.end_of(at + 1)
            }
            _ if token.has(&["atomic"]) => self.end_of_expression(at),
            _ if self.is_fortran => self.end_of_fortran_block(at),
            "{" => self.skip(at),
            "do" => self.end_of(self.end_of(at + 1)),
            keyword @ ("for" | "while" | "switch" | "if") => {
                let end = self.end_of(self.skip(at + 1));
                if keyword == "if" && self.text(end) == "else" { self.end_of(end + 1) } else { end }
            }
            _ => (self.end_of_expression(at) + 1).min(self.tokens.len()),
        }
    }

    /// The same for a `do` loop, or for a directive that has an `end` directive.
    fn end_of_fortran_block(&self, start: usize) -> usize {
        let name = self.tokens[start].directive.as_ref().and_then(|words| words.first());
        let step = |at: usize| match (name, self.tokens[at].directive.as_deref()) {
            (Some(_), Some(_)) if self.tokens[at].has(&["do", "loop", "distribute", "simd"]) => 0,
            (Some(name), Some([first, ..])) if first == name => 1,
            (Some(name), Some([end, first, ..])) if end == "end" && first == name => -1,
            (None, None) => match [self.text(at.wrapping_sub(1)), self.text(at)] {
                ["end", "do"] | [_, "enddo"] => -1,
                [_, "do"] => 1,
                _ => 0,
            },
            _ => 0,
        };
        let mut depth = 0;
        let last = (start..self.tokens.len()).find(|at| {
            depth += step(*at);
            depth <= 0
        });
        last.map_or(self.tokens.len(), |last| last + 1)
    }

    /// The directives with any of some names whose constructs hold a token, the outermost first.
    pub fn directives_around(&self, at: usize, names: &[&str]) -> Vec<usize> {
        let holds = |directive: &usize| {
            let token = &self.tokens[*directive];
            token.has(names)
                && !token.has(&["end", "declare", "routine"])
                && self.end_of(*directive) > at
        };
        (0..self.tokens.len().min(at + 1)).filter(holds).collect()
    }
}
