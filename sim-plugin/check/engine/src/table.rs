//! The table of mappings, by their host addresses and by their device addresses.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, Weak};

use simrun_sys::{PAGE, lock, read, write};

use crate::mapping::Mapping;
use crate::platform::{Access, Platform, slot_of};

/// Pages this many apart share a flag in the page filter, which only costs a needless look-up.
const FILTER_LEN: usize = 1 << 26;
/// The most former mappings that can overlap. A further one replaces the newest.
const FORMER_LAYERS: u8 = 8;

/// Mappings that do not overlap, by their first host byte.
type Layer = BTreeMap<usize, Arc<Mapping>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LayerId {
    Former(u8),
    Device(u32),
}

/// The table, with what lets most accesses pass without taking its lock.
pub struct Mappings {
    table: RwLock<Table>,
    /// Changes with the table, so that threads can keep what they have looked up.
    generation: AtomicU64,
    /// Null, or a flag for each page of the host that says whether a mapping has ever lain on it.
    page_filter: AtomicPtr<AtomicU8>,
    /// Each device's mappings that the next launch has to look at.
    dirty: Mutex<BTreeMap<u32, Vec<Weak<Mapping>>>>,
    /// Held while mappings are prepared for a kernel, so that a second kernel cannot start meanwhile.
    preparing: Mutex<()>,
}

pub struct Table {
    layers: BTreeMap<LayerId, Layer>,
    by_address: BTreeMap<(u32, usize), Arc<Mapping>>,
    /// The memory of the page filter.
    page_filter: Option<simrun_sys::Mapping>,
}

impl Mappings {
    pub const fn new() -> Self {
        let table =
            Table { layers: BTreeMap::new(), by_address: BTreeMap::new(), page_filter: None };
        Self {
            table: RwLock::new(table),
            generation: AtomicU64::new(1),
            page_filter: AtomicPtr::new(std::ptr::null_mut()),
            dirty: Mutex::new(BTreeMap::new()),
            preparing: Mutex::new(()),
        }
    }

