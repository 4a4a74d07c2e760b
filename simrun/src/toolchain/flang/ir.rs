//! Reading and writing the few parts of LLVM's textual IR that simrun changes.

use std::fmt::Write;

/// A line that calls a function by its name.
pub struct Call<'a> {
    pub function: &'a str,
    /// Each argument's value, without its type and attributes.
    pub arguments: Vec<&'a str>,
    /// Its debug location, such as `!12`.
    pub location: Option<&'a str>,
}

impl<'a> Call<'a> {
    /// The call on a line, if its function's name starts with `prefix`.
    pub fn parse(line: &'a str, prefix: &str) -> Option<Self> {
        let (before, rest) = line.split_once(" @")?;
        if !rest.starts_with(prefix) || !before.contains(" call ") {
            return None;
        }
        let (function, rest) = rest.split_once('(')?;
        let (arguments, rest) = split_list(rest)?;
        let location = rest.split_once("!dbg ").and_then(|(_, rest)| rest.split(',').next());
        Some(Self { function, arguments: arguments.into_iter().map(value_of).collect(), location })
    }
}

/// Splits what follows an opening parenthesis into the list's items and the rest of the line.
pub fn split_list(text: &str) -> Option<(Vec<&str>, &str)> {
    let (mut items, mut start, mut depth, mut is_quoted) = (Vec::new(), 0, 0, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b',' | b')' if depth == 0 => {
                items.push(text[start..at].trim());
                start = at + 1;
                if byte == b')' {
                    return Some((items, &text[start..]));
                }
            }
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// A value is an argument's last word, unless it is a constant expression.
fn value_of(argument: &str) -> &str {
    let expression = ["getelementptr ", "inttoptr ", "ptrtoint "].map(|it| argument.find(it));
    let last_word = argument.rfind(' ').map_or(0, |space| space + 1);
    &argument[expression.into_iter().flatten().min().unwrap_or(last_word)..]
}

/// The value of `name` in a line of metadata, without its quotes.
pub fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let (fields, _) = split_list(line.split_once('(')?.1)?;
    let value = fields.into_iter().find_map(|it| it.strip_prefix(name)?.strip_prefix(": "))?;
    Some(value.trim_matches('"'))
}

/// Metadata for the part of a scope that lies in a file, whose path is as it is written between quotes.
pub fn scope_in_file(scope: &str, file: &str) -> String {
    let file = format!("!DIFile(filename: \"{file}\", directory: \"\")");
    format!("!DILexicalBlockFile(scope: {scope}, file: {file}, discriminator: 0)")
}

/// Bytes as they are written between quotes.
pub fn escape(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, &byte| {
        match byte {
            b' '..=b'~' if !b"\"\\".contains(&byte) => text.push(byte.into()),
            _ => _ = write!(text, "\\{byte:02X}"),
        }
        text
    })
}

/// The number of bytes that a text between quotes stands for.
pub fn unescaped_len(text: &str) -> usize {
    let text = text.replace("\\\\", "/");
    text.len() - 2 * text.matches('\\').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_keeps_a_constant_expression_whole() {
        let line = "  %3 = tail call i1 @_FortranAioInputReal64(ptr nonnull dereferenceable(8) %2, \
                    ptr getelementptr inbounds (i8, ptr @a, i64 8)) #2, !dbg !7, !tbaa !9";
        let call = Call::parse(line, "_FortranA").unwrap();
        assert_eq!(call.arguments, ["%2", "getelementptr inbounds (i8, ptr @a, i64 8)"]);
        assert_eq!((call.function, call.location), ("_FortranAioInputReal64", Some("!7")));
        assert!(Call::parse("declare i1 @_FortranAioInputReal64(ptr, ptr)", "_FortranA").is_none());
    }

    #[test]
    fn escapes_stand_for_one_byte_each() {
        assert_eq!(escape("a\"é".as_bytes()), "a\\22\\C3\\A9");
        assert_eq!(unescaped_len("a\\22\\\\b"), 4);
    }
}
