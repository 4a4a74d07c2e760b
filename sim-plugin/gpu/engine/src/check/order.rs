//! Happens-before: which earlier accesses of other threads a thread has seen.
//!
//! Each warp has a time, which goes up when it synchronises, and each access is stamped with it. To
//! have seen a time of a thread is to have seen its accesses before that time. Most ordering comes
//! from barriers, so each warp keeps a plain array with the time that it has seen of each warp in its
//! block. Only locks and flags need a [`Clock`], which can name any thread of the grid.
//!
//! Compilers for GPUs drop many memory orders, so an atomic operation counts as more than its PTX
//! says. [`Site`] has the rules.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::clock::{Clock, Leaf, Path};
use super::shadow::{Format, Record};
use super::sites::Site;
use crate::fault::AccessKind;
use crate::lanes::{LANES, Mask, Row, first_lane, lanes_of};

/// What all lanes of a warp have seen.
#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    /// The time of each warp of their block.
    warps: Leaf,
    clock: Clock,
}

impl Knowledge {
    pub(crate) fn join(&mut self, other: &Self) {
        self.warps.iter_mut().zip(other.warps).for_each(|(own, other)| *own = other.max(*own));
        self.clock.join(&other.clock);
    }

    /// Whether a lane with this knowledge, which makes the access `own`, has seen an earlier one.
    #[inline]
    pub(super) fn has_seen(
        &self,
        format: Format,
        earlier: Record,
        own: Record,
        is_lockstep: bool,
    ) -> bool {
        let warp = format.warp(earlier);
        let is_itself = || {
            warp == format.warp(own)
                && (earlier.lane() == own.lane()
                    || earlier.is_whole()
                    || own.is_whole() && is_lockstep)
        };
        format.block(earlier) == format.block(own)
            && (format.time(earlier) < self.warps[warp] || is_itself())
            || covers(&self.clock, format, earlier)
    }
}

/// A list of [`Knowledge`], with the times of only as many warps as a block has.
#[derive(Default)]
pub(super) struct KnowledgeList {
    times: Vec<u32>,
    clocks: Vec<Clock>,
}

impl KnowledgeList {
    /// Adds an entry, unless the last is the same. Says whether it did.
    #[inline(always)]
    pub(super) fn push_if_new(&mut self, new: &Knowledge, format: Format) -> bool {
        let times = &new.warps[..format.warps() as usize];
        let is_new = !(self.clocks.last().is_some_and(|it| it.is_same(&new.clock))
            && self.times.ends_with(times));
        if is_new {
            self.times.extend(times);
            self.clocks.push(new.clock.clone());
        }
        is_new
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.times) + size_of_val(&*self.clocks)
    }

    pub(super) fn iter(&self, format: Format) -> impl Iterator<Item = Knowledge> {
        self.times.chunks(format.warps() as usize).zip(&self.clocks).map(|(times, clock)| {
            Knowledge {
                warps: std::array::from_fn(|warp| times.get(warp).copied().unwrap_or(0)),
                clock: clock.clone(),
            }
        })
    }
}

#[inline]
fn covers(clock: &Clock, format: Format, access: Record) -> bool {
    !clock.is_zero() && {
        let warp = format.warp(access);
        let Times { of_warps, of_lanes } = Times::place(format, format.block(access), warp);
        format.time(access) < clock.get(of_warps, warp).max(clock.get(of_lanes, access.lane()))
    }
}

/// Where a clock has the times of one warp. Each block has a leaf for its warps as wholes, and after
/// that one for the lanes of each warp.
#[derive(Clone, Copy)]
pub(crate) struct Times {
    of_warps: Path,
    of_lanes: Path,
}

impl Times {
    pub(crate) fn place(format: Format, block: u64, warp: usize) -> Self {
        let (blocks, leaves) = (format.blocks(), format.warps() + 1);
        let path = |leaf: u64| Path::to(block % blocks * leaves + leaf, blocks * leaves);
        Self { of_warps: path(0), of_lanes: path(warp as u64 + 1) }
    }
}

