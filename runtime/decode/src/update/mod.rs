//! The items of `target update`, which alone may be sections with steps and gaps.
//!
//! The compilers lose parts of such sections. What they pass is put together with the clause's
//! text, where there is one. If that determines the elements, the item selects them. If something
//! is visibly missing, the item carries an error that says what to write instead, and the core
//! stops with it unless there is nothing to copy. Nothing is guessed.

mod clause;
mod fortran;
mod records;

use simrun_core::{Error, ItemKind, MapFlags, MapItem, Section, Selection};
use simrun_plugin_api::HostAddr;
use simrun_sys::fortran::Array;

use self::clause::{Clause, Subscript, Value};
pub use self::records::Dimension;
use self::records::Records;
use crate::bits::{NON_CONTIG, PTR_AND_OBJ, parent};
use crate::{MapArrays, RawItem};

/// One `target update`, whose items have been decoded as if all were contiguous.
pub(crate) struct Update<'a, 'b> {
    pub(crate) arrays: &'a MapArrays,
    pub(crate) items: &'a [MapItem<'b>],
    /// Gives the program's versions of clang. It is asked only if that matters.
    pub(crate) compilers: &'a dyn Fn() -> Vec<u32>,
}

/// An item's selection, and the bytes in which that lies. If the end is not known, there are none,
/// and they begin at the lowest address that the item can have.
pub(crate) struct Selected {
    pub(crate) selection: Selection,
    begin: HostAddr,
    end: HostAddr,
}

impl Selected {
    fn known(section: Section) -> Self {
        Self { begin: section.begin(), end: section.end(), selection: Selection::Known(section) }
    }

    fn refused(lowest: HostAddr, error: Error) -> Self {
        let selection = Selection::Unclear { candidates: Vec::new(), error };
        Self { selection, begin: lowest, end: lowest }
    }

    fn one_of(mut candidates: Vec<Section>, lowest: HostAddr, error: impl Fn() -> Error) -> Self {
        if candidates.len() == 1 {
            return Self::known(candidates.remove(0));
        }
        let end = candidates.iter().map(Section::end).max().unwrap_or(lowest);
        Self { selection: Selection::Unclear { candidates, error: error() }, begin: lowest, end }
    }

    pub(crate) fn apply_to<'a>(&'a self, item: &mut MapItem<'a>) {
        item.kind = ItemKind::Strided(&self.selection);
        (item.begin, item.len) = (self.begin, self.end - self.begin);
    }
}

impl Update<'_, '_> {
    /// What the item selects, unless that is just the bytes that it has.
    ///
    /// # Safety
    /// The items must be those of the arrays, which must be as the compiler makes them.
    #[inline]
    pub(crate) unsafe fn select(&self, index: usize) -> Option<Selected> {
        let item = &self.items[index];
        if item.kind != ItemKind::Storage || !item.flags.intersects(MapFlags::TO | MapFlags::FROM) {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.raw(index).bits & NON_CONTIG != 0 {
                Some(self.recorded(index))
            } else if item.name.0.starts_with(b";/") {
                self.check_fortran(index)
            } else if item.name.0.iter().filter(|byte| **byte == b':').count() >= 2 {
                with_dropped_step(item, self.raw(index).bits)
            } else {
                None
            }
        }
    }

    /// # Safety
    /// As for `select`.
    unsafe fn raw(&self, index: usize) -> RawItem {
        // SAFETY: the arrays are as long as the items.
        unsafe { self.arrays.get(index).0 }
    }

    /// An item that comes with records, whose address takes the place of its first byte.
    ///
    /// # Safety
    /// As for `select`.
    #[cold]
    unsafe fn recorded(&self, index: usize) -> Selected {
        let item = &self.items[index];
        let name = item.name;
        let clause = name.expression().map(|text| Clause::parse(&text)).unwrap_or_default();
        // SAFETY: the caller's promise; such an item's begin points to its records.
        let found = unsafe {
            let records = || Records::read(item.begin.as_ptr(), item.len, &clause.subscripts);
            self.first_byte_of_member(index).and_then(|first_byte| Some((first_byte, records()?)))
        };
        let Some((first_byte, records)) = found else {
            let message = format!("clang left out the place or shape of a strided section: {name}");
            let error = Error::invalid(message).note(
                "give the section a directive of its own; if it is in a struct, name it through a pointer variable",
            );
            // The records may have landed in another item, so no address can be trusted.
            return Selected::refused(HostAddr::NULL, error);
        };

        let unrecorded = clause.subscripts.len().saturating_sub(records.dimensions.len());
        let (leading, subscripts) = clause.subscripts.split_at(unrecorded);
        let is_moved = clause.has_arithmetic || leading.iter().any(|it| it.start() != Some(0));
        if is_moved && first_byte.is_none() {
            let message =
                format!("clang does not record the offset that comes before the section in {name}");
            let error = Error::invalid(message).note(
                "put the address in a pointer variable first: for `a[i][0:n:2]`, set `p = a[i]` and update `p[0:n:2]`",
            );
            // Pointer arithmetic can also lead below the base.
            let lowest = if clause.has_arithmetic { HostAddr::NULL } else { item.base };
            return Selected::refused(lowest, error);
        }
        let candidates = records.sections(item.base, first_byte, subscripts, self.compilers);
        Selected::one_of(candidates.unwrap_or_default(), first_byte.unwrap_or(item.base), || {
            let message = format!("clang does not record enough to tell which rows {name} selects");
            Error::invalid(message).note(if subscripts.is_empty() {
                "compile with -g or -gline-tables-only, and write the starts and steps of the outer dimensions as numbers"
            } else {
                "give every length, and make the outer dimensions start at 0: for `a[i:n:k][0:m:2]`, set `p = &a[i]` and update `p[0:n:k][0:m:2]`"
            })
        })
    }

