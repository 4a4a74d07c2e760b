//! A failed construct changes nothing, and the host takes over only where that is safe.

use std::sync::atomic::Ordering::SeqCst;

use simrun_core::*;
use simrun_plugin_api::{self as plugin, Capabilities, ErrorKind, MemoryKind, Requirements};

use simrun_test_support::fake::*;

#[test]
fn whichever_call_fails_before_a_kernel_ends_nothing_is_left_behind() {
    for has_events in [false, true] {
        for nth in 1.. {
            let rig = Rig::new(Machine { has_events, ..machine(1) }, MANDATORY).with_main();
            let (old, new, private, pointer) = (words([1]), words([2, 3]), words([4]), words([0]));
            let pointee =
                MapItem { pointer: Some(map(&pointer, TOFROM).begin), ..map(&new, MapFlags::TO) };
            rig.enter(&[map(&old, MapFlags::TO), map(&pointer, MapFlags::TO)]).unwrap();
            let before = rig.state();
            rig.fail("", nth, ErrorKind::Failed);
            let private = MapItem { kind: ItemKind::Private, ..map(&private, MapFlags::TO) };
            let outcome = rig.target(0, &[map(&old, TOFROM), pointee, private]);
            assert_eq!(rig.state(), before, "call {nth}");
            if outcome.is_ok() {
                assert!(nth > 7);
                break;
            }
        }
    }
}

#[test]
fn a_failed_enter_data_keeps_no_storage_for_a_pointer() {
    let rig = Rig::new(machine(1), MANDATORY).with_main();
    let (data, pointer) = (words([1]), words([0]));
    rig.enter(&[map(&data, MapFlags::TO)]).unwrap();
    let before = rig.state();
    rig.fail("upload", 1, ErrorKind::Failed);
    rig.enter(&[MapItem {
        pointer: Some(map(&pointer, TOFROM).begin),
        ..map(&data, MapFlags::TO)
    }])
    .unwrap_err();
    assert_eq!(rig.state(), before);
}

#[test]
fn a_failed_attachment_does_not_keep_its_pointer_mapped() {
    let rig = Rig::new(machine(1), MANDATORY).with_main();
    let (first, second, pointer) = (words([1]), words([2]), words([0]));
    rig.enter(&[map(&second, MapFlags::TO)]).unwrap();
    let before = rig.state();
    rig.enter(&[through(&pointer, &first)]).unwrap();
    rig.fail("upload", 1, ErrorKind::Failed);
    rig.enter(&[through(&pointer, &second)]).unwrap_err();
    rig.exit(&[map(&first, MapFlags::empty())]).unwrap();
    assert_eq!(rig.state(), before);
}

#[test]
fn a_pointer_is_written_again_after_a_failed_attachment_may_have_changed_it() {
    let rig = Rig::new(machine(1), MANDATORY).with_main();
    let [old, new, pointer] = [1, 2, 0].map(|value| words([value]));
    rig.enter(&[through(&pointer, &old)]).unwrap();
    rig.fail("sync", 1, ErrorKind::Failed);
    rig.enter(&[through(&pointer, &new)]).unwrap_err();
    rig.enter(&[through(&pointer, &old)]).unwrap();
    let on_device =
        |data| rig.runtime.mapped_address(0, map(data, TOFROM).begin).unwrap().unwrap().0 as u64;
    assert_eq!(word(on_device(&pointer)).load(SeqCst), on_device(&old));
}

#[test]
fn a_failed_copy_back_keeps_the_mapping_and_is_never_a_second_run() {
    let (rig, x) = (Rig::new(machine(1), LAZY).with_main(), words([1]));
    rig.set_kernel(|arguments| word(arguments[0]).store(2, SeqCst));
    rig.fail("download", 1, ErrorKind::Failed);
    let message = rig.target(0, &[map(&x, TOFROM)]).unwrap_err().to_string();
    assert!(message.contains("copying 8 bytes from the device failed") && message.contains("`x`"));
    rig.exit(&[map(&x, MapFlags::FROM)]).unwrap();
    assert_eq!((x[0].load(SeqCst), rig.state()), (2, (vec![], 0, 0)));
}

