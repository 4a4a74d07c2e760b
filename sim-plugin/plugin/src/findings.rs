//! Turns the program's mistakes into findings, and hands them to the runtime.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use simrun_events::findings::{Kind, RawFinding};
use simrun_plugin_api::{Reporter, Urgency};
use simrun_sim_executor::crash::Cause;

use crate::family::Family;
use crate::heap::{Block, Damage};
use crate::lock;
use crate::place::Place;

static REPORTER: OnceLock<Reporter> = OnceLock::new();
static FAMILY: Mutex<Weak<Family>> = Mutex::new(Weak::new());
/// Where each image has been loaded, and the file that it came from.
static IMAGES: Mutex<Vec<(usize, &'static str)>> = Mutex::new(Vec::new());

pub fn connect(reporter: Reporter) {
    REPORTER.get_or_init(|| reporter);
}

pub fn reporter() -> Option<Reporter> {
    REPORTER.get().copied()
}

pub fn image_at(instruction: usize) -> Option<(usize, &'static str)> {
    lock(&IMAGES).iter().copied().filter(|(start, _)| *start <= instruction).max()
}

pub fn family() -> Option<Arc<Family>> {
    lock(&FAMILY).upgrade()
}

pub fn watch(family: &Arc<Family>) {
    *lock(&FAMILY) = Arc::downgrade(family);
}

pub fn add_image(base: usize, origin: &str) {
    let mut images = lock(&IMAGES);
    let known = images.iter().map(|(_, path)| *path).find(|path| *path == origin);
    images.retain(|(at, _)| *at != base);
    images.push((base, known.unwrap_or_else(|| origin.to_owned().leak())));
}

/// Leaves a raw finding for the runtime. False if nobody listens.
#[cold]
pub fn note(raw: impl FnOnce() -> RawFinding) -> bool {
    reporter().map(|reporter| raw().send(reporter, Urgency::OnReturn)).is_some()
}

/// The same for a mistake that makes the operation in progress fail.
#[cold]
pub fn note_cause(raw: impl FnOnce() -> RawFinding) {
    note(|| RawFinding { fails_operation: true, ..raw() });
}

/// The mistake of using an address that is `place` as device memory. `act` is "the kernel read".
pub fn misuse(act: &str, address: usize, place: Place) -> RawFinding {
    let (kind, what) = match place {
        Place::Host => (Kind::HostPointerOnDevice, "host memory"),
        Place::OtherDevice(_) => (Kind::WrongDevice, "another device's memory"),
        Place::Allocation { block, .. } if block.was_freed_at(address) => {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        Place::Unallocated { was_used: true, .. } => {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        Place::Allocation { block, .. } if address < block.start => {
            (Kind::OutOfBounds, "memory before the start of its data")
        }
        Place::Allocation { .. } | Place::Variable { .. } => {
            (Kind::OutOfBounds, "memory past the end of its data")
        }
        Place::Unallocated { .. } => (Kind::OutOfBounds, "device memory outside any allocation"),
        Place::Null => (Kind::DeviceFault, "a null pointer's address"),
        Place::Unmapped => (Kind::DeviceFault, "an address that is no memory at all"),
    };
    about(RawFinding::new(kind, format!("{act} {what}")), address, place)
}

/// Adds what is known of the address that a raw finding concerns.
pub fn about(raw: RawFinding, address: usize, place: Place) -> RawFinding {
    let allocation = match place {
        Place::Allocation { block: Block { start, size, .. }, .. }
        | Place::Variable { start, size, .. } => Some(start..start + size),
        _ => None,
    };
    let notes = vec![format!("address {address:#x} is {place}")];
    RawFinding { address: Some(address), allocation, notes, ..raw }
}

/// A kernel's crash. `access` is what it tried with which address, if it crashed on one.
pub fn crash(description: &str, access: Option<(&str, usize, Place)>) -> RawFinding {
    match access {
        Some((_, _, place @ (Place::Null | Place::Unmapped))) => {
            RawFinding::new(Kind::DeviceFault, format!("{description}, which is {place}"))
        }
        Some((verb, address, place)) if verb != Cause::JUMP || matches!(place, Place::Host) => {
            let help = (verb == Cause::JUMP).then(|| {
                "declare the function with `declare target indirect`, or take its address on the device".into()
            });
            RawFinding { help, ..misuse(&format!("the kernel {verb}"), address, place) }
        }
        _ => RawFinding::new(Kind::DeviceFault, description),
    }
}

/// A write outside an allocation, found by what it did to a canary.
pub fn damage(damage: Damage) -> RawFinding {
    let Damage { block: Block { start, size, .. }, .. } = damage;
    let notes = vec![format!("{damage}; `simrun cc --check` finds the statement")];
    let message = format!("a kernel wrote {} of its data", damage.side());
    let raw = RawFinding::new(Kind::OutOfBounds, message);
    RawFinding { allocation: Some(start..start + size), notes, is_aftermath: true, ..raw }
}
