//! All pairs, by their host addresses and by their device addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use simrun_sys::{Access, Mapping, PAGE};

use super::Pair;
use crate::lock;

/// Pages this many apart share a byte of [`WATCHED`], which only costs a needless look-up.
const PAGES: usize = 1 << 26;

/// Pairs that do not overlap, by their first host byte.
type Layer = BTreeMap<usize, Arc<Pair>>;

pub struct Table {
    /// A layer for each device, and one for the remnants.
    layers: BTreeMap<Option<u32>, Layer>,
    by_address: BTreeMap<(u32, usize), Arc<Pair>>,
}

static TABLE: RwLock<Table> =
    RwLock::new(Table { layers: BTreeMap::new(), by_address: BTreeMap::new() });
/// Changes with the table, so that threads can keep what they have looked up.
pub static GENERATION: AtomicU64 = AtomicU64::new(1);
/// A byte for each page of the host: whether a pair has ever lain on it.
static WATCHED: AtomicPtr<AtomicU8> = AtomicPtr::new(std::ptr::null_mut());
static DIRTY: Mutex<BTreeMap<u32, Vec<Weak<Pair>>>> = Mutex::new(BTreeMap::new());

/// Held in [`settle`]: a second kernel must not start while the first one's thread is still at that.
static SETTLING: Mutex<()> = Mutex::new(());

/// Whether a range may lie in a pair.
#[inline(always)]
pub fn is_watched(address: usize, len: usize) -> bool {
    let pages = WATCHED.load(Acquire);
    // SAFETY: there is a byte for each page.
    let at = |address: usize| unsafe { (*pages.add(address / PAGE % PAGES)).load(Relaxed) != 0 };
    !pages.is_null() && (len > PAGE || at(address) || at(address.wrapping_add(len).wrapping_sub(1)))
}

pub fn read() -> RwLockReadGuard<'static, Table> {
    TABLE.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn change<T>(change: impl FnOnce(&mut Table) -> T) -> T {
    let mut table = TABLE.write().unwrap_or_else(PoisonError::into_inner);
    GENERATION.fetch_add(1, Release);
    change(&mut table)
}

/// Drops the pairs of a forked child's parent, whose devices the child cannot reach. False if another
/// thread was using them.
pub fn forget_devices() -> bool {
    let (Ok(mut table), Ok(mut dirty), Ok(_settling)) =
        (TABLE.try_write(), DIRTY.try_lock(), SETTLING.try_lock())
    else {
        return false;
    };
    GENERATION.fetch_add(1, Release);
    table.layers.retain(|device, _| device.is_none());
    table.by_address.clear();
    dirty.clear();
    true
}

pub fn add_dirty(pair: &Arc<Pair>) {
    let mut dirty = lock(&DIRTY);
    let pairs = dirty.entry(pair.device).or_default();
    if pairs.len() == pairs.capacity() {
        pairs.retain(|pair| pair.strong_count() > 0);
        pairs.reserve(pairs.len());
    }
    pairs.push(Arc::downgrade(pair));
}

/// Readies a device's pairs for a kernel. See [`Pair::settle`].
pub fn settle(device: u32, task: Option<u64>) {
    let _settling = lock(&SETTLING);
    let dirty = lock(&DIRTY).remove(&device).unwrap_or_default();
    let table = read();
    let is_mapped = |pair: &Arc<Pair>| {
        let found = pair.copy().and_then(|copy| table.on_device(device, copy.address));
        found.is_some_and(|found| Arc::ptr_eq(found, pair))
    };
    dirty.iter().filter_map(Weak::upgrade).filter(is_mapped).for_each(|pair| pair.settle(task));
}

fn overlapping<'a>(
    layer: &'a Layer,
    bytes: &Range<usize>,
) -> impl Iterator<Item = &'a Arc<Pair>> + use<'a> {
    let start = bytes.start;
    layer.range(..bytes.end).rev().map(|(_, pair)| pair).take_while(move |it| it.host.end > start)
}

