//! The checks of what a kernel's arguments point into, before and after it runs.

use super::{Block, Damage, Heap};
use crate::lock;

/// How much of a canary is checked after each kernel. A loop that runs over starts there.
const NEAREST_BYTES: usize = 8;

impl Heap {
    /// Closes the freed allocations that a kernel's arguments point into, so that their use faults.
    #[inline]
    pub fn close_freed(&self, arguments: &[u64]) {
        for slot in arguments.iter().filter_map(|it| self.small.slot_at(*it as usize)) {
            slot.mark_passed();
            if slot.can_close() {
                lock(&self.ledger).stocks.close_if_freed(&self.space, slot);
            }
        }
    }

    /// Checks the allocations that a kernel's arguments point into, so that it gets the blame.
    #[inline]
    pub fn damage_near(&self, arguments: &[u64]) -> Option<Damage> {
        for address in arguments.iter().map(|argument| *argument as usize) {
            // SAFETY: what a kernel's argument points into stays allocated until its launch returns.
            let is_intact = |block: Block| unsafe { block.is_intact(&self.space, NEAREST_BYTES) };
            if self.holding(address, 1, is_intact) == Some(false) {
                // SAFETY: likewise.
                return unsafe { self.block_at(address)?.inspect(&self.space, NEAREST_BYTES) };
            }
        }
        None
    }
}
