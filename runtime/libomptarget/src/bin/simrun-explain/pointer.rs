//! Guesses from a line of source which of its pointers was followed. No debug information says.

use crate::source::is_word;

/// The pointer that `line` follows. `holders` are clause items that are or that contain it.
pub fn likeliest(line: &str, holders: &[String]) -> Option<String> {
    let followed = followed_pointers(line);
    let is_held = |pointer: &&String| holders.iter().any(|holder| root(holder) == root(pointer));
    let is_member = |pointer: &&String| root(pointer).len() < pointer.len();
    let only = || followed.first().filter(|first| followed.iter().all(|other| other == *first));
    let held = followed.iter().filter(is_held).max_by_key(|pointer| is_member(pointer));
    held.or_else(only).or_else(|| followed.iter().find(is_member)).cloned()
}

/// The variable that an expression starts with.
pub fn root(expression: &str) -> &str {
    let expression = expression.strip_prefix("this->").unwrap_or(expression);
    expression.split(|character| !is_word(character)).next().unwrap_or_default()
}

/// For each chain such as `a.b[i]->c`, the part before its last dereference: `a.b[i]`.
fn followed_pointers(line: &str) -> Vec<String> {
    let code = line.split("//").next().unwrap_or(line);
    let starts = code.char_indices().filter(|&(at, first)| {
        let before = &code[..at];
        let continues =
            before.ends_with(is_word) || before.ends_with('.') || before.ends_with("->");
        is_word(first) && !first.is_numeric() && !continues
    });
    let pointer = |(start, _)| {
        let (end, last_dereference) = chain(&code[start..]);
        let is_starred = code[..start].strip_suffix('*').is_some_and(|before| {
            !before.trim_end().ends_with(|last| is_word(last) || last == ')' || last == ']')
        });
        let len = if is_starred { end } else { last_dereference? };
        Some(code[start..start + len].to_owned())
    };
    starts.filter_map(pointer).collect()
}

/// The length of the chain that `code` starts with, and where its last `[` or `->` is.
fn chain(code: &str) -> (usize, Option<usize>) {
    let (mut depth, mut last) = (0, None);
    for (at, character) in code.char_indices() {
        let is_arrow = code[at..].starts_with("->");
        match character {
            '[' | '-' if depth == 0 && (character == '[' || is_arrow) => last = Some(at),
            '>' if code[..at].ends_with('-') => {}
            _ if depth > 0 || is_word(character) || character == '.' => {}
            _ => return (at, last),
        }
        depth += i32::from(character == '[') - i32::from(character == ']');
    }
    (code.len(), last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pointer_is_the_one_that_its_holder_leads_to() {
        for (line, holder, pointer) in [
            ("  v.data[i] = i; // x[0]", "v", "v.data"),
            ("sum += w[r] * m[r][0];", "m[0:4]", "m[r]"),
            ("out[i] = list->next->value;", "list[0:1]", "list->next"),
            ("y[0] = a*b + *p;", "p", "p"),
            ("data[k] = 1;", "", "data"),
            ("y[i] = s.x[index[i]];", "", "s.x"),
        ] {
            assert_eq!(likeliest(line, &[holder.into()]).unwrap(), pointer, "{line}");
        }
        assert_eq!(likeliest("a[i] = b[i];", &[]), None);
    }
}
