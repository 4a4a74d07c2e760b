//! Shadow memory: the earlier accesses to each address that a later one could race with.
//!
//! However many there have been, only a few are kept: the last plain write, and two of each other kind
//! since. Where more than two of a kind are unordered, those of the most distant threads stay. A
//! barrier that orders both before a later access then orders all the others too.
//!
//! The shadow lasts for one launch, and has pages only where the kernel has been. If it outgrows its
//! share of memory, pages that are out of use are compressed, which works well because neighbouring
//! elements nearly always belong to neighbouring threads.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;
use rustc_hash::FxHashMap;
use simrun_sys::lock;
use zerocopy::IntoBytes;

use super::sites::Site;
use crate::lanes::{LANES, Mask, Row, lanes_of, lanes_where};

/// The device bytes that one [`Page`] stands for.
pub(super) const PAGE: u64 = 4096;
const SHARDS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    AtomicRead,
    Read,
    AtomicWrite,
    Write,
}

impl Kind {
    /// The planes that hold accesses of this kind.
    const fn planes(self) -> Range<usize> {
        let first = 2 * self as usize;
        first..if matches!(self, Self::Write) { first + 1 } else { first + 2 }
    }

    /// A bit for each plane whose accesses can race with one of this kind.
    fn rivals(self) -> u8 {
        let bits = |kind: Self| kind.planes().fold(0, |bits, plane| bits | 1 << plane);
        bits(Self::Write)
            | match self {
                Self::AtomicRead => 0,
                Self::Read => bits(Self::AtomicWrite),
                Self::AtomicWrite => bits(Self::Read),
                Self::Write => u8::MAX,
            }
    }
}

const PLANES: usize = Kind::Write.planes().end;

/// An access in one word, or zero for none. From the lowest bits up it has the lane, the warp, the
/// block, the time, the site, whether it stands for the whole warp, and its [`Kind`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Record(u64);

const LANE_BITS: u32 = LANES.ilog2();
const SITE_SHIFT: u32 = 43;
const WHOLE_SHIFT: u32 = SITE_SHIFT + Site::NUMBER_BITS;
const KIND_SHIFT: u32 = WHOLE_SHIFT + 1;

fn field(word: u64, bits: Range<u32>) -> u64 {
    word >> bits.start & ((1 << bits.len()) - 1)
}

impl Record {
    pub(super) fn lane(self) -> usize {
        self.0 as usize % LANES
    }

    pub(super) fn site(self) -> u32 {
        field(self.0, SITE_SHIFT..WHOLE_SHIFT) as u32
    }

    pub(super) fn is_whole(self) -> bool {
        self.0 >> WHOLE_SHIFT & 1 != 0
    }

    fn kind(self) -> Kind {
        [Kind::AtomicRead, Kind::Read, Kind::AtomicWrite, Kind::Write]
            [(self.0 >> KIND_SHIFT) as usize]
    }

    fn is_some(self) -> bool {
        self.0 != 0
    }

    pub(super) fn in_lane(self, lane: usize) -> Self {
        Self(self.0 | lane as u64)
    }

    pub(super) fn for_whole_warp(self) -> Self {
        Self(self.0 | 1 << WHOLE_SHIFT)
    }

    /// Whether two differ only in their lanes.
    pub(super) fn is_like(self, other: Self) -> bool {
        (self.0 ^ other.0) >> LANE_BITS == 0
    }
}

/// Where the fields of a launch's records start. A small grid leaves more bits for the time.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    block_shift: u32,
    time_shift: u32,
}

impl Format {
    /// In a grid of more threads than this many bits can number, distant blocks share their numbers.
    const MOST_THREAD_BITS: u32 = 32;

    pub(super) fn new(blocks: u64, threads: usize) -> Self {
        let block_shift = threads.max(LANES).next_power_of_two().ilog2();
        let block_bits = blocks.clamp(1, 1 << Self::MOST_THREAD_BITS).next_power_of_two().ilog2();
        Self { block_shift, time_shift: (block_shift + block_bits).min(Self::MOST_THREAD_BITS) }
    }

    pub(super) fn blocks(self) -> u64 {
        1 << (self.time_shift - self.block_shift)
    }

    pub(super) fn warps(self) -> u64 {
        1 << (self.block_shift - LANE_BITS)
    }

    /// Later times are stamped as this one, which makes them seem earlier than they were.
    pub(super) fn last_time(self) -> u32 {
        ((1u64 << (SITE_SHIFT - self.time_shift)) - 1).min(u64::from(u32::MAX) - 1) as u32
    }

