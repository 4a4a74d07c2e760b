//! Numbering, lazy and eager starts, and requirements.

use std::sync::Arc;

use simrun_core::*;
use simrun_plugin_api::{Capabilities, ErrorKind, HostAddr, Requirements};

use simrun_test_support::fake::*;

fn unified(origin: &str) -> Library {
    let symbols = vec![symbol(SymbolKind::Kernel, MAIN)];
    Library::new(origin.into(), vec![b"fake"], symbols, Requirements::UNIFIED_SHARED_MEMORY)
}

fn names(rig: &Rig) -> Vec<String> {
    rig.runtime.device_infos().into_iter().map(|info| info.name).collect()
}

#[test]
fn only_a_used_device_starts() {
    let rig = Rig::new(machine(3), LAZY).with_main();
    assert_eq!(rig.runtime.device_count(), 3);
    assert!(rig.calls("").is_empty());
    assert_eq!((rig.target(1, &[]), rig.target(1, &[])), (Ok(Ran::OnDevice), Ok(Ran::OnDevice)));
    assert_eq!(rig.calls("start"), ["1 start 0"]);
}

#[test]
fn a_failed_start_is_tried_once_and_warns_once() {
    let rig = Rig::new(machine(2), LAZY).with_main();
    rig.fail("start", 1, ErrorKind::Failed);
    assert_eq!((rig.target(0, &[]), rig.target(0, &[])), (Ok(Ran::OnHost), Ok(Ran::OnHost)));
    assert_eq!(rig.target(1, &[]), Ok(Ran::OnDevice));
    assert_eq!(rig.calls("0 start").len(), 1);
    let [warning] = &rig.warnings()[..] else { panic!("{:?}", rig.warnings()) };
    assert!(warning.starts_with("device 0 (fake 0): initialisation failed: a planted fault"));
}

#[test]
fn under_mandatory_offload_every_caller_gets_the_first_cause() {
    let rig = Rig::new(machine(1), MANDATORY).with_main();
    rig.fail("start", 1, ErrorKind::Failed);
    let first = rig.target(0, &[]).unwrap_err();
    assert!(first.to_string().contains("a planted fault\n  --> f.c:7 in main"));
    assert_eq!(rig.target(0, &[]), Err(first));
}

#[test]
fn an_eager_start_skips_failures_and_leaves_no_gaps() {
    let rig = Rig::new(machine(3), EAGER);
    rig.fail("start", 2, ErrorKind::Failed);
    let rig = rig.with_main();
    assert_eq!(rig.calls("start").len(), 3);
    rig.runtime.register(HostAddr(2), library("later", HostAddr(2))).unwrap();
    assert_eq!(names(&rig), ["fake 0", "fake 2"]);
    rig.target(1, &[]).unwrap();
    assert_eq!((rig.calls("launch"), rig.calls("start").len()), (vec!["2 launch".into()], 3));
    assert_eq!(rig.warnings().len(), 1);
}

#[test]
fn real_devices_come_first_and_a_broken_plugin_stops_no_other() {
    let simulated = Machine { capabilities: Capabilities::VIRTUAL, ..machine(2) };
    let others = vec![
        PluginSlot { name: "broken".into(), plugin: Err("too old".into()) },
        PluginSlot { name: "sim".into(), plugin: Ok(Arc::new(FakePlugin(Arc::new(simulated)))) },
    ];
    let rig = Rig::beside(others, machine(1), LAZY).with_main();
    assert_eq!(names(&rig), ["fake 0", "fake 0", "fake 1"]);
    rig.target(0, &[]).unwrap();
    assert_eq!(rig.calls("launch").len(), 1);
}

#[test]
fn with_no_fitting_device_the_error_lists_images_and_offers() {
    let broken = PluginSlot { name: "hsa".into(), plugin: Err("no driver".into()) };
    let rig = Rig::beside(vec![broken], machine(1), MANDATORY);
    let ptx = Library::new(
        "app".into(),
        vec![b".version 8.0\n.target sm_90\n"],
        vec![],
        Requirements::empty(),
    );
    rig.runtime.register(MAIN, ptx).unwrap();
    let message = rig.target(0, &[]).unwrap_err().to_string();
    for part in [
        "app has images for: PTX for sm_90",
        "hsa plugin offers no device: no driver",
        "fake plugin offers: fake",
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_number_means_a_device_the_host_or_a_mistake() {
    let rig = Rig::new(machine(2), MANDATORY).with_main();
    assert_eq!((rig.target(2, &[]), rig.target(-1, &[])), (Ok(Ran::OnHost), Ok(Ran::OnHost)));
    assert_eq!(
        *rig.target(3, &[]).unwrap_err().cause(),
        Cause::NoSuchDevice { number: 3, count: 2 }
    );

    let rig = Rig::new(machine(2), LAZY).with_main();
    assert_eq!((rig.target(3, &[]), rig.target(3, &[])), (Ok(Ran::OnHost), Ok(Ran::OnHost)));
    assert_eq!(rig.warnings().len(), 1);
}

#[test]
fn disabled_offload_has_no_devices_and_says_nothing() {
    let rig = Rig::new(machine(2), Settings { policy: || Policy::Disabled, ..EAGER }).with_main();
    assert_eq!((rig.runtime.device_count(), rig.target(1, &[])), (0, Ok(Ran::OnHost)));
    assert!(rig.calls("").is_empty() && rig.warnings().is_empty());
}

#[test]
fn requirements_reach_even_an_eager_start_after_a_library_without_entries() {
    let rig = Rig::new(machine(1), EAGER);
    let empty = Library::new("empty".into(), vec![b"fake"], vec![], Requirements::empty());
    rig.runtime.register(HostAddr(1), empty).unwrap();
    rig.runtime.register(MAIN, unified("main")).unwrap();
    assert_eq!(rig.calls("start"), ["0 start 8"]);
}

#[test]
fn conflicting_requirements_are_refused_also_after_their_library_has_gone() {
    let rig = Rig::new(machine(1), LAZY).with_main();
    let message = rig.runtime.register(HostAddr(2), unified("libu")).unwrap_err().to_string();
    assert!(
        message.ends_with("libu requires unified_shared_memory, and main does not"),
        "{message}"
    );
    rig.target(0, &[]).unwrap();
    rig.runtime.unregister(MAIN);
    assert!(rig.runtime.register(HostAddr(2), unified("libu")).is_err());
}
