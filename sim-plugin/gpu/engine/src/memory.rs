//! The address space of a process's virtual GPUs.
//!
//! A device address is a reserved address of the process that has no memory behind it, so the host
//! faults on it. The bytes lie elsewhere, and a kernel reaches them only by looking up the allocation.
//! That makes every access exact to the byte, and keeps kernels away from the program's own memory.
//! Addresses are handed out in ascending order with wide gaps, so a stray or stale pointer seldom
//! meets another allocation.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use simrun_events::findings::POISON;
use simrun_sys::{Access, Mapping, PAGE, lock, read, write};

use crate::check::Lookalikes;
use crate::deadlock::Cores;

/// How many addresses are reserved at a time.
const RESERVATION: usize = 1 << 30;
/// Once there are this many reservations, the oldest that is out of use is given back.
const KEPT_RESERVATIONS: usize = 64;
/// The gap on each side of an allocation is as large as the allocation, within these bounds.
const GAP: Range<usize> = 64 << 10..64 << 20;
/// How many freed allocations are remembered.
const REMEMBERED_FREES: usize = 4096;
/// An allocation from this size on has pages of its own, and is poisoned only as it is used.
const LARGE: usize = 128 << 10;
/// How much of a large allocation is poisoned at a time.
const POISONED_AT_ONCE: usize = 16 << 10;
/// The alignment of device allocations on NVIDIA's GPUs.
const ALIGNMENT: usize = 512;

/// What an allocation is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Usage {
    /// The host has allocated it.
    Buffer,
    /// A kernel has allocated it with `malloc`.
    Heap,
    /// It is the global variable with this name.
    Variable(Arc<str>),
    /// It is the variable with this name in constant memory, which kernels cannot write.
    Constant(Arc<str>),
    /// It gives a program's functions their addresses, and has no bytes.
    Code,
}

/// An allocation's place in the address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its first address.
    pub start: usize,
    /// Its size in bytes.
    pub size: usize,
    /// The GPU that has it, or `None` for memory that the host and all GPUs can use.
    pub gpu: Option<u32>,
    /// What it is for.
    pub usage: Usage,
}

impl Extent {
    /// Whether it holds all the `len` bytes from `address`.
    pub fn holds(&self, address: usize, len: usize) -> bool {
        address.checked_sub(self.start).is_some_and(|at| at <= self.size && len <= self.size - at)
    }

    /// How far from an allocation of this size an address is still put down to it.
    pub fn gap(size: usize) -> usize {
        size.clamp(GAP.start, GAP.end)
    }

    fn is_near(&self, address: usize) -> bool {
        // Beside host memory there may be more host memory, which is none of ours.
        let gap = if self.gpu.is_some() { Self::gap(self.size) } else { 0 };
        (self.start - gap..self.start + self.size + gap).contains(&address)
    }
}

/// What an address is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// It is in an allocation, or in the gap beside it.
    Live(Extent),
    /// It is in or beside an allocation that has been freed.
    Freed(Extent),
    /// It is a device address, but near no allocation that is remembered.
    Unallocated,
    /// It is in a block's shared memory, in or beside this variable if it is near one.
    Shared(Option<Extent>),
    /// It is in a thread's stack, or past its end.
    Local,
    /// It is no device address: it is the host's, or nobody's.
    Outside,
}

