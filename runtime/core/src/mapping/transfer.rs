//! The copies of one construct: gathered, joined, and steered around attached pointers.

use simrun_plugin_api::{DeviceAddr, HostAddr, Route, Transfer};

use super::entries::{Key, Mapping, Ticket};
use super::table::PerItem;
use super::table::Table;
use crate::devices::Batch;
use crate::stream::{POINTER_SIZE, Stream, gaps};
use crate::{Error, Result, VariableName};

/// With this many bytes for each attached pointer, copying around them beats a staging buffer.
const SPARSE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
}

impl Direction {
    pub(super) fn route(self, host: HostAddr, device: DeviceAddr) -> Route {
        match self {
            Self::ToDevice => Route::ToDevice { from: host, to: device },
            Self::FromDevice => Route::FromDevice { from: device, to: host },
        }
    }
}

/// An attached pointer in a copy: its offset, and its value on the device.
pub(super) type Patch = (usize, DeviceAddr);

#[derive(Clone, Copy)]
struct Copy<'a> {
    /// Its mapping, unless it fills a private copy.
    key: Option<Key>,
    host: HostAddr,
    end: HostAddr,
    device: DeviceAddr,
    name: VariableName<'a>,
    /// Where its patches start and end among those of all copies. They ascend.
    patches: (usize, usize),
}

/// Copies in one direction. Once planned, they need nothing more from the table.
pub(super) struct Transfers<'a> {
    copies: PerItem<Copy<'a>>,
    patches: Vec<Patch>,
    /// Whether a mapping has several copies, which may yet turn out to touch.
    is_scattered: bool,
    /// Whether any of the mappings may have attached pointers.
    has_pointers: bool,
    /// The visit that made the oldest of them.
    oldest: Ticket,
}

impl Default for Transfers<'_> {
    #[inline]
    fn default() -> Self {
        let (copies, patches) = (PerItem::new(), Vec::new());
        Self { copies, patches, is_scattered: false, has_pointers: false, oldest: Ticket::MAX }
    }
}

impl<'a> Transfers<'a> {
    /// Adds the part of `begin..end` that lies in a mapping.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        (key, mapping): (Key, &mut Mapping),
        begin: HostAddr,
        end: HostAddr,
        name: VariableName<'a>,
    ) {
        let (key, host, end) = (Some(key), begin.max(mapping.begin), end.min(mapping.end));
        self.has_pointers |= mapping.pointers.is_some();
        self.oldest = self.oldest.min(mapping.created);
        let copies = self.copies.as_mut_slice();
        match copies.get_mut(mapping.latest_copy as usize).filter(|copy| copy.key == key) {
            Some(copy) if (copy.host..=copy.end).contains(&host) => copy.end = copy.end.max(end),
            latest => {
                self.is_scattered |= latest.is_some();
                mapping.latest_copy = copies.len() as u32;
                let device = mapping.translate(host);
                self.copies.push(Copy { key, host, end, device, name, patches: (0, 0) });
            }
        }
    }

    /// Adds the copy into memory that belongs to no mapping.
    pub(super) fn add_private(
        &mut self,
        (host, device): (HostAddr, DeviceAddr),
        len: usize,
        patches: &[Patch],
        name: VariableName<'a>,
    ) {
        let first = self.patches.len();
        self.patches.extend(patches);
        let patches = (first, self.patches.len());
        self.copies.push(Copy { key: None, host, end: host + len, device, name, patches });
    }

    /// Whether any goes to or from a mapping. Those come after the private ones.
    pub(super) fn touches_mappings(&self) -> bool {
        self.copies.last().is_some_and(|copy| copy.key.is_some())
    }

    /// Joins neighbouring copies, so that a mapper over an array costs one copy of the array.
    /// Mappings that were made before the visit `since` are copied last.
    #[inline]
    pub(super) fn plan(&mut self, table: &Table, since: Ticket) {
        if self.is_scattered || self.has_pointers || self.oldest < since {
            self.rearrange(table, since);
        }
    }

    #[inline(never)]
    fn rearrange(&mut self, table: &Table, since: Ticket) {
        let is_late =
            |copy: &Copy<'_>| copy.key.is_some_and(|key| table.entries[key].created < since);
        if self.is_scattered || self.oldest < since {
            self.copies.sort_by_key(|copy| (is_late(copy), copy.key.map(|key| (key, copy.host))));
            self.copies.dedup_by(|next, copy| {
                let joins = next.key.is_some() && next.key == copy.key && next.host <= copy.end;
                if joins {
                    copy.end = copy.end.max(next.end);
                }
                joins
            });
        }
        for copy in &mut self.copies {
            let mapping = copy.key.map(|key| &table.entries[key]);
            if let Some(mapping) = mapping.filter(|mapping| mapping.pointers.is_some()) {
                let first = self.patches.len();
                mapping.attached_in(copy.host, copy.end).for_each(|patch| self.patches.push(patch));
                self.patches[first..].sort_unstable_by_key(|(offset, _)| *offset);
                copy.patches = (first, self.patches.len());
            }
        }
    }

    #[inline]
    pub(super) fn queue(&self, stream: &mut Stream<'_>, direction: Direction) -> Result<()> {
        let mut rest = self.copies.as_slice();
        while let Some(first) = rest.first() {
            let mut batch = Batch::new();
            let candidates = rest.iter().take(stream.device.batch_len());
            for copy in candidates.take_while(|copy| copy.patches.0 == copy.patches.1) {
                let route = direction.route(copy.host, copy.device);
                batch.push(Transfer { route, len: copy.len() });
            }
            if batch.is_empty() {
                let patches = &self.patches[first.patches.0..first.patches.1];
                first.queue_patched(stream, direction, patches).map_err(|it| first.explain(it))?;
            } else {
                stream.copy_batch(
                    &batch,
                    |at| rest[at].name,
                    |at, error| rest[at].explain(error),
                )?;
            }
            rest = &rest[batch.len().max(1)..];
        }
        Ok(())
    }
}

impl Copy<'_> {
    fn len(&self) -> usize {
        self.end - self.host
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        error.with_variable(self.name, self.host, self.len())
    }

    /// Queues a copy that holds attached pointers, which it must not overwrite.
    #[inline(never)]
    fn queue_patched(
        &self,
        stream: &mut Stream<'_>,
        direction: Direction,
        patches: &[Patch],
    ) -> Result<()> {
        let (Self { host, device, name, .. }, len) = (*self, self.len());
        let route = direction.route(host, device);

        let offsets = patches.iter().map(|(offset, _)| *offset);
        if len / patches.len() < SPARSE {
            return match direction {
                Direction::ToDevice => stream.upload_patched((host, device), len, patches, name),
                Direction::FromDevice if len == POINTER_SIZE => Ok(()),
                Direction::FromDevice => {
                    stream.download_around((device, host), len, offsets.collect(), name)
                }
            };
        }
        for gap in gaps(len, offsets) {
            stream.copy(route.advanced(gap.start, gap.start), gap.len(), name)?;
        }
        // A pointer may be newly attached, so its value goes along too.
        for (offset, value) in patches.iter().filter(|_| direction == Direction::ToDevice) {
            stream.upload_bytes(value.0.to_ne_bytes().into(), device + *offset, name)?;
        }
        Ok(())
    }
}
