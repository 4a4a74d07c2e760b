use std::ffi::{CStr, CString};

use simrun_plugin_api::*;

use crate::images;
use crate::rig::*;

#[test]
fn team_threads_know_their_device() {
    for rigs in BOTH.map(Rig::several::<2>) {
        let codes = rigs.each_ref().map(|rig| rig.load("parallel"));
        assert_eq!(codes[0].run("identify", [-1; 4]), [10, 20, 20, 0]);
        assert_eq!(codes[1].run("identify", [-1; 4]), [11, 20, 20, 0]);
        assert_eq!(codes[0].run("sum", [0]), [500_500]);
    }
}

#[test]
fn arguments_arrive_in_order() {
    for rig in BOTH.map(Rig::new) {
        let (code, words) = (rig.load("serial"), rig.shared([0; 30]));
        let arguments: Vec<_> = [words as u64].into_iter().chain(100..130).collect();
        code.launch("many_arguments", &arguments, LaunchSize::default()).unwrap();
        assert!(unsafe { *words }.into_iter().eq(100..130));
        let too_many = code.launch("many_arguments", &[0; 40_000], LaunchSize::default());
        assert_fails(too_many, ErrorKind::InvalidArgument, &["limit of 32768"]);
    }
}

#[test]
fn a_kernel_of_clang_23_gets_a_table_that_ends_in_the_environment() {
    let source = "void k(long **t) { long *a = (long *)*t[0]; a[0] = *t[1], a[1] = *t[2]; }";
    let library = simrun_test_support::build("clang-19", "-shared -fPIC -nostdlib", source);
    let bytes = std::fs::read(library).unwrap();
    let image = Image { bytes: &bytes, origin: "table", device_number: 0, device_count: 1 };
    for rig in BOTH.map(Rig::new) {
        let kernel = rig.device.kernel(rig.device.load(&image).unwrap(), "k").unwrap();
        let (words, convention) = (rig.shared([-1; 2]), Convention::EnvironmentLast);
        let arguments = &[words as u64, 7];
        let launch = Launch { kernel, arguments, convention, size: LaunchSize::default() };
        unsafe { rig.device.launch(&mut Queue::default(), &launch) }.unwrap();
        assert_eq!(unsafe { *words }, [7, 0]);
    }
}

#[test]
fn the_stack_is_larger_than_the_callers() {
    for rig in BOTH.map(Rig::new) {
        assert_eq!(rig.load("serial").run("recurse", [2000]), [2000]);
    }
}

#[test]
fn kernels_can_wait_for_each_other() {
    for rig in BOTH.map(Rig::new) {
        let (code, words) = (rig.load("serial"), rig.shared([0, 12]));
        let arguments = [words as u64];
        std::thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| code.launch("meet", &arguments, LaunchSize::default()).unwrap());
            }
        });
        assert_eq!(unsafe { *words }, [12, 12]);
    }
}

fn host_function<F>(name: &CStr) -> F {
    let path = CString::new(images::library("host")).unwrap();
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    unsafe { std::mem::transmute_copy(&libc::dlsym(library, name.as_ptr())) }
}

fn in_parallel_region(mut body: &mut dyn FnMut()) {
    type Body<'a> = &'a mut dyn FnMut();
    extern "C" fn call(body: &mut Body<'_>) {
        body();
    }
    type Host = extern "C" fn(extern "C" fn(&mut Body<'_>), &mut Body<'_>);
    host_function::<Host>(c"in_parallel_region")(call, &mut body);
}

#[test]
fn each_kernel_starts_as_a_fresh_initial_thread() {
    for rig in BOTH.map(Rig::new) {
        let code = rig.load("parallel");
        let first = code.run("fresh", [-1; 4]);
        assert_eq!([first[0], first[1], first[3]], [0, 0, 3]);
        let limit = LaunchSize { threads: [2, 0, 0], ..LaunchSize::default() };
        assert_eq!(code.run_sized("fresh", [-1; 4], limit).unwrap()[3], 2);
        assert_eq!(code.run("fresh", [-1; 4]), first);
        let mut nested = [-1; 4];
        in_parallel_region(&mut || nested = code.run("fresh", nested));
        assert_eq!(nested, first);
        let set_threads = host_function::<extern "C" fn(i32)>(c"set_threads");
        set_threads(first[2] as i32 + 5);
        assert_eq!(code.run("fresh", [-1; 4]), first);
        set_threads(first[2] as i32);
    }
}

#[test]
fn without_isolation_only_a_kernel_that_may_reach_libomp_changes_threads() {
    let rig = Rig::new(BOTH[1]);
    let code = rig.load("parallel");
    let mut seen = [0; 3];
    in_parallel_region(&mut || {
        let [thread, level] = ["which_thread", "level_by_pointer"].map(|it| code.run(it, [-1])[0]);
        seen = [unsafe { libc::pthread_self() } as i64, thread, level];
    });
    assert_eq!(seen[1..], [seen[0], 0]);
}

#[test]
fn the_environment_applies_by_device() {
    let variables = [("OMP_NUM_THREADS", "5"), ("OMP_NUM_THREADS_DEV_11", "7")];
    output_of("kernels::the_environment_applies_by_device", &variables, || {
        let rigs = Rig::several::<2>(BOTH[0]);
        assert_eq!(rigs.map(|rig| rig.load("parallel").run("fresh", [0; 4])[2]), [5, 7]);
    });
}

#[test]
fn a_team_shares_its_dynamic_memory() {
    for rig in BOTH.map(Rig::new) {
        let (code, size) =
            (rig.load("parallel"), LaunchSize { shared_bytes: 64, ..Default::default() });
        let [first, second] = code.run_sized("team_memory", [0; 2], size).unwrap();
        assert!(first != 0 && first == second);
        assert_eq!(code.run("team_memory", [1; 2]), [0, 0]);
    }
}

#[test]
fn indirect_calls_reach_the_devices_function() {
    extern "C" fn on_host(_: i64) -> i64 {
        -1
    }
    let host = HostAddr::from_ptr(on_host as *const ());
    for isolation in BOTH {
        let rig = Rig::new(isolation);
        let code = rig.load("serial");
        let device = DeviceAddr(code.run("address_of_twice", [0])[0] as usize);
        rig.device.set_indirect_calls(&[IndirectCall { host, device }]).unwrap();
        assert_eq!(code.run("call_looked_up", [host.0 as i64]), [42]);
        assert_eq!(code.run("call_looked_up", [device.0 as i64]), [42]);
        if isolation == BOTH[0] {
            assert_eq!(code.run("call_raw", [host.0 as i64]), [42]);
        }
    }
}

#[test]
fn output_is_in_program_order() {
    let output = output_of("kernels::output_is_in_program_order", &[], || {
        for rig in BOTH.map(Rig::new) {
            unsafe { libc::printf(c"before;".as_ptr()) };
            rig.load("serial").run("print", [1]);
            unsafe { libc::printf(c"between;".as_ptr()) };
            rig.load("objects").run("stream", [2]);
            unsafe { libc::printf(c"after;".as_ptr()) };
        }
    });
    assert!(output.ends_with(&"before;kernel 1;between;stream 2;after;".repeat(2)), "{output}");
}
