//! Memory that is taken from the driver in chunks and reused.
//!
//! Drivers are slow to allocate, and may wait for every running kernel when they free. So small
//! requests share chunks, and empty chunks are kept, up to a limit. The pool's own records are all
//! on the host, and its lock is never held while the driver is called.
//!
//! A driver that checks each access against its allocation must see every request as it is, since
//! sharing a chunk would hide overruns and late uses. The pool then only records what is in use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use simrun_plugin_api::{Allocation, DeviceAddr, Error, ErrorKind, MemoryKind, Result};
use simrun_sys::lock;

use crate::settings::Settings;

/// The size of a shared chunk, and the step between the sizes of larger ones.
const CHUNK: usize = 2 << 20;

/// The alignment that an [`Allocator`] must give.
pub const ALLOCATOR_ALIGN: usize = 256;

/// The largest allocation of a GPU's memory that is pooled, unless the user sets another. It is modest,
/// since other libraries and ranks cannot have what the pool keeps.
const DEFAULT_THRESHOLD: usize = 32 << 20;
/// A pool of a GPU's memory keeps room for so many unused blocks of its largest size.
const CACHED_BLOCKS: usize = 4;

/// The driver's allocator for one kind of memory.
pub trait Allocator {
    /// Allocates at a multiple of [`ALLOCATOR_ALIGN`]. Fails with `OutOfMemory` if there is no room.
    fn allocate(&self, size: usize) -> Result<DeviceAddr>;

    /// Whether all requests must go to [`Self::allocate_exactly`].
    fn is_exact(&self) -> bool {
        false
    }

    /// Allocates just the bytes of a request, at an address that suits it.
    fn allocate_exactly(&self, _request: Allocation) -> Result<DeviceAddr> {
        Err(Error::unsupported())
    }

    /// Frees what either way of allocating returned.
    fn free(&self, address: DeviceAddr) -> Result<()>;
}

/// A pool of one kind of memory. Dropping it frees all of its chunks, even those in use.
pub struct MemoryPool<A: Allocator> {
    allocator: A,
    chunks: Mutex<Chunks>,
    cache_limit: usize,
    /// A larger request of the program's gets an allocation of its own, which is not kept.
    threshold: usize,
}

impl<A: Allocator> MemoryPool<A> {
    /// An empty pool that keeps at most `cache_limit` bytes of wholly unused chunks.
    pub fn new(allocator: A, cache_limit: usize) -> Self {
        let cache_limit = if allocator.is_exact() { 0 } else { cache_limit };
        Self { allocator, chunks: Mutex::default(), cache_limit, threshold: usize::MAX }
    }

    /// An empty pool of a GPU's own memory, with the user's threshold.
    pub fn for_device(allocator: A, settings: &Settings) -> Self {
        let threshold = settings.pool_threshold.unwrap_or(DEFAULT_THRESHOLD);
        let cache_limit = threshold.max(DEFAULT_THRESHOLD).saturating_mul(CACHED_BLOCKS);
        let mut pool = Self::new(allocator, cache_limit);
        pool.threshold = threshold;
        pool
    }

    /// The driver's allocator, for blocks that are too large to be worth keeping in the pool.
    pub fn allocator(&self) -> &A {
        &self.allocator
    }

