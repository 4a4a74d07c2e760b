//! Turns the program's mistakes into findings, and hands those to the runtime.

use std::sync::{Mutex, OnceLock};

use simrun_events::findings::{AddressKind, Kind, RawFinding, address};
use simrun_plugin_api::{Reporter, Urgency};
use simrun_sys::lock;

use crate::failure::{AccessKind, Cause, Failure};
use crate::heap::{Block, Damage};

static REPORTER: OnceLock<Reporter> = OnceLock::new();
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

pub fn add_image(base: usize, origin: &str) {
    let mut images = lock(&IMAGES);
    let known = images.iter().map(|(_, path)| *path).find(|path| *path == origin);
    images.retain(|(at, _)| *at != base);
    images.push((base, known.unwrap_or_else(|| origin.to_owned().leak())));
}

/// Hands a finding to the runtime, which reports it when the operation returns. Returns false if no
/// runtime is connected.
#[cold]
pub fn report(raw: impl FnOnce() -> RawFinding) -> bool {
    reporter().map(|reporter| raw().send(reporter, Urgency::OnReturn)).is_some()
}

/// Hands over a finding that makes the operation in progress fail.
#[cold]
pub fn report_failure(raw: impl FnOnce() -> RawFinding) {
    report(|| RawFinding { fails_operation: true, ..raw() });
}

/// A kernel's crash. `access` is what it tried with which address, if it crashed on one.
pub fn crash(cause: Cause, access: Option<(AccessKind, usize, AddressKind)>) -> RawFinding {
    let description = Failure::Crash(cause).to_string();
    match access {
        Some((_, _, place @ (AddressKind::Null | AddressKind::Unmapped))) => {
            RawFinding::new(Kind::DeviceFault, format!("{description}, which is {place}"))
        }
        Some((kind, address, place))
            if kind != AccessKind::Jump || matches!(place, AddressKind::Host) =>
        {
            address::kernel_access(kind, address, place)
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
    RawFinding { allocation: Some(start..start + size), notes, is_damaged_canary: true, ..raw }
}
