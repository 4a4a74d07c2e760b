//! The runtime's events, in a file for each process that survives a crash.
//!
//! A [`Writer`] appends to a shared mapping of its file, so a record is the kernel's to keep as
//! soon as it is written. The file is a row of frames, each a little-endian `u32` length and that
//! many bytes of [`postcard`], padded to four bytes. The first holds a [`Header`], the others a
//! [`Record`] each. A length of zero ends the file.

mod event;
mod read;
pub mod tally;
pub mod timeline;
mod write;

use serde::{Deserialize, Serialize};

pub use event::{Direction, Directive, Event, Mapping, MemoryKind};
pub use read::{Journal, ReadError};
pub use write::{Writer, now};

/// The environment variable that names the folder for the files. Unset, none is written.
pub const VARIABLE: &str = "SIMRUN_EVENTS";

/// The stream of the core's [`Event`]s. A stream's name is the extension of its files.
pub const EVENTS: &str = "events";

/// Starts a file's first frame. Raise it when a stream's records change.
const VERSION: u32 = 1;

/// The length of a frame that only says that the next one starts the next chunk.
const SKIP: u32 = u32::MAX;

/// The length that ends a file whose writer could not go on.
const CUT_SHORT: u32 = u32::MAX - 1;

/// A file grows by this many bytes at a time, and no frame lies in two chunks.
const CHUNK: usize = 1 << 20;

const LENGTH_SIZE: usize = size_of::<u32>();

/// The process that wrote a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// Its process id.
    pub process: u32,
    /// Its [`rank`].
    pub rank: Option<u32>,
    /// When it made the file, on the clock of [`Record::time`].
    pub time: u64,
}

/// Something that happened, and when and where. A file's records are in order of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record<T> {
    /// Nanoseconds on `CLOCK_MONOTONIC`, which all processes of a machine share.
    pub time: u64,
    /// The kernel's id of the thread.
    pub thread: u32,
    /// What happened.
    pub what: T,
}

/// This process's rank, if an MPI launcher or Slurm started it.
pub fn rank() -> Option<u32> {
    // Slurm's comes last: every rank inherits it from a batch script that calls mpirun.
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"]
        .into_iter()
        .find_map(|name| simrun_sys::environment::at_start(name)?.to_str()?.trim().parse().ok())
}
