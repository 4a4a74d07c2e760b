//! Calls from many threads, beside running kernels, and at exit.

use std::thread::scope;

use simrun_plugin_api::*;

use crate::subject::*;

cases! {
    threads_start_and_use_devices_at_once,
    a_queue_can_move_to_another_thread,
    a_running_kernel_holds_up_no_other_thread,
    two_kernels_can_wait_for_each_other,
    a_device_works_while_the_program_exits,
}

fn threads_start_and_use_devices_at_once(subject: &Subject) {
    let start = |index| {
        let device = subject.start(index);
        let module = device.ready(&subject.image);
        (device, module)
    };
    let devices =
        scope(|scope| [0, 1].map(|it| scope.spawn(move || start(it))).map(|it| it.join()));
    let devices = devices.map(|started| started.unwrap());
    let regions = |thread: usize| {
        let (device, module) = &devices[thread % 2];
        let add = device.kernel(*module, "add").unwrap();
        for round in 0..50 {
            let cell = device.buffer(&(thread << 8).to_ne_bytes());
            device.finished(|queue| device.call(queue, add, &[cell.0, cell.0, round]).unwrap());
            assert_eq!(device.word(cell) as usize, thread << 8 | round);
            device.free(MemoryKind::Device, cell).unwrap();
        }
    };
    scope(|scope| (0..8).for_each(|thread| _ = scope.spawn(move || regions(thread))));
}

fn a_queue_can_move_to_another_thread(subject: &Subject) {
    let device = subject.start(0);
    let (cell, mut queue) = (device.buffer(&[0; 8]), Queue::IDLE);
    scope(|scope| scope.spawn(|| device.upload(&mut queue, &[7; 8], cell)).join().unwrap());
    scope(|scope| scope.spawn(|| device.sync(&mut queue).unwrap()).join().unwrap());
    assert_eq!(device.read(cell, 8), [7; 8]);
}

fn a_running_kernel_holds_up_no_other_thread(subject: &Subject) {
    let (device, module) = subject.loaded();
    let [add, meet] = ["add", "meet"].map(|name| device.kernel(module, name).unwrap());
    let [running, answer] = [(); 2].map(|()| device.buffer(&[0; 8]));
    let mut answered = [0; 8];
    scope(|scope| {
        scope.spawn(|| {
            device.finished(|queue| {
                device.call(queue, meet, &[running.0, answer.0]).unwrap();
                device.download(queue, answer, &mut answered);
            });
        });
        until(|| device.word(running) == 1);
        let bytes = pattern(40 << 20, 0);
        let large = device.buffer(&bytes);
        device.finished(|queue| device.call(queue, add, &[large.0, running.0, 1]).unwrap());
        assert_eq!(device.word(large), 2);
        device.free(MemoryKind::Device, large).unwrap();
        device.finished(|queue| device.upload(queue, &[9; 8], answer));
    });
    assert_eq!(answered, [9; 8]);
}

fn two_kernels_can_wait_for_each_other(subject: &Subject) {
    let (device, module) = subject.loaded();
    let meet = device.kernel(module, "meet").unwrap();
    let [a, b] = [(); 2].map(|()| device.buffer(&[0; 8]));
    let run =
        |flags: [usize; 2]| device.finished(|queue| device.call(queue, meet, &flags).unwrap());
    scope(|scope| {
        scope.spawn(|| run([a.0, b.0]));
        run([b.0, a.0]);
    });
    assert_eq!([device.word(a), device.word(b)], [1, 1]);
}

fn a_device_works_while_the_program_exits(subject: &Subject) {
    let (device, module) = subject.loaded();
    let cell = device.buffer(&7u64.to_ne_bytes());
    subject.at_exit(move || {
        let (add, out) = (device.kernel(module, "add").unwrap(), device.buffer(&[0; 8]));
        device.finished(|queue| device.call(queue, add, &[out.0, cell.0, 1]).unwrap());
        assert_eq!(device.word(out), 8);
        device.free(MemoryKind::Device, cell).unwrap();
        device.unload(module).unwrap();
    });
}
