//! Two threads on the same data. The fake device runs a copy as late as it may, and refuses one
//! into freed memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use simrun_core::*;
use simrun_plugin_api::{self as plugin, ErrorKind};
use simrun_test_support::fake::*;

use crate::{explore, spawn, watched};

const FIRST: u64 = 100;

type Data = Arc<[AtomicU64; 1]>;

/// Explores a model on a started device, with and without events and batches. Its kernel adds one, and
/// the first call that contains `failing` fails. Nothing may be left on the device afterwards.
fn on_shared_data(failing: Option<&'static str>, model: fn(&Arc<Rig>, Data)) {
    for (has_events, has_batches) in [(false, false), (false, true), (true, true)] {
        explore(move || {
            let rig = Rig::new(Machine { has_events, has_batches, ..machine(1) }, LAZY).with_main();
            rig.target(0, &[]).unwrap();
            rig.set_kernel(|arguments| {
                let before = word(arguments[0]).fetch_add(1, SeqCst);
                assert!((FIRST..FIRST + 2).contains(&before), "the kernel read {before:#x}");
            });
            let has_failed = AtomicBool::new(false);
            let rig = watched(rig, move |call| {
                let fails =
                    failing.is_some_and(|it| call.contains(it)) && !has_failed.swap(true, SeqCst);
                if fails { Err(plugin::Error::new(ErrorKind::Failed, "planted")) } else { Ok(()) }
            });
            model(&rig, Arc::new(words([FIRST])));
            assert_eq!(rig.state(), (vec![], 0, 0));
        });
    }
}

fn on_both_threads<T: Send + 'static>(
    rig: &Arc<Rig>,
    x: &Data,
    work: fn(&Rig, &[AtomicU64]) -> T,
) -> [T; 2] {
    let shared = x.clone();
    let other = spawn(rig, move |rig| work(rig, &*shared));
    [work(rig, &**x), other.join().unwrap()]
}

#[test]
fn entering_together_allocates_once_and_returns_after_the_copy() {
    on_shared_data(None, |rig, x| {
        // The second thread calls no device, so only its events let loom put it amid the copy.
        rig.runtime.listen(simrun_core::Detail::Events);
        on_both_threads(rig, &x, |rig, x| {
            let item = map(x, MapFlags::TO | MapFlags::RETURN);
            let check =
                |_, at: plugin::DeviceAddr| assert_eq!(word(at.0 as u64).load(SeqCst), FIRST);
            rig.runtime.enter_data(&construct(0, &[item]), check).unwrap();
        });
        assert_eq!(["allocate", "upload"].map(|call| rig.calls(call).len()), [1, 1]);
        assert_eq!(rig.state().0[0].1, Some(2));
        rig.exit(&[map(&*x, MapFlags::DELETE)]).unwrap();
    });
}

#[test]
fn leaving_together_copies_back_once() {
    on_shared_data(None, |rig, x| {
        (0..2).for_each(|_| _ = rig.enter(&[map(&*x, MapFlags::TO)]).unwrap());
        rig.target(0, &[map(&*x, TOFROM)]).unwrap();
        on_both_threads(rig, &x, |rig, x| rig.exit(&[map(x, MapFlags::FROM)]).unwrap());
        assert_eq!((x[0].load(SeqCst), rig.calls("download").len()), (FIRST + 1, 1));
    });
}

#[test]
fn regions_on_the_same_data_lose_no_copy_back() {
    on_shared_data(None, |rig, x| {
        on_both_threads(rig, &x, |rig, x| rig.target(0, &[map(x, TOFROM)]).unwrap());
        assert_eq!(x[0].load(SeqCst), FIRST + 2);
    });
}

#[test]
fn an_update_never_copies_freed_memory() {
    fn race(rig: &Arc<Rig>, x: Data, direction: MapFlags) {
        // Freeing is no call at which loom switches, so the event before it must stand in.
        rig.runtime.listen(simrun_core::Detail::Events);
        rig.enter(&[map(&*x, MapFlags::TO)]).unwrap();
        let shared = x.clone();
        let update =
            move |rig: &Rig| rig.runtime.update(&construct(0, &[map(&*shared, direction)]));
        let other = spawn(rig, move |rig| update(rig).unwrap());
        rig.exit(&[map(&*x, MapFlags::DELETE)]).unwrap();
        other.join().unwrap();
        assert_eq!(x[0].load(SeqCst), FIRST);
    }
    on_shared_data(None, |rig, x| race(rig, x, MapFlags::TO));
    on_shared_data(None, |rig, x| race(rig, x, MapFlags::FROM));
}

/// Each thread adds one, on the host if it must. Unless one of them stops the program, both count.
fn add_one_each_or_stop(rig: &Arc<Rig>, x: Data) {
    let outcomes = on_both_threads(rig, &x, |rig, x| {
        let ran = rig.target(0, &[map(x, TOFROM)])?;
        Ok::<_, Error>(x[0].fetch_add(u64::from(ran == Ran::OnHost), SeqCst))
    });
    assert!(outcomes.iter().any(Result::is_err) || x[0].load(SeqCst) == FIRST + 2);
}

#[test]
fn nobody_uses_a_mapping_whose_first_copy_failed() {
    on_shared_data(Some("upload"), add_one_each_or_stop);
}

#[test]
fn the_host_does_not_take_over_after_a_failed_launch_has_dropped_anothers_result() {
    on_shared_data(Some("launch"), add_one_each_or_stop);
}