    /// Whether a range of host bytes may lie in a mapping.
    #[inline(always)]
    pub fn may_hold(&self, address: usize, len: usize) -> bool {
        let pages = self.page_filter.load(Acquire);
        // SAFETY: the filter has this many flags, and lives as long as the table.
        let at = |it: usize| unsafe { (*pages.add(it / PAGE % FILTER_LEN)).load(Relaxed) != 0 };
        let last = address.wrapping_add(len).wrapping_sub(1);
        !pages.is_null() && (len > PAGE || at(address) || at(last))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Table> {
        read(&self.table)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = write(&self.table);
        self.generation.fetch_add(1, Release);
        change(&mut table)
    }

    /// Adds a new mapping. It fails if there is no address space for the page filter.
    pub fn insert(&self, mapping: Arc<Mapping>, address: usize) -> io::Result<()> {
        let (host, layer) = (mapping.host.clone(), LayerId::Device(mapping.device));
        self.change(|table| {
            if table.page_filter.is_none() {
                let filter = simrun_sys::Mapping::private(0, FILTER_LEN, simrun_sys::Access::Full)?;
                self.page_filter.store(table.page_filter.insert(filter).start() as _, Release);
            }
            for page in host.start / PAGE..host.end.div_ceil(PAGE) {
                // SAFETY: the filter exists, and has this many flags.
                unsafe { &*self.page_filter.load(Relaxed).add(page % FILTER_LEN) }
                    .store(1, Relaxed);
            }
            table.by_address.insert((mapping.device, address), Arc::clone(&mapping));
            table.replace(layer, Arc::clone(&mapping));
            io::Result::Ok(())
        })?;
        self.mark_dirty(&mapping, &host);
        Ok(())
    }

    /// Drops the mappings of a forked child's parent, whose devices the child cannot reach. It fails if
    /// another thread held a lock.
    pub fn reset_after_fork(&self) -> bool {
        let (Ok(mut table), Ok(mut dirty), Ok(_preparing)) =
            (self.table.try_write(), self.dirty.try_lock(), self.preparing.try_lock())
        else {
            return false;
        };
        self.generation.fetch_add(1, Release);
        table.layers.retain(|id, _| matches!(id, LayerId::Former(_)));
        table.by_address.clear();
        dirty.clear();
        true
    }

    /// Has the next launch look at some host bytes of a mapping again.
    #[inline(always)]
    pub fn mark_dirty(&self, mapping: &Arc<Mapping>, bytes: &Range<usize>) {
        if mapping.mark_dirty(bytes) {
            self.add_dirty(mapping);
        }
    }

    fn add_dirty(&self, mapping: &Arc<Mapping>) {
        let mut dirty = lock(&self.dirty);
        let list = dirty.entry(mapping.device).or_default();
        // A program that maps data and never launches a kernel must not make the list grow for ever.
        if list.len() == list.capacity() {
            list.retain(|mapping| mapping.strong_count() > 0);
            list.reserve(list.len());
        }
        list.push(Arc::downgrade(mapping));
    }

    /// Calls [`Mapping::prepare_for_kernel`] on a device's dirty mappings.
    pub fn prepare_for_kernel(&self, platform: &impl Platform, device: u32, task: Option<u64>) {
        let _preparing = lock(&self.preparing);
        let dirty = lock(&self.dirty).remove(&device).unwrap_or_default();
        let table = self.read();
        let is_mapped = |mapping: &Arc<Mapping>| {
            let found = mapping.copy().and_then(|copy| table.on_device(device, copy.address));
            found.is_some_and(|found| Arc::ptr_eq(found, mapping))
        };
        for mapping in dirty.iter().filter_map(Weak::upgrade).filter(is_mapped) {
            if mapping.prepare_for_kernel(platform, task) {
                self.add_dirty(&mapping);
            }
        }
    }
}

fn overlapping<'a>(
    layer: &'a Layer,
    bytes: &Range<usize>,
) -> impl Iterator<Item = &'a Arc<Mapping>> + use<'a> {
    let start = bytes.start;
    layer.range(..bytes.end).rev().map(|(_, it)| it).take_while(move |it| it.host.end > start)
}

/// Removes the mappings on some host bytes that `is_chosen` picks.
fn remove_if(layer: &mut Layer, bytes: &Range<usize>, is_chosen: impl Fn(&Mapping) -> bool) {
    let chosen = overlapping(layer, bytes).filter(|it| is_chosen(it));
    let starts: Vec<_> = chosen.map(|it| it.host.start).collect();
    starts.iter().for_each(|start| drop(layer.remove(start)));
}

