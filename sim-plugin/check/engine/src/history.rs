//! The access history, in which races are found.
//!
//! A *segment* is all that one construct accessed, or all that a host task accessed between two points
//! of synchronisation. Two segments race if they access the same bytes, one of them writes, and neither
//! happens before the other. Each new segment is compared with the earlier ones that its vector clock
//! does not cover, so the outcome does not depend on which came first in this run.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use simrun_events::findings::{SourcePlace, Variable};

use crate::clock::{Epoch, VectorClock};
use crate::runs::Run;

/// The most segments and runs that are kept, for the host and for constructs each.
const KEPT_SEGMENTS: usize = 1024;
const KEPT_RUNS: usize = 1 << 18;
/// The most freed ranges that are kept.
const KEPT_FREES: usize = 1 << 16;
/// Scattered accesses make long runs whose extents all overlap, and comparing them takes quadratic
/// time. After this many comparisons for one segment, a run is compared only with its nearest ones.
const FULL_COMPARISONS: usize = 1 << 20;
const NEAREST_RUNS: usize = 64;

/// Who made the accesses of a segment.
#[derive(Clone)]
pub enum Actor {
    Host,
    /// A construct or a device memory routine.
    Construct {
        device: u32,
        site: Option<SourcePlace>,
        is_nowait: bool,
    },
}

impl Actor {
    pub fn site(&self) -> Option<&SourcePlace> {
        match self {
            Self::Construct { site, .. } => site.as_ref(),
            Self::Host => None,
        }
    }

    pub fn device(&self) -> Option<u32> {
        match self {
            Self::Construct { device, .. } => Some(*device),
            Self::Host => None,
        }
    }

    pub fn is_nowait(&self) -> bool {
        matches!(self, Self::Construct { is_nowait: true, .. })
    }
}

/// What an access was for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Host,
    Kernel,
    /// A copy that comes with making or ending a mapping. The runtime orders those of one device.
    Mapping,
    /// A copy that the program asked for.
    Copy,
    /// The copy back at the end of a data region. A kernel that started inside must happen before it.
    RegionEnd,
}

/// A run of accesses, with what a finding says about them.
#[derive(Clone)]
pub struct Accesses {
    /// The device whose memory is accessed, or none for the host's.
    pub device: Option<u32>,
    pub run: Run,
    pub role: Role,
    pub variable: Option<Arc<Variable>>,
}

pub struct Segment {
    pub actor: Actor,
    pub accesses: Vec<Accesses>,
    pub epoch: Epoch,
    /// When its nowait task was created.
    pub created: Option<Epoch>,
    /// What happens before it, if it ends a data region.
    pub clock: Option<VectorClock>,
}

impl Segment {
    /// Whether its access can race with an access of `other` to the same byte.
    fn can_race(&self, own: &Accesses, other: &Self, theirs: &Accesses) -> bool {
        match (own.role, theirs.role) {
            (Role::Mapping, Role::Mapping) => self.actor.device() != other.actor.device(),
            (Role::RegionEnd, _) => {
                self.clock.as_ref().zip(other.created).is_some_and(|(clock, it)| clock.covers(it))
            }
            _ => true,
        }
    }

    /// Visits each two runs that share a byte which one of them writes, with that byte. It sweeps over
    /// both lists, which are sorted by their starts, and counts its comparisons in `compared`.
    fn for_each_conflict(
        &self,
        other: &Self,
        compared: &mut usize,
        mut visit: impl FnMut(&Accesses, &Accesses, usize),
    ) {
        let mut lists = [&self.accesses, &other.accesses].map(|list| list.iter().peekable());
        // For each side, the reads and the writes that reach as far as the sweep has come.
        let mut open: [[Vec<&Accesses>; 2]; 2] = Default::default();
        loop {
            let starts =
                lists.each_mut().map(|list| list.peek().map_or(usize::MAX, |it| it.run.start));
            let side = usize::from(starts[1] < starts[0]);
            let Some(next) = lists[side].next() else { return };
            for earlier in &mut open[1 - side][usize::from(!next.run.is_write())..] {
                earlier.retain(|it| it.run.end() > next.run.start);
                let limit = FULL_COMPARISONS.saturating_sub(*compared).max(NEAREST_RUNS);
                *compared += limit.min(earlier.len());
                for earlier in
                    earlier.iter().rev().take(limit).filter(|it| it.device == next.device)
                {
                    let (own, theirs) = if side == 0 { (next, *earlier) } else { (*earlier, next) };
                    own.run.common_byte(&theirs.run).inspect(|byte| visit(own, theirs, *byte));
                }
            }
            open[side][usize::from(next.run.is_write())].push(next);
        }
    }
}

/// The two accesses of a race. The same one comes first whichever ran first: the host's, or else a
/// kernel's, or else one that reads.
pub struct Race(pub [(Actor, Accesses); 2]);

/// What tells races apart: the instruction and the construct of each access, and the variable's name
/// and the place where it was mapped.
type RaceKey = ([(usize, Option<Place>); 2], Option<(Option<String>, Option<Place>)>);
type Place = (String, u32);

