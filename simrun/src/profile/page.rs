//! One self-contained page. All that comes from the program reaches it as JSON, in which no `<`
//! is left, and the page's scripts show it only as text.

use std::io::{self, Write};

use super::activity::Kind;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::ser::Formatter;

use super::Profile;
use super::process::{Process, place};

/// A mistake that the program made.
#[derive(Serialize)]
pub struct Finding {
    /// One line about it.
    pub title: String,
    /// All of it, laid out for a fixed-width font.
    pub text: String,
}

/// `page/types.js` describes these to the scripts.
#[derive(Serialize)]
struct Page<'a> {
    command: &'a str,
    findings: &'a [Finding],
    profile: &'a Profile,
    labels: Vec<Label>,
    processes: Vec<Group>,
}

#[derive(Serialize)]
struct Label {
    text: String,
    source: String,
    colour: u8,
}

#[derive(Serialize)]
struct Group {
    title: String,
    tracks: Vec<Series>,
    memory: Vec<Series>,
}

/// Rows of numbers, end to end. The first of each is the time since the row before, to save digits.
#[derive(Serialize)]
struct Series {
    title: String,
    numbers: Vec<u64>,
}

impl Series {
    fn new<const N: usize>(title: String, rows: impl Iterator<Item = [u64; N]>) -> Self {
        let mut last = 0;
        let relative = |mut row: [u64; N]| {
            (row[0], last) = (row[0].saturating_sub(last), row[0]);
            row
        };
        Self { title, numbers: rows.flat_map(relative).collect() }
    }
}

/// The position in `COLOURS` of `page/paint.js`.
fn colour(kind: Kind) -> u8 {
    match kind {
        Kind::Kernel => 0,
        Kind::ToDevice => 1,
        Kind::FromDevice => 2,
        Kind::BetweenDevices | Kind::Fill => 3,
        Kind::Allocate | Kind::Free | Kind::Associate | Kind::Disassociate => 4,
        Kind::Start | Kind::Load => 5,
        Kind::Target => 6,
        Kind::EnterData | Kind::ExitData | Kind::Update => 7,
    }
}

struct InScript;

impl Formatter for InScript {
    fn write_string_fragment<W>(&mut self, out: &mut W, fragment: &str) -> io::Result<()>
    where
        W: Write + ?Sized,
    {
        out.write_all(fragment.replace('<', "\\u003c").as_bytes())
    }
}

/// Writes the page for a run of `command`.
pub fn write_page(
    command: &str,
    processes: &[Process<'_>],
    profile: &Profile,
    findings: &[Finding],
    mut out: impl Write,
) -> io::Result<()> {
    let (mut labels, mut known) = (Vec::new(), FxHashMap::default());
    let mut groups = Vec::new();
    for process in processes {
        let mut tracks = Vec::new();
        for track in process.tracks() {
            let rows = track.spans.iter().map(|span| {
                let site = process.site(span);
                let key = (span.kind, span.name, site, span.outcome.remark());
                let label = *known.entry(key).or_insert_with(|| {
                    let source = place(site).into_owned();
                    labels.push(Label {
                        text: span.label(&source),
                        source,
                        colour: colour(span.kind),
                    });
                    labels.len() as u64 - 1
                });
                [span.start, span.end - span.start, label, span.bytes]
            });
            tracks.push(Series::new(track.title, rows));
        }
        let memory = process.memory().into_iter().map(|(device, levels)| {
            Series::new(format!("device {device} memory"), levels.into_iter().map(<[u64; 2]>::from))
        });
        groups.push(Group { title: process.title(), tracks, memory: memory.collect() });
    }

    let page = Page { command, findings, profile, labels, processes: groups };
    write!(out, "{}", include_str!("assets/page.html"))?;
    write!(out, "<style>\n{}</style>\n", include_str!("assets/page.css"))?;
    write!(out, r#"<script type="application/json" id="data">"#)?;
    page.serialize(&mut serde_json::Serializer::with_formatter(&mut out, InScript))?;
    let scripts = [
        include_str!("assets/types.js"),
        include_str!("assets/paint.js"),
        include_str!("assets/timeline.js"),
        include_str!("assets/page.js"),
    ];
    write!(out, "</script>\n<script type=\"module\">\n{}</script>\n", scripts.concat())?;
    out.flush()
}
