//! The device's side of a channel.

use std::io;
use std::sync::Arc;

use simrun_sys::scheduler;

use crate::patience::Patience;
use crate::turn::Side;
use crate::{Channel, Command, spawn};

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