    /// Allocates, ignoring the request's `kind`. If the driver has no room for a whole chunk, it
    /// frees all unused chunks and asks for the exact size.
    pub fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        self.place(request, request.size <= self.threshold)
    }

    fn place(&self, request: Allocation, is_pooled: bool) -> Result<DeviceAddr> {
        let padding = request.offset + request.align.saturating_sub(ALLOCATOR_ALIGN);
        let needed = request.size.saturating_add(padding);
        if needed > isize::MAX as usize {
            let message = format!("no device has {} bytes of memory", request.size);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if self.allocator.is_exact() {
            let (address, size) = (self.allocator.allocate_exactly(request)?, request.size);
            let whole = Allocation { align: 1, offset: 0, ..request };
            return Ok(lock(&self.chunks).add_and_take(address, Chunk::unshared(size), whole));
        }
        if !is_pooled {
            let base = self.retry_if_full(|| self.allocator.allocate(needed))?;
            return Ok(lock(&self.chunks).add_and_take(base, Chunk::unshared(needed), request));
        }
        let slot = size_class(needed);
        if let Some(address) = lock(&self.chunks).take(slot, request) {
            return Ok(address);
        }
        let (base, size, slot) = match self.allocator.allocate(slot.max(CHUNK)) {
            Ok(base) => (base, slot.max(CHUNK), slot),
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                self.trim()?;
                (self.allocator.allocate(needed)?, needed, needed)
            }
            Err(error) => return Err(error),
        };
        Ok(lock(&self.chunks).add_and_take(base, Chunk::new(size, slot), request))
    }

    /// Allocates for the plugin's own use, with enough alignment for anything that a kernel reads. The
    /// threshold does not apply, since a launch must not wait for other kernels to free its scratch memory.
    pub fn allocate_bytes(&self, size: usize) -> Result<DeviceAddr> {
        let request = Allocation::new(MemoryKind::Device, size);
        self.place(Allocation { align: ALLOCATOR_ALIGN, ..request }, true)
    }

    /// Takes back what `allocate` returned. Any other address is an `InvalidArgument`.
    pub fn free(&self, address: DeviceAddr) -> Result<()> {
        let surplus = lock(&self.chunks).give_back(address, self.cache_limit).ok_or_else(|| {
            let message = format!("{address} is not the start of a live allocation of this kind");
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        self.free_chunks(surplus)
    }

    /// Whether `len` bytes at this address lie in one of the pool's chunks.
    pub fn contains(&self, address: DeviceAddr, len: usize) -> bool {
        lock(&self.chunks).contains(address, len)
    }

    /// Runs a driver call that needs memory outside the pool. If the call runs out of memory, it is
    /// repeated once after all unused chunks have been freed.
    pub fn retry_if_full<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        match call() {
            Err(error) if error.kind == ErrorKind::OutOfMemory => self.trim().and_then(|()| call()),
            outcome => outcome,
        }
    }

    /// Gives all unused chunks back to the driver.
    fn trim(&self) -> Result<()> {
        let unused = lock(&self.chunks).evict(0);
        self.free_chunks(unused)
    }

    /// Frees every chunk, even after a failure, and reports the first failure.
    fn free_chunks(&self, bases: impl IntoIterator<Item = DeviceAddr>) -> Result<()> {
        let mut outcome = Ok(());
        for base in bases {
            outcome = outcome.and(self.allocator.free(base));
        }
        outcome
    }
}

impl<A: Allocator> Drop for MemoryPool<A> {
    fn drop(&mut self) {
        let chunks = std::mem::take(&mut lock(&self.chunks).by_base);
        // This fails only when the device or the driver is gone, and the memory with it.
        let _ = self.free_chunks(chunks.into_keys());
    }
}

fn size_class(needed: usize) -> usize {
    if needed <= CHUNK {
        needed.next_power_of_two().max(ALLOCATOR_ALIGN)
    } else {
        needed.next_multiple_of(CHUNK)
    }
}

/// One allocation of the driver's, cut into equal slots.
struct Chunk {
    size: usize,
    slot: usize,
    /// The bytes at its start that have ever been handed out.
    touched: usize,
    /// The free slots among those.
    freed: Vec<DeviceAddr>,
    /// Its key in `Chunks::unused`, while no slot is in use.
    unused_since: Option<u64>,
    /// Whether it may be kept once it is unused.
    is_reusable: bool,
}

impl Chunk {
    fn new(size: usize, slot: usize) -> Self {
        Self { size, slot, touched: 0, freed: Vec::new(), unused_since: None, is_reusable: true }
    }

