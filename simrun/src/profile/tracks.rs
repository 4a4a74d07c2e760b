//! The rows of a timeline: one for each thread, enough for each device that nothing overlaps, and one for
//! each device's memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;

use rustc_hash::FxHashMap;

use super::activity::Kind;
use super::process::{Outcome, Process, Span};

/// They are shown in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Track {
    Thread(u32),
    Lane { device: u32, lane: usize },
    Memory { device: u32 },
}

pub(crate) enum Entry<'s, 'a> {
    Span(&'s Span<'a>),
    /// The bytes that are allocated from some time on.
    Level {
        time: u64,
        bytes: u64,
    },
}

impl<'a> Process<'a> {
    /// Gives out the entries of all tracks, those of each in order of time. A thread shows what it called,
    /// and a device what that made it do.
    pub(crate) fn timeline(
        &self,
        mut add: impl FnMut(Track, Entry<'_, 'a>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut lanes_end, mut memory) = (BTreeMap::<u32, Vec<u64>>::new(), Memory::default());
        for span in self.spans() {
            if !span.is_in_construct {
                add(Track::Thread(span.thread), Entry::Span(&span))?;
            }
            if !span.kind.is_construct() {
                let (device, ends) = (span.device, lanes_end.entry(span.device).or_default());
                let lane = ends.iter().position(|end| *end <= span.start).unwrap_or(ends.len());
                ends.resize(ends.len().max(lane + 1), 0);
                ends[lane] = span.end;
                add(Track::Lane { device, lane }, Entry::Span(&span))?;
            }
            memory.give_out(span.start, &mut add)?;
            memory.note(&span);
        }
        memory.give_out(u64::MAX, &mut add)
    }

    pub(crate) fn track_title(&self, track: Track) -> String {
        match track {
            Track::Thread(thread) => self.thread_title(thread),
            Track::Lane { device, lane: 0 } => self.device_title(device),
            Track::Lane { device, lane } => format!("device {device}, lane {}", lane + 1),
            Track::Memory { device } => format!("device {device} memory"),
        }
    }
}

/// An address can be handed out again before the free that gave it back has returned. So an allocation
/// counts from its end, and a free from its start.
#[derive(Default)]
struct Memory {
    /// The time, device, address and new size of the changes that have yet to count, the earliest on top.
    changes: BinaryHeap<Reverse<(u64, u32, u64, u64)>>,
    sizes: FxHashMap<(u32, u64), u64>,
    levels: FxHashMap<u32, u64>,
}

impl Memory {
    fn note(&mut self, span: &Span<'_>) {
        let time = match (span.kind, span.outcome) {
            (Kind::Allocate, Outcome::Done) if !span.is_exposed => span.end,
            (Kind::Free, Outcome::Done) => span.start,
            _ => return,
        };
        self.changes.push(Reverse((time, span.device, span.address, span.bytes)));
    }

    fn give_out<'a>(
        &mut self,
        until: u64,
        add: &mut impl FnMut(Track, Entry<'_, 'a>) -> io::Result<()>,
    ) -> io::Result<()> {
        while let Some(&Reverse((time, device, address, size))) = self.changes.peek()
            && time <= until
        {
            self.changes.pop();
            let freed = match size {
                0 => self.sizes.remove(&(device, address)),
                _ => self.sizes.insert((device, address), size),
            };
            let level = self.levels.entry(device).or_default();
            *level = *level + size - freed.unwrap_or(0);
            add(Track::Memory { device }, Entry::Level { time, bytes: *level })?;
        }
        Ok(())
    }
}

impl Span<'_> {
    /// What stands in its box, given its construct's place.
    pub(crate) fn label(&self, place: &str) -> String {
        let subject = match self.kind {
            kind if kind.is_construct() || kind == Kind::Kernel => place,
            _ => self.name,
        };
        // Folders only push the line out of sight.
        let subject = match self.kind {
            Kind::Allocate | Kind::ToDevice | Kind::FromDevice => subject,
            _ => without_folders(subject),
        };
        let remark = self.outcome.remark().map(|it| format!(" ({it})")).unwrap_or_default();
        let gap = if subject.is_empty() { "" } else { " " };
        format!("{}{gap}{subject}{remark}", self.kind.name())
    }
}

/// A function's name can have a slash too, as `operator/` has.
fn without_folders(place: &str) -> &str {
    let file = place.rsplit_once(" in ").map_or(place, |(file, _)| file);
    &place[file.rfind('/').map_or(0, |slash| slash + 1)..]
}
