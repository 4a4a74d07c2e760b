//! Time and bytes for each construct, and the wasted work, summed over all processes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use simrun_events::DeviceName;
use simrun_scenario::config::{Config, Link};

use simrun_image::{KernelName, fortran_name};

use super::activity::Kind;
use super::process::{Process, Span, place};
use super::waste::{self, Waste};

/// The tables of a profile. It displays as text.
#[derive(Serialize)]
pub struct Profile {
    constructs: Table,
    waste: Table,
}

impl Profile {
    /// Waste among copies is found only if the events include digests. `sim` gives the speed of virtual links.
    pub fn of(processes: &[Process<'_>], sim: &Config) -> Self {
        let (mut sums, mut wasted) = (BTreeMap::<_, Sums>::new(), Wasted::default());
        for process in processes {
            let add = |span: &_| add_to_sums(&mut sums, span);
            waste::find(process.spans().inspect(add), |span, waste, freeing| {
                wasted.add(sim, process.devices.get(&span.device).copied(), span, waste, freeing)
            });
        }
        Self { constructs: constructs(processes, sums), waste: wasted.table() }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.constructs, self.waste)
    }
}

#[derive(Default)]
struct Sums {
    calls: u64,
    time: u64,
    kernels: u64,
    copies: u64,
    to_device: u64,
    from_device: u64,
    allocated: u64,
}

fn origin(kind: Kind, site: &str) -> String {
    match (kind, site) {
        (Kind::Start, _) => "starting devices".into(),
        (Kind::Load, _) => "loading images".into(),
        _ if !kind.is_construct() => format!("routine: {}", kind.name()),
        (_, "") => format!("{} at an unknown line", kind.name()),
        _ => format!("{} at {}", kind.name(), place(site)),
    }
}

fn add_to_sums<'a>(all: &mut BTreeMap<(Kind, &'a str), Sums>, span: &Span<'a>) {
    let sums = all.entry((span.owner, span.site)).or_default();
    if !span.is_in_construct {
        sums.calls += 1;
        sums.time += span.time();
    }
    let bytes = if span.outcome.remark().is_none() { span.bytes } else { 0 };
    match span.kind {
        Kind::Kernel => sums.kernels += span.time(),
        Kind::Allocate => sums.allocated += bytes,
        Kind::ToDevice => sums.to_device += bytes,
        Kind::FromDevice => sums.from_device += bytes,
        _ => {}
    }
    if matches!(span.kind, Kind::ToDevice | Kind::FromDevice | Kind::BetweenDevices) {
        sums.copies += span.time();
    }
}

fn constructs(processes: &[Process<'_>], all: BTreeMap<(Kind, &str), Sums>) -> Table {
    let lacks_lines = (all.keys())
        .any(|(kind, site)| kind.is_construct() && (site.is_empty() || place(site) != *site));
    let is_fortran =
        |site| KernelName::parse(site).and_then(|it| fortran_name(it.function)).is_some();
    let advice = match all.keys().any(|(_, site)| is_fortran(site)) {
        true => "Compile with `simrun fc` for files and variables.",
        false => "Compile with -g for lines and variables.",
    };
    let mut all: Vec<_> = all.into_iter().collect();
    all.sort_by_key(|(_, sums)| Reverse(sums.time));
    let row = |((kind, site), sums): &((Kind, &str), Sums)| {
        let times = [sums.time, sums.kernels, sums.copies].map(time);
        let sizes = [sums.to_device, sums.from_device, sums.allocated].map(size);
        [&[sums.calls.to_string()][..], &times, &sizes, &[origin(*kind, site)]].concat()
    };
    Table {
        title: match (all.iter().map(|(_, sums)| sums.time).sum(), processes) {
            (_, []) => "The program used no device.".into(),
            (total, [only]) => format!("Offloading took {} in {}", time(total), only.title()),
            (total, all) => format!("Offloading took {} in {} processes", time(total), all.len()),
        },
        columns: &[
            "calls",
            "time",
            "kernels",
            "copies",
            "to device",
            "from device",
            "allocated",
            "construct",
        ],
        figures: 7,
        rows: all.iter().map(row).collect(),
        notes: Vec::from_iter(lacks_lines.then(|| advice.into())),
    }
}

impl Waste {
    /// Its name, and what it means and how to be rid of it.
    fn explain(self) -> [&'static str; 2] {
        match self {
            Self::DuplicateTransfer => [
                "duplicate transfer",
                "the same bytes went the same way before; keep them mapped with `target data`",
            ],
            Self::RoundTrip => [
                "round trip",
                "the bytes went back unchanged; map them one way, or keep them on the device",
            ],
            Self::RepeatedAllocation => [
                "repeated allocation",
                "the memory was freed and allocated again; map or allocate it once, further out",
            ],
            Self::UnusedAllocation => {
                ["unused allocation", "no kernel ran while the memory was there; leave it out"]
            }
            Self::UnusedTransfer => [
                "unused transfer",
                "no kernel ran before the bytes were overwritten or freed; map with `alloc`",
            ],
        }
    }
}

#[derive(Default)]
struct Wasted<'a> {
    /// The count, the bytes and the saving, by the owner's kind and site and the span's kind and name.
    all: BTreeMap<(Waste, Kind, &'a str, Kind, &'a str), [u64; 3]>,
    /// What the savings on copies rest on.
    grounds: BTreeSet<&'static str>,
}

