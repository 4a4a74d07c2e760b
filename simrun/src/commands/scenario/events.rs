//! Expected events beside those of a run.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::Result;
use simrun_events::{DeviceEvent, Directive, Event, VariableName, Work};
use simrun_plugin_api::Route;
use simrun_scenario::config::Subject;
use simrun_scenario::{EventKind, Expect, Pattern};

use crate::observed::Observed;

/// How many of a run's events a report lists.
const SHOWN: usize = 12;

const NO_NAMES: &str = "the program has no names of variables: compile it with -g";

pub struct Check {
    pub expected: String,
    /// What happened instead, if the expectation does not hold.
    pub actual: Option<String>,
}

/// An event, in a scenario's terms.
struct Seen<'a> {
    time: u64,
    kind: EventKind,
    /// The position of its device's table, which an eager start can part from its number.
    device: Option<u32>,
    /// What it is about, but for its variable.
    subject: Subject<'a>,
    variable: Cow<'a, str>,
}

pub fn checks(expect: &Expect, observed: &Observed) -> Result<Vec<Check>> {
    if expect.events.is_empty() && expect.order.is_empty() {
        return Ok(Vec::new());
    }
    let (mut seen, mut has_names) = (Vec::new(), true);
    for records in observed.processes() {
        let mut positions = HashMap::new();
        for record in records {
            let record = record?;
            match &record.event {
                Event::Device(device, DeviceEvent::Numbered(name)) => {
                    positions.insert(*device, name.index);
                }
                Event::Device(_, DeviceEvent::Began(_, site, _)) => {
                    has_names &= site.place().is_some()
                }
                _ => {}
            }
            seen.extend(Seen::of(record.time, record.event, &positions));
        }
    }
    seen.sort_by_key(|event| event.time);

    let counted = expect.events.iter().map(|(pattern, times)| {
        let matching: Vec<_> = seen.iter().filter(|event| event.is(pattern)).collect();
        let actual = match matching.len() {
            // Otherwise "no copy of x" would hold whatever the program did.
            0 if pattern.filter.variable.is_some() && !has_names => Some(NO_NAMES.into()),
            count if times.contains(&(count as u64)) => None,
            0 => Some(format!("never{}", list(&seen, std::slice::from_ref(pattern)))),
            count => Some(format!("{}{}", how_often(count as u64), list_all(matching))),
        };
        Check { expected: format!("{pattern}: {}", describe_times(times)), actual }
    });
    Ok(counted.chain(check_order(&expect.order, &seen)).collect())
}

