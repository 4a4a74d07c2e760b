//! Launch sizes, as a table of cases.

use simrun_gpu::{Grid, KernelEnvironment, Limits, Mode, Settings};
use simrun_plugin_api::{LaunchSize, Result};

const LIMITS: Limits = Limits {
    warp: 32,
    compute_units: 10,
    max_threads: 1024,
    max_teams: 100_000,
    default_threads: 128,
    default_teams: 3200,
    max_shared_bytes: 1000,
};

fn kernel(mode: Mode) -> KernelEnvironment {
    KernelEnvironment { mode, ..Default::default() }
}

/// From trips and the two clauses to teams and threads.
fn grid(
    kernel: KernelEnvironment,
    settings: Settings,
    asked: (u64, u32, u32),
) -> Result<(u32, u32)> {
    let (trip_count, teams, threads) = (asked.0, [asked.1, 0, 0], [asked.2, 0, 0]);
    let asked = LaunchSize { trip_count, teams, threads, ..Default::default() };
    Grid::choose(&kernel, &asked, &LIMITS, &settings).map(|grid| (grid.teams[0], grid.threads[0]))
}

#[test]
fn sizes_by_mode() {
    use Mode::*;
    let reducing = KernelEnvironment { reduction_bytes: 8, reduction_slots: 1024, ..kernel(Spmd) };
    let cases = [
        (kernel(Spmd), (0, 0, 0), (3200, 128)),
        (kernel(Spmd), (12_801, 0, 0), (101, 128)),
        (kernel(Spmd), (u64::MAX, 0, 0), (3200, 128)),
        (kernel(Spmd), (2560, 0, 0), (40, 64)),
        (kernel(Spmd), (1, 0, 0), (1, 32)),
        (kernel(Spmd), (1000, 0, 100), (10, 100)),
        (kernel(Spmd), (1000, 2, 0), (2, 128)),
        (kernel(Spmd), (1, u32::MAX, u32::MAX), (100_000, 1024)),
        (kernel(Generic), (7, 0, 0), (7, 128)),
        (kernel(Generic), (0, 3, 64), (3, 96)),
        (kernel(GenericSpmd), (7, 0, 64), (7, 64)),
        (kernel(SpmdNoLoop), (1_280_001, 0, 0), (10_001, 128)),
        (kernel(Bare), (5, 0, 0), (1, 1)),
        (KernelEnvironment { min_threads: 256, ..kernel(Spmd) }, (1, 0, 0), (1, 256)),
        (KernelEnvironment { max_threads: 64, max_teams: 4, ..kernel(Spmd) }, (0, 9, 99), (4, 64)),
        (reducing, (1 << 30, 0, 0), (1024, 128)),
        (reducing, (1 << 30, 2000, 0), (2000, 128)),
    ];
    for (kernel, asked, expected) in cases {
        assert_eq!(grid(kernel, Settings::default(), asked), Ok(expected), "{kernel:?} {asked:?}");
    }
}

#[test]
fn the_environment_bounds_what_no_clause_states() {
    let settings =
        Settings { num_teams: Some(6), teams_thread_limit: Some(64), ..Default::default() };
    assert_eq!(grid(kernel(Mode::Spmd), settings, (1 << 20, 0, 0)), Ok((6, 64)));
    assert_eq!(grid(kernel(Mode::Generic), settings, (0, 0, 0)), Ok((6, 96)));
    assert_eq!(grid(kernel(Mode::Spmd), settings, (1 << 20, 9, 256)), Ok((9, 256)));
    assert_eq!(grid(kernel(Mode::SpmdNoLoop), settings, (6400, 0, 0)), Ok((100, 64)));
}

#[test]
fn a_size_that_the_kernel_relies_on_is_never_cut() {
    for (mode, asked) in [(Mode::SpmdNoLoop, (1 << 40, 0, 0)), (Mode::Bare, (0, 1, 1025))] {
        assert!(grid(kernel(mode), Settings::default(), asked).is_err(), "{mode:?}");
    }
}
