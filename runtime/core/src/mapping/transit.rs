//! Waiting for other constructs' copies. The protocol is described in the parent module.

use std::sync::Arc;

use simrun_plugin_api::Event;

use super::Mappings;
use super::TableGuard;
use super::entries::{Key, Ticket};
use super::table::{Table, Transit};
use crate::devices::Active;
use crate::stream::POINTER_SIZE;
use crate::{Cause, ItemKind, MapItem, Operation, Result};

impl Table {
    fn transit_of(&self, key: Key) -> Option<&Transit> {
        self.transits.open.iter().find(|(ticket, _)| *ticket == self.entries[key].transit)
    }

    pub(super) fn is_in_transit(&self, key: Key) -> bool {
        self.transit_of(key).is_some()
    }

    /// A transit that stands in the way of these items.
    fn blocking(&self, items: &[MapItem<'_>]) -> Option<Transit> {
        let of_item = |item: &MapItem<'_>| {
            let pointer = item.pointer.and_then(|pointer| self.containing(pointer, POINTER_SIZE));
            (self.pointed_to(item.begin).into_iter().chain(pointer))
                .chain(self.overlapping(item.begin, item.end()).map(|span| span.key))
                .find_map(|key| self.transit_of(key))
        };
        items.iter().filter(|item| item.kind != ItemKind::Literal).find_map(of_item).cloned()
    }
}

impl Mappings {
    /// Locks the table at a moment when nothing that the items touch is in transit.
    #[inline]
    pub(super) fn lock_when_idle(
        &self,
        device: Active<'_>,
        items: &[MapItem<'_>],
    ) -> Result<TableGuard<'_>> {
        let mut table = self.table.lock();
        if !table.transits.is_empty() {
            table = self.settle(table, device, items)?;
        }
        if self.is_retired() { Err(Cause::Retired.into()) } else { Ok(table) }
    }

    #[inline(never)]
    fn settle<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        device: Active<'_>,
        items: &[MapItem<'_>],
    ) -> Result<TableGuard<'a>> {
        while let Some((ticket, event)) = table.blocking(items) {
            if let Some(event) = event {
                drop(table);
                let waited = device.backend.wait_event(*event);
                release_event(device, Some(event));
                waited.map_err(|error| Operation::Sync.failed(error))?;
                self.end_transit(device, ticket);
                table = self.table.lock();
            } else {
                table.transits.waiters += 1;
                table = self.transit_changed.wait(table);
                table.transits.waiters -= 1;
            }
        }
        Ok(table)
    }

    /// Lets others wait for an event in place of the construct.
    pub(super) fn leave_transit_to(&self, ticket: Ticket, event: Event) {
        let mut table = self.table.lock();
        if let Some((_, slot)) = table.transits.open.iter_mut().find(|(open, _)| *open == ticket) {
            *slot = Some(Arc::new(event));
        }
        self.wake(&table);
    }

    pub(super) fn end_transit(&self, device: Active<'_>, ticket: Ticket) {
        let event = self.end_transit_in(&mut self.table.lock(), ticket);
        release_event(device, event);
    }

    /// Ends a transit under a lock that the caller needs anyway. Returns its event, if it had one.
    pub(super) fn end_transit_in(&self, table: &mut Table, ticket: Ticket) -> Option<Arc<Event>> {
        let position = table.transits.open.iter().position(|(open, _)| *open == ticket)?;
        self.wake(table);
        table.transits.open.swap_remove(position).1
    }

    fn wake(&self, table: &Table) {
        // Notifying is a system call even when nobody waits.
        if table.transits.waiters > 0 {
            self.transit_changed.notify_all();
        }
    }
}

/// The last thread to let go of an event gives it back.
pub(super) fn release_event(device: Active<'_>, event: Option<Arc<Event>>) {
    if let Some(event) = event.and_then(Arc::into_inner) {
        // A device on which this fails also fails its next operation, which is reported.
        let _ = device.backend.release_event(event);
    }
}
