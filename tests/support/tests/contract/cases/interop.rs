//! Foreign handles.

use simrun_plugin_api::*;

use crate::subject::*;

cases! {
    each_interop_has_its_own_stream_until_it_is_closed,
}

fn each_interop_has_its_own_stream_until_it_is_closed(subject: &Subject) {
    let device = subject.start(0);
    if subject.backend.plugin == "sim" {
        assert_kind(device.open_interop(), ErrorKind::Unsupported);
        return;
    }
    // The second is left for the device to release.
    let [first, second] = [(); 2].map(|()| device.open_interop().unwrap());
    assert!(first.stream != 0 && first.stream != second.stream);
    assert_eq!(Interop { stream: first.stream, ..second }, first);
    device.wait_interop(&first).unwrap();
    device.close_interop(&first).unwrap();
    assert_kind(device.wait_interop(&first), ErrorKind::InvalidArgument);
    device.wait_interop(&second).unwrap();
}
