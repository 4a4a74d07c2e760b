//! Gives each of libgomp's mappings an allocation of its own.
//!
//! libgomp packs the new mappings of a construct into one block, with some padding, so an access that
//! leaves a mapping would often go unseen. But it honours each item's alignment, however large. With
//! one that is far larger than any item, every mapping gets a *slot* of the block to itself. Once they
//! are mapped, libgomp says which item went where, and the block is split into just those parts. What
//! is mapped, counted and copied remains libgomp's decision alone.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use simrun_gpu_engine::Extent;

use super::items::{Items, Piece};
use super::{Libgomp, Target};
use crate::cuda::Outcome;
use crate::driver::{Driver, MEMORY};
use crate::memory::Part;

thread_local! {
    /// The layout of the construct that this thread is in, until its blocks have been split, or null.
    /// It has no destructor, so it also serves constructs in exit handlers.
    static CURRENT: Cell<*const Layout> = const { Cell::new(ptr::null()) };
}

/// Whether any construct has come this way.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// One construct's mappings, while libgomp makes them.
pub(super) struct Layout {
    libgomp: &'static Libgomp,
    target: Target,
    items: Items,
    /// The size of the table of the kernel's arguments, if libgomp puts that at the start of the block.
    table_bytes: usize,
    site: usize,
    /// The alignment of the items.
    slot_bytes: usize,
    /// The blocks that libgomp has allocated. `enter data` has one for each item.
    blocks: RefCell<Vec<Range<usize>>>,
}

impl Layout {
    pub fn new(
        libgomp: &'static Libgomp,
        target: Target,
        items: Items,
        has_table: bool,
        site: usize,
    ) -> Self {
        let table_bytes = if has_table { items.count() * size_of::<usize>() } else { 0 };
        let slot_bytes = size_of::<usize>();
        Self { libgomp, target, items, table_bytes, site, slot_bytes, blocks: RefCell::default() }
    }

    /// Makes the construct's call, which gets the arrays of sizes and kinds to use if they have changed.
    pub fn around(mut self, call: impl FnOnce(Option<[usize; 2]>) -> usize) -> usize {
        IS_IN_USE.store(true, Relaxed);
        // What does not fit is left as it is, and fails as it would on a GPU.
        if self.items.pieces().is_empty() && self.table_bytes == 0 || !self.fits() {
            return call(None);
        }
        let arrays = self.items.can_be_aligned().then(|| {
            let largest = self.items.largest_span().max(self.items.count() * size_of::<usize>());
            let needed = largest + 2 * Extent::gap(largest);
            self.slot_bytes = needed.max(self.items.alignment()).next_power_of_two();
            self.items.align(self.slot_bytes)
        });
        let outer = CURRENT.replace(&self);
        let result = call(arrays);
        CURRENT.set(outer);
        self.split_blocks();
        result
    }

    /// Whether the GPU has room for the items that it lacks.
    fn fits(&self) -> bool {
        let gpu = self.libgomp.gpu(self.target);
        let Some(room) = Driver::lock().free_memory(gpu) else { return false };
        let mut pieces = self.items.pieces();
        let fit = |pieces: &[Piece]| {
            pieces.iter().fold(self.table_bytes, |sum, it| sum.saturating_add(it.host.len()))
                <= room
        };
        fit(&pieces) || {
            let is_absent = |host| self.libgomp.device_address(self.target, host).is_none();
            pieces.retain(|it| it.is_firstprivate || is_absent(it.host.start));
            fit(&pieces)
        }
    }

    fn split_blocks(&self) {
        let blocks = self.blocks.take();
        let Some(first) = blocks.first() else { return };
        let pieces = self.items.pieces();
        let locate = |it: &Piece| {
            // During an OpenMP launch the plugin holds a lock that libgomp takes after its own, so
            // asking libgomp could deadlock. The table has the answer then.
            if self.table_bytes > 0 {
                let entry = self.first_slot(first) + it.item * size_of::<usize>();
                let view = MEMORY.view(entry, size_of::<usize>())?;
                // SAFETY: the view keeps these bytes alive, and no kernel has been given them yet.
                return Some(unsafe { view.as_ptr().cast::<usize>().read_unaligned() });
            }
            let ask = || self.libgomp.device_address(self.target, it.host.start);
            (!it.is_firstprivate).then(ask).flatten()
        };
        let addresses: Vec<_> = pieces.iter().map(locate).collect();
        for block in &blocks {
            match self.parts_of(block, &pieces, &addresses) {
                Some(parts) => Driver::lock().split(block.start, parts),
                None => warn_of_packing(),
            }
        }
    }

