//! What `--check` has found inside a kernel, as findings.

use simrun_events::findings::{Kind, Other, RawFinding, address};
use simrun_gpu_engine::{AccessKind, Party, Place, Race, Violation};

use crate::findings::{describe_thread, kind_of, source_stack, variable_at};

/// The finding for a violation, unless it is only a warning.
pub fn finding(violation: &Violation, gpu: usize) -> Option<RawFinding> {
    let (raw, address, place, party) = match violation {
        Violation::Race(race) => (of_race(race), race.address, &race.place, &race.later),
        Violation::UndefinedRead { address, place, read } => {
            let memory = match place {
                Place::Local => "a part of its stack",
                Place::Shared(_) => "its team's shared memory",
                _ => "device memory",
            };
            let message = format!("the kernel read {memory} that nothing has written");
            let notes = vec![format!("it happened in {}", describe_thread(&read.thread))];
            (
                RawFinding { notes, ..RawFinding::new(Kind::UninitializedRead, message) },
                *address,
                place,
                read,
            )
        }
        Violation::HistoryLost => return None,
    };
    let (notes, source_stack) = (raw.notes.clone(), source_stack(&party.stack));
    let mut raw = RawFinding { source_stack, variable: variable_at(place), ..raw };
    if *place != Place::Local {
        raw = address::about(raw, address, kind_of(address, place, Some(gpu)));
        raw.notes.splice(0..0, notes);
    }
    Some(raw)
}

fn describe(party: &Party) -> String {
    let verb = match party.kind {
        AccessKind::Read => "read",
        AccessKind::Write => "wrote",
        _ => "updated",
    };
    let how = if party.is_atomic { " atomically" } else { "" };
    format!("{} {verb} it{how}", describe_thread(&party.thread))
}

fn of_race(race: &Race) -> RawFinding {
    let Race { later, earlier, .. } = race;
    let other = Other {
        label: describe(earlier),
        source_stack: source_stack(&earlier.stack),
        ..Other::default()
    };
    let message =
        "two threads of a kernel use the same data, one of them writes, and nothing orders them";
    let notes = vec![format!("{}, and {}", describe(earlier), describe(later))];
    RawFinding { other: Some(other), notes, ..RawFinding::new(Kind::Race, message) }
}
