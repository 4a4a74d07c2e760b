//! `target update`: copy the mapped parts of each item.
//!
//! An update changes no reference count, so another thread can end a mapping while the update is
//! still copying. The update therefore *pins* the device memory that it copies: the mapping leaves
//! the table as usual, and the last update that uses its memory frees it. Putting the mapping in
//! transit would do too, but then kernels and other updates on the same array would have to wait.

use std::borrow::Cow;

use simrun_plugin_api::{DeviceAddr, HostAddr, Rows};

use super::entries::{Key, Owner};
use super::table::PerItem;
use super::table::Table;
use super::transfer::{Direction, Transfers};
use crate::devices::Active;
use crate::stream::Stream;
use crate::{
    Cause, Construct, DeviceEvent, Error, ItemKind, MapFlags, MapItem, MappingView, Result,
    Section, Selection,
};

/// A strided section that lies in one mapping, clear of attached pointers.
struct Grid<'a> {
    item: &'a MapItem<'a>,
    section: &'a Section,
    device: DeviceAddr,
}

#[derive(Default)]
struct Plan<'a> {
    uploads: Transfers<'a>,
    downloads: Transfers<'a>,
    grids: Vec<Grid<'a>>,
    /// The memory of the mappings that these copies use, perhaps more than once.
    memory: PerItem<DeviceAddr>,
}

fn direction_of(item: &MapItem<'_>) -> Option<Direction> {
    if item.has(MapFlags::FROM) {
        Some(Direction::FromDevice)
    } else {
        item.has(MapFlags::TO).then_some(Direction::ToDevice)
    }
}

pub(crate) fn update(stream: &mut Stream<'_>, construct: &Construct<'_>) -> Result<()> {
    let device = stream.device;
    let mut table = device.slot.mappings.lock_when_idle(device, construct.items)?;
    let mut plan = Plan::default();
    for item in construct.items {
        match item.kind {
            ItemKind::Storage if item.len > 0 => {
                if table.containing(item.begin, item.len).is_none() {
                    table.check_bounds(item, item.begin)?;
                }
                plan.add_range(device, &mut table, item, item.begin, item.len)?
            }
            ItemKind::Strided(Selection::Known(section)) => {
                plan.add_section(device, &mut table, item, section)?
            }
            // Whatever it selects is absent, which `present` must still report.
            ItemKind::Strided(_)
                if table.last_overlap(item.begin, HostAddr(usize::MAX)).is_none() =>
            {
                plan.add_range(device, &mut table, item, item.begin, 1)?
            }
            ItemKind::Strided(Selection::Unclear { candidates, error }) => {
                let section = table.choose(item.base, candidates).ok_or_else(|| error.clone())?;
                plan.add_section(device, &mut table, item, section)?
            }
            _ => {}
        }
    }
    plan.uploads.plan(&table, 0);
    plan.downloads.plan(&table, 0);
    plan.memory.iter().for_each(|memory| table.pins.pin(*memory));
    drop(table);

    let queued = (plan.uploads.queue(stream, Direction::ToDevice))
        .and_then(|()| plan.downloads.queue(stream, Direction::FromDevice))
        .and_then(|()| plan.grids.iter().try_for_each(|grid| grid.queue(stream)));
    let copied = stream.finish(queued);
    if !plan.memory.is_empty() {
        let mut table = device.slot.mappings.table.lock();
        plan.memory.retain(|memory| table.pins.unpin(*memory).is_some());
        drop(table);
        device.discard(&plan.memory);
    }
    copied
}

