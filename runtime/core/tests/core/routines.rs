//! What the core does for a device that lacks optional operations, and how few copies it makes.

use simrun_core::*;
use simrun_plugin_api::{DeviceAddr, ErrorKind, HostAddr, MemoryKind};

use simrun_test_support::fake::*;

const HOST: i64 = -1;

fn buffer(rig: &Rig, device: i64, len: usize) -> DeviceAddr {
    rig.runtime.allocate(device, MemoryKind::Device, len).unwrap().unwrap()
}

fn copy(rig: &Rig, (from_device, from): (i64, usize), (to_device, to): (i64, usize), len: usize) {
    // SAFETY: the tests pass buffers of at least `len` bytes.
    let (from, to) = unsafe { (Location::new(from_device, from), Location::new(to_device, to)) };
    rig.runtime.copy(from, to, &Rect::contiguous(len, 0, 0)).unwrap();
}

#[test]
fn a_fill_and_a_peer_copy_work_without_the_devices_help() {
    const LEN: usize = (4 << 20) + 1001;
    let rig = Rig::new(machine(2), LAZY).with_main();
    let (first, second, mut out) = (buffer(&rig, 0, LEN), buffer(&rig, 1, LEN), vec![0u8; LEN]);
    rig.runtime.fill(0, first + 1, 7, LEN - 2).unwrap();
    assert_eq!(rig.calls("upload"), ["0 upload 256"]);
    copy(&rig, (0, first.0), (1, second.0), LEN);
    copy(&rig, (1, second.0), (HOST, HostAddr::from_ptr(out.as_mut_ptr()).0), LEN);
    assert!(
        out[1..LEN - 1].iter().all(|byte| *byte == 7) && out[0] == 0xdd && out[LEN - 1] == 0xdd
    );
}

#[test]
fn a_second_free_never_reaches_the_device() {
    let rig = Rig::new(machine(1), LAZY).with_main();
    let address = buffer(&rig, 0, 8);
    assert!(rig.runtime.free(0, MemoryKind::Device, address).is_ok());
    assert!(matches!(
        rig.runtime.free(0, MemoryKind::Device, address),
        Err(RoutineError::Refused(_))
    ));
}

#[test]
fn an_array_of_attached_pointers_moves_in_one_copy() {
    let (rig, pointers, data) =
        (Rig::new(machine(1), LAZY).with_main(), words([0; 50]), words([0; 50]));
    let mut items = vec![map(&pointers, MapFlags::empty()), map(&data, MapFlags::empty())];
    for index in 0..50 {
        let pointer = map(&pointers[index..=index], TOFROM);
        items.extend([
            pointer,
            MapItem { pointer: Some(pointer.begin), ..map(&data[index..=index], TOFROM) },
        ]);
    }
    rig.target(0, &items).unwrap();
    assert_eq!(
        rig.calls("load 400"),
        ["0 upload 400", "0 upload 400", "0 download 400", "0 download 400"]
    );
    assert_eq!(rig.calls("upload").len() + rig.calls("download").len(), 4);
}

#[test]
fn a_routine_on_a_lost_device_returns_failure_also_after_a_library_was_opened() {
    let rig = Rig::new(machine(1), LAZY).with_main();
    buffer(&rig, 0, 8);
    rig.runtime.register(MAIN + 1, library("later", MAIN + 1)).unwrap();
    rig.fail("load later", 1, ErrorKind::Lost);
    let outcome = rig.runtime.allocate(0, MemoryKind::Device, 8);
    assert!(matches!(outcome, Err(RoutineError::Refused(_))), "{outcome:?}");
}

#[test]
fn a_pointer_that_an_association_kept_mapped_ends_with_it() {
    let rig = Rig::new(machine(1), MANDATORY).with_main();
    let (first, associated, pointer) = (words([1]), words([2]), words([0]));
    let buffer = rig.runtime.allocate(0, MemoryKind::Device, 8).unwrap().unwrap();
    let (before, host) = (rig.state(), through(&pointer, &associated).begin);
    rig.runtime.associate(0, host, 8, buffer).unwrap();
    rig.enter(&[through(&pointer, &first)]).unwrap();
    rig.enter(&[through(&pointer, &associated)]).unwrap();
    rig.exit(&[map(&first, MapFlags::empty())]).unwrap();
    assert_eq!(rig.state().0.len(), 2);
    rig.runtime.disassociate(0, host).unwrap();
    assert_eq!(rig.state(), before);
}

#[test]
fn listening_does_not_change_what_a_device_is_asked() {
    let calls = |detail: Option<Detail>| {
        let rig = Rig::new(Machine { has_batches: true, ..machine(1) }, LAZY).with_main();
        detail.inspect(|detail| rig.runtime.listen(*detail));
        let data: Vec<_> = (0..40).map(|value| words([value, 0])).collect();
        let items: Vec<_> = data.iter().map(|words| map(&words[..1], TOFROM)).collect();
        rig.target(0, &items).unwrap();
        (rig.calls(""), rig.machine.batches.lock().unwrap().clone())
    };
    let (unwatched, batches) = calls(None);
    assert_eq!(batches, [32, 8].repeat(4), "allocations, uploads, downloads and frees");
    assert_eq!(calls(Some(Detail::Events)), (unwatched, batches));
    assert_eq!(calls(Some(Detail::Timing)).1, [1; 160]);
}
