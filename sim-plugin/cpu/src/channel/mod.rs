//! Shared memory, and the commands that travel through it from a program to a virtual device.
//!
//! A [`Channel`] is a set of lanes. A caller takes a free lane, posts one [`Command`] and waits for
//! the answer. Each lane has a thread of its own on the other side, so a kernel that waits for
//! another holds up nothing. The `turn` module has the protocol of one lane.

mod command;
mod layout;
#[cfg_attr(loom, path = "sync_loom.rs")]
mod sync;
mod turn;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use simrun_sys::scheduler;

pub use command::{Command, outcome_of, status_of};
use layout::LANES;
pub use layout::{Channel, MAX_ARGUMENTS, Parcel};
use sync::{AtomicBool, Ordering, spawn};
pub use turn::Closed;
use turn::{Patience, Side};

/// The descriptors that the device process finds open when it starts.
pub mod descriptor {
    /// The memory of the [`Channel`](super::Channel).
    pub const CHANNEL: i32 = 3;
    /// The device's memory.
    pub const ARENA: i32 = 4;
    /// The memory that the program and all its devices share.
    pub const POOL: i32 = 5;
}

/// The client's own state for a lane.
#[derive(Default)]
#[repr(align(64))]
struct Seat {
    taken: AtomicBool,
    patience: Patience,
}

/// Sends commands from any number of threads.
pub struct Client {
    channel: Arc<Channel>,
    seats: Box<[Seat]>,
}

impl Client {
    /// The one client of a channel.
    pub fn new(channel: Arc<Channel>) -> Self {
        // SAFETY: all zeros is a free seat.
        Self { channel, seats: unsafe { sync::zeroed(LANES) } }
    }

    /// The channel.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Sends a command, with at most [`MAX_ARGUMENTS`], and waits for its answer.
    #[inline]
    pub fn call(&self, command: Command<'_>) -> Result<u64, Closed> {
        let index = self.take_seat();
        let (seat, lane) = (&self.seats[index], self.channel.lane(index));
        self.channel.want_lanes(index as u32 + 1);
        command.encode(|first, second| lane.write(first, second));
        lane.turn().pass_to(Side::Server);
        let answered = lane.turn().wait_for(Side::Client, &seat.patience);
        let answer = answered.and_then(|()| lane.read().next().ok_or(Closed));
        seat.taken.store(false, Ordering::Release);
        answer
    }

    /// Takes the lowest free lane, whose thread is the likeliest to be awake.
    #[inline]
    fn take_seat(&self) -> usize {
        let take = |seat: &Seat| {
            !seat.taken.load(Ordering::Relaxed) && !seat.taken.swap(true, Ordering::Acquire)
        };
        loop {
            if let Some(index) = self.seats.iter().position(take) {
                return index;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Answers commands with `handle`, on a thread for each lane in use, until the channel is closed.
pub fn serve<H>(channel: &Arc<Channel>, handle: H) -> io::Result<()>
where
    H: Fn(Command<'_>) -> u64 + Copy + Send + 'static,
{
    let mut lanes = 0;
    while channel.wait_for_demand(lanes) {
        let channel = Arc::clone(channel);
        spawn(c"simrun-kernel", move || serve_lane(&channel, lanes as usize, handle))?;
        lanes += 1;
    }
    Ok(())
}

fn serve_lane(channel: &Channel, index: usize, handle: impl Fn(Command<'_>) -> u64) {
    let (lane, patience) = (channel.lane(index), Patience::default());
    let mut words = Vec::new();
    scheduler::set_time_slice(Some(scheduler::SHORTEST_SLICE));
    while lane.turn().wait_for(Side::Server, &patience).is_ok() {
        words.clear();
        words.extend(lane.read());
        let answer = Command::decode(&words).map_or(libc::EPROTO as u64, &handle);
        lane.write(&[answer], &[]);
        lane.turn().pass_to(Side::Client);
    }
}
