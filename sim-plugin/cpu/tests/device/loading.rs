use simrun_plugin_api::ErrorKind::{BadImage, InvalidArgument};

use crate::images::image;
use crate::rig::*;

#[test]
fn each_device_and_each_load_has_its_own_variables() {
    for [first, second] in BOTH.map(Rig::several) {
        let (one, two) = (first.load("serial"), second.load("serial"));
        let (counter, zeros) = (one.global("counter"), one.global("zeros"));
        first.write(counter.address, &100i64.to_le_bytes()).unwrap();
        first.write(zeros.address + 999 * 8, &20i64.to_le_bytes()).unwrap();
        assert_eq!((one.run("count", [0]), two.run("count", [0])), ([121], [6]));
        assert_eq!(first.read(counter.address, 8).unwrap(), 101i64.to_le_bytes());
        assert_fails(first.read(counter.address, 9), InvalidArgument, &["variable of 8 bytes"]);
        first.write(one.global("constant").address, &[7]).unwrap();

        let module = one.module;
        assert_fails(
            first.device.global(module, "nothing"),
            BadImage,
            &["`nothing`", "libserial.so"],
        );
        one.unload();
        assert_fails(first.read(counter.address, 8), InvalidArgument, &[]);
        assert_eq!(first.load("serial").run("count", [0]), [6]);
        assert_fails(first.device.global(module, "counter"), InvalidArgument, &["not loaded"]);
    }
}

#[test]
fn unloading_unmaps_the_image() {
    let rig = Rig::new(BOTH[0]);
    let [process, _] = rig.load("serial").run("identify_process", [0; 2]);
    let maps = || std::fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let count = || ["simrun-image", "simrun-arena"].map(|name| maps().matches(name).count());
    let before = count();
    let code = rig.load("serial");
    assert_ne!(count(), before);
    code.unload();
    assert_eq!(count(), before);
}

#[test]
fn constructors_wait_for_construct_and_destructors_run_at_unload() {
    for rig in BOTH.map(Rig::new) {
        let code = rig.try_load("objects").unwrap();
        let stage = || rig.read(code.global("stage").address, 1).unwrap();
        assert_eq!(stage(), [0]);
        rig.device.construct(code.module).unwrap();
        assert_eq!(stage(), [1]);
        assert_eq!(code.run("unwind", [0; 2]), [4, 9]);
        let log = rig.shared([0]);
        code.launch("log_here", &[log as u64], Default::default()).unwrap();
        code.unload();
        assert_eq!(unsafe { *log }, [12]);
    }
}

/// The provider's host half aborts any process that loads it.
#[test]
fn imports_bind_to_earlier_images_on_the_same_device() {
    for provider in ["provider", "provider_lld"] {
        let [first, second] = Rig::several(BOTH[0]);
        let code = first.load(provider);
        first.write(code.global("gravity").address, &[3]).unwrap();
        let user = first.load("user");
        assert_eq!(user.run("weigh", [0; 3]), [21, 3, 42]);
        code.unload();
        assert_eq!(user.run("weigh", [0; 3]), [21, 3, 42]);
        assert_fails(second.try_load("user"), BadImage, &["`weight`", "`gravity`", "libuser.so"]);
    }
}

#[test]
fn a_static_function_is_not_an_export() {
    for rig in BOTH.map(Rig::new) {
        rig.load("provider");
        rig.load("provider_lld");
        assert_fails(rig.try_load("prying"), BadImage, &["`private_helper`", "libprying.so"]);
    }
}

#[test]
fn a_damaged_image_never_crashes_the_loader() {
    let good = image("provider");
    for rig in BOTH.map(Rig::new) {
        for len in [0, 10, 64, 1000, good.len() / 2] {
            let cut = rig.load_bytes("provider", good[..len].to_vec());
            assert_fails(cut, BadImage, &["libprovider.so"]);
        }
        // The headers, symbols and relocations come first.
        for (at, damage) in (0..1500).step_by(3).zip([0xff, 0x01, 0x40, 0x10, 0x80].iter().cycle())
        {
            let mut bytes = good.clone();
            bytes[at] ^= damage;
            match rig.load_bytes("provider", bytes) {
                Ok(code) => code.unload(),
                Err(error) => assert_eq!(error.kind, BadImage, "byte {at}: {error}"),
            }
        }
        assert_eq!(rig.load("serial").run("count", [0]), [6]);
    }
}