    /// A chunk for one request, which goes back to the driver with it.
    fn unshared(size: usize) -> Self {
        Self { is_reusable: false, ..Self::new(size, size) }
    }
}

/// The records of a pool: which slots of which chunks are in use.
#[derive(Default)]
struct Chunks {
    by_base: BTreeMap<DeviceAddr, Chunk>,
    /// The slot size and base of each chunk that has a free slot.
    open: BTreeSet<(usize, DeviceAddr)>,
    /// The chunks with no slot in use, oldest first.
    unused: BTreeMap<u64, DeviceAddr>,
    unused_bytes: usize,
    clock: u64,
    /// The addresses handed out.
    live: BTreeSet<DeviceAddr>,
}

impl Chunks {
    /// Places a request in a free slot of this size, if there is one.
    fn take(&mut self, slot: usize, request: Allocation) -> Option<DeviceAddr> {
        let &(found, base) = self.open.range((slot, DeviceAddr::NULL)..).next()?;
        (found == slot).then(|| self.take_from(base, request))
    }

    /// Records a new chunk, and places a request in it.
    fn add_and_take(&mut self, base: DeviceAddr, chunk: Chunk, request: Allocation) -> DeviceAddr {
        self.open.insert((chunk.slot, base));
        self.by_base.insert(base, chunk);
        self.take_from(base, request)
    }

    fn take_from(&mut self, base: DeviceAddr, request: Allocation) -> DeviceAddr {
        let chunk = self.by_base.get_mut(&base).expect("an open chunk is recorded");
        if let Some(since) = chunk.unused_since.take() {
            self.unused.remove(&since);
            self.unused_bytes -= chunk.size;
        }
        let start = chunk.freed.pop().unwrap_or_else(|| {
            chunk.touched += chunk.slot;
            base + (chunk.touched - chunk.slot)
        });
        if chunk.freed.is_empty() && chunk.touched == chunk.size {
            self.open.remove(&(chunk.slot, base));
        }
        let address = DeviceAddr(start.0.next_multiple_of(request.align) + request.offset);
        self.live.insert(address);
        address
    }

    /// Frees an address's slot, and returns the chunks that no longer fit in the cache. Returns
    /// `None` if the address was not handed out.
    fn give_back(&mut self, address: DeviceAddr, limit: usize) -> Option<Vec<DeviceAddr>> {
        self.live.take(&address)?;
        let (&base, chunk) = self.by_base.range_mut(..=address).next_back()?;
        chunk.freed.push(base + (address - base) / chunk.slot * chunk.slot);
        self.open.insert((chunk.slot, base));
        if chunk.freed.len() * chunk.slot < chunk.touched {
            return Some(Vec::new());
        }
        // Caching a chunk that alone exceeds the cache would only evict all the others.
        if !chunk.is_reusable || chunk.size > limit {
            self.remove(base);
            return Some(vec![base]);
        }
        self.clock += 1;
        chunk.unused_since = Some(self.clock);
        self.unused.insert(self.clock, base);
        self.unused_bytes += chunk.size;
        Some(self.evict(limit))
    }

    /// Removes the oldest unused chunks until at most `limit` bytes of them are left.
    fn evict(&mut self, limit: usize) -> Vec<DeviceAddr> {
        let mut evicted = Vec::new();
        while self.unused_bytes > limit
            && let Some((_, base)) = self.unused.pop_first()
        {
            self.unused_bytes -= self.remove(base);
            evicted.push(base);
        }
        evicted
    }

    /// Forgets a chunk, and returns its size.
    fn remove(&mut self, base: DeviceAddr) -> usize {
        let chunk = self.by_base.remove(&base).expect("an unused chunk is recorded");
        self.open.remove(&(chunk.slot, base));
        chunk.size
    }

    fn contains(&self, address: DeviceAddr, len: usize) -> bool {
        let chunk = self.by_base.range(..=address).next_back();
        chunk.is_some_and(|(&base, chunk)| (address - base).saturating_add(len) <= chunk.size)
    }
}
