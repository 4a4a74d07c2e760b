//! One process's timeline, with each beginning joined to its end.
//!
//! A run may have many millions of spans, so they are never all in memory. Whoever needs them reads the
//! events again, and gets each span as soon as it and all earlier ones have ended.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;

use rustc_hash::FxHashMap;
use simrun_events::{
    DeviceEvent, DeviceName, Event, EventFile, ReadError, Record, UNNUMBERED, Work,
};
use simrun_image::{KernelName, fortran_name};

use super::activity::{Activity, Kind};

/// The most spans that are held back behind a routine's copy, whose digest may never come.
const WAIT_FOR_DIGEST: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Failed,
    /// The process ended first.
    Unfinished,
}

impl Outcome {
    pub fn remark(self) -> Option<&'static str> {
        match self {
            Self::Done => None,
            Self::Failed => Some("failed"),
            Self::Unfinished => Some("unfinished"),
        }
    }
}

/// An activity from its beginning to its end, in nanoseconds since the run began.
pub struct Span<'a> {
    activity: Activity<'a>,
    pub thread: u32,
    pub start: u64,
    pub end: u64,
    /// The time in a construct that went into digests, and so is not the program's.
    hashing: u64,
    pub outcome: Outcome,
    pub digest: Option<u64>,
    /// Whether it is work for a construct.
    pub is_in_construct: bool,
    /// The kind of the construct that it is or belongs to, or else its own.
    pub owner: Kind,
    /// The compiler's text for where that construct is; [`place`] makes it readable.
    pub site: &'a str,
}

impl<'a> Deref for Span<'a> {
    type Target = Activity<'a>;

    fn deref(&self) -> &Self::Target {
        &self.activity
    }
}

impl Span<'_> {
    /// How long it took, in nanoseconds.
    pub fn time(&self) -> u64 {
        (self.end - self.start).saturating_sub(self.hashing)
    }
}

/// What one process did with its devices.
pub struct Process<'a> {
    file: &'a EventFile,
    /// The number of its records. A process that was left running may add more.
    records: usize,
    /// When the run began on its clock, and how long it lasted.
    origin: u64,
    length: u64,
    pub devices: BTreeMap<u32, DeviceName<'a>>,
}

impl<'a> Process<'a> {
    /// The processes that used a device, by rank. The run lasted from `start` to `end`, on the
    /// clock of [`Record::time`].
    pub fn read_all(
        files: &'a [EventFile],
        [start, end]: [u64; 2],
    ) -> Result<Vec<Self>, ReadError> {
        // A process on another machine has another clock.
        let read = |file: &'a EventFile| match file.header.time {
            time if (start..=end).contains(&time) => Self::read(file, start, end),
            time => Self::read(file, time, time),
        };
        let mut all = files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        all.retain(|process| process.spans().next().is_some());
        all.sort_by_key(|process| process.file.header.rank);
        Ok(all)
    }

    fn read(file: &'a EventFile, origin: u64, mut end: u64) -> Result<Self, ReadError> {
        let (mut records, mut devices) = (0, BTreeMap::new());
        for record in file.records() {
            let Record { time, event, .. } = record?;
            if let Event::Device(device, DeviceEvent::Numbered(name)) = event {
                devices.insert(device, name);
            }
            (records, end) = (records + 1, end.max(time));
        }
        Ok(Self { file, records, origin, length: end - origin, devices })
    }

    /// Its spans, in the order of their starts.
    pub fn spans(&self) -> impl Iterator<Item = Span<'a>> {
        let mut records = self.file.records().take(self.records).flatten();
        let (mut window, mut threads) =
            (Window::default(), FxHashMap::<u32, Thread<'a>>::default());
        std::iter::from_fn(move || {
            while !window.is_first_complete() {
                let Some(Record { time, thread: id, event }) = records.next() else { break };
                let time = time.saturating_sub(self.origin);
                window.add(event, time, id, threads.entry(id).or_default());
            }
            let mut span = window.spans.pop_front()?;
            window.first += 1;
            if span.outcome == Outcome::Unfinished {
                span.end = self.length;
            }
            let owner = &mut threads.entry(span.thread).or_default().owner;
            if !span.is_in_construct {
                *owner = (span.kind, if span.kind.is_construct() { span.name } else { "" });
            }
            (span.owner, span.site) = *owner;
            Some(span)
        })
    }

    pub fn title(&self) -> String {
        let program = simrun_events::file_name(&self.file.header.program);
        match self.file.header.rank {
            Some(rank) => format!("{program}, rank {rank}"),
            None => format!("{program}, process {}", self.file.header.process),
        }
    }

    pub fn device_title(&self, device: u32) -> String {
        let name = self.devices.get(&device).map(|it| format!(" ({})", it.product));
        format!("device {device}{}", name.unwrap_or_default())
    }

    pub fn thread_title(&self, thread: u32) -> String {
        if thread == self.file.header.process {
            "main thread".into()
        } else {
            format!("thread {thread}")
        }
    }
}

