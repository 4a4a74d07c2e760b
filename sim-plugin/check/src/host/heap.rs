//! The extent of each object on the host's heap.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::lock;

/// glibc gives each thread's arena regions of this size, so threads seldom share a shard.
const REGION: usize = 64 << 20;
const SHARDS: usize = 64;

/// The length of each object by its start. The last shard has those that span regions.
static OBJECTS: [Mutex<BTreeMap<usize, usize>>; SHARDS + 1] =
    [const { Mutex::new(BTreeMap::new()) }; _];

fn shards(address: usize) -> [&'static Mutex<BTreeMap<usize, usize>>; 2] {
    [&OBJECTS[address / REGION % SHARDS], &OBJECTS[SHARDS]]
}

/// Whether no thread is in the middle of a change. Never waits.
pub fn is_at_rest() -> bool {
    OBJECTS.iter().all(|shard| shard.try_lock().is_ok())
}

pub fn add(start: usize, len: usize) {
    let spans_regions = start / REGION != (start + len) / REGION;
    lock(shards(start)[usize::from(spans_regions)]).insert(start, len);
}

pub fn remove(start: usize) -> Option<Range<usize>> {
    shards(start)
        .into_iter()
        .find_map(|shard| lock(shard).remove(&start))
        .map(|len| start..start + len)
}

pub fn object_at(address: usize) -> Option<Range<usize>> {
    shards(address).into_iter().find_map(|shard| {
        let (&start, &len) = lock(shard).range(..=address).next_back()?;
        (address - start < len).then_some(start..start + len)
    })
}
