//! Registration and unregistration against launches. The fake device refuses a kernel whose own
//! image is not constructed, or is unloaded.

use std::sync::Arc;

use simrun_core::*;
use simrun_plugin_api::{Capabilities, HostAddr, LaunchSize, Requirements};
use simrun_test_support::fake::*;

use crate::{explore, spawn, watched};

/// Later libraries have lower addresses, as they do under `dlopen`.
const EMPTY: HostAddr = HostAddr(MAIN.0 - 1);
const LATER: HostAddr = HostAddr(MAIN.0 - 2);

fn rig() -> Arc<Rig> {
    let machine = Machine { capabilities: Capabilities::EMPTY_IMAGES, ..machine(1) };
    watched(Rig::new(machine, MANDATORY).with_main(), |_| Ok(()))
}

fn launch_later(rig: &Rig) -> Result<Ran> {
    rig.runtime.target(&construct(0, &[]), LATER, LaunchSize::default())
}

#[test]
fn images_registered_during_a_lazy_start_load_once_and_in_order() {
    explore(|| {
        let rig = rig();
        let starting = spawn(&rig, |rig| rig.target(0, &[]));
        let empty = Library::new("empty".into(), vec![b"fake"], vec![], Requirements::empty());
        rig.runtime.register(EMPTY, empty).unwrap();
        rig.runtime.register(LATER, library("later", LATER)).unwrap();
        assert_eq!(launch_later(&rig), Ok(Ran::OnDevice));
        assert_eq!(starting.join().unwrap(), Ok(Ran::OnDevice));

        let steps = ["main", "empty", "later"]
            .map(|origin| [format!("0 load {origin} 4"), format!("0 construct {origin}")]);
        let mut calls = rig.calls("");
        calls.retain(|call| call.contains("load") || call.contains("construct"));
        assert_eq!(calls, steps.concat());
    });
}

#[test]
fn a_kernel_waits_for_an_earlier_image_that_another_thread_is_loading() {
    explore(|| {
        let rig = rig();
        rig.target(0, &[]).unwrap();
        rig.runtime.register(LATER, library("later", LATER)).unwrap();
        let machine = Arc::downgrade(&rig.machine);
        rig.set_kernel(move |_| {
            let machine = machine.upgrade().unwrap();
            let modules = machine.modules.lock().unwrap();
            assert!(modules.len() == 2 && modules.iter().all(|module| module.is_usable));
        });
        let other = spawn(&rig, launch_later);
        assert_eq!(rig.target(0, &[]), Ok(Ran::OnDevice));
        assert_eq!(other.join().unwrap(), Ok(Ran::OnDevice));
    });
}

/// Unregisters the later library while `work` runs, on a device that has it or has not started.
fn unregister_during(is_loaded: bool, work: fn(&Rig)) {
    explore(move || {
        let rig = rig();
        rig.runtime.register(LATER, library("later", LATER)).unwrap();
        if is_loaded {
            rig.runtime.prepare(0).unwrap();
        }
        let working = spawn(&rig, work);
        rig.runtime.unregister(LATER);
        working.join().unwrap();
        assert_eq!(rig.calls(" load later").len(), rig.calls("unload later").len());
        assert_eq!(*launch_later(&rig).unwrap_err().cause(), Cause::UnknownRegion);
    });
}

#[test]
fn unregistering_leaves_other_libraries_working_and_nothing_loaded() {
    for is_loaded in [false, true] {
        unregister_during(is_loaded, |rig| assert_eq!(rig.target(0, &[]), Ok(Ran::OnDevice)));
    }
}

#[test]
fn a_launch_that_races_its_own_unregistration_runs_whole_or_is_refused() {
    for is_loaded in [false, true] {
        unregister_during(is_loaded, |rig| {
            assert_eq!(launch_later(rig).is_ok(), rig.calls("launch").len() == 1);
        });
    }
}
