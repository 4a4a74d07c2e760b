//! Has `simrun-explain` print a raw finding, and adds the finding to the report.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use simrun_events::findings::{
    Frame, Key, Kind, RawFinding, Request, SourceFrame, SourcePlace, Variable, Verdict,
    stops_at_first,
};
use simrun_events::tally::{self, Count};
use simrun_sys::lock;

use super::ending;
use crate::{instance, plugins};

const TOOL: &str = "simrun-explain";

/// Where a raw finding was made, as far as that is known without debug information. A suppression can
/// name any part of this, so two findings are sure to be treated alike only if all of it is equal.
#[derive(PartialEq, Eq, Hash)]
struct Origin {
    kind: Kind,
    /// The frames of its stacks, each once, so that a recursion counts as one origin.
    frames: BTreeSet<(String, usize)>,
    source_frames: Vec<SourceFrame>,
    constructs: [Option<SourcePlace>; 2],
    variable: Option<(Option<String>, Option<SourcePlace>)>,
}

impl Origin {
    fn of(raw: &RawFinding) -> Self {
        let RawFinding { kind, stack, callers, construct, variable, other, .. } = raw;
        let other = other.as_ref().filter(|_| *kind == Kind::Race);
        let frames = stack.iter().chain(callers).chain(other.iter().flat_map(|it| &it.stack));
        // An allocator maps all its data under one name, so only the callers tell two objects apart.
        let frames = frames.chain(&raw.mapped_by);
        let source_frames =
            raw.source_stack.iter().chain(other.iter().flat_map(|it| &it.source_stack));
        Self {
            kind: *kind,
            frames: frames.map(|Frame { object, offset, .. }| (object.clone(), *offset)).collect(),
            source_frames: source_frames.cloned().collect(),
            constructs: [construct.clone(), other.and_then(|it| it.construct.clone())],
            variable: variable.clone().map(|it| (it.name, it.mapped_at)),
        }
    }
}

#[derive(Default)]
struct Seen {
    /// Whether each origin so far is a finding. A loop must not start a process each time.
    origins: HashMap<Origin, bool>,
    /// The keys of the findings that have been printed.
    shown: Vec<Key>,
    /// Their causes, where those are known.
    causes: BTreeSet<String>,
    /// The constructs whose kernels have had a race between their threads.
    racy: HashSet<SourcePlace>,
    /// The constructs whose source shows that they leave no result in a scalar.
    without_results: HashSet<SourcePlace>,
    /// The starts of the allocations that the checker has caught a kernel writing outside of. The damage
    /// to their canaries is the same mistake.
    overrun: BTreeSet<usize>,
}

static SEEN: LazyLock<Mutex<Seen>> = LazyLock::new(Mutex::default);

pub(super) fn is_at_rest() -> bool {
    LazyLock::get(&SEEN).is_none_or(|seen| seen.try_lock().is_ok())
}

pub(super) fn wait_until_at_rest() {
    drop(lock(&SEEN));
}

/// Reports a raw finding, unless it is a repeat. Says whether it is a finding, rather than suppressed.
pub(crate) fn report(mut raw: RawFinding) -> bool {
    let RawFinding { stack, callers, other, mapped_by, host_data, .. } = &mut raw;
    let others = other.iter_mut().flat_map(|other| &mut other.stack);
    stack
        .iter_mut()
        .chain(callers)
        .chain(others)
        .chain(mapped_by)
        .chain(host_data)
        .for_each(locate);

    let mut seen = lock(&SEEN);
    if let (Kind::OutOfBounds, Some(allocation)) = (raw.kind, &raw.allocation) {
        if raw.is_damaged_canary && seen.overrun.remove(&allocation.start) {
            return false;
        }
        if !raw.is_damaged_canary && !raw.fails_operation {
            seen.overrun.insert(allocation.start);
        }
    }
    seen.racy.extend(raw.kernel_race.and_then(|_| raw.construct.clone()));
    let origin = Origin::of(&raw);
    let is_finding = match seen.origins.get(&origin) {
        Some(is_finding) => *is_finding,
        None => explain(raw, &mut seen),
    };
    seen.origins.insert(origin, is_finding);
    drop(seen);
    if is_finding {
        after_finding();
    }
    is_finding
}

