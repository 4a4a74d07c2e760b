//! Shadow memory, which holds one byte of [`state`] for each byte of device memory.
//!
//! Each word of four bytes also has an *author*, a number that stands for whoever has changed it since
//! the last copy. It means something only while a state says that one side is newer, and zero is nobody.
//!
//! Each line of 512 bytes has a [summary](crate::summary) of its states, so that most accesses need not read those.
//!
//! Device addresses are divided into granules of 32 MiB. Each granule that is in use gets as many
//! states, which are found through a table for each address space. Tables and states are handed out
//! from one [`Storage`] as they are needed, so the storage can be as small as the limits on the process
//! demand. They refer to each other by offsets, so several processes can map the same storage.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

use simrun_sys::{PAGE, lock};

use crate::state;
use crate::summary::{LINE, Line, OVERLAP};

/// Which of the bytes near a load are live and defined. They show whether the load may be one piece of
/// the copy of a struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Nearby([u64; 2 * Self::REACH / 64]);

impl Nearby {
    const REACH: usize = 256;

    /// The bytes that count as near an address.
    pub fn around(address: usize) -> Range<usize> {
        address.saturating_sub(Self::REACH)..address + Self::REACH
    }

    /// Adds such bytes from an offset, which may wrap around. Those with the flag `undefined` are not set.
    pub fn add(&mut self, offset: usize, states: &[u8], undefined: u8) {
        for (state, bit) in states.iter().zip(offset.wrapping_add(Self::REACH)..) {
            self.0[bit / 64] |=
                u64::from(state & (state::LIVE | undefined) == state::LIVE) << (bit % 64);
        }
    }

    /// The offsets of those that are set.
    pub fn offsets(&self) -> Vec<isize> {
        let bits = (0..2 * Self::REACH).filter(|bit| self.0[bit / 64] >> (bit % 64) & 1 != 0);
        bits.map(|bit| bit as isize - Self::REACH as isize).collect()
    }
}

pub const GRANULE: usize = 32 << 20;
/// The bytes that share an author.
pub const WORD: usize = 4;
/// A page of zeros follows each granule's states, so that an access across its end is noticed. The
/// authors come after that, and then the summaries.
const AUTHORS: usize = GRANULE + PAGE;
pub const SUMMARIES: usize = AUTHORS + GRANULE / WORD;
const STRIDE: usize = SUMMARIES + GRANULE / LINE;
pub const TABLE_LEN: usize = (1 << 47) / GRANULE;
/// The offset of each granule's states, or zero. A table takes as much room as one granule's states.
type Table = [AtomicUsize; TABLE_LEN];
const _: () = assert!(size_of::<Table>() <= STRIDE);
/// There is one address space for the program, and one for each device number.
const SPACES: usize = 257;
/// A bit in a table's entry: the granule holds only allocations, so any other byte is out of bounds.
pub const IS_HEAP: usize = 1;

/// The memory that holds the states.
///
/// # Safety
/// Its addresses must be aligned to eight bytes, and stay valid for reads and writes as long as the
/// value lives. Their bytes must start as zeros, and only the engine may change them.
pub unsafe trait Storage: Send + Sync {
    /// Its addresses.
    fn addresses(&self) -> Range<usize>;

    /// Sets some of its bytes to zero. It may return their pages to the system.
    fn zero(&self, bytes: &mut [u8]) {
        bytes.fill(0);
    }
}

/// Storage on the heap, for kernels that run in the same process as the engine.
pub struct OwnedStorage(Box<[UnsafeCell<u64>]>);

impl OwnedStorage {
    /// Storage of `len` bytes. Its pages take memory only once they are used.
    pub fn new(len: usize) -> Self {
        // SAFETY: zeros are integers.
        Self(unsafe { Box::new_zeroed_slice(len.div_ceil(8)).assume_init() })
    }
}

// SAFETY: the value itself never reads or writes its cells.
unsafe impl Sync for OwnedStorage {}

// SAFETY: the box holds zeroed cells of eight bytes, and its contents never move.
unsafe impl Storage for OwnedStorage {
    fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr().expose_provenance();
        start..start + size_of_val(&*self.0)
    }
}

#[repr(C, align(8))]
struct Header {
    granules_used: AtomicUsize,
    /// The offset of each address space's table, or zero.
    tables: [AtomicUsize; SPACES],
}

const _: () = assert!(size_of::<Header>() <= PAGE);

/// The states of all address spaces. A clone refers to the same states.
#[derive(Clone)]
pub struct ShadowMemory {
    /// The address of the header, from which all offsets count.
    start: usize,
    storage: Arc<dyn Storage>,
    /// Held while a process hands out room. Only the program's does that for states.
    growing: Arc<Mutex<()>>,
}

/// Names the addresses of one process that runs kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct SpaceId(usize);

impl SpaceId {
    /// The program's own addresses, which are those of all devices that run inside it.
    pub const PROGRAM: Self = Self(0);

