//! Allocations on pages of their own, with closed pages around them.
//!
//! Freeing closes the pages but keeps them for reuse, since faulting in new pages costs far more
//! than copying to them. New blocks get ever higher addresses, so that an address is reused as late
//! as possible.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use simrun_plugin_api::{Allocation, Result};
use simrun_sys::{Access, PAGE, Protection, limits};

use super::block::Block;
use super::space::Space;

pub const GUARD_BYTES: usize = 16 * PAGE;
/// The most freed blocks, and the most bytes of them, whose pages are kept.
const KEPT: (usize, usize) = (64, 1 << 30);
/// Past this many blocks, guards stay open, so that the system does not run out of mappings.
const GUARDED_BLOCKS: usize = 8192;

/// A run of pages, followed by a guard.
struct Extent {
    len: usize,
    block: Option<Block>,
}

pub struct Large {
    addresses: Range<usize>,
    extents: BTreeMap<usize, Extent>,
    /// The pages of freed blocks, the oldest first.
    kept: VecDeque<Range<usize>>,
    /// Where the search for room goes on.
    next: usize,
    /// Where that search wraps around. Under a limit on address space it does so early, since all
    /// that the search has passed stays mapped.
    wrap_at: usize,
}

impl Large {
    pub fn new(addresses: Range<usize>) -> Self {
        let wrap_at = addresses.start + limits::share_of_address_space(addresses.len(), (1, 16));
        let (extents, kept) = Default::default();
        Self { next: addresses.start, wrap_at, addresses, extents, kept }
    }

    pub fn allocate(&mut self, space: &Space, request: &Allocation) -> Result<Option<Block>> {
        let len = (request.size + request.align - 1).next_multiple_of(PAGE);
        let new = |this: &mut Self| this.reserve(space, len).map(|start| start..start + len);
        let Some(pages) = self.take_kept(len).or_else(|| new(self)) else { return Ok(None) };
        let open_guard = if self.extents.len() > GUARDED_BLOCKS { GUARD_BYTES } else { 0 };
        // SAFETY: the pages and their guard are set aside for this block.
        unsafe { space.protect(Protection::of(pages.start..pages.end + open_guard, Access::Full)) }
            .inspect_err(|_| self.evict(space, pages.start))?;
        let block = Block::ending_at(pages.end, pages.clone(), request);
        self.extents.insert(pages.start, Extent { len: pages.len(), block: Some(block) });
        Ok(Some(block))
    }

    /// Takes kept pages of about the right size. It skips those that were freed last, since stale
    /// pointers most likely point there.
    fn take_kept(&mut self, len: usize) -> Option<Range<usize>> {
        let mut older = self.kept.iter().take(self.kept.len().saturating_sub(1));
        let index = older.position(|pages| (len..=len + len / 4).contains(&pages.len()))?;
        self.kept.remove(index)
    }

    /// Reserves `len` bytes of closed pages that read as zeros, and returns their address.
    pub fn reserve(&mut self, space: &Space, len: usize) -> Option<usize> {
        let is_mapped = |start: &usize| space.map(*start..start + len + GUARD_BYTES).is_ok();
        let further_on = self.find_room(self.next, len).filter(|start| start + len <= self.wrap_at);
        let start = further_on.filter(is_mapped).or_else(|| {
            for pages in std::mem::take(&mut self.kept) {
                self.evict(space, pages.start);
            }
            self.find_room(self.addresses.start, len).filter(is_mapped)
        })?;
        self.extents.insert(start, Extent { len, block: None });
        self.next = start + len + GUARD_BYTES;
        Some(start)
    }

    /// The first room at or after `from`, which lies in no extent.
    fn find_room(&self, mut from: usize, len: usize) -> Option<usize> {
        for (start, extent) in self.extents.range(from..) {
            if start - from >= len + GUARD_BYTES {
                return Some(from);
            }
            from = start + extent.len + GUARD_BYTES;
        }
        (self.addresses.end - from >= len + GUARD_BYTES).then_some(from)
    }

    /// Frees the block that starts at `address`, after showing it to `inspect`, and returns its size.
    pub fn free(
        &mut self,
        space: &Space,
        address: usize,
        inspect: impl FnOnce(&Block),
    ) -> Option<usize> {
        let (&start, Extent { len, block }) = self.extents.range_mut(..=address).next_back()?;
        let block = block.as_mut().filter(|block| block.live && block.start == address)?;
        inspect(block);
        block.live = false;
        let (size, pages) = (block.size, start..start + *len);
        // SAFETY: the block is free. If the pages stay open, a stale pointer merely goes unnoticed.
        let _ =
            unsafe { space.protect(Protection::of(start..pages.end + GUARD_BYTES, Access::None)) };
        self.kept.push_back(pages);
        while (self.kept.len() > KEPT.0 || self.kept.iter().map(Range::len).sum::<usize>() > KEPT.1)
            && let Some(oldest) = self.kept.pop_front()
        {
            self.evict(space, oldest.start);
        }
        Some(size)
    }

    /// Forgets the extent that starts here, and returns its pages to the system.
    pub fn evict(&mut self, space: &Space, start: usize) {
        if let Some(extent) = self.extents.remove(&start) {
            // SAFETY: the extent held no live block.
            unsafe { space.discard(start..start + extent.len + GUARD_BYTES) };
        }
    }

    /// Whether the search for room has gone by an address.
    pub fn has_passed(&self, address: usize) -> bool {
        (self.addresses.start..self.next).contains(&address)
    }

    pub fn live_blocks(&self) -> impl Iterator<Item = Block> {
        self.extents.values().filter_map(|extent| extent.block).filter(|block| block.live)
    }

    pub fn block_at(&self, address: usize) -> Option<Block> {
        let (start, extent) = self.extents.range(..=address).next_back()?;
        extent.block.filter(|_| address - start < extent.len + GUARD_BYTES)
    }
}
