//! Tells the copy of a struct's padding from the use of an undefined value.
//!
//! An optimiser splits a struct's copy into a load for each member and for each gap. All of those
//! keep the copy's line and column, whereas the read of a member has a column of its own.

use simrun_events::findings::{Frame, SourceFrame};

use crate::symbols::Symbols;

/// Whether the innermost call on a stack is one piece of such a copy, or nothing says otherwise.
pub fn is_struct_copy(stack: &[Frame]) -> bool {
    let mut symbols = Symbols::default();
    let Some((frame, own)) = stack.iter().find_map(|frame| {
        Some((frame, symbols.stack(std::slice::from_ref(frame)).into_iter().next()?))
    }) else {
        return false;
    };
    let mut calls = symbols.calls_near(frame).into_iter();
    let is_same_place =
        |offset| symbols.stack(&[Frame { offset, ..frame.clone() }]).first() == Some(&own);
    own.line.is_none() || !is_update(&own) && calls.any(is_same_place)
}

/// The load and the store of `+=` or `++` share a place too: that of the operator.
fn is_update(frame: &SourceFrame) -> bool {
    let code = || {
        let source = std::fs::read(frame.file.as_ref()?).ok()?;
        let line = source.split(|byte| *byte == b'\n').nth(frame.line? as usize - 1)?;
        Some(line.get(frame.column? as usize - 1..)?.to_vec())
    };
    code().is_some_and(|code| {
        matches!(
            code[..],
            [b'+' | b'-' | b'/' | b'%' | b'|' | b'^' | b'<' | b'>', ..] | [b'*' | b'&', b'=', ..]
        )
    })
}
