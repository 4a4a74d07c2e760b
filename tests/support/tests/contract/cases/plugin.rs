//! The `Plugin` trait.

use simrun_plugin_api::*;

use crate::backend::BACKENDS;
use crate::subject::*;

cases! {
    only_its_own_images_are_recognised,
    devices_are_described_the_same_on_every_call,
    a_device_that_does_not_exist_does_not_start,
    unified_memory_starts_exactly_where_it_is_offered,
    dropping_a_device_releases_all_that_it_holds,
}

fn only_its_own_images_are_recognised(subject: &Subject) {
    for backend in BACKENDS {
        let image = (backend.build)(&[]);
        let own = backend.plugin == subject.backend.plugin;
        assert_eq!(subject.plugin.recognises(&image), own, "{}", backend.name);
        if own {
            assert!(subject.plugin.rank_image(0, &image) > 0);
            assert!(subject.plugin.rank_image(1, &image) > 0);
        }
    }
    for junk in [&b""[..], b"\x7fELF", b"BC\xC0\xDE", &[0xff; 100], &subject.image[..20]] {
        assert!(!subject.plugin.recognises(junk));
    }
}

fn devices_are_described_the_same_on_every_call(subject: &Subject) {
    let devices = subject.plugin.devices().unwrap();
    assert_eq!(devices.len(), 2);
    assert_ne!(devices[0].uid, devices[1].uid);
    for DeviceInfo { name, architecture, uid, details, memory, capabilities } in &devices {
        assert!(!name.is_empty() && !uid.is_empty() && *memory > 0);
        assert!(architecture.starts_with(subject.backend.architecture), "{architecture}");
        assert!(details.lines().all(|line| line.contains(": ")), "{details}");
        assert_eq!(capabilities.contains(Capabilities::VIRTUAL), subject.backend.plugin == "sim");
    }
    let _started = subject.start(1);
    assert_eq!(subject.plugin.devices().unwrap(), devices);
}

fn a_device_that_does_not_exist_does_not_start(subject: &Subject) {
    assert_kind(subject.plugin.start(2, Requirements::empty()), ErrorKind::InvalidArgument);
}

fn unified_memory_starts_exactly_where_it_is_offered(subject: &Subject) {
    let offered = subject.plugin.devices().unwrap()[0].capabilities;
    let started = subject.plugin.start(0, Requirements::UNIFIED_SHARED_MEMORY);
    assert_eq!(started.is_ok(), offered.contains(Capabilities::UNIFIED_MEMORY));
}

/// The GPU plugins' drivers report what is left.
fn dropping_a_device_releases_all_that_it_holds(subject: &Subject) {
    let pinned = pattern(10_000, 0);
    let (device, module) = subject.loaded();
    for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
        device.allocate(Allocation::new(kind, 100)).unwrap();
    }
    let (add, cell) = (device.kernel(module, "add").unwrap(), device.buffer(&[0; 8]));
    device.finished(|queue| device.call(queue, add, &[cell.0, cell.0, 1]).unwrap());
    let pin = device.pin(HostAddr::from_ptr(pinned.as_ptr()), pinned.len());
    assert!(pin.is_ok() || pin.is_err_and(|error| error.kind == ErrorKind::Unsupported));
    drop(device);
    assert_eq!(pinned, pattern(10_000, 0));
}
