//! A mapping, and how it is referred to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use simrun_plugin_api::{DeviceAddr, HostAddr};
use slab::Slab;
use smallvec::SmallVec;

use crate::registry::Sequence;
use crate::stream::POINTER_SIZE;
use crate::{MappingView, Site, VariableName};

/// Numbers each visit of a construct to the table, from 1.
pub(super) type Ticket = u64;

/// A mapping's place. It is reused once the mapping is gone.
pub(super) type Key = usize;

/// A mapping, remembered across a release of the lock. Its successor in that place is made after
/// the visit that saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handle {
    pub(super) key: Key,
    pub(super) seen: Ticket,
}

impl Handle {
    /// The mapping, unless it has been removed since.
    #[inline(always)]
    pub(super) fn resolve(self, entries: &mut Slab<Mapping>) -> Option<&mut Mapping> {
        entries.get_mut(self.key).filter(|mapping| mapping.created <= self.seen)
    }
}

/// Who provides a mapping's device memory. Only the runtime's own are counted and freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Runtime,
    Image(Sequence),
    /// `omp_target_associate_ptr`
    Program,
}

pub(super) struct Mapping {
    pub(super) begin: HostAddr,
    pub(super) end: HostAddr,
    /// The address that the program indexed from, which may lie outside `begin..end`.
    pub(super) base: HostAddr,
    pub(super) device: DeviceAddr,
    pub(super) owner: Owner,
    pub(super) count: u64,
    pub(super) holds: u32,
    /// The mappings that keep this one alive because it stores the pointer to them.
    pub(super) dependents: u32,
    pub(super) created: Ticket,
    /// The last visit that changed `count`, and `holds`.
    pub(super) counted: [Ticket; 2],
    /// The last visit that put it in transit.
    pub(super) transit: Ticket,
    /// Whether a construct has left its copy back to whichever ends the mapping.
    pub(super) owes_copy: bool,
    /// Whether the item that made it copies into all of it.
    pub(super) is_overwritten: bool,
    /// Where its latest copy is in the list of copies being planned. Stale unless that names it.
    pub(super) latest_copy: u32,
    pub(super) pointers: Option<Box<Pointers>>,
    pub(super) name: TextId,
    pub(super) site: TextId,
}

impl Mapping {
    #[inline(always)]
    pub(super) fn new(begin: HostAddr, end: HostAddr, created: Ticket) -> Self {
        Self {
            begin,
            end,
            base: begin,
            device: DeviceAddr::NULL,
            owner: Owner::Runtime,
            count: 0,
            holds: 0,
            dependents: 0,
            created,
            counted: [0; 2],
            transit: 0,
            owes_copy: false,
            is_overwritten: false,
            latest_copy: 0,
            pointers: None,
            name: TextId::default(),
            site: TextId::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.end - self.begin
    }

    pub(super) fn translate(&self, host: HostAddr) -> DeviceAddr {
        self.device + (host - self.begin)
    }

    pub(super) fn is_unreferenced(&self) -> bool {
        self.count | u64::from(self.holds | self.dependents) == 0
            && matches!(self.owner, Owner::Runtime)
    }

    pub(super) fn view<'a>(&self, texts: &'a Texts) -> MappingView<'a> {
        MappingView {
            host: self.begin,
            device: self.device,
            len: self.len(),
            count: (self.owner == Owner::Runtime).then_some(self.count),
            holds: self.holds,
            name: VariableName(texts.get(self.name)),
            site: Site(texts.get(self.site)),
        }
    }
}

/// The pointers in a mapping, and to it. Few mappings have any, so these are kept out of line.
#[derive(Default)]
pub(super) struct Pointers {
    /// The attached pointers in it, which copies leave alone.
    pub(super) attached: Attached,
    /// The mappings that exist only to store a pointer to this one.
    pub(super) holders: SmallVec<[Handle; 1]>,
    /// Whether a write of one has failed, so that the device may hold another value than `attached`.
    pub(super) is_in_doubt: bool,
}