/// What one warp has seen, and what it is about to pass on.
#[derive(Default)]
pub(crate) struct WarpOrder {
    index: usize,
    now: u32,
    /// Whether an access has been stamped with `now`. If not, the time need not go up.
    has_stamped: bool,
    common: Knowledge,
    /// What each lane has seen besides, and the lanes for which that is anything.
    own: [Clock; LANES],
    with_own: Mask,
    /// What each lane has read from relaxed atomics, and will have seen after a fence.
    pending: [Clock; LANES],
    /// The time of each lane's last fence, and the lanes that have had one.
    fenced_at: Leaf,
    fenced: Mask,
    /// Whether a fence of GCC's runtime is waiting for the atomic operation that it belongs to.
    is_fenced_once: bool,
    /// The lanes that release with the atomic write that is under way.
    pub(super) releasing: Mask,
    /// The count of loop iterations at its last access, and the addresses of its last few loads.
    iterations: u32,
    loads: [u64; 8],
    last_load: usize,
}

impl WarpOrder {
    pub(crate) fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub(super) fn now(&self) -> u32 {
        self.now
    }

    /// Moves the time past all the warp's accesses so far, and returns it.
    fn tick(&mut self) -> u32 {
        self.now = self.now.saturating_add(std::mem::take(&mut self.has_stamped).into());
        self.now
    }

    /// Whether some lanes have seen what others have not.
    pub(super) fn lanes_differ(&self) -> bool {
        self.with_own != 0
    }

    /// Whether it has seen anything through a lock or a flag.
    pub(super) fn has_clocks(&self) -> bool {
        self.lanes_differ() || !self.common.clock.is_zero()
    }

    /// Prepares for an access, of which one lane's address is given.
    pub(super) fn note_access(&mut self, site: &Site, address: u64, iterations: u32) {
        // GCC relies on lockstep for `safelen`, where a lane uses the results of earlier iterations.
        if site.is_lockstep && std::mem::replace(&mut self.iterations, iterations) != iterations {
            self.common.warps[self.index] = self.tick();
        }
        self.has_stamped = true;
        if site.kind == AccessKind::Read {
            self.last_load = (self.last_load + 1) % self.loads.len();
            self.loads[self.last_load] = address;
        } else if let Some(load) = self.loads.iter_mut().find(|load| **load == address) {
            *load = 0;
            site.note_update();
        }
    }

    /// Whether the lane that makes one access has seen an earlier one.
    #[inline]
    pub(super) fn has_seen(
        &self,
        format: Format,
        earlier: Record,
        own: Record,
        is_lockstep: bool,
    ) -> bool {
        self.common.has_seen(format, earlier, own, is_lockstep)
            || covers(&self.own[own.lane()], format, earlier)
    }

    /// What all its lanes have seen.
    pub(super) fn common(&self) -> &Knowledge {
        &self.common
    }

    /// All that any of its lanes has seen or done, for a barrier to pass on. The lanes then share it.
    pub(crate) fn gather(&mut self) -> &Knowledge {
        self.common.warps[self.index] = self.tick();
        for lane in lanes_of(std::mem::take(&mut self.with_own)) {
            self.common.clock.join(&std::mem::take(&mut self.own[lane]));
        }
        &self.common
    }

    pub(crate) fn learn(&mut self, knowledge: &Knowledge) {
        self.common.join(knowledge);
    }

    /// Some lanes have met at a barrier of the warp, without the others.
    pub(crate) fn meet_in_part(&mut self, format: Format, block: u64, lanes: Mask) {
        let (now, place) = (self.tick(), Times::place(format, block, self.index));
        let mut joint = Clock::with(place.of_lanes, times(lanes, |_| now));
        lanes_of(lanes & self.with_own).for_each(|lane| joint.join(&self.own[lane]));
        self.acquire(&joint, lanes, true);
    }

