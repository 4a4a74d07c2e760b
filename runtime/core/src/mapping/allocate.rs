//! Device memory for the mappings that a construct makes.

use std::cell::Cell;

use simrun_plugin_api::{Allocation, DeviceAddr, HostAddr, MemoryKind, Order, taken};

use super::reserve::Reservation;
use crate::devices::Batch;
use crate::{MappingView, Operation, Result, Site, Work};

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
                    (device.allocation_failed(request, error, table.bytes_in_use() + earlier))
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
