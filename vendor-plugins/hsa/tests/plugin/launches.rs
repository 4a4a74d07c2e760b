//! The packets and argument bytes that reach the driver.

use simrun_plugin_api::*;
use simrun_test_support::hsa::Dispatch;
use simrun_test_support::hsa::amd_code_object;

use crate::rig::*;

const NO_ENVIRONMENT: u64 = u64::MAX;

fn size(trip_count: u64, teams: u32, threads: u32) -> LaunchSize {
    LaunchSize { trip_count, teams: [teams, 0, 0], threads: [threads, 0, 0], ..Default::default() }
}

/// The number of teams, and of threads in each.
fn shape(run: &Dispatch) -> (u32, u32) {
    (run.grid[0] / run.threads[0], run.threads[0])
}

/// Runs the kernel of `hidden.c` on a grid of three dimensions.
fn probe(target: &str, version: u32) -> Dispatch {
    let rig = Rig::new(&format!("gpus={target}"));
    let flags = format!("-mcode-object-version={version}");
    let bytes = amd_code_object(target, &flags, include_str!("../sources/hidden.c"));
    let kernel = rig.kernel(rig.load(&image(&bytes)).unwrap(), "probe").unwrap();
    let size = LaunchSize {
        trip_count: 0,
        teams: [2, 3, 4],
        threads: [5, 6, 7],
        shared_bytes: 96,
        ..Default::default()
    };
    let run = rig.run(kernel, &[0x1234, 0xffff_ffff_0000_0009], size).unwrap();
    assert_eq!((run.threads, run.grid, run.group_bytes), ([5, 6, 7], [10, 18, 28], 96));
    assert_eq!(run.arguments[..3], [NO_ENVIRONMENT, 0x1234, 9]);
    run
}

#[test]
fn in_clang_23s_convention_the_environment_comes_last() {
    let rig = Rig::new("gpus=gfx90a");
    let bytes = amd_code_object("gfx90a", "", include_str!("../sources/hidden.c"));
    let kernel = rig.kernel(rig.load(&image(&bytes)).unwrap(), "probe").unwrap();
    let (convention, mut queue) = (Convention::EnvironmentLast, Queue::IDLE);
    let launch = Launch { kernel, arguments: &[7, 9], convention, size: size(0, 1, 1) };
    // SAFETY: the stand-in runs no device code.
    unsafe { rig.launch(&mut queue, &launch) }.and(rig.sync(&mut queue)).unwrap();
    // The kernel's last parameter has 32 bits.
    let expected = [7, 9, NO_ENVIRONMENT >> 32];
    assert_eq!(rig.driver.report().dispatches[0].arguments[..3], expected);
}

#[test]
fn hidden_arguments_of_versions_5_and_6_are_where_the_abi_puts_them() {
    for (target, version) in [("gfx90a", 5), ("gfx90a", 6), ("gfx803", 5)] {
        let run = probe(target, version);
        let mut expected = [0; 256 / 8];
        expected[0] = 3 << 32 | 2;
        expected[1] = 6 << 48 | 5 << 32 | 4;
        expected[2] = 7;
        expected[64 / 8] = 3;
        expected[120 / 8] = 96;
        let mut hidden = run.arguments[3..].to_vec();
        // These are listed only for kernels that may use them.
        let queue = std::mem::take(&mut hidden[200 / 8]);
        assert!([0, run.queue].contains(&queue));
        if target == "gfx803" {
            expected[192 / 8] = 0x10000 << 32 | 0x20000;
        }
        assert_eq!(hidden, expected, "{target}, version {version}");
    }
}

#[test]
fn version_4_has_56_hidden_bytes_and_all_are_zero() {
    assert_eq!(probe("gfx90a", 4).arguments[3..], [0; 56 / 8]);
}

#[test]
fn an_spmd_loop_gets_its_arguments_and_a_grid_that_suits_it() {
    let rig = Rig::new("");
    let kernel = rig.region("spmd");
    for (asked, expected) in [
        (size(1 << 30, 0, 0), (104 * 8, 256)),
        (size(128_000, 0, 0), (500, 256)),
        (size(100, 0, 0), (2, 64)),
        (size(1 << 30, 7, 96), (7, 96)),
        (size(1 << 30, 7, 5000), (7, 256)),
        (size(0, u32::MAX, 0), (u32::MAX / 256, 256)),
    ] {
        let run = rig.run(kernel, &[11, 22], asked).unwrap();
        assert_eq!(shape(&run), expected, "{asked:?}");
        let (teams, threads) = (u64::from(expected.0), u64::from(expected.1));
        let start = [NO_ENVIRONMENT, 11, 22, 1 << 32 | teams, 1 << 48 | threads << 32 | 1, 1];
        assert_eq!(run.arguments[..6], start);
        assert_eq!(run.private_bytes, 0);
    }
}

