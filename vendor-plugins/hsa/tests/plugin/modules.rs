//! Loading images, and what the device runtime in them is given.

use simrun_gpu::{DeviceEnvironment, ImageSymbols};
use simrun_plugin_api::*;
use simrun_test_support::hsa::{amd_code_object, amd_program};
use simrun_test_support::{device_image, with_check_header};
use zerocopy::FromBytes;

use crate::rig::*;

fn environment(rig: &Rig, module: ModuleId) -> DeviceEnvironment {
    let Global { address, size } = rig.global(module, DeviceEnvironment::SYMBOL).unwrap();
    DeviceEnvironment::read_from_bytes(&rig.read(address, size)).unwrap()
}

#[test]
fn the_device_environment_is_written_at_load() {
    let rig = Rig::new("");
    let module = rig.load(&image(&regions())).unwrap();
    let expected = DeviceEnvironment {
        device_count: 5,
        device_number: 2,
        clock_hz: 25_000_000,
        hardware_parallelism: 104 * 32,
        ..Default::default()
    };
    assert_eq!(environment(&rig, module), expected);
    assert!(rig.driver.report().dispatches.is_empty());
}

#[test]
fn the_indirect_table_reaches_present_and_future_modules() {
    let rig = Rig::new("");
    let bytes = regions();
    let present = rig.load(&image(&bytes)).unwrap();
    let symbols = ImageSymbols::read(&bytes).unwrap();
    let holder = rig.global(present, symbols.names().find(|it| it.contains("_next_l")).unwrap());
    let function = words(&rig.read(holder.unwrap().address, 8))[0];
    assert_ne!(function, 0);
    let call = |host| IndirectCall { host: HostAddr(host), device: DeviceAddr(function as usize) };
    rig.set_indirect_calls(&[call(0x10), call(0x20)]).unwrap();
    let future = rig.load(&image(&bytes)).unwrap();
    for module in [present, future] {
        let environment = environment(&rig, module);
        let table = rig.read(DeviceAddr(environment.indirect_calls as usize), 32);
        assert_eq!(environment.indirect_call_count, 2);
        assert_eq!(words(&table), [0x10, function, 0x20, function]);
    }
    rig.set_indirect_calls(&[]).unwrap();
    assert_eq!(environment(&rig, present).indirect_call_count, 0);
}

#[test]
fn a_device_has_one_large_heap_which_goes_to_an_image_that_allocates() {
    let rig = Rig::new("");
    let allocating = include_str!("../../../../hardware/programs/device_malloc.c");
    let allocating = device_image(amd_program("gfx90a", "", &with_check_header(allocating)));
    let plain = device_image(amd_program("gfx90a", "", include_str!("../sources/unified.c")));
    // The heap ends where the device runtime will stop.
    let load = |code: &[u8]| {
        let module = rig.load(&image(code)).unwrap();
        let variable = rig.global(module, "__omp_rtl_device_memory_pool").unwrap().address;
        let [start, limit] = words(&rig.read(variable, 16))[..] else { unreachable!() };
        let start = DeviceAddr(start as usize);
        let heap = (!start.is_null()).then(|| rig.read(start, variable + limit as usize - start));
        (module, heap.map(|bytes| bytes.len()))
    };
    let ([none, first, second], large) =
        ([&plain, &allocating, &allocating].map(|it| load(it)), 4 << 20);
    assert_eq!([none.1, first.1, second.1], [None, Some(large), Some(large / 16)]);
    let before = rig.driver.report().live["allocations"];
    rig.unload(first.0).unwrap();
    assert_eq!(rig.driver.report().live["allocations"], before - 1);
    assert_eq!(load(&allocating).1, Some(large));
}