impl<'a> Wasted<'a> {
    fn add(
        &mut self,
        sim: &Config,
        device: Option<DeviceName<'_>>,
        span: &Span<'a>,
        waste: Waste,
        freeing: u64,
    ) {
        let saving = if span.kind == Kind::Allocate {
            span.time() + freeing
        } else {
            let (saving, ground) = copy_cost(sim, device, span);
            self.grounds.insert(ground);
            saving
        };
        let key = (waste, span.owner, span.site, span.kind, span.name);
        let [count, bytes, saved] = self.all.entry(key).or_default();
        (*count, *bytes) = (*count + 1, *bytes + span.bytes);
        *saved = saved.saturating_add(saving);
    }

    fn table(self) -> Table {
        let Self { all, grounds } = self;
        let kinds: BTreeSet<_> = all.keys().map(|(waste, ..)| *waste).collect();
        let mut all: Vec<_> = all.into_iter().collect();
        all.sort_by_key(|(_, [.., saving])| Reverse(*saving));
        let total = all.iter().fold(0u64, |total, (_, [.., saving])| total.saturating_add(*saving));
        let rows = all.iter().map(|&((waste, owner, site, kind, name), [count, bytes, saving])| {
            let way = if kind == Kind::Allocate { "" } else { kind.name() };
            let data = format!("{} {way}", if name.is_empty() { "memory" } else { name });
            let [what, data] = [waste.explain()[0], data.trim_end()].map(str::to_owned);
            vec![time(saving), count.to_string(), size(bytes), what, data, origin(owner, site)]
        });
        Table {
            title: match all.len() {
                0 => "No wasted work was found.".into(),
                _ => format!("Wasted work: about {} could be saved", time(total)),
            },
            columns: &["saving", "times", "bytes", "what", "data", "construct"],
            figures: 3,
            rows: rows.collect(),
            notes: (kinds.into_iter().map(|waste| waste.explain().join(": ")))
                .chain(grounds.into_iter().map(|ground| format!("Savings on copies are {ground}.")))
                .collect(),
        }
    }
}

/// A copy's nanoseconds, and what they rest on.
fn copy_cost(sim: &Config, device: Option<DeviceName<'_>>, copy: &Span<'_>) -> (u64, &'static str) {
    let Some(DeviceName { plugin: "sim" | simrun_plugin_api::VIRTUAL_GPU, index, .. }) = device
    else {
        return (copy.time(), "their measured times");
    };
    let link = sim.devices.get(index as usize).map(|device| match copy.kind {
        Kind::ToDevice => device.to_device,
        Kind::FromDevice => device.from_device,
        _ => device.to_peer,
    });
    match link.filter(|link| *link != Link::default()) {
        Some(link) => (link.time(copy.bytes).as_nanos() as u64, "for the scenario's links"),
        None => (
            10_000 + copy.bytes / 12,
            "for a link of 12 GB/s and 10 us; a scenario can configure another",
        ),
    }
}

// A table of text, for a terminal or a page.

#[derive(Serialize)]
pub(crate) struct Table {
    pub(crate) title: String,
    pub(crate) columns: &'static [&'static str],
    /// How many of the first columns hold figures, which line up on the right.
    pub(crate) figures: usize,
    pub(crate) rows: Vec<Vec<String>>,
    pub(crate) notes: Vec<String>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.title))?;
        let head: Vec<_> = self.columns.iter().map(|&column| column.to_owned()).collect();
        let lines = || [&head].into_iter().filter(|_| !self.rows.is_empty()).chain(&self.rows);
        let widths: Vec<_> = (0..head.len())
            .map(|column| lines().map(|row| row[column].chars().count()).max().unwrap_or(0))
            .collect();
        for row in lines() {
            let mut line = String::new();
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                let cell = printable(cell);
                let gap = " ".repeat(width - cell.chars().count());
                let [left, right] = if column < self.figures { [gap, cell] } else { [cell, gap] };
                line += &format!("  {left}{right}");
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

/// Names come from the program, and must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Nanoseconds, to three digits.
pub(crate) fn time(nanoseconds: u64) -> String {
    let (unit, scale) = [("s", 1e9), ("ms", 1e6), ("us", 1e3)]
        .into_iter()
        .find(|(_, scale)| nanoseconds as f64 >= *scale)
        .unwrap_or(("ns", 1.0));
    match nanoseconds as f64 / scale {
        0.0 => "-".into(),
        value if value >= 100.0 || unit == "ns" => format!("{value:.0} {unit}"),
        value if value >= 10.0 => format!("{value:.1} {unit}"),
        value => format!("{value:.2} {unit}"),
    }
}

pub(crate) fn size(bytes: u64) -> String {
    if bytes == 0 { "-".into() } else { bytesize::ByteSize(bytes).to_string() }
}
