//! What a thread that works in short bursts asks of Linux's scheduler.

use std::time::Duration;

/// The shortest time slice, which Linux grants since 6.12. A thread that has it runs ahead of a busy
/// one when it wakes, and gives up little when it yields.
pub const SHORTEST_SLICE: Duration = Duration::from_micros(100);

/// Asks for a time slice for the calling thread, or for the usual one. The threads that it starts
/// get the usual one.
pub fn set_time_slice(slice: Option<Duration>) {
    // SAFETY: all zeros is a valid `sched_attr`, and both calls are told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        // The reset would take a raised priority from the threads that this one starts.
        if is_known
            && attributes.sched_policy == libc::SCHED_OTHER as u32
            && attributes.sched_nice >= 0
        {
            attributes.sched_runtime = slice.map_or(0, |slice| slice.as_nanos() as u64);
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// How long the calling thread has so far been ready to run while others had the processor.
pub fn time_kept_waiting() -> Option<Duration> {
    let times = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    times.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}
