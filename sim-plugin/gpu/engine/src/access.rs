//! How a warp's addresses become bytes: global memory, shared memory and the threads' stacks.
//!
//! All addresses here are generic. Shared memory and stacks appear in two windows that lie above any
//! address of the process. As on a GPU, one address in those windows means different bytes to
//! different blocks or threads.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use simrun_events::findings::POISON;
use simrun_ptx::Space;

use crate::block::Context;
use crate::check::Lookalikes;
use crate::fault::{AccessKind, Cause, StepResult, stop};
use crate::grid::Grid;
use crate::lanes::{LANES, Mask, Row, Scalar, Source, first_lane, lanes_of, lanes_where};
use crate::memory::{Allocation, Extent, Place, Usage};
use crate::warp::WarpState;

/// How far ahead of a load is the data of a warp that runs soon.
const PREFETCH_BYTES: u64 = 1024;

const WINDOW_BITS: u32 = 60;
/// They are not neighbours, so that an address just outside one is not taken for the other's.
pub(crate) const SHARED_WINDOW: u64 = 1 << WINDOW_BITS;
pub(crate) const LOCAL_WINDOW: u64 = 3 << WINDOW_BITS;

/// The addresses below the windows.
pub(crate) const GLOBAL: Range<u64> = 0..SHARED_WINDOW;

/// What is added to an address in some state space to make it generic.
pub(crate) fn window_of(space: Space) -> u64 {
    match space {
        Space::Global | Space::Const => 0,
        Space::Shared => SHARED_WINDOW,
        // A parameter whose address is taken has been copied to the stack.
        Space::Local | Space::Param => LOCAL_WINDOW,
    }
}

/// The window that a generic address is in, or zero.
#[inline(always)]
pub(crate) fn window_at(address: u64) -> u64 {
    address >> WINDOW_BITS << WINDOW_BITS
}

/// An address in a thread's stack, which may carry the bounds of the variable that it was made from.
///
/// The lowest bits are its offset in the stack. Above those are the offset at which the variable starts,
/// and then its size or zero. Arithmetic on the address leaves both alone, in whichever function it is.
#[derive(Clone, Copy)]
pub(crate) struct StackAddress(pub(crate) u64);

impl StackAddress {
    const START_SHIFT: u32 = Stacks::MAX_BYTES.ilog2() + 2;
    const SIZE_SHIFT: u32 = Self::START_SHIFT + Stacks::MAX_BYTES.ilog2();

    /// The same address, with the bounds of a variable that starts there.
    #[inline(always)]
    pub(crate) fn bounded(self, size: u64) -> u64 {
        self.0 | self.offset() << Self::START_SHIFT | size << Self::SIZE_SHIFT
    }

    #[inline(always)]
    fn offset(self) -> u64 {
        self.0 % (1 << Self::START_SHIFT)
    }

    /// The variable's size, and the distance from its start, if it has bounds.
    #[inline(always)]
    fn variable(self) -> Option<(u64, i64)> {
        let size = (self.0 % (1 << WINDOW_BITS)) >> Self::SIZE_SHIFT;
        let start = (self.0 >> Self::START_SHIFT) % Stacks::MAX_BYTES;
        (size > 0).then_some((size, self.offset() as i64 - start as i64))
    }

    #[inline(always)]
    fn is_in_bounds(self, len: u64) -> bool {
        self.variable()
            .is_none_or(|(size, distance)| distance >= 0 && distance as u64 + len <= size)
    }

    /// A generic address of any kind, without bounds.
    #[inline(always)]
    pub(crate) fn plain(address: u64) -> u64 {
        if window_at(address) == LOCAL_WINDOW {
            LOCAL_WINDOW + Self(address).offset()
        } else {
            address
        }
    }
}

/// A wide register plus a number, or only a number.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) base: Option<usize>,
    pub(crate) offset: u64,
}

impl Address {
    pub(crate) fn plus(self, more: u64) -> Self {
        Self { offset: self.offset.wrapping_add(more), ..self }
    }