fn check_order(order: &[Pattern], seen: &[Seen<'_>]) -> Option<Check> {
    let names: Vec<_> = order.iter().map(Pattern::to_string).collect();
    let mut rest = seen.iter();
    let missing = order.iter().position(|pattern| !rest.any(|event| event.is(pattern)));
    let actual = missing.map(|at| {
        let after = at.checked_sub(1).map(|before| format!(" after {}", names[before]));
        format!("no {}{}{}", names[at], after.unwrap_or_default(), list(seen, order))
    });
    (!order.is_empty()).then(|| Check { expected: names.join(", then "), actual })
}

/// The run's events of the patterns' kinds.
fn list(seen: &[Seen<'_>], patterns: &[Pattern]) -> String {
    let is_akin = |event: &&Seen<'_>| patterns.iter().any(|it| it.kind.includes(event.kind));
    list_all(seen.iter().filter(is_akin).collect())
}

fn list_all(events: Vec<&Seen<'_>>) -> String {
    let mut lines: Vec<_> = events.iter().take(SHOWN).map(|event| event.describe()).collect();
    lines.extend((events.len() > SHOWN).then(|| format!("and {} more", events.len() - SHOWN)));
    let lines: String = lines.iter().map(|line| format!("\n             {line}")).collect();
    if lines.is_empty() { lines } else { format!("; the run had:{lines}") }
}

fn how_often(count: u64) -> String {
    match count {
        0 => "never".into(),
        1 => "once".into(),
        _ => format!("{count} times"),
    }
}

fn describe_times(times: &RangeInclusive<u64>) -> String {
    match times.clone().into_inner() {
        (min, max) if min == max => how_often(min),
        (0, u64::MAX) => "any number of times".into(),
        (min, u64::MAX) => format!("at least {}", how_often(min)),
        (0, max) => format!("at most {}", how_often(max)),
        (min, max) => format!("{min} to {max} times"),
    }
}

impl<'a> Seen<'a> {
    fn of(time: u64, event: Event<'a>, positions: &HashMap<u32, u32>) -> Option<Self> {
        let of_image = |kind, image| Self::new(kind, Subject { image, ..Subject::default() });
        let seen = match event {
            Event::Registered { origin, .. } => of_image(EventKind::Register, origin),
            Event::Unregistered { origin } => of_image(EventKind::Unregister, origin),
            Event::Device(_, DeviceEvent::Finished(Work::Start(name))) => {
                Self { device: Some(name.index), ..Self::new(EventKind::Init, Subject::default()) }
            }
            Event::Device(number, event) => {
                Self { device: positions.get(&number).copied(), ..Self::on_device(event)? }
            }
            _ => return None,
        };
        Some(Self { time, ..seen })
    }

    fn new(kind: EventKind, subject: Subject<'a>) -> Self {
        Self { time: 0, kind, device: None, subject, variable: "".into() }
    }

    fn on_device(event: DeviceEvent<'a>) -> Option<Self> {
        use DeviceEvent::*;
        use EventKind::*;
        let (none, unnamed) = (Subject::default(), VariableName::default());
        let data = |kind, name: VariableName<'a>, len: usize| Self {
            variable: name.expression().unwrap_or_default(),
            ..Self::new(kind, Subject { size: len as u64, ..none })
        };
        Some(match event {
            Finished(Work::Load { origin, .. }) => {
                Self::new(Load, Subject { image: origin, ..none })
            }
            Unloaded(image) => Self::new(Unload, Subject { image, ..none }),
            Began(Directive::Target, ..) => Self::new(Target, none),
            Began(Directive::EnterData, ..) => Self::new(EnterData, none),
            Began(Directive::ExitData, ..) => Self::new(ExitData, none),
            Began(Directive::Update, ..) => Self::new(Update, none),
            Mapped(mapping) => data(Map, mapping.name, mapping.len),
            Unmapped(mapping) => data(Unmap, mapping.name, mapping.len),
            Finished(Work::Allocate { len, .. }) => data(Alloc, unnamed, len),
            Finished(Work::Free(_)) => Self::new(Free, none),
            Finished(Work::Copy(route, rows, name)) => {
                let kind = match route {
                    Route::ToDevice { .. } => ToDevice,
                    Route::FromDevice { .. } => FromDevice,
                    Route::OnDevice { .. } | Route::ToPeer { .. } => DeviceToDevice,
                };
                data(kind, name, rows.bytes())
            }
            Finished(Work::Fill { len, .. }) => data(Fill, unnamed, len),
            Starting(Work::Kernel(kernel, _)) => Self::new(Launch, Subject { kernel, ..none }),
            _ => return None,
        })
    }

    fn subject(&self) -> Subject<'_> {
        Subject { variable: &self.variable, ..self.subject }
    }

    fn is(&self, pattern: &Pattern) -> bool {
        pattern.kind.includes(self.kind)
            && pattern.device.is_none_or(|device| Some(device) == self.device)
            && pattern.filter.admits(&self.subject())
    }

    fn describe(&self) -> String {
        let (Self { kind, device, .. }, subject) = (self, self.subject());
        let filter = simrun_scenario::config::Filter {
            min_size: Some(subject.size).filter(|size| *size > 0),
            variable: Some(subject.name().to_owned()).filter(|name| !name.is_empty()),
            ..Default::default()
        };
        Pattern { kind: *kind, device: *device, filter }.to_string()
    }
}
