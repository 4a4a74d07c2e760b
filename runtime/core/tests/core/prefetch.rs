//! Results that are fetched behind their kernel.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use simrun_core::*;
use simrun_plugin_api::{Capabilities, ErrorKind};
use simrun_test_support::fake::*;

/// A started device whose kernel adds one to its first argument.
fn rig() -> Rig {
    let capabilities = Capabilities::QUEUED_KERNELS;
    let rig = Rig::new(Machine { capabilities, has_events: true, ..machine(1) }, LAZY).with_main();
    rig.target(0, &[]).unwrap();
    rig.set_kernel(|arguments| _ = word(arguments[0]).fetch_add(1, SeqCst));
    rig.machine.log.lock().unwrap().clear();
    rig
}

#[test]
fn small_results_are_queued_before_the_wait_and_large_ones_after_it() {
    let (rig, x, large) = (rig(), words([1]), words([0; 10_000]));
    rig.target(0, &[map(&x, TOFROM), map(&large, MapFlags::FROM)]).unwrap();
    let calls = rig.calls("");
    let last = ["0 launch", "0 download 8", "0 sync", "0 download 80000", "0 sync"];
    assert_eq!((&calls[calls.len() - 5..], x[0].load(SeqCst)), (&last.map(String::from)[..], 2));
}

#[test]
fn a_failed_kernel_leaves_the_hosts_data_alone() {
    for call in ["download", "sync"] {
        let (rig, x) = (rig(), words([1]));
        rig.fail(call, 1, ErrorKind::KernelFault);
        let error = rig.target(0, &[map(&x, TOFROM)]).unwrap_err();
        assert_eq!((error.kind(), x[0].load(SeqCst)), (Some(ErrorKind::KernelFault), 1));
    }
}

#[test]
fn what_another_construct_does_meanwhile_decides_the_copy() {
    // One changes the data after it has been fetched. The other keeps it mapped, so nothing is copied.
    for (is_region, expected) in [(true, 3), (false, 1)] {
        let (rig, x) = (rig(), words([1]));
        let (reached, resume) = rig.hold("sync");
        thread::scope(|scope| {
            scope.spawn(|| rig.target(0, &[map(&x, TOFROM)]).unwrap());
            reached.recv().unwrap();
            // Waiting for the first region's event carries out all of its queue on this device.
            let items = [map(&x, TOFROM)];
            if is_region { rig.target(0, &items) } else { rig.enter(&items) }.unwrap();
            drop(resume);
        });
        assert_eq!(x[0].load(SeqCst), expected);
    }
}
