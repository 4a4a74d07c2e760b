//! The rows of a timeline: one for each thread, and enough for each device that nothing overlaps.

use std::collections::BTreeMap;

use super::activity::Kind;
use rustc_hash::FxHashMap;

use super::process::{Outcome, Process, Span};

pub(crate) struct Track<'p, 'a> {
    pub(crate) title: String,
    /// In order of time.
    pub(crate) spans: Vec<&'p Span<'a>>,
}

impl<'a> Process<'a> {
    /// A thread shows what it called, and a device what that made it do.
    pub(crate) fn tracks(&self) -> Vec<Track<'_, 'a>> {
        let mut threads = BTreeMap::<u32, Vec<&Span<'a>>>::new();
        let mut devices = BTreeMap::<u32, Vec<Vec<&Span<'a>>>>::new();
        for span in &self.spans {
            if span.construct.is_none() {
                threads.entry(span.thread).or_default().push(span);
            }
            if !span.kind.is_construct() {
                let lanes = devices.entry(span.device).or_default();
                let is_free = |lane: &&mut Vec<&Span<'_>>| lane[lane.len() - 1].end <= span.start;
                match lanes.iter_mut().find(is_free) {
                    Some(lane) => lane.push(span),
                    None => lanes.push(vec![span]),
                }
            }
        }
        let mut tracks: Vec<_> = (threads.into_iter())
            .map(|(thread, spans)| Track { title: self.thread_title(thread), spans })
            .collect();
        for (device, lanes) in devices {
            tracks.extend(lanes.into_iter().enumerate().map(|(lane, spans)| match lane {
                0 => Track { title: self.device_title(device), spans },
                _ => Track { title: format!("device {device}, lane {}", lane + 1), spans },
            }));
        }
        tracks
    }

    /// For each device, the times at which its allocated bytes changed, with their new number.
    pub(crate) fn memory(&self) -> BTreeMap<u32, Vec<(u64, u64)>> {
        // An address can be handed out again before the free that gave it back has returned.
        let mut changes: Vec<_> = (self.spans.iter())
            .filter_map(|span| match (span.kind, span.outcome) {
                (Kind::Allocate, Outcome::Done) if !span.is_exposed => Some((span.end, span)),
                (Kind::Free, Outcome::Done) => Some((span.start, span)),
                _ => None,
            })
            .collect();
        changes.sort_by_key(|(time, _)| *time);

        let mut sizes = FxHashMap::default();
        let mut levels = BTreeMap::<u32, Vec<(u64, u64)>>::new();
        for (time, span) in changes {
            let key = (span.device, span.address);
            let freed = match span.kind {
                Kind::Allocate => sizes.insert(key, span.bytes),
                _ => sizes.remove(&key),
            };
            let levels = levels.entry(span.device).or_default();
            let before = levels.last().map_or(0, |(_, bytes)| *bytes);
            levels.push((time, before + span.bytes - freed.unwrap_or(0)));
        }
        levels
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
