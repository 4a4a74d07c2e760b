//! The ranges of the program's memory that a plugin has page-locked.
//!
//! Both drivers lock a range once for all GPUs, and identify it by its start alone. The program
//! pins memory for each device, and copies may lock it too, so each range counts its users. Memory
//! that somebody else has locked is never recorded: unlocking it would take it from its owner.

use std::collections::BTreeMap;
use std::sync::Mutex;

use simrun_plugin_api::{DeviceAddr, Error, ErrorKind, HostAddr, Result};
use simrun_sys::{PAGE, lock};

/// The driver's calls for page-locking.
pub trait PageLocker {
    /// Makes a range reachable for all GPUs. It does not start where an earlier [`PageLock::New`]
    /// does. Fails with [`already_locked`] if an existing lock is in the way.
    fn lock_pages(&self, at: HostAddr, len: usize) -> Result<PageLock>;

    /// Undoes a [`PageLock::New`].
    fn unlock_pages(&self, at: HostAddr) -> Result<()>;
}

/// How a range came to be reachable, with its address on the GPUs.
pub enum PageLock {
    /// The call has locked it.
    New(DeviceAddr),
    /// It was locked before, by its allocator or by the program's own GPU code.
    Existing(DeviceAddr),
}

/// The error for a range that cannot be locked since it overlaps another lock.
pub fn already_locked(at: HostAddr, len: usize) -> Error {
    let message = format!("some of the {len} bytes at {at} are page-locked already");
    Error::new(ErrorKind::InvalidArgument, message)
}

/// One use of page-locked memory, which lasts until [`PinnedRanges::release`].
#[must_use]
pub struct Pin {
    /// The starts of the ranges that count this use. Somebody else's lock has none.
    ranges: Vec<HostAddr>,
    /// Where GPUs find the address that was asked for.
    pub address: DeviceAddr,
}

struct Range {
    len: usize,
    address: DeviceAddr,
    users: usize,
}

/// The ranges that one plugin has locked, for all of its GPUs.
#[derive(Default)]
pub struct PinnedRanges {
    /// Held during the driver's calls, which can take long for gigabytes. Small copies need only
    /// `by_start`, and so do not wait for them.
    driver_calls: Mutex<()>,
    by_start: Mutex<BTreeMap<HostAddr, Range>>,
}

impl PinnedRanges {
    /// Uses the range that covers these bytes, if there is one.
    pub fn share(&self, at: HostAddr, len: usize) -> Option<Pin> {
        let mut ranges = lock(&self.by_start);
        let (&start, range) = ranges.range_mut(..=at).next_back()?;
        let offset = at - start;
        (offset.checked_add(len)? <= range.len).then(|| {
            range.users += 1;
            Pin { ranges: vec![start], address: range.address + offset }
        })
    }

    /// Uses the range that covers these bytes, or locks them.
    pub fn acquire(&self, driver: &impl PageLocker, at: HostAddr, len: usize) -> Result<Pin> {
        let _driver = lock(&self.driver_calls);
        if let Some(pin) = self.share(at, len) {
            return Ok(pin);
        }
        match self.lock_range(driver, at, len) {
            Err(error) if error.kind == ErrorKind::InvalidArgument => {
                self.lock_beside_neighbours(driver, at, len).ok_or(error)?
            }
            outcome => outcome,
        }
    }

    fn lock_range(&self, driver: &impl PageLocker, at: HostAddr, len: usize) -> Result<Pin> {
        if lock(&self.by_start).contains_key(&at) {
            return Err(already_locked(at, len));
        }
        Ok(match driver.lock_pages(at, len)? {
            PageLock::Existing(address) => Pin { ranges: Vec::new(), address },
            PageLock::New(address) => {
                lock(&self.by_start).insert(at, Range { len, address, users: 1 });
                Pin { ranges: vec![at], address }
            }
        })
    }

    /// A driver may refuse bytes whose first or last page it has locked for another buffer. This locks
    /// only the other pages, and keeps those neighbours locked for as long. It returns `None` if no
    /// neighbour is in the way, or if GPUs would not find all the bytes at the host's addresses.
    fn lock_beside_neighbours(
        &self,
        driver: &impl PageLocker,
        at: HostAddr,
        len: usize,
    ) -> Option<Result<Pin>> {
        let (mut own, mut neighbours) = (at..at + len, Vec::new());
        let pages = pages_of(at, len);
        for (&start, range) in lock(&self.by_start).range(..pages.end) {
            match start + range.len {
                end if end <= pages.start => continue,
                _ if range.address.0 != start.0 => return None,
                end if end <= at => own.start = pages.start + PAGE,
                _ if start >= at + len => own.end = HostAddr(pages.end.0 - PAGE),
                _ => return None,
            }
            neighbours.push(start);
        }
        if neighbours.is_empty() {
            return None;
        }
        let pin = match own.is_empty() {
            true => Ok(Pin { ranges: Vec::new(), address: DeviceAddr::NULL }),
            false => self.lock_range(driver, own.start, own.end - own.start),
        };
        // A neighbour cannot have gone, since its last user needs the lock that the caller holds.
        Some(pin.map(|pin| {
            let mut ranges = lock(&self.by_start);
            neighbours
                .iter()
                .for_each(|start| _ = ranges.entry(*start).and_modify(|it| it.users += 1));
            Pin { ranges: [pin.ranges, neighbours].concat(), address: DeviceAddr(at.0) }
        }))
    }

    /// Ends a use, and unlocks each range whose last that was.
    pub fn release(&self, driver: &impl PageLocker, pin: Pin) -> Result<()> {
        pin.ranges.into_iter().map(|start| self.leave(driver, start)).fold(Ok(()), Result::and)
    }

    fn leave(&self, driver: &impl PageLocker, start: HostAddr) -> Result<()> {
        // Only the last user needs the driver, so the others do not wait for its lock.
        if leave_to_others(&mut lock(&self.by_start), start) {
            return Ok(());
        }
        let _driver = lock(&self.driver_calls);
        let mut ranges = lock(&self.by_start);
        // Another thread may have begun to share the range meanwhile.
        if leave_to_others(&mut ranges, start) {
            return Ok(());
        }
        ranges.remove(&start);
        drop(ranges);
        driver.unlock_pages(start)
    }

    /// Whether a range has any page of these bytes.
    pub fn overlaps(&self, at: HostAddr, len: usize) -> bool {
        let (pages, ranges) = (pages_of(at, len), lock(&self.by_start));
        ranges.range(..pages.end).any(|(&start, range)| start + range.len > pages.start)
    }

    /// How many of these bytes come before the next start or end of a range.
    pub fn until_edge(&self, at: HostAddr, len: usize) -> usize {
        let mut piece = len;
        for (&start, range) in lock(&self.by_start).range(..at + len).rev() {
            if start <= at {
                let is_inside = at - start < range.len;
                return if is_inside { piece.min(start + range.len - at) } else { piece };
            }
            piece = start - at;
        }
        piece
    }
}

fn pages_of(at: HostAddr, len: usize) -> std::ops::Range<HostAddr> {
    HostAddr(at.0 / PAGE * PAGE)..HostAddr((at.0 + len).next_multiple_of(PAGE))
}

/// Removes one user of a range if it has others, and returns whether it had.
fn leave_to_others(ranges: &mut BTreeMap<HostAddr, Range>, start: HostAddr) -> bool {
    let range = ranges.get_mut(&start).expect("a range is recorded while it has users");
    let has_others = range.users > 1;
    range.users -= usize::from(has_others);
    has_others
}
