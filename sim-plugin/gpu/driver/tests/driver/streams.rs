//! When queued work runs.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use simrun_gpu_driver::cuda::status::*;

use crate::rig::*;

const BLOCKING: usize = 0;
const NON_BLOCKING: usize = 1;

#[test]
fn the_default_stream_waits_only_for_blocking_streams() {
    let rig = Rig::new();
    let (at, mut back) = (rig.make("cuMemAlloc_v2", &[2]), [0u8; 2]);
    for (offset, flags) in [BLOCKING, NON_BLOCKING].into_iter().enumerate() {
        rig.ok("cuMemsetD8Async", &[at + offset, 1, 1, rig.make("cuStreamCreate", &[flags])]);
    }
    rig.ok("cuMemcpyDtoH_v2", &[target(&mut back), at, 2]);
    assert!(back[0] == 1 && back[1] != 1, "{back:?}");
}

#[test]
fn a_stream_follows_another_only_as_far_as_an_event() {
    let rig = Rig::new();
    let [first, second] = [(); 2].map(|()| rig.make("cuStreamCreate", &[NON_BLOCKING]));
    let (at, event) = (rig.make("cuMemAlloc_v2", &[1]), rig.make("cuEventCreate", &[0]));
    rig.ok("cuMemsetD8Async", &[at, 1, 1, first]);
    rig.ok("cuEventRecord", &[event, first]);
    rig.ok("cuMemsetD8Async", &[at, 2, 1, first]);
    rig.ok("cuStreamWaitEvent", &[second, event]);
    rig.ok("cuStreamSynchronize", &[second]);
    assert_eq!(rig.peek(at), 1);
    let mut milliseconds = 1f32;
    rig.ok("cuEventElapsedTime", &[target(&mut milliseconds), event, event]);
    assert_eq!(milliseconds, 0.0);
}

#[test]
fn a_download_arrives_late_but_before_an_upload_of_the_same_bytes() {
    let rig = Rig::new();
    let (at, stream) =
        (rig.make("cuMemAlloc_v2", &[2]), rig.make("cuStreamCreate", &[NON_BLOCKING]));
    let byte = std::cell::Cell::new(0u8);
    rig.ok("cuMemsetD8Async", &[at, 5, 1, stream]);
    rig.ok("cuMemcpyDtoHAsync_v2", &[address(&byte), at, 1, stream]);
    assert_eq!(byte.get(), 0);
    rig.ok("cuMemcpyHtoDAsync_v2", &[at + 1, address(&byte), 1, stream]);
    byte.set(9);
    rig.ok("cuStreamSynchronize", &[stream]);
    assert_eq!(rig.peek(at + 1), 5);
}

#[test]
fn polling_lets_kernels_meet_across_streams() {
    let rig = Rig::new();
    let (meet, flags) = (rig.kernel("meet"), rig.make("cuMemAllocManaged", &[8, 1]));
    rig.driver.memory().write(flags, &[0; 8]);
    let streams = [[flags, flags + 4], [flags + 4, flags]].map(|words| {
        let stream = rig.make("cuStreamCreate", &[NON_BLOCKING]);
        assert_eq!(rig.launch(meet, 1, stream, words), 0);
        stream
    });
    assert_eq!(rig.call("cuStreamQuery", &[streams[0]]), NOT_READY);
    while streams.map(|stream| rig.call("cuStreamQuery", &[stream])) != [0, 0] {
        std::thread::yield_now();
    }
    assert_eq!([flags, flags + 4].map(|at| rig.peek(at)), [1, 1]);
}

#[test]
fn work_that_nobody_asks_for_starts_by_itself() {
    let rig = Rig::new();
    rig.driver.state().probe.is_on = false;
    let (at, stream) =
        (rig.make("cuMemAlloc_v2", &[4]), rig.make("cuStreamCreate", &[NON_BLOCKING]));
    assert_eq!(rig.launch(rig.kernel("set"), 1, stream, [at, 1]), 0);
    rig.ok("cuStreamDestroy_v2", &[stream]);
    while rig.peek(at) != 1 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn a_callback_runs_in_its_turn_and_cannot_call_the_driver() {
    static STATUS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn callback(_stream: usize, _status: u32, function: extern "C" fn() -> u32) {
        STATUS.store(function(), SeqCst);
    }
    let rig = Rig::new();
    let function = rig.function("cuCtxSynchronize") as usize;
    rig.ok("cuStreamAddCallback", &[0, (callback as *const ()).addr(), function]);
    assert_eq!(STATUS.load(SeqCst), 0);
    rig.ok("cuStreamSynchronize", &[0]);
    assert_eq!(STATUS.load(SeqCst), NOT_PERMITTED);
}
