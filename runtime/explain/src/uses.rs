//! How the statements of a piece of source use one variable.

use std::ops::Range;

use crate::source::{Source, is_name, is_word};

/// The words that may stand before a variable without declaring it.
const KEYWORDS: [&str; 7] = ["else", "return", "do", "case", "call", "if", "while"];

/// One statement's use of a variable.
pub struct Use<'a> {
    pub name: &'a str,
    /// The tokens of the variable, with any subscripts and members.
    pub target: Range<usize>,
    pub kind: UseKind<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UseKind<'a> {
    Declaration,
    /// A whole statement gives it a value that does not depend on its old one.
    Assignment,
    /// A whole statement combines it with a value, by this operator of a `reduction` clause.
    Update(&'a str),
    /// It is changed in another way, as in `a[n++] = x`.
    OtherWrite,
    /// It is read, or passed to a function.
    Other,
}

impl Use<'_> {
    pub fn writes(&self) -> bool {
        !matches!(self.kind, UseKind::Declaration | UseKind::Other)
    }

    pub fn is_update(&self) -> bool {
        matches!(self.kind, UseKind::Update(_))
    }

    /// Whether it is of the variable itself, and not of an element, a member or what it points to.
    pub fn is_whole(&self) -> bool {
        self.target.len() == 1
    }
}

