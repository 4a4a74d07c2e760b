//! What can end a kernel early.

use std::fmt;

use crate::memory::Place;

/// Why a kernel has stopped, and where.
#[derive(Clone, Debug)]
pub struct Fault {
    /// What went wrong.
    pub cause: Cause,
    /// The thread that it happened to.
    pub thread: ThreadId,
    /// That thread's instruction and its callers, the innermost first.
    pub stack: Vec<SourceFrame>,
    /// The size of the device's heap, if a `malloc` of this kernel has failed for lack of room.
    pub exhausted_heap: Option<usize>,
}

impl Fault {
    pub(crate) fn new(cause: Cause, thread: ThreadId, stack: Vec<SourceFrame>) -> Box<Self> {
        Box::new(Self { cause, thread, stack, exhausted_heap: None })
    }
}

/// A thread of a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThreadId {
    /// Its block's place in the grid.
    pub block: [u32; 3],
    /// Its own place in that block.
    pub thread: [u32; 3],
}

/// A function on a thread's stack, or a call that was inlined into it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// The symbol of the function, unless it was inlined.
    pub function: Option<String>,
    /// The source file, if the code has line information.
    pub file: Option<String>,
    /// The line in it, or zero.
    pub line: u32,
    /// The column in that line, or zero.
    pub column: u32,
}

/// What a thread did with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    /// It loaded from it.
    Read,
    /// It stored to it.
    Write,
    /// It updated it atomically.
    Update,
    /// It called it as a function.
    Call,
    /// It passed it to `free`.
    Free,
}

/// What went wrong in a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// An address was used in a way that it does not allow.
    ///
    /// If the access lies wholly inside the allocation of its place, then that is another GPU's, or
    /// constant, or of another state space than the instruction's. Atomics are not allowed on a stack.
    BadAccess {
        /// What was tried.
        kind: AccessKind,
        /// The address, in its generic form.
        address: usize,
        /// How many bytes were to be read or written.
        size: usize,
        /// What the address is.
        place: Place,
    },
    /// An address that was made from that of a local variable lay outside the variable.
    OutsideLocal {
        /// What was tried.
        kind: AccessKind,
        /// Whether it lay before the variable's start, and not past its end.
        is_before: bool,
    },
    /// A valid address was not a multiple of the size of the access.
    Misaligned {
        /// What was tried.
        kind: AccessKind,
        /// The address, in its generic form.
        address: usize,
        /// What it had to be a multiple of.
        align: usize,
        /// What the address is.
        place: Place,
    },
    /// The `trap` instruction ran, as it does for `abort`.
    Trap,
    /// An `assert` failed. The text is the line that CUDA prints for it.
    Assertion(String),
    /// A thread needed more stack than it has.
    StackOverflow {
        /// The limit that it passed, in bytes.
        limit: usize,
        /// Whether that is [`crate::Settings::stack_bytes`], rather than the most that any GPU has.
        can_be_raised: bool,
    },
    /// Threads wait for something that cannot happen.
    Deadlock(Deadlock),
    /// A function has an instruction that is malformed or not supported.
    Unsupported(simrun_ptx::Error),
    /// The launch does not suit its kernel or the GPU, for this reason.
    BadLaunch(String),
}

/// What the threads in a deadlock wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadlock {
    /// They wait at a barrier for threads of their block that wait somewhere else.
    Barrier,
    /// They wait at a warp's shuffle, vote or barrier for lanes that wait somewhere else.
    Warp,
    /// They go round a loop for ever, since nobody is left who could change what they read.
    Loop {
        /// How many blocks are resident.
        resident: u64,
        /// How many more cannot start until one of those ends.
        unstarted: u64,
    },
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadAccess { address, .. } => write!(f, "an invalid use of address {address:#x}"),
            Self::OutsideLocal { is_before: true, .. } => {
                f.write_str("memory before the start of a local variable")
            }
            Self::OutsideLocal { .. } => f.write_str("memory past the end of a local variable"),
            Self::Misaligned { address, align, .. } => {
                write!(f, "address {address:#x} is not a multiple of {align}")
            }
            Self::Trap => f.write_str("the kernel ran a trap instruction"),
            Self::Assertion(text) | Self::BadLaunch(text) => f.write_str(text),
            Self::StackOverflow { limit, .. } => {
                write!(f, "a thread overflowed its stack of {limit} bytes")
            }
            Self::Deadlock(Deadlock::Barrier) => {
                f.write_str("threads wait at a barrier that others of their team never reach")
            }
            Self::Deadlock(Deadlock::Warp) => {
                f.write_str("threads wait for others of their warp, which wait somewhere else")
            }
            Self::Deadlock(Deadlock::Loop { .. }) => {
                f.write_str("threads wait in a loop for a change that nobody is left to make")
            }
            Self::Unsupported(error) => error.fmt(f),
        }
    }
}

/// Why a step has not simply ended. The warp adds the thread's stack to either.
pub(crate) enum Stop {
    Fault {
        lane: usize,
        cause: Cause,
    },
    /// The checks have found the first violation by this pair of sites. The kernel goes on.
    Violation([u32; 2]),
}

/// It is boxed so that the common result fits a register.
pub(crate) type StepResult<T = ()> = Result<T, Box<Stop>>;

#[cold]
pub(crate) fn stop<T>(lane: usize, cause: Cause) -> StepResult<T> {
    Err(Box::new(Stop::Fault { lane, cause }))
}