/// Reports the results that a construct leaves in its `implicit_scalars`, if its source shows any.
pub(super) fn suspect(mut raw: RawFinding) {
    raw.callers.iter_mut().for_each(locate);
    let mut seen = lock(&SEEN);
    // The fix for a race names the scalar in a clause.
    let is_open = |it: &SourcePlace| !seen.racy.contains(it) && !seen.without_results.contains(it);
    let Some(SourcePlace { file, .. }) = raw.construct.clone().filter(is_open) else { return };
    let mut is_finding = false;
    while !raw.implicit_scalars.is_empty() {
        let (found, judged) = match run(raw.clone(), &seen) {
            Ok(Verdict::NoResult(lines)) => {
                let place = |line| SourcePlace { file: file.clone(), line };
                seen.without_results.extend(lines.into_iter().map(place));
                break;
            }
            Ok(verdict) => record(verdict, None, &mut seen),
            Err(cause) => {
                crate::report::warn(format_args!(
                    "scalars are not checked: {TOOL} failed: {cause}"
                ));
                break;
            }
        };
        is_finding |= found;
        let name = judged.and_then(|variable| variable.name);
        raw.implicit_scalars.retain(|it| name.as_ref().is_some_and(|name| *name != it.name));
    }
    drop(seen);
    if is_finding {
        after_finding();
    }
}

fn after_finding() {
    ending::mark_faulty();
    if stops_at_first() {
        simrun_sys::signal::break_in_debugger();
        crate::report::end_after_crash();
    }
}

/// Gives a frame the path of a file that another process can read.
fn locate(frame: &mut Frame) {
    // Devices load images from files in memory.
    let runtime =
        instance::existing().filter(|_| frame.in_image || frame.object.starts_with("/proc/"));
    let instruction = frame.base.wrapping_add(frame.offset);
    if let Some((base, origin)) = runtime.and_then(|runtime| runtime.image_at(instruction)) {
        *frame = Frame { object: origin.into(), in_image: true, base, offset: instruction - base };
    } else if frame.object.is_empty()
        && let Some(program) = simrun_sys::loaded::find_map(Some).filter(|it| it.base == frame.base)
    {
        frame.object = program.path().to_string_lossy().into();
    }
}

fn explain(raw: RawFinding, seen: &mut Seen) -> bool {
    let (summary, cause) = (format!("[{}] {}", raw.kind, raw.message), raw.cause.clone());
    simrun_sys::stdio::try_flush_output();
    // It is counted before it is printed, since whoever reads it may kill this process at once.
    tally::count(Count::Findings);
    match run(raw, seen).map(|verdict| record(verdict, cause, seen).0) {
        Ok(true) => {}
        Ok(false) => {
            tally::uncount(Count::Findings);
            return false;
        }
        Err(cause) => {
            simrun_sys::print("error", format_args!("{summary}\n  note: {TOOL} failed: {cause}"));
            ending::add_to_report(|report| report.complete = false);
        }
    }
    true
}

/// Acts on a verdict. Returns whether it is a finding, and the variable that it was about.
fn record(verdict: Verdict, cause: Option<String>, seen: &mut Seen) -> (bool, Option<Variable>) {
    match verdict {
        Verdict::New(finding) => {
            let variable = finding.variable.clone();
            seen.shown.push(finding.key());
            seen.causes.extend(cause);
            ending::add_to_report(|report| report.add(*finding));
            (true, variable)
        }
        Verdict::Repeat(finding) => {
            let variable = finding.variable.clone();
            seen.causes.extend(cause);
            ending::add_to_report(|report| report.add_repeat(*finding));
            (true, variable)
        }
        Verdict::Suppressed(variable) => {
            tally::count(Count::Suppressed);
            (false, variable)
        }
        Verdict::Harmless | Verdict::NoResult(_) => (false, None),
    }
}

fn run(raw: RawFinding, seen: &Seen) -> io::Result<Verdict> {
    let has_known_cause = raw.cause.as_ref().is_some_and(|cause| seen.causes.contains(cause));
    let (shown, suppressions) = (seen.shown.clone(), ending::suppressions());
    let request = &Request { raw, shown, has_known_cause, suppressions };
    let mut tool = Command::new(plugins::folder().join(TOOL))
        .env_clear()
        .envs(simrun_sys::environment::for_helper_process())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(simrun_sys::limits::explain)?;
    let request = serde_json::to_vec(request)?;
    let sent = tool.stdin.take().map(|mut input| input.write_all(&request));
    let answer = tool.stdout.take().map(io::read_to_string);
    // A program that reaps all its children may have been first.
    let _ = tool.wait();
    sent.transpose()?;
    Ok(serde_json::from_str(&answer.transpose()?.unwrap_or_default())?)
}
