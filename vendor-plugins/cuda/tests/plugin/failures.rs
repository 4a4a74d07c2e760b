use simrun_gpu_driver::cuda::status;
use simrun_gpu_driver::testing::WatchedDriver;
use simrun_plugin_api::*;
use simrun_plugin_cuda::CudaPlugin;

use crate::rig::*;

/// Uses every operation once, as a runtime would: it stops at the first error, after a sync.
fn workload(plugin: &CudaPlugin, kernel: &str, data: &mut [u8]) -> Result<()> {
    let (device, peer) =
        (plugin.start(0, Requirements::empty())?, plugin.start(1, Requirements::empty())?);
    let module = device.load(&image(&REGIONS))?;
    device.set_indirect_calls(&[IndirectCall { host: HostAddr(1), device: DeviceAddr(2) }])?;
    device.construct(module)?;
    let size = LaunchSize { shared_bytes: 60_000, ..Default::default() };
    let launch = Launch {
        kernel: device.kernel(module, kernel)?,
        arguments: &[0],
        convention: Default::default(),
        size,
    };
    let at = device.allocate(Allocation::new(MemoryKind::Device, 64))?;
    let to = peer.allocate(Allocation::new(MemoryKind::Shared, 64))?;
    device.pin(HostAddr::from_ptr(data.as_ptr()), data.len())?;
    let mut queue = Queue::IDLE;
    let mut work = || unsafe {
        device.copy(&mut queue, up(data, at), 64)?;
        device.wait_event(device.record_event(&mut queue)?)?;
        device.fill(&mut queue, at + 1, 0, 20)?;
        device.launch(&mut queue, &launch)?;
        device.copy(&mut queue, Route::ToPeer { from: at, to, peer: 1 }, 64)?;
        let rows = Rows { width: 2, count: 2, from_pitch: 8, to_pitch: 8 };
        device.copy_rows(&mut queue, down(at, data), rows)?;
        device.copy(&mut queue, down(at, data), 64)
    };
    work().and(device.sync(&mut queue))?;
    device.unload(module)
}

#[test]
fn any_failing_call_is_reported_by_name_and_leaks_nothing() {
    let kernel = kernel_name("reducing");
    let driver = WatchedDriver::default();
    driver.state().gpus = vec![Default::default(); 2];
    driver.on_launch(|_, _| Ok(()));
    let attempt = || workload(&CudaPlugin::with_driver(driver.path()), &kernel, &mut [0; 64]);
    attempt().unwrap();
    let calls = driver.state().probe.calls.clone();
    // If the driver will not take a thing back, there is nothing more to try.
    let releases = ["Destroy", "Free", "Release", "Unload", "Unregister"];
    let is_release = |call: &str| releases.iter().any(|word| call.contains(word));
    for (skip, call) in calls.into_iter().enumerate().filter(|(_, call)| !is_release(call)) {
        driver.state().probe.fail_after(skip, status::OPERATING_SYSTEM);
        let error = attempt().expect_err(call);
        let expected = format!("{call} failed with CUDA_ERROR_OPERATING_SYSTEM");
        assert!(error.message.starts_with(&expected), "{error}, not {expected}");
        driver.assert_clean();
    }
}

#[test]
fn after_a_kernel_fault_the_driver_is_not_asked_again() {
    let rig = Rig::new();
    let (kernel, at) = (rig.find("bare"), rig.alloc(8));
    rig.driver.on_launch(|_, _| Err(status::ILLEGAL_ADDRESS));
    let cause = "cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS \
                 (the virtual GPU was given a bad address)";
    let fault = rig.run(kernel, &[0], LaunchSize::default());
    assert_eq!(fault, Err(Error::new(ErrorKind::KernelFault, cause)));

    let lost = Err(Error::new(ErrorKind::Lost, format!("the device is lost: {cause}")));
    let calls = rig.calls(|| {
        assert_eq!(rig.run(kernel, &[0], LaunchSize::default()).map(drop), lost);
        assert_eq!(rig.queue(|queue| rig.fill(queue, at, 0, 8)), lost);
        assert_eq!(rig.load(&image(&REGIONS)).map(drop), lost);
        assert_eq!(rig.allocate(Allocation::new(MemoryKind::Device, 8)).map(drop), lost);
    });
    assert_eq!(calls, [""; 0]);
}

#[test]
fn only_a_sticky_error_loses_the_device() {
    let rig = Rig::new();
    let at = rig.alloc(8);
    let fill = || rig.queue(|queue| rig.fill(queue, at, 0, 8)).map_err(|error| error.kind);
    assert_eq!(fill(), Ok(()));
    rig.driver.state().probe.fail_after(0, status::INVALID_VALUE);
    assert_eq!([fill(), fill()], [Err(ErrorKind::InvalidArgument), Ok(())]);
    rig.driver.state().probe.fail_after(0, status::ECC_UNCORRECTABLE);
    assert_eq!([fill(), fill()], [Err(ErrorKind::Lost); 2]);
}

#[test]
fn a_failed_copy_back_leaves_the_hosts_data_alone() {
    let rig = Rig::new();
    let (at, mut data) = (rig.alloc(4), *b"mine");
    let outcome = rig.queue(|queue| {
        unsafe { rig.copy(queue, down(at, &mut data), 4) }?;
        rig.driver.state().probe.fail_after(0, status::ILLEGAL_ADDRESS);
        Ok(())
    });
    assert_eq!((outcome.unwrap_err().kind, &data), (ErrorKind::KernelFault, b"mine"));
}

#[test]
fn once_the_driver_has_shut_down_releases_succeed_and_work_does_not() {
    let rig = Rig::new();
    let (module, at, data) = (rig.load(&image(&REGIONS)).unwrap(), rig.alloc(200 << 20), [0u8; 8]);
    let pinned = HostAddr::from_ptr(data.as_ptr());
    rig.pin(pinned, 8).and(rig.construct(module)).unwrap();
    rig.driver.state().is_shut_down = true;
    assert_eq!(rig.free(MemoryKind::Device, at), Ok(()));
    assert_eq!(rig.unpin(pinned), Ok(()));
    assert_eq!(rig.unload(module), Ok(()));
    let error = rig.queue(|queue| rig.fill(queue, at, 0, 8)).unwrap_err();
    assert!(error.kind == ErrorKind::Lost && error.message.contains("CUDA_ERROR_DEINITIALIZED"));
}
