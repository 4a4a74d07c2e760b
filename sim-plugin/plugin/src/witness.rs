//! Tells the runtime of the program's mistakes, as `simrun_findings::Witness` describes.

use std::ffi::{CStr, CString, c_char};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use simrun_findings::{Kind, Sighting, Sink, Witness};
use simrun_plugin_api::DeviceAddr;
use simrun_sim_executor::crash::Cause;

use crate::family::Family;
use crate::heap::{Block, Damage};
use crate::lock;
use crate::place::Place;

static SINK: OnceLock<Sink> = OnceLock::new();
static FAMILY: Mutex<Weak<Family>> = Mutex::new(Weak::new());
/// Where each image has been loaded, and the file that it came from.
static IMAGES: Mutex<Vec<(usize, &'static CStr)>> = Mutex::new(Vec::new());

#[unsafe(export_name = "simrun_plugin_witness")]
static WITNESS: Witness = Witness { connect, image_at, view };

extern "C" fn connect(sink: Sink) {
    SINK.get_or_init(|| sink);
}

extern "C" fn image_at(instruction: usize, base: &mut usize) -> *const c_char {
    let images = lock(&IMAGES);
    let below = images.iter().filter(|(start, _)| *start <= instruction);
    let Some((start, path)) = below.max_by_key(|(start, _)| *start) else {
        return std::ptr::null();
    };
    *base = *start;
    path.as_ptr()
}

extern "C" fn view(index: u32, address: usize, len: usize) -> *mut u8 {
    let memory = family().and_then(|family| family.member(index));
    memory.and_then(|memory| memory.find(DeviceAddr(address), len)).unwrap_or_default()
}

pub fn sink() -> Option<Sink> {
    SINK.get().copied()
}

pub fn family() -> Option<Arc<Family>> {
    lock(&FAMILY).upgrade()
}

pub fn watch(family: &Arc<Family>) {
    *lock(&FAMILY) = Arc::downgrade(family);
}

pub fn add_image(base: usize, origin: &str) {
    let (mut images, origin) = (lock(&IMAGES), CString::new(origin).unwrap_or_default());
    let known = images.iter().map(|(_, path)| *path).find(|path| **path == *origin);
    images.retain(|(at, _)| *at != base);
    images.push((base, known.unwrap_or_else(|| Box::leak(origin.into_boxed_c_str()))));
}

/// Leaves a sighting for the runtime. False if nobody listens.
#[cold]
pub fn note(sighting: impl FnOnce() -> Sighting) -> bool {
    sink().map(|sink| sink.note(&sighting())).is_some()
}

/// The same for a mistake that makes the operation in progress fail.
#[cold]
pub fn note_cause(sighting: impl FnOnce() -> Sighting) {
    note(|| Sighting { fails_operation: true, ..sighting() });
}

/// The mistake of using an address that is `place` as device memory. `act` is "the kernel read".
pub fn misuse(act: &str, address: usize, place: Place) -> Sighting {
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
    about(Sighting::new(kind, format!("{act} {what}")), address, place)
}

/// Adds what is known of the address that a sighting concerns.
pub fn about(sighting: Sighting, address: usize, place: Place) -> Sighting {
    let allocation = match place {
        Place::Allocation { block: Block { start, size, .. }, .. }
        | Place::Variable { start, size, .. } => Some(start..start + size),
        _ => None,
    };
    let notes = vec![format!("address {address:#x} is {place}")];
    Sighting { address: Some(address), allocation, notes, ..sighting }
}

/// A kernel's crash. `access` is what it tried with which address, if it crashed on one.
pub fn crash(description: &str, access: Option<(&str, usize, Place)>) -> Sighting {
    match access {
        Some((_, _, place @ (Place::Null | Place::Unmapped))) => {
            Sighting::new(Kind::DeviceFault, format!("{description}, which is {place}"))
        }
        Some((verb, address, place)) if verb != Cause::JUMP || matches!(place, Place::Host) => {
            let help = (verb == Cause::JUMP).then(|| {
                "declare the function with `declare target indirect`, or take its address on the device".into()
            });
            Sighting { help, ..misuse(&format!("the kernel {verb}"), address, place) }
        }
        _ => Sighting::new(Kind::DeviceFault, description),
    }
}

/// A write outside an allocation, found by what it did to a canary.
pub fn damage(damage: Damage) -> Sighting {
    let Damage { block: Block { start, size, .. }, .. } = damage;
    let notes = vec![format!("{damage}; `simrun cc --check` finds the statement")];
    let message = format!("a kernel wrote {} of its data", damage.side());
    let sighting = Sighting::new(Kind::OutOfBounds, message);
    Sighting { allocation: Some(start..start + size), notes, is_aftermath: true, ..sighting }
}
