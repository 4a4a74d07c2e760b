//! The first half of entering, which can fail: find or make the mapping for each item.

use std::cell::Cell;

use simrun_plugin_api::{Allocation, DeviceAddr, HostAddr, MemoryKind, Order, taken};

use super::entries::{Key, Mapping, Owner, Ticket};
use super::index::Span;
use super::table::{PerItem, Table};
use crate::devices::{Active, Batch};
use crate::stream::POINTER_SIZE;
use crate::{
    Cause, Construct, Directive, Error, ItemKind, MapFlags, MapItem, MappingView, Operation,
    Result, Site, Work,
};

pub(super) struct Reservation<'a> {
    pub(super) device: Active<'a>,
    pub(super) table: &'a mut Table,
    pub(super) ticket: Ticket,
    /// The mapping that each item lies in or points to.
    pub(super) keys: &'a mut PerItem<Option<Key>>,
    /// The mappings that this construct makes.
    pub(super) created: PerItem<Key>,
    /// The mapping that was found last. A mapper's items come back to one again and again.
    recent: Span,
    pub(super) has_private: bool,
    /// Whether mappings in `created` were merged, which leaves stale keys behind.
    merged: bool,
}

impl<'a> Reservation<'a> {
    #[inline]
    pub(super) fn new(
        device: Active<'a>,
        table: &'a mut Table,
        keys: &'a mut PerItem<Option<Key>>,
    ) -> Self {
        let (ticket, created, recent) = (table.next_ticket(), PerItem::new(), Span::default());
        Self { device, table, ticket, keys, created, recent, has_private: false, merged: false }
    }

    pub(super) fn is_new(&self, key: Key) -> bool {
        self.table.entries[key].created == self.ticket
    }

    /// The mapping that holds all of `len` bytes, at least one, from `begin`.
    #[inline]
    pub(super) fn containing(&self, begin: HostAddr, len: usize) -> Option<Key> {
        if self.recent.holds(begin, len) {
            Some(self.recent.key)
        } else {
            self.table.containing(begin, len)
        }
    }

