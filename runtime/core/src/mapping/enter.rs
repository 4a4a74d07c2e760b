//! A construct's hold on its mappings, from reserving them until its first copies have been made.

use std::sync::Arc;

use simrun_plugin_api::{DeviceAddr, Event, HostAddr, MemoryKind};
use smallvec::SmallVec;

use super::attach::Attachments;
use super::entries::{Key, Owner, Ticket};
use super::exit::{Leaving, Release, release};
use super::prefetch::Prefetch;
use super::reserve::{Reservation, allocation_like};
use super::table::PerItem;
use super::transfer::{Direction, Patch, Transfers};
use super::transit::release_event;
use crate::devices::Active;
use crate::stream::{POINTER_SIZE, Stream};
use crate::{Construct, DeviceEvent, Directive, ItemKind, MapFlags, MapItem, Result};

/// Where a construct's items are mapped. It is filled in place, since it is large to move.
#[derive(Default)]
pub(crate) struct Entered {
    /// The mapping that each item lies in or points to, as the visit `ticket` saw them.
    keys: PerItem<Option<Key>>,
    ticket: Ticket,
    /// What the kernel gets for each argument, or the program for each item that asks to have its
    /// address returned.
    pub(crate) addresses: Addresses,
    private: Vec<DeviceAddr>,
    /// What to fetch behind the kernel.
    pub(crate) prefetches: Vec<Prefetch>,
    /// Whether the construct's transit is open still, with an event to stand for it.
    is_in_transit: bool,
}

impl Entered {
    /// Maps a construct's items. For a target region the copies may still be queued on return.
    /// On failure the table is as it was, and the stream is idle.
    pub(crate) fn enter(
        &mut self,
        stream: &mut Stream<'_>,
        construct: &Construct<'_>,
        directive: Directive,
    ) -> Result<()> {
        let (device, items) = (stream.device, construct.items);
        let mappings = &device.slot.mappings;
        let is_target = directive == Directive::Target;

        let mut table = mappings.lock_when_idle(device, items)?;
        table.kernels += u64::from(is_target);
        if items.is_empty() {
            return Ok(());
        }
        let (mut uploads, mut attachments) = (Transfers::default(), Attachments::default());
        let mut reservation = Reservation::new(device, &mut table, &mut self.keys);
        self.ticket = reservation.ticket;
        let mut reserved = reservation.reserve(construct, directive);
        if reserved.is_ok() && reservation.has_private {
            reserved = reservation.make_private(items, &mut self.private, &mut uploads);
        }
        if let Err(error) = reserved {
            self.private.extend(reservation.cancel());
            drop(reservation);
            table.kernels -= u64::from(is_target);
            drop(table);
            device.discard(&self.private);
            return Err(error);
        }
        let wanted = if is_target { MapFlags::ARGUMENT } else { MapFlags::RETURN };
        reservation.locate(items, wanted, &self.private, &mut self.addresses);
        reservation.commit(items, &mut uploads, &mut attachments);
        drop(reservation);
        if !is_target && !self.addresses.is_empty() {
            let returned =
                items.iter().zip(&self.keys).filter(|(item, _)| item.has(MapFlags::RETURN));
            returned.filter_map(|(_, key)| *key).for_each(|key| table.expose(key));
        }
        if is_target && device.prefetches_results() {
            self.prefetches = table.prefetches(items, &self.keys, self.ticket);
        }
        let has_transit = uploads.touches_mappings();
        if has_transit {
            table.transits.open(self.ticket);
        }
        drop(table);

        let event = match uploads.queue(stream, Direction::ToDevice) {
            Ok(()) if is_target && !has_transit => return Ok(()),
            Ok(()) if is_target => stream.record_event(),
            queued => queued.map(|()| None),
        };
        if let Ok(Some(event)) = event {
            mappings.leave_transit_to(self.ticket, event);
            self.is_in_transit = true;
            return Ok(());
        }
        if let Err(error) = stream.finish(event) {
            // No event is left to release, since the transit has not been left to one.
            let (unused, _) = self.undo(device, items, is_target, attachments);
            device.discard(&unused);
            return Err(error);
        }
        if has_transit {
            mappings.end_transit(device, self.ticket);
        }
        if !is_target {
            // No kernel will use private copies, and no exit will free them.
            device.discard(&self.private);
        }
        Ok(())
    }

    /// Takes back an entry whose copies or whose kernel failed. It does so under one lock, so that nobody
    /// sees mappings that were never filled. Returns the memory to free, and the event of the transit.
    #[cold]
    fn undo(
        &self,
        device: Active<'_>,
        items: &[MapItem<'_>],
        uncounts_kernel: bool,
        attachments: Attachments,
    ) -> (PerItem<DeviceAddr>, Option<Arc<Event>>) {
        let mappings = &device.slot.mappings;
        let mut table = mappings.table.lock();
        let holders = table.restore(attachments, self.ticket);
        table.kernels -= u64::from(uncounts_kernel);
        let event = mappings.end_transit_in(&mut table, self.ticket);
        let mut unused = Leaving::undo_entry(device, &mut table, items, self.counted()).unused;
        table.end_unreferenced(device, holders.into_iter(), &mut unused);
        unused.extend_from_slice(&self.private);
        (unused, event)
    }

    fn counted(&self) -> Release<'_> {
        Release::Placed(&self.keys, self.ticket)
    }

    /// Unmaps after a kernel has finished, and copies its results back.
    #[inline]
    pub(crate) fn exit(&self, stream: &mut Stream<'_>, construct: &Construct<'_>) -> Result<()> {
        let device = stream.device;
        if self.is_in_transit {
            device.slot.mappings.end_transit(device, self.ticket);
        }
        device.discard(&self.private);
        if self.keys.iter().all(Option::is_none) {
            return Ok(());
        }
        release(stream, construct.items, self.counted(), &self.prefetches)
    }

