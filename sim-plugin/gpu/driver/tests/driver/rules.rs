//! The plugin's tests prove little unless the driver notices a careless caller.

use simrun_gpu_driver::cuda::status::*;

use crate::rig::*;

#[test]
fn it_completes_late_and_notices_broken_rules_and_leaks() {
    let rig = Rig::unstarted();
    rig.ok("cuInit", &[0]);
    let context = rig.make("cuDevicePrimaryCtxRetain", &[0]);
    assert_eq!(rig.call("cuMemFree_v2", &[0]), INVALID_CONTEXT);
    rig.ok("cuCtxSetCurrent", &[context]);
    rig.ok("cuCtxPushCurrent_v2", &[context]);
    let (at, stream) = (rig.make("cuMemAlloc_v2", &[8]), rig.make("cuStreamCreate", &[1]));
    assert_eq!(rig.call("cuMemsetD32Async", &[at + 1, 0, 1, stream]), INVALID_VALUE);
    assert_eq!(rig.call("cuMemsetD8Async", &[at, 0, 9, stream]), INVALID_VALUE);
    assert_eq!(rig.call("cuMemsetD8Async", &[at, 0, 8, stream + 1]), INVALID_HANDLE);
    rig.ok("cuMemsetD8Async", &[at, 0, 8, stream]);
    assert_ne!(rig.peek(at), 0);
    rig.ok("cuMemFree_v2", &[at]);
    assert_eq!(rig.call("cuStreamSynchronize", &[stream]), ILLEGAL_ADDRESS);

    let state = rig.driver.state();
    assert_eq!(state.probe.violations.len(), 5, "{:?}", state.probe.violations);
    assert_eq!(state.leaks(), ["contexts retained: 1", "contexts pushed: 1", "streams: 1"]);
}

#[test]
fn what_a_destroyed_context_still_owned_is_freed_and_counts_as_leaked() {
    let rig = Rig::new();
    rig.make("cuMemAlloc_v2", &[100]);
    assert_eq!(rig.driver.state().used_memory(0), 100);
    rig.ok("cuCtxDestroy_v2", &[rig.make("cuCtxGetCurrent", &[])]);
    let state = rig.driver.state();
    assert_eq!((state.used_memory(0), state.leaks()), (0, vec!["memory ranges: 1".into()]));
}

#[test]
fn a_launch_is_held_to_the_limits_and_to_its_kernels_parameters() {
    let rig = Rig::new();
    let (set, at) = (rig.kernel("set"), rig.make("cuMemAlloc_v2", &[4]));
    assert_eq!([0, 1025].map(|threads| rig.launch(set, threads, 0, [at, 1])), [INVALID_VALUE; 2]);
    let with_buffer = |len: usize, shared_bytes| {
        let words = [at, 7];
        let extra = [1, address(&words), 2, address(&len), 0];
        rig.call("cuLaunchKernel", &[set, 1, 1, 1, 1, 1, 1, shared_bytes, 0, 0, address(&extra)])
    };
    assert_eq!([with_buffer(16, 0), with_buffer(12, 50_000)], [INVALID_VALUE; 2]);
    assert_eq!(with_buffer(12, 0), 0);
    rig.ok("cuCtxSynchronize", &[]);
    assert_eq!((rig.peek(at), rig.driver.state().probe.violations.len()), (7, 4));
}

#[test]
fn a_kernels_fault_is_sticky_in_its_context_alone() {
    let rig = Rig::new();
    let at = rig.make("cuMemAlloc_v2", &[8]);
    assert_eq!(rig.launch(rig.kernel("set"), 1, 0, [at + 1, 1]), 0);
    assert_eq!(rig.call("cuCtxSynchronize", &[]), MISALIGNED_ADDRESS);
    assert_eq!(rig.call("cuMemAlloc_v2", &[target(&mut 0usize), 8]), MISALIGNED_ADDRESS);
    rig.make("cuCtxCreate_v2", &[0, 0]);
    rig.make("cuMemAlloc_v2", &[8]);
}

#[test]
fn a_kernel_reaches_a_peers_memory_only_once_that_is_enabled() {
    let rig = Rig::unstarted();
    rig.driver.state().gpus = vec![Default::default(); 2];
    rig.ok("cuInit", &[0]);
    let (peer, at) = (rig.make("cuCtxCreate_v2", &[0, 1]), rig.make("cuMemAlloc_v2", &[4]));
    for (is_enabled, expected) in [(false, ILLEGAL_ADDRESS), (true, 0)] {
        rig.make("cuCtxCreate_v2", &[0, 0]);
        if is_enabled {
            rig.ok("cuCtxEnablePeerAccess", &[peer]);
        }
        assert_eq!(rig.launch(rig.kernel("set"), 1, 0, [at, 3]), 0);
        assert_eq!(rig.call("cuCtxSynchronize", &[]), expected);
    }
    assert_eq!(rig.peek(at), 3);
}

#[test]
fn a_forked_child_is_refused_although_its_parent_holds_the_lock() {
    let rig = Rig::new();
    let synchronise = rig.function("cuCtxSynchronize");
    let (_held, mut status) = (rig.driver.state(), 0);
    unsafe {
        match libc::fork() {
            0 => libc::_exit(synchronise() as i32),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(libc::WEXITSTATUS(status), NOT_INITIALIZED as i32);
}
