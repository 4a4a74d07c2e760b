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
//!
//! If the storage is large, an address space keeps all its summaries in one sparse array, with a byte for
//! each line that a process can address. A kernel's inline check can then find a summary with one shift.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

use simrun_sys::{PAGE, lock};

use crate::state;
use crate::summary::{FORGOTTEN, LINE, Line, OVERLAP};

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
/// authors come after that, then a word with the distance to the summaries, and then room for those.
const AUTHORS: usize = GRANULE + PAGE;
const LINK: usize = AUTHORS + GRANULE / WORD;
const OWN_SUMMARIES: usize = LINK + PAGE;
const STRIDE: usize = OWN_SUMMARIES + GRANULE / LINE;
/// The bits of an address that Linux uses unless a program asks for more.
pub const ADDRESS_BITS: u32 = 47;
const TABLE_LEN: usize = (1 << ADDRESS_BITS) / GRANULE;
/// How many times a granule's room holds the array of an address space's summaries.
const ARRAY_STRIDES: usize = ((1 << ADDRESS_BITS) / LINE).div_ceil(STRIDE);
/// The offset of each granule's states, or zero. A table takes as much room as a granule. The word at
/// [`LINK`] in that room holds the distance to its array of summaries, or zero if it has none.
type Table = [AtomicUsize; TABLE_LEN];
const _: () = assert!(size_of::<Table>() <= LINK);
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

    /// Gives a slot of a table the offset of new room plus `flags`, unless it has some. `prepare` gets the
    /// room's address first. If the storage is full, the error is the number of bytes that it holds states for.
    fn make_room(
        &self,
        slot: &AtomicUsize,
        flags: usize,
        prepare: impl FnOnce(usize),
    ) -> Result<(), usize> {
        if slot.load(Acquire) != 0 {
            return Ok(());
        }
        let _growing = lock(&self.growing);
        if slot.load(Acquire) == 0 {
            let room = self.take(1, self.capacity()).map_err(|used| used * GRANULE)?;
            prepare(room);
            // A device's process may have made its own table meanwhile.
            _ = slot.compare_exchange(0, room - self.start + flags, AcqRel, Acquire);
        }
        Ok(())
    }

    /// How many granules the storage has room for.
    fn capacity(&self) -> usize {
        (self.storage.addresses().end - self.start - Self::bytes_for(0)) / STRIDE
    }

    /// The address of new room for so many granules, or the number in use if that would pass `most`.
    fn take(&self, granules: usize, most: usize) -> Result<usize, usize> {
        let more = |used: usize| Some(used + granules).filter(|it| *it <= most);
        let used = self.header().granules_used.fetch_update(Relaxed, Relaxed, more)?;
        Ok(self.start + Self::bytes_for(used))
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
    #[inline(always)]
    pub fn change(&mut self, change: impl FnOnce(&mut [u8])) {
        change(self.states);
        self.lines_from(OVERLAP).for_each(|line| line.forget());
    }

    /// Notes that a kernel has written the first `len` bytes, which must be live. That makes no summary
    /// wrong.
    #[inline]
    pub fn note_kernel_write(&mut self, len: usize, author: u8) {
        self.states[..len].fill(state::WRITTEN);
        self.set_author(author);
    }

    #[inline(always)]
    pub fn set_author(&mut self, author: u8) {
        // For a single access, a call of `memset` would take longer than all the rest.
        match &mut *self.authors {
            [only] => *only = author,
            [first, second] => [*first, *second] = [author; 2],
            authors => authors.fill(author),
        }
    }

    /// Whether the summaries show that a kernel's access to all the bytes needs no check.
    #[inline]
    pub fn passes(&self, is_write: bool) -> bool {
        self.lines_from(0).all(|line| line.passes(is_write))
    }

    /// Brings those of its summaries up to date that do not pass such an access, at most once in a launch.
    #[inline]
    pub fn summarise(&self, is_write: bool, launch: usize) {
        self.lines_from(0).for_each(|line| line.summarise(is_write, launch, self.is_heap));
    }

    /// The lines that hold its bytes, or the `before` bytes that precede them in the granule.
    #[inline(always)]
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

/// Where the room of a granule or a table links to.
///
/// # Safety
/// The address must be that of such room.
#[inline(always)]
unsafe fn follow_link(room: usize) -> usize {
    // SAFETY: the caller's promise. The word is written only before the room is published.
    room.wrapping_add(unsafe { ((room + LINK) as *const usize).read() })
}

/// # Safety
/// The address must be that of new room, which no table has yet.
unsafe fn set_link(room: usize, target: usize) {
    // SAFETY: the caller's promise.
    unsafe { ((room + LINK) as *mut usize).write(target.wrapping_sub(room)) };
}

impl Line<'_> {
    /// The line that holds an address, whose state is at `state`.
    ///
    /// # Safety
    /// [`AddressSpace::state`] must have given that.
    #[inline(always)]
    pub unsafe fn at(state: *const u8, address: usize) -> Self {
        let offset = address % GRANULE;
        // SAFETY: a granule links to its summaries, and a page of zeros follows its states.
        unsafe {
            let summary = &*((follow_link(state.addr() - offset) + offset / LINE) as *const _);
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
        let entry = table.get(address / GRANULE)?.load(Acquire);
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
            self.piece(address, end.min((granule + 1) * GRANULE) - address)
        })
    }

    /// The states of `len` bytes, unless they lie in several granules or have none.
    #[inline(always)]
    pub fn piece(&self, address: usize, len: usize) -> Option<Piece<'_>> {
        let (first, is_heap) =
            self.state(address).filter(|_| len <= GRANULE - address % GRANULE)?;
        // SAFETY: these lie in one granule's states, and any value is a state.
        let (states, authors) = unsafe {
            (std::slice::from_raw_parts_mut(first, len), authors_at(first, address, len))
        };
        Some(Piece { address, states, authors, is_heap })
    }

    /// The addresses of its table and of its array of summaries, if it has one. They are made if need be.
    /// The error is as for [`Self::add`].
    pub fn make_table(&self) -> Result<(usize, Option<usize>), usize> {
        let memory = &self.memory;
        let slot = memory.header().tables.get(self.id.0).ok_or(0usize)?;
        memory.make_room(slot, 0, |table| {
            // An array only saves time, so half of the storage is left to the states.
            if let Ok(array) = memory.take(ARRAY_STRIDES, memory.capacity() / 2) {
                // SAFETY: the room is new.
                unsafe { set_link(table, array) };
            }
        })?;
        let table = memory.start + slot.load(Acquire);
        // SAFETY: that is a table's room.
        Ok((table, Some(unsafe { follow_link(table) }).filter(|array| *array != table)))
    }

    /// Makes room for a range's states and sets them. If the storage is full, the error is the number
    /// of bytes that it holds states for.
    pub fn add(&self, bytes: Range<usize>, is_heap: bool, state: u8) -> Result<(), usize> {
        const LINES: usize = GRANULE / LINE;
        let (_, array) = self.make_table()?;
        for granule in bytes.start / GRANULE..bytes.end.div_ceil(GRANULE) {
            let Some(entry) = self.table().and_then(|it| it.get(granule)) else { break };
            self.memory.make_room(entry, if is_heap { IS_HEAP } else { 0 }, |room| {
                let summaries = array.map_or(room + OWN_SUMMARIES, |it| it + granule * LINES);
                // SAFETY: the room is new, and these are the summaries of no other granule.
                unsafe {
                    (summaries as *mut u8).write_bytes(FORGOTTEN, LINES);
                    set_link(room, summaries);
                }
            })?;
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
