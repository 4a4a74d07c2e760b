//! The teams and threads of a kernel, for clang and flang alike.
//!
//! libomp forms no more teams than the machine has processors, so its teams are not used. A *league*
//! of any size is run here, a few teams at a time, on threads that libomp takes for initial threads.
//! Within a team, the threads of a parallel region, tasks and synchronisation are libomp's, but the
//! size of each region is decided here.
//!
//! The compilers differ in who starts the league. A kernel from clang starts it itself, by calling
//! `__kmpc_fork_teams`. A kernel from flang is the code of one team, so the launch starts it.

mod combined;
mod league;
mod loops;
mod parallel;
mod pool;
mod shape;

pub(crate) use combined::{forget_combined_loops, note_routine};
pub(crate) use league::{Launch, run_each_team, run_initial_thread};
pub use parallel::stop_if_libomp_lacks_threads;

/// The device's version of a routine that concerns teams or threads. All of them need libomp.
pub(crate) fn find(name: &str) -> Option<usize> {
    let function = league::find(name).or_else(|| parallel::find(name));
    function.or_else(|| loops::find(name)).map(|function| function as usize)
}

/// Whether this is a routine that would share a loop among libomp's own teams, and so give each of
/// ours the whole loop. No supported compiler calls one in a kernel.
pub(crate) fn needs_libomp_teams(name: &str) -> bool {
    name.starts_with("__kmpc_dist_") || name.starts_with("__kmpc_team_static_init")
}