/// Whatever keeps an allocation's bytes alive.
enum Storage {
    Small(#[expect(dead_code, reason = "it is used through a pointer")] Box<[UnsafeCell<u128>]>),
    Pages(#[expect(dead_code, reason = "it is used through a pointer")] Mapping),
    /// They are some of the bytes of an allocation that has been split.
    Part(Arc<Allocation>),
    None,
}

pub(crate) struct Allocation {
    pub(crate) extent: Extent,
    /// The host address of its first byte.
    pub(crate) bytes: usize,
    /// The ends of the runs of bytes that are ready for use, by their starts. The other bytes have
    /// yet to be poisoned. Both are offsets.
    ready: Mutex<BTreeMap<usize, usize>>,
    /// The bytes that hold the value of poison and are defined, if the checks follow this allocation.
    pub(crate) lookalikes: Option<Arc<Mutex<Lookalikes>>>,
    storage: Storage,
}

// SAFETY: the bytes are only ever reached through raw pointers. A program whose kernels race on them
// gets what it would get from its own threads.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// An allocation whose first bytes are `ready`.
    fn new(extent: Extent, bytes: usize, storage: Storage, ready: usize) -> Self {
        Self { extent, bytes, ready: Mutex::new([(0, ready)].into()), lookalikes: None, storage }
    }

    /// Makes some of its bytes ready for use. Returns the offsets of all ready bytes around them.
    pub(crate) fn prepare(&self, offsets: Range<usize>) -> Range<usize> {
        // A running kernel may still use the whole, so only that keeps track of the poison.
        if let Storage::Part(whole) = &self.storage {
            let skipped = self.extent.start - whole.extent.start;
            let ready = whole.prepare(offsets.start + skipped..offsets.end + skipped);
            return ready.start.saturating_sub(skipped)
                ..(ready.end - skipped).min(self.extent.size);
        }
        let mut ready = lock(&self.ready);
        if let Some((&start, &end)) = ready.range(..=offsets.start).next_back()
            && offsets.end <= end
        {
            return start..end;
        }
        let start = offsets.start / POISONED_AT_ONCE * POISONED_AT_ONCE;
        let mut run = start..offsets.end.next_multiple_of(POISONED_AT_ONCE).min(self.extent.size);
        // SAFETY: the bytes are the allocation's, and nobody has been given them yet.
        let poison = |gap: Range<usize>| unsafe {
            ((self.bytes + gap.start) as *mut u8).write_bytes(POISON, gap.len());
        };
        // The runs that touch the new one are joined to it from the top down.
        let mut top = run.end;
        while let Some((&start, &end)) = ready.range(..=run.end).next_back()
            && end >= run.start
        {
            poison(end..top);
            ready.remove(&start);
            (top, run) = (start, run.start.min(start)..run.end.max(end));
        }
        poison(run.start..top);
        ready.insert(run.start, run.end);
        run
    }
}

/// Some bytes of an allocation, which stay usable even if the allocation is freed.
pub struct View {
    allocation: Arc<Allocation>,
    offset: usize,
}

impl View {
    /// Where the host finds the bytes. Kernels may be using them at the same time.
    pub fn as_ptr(&self) -> *mut u8 {
        (self.allocation.bytes + self.offset) as *mut u8
    }

    /// Tells the checks that the host has written `len` bytes here, from its own memory or from
    /// another view. Bytes that were undefined there stay so.
    pub fn note_written(&self, len: usize, source: Option<&Self>) {
        let Some(lookalikes) = &self.allocation.lookalikes else { return };
        assert!(len <= self.extent().size - self.offset);
        // SAFETY: the allocation has these bytes. A kernel that writes them meanwhile is in a race.
        let bytes = unsafe { std::slice::from_raw_parts(self.as_ptr(), len) };
        let address = |view: &Self, offset| (view.extent().start + view.offset + offset) as u64;
        let is_defined = |offset: &usize| match source
            .and_then(|it| Some((it, it.allocation.lookalikes.as_ref()?)))
        {
            Some((source, lookalikes)) => lock(lookalikes).has_any(address(source, *offset), 1),
            None => true,
        };
        for offset in memchr::memchr_iter(POISON, bytes).filter(is_defined) {
            lock(lookalikes).add(address(self, offset), 1);
        }
    }