impl Table {
    /// The name of a mapping that holds a whole variable, and not a section.
    fn variable_name(&self, key: Key) -> Option<Cow<'_, str>> {
        self.view(key).name.expression().filter(|text| !text.contains(['[', '(']))
    }

    /// Fails if a section, whose bytes lie in no one mapping, is of an array that is mapped whole.
    #[cold]
    fn check_bounds(&self, item: &MapItem<'_>, begin: HostAddr) -> Result<()> {
        let Some((key, text)) = self.containing(begin, 1).zip(item.name.expression()) else {
            return Ok(());
        };
        let array = text.split_once(['[', '(']).map(|(array, _)| array);
        if array.is_none() || array != self.variable_name(key).as_deref() {
            return Ok(());
        }
        let MappingView { device, len, .. } = self.view(key);
        Err(Cause::PastArray { section: item.name.to_string(), device, len }.into())
    }

    /// The one candidate that a correct program can mean, for a section of the array at `base`.
    /// Such a section is either mapped or not, never in part, and does not leave its variable.
    fn choose<'a>(&self, base: HostAddr, candidates: &'a [Section]) -> Option<&'a Section> {
        let variable = self.containing(base, 1).filter(|key| self.variable_name(*key).is_some());
        let is_absent = |begin, end| self.last_overlap(begin, end).is_none();
        let is_all_absent = |section: &Section| {
            is_absent(section.begin(), section.end())
                || section.runs().all(|run| is_absent(run, run + section.width()))
        };
        let is_possible = |section: &&Section| match (
            self.containing(section.begin(), section.extent()),
            variable,
        ) {
            (mapping, Some(variable)) => mapping == Some(variable),
            (Some(_), None) => true,
            (None, None) => {
                is_all_absent(section)
                    || section.runs().all(|run| self.containing(run, section.width()).is_some())
            }
        };
        let possible: Vec<_> = candidates.iter().filter(is_possible).collect();
        let all_agree = possible.len() == 1 || possible.iter().all(|it| is_all_absent(it));
        possible.first().copied().filter(|_| all_agree)
    }
}

impl<'a> Plan<'a> {
    /// Notes that a copy uses a mapping. Only the runtime's own memory is freed when that ends.
    fn uses(&mut self, table: &Table, key: Key) {
        let mapping = &table.entries[key];
        if mapping.owner == Owner::Runtime && self.memory.last() != Some(&mapping.device) {
            self.memory.push(mapping.device);
        }
    }

    fn add_range(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        item: &MapItem<'a>,
        begin: HostAddr,
        len: usize,
    ) -> Result<()> {
        let Some(direction) = direction_of(item) else { return Ok(()) };
        if item.has(MapFlags::PRESENT) && !device.unified && table.containing(begin, len).is_none()
        {
            return Err(Error::from(Cause::NotPresent).with_variable(item.name, begin, len));
        }
        let keys: PerItem<_> = table.overlapping(begin, begin + len).map(|span| span.key).collect();
        if keys.is_empty() {
            device.emit(|| DeviceEvent::Absent(item.describe()));
        }
        for key in keys {
            self.uses(table, key);
            let transfers = match direction {
                Direction::ToDevice => &mut self.uploads,
                Direction::FromDevice => &mut self.downloads,
            };
            transfers.add((key, &mut table.entries[key]), begin, begin + len, item.name);
        }
        Ok(())
    }

    fn add_section(
        &mut self,
        device: Active<'_>,
        table: &mut Table,
        item: &'a MapItem<'a>,
        section: &'a Section,
    ) -> Result<()> {
        let (begin, end) = (section.begin(), section.end());
        if begin == end {
            return Ok(());
        }
        let is_clear = |key: &Key| table.entries[*key].attached_in(begin, end).next().is_none();
        let whole = table.containing(begin, end - begin);
        if whole.is_none() {
            table.check_bounds(item, begin)?;
        }
        match whole.filter(is_clear) {
            Some(key) => {
                self.uses(table, key);
                self.grids.push(Grid {
                    item,
                    section,
                    device: table.entries[key].translate(begin),
                });
                Ok(())
            }
            None => section
                .runs()
                .try_for_each(|run| self.add_range(device, table, item, run, section.width())),
        }
    }
}

impl Grid<'_> {
    fn queue(&self, stream: &mut Stream<'_>) -> Result<()> {
        let Self { item, section, device } = self;
        let Some(direction) = direction_of(item) else { return Ok(()) };
        let (count, pitch) = section.innermost();
        let rows = Rows { width: section.width(), count, from_pitch: pitch, to_pitch: pitch };
        for host in section.planes() {
            (stream.copy_rows(
                direction.route(host, *device + (host - section.begin())),
                rows,
                item.name,
            ))
            .map_err(|error| error.with_variable(item.name, section.begin(), section.extent()))?;
        }
        Ok(())
    }
}
