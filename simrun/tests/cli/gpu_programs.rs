//! Programs from `simrun cc --gpu` and `simrun fc --gpu` give the right results on the virtual GPU.
//!
//! The hardware bundle's tests run every test program there, as NVIDIA's tools build it. These are the
//! programs for which it matters that our own assembler, linker and maths library take their place.

use crate::sandbox::{Ran, Sandbox, in_repository};

const C_PROGRAMS: [&str; 4] = [
    "tests/gpu/openmp",
    "hardware/programs/constructors.cpp",
    "hardware/programs/fat_binary",
    "hardware/programs/indirect_calls.c",
];

fn check(variables: &str, programs: &[&str], count: usize) {
    let sandbox = Sandbox::new();
    for level in ["-O0", "-O2"] {
        let mut test =
            sandbox.command(&format!("env {variables} simrun test --check --timeout 300"));
        test.args(programs.iter().map(|program| in_repository(program)));
        let ran = Ran::of(test.args(["--", "--gpu", level]));
        ran.assert_prints(0, &format!("{count} passed"));
    }
}

#[test]
fn from_clang_19() {
    check("SIMRUN_CC=clang-19", &C_PROGRAMS, 8);
}

#[test]
fn from_clang_22() {
    check("SIMRUN_CC=clang-22", &C_PROGRAMS, 8);
}

#[test]
fn from_flang() {
    let programs = ["tests/fortran/with_c", "tests/gpu/fortran"];
    check("SIMRUN_CC=clang-22 SIMRUN_FC=flang-22", &programs, 2);
}

#[test]
fn kernels_and_destructors_print_in_order() {
    let sandbox = Sandbox::new();
    for (build, source, expected) in [
        ("cc", "device_printf.c", "before\nkernel 42 0.5 text\nok\n"),
        ("c++", "destructors.cpp", "ok\ndestroyed 2\ndestroyed 1\n"),
    ] {
        for (clang, level) in [(19, "-O0"), (19, "-O2"), (22, "-O0"), (22, "-O2")] {
            let line = format!("env SIMRUN_CC=clang-{clang} simrun {build} --gpu {level} -o app");
            Ran::of(sandbox.command(&line).arg(in_repository("hardware/programs").join(source)))
                .success();
            assert_eq!(sandbox.run("timeout 300 ./app").success(), expected, "{line}");
        }
    }
}
