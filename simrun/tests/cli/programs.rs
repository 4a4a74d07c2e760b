//! Every program in `tests/programs` prints `ok`, with both compilers, in both isolation modes, and
//! while it is observed.

use crate::sandbox::{Ran, Sandbox};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs");

fn check_all(clang: u32) {
    let sandbox = Sandbox::new();
    let compilers = format!("SIMRUN_CC=clang-{clang} SIMRUN_CXX=clang++-{clang}");
    let mut test = sandbox.command(&format!("env {compilers} simrun test --keep built"));
    Ran::of(test.args([PROGRAMS, "--", "-O1"])).success();

    let mut runs = 0;
    for entry in std::fs::read_dir(sandbox.path("built")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        for options in ["--isolation process", "--isolation none", "--html /dev/null"] {
            let exec = format!("simrun exec {options} built/{name}/main");
            let ran = sandbox.run(&format!("env OMP_TARGET_OFFLOAD=mandatory timeout 120 {exec}"));
            assert_eq!((ran.status, &*ran.stdout), (Some(0), "ok\n"), "{exec}\n{}", ran.shown());
            runs += 1;
        }
    }
    assert!(runs >= 120, "only {runs} runs");
}

#[test]
fn built_by_clang_19() {
    check_all(19);
}

#[test]
fn built_by_clang_22() {
    check_all(22);
}

#[test]
fn a_checked_constructor_and_a_devices_first_use_do_not_wait_for_each_other() {
    for options in ["--check", "--check --gpu"] {
        let sandbox = Sandbox::new();
        let program = format!("{PROGRAMS}/kernel_in_constructor_races_first_use");
        let mut command = sandbox.command("simrun test --timeout 120");
        Ran::of(command.args([&program, "--"]).args(options.split(' '))).success();
    }
}