    /// The records of a struct's member leave out the member's place. But the struct's own item
    /// starts at the first byte of the lowest member that the directive names.
    ///
    /// Returns `Some(None)` if the item is no such member, and `None` if its place is lost.
    ///
    /// # Safety
    /// As for `select`.
    unsafe fn first_byte_of_member(&self, index: usize) -> Option<Option<HostAddr>> {
        // SAFETY: the caller's promise.
        let bits = |index| unsafe { self.raw(index).bits };
        let owner = parent(bits(index)).filter(|_| bits(index) & PTR_AND_OBJ == 0);
        let Some(start) = owner.and_then(|owner| Some(self.items.get(owner)?.begin)) else {
            return Some(None);
        };
        let could_be_lowest = |other: usize| {
            self.items[other].begin == start
                || other != index && bits(other) & (NON_CONTIG | PTR_AND_OBJ) != 0
        };
        let mut members = (0..self.items.len()).filter(|other| parent(bits(*other)) == owner);
        (!members.any(could_be_lowest)).then_some(Some(start))
    }

    /// An item from flang. An allocatable or a pointer comes as its descriptor, which has the name,
    /// and shortly afterwards as the data that the descriptor points to.
    ///
    /// # Safety
    /// As for `select`.
    unsafe fn check_fortran(&self, index: usize) -> Option<Selected> {
        // SAFETY: the caller's promise.
        let bits = |index| unsafe { self.raw(index).bits };
        let describes = |descriptor: usize, data: usize| {
            bits(data) & PTR_AND_OBJ != 0 && self.items[data].base == self.items[descriptor].begin
        };
        let (item, count) = (&self.items[index], self.items.len());
        let (name, shape) = if bits(index) & PTR_AND_OBJ != 0 {
            // An item for the descriptor's first word comes in between.
            let is_whole = |other: &usize| self.items[*other].len > size_of::<HostAddr>();
            let descriptor = (0..index).rev().filter(is_whole).find(|it| describes(*it, index))?;
            let descriptor = &self.items[descriptor];
            // SAFETY: an item that is to be copied is readable.
            let shape = unsafe { Array::read(descriptor.begin.as_ptr(), descriptor.len) }?;
            (descriptor.name, Some(shape))
        } else if (index + 1..count)
            .any(|it| describes(index, it) || parent(bits(it)) == Some(index))
        {
            return None;
        } else {
            (item.name, None)
        };
        let error = fortran::fault(name, item, shape.as_ref())?;
        Some(Selected::refused(item.begin, error))
    }
}

/// An item that clang passed as contiguous, although its last subscript has a step. clang 19 does
/// so with every such step, and clang 22 with one that it does not take for a constant. The first
/// byte is right, and the length is that of as many elements as the section has.
#[cold]
fn with_dropped_step(item: &MapItem<'_>, bits: u64) -> Option<Selected> {
    let name = item.name;
    let clause = Clause::parse(&name.expression()?);
    let (&last, before) = clause.subscripts.split_last()?;
    let length = match last {
        Subscript::Section { length, .. } => length,
        // After a section, clang would have recorded an index as a dimension.
        Subscript::Either if matches!(before.last(), Some(Subscript::Section { .. })) => {
            Value::Omitted
        }
        _ => return None,
    };
    let width = match length {
        Value::Constant(count) => item.len.checked_div(count),
        // The distance from the variable to the first element gives the size too.
        Value::Unknown if clause.is_variable && before.is_empty() && bits & PTR_AND_OBJ == 0 => {
            let offset = item.begin.0.checked_sub(item.base.0);
            offset.zip(last.start()).and_then(|(offset, start)| offset.checked_div(start))
        }
        _ => None,
    };
    let width = width.filter(|width| *width > 0 && item.len.is_multiple_of(*width));
    if last.step() == Some(1) || item.len <= width.unwrap_or(1) {
        return None;
    }
    let section = width.zip(last.step()).and_then(|(width, step)| {
        Section::new(item.begin, width, &[(item.len / width, width.checked_mul(step)?)])
    });
    Some(section.map_or_else(
        || {
            let error = Error::invalid(format!("clang dropped the step of {name}")).note(
                "write both the length and the step as numbers, or update one element at a time in a loop",
            );
            Selected::refused(item.begin, error)
        },
        Selected::known,
    ))
}
