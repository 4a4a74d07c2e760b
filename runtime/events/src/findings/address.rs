//! What an address is to a virtual device, and the findings for using it wrongly.
//!
//! Both kinds of virtual device word these findings here, so that a mistake reads the same on each.

use std::fmt;

use serde::{Deserialize, Serialize};
use simrun_sys::PAGE;

use super::{Kind, RawFinding};

const WRONG_DEVICE_HELP: &str =
    "check that each pointer goes with the number of the device that holds it";

/// The finding for using an address as device memory although it is `place`. `act` begins its
/// message, as in "the kernel read".
pub fn misuse(act: &str, address: usize, place: AddressKind) -> RawFinding {
    let (kind, what) = match place {
        AddressKind::Host => (Kind::HostPointerOnDevice, "host memory"),
        AddressKind::OtherDevice(_) => (Kind::WrongDevice, "another device's memory"),
        AddressKind::Allocation { start, size, is_live: false, .. }
            if (start..start + size).contains(&address) =>
        {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        AddressKind::Unallocated { was_used: true, .. } => {
            (Kind::UseAfterFree, "device memory that has been freed")
        }
        AddressKind::Allocation { start, .. } | AddressKind::Variable { start, .. }
            if address < start =>
        {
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
        AddressKind::Allocation { start, size, .. } | AddressKind::Variable { start, size, .. } => {
            Some(start..start + size)
        }
        _ => None,
    };
    let notes = vec![format!("address {address:#x} is {place}")];
    RawFinding { address: Some(address), allocation, notes, ..raw }
}

/// The finding for a kernel's access to an address that it cannot reach.
pub fn kernel_access(kind: AccessKind, address: usize, place: AddressKind) -> RawFinding {
    let help = (kind == AccessKind::Jump).then(|| {
        "declare the function with `declare target indirect`, or take its address on the device"
            .into()
    });
    RawFinding { help, ..misuse(&format!("the kernel {kind}"), address, place) }
}

/// The finding for the host's access to device memory.
pub fn host_access(kind: AccessKind, address: usize, place: AddressKind) -> RawFinding {
    let message = format!("the host {kind} device memory");
    about(RawFinding::new(Kind::DevicePointerOnHost, message), address, place)
}

/// The finding for a copy or fill whose device end does not lie in one object of its device. There is
/// none for a null pointer or a stray number, since the error that the routine returns is enough.
pub fn bad_device_end(address: usize, len: usize, place: AddressKind) -> Option<RawFinding> {
    let act = match place {
        AddressKind::Null | AddressKind::Unmapped => return None,
        _ if place.is_inside() => format!("a copy or fill of {len} bytes reaches"),
        _ => format!("the device's end of a copy or fill of {len} bytes is in"),
    };
    let help = matches!(place, AddressKind::Host).then(|| WRONG_DEVICE_HELP.into());
    Some(RawFinding { help, ..misuse(&act, address, place) })
}

/// The finding for a copy whose host end is in device memory.
pub fn bad_host_end(address: usize, len: usize, place: AddressKind) -> RawFinding {
    let message = format!("the host's end of a copy of {len} bytes is in device memory");
    let raw = RawFinding::new(Kind::DevicePointerOnHost, message);
    about(RawFinding { help: Some(WRONG_DEVICE_HELP.into()), ..raw }, address, place)
}

/// What an instruction tried to do with an address. It displays as a verb in the past tense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum AccessKind {
    /// A load.
    #[strum(to_string = "read")]
    Read,
    /// A store.
    #[strum(to_string = "wrote to")]
    Write,
    /// A call or a jump.
    #[strum(to_string = "jumped to")]
    Jump,
}

/// What an address is to one device. It displays as the end of a sentence that begins "it is".
/// Nothing about it allocates, so a signal handler may use it.
#[derive(Clone, Copy, Debug)]
pub enum AddressKind {
    /// In the first page.
    Null,
    /// In or near an allocation.
    Allocation {
        /// The memory that it is in, such as `device` or `shared`.
        heap: &'static str,
        /// The address itself.
        address: usize,
        /// The allocation's first address.
        start: usize,
        /// Its size in bytes.
        size: usize,
        /// False if it has been freed.
        is_live: bool,
    },
    /// In the device's memory, far from any allocation.
    Unallocated {
        /// The memory that it is in.
        heap: &'static str,
        /// Whether allocations have lain there.
        was_used: bool,
    },
    /// In or near a variable of an image.
    Variable {
        /// The address itself.
        address: usize,
        /// The variable's first address.
        start: usize,
        /// Its size in bytes.
        size: usize,
    },
    /// In the memory of the virtual device with this index.
    OtherDevice(u32),
    /// In the program's own memory.
    Host,
    /// In no memory at all.
    Unmapped,
}

impl AddressKind {
    /// Whether it lies in a live allocation or a variable.
    pub fn is_inside(&self) -> bool {
        match *self {
            Self::Allocation { address, start, size, is_live: true, .. }
            | Self::Variable { address, start, size } => address.wrapping_sub(start) < size,
            _ => false,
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
            Self::Allocation { heap, address, start, size, is_live } => {
                let end = start + size;
                match address {
                    _ if !is_live => write!(f, "freed {heap} memory, once an allocation")?,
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
                match address.checked_sub(start) {
                    None => write!(f, "{} bytes before", start - address)?,
                    Some(offset) if offset < size => write!(f, "{offset} bytes into")?,
                    Some(offset) => write!(f, "{} bytes past the end of", offset - size)?,
                }
                write!(f, " a device variable of {size} bytes")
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