impl Race {
    fn new(parties: [(&Segment, &Accesses); 2]) -> Self {
        let mut parties = parties.map(|(segment, it)| (segment.actor.clone(), it.clone()));
        parties.sort_by_key(|(actor, it)| {
            let line = actor.site().map(|site| site.line);
            (it.role != Role::Host, it.role != Role::Kernel, it.run.is_write(), Reverse(line))
        });
        Self(parties)
    }

    pub fn variable(&self) -> Option<&Variable> {
        self.0.iter().find_map(|(_, accesses)| accesses.variable.as_deref())
    }

    fn key(&self) -> RaceKey {
        let place = |site: Option<&SourcePlace>| site.map(|it| (it.file.clone(), it.line));
        let mut parties = self.0.each_ref().map(|(actor, it)| (it.run.caller, place(actor.site())));
        parties.sort_unstable();
        (parties, self.variable().map(|it| (it.name.clone(), place(it.mapped_at.as_ref()))))
    }
}

#[derive(Default)]
struct Segments {
    /// Each segment with its time, the oldest first.
    list: VecDeque<(u64, Segment)>,
    runs: usize,
}

impl Segments {
    fn drop_oldest_while(&mut self, is_too_old: impl Fn(&Self, u64) -> bool) {
        while self.list.front().is_some_and(|(time, _)| is_too_old(self, *time)) {
            self.runs -= self.list.pop_front().map_or(0, |(_, it)| it.accesses.len());
        }
    }
}

/// The segments that later ones may still race with.
#[derive(Default)]
pub struct History {
    /// Counts the segments and the frees.
    time: u64,
    host: Segments,
    constructs: Segments,
    /// Memory that has since become another object's, and the time at which it was freed.
    freed: VecDeque<(u64, Range<usize>)>,
    reported: BTreeSet<RaceKey>,
}

/// Whether an address has been freed since a time.
fn is_freed(freed: &VecDeque<(u64, Range<usize>)>, address: usize, time: u64) -> bool {
    freed.iter().rev().take_while(|(freed, _)| *freed > time).any(|(_, it)| it.contains(&address))
}

impl History {
    /// Adds a segment that happens after all that `clock` covers, and returns its new races.
    pub fn add(&mut self, mut new: Segment, clock: &VectorClock) -> Vec<Race> {
        let is_host = matches!(new.actor, Actor::Host);
        new.accesses.sort_unstable_by_key(|it| it.run.start);
        let hosts = self.host.list.iter().filter(|_| new.actor.is_nowait());
        let constructs =
            self.constructs.list.iter().filter(|(_, it)| !is_host || it.actor.is_nowait());
        let (mut races, mut compared) = (Vec::new(), 0);
        for (time, old) in hosts.chain(constructs).filter(|(_, it)| !clock.covers(it.epoch)) {
            new.for_each_conflict(old, &mut compared, |own, theirs, address| {
                if !(new.can_race(own, old, theirs) && old.can_race(theirs, &new, own)) {
                    return;
                }
                let race = Race::new([(&new, own), (old, theirs)]);
                let key = race.key();
                if !self.reported.contains(&key) && !is_freed(&self.freed, address, *time) {
                    self.reported.insert(key);
                    races.push(race);
                }
            });
        }
        self.time += 1;
        let segments = if is_host { &mut self.host } else { &mut self.constructs };
        segments.runs += new.accesses.len();
        segments.list.push_back((self.time, new));
        segments.drop_oldest_while(|it, _| it.list.len() > KEPT_SEGMENTS || it.runs > KEPT_RUNS);
        races
    }

    /// Notes that the objects in a range are gone, so later accesses there race with no earlier one.
    pub fn forget(&mut self, bytes: Range<usize>) {
        self.time += 1;
        self.freed.push_back((self.time, bytes));
        if self.freed.len() > KEPT_FREES
            && let Some((oldest, _)) = self.freed.pop_front()
        {
            for segments in [&mut self.host, &mut self.constructs] {
                segments.drop_oldest_while(|_, time| time < oldest);
            }
        }
    }

    /// The first copy of some host bytes by each nowait construct that a clock does not cover.
    pub fn concurrent_copies(
        &self,
        bytes: &Range<usize>,
        clock: &VectorClock,
    ) -> Vec<(Actor, Accesses)> {
        let concurrent = self
            .constructs
            .list
            .iter()
            .filter(|(_, it)| it.actor.is_nowait() && !clock.covers(it.epoch));
        let copy = |(time, segment): &(u64, Segment)| {
            let is_of_it = |it: &&Accesses| {
                let byte = it.run.first_in(bytes.clone()).filter(|_| it.device.is_none());
                byte.is_some_and(|byte| !is_freed(&self.freed, byte, *time))
            };
            Some((segment.actor.clone(), segment.accesses.iter().find(is_of_it)?.clone()))
        };
        concurrent.filter_map(copy).collect()
    }

    /// Whether a nowait construct has run that a clock does not cover.
    pub fn has_concurrent_nowait(&self, clock: &VectorClock) -> bool {
        let mut constructs = self.constructs.list.iter().rev();
        constructs.any(|(_, it)| it.actor.is_nowait() && !clock.covers(it.epoch))
    }

    /// Drops all segments. That is right once they happen before everything that is still to come.
    pub fn clear(&mut self) {
        *self = Self { reported: std::mem::take(&mut self.reported), ..Self::default() };
    }
}
