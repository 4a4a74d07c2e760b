//! The end of a mapping, and of the pointers that were mapped only for its sake.

use simrun_plugin_api::DeviceAddr;

use super::entries::{Handle, Key};
use super::reserve::PerItem;
use super::table::Table;
use crate::DeviceEvent;
use crate::devices::Active;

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
            if self.entries.resolve(handle).is_some_and(|mapping| mapping.is_unreferenced())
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
            if let Some(holder) = self.entries.resolve(handle) {
                holder.dependents = holder.dependents.saturating_sub(1);
                released.push(handle);
            }
        }
    }
}