    /// The record of an access by a warp's first lane.
    pub(super) fn record(
        self,
        block: u64,
        warp: usize,
        time: u32,
        site: &Site,
        is_whole: bool,
    ) -> Record {
        let thread = (block % self.blocks()) << self.block_shift | (warp as u64) << LANE_BITS;
        let what = u64::from(site.number) << SITE_SHIFT | (site.shadow_kind() as u64) << KIND_SHIFT;
        let when = u64::from(time.min(self.last_time())) << self.time_shift;
        Record(thread | when | what | u64::from(is_whole) << WHOLE_SHIFT)
    }

    pub(super) fn warp(self, record: Record) -> usize {
        field(record.0, LANE_BITS..self.block_shift) as usize % LANES
    }

    pub(super) fn block(self, record: Record) -> u64 {
        field(record.0, self.block_shift..self.time_shift)
    }

    pub(super) fn time(self, record: Record) -> u32 {
        field(record.0, self.time_shift..SITE_SHIFT) as u32
    }

    /// 2 for threads of different blocks, 1 for those of different warps, and 0 within a warp.
    fn distance(self, a: Record, b: Record) -> u8 {
        if self.block(a) != self.block(b) { 2 } else { (self.warp(a) != self.warp(b)).into() }
    }
}

/// The shadow of one page.
pub(super) struct Page {
    /// Each cell stands for as many bytes as the smallest access to the page had.
    cell_bits: u32,
    /// Whether each cell stands for a whole row instead, with an element for each lane, and has the record
    /// of lane zero. Without this, `triad` of `bench/kernels.c` takes a quarter longer with the checks.
    has_rows: bool,
    /// A record for each cell, for each access that is kept. Each plane is only as long as it has had
    /// to be, and most stay empty.
    planes: [Vec<Record>; PLANES],
    /// A bit for each plane that is not empty.
    used: u8,
    /// The memory that all this takes.
    bytes: usize,
    /// The planes while it is compressed.
    compressed: Option<Box<[u8]>>,
    /// Whether it has been used since memory last ran short.
    is_in_use: bool,
}

impl Default for Page {
    fn default() -> Self {
        Self {
            cell_bits: 3,
            has_rows: false,
            planes: Default::default(),
            used: 0,
            bytes: size_of::<Self>(),
            compressed: None,
            is_in_use: true,
        }
    }
}

impl Page {
    /// Makes its cells no larger than an access.
    #[inline]
    pub(super) fn refine(&mut self, size: u64) {
        if std::mem::take(&mut self.has_rows) {
            self.split_cells(
                LANE_BITS,
                |row, lane| if row.is_some() { row.in_lane(lane) } else { row },
            );
        }
        if size.ilog2() < self.cell_bits {
            self.split_cells(self.cell_bits - size.ilog2(), |record, _| record);
        }
    }

    /// Halves the cells so many times. `part` gives the record for each part of a cell.
    #[cold]
    fn split_cells(&mut self, times: u32, part: fn(Record, usize) -> Record) {
        for plane in &mut self.planes {
            let parts = |record: &Record| std::iter::repeat_n(*record, 1 << times).enumerate();
            let mut split = Vec::with_capacity(plane.len() << times);
            split.extend(plane.iter().flat_map(parts).map(|(index, record)| part(record, index)));
            *plane = split;
        }
        self.cell_bits -= times;
        self.count_bytes();
    }

    #[inline(always)]
    fn get(&self, plane: usize, cell: usize) -> Record {
        self.planes[plane].get(cell).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn set(&mut self, plane: usize, cell: usize, record: Record) {
        match self.planes[plane].get_mut(cell) {
            Some(old) => *old = record,
            None => self.lengthen(plane, cell, record),
        }
    }

    #[cold]
    fn lengthen(&mut self, index: usize, cell: usize, record: Record) {
        let least = if self.has_rows { PAGE as usize >> self.cell_bits } else { cell + 1 };
        let (plane, len) = (&mut self.planes[index], least.next_power_of_two());
        plane.reserve_exact(len - plane.len());
        plane.resize(len, Record::default());
        plane[cell] = record;
        self.used |= 1 << index;
        self.count_bytes();
    }

    /// Adds an access, and returns an earlier one that it races with.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        offset: u64,
        size: u64,
        record: Record,
        format: Format,
        has_seen: impl Fn(Record) -> bool,
    ) -> Option<Record> {
        let (kind, mut race) = (record.kind(), None);
        let is_open = |earlier: Record| earlier.is_some() && !has_seen(earlier);
        for cell in
            (offset >> self.cell_bits) as usize..((offset + size) >> self.cell_bits) as usize
        {
            for plane in lanes_of((kind.rivals() & self.used).into()) {
                let earlier = self.get(plane, cell);
                if is_open(earlier) {
                    race = Some(earlier);
                }
                // Whatever would race with an access that a write has seen races with the write too.
                if kind == Kind::Write && earlier.is_some() {
                    self.set(plane, cell, Record::default());
                }
            }
            let own = kind.planes().start;
            if kind == Kind::Write || !is_open(self.get(own, cell)) {
                self.set(own, cell, record);
            } else {
                let [first, second] = [self.get(own, cell), self.get(own + 1, cell)];
                if !is_open(second)
                    || format.distance(first, record) > format.distance(first, second)
                {
                    self.set(own + 1, cell, record);
                }
            }
        }
        race
    }