#[derive(Default)]
struct Thread<'a> {
    /// The numbers of its spans that have yet to end. Work inside other work is a detail, and gets none.
    open: Vec<Option<usize>>,
    last_ended: Option<usize>,
    /// The owner and site of the last span that it has given out.
    owner: (Kind, &'a str),
}

/// The spans from the oldest that is not complete to the newest.
#[derive(Default)]
struct Window<'a> {
    spans: VecDeque<Span<'a>>,
    /// The number of the first.
    first: usize,
    /// The readable form of each site and list item, by the compiler's text for it.
    names: FxHashMap<&'a [u8], &'a str>,
}

impl<'a> Window<'a> {
    fn is_first_complete(&self) -> bool {
        self.spans.front().is_some_and(|span| {
            // The digest of a construct's copy comes before the end of the construct.
            let may_get_digest = matches!(span.kind, Kind::ToDevice | Kind::FromDevice)
                && !span.is_in_construct
                && span.digest.is_none();
            span.outcome != Outcome::Unfinished
                && (!may_get_digest || self.spans.len() > WAIT_FOR_DIGEST)
        })
    }

    fn span(&mut self, number: Option<usize>) -> Option<&mut Span<'a>> {
        self.spans.get_mut(number?.checked_sub(self.first)?)
    }

    /// A run repeats few names many times, so each is made once, and lasts until simrun exits.
    fn name(&mut self, text: &'a [u8], make: impl FnOnce() -> Option<String>) -> &'a str {
        self.names.entry(text).or_insert_with(|| make().unwrap_or_default().leak())
    }

    fn add(&mut self, event: Event<'a>, time: u64, id: u32, thread: &mut Thread<'a>) {
        let (device, event) = match event {
            Event::Device(device, event) if device != UNNUMBERED => (device, event),
            Event::Digest(digest) => return self.add_digest(digest, time, thread),
            _ => return,
        };
        match event {
            DeviceEvent::Began(directive, site, items) => {
                let site = self.name(site.0, || site.describe());
                let activity = Activity::of_construct(device, directive, site, &items);
                self.begin(activity, time, id, thread);
            }
            DeviceEvent::Starting(work) => {
                let name = work.variable().unwrap_or_default();
                let variable = self.name(name.0, || name.expression().map(Into::into));
                self.begin(Activity::of_work(device, work, variable), time, id, thread);
            }
            DeviceEvent::Finished(Work::Allocate { address, .. }) => {
                if let Some(span) = self.end(Outcome::Done, time, thread) {
                    span.activity.address = address.0 as u64;
                }
            }
            DeviceEvent::Ended(_) | DeviceEvent::Finished(_) => {
                _ = self.end(Outcome::Done, time, thread)
            }
            DeviceEvent::Failed(_) => _ = self.end(Outcome::Failed, time, thread),
            _ => {}
        }
    }

    fn begin(&mut self, activity: Activity<'a>, time: u64, id: u32, thread: &mut Thread<'a>) {
        if let Some(&innermost) = thread.open.last() {
            let is_owner =
                |it: &&mut Span<'_>| it.kind.is_construct() && !activity.kind.is_construct();
            let Some(owner) = self.span(innermost).filter(is_owner) else {
                return thread.open.push(None);
            };
            // Without debug information, the kernel's name is all that places a region.
            if activity.kind == Kind::Kernel && owner.name.is_empty() {
                owner.activity.name = activity.name;
            }
        }
        self.spans.push_back(Span {
            activity,
            thread: id,
            start: time,
            end: time,
            hashing: 0,
            outcome: Outcome::Unfinished,
            digest: None,
            is_in_construct: !thread.open.is_empty(),
            owner: activity.kind,
            site: "",
        });
        thread.open.push(Some(self.first + self.spans.len() - 1));
    }

    fn end(
        &mut self,
        outcome: Outcome,
        time: u64,
        thread: &mut Thread<'a>,
    ) -> Option<&mut Span<'a>> {
        thread.last_ended = thread.open.pop().flatten();
        let span = self.span(thread.last_ended)?;
        (span.end, span.outcome) = (time.max(span.start), outcome);
        Some(span)
    }

    fn add_digest(&mut self, digest: u64, time: u64, thread: &Thread<'a>) {
        let Some(span) = self.span(thread.last_ended) else { return };
        span.digest = Some(digest);
        let hashing = time.saturating_sub(span.end);
        if let Some(construct) = self.span(thread.open.first().copied().flatten()) {
            construct.hashing += hashing;
        }
    }
}

/// A site as it is, or the place that a kernel's name gives.
pub fn place(site: &str) -> Cow<'_, str> {
    let of_kernel = |KernelName { function, line, .. }| {
        let function = fortran_name(function).unwrap_or_else(|| function.into());
        format!("line {line} in {function}").into()
    };
    KernelName::parse(site).map_or(site.into(), of_kernel)
}
