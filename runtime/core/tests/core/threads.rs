//! Threads that are held at chosen calls, to show who waits for whom.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread;

use simrun_core::*;

use simrun_test_support::fake::*;

#[test]
fn a_hung_call_on_one_device_blocks_neither_another_nor_registration() {
    for call in ["0 start", "0 load", "0 allocate", "0 upload", "0 launch"] {
        let (rig, x, y) = (Rig::new(machine(2), LAZY).with_main(), words([1]), words([1]));
        let (reached, resume) = rig.hold(call);
        thread::scope(|scope| {
            scope.spawn(|| rig.target(0, &[map(&x, TOFROM)]).unwrap());
            reached.recv().unwrap();
            rig.runtime.register(MAIN + 1, library("later", MAIN + 1)).unwrap();
            assert_eq!(rig.target(1, &[map(&y, TOFROM)]), Ok(Ran::OnDevice));
            drop(resume);
        });
    }
}

#[test]
fn racing_first_uses_start_and_load_once() {
    let (rig, gate) = (Rig::new(machine(1), LAZY).with_main(), Barrier::new(8));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (gate.wait(), rig.target(0, &[]).unwrap()));
        }
    });
    assert_eq!(
        [rig.calls("start").len(), rig.calls("load").len(), rig.calls("launch").len()],
        [1, 1, 8]
    );
}

#[test]
fn a_second_thread_sees_the_first_copy_and_their_kernels_can_meet() {
    for (has_events, held_call) in
        [(false, "upload"), (false, "sync"), (true, "record"), (true, "launch")]
    {
        let (rig, x) =
            (Rig::new(Machine { has_events, ..machine(1) }, LAZY).with_main(), words([7, 0]));
        let both_running = Arc::new(Barrier::new(2));
        rig.set_kernel(move |arguments| {
            let seen = word(arguments[0]).load(SeqCst);
            word(arguments[0] + 8).fetch_add(seen, SeqCst);
            both_running.wait();
        });
        let (reached, resume) = rig.hold(held_call);
        thread::scope(|scope| {
            scope.spawn(|| rig.target(0, &[map(&x, TOFROM)]).unwrap());
            reached.recv().unwrap();
            scope.spawn(|| rig.target(0, &[map(&x, TOFROM)]).unwrap());
            // Time for the second thread to go wrong; the outcome does not depend on it.
            thread::sleep(std::time::Duration::from_millis(30));
            drop(resume);
        });
        assert_eq!(
            (x[1].load(SeqCst), rig.calls("allocate").len(), rig.state()),
            (14, 1, (vec![], 0, 0))
        );
    }
}

#[test]
fn no_copy_back_is_lost_among_threads_that_map_the_same_data() {
    for has_events in [false, true] {
        let (rig, x) =
            (Rig::new(Machine { has_events, ..machine(1) }, LAZY).with_main(), words([0]));
        rig.set_kernel(|arguments| _ = word(arguments[0]).fetch_add(1, SeqCst));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    (0..2000).for_each(|_| _ = rig.target(0, &[map(&x, TOFROM)]).unwrap())
                });
            }
        });
        assert_eq!((x[0].load(SeqCst), rig.state()), (8000, (vec![], 0, 0)));
    }
}

#[test]
fn an_image_outlives_its_library_until_a_running_kernel_ends() {
    let rig = Rig::new(machine(1), LAZY).with_main();
    let (reached, resume) = rig.hold("launch");
    thread::scope(|scope| {
        scope.spawn(|| rig.target(0, &[]).unwrap());
        reached.recv().unwrap();
        rig.runtime.unregister(MAIN);
        assert!(rig.calls("unload").is_empty());
        drop(resume);
    });
    assert_eq!(rig.calls("unload"), ["0 unload main"]);
}
