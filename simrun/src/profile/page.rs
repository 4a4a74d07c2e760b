//! One self-contained page. All that comes from the program reaches it as JSON, in which no `<`
//! is left, and the page's scripts show it only as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::ser::Formatter;

use super::Profile;
use super::activity::Kind;
use super::process::{Process, place};
use super::tracks::{Entry, Track};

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
}

#[derive(Serialize)]
struct Series {
    title: String,
    kind: &'static str,
    id: u64,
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
    write!(out, "{}", include_str!("assets/page.html"))?;
    write!(out, "<style>\n{}</style>\n", include_str!("assets/page.css"))?;
    // The entries go out as they come, each with its track's id. To save digits, its time counts from the
    // entry before it on that track.
    write!(out, r#"<script type="application/json" id="entries">["#)?;
    let (mut labels, mut known, mut groups) = (Vec::new(), FxHashMap::default(), Vec::new());
    let (mut ids, mut separator) = (0.., "");
    for process in processes {
        let mut tracks = BTreeMap::new();
        process.timeline(|track, entry| {
            let (id, last) = tracks.entry(track).or_insert_with(|| (ids.next().unwrap_or(0), 0));
            let mut since = |time: u64| time.saturating_sub(std::mem::replace(last, time));
            let numbers = match entry {
                Entry::Level { time, bytes } => &[*id, since(time), bytes][..],
                Entry::Span(span) => {
                    let key = (span.kind, span.name, span.site, span.outcome.remark());
                    let label = *known.entry(key).or_insert_with(|| {
                        let (source, colour) = (place(span.site).into_owned(), colour(span.kind));
                        labels.push(Label { text: span.label(&source), source, colour });
                        labels.len() as u64 - 1
                    });
                    &[*id, since(span.start), span.end - span.start, label, span.bytes]
                }
            };
            numbers.iter().try_for_each(|number| {
                out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
                Ok(serde_json::to_writer(&mut out, number)?)
            })
        })?;
        let series = |(track, (id, _))| {
            let kind = if matches!(track, Track::Memory { .. }) { "memory" } else { "track" };
            Series { title: process.track_title(track), kind, id }
        };
        groups.push(Group {
            title: process.title(),
            tracks: tracks.into_iter().map(series).collect(),
        });
    }
    writeln!(out, "]</script>")?;

    let page = Page { command, findings, profile, labels, processes: groups };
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
