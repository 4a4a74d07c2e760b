//! `target update`: copy the mapped parts of each item.

use simrun_plugin_api::{DeviceAddr, HostAddr, Rows};

use super::reserve::PerItem;
use super::table::Table;
use super::transfer::{Direction, Transfers};
use crate::devices::Active;
use crate::stream::Stream;
use crate::{Cause, Construct, Error, Event, ItemKind, MapFlags, MapItem, Result, Section};

/// A strided section that lies in one mapping, clear of attached pointers.
struct Grid<'a> {
    item: &'a MapItem<'a>,
    section: Section,
    device: DeviceAddr,
}

#[derive(Default)]
struct Plan<'a> {
    uploads: Transfers<'a>,
    downloads: Transfers<'a>,
    grids: Vec<Grid<'a>>,
}

fn direction_of(item: &MapItem<'_>) -> Option<Direction> {
    if item.has(MapFlags::FROM) {
        Some(Direction::FromDevice)
    } else {
        item.has(MapFlags::TO).then_some(Direction::ToDevice)
    }
}

/// `doubt` is told of a strided section that the compiler's record leaves open to two readings.
pub(crate) fn update(
    stream: &mut Stream<'_>,
    construct: &Construct<'_>,
    doubt: impl Fn(Error),
) -> Result<()> {
    let device = stream.device;
    let mut table = device.slot.mappings.lock_settled(device, construct.items)?;
    let mut plan = Plan::default();
    for item in construct.items {
        match item.kind {
            ItemKind::Storage if item.len > 0 => {
                plan.add_range(device, &mut table, item, item.begin, item.len)?
            }
            ItemKind::Strided(dimensions) => {
                let mapping = table.pointed_to(item.base).map(|key| &table.entries[key]);
                let section =
                    Section::resolve(item, dimensions, mapping.map(|mapping| mapping.end), &doubt)?;
                section.map_or(Ok(()), |section| {
                    plan.add_section(device, &mut table, item, section)
                })?;
            }
            _ => {}
        }
    }
    plan.uploads.plan(&table, 0);
    plan.downloads.plan(&table, 0);
    drop(table);

    let queued = (plan.uploads.queue(stream, Direction::ToDevice))
        .and_then(|()| plan.downloads.queue(stream, Direction::FromDevice))
        .and_then(|()| plan.grids.iter().try_for_each(|grid| grid.queue(stream)));
    stream.finish(queued)
}

impl<'a> Plan<'a> {
    fn add_range(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        item: &MapItem<'a>,
        begin: HostAddr,
        len: usize,
    ) -> Result<()> {
        let transfers = match direction_of(item) {
            Some(Direction::ToDevice) => &mut self.uploads,
            Some(Direction::FromDevice) => &mut self.downloads,
            None => return Ok(()),
        };
        if item.has(MapFlags::PRESENT) && !device.unified && table.containing(begin, len).is_none()
        {
            return Err(Error::from(Cause::NotPresent).with_variable(item.name, begin, len));
        }
        let keys: PerItem<_> = table.overlapping(begin, begin + len).map(|span| span.key).collect();
        if keys.is_empty() {
            device.events.emit(|| Event::Absent { device: device.number, item });
        }
        for key in keys {
            transfers.add((key, &mut table.entries[key]), begin, begin + len, item.name);
        }
        Ok(())
    }

    fn add_section(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        item: &'a MapItem<'a>,
        section: Section,
    ) -> Result<()> {
        let (begin, end) = (section.begin, section.begin + section.extent());
        let mapping = table.containing(begin, end - begin).map(|key| &table.entries[key]);
        match mapping.filter(|mapping| mapping.attached_in(begin, end).next().is_none()) {
            Some(mapping) => {
                self.grids.push(Grid { item, section, device: mapping.translate(begin) });
                Ok(())
            }
            None => section
                .runs()
                .try_for_each(|run| self.add_range(device, table, item, run, section.width)),
        }
    }
}

impl Grid<'_> {
    fn queue(&self, stream: &mut Stream<'_>) -> Result<()> {
        let Self { item, section, device } = self;
        let Some(direction) = direction_of(item) else { return Ok(()) };
        let (count, pitch) = section.innermost();
        let rows = Rows { width: section.width, count, from_pitch: pitch, to_pitch: pitch };
        for host in section.planes() {
            (stream.copy_rows(
                direction.route(host, *device + (host - section.begin)),
                rows,
                item.name,
            ))
            .map_err(|error| error.with_variable(item.name, section.begin, section.extent()))?;
        }
        Ok(())
    }
}