impl Table {
    /// The present and former mappings of some host bytes.
    pub fn on_host(&self, bytes: &Range<usize>) -> impl Iterator<Item = &Arc<Mapping>> + use<'_> {
        let bytes = bytes.clone();
        self.layers.values().flat_map(move |layer| overlapping(layer, &bytes))
    }

    /// The widest range around a host address in which every byte lies in the same mappings.
    fn uniform_range(&self, address: usize) -> Range<usize> {
        let narrow = |range: Range<usize>, layer: &Layer| {
            let before = layer.range(..=address).next_back().map(|(_, it)| it.host.clone());
            let next = layer.range(address + 1..).next().map_or(usize::MAX, |(start, _)| *start);
            let own = match before {
                Some(bytes) if address < bytes.end => bytes,
                bytes => bytes.map_or(0, |bytes| bytes.end)..next,
            };
            range.start.max(own.start)..range.end.min(own.end)
        };
        self.layers.values().fold(0..usize::MAX, narrow)
    }

    /// The mapping that holds a device address.
    pub fn on_device(&self, device: u32, address: usize) -> Option<&Arc<Mapping>> {
        let ((_, start), it) =
            self.by_address.range((device, 0)..=(device, address)).next_back()?;
        (address - start < it.host.len()).then_some(it)
    }

    /// The mapping that holds a device address, and that address's counterpart on the host.
    pub fn translate(&self, device: u32, address: usize) -> Option<(&Arc<Mapping>, usize)> {
        let mapping = self.on_device(device, address)?;
        Some((mapping, mapping.host.start + (address - mapping.copy()?.address)))
    }

    fn replace(&mut self, layer: LayerId, mapping: Arc<Mapping>) {
        let layer = self.layers.entry(layer).or_default();
        remove_if(layer, &mapping.host, |_| true);
        layer.insert(mapping.host.start, mapping);
    }

    /// Removes the mapping at a device address. It also returns whether the host bytes are still the
    /// object that was mapped.
    pub fn remove(&mut self, device: u32, address: usize) -> Option<(Arc<Mapping>, bool)> {
        let mapping = self.by_address.remove(&(device, address))?;
        let has_host = self.on_host(&mapping.host).any(|other| Arc::ptr_eq(other, &mapping));
        let layer = self.layers.entry(LayerId::Device(device)).or_default();
        remove_if(layer, &mapping.host, |it| std::ptr::eq(it, &*mapping));
        Some((mapping, has_host))
    }

    /// Adds a former mapping. Older ones on its bytes stay if they know of other invalid bytes.
    pub fn insert_former(&mut self, new: Mapping) {
        self.remove_former(&new.host, |older| !older.yield_to(&new));
        let has_room = |id: &LayerId| {
            self.layers.get(id).is_none_or(|layer| overlapping(layer, &new.host).next().is_none())
        };
        let layer = (0..FORMER_LAYERS).map(LayerId::Former).find(has_room);
        self.replace(layer.unwrap_or(LayerId::Former(FORMER_LAYERS - 1)), Arc::new(new));
    }

    /// Removes the former mappings on some host bytes that `is_chosen` picks.
    pub fn remove_former(&mut self, bytes: &Range<usize>, is_chosen: impl Fn(&Mapping) -> bool) {
        for (_, layer) in self.layers.range_mut(..LayerId::Device(0)) {
            remove_if(layer, bytes, &is_chosen);
        }
    }

    /// Detaches all mappings from host bytes that have been freed, so that host accesses no longer
    /// find them.
    pub fn forget_host(&mut self, bytes: &Range<usize>) {
        self.layers.values_mut().for_each(|layer| remove_if(layer, bytes, |_| true));
    }
}

/// One thread's last look-up for each instruction, by a hash of the instruction's address.
pub struct Cache([CacheEntry; Self::LEN]);

impl Default for Cache {
    fn default() -> Self {
        Self(std::array::from_fn(|_| CacheEntry::default()))
    }
}

#[derive(Default)]
struct CacheEntry {
    generation: u64,
    bytes: Range<usize>,
    mappings: Vec<Arc<Mapping>>,
}

impl CacheEntry {
    #[inline(never)]
    fn refill(&mut self, mappings: &Mappings, bytes: Range<usize>, generation: u64) {
        let table = mappings.read();
        self.mappings.clear();
        self.mappings.extend(table.on_host(&bytes).cloned());
        self.bytes = table.uniform_range(bytes.start);
        // An access across the edge of a mapping is looked up each time.
        self.generation = if bytes.end > self.bytes.end { 0 } else { generation };
    }
}

impl Cache {
    const LEN: usize = 128;

    /// The present and former mappings that a host access lies in.
    #[inline(always)]
    pub fn look_up(&mut self, mappings: &Mappings, access: Access) -> &[Arc<Mapping>] {
        let (entry, bytes) = (&mut self.0[slot_of(access.caller, Self::LEN)], access.bytes());
        let generation = mappings.generation.load(Acquire);
        if entry.generation != generation
            || bytes.start < entry.bytes.start
            || bytes.end > entry.bytes.end
        {
            entry.refill(mappings, bytes, generation);
        }
        &entry.mappings
    }
}