    /// Adds the accesses of a whole warp to one cell, if all the page's have been to such aligned rows and
    /// this is no race. `has_seen` must be the same for each lane. Otherwise it changes nothing, and says so.
    #[inline(always)]
    pub(super) fn add_as_row(
        &mut self,
        offset: u64,
        size: u64,
        first: Record,
        format: Format,
        has_seen: impl Fn(Record) -> bool,
    ) -> bool {
        let bits = size.ilog2() + LANE_BITS;
        if offset.trailing_zeros() < bits
            || self.used != 0 && !(self.has_rows && self.cell_bits == bits)
        {
            return false;
        }
        let mut rivals = lanes_of((first.kind().rivals() & self.used).into());
        let is_open = |earlier: Record| earlier.is_some() && !has_seen(earlier);
        if rivals.any(|plane| is_open(self.get(plane, (offset >> bits) as usize))) {
            return false;
        }
        (self.has_rows, self.cell_bits) = (true, bits);
        self.add(offset, 1 << bits, first, format, has_seen).is_none()
    }

    /// Adds the accesses of a whole warp to consecutive cells, if that is plainly no race: all that
    /// they could race with are their own threads'. Otherwise it changes nothing, and says so.
    #[inline(always)]
    pub(super) fn add_row(
        &mut self,
        offset: u64,
        size: u64,
        first: Record,
        format: Format,
        knows_other_blocks: bool,
    ) -> bool {
        let (kind, start) = (first.kind(), (offset >> self.cell_bits) as usize);
        if size != 1 << self.cell_bits || offset + LANES as u64 * size > PAGE {
            return false;
        }
        let own = kind.planes().start;
        for plane in lanes_of(self.used.into()) {
            if self.planes[plane].len() < start + LANES {
                self.lengthen(plane, (PAGE >> self.cell_bits) as usize - 1, Record::default());
            }
        }
        let row = |plane: usize| match self.planes[plane]
            .get(start..)
            .and_then(|it| it.first_chunk::<LANES>())
        {
            Some(records) => Row::from_fn(|lane| records[lane].0),
            None => Row::splat(0),
        };
        let records = Row::from_fn(|lane| first.in_lane(lane).0);
        let of_others = |earlier: &Row<u64>| {
            let is_others =
                |lane: usize| (earlier.0[lane] ^ records.0[lane]) << (64 - format.time_shift) != 0;
            lanes_where(|lane| (earlier.0[lane] != 0) & is_others(lane))
        };
        if lanes_of((kind.rivals() & self.used).into()).any(|plane| of_others(&row(plane)) != 0) {
            return false;
        }
        // A second reader goes beside the first. A third is left to `add`, which chooses among them,
        // unless all three are of different blocks and it has seen nothing of those.
        let are_apart = |a: &Row<u64>, b: &Row<u64>| {
            let block = |record: u64| format.block(Record(record));
            lanes_where(|lane| (b.0[lane] != 0) & (block(a.0[lane]) != block(b.0[lane])))
                == Mask::MAX
        };
        let plane = match of_others(&row(own)) {
            0 => own,
            Mask::MAX if of_others(&row(own + 1)) == 0 => own + 1,
            Mask::MAX if !knows_other_blocks => {
                let (first, second) = (row(own), row(own + 1));
                return are_apart(&first, &second)
                    && are_apart(&records, &first)
                    && are_apart(&records, &second);
            }
            _ => return false,
        };
        if self.planes[plane].len() < start + LANES {
            self.lengthen(plane, (PAGE >> self.cell_bits) as usize - 1, Record::default());
        }
        self.planes[plane][start..start + LANES].copy_from_slice(&records.0.map(Record));
        true
    }

