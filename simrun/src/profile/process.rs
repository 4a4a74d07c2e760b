//! One process's timeline, with each beginning joined to its end.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Deref;

use rustc_hash::FxHashMap;
use simrun_events::{
    DeviceEvent, DeviceName, Event, EventFile, Header, ReadError, Record, UNNUMBERED, Work,
};
use simrun_image::{KernelName, fortran_name};

use super::activity::{Activity, Kind};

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
    /// The index of the construct that this work is for.
    pub construct: Option<usize>,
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
    header: &'a Header,
    /// The readable form of each site and list item, by the compiler's text for it.
    names: FxHashMap<&'a [u8], &'a str>,
    pub devices: BTreeMap<u32, DeviceName<'a>>,
    /// In the order of their starts.
    pub spans: Vec<Span<'a>>,
}

/// The indices of a thread's spans. Work inside other work is a detail, and gets none.
#[derive(Default)]
struct Thread {
    open: Vec<Option<usize>>,
    last_ended: Option<usize>,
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
        all.retain(|process| !process.spans.is_empty());
        all.sort_by_key(|process| process.header.rank);
        Ok(all)
    }

    fn read(file: &'a EventFile, origin: u64, end: u64) -> Result<Self, ReadError> {
        let mut process = Self {
            header: &file.header,
            names: FxHashMap::default(),
            devices: BTreeMap::new(),
            spans: vec![],
        };
        let (mut threads, mut last) = (FxHashMap::<u32, Thread>::default(), end - origin);
        for record in file.records() {
            let Record { time, thread, event } = record?;
            let time = time.saturating_sub(origin);
            process.add(event, time, thread, threads.entry(thread).or_default());
            last = last.max(time);
        }
        for index in threads.into_values().flat_map(|thread| thread.open).flatten() {
            process.spans[index].end = last;
        }
        Ok(process)
    }

    /// A run repeats few names many times, so each is made once, and lasts until simrun exits.
    fn name(&mut self, text: &'a [u8], make: impl FnOnce() -> Option<String>) -> &'a str {
        self.names.entry(text).or_insert_with(|| make().unwrap_or_default().leak())
    }

    fn add(&mut self, event: Event<'a>, time: u64, id: u32, thread: &mut Thread) {
        let (device, event) = match event {
            Event::Device(device, event) if device != UNNUMBERED => (device, event),
            Event::Digest(digest) => return self.add_digest(digest, time, thread),
            _ => return,
        };
        match event {
            DeviceEvent::Numbered(name) => _ = self.devices.insert(device, name),
            DeviceEvent::Began(directive, site, items) => {
                let site = self.name(site.0, || site.describe());
                self.begin(
                    Activity::of_construct(device, directive, site, &items),
                    time,
                    id,
                    thread,
                );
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

    fn begin(&mut self, activity: Activity<'a>, time: u64, id: u32, thread: &mut Thread) {
        let construct = match thread.open[..] {
            [] => None,
            [Some(outer)]
                if self.spans[outer].kind.is_construct() && !activity.kind.is_construct() =>
            {
                Some(outer)
            }
            _ => return thread.open.push(None),
        };
        // Without debug information, the kernel's name is all that places a region.
        if let (Some(outer), Kind::Kernel) = (construct, activity.kind)
            && self.spans[outer].name.is_empty()
        {
            self.spans[outer].activity.name = activity.name;
        }
        thread.open.push(Some(self.spans.len()));
        self.spans.push(Span {
            activity,
            thread: id,
            start: time,
            end: time,
            hashing: 0,
            outcome: Outcome::Unfinished,
            digest: None,
            construct,
        });
    }

    fn end(&mut self, outcome: Outcome, time: u64, thread: &mut Thread) -> Option<&mut Span<'a>> {
        thread.last_ended = thread.open.pop().flatten();
        let span = &mut self.spans[thread.last_ended?];
        (span.end, span.outcome) = (time.max(span.start), outcome);
        Some(span)
    }

    fn add_digest(&mut self, digest: u64, time: u64, thread: &Thread) {
        let Some(span) = thread.last_ended.map(|index| &mut self.spans[index]) else { return };
        span.digest = Some(digest);
        if let (Some(construct), end) = (span.construct, span.end) {
            self.spans[construct].hashing += time.saturating_sub(end);
        }
    }

    /// The construct that a span is or belongs to, or else the span.
    pub fn owner<'s>(&'s self, span: &'s Span<'a>) -> &'s Span<'a> {
        span.construct.map_or(span, |index| &self.spans[index])
    }

    /// The compiler's text for where a span comes from; [`place`] makes it readable.
    pub fn site(&self, span: &Span<'a>) -> &'a str {
        Some(self.owner(span)).filter(|owner| owner.kind.is_construct()).map_or("", |it| it.name)
    }

    pub fn title(&self) -> String {
        let program = simrun_events::file_name(&self.header.program);
        match self.header.rank {
            Some(rank) => format!("{program}, rank {rank}"),
            None => format!("{program}, process {}", self.header.process),
        }
    }

    pub fn device_title(&self, device: u32) -> String {
        let name = self.devices.get(&device).map(|it| format!(" ({})", it.product));
        format!("device {device}{}", name.unwrap_or_default())
    }

    pub fn thread_title(&self, thread: u32) -> String {
        if thread == self.header.process {
            "main thread".into()
        } else {
            format!("thread {thread}")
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
