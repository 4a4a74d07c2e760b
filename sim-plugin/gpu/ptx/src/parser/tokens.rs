//! The tokens of PTX, and a cursor over them.

use logos::{Lexer, Logos};

use super::MAX_NESTING;
use crate::{Error, Operand};

pub(super) type Result<T> = std::result::Result<T, Box<Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Logos)]
#[logos(skip r"[ \t\r\n\x0c]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
#[logos(skip("/\\*", skip_comment))]
pub(super) enum Token {
    /// A name, or an instruction with its modifiers.
    #[regex(r"[A-Za-z_$%][A-Za-z0-9_$]*(\.[A-Za-z0-9_]+(::[A-Za-z0-9_]+)*)*")]
    Word,
    #[regex(r"\.[A-Za-z_][A-Za-z0-9_]*")]
    Directive,
    #[regex(r"[0-9][0-9A-Za-z]*")]
    #[regex(r"[0-9]+\.[0-9]*([eE][-+]?[0-9]+)?")]
    #[regex(r"[0-9]+[eE][-+][0-9]+")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    Text,
    #[regex(r"[-+,;:(){}\[\]<>=@!|]")]
    Punctuation,
    /// A character that is no part of PTX.
    Invalid,
    End,
}

fn skip_comment(lexer: &mut Lexer<'_, Token>) -> std::result::Result<(), ()> {
    lexer.bump(lexer.remainder().find("*/").ok_or(())? + "*/".len());
    Ok(())
}

/// A position in a text, with the token that starts there.
pub(super) struct Tokens<'t> {
    lexer: Lexer<'t, Token>,
    pub(super) token: Token,
    /// The token's text.
    pub(super) text: &'t str,
    depth: usize,
}

impl<'t> Tokens<'t> {
    pub(super) fn new(text: &'t str) -> Self {
        let mut tokens = Self { lexer: Token::lexer(text), token: Token::End, text: "", depth: 0 };
        tokens.advance();
        tokens
    }

    /// Moves to the next token, and returns the text of the one that it leaves.
    pub(super) fn advance(&mut self) -> &'t str {
        self.token = self.lexer.next().map_or(Token::End, |token| token.unwrap_or(Token::Invalid));
        std::mem::replace(&mut self.text, self.lexer.slice())
    }

    /// Where the token starts in the text.
    pub(super) fn offset(&self) -> usize {
        self.lexer.span().start
    }

    pub(super) fn fail<T>(&self, cause: impl Into<String>) -> Result<T> {
        self.fail_at(self.offset().min(self.lexer.source().trim_end().len()), cause)
    }

    pub(super) fn fail_at<T>(&self, offset: usize, cause: impl Into<String>) -> Result<T> {
        Err(Box::new(Error::at(self.lexer.source(), offset, cause)))
    }

    pub(super) fn expected<T>(&self, what: &str) -> Result<T> {
        match self.token {
            Token::End => self.fail(format!("the text ends where {what} should follow")),
            _ => self.fail(format!("expected {what}, not `{:.40}`", self.text.escape_debug())),
        }
    }

    /// Passes the token if it has this text, and says whether it had.
    pub(super) fn accept(&mut self, text: &str) -> bool {
        let is_there = self.text == text;
        if is_there {
            self.advance();
        }
        is_there
    }

    pub(super) fn expect(&mut self, text: &str) -> Result<()> {
        if self.accept(text) { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    pub(super) fn take(&mut self, token: Token, what: &str) -> Result<&'t str> {
        if self.token == token { Ok(self.advance()) } else { self.expected(what) }
    }

    pub(super) fn name(&mut self) -> Result<&'t str> {
        self.take(Token::Word, "a name")
    }

    /// Passes a directive that `named` knows without its dot, and returns what it makes of it.
    pub(super) fn accept_directive<T>(&mut self, named: impl Fn(&str) -> Option<T>) -> Option<T> {
        let known = named(self.text.strip_prefix('.')?)?;
        self.advance();
        Some(known)
    }

    /// Passes all text up to the next `end`, and that too, without reading it as tokens.
    pub(super) fn skip_past(&mut self, end: char) -> Result<()> {
        if !self.text.starts_with(end) {
            let Some(at) = self.lexer.remainder().find(end) else {
                return self.fail(format!("no `{end}` follows"));
            };
            self.lexer.bump(at + end.len_utf8());
        }
        self.advance();
        Ok(())
    }

    /// Notes an opening bracket. The parser recurses at each, so their depth has a limit.
    pub(super) fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return self.fail(format!("brackets nest more than {MAX_NESTING} deep"));
        }
        Ok(())
    }

    pub(super) fn ascend(&mut self) {
        self.depth -= 1;
    }

    /// A number, which may have a minus sign.
    pub(super) fn literal(&mut self) -> Result<Operand> {
        let is_negative = self.accept("-");
        let Some(number) = number(self.text).filter(|_| self.token == Token::Number) else {
            return self.expected("a number");
        };
        self.advance();
        Ok(match number {
            Operand::Integer(value) if is_negative => Operand::Integer(value.wrapping_neg()),
            Operand::Single(bits) if is_negative => Operand::Single(bits ^ 1 << 31),
            Operand::Double(value) if is_negative => Operand::Double(-value),
            number => number,
        })
    }

    /// A whole number that is not negative and fits `T`.
    pub(super) fn count<T: TryFrom<i64>>(&mut self) -> Result<T> {
        let offset = self.offset();
        match self.literal()? {
            Operand::Integer(value) if let Ok(count) = T::try_from(value as i64) => Ok(count),
            _ => self.fail_at(offset, "this number is no valid count"),
        }
    }

    /// What `+8`, `+-8` or `-8` adds to an address, or zero if none of these follows.
    pub(super) fn addend(&mut self) -> Result<i64> {
        if !self.accept("+") && self.text != "-" {
            return Ok(0);
        }
        match self.literal()? {
            Operand::Integer(value) => Ok(value as i64),
            _ => self.fail("an offset must be a whole number"),
        }
    }

    /// A quoted text, with C's escapes undone.
    pub(super) fn quoted(&mut self) -> Result<String> {
        let quoted = self.take(Token::Text, "a quoted text")?.as_bytes();
        let (mut rest, mut bytes) = (&quoted[1..quoted.len() - 1], Vec::new());
        while !rest.is_empty() {
            let (byte, length) = match *rest {
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                    ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4)
                }
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', byte, ..] => (byte, 2),
                _ => (rest[0], 1),
            };
            bytes.push(byte);
            rest = &rest[length..];
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

fn number(text: &str) -> Option<Operand> {
    let integer = |digits: &str, radix| {
        u64::from_str_radix(digits.strip_suffix('U').unwrap_or(digits), radix).ok()
    };
    Some(match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => Operand::Integer(integer(digits, 16)?),
        Some(("0b" | "0B", digits)) => Operand::Integer(integer(digits, 2)?),
        Some(("0f" | "0F", digits)) if digits.len() == 8 => {
            Operand::Single(integer(digits, 16)? as u32)
        }
        Some(("0d" | "0D", digits)) if digits.len() == 16 => {
            Operand::Double(f64::from_bits(integer(digits, 16)?))
        }
        _ if text.contains(['.', 'e', 'E']) => Operand::Double(text.parse().ok()?),
        _ => Operand::Integer(integer(text, if text.starts_with('0') { 8 } else { 10 })?),
    })
}
