use std::sync::mpsc;

use simrun_gpu::LaunchEnvironment;
use simrun_gpu_driver::GpuModel;
use simrun_plugin_api::*;

use crate::rig::*;

fn size(trip_count: u64, teams: u32, threads: u32) -> LaunchSize {
    LaunchSize { trip_count, teams: [teams, 0, 0], threads: [threads, 0, 0], ..Default::default() }
}

#[test]
fn arguments_follow_the_launch_environment() {
    let rig = Rig::new();
    let launch = rig.run(rig.find("spmd"), &[7, u64::MAX - 1], size(1, 0, 0)).unwrap();
    assert_eq!(launch.kernel, kernel_name("spmd"));
    assert_eq!(launch.arguments, [LaunchEnvironment::NONE, 7, u64::MAX - 1]);
}

#[test]
fn in_clang_23s_convention_the_environment_comes_last_and_in_its_layout() {
    let rig = Rig::new();
    let (seen, launches) = mpsc::channel();
    rig.driver.on_launch(move |launch, memory| {
        let words: [u64; 4] = memory.words(launch.arguments[1] as usize, 4).try_into().unwrap();
        seen.send((launch.arguments[0], words)).unwrap();
        Ok(())
    });
    let size = LaunchSize { shared_bytes: 96, ..size(0, 5000, 0) };
    let (kernel, convention) = (rig.find("reducing"), Convention::EnvironmentLast);
    let launch = Launch { kernel, arguments: &[7], convention, size };
    rig.queue(|queue| unsafe { rig.launch(queue, &launch) }).unwrap();
    let (argument, [buffer, rest @ ..]) = launches.recv().unwrap();
    assert_eq!((argument, rest), (7, [0, 96 << 32, 0]));
    rig.peek(DeviceAddr(buffer as usize), 8 * 5000);
}

#[test]
fn grids_follow_the_mode_that_the_image_states() {
    let rig = Rig::with(&[GpuModel { multiprocessors: 132, ..Default::default() }]);
    let grid = |function, arguments: &[u64], size| {
        let launch = rig.run(rig.find(function), arguments, size).unwrap();
        (launch.teams[0], launch.threads[0])
    };
    assert_eq!(grid("spmd", &[0, 0], size(128_000, 0, 0)), (1000, 128));
    assert_eq!(grid("spmd", &[0, 0], size(1 << 40, 0, 0)), (3200, 128));
    assert_eq!(grid("spmd", &[0, 0], size(100, 0, 0)), (4, 32));
    assert_eq!(grid("spmd", &[0, 0], size(100, 9, 512)), (9, 128), "the kernel's own limit");
    assert_eq!(grid("generic", &[0, 0], size(0, 5, 64)), (5, 96), "a warp for the main thread");
}

#[test]
fn a_bare_kernel_gets_its_three_dimensions_or_an_error() {
    let rig = Rig::new();
    let kernel = rig.find("bare");
    let asked = LaunchSize { teams: [2, 3, 0], threads: [4, 5, 6], ..Default::default() };
    let launch = rig.run(kernel, &[0], asked).unwrap();
    assert_eq!((launch.teams, launch.threads), ([2, 3, 1], [4, 5, 6]));
    let error = rig.run(kernel, &[0], size(0, 1, 2000)).unwrap_err();
    assert!(error.message.starts_with("the kernel needs 2000 threads in a team"), "{error}");
}

#[test]
fn large_shared_memory_is_requested_first() {
    let rig = Rig::new();
    let kernel = rig.find("bare");
    let run = |shared_bytes| rig.run(kernel, &[0], LaunchSize { shared_bytes, ..size(0, 1, 1) });
    for bytes in [1000, 100_000, 60_000] {
        assert_eq!(run(bytes).unwrap().shared_bytes, bytes);
    }
    let error = run(1 << 20).unwrap_err();
    assert!(error.message.starts_with("cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"));
}

