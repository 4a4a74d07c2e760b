//! The second half of entering, which cannot fail: count, attach, and plan the copies.

use simrun_plugin_api::DeviceAddr;
use smallvec::SmallVec;

use super::attach::Attachments;
use super::entries::Owner;
use super::private::private_base;
use super::reserve::Reservation;
use super::transfer::Transfers;
use crate::{DeviceEvent, ItemKind, MapFlags, MapItem};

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
                if is_heard && !is_new {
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