    /// The address of each lane.
    #[inline(always)]
    pub(crate) fn read(self, warp: &WarpState) -> Row<u64> {
        let Some(base) = self.base else { return Row::splat(self.offset) };
        let base = warp.registers.row::<u64>(base);
        Row::from_fn(|lane| base.0[lane].wrapping_add(self.offset))
    }

    /// The address of the active lanes, if they all have the same.
    #[inline(always)]
    fn uniform(self, warp: &WarpState) -> Option<u64> {
        let Some(base) = self.base else { return Some(self.offset) };
        Some(uniform(warp.registers.row(base), warp.active)?.wrapping_add(self.offset))
    }
}

/// What an instruction does to memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) kind: AccessKind,
    /// The bytes that each lane uses.
    pub(crate) size: u64,
    /// What its addresses must be multiples of. For a vector, this is more than the size.
    pub(crate) align: u64,
    /// The window of the instruction's state space, unless it takes generic addresses.
    pub(crate) window: Option<u64>,
    /// The entry of [`Regions`] in which the instruction finds the memory that it used last.
    pub(crate) hint: u8,
    /// Whether it uses a whole word to get at some of its bytes, so that the rest may lie out of bounds.
    pub(crate) is_widened: bool,
}

impl Access {
    /// An access that a function of the library makes.
    pub(crate) fn generic(kind: AccessKind, size: u64) -> Self {
        Self { kind, size, align: size, window: None, hint: 0, is_widened: false }
    }

    #[inline(always)]
    fn allows(&self, window: u64) -> bool {
        self.window.is_none_or(|own| own == window)
    }

    #[inline(always)]
    fn is_aligned(&self, address: u64) -> bool {
        address & (self.align - 1) == 0
    }
}

/// Addresses that stand for consecutive bytes of the host's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    pub(crate) start: u64,
    pub(crate) len: u64,
    /// The host address of the first.
    pub(crate) bytes: u64,
    pub(crate) is_writable: bool,
}

impl Region {
    #[inline(always)]
    fn holds(&self, address: u64, size: u64) -> bool {
        // This form has no branch, so that it can be done for all lanes at once.
        address.wrapping_sub(self.start) < (self.len + 1).saturating_sub(size)
    }

    #[inline(always)]
    fn permits(&self, address: u64, size: u64, kind: AccessKind) -> bool {
        self.holds(address, size) && (self.is_writable || kind == AccessKind::Read)
    }

    #[inline(always)]
    fn translate(&self, address: u64) -> u64 {
        address.wrapping_add(self.bytes.wrapping_sub(self.start))
    }
}

/// The global memory that one core has looked up, so that it seldom takes the lock of the table.
pub(crate) struct Regions {
    hints: Box<[Region; 256]>,
    /// Each keeps its allocation alive, should another thread free it.
    known: BTreeMap<u64, (Region, Option<Arc<Allocation>>)>,
    /// How many allocations had been freed when these were looked up.
    frees: u64,
}

impl Regions {
    pub(crate) fn new() -> Self {
        Self { hints: Box::new([Region::default(); _]), known: BTreeMap::new(), frees: 0 }
    }

    /// Forgets everything if some allocation has been freed.
    pub(crate) fn refresh(&mut self, grid: &Grid) {
        let frees = grid.gpu.memory.frees();
        if std::mem::replace(&mut self.frees, frees) != frees && !self.known.is_empty() {
            self.hints.fill(Region::default());
            self.known.clear();
        }
    }

    /// The allocation that an access has just used.
    fn allocation_at(&self, address: u64) -> Option<&Allocation> {
        let allocation = self.known.range(..=address).next_back()?.1.1.as_deref();
        allocation.filter(|it| it.extent.holds(address as usize, 1))
    }

    pub(crate) fn extent_at(&self, address: u64) -> Option<&Extent> {
        self.allocation_at(address).map(|it| &it.extent)
    }

    /// Its lookalikes, if the checks follow it.
    pub(crate) fn lookalikes_at(&self, address: u64) -> Option<&Mutex<Lookalikes>> {
        self.allocation_at(address)?.lookalikes.as_deref()
    }

