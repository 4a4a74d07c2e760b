//! Why a device operation failed.

/// The result of a plugin or device operation.
pub type Result<T> = std::result::Result<T, Error>;

/// The class of a failure, which decides what the runtime does next.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum ErrorKind {
    /// The operation failed; the device may still work.
    Failed = 1,
    /// The device does not offer this operation, and nothing was done.
    Unsupported = 2,
    /// The device has no room for an allocation.
    OutOfMemory = 3,
    /// An image is malformed, lacks a symbol or needs something that the device cannot give.
    BadImage = 4,
    /// The program passed a bad address or size.
    InvalidArgument = 5,
    /// A kernel started and crashed.
    KernelFault = 6,
    /// The device is gone, with its memory. Every later operation fails likewise.
    Lost = 7,
}

/// A failure and its cause. The runtime adds the device, the source line and the variable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The class of the failure.
    pub kind: ErrorKind,
    /// The cause, for the user: lower case, with no full stop.
    pub message: String,
    /// Whether the user asked for this failure, as with a scenario's fault. A virtual device that fails
    /// for any other reason stops the run, where the host would otherwise take its place.
    pub is_injected: bool,
}

impl Error {
    /// A failure of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), is_injected: false }
    }

    /// A failure that the user asked for.
    pub fn injected(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { is_injected: true, ..Self::new(kind, message) }
    }

    /// The answer to an optional operation that a device does not offer.
    pub const fn unsupported() -> Self {
        // No text, so that asking on a hot path does not allocate.
        Self { kind: ErrorKind::Unsupported, message: String::new(), is_injected: false }
    }
}
