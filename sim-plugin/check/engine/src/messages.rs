//! The words of each finding.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use simrun_events::findings::{Frame, Kind, MappingHistory, Other, RawFinding, Variable};

use crate::allocations::{Allocation, DeviceMemory};
use crate::authors::KernelAuthors;
use crate::clauses::Clauses;
use crate::construct::Construct;
use crate::device::Violation;
use crate::history::{Accesses, Actor, Race, Role};
use crate::mapping::Mapping;
use crate::platform::Access;
use crate::shadow::Nearby;
use crate::state::{DEVICE_NEWER, HOST_NEWER, HOST_UNDEFINED, HOST_WROTE};
use crate::table::Table;

const WAIT_FIRST: &str =
    "wait for the construct first, with `taskwait` or a `depend` clause on both";

/// A variable's name as a sentence gives it.
fn name_of(variable: Option<&Variable>) -> String {
    let name = variable.and_then(|variable| variable.name.as_deref());
    name.map_or("the data".into(), |name| format!("`{name}`"))
}

/// Padding follows a member, and ends no later than the next multiple of eight.
fn may_be_padding(address: usize, len: usize, nearby: &Nearby) -> bool {
    !address.is_multiple_of(8) && address % 8 + len <= 8 && nearby.offsets().contains(&-1)
}

fn position(len: usize, offset: usize) -> String {
    format!("the access is of {len} bytes, and takes in byte {offset}")
}

/// A finding about a host byte of a mapping, with all that the mapping knows of its past.
fn about(
    raw: RawFinding,
    mapping: &Mapping,
    address: usize,
    reader: Option<&Construct>,
) -> RawFinding {
    let item = |clauses: &Clauses| clauses.item_for(address, &mapping.host);
    let is_new = reader
        .zip(mapping.made_by.as_ref())
        .is_some_and(|(it, made_by)| Arc::ptr_eq(&it.clauses, made_by));
    let own_changes = if reader.is_some() { DEVICE_NEWER } else { HOST_NEWER | HOST_WROTE };
    let history = MappingHistory {
        is_read_by_host: reader.is_none(),
        made_by: mapping.made_by.as_deref().and_then(item),
        has_ended: mapping.copy().is_none(),
        ended_by: mapping.ended_by().and_then(item),
        used_by: reader.filter(|_| !is_new).and_then(|it| item(&it.clauses)),
        is_new,
        has_own_changes: mapping.has_any(&mapping.host, own_changes),
    };
    RawFinding {
        variable: Some((*mapping.variable).clone()),
        mapped_by: mapping.made_by.as_ref().map(|it| it.callers.clone()).unwrap_or_default(),
        history: Some(history),
        ..raw
    }
}

/// All the host's reads of one mapping between two launches have one cause, if one kernel changed them.
pub fn on_host(
    kind: Kind,
    mapping: &Mapping,
    access: Access,
    kernels: &KernelAuthors,
    stack: Vec<Frame>,
) -> RawFinding {
    let (device, name) = (mapping.device, name_of(Some(&mapping.variable)));
    let message = match (kind, mapping.copy()) {
        (Kind::StaleRead, Some(_)) => {
            format!("the host read an old value of {name}, which device {device} has since changed")
        }
        (Kind::StaleRead, None) => format!(
            "the host read an old value of {name}: the changes of device {device} were never copied back"
        ),
        _ => format!("the host read bytes of {name} that were copied back undefined"),
    };
    let flag = if kind == Kind::StaleRead { DEVICE_NEWER } else { HOST_UNDEFINED };
    let address = mapping.first_with(&access.bytes(), flag).unwrap_or(mapping.host.start);
    let kernel = kernels.place(mapping.author(address)).filter(|_| kind == Kind::StaleRead);
    let cause = format!("{kind} {:?}", (mapping.host.start, device, kernels.launches(), &kernel));
    let changed_by = |kernel| Other {
        label: "this kernel changed it".into(),
        construct: Some(kernel),
        ..Other::default()
    };
    let mut defined = Nearby::default();
    mapping.visit(&Nearby::around(access.address), |at, states| {
        defined.add(at.wrapping_sub(access.address), states, HOST_UNDEFINED);
    });
    let raw = RawFinding {
        stack,
        defined_nearby: (!access.is_by_call).then(|| defined.offsets()),
        may_be_padding: may_be_padding(access.address, access.len, &defined),
        device: Some(device),
        other: kernel.map(changed_by),
        cause: Some(cause),
        notes: vec![position(access.len, address - mapping.host.start)],
        ..RawFinding::new(kind, message)
    };
    about(raw, mapping, address, None)
}

