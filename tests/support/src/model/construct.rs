//! List items, and random ones.

use std::ops::Range;

use proptest::bool::weighted;
use proptest::prelude::*;

use super::WORDS;
use super::state::POINTER_EVERY;

/// What a clause says about an item.
#[derive(Clone, Copy, Debug, Default)]
pub struct Modifiers {
    /// It is copied to the device.
    pub to: bool,
    /// It is copied back to the host.
    pub from: bool,
    /// It is copied whatever its reference count.
    pub always: bool,
    /// Its reference count is set to zero.
    pub delete: bool,
    /// It must be mapped already.
    pub present: bool,
    /// `ompx_hold`: it uses the count that `target exit data` cannot lower.
    pub hold: bool,
    /// No clause names it, so a part of it that is mapped will do.
    pub implicit: bool,
}

/// A pointer through which a section is named.
#[derive(Clone, Copy, Debug)]
pub struct Attach {
    /// The word that holds the pointer.
    pub pointer: usize,
    /// As from clang 22: an item of its own, which attaches only if either end is newly mapped.
    /// Otherwise as from clang 19: a part of the section's item, which always attaches.
    pub is_separate: bool,
}

/// One list item.
#[derive(Clone, Debug)]
pub struct Item {
    /// Its words. With none, it is a pointer to look up.
    pub words: Range<usize>,
    /// Its clause.
    pub modifiers: Modifiers,
    /// The pointer that leads to it.
    pub attach: Option<Attach>,
}

/// A few words. Half are one of four blocks, so that items often meet a mapping exactly.
pub fn range() -> impl Strategy<Value = Range<usize>> {
    let block = POINTER_EVERY;
    prop_oneof![
        (0..WORDS / block).prop_map(move |index| index * block..(index + 1) * block),
        (0..WORDS, 0..=block).prop_map(|(start, len)| start..WORDS.min(start + len)),
    ]
}

fn modifiers() -> impl Strategy<Value = Modifiers> {
    let rare = (weighted(0.2), weighted(0.15), weighted(0.05), weighted(0.1), weighted(0.1));
    (weighted(0.7), weighted(0.7), rare).prop_map(|(to, from, rare)| {
        let (always, delete, present, hold, implicit) = rare;
        Modifiers { to, from, always, delete, present, hold, implicit }
    })
}

/// An item of `target` or `target enter data`.
pub fn entering() -> impl Strategy<Value = Item> {
    let attach = (0..WORDS / POINTER_EVERY, any::<bool>())
        .prop_map(|(index, is_separate)| Attach { pointer: index * POINTER_EVERY, is_separate });
    (range(), modifiers(), prop::option::weighted(0.3, attach)).prop_map(|(words, all, attach)| {
        // What no clause names has no modifiers and no pointer.
        let (modifiers, attach) = match all.implicit {
            true => {
                (Modifiers { to: true, from: true, implicit: true, ..Default::default() }, None)
            }
            false => (Modifiers { delete: false, ..all }, attach),
        };
        Item { words, modifiers, attach }
    })
}

/// An item of `target exit data`, or of the end of `target data`.
pub fn leaving() -> impl Strategy<Value = Item> {
    (range(), modifiers()).prop_map(|(words, all)| {
        let modifiers = Modifiers { delete: all.delete && !all.hold, implicit: false, ..all };
        Item { words, modifiers, attach: None }
    })
}
