//! What a thread that works in short bursts asks of Linux's scheduler.

/// Asks for the shortest time slice, which Linux grants since 6.12. The thread then runs ahead of a
/// busy one when it wakes, and gives up little when it yields. Those that it starts get the usual slice.
pub fn shorten() {
    const SHORTEST_NANOSECONDS: u64 = 100_000;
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
            attributes.sched_runtime = SHORTEST_NANOSECONDS;
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
