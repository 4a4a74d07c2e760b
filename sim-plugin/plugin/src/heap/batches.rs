//! Many allocations or frees under one lock. Whatever is unusual is left to those of one.

use simrun_plugin_api::{DeviceAddr, MemoryKind, Order};

use super::block::CANARY_BYTES;
use super::{Heap, Ledger, is_sound};
use crate::lock;

impl Heap {
    /// Meets orders for device memory until one cannot be met, and returns their number.
    #[inline]
    pub fn allocate_many(&self, orders: &mut [Order]) -> usize {
        let mut done = self.allocate_small(orders);
        while let Some(order) =
            orders.get_mut(done).filter(|it| it.request.kind == MemoryKind::Device)
            && let Ok(address) = self.allocate(&order.request, order.is_overwritten)
        {
            order.address = DeviceAddr(address);
            done += 1;
        }
        done
    }

    /// The same under one lock, for as long as the orders are small.
    #[inline]
    fn allocate_small(&self, orders: &mut [Order]) -> usize {
        let Ledger { in_use, stocks } = &mut *lock(&self.ledger);
        for (done, Order { request, is_overwritten, address }) in orders.iter_mut().enumerate() {
            let fits =
                request.kind == MemoryKind::Device && request.size <= self.capacity.bytes - *in_use;
            if !(fits && is_sound(request)) {
                return done;
            }
            let Some(block) = self.small.allocate(&self.space, stocks, request) else {
                return done;
            };
            *in_use += block.size;
            // SAFETY: nobody else has the block yet.
            unsafe { block.poison(&self.space, *is_overwritten) };
            *address = DeviceAddr(block.start);
        }
        orders.len()
    }

    /// Frees allocations for as long as they are small and undamaged, and returns their number.
    #[inline]
    pub fn free_many(&self, addresses: &[DeviceAddr]) -> usize {
        let Ledger { in_use, stocks } = &mut *lock(&self.ledger);
        for (done, address) in addresses.iter().enumerate() {
            let Some((slot, block)) = self.small_starting_at(address.0) else { return done };
            // SAFETY: the block is live.
            if !unsafe { block.is_intact(&self.space, CANARY_BYTES) } {
                return done;
            }
            stocks.free(&self.space, slot);
            *in_use -= block.size;
        }
        addresses.len()
    }
}