fn changed_by_host(mapping: &Mapping, author: u8) -> Option<Other> {
    let stack = Some(mapping.host_authors.stack(author)).filter(|stack| !stack.is_empty())?;
    Some(Other { label: "the host changed it here".into(), stack, ..Other::default() })
}

/// For a library's read of the device's copy of a host byte, which counts as the construct `copy`.
pub fn in_library(
    mapping: &Mapping,
    address: usize,
    copy: &Construct,
    stack: Vec<Frame>,
) -> RawFinding {
    let (name, device) = (name_of(Some(&mapping.variable)), mapping.device);
    let message = format!(
        "a library read an old value of {name} from device {device}, since the host has changed its own copy"
    );
    let other = changed_by_host(mapping, mapping.author(address));
    let raw = RawFinding {
        stack,
        other,
        device: Some(device),
        ..RawFinding::new(Kind::StaleRead, message)
    };
    about(raw, mapping, address, Some(copy))
}

/// All the mistakes of one kind that one launch makes with one object have one cause.
pub fn in_kernel(
    table: &Table,
    memory: &DeviceMemory,
    construct: &Construct,
    violation: Violation,
    launches: usize,
) -> RawFinding {
    let Violation { kind, address, len, is_write, author, defined_nearby, stack } = violation;
    let (device, verb) = (construct.device, if is_write { "wrote" } else { "read" });
    // A byte just outside a live allocation is an overrun, whatever lay there once.
    let is_beside = |it: &Allocation| {
        it.bytes.start.saturating_sub(256) <= address && address < it.bytes.end + 256
    };
    let near = memory.nearest(device, address);
    let freed =
        memory.freed(address).filter(|_| kind == Kind::OutOfBounds && !near.is_some_and(is_beside));
    let kind = if freed.is_some() { Kind::UseAfterFree } else { kind };
    let mapped = table.translate(device, address);
    let allocation = freed.or(near);
    let bytes = allocation.map_or(0..0, |it| it.bytes.clone());
    let (variable, offset) = match mapped {
        Some((mapping, at)) => (Some((*mapping.variable).clone()), at - mapping.host.start),
        None => (allocation.and_then(|it| it.variable.clone()), address.wrapping_sub(bytes.start)),
    };
    let name = name_of(variable.as_ref());
    let mut note = position(len, offset);
    let message = match kind {
        Kind::UninitializedRead => {
            format!("the kernel read bytes of {name} that nothing has written on the device")
        }
        Kind::StaleRead => {
            format!("the kernel read an old value of {name}, which the host has since changed")
        }
        Kind::UseAfterFree => format!("the kernel {verb} {name} after it was freed"),
        _ if address < bytes.start => {
            note = format!(
                "the access is of {len} bytes, {} before the first of {}",
                bytes.start - address,
                bytes.len()
            );
            format!("the kernel {verb} before the start of {name}")
        }
        _ => {
            note = format!(
                "the access is of {len} bytes, and reaches byte {offset} of {}",
                bytes.len()
            );
            format!("the kernel {verb} past the end of {name}")
        }
    };
    let stale = mapped.filter(|_| kind == Kind::StaleRead);
    let bytes_start = mapped.and_then(|(it, _)| it.copy()).map_or(bytes.start, |it| it.address);
    let overrun = table.on_device(device, bytes.start).filter(|_| kind == Kind::OutOfBounds);
    // The allocation lets the runtime match a write with the damage to a canary, and a read that came too
    // early with its race.
    let may_be_seen_twice = is_write && kind == Kind::OutOfBounds
        || kind == Kind::UninitializedRead && bytes.contains(&address);
    let raw = RawFinding {
        allocation: may_be_seen_twice.then_some(bytes),
        stack,
        variable,
        other: stale.and_then(|(mapping, _)| changed_by_host(mapping, author)),
        cause: Some(format!("{kind} {:?}", (device, bytes_start, launches))),
        notes: vec![note],
        defined_nearby: (!is_write).then(|| defined_nearby.offsets()),
        may_be_padding: may_be_padding(address, len, &defined_nearby),
        ..RawFinding::new(kind, message)
    };
    match mapped.or(overrun.map(|mapping| (mapping, mapping.host.start))) {
        Some((mapping, at)) => about(raw, mapping, at, Some(construct)),
        None => raw,
    }
}

