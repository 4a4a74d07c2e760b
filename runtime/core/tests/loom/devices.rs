//! The device table, and first uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use loom::sync::Notify;
use simrun_core::*;
use simrun_plugin_api::{self as plugin, ErrorKind, Requirements};
use simrun_test_support::fake::*;

use crate::{explore, spawn, watched};

/// One device fits the main library, and two more fit a later one.
fn growing_table() -> (Arc<Rig>, Library) {
    let plugin = Arc::new(FakePlugin(Arc::new(Machine { family: "2", ..machine(2) })));
    let second = PluginSlot { name: "second".into(), plugin: Ok(plugin) };
    let rig = Rig::beside(vec![second], machine(1), MANDATORY).with_main();
    assert_eq!(rig.runtime.device_count(), 1);
    rig.runtime.listen(simrun_core::Detail::Events);
    let kernels = vec![symbol(SymbolKind::Kernel, MAIN + 1)];
    let later = Library::new("later".into(), vec![b"fake2"], kernels, Requirements::empty());
    (watched(rig, |_| Ok(())), later)
}

#[test]
fn lookups_see_all_of_a_librarys_devices_or_none() {
    explore(|| {
        let (rig, later) = growing_table();
        let looking = spawn(&rig, |rig| {
            let count = rig.runtime.device_count();
            assert!(count == 1 || count == 3, "{count} devices");
            let last = count as u32 - 1;
            assert_eq!(rig.runtime.prepare(last.into()).unwrap(), Some(last));
        });
        rig.runtime.register(MAIN + 1, later).unwrap();
        assert_eq!(rig.runtime.device_count(), 3);
        looking.join().unwrap();
        assert_eq!(rig.runtime.device_infos().len(), 3);
    });
}

#[test]
fn a_device_in_use_keeps_its_number_and_never_sees_half_a_table() {
    explore(|| {
        let (rig, later) = growing_table();
        let using = spawn(&rig, |rig| rig.target(0, &[]));
        rig.runtime.register(MAIN + 1, later).unwrap();
        rig.runtime.device_count();
        assert_eq!(using.join().unwrap(), Ok(Ran::OnDevice));
        for module in rig.machine.modules.lock().unwrap().iter() {
            assert!(matches!(module.device_count, 1 | 3), "{} devices", module.device_count);
        }
    });
}

#[test]
fn racing_first_uses_start_once_and_wait_for_the_start() {
    explore(|| {
        let has_started = AtomicBool::new(false);
        let rig = watched(Rig::new(machine(1), MANDATORY).with_main(), move |call| {
            assert_eq!(has_started.swap(true, SeqCst), !call.contains("start"), "{call}");
            Ok(())
        });
        let other = spawn(&rig, |rig| rig.target(0, &[]));
        assert_eq!(rig.target(0, &[]), Ok(Ran::OnDevice));
        assert_eq!(other.join().unwrap(), Ok(Ran::OnDevice));
        assert_eq!(["start", "load", "launch"].map(|call| rig.calls(call).len()), [1, 1, 2]);
    });
}

/// A device whose start fails the first time only, so that a second attempt would show.
fn failing_once(settings: Settings) -> Arc<Rig> {
    let has_failed = AtomicBool::new(false);
    watched(Rig::new(machine(1), settings).with_main(), move |_| {
        match has_failed.swap(true, SeqCst) {
            false => Err(plugin::Error::new(ErrorKind::Failed, "the first cause")),
            true => Ok(()),
        }
    })
}

#[test]
fn racing_first_uses_share_one_failure() {
    explore(|| {
        let rig = failing_once(MANDATORY);
        let other = spawn(&rig, |rig| rig.target(0, &[]));
        let error = rig.target(0, &[]).unwrap_err();
        assert!(error.to_string().contains("the first cause"), "{error}");
        assert_eq!(other.join().unwrap(), Err(error));
        assert_eq!(rig.calls(""), ["0 start 0"]);
    });
}

#[test]
fn racing_first_uses_fall_back_with_one_warning() {
    explore(|| {
        let rig = failing_once(LAZY);
        let other = spawn(&rig, |rig| rig.target(0, &[]));
        assert_eq!([rig.target(0, &[]), other.join().unwrap()], [Ok(Ran::OnHost), Ok(Ran::OnHost)]);
        assert_eq!((rig.calls("").len(), rig.warnings().len()), (1, 1));
    });
}

#[test]
fn a_device_is_told_the_requirements_of_every_library_that_is_accepted() {
    explore(|| {
        let rig = watched(Rig::new(machine(1), MANDATORY), |_| Ok(()));
        let with = |requirements| Library::new("it".into(), vec![b"fake"], vec![], requirements);
        rig.runtime.register(MAIN, with(Requirements::empty())).unwrap();
        let starting = spawn(&rig, |rig| rig.runtime.prepare(0).unwrap());
        let accepted = rig.runtime.register(MAIN + 1, with(Requirements::UNIFIED_SHARED_MEMORY));
        starting.join().unwrap();
        assert_eq!(rig.calls("start"), [if accepted.is_ok() { "0 start 8" } else { "0 start 0" }]);
    });
}

/// Loom reports a deadlock if the second device has to wait for the first.
#[test]
fn a_blocked_start_does_not_block_another_device() {
    explore(|| {
        let gate = Arc::new((Notify::new(), AtomicBool::new(false)));
        let waiter = gate.clone();
        let rig = watched(Rig::new(machine(2), MANDATORY).with_main(), move |call| {
            while call.starts_with("0 start") && !waiter.1.load(SeqCst) {
                waiter.0.wait();
            }
            Ok(())
        });
        let blocked = spawn(&rig, |rig| rig.target(0, &[]));
        assert_eq!(rig.target(1, &[]), Ok(Ran::OnDevice));
        gate.1.store(true, SeqCst);
        gate.0.notify();
        assert_eq!(blocked.join().unwrap(), Ok(Ran::OnDevice));
    });
}
