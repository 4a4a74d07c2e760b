use std::os::unix::process::ExitStatusExt;

use simrun_plugin_api::ErrorKind::{KernelFault, Lost};
use simrun_sys::{Access, Mapping};

use crate::rig::*;

type Argument = fn(&Rig, &Rig) -> usize;

static HOST_VARIABLE: u8 = 1;

fn freed(rig: &Rig, _: &Rig) -> usize {
    Some(rig.allocate(4 << 20)).inspect(|at| rig.free(*at).unwrap()).unwrap().0
}

/// A kernel, its argument, and what the message must say, in either mode.
const CRASHES: [(&str, Argument, &str); 11] = [
    ("peek", |_, _| 0, "SIGSEGV: it read address 0x0, which is a null pointer"),
    ("poke", |rig, _| rig.allocate(64).0 + 64, "0 bytes past the end of a device allocation of 64"),
    ("poke", |rig, _| rig.allocate(2 << 20).0 + (2 << 20) + 8, "8 bytes past the end"),
    ("poke", freed, "freed device memory"),
    ("peek", |_, _| usize::from_ne_bytes([0xfb; 8]), "uninitialised memory"),
    ("recurse", |_, _| 1 << 20, "overflowed its stack"),
    ("divide", |_, _| 0, "SIGFPE"),
    ("trap", |_, _| 0, "SIGILL"),
    ("fail", |_, _| 0, "SIGABRT"),
    ("leave", |_, _| 0, "called exit(3)"),
    ("host_only", |_, _| 0, "only the host may call"),
];

const ISOLATED: [(&str, Argument, &str); 5] = [
    ("peek", |_, _| &raw const HOST_VARIABLE as usize, "which is host memory"),
    ("poke", |_, _| Box::into_raw(Box::new(0u8)) as usize, "which is host memory"),
    ("peek", |rig, _| rig as *const Rig as usize, "which is host memory"),
    ("call_raw", |_, _| libc::getpid as *const () as usize, "jumped to"),
    ("peek", |_, other| other.allocate(8).0, "another device (virtual device 1)"),
];

#[test]
fn a_crash_loses_only_its_own_device() {
    for (kernel, argument, cause) in CRASHES.into_iter().chain(ISOLATED) {
        let [rig, other] = Rig::several(BOTH[0]);
        let at = rig.allocate(8);
        let words = [argument(&rig, &other) as i64, 1];
        let outcome = rig.load("serial").try_run(kernel, words);
        assert!(outcome.is_err(), "{kernel}: {cause}");
        assert_fails(outcome, KernelFault, &[cause]);
        assert_fails(rig.read(at, 8), Lost, &[cause]);
        assert_eq!(other.load("serial").run("count", [0]), [6]);
    }
}

#[test]
fn a_team_threads_crash_is_reported() {
    let rig = Rig::new(BOTH[0]);
    assert_fails(
        rig.load("parallel").try_run("team_crash", [8]),
        KernelFault,
        &["wrote to address 0x8"],
    );
}

#[test]
fn a_killed_device_ends_its_kernels() {
    let rig = Rig::new(BOTH[0]);
    let (code, words) = (rig.load("serial"), rig.shared([0, 2]) as u64);
    let [process, _] = code.run("identify_process", [0; 2]);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| code.launch("meet", &[words], Default::default()));
        eventually(|| unsafe { (words as *const i64).read_volatile() } == 1);
        unsafe { libc::kill(process as i32, libc::SIGKILL) };
        assert_fails(waiting.join().unwrap(), KernelFault, &["killed by SIGKILL"]);
    });
}

#[test]
fn device_addresses_fault_in_the_program() {
    let output = as_program("crashes::device_addresses_fault_in_the_program", "", &[], |_| {
        let rig = Rig::new(BOTH[0]);
        unsafe { rig.allocate(8).as_ptr::<u8>().read_volatile() };
    });
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn without_isolation_a_crash_is_explained_and_ends_the_program() {
    for (index, (_, _, cause)) in CRASHES.iter().enumerate() {
        let test = "crashes::without_isolation_a_crash_is_explained_and_ends_the_program";
        let output = as_program(test, &index.to_string(), &[], |case| {
            // The test harness has a handler of its own.
            unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
            let ([rig, other], index) = (Rig::several(BOTH[1]), case.parse::<usize>().unwrap());
            let (kernel, argument, _) = CRASHES[index];
            rig.load("serial").run(kernel, [argument(&rig, &other) as i64, 1]);
        });
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(errors.contains("simrun: error: ") && errors.contains(cause), "{cause}: {errors}");
        assert!(!output.status.success());
    }
}

#[test]
fn the_programs_own_handler_still_works() {
    output_of("crashes::the_programs_own_handler_still_works", &[], || unsafe {
        extern "C" fn open_page(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
            unsafe { libc::mprotect((*info).si_addr(), 1, libc::PROT_READ) };
        }
        simrun_sys::signal::catch(libc::SIGSEGV, open_page);
        let rig = Rig::new(BOTH[1]);
        rig.load("serial").run("count", [0]);
        let page = Mapping::private(0, 4096, Access::None).unwrap();
        assert_eq!((page.start() as *const u8).read_volatile(), 0);
    });
}
