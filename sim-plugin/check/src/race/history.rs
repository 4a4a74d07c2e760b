//! The footprints that later ones may still race with.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use simrun_events::findings::SourcePlace;

use super::{Actor, Role, Touch};
use crate::order::{Clock, Stamp};

/// The most footprints of each sort, touches of each sort, and freed ranges that are kept.
const KEPT_FOOTPRINTS: usize = 1024;
const KEPT_TOUCHES: usize = 1 << 18;
const KEPT_FREES: usize = 1 << 16;

pub struct Footprint {
    pub actor: Actor,
    pub touches: Vec<Touch>,
    pub stamp: Stamp,
    /// When its nowait task was made.
    pub created: Option<Stamp>,
    /// What came before it, if it closes a data region.
    pub clock: Option<Clock>,
}

/// Two parties that meet.
pub struct Race(pub [(Actor, Touch); 2]);

#[derive(Default)]
struct Shelf {
    /// Each with its number among all events, the oldest first.
    footprints: VecDeque<(u64, Footprint)>,
    touches: usize,
}

#[derive(Default)]
pub struct History {
    events: u64,
    host: Shelf,
    constructs: Shelf,
    /// Memory that has since become another object's, and when.
    freed: VecDeque<(u64, Range<usize>)>,
    reported: BTreeSet<[(usize, u32); 2]>,
}

impl Footprint {
    fn is_nowait(&self) -> bool {
        matches!(self.actor, Actor::Construct { is_nowait: true, .. })
    }

    fn site(&self) -> Option<&SourcePlace> {
        match &self.actor {
            Actor::Construct { site, .. } => site.as_ref(),
            Actor::Host => None,
        }
    }

    /// Whether one of its touches can clash with one of `other`, given that they meet.
    fn can_clash(&self, own: &Touch, other: &Self, theirs: &Touch) -> bool {
        let device = |it: &Self| match it.actor {
            Actor::Construct { device, .. } => Some(device),
            Actor::Host => None,
        };
        match (own.role, theirs.role) {
            (Role::Mapping, Role::Mapping) => device(self) != device(other),
            (Role::Closing, _) => {
                self.clock.as_ref().zip(other.created).is_some_and(|(clock, it)| clock.covers(it))
            }
            _ => true,
        }
    }

    /// Shows each pair of touches that meet. Both lists are sorted by their starts.
    fn meetings(&self, other: &Self, mut meet: impl FnMut(&Touch, &Touch, usize)) {
        let mut lists = [&self.touches, &other.touches].map(|list| list.iter().peekable());
        // Of each side, the reads and the writes that reach as far as the sweep has come.
        let mut open: [[Vec<&Touch>; 2]; 2] = Default::default();
        loop {
            let starts =
                lists.each_mut().map(|list| list.peek().map_or(usize::MAX, |it| it.run.start));
            let side = usize::from(starts[1] < starts[0]);
            let Some(touch) = lists[side].next() else { return };
            for earlier in &mut open[1 - side][usize::from(!touch.run.is_write())..] {
                earlier.retain(|it| it.run.end() > touch.run.start);
                // Scattered accesses make long runs that all overlap, and need not all be tried.
                for earlier in earlier.iter().rev().take(64).filter(|it| it.device == touch.device)
                {
                    let (own, theirs) =
                        if side == 0 { (touch, *earlier) } else { (*earlier, touch) };
                    own.run.meets(&theirs.run).inspect(|address| meet(own, theirs, *address));
                }
            }
            open[side][usize::from(touch.run.is_write())].push(touch);
        }
    }
}

impl History {
    /// Adds a footprint that comes after all that `clock` covers, and gives its new races.
    pub fn add(&mut self, mut new: Footprint, clock: &Clock) -> Vec<Race> {
        let is_host = matches!(new.actor, Actor::Host);
        new.touches.sort_unstable_by_key(|touch| touch.run.start);
        let hosts = self.host.footprints.iter().filter(|_| new.is_nowait());
        let constructs =
            self.constructs.footprints.iter().filter(|(_, it)| !is_host || it.is_nowait());
        let mut races = Vec::new();
        for (number, old) in hosts.chain(constructs).filter(|(_, it)| !clock.covers(it.stamp)) {
            new.meetings(old, |own, theirs, address| {
                let mut since = self.freed.iter().rev().take_while(|(freed, _)| freed > number);
                let name = |it: &Footprint, touch: &Touch| {
                    (touch.run.caller, it.site().map_or(0, |it| it.line))
                };
                let mut key = [name(&new, own), name(old, theirs)];
                key.sort_unstable();
                if new.can_clash(own, old, theirs)
                    && old.can_clash(theirs, &new, own)
                    && !self.reported.contains(&key)
                    && !since.any(|(_, bytes)| bytes.contains(&address))
                {
                    self.reported.insert(key);
                    let parties =
                        [(new.actor.clone(), own.clone()), (old.actor.clone(), theirs.clone())];
                    races.push(Race(parties));
                }
            });
        }
        self.events += 1;
        let shelf = if is_host { &mut self.host } else { &mut self.constructs };
        shelf.touches += new.touches.len();
        shelf.footprints.push_back((self.events, new));
        shelf.drop_while(|shelf, _| {
            shelf.footprints.len() > KEPT_FOOTPRINTS || shelf.touches > KEPT_TOUCHES
        });
        races
    }

    /// Notes that what earlier footprints touched in a range is gone.
    pub fn forget(&mut self, bytes: Range<usize>) {
        self.events += 1;
        self.freed.push_back((self.events, bytes));
        if self.freed.len() > KEPT_FREES
            && let Some((oldest, _)) = self.freed.pop_front()
        {
            for shelf in [&mut self.host, &mut self.constructs] {
                shelf.drop_while(|_, number| number < oldest);
            }
        }
    }

    /// Whether a nowait construct has run that a clock does not cover.
    pub fn has_nowait_beside(&self, clock: &Clock) -> bool {
        self.constructs
            .footprints
            .iter()
            .rev()
            .any(|(_, it)| it.is_nowait() && !clock.covers(it.stamp))
    }

    /// Drops all footprints, once all that is to come is ordered after them.
    pub fn clear(&mut self) {
        *self = Self { reported: std::mem::take(&mut self.reported), ..Self::default() };
    }
}

impl Shelf {
    fn drop_while(&mut self, is_too_old: impl Fn(&Self, u64) -> bool) {
        while self.footprints.front().is_some_and(|(number, _)| is_too_old(self, *number)) {
            self.touches -= self.footprints.pop_front().map_or(0, |(_, it)| it.touches.len());
        }
    }
}
