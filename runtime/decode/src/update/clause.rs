//! The text of a C or C++ list item, such as `s.a[i][0:n:2]`, which clang passes on when it
//! records line tables. clang prints it from its syntax tree, so macros are expanded and numbers
//! are decimal.

/// The start, length or step of a subscript.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Omitted,
    /// Numbers, and arithmetic on them.
    Constant(usize),
    /// Anything with a name in it.
    Unknown,
}

/// What stands between one pair of brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subscript {
    /// `[i]`
    Index(Value),
    /// `[start:length:step]`
    Section { start: Value, length: Value, step: Value },
    /// `[i::k]`, which is either a section without a length, or a C++ name as an index.
    Either,
}

impl Subscript {
    pub(super) fn start(self) -> Option<usize> {
        match self {
            Self::Index(start) | Self::Section { start, .. } => start.or(0),
            Self::Either => None,
        }
    }

    pub(super) fn step(self) -> Option<usize> {
        match self {
            Self::Index(_) => Some(1),
            Self::Section { step, .. } => step.or(1).filter(|step| *step > 0),
            Self::Either => None,
        }
    }

    pub(super) fn may_omit_length(self) -> bool {
        matches!(self, Self::Either | Self::Section { length: Value::Omitted, .. })
    }
}

impl Value {
    fn or(self, default: usize) -> Option<usize> {
        match self {
            Self::Omitted => Some(default),
            Self::Constant(value) => Some(value),
            Self::Unknown => None,
        }
    }

    fn of(text: &str) -> Self {
        let mut rest = text.trim();
        if rest.is_empty() {
            return Self::Omitted;
        }
        evaluate(&mut rest, 0, 0).filter(|_| rest.is_empty()).map_or(Self::Unknown, Self::Constant)
    }
}

/// A list item, as an operand and the subscripts at its end.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Clause {
    pub(super) subscripts: Vec<Subscript>,
    /// Whether the operand is computed, as in `(p + 1)[0:n]`.
    pub(super) has_arithmetic: bool,
    /// Whether the operand is the name of a variable and nothing else.
    pub(super) is_variable: bool,
}

impl Clause {
    pub(super) fn parse(text: &str) -> Self {
        let mut clause = Self::default();
        let name = text.split('[').next().unwrap_or_default();
        let (mut rest, mut parentheses, mut has_member) = (text.as_bytes(), 0_isize, false);
        while let [first, after @ ..] = rest {
            rest = after;
            match first {
                b'[' => {
                    let (subscript, len) = subscript(rest);
                    clause.subscripts.push(subscript);
                    rest = &rest[len..];
                }
                b'(' => parentheses += 1,
                b')' => parentheses -= 1,
                b'.' | b'-' if *first == b'.' || rest.starts_with(b">") => {
                    // The place of a member is worked out in full, whatever leads up to it.
                    clause.has_arithmetic &= parentheses > 0;
                    has_member = true;
                }
                b'+' | b'-' => clause.has_arithmetic = true,
                _ => clause.subscripts.clear(),
            }
        }
        clause.is_variable = !has_member && name.bytes().all(is_in_name);
        clause
    }
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// Reads what follows a `[`. Also returns its length, with the closing bracket.
fn subscript(text: &[u8]) -> (Subscript, usize) {
    let (mut parts, mut part_start) = (Vec::new(), 0);
    let (mut at, mut depth, mut open_conditionals, mut has_scope) = (0, 0_usize, 0, false);
    while let Some(&byte) = text.get(at) {
        match (byte, &text[at + 1..]) {
            (b']', _) if depth == 0 => break,
            (b'[' | b'(' | b'{', _) => depth += 1,
            (b']' | b')' | b'}', _) => depth = depth.saturating_sub(1),
            (b'\'' | b'"', rest) => at += quoted_len(rest, byte),
            _ if depth > 0 => {}
            (b'?', _) => open_conditionals += 1,
            (b':', [b':', next, ..]) if is_in_name(*next) && !next.is_ascii_digit() => {
                has_scope = true;
                at += 1;
            }
            (b':', _) if open_conditionals > 0 => open_conditionals -= 1,
            (b':', _) => {
                parts.push(&text[part_start..at]);
                part_start = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    parts.push(&text[part_start..at.min(text.len())]);
    let part = |index: usize| {
        let text = parts.get(index).copied().unwrap_or_default();
        str::from_utf8(text).map_or(Value::Unknown, Value::of)
    };
    let subscript = match parts.len() {
        1 if has_scope => Subscript::Either,
        1 => Subscript::Index(part(0)),
        _ => Subscript::Section { start: part(0), length: part(1), step: part(2) },
    };
    (subscript, text.len().min(at + 1))
}

/// The length of a character or string literal after its opening quote.
fn quoted_len(text: &[u8], quote: u8) -> usize {
    let mut is_escaped = false;
    let closes = |byte: &u8| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && *byte == b'\\';
        !was_escaped && *byte == quote
    };
    text.iter().position(closes).map_or(text.len(), |at| at + 1)
}

type Operator = (&'static str, u8, fn(usize, usize) -> Option<usize>);

/// Each operator with its precedence.
const OPERATORS: [Operator; 7] = [
    ("<<", 0, |left, right| left.checked_mul(2_usize.checked_pow(right.try_into().ok()?)?)),
    (">>", 0, |left, right| left.checked_shr(right.try_into().ok()?)),
    ("+", 1, usize::checked_add),
    ("-", 1, usize::checked_sub),
    ("*", 2, usize::checked_mul),
    ("/", 2, usize::checked_div),
    ("%", 2, usize::checked_rem),
];

/// Parentheses that nest deeper than this are not followed, which bounds the recursion.
const MAX_NESTING: usize = 32;

/// Takes an expression off the front of `text`, up to an operator of a precedence below `lowest`.
/// C agrees with the result as long as every value fits an `int` and none is negative.
fn evaluate(text: &mut &str, lowest: u8, nesting: usize) -> Option<usize> {
    let mut value = if let Some(inner) = text.strip_prefix('(').filter(|_| nesting < MAX_NESTING) {
        *text = inner;
        let value = evaluate(text, 0, nesting + 1)?;
        *text = text.strip_prefix(')')?;
        value
    } else {
        let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        *text = rest.trim_start_matches(['U', 'L']);
        digits.parse().ok()?
    };
    loop {
        *text = text.trim_start();
        let is_next =
            |(sign, precedence, _): &&Operator| *precedence >= lowest && text.starts_with(sign);
        let Some((sign, precedence, apply)) = OPERATORS.iter().find(is_next) else {
            return Some(value);
        };
        *text = text[sign.len()..].trim_start();
        value = apply(value, evaluate(text, precedence + 1, nesting)?)?;
        i32::try_from(value).ok()?;
    }
}