    /// Gives every item its mapping, with memory but not yet counted.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        construct: &Construct<'_>,
        directive: Directive,
    ) -> Result<()> {
        let mut is_settled = true;
        for item in construct.items {
            let key = if has_storage(item) { self.place(item)? } else { None };
            is_settled &= (key.is_some() || matches!(item.kind, ItemKind::Literal))
                && !item.has(MapFlags::PRESENT);
            self.keys.push(key);
        }
        if !is_settled || self.merged {
            self.look_again(construct.items)?;
        }
        if directive == Directive::EnterData && !self.device.unified {
            self.make_room_for_pointers(construct.items);
        }
        if self.created.is_empty() {
            Ok(())
        } else {
            self.drop_merged_keys();
            self.allocate(construct.site)
        }
    }

    /// Removes what `reserve` made, and returns the memory to free.
    pub(super) fn cancel(&mut self) -> Vec<DeviceAddr> {
        self.drop_merged_keys();
        let removed = self.created.drain(..).map(|key| self.table.remove(key));
        removed.filter(|address| !address.is_null()).collect()
    }

    /// Lookups come second, so that they find what a later clause maps.
    fn look_again(&mut self, items: &[MapItem<'_>]) -> Result<()> {
        for (index, item) in items.iter().enumerate() {
            let placed = self.keys[index];
            let key = match item.kind {
                _ if has_storage(item) && placed.is_some() && !self.merged => placed,
                _ if has_storage(item) => self.containing(item.begin, item.len).or(placed),
                ItemKind::Literal | ItemKind::Strided(_) => None,
                ItemKind::Private if item.pointer.is_none() => None,
                // A mapper need not map the first member.
                ItemKind::Expanded => {
                    self.table.overlapping(item.begin, item.end()).last().map(|span| span.key)
                }
                _ => self.table.pointed_to(item.begin),
            };
            self.keys[index] = key;
            self.has_private |= item.is_private();
            if item.has(MapFlags::PRESENT)
                && key.is_none_or(|key| self.is_new(key))
                && !self.device.unified
            {
                return Err(Error::from(Cause::NotPresent).with_item(item));
            }
        }
        Ok(())
    }

    #[inline]
    fn place(&mut self, item: &MapItem<'_>) -> Result<Option<Key>> {
        let (begin, end) = (item.begin, item.end());
        if self.recent.contains(begin, end) {
            return Ok(Some(self.recent.key));
        }
        match self.table.last_overlap(begin, end) {
            Some(span) if span.contains(begin, end) => {
                self.recent = *span;
                Ok(Some(span.key))
            }
            Some(_) => self.place_across(item),
            None => Ok(self.wants_copy(item).then(|| self.create(item, begin, end))),
        }
    }

    /// Places an item that overlaps mappings without lying inside one.
    #[cold]
    fn place_across(&mut self, item: &MapItem<'_>) -> Result<Option<Key>> {
        let overlaps: Vec<_> = self.table.overlapping(item.begin, item.end()).copied().collect();
        match overlaps.iter().rfind(|span| !self.is_new(span.key)) {
            Some(old) if item.has(MapFlags::IMPLICIT) => return Ok(Some(old.key)),
            Some(old) => return Err(partly_mapped(item, self.table.view(old.key))),
            None if !self.wants_copy(item) => return Ok(None),
            None => {}
        }
        // Clauses of one construct may overlap: they share a mapping that covers them all.
        let (mut begin, mut end) = (item.begin, item.end());
        for part in overlaps {
            self.table.remove(part.key);
            (begin, end) = (begin.min(part.begin), end.max(part.end));
        }
        (self.merged, self.recent) = (true, Span::default());
        Ok(Some(self.create(item, begin, end)))
    }

    #[inline(always)]
    fn create(&mut self, item: &MapItem<'_>, begin: HostAddr, end: HostAddr) -> Key {
        let (base, name, transit) = (item.base, self.table.texts.intern(item.name.0), self.ticket);
        let is_overwritten = item.has(MapFlags::TO) && item.len == end - begin;
        let complete = |bare| Mapping { base, name, transit, is_overwritten, ..bare };
        let key = self.table.insert(begin, end, complete);
        self.created.push(key);
        key
    }

    /// Under unified shared memory only `close` makes a copy, and never of a `link` variable.
    #[inline]
    fn wants_copy(&self, item: &MapItem<'_>) -> bool {
        let is_link = || {
            let holder = item.pointer.and_then(|it| self.table.containing(it, POINTER_SIZE));
            holder.is_some_and(|key| matches!(self.table.entries[key].owner, Owner::Image(_)))
        };
        !self.device.unified || item.has(MapFlags::CLOSE) && !is_link()
    }

    /// clang 19 folds `map(p, p[0:n])` into one item, so the pointer that comes with a section gets
    /// storage of its own, for as long as the section is mapped.
    fn make_room_for_pointers(&mut self, items: &[MapItem<'_>]) {
        for (item, target) in items.iter().zip(self.keys.iter()) {
            let (ItemKind::Storage, Some(pointer), Some(target)) =
                (item.kind, item.pointer, target)
            else {
                continue;
            };
            let end = pointer + POINTER_SIZE;
            if self.table.entries[*target].owner == Owner::Runtime
                && self.table.last_overlap(pointer, end).is_none()
            {
                let transit = self.ticket;
                self.created.push(self.table.insert(pointer, end, |it| Mapping { transit, ..it }));
            }
        }
    }

    #[inline]
    fn drop_merged_keys(&mut self) {
        if std::mem::take(&mut self.merged) {
            self.created.sort_unstable();
            self.created.dedup();
            self.created.retain(|key| self.table.entries.contains(*key));
        }
    }
}

fn has_storage(item: &MapItem<'_>) -> bool {
    matches!(item.kind, ItemKind::Storage) && item.len > 0
}

fn partly_mapped(item: &MapItem<'_>, view: MappingView<'_>) -> Error {
    let place = view.site.describe().map(|site| format!(", mapped at {site}")).unwrap_or_default();
    Error::from(Cause::PartlyMapped).with_item(item).note(format!(
        "the existing mapping is {}, {} bytes at {}{place}",
        view.name, view.len, view.host
    ))
}

// Device memory for the mappings that a construct makes.

/// Device memory for a copy of the host's `begin..begin + len`, as aligned as the host's object.
pub(super) fn allocation_like(base: HostAddr, begin: HostAddr, len: usize) -> Allocation {
    let natural = |address: HostAddr| 1 << (address.0 | Allocation::MAX_ALIGN).trailing_zeros();
    let align = usize::max(natural(base), natural(begin)).max(16);
    Allocation { kind: MemoryKind::Device, size: len, align, offset: begin.0 & (align - 1) }
}

impl Reservation<'_> {
    #[inline]
    pub(super) fn allocate(&mut self, site: Site<'_>) -> Result<()> {
        let (device, site) = (self.device, self.table.texts.intern(site.0));
        for keys in self.created.chunks(device.batch_len()) {
            let mut orders = Batch::new();
            for &key in keys {
                let mapping = &mut self.table.entries[key];
                mapping.site = site;
                let request = allocation_like(mapping.base, mapping.begin, mapping.len());
                let (is_overwritten, address) = (mapping.is_overwritten, DeviceAddr::NULL);
                orders.push(Order { request, is_overwritten, address });
            }
            let (table, backend) = (&*self.table, device.backend);
            let describe = |orders: &[Order], index: usize| {
                let MappingView { host, len, name, .. } = table.view(keys[index]);
                let (kind, address) = (MemoryKind::Device, orders[index].address);
                Work::Allocate { kind, len, host, name, address }
            };
            let met = Cell::new(0);
            let together = |orders: &mut [Order]| {
                let done = taken(backend.allocate_many(orders)).map_err(|error| {
                    Operation::Allocate(orders.iter().map(|it| it.request.size).sum()).failed(error)
                });
                done.inspect(|done| met.set(*done))
            };
            let alone = |orders: &mut [Order], index: usize| {
                let request = orders[index].request;
                orders[index].address = backend.allocate(request).map_err(|error| {
                    // The table does not know yet of the memory that this batch has got.
                    let earlier: usize = orders[..index].iter().map(|it| it.request.size).sum();
                    let MappingView { host, len, name, .. } = table.view(keys[index]);
                    (device.allocation_failed(request, error, || table.bytes_in_use() + earlier))
                        .with_variable(name, host, len)
                })?;
                met.set(index + 1);
                Ok(true)
            };
            let outcome = device.batch((&mut *orders, keys.len()), describe, together, alone);
            for (&key, order) in keys.iter().zip(&orders).take(met.get()) {
                self.table.entries[key].device = order.address;
            }
            outcome?;
        }
        Ok(())
    }
}