#[test]
fn constructors_and_destructors_run_on_one_thread() {
    let rig = Rig::new("");
    let [constructed, bare] = [(); 2].map(|()| rig.load(&image(&regions())).unwrap());
    rig.construct(constructed).unwrap();
    rig.unload(bare).unwrap();
    rig.unload(constructed).unwrap();
    let runs = rig.driver.report().dispatches;
    let runs: Vec<_> = runs.iter().map(|run| (&*run.kernel, run.grid, run.arguments[0])).collect();
    // With no explicit argument, the buffer starts with the numbers of teams along x and y.
    let teams = 1 << 32 | 1;
    assert_eq!(
        runs,
        [("amdgcn.device.init", [1; 3], teams), ("amdgcn.device.fini", [1; 3], teams)]
    );
}

#[test]
fn kernels_and_variables_are_not_confused() {
    let rig = Rig::new("");
    let module = rig.load(&image(&regions())).unwrap();
    let counter = rig.global(module, "counter").unwrap();
    assert_eq!(rig.read(counter.address, counter.size), 7i32.to_le_bytes());
    assert_error(rig.kernel(module, "counter"), ErrorKind::BadImage, "no kernel named counter");
    let descriptor = kernel_name("spmd") + ".kd";
    assert_error(rig.global(module, &descriptor), ErrorKind::BadImage, "no variable");
}

#[test]
fn what_is_not_supported_is_refused_by_name_before_the_driver_sees_it() {
    let rig = Rig::new("");
    let with = |extra: &str| {
        let flags = "-fvisibility=default -Wl,-z,undefs";
        amd_code_object("gfx90a", flags, &format!("{EMPTY_KERNEL} {extra}"))
    };
    let mut version_3 = with("");
    version_3[8] = 1;
    let mut bad_metadata = with("");
    let key = bad_metadata.windows(7).position(|bytes| bytes == b".symbol").unwrap();
    bad_metadata[key + 1] = b'x';
    let opencl_printf = "kernel void k() { printf(\"%d\", 1); } \
 global char *__printf_alloc(unsigned size) { return 0; }";
    for (bytes, text) in [
        (
            with("char __llvm_libc_rpc_client[16], *p = __llvm_libc_rpc_client;"),
            "RPC (__llvm_libc_rpc_client)",
        ),
        (
            with("char __llvm_rpc_client[16]; char f(void) { return *__llvm_rpc_client; }"),
            "RPC (__llvm_rpc_client)",
        ),
        (with("void __ockl_hostcall_internal(void) {}"), "hostcalls (__ockl_hostcall_internal)"),
        (with("int needs_hostcall_buffer;"), "hostcalls (needs_hostcall_buffer)"),
        (with("extern int elsewhere; int *p = &elsewhere;"), "uses elsewhere"),
        (amd_code_object("gfx90a", "-xcl", opencl_printf), "printf"),
        (amd_code_object("gfx90a:xnack+", "", EMPTY_KERNEL), "cannot run code for gfx90a:xnack+"),
        (version_3, "code object version 3"),
        (bad_metadata, "missing field `.symbol`"),
    ] {
        assert_error(rig.load(&image(&bytes)), ErrorKind::BadImage, text);
    }
    assert_eq!(rig.calls("hsa_executable_create_alt"), 0);
}

#[test]
fn a_kernel_with_an_argument_that_cannot_be_given_is_refused() {
    let rig = Rig::new("");
    let source = "typedef long pair __attribute__((vector_size(16)));
                  __attribute__((amdgpu_kernel)) void wide(void *environment, pair value) {}";
    let module =
        rig.load(&image(&amd_code_object("gfx90a", "-fvisibility=default", source))).unwrap();
    assert_error(rig.kernel(module, "wide"), ErrorKind::BadImage, "by_value, 16 bytes at 16");
}

#[test]
fn a_driver_older_than_the_image_is_told_its_version() {
    let rig = Rig::new("old=yes");
    let text = "HSA_STATUS_ERROR_INVALID_CODE_OBJECT for a code object of version 5";
    assert_error(rig.load(&image(&regions())), ErrorKind::BadImage, text);
    rig.load(&image(&amd_code_object("gfx90a", "-mcode-object-version=4", EMPTY_KERNEL))).unwrap();
}
