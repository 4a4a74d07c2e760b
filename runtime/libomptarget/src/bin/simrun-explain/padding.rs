//! Tells the copy of a struct's padding from the use of an undefined value.
//!
//! An optimiser splits a struct's copy into a load for each member and for each gap. All of those
//! keep the copy's line and column, whereas the read of a member has a column of its own.
//!
//! This is a heuristic. The hooks get only an address and a size, and debug information does not say
//! which type an instruction loads, so the source position is all there is to go by. It is applied only
//! to loads that lie where padding could.

use simrun_events::findings::{Frame, SourceFrame};

use crate::symbols::Symbols;

/// Whether the innermost call on a stack is one piece of such a copy. Without line numbers every load
/// counts as one, since a correct program would otherwise get findings.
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

/// Whether the source has an operator such as `+=` or `++` at a frame's position. The load and the store
/// of such an operator share a position too, but the load is a real use of the value.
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