/// One wait would order all that two constructs do, or all that the host does beside one construct.
fn missing_wait(actors: [&Actor; 2]) -> Option<String> {
    let constructs = actors.into_iter().filter(|it| !matches!(it, Actor::Host));
    let sites = constructs.map(|it| it.site().map(|site| (&site.file, site.line)));
    Some(format!("race {:?}", sites.collect::<Option<BTreeSet<_>>>()?))
}

/// `stack` is that of the `free`, and `actor` is the nowait construct that copies the memory.
pub fn freed_too_early(
    stack: Vec<Frame>,
    actor: &Actor,
    variable: Option<&Variable>,
) -> RawFinding {
    let name = name_of(variable);
    let message = format!(
        "the host frees {name}, and nothing orders that with a nowait construct's copy of it"
    );
    let label = format!("this construct copies {name}");
    RawFinding {
        stack,
        device: actor.device(),
        variable: variable.cloned(),
        other: Some(Other { label, construct: actor.site().cloned(), ..Other::default() }),
        help: Some(WAIT_FIRST.into()),
        cause: missing_wait([&Actor::Host, actor]),
        ..RawFinding::new(Kind::Race, message)
    }
}

pub fn longer_than_object(
    construct: &Construct,
    name: Option<String>,
    bytes: &Range<usize>,
    object: &Range<usize>,
    callers: Vec<Frame>,
) -> RawFinding {
    let (site, device) = (&construct.clauses.site, construct.device);
    let variable = Variable { name, bytes: bytes.len(), mapped_at: site.clone() };
    let message =
        format!("{} reaches outside its object on the host's heap", name_of(Some(&variable)));
    let first = bytes.start.wrapping_sub(object.start) as isize;
    RawFinding {
        construct: site.clone(),
        callers,
        device: Some(device),
        variable: Some(variable),
        notes: vec![format!(
            "it is bytes {first} to {}, and the object has {}",
            bytes.end - object.start - 1,
            object.len()
        )],
        is_item_too_long: true,
        ..RawFinding::new(Kind::OutOfBounds, message)
    }
}

/// `host_frames` gives the frame of an instruction of the host's.
pub fn race(race: &Race, host_frames: impl Fn(usize) -> Vec<Frame>) -> RawFinding {
    let Race([(actor, accesses), (other_actor, other_accesses)]) = race;
    let name = name_of(race.variable());
    let (whose, help) = match accesses.role {
        Role::Host => ("a nowait", WAIT_FIRST),
        _ if [accesses.role, other_accesses.role].contains(&Role::RegionEnd) => {
            ("another", "put a `taskwait` before the end of the data region")
        }
        _ if !actor.is_nowait() && !other_actor.is_nowait() => (
            "another",
            "order the host's threads or tasks that run the two, or give each its own data",
        ),
        _ => ("another", "order the two with `depend` clauses, or put a `taskwait` between them"),
    };
    let message = format!(
        "{} {name}, and nothing orders that with {whose} construct's use of it",
        action(accesses)
    );
    let stack = |accesses: &Accesses| {
        let instruction = accesses.run.caller.wrapping_sub(1);
        match accesses.role {
            Role::Host => host_frames(instruction),
            Role::Kernel => vec![Frame::in_some_image(instruction)],
            _ => vec![],
        }
    };
    let other = Other {
        label: format!("{} {name}", action(other_accesses)),
        stack: stack(other_accesses),
        construct: other_actor.site().cloned(),
        ..Other::default()
    };
    RawFinding {
        stack: stack(accesses),
        construct: actor.site().cloned(),
        device: actor.device().or(other_actor.device()),
        variable: race.variable().cloned(),
        other: Some(other),
        help: Some(help.into()),
        cause: missing_wait([actor, other_actor]),
        ..RawFinding::new(Kind::Race, message)
    }
}

fn action(accesses: &Accesses) -> &'static str {
    match (accesses.role, accesses.run.is_write()) {
        (Role::Host, false) => "the host reads",
        (Role::Host, true) => "the host writes",
        (Role::Kernel, false) => "a kernel reads",
        (Role::Kernel, true) => "a kernel writes",
        (Role::RegionEnd, _) => "the end of a data region copies back",
        (_, false) => "a copy reads",
        (_, true) => "a copy writes",
    }
}
