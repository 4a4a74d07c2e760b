//! Finding GPUs, and choosing images for them.

use std::path::Path;

use simrun_plugin_api::*;
use simrun_plugin_hsa::HsaPlugin;
use simrun_test_support::hsa::amd_code_object;

use crate::rig::*;

#[test]
fn a_gpu_is_described_and_not_started() {
    let (driver, plugin) = plugin("");
    let details = "compute units: 104\nclock: 1700 MHz\nwavefront size: 64\nthreads in a team: 1024\n\
                   shared memory of a team: 65536 bytes\nunified shared memory: with HSA_XNACK=1\n\
                   PCI address: 0000:c1:00.0";
    let expected = DeviceInfo {
        name: "Stand-in GPU".into(),
        architecture: "gfx90a:sramecc+:xnack-".into(),
        uid: "GPU-0000000000000000".into(),
        details: details.into(),
        memory: 256 << 20,
        capabilities: Capabilities::empty(),
    };
    assert_eq!(plugin.devices().unwrap(), [expected]);
    assert!(driver.report().live.is_empty());
}

#[test]
fn recognising_an_image_does_not_start_the_driver() {
    let (driver, plugin) = plugin("");
    assert!(plugin.recognises(&regions()));
    assert!(driver.report().calls.is_empty());
}

#[test]
fn gpus_without_serial_numbers_of_their_own_still_differ() {
    for (uuid, first) in [("GPU-XX", "GPU-XX-0000:c1:00.0"), ("GPU-12", "GPU-12")] {
        let (_driver, plugin) = plugin(&format!("{TWO_GPUS}\nuuid={uuid}"));
        let uids: Vec<_> = plugin.devices().unwrap().into_iter().map(|info| info.uid).collect();
        assert_eq!(uids, [first, &format!("{uuid}-0000:c2:00.0")]);
    }
}

#[test]
fn processor_and_features_decide_the_rank() {
    let gpus = "gpus=gfx90a:sramecc+:xnack-,gfx90a:sramecc-:xnack+,gfx1100/gfx11-generic,gfx1101";
    let (_driver, plugin) = plugin(gpus);
    for (target, expected) in [
        ("gfx90a", [4, 4, 0, 0]),
        ("gfx90a:xnack-", [5, 0, 0, 0]),
        ("gfx90a:xnack+", [0, 5, 0, 0]),
        ("gfx90a:sramecc+:xnack-", [6, 0, 0, 0]),
        ("gfx90a:sramecc+:xnack+", [0, 0, 0, 0]),
        ("gfx908", [0, 0, 0, 0]),
        ("gfx1100", [0, 0, 4, 0]),
        ("gfx11-generic", [0, 0, 1, 0]),
    ] {
        let image = amd_code_object(target, "-mcode-object-version=6", EMPTY_KERNEL);
        assert_eq!([0, 1, 2, 3].map(|gpu| plugin.rank_image(gpu, &image)), expected, "{target}");
    }
}

#[test]
fn unified_shared_memory_needs_xnack() {
    let (_driver, plugin) = plugin("gpus=gfx90a:sramecc+:xnack-,gfx90a:sramecc+:xnack+");
    let start = |index| plugin.start(index, Requirements::UNIFIED_SHARED_MEMORY).map(drop);
    assert_error(start(0), ErrorKind::Unsupported, "HSA_XNACK=1");
    assert_eq!(start(1), Ok(()));
    assert_eq!(plugin.devices().unwrap()[1].capabilities, Capabilities::UNIFIED_MEMORY);
}

#[test]
fn each_lack_of_devices_has_its_reason() {
    let reason = |path: &Path| HsaPlugin::with_library(path).devices();
    let missing = "cannot load the HSA runtime: /nowhere/libhsa.so: cannot open shared object file";
    assert_error(reason(Path::new("/nowhere/libhsa.so")), ErrorKind::Failed, missing);
    let partial =
        simrun_test_support::build("clang-19", "-shared", "int hsa_init(void) { return 0; }");
    assert_error(reason(&partial), ErrorKind::Failed, "it lacks hsa_system_get_info");
    assert_error(plugin("gpus=").1.devices(), ErrorKind::Failed, "finds no GPU");
}

/// This also shows that the real library has every function that the plugin looks up.
#[test]
fn the_real_runtime_without_a_gpu_has_no_devices_and_says_why() {
    let devices = HsaPlugin::default().devices();
    if Path::new("/dev/kfd").exists() {
        return assert!(devices.is_ok_and(|devices| !devices.is_empty()));
    }
    let reason = "hsa_init failed with HSA_STATUS_ERROR_OUT_OF_RESOURCES; \
                  cannot open /dev/kfd: No such file or directory";
    assert_error(devices, ErrorKind::Failed, reason);
}