impl Table {
    pub fn on_host(&self, bytes: &Range<usize>) -> impl Iterator<Item = &Arc<Pair>> + use<'_> {
        let bytes = bytes.clone();
        self.layers.values().flat_map(move |layer| overlapping(layer, &bytes))
    }

    /// The widest range around an address in which every byte lies in the same pairs.
    pub fn segment(&self, address: usize) -> Range<usize> {
        let narrow = |segment: Range<usize>, layer: &Layer| {
            let before = layer.range(..=address).next_back().map(|(_, pair)| pair.host.clone());
            let next = layer.range(address + 1..).next().map_or(usize::MAX, |(start, _)| *start);
            let own = match before {
                Some(pair) if address < pair.end => pair,
                pair => pair.map_or(0, |pair| pair.end)..next,
            };
            segment.start.max(own.start)..segment.end.min(own.end)
        };
        self.layers.values().fold(0..usize::MAX, narrow)
    }

    /// The last pair of a device that starts at or before a device address.
    fn before(&self, device: u32, address: usize) -> Option<(usize, &Arc<Pair>)> {
        let found = self.by_address.range((device, 0)..=(device, address)).next_back();
        found.map(|((_, start), pair)| (*start, pair))
    }

    pub fn on_device(&self, device: u32, address: usize) -> Option<&Arc<Pair>> {
        let (start, pair) = self.before(device, address)?;
        (address - start < pair.host.len()).then_some(pair)
    }

    /// The pair that holds a device address, and that address's counterpart on the host.
    pub fn translate(&self, device: u32, address: usize) -> Option<(&Arc<Pair>, usize)> {
        let pair = self.on_device(device, address)?;
        Some((pair, pair.host.start + (address - pair.copy()?.address)))
    }

    pub fn insert(&mut self, pair: Arc<Pair>) {
        if WATCHED.load(Relaxed).is_null() {
            let give_up =
                |cause| crate::wording::give_up(format_args!("reserve address space: {cause}"));
            let pages = Mapping::private(0, PAGES, Access::Full).unwrap_or_else(give_up);
            WATCHED.store(std::mem::ManuallyDrop::new(pages).start() as _, Release);
        }
        for page in pair.host.start / PAGE..pair.host.end.div_ceil(PAGE) {
            // SAFETY: there is a byte for each page.
            unsafe { (*WATCHED.load(Relaxed).add(page % PAGES)).store(1, Relaxed) };
        }
        if let Some(copy) = pair.copy() {
            self.by_address.insert((pair.device, copy.address), Arc::clone(&pair));
        }
        let layer = pair.copy().map(|_| pair.device);
        self.evict(layer, &pair.host);
        self.layers.entry(layer).or_default().insert(pair.host.start, pair);
    }

    pub fn remove(&mut self, device: u32, address: usize) -> Option<Arc<Pair>> {
        let pair = self.by_address.remove(&(device, address))?;
        self.evict(Some(device), &pair.host);
        Some(pair)
    }

    /// Removes the remnants that lie on some host bytes.
    pub fn drop_remnants(&mut self, bytes: &Range<usize>) {
        self.evict(None, bytes);
    }

    /// Parts all pairs from host bytes that have been freed. Says nothing more about them.
    pub fn forget_host(&mut self, bytes: &Range<usize>) {
        for layer in self.layers.keys().copied().collect::<Vec<_>>() {
            self.evict(layer, bytes);
        }
    }

    /// Whether a pair's host bytes are still the object that was mapped.
    pub fn has_host(&self, pair: &Arc<Pair>) -> bool {
        self.on_host(&pair.host).any(|other| Arc::ptr_eq(other, pair))
    }

    fn evict(&mut self, layer: Option<u32>, bytes: &Range<usize>) {
        let Some(layer) = self.layers.get_mut(&layer) else { return };
        let starts: Vec<_> = overlapping(layer, bytes).map(|pair| pair.host.start).collect();
        starts.iter().for_each(|start| drop(layer.remove(start)));
    }
}
