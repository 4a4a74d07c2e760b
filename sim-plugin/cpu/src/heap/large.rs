//! Allocations on pages of their own, with closed pages around them.
//!
//! Freeing closes the pages but keeps them for reuse, since faulting in new pages costs far more
//! than copying to them. New blocks get ever higher addresses, so that an address is reused as late
//! as possible.
//!
//! Opening, poisoning and closing a block are put off until a kernel or a copy could tell, which may be
//! never. Without that, the benchmark's `alloc_2mib_untouched` takes over a hundred times as long.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use simrun_plugin_api::{Allocation, Result};
use simrun_sys::{Access, HUGE_PAGE, PAGE, Protection, limits};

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
    /// Whether kernels can reach the pages.
    is_open: bool,
    /// Whether the pages have never been used.
    is_new: bool,
    pending: Pending,
}

/// What a block needs before its first use.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pending {
    #[default]
    Nothing,
    Canaries,
    CanariesAndPoison,
}

impl Extent {
    /// Gives a live block its pages, canaries and poison, unless it has them.
    fn prepare(&mut self, space: &Space) {
        let pending = std::mem::take(&mut self.pending);
        let Some(block) = self.block.filter(|_| pending != Pending::Nothing) else { return };
        let needs_poison = pending == Pending::CanariesAndPoison;
        if std::mem::take(&mut self.is_new) {
            // Pages that nothing is about to write must not take memory.
            match needs_poison {
                true => block.poisoned_parts().for_each(|part| {
                    space.use_huge_pages(part.start..part.end.next_multiple_of(PAGE))
                }),
                false => space.use_huge_pages(block.floor..block.limit),
            }
        }
        // SAFETY: nobody has used the block yet.
        unsafe { block.prepare(space, needs_poison) };
    }
}

pub struct Large {
    addresses: Range<usize>,
    extents: BTreeMap<usize, Extent>,
    /// The pages of freed blocks, the oldest first.
    kept: VecDeque<Range<usize>>,
    /// The starts of the extents whose blocks have been allocated or freed since they were last settled.
    unsettled: BTreeSet<usize>,
    /// Where the search for room goes on.
    next: usize,
    /// Where that search wraps around. Under a limit on address space it does so early, since all
    /// that the search has passed stays mapped.
    wrap_at: usize,
}

impl Large {
    pub fn new(addresses: Range<usize>) -> Self {
        let wrap_at = addresses.start + limits::share_of_address_space(addresses.len(), (1, 16));
        let (extents, kept, unsettled) = Default::default();
        Self { next: addresses.start, wrap_at, addresses, extents, kept, unsettled }
    }

    /// Returns the address of a new block, whose pages nothing has touched so far.
    pub fn allocate(
        &mut self,
        space: &Space,
        request: &Allocation,
        is_overwritten: bool,
    ) -> Option<usize> {
        let len = (request.size + request.align - 1).next_multiple_of(PAGE);
        let new = |this: &mut Self| this.reserve(space, len).map(|start| start..start + len);
        let pages = self.take_kept(len).or_else(|| new(self))?;
        let (block, extent) = (
            Block::ending_at(pages.end, pages.clone(), request),
            self.extents.get_mut(&pages.start)?,
        );
        extent.block = Some(block);
        extent.pending =
            if is_overwritten { Pending::Canaries } else { Pending::CanariesAndPoison };
        self.unsettled.insert(pages.start);
        Some(block.start)
    }

    /// Opens and prepares the blocks that have been allocated, and closes those that have been freed.
    pub fn settle(&mut self, space: &Space) -> Result<()> {
        let open_guard = if self.extents.len() > GUARDED_BLOCKS { GUARD_BYTES } else { 0 };
        while let Some(&start) = self.unsettled.first() {
            if let Some(extent) = self.extents.get_mut(&start) {
                let is_live = extent.block.is_some_and(|it| it.live);
                match (is_live, extent.is_open) {
                    // SAFETY: the pages and their guard are set aside for this block.
                    (true, false) => unsafe {
                        space.protect(Protection::of(
                            start..start + extent.len + open_guard,
                            Access::Full,
                        ))?
                    },
                    (false, true) => close(space, start..start + extent.len),
                    _ => {}
                }
                extent.is_open = is_live;
                extent.prepare(space);
            }
            self.unsettled.remove(&start);
        }
        Ok(())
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
        // A block lies at the end of its pages, so it has the most huge pages if one ends there.
        let ending_well = |start: usize| (start + len).next_multiple_of(HUGE_PAGE) - len;
        let further_on = match len {
            ..HUGE_PAGE => self.find_room(self.next, len),
            _ => self.find_room(self.next, len + HUGE_PAGE).map(ending_well),
        };
        let further_on = further_on.filter(|start| start + len <= self.wrap_at);
        let start = further_on.filter(is_mapped).or_else(|| {
            for pages in std::mem::take(&mut self.kept) {
                self.evict(space, pages.start);
            }
            self.find_room(self.addresses.start, len).filter(is_mapped)
        })?;
        self.extents.insert(
            start,
            Extent { len, block: None, is_open: false, is_new: true, pending: Pending::Nothing },
        );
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

    /// Frees the block that starts at `address`, and returns its size. If it has canaries, `inspect` sees it first.
    pub fn free(
        &mut self,
        space: &Space,
        address: usize,
        inspect: impl FnOnce(&Block),
    ) -> Option<usize> {
        let (&start, Extent { len, block, pending, .. }) =
            self.extents.range_mut(..=address).next_back()?;
        let block = block.as_mut().filter(|block| block.live && block.start == address)?;
        if std::mem::take(pending) == Pending::Nothing {
            inspect(block);
        }
        block.live = false;
        let (size, pages) = (block.size, start..start + *len);
        self.unsettled.insert(start);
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
            self.unsettled.remove(&start);
            if extent.is_open {
                close(space, start..start + extent.len);
            }
            // SAFETY: the extent held no live block.
            unsafe { space.discard(start..start + extent.len + GUARD_BYTES) };
        }
    }

    /// Whether the search for room has gone by an address.
    pub fn has_passed(&self, address: usize) -> bool {
        (self.addresses.start..self.next).contains(&address)
    }

    /// The live blocks that have canaries.
    pub fn live_blocks(&self) -> impl Iterator<Item = Block> {
        self.extents
            .values()
            .filter(|it| it.pending == Pending::Nothing)
            .filter_map(|extent| extent.block)
            .filter(|block| block.live)
    }

    pub fn block_at(&self, address: usize) -> Option<Block> {
        let (start, extent) = self.extents.range(..=address).next_back()?;
        extent.block.filter(|_| address - start < extent.len + GUARD_BYTES)
    }

    /// The same for a block whose bytes the program is about to use.
    pub fn block_for_use(&mut self, space: &Space, address: usize) -> Option<Block> {
        self.extents.range_mut(..=address).next_back()?.1.prepare(space);
        self.block_at(address)
    }
}

/// Closes the pages of a freed block, and their guard.
fn close(space: &Space, pages: Range<usize>) {
    // SAFETY: the block is free. If the pages stay open, a stale pointer merely goes unnoticed.
    _ = unsafe {
        space.protect(Protection::of(pages.start..pages.end + GUARD_BYTES, Access::None))
    };
}
