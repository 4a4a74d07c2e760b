//! Finds the pointer that has led a kernel to host memory, among its arguments and the mapped data.
//!
//! The host's copy of that data is searched, since a device may be gone after a crash. A pointer that is
//! not attached has the same value on both sides.

use std::ops::Range;

use simrun_core::{ItemKind, MapFlags, MapItem, VariableName};
use simrun_events::findings::{HostPointer, SourcePlace, Within};
use simrun_plugin_api::HostAddr;

use crate::instance::runtime;

/// How far past a pointer an access may lie for that pointer to be the one that was followed.
const REACH: usize = 1 << 32;
/// How much of one object is searched for pointers, and of all objects.
const SEARCHED_BYTES: (usize, usize) = (4 << 20, 256 << 20);
/// The most pointers that are passed on. Numbers that only look like addresses may be among them.
const CANDIDATES: usize = 8;

/// Some host bytes with a copy on the device, under one of their names.
struct Holder {
    bytes: Range<usize>,
    base: usize,
    /// What the pointers in it have in common.
    pointer: HostPointer,
    /// Whether the name is that of a pointer to the bytes.
    is_behind_pointer: bool,
}

fn named(name: VariableName<'_>) -> Option<HostPointer> {
    let (item, declared_at) = (name.expression()?.into(), name.declaration_line());
    Some(HostPointer { item, declared_at, ..HostPointer::default() })
}

/// The pointers that lie nearest below a host address, for a construct that has just run with these items.
pub(super) fn leading_to(address: usize, device: i64, items: &[MapItem<'_>]) -> Vec<HostPointer> {
    let mut earlier = Vec::new();
    runtime().visit_mappings(device, |it| {
        let mapped_at = SourcePlace::of(it.site);
        let pointer = named(it.name).map(|it| HostPointer { mapped_at, was_present: true, ..it });
        earlier.push((it.host.0..it.host.0 + it.len, pointer));
    });
    let mapping_at = |at: usize| earlier.iter().map(|it| &it.0).find(|bytes| bytes.contains(&at));
    let bytes_of = |item: &MapItem<'_>| item.begin.0..item.begin.0 + item.len;
    let holds_data =
        |item: &&MapItem<'_>| matches!(item.kind, ItemKind::Storage | ItemKind::Private);
    let is_mapped = |at: usize| {
        mapping_at(at).is_some()
            || items.iter().filter(holds_data).any(|it| bytes_of(it).contains(&at))
    };
    let distance = |value: usize| Some(address.wrapping_sub(value)).filter(|it| *it < REACH);

    let (mut found, mut holders) = (Vec::new(), Vec::new());
    for item in items.iter().filter(|it| holds_data(it) || it.kind == ItemKind::Literal) {
        let Some(pointer) = named(item.name) else { continue };
        let (is_explicit, mapping) =
            (!item.flags.contains(MapFlags::IMPLICIT), mapping_at(item.begin.0));
        let pointer = HostPointer { is_explicit, was_present: mapping.is_some(), ..pointer };
        let base = item.base.0;
        match mapping {
            _ if item.kind == ItemKind::Literal => {
                found.extend(distance(base).map(|it| (it, pointer)))
            }
            _ if item.len > 0 => holders.push(Holder {
                bytes: bytes_of(item),
                base,
                pointer,
                is_behind_pointer: false,
            }),
            Some(mapping) => holders.push(Holder {
                bytes: base..mapping.end,
                base,
                pointer,
                is_behind_pointer: true,
            }),
            None if is_mapped(item.begin.0) => {}
            None => found.extend(distance(base).map(|it| (it, pointer))),
        }
    }
    holders.extend(earlier.iter().filter_map(|(bytes, pointer)| {
        Some(Holder {
            bytes: bytes.clone(),
            base: bytes.start,
            pointer: pointer.clone()?,
            is_behind_pointer: false,
        })
    }));
    let is_attached = |at: usize| {
        let attaches =
            |item: &MapItem<'_>| item.pointer == Some(HostAddr(at)) && is_mapped(item.begin.0);
        runtime().is_attached(device, HostAddr(at)) || items.iter().any(attaches)
    };
    let mut budget = SEARCHED_BYTES.1;
    for Holder { bytes, base, pointer, is_behind_pointer } in holders {
        let searched = bytes.len().min(SEARCHED_BYTES.0).min(budget);
        budget -= searched;
        let words = read_words(bytes.start..bytes.start + searched);
        let mut near: Vec<_> =
            words.filter_map(|(at, value)| Some((distance(value)?, at))).collect();
        near.sort_unstable();
        for (distance, at) in near.into_iter().take(CANDIDATES).filter(|(_, at)| !is_attached(*at))
        {
            let (offset, offset_from_base) = (at - bytes.start, at.wrapping_sub(base));
            let within =
                Some(Within { offset, offset_from_base, len: bytes.len(), is_behind_pointer });
            found.push((distance, HostPointer { within, ..pointer.clone() }));
        }
    }
    // The sort is stable, so among equals the construct's own items come first.
    found.sort_by_key(|(distance, _)| *distance);
    let is_target_mapped = is_mapped(address);
    let is_target_constant =
        simrun_sys::process::mapped_at(address).is_some_and(|(_, is_writable)| !is_writable);
    let complete = |(_, pointer)| HostPointer { is_target_mapped, is_target_constant, ..pointer };
    found.into_iter().take(CANDIDATES).map(complete).collect()
}

/// The address and value of each aligned word in host memory that the program may since have freed.
fn read_words(bytes: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    const WORD: usize = size_of::<usize>();
    let start = bytes.start.next_multiple_of(WORD);
    let mut words = vec![[0; WORD]; bytes.end.saturating_sub(start) / WORD];
    _ = simrun_sys::process::read_memory(start, words.as_flattened_mut());
    (start..).step_by(WORD).zip(words.into_iter().map(usize::from_ne_bytes))
}
