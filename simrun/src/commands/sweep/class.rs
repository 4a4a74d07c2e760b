//! What a run with a fault came to.

use std::collections::{HashMap, HashSet};

use anstyle::Style;
use anyhow::Result;
use simrun_events::DeviceEvent::{Began, Counted, Ended, Finished, Mapped, Unmapped};
use simrun_events::tally::Count;
use simrun_events::{Directive, Event, Work};

use crate::observed::Observed;
use crate::run::{Outcome, Verdict};
use crate::text::{BAD, GOOD, NEUTRAL};

/// How a shell reports that its child died of SIGILL, SIGABRT, SIGBUS, SIGFPE or SIGSEGV.
const CRASH_STATUSES: [i32; 5] = [132, 134, 135, 136, 139];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Handled,
    Stopped,
    /// The run had fewer such calls than the clean one.
    NotReached,
    Wrong,
    Crash,
    Hang,
    Leak,
}

impl Class {
    pub fn of(run: &Outcome, same_output: bool) -> Self {
        let has_said_why = !run.finished.stderr.text().trim().is_empty();
        match run.verdict() {
            Verdict::TimedOut => Self::Hang,
            Verdict::Findings | Verdict::Crashed | Verdict::Untested(_) => Self::Crash,
            Verdict::Stopped => Self::Stopped,
            Verdict::Passed if same_output => Self::Handled,
            Verdict::Failed(status) if CRASH_STATUSES.contains(&status) => Self::Crash,
            // The runtime took the fault upon itself, so the program has failed on a wrong result.
            Verdict::Failed(_) if run.has(Count::Fallbacks) => Self::Wrong,
            Verdict::Failed(_) if has_said_why => Self::Stopped,
            Verdict::Passed | Verdict::Failed(_) => Self::Wrong,
        }
    }

    pub fn is_bad(self) -> bool {
        self >= Self::Wrong
    }

    /// Its label for one run, with its style, and its words in the summary.
    pub fn words(self) -> (&'static str, Style, &'static str) {
        match self {
            Self::Handled => ("HANDLED", GOOD, "handled"),
            Self::Stopped => ("STOPPED", GOOD, "stopped with a clear error"),
            Self::NotReached => ("MISSED", NEUTRAL, "never reached their fault"),
            Self::Wrong => ("WRONG", BAD, "silently wrong"),
            Self::Crash => ("CRASH", BAD, "crashed"),
            Self::Hang => ("HANG", BAD, "hung"),
            Self::Leak => ("LEAK", BAD, "leaked"),
        }
    }
}

/// The bytes that constructs allocated and nobody could free any more, in processes that reached
/// their exit handlers. What `target enter data` maps is the program's to release.
pub fn leaked_bytes(observed: &Observed) -> Result<usize> {
    let mut leaked = 0;
    for records in observed.processes() {
        let (mut constructs, mut blocks) = (HashMap::new(), HashMap::new());
        let (mut programs, mut has_exited) = (HashSet::new(), false);
        for record in records {
            let record = record?;
            let directive = constructs.get(&record.thread).copied();
            has_exited = matches!(record.event, Event::Unregistered { .. });
            let Event::Device(device, event) = record.event else { continue };
            match event {
                Began(directive, ..) => _ = constructs.insert(record.thread, directive),
                Ended(_) => _ = constructs.remove(&record.thread),
                Finished(Work::Allocate { address, len, .. }) if directive.is_some() => {
                    blocks.insert((device, address), len);
                }
                Finished(Work::Free(address)) => _ = blocks.remove(&(device, address)),
                // An entry can also raise the count of a mapping that a running region has made.
                Mapped(mapping) | Counted(mapping) if directive == Some(Directive::EnterData) => {
                    programs.insert((device, mapping.device));
                }
                Unmapped(mapping) => _ = programs.remove(&(device, mapping.device)),
                _ => {}
            }
        }
        if has_exited && constructs.is_empty() {
            blocks.retain(|block, _| !programs.contains(block));
            leaked += blocks.values().sum::<usize>();
        }
    }
    Ok(leaked)
}

#[cfg(test)]
mod tests {
    use simrun_events::{DeviceEvent, Mapping, Writer};
    use simrun_plugin_api::{DeviceAddr, MemoryKind};

    use super::*;

    #[test]
    fn only_what_a_construct_leaves_and_the_program_cannot_release_is_a_leak() {
        let allocated = |address, len| {
            let (kind, address, (host, name)) =
                (MemoryKind::Device, DeviceAddr(address), Default::default());
            Finished(Work::Allocate { kind, len, host, name, address })
        };
        let mapped =
            |address| Mapped(Mapping { device: DeviceAddr(address), ..Mapping::default() });
        let folder = tempfile::tempdir().unwrap();
        let writer = Writer::new(folder.path());
        let write = |event: DeviceEvent<'_>| writer.write(&Event::Device(0, event));
        let construct = |directive, events: &[DeviceEvent<'_>]| {
            write(Began(directive, Default::default(), Vec::new()));
            events.iter().cloned().for_each(write);
            write(Ended(directive));
        };
        write(allocated(1, 1));
        construct(Directive::EnterData, &[allocated(2, 10), mapped(2), allocated(3, 100)]);
        construct(Directive::Target, &[allocated(4, 1000), mapped(4)]);
        construct(Directive::Target, &[allocated(5, 10_000), Finished(Work::Free(DeviceAddr(5)))]);

        let leaked = || leaked_bytes(&Observed::read(folder.path()).unwrap()).unwrap();
        assert_eq!(leaked(), 0, "a program that is stopped frees nothing");
        writer.write(&Event::Unregistered { origin: "" });
        assert_eq!(leaked(), 1100);
    }
}