    /// The addresses of a device that has a process of its own.
    pub fn of_device(device: u32) -> Self {
        Self(device as usize + 1)
    }
}

impl ShadowMemory {
    /// The bytes of storage that hold so many granules and tables together.
    pub const fn bytes_for(granules: usize) -> usize {
        PAGE + granules * STRIDE
    }

    /// Shadow memory in a storage, of which it leaves the first `reserved` bytes alone.
    pub fn new(storage: Arc<dyn Storage>, reserved: usize) -> Self {
        let addresses = storage.addresses();
        assert!(reserved.is_multiple_of(8) && reserved + Self::bytes_for(0) <= addresses.len());
        Self { start: addresses.start + reserved, storage, growing: Arc::default() }
    }

    /// The address at which the reserved bytes end.
    #[inline(always)]
    pub(crate) fn start(&self) -> usize {
        self.start
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: `new` has seen that the storage has room for it, and zeros are a header.
        unsafe { &*(self.start as *const Header) }
    }

    /// Gives a slot of a table the offset of new room plus `flags`, unless it has some. If the storage is
    /// full, the error is the number of bytes that it holds states for.
    fn make_room(&self, slot: &AtomicUsize, flags: usize) -> Result<(), usize> {
        let _growing = lock(&self.growing);
        if slot.load(Relaxed) == 0 {
            let used = self.header().granules_used.fetch_add(1, Relaxed);
            if self.start + Self::bytes_for(used + 1) > self.storage.addresses().end {
                return Err(used * GRANULE);
            }
            // A device's process may have made its own table meanwhile.
            _ = slot.compare_exchange(0, Self::bytes_for(used) + flags, Release, Relaxed);
        }
        Ok(())
    }

    /// The states of one address space.
    pub fn space(&self, id: SpaceId) -> AddressSpace {
        AddressSpace { memory: self.clone(), id, table: AtomicUsize::new(0) }
    }
}

/// The states of one process's addresses.
pub struct AddressSpace {
    pub(crate) memory: ShadowMemory,
    pub(crate) id: SpaceId,
    /// The address of its table, once that has been looked up.
    table: AtomicUsize,
}

impl Clone for AddressSpace {
    fn clone(&self) -> Self {
        self.memory.space(self.id)
    }
}

/// The states of consecutive bytes. Threads change them without a lock, as they do the bytes.
pub struct Piece<'a> {
    /// The address of the first byte.
    pub address: usize,
    states: &'a mut [u8],
    /// An author for each word that has any of the bytes.
    pub authors: &'a mut [u8],
    /// Whether the bytes lie among allocations, where a byte that is not live is out of bounds.
    pub is_heap: bool,
}

impl<'a> Piece<'a> {
    /// A state for each byte.
    #[inline]
    pub fn states(&self) -> &[u8] {
        self.states
    }

    /// Changes the states in any way.
    #[inline]
    pub fn change(&mut self, change: impl FnOnce(&mut [u8])) {
        change(self.states);
        self.lines_from(OVERLAP).for_each(|line| line.forget());
    }

    /// Notes that a kernel has written the first `len` bytes, which must be live. That makes no summary
    /// wrong.
    #[inline]
    pub fn note_kernel_write(&mut self, len: usize, author: u8) {
        self.states[..len].fill(state::WRITTEN);
        self.authors.fill(author);
    }

    /// Whether the summaries show that a kernel's access to all the bytes needs no check.
    #[inline]
    pub fn is_summarised_as(&self, flag: u8) -> bool {
        self.lines_from(0).all(|line| line.has(flag))
    }

    /// Brings those of its summaries up to date that lack a flag, at most once in a launch.
    #[inline]
    pub fn summarise(&self, flag: u8, launch: usize) {
        self.lines_from(0).for_each(|line| line.summarise(flag, launch, self.is_heap));
    }

    /// The lines that hold its bytes, or the `before` bytes that precede them in the granule.
    #[inline]
    fn lines_from(&self, before: usize) -> impl Iterator<Item = Line<'a>> {
        let offset = self.address % GRANULE;
        let granule = self.states.as_ptr().wrapping_sub(offset);
        let lines =
            offset.saturating_sub(before) / LINE..(offset + self.states.len()).div_ceil(LINE);
        // SAFETY: that is the state of the line's first byte.
        lines.map(move |line| unsafe { Line::at(granule.add(line * LINE), line * LINE) })
    }
}

/// The authors of `len` bytes at an address, whose first state is at `state`.
///
/// # Safety
/// [`AddressSpace::state`] must have given that, and the bytes must be some, in one granule.
#[inline(always)]
pub unsafe fn authors_at<'a>(state: *mut u8, address: usize, len: usize) -> &'a mut [u8] {
    let offset = address % GRANULE;
    let words = offset / WORD..(offset + len).div_ceil(WORD);
    // SAFETY: a granule's authors lie at this distance from its states, and any value is an author.
    unsafe {
        std::slice::from_raw_parts_mut(state.sub(offset).add(AUTHORS + words.start), words.len())
    }
}