    #[inline(never)]
    fn find(&mut self, grid: &Grid, address: u64, access: &Access) -> Option<Region> {
        let region = match self.known.range(..=address).next_back() {
            Some((_, (region, _))) if region.holds(address, access.size) => *region,
            _ => {
                let found = Self::look_up(grid, address as usize, access.size as usize)?;
                let region = found.0;
                // A region that this replaces starts at the same address of the same allocation.
                self.known.insert(region.start, found);
                region
            }
        };
        self.hints[usize::from(access.hint)] = region;
        Some(region)
    }

    fn look_up(
        grid: &Grid,
        address: usize,
        size: usize,
    ) -> Option<(Region, Option<Arc<Allocation>>)> {
        let region = |addresses: Range<usize>, bytes: usize, is_writable| {
            let (start, len) = (addresses.start as u64, addresses.len() as u64);
            Region { start, len, bytes: bytes as u64, is_writable }
        };
        let Some(allocation) = grid.gpu.memory.holding(address, size) else {
            let mapped =
                grid.settings.reaches_host.then(|| simrun_sys::process::mapped_at(address));
            let (addresses, is_writable) = mapped??;
            return Some((region(addresses.clone(), addresses.start, is_writable), None));
        };
        let Allocation { extent, bytes, .. } = &*allocation;
        if extent
            .gpu
            .is_some_and(|gpu| gpu != grid.gpu.index && !grid.settings.peers.contains(&gpu))
        {
            return None;
        }
        let offset = address - extent.start;
        let ready = allocation.prepare(offset..offset + size);
        let addresses = extent.start + ready.start..extent.start + ready.end;
        let is_writable = !matches!(extent.usage, Usage::Constant(_));
        Some((region(addresses, bytes + ready.start, is_writable), Some(allocation)))
    }
}

/// The stacks of a warp's threads, which grow upwards from address zero.
///
/// They are interleaved in words of eight bytes. Lanes nearly always use the same address of their
/// own stacks, and then they use one row.
pub(crate) struct Stacks {
    words: Vec<Row<u64>>,
    /// The first address of each that is not in use.
    pub(crate) tops: Row<u64>,
}

impl Stacks {
    /// The most local memory that a thread can have on any GPU.
    pub(crate) const MAX_BYTES: u64 = 512 << 10;

    pub(crate) fn new() -> Self {
        Self { words: Vec::new(), tops: Row::splat(0) }
    }

    /// Makes sure that there is room up to an address.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, top: u64) {
        let rows = top.div_ceil(8) as usize;
        if self.words.len() < rows {
            self.words.resize(rows, Row::splat(u64::from_ne_bytes([POISON; 8])));
        }
    }

    /// Fills the words that some lanes have just added to their stacks, from `starts` on, with poison.
    pub(crate) fn poison(&mut self, lanes: Mask, starts: &Row<u64>) {
        for lane in lanes_of(lanes) {
            let words = starts.0[lane].div_ceil(8) as usize..self.tops.0[lane].div_ceil(8) as usize;
            self.words[words]
                .iter_mut()
                .for_each(|row| row.0[lane] = u64::from_ne_bytes([POISON; 8]));
        }
    }

    /// The rows that are in use.
    pub(crate) fn in_use(&self) -> &[Row<u64>] {
        &self.words[..self.tops.0.iter().max().map_or(0, |top| top.div_ceil(8) as usize)]
    }

    /// The row that holds one address of these lanes, if they all may use it.
    #[inline(always)]
    fn row(&mut self, address: u64, lanes: Mask, access: &Access) -> Option<&mut Row<u64>> {
        let offset = StackAddress(address).offset();
        let overruns = lanes_where(|lane| self.tops.0[lane] < offset + access.size) & lanes;
        let is_valid = overruns == 0
            && StackAddress(address).is_in_bounds(access.size)
            && access.is_aligned(address)
            && access.allows(LOCAL_WINDOW);
        self.words.get_mut(offset as usize / 8).filter(|_| is_valid)
    }

    fn translate(&mut self, address: u64, lane: usize, access: &Access) -> Option<u64> {
        let word = &mut self.row(address, 1 << lane, access)?.0[lane];
        Some(std::ptr::from_mut(word).expose_provenance() as u64 + address % 8)
    }
}