    pub(crate) fn fence(&mut self, lanes: Mask, is_once: bool) {
        let now = self.tick();
        for lane in lanes_of(lanes) {
            let pending = std::mem::take(&mut self.pending[lane]);
            self.acquire(&pending, 1 << lane, true);
            if !is_once {
                self.fenced_at[lane] = now;
            }
        }
        if is_once { self.is_fenced_once = true } else { self.fenced |= lanes }
    }

    /// Some lanes have read an atomic to which a clock was released.
    pub(super) fn acquire(&mut self, clock: &Clock, lanes: Mask, is_at_once: bool) {
        if clock.is_zero() {
            return;
        }
        if is_at_once && lanes == Mask::MAX {
            return self.common.clock.join(clock);
        }
        let clocks = if is_at_once { &mut self.own } else { &mut self.pending };
        // Neighbouring lanes mostly start from the same clock.
        let mut last = (Clock::default(), clock.clone());
        for lane in lanes_of(lanes) {
            if !clocks[lane].is_same(&last.0) {
                last = (clocks[lane].clone(), clocks[lane].clone());
                last.1.join(clock);
            }
            clocks[lane] = last.1.clone();
        }
        self.with_own |= if is_at_once { lanes } else { 0 };
    }

    /// What an atomic write releases, and to which addresses. Of the `active` lanes, some release
    /// `outright`, and others only what they did before their last fence.
    pub(super) fn release(
        &mut self,
        place: Times,
        site: &Site,
        addresses: &Row<u64>,
        active: Mask,
        mut outright: Mask,
    ) -> SmallVec<[(u64, Clock); 1]> {
        if std::mem::take(&mut self.is_fenced_once) {
            outright = active;
        }
        let (mut lanes, mut released) = (active & (outright | self.fenced), SmallVec::new());
        self.releasing = lanes;
        if lanes == 0 {
            return released;
        }
        let (now, mut common) = (self.tick(), Clock::with(place.of_warps, self.common.warps));
        common.join(&self.common.clock);
        while lanes != 0 {
            let address = addresses.0[first_lane(lanes)];
            let alike = lanes_of(lanes)
                .filter(|lane| addresses.0[*lane] == address)
                .fold(0, |all, lane| all | 1 << lane);
            lanes &= !alike;
            // One lane of a GCC thread makes its atomic operations, on behalf of all.
            let (members, outright) = match site.is_lockstep {
                true => (Mask::MAX, if outright & alike != 0 { Mask::MAX } else { 0 }),
                false => (alike, outright),
            };
            let time =
                |lane: usize| if outright & 1 << lane != 0 { now } else { self.fenced_at[lane] };
            let mut clock = Clock::with(place.of_lanes, times(members, time));
            clock.join(&common);
            lanes_of(members & self.with_own).for_each(|lane| clock.join(&self.own[lane]));
            released.push((address, clock));
        }
        released
    }
}

fn times(lanes: Mask, time: impl Fn(usize) -> u32) -> Leaf {
    std::array::from_fn(|lane| if lanes & 1 << lane != 0 { time(lane) } else { 0 })
}

/// The locks and flags that have been released to, each with the join of what was released.
#[derive(Default)]
pub(super) struct SyncObjects {
    clocks: FxHashMap<u64, Clock>,
    /// All further objects share this one. That can only hide races, and it bounds the memory.
    rest: Clock,
}

impl SyncObjects {
    const MOST: usize = 1 << 12;

    pub(super) fn release(&mut self, address: u64, clock: &Clock) {
        match self.clocks.len() < Self::MOST || self.clocks.contains_key(&address) {
            true => self.clocks.entry(address).or_default().join(clock),
            false => self.rest.join(clock),
        }
    }

    /// What has been released to an address, or `None` if nothing has been to any.
    pub(super) fn acquire(&self, address: u64) -> Option<Clock> {
        (!self.clocks.is_empty()).then(|| self.clocks.get(&address).unwrap_or(&self.rest).clone())
    }
}