impl Line<'_> {
    /// The line that holds an address, whose state is at `state`.
    ///
    /// # Safety
    /// [`AddressSpace::state`] must have given that.
    #[inline(always)]
    pub unsafe fn at(state: *const u8, address: usize) -> Self {
        let offset = address % GRANULE;
        // SAFETY: a granule's summaries lie at this distance from its states, which a page of zeros follows.
        unsafe {
            let summary = &*state.sub(offset).add(SUMMARIES + offset / LINE).cast();
            Self { summary, states: &*state.sub(offset % LINE).cast() }
        }
    }
}

impl AddressSpace {
    #[inline(always)]
    fn known_table(&self) -> Option<&Table> {
        // SAFETY: it is null, or the address of a table in the storage.
        unsafe { (self.table.load(Acquire) as *const Table).as_ref() }
    }

    #[inline(always)]
    fn table(&self) -> Option<&Table> {
        self.known_table().or_else(|| {
            let offset = self.memory.header().tables.get(self.id.0)?.load(Acquire);
            self.table.store((offset != 0).then_some(self.memory.start + offset)?, Release);
            self.known_table()
        })
    }

    /// Where the state of an address is, and whether the address lies in a heap. At least a page of
    /// readable states follows it.
    #[inline(always)]
    pub fn state(&self, address: usize) -> Option<(*mut u8, bool)> {
        self.state_in(self.table()?, address)
    }

    /// The same in fewer instructions, once [`Self::state`] has found the table.
    #[inline(always)]
    pub fn state_if_table_is_known(&self, address: usize) -> Option<Option<(*mut u8, bool)>> {
        Some(self.state_in(self.known_table()?, address))
    }

    #[inline(always)]
    fn state_in(&self, table: &Table, address: usize) -> Option<(*mut u8, bool)> {
        let entry = table.get(address / GRANULE)?.load(Relaxed);
        let state = self.memory.start + (entry & !IS_HEAP) + address % GRANULE;
        (entry != 0).then_some((state as *mut u8, entry & IS_HEAP != 0))
    }

    /// The states of those parts of a range that have any.
    #[inline]
    pub fn pieces(&self, bytes: Range<usize>) -> impl Iterator<Item = Piece<'_>> {
        let end = bytes.end.min(TABLE_LEN * GRANULE);
        let granules =
            if bytes.start < end { bytes.start / GRANULE..end.div_ceil(GRANULE) } else { 0..0 };
        granules.filter_map(move |granule| {
            let address = bytes.start.max(granule * GRANULE);
            let (first, is_heap) = self.state(address)?;
            let len = end.min((granule + 1) * GRANULE) - address;
            // SAFETY: these lie in one granule's states, and any value is a state.
            let (states, authors) = unsafe {
                (std::slice::from_raw_parts_mut(first, len), authors_at(first, address, len))
            };
            Some(Piece { address, states, authors, is_heap })
        })
    }

    /// The address of its table, which is made if need be. The error is as for [`Self::add`].
    pub fn make_table(&self) -> Result<usize, usize> {
        let slot = self.memory.header().tables.get(self.id.0).ok_or(0usize)?;
        self.memory.make_room(slot, 0)?;
        Ok(self.memory.start + slot.load(Acquire))
    }

    /// Makes room for a range's states and sets them. If the storage is full, the error is the number
    /// of bytes that it holds states for.
    pub fn add(&self, bytes: Range<usize>, is_heap: bool, state: u8) -> Result<(), usize> {
        self.make_table()?;
        let granules = bytes.start / GRANULE..bytes.end.div_ceil(GRANULE);
        for entry in granules.filter_map(|granule| self.table()?.get(granule)) {
            self.memory.make_room(entry, if is_heap { IS_HEAP } else { 0 })?;
        }
        self.pieces(bytes).for_each(|mut piece| piece.change(|states| states.fill(state)));
        Ok(())
    }

    /// Sets a range's states to zero, so that its bytes are no longer live.
    pub fn clear(&self, bytes: Range<usize>) {
        for mut piece in self.pieces(bytes) {
            piece.change(|states| self.memory.storage.zero(states));
            self.memory.storage.zero(piece.authors);
        }
    }

    /// Marks the live bytes at some offsets from `start` as undefined.
    pub fn mark_undefined(&self, start: usize, offsets: &[Range<usize>]) {
        for mut piece in offsets.iter().flat_map(|it| self.pieces(start + it.start..start + it.end))
        {
            piece.change(|states| {
                let live = states.iter_mut().filter(|it| **it & state::LIVE != 0);
                live.for_each(|it| *it |= state::UNDEFINED);
            });
        }
    }
}