#[test]
fn the_host_takes_over_an_empty_device_for_good() {
    let (rig, x) = (Rig::new(machine(1), LAZY).with_main(), words([1]));
    rig.fail("launch", 1, ErrorKind::Lost);
    assert_eq!(rig.target(0, &[map(&x, TOFROM)]), Ok(Ran::OnHost));
    assert_eq!(
        (rig.target(0, &[]), rig.enter(&[map(&x, MapFlags::TO)])),
        (Ok(Ran::OnHost), Ok(Ran::OnHost))
    );
    assert_eq!(rig.runtime.allocate(0, MemoryKind::Device, 8).unwrap(), None);
    assert_eq!((rig.calls("launch").len(), rig.warnings().len()), (1, 1));
}

#[test]
fn the_host_never_takes_over_from_data_that_only_the_device_has() {
    let x = words([1]);
    let leave_data: [&dyn Fn(&Rig); 3] = [
        &|rig| assert!(rig.enter(&[map(&x, MapFlags::TO)]).is_ok()),
        &|rig| assert!(rig.runtime.allocate(0, MemoryKind::Device, 8).is_ok()),
        &|rig| {
            let symbols = vec![symbol(SymbolKind::Variable, map(&x, TOFROM).begin)];
            let globals =
                Library::new("globals".into(), vec![b"fake"], symbols, Requirements::empty());
            rig.runtime.register(MAIN + 1, globals).unwrap();
            rig.target(0, &[]).unwrap();
        },
    ];
    for leave_data in leave_data {
        let rig = Rig::new(machine(1), LAZY).with_main();
        leave_data(&rig);
        rig.fail("launch", 1, ErrorKind::Failed);
        assert!(rig.target(0, &[]).unwrap_err().to_string().contains("the host cannot take over"));
    }
}

#[test]
fn the_host_never_hides_a_crash_or_a_mistake() {
    let (rig, x) = (Rig::new(machine(1), LAZY).with_main(), words([1, 2]));
    assert_eq!(
        *rig.target(0, &[map(&x, MapFlags::PRESENT)]).unwrap_err().cause(),
        Cause::NotPresent
    );
    rig.fail("launch", 1, ErrorKind::KernelFault);
    assert!(rig.target(0, &[]).is_err());
    rig.enter(&[map(&x[..1], MapFlags::TO)]).unwrap();
    assert_eq!(*rig.target(0, &[map(&x, TOFROM)]).unwrap_err().cause(), Cause::PartlyMapped);
}

#[test]
fn out_of_memory_says_what_was_asked_and_what_is_in_use() {
    let (rig, old, new) = (Rig::new(machine(1), LAZY).with_main(), words([0; 3]), words([0; 5]));
    rig.enter(&[map(&old, MapFlags::TO)]).unwrap();
    rig.fail("allocate", 1, ErrorKind::OutOfMemory);
    let error = rig.enter(&[map(&new, MapFlags::TO)]).unwrap_err();
    assert_eq!(
        *error.cause(),
        Cause::OutOfMemory { asked: 40, in_use: 24, capacity: 1 << 20, is_injected: false }
    );
}

#[test]
fn the_host_takes_over_from_a_virtual_device_only_after_an_injected_fault() {
    for call in ["start", "load", "allocate", "upload", "launch"] {
        for is_injected in [false, true] {
            let machine = Machine { capabilities: Capabilities::NO_FALLBACK, ..machine(1) };
            let (rig, x) = (Rig::new(machine, LAZY).with_main(), words([1]));
            let error =
                plugin::Error { is_injected, ..plugin::Error::new(ErrorKind::Failed, "no") };
            rig.on_call(move |line| if line.contains(call) { Err(error.clone()) } else { Ok(()) });
            match rig.target(0, &[map(&x, TOFROM)]) {
                Ok(ran) => assert!(is_injected && ran == Ran::OnHost, "{call}"),
                Err(error) => assert!(!is_injected && error.is_virtual_device_failure(), "{call}"),
            }
        }
    }
}

#[test]
fn a_batch_that_lost_its_device_is_not_repeated() {
    let rig = Rig::new(Machine { has_batches: true, ..machine(1) }, MANDATORY).with_main();
    let data: Vec<_> = (0..64).map(|value| words([value])).collect();
    let items: Vec<_> = data.iter().map(|words| map(words, MapFlags::TO)).collect();
    rig.fail("upload", 2, ErrorKind::Lost);
    assert_eq!(rig.enter(&items).unwrap_err().kind(), Some(ErrorKind::Lost));
    assert_eq!(rig.calls("upload").len(), 2);
}
