//! Tells the loads that use no value from real reads of undefined or stale bytes.
//!
//! To set a bit-field, the compiled code loads the whole word and stores it again. And an optimiser splits
//! the copy of a struct into a load for each member and each gap, of which some may be undefined, as in an
//! empty `std::optional`. The hooks get only an address and a size, so the machine code and
//! the source are asked.

use simrun_events::findings::{Frame, Kind, RawFinding, SourceFrame};

use crate::machine_code::{Fate, Load};
use crate::source::{Source, is_word};
use crate::symbols::Symbols;

pub fn is_harmless_load(raw: &RawFinding, symbols: &mut Symbols) -> bool {
    let (Kind::UninitializedRead | Kind::StaleRead, Some(defined_nearby)) =
        (raw.kind, &raw.defined_nearby)
    else {
        return false;
    };
    let mut position = |frame: &_| symbols.stack(std::slice::from_ref(frame)).into_iter().next();
    let Some((frame, own)) = raw.stack.iter().find_map(|frame| Some((frame, position(frame)?)))
    else {
        return false;
    };
    let Some((start, code)) = symbols.function_at(frame) else { return false };
    let Some(load) = Load::follow(code, frame.offset - start) else { return false };
    let is_stored_again = load
        .calls
        .iter()
        .any(|&(call, distance)| start + call > frame.offset && distance == Some(0));
    if load.fate == Fate::StoredBack || is_stored_again && is_assignment(&own) {
        return true;
    }
    // All the pieces of a copy keep its line and column. A copy of nothing but undefined bytes counts.
    let is_piece_of_copy = |&(call, distance): &(usize, Option<isize>)| {
        let is_defined = match distance {
            Some(distance) => defined_nearby.contains(&distance),
            None => raw.may_be_padding,
        };
        is_defined
            && symbols.stack(&[Frame { offset: start + call, ..frame.clone() }]).first()
                == Some(&own)
    };
    raw.kind == Kind::UninitializedRead
        && load.fate == Fate::Unknown
        && load.calls.iter().any(is_piece_of_copy)
}

/// Whether the source only assigns or initialises something at the position of a load. No such code
/// loads what it stores to, unless that is a bit-field.
fn is_assignment(frame: &SourceFrame) -> bool {
    let Some((source, line)) = frame.file.as_deref().and_then(Source::read).zip(frame.line) else {
        return false;
    };
    let Some(at) = source.on_line(line).find(|at| Some(source.tokens[*at].column) == frame.column)
    else {
        return false;
    };
    let is_constructor = frame.function.as_deref().is_some_and(|name| {
        let path = name.split('(').next().unwrap_or(name);
        path.rsplit_once("::")
            .is_some_and(|(class, own)| class.split(|it| !is_word(it)).any(|it| it == own))
    });
    let initialises = match source.texts(at.saturating_sub(1)..at + 2)[..] {
        [":" | ",", _, "(" | "{"] | [_, _, ":"] => is_constructor,
        _ => false,
    };
    !source.is_fortran && (matches!(source.text(at), "=" | "{") || initialises)
}