    /// The whole allocation.
    pub fn extent(&self) -> &Extent {
        &self.allocation.extent
    }
}

/// The address space.
#[derive(Default)]
pub struct Memory {
    state: RwLock<State>,
    /// How many allocations have been freed. A kernel forgets what it has looked up when it changes.
    frees: AtomicU64,
    is_checked: AtomicBool,
    pub(crate) cores: Cores,
}

#[derive(Default)]
struct State {
    live: BTreeMap<usize, Arc<Allocation>>,
    /// The size of all those.
    live_bytes: usize,
    /// The latest frees, the last one last.
    freed: VecDeque<Extent>,
    reservations: Vec<Mapping>,
    /// The addresses of the last reservation that have not been handed out.
    unused: Range<usize>,
}

impl State {
    /// Finds device addresses for an allocation.
    fn place(&mut self, size: usize, align: usize) -> io::Result<usize> {
        let gap = Extent::gap(size);
        let needed = size.checked_add(2 * gap + align).ok_or(io::ErrorKind::OutOfMemory)?;
        if self.unused.len() < needed {
            let is_unused = |it: &Mapping| self.live.range(it.range()).next().is_none();
            if self.reservations.len() >= KEPT_RESERVATIONS
                && let Some(oldest) = self.reservations.iter().position(is_unused)
            {
                let given_back = self.reservations.remove(oldest).range();
                self.freed.retain(|extent| !given_back.contains(&extent.start));
                self.unused = 0..0;
            }
            let reservation = Mapping::private(0, needed.max(RESERVATION), Access::None)?;
            self.unused = reservation.range();
            self.reservations.push(reservation);
        }
        let start = (self.unused.start + gap).next_multiple_of(align);
        self.unused.start = start + size + gap;
        Ok(start)
    }

    fn add(&mut self, allocation: Allocation) -> usize {
        let Extent { start, size, .. } = allocation.extent;
        self.live_bytes += size;
        self.live.insert(start, Arc::new(allocation));
        start
    }
}

impl Memory {
    /// Turns on the checks for races and undefined reads, for what is loaded and allocated from now on.
    pub fn start_checking(&self) {
        self.is_checked.store(true, Ordering::Relaxed);
    }

    /// Whether they are on.
    pub fn is_checked(&self) -> bool {
        self.is_checked.load(Ordering::Relaxed)
    }

    pub(crate) fn live_bytes(&self) -> usize {
        read(&self.state).live_bytes
    }

    /// Allocates memory on a GPU, and returns its device address. Its bytes start as poison.
    pub fn allocate(&self, gpu: u32, size: usize) -> io::Result<usize> {
        self.allocate_for(Usage::Buffer, Some(gpu), size, ALIGNMENT)
    }

    /// Allocates managed or page-locked memory, which the host and all GPUs use by one address.
    pub fn allocate_host(&self, size: usize) -> io::Result<usize> {
        self.allocate_for(Usage::Buffer, None, size, 1)
    }

    /// Does either, at an address that lies `offset` bytes after a multiple of `align`. The alignment
    /// is at most a page. The bytes before that address are no part of the allocation.
    pub fn allocate_at(
        &self,
        gpu: Option<u32>,
        size: usize,
        align: usize,
        offset: usize,
    ) -> io::Result<usize> {
        self.allocate_after(offset, Usage::Buffer, gpu, size, align.max(ALIGNMENT))
    }

    /// Variables and host memory start as zeros, and all else as poison.
    pub(crate) fn allocate_for(
        &self,
        usage: Usage,
        gpu: Option<u32>,
        size: usize,
        align: usize,
    ) -> io::Result<usize> {
        self.allocate_after(0, usage, gpu, size, align)
    }

    fn allocate_after(
        &self,
        offset: usize,
        usage: Usage,
        gpu: Option<u32>,
        size: usize,
        align: usize,
    ) -> io::Result<usize> {
        // The bytes are skipped in the storage too, which keeps it as aligned as the addresses.
        let whole = size.checked_add(offset).ok_or(io::ErrorKind::OutOfMemory)?;
        let is_poisoned = gpu.is_some() && matches!(usage, Usage::Buffer | Usage::Heap);
        let (bytes, storage, ready) = if usage == Usage::Code {
            (0, Storage::None, size)
        } else if size < LARGE && gpu.is_some() {
            let word = u128::from_ne_bytes([if is_poisoned { POISON } else { 0 }; 16]);
            let words: Vec<_> = (0..whole.div_ceil(16)).map(|_| UnsafeCell::new(word)).collect();
            let words = words.into_boxed_slice();
            (words.as_ptr().expose_provenance(), Storage::Small(words), size)
        } else {
            let pages = Mapping::private(0, whole.max(1), Access::Full)?;
            (pages.start(), Storage::Pages(pages), if is_poisoned { 0 } else { size })
        };
        let mut state = write(&self.state);
        // The shadow of a page is cheapest if its data comes first.
        let align = align.max(if self.is_checked() { PAGE } else { 16 });
        let start = if gpu.is_some() { state.place(whole, align)? } else { bytes };
        let extent = Extent { start: start + offset, size, gpu, usage };
        let lookalikes = (is_poisoned && self.is_checked()).then(Arc::default);
        Ok(state.add(Allocation {
            lookalikes,
            ..Allocation::new(extent, bytes + offset, storage, ready)
        }))
    }