#[test]
fn each_reduction_gets_zeroed_counters_and_its_own_buffer() {
    let rig = Rig::new();
    let kernel = rig.find("reducing");
    let (seen, environments) = mpsc::channel();
    rig.driver.on_launch(move |launch, memory| {
        let environment = launch.arguments[0] as usize;
        seen.send(memory.words(environment, 2)).unwrap();
        memory.write(environment, &[0xff; 16]);
        Ok(())
    });
    let launch =
        Launch { kernel, arguments: &[0], convention: Default::default(), size: size(1000, 0, 0) };
    for _round in 0..2 {
        let mut queues = [Queue::IDLE, Queue::IDLE];
        queues.iter_mut().for_each(|queue| unsafe { rig.launch(queue, &launch) }.unwrap());
        let [first, second] = queues.map(|mut queue| {
            rig.sync(&mut queue).unwrap();
            environments.recv().unwrap()
        });
        assert_eq!([first[0], second[0]], [0; 2]);
        let buffer_bytes = 8 * 1024;
        assert!(first[1].abs_diff(second[1]) >= buffer_bytes);
        rig.peek(DeviceAddr(first[1] as usize), buffer_bytes as usize);
    }
}

#[test]
fn a_warm_region_makes_only_the_calls_that_do_its_work() {
    let rig = Rig::new();
    let kernel = rig.find("spmd");
    let region = || {
        let (at, mut data) = (rig.alloc(64), [1; 64]);
        let launch = Launch {
            kernel,
            arguments: &[0, 0],
            convention: Default::default(),
            size: size(1, 0, 0),
        };
        rig.queue(|queue| unsafe {
            rig.copy(queue, up(&data, at), 64)?;
            rig.launch(queue, &launch)?;
            rig.copy(queue, down(at, &mut data), 64)
        })
        .unwrap();
        rig.free(MemoryKind::Device, at).unwrap();
    };
    region();
    let expected =
        ["cuMemcpyHtoDAsync", "cuLaunchKernel", "cuMemcpyDtoHAsync", "cuStreamSynchronize"];
    assert_eq!(rig.calls(region), expected);
}

#[test]
fn an_event_covers_earlier_work_and_not_the_kernel_after_it() {
    let rig = Rig::new();
    let (kernel, at, mut queue) = (rig.find("bare"), rig.alloc(4), Queue::IDLE);
    let mut back = [0; 4];
    unsafe { rig.copy(&mut queue, up(b"data", at), 4) }.unwrap();
    unsafe { rig.copy(&mut queue, down(at, &mut back), 4) }.unwrap();
    let event = rig.record_event(&mut queue).unwrap();
    unsafe {
        rig.launch(
            &mut queue,
            &Launch {
                kernel,
                arguments: &[0],
                convention: Default::default(),
                size: size(0, 1, 1),
            },
        )
    }
    .unwrap();
    std::thread::scope(|scope| drop(scope.spawn(|| rig.wait_event(event).unwrap())));
    assert_eq!((&back, rig.driver.state().probe.launches.len()), (b"data", 0));
    rig.sync(&mut queue).unwrap();
    rig.wait_event(event).unwrap();
    rig.release_event(event).unwrap();

    let calls = rig.calls(|| rig.queue(|queue| rig.record_event(queue).map(drop)).unwrap());
    assert_eq!(calls, ["cuEventRecord", "cuStreamSynchronize"], "the event is reused");
}

#[test]
fn shared_memory_that_does_not_fit_falls_back_as_the_clause_says() {
    let rig = Rig::new();
    let kernel = rig.find("bare");
    let limit = rig.shared_memory_limit().unwrap() as u32;
    let (seen, environments) = std::sync::mpsc::channel();
    rig.driver.on_launch(move |launch, memory| {
        let [_, other, bytes, fallback] = memory.words(launch.arguments[1] as usize, 4)[..] else {
            unreachable!()
        };
        // Each of the three teams has its own part of the other memory.
        let bytes = (bytes >> 32) as u32;
        let all =
            (other != 0).then(|| memory.read(other as usize, 3 * bytes as usize).len() as u32);
        seen.send((launch.shared_bytes, bytes, fallback, all)).unwrap();
        Ok(())
    });
    let run = |shared_bytes, fallback| {
        let size = LaunchSize { shared_bytes, fallback, ..size(0, 3, 1) };
        let launch =
            Launch { kernel, arguments: &[0], convention: Convention::EnvironmentLast, size };
        rig.queue(|queue| unsafe { rig.launch(queue, &launch) })
            .map(|()| environments.recv().unwrap())
    };
    let more = limit + 1;
    assert_eq!(run(limit, Fallback::Null), Ok((limit, limit, 0, None)));
    assert_eq!(run(more, Fallback::Null), Ok((0, 0, 1, None)));
    assert_eq!(run(more, Fallback::DefaultMemory), Ok((0, more, 2, Some(3 * more))));
    assert_eq!(run(more, Fallback::Abort).unwrap_err().kind, ErrorKind::InvalidArgument);
    rig.driver.state().probe.violations.clear();
}
