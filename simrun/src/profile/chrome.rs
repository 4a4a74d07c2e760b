//! Chrome's trace format, which Perfetto opens. Events are written as they are made.

use std::io::{self, Write};

use super::activity::Kind;
use serde::Serialize;
use serde_json::json;

use super::process::{Process, place};

/// A "complete" event. Times are in microseconds.
#[derive(Serialize)]
struct Slice<'a> {
    ph: char,
    pid: usize,
    tid: usize,
    ts: f64,
    dur: f64,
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

struct Events<W> {
    out: W,
    separator: &'static str,
}

impl<W: Write> Events<W> {
    fn write(&mut self, event: &impl Serialize) -> io::Result<()> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        Ok(serde_json::to_writer(&mut self.out, event)?)
    }

    fn name(&mut self, what: &str, (pid, tid): (usize, usize), name: &str) -> io::Result<()> {
        let mut write = |key: &str, args| {
            let name = format!("{what}_{key}");
            self.write(&json!({"ph": "M", "pid": pid, "tid": tid, "name": name, "args": args}))
        };
        write("name", json!({"name": name}))?;
        write("sort_index", json!({"sort_index": tid}))
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

/// Writes the processes' tracks, and their devices' memory as counters.
pub fn write_trace(processes: &[Process<'_>], mut out: impl Write) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut events = Events { out, separator: "\n" };
    // The system's ids can recur within a run, so processes and tracks share one count of ours.
    let mut ids = 1..;
    for process in processes {
        let pid = ids.next().unwrap_or_default();
        events.name("process", (pid, pid), &process.title())?;
        for (track, tid) in process.tracks().into_iter().zip(&mut ids) {
            events.name("thread", (pid, tid), &track.title)?;
            for span in track.spans {
                let source = &*place(process.site(span));
                let args = Details {
                    device: span.device,
                    thread: span.thread,
                    source,
                    bytes: (span.bytes > 0).then_some(span.bytes),
                    kernel: (span.kind == Kind::Kernel).then_some(span.name),
                    to_device: (span.kind == Kind::BetweenDevices).then_some(span.destination),
                };
                let (ts, dur) = (microseconds(span.start), microseconds(span.end - span.start));
                let (cat, name) = (span.kind.name(), &*span.label(source));
                events.write(&Slice { ph: 'X', pid, tid, ts, dur, cat, name, args })?;
            }
        }
        for (device, levels) in process.memory() {
            let name = format!("device {device} memory");
            for (time, bytes) in levels {
                let (ts, args) = (microseconds(time), json!({"bytes": bytes}));
                events
                    .write(&json!({"ph": "C", "pid": pid, "ts": ts, "name": name, "args": args}))?;
            }
        }
    }
    events.out.write_all(b"\n]}\n")?;
    events.out.flush()
}
