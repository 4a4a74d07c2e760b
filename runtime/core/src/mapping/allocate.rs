//! Device memory for the mappings that a construct makes.

use simrun_plugin_api::{Allocation, DeviceAddr, HostAddr, MemoryKind, Order};

use super::entries::Key;
use super::reserve::Reservation;
use super::table::Table;
use crate::devices::{Active, BATCH, Batch};
use crate::{MappingView, Operation, Result, Site};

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
        for keys in self.created.chunks(BATCH) {
            let mut orders = Batch::new();
            for &key in keys {
                let mapping = &mut self.table.entries[key];
                mapping.site = site;
                let request = allocation_like(mapping.base, mapping.begin, mapping.len());
                let (is_overwritten, address) = (mapping.is_overwritten, DeviceAddr::NULL);
                orders.push(Order { request, is_overwritten, address });
            }
            let offered = device.offer(keys.len(), || device.backend.allocate_many(&mut orders));
            let bytes = || orders.iter().map(|order| order.request.size).sum();
            let done = offered.map_err(|error| Operation::Allocate(bytes()).failed(error))?;
            for (&key, order) in keys.iter().zip(&orders[..done]) {
                self.table.entries[key].device = order.address;
            }
            for (&key, order) in keys.iter().zip(&orders).skip(done) {
                self.table.entries[key].device =
                    allocate_alone(device, self.table, key, order.request)?;
            }
        }
        Ok(())
    }
}

#[inline(never)]
fn allocate_alone(
    device: Active<'_>,
    table: &Table,
    key: Key,
    request: Allocation,
) -> Result<DeviceAddr> {
    let MappingView { host, len, name, .. } = table.view(key);
    (device.allocate(request, (host, name), || table.bytes_in_use()))
        .map_err(|error| error.with_variable(name, host, len))
}
