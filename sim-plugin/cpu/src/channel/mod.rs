//! Shared memory, and the commands that travel through it from a program to a virtual device.
//!
//! A [`Channel`] is an array of command slots. A caller takes a free slot, writes one [`Command`]
//! into it and waits for the answer. Each slot has a server thread of its own, so a kernel that
//! waits for another kernel holds up nothing else. A request that is too large for a slot, such as
//! an image to load, travels in the channel's payload area. The `handoff` module has the protocol
//! of one slot.

mod command;
mod handoff;
mod layout;
#[cfg_attr(loom, path = "sync_loom.rs")]
mod sync;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use simrun_sys::scheduler;

pub use command::{Command, outcome_of, status_of};
pub use handoff::Closed;
use handoff::{AdaptiveBackoff, Side};
use layout::SLOTS;
pub use layout::{Channel, MAX_ARGUMENTS, Payload};
use sync::{AtomicBool, Ordering, spawn};

/// The descriptors that the device process finds open when it starts.
pub mod descriptor {
    /// The memory of the [`Channel`](super::Channel).
    pub const CHANNEL: i32 = 3;
    /// The device's own memory.
    pub const ARENA: i32 = 4;
    /// The memory that the program and all its devices share.
    pub const POOL: i32 = 5;
}

/// The client's own state for a slot.
#[derive(Default)]
#[repr(align(64))]
struct ClientSlot {
    taken: AtomicBool,
    backoff: AdaptiveBackoff,
}

/// Sends commands from any number of threads.
pub struct Client {
    channel: Arc<Channel>,
    states: Box<[ClientSlot]>,
}

impl Client {
    /// The one client of a channel.
    pub fn new(channel: Arc<Channel>) -> Self {
        // SAFETY: all zeros is a free slot.
        Self { channel, states: unsafe { sync::zeroed(SLOTS) } }
    }

    /// The channel.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Sends a command, with at most [`MAX_ARGUMENTS`], and waits for its answer.
    #[inline]
    pub fn call(&self, command: Command<'_>) -> Result<u64, Closed> {
        let index = self.take_slot();
        let (state, slot) = (&self.states[index], self.channel.slot(index));
        self.channel.want_slots(index as u32 + 1);
        command.encode(|first, second| slot.write(first, second));
        slot.handoff().pass_to(Side::Server);
        let answered = slot.handoff().wait_for(Side::Client, &state.backoff);
        let answer = answered.and_then(|()| slot.read().next().ok_or(Closed));
        state.taken.store(false, Ordering::Release);
        answer
    }

    /// Takes the lowest free slot, because its server thread is the likeliest to be awake.
    #[inline]
    fn take_slot(&self) -> usize {
        let take = |state: &ClientSlot| {
            !state.taken.load(Ordering::Relaxed) && !state.taken.swap(true, Ordering::Acquire)
        };
        loop {
            if let Some(index) = self.states.iter().position(take) {
                return index;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Answers commands with `handle`, on a thread for each slot in use, until the channel is closed.
pub fn serve<H>(channel: &Arc<Channel>, handle: H) -> io::Result<()>
where
    H: Fn(Command<'_>) -> u64 + Copy + Send + 'static,
{
    let mut slots = 0;
    while channel.wait_for_demand(slots) {
        let channel = Arc::clone(channel);
        spawn(c"simrun-kernel", move || serve_slot(&channel, slots as usize, handle))?;
        slots += 1;
    }
    Ok(())
}

fn serve_slot(channel: &Channel, index: usize, handle: impl Fn(Command<'_>) -> u64) {
    let (slot, backoff) = (channel.slot(index), AdaptiveBackoff::default());
    let mut words = Vec::new();
    // With a short slice, this thread runs ahead of busy ones when a command wakes it. Without it, the
    // benchmark's `nowait_chain` takes 37% longer (a median of 5.6 µs against 4.1 µs on two cores).
    scheduler::set_time_slice(Some(scheduler::SHORTEST_SLICE));
    while slot.handoff().wait_for(Side::Server, &backoff).is_ok() {
        words.clear();
        words.extend(slot.read());
        let answer = Command::decode(&words).map_or(libc::EPROTO as u64, &handle);
        slot.write(&[answer], &[]);
        slot.handoff().pass_to(Side::Client);
    }
}