#[test]
fn a_generic_kernel_gets_a_main_wavefront_a_stack_and_its_queue() {
    let rig = Rig::new("");
    let run = rig.run(rig.region("generic"), &[1, 2], size(0, 3, 64)).unwrap();
    assert_eq!((shape(&run), run.private_bytes), ((3, 128), 16 << 10));
    assert_eq!(run.arguments[3 + 200 / 8], run.queue);
}

#[test]
fn a_kernel_with_no_hidden_arguments_gets_none() {
    let rig = Rig::new("");
    let run = rig.run(rig.region("bare"), &[5], size(0, 2, 4)).unwrap();
    assert_eq!((shape(&run), &*run.arguments), ((2, 4), &[NO_ENVIRONMENT, 5][..]));
}

#[test]
fn each_reduction_starts_with_a_clean_environment_of_its_own() {
    let rig = Rig::new("");
    let kernel = rig.region("reduce");
    let mut queues = [Queue::IDLE; 2];
    for index in [0, 1, 0, 1] {
        rig.start(&mut queues[index], kernel, &[1, 2]).unwrap();
    }
    queues.iter_mut().for_each(|queue| rig.sync(queue).unwrap());
    let runs = rig.driver.report().dispatches;
    assert_eq!(runs.len(), 4);
    assert_ne!(runs[2].arguments[0], runs[3].arguments[0]);
    for run in runs {
        assert_eq!(run.environment[0], 0);
        assert!(run.environment[1] >= 1024 * 8 && run.group_bytes > 0);
    }
}

#[test]
fn a_launch_that_the_gpu_would_refuse_never_reaches_it() {
    let rig = Rig::new("");
    let kernel = rig.region("bare");
    let shared = LaunchSize { shared_bytes: 65537, ..size(0, 1, 1) };
    for (arguments, asked, text) in [
        (&[1][..], shared, "65537 bytes of shared memory"),
        (&[1], size(0, 1, 1025), "1025 threads"),
        (&[1], size(0, 1 << 30, 4), "too many for one axis"),
        (&[1, 2], size(0, 1, 1), "takes 1 arguments, not 2"),
    ] {
        assert_error(rig.run(kernel, arguments, asked), ErrorKind::InvalidArgument, text);
    }
    rig.run(kernel, &[1], size(0, 1, 1024)).unwrap();
    assert_eq!(rig.driver.report().dispatches.len(), 1);
}

#[test]
fn a_region_in_a_loop_creates_nothing_in_the_driver_and_wraps_its_ring() {
    let rig = Rig::new("");
    let kernel = rig.region("reduce");
    let region = |round: u64| {
        let (buffer, mut queue) = (rig.buffer(64), Queue::IDLE);
        rig.upload(&mut queue, &[1; 64], buffer).unwrap();
        let event = rig.record_event(&mut queue).unwrap();
        rig.start(&mut queue, kernel, &[round, 0]).unwrap();
        rig.sync(&mut queue).unwrap();
        rig.release_event(event).unwrap();
        rig.read(buffer, 64);
        rig.free(MemoryKind::Device, buffer).unwrap();
    };
    let calls = || {
        let mut calls = rig.driver.report().calls;
        calls.remove("hsa_amd_memory_async_copy");
        calls
    };
    region(0);
    let warm = calls();
    (1..100).for_each(region);
    assert_eq!(calls(), warm);
    let rounds = rig.driver.report().dispatches.into_iter().map(|run| run.arguments[1]);
    assert!(rounds.eq(0..100));
}

#[test]
fn kernels_in_flight_get_rings_of_their_own_while_there_are_any() {
    for (settings, rings) in [("", 8), ("queues=3", 3)] {
        let rig = Rig::new(settings);
        let kernel = rig.region("bare");
        let mut queues = [Queue::IDLE; 20];
        queues.iter_mut().for_each(|queue| rig.start(queue, kernel, &[0]).unwrap());
        // The last kernel does not wait for those before it on its ring.
        rig.sync(&mut queues[19]).unwrap();
        let report = rig.driver.report();
        assert_eq!((report.live["queues"], report.dispatches.len()), (rings, 1));
        queues.iter_mut().for_each(|queue| rig.sync(queue).unwrap());
    }
}
