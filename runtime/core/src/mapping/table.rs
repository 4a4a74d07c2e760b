//! The mappings of one device, which never overlap, and lookups among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use simrun_plugin_api::{DeviceAddr, Event, HostAddr, MemoryKind};
use slab::Slab;
use smallvec::SmallVec;

use super::entries::{Key, Mapping, Owner, Texts, Ticket};
use super::index::{Index, Span};
use crate::MappingView;

/// One value for each item of a construct; few constructs need the heap for it.
pub(super) type PerItem<T> = SmallVec<[T; 12]>;

#[derive(Default)]
pub(super) struct Table {
    pub(super) entries: Slab<Mapping>,
    by_begin: Index,
    pub(super) texts: Texts,
    last_ticket: Ticket,
    pub(super) transits: Transits,
    pub(super) pins: Pins,
    /// The kind and size of each buffer from `omp_target_alloc` and its relatives.
    pub(super) buffers: BTreeMap<DeviceAddr, (MemoryKind, usize)>,
    /// The kernels that have started, or are about to.
    pub(super) kernels: u64,
    /// Whether an image has brought variables whose values live on the device.
    pub(super) has_variables: bool,
    /// Whether the program has been given the device address of one, and so can write to it directly.
    pub(super) has_exposed_variables: bool,
    /// Whether a failed construct has ended a mapping that owed a copy back.
    pub(super) has_lost_results: bool,
}

impl Table {
    pub(super) fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// Makes a mapping as part of the latest visit. `complete` adds to a bare one of the runtime's.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        begin: HostAddr,
        end: HostAddr,
        complete: impl FnOnce(Mapping) -> Mapping,
    ) -> Key {
        let key = self.entries.insert(complete(Mapping::new(begin, end, self.last_ticket)));
        self.by_begin.insert(Span { begin, end, key });
        key
    }

    /// Removes a mapping, and returns its memory.
    #[inline(always)]
    pub(super) fn remove(&mut self, key: Key) -> DeviceAddr {
        let Mapping { begin, device, .. } = self.entries.remove(key);
        self.by_begin.remove(begin);
        device
    }

    #[inline]
    pub(super) fn view(&self, key: Key) -> MappingView<'_> {
        self.entries[key].view(&self.texts)
    }

    /// The last mapping that shares a byte with `begin..end`.
    #[inline(always)]
    pub(super) fn last_overlap(&self, begin: HostAddr, end: HostAddr) -> Option<&Span> {
        self.by_begin.floor(HostAddr(end.0.saturating_sub(1))).filter(|span| span.end > begin)
    }

    /// The mappings that share a byte with `begin..end`, last first.
    #[inline]
    pub(super) fn overlapping(
        &self,
        begin: HostAddr,
        end: HostAddr,
    ) -> impl Iterator<Item = &Span> {
        std::iter::successors(self.last_overlap(begin, end), move |span| {
            if span.begin > begin { self.last_overlap(begin, span.begin) } else { None }
        })
    }

    /// The mapping that holds all of `len` bytes, at least one, from `begin`.
    #[inline]
    pub(super) fn containing(&self, begin: HostAddr, len: usize) -> Option<Key> {
        self.by_begin.floor(begin).filter(|span| span.holds(begin, len)).map(|span| span.key)
    }

    /// The mapping that a pointer refers to: the one that it points into, or else a neighbour whose
    /// extended address range (from its base address to its data) takes it in.
    pub(super) fn pointed_to(&self, address: HostAddr) -> Option<Key> {
        let below = self.by_begin.floor(address);
        let base = |span: &Span| self.entries[span.key].base;
        let reaches_up = |span: &&Span| span.begin < base(span) && address <= base(span);
        (below.filter(|span| address < span.end))
            .or_else(|| self.by_begin.above(address).filter(|span| base(span) <= address))
            .or_else(|| below.filter(reaches_up))
            .map(|span| span.key)
    }

    pub(super) fn views(&self) -> impl Iterator<Item = MappingView<'_>> {
        self.by_begin.spans().map(|span| self.view(span.key))
    }

    /// The bytes that mappings and buffers take. It walks them all, so it is for messages only.
    pub(super) fn bytes_in_use(&self) -> usize {
        let allocated =
            |mapping: &&Mapping| mapping.owner == Owner::Runtime && !mapping.device.is_null();
        let mapped = self.entries.iter().map(|(_, mapping)| mapping).filter(allocated);
        let buffers = self.buffers.values().filter(|(kind, _)| *kind == MemoryKind::Device);
        mapped.map(Mapping::len).chain(buffers.map(|(_, len)| *len)).sum()
    }

    /// Notes that the program is given the device address of a mapping.
    pub(super) fn expose(&mut self, key: Key) {
        self.has_exposed_variables |= matches!(self.entries[key].owner, Owner::Image(_));
    }

    /// What the device may hold that the host does not.
    pub(super) fn data_on_device_alone(&self) -> Option<&'static str> {
        if self.entries.iter().any(|(_, mapping)| !matches!(mapping.owner, Owner::Image(_))) {
            Some("data is mapped on this device")
        } else if self.has_lost_results {
            Some("another thread's results were still on this device")
        } else if !self.buffers.is_empty() {
            Some("the program has buffers from omp_target_alloc on this device")
        } else if self.has_variables && self.kernels > 0 {
            Some("kernels may have changed `declare target` variables on this device")
        } else if self.has_exposed_variables {
            Some("the program has the address of a `declare target` variable on this device")
        } else {
            None
        }
    }
}

/// A construct's ticket, with the event that follows its copies once they are all queued.
pub(super) type Transit = (Ticket, Option<Arc<Event>>);

/// The constructs that are copying now: at most one for each thread.
#[derive(Default)]
pub(super) struct Transits {
    pub(super) open: Vec<Transit>,
    pub(super) waiters: usize,
}

impl Transits {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn open(&mut self, ticket: Ticket) {
        self.open.push((ticket, None));
    }
}

/// The device memory that updates are copying to or from.
#[derive(Default)]
pub(super) struct Pins(FxHashMap<DeviceAddr, Pin>);

#[derive(Default)]
struct Pin {
    count: usize,
    is_unmapped: bool,
}

impl Pins {
    /// Notes that the mapping of `memory` has ended. Returns the memory if it can be freed now.
    #[inline]
    pub(super) fn unmap(&mut self, memory: DeviceAddr) -> Option<DeviceAddr> {
        let Some(pin) = self.0.get_mut(&memory) else { return Some(memory) };
        pin.is_unmapped = true;
        None
    }

    pub(super) fn pin(&mut self, memory: DeviceAddr) {
        self.0.entry(memory).or_default().count += 1;
    }

    /// Returns the memory if the caller must free it.
    pub(super) fn unpin(&mut self, memory: DeviceAddr) -> Option<DeviceAddr> {
        let pin = self.0.get_mut(&memory)?;
        pin.count -= 1;
        (pin.count == 0 && self.0.remove(&memory)?.is_unmapped).then_some(memory)
    }
}