    fn first_slot(&self, block: &Range<usize>) -> usize {
        // A block that has only the table has no item to raise its alignment.
        let has_slots = block.len() >= self.slot_bytes - 1;
        block.start.next_multiple_of(if has_slots { self.slot_bytes } else { 1 })
    }

    /// The mappings in a block, unless some piece is not where it would be expected.
    fn parts_of(
        &self,
        block: &Range<usize>,
        pieces: &[Piece],
        addresses: &[Option<usize>],
    ) -> Option<Vec<Part>> {
        let start = self.first_slot(block);
        let table = Part { device: start..start + self.table_bytes, host: None, site: self.site };
        let mut parts = Vec::from_iter((self.table_bytes > 0).then_some(table));
        for (piece, address) in pieces.iter().zip(addresses) {
            let end = parts.last().map_or(start, |it| it.device.end);
            let slot = end.next_multiple_of(self.slot_bytes);
            // libgomp cannot be asked for a `firstprivate` item, but that always takes the next slot.
            let at = address.or(piece.is_firstprivate.then_some(slot));
            // An earlier address is that of an item inside an earlier one. The members of a struct
            // keep their offsets, so they need not start a slot.
            let expected = end..(slot + self.slot_bytes).min(block.end + 1);
            if let Some(at) = at.filter(|at| expected.contains(at)) {
                parts.pop_if(|it| it.device.is_empty() && it.device.start == at);
                let device = at..(at + piece.host.len()).min(block.end);
                parts.push(Part { device, host: Some(piece.host.start), site: self.site });
            }
        }
        let is_covered =
            |at: &usize| parts.iter().any(|it| (it.device.start..=it.device.end).contains(at));
        let is_complete =
            addresses.iter().flatten().filter(|at| block.contains(at)).all(is_covered);
        is_complete.then_some(parts)
    }
}

/// Makes an allocation with `allocate`, which is told whether it is a block of the current construct.
/// Most of such a block is padding, which a GPU would not have to hold.
pub fn allocate_block(len: usize, allocate: impl FnOnce(bool) -> Outcome<usize>) -> Outcome<usize> {
    // The plugin's own allocations are OpenACC's table of arguments, which is smaller than a slot, and
    // the stacks of an OpenMP kernel, which come after its only block.
    let layout = current().filter(|it| match it.table_bytes {
        0 => len >= it.slot_bytes - 1,
        _ => it.blocks.borrow().is_empty(),
    });
    let start = allocate(layout.is_some())?;
    layout.inspect(|it| it.blocks.borrow_mut().push(start..start + len));
    Ok(start)
}

/// The result must not outlive the driver's call in which it is asked for.
fn current<'a>() -> Option<&'a Layout> {
    // SAFETY: the layout lies in a frame of `Layout::around`, further out on this thread's stack.
    unsafe { CURRENT.get().as_ref() }
}

/// Splits the blocks of the construct whose kernel is about to be launched.
pub fn before_launch(driver: &mut Driver) {
    if let Some(layout) = current() {
        CURRENT.set(ptr::null());
        // Another thread may hold libgomp's lock, and wait for the driver's.
        driver.unlocked(|| layout.split_blocks());
    } else if driver.client.is_libgomp && !IS_IN_USE.load(Relaxed) {
        warn_of_packing();
    }
}

/// Says once that some mappings share a block.
pub(super) fn warn_of_packing() {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        simrun_sys::print(
            "warning",
            "some of this program's mappings cannot be kept apart, so an access that leaves one of \
             them may go unseen: that needs the constructs of GCC 12, and libgomp as a shared library",
        );
    });
}
