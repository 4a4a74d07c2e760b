//! Images, and what they define.

use simrun_plugin_api::*;

use crate::backend::{LOG_VARIABLE, Optional};
use crate::subject::*;

cases! {
    variables_have_their_size_and_initial_value,
    copies_fills_and_kernels_reach_variables,
    a_missing_symbol_is_named,
    a_malformed_image_is_refused_and_does_no_harm,
    an_images_bytes_are_not_needed_after_its_load,
    each_load_has_variables_of_its_own,
    constructors_run_when_asked_and_destructors_only_after_them,
    the_indirect_table_can_be_replaced_at_any_time,
}

fn variables_have_their_size_and_initial_value(subject: &Subject) {
    let (device, module) = subject.loaded();
    let [answer, table] = ["answer", "table"].map(|name| device.global(module, name).unwrap());
    assert_eq!((answer.size, table.size), (8, 1000));
    assert_eq!(device.word(answer.address), 42);
    assert_eq!(device.read(table.address, 1000), [0; 1000]);
}

fn copies_fills_and_kernels_reach_variables(subject: &Subject) {
    let (device, module) = subject.loaded();
    let [answer, table] = ["answer", "table"].map(|it| device.global(module, it).unwrap().address);
    let add = device.kernel(module, "add").unwrap();
    let mut expected = pattern(1000, 1);
    let filled = device.finished(|queue| {
        device.upload(queue, &expected, table);
        device.call(queue, add, &[answer.0, answer.0, 1]).unwrap();
        device.queue_copy(queue, Route::OnDevice { from: answer, to: table }, 8);
        subject.optional(Optional::Fill, device.fill(queue, table + 101, 7, 50))
    });
    expected[..8].copy_from_slice(&43u64.to_ne_bytes());
    filled.inspect(|()| expected[101..151].fill(7));
    assert_eq!(device.read(table, 1000), expected);
}

fn a_missing_symbol_is_named(subject: &Subject) {
    let (device, module) = subject.loaded();
    assert!(assert_kind(device.kernel(module, "absent"), ErrorKind::BadImage).contains("absent"));
    assert!(assert_kind(device.global(module, "absent"), ErrorKind::BadImage).contains("absent"));
    assert_kind(device.kernel(module, "answer"), ErrorKind::BadImage);
}

fn a_malformed_image_is_refused_and_does_no_harm(subject: &Subject) {
    let device = subject.start(0);
    for len in [64, 200, subject.image.len() / 4] {
        assert_kind(device.load(&image(&subject.image[..len])), ErrorKind::BadImage);
    }
    let module = device.ready(&subject.image);
    assert_eq!(device.word(device.global(module, "answer").unwrap().address), 42);
}

fn an_images_bytes_are_not_needed_after_its_load(subject: &Subject) {
    let (device, mut bytes) = (subject.start(0), subject.image.clone());
    let module = device.load(&image(&bytes)).unwrap();
    bytes.fill(0xff);
    device.construct(module).unwrap();
    let (add, answer) = (device.kernel(module, "add"), device.global(module, "answer"));
    let answer = answer.unwrap().address;
    device.finished(|queue| device.call(queue, add.unwrap(), &[answer.0, answer.0, 8]).unwrap());
    assert_eq!(device.word(answer), 50);
    device.unload(module).unwrap();
}

fn each_load_has_variables_of_its_own(subject: &Subject) {
    let devices = [subject.start(0), subject.start(1)];
    let answer = |index: usize, module| devices[index].global(module, "answer").unwrap().address;
    let [changed, other, remote] = [0, 0, 1].map(|index| devices[index].ready(&subject.image));
    assert_ne!(changed, other);
    devices[0].finished(|queue| devices[0].upload(queue, &[0; 8], answer(0, changed)));
    devices[0].unload(changed).unwrap();
    let again = devices[0].ready(&subject.image);
    for (index, module) in [(0, other), (1, remote), (0, again)] {
        assert_eq!(devices[index].word(answer(index, module)), 42);
    }
}

fn constructors_run_when_asked_and_destructors_only_after_them(subject: &Subject) {
    let log = || std::fs::read_to_string(std::env::var_os(LOG_VARIABLE).unwrap()).unwrap();
    let (device, bytes) = (subject.start(0), (subject.backend.build)(&["WITH_CONSTRUCTORS"]));
    device.unload(device.load(&image(&bytes)).unwrap()).unwrap();
    let module = device.load(&image(&bytes)).unwrap();
    assert_eq!(log(), "");
    device.construct(module).unwrap();
    assert_eq!(log(), "construct;");
    device.unload(module).unwrap();
    assert_eq!(log(), "construct;destruct;");
}

fn the_indirect_table_can_be_replaced_at_any_time(subject: &Subject) {
    let device = subject.start(0);
    let call = |host| IndirectCall { host: HostAddr(host), device: DeviceAddr(0x1000) };
    for table in [&[call(1)][..], &[call(1), call(2), call(3)], &[]] {
        subject.optional(Optional::IndirectCalls, device.set_indirect_calls(table));
        device.ready(&subject.image);
    }
}