impl Mapping {
    /// The attached pointers that lie wholly in `begin..end`, by their offsets from `begin`, unsorted.
    pub(super) fn attached_in(
        &self,
        begin: HostAddr,
        end: HostAddr,
    ) -> impl Iterator<Item = (usize, DeviceAddr)> {
        (self.pointers.iter().flat_map(move |pointers| pointers.attached.within(begin..end)))
            .filter(move |(at, _)| *at + POINTER_SIZE <= end)
            .map(move |(at, value)| (at - begin, value))
    }
}

// The device's value of each attached pointer in one mapping.

/// Mappers and loops attach in ascending order, which costs only a push. No pointer is in both parts.
/// With a `BTreeMap` alone, the benchmark's `mapper_deep_copy` takes 23% longer (247 ns against 201 ns).
#[derive(Default)]
pub(super) struct Attached {
    ascending: Vec<(HostAddr, DeviceAddr)>,
    others: BTreeMap<HostAddr, DeviceAddr>,
}

impl Attached {
    /// Returns the pointer's earlier value.
    #[inline]
    pub(super) fn insert(&mut self, pointer: HostAddr, value: DeviceAddr) -> Option<DeviceAddr> {
        let is_last = self.ascending.last().is_none_or(|(last, _)| *last < pointer);
        if is_last && !self.others.contains_key(&pointer) {
            self.ascending.push((pointer, value));
            return None;
        }
        match self.position(pointer) {
            Ok(position) => Some(std::mem::replace(&mut self.ascending[position].1, value)),
            Err(_) => self.others.insert(pointer, value),
        }
    }

    pub(super) fn remove(&mut self, pointer: HostAddr) -> Option<DeviceAddr> {
        match self.position(pointer) {
            Ok(position) => Some(self.ascending.remove(position).1),
            Err(_) => self.others.remove(&pointer),
        }
    }

    /// The pointers that start in a range, in two ascending runs.
    pub(super) fn within(
        &self,
        range: Range<HostAddr>,
    ) -> impl Iterator<Item = (HostAddr, DeviceAddr)> {
        let [start, end] =
            [range.start, range.end].map(|at| self.position(at).unwrap_or_else(|gap| gap));
        let others = self.others.range(range).map(|(pointer, value)| (*pointer, *value));
        self.ascending[start..end].iter().copied().chain(others)
    }

    fn position(&self, pointer: HostAddr) -> Result<usize, usize> {
        self.ascending.binary_search_by_key(&pointer, |(at, _)| *at)
    }
}

// Copies of the compiler's names and sites, since a mapping can outlive the library that made it.

/// A text's number. The default stands for the empty text.
#[derive(Clone, Copy, Default)]
pub(super) struct TextId(u32);

/// Each distinct text, kept for good: a program has only so many.
#[derive(Default)]
pub(super) struct Texts {
    by_number: Vec<Arc<[u8]>>,
    numbers: FxHashMap<Arc<[u8]>, TextId>,
}

impl Texts {
    #[inline]
    pub(super) fn intern(&mut self, text: &[u8]) -> TextId {
        if text.is_empty() { TextId::default() } else { self.number(text) }
    }

    #[inline(never)]
    fn number(&mut self, text: &[u8]) -> TextId {
        self.numbers.get(text).copied().unwrap_or_else(|| {
            let copy = Arc::<[u8]>::from(text);
            self.by_number.push(copy.clone());
            *self.numbers.entry(copy).or_insert(TextId(self.by_number.len() as u32))
        })
    }

    pub(super) fn get(&self, TextId(number): TextId) -> &[u8] {
        number.checked_sub(1).map_or(&[], |index| &self.by_number[index as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_map_in_any_order() {
        let (mut attached, mut map) = (Attached::default(), BTreeMap::new());
        for step in 0..2000 {
            let (pointer, value) = (HostAddr(step * step / 7 % 23), DeviceAddr(step));
            match step % 3 {
                0 => assert_eq!(attached.remove(pointer), map.remove(&pointer)),
                _ => assert_eq!(attached.insert(pointer, value), map.insert(pointer, value)),
            }
            let range = HostAddr(step % 5)..HostAddr(step % 19 + 5);
            let mut found: Vec<_> = attached.within(range.clone()).collect();
            found.sort();
            assert!(found.iter().map(|(at, value)| (at, value)).eq(map.range(range)));
        }
    }
}
