//! Allocations, copies and frees, many in one call.

use simrun_plugin_api::*;

use crate::backend::Optional;
use crate::subject::*;

cases! {
    a_batch_of_allocations_ends_before_one_that_fails,
    a_batch_of_copies_keeps_its_order,
    a_batch_of_frees_ends_before_a_bad_one,
}

fn a_batch_of_allocations_ends_before_one_that_fails(subject: &Subject) {
    let device = subject.start(0);
    let mut orders = [1, 5000, 3 << 20, 24, usize::MAX, 8].map(|size| Order {
        request: Allocation { kind: MemoryKind::Device, size, align: 256, offset: 8 },
        is_overwritten: size % 2 == 0,
        address: DeviceAddr::NULL,
    });
    let outcome = device.allocate_many(&mut orders);
    let Some(done) = subject.optional(Optional::Batches, outcome) else { return };
    assert!((1..=4).contains(&done), "{done}");
    for (seed, Order { request, address, .. }) in (0..).zip(&orders[..done]) {
        assert_eq!(address.0 % 256, 8);
        let bytes = pattern(request.size, seed);
        device.finished(|queue| device.upload(queue, &bytes, *address));
    }
    for (seed, Order { request, address, .. }) in (0..).zip(&orders[..done]) {
        assert!(device.read(*address, request.size) == pattern(request.size, seed));
        device.free(MemoryKind::Device, *address).unwrap();
    }
    let memory = subject.plugin.devices().unwrap()[0].memory as usize;
    device.allocate(Allocation::new(MemoryKind::Device, memory)).expect("the rest took nothing");
}

fn a_batch_of_copies_keeps_its_order(subject: &Subject) {
    let device = subject.start(0);
    let (buffer, mut back) = (device.buffer(b"........"), *b"________");
    let up = |text: &'static [u8], offset| Transfer {
        route: Route::ToDevice { from: HostAddr::from_ptr(text.as_ptr()), to: buffer + offset },
        len: text.len(),
    };
    let down = Route::FromDevice { from: buffer, to: HostAddr::from_ptr(back.as_mut_ptr()) };
    let transfers = [up(b"abcd", 1), up(b"XYZ", 3), Transfer { route: down, len: 7 }, up(b"!", 0)];
    // SAFETY: the host's ends outlive the sync.
    let outcome = device.finished(|queue| unsafe { device.copy_many(queue, &transfers) });
    let Some(done) = subject.optional(Optional::Batches, outcome) else { return };
    assert_eq!((done, &back, &device.read(buffer, 8)[..]), (4, b".abXYZ._", &b"!abXYZ.."[..]));
}

fn a_batch_of_frees_ends_before_a_bad_one(subject: &Subject) {
    let device = subject.start(0);
    let [first, second, last] = [(); 3].map(|()| device.buffer(&[7; 64]));
    let outcome = device.free_many(&[first, second, first, last]);
    let Some(done) = subject.optional(Optional::Batches, outcome) else { return };
    assert_eq!(done, 2);
    assert_kind(device.free(MemoryKind::Device, second), ErrorKind::InvalidArgument);
    assert_eq!(device.read(last, 64), [7; 64]);
}
