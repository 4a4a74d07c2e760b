//! Fetching a region's small results right behind its kernel, so that one wait serves for both.
//!
//! Whether a result is copied back is decided only when the region ends, since another construct may
//! map the same data meanwhile. And a kernel that fails must leave the host's data alone. So the results
//! go into buffers of the stream's first, and the copies of the region's exit are served from those.

use simrun_plugin_api::DeviceAddr;

use super::entries::{Handle, Key, Mapping, Ticket};
use super::table::Table;
use crate::{MapFlags, MapItem};

/// The most bytes that one region fetches early. A larger copy takes much longer than a wait does.
const MAX_BYTES: usize = 64 << 10;

/// Device memory that a region expects to copy back.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    key: Key,
    pub(crate) address: DeviceAddr,
    pub(crate) len: usize,
}

impl Table {
    /// What the visit `ticket`, which has just mapped these items, will copy back if it is left alone.
    pub(super) fn prefetches(
        &self,
        items: &[MapItem<'_>],
        keys: &[Option<Key>],
        ticket: Ticket,
    ) -> Vec<Prefetch> {
        let mut room = MAX_BYTES;
        let of_item = |(item, key): (&MapItem<'_>, &Option<Key>)| {
            let key = key.filter(|_| item.is_counted() && item.has(MapFlags::FROM))?;
            let mapping = &self.entries[key];
            let (begin, end) = (item.begin.max(mapping.begin), item.end().min(mapping.end));
            let is_copied = mapping.created == ticket || item.has(MapFlags::ALWAYS);
            if !is_copied || begin >= end || !mapping.was_last_used_by(ticket) {
                return None;
            }
            room = room.checked_sub(end - begin)?;
            Some(Prefetch { key, address: mapping.translate(begin), len: end - begin })
        };
        items.iter().zip(keys).filter_map(of_item).collect()
    }

    /// Whether no other construct has used their mappings since the visit `ticket`. One that has may
    /// have changed the data after it was fetched, and left the copy back to this region.
    pub(super) fn are_current(&mut self, prefetches: &[Prefetch], ticket: Ticket) -> bool {
        prefetches.iter().all(|&Prefetch { key, .. }| {
            let mapping = Handle { key, seen: ticket }.resolve(&mut self.entries);
            mapping.is_some_and(|mapping| mapping.was_last_used_by(ticket))
        })
    }
}

impl Mapping {
    fn was_last_used_by(&self, ticket: Ticket) -> bool {
        self.counted[0].max(self.counted[1]) == ticket && self.transit <= ticket
    }
}
