//! Requests to allocate and copy memory.

use crate::{DeviceAddr, HostAddr};

/// Where memory lives, and who can reach it.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum MemoryKind {
    /// On the device, for its kernels alone.
    Device = 0,
    /// On the host; the program and kernels reach it at the same address.
    Host = 1,
    /// Free to migrate; the program and kernels reach it at the same address.
    Shared = 2,
}

/// A request for memory, met by any address with `address % align == offset`.
///
/// The offset lets the copy of a part of an object keep the alignment of the whole.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// The number of bytes: at least 1, and possibly absurd.
    pub size: usize,
    /// A power of two, at most [`Allocation::MAX_ALIGN`].
    pub align: usize,
    /// Less than `align`.
    pub offset: usize,
}

impl Allocation {
    /// The largest alignment that the runtime asks for.
    pub const MAX_ALIGN: usize = 4096;

    /// A request for `size` bytes, aligned as `malloc` would.
    pub const fn new(kind: MemoryKind, size: usize) -> Self {
        Self { kind, size, align: 16, offset: 0 }
    }
}

/// One allocation of a batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// What is asked for.
    pub request: Allocation,
    /// Whether a copy will write all of it before anything reads it.
    pub is_overwritten: bool,
    /// The device's answer.
    pub address: DeviceAddr,
}

/// One copy of a batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Its ends.
    pub route: Route,
    /// Its length in bytes.
    pub len: usize,
}

/// The two ends of a copy.
#[repr(C, u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Route {
    /// From the host to this device.
    ToDevice {
        /// The first byte to read.
        from: HostAddr,
        /// The first byte to write.
        to: DeviceAddr,
    },
    /// From this device to the host.
    FromDevice {
        /// The first byte to read.
        from: DeviceAddr,
        /// The first byte to write.
        to: HostAddr,
    },
    /// Within this device. The two ranges do not overlap.
    OnDevice {
        /// The first byte to read.
        from: DeviceAddr,
        /// The first byte to write.
        to: DeviceAddr,
    },
    /// From this device to the started device with index `peer` in the same plugin. A device may
    /// answer `Unsupported`; the runtime then copies through the host.
    ToPeer {
        /// The first byte to read.
        from: DeviceAddr,
        /// The first byte to write.
        to: DeviceAddr,
        /// The other device's index.
        peer: u32,
    },
}

impl Route {
    /// This route with its source and its destination moved on by so many bytes.
    #[must_use]
    pub fn advanced(self, source: usize, destination: usize) -> Self {
        use Route::*;
        match self {
            ToDevice { from, to } => ToDevice { from: from + source, to: to + destination },
            FromDevice { from, to } => FromDevice { from: from + source, to: to + destination },
            OnDevice { from, to } => OnDevice { from: from + source, to: to + destination },
            ToPeer { from, to, peer } => ToPeer { from: from + source, to: to + destination, peer },
        }
    }
}

/// The shape of a two-dimensional copy. Nothing is zero, and each pitch is at least `width`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rows {
    /// The bytes copied from each row.
    pub width: usize,
    /// The number of rows.
    pub count: usize,
    /// The bytes from one source row to the next.
    pub from_pitch: usize,
    /// The bytes from one destination row to the next.
    pub to_pitch: usize,
}

impl Rows {
    /// One row of `len` bytes.
    pub const fn one(len: usize) -> Self {
        Self { width: len, count: 1, from_pitch: len, to_pitch: len }
    }

    /// The number of bytes that are copied.
    pub const fn bytes(self) -> usize {
        self.width.saturating_mul(self.count)
    }
}
