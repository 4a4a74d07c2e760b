//! The words of each finding.

use std::ops::Range;

use simrun_events::findings::{Frame, Kind, Other, RawFinding, Variable};

use crate::allocations::{Allocation, DeviceMemory};
use crate::construct::Construct;
use crate::device::Violation;
use crate::history::{Accesses, Race, Role};
use crate::mapping::Mapping;
use crate::platform::Access;
use crate::table::Table;

/// A variable's name as a sentence gives it, and as a clause does.
pub fn names(variable: Option<&Variable>) -> (String, &str) {
    match variable.and_then(|variable| variable.name.as_deref()) {
        Some(name) => (format!("`{name}`"), name),
        None => ("the data".into(), "..."),
    }
}

/// Whether a read could be of a struct's padding, which follows a member and ends no later than the
/// next multiple of eight. `simrun-explain` decides whether it is.
fn may_be_padding(kind: Kind, address: usize, len: usize) -> bool {
    kind == Kind::UninitializedRead && !address.is_multiple_of(8) && address % 8 + len <= 8
}

fn position(len: usize, offset: usize) -> String {
    format!("the access is of {len} bytes, and takes in byte {offset}")
}

pub fn on_host(kind: Kind, mapping: &Mapping, access: Access, stack: Vec<Frame>) -> RawFinding {
    let (device, (name, item)) = (mapping.device, names(Some(&mapping.variable)));
    let (message, help) = match (kind, mapping.copy()) {
        (Kind::StaleRead, Some(_)) => (
            format!(
                "the host read an old value of {name}, which device {device} has since changed"
            ),
            format!(
                "add `#pragma omp target update from({item})` before this: while data stays mapped, `from` alone copies nothing"
            ),
        ),
        (Kind::StaleRead, None) => (
            format!(
                "the host read an old value of {name}: the changes of device {device} were never copied back"
            ),
            format!("map it with `tofrom`, as in `map(tofrom: {item})`"),
        ),
        _ => (
            format!("the host read bytes of {name} that were copied back undefined"),
            format!("use `map(tofrom: {item})`, or copy back only the part that the device writes"),
        ),
    };
    RawFinding {
        stack,
        may_be_padding: may_be_padding(kind, access.address, access.len),
        device: Some(device),
        variable: Some((*mapping.variable).clone()),
        notes: vec![position(access.len, access.address.saturating_sub(mapping.host.start))],
        help: Some(help),
        ..RawFinding::new(kind, message)
    }
}

pub fn in_kernel(
    table: &Table,
    memory: &DeviceMemory,
    device: u32,
    violation: Violation,
) -> RawFinding {
    let Violation { kind, address, len, is_write, stack } = violation;
    let verb = if is_write { "wrote" } else { "read" };
    // A byte just outside a live allocation is an overrun, whatever lay there once.
    let is_beside = |it: &Allocation| {
        it.bytes.start.saturating_sub(256) <= address && address < it.bytes.end + 256
    };
    let near = memory.nearest(device, address);
    let freed =
        memory.freed(address).filter(|_| kind == Kind::OutOfBounds && !near.is_some_and(is_beside));
    let kind = if freed.is_some() { Kind::UseAfterFree } else { kind };
    let mapped = table
        .translate(device, address)
        .map(|(mapping, at)| ((*mapping.variable).clone(), at - mapping.host.start));
    let allocation = freed.or(near);
    let bytes = allocation.map_or(0..0, |it| it.bytes.clone());
    let (variable, offset) = match mapped {
        Some((variable, offset)) => (Some(variable), offset),
        None => (allocation.and_then(|it| it.variable.clone()), address.wrapping_sub(bytes.start)),
    };
    let (name, item) = names(variable.as_ref());
    let mut note = position(len, offset);
    let (message, help) = match kind {
        Kind::UninitializedRead => (
            format!("the kernel read bytes of {name} that nothing has written on the device"),
            None,
        ),
        Kind::StaleRead => (
            format!("the kernel read an old value of {name}, which the host has since changed"),
            Some(format!(
                "add `#pragma omp target update to({item})` before the kernel: while data stays mapped, `to` alone copies nothing"
            )),
        ),
        Kind::UseAfterFree => (format!("the kernel {verb} {name} after it was freed"), None),
        _ if address < bytes.start => {
            note = format!(
                "the access is of {len} bytes, {} before the first of {}",
                bytes.start - address,
                bytes.len()
            );
            (format!("the kernel {verb} before the start of {name}"), None)
        }
        _ => {
            note = format!(
                "the access is of {len} bytes, and reaches byte {offset} of {}",
                bytes.len()
            );
            (format!("the kernel {verb} past the end of {name}"), None)
        }
    };
    let may_be_padding = may_be_padding(kind, address, len);
    RawFinding {
        // A write also damages a canary. The allocation lets the runtime see that as the same mistake.
        allocation: (is_write && kind == Kind::OutOfBounds).then_some(bytes),
        stack,
        variable,
        notes: vec![note],
        help,
        may_be_padding,
        ..RawFinding::new(kind, message)
    }
}

pub fn longer_than_object(
    construct: &Construct,
    name: Option<String>,
    bytes: &Range<usize>,
    object: &Range<usize>,
    callers: Vec<Frame>,
) -> RawFinding {
    let (site, device) = (&construct.site, construct.device);
    let variable = Variable { name, bytes: bytes.len(), mapped_at: site.clone() };
    let message =
        format!("{} reaches outside its object on the host's heap", names(Some(&variable)).0);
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
        help: Some("a section is `[first:length]`, counted in elements, not bytes".into()),
        ..RawFinding::new(Kind::OutOfBounds, message)
    }
}

/// `host_frames` gives the frame of an instruction of the host's.
pub fn race(race: &Race, host_frames: impl Fn(usize) -> Vec<Frame>) -> RawFinding {
    let Race([(actor, accesses), (other_actor, other_accesses)]) = race;
    let name = names(race.variable()).0;
    let (whose, help) = match accesses.role {
        Role::Host => (
            "a nowait",
            "wait for the construct first, with `taskwait` or a `depend` clause on both",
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