    /// Lets kernels use some of the host's own memory, until it is passed to [`Self::free`].
    ///
    /// # Safety
    /// The memory must be readable and writable, and stay so while it is registered or a kernel runs.
    /// It must overlap no other allocation.
    pub unsafe fn register_host(&self, addresses: Range<usize>) {
        let (start, size) = (addresses.start, addresses.len());
        let extent = Extent { start, size, gpu: None, usage: Usage::Buffer };
        write(&self.state).add(Allocation::new(extent, start, Storage::None, size));
    }

    /// Replaces the allocation that starts at an address with one for each of these parts of it, which
    /// must not overlap. They keep their bytes, and the other addresses go out of use.
    pub fn split(&self, start: usize, parts: impl Iterator<Item = Range<usize>>) {
        let mut state = write(&self.state);
        let Some(whole) = state.live.remove(&start) else { return };
        state.live_bytes -= whole.extent.size;
        self.frees.fetch_add(1, Ordering::Release);
        for part in parts {
            assert!(whole.extent.holds(part.start, part.len()));
            let extent = Extent { start: part.start, size: part.len(), ..whole.extent.clone() };
            let (bytes, storage) =
                (whole.bytes + (part.start - start), Storage::Part(whole.clone()));
            let lookalikes = whole.lookalikes.clone();
            state.add(Allocation { lookalikes, ..Allocation::new(extent, bytes, storage, 0) });
        }
    }

    /// Frees the allocation that starts at an address, and returns what it was.
    pub fn free(&self, start: usize) -> Option<Extent> {
        let mut state = write(&self.state);
        let extent = state.live.remove(&start)?.extent.clone();
        state.live_bytes -= extent.size;
        self.frees.fetch_add(1, Ordering::Release);
        // The host may use the addresses of its own memory again at once.
        if extent.gpu.is_some() {
            if state.freed.len() == REMEMBERED_FREES {
                state.freed.pop_front();
            }
            state.freed.push_back(extent.clone());
        }
        Some(extent)
    }

    /// Says what an address is.
    pub fn locate(&self, address: usize) -> Place {
        let state = read(&self.state);
        let below = state.live.range(..=address).next_back();
        let neighbours = below.into_iter().chain(state.live.range(address..).next());
        if let Some(extent) = neighbours.map(|(_, it)| &it.extent).find(|it| it.is_near(address)) {
            Place::Live(extent.clone())
        } else if !state.reservations.iter().any(|it| it.range().contains(&address)) {
            Place::Outside
        } else if let Some(extent) = state.freed.iter().rfind(|it| it.is_near(address)) {
            Place::Freed(extent.clone())
        } else {
            Place::Unallocated
        }
    }

    /// The `len` bytes from an address, if one allocation holds them all.
    pub fn view(&self, address: usize, len: usize) -> Option<View> {
        let allocation = self.holding(address, len)?;
        let offset = address - allocation.extent.start;
        allocation.prepare(offset..offset + len);
        Some(View { allocation, offset })
    }

    pub(crate) fn holding(&self, address: usize, len: usize) -> Option<Arc<Allocation>> {
        let state = read(&self.state);
        let (_, allocation) = state.live.range(..=address).next_back()?;
        let Extent { usage, .. } = &allocation.extent;
        (allocation.extent.holds(address, len) && *usage != Usage::Code).then(|| allocation.clone())
    }

    pub(crate) fn frees(&self) -> u64 {
        self.frees.load(Ordering::Acquire)
    }
}
