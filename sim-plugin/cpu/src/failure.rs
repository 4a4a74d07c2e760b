//! Why device code or a device process has failed, as values. They become words only when displayed.

use std::ffi::c_int;
use std::fmt;

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
use serde::{Deserialize, Serialize};
pub use simrun_events::findings::AccessKind;

/// Why a device process has ended itself. It leaves this in its channel for the program to read.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    /// The program's code has crashed.
    Crash(Cause),
    /// The process could not do its own work, for this error of the system.
    System(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Crash(cause) => write!(f, "the kernel {cause}"),
            Self::System(error) => write!(f, "the device process failed: {error}"),
        }
    }
}

/// What device code did. It displays as the end of a sentence that begins "the kernel".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// It touched an address that it cannot reach.
    Access {
        /// `SIGSEGV` or `SIGBUS`.
        signal: c_int,
        /// What it tried.
        kind: AccessKind,
        /// The address.
        address: usize,
    },
    /// It overflowed its stack, which has this many bytes.
    StackOverflow(usize),
    /// A thread of a team overflowed the stack that libomp gave it, which left no room for a handler.
    TeamStackOverflow,
    /// It raised a signal that comes with no address.
    Signal(c_int),
    /// It called `exit`.
    Exit(c_int),
    /// It called a routine of the offload runtime.
    HostOnlyRoutine,
}

impl Cause {
    /// What it tried with which address, if it crashed on one.
    pub fn access(self) -> Option<(AccessKind, usize)> {
        match self {
            Self::Access { kind, address, .. } => Some((kind, address)),
            _ => None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Access { signal, kind, address } => {
                let name = if signal == SIGBUS { "SIGBUS" } else { "SIGSEGV" };
                write!(f, "crashed with {name}: it {kind} address {address:#x}")
            }
            Self::StackOverflow(bytes) => {
                write!(f, "crashed with SIGSEGV: it overflowed its stack of {} MiB", bytes >> 20)
            }
            Self::TeamStackOverflow => f.write_str(
                "crashed with SIGSEGV: a team thread overflowed its stack, whose size OMP_STACKSIZE sets",
            ),
            Self::Signal(signal) => f.write_str(match signal {
                SIGSEGV => "crashed with SIGSEGV: it used a pointer that is misaligned or no address at all, such as one read from uninitialised memory",
                SIGBUS => "crashed with SIGBUS: it used an invalid pointer",
                SIGFPE => "crashed with SIGFPE: an arithmetic error, such as an integer division by zero",
                SIGILL => "crashed with SIGILL: an illegal instruction or a trap",
                SIGTRAP => "crashed with SIGTRAP: a breakpoint",
                _ => "aborted with SIGABRT: a failed assertion, an uncaught exception or a call of abort",
            }),
            Self::Exit(status) => write!(f, "called exit({status})"),
            Self::HostOnlyRoutine => f.write_str(
                "called a routine of the offload runtime, such as omp_target_alloc, that only the host may call",
            ),
        }
    }
}
