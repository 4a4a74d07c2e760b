//! Leaving a construct: lower the counts, copy back, remove what is no longer referenced.

use simrun_plugin_api::DeviceAddr;

use super::entries::{Handle, Key, Owner, Ticket};
use super::prefetch::Prefetch;
use super::table::{PerItem, Table};
use super::transfer::{Direction, Transfers};
use crate::devices::Active;
use crate::stream::Stream;
use crate::{Cause, Construct, DeviceEvent, Error, MapFlags, MapItem, Result};

/// How to find the mappings that a construct leaves.
#[derive(Clone, Copy)]
pub(super) enum Release<'a> {
    /// By address, for a construct that knows nothing of its entry.
    LookUp,
    /// Those that its entry, with this ticket, gave its items. A lookup could find one that another
    /// thread has made since.
    Placed(&'a [Option<Key>], Ticket),
}

/// A mapping that an item names, and what the item took from its counts.
#[derive(Clone, Copy)]
struct Named<'a, 'b> {
    item: &'a MapItem<'b>,
    key: Key,
    /// Whether it lowered anything. A construct lowers a count only once.
    is_lowered: bool,
    count: u64,
    holds: u32,
    dependents: u32,
}

/// The working lists of one exit. They are filled in place, since moving them costs more than
/// most exits do.
#[derive(Default)]
pub(super) struct Leaving<'a, 'b> {
    named: PerItem<Named<'a, 'b>>,
    /// The visit that lowered their counts.
    ticket: Ticket,
    /// Whether that left any unreferenced.
    ends_any: bool,
    /// The memory of the mappings that were removed, to be freed without the lock.
    pub(super) unused: PerItem<DeviceAddr>,
}

pub(crate) fn exit_data(stream: &mut Stream<'_>, construct: &Construct<'_>) -> Result<()> {
    release(stream, construct.items, Release::LookUp, &[])
}

