use std::collections::BTreeMap;
use std::sync::mpsc;

use simrun_gpu::DeviceEnvironment;
use simrun_plugin_api::*;
use simrun_test_support::cuda;
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

fn environment(rig: &Rig, module: ModuleId) -> DeviceEnvironment {
    let global = rig.global(module, DeviceEnvironment::SYMBOL).unwrap();
    DeviceEnvironment::read_from_bytes(&rig.peek(global.address, global.size)).unwrap()
}

/// The PTX of `regions.cpp`, with the device runtime linked in.
fn regions_ptx() -> Vec<u8> {
    simrun_ptx::embedded::modules_in(&REGIONS).unwrap().swap_remove(0).into()
}

#[test]
fn a_loaded_module_has_its_variables_and_environment() {
    let rig = Rig::new();
    let module = rig.load(&image(&REGIONS)).unwrap();
    let counter = rig.global(module, "counter").unwrap();
    assert_eq!(rig.peek(counter.address, counter.size), 41u64.as_bytes());
    let expected = DeviceEnvironment {
        device_number: 2,
        device_count: 5,
        clock_hz: 1_000_000_000,
        hardware_parallelism: 8 * 64,
        ..Default::default()
    };
    assert_eq!(environment(&rig, module), expected);

    let missing = rig.kernel(module, "nothing").unwrap_err();
    assert_eq!(missing, Error::new(ErrorKind::BadImage, "the image has no kernel named nothing"));
    rig.unload(module).unwrap();
    assert_eq!(rig.driver.state().probe.launches, [], "what was not constructed is not destroyed");
}

#[test]
fn indirect_calls_reach_present_and_future_modules() {
    let rig = Rig::new();
    let call = |n| IndirectCall { host: HostAddr(n), device: DeviceAddr(n + 1) };
    let before = rig.load(&image(&REGIONS)).unwrap();
    rig.set_indirect_calls(&[call(90)]).unwrap();
    rig.set_indirect_calls(&[call(10), call(20)]).unwrap();
    let after = rig.load(&image(&REGIONS)).unwrap();
    for environment in [before, after].map(|module| environment(&rig, module)) {
        assert_eq!(environment.indirect_call_count, 2);
        let table = rig.peek(DeviceAddr(environment.indirect_calls as usize), 32);
        assert_eq!(table, [10u64, 11, 20, 21].as_bytes());
    }
    rig.unload(before).and(rig.set_indirect_calls(&[])).unwrap();
    assert_eq!(environment(&rig, after).indirect_call_count, 0);
}

/// The variables whose functions the init or fini kernel finds in its array while `work` runs.
fn array_during(
    rig: &Rig,
    (module, code): (ModuleId, &[u8]),
    phase: &str,
    work: impl FnOnce(),
) -> Vec<String> {
    let bounds = ["start", "end"]
        .map(|bound| rig.global(module, &format!("__{phase}_array_{bound}")).unwrap().address);
    let (text, prefix) = (String::from_utf8_lossy(code), format!("__{phase}_array_object_"));
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"_$".contains(it));
    let function_of = |name: &str| {
        let variable = rig.global(module, name).ok()?;
        Some((rig.driver.memory().words(variable.address.0, 1)[0], name.to_owned()))
    };
    let names: BTreeMap<_, _> =
        words.filter(|word| word.starts_with(&prefix)).filter_map(function_of).collect();
    let (seen, arrays) = mpsc::channel();
    rig.driver.on_launch(move |_, memory| {
        let [start, end] = bounds.map(|bound| memory.words(bound.0, 1)[0] as usize);
        seen.send(memory.words(start, (end - start) / 8)).unwrap();
        Ok(())
    });
    work();
    let launch = rig.driver.state().probe.launches.pop().unwrap();
    assert_eq!(launch.kernel, format!("nvptx$device${phase}"));
    assert_eq!((launch.teams, launch.threads), ([1; 3], [1; 3]));
    arrays.recv().unwrap().iter().map(|function| names[function].clone()).collect()
}

#[test]
fn constructors_and_destructors_are_ordered_by_priority_then_definition() {
    for code in [REGIONS.clone(), regions_ptx()] {
        let rig = Rig::new();
        let module = rig.load(&image(&code)).unwrap();
        let init = array_during(&rig, (module, &code), "init", || rig.construct(module).unwrap());
        let priorities: Vec<_> = init.iter().map(|name| name.rsplit('_').next().unwrap()).collect();
        assert_eq!(priorities, ["200", "65535"]);
        let fini = array_during(&rig, (module, &code), "fini", || rig.unload(module).unwrap());
        let objects: Vec<_> = fini.iter().map(|name| name.rsplit('_').nth(2).unwrap()).collect();
        assert_eq!(objects, ["zebra", "ant", "early"]);
    }
}

#[test]
fn ptx_kernels_are_sized_by_the_environment_on_the_device() {
    let rig = Rig::new();
    let module = rig.load(&image(&regions_ptx())).unwrap();
    let kernel = rig.kernel(module, &kernel_name("generic")).unwrap();
    let size = LaunchSize { teams: [3, 0, 0], threads: [64, 0, 0], ..Default::default() };
    assert_eq!(rig.run(kernel, &[0, 0], size).unwrap().threads, [96, 1, 1]);
}

#[test]
fn images_that_cannot_run_are_refused_by_name() {
    let rig = Rig::new();
    let rpc = cuda::ptx("sm_90", "long __llvm_libc_rpc_client[4], *p = __llvm_libc_rpc_client;");
    let cases: [(&[u8], &str); 5] = [
        (&cuda::cubin("ptxas", "sm_90", &rpc), "through RPC (__llvm_libc_rpc_client)"),
        (rpc.as_bytes(), "through RPC (__llvm_libc_rpc_client)"),
        (&REGIONS[..REGIONS.len() / 2], "the image is not valid ELF"),
        (
            b".version 8.0\n.target sm_120\n",
            "sm_90 GPU cannot run this image, which is PTX for sm_120",
        ),
        (
            b".version 8.0\n.target sm_90\n.weak .global .align 8 .what x;",
            "CUDA_ERROR_INVALID_PTX (the virtual GPU cannot run this code): PTX line 3: ",
        ),
    ];
    for (code, expected) in cases {
        let error = rig.load(&image(code)).unwrap_err();
        assert!(error.kind == ErrorKind::BadImage && error.message.contains(expected), "{error}");
    }
}

#[test]
fn only_kernels_are_loaded_with_their_image() {
    let ptx = cuda::ptx(
        "sm_90",
        "int __omp_offloading_variable;
         __attribute__((noinline)) void __omp_offloading_outlined(void) { __omp_offloading_variable++; }
         __attribute__((nvptx_kernel)) void __omp_offloading_kernel(void) { __omp_offloading_outlined(); }",
    );
    for code in
        [cuda::cubin("ptxas", "sm_90", &ptx), cuda::cubin("ptxas-12", "sm_90", &ptx), ptx.into()]
    {
        let rig = Rig::new();
        let calls = rig.calls(|| _ = rig.load(&image(&code)).unwrap());
        assert_eq!(calls.iter().filter(|call| **call == "cuModuleGetFunction").count(), 1);
    }
}
