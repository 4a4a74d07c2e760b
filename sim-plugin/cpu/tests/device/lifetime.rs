use std::fs;
use std::path::Path;

use simrun_plugin_api::{ErrorKind, Plugin};

use crate::rig::*;

/// The device's process and its monitor.
fn processes(rig: &Rig) -> [i64; 2] {
    rig.load("serial").run("identify_process", [0; 2])
}

fn exists(process: i64) -> bool {
    Path::new(&format!("/proc/{process}")).exists()
}

/// An orphan that has died lingers until the system's first process collects it.
fn is_running(process: i64) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Runs a program that starts a device and then ends as `end` does. Returns the device's processes.
fn processes_of_program(test: &str, end: fn()) -> Vec<i64> {
    let output = as_program(test, "", &[], |_| {
        let rig = Rig::new(BOTH[0]);
        rig.load("parallel").run("sum", [0]);
        let [device, monitor] = processes(&rig);
        eprint!("{device} {monitor}");
        std::mem::forget(rig);
        end();
    });
    let errors = String::from_utf8(output.stderr).unwrap();
    errors.split(' ').map(|word| word.parse().expect(&errors)).collect()
}

#[test]
fn the_device_is_gone_before_a_program_that_exits() {
    let processes =
        processes_of_program("lifetime::the_device_is_gone_before_a_program_that_exits", || ());
    assert!(!processes.into_iter().any(exists));
}

#[test]
fn nothing_is_left_after_sigkill() {
    let kill = || _ = unsafe { libc::raise(libc::SIGKILL) };
    let processes = processes_of_program("lifetime::nothing_is_left_after_sigkill", kill);
    eventually(|| !processes.iter().copied().any(is_running));
    let user = unsafe { libc::getuid() };
    assert!(!Path::new(&format!("/dev/shm/__KMP_REGISTERED_LIB_{}_{user}", processes[0])).exists());
}

#[test]
fn the_device_outlives_its_starting_thread_and_ends_when_dropped() {
    let rig = std::thread::spawn(|| Rig::new(BOTH[0])).join().unwrap();
    let processes = processes(&rig);
    drop(rig);
    assert!(!processes.into_iter().any(exists));
}

#[test]
fn a_closed_pool_is_not_mistaken_for_another_file() {
    output_of("lifetime::a_closed_pool_is_not_mistaken_for_another_file", &[], || {
        let sim = plugin(Default::default());
        let _first = Rig::start(&sim, 0);
        (3..20).for_each(|descriptor| _ = unsafe { libc::dup2(0, descriptor) });
        assert_fails(
            sim.start(1, Default::default()),
            ErrorKind::Failed,
            &["closed the descriptor"],
        );
    });
}

#[test]
fn the_device_works_in_exit_handlers() {
    static RIG: std::sync::OnceLock<Rig> = std::sync::OnceLock::new();
    extern "C" fn at_exit() {
        RIG.get().unwrap().load("serial").run("print", [8]);
    }
    let output = output_of("lifetime::the_device_works_in_exit_handlers", &[], || {
        unsafe { libc::atexit(at_exit) };
        RIG.get_or_init(|| Rig::new(BOTH[0]));
    });
    assert!(output.ends_with("kernel 8;"), "{output}");
}

#[test]
fn the_program_has_no_child_to_wait_for_and_shares_no_descriptor() {
    output_of(
        "lifetime::the_program_has_no_child_to_wait_for_and_shares_no_descriptor",
        &[],
        || {
            assert!(unsafe { libc::dup2(0, 100) } == 100);
            let rig = Rig::new(BOTH[0]);
            let [device, monitor] = processes(&rig);
            assert_eq!(unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) }, -1);
            let descriptors =
                |process| fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
            eventually(|| [device, monitor].map(descriptors) == [3, 0]);
        },
    );
}

#[test]
fn signals_for_the_programs_group_spare_the_device() {
    let rig = Rig::new(BOTH[0]);
    let before = processes(&rig);
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1] {
        before.iter().for_each(|process| _ = unsafe { libc::kill(*process as i32, signal) });
    }
    assert_eq!(processes(&rig), before);
}

#[test]
fn an_idle_device_sleeps() {
    let rig = Rig::new(BOTH[0]);
    rig.load("parallel").run("identify", [0; 4]);
    let threads = format!("/proc/{}/task", processes(&rig)[0]);
    let sleeps = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("stat")).unwrap().contains(") S ")
    };
    eventually(|| fs::read_dir(&threads).unwrap().map(Result::unwrap).all(sleeps));
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_device() {
    output_of("lifetime::a_forked_child_cannot_use_or_harm_the_device", &[], || {
        for rig in BOTH.map(Rig::new) {
            let (code, at) = (rig.load("serial"), rig.allocate(4 << 20));
            rig.write(at, b"parent").unwrap();
            let (child, mut status) = (unsafe { libc::fork() }, -1);
            if child == 0 {
                assert_fails(rig.write(at, b"child!"), ErrorKind::Lost, &["fork()"]);
                code.unload();
                drop(rig);
                std::process::exit(7);
            }
            unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!(libc::WEXITSTATUS(status), 7);
            assert_eq!(rig.read(at, 6).unwrap(), b"parent");
            assert_eq!(code.run("count", [0]), [6]);
        }
    });
}
