//! Sections that flang 22 passes wrongly to `target update`.
//!
//! flang passes every section as one run of bytes. It drops a step from the item's text as well,
//! and then passes the start of the array with an unrelated length. So a fault shows only where
//! that run contradicts the bounds in the text, or the descriptor of an allocatable or a pointer.

use simrun_core::{Error, MapItem, VariableName};
use simrun_plugin_api::HostAddr;
use simrun_sys::fortran::{Array, Dimension};

/// One subscript. A value is `None` where the text has a variable, or omits an unknown bound.
#[derive(Clone, Copy)]
struct Subscript {
    is_index: bool,
    first: Option<i64>,
    count: Option<usize>,
}

/// flang counts the offset into a character array in characters rather than in elements, and the
/// length too if there is a descriptor. Nothing tells that from the other faults.
const CHARACTERS: &str =
    "flang also misplaces any section of a character array: update all of such an array";

/// Why the bytes of `data` cannot be trusted to be the section that `name` spells, if they cannot.
pub(super) fn fault(
    name: VariableName<'_>,
    data: &MapItem<'_>,
    shape: Option<&Array>,
) -> Option<Error> {
    let text = name.expression()?;
    let subscripts = subscripts(&text, shape)?;
    let mut counts = subscripts.iter().filter_map(|subscript| subscript.count);
    let known = counts.try_fold(shape.map_or(1, |it| it.element_len), usize::checked_mul)?;
    if data.len == 0 || known == 0 {
        return None;
    }
    let unknowns = subscripts.iter().filter(|subscript| subscript.count.is_none()).count();
    if !data.len.is_multiple_of(known) || shape.is_some() && unknowns == 0 && data.len != known {
        let message = format!(
            "flang passed {} bytes for {name}, which cannot be its size: it drops the step of a section",
            data.len
        );
        return Some(
            Error::invalid(message)
                .note("update one element at a time, in a loop")
                .note(CHARACTERS),
        );
    }
    let has_gaps = match shape {
        Some(shape) => has_gaps(&subscripts, shape, (unknowns == 1).then_some(data.len / known)),
        // The base of a component is its parent's, so its offset says nothing.
        None => !text.contains('%') && starts_amid_a_column(&subscripts, data),
    };
    if has_gaps {
        let message =
            format!("flang passed {name} as one run of bytes, which cannot be that section");
        return Some(
            Error::invalid(message).note("update one column at a time, in a loop").note(CHARACTERS),
        );
    }
    is_misplaced(&subscripts, shape?, data.begin).then(|| {
        Error::invalid(format!(
            "flang passes a wrong address for {name}, which has a plain subscript before the last one"
        ))
        .note("write each plain subscript as a section, such as `i:i` for `i`")
    })
}

/// Whether a part of one dimension is followed by several indices of a later one. `unknown` is the
/// count of the one subscript whose text does not give it.
fn has_gaps(subscripts: &[Subscript], shape: &Array, unknown: Option<usize>) -> bool {
    let counts = subscripts.iter().map(|subscript| subscript.count.or(unknown));
    let is_partial = |(count, bounds): &(Option<usize>, &Dimension)| {
        count.is_some_and(|count| (count as i64) < bounds.extent)
    };
    let mut later = counts.zip(shape.dimensions()).skip_while(|it| !is_partial(it)).skip(1);
    later.any(|(count, _)| count.is_some_and(|count| count > 1))
}

/// Without a descriptor, gaps show only in this way: several whole columns would start a whole
/// number of columns into the array.
fn starts_amid_a_column(subscripts: &[Subscript], data: &MapItem<'_>) -> bool {
    let outermost = subscripts.iter().rfind(|subscript| !subscript.is_index);
    let columns = outermost.and_then(|subscript| subscript.count).filter(|count| *count > 1);
    let offset = data.begin.0.checked_sub(data.base.0);
    columns.zip(offset).is_some_and(|(count, offset)| !offset.is_multiple_of(data.len / count))
}

/// In an array with a descriptor, flang takes a dimension with a plain subscript to have an extent
/// of 1. That does no harm if every later dimension starts at its lower bound.
fn is_misplaced(subscripts: &[Subscript], shape: &Array, begin: HostAddr) -> bool {
    let mut dimensions = subscripts.iter().zip(shape.dimensions());
    let mut unit = shape.element_len;
    for (subscript, bounds) in dimensions.by_ref() {
        if subscript.is_index && bounds.extent > 1 {
            break;
        }
        unit = unit.saturating_mul(bounds.extent as usize);
    }
    // Any other start would have moved the address by at least one unit of that dimension.
    begin.0.wrapping_sub(shape.data) >= unit
        && dimensions.any(|(subscript, bounds)| subscript.first != Some(bounds.lower))
}

/// The subscripts in the parentheses at the end of `text`.
fn subscripts(text: &str, shape: Option<&Array>) -> Option<Vec<Subscript>> {
    let inner = text.strip_suffix(')')?;
    // The subscripts, last first, each with the place of its colon.
    let (mut pieces, mut end, mut colon, mut depth) = (Vec::new(), inner.len(), None, 0);
    for (at, byte) in inner.bytes().enumerate().rev() {
        match (byte, depth) {
            (b')', _) => depth += 1,
            (b'(' | b',', 0) => {
                pieces.push(match colon.take() {
                    Some(colon) => (&inner[at + 1..colon], Some(&inner[colon + 1..end])),
                    None => (&inner[at + 1..end], None),
                });
                end = at;
                if byte == b'(' {
                    break;
                }
            }
            (b'(', _) => depth -= 1,
            (b':', 0) => colon = Some(at),
            _ => {}
        }
    }
    if pieces.is_empty() || shape.is_some_and(|shape| shape.dimensions().len() != pieces.len()) {
        return None;
    }
    let read = |(index, (first, last)): (usize, (&str, Option<&str>))| {
        let bounds = shape.map(|shape| shape.dimensions()[index]);
        let first = bound(first, bounds.map(|it| it.lower));
        let count = last.map_or(Some(1), |last| {
            let upper = bounds.and_then(|it| it.lower.checked_add(it.extent)?.checked_sub(1));
            let count = bound(last, upper)?.checked_sub(first?)?.checked_add(1)?;
            Some(count.max(0) as usize)
        });
        Subscript { is_index: last.is_none(), first, count }
    };
    Some(pieces.into_iter().rev().enumerate().map(read).collect())
}

/// A number, which may have a kind as in `4_8`, or `omitted` if there is no text.
fn bound(text: &str, omitted: Option<i64>) -> Option<i64> {
    if text.is_empty() {
        return omitted;
    }
    let (digits, kind) = text.split_once('_').unwrap_or((text, "4"));
    kind.parse::<u8>().ok().and(digits.parse().ok())
}