    fn count_bytes(&mut self) {
        let planes: usize = self.planes.iter().map(|plane| size_of_val(&plane[..])).sum();
        self.bytes = size_of::<Self>() + planes + self.compressed.as_ref().map_or(0, |it| it.len());
    }

    /// Compresses the length of each plane, and the differences between its neighbouring records.
    fn compress(&mut self) {
        let mut words = Vec::new();
        for plane in &self.planes {
            let mut last = 0;
            words.push(plane.len() as u64);
            words.extend(
                plane.iter().map(|it| it.0.wrapping_sub(std::mem::replace(&mut last, it.0))),
            );
        }
        let compressed = lz4_flex::compress_prepend_size(words.as_bytes());
        if size_of::<Self>() + compressed.len() < self.bytes {
            (self.planes, self.compressed) = (Default::default(), Some(compressed.into()));
            self.count_bytes();
        }
    }

    #[cold]
    fn expand(&mut self, compressed: &[u8]) {
        let bytes =
            lz4_flex::decompress_size_prepended(compressed).expect("`compress` has made it");
        let mut words = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        for plane in &mut self.planes {
            let (len, mut last) = (words.next().unwrap_or(0) as usize, 0u64);
            plane.extend(words.by_ref().take(len).map(|difference| {
                last = last.wrapping_add(difference);
                Record(last)
            }));
        }
        self.count_bytes();
    }
}

/// The shadow of global memory.
pub(super) struct Shadow {
    shards: Vec<CachePadded<Mutex<FxHashMap<u64, Page>>>>,
    bytes: AtomicUsize,
    budget: usize,
    is_shrinking: AtomicBool,
    pub(super) has_lost_history: AtomicBool,
}

impl Shadow {
    pub(super) fn new(budget: usize) -> Self {
        let (bytes, is_shrinking, has_lost_history) = Default::default();
        let shards = (0..SHARDS).map(|_| CachePadded::default()).collect();
        Self { shards, bytes, budget, is_shrinking, has_lost_history }
    }

    fn shard(&self, page: u64) -> &Mutex<FxHashMap<u64, Page>> {
        &self.shards[page as usize % SHARDS]
    }

    #[inline(always)]
    pub(super) fn with_page(&self, number: u64, work: impl FnOnce(&mut Page)) {
        let mut shard = lock(self.shard(number));
        let mut before = 0;
        let page = shard.entry(number).and_modify(|page| before = page.bytes).or_default();
        if let Some(compressed) = page.compressed.take() {
            page.expand(&compressed);
        }
        page.is_in_use = true;
        work(page);
        let growth = page.bytes - before;
        drop(shard);
        if growth > 0 && self.bytes.fetch_add(growth, Relaxed) + growth > self.budget {
            self.shrink();
        }
    }

    /// Gets well below the budget, by the gentlest means that is enough.
    #[cold]
    fn shrink(&self) {
        if self.is_shrinking.swap(true, Relaxed) {
            return;
        }
        let is_tight = || self.bytes.load(Relaxed) > self.budget / 4 * 3;
        let sweep = |keeps: &dyn Fn(&mut Page) -> bool| {
            for shard in self.shards.iter().take_while(|_| is_tight()) {
                lock(shard).retain(|_, page| {
                    let (before, is_kept) = (page.bytes, keeps(page));
                    self.bytes.fetch_sub(before - if is_kept { page.bytes } else { 0 }, Relaxed);
                    is_kept
                });
            }
        };
        // The first sweep spares the pages that are in use, and the second no longer finds any so.
        for _ in 0..2 {
            sweep(&|page| {
                if !std::mem::take(&mut page.is_in_use) && page.compressed.is_none() {
                    page.compress();
                }
                true
            });
        }
        self.has_lost_history.fetch_or(is_tight(), Relaxed);
        sweep(&|_| false);
        self.is_shrinking.store(false, Relaxed);
    }

    /// Drops the pages of an allocation that has been freed. No other allocation is on them.
    pub(super) fn forget(&self, addresses: Range<u64>) {
        for number in addresses.start / PAGE..addresses.end.div_ceil(PAGE) {
            if let Some(page) = lock(self.shard(number)).remove(&number) {
                self.bytes.fetch_sub(page.bytes, Relaxed);
            }
        }
    }
}
