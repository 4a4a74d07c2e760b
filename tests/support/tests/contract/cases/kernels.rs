//! Launches, events and crashes.

use simrun_plugin_api::*;

use crate::backend::Optional;
use crate::subject::*;

cases! {
    copies_and_kernels_take_effect_in_order,
    an_event_marks_the_work_before_it,
    syncing_an_idle_queue_does_nothing,
    a_crash_is_a_kernel_fault_and_then_that_device_is_lost,
}

fn copies_and_kernels_take_effect_in_order(subject: &Subject) {
    let (device, module) = subject.loaded();
    let add = device.kernel(module, "add").unwrap();
    let [a, b] = [(); 2].map(|()| device.buffer(&[0; 8]));
    let (start, mut middle, mut end) = (1u64.to_ne_bytes(), [0; 8], [0; 8]);
    device.finished(|queue| {
        device.upload(queue, &start, a);
        device.call(queue, add, &[b.0, a.0, 10]).unwrap();
        device.call(queue, add, &[a.0, b.0, 1 << 62]).unwrap();
        device.download(queue, a, &mut middle);
        device.upload(queue, &start, b);
        device.call(queue, add, &[a.0, b.0, 100]).unwrap();
        device.download(queue, a, &mut end);
    });
    assert_eq!([middle, end].map(u64::from_ne_bytes), [(1 << 62) + 11, 101]);
}

fn an_event_marks_the_work_before_it(subject: &Subject) {
    let (device, module) = subject.loaded();
    let (add, cell) = (device.kernel(module, "add").unwrap(), device.buffer(&[0; 8]));
    let (five, mut back) = (5u64.to_ne_bytes(), [0; 8]);
    let back = &raw mut back;
    let events = device.finished(|queue| {
        let mut events = Vec::new();
        // Another thread waits, and then looks through a queue of its own.
        let mut mark = |queue: &mut Queue, expected: u64| {
            let event = subject.optional(Optional::Events, device.record_event(queue));
            event.map_or_else(|| device.sync(queue).unwrap(), |event| events.push(event));
            let look = || {
                event.inspect(|event| device.wait_event(*event).unwrap());
                assert_eq!(device.word(cell), expected);
            };
            std::thread::scope(|scope| scope.spawn(look).join().unwrap());
        };
        mark(queue, 0);
        device.upload(queue, &five, cell);
        mark(queue, 5);
        device.call(queue, add, &[cell.0, cell.0, 1]).unwrap();
        mark(queue, 6);
        device.queue_copy(queue, Route::FromDevice { from: cell, to: HostAddr::from_ptr(back) }, 8);
        mark(queue, 6);
        // SAFETY: the copy has finished.
        assert_eq!(unsafe { back.read() }, 6u64.to_ne_bytes());
        events
    });
    // Other work has the queue's resources by now, and must not be waited for.
    device.finished(|queue| {
        device.upload(queue, &five, cell);
        for event in events {
            device.wait_event(event).unwrap();
            device.release_event(event).unwrap();
        }
    });
}

fn syncing_an_idle_queue_does_nothing(subject: &Subject) {
    subject.start(0).finished(|_| ());
}

fn a_crash_is_a_kernel_fault_and_then_that_device_is_lost(subject: &Subject) {
    let ((device, module), other) = (subject.loaded(), subject.start(1));
    let (crash, cell) = (device.kernel(module, "crash").unwrap(), device.buffer(&[0; 8]));
    let safe = other.buffer(&[7; 8]);
    subject.expect_crash();
    let mut queue = Queue::IDLE;
    let launched = device.call(&mut queue, crash, &[]);
    assert_kind(launched.and(device.sync(&mut queue)), ErrorKind::KernelFault);
    assert_eq!(queue, Queue::IDLE);

    let lost = |outcome: Result<()>| drop(assert_kind(outcome, ErrorKind::Lost));
    lost(device.call(&mut queue, crash, &[]));
    let route = Route::ToDevice { from: HostAddr::from_ptr(&0u64), to: cell };
    // SAFETY: the source is a constant.
    lost(unsafe { device.copy(&mut queue, route, 8) });
    lost(device.sync(&mut queue));
    assert_eq!(queue, Queue::IDLE);
    lost(device.allocate(Allocation::new(MemoryKind::Device, 8)).map(drop));
    lost(device.free(MemoryKind::Device, cell));
    lost(device.load(&image(&subject.image)).map(drop));
    lost(device.unload(module));
    assert_eq!(other.read(safe, 8), [7; 8]);
}
