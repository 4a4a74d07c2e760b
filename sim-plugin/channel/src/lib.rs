//! Shared memory, and the commands that travel through it from a program to a virtual device.
//!
//! A [`Channel`] is a set of lanes. A caller takes a free lane, posts one [`Command`] and waits for
//! the answer. Each lane has a thread of its own on the other side, so a kernel that waits for
//! another holds up nothing. The `turn` module has the protocol of one lane.

#![cfg_attr(loom, allow(unused, reason = "the models leave out waiting awake"))]

mod channel;
mod client;
mod command;

mod patience;
mod server;
#[cfg_attr(loom, path = "sync_loom.rs")]
mod sync;
mod text;

mod turn;

pub use channel::{Channel, LastWords, MAX_ARGUMENTS, Parcel};
pub use client::Client;
pub use command::{Command, Protection, outcome_of, status_of};
pub use server::serve;
pub use simrun_sys::{Access, Mapping, PAGE, memory_file};
pub use sync::spawn;
pub use text::Text;
pub use turn::Closed;

/// The descriptors that the device process finds open when it starts.
pub mod descriptor {
    /// The memory of the [`Channel`](crate::Channel).
    pub const CHANNEL: i32 = 3;
    /// The device's memory.
    pub const ARENA: i32 = 4;
    /// The memory that the program and all its devices share.
    pub const POOL: i32 = 5;
}