    /// Unmaps after a kernel has failed, and copies nothing back.
    #[cold]
    pub(crate) fn abandon(&self, device: Active<'_>, items: &[MapItem<'_>], kernel_ran: bool) {
        let (unused, event) = self.undo(device, items, !kernel_ran, Attachments::default());
        release_event(device, event);
        // A crashed device would only fail these too, and bury the cause under warnings.
        for address in unused {
            let _ = device.free(MemoryKind::Device, address);
        }
    }
}

// The second half of entering, which cannot fail: count, attach, and plan the copies.

/// Device addresses, as a kernel takes them.
pub(crate) type Addresses = SmallVec<[u64; 16]>;

impl Reservation<'_> {
    /// Adds the device address of each item with the `wanted` flag. `private` is the memory of the
    /// private ones.
    #[inline]
    pub(super) fn locate(
        &self,
        items: &[MapItem<'_>],
        wanted: MapFlags,
        private: &[DeviceAddr],
        addresses: &mut Addresses,
    ) {
        let (entries, mut private) = (&self.table.entries, private.iter());
        addresses.extend(items.iter().zip(self.keys.iter()).filter_map(|(item, key)| {
            let address = match key {
                _ if item.is_private() => private_base(item, *private.next()?),
                _ if !item.has(wanted) => return None,
                Some(key) => entries[*key].translate(item.base),
                None if item.has(MapFlags::NULL_IF_ABSENT) => DeviceAddr::NULL,
                None => DeviceAddr(item.base.0),
            };
            item.has(wanted).then_some(address.0 as u64)
        }));
    }

    #[inline]
    pub(super) fn commit<'a>(
        &mut self,
        items: &[MapItem<'a>],
        uploads: &mut Transfers<'a>,
        attachments: &mut Attachments,
    ) {
        let (device, ticket, table) = (self.device, self.ticket, &mut *self.table);
        let (mut has_pointers, is_heard) = (false, device.events.wants(crate::Detail::Events));
        for (item, key) in items.iter().zip(self.keys.iter()) {
            has_pointers |= item.pointer.is_some();
            if !item.is_counted() {
                continue;
            }
            let Some(key) = *key else {
                device.emit(|| DeviceEvent::Absent(item.describe()));
                continue;
            };
            let mapping = &mut table.entries[key];
            let (is_new, hold) = (mapping.created == ticket, item.has(MapFlags::HOLD));
            if (hold || matches!(mapping.owner, Owner::Runtime))
                && std::mem::replace(&mut mapping.counted[usize::from(hold)], ticket) != ticket
            {
                if hold {
                    mapping.holds += 1
                } else {
                    mapping.count += 1
                }
                if !is_new {
                    device.emit(|| DeviceEvent::Counted(mapping.view(&table.texts)));
                }
            }
            if (is_new || item.has(MapFlags::ALWAYS)) && item.has(MapFlags::TO) && item.len > 0 {
                mapping.transit = ticket;
                uploads.add((key, mapping), item.begin, item.end(), item.name);
            }
        }
        if is_heard {
            for &key in &self.created {
                device.emit(|| DeviceEvent::Mapped(table.view(key)));
            }
        }
        if has_pointers {
            for (index, item) in items.iter().enumerate() {
                if let Some(pointer) =
                    item.pointer.filter(|_| !matches!(item.kind, ItemKind::Private))
                {
                    self.attach(item, (pointer, self.keys[index]), uploads, attachments);
                }
            }
        }
        // New mappings first: if a copy into one fails, no older data has been overwritten yet.
        uploads.plan(self.table, ticket);
    }
}

// The copies that a kernel gets for itself, which belong to no mapping.

/// The base and first byte of what a private item copies.
fn original(item: &MapItem<'_>) -> (HostAddr, HostAddr) {
    item.pointer.map_or((item.base, item.begin), |pointer| (pointer, pointer))
}

/// The counterpart of a private item's base, given its memory.
pub(super) fn private_base(item: &MapItem<'_>, memory: DeviceAddr) -> DeviceAddr {
    let (base, host) = original(item);
    memory + (base - host)
}

impl Reservation<'_> {
    /// Allocates the private copies, adds their memory to `private` and plans their contents.
    #[inline(never)]
    pub(super) fn make_private<'a>(
        &self,
        items: &[MapItem<'a>],
        private: &mut Vec<DeviceAddr>,
        uploads: &mut Transfers<'a>,
    ) -> Result<()> {
        for item in items.iter().filter(|item| item.is_private()) {
            let (base, host) = original(item);
            let request = allocation_like(base, host, item.len);
            let address =
                (self.device.allocate(request, (host, item.name), || self.table.bytes_in_use()))
                    .map_err(|error| error.with_item(item))?;
            private.push(address);
            if item.has(MapFlags::TO) || item.pointer.is_some() {
                let patches = self.translated_pointers(items, host, item.len);
                uploads.add_private((host, address), item.len, &patches, item.name);
            }
        }
        Ok(())
    }

    /// The pointers in a private copy that lead to mapped data, such as a lambda's captures.
    fn translated_pointers(&self, items: &[MapItem<'_>], host: HostAddr, len: usize) -> Vec<Patch> {
        let mut patches: Vec<_> = (items.iter().zip(self.keys.iter()))
            .filter_map(|(item, key)| {
                Some((item.pointer? - host, self.table.entries[(*key)?].translate(item.base)))
            })
            .filter(|(offset, _)| offset.saturating_add(POINTER_SIZE) <= len)
            .collect();
        patches.sort_unstable();
        patches.dedup_by_key(|(offset, _)| *offset);
        patches
    }
}
