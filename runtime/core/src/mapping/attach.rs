//! Pointers inside mappings that point to other mappings.

use simrun_plugin_api::{Capabilities, DeviceAddr, HostAddr};

use super::entries::{Handle, Key, Mapping, Owner, Pointers, Ticket};
use super::reserve::Reservation;
use super::table::Table;
use super::transfer::Transfers;
use crate::stream::POINTER_SIZE;
use crate::{DeviceEvent, ItemKind, MapFlags, MapItem};

/// What a construct's attachments have changed, in case its copies fail.
#[derive(Default)]
pub(super) struct Attachments {
    /// Each pointer in a mapping that was there before: that, its address, and its earlier value.
    replaced: Vec<(Key, HostAddr, Option<DeviceAddr>)>,
    /// Each holder that was tied to a target, with that.
    ties: Vec<(Handle, Key)>,
}

impl Table {
    /// Takes back the attachments of the visit `seen`, whose writes failed. Returns the holders that
    /// may now be unreferenced.
    pub(super) fn restore(&mut self, attachments: Attachments, seen: Ticket) -> Vec<Handle> {
        for (key, pointer, value) in attachments.replaced.into_iter().rev() {
            let Some(holder) = (Handle { key, seen }).resolve(&mut self.entries) else { continue };
            let Pointers { attached, is_in_doubt, .. } =
                &mut **holder.pointers.get_or_insert_default();
            *is_in_doubt = true;
            match value {
                Some(value) => attached.insert(pointer, value),
                None => attached.remove(pointer),
            };
        }
        let mut released = Vec::new();
        for (holder, key) in attachments.ties {
            if let Some(target) = (Handle { key, seen }).resolve(&mut self.entries) {
                target.pointers.get_or_insert_default().holders.retain(|it| *it != holder);
                self.release_holders(&[holder], &mut released);
            }
        }
        released
    }
}

impl Reservation<'_> {
    /// Attaches an item's pointer to `target`, and plans the write if the device needs one.
    pub(super) fn attach<'a>(
        &mut self,
        item: &MapItem<'a>,
        (pointer, target): (HostAddr, Option<Key>),
        uploads: &mut Transfers<'a>,
        attachments: &mut Attachments,
    ) {
        let is_alone = matches!(item.kind, ItemKind::Attach);
        // A Fortran descriptor starts with its pointer, and is written whole.
        let len = if is_alone { item.len.max(POINTER_SIZE) } else { POINTER_SIZE };
        let Some(holder) = self.containing(pointer, len) else { return };
        let holder_is_new = self.is_new(holder);
        let Some(target) = target else {
            // A pointer to nothing mapped keeps its host value, also in storage that is not copied.
            // On a device that makes no copies, that value is how a `declare target` pointer, which still
            // has a copy there, comes to lead to its data.
            let mapping = &mut self.table.entries[holder];
            let is_zero_copy = self.device.slot.info.capabilities.contains(Capabilities::ZERO_COPY);
            if holder_is_new || is_zero_copy && matches!(mapping.owner, Owner::Image(_)) {
                mapping.transit = self.ticket;
                uploads.add((holder, mapping), pointer, pointer + len, item.name);
            }
            return;
        };
        let wanted = holder_is_new || self.is_new(target) || item.has(MapFlags::ALWAYS);
        if is_alone && !wanted {
            return;
        }

        let value = self.table.entries[target].translate(item.base);
        self.keep_alive(holder, target, attachments);
        let mapping = &mut self.table.entries[holder];
        let pointers = mapping.pointers.get_or_insert_default();
        let before = pointers.attached.insert(pointer, value);
        if before == Some(value) && !wanted && !pointers.is_in_doubt {
            return;
        }
        mapping.transit = self.ticket;
        uploads.add((holder, mapping), pointer, pointer + len, item.name);
        self.device.emit(|| DeviceEvent::Attached(pointer, value));
        if !holder_is_new {
            attachments.replaced.push((holder, pointer, before));
        }
    }

    /// Ties a holder that no clause keeps mapped to the life of its target.
    fn keep_alive(&mut self, holder: Key, target: Key, attachments: &mut Attachments) {
        let Mapping { owner, count, holds, created, .. } = self.table.entries[holder];
        if owner != Owner::Runtime || count > 0 || holds > 0 || holder == target {
            return;
        }
        // With the visit that made it, all handles to one holder are equal.
        let handle = Handle { key: holder, seen: created };
        let holders = &mut self.table.entries[target].pointers.get_or_insert_default().holders;
        if !holders.contains(&handle) {
            holders.push(handle);
            self.table.entries[holder].dependents += 1;
            attachments.ties.push((handle, target));
        }
    }
}
