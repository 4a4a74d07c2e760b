//! The kernel and launch environments of LLVM 22 and 23.

use simrun_gpu::{Grid, KernelEnvironment, Mode};
use simrun_plugin_api::{Convention, DeviceAddr};

/// The reduction buffer starts 256 bytes into the block, at 0x7000.
const BLOCK: DeviceAddr = DeviceAddr(0x6f00);
const GRID: Grid = Grid { teams: [3000, 1, 1], ..Grid::SINGLE };

/// What clang writes for an SPMD kernel that sums doubles, given the words after the sum's size.
fn decode(rest: &[u32]) -> simrun_plugin_api::Result<KernelEnvironment> {
    let words = [&[0x02_01_00, 1, 256, 0, 0, 8], rest].concat();
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    KernelEnvironment::decode("sum", &bytes)
}

#[test]
fn up_to_22_teams_share_a_fixed_number_of_slots() {
    let kernel = decode(&[1024, 0, 0x500, 0, 0x600, 0]).unwrap();
    let launch = GRID.launch_environment(&kernel, Convention::EnvironmentFirst).unwrap();
    assert_eq!((launch.buffer_bytes, launch.words(BLOCK)), (8 * 1024, [0, 0x7000, 0, 0]));
}

#[test]
fn from_23_each_team_has_a_slot() {
    let kernel = decode(&[0x500, 0, 0x600, 0]).unwrap();
    assert_eq!((kernel.mode, kernel.max_threads, kernel.reduction_slots), (Mode::Spmd, 256, 0));
    let launch = GRID.launch_environment(&kernel, Convention::EnvironmentLast).unwrap();
    assert_eq!((launch.buffer_bytes, launch.words(BLOCK)), (8 * 3000, [0x7000, 0, 0, 0]));
}

#[test]
fn from_23_shared_memory_alone_needs_an_environment() {
    let needs = |convention, shared_bytes| {
        let grid = Grid { shared_bytes, ..GRID };
        grid.launch_environment(&KernelEnvironment::default(), convention).is_some()
    };
    assert!(needs(Convention::EnvironmentLast, 64));
    assert!(!needs(Convention::EnvironmentLast, 0) && !needs(Convention::EnvironmentFirst, 64));
}

#[test]
fn another_size_is_refused() {
    let message = decode(&[0; 8]).unwrap_err().message;
    assert!(message.starts_with("kernel sum has an environment of 56 bytes"), "{message}");
}
