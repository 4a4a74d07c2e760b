//! Reads that wait outside the shadow, because nothing has written to their allocation in this launch.
//!
//! Most data of most kernels is only read, and reads alone never race. So each core just logs a warp's
//! reads of such an allocation, with what the warp had seen by then. The first write replays all the logs
//! into the shadow, and from then on that allocation's reads go there at once. So does the first read that
//! does not suit a log, or that finds the logs too large.
//!
//! This exists for speed. Without it, `stencil` and `gather` of `bench/kernels.c` take 2.6 and 3 times as
//! long with the checks.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};

use rustc_hash::FxHashMap;
use simrun_sys::lock;

use super::Observed;
use super::order::{Knowledge, KnowledgeList};
use super::shadow::{Format, PAGE, Record, Shadow};
use crate::lanes::{Mask, Row, first_lane, lanes_of, lanes_where};
use crate::memory::{Extent, Usage};

/// The most allocations that one core keeps a log for.
const MOST_LOGS: usize = 64;
/// The sizes of the allocations that have logs. A program may have very many small ones.
const LOGGED_SIZES: Range<usize> = 16 << 10..1 << 32;

/// One instruction's reads.
struct Read {
    record: Record,
    /// The address of lane zero, whether it is active or not.
    first: u64,
    lanes: Mask,
    /// The distance from each lane's address to the next, or else an index of [`Log::scattered`].
    stride: Result<i32, u32>,
    size: u8,
    is_lockstep: bool,
    /// Whether the warp's knowledge is the next of [`Log::knowledge`], and not that of the read before.
    has_learnt: bool,
}

/// One core's reads of one allocation.
#[derive(Default)]
struct Log {
    reads: Vec<Read>,
    knowledge: KnowledgeList,
    /// The lanes' distances from the allocation's start.
    scattered: Vec<Row<u32>>,
    /// The memory that has been counted for it.
    bytes: usize,
}

/// What all cores share for one allocation.
struct Logs {
    start: u64,
    of_cores: Mutex<Vec<Arc<Mutex<Log>>>>,
    /// It is set before the replay, and read under the lock of a log, so no read gets in behind that.
    is_closed: AtomicBool,
    replay: Once,
}

/// The logs of a launch.
pub(super) struct Deferred {
    format: Format,
    by_allocation: Mutex<FxHashMap<u64, Arc<Logs>>>,
    /// The memory that they may still take.
    room: AtomicUsize,
}

/// The allocations that one core has used.
#[derive(Default)]
pub(crate) struct CoreLogs(Vec<CoreLog>);

pub(super) struct CoreLog {
    pub(super) addresses: Range<u64>,
    all: Arc<Logs>,
    own: Arc<Mutex<Log>>,
}

impl Deferred {
    pub(super) fn new(format: Format, room: usize) -> Self {
        Self { format, by_allocation: Mutex::default(), room: room.into() }
    }

    /// A core's log for the allocation that holds an address, which `find` gives. If that allocation has
    /// no logs, the error is its addresses.
    #[inline(always)]
    pub(super) fn log<'c, 'e>(
        &self,
        CoreLogs(known): &'c mut CoreLogs,
        address: u64,
        find: impl FnOnce() -> Option<&'e Extent>,
    ) -> Result<&'c CoreLog, Range<u64>> {
        if let Some(index) = known.iter().position(|it| it.addresses.contains(&address)) {
            return Ok(&known[index]);
        }
        let Extent { start, size, usage, .. } = find().ok_or(address..address + 1)?;
        let addresses = *start as u64..(start + size) as u64;
        // A kernel may free what it has allocated, and get the same addresses again.
        if *usage == Usage::Heap || !LOGGED_SIZES.contains(size) {
            return Err(addresses);
        }
        known.drain(..(known.len() + 1).saturating_sub(MOST_LOGS));
        known.push(self.open(addresses));
        Ok(&known[known.len() - 1])
    }

    #[cold]
    fn open(&self, addresses: Range<u64>) -> CoreLog {
        let new = || {
            let (of_cores, is_closed) = Default::default();
            Arc::new(Logs { start: addresses.start, of_cores, is_closed, replay: Once::new() })
        };
        let all = lock(&self.by_allocation).entry(addresses.start).or_insert_with(new).clone();
        let own = Arc::default();
        if !all.replay.is_completed() {
            lock(&all.of_cores).push(Arc::clone(&own));
        }
        CoreLog { addresses, all, own }
    }
}

