//! The checker's raw findings, in words.

use std::fmt::Arguments;
use std::ops::Range;

use simrun_events::findings::{Kind, RawFinding, SourcePlace, Stack, UNTESTED_STATUS, Variable};
use simrun_events::tally;

use crate::Access;
use crate::device::Taken;
use crate::notes::{Allocation, allocation_near, was_freed};
use crate::pair::{Pair, table};

/// Ends a program that cannot be checked.
pub fn give_up(what: Arguments<'_>) -> ! {
    eprintln!("simrun: error: the checker cannot {what}");
    tally::count(tally::Count::DeviceFailures);
    // SAFETY: ending the process has no preconditions.
    unsafe { libc::_exit(UNTESTED_STATUS) }
}

/// A variable's name for a sentence, and for a clause.
pub fn names(variable: Option<&Variable>) -> (String, &str) {
    match variable.and_then(|variable| variable.name.as_deref()) {
        Some(name) => (format!("`{name}`"), name),
        None => ("the data".into(), "..."),
    }
}

/// Padding follows a member, and ends before the next multiple of eight.
fn may_be_padding(kind: Kind, address: usize, len: usize) -> bool {
    kind == Kind::UninitializedRead && !address.is_multiple_of(8) && address % 8 + len <= 8
}

fn position(len: usize, offset: usize) -> String {
    format!("the access is of {len} bytes, and takes in byte {offset}")
}

pub fn on_host(kind: Kind, pair: &Pair, access: Access) -> RawFinding {
    let (device, (name, item)) = (pair.device, names(Some(&pair.variable)));
    let (message, help) = match (kind, pair.copy()) {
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
        stack: Stack::of_caller(),
        may_be_padding: may_be_padding(kind, access.address, access.len),
        device: Some(device),
        variable: Some((*pair.variable).clone()),
        notes: vec![position(access.len, access.address.saturating_sub(pair.host.start))],
        help: Some(help),
        ..RawFinding::new(kind, message)
    }
}

pub fn in_kernel(device: u32, incident: Taken) -> RawFinding {
    let Taken { kind, address, len, is_write, stack } = incident;
    let verb = if is_write { "wrote" } else { "read" };
    // A byte just outside a live allocation is an overrun, whatever lay there once.
    let is_beside = |it: &Allocation| {
        it.bytes.start.saturating_sub(256) <= address && address < it.bytes.end + 256
    };
    let near = allocation_near(device, address);
    let freed = was_freed(address)
        .filter(|_| kind == Kind::OutOfBounds && !near.as_ref().is_some_and(is_beside));
    let kind = if freed.is_some() { Kind::UseAfterFree } else { kind };
    let mapped = table::read()
        .translate(device, address)
        .map(|(pair, at)| ((*pair.variable).clone(), at - pair.host.start));
    let allocation = freed.or(near);
    let bytes = allocation.as_ref().map_or(0..0, |it| it.bytes.clone());
    let (variable, offset) = match mapped {
        Some((variable, offset)) => (Some(variable), offset),
        None => (allocation.and_then(|it| it.variable), address.wrapping_sub(bytes.start)),
    };
    let (name, item) = names(variable.as_ref());
    let mut note = position(len, offset);
    let (message, help) = match kind {
        Kind::UninitializedRead => (
            format!("the kernel read bytes of {name} that nothing has written on the device"),
            Some(match &variable {
                Some(_) => {
                    format!("copy it in with `map(to: {item})` or `tofrom`, or write it first")
                }
                None => "write the memory before it is read, in a kernel or by a copy".into(),
            }),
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
        // Only a write damages a canary, which the runtime then knows for the same mistake.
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
    bytes: &Range<usize>,
    object: &Range<usize>,
    name: Option<&str>,
    site: &Option<SourcePlace>,
    device: u32,
) -> RawFinding {
    let variable =
        Variable { name: name.map(Into::into), bytes: bytes.len(), mapped_at: site.clone() };
    let message =
        format!("{} reaches outside its object on the host's heap", names(Some(&variable)).0);
    let first = bytes.start.wrapping_sub(object.start) as isize;
    RawFinding {
        construct: site.clone(),
        callers: Stack::of_caller(),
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
