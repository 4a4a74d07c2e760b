use simrun_gpu_driver::GpuModel;
use simrun_gpu_driver::testing::WatchedDriver;
use simrun_image::Target;
use simrun_plugin_api::*;
use simrun_plugin_cuda::CudaPlugin;
use simrun_test_support::cuda;

use crate::rig::*;

fn gpu(sm: u32) -> GpuModel {
    GpuModel { sm, ..Default::default() }
}

#[test]
fn devices_are_described_without_starting_one() {
    let driver = WatchedDriver::default();
    driver.state().gpus =
        vec![gpu(90), GpuModel { memory: 1 << 33, multiprocessors: 132, unified: true, ..gpu(86) }];
    let plugin = CudaPlugin::with_driver(driver.path());
    assert!(plugin.recognises(&REGIONS));
    assert!(!plugin.recognises(&std::fs::read("/bin/sh").unwrap()));
    assert!(driver.state().probe.calls.is_empty());

    let devices = plugin.devices().unwrap();
    assert_eq!(devices[0].capabilities, Capabilities::QUEUED_KERNELS);
    let expected = DeviceInfo {
        name: "Simrun virtual GPU".into(),
        architecture: "sm_86".into(),
        uid: "GPU-73696d72-756e-0000-0000-000000000001".into(),
        details: "driver: CUDA 12.4\nmultiprocessors: 132\n\
                  threads per multiprocessor: 2048\nwarp size: 32"
            .into(),
        memory: 1 << 33,
        capabilities: Capabilities::UNIFIED_MEMORY | Capabilities::QUEUED_KERNELS,
    };
    assert_eq!(devices[1..], [expected]);
    assert!(!driver.state().probe.calls.contains(&"cuDevicePrimaryCtxRetain"));
}

#[test]
fn a_machine_without_gpus_says_why() {
    let why = |plugin: CudaPlugin| plugin.devices().unwrap_err().message;
    let absent = why(CudaPlugin::with_driver("/nowhere/libcuda.so.1"));
    assert!(absent.contains("/nowhere/libcuda.so.1: cannot open shared object file"), "{absent}");
    let wrong = why(CudaPlugin::with_driver("libm.so.6"));
    assert_eq!(wrong, "libm.so.6 lacks cuInit: CUDA 11.4 or later is needed");

    let driver = WatchedDriver::default();
    driver.state().gpus.clear();
    let empty = why(CudaPlugin::with_driver(driver.path()));
    assert_eq!(empty, "cuInit failed with CUDA_ERROR_NO_DEVICE (there is no virtual GPU)");
}

#[test]
fn unified_shared_memory_needs_a_gpu_that_reaches_pageable_memory() {
    let rig = Rig::with(&[gpu(90), gpu(90), GpuModel { unified: true, ..gpu(90) }]);
    let refusal = rig.plugin.start(1, Requirements::UNIFIED_SHARED_MEMORY).err().unwrap();
    assert!(refusal.message.contains("unified_shared_memory"), "{refusal}");
    assert!(rig.plugin.start(2, Requirements::UNIFIED_SHARED_MEMORY).is_ok());
}

#[test]
fn each_gpu_gets_the_images_that_it_can_run_best_first() {
    let ptx = |target| cuda::ptx(target, "__attribute__((nvptx_kernel)) void k(void) {}");
    let cubin = |assembler, target| cuda::cubin(assembler, target, &ptx("sm_80"));
    let images = [
        cubin("ptxas-12", "sm_80"),
        cubin("ptxas", "sm_86"),
        cubin("ptxas-12", "sm_90"),
        cuda::cubin("ptxas-12", "sm_90a", &ptx("sm_90a")),
        cubin("ptxas", "sm_100"),
        cubin("ptxas-12", "sm_100a"),
        ptx("sm_80").into(),
        ptx("sm_90a").into(),
    ];
    let expected = [
        (75, ""),
        (80, "sm_80, PTX for sm_80"),
        (89, "sm_86, sm_80, PTX for sm_80"),
        (90, "sm_90a, sm_90, PTX for sm_90a, PTX for sm_80"),
        (100, "sm_100a, sm_100, PTX for sm_80"),
        (103, "sm_100, PTX for sm_80"),
        (120, "PTX for sm_80"),
    ];
    let rig = Rig::with(&expected.map(|(sm, _)| gpu(sm)));
    for (index, (sm, expected)) in (0..).zip(expected) {
        let rank = |image: &&Vec<u8>| rig.plugin.rank_image(index, image);
        let mut fitting: Vec<_> = images.iter().filter(|image| rank(image) > 0).collect();
        fitting.sort_by_key(|image| std::cmp::Reverse(rank(image)));
        let names: Vec<_> = fitting.iter().map(|image| Target::of(image).to_string()).collect();
        assert_eq!(names.join(", "), expected, "on sm_{sm}");
    }
}
