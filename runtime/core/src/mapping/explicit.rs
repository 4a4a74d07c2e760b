//! What enters the table other than through a clause: globals, associations and buffers.

use simrun_plugin_api::{DeviceAddr, HostAddr, MemoryKind};

use super::Mappings;
use super::entries::{Key, Mapping, Owner};
use super::table::PerItem;
use super::table::Table;
use crate::devices::Active;
use crate::registry::Sequence;
use crate::{Cause, DeviceEvent, Error, Result, Symbol, SymbolKind, VariableName};

impl Table {
    /// Makes a mapping whose memory is not the runtime's.
    fn adopt(
        &mut self,
        device: Active<'_>,
        (begin, end): (HostAddr, HostAddr),
        owner: Owner,
        address: DeviceAddr,
        name: &[u8],
    ) {
        self.next_ticket();
        let name = self.texts.intern(name);
        let key = self.insert(begin, end, |bare| Mapping { owner, device: address, name, ..bare });
        device.emit(|| DeviceEvent::Mapped(self.view(key)));
    }

    /// Ends such a mapping. Adds to `unused` the memory of the pointers that it kept mapped.
    fn disown(&mut self, device: Active<'_>, key: Key, unused: &mut PerItem<DeviceAddr>) {
        let mut holders = Vec::new();
        self.end(device, key, &mut holders);
        self.end_unreferenced(device, holders.into_iter(), unused);
    }
}

impl Mappings {
    /// Maps a variable of an image for as long as that is loaded. Several images can define the
    /// same one, as with a C++ template's static member; the first is used.
    pub(crate) fn add_global(
        &self,
        device: Active<'_>,
        image: Sequence,
        symbol: &Symbol,
        address: DeviceAddr,
    ) {
        let mut table = self.table.lock();
        let (begin, end) = (symbol.host, symbol.host + symbol.size);
        table.has_variables |= symbol.kind == SymbolKind::Variable;
        if begin < end && table.last_overlap(begin, end).is_none() {
            let name = VariableName::text_for_symbol(&symbol.name);
            table.adopt(device, (begin, end), Owner::Image(image), address, &name);
        }
    }

    pub(crate) fn remove_globals(&self, device: Active<'_>, image: Sequence, symbols: &[Symbol]) {
        let (mut table, mut unused) = (self.table.lock(), PerItem::new());
        for symbol in symbols {
            let key = table.containing(symbol.host, 1);
            if let Some(key) = key.filter(|key| table.entries[*key].owner == Owner::Image(image)) {
                table.disown(device, key, &mut unused);
            }
        }
        drop(table);
        device.discard(&unused);
    }

    /// Unlike `translate`, this reads only the index.
    pub(crate) fn contains(&self, host: HostAddr) -> bool {
        self.table.lock().containing(host, 1).is_some()
    }

    /// The device address of a mapped byte, for the program to use as it likes.
    pub(crate) fn translate(&self, host: HostAddr) -> Option<DeviceAddr> {
        let mut table = self.table.lock();
        let key = table.containing(host, 1)?;
        table.expose(key);
        Some(table.entries[key].translate(host))
    }

    pub(crate) fn associate(
        &self,
        device: Active<'_>,
        begin: HostAddr,
        len: usize,
        address: DeviceAddr,
    ) -> Result<()> {
        let mut table = self.lock_when_idle(device, &[])?;
        let end = begin + len;
        if let Some(span) = table.last_overlap(begin, end) {
            let existing = &table.entries[span.key];
            if (existing.begin, existing.end, existing.device) == (begin, end, address) {
                return Ok(());
            }
            let view = existing.view(&table.texts);
            let message = format!(
                "cannot associate {len} bytes at {begin}: they overlap {}, {} bytes at {}, which is mapped",
                view.name, view.len, view.host
            );
            return Err(Error::invalid(message));
        }
        table.adopt(device, (begin, end), Owner::Program, address, &[]);
        Ok(())
    }

    pub(crate) fn disassociate(&self, device: Active<'_>, begin: HostAddr) -> Result<()> {
        let mut table = self.table.lock();
        let is_association =
            |mapping: &Mapping| mapping.owner == Owner::Program && mapping.begin == begin;
        let key = table.containing(begin, 1).filter(|key| is_association(&table.entries[*key]));
        let key = key.ok_or_else(|| {
            Error::invalid(format!("{begin} was not given to omp_target_associate_ptr"))
        })?;
        if table.entries[key].holds > 0 {
            return Err(Error::invalid(format!("{begin} is held by an `ompx_hold` clause")));
        }
        let mut unused = PerItem::new();
        table.disown(device, key, &mut unused);
        drop(table);
        device.discard(&unused);
        Ok(())
    }

    /// Records a buffer of the program's, unless the device has been retired meanwhile.
    pub(crate) fn add_buffer(
        &self,
        address: DeviceAddr,
        kind: MemoryKind,
        len: usize,
    ) -> Result<()> {
        let mut table = self.table.lock();
        if self.is_retired() {
            return Err(Cause::Retired.into());
        }
        table.buffers.insert(address, (kind, len));
        Ok(())
    }

    pub(crate) fn has_buffer(&self, address: DeviceAddr) -> bool {
        self.table.lock().buffers.contains_key(&address)
    }

    /// Whether host memory lies in a buffer that kernels reach at the same address.
    pub(crate) fn is_shared(&self, host: HostAddr, len: usize) -> bool {
        let (table, address) = (self.table.lock(), DeviceAddr(host.0));
        table.buffers.range(..=address).next_back().is_some_and(|(start, (kind, size))| {
            *kind != MemoryKind::Device && len.max(1) <= size.saturating_sub(address - *start)
        })
    }

    /// False if there is no such buffer.
    pub(crate) fn remove_buffer(&self, address: DeviceAddr) -> bool {
        self.table.lock().buffers.remove(&address).is_some()
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        self.table.lock().bytes_in_use()
    }
}
