//! Chrome's trace format, which Perfetto opens. Events are written as they are made.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{json, to_writer};

use super::activity::Kind;
use super::process::{Process, Span, place};
use super::tracks::{Entry, Track};

/// The most descriptions that are kept for reuse. A program whose sizes all differ would fill any memory.
const KEPT_DESCRIPTIONS: usize = 1 << 16;

/// The fields of a "complete" event that follow its track and its times.
#[derive(Serialize)]
struct Description<'a> {
    cat: &'a str,
    name: &'a str,
    args: Details<'a>,
}

#[derive(Serialize)]
struct Details<'a> {
    device: u32,
    thread: u32,
    #[serde(skip_serializing_if = "str::is_empty")]
    source: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to_device: Option<u32>,
}

/// Writes the metadata events that name a process or a thread, and put it in its place.
fn write_name(
    out: &mut impl Write,
    what: &str,
    (pid, tid): (usize, usize),
    (title, position): (&str, usize),
) -> io::Result<()> {
    let event = |key: &str, value| json!({"ph": "M", "pid": pid, "tid": tid, "name": format!("{what}_{key}"), "args": {key: value}});
    write!(out, "\n{},\n{}", event("name", json!(title)), event("sort_index", json!(position)))
}

/// Writes a piece of an event, and then a time in microseconds.
fn write_time(out: &mut impl Write, start: &str, nanoseconds: u64) -> io::Result<()> {
    out.write_all(start.as_bytes())?;
    Ok(to_writer(out, &(nanoseconds as f64 / 1e3))?)
}

/// The end of a span's event, from the comma after its duration.
fn describe(span: &Span<'_>) -> String {
    let source = &*place(span.site);
    let args = Details {
        device: span.device,
        thread: span.thread,
        source,
        bytes: (span.bytes > 0).then_some(span.bytes),
        kernel: (span.kind == Kind::Kernel).then_some(span.name),
        to_device: (span.kind == Kind::BetweenDevices).then_some(span.destination),
    };
    let description = Description { cat: span.kind.name(), name: &span.label(source), args };
    serde_json::to_string(&description)
        .expect("it holds only texts and numbers")
        .replacen('{', ",", 1)
}

/// Writes the processes' tracks, and their devices' memory as counters.
///
/// A run repeats few descriptions many times, so each is turned into JSON once. Otherwise
/// tracing 40,000 small regions takes 27% more processor time (292 ms against 230 ms).
pub fn write_trace(processes: &[Process<'_>], mut out: impl Write) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    // The system's ids can recur within a run, so processes and tracks share one count of ours.
    let mut ids = 1..;
    let (mut separator, mut descriptions) = ("", FxHashMap::default());
    for process in processes {
        let pid = ids.next().unwrap_or_default();
        out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
        write_name(&mut out, "process", (pid, pid), (&process.title(), pid))?;
        // Each track's id, and the start of its events.
        let mut tracks = BTreeMap::new();
        process.timeline(|track, entry| {
            let (_, start) = tracks.entry(track).or_insert_with(|| {
                let tid = ids.next().unwrap_or_default();
                let fields = match track {
                    Track::Memory { .. } => {
                        format!(r#""C","name":"{}""#, process.track_title(track))
                    }
                    _ => format!(r#""X","tid":{tid}"#),
                };
                (tid, format!(",\n{{\"ph\":{fields},\"pid\":{pid},\"ts\":"))
            });
            let span = match entry {
                Entry::Span(span) => span,
                Entry::Level { time, bytes } => {
                    write_time(&mut out, start, time)?;
                    return write!(out, r#","args":{{"bytes":{bytes}}}}}"#);
                }
            };
            if descriptions.len() == KEPT_DESCRIPTIONS {
                descriptions.clear();
            }
            let numbers = (span.device, span.destination, span.thread, span.bytes);
            let key = (span.kind, span.name, span.site, span.outcome.remark(), numbers);
            let description = descriptions.entry(key).or_insert_with(|| describe(span));
            write_time(&mut out, start, span.start)?;
            write_time(&mut out, r#","dur":"#, span.end - span.start)?;
            out.write_all(description.as_bytes())
        })?;
        tracks.retain(|track, _| !matches!(track, Track::Memory { .. }));
        for (position, (track, (tid, _))) in tracks.into_iter().enumerate() {
            out.write_all(b",")?;
            write_name(&mut out, "thread", (pid, tid), (&process.track_title(track), position))?;
        }
    }
    out.write_all(b"\n]}\n")?;
    out.flush()
}