impl Context<'_> {
    /// The global or shared memory around an address, if the access may use that address.
    #[inline(always)]
    fn region(&mut self, address: u64, access: &Access) -> Option<Region> {
        let window = window_at(address);
        let hint = self.regions.hints[usize::from(access.hint)];
        let region = match window {
            _ if hint.holds(address, access.size) => hint,
            SHARED_WINDOW => self.shared_region(address)?,
            0 => self.regions.find(self.grid, address, access)?,
            _ => return None,
        };
        (access.allows(window) && region.permits(address, access.size, access.kind))
            .then_some(region)
    }

    /// The global memory that has some byte of a widened access's word. An allocation's storage
    /// consists of whole words, so the other bytes exist too.
    #[cold]
    fn region_in_word(&mut self, word: u64, access: &Access) -> Option<Region> {
        let byte = Access { size: 1, ..*access };
        let is_allowed = access.is_widened && window_at(word) == 0;
        (word..word + access.size).filter(|_| is_allowed).find_map(|at| self.region(at, &byte))
    }

    /// Says what a generic address is.
    pub(crate) fn locate(&self, address: u64) -> Place {
        match window_at(address) {
            SHARED_WINDOW => Place::Shared(self.grid.shared_extent(address)),
            _ if address.abs_diff(LOCAL_WINDOW) < 1 << WINDOW_BITS => Place::Local,
            _ => self.grid.gpu.memory.locate(address as usize),
        }
    }

    #[cold]
    pub(crate) fn bad_access<T>(
        &self,
        lane: usize,
        address: u64,
        access: &Access,
    ) -> StepResult<T> {
        let (kind, size, place) = (access.kind, access.size as usize, self.locate(address));
        if window_at(address) == LOCAL_WINDOW && !StackAddress(address).is_in_bounds(access.size) {
            let is_before =
                StackAddress(address).variable().is_some_and(|(_, distance)| distance < 0);
            // An offset below zero borrows from the bounds, and so seems to be very large.
            let is_before = is_before || StackAddress(address).offset() > 3 * Stacks::MAX_BYTES;
            return stop(lane, Cause::OutsideLocal { kind, is_before });
        }
        stop(lane, Cause::BadAccess { kind, address: address as usize, size, place })
    }

    /// The host address of the bytes that one lane is to use.
    #[inline(never)]
    pub(crate) fn translate_one(
        &mut self,
        stacks: &mut Stacks,
        lane: usize,
        address: u64,
        access: &Access,
    ) -> StepResult<u64> {
        // A wild pointer is seldom aligned, but that is not what is wrong with it.
        let start = address & !(access.size - 1);
        let bytes = if window_at(address) != LOCAL_WINDOW {
            let region = self.region(start, access).or_else(|| self.region_in_word(start, access));
            region.map(|region| region.translate(start))
        } else if access.kind == AccessKind::Update {
            None
        } else {
            stacks.translate(start, lane, &Access { align: 1, ..*access })
        };
        match bytes {
            Some(bytes) if access.is_aligned(address) => Ok(bytes),
            Some(_) => {
                let (kind, align, place) =
                    (access.kind, access.align as usize, self.locate(address));
                stop(lane, Cause::Misaligned { kind, address: address as usize, align, place })
            }
            None => self.bad_access(lane, address, access),
        }
    }

    /// The host addresses of the bytes that the active lanes are to use. They are aligned to the size
    /// of the access, and valid until the step ends. The other lanes get the first active one's.
    #[inline(always)]
    pub(crate) fn translate(
        &mut self,
        warp: &mut WarpState,
        addresses: &Row<u64>,
        access: &Access,
    ) -> StepResult<Row<u64>> {
        let first = addresses.0[first_lane(warp.active)];
        let region = self.region(first, access).unwrap_or_default();
        let is_inside = |address| region.holds(address, access.size) & access.is_aligned(address);
        let inside = lanes_where(|lane| is_inside(addresses.0[lane])) & warp.active;
        let mut bytes = Row::from_fn(|lane| region.translate(addresses.0[lane]));
        for lane in lanes_of(warp.active & !inside) {
            bytes.0[lane] =
                self.translate_one(&mut warp.stacks, lane, addresses.0[lane], access)?;
        }
        let mut all = Row::splat(bytes.0[first_lane(warp.active)]);
        all.update(&warp.selection, &bytes);
        Ok(all)
    }

    /// The host address of the first lane's bytes, if all lanes are active and use consecutive ones.
    #[inline(always)]
    fn consecutive<T>(
        &mut self,
        warp: &WarpState,
        address: Address,
        access: &Access,
    ) -> Option<u64> {
        let (base, size) = (warp.registers.row::<u64>(address.base?), size_of::<T>() as u64);
        let first = base.0[0].wrapping_add(address.offset);
        if warp.active != Mask::MAX
            || !base.is_in_line(base.0[0], size as u32)
            || access.align != size
            || !access.is_aligned(first)
        {
            return None;
        }
        let region = self.region(first, access)?;
        let bytes = region.holds(first, LANES as u64 * size).then(|| region.translate(first))?;
        // Kernels stride through memory in a way that the processor's own prefetcher misses.
        for line in (PREFETCH_BYTES..).step_by(64).take(size_of::<T>().div_ceil(2)) {
            // SAFETY: a prefetch of any address is harmless.
            unsafe { _mm_prefetch::<_MM_HINT_T0>((bytes + line) as *const i8) };
        }
        Some(bytes)
    }

    /// Loads from an address that all active lanes have.
    #[inline(always)]
    fn load_uniform<T: Word>(
        &mut self,
        warp: &mut WarpState,
        address: u64,
        access: &Access,
    ) -> StepResult<Row<T::Cell>> {
        if window_at(address) == LOCAL_WINDOW {
            if let Some(row) = warp.stacks.row(address, warp.active, access) {
                return Ok(Row::from_fn(|lane| T::truncate(row.0[lane] >> (address % 8 * 8))));
            }
        } else if let Some(region) =
            self.region(address, access).or_else(|| self.region_in_word(address, access))
            && access.is_aligned(address)
        {
            // SAFETY: the region holds the address.
            return Ok(Row::splat(unsafe { T::read(region.translate(address)) }));
        }
        self.fail(warp, address, access)
    }

    /// Finds the lane that cannot use an address, and the reason.
    #[cold]
    fn fail<T>(&mut self, warp: &mut WarpState, address: u64, access: &Access) -> StepResult<T> {
        for lane in lanes_of(warp.active) {
            self.translate_one(&mut warp.stacks, lane, address, access)?;
        }
        self.bad_access(first_lane(warp.active), address, access)
    }

    /// Loads into the register with index `d`.
    #[inline(always)]
    pub(crate) fn load<T: Word>(
        &mut self,
        warp: &mut WarpState,
        d: usize,
        address: Address,
        access: &Access,
    ) -> StepResult {
        if let Some(bytes) = self.consecutive::<T>(warp, address, access) {
            // SAFETY: a region holds the bytes of all lanes.
            let words = unsafe { &*(bytes as *const [T; LANES]) };
            *warp.registers.row_mut(d) = Row::from_fn(|lane| words[lane].into_cell());
            return Ok(());
        }
        let row = match address.uniform(warp) {
            Some(address) => self.load_uniform::<T>(warp, address, access)?,
            None => {
                let bytes = self.translate(warp, &address.read(warp), access)?;
                // SAFETY: every lane has a valid address.
                Row::from_fn(|lane| unsafe { T::read(bytes.0[lane]) })
            }
        };
        warp.registers.row_mut(d).update(&warp.selection, &row);
        Ok(())
    }

    /// Stores to an address that all active lanes have. Outside the stacks, the last lane wins.
    #[inline(always)]
    fn store_uniform<T: Word>(
        &mut self,
        warp: &mut WarpState,
        address: u64,
        values: &Row<T::Cell>,
        access: &Access,
    ) -> StepResult {
        if window_at(address) == LOCAL_WINDOW {
            if let Some(row) = warp.stacks.row(address, warp.active, access) {
                let shift = address % 8 * 8;
                let kept = !(u64::MAX >> (64 - 8 * size_of::<T>()) << shift);
                let value = |lane: usize| T::from_cell(values.0[lane]).into() << shift;
                row.update(&warp.selection, &Row::from_fn(|lane| row.0[lane] & kept | value(lane)));
                return Ok(());
            }
        } else if let Some(region) = self.region(address, access)
            && access.is_aligned(address)
        {
            let last = (warp.active | 1).ilog2() as usize;
            // SAFETY: the region holds the address.
            unsafe { T::write(region.translate(address), values.0[last]) };
            return Ok(());
        }
        self.fail(warp, address, access)
    }

    #[inline(always)]
    pub(crate) fn store<T: Word>(
        &mut self,
        warp: &mut WarpState,
        address: Address,
        value: &Source<T::Cell>,
        access: &Access,
    ) -> StepResult {
        if self.journal.is_some() {
            return self.store_with_journal::<T>(warp, address, value, access);
        }
        if let Some(bytes) = self.consecutive::<T>(warp, address, access) {
            let values = value.read(&warp.registers);
            let words = Row::from_fn(|lane| T::from_cell(values.0[lane]));
            // SAFETY: a region holds the bytes of all lanes.
            unsafe { (bytes as *mut [T; LANES]).write(words.0) };
            return Ok(());
        }
        let values = &{ *value.read(&warp.registers) };
        if let Some(address) = address.uniform(warp) {
            return self.store_uniform::<T>(warp, address, values, access);
        }
        let bytes = self.translate(warp, &address.read(warp), access)?;
        for lane in lanes_of(warp.active) {
            // SAFETY: the lane has a valid address.
            unsafe { T::write(bytes.0[lane], values.0[lane]) };
        }
        Ok(())
    }

    /// Stores as [`Self::store`] does, and notes each change in the journal.
    #[cold]
    fn store_with_journal<T: Word>(
        &mut self,
        warp: &mut WarpState,
        address: Address,
        value: &Source<T::Cell>,
        access: &Access,
    ) -> StepResult {
        let (addresses, values) = (address.read(warp), *value.read(&warp.registers));
        for lane in lanes_of(warp.active) {
            let bytes = self.translate_one(&mut warp.stacks, lane, addresses.0[lane], access)?;
            // SAFETY: the address has just been checked.
            let old = unsafe { T::read(bytes) };
            // SAFETY: likewise.
            unsafe { T::write(bytes, values.0[lane]) };
            self.note_change(
                addresses.0[lane],
                [old, values.0[lane]].map(|it| T::from_cell(it).into()),
            );
        }
        Ok(())
    }

    /// Loads a value for one lane, on behalf of a function of the library.
    pub(crate) fn read<T: Word>(
        &mut self,
        warp: &mut WarpState,
        lane: usize,
        address: u64,
    ) -> StepResult<T> {
        let access = Access::generic(AccessKind::Read, size_of::<T>() as u64);
        let bytes = self.translate_one(&mut warp.stacks, lane, address, &access)?;
        // SAFETY: the address has just been checked.
        Ok(T::from_cell(unsafe { T::read(bytes) }))
    }
}

/// The address of the active lanes, if they all have the same.
#[inline(always)]
pub(crate) fn uniform(addresses: &Row<u64>, active: Mask) -> Option<u64> {
    let first = addresses.0[first_lane(active)];
    (lanes_where(|lane| addresses.0[lane] != first) & active == 0).then_some(first)
}

/// An unsigned integer, as which any value of its size is loaded and stored.
pub(crate) trait Word: Scalar + Default + Into<u64> {
    /// The low bits of a wider value.
    #[inline(always)]
    fn truncate(bits: u64) -> Self::Cell {
        Self::from_cell(crate::lanes::Cell::from_bits(bits)).into_cell()
    }

    /// # Safety
    /// The host address must be aligned and valid.
    #[inline(always)]
    unsafe fn read(bytes: u64) -> Self::Cell {
        // SAFETY: the caller's promise.
        unsafe { (bytes as *const Self).read() }.into_cell()
    }

    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn write(bytes: u64, cell: Self::Cell) {
        // SAFETY: the caller's promise.
        unsafe { (bytes as *mut Self).write(Self::from_cell(cell)) }
    }
}

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}