/// On failure the table is as it was. `prefetches` are those that the stream holds.
pub(super) fn release(
    stream: &mut Stream<'_>,
    items: &[MapItem<'_>],
    how: Release<'_>,
    prefetches: &[Prefetch],
) -> Result<()> {
    let device = stream.device;
    let mappings = &device.slot.mappings;
    let (mut leaving, mut downloads) = (Leaving::default(), Transfers::default());
    let mut table = mappings.lock_when_idle(device, items)?;
    if matches!(how, Release::Placed(_, entry) if !table.are_current(prefetches, entry)) {
        stream.forget_prefetched();
    }
    leaving.lower(device, &mut table, items, how, true)?;

    let ticket = leaving.ticket;
    for &Named { item, key, .. } in &leaving.named {
        let mapping = &mut table.entries[key];
        let ends = mapping.is_unreferenced();
        let is_copied =
            item.has(MapFlags::FROM) && item.len > 0 && (ends || item.has(MapFlags::ALWAYS));
        if is_copied {
            downloads.add((key, mapping), item.begin, item.end(), item.name);
        }
        mapping.owes_copy |= item.has(MapFlags::FROM) && !is_copied;
        if is_copied || ends {
            mapping.transit = ticket;
        }
    }
    if downloads.touches_mappings() {
        downloads.plan(&table, 0);
        table.transits.open(ticket);
        drop(table);
        let queued = downloads.queue(stream, Direction::FromDevice);
        let copied = stream.finish(queued);
        table = mappings.table.lock();
        mappings.end_transit_in(&mut table, ticket);
        if copied.is_err() {
            leaving.raise(&mut table);
            return copied;
        }
    }
    // Counts may also have fallen during the copies.
    if leaving.ends_any || downloads.touches_mappings() {
        leaving.remove_unreferenced(device, &mut table);
    }
    drop(table);
    device.discard(&leaving.unused);
    Ok(())
}

impl<'a, 'b> Leaving<'a, 'b> {
    /// Takes back what a construct's entry counted.
    pub(super) fn undo_entry(
        device: Active<'_>,
        table: &mut Table,
        items: &'a [MapItem<'b>],
        placed: Release<'_>,
    ) -> Self {
        let mut leaving = Self::default();
        // Only a lookup can fail.
        _ = leaving.lower(device, table, items, placed, false);
        let mut named = leaving.named.iter().map(|named| &table.entries[named.key]);
        table.has_lost_results |= named.any(|it| it.owes_copy && it.is_unreferenced());
        leaving.remove_unreferenced(device, table);
        leaving
    }

    /// Lowers the count of each mapping that the items name, under a new ticket.
    #[inline(always)]
    fn lower(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        items: &'a [MapItem<'b>],
        how: Release<'_>,
        may_delete: bool,
    ) -> Result<()> {
        let ticket = table.next_ticket();
        self.ticket = ticket;
        match how {
            Release::Placed(keys, seen) => {
                for (item, key) in items.iter().zip(keys) {
                    if let Some(key) = key.filter(|_| item.is_counted()) {
                        self.lower_one(device, table, item, Handle { key, seen }, may_delete);
                    }
                }
            }
            Release::LookUp => {
                let mut found = PerItem::new();
                look_up(device, table, items, &mut found)?;
                for &(item, key) in &found {
                    self.lower_one(device, table, item, Handle { key, seen: ticket }, may_delete);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn lower_one(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        item: &'a MapItem<'b>,
        handle: Handle,
        may_delete: bool,
    ) {
        let Some(mapping) = handle.resolve(&mut table.entries) else { return };
        let (ticket, hold) = (self.ticket, item.has(MapFlags::HOLD));
        let is_first = std::mem::replace(&mut mapping.counted[usize::from(hold)], ticket) != ticket;
        let (is_lowered, count, holds, dependents) = match (mapping.owner, hold) {
            (Owner::Runtime, false) if may_delete && item.has(MapFlags::DELETE) => {
                (true, mapping.count, 0, mapping.dependents)
            }
            (Owner::Runtime, false) if is_first => (true, mapping.count.min(1), 0, 0),
            (_, true) if is_first => (true, 0, mapping.holds.min(1), 0),
            _ => (false, 0, 0, 0),
        };
        mapping.count -= count;
        mapping.holds -= holds;
        mapping.dependents -= dependents;
        self.ends_any |= mapping.is_unreferenced();
        self.named.push(Named { item, key: handle.key, is_lowered, count, holds, dependents });
        if is_lowered {
            device.emit(|| DeviceEvent::Counted(mapping.view(&table.texts)));
        }
    }

    #[cold]
    fn raise(&self, table: &mut Table) {
        for &Named { key, count, holds, dependents, .. } in &self.named {
            if let Some(mapping) = (Handle { key, seen: self.ticket }).resolve(&mut table.entries) {
                mapping.count += count;
                mapping.holds += holds;
                mapping.dependents += dependents;
            }
        }
    }

    /// Last first, so that the next construct gets their keys in ascending order.
    #[inline]
    fn remove_unreferenced(&mut self, device: Active<'_>, table: &mut Table) {
        let (lowered, seen) = (self.named.iter().rev().filter(|it| it.is_lowered), self.ticket);
        table.end_unreferenced(
            device,
            lowered.map(|it| Handle { key: it.key, seen }),
            &mut self.unused,
        );
    }
}

/// Adds each item to `found` with every mapping that it touches.
fn look_up<'a, 'b>(
    device: Active<'_>,
    table: &Table,
    items: &'a [MapItem<'b>],
    found: &mut PerItem<(&'a MapItem<'b>, Key)>,
) -> Result<()> {
    for item in items.iter().filter(|item| item.is_counted()) {
        let (before, mut is_whole) = (found.len(), false);
        if item.len == 0 {
            found.extend(table.pointed_to(item.begin).map(|key| (item, key)));
            is_whole = found.len() > before;
        } else {
            for span in table.overlapping(item.begin, item.end()) {
                found.push((item, span.key));
                is_whole |= span.contains(item.begin, item.end());
            }
        }
        if item.has(MapFlags::PRESENT) && !device.unified && !is_whole {
            return Err(Error::from(Cause::NotPresent).with_item(item));
        }
        if found.len() == before {
            device.emit(|| DeviceEvent::Absent(item.describe()));
        }
    }
    Ok(())
}

// The end of a mapping, and of the pointers that were mapped only for its sake.

impl Table {
    /// Ends those of the mappings that nothing refers to. Adds their memory to `unused`.
    #[inline]
    pub(super) fn end_unreferenced(
        &mut self,
        device: Active<'_>,
        mut candidates: impl Iterator<Item = Handle>,
        unused: &mut PerItem<DeviceAddr>,
    ) {
        let mut holders = Vec::new();
        while let Some(handle) = holders.pop().or_else(|| candidates.next()) {
            if handle.resolve(&mut self.entries).is_some_and(|mapping| mapping.is_unreferenced())
                && (self.transits.is_empty() || !self.is_in_transit(handle.key))
            {
                let memory = self.end(device, handle.key, &mut holders);
                unused.extend(self.pins.unmap(memory));
            }
        }
    }

    /// Ends a mapping, and returns its memory. Adds the mappings that it kept alive to `holders`.
    #[inline(always)]
    pub(super) fn end(
        &mut self,
        device: Active<'_>,
        key: Key,
        holders: &mut Vec<Handle>,
    ) -> DeviceAddr {
        device.emit(|| DeviceEvent::Unmapped(self.view(key)));
        if self.entries[key].pointers.is_some() {
            self.release_holders_of(key, holders);
        }
        self.remove(key)
    }

    #[inline(never)]
    fn release_holders_of(&mut self, key: Key, released: &mut Vec<Handle>) {
        if let Some(pointers) = self.entries[key].pointers.take() {
            self.release_holders(&pointers.holders, released);
        }
    }

    /// Lets go of holders, and adds those that still exist to `released`.
    pub(super) fn release_holders(&mut self, holders: &[Handle], released: &mut Vec<Handle>) {
        for &handle in holders {
            if let Some(holder) = handle.resolve(&mut self.entries) {
                holder.dependents = holder.dependents.saturating_sub(1);
                released.push(handle);
            }
        }
    }
}
