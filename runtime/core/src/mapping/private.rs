//! The copies that a kernel gets for itself, which belong to no mapping.

use simrun_plugin_api::{DeviceAddr, HostAddr};

use super::allocate::allocation_like;
use super::reserve::Reservation;
use super::transfer::{Patch, Transfers};
use crate::stream::POINTER_SIZE;
use crate::{MapFlags, MapItem, Result};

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
