//! Says what an address is, turns the program's mistakes into findings, and hands those to the runtime.

use std::fmt;
use std::sync::{Mutex, OnceLock};

use simrun_events::findings::{Kind, RawFinding};
use simrun_plugin_api::{Reporter, Urgency};
use simrun_sys::{PAGE, lock};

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

/// The finding for using an address as device memory although it is `place`. `act` begins its
/// message, as in "the kernel read".
pub fn misuse(act: &str, address: usize, place: AddressKind) -> RawFinding {
    let (kind, what) = match place {
        AddressKind::Host => (Kind::HostPointerOnDevice, "host memory"),
        AddressKind::OtherDevice(_) => (Kind::WrongDevice, "another device's memory"),
        AddressKind::Allocation { block, .. } if block.was_freed_at(address) => {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        AddressKind::Unallocated { was_used: true, .. } => {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        AddressKind::Allocation { block, .. } if address < block.start => {
            (Kind::OutOfBounds, "memory before the start of its data")
        }
        AddressKind::Allocation { .. } | AddressKind::Variable { .. } => {
            (Kind::OutOfBounds, "memory past the end of its data")
        }
        AddressKind::Unallocated { .. } => {
            (Kind::OutOfBounds, "device memory outside any allocation")
        }
        AddressKind::Null => (Kind::DeviceFault, "a null pointer's address"),
        AddressKind::Unmapped => (Kind::DeviceFault, "an address that is no memory at all"),
    };
    about(RawFinding::new(kind, format!("{act} {what}")), address, place)
}

/// Adds what is known of the address that a raw finding concerns.
pub fn about(raw: RawFinding, address: usize, place: AddressKind) -> RawFinding {
    let allocation = match place {
        AddressKind::Allocation { block: Block { start, size, .. }, .. }
        | AddressKind::Variable { start, size, .. } => Some(start..start + size),
        _ => None,
    };
    let notes = vec![format!("address {address:#x} is {place}")];
    RawFinding { address: Some(address), allocation, notes, ..raw }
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
            let help = (kind == AccessKind::Jump).then(|| {
                "declare the function with `declare target indirect`, or take its address on the device".into()
            });
            RawFinding { help, ..misuse(&format!("the kernel {kind}"), address, place) }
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

/// What an address is to one device. It displays as the end of a sentence that begins "it is".
/// Nothing about it allocates, so a signal handler may use it.
#[derive(Clone, Copy, Debug)]
pub enum AddressKind {
    Null,
    /// In or near an allocation in the memory that `heap` names.
    Allocation {
        heap: &'static str,
        address: usize,
        block: Block,
    },
    Unallocated {
        heap: &'static str,
        /// Whether allocations have lain there.
        was_used: bool,
    },
    Variable {
        address: usize,
        start: usize,
        size: usize,
    },
    OtherDevice(u32),
    Host,
    Unmapped,
}

impl AddressKind {
    /// Whether it lies in a live allocation or a variable.
    pub fn is_inside(&self) -> bool {
        match self {
            Self::Allocation { address, block, .. } => block.holds(*address, 1),
            place => matches!(place, Self::Variable { .. }),
        }
    }

    /// An address that belongs to no device.
    pub fn outside(address: usize) -> Self {
        let mut resident = 0;
        if address < PAGE {
            Self::Null
        // SAFETY: the answer for one page is one byte.
        } else if unsafe { libc::mincore((address & !(PAGE - 1)) as _, 1, &mut resident) } == 0 {
            Self::Host
        } else {
            Self::Unmapped
        }
    }
}

impl fmt::Display for AddressKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Null => f.write_str("a null pointer"),
            Self::Allocation { heap, address, block: Block { start, size, live, .. } } => {
                let end = start + size;
                match address {
                    _ if !live => write!(f, "freed {heap} memory, once an allocation")?,
                    _ if address < start => {
                        write!(f, "{} bytes before a {heap} allocation", start - address)?
                    }
                    _ if address >= end => write!(
                        f,
                        "in the guard {} bytes past the end of a {heap} allocation",
                        address - end
                    )?,
                    _ => write!(f, "{} bytes into a {heap} allocation", address - start)?,
                }
                write!(f, " of {size} bytes at {start:#x}")
            }
            Self::Unallocated { heap, .. } => {
                write!(f, "{heap} memory that is freed or was never allocated")
            }
            Self::Variable { address, start, size } => {
                write!(f, "{} bytes into a device variable of {size} bytes", address - start)
            }
            Self::OtherDevice(index) => {
                write!(f, "memory of another device (virtual device {index})")
            }
            Self::Host => f.write_str("host memory"),
            Self::Unmapped => {
                f.write_str("neither host memory nor a device allocation or variable")
            }
        }
    }
}
