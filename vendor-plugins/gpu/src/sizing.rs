//! How many teams and threads a launch gets.

use simrun_plugin_api::{Convention, Error, ErrorKind, Fallback, LaunchSize, Result};

use crate::environment::{Grid, KernelEnvironment, LaunchEnvironment, Mode};
use crate::settings::Settings;

/// A short loop is given smaller teams until each compute unit has this many teams to run.
const BUSY_TEAMS_PER_UNIT: u64 = 4;

/// What a device allows and prefers for one kernel. Only `max_shared_bytes` can be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The threads of a warp or wavefront.
    pub warp: u32,
    /// The multiprocessors or compute units.
    pub compute_units: u32,
    /// The most threads in a team, lowered to what the driver says of this kernel.
    pub max_threads: u32,
    /// The most teams.
    pub max_teams: u32,
    /// The threads in a team, if the program does not say.
    pub default_threads: u32,
    /// The most teams, if the program does not say.
    pub default_teams: u32,
    /// The most dynamic shared memory that a team can have, beside the kernel's static.
    pub max_shared_bytes: u32,
}

impl Grid {
    /// One thread, as constructors and destructors need.
    pub const SINGLE: Self =
        Self { teams: [1; 3], threads: [1; 3], shared_bytes: 0, fallback: None };

    /// Sizes a launch. A clause overrides the environment variables, as OpenMP specifies.
    ///
    /// Fails if the kernel relies on a size that the device cannot give.
    pub fn choose(
        kernel: &KernelEnvironment,
        asked: &LaunchSize,
        limits: &Limits,
        settings: &Settings,
    ) -> Result<Self> {
        let (shared_bytes, fallback) = match asked.shared_bytes.max(settings.shared_bytes) {
            bytes if bytes > limits.max_shared_bytes && asked.fallback != Fallback::Abort => {
                (0, Some((asked.fallback, bytes)))
            }
            bytes => (bytes, None),
        };
        if kernel.mode == Mode::Bare {
            let at_least_one = |sizes: [u32; 3]| sizes.map(|size| size.max(1));
            let (teams, threads) = (at_least_one(asked.teams), at_least_one(asked.threads));
            let team_size: u128 = threads.iter().map(|&size| u128::from(size)).product();
            within("threads in a team", team_size, limits.max_threads)?;
            within("teams", teams[0].into(), limits.max_teams)?;
            return Ok(Self { teams, threads, shared_bytes, fallback });
        }
        let threads = threads(kernel, asked, limits, settings);
        let teams = teams(kernel, asked, limits, settings, threads)?;
        Ok(Self { teams: [teams, 1, 1], threads: [threads, 1, 1], shared_bytes, fallback })
    }

    /// The launch environment that a kernel needs on this grid, if it needs one.
    pub fn launch_environment(
        &self,
        kernel: &KernelEnvironment,
        convention: Convention,
    ) -> Option<LaunchEnvironment> {
        LaunchEnvironment::of(kernel, convention, self)
    }
}

/// The compiler and the runtime write zero for a value that the program does not state.
fn stated(value: u32) -> Option<u32> {
    (value > 0).then_some(value)
}

fn threads(
    kernel: &KernelEnvironment,
    asked: &LaunchSize,
    limits: &Limits,
    settings: &Settings,
) -> u32 {
    let most = limits.max_threads.min(stated(kernel.max_threads).unwrap_or(u32::MAX));
    let main_warp = if kernel.mode == Mode::Generic { limits.warp } else { 0 };
    if let Some(clause) = stated(asked.threads[0]) {
        return clause.saturating_add(main_warp).min(most);
    }
    let limit = settings.teams_thread_limit.unwrap_or(u32::MAX).saturating_add(main_warp);
    let mut threads = limits.default_threads.max(kernel.min_threads).min(limit).min(most);
    if kernel.mode == Mode::Spmd && asked.trip_count > 0 && asked.teams[0] == 0 {
        let busy = u64::from(limits.compute_units) * BUSY_TEAMS_PER_UNIT;
        let busy = busy.min(settings.num_teams.map_or(u64::MAX, u64::from));
        while asked.trip_count.div_ceil(threads.into()) < busy
            && threads.is_multiple_of(2 * limits.warp)
            && threads / 2 >= kernel.min_threads
        {
            threads /= 2;
        }
    }
    threads
}

fn teams(
    kernel: &KernelEnvironment,
    asked: &LaunchSize,
    limits: &Limits,
    settings: &Settings,
    threads: u32,
) -> Result<u32> {
    let needed = match kernel.mode {
        Mode::Spmd | Mode::SpmdNoLoop => asked.trip_count.div_ceil(threads.into()),
        _ => asked.trip_count,
    };
    if kernel.mode == Mode::SpmdNoLoop && needed > 0 {
        // Such a kernel has no loop, so fewer teams would leave iterations undone.
        within("teams", needed.into(), limits.max_teams)?;
        return Ok(needed as u32);
    }
    let most = limits.max_teams.min(stated(kernel.max_teams).unwrap_or(u32::MAX));
    if let Some(clause) = stated(asked.teams[0]) {
        return Ok(clause.min(most));
    }
    let mut teams = limits.default_teams.min(settings.num_teams.unwrap_or(u32::MAX)).min(most);
    if kernel.reduction_bytes > 0 && kernel.reduction_slots > 0 {
        // Further teams would only spin until a slot of the reduction buffer is free.
        teams = teams.min(kernel.reduction_slots);
    }
    Ok(if needed == 0 { teams } else { needed.min(teams.into()) as u32 })
}

fn within(what: &str, needed: u128, most: u32) -> Result<()> {
    if needed <= most.into() {
        return Ok(());
    }
    let message = format!("the kernel needs {needed} {what}, and the device allows it {most}");
    Err(Error::new(ErrorKind::InvalidArgument, message))
}
