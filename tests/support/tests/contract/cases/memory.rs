//! Allocation and pinning.

use simrun_plugin_api::*;

use crate::backend::Optional;
use crate::subject::*;

cases! {
    allocations_are_aligned_as_asked_and_apart,
    an_absurd_size_is_out_of_memory_and_does_no_harm,
    freed_memory_can_be_allocated_again,
    a_bad_free_is_refused,
    host_and_shared_memory_have_one_address_on_both_sides,
    pinned_memory_copies_like_any_other,
    two_devices_can_pin_the_same_memory,
}

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

fn allocations_are_aligned_as_asked_and_apart(subject: &Subject) {
    let device = subject.start(0);
    let mut live = Vec::new();
    for kind in KINDS {
        for align in [1, 16, 256, 512, Allocation::MAX_ALIGN] {
            for (size, offset) in [(1, 0), (255, align / 2), (4096, align - 1), (70_001, 0)] {
                let address = device.allocate(Allocation { kind, size, align, offset }).unwrap();
                assert_eq!(address.0 % align, offset, "{kind:?}, {size} bytes, {align}");
                let bytes = pattern(size, live.len() as u8);
                device.finished(|queue| device.upload(queue, &bytes, address));
                live.push((kind, address, bytes));
            }
        }
    }
    for (kind, address, bytes) in live {
        assert!(device.read(address, bytes.len()) == bytes);
        device.free(kind, address).unwrap();
    }
}

fn an_absurd_size_is_out_of_memory_and_does_no_harm(subject: &Subject) {
    let device = subject.start(0);
    let kept = device.buffer(&[7; 8]);
    for kind in KINDS {
        for size in [1 << 50, isize::MAX as usize, usize::MAX - 4096, usize::MAX] {
            let request = Allocation { kind, size, align: Allocation::MAX_ALIGN, offset: 8 };
            assert_kind(device.allocate(request), ErrorKind::OutOfMemory);
        }
    }
    assert_eq!(device.read(kept, 8), [7; 8]);
    device.buffer(&[1]);
}

fn freed_memory_can_be_allocated_again(subject: &Subject) {
    let device = subject.start(0);
    let memory = subject.plugin.devices().unwrap()[0].memory as usize;
    for size in [memory / 2, memory / 4 * 3, memory / 3, memory / 4 * 3] {
        let address = device.allocate(Allocation::new(MemoryKind::Device, size)).unwrap();
        device.free(MemoryKind::Device, address).unwrap();
    }
}

fn a_bad_free_is_refused(subject: &Subject) {
    let device = subject.start(0);
    let [live, freed] = [(); 2].map(|()| device.buffer(&[7; 64]));
    device.free(MemoryKind::Device, freed).unwrap();
    for address in [freed, live + 8, DeviceAddr::from_ptr(&live)] {
        assert_kind(device.free(MemoryKind::Device, address), ErrorKind::InvalidArgument);
    }
    assert_eq!(device.read(live, 64), [7; 64]);
}

fn host_and_shared_memory_have_one_address_on_both_sides(subject: &Subject) {
    let (device, module) = subject.loaded();
    let add = device.kernel(module, "add").unwrap();
    for kind in [MemoryKind::Host, MemoryKind::Shared] {
        let address = device.allocate(Allocation::new(kind, 16)).unwrap();
        let words = address.as_ptr::<[u64; 2]>();
        // SAFETY: the allocation is the program's to touch, and no kernel runs.
        unsafe { words.write([5, 0]) };
        device.finished(|queue| device.call(queue, add, &[address.0 + 8, address.0, 2]).unwrap());
        // SAFETY: likewise.
        assert_eq!(unsafe { words.read() }, [5, 7]);
        device.free(kind, address).unwrap();
    }
}

fn pinned_memory_copies_like_any_other(subject: &Subject) {
    let device = subject.start(0);
    let mut bytes = pattern(100_000, 0);
    let (at, buffer) = (HostAddr::from_ptr(bytes.as_ptr()) + 100, device.buffer(&[0; 100_000]));
    for _ in 0..2 {
        let Some(address) = subject.optional(Optional::Pin, device.pin(at, 50_000)) else { return };
        assert!(!address.is_null());
        // Inside the pinned range, and across both of its ends.
        for range in [200..1000, 0..1000, 40_000..100_000] {
            device.finished(|queue| device.upload(queue, &bytes[range.clone()], buffer));
            bytes[range.clone()].fill(0);
            device.finished(|queue| device.download(queue, buffer, &mut bytes[range]));
            assert!(bytes == pattern(100_000, 0));
        }
        device.unpin(at).unwrap();
    }
    assert_kind(device.unpin(at), ErrorKind::InvalidArgument);
}

fn two_devices_can_pin_the_same_memory(subject: &Subject) {
    let (devices, bytes) = ([subject.start(0), subject.start(1)], pattern(10_000, 0));
    let at = HostAddr::from_ptr(bytes.as_ptr());
    let pins = devices.each_ref().map(|it| subject.optional(Optional::Pin, it.pin(at, 10_000)));
    for (device, _) in devices.iter().zip(pins).filter(|(_, pin)| pin.is_some()) {
        assert!(device.read(device.buffer(&bytes), bytes.len()) == bytes);
        device.unpin(at).unwrap();
    }
}
