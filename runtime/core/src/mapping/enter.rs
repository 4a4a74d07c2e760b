//! A construct's hold on its mappings, from reserving them until its first copies have been made.

use simrun_plugin_api::{DeviceAddr, MemoryKind};

use super::attach::Attachments;
use super::commit::Addresses;
use super::entries::{Key, Ticket};
use super::exit::{Leaving, Release, release};
use super::reserve::{PerItem, Reservation};
use super::transfer::{Direction, Transfers};
use super::transit::release_event;
use crate::devices::Active;
use crate::stream::Stream;
use crate::{Construct, Directive, Error, MapFlags, MapItem, Result};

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

        let mut table = mappings.lock_settled(device, items)?;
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
            return Err(self.undo(device, items, is_target, attachments, error));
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

    /// Takes back an entry whose copies failed. All under one lock, so that nobody sees the mappings
    /// that were never filled.
    #[cold]
    fn undo(
        &mut self,
        device: Active<'_>,
        items: &[MapItem<'_>],
        is_target: bool,
        attachments: Attachments,
        error: Error,
    ) -> Error {
        let mappings = &device.slot.mappings;
        let mut table = mappings.table.lock();
        let holders = table.restore(attachments, self.ticket);
        table.kernels -= u64::from(is_target);
        mappings.end_transit_in(&mut table, self.ticket);
        let mut unused = Leaving::undo_entry(device, &mut table, items, self.counted()).unused;
        table.end_unreferenced(device, holders.into_iter(), &mut unused);
        drop(table);
        device.discard(&self.private);
        device.discard(&unused);
        error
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
        release(stream, construct.items, self.counted())
    }

    /// Unmaps after a kernel has failed, and copies nothing back.
    #[cold]
    pub(crate) fn abandon(
        &self,
        stream: &mut Stream<'_>,
        construct: &Construct<'_>,
        kernel_ran: bool,
    ) {
        let device = stream.device;
        let mappings = &device.slot.mappings;
        let mut table = mappings.table.lock();
        table.kernels -= u64::from(!kernel_ran);
        // Under the same lock, since the failure may have been one of the copies before the kernel.
        let event = mappings.end_transit_in(&mut table, self.ticket);
        let unused =
            Leaving::undo_entry(device, &mut table, construct.items, self.counted()).unused;
        drop(table);
        release_event(device, event);
        // A crashed device would only fail these too, and bury the cause under warnings.
        for &address in unused.iter().chain(&self.private) {
            let _ = device.free(MemoryKind::Device, address);
        }
    }
}
