//! The order, choice and end of images.

use simrun_core::*;
use simrun_plugin_api::{Capabilities, ErrorKind, HostAddr, LaunchSize, Requirements};

use simrun_test_support::fake::*;

fn register_three(rig: Rig) -> Rig {
    let empty = Library::new("empty".into(), vec![b"fake"], vec![], Requirements::empty());
    rig.runtime.register(HostAddr(0x900), library("base", HostAddr(0x900))).unwrap();
    rig.runtime.register(HostAddr(0x500), empty).unwrap();
    rig.with_main()
}

#[test]
fn images_load_in_the_order_of_registration_before_any_kernel() {
    let rig = register_three(Rig::new(
        Machine { capabilities: Capabilities::EMPTY_IMAGES, ..machine(1) },
        LAZY,
    ));
    rig.target(0, &[]).unwrap();
    let order = [
        "load base 4",
        "construct base",
        "load empty 4",
        "construct empty",
        "load main 4",
        "construct main",
        "launch",
    ];
    assert_eq!(rig.calls("")[1..8], order.map(|call| format!("0 {call}")));
}

#[test]
fn an_image_without_entries_goes_only_to_a_device_that_wants_it() {
    let rig = register_three(Rig::new(machine(1), LAZY));
    rig.target(0, &[]).unwrap();
    assert_eq!(rig.calls("load"), ["0 load base 4", "0 load main 4"]);
}

#[test]
fn the_best_image_of_a_fat_binary_is_loaded() {
    let rig = Rig::new(machine(1), LAZY);
    let images: Vec<&[u8]> = vec![b"fake", b"for some other device", b"fake best", b"fake 2"];
    let symbols = vec![symbol(SymbolKind::Kernel, MAIN)];
    rig.runtime
        .register(MAIN, Library::new("fat".into(), images, symbols, Requirements::empty()))
        .unwrap();
    rig.target(0, &[]).unwrap();
    assert_eq!(rig.calls("load"), ["0 load fat 9"]);
}

#[test]
fn a_bad_image_stops_its_own_kernels_only() {
    let rig = register_three(Rig::new(machine(1), LAZY));
    rig.fail("load base", 1, ErrorKind::BadImage);
    assert_eq!(rig.target(0, &[]), Ok(Ran::OnDevice));
    let error =
        rig.runtime.target(&construct(0, &[]), HostAddr(0x900), LaunchSize::default()).unwrap_err();
    assert!(error.to_string().contains("loading the image of base failed: a planted fault"));
}

#[test]
fn no_kernel_starts_after_the_device_failed_an_earlier_image() {
    let rig = register_three(Rig::new(machine(1), LAZY));
    rig.fail("construct base", 1, ErrorKind::Failed);
    assert_eq!(rig.target(0, &[]), Ok(Ran::OnHost));
    assert_eq!((rig.calls("launch").len(), rig.calls("unload")), (0, vec!["0 unload base".into()]));
}

#[test]
fn unregistering_removes_a_librarys_kernels_and_globals() {
    let (rig, global) = (Rig::new(machine(2), LAZY), words([0]));
    let symbols = vec![
        symbol(SymbolKind::Kernel, MAIN),
        symbol(SymbolKind::Variable, map(&global, TOFROM).begin),
    ];
    rig.runtime
        .register(MAIN, Library::new("main".into(), vec![b"fake"], symbols, Requirements::empty()))
        .unwrap();
    rig.exit(&[map(&global, MapFlags::DELETE)]).unwrap();
    assert_eq!(rig.state().0.len(), 1);
    rig.runtime.unregister(MAIN);
    assert_eq!((rig.state().0.len(), rig.calls("unload")), (0, vec!["0 unload main".into()]));
    assert_eq!(*rig.target(0, &[]).unwrap_err().cause(), Cause::UnknownRegion);
}
