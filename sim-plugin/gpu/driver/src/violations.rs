//! What `--check` has found inside a kernel, as findings.
//!
//! The advice on a race depends on the source, so it is left to `simrun-explain`.

use simrun_events::findings::{KernelRace, Kind, Other, RawFinding, address};
use simrun_gpu_engine::{AccessKind, Extent, Party, Place, Race, Usage, Violation};

use crate::client::Client;
use crate::findings::{describe_thread, kind_of, source_stack, variable_at};

/// The findings for the violations of one launch. It warns if the checks were not complete.
pub fn findings(
    violations: &[Violation],
    kernel: &str,
    gpu: usize,
    client: &Client,
) -> Vec<RawFinding> {
    let finding = |violation: &Violation| match violation {
        Violation::Race(race) => {
            Some(located(of_race(race, client), race.address, &race.place, &race.later, gpu))
        }
        Violation::UndefinedRead { address, place, read } => {
            Some(located(of_undefined(place, read, client), *address, place, read, gpu))
        }
        Violation::HistoryLost => {
            let text = format_args!(
                "the kernel {kernel} made more accesses than the checker could remember, so it may have races that were not found"
            );
            simrun_sys::print("warning", text);
            None
        }
    };
    violations.iter().filter_map(finding).collect()
}

/// Adds the stack of an access, and what is known of its address.
fn located(mut raw: RawFinding, at: usize, place: &Place, party: &Party, gpu: usize) -> RawFinding {
    let mut notes = std::mem::take(&mut raw.notes);
    let kind = kind_of(at, place, Some(gpu));
    match place {
        Place::Local => {}
        // An offset would mean nothing, since compilers keep several variables in one of their own.
        Place::Shared(_) => {
            notes.push("the data is in shared memory, of which each team has its own".into())
        }
        _ => raw = address::about(raw, at, kind),
    }
    notes.append(&mut raw.notes);
    RawFinding {
        notes,
        variable: variable_at(place),
        source_stack: source_stack(&party.stack),
        ..raw
    }
}

fn of_undefined(place: &Place, read: &Party, client: &Client) -> RawFinding {
    let (memory, help) = match place {
        Place::Local => (
            "a variable of its thread's own",
            Some(
                "write it before it is read: a local variable starts undefined, and so does a `private` copy",
            ),
        ),
        Place::Shared(_) => (
            "a variable of its team's",
            Some("write it before it is read: it starts undefined in each team"),
        ),
        Place::Live(Extent { usage: Usage::Heap, .. }) => {
            ("memory from the device's heap", Some("write it before it is read"))
        }
        _ => ("device memory", None),
    };
    let message = format!("the kernel read {memory} that nothing has written");
    RawFinding {
        notes: vec![format!("it happened in {}", describe_thread(&read.thread, client))],
        help: help.map(Into::into),
        ..RawFinding::new(Kind::UninitializedRead, message)
    }
}

fn describe(party: &Party, client: &Client) -> String {
    let verb = match party.kind {
        AccessKind::Read => "read",
        AccessKind::Write => "wrote",
        _ => "updated",
    };
    let how = if party.is_atomic { " atomically" } else { "" };
    format!("{} {verb} it{how}", describe_thread(&party.thread, client))
}

fn of_race(race: &Race, client: &Client) -> RawFinding {
    let &Race { ref later, ref earlier, crosses_blocks, may_be_atomic_read, .. } = race;
    let other = Other {
        label: describe(earlier, client),
        source_stack: source_stack(&earlier.stack),
        ..Other::default()
    };
    let message =
        "two threads of a kernel use the same data, one of them writes, and nothing orders them";
    let teams = match later.thread.block == earlier.thread.block {
        false => "they belong to different teams",
        true if crosses_blocks => {
            "they belong to one team, and threads of different teams race here too"
        }
        true => "they belong to one team",
    };
    let writes = [later, earlier].map(|party| party.kind != AccessKind::Read);
    let mut notes = vec![format!("{}, and {}", other.label, describe(later, client)), teams.into()];
    if race.place == Place::Local {
        notes.push("this build happens to give each thread a copy, but OpenMP shares the variable, as other builds do".into());
    }
    RawFinding {
        notes,
        other: Some(other),
        kernel_race: Some(KernelRace { writes, crosses_teams: crosses_blocks, may_be_atomic_read }),
        ..RawFinding::new(Kind::Race, message)
    }
}