impl Source {
    /// The uses of a name among some tokens, in their order.
    pub fn uses(&self, name: &str, tokens: Range<usize>) -> Vec<Use<'_>> {
        let mut uses: Vec<Use> = Vec::new();
        // The other mentions of its target that an update has, which are no uses of their own.
        let mut parts = Vec::new();
        for at in tokens.filter(|at| self.text(*at) == name) {
            if let Some((found, part)) = self.use_at(at) {
                uses.push(found);
                parts.extend(part);
            }
        }
        uses.retain(|it| !parts.contains(&it.target.start));
        uses
    }

    /// The use of the variable at a token, with the token at which an update mentions it again.
    pub fn use_at(&self, at: usize) -> Option<(Use<'_>, Option<usize>)> {
        let before = |distance: usize| self.text(at.wrapping_sub(distance));
        let is_selector = |text| matches!(text, "." | "->") || self.is_fortran && text == "%";
        if !is_name(self.text(at)) || self.tokens[at].directive.is_some() || is_selector(before(1))
        {
            return None;
        }
        let mut end = at + 1;
        while matches!(self.text(end), "[" | "(") || is_selector(self.text(end)) {
            end = if is_selector(self.text(end)) { end + 2 } else { self.skip(end) };
        }
        let start = at - usize::from(before(1) == "*" && self.starts_statement(at - 1));
        let (is_first, operator) = (self.starts_statement(start), self.text(end));
        let is_last = |at| matches!(self.text(at), ";" | ")");
        let (kind, part) = match operator {
            _ if self.declares(at) => (UseKind::Declaration, None),
            "++" | "--" if is_first && start == at && is_last(end + 1) => {
                (UseKind::Update("+"), None)
            }
            _ if matches!(before(1), "++" | "--")
                && self.starts_statement(at - 1)
                && is_last(end) =>
            {
                (UseKind::Update("+"), None)
            }
            "-=" if is_first => (UseKind::Update("+"), None),
            "+=" | "*=" | "&=" | "|=" | "^=" if is_first => (UseKind::Update(&operator[..1]), None),
            "=" if is_first => self.assignment(start..end, self.text(at)),
            "=" | "++" | "--" | "+=" | "-=" | "*=" | "%=" | "&=" | "|=" | "^=" | "<<=" | ">>=" => {
                (UseKind::OtherWrite, None)
            }
            "/=" if !self.is_fortran => (UseKind::OtherWrite, None),
            _ if matches!(before(1), "++" | "--") => (UseKind::OtherWrite, None),
            _ => (UseKind::Other, None),
        };
        Some((
            Use { name: self.text(at), target: start..end, kind },
            part.map(|part| part + (at - start)),
        ))
    }

    pub fn starts_statement(&self, at: usize) -> bool {
        let before = |distance: usize| self.text(at.wrapping_sub(distance));
        self.start_of_statement(at) == at
            || matches!(before(1), ")" | "else" | "do")
            || [before(2), before(1)] == ["for", "("]
    }

    fn declares(&self, at: usize) -> bool {
        let is_type = |at| is_name(self.text(at)) && !KEYWORDS.contains(&self.text(at));
        let mut start = self.start_of_statement(at);
        start += if self.texts(start..start + 2) == ["for", "("] { 2 } else { 0 };
        let (mut next, mut is_declarator) = (start + 1, true);
        while next < at {
            is_declarator = self.text(next) == "," || is_declarator && self.text(next) != "=";
            next = self.skip(next);
        }
        let has_type = is_type(start) && (is_type(start + 1) || self.text(start + 1) == "*");
        !self.is_fortran && has_type && next == at && is_declarator
    }

    /// What a statement `target = value` does, and where else it mentions the target if it is an update.
    fn assignment(&self, target: Range<usize>, name: &str) -> (UseKind<'_>, Option<usize>) {
        let value = target.end + 1..self.end_of_expression(target.end);
        let update =
            self.operation(&target, value.clone()).or_else(|| self.extremum(&target, &value));
        match update {
            Some((operator, part)) => (UseKind::Update(operator), Some(part)),
            None if self.texts(value).contains(&name) => (UseKind::OtherWrite, None),
            None => (UseKind::Assignment, None),
        }
    }

    /// The operator of a value such as `x + y * z` or `max(y, x)`, and the place of the target in it.
    fn operation(&self, target: &Range<usize>, mut value: Range<usize>) -> Option<(&str, usize)> {
        value.start +=
            if self.texts(value.start..value.start + 2) == ["std", "::"] { 2 } else { 0 };
        let function = match self.text(value.start) {
            "max" | "fmax" | "fmaxf" => Some("max"),
            "min" | "fmin" | "fminf" => Some("min"),
            _ => None,
        };
        let function = function.filter(|_| self.skip(value.start + 1) == value.end);
        if function.is_some() {
            value = value.start + 2..value.end - 1;
        }
        let (first, last) = (value.start, value.end.checked_sub(target.len())?);
        let is_target = |at: usize| self.texts(at..at + target.len()) == self.texts(target.clone());
        let (part, operator) = [(first, first + target.len()), (last, last.wrapping_sub(1))]
            .into_iter()
            .find(|(part, operator)| is_target(*part) && value.contains(operator))?;
        // No other operator may bind less tightly, or the target's would not be the outermost.
        let (operator, tighter): (_, &[_]) = match self.text(operator) {
            "," => return Some((function?, part)),
            "+" => ("+", &["-", "*", "/", "%"]),
            "-" if part == first => ("+", &["-", "*", "/", "%"]),
            operator @ ("*" | "&" | "|" | "^") => (operator, &[]),
            operator @ ("&&" | "||" | ".and." | ".or.") => {
                (operator, &["==", "!=", "<", ">", "<=", ">="])
            }
            _ => return None,
        };
        let outermost = std::iter::successors(Some(value.start), |at| Some(self.skip(*at)));
        let is_allowed = |text: &str| {
            text.starts_with(is_word)
                || matches!(text, "(" | "[" | "." | "->")
                || text == operator
                || tighter.contains(&text)
        };
        let mut outermost = outermost.take_while(|at| *at < value.end);
        (function.is_none() && outermost.all(|at| is_allowed(self.text(at))))
            .then_some((operator, part))
    }

    /// `max` or `min` for a statement such as `if (y > x) x = y`, and the place of the target in its
    /// condition.
    fn extremum(&self, target: &Range<usize>, value: &Range<usize>) -> Option<(&str, usize)> {
        let before = |distance: usize| self.text(target.start.wrapping_sub(distance));
        // A block must hold nothing else, since a reduction would not cover that.
        let opening = match ([before(2), before(1)], self.text(value.end + 1)) {
            ([_, ")"], after) if after != "else" => 1,
            ([")", "{"], "}") => 2,
            (["then", ";"], "end" | "endif") => 3,
            _ => return None,
        };
        let start = target.start.checked_sub(opening + target.len() + 1 + value.len())?;
        let (target, value) = (self.texts(target.clone()), self.texts(value.clone()));
        let condition = self.texts(start.checked_sub(2)?..start + target.len() + 1 + value.len());
        let condition = condition.strip_prefix(&["if", "("])?;
        let (comparison, part) = match condition.strip_prefix(&*value) {
            Some([comparison, rest @ ..]) if rest == target => {
                (comparison, start + value.len() + 1)
            }
            _ => (condition.strip_prefix(&*target)?.strip_suffix(&*value)?.first()?, start),
        };
        let is_greater = match *comparison {
            ">" | ">=" | ".gt." | ".ge." => true,
            "<" | "<=" | ".lt." | ".le." => false,
            _ => return None,
        };
        Some((if is_greater == (part != start) { "max" } else { "min" }, part))
    }
}