impl CoreLog {
    /// Logs the reads of some lanes, which must lie in its allocation. Says whether it could.
    #[inline(always)]
    pub(super) fn add(
        &self,
        deferred: &Deferred,
        (record, is_lockstep, knowledge): (Record, bool, &Knowledge),
        &Observed { addresses, size, is_whole_row, .. }: &Observed<'_>,
        lanes: Mask,
    ) -> bool {
        if self.all.is_closed.load(Relaxed) {
            return false;
        }
        let mut log = lock(&self.own);
        let (low, next) = (first_lane(lanes), first_lane(lanes & (lanes - 1)));
        let step = addresses.0[next].wrapping_sub(addresses.0[low]) as i32;
        let step = if next == low + 1 { step } else { 0 };
        let at =
            |first: u64, lane: usize| first.wrapping_add((lane as i64 * i64::from(step)) as u64);
        let first = addresses.0[low].wrapping_sub(at(0, low));
        if self.all.is_closed.load(Relaxed) || !log.has_room(deferred) {
            return false;
        }
        let stride = if is_whole_row && step as u64 == size
            || lanes & !lanes_where(|lane| addresses.0[lane] == at(first, lane)) == 0
        {
            Ok(step)
        } else {
            log.scattered.push(Row::from_fn(|lane| {
                addresses.0[lane].wrapping_sub(self.addresses.start) as u32
            }));
            Err(log.scattered.len() as u32 - 1)
        };
        let has_learnt = log.knowledge.push_if_new(knowledge, deferred.format);
        log.reads.push(Read {
            record,
            first,
            lanes,
            stride,
            size: size as u8,
            is_lockstep,
            has_learnt,
        });
        true
    }

    /// Makes sure that the shadow has all the allocation's reads, and will get the later ones.
    #[inline(always)]
    pub(super) fn close(&self, deferred: &Deferred, shadow: &Shadow) {
        self.all.replay.call_once(|| {
            self.all.is_closed.store(true, Relaxed);
            for log in std::mem::take(&mut *lock(&self.all.of_cores)) {
                let log = std::mem::take(&mut *lock(&log));
                deferred.room.fetch_add(log.bytes, Relaxed);
                log.replay(self.all.start, shadow, deferred.format);
            }
        });
    }
}

impl Log {
    /// Counts its memory in large steps, since all cores share the count.
    #[inline(always)]
    fn has_room(&mut self, deferred: &Deferred) -> bool {
        const STEP: usize = 16 << 10;
        let used =
            size_of_val(&*self.reads) + self.knowledge.bytes() + size_of_val(&*self.scattered);
        let take = |room: usize| room.checked_sub(STEP);
        if used >= self.bytes && deferred.room.fetch_update(Relaxed, Relaxed, take).is_ok() {
            self.bytes += STEP;
        }
        used < self.bytes
    }

    #[cold]
    fn replay(&self, start: u64, shadow: &Shadow, format: Format) {
        let (mut all_knowledge, mut knowledge) = (self.knowledge.iter(format), None);
        for &Read { record, first, lanes, stride, size, is_lockstep, has_learnt } in &self.reads {
            knowledge = if has_learnt { all_knowledge.next() } else { knowledge };
            for lane in lanes_of(lanes) {
                let address = match stride {
                    Ok(step) => first.wrapping_add((lane as i64 * i64::from(step)) as u64),
                    Err(index) => start + u64::from(self.scattered[index as usize].0[lane]),
                };
                let record = record.in_lane(lane);
                let has_seen = |earlier| {
                    knowledge
                        .as_ref()
                        .is_some_and(|it| it.has_seen(format, earlier, record, is_lockstep))
                };
                shadow.with_page(address / PAGE, |page| {
                    page.refine(size.into());
                    page.add(address % PAGE, size.into(), record, format, has_seen);
                });
            }
        }
    }
}
