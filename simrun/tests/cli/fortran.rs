//! `simrun fc`, and flang's programs on the virtual device.

use crate::sandbox::{Ran, Sandbox};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fortran");

#[test]
fn every_program_prints_ok_in_both_isolation_modes() {
    let sandbox = Sandbox::new();
    let mut test =
        sandbox.command("env SIMRUN_CC=clang-22 OMP_NUM_THREADS=4 simrun test --keep built");
    let report = Ran::of(test.args([PROGRAMS, "--fflags", "-O1"])).success();
    assert!(report.ends_with("3 tests: 3 passed\n"), "{report}");
    assert!(!sandbox.path("shapes.mod").exists());
    sandbox.assert_no_temporary_files();

    for name in ["data.f90", "teams.f90", "with_c"] {
        for isolation in ["process", "none"] {
            let exec = format!("simrun exec --isolation {isolation} built/{name}/main");
            let line = format!("env OMP_NUM_THREADS=4 timeout 120 {exec}");
            assert_eq!(sandbox.run(&line).success(), "ok\n", "{exec}");
        }
    }
}

#[test]
fn what_was_printed_survives_an_error_that_names_the_variable() {
    let sandbox = Sandbox::new();
    let source = "
        integer :: heat(4)
        print '(a)', 'first'
        flush(6)
        !$omp target
        print '(a)', 'kernel'
        !$omp end target
        print '(a)', 'last'
        !$omp target update to(present: heat)
        end";
    sandbox.write("a.f90", source);
    for line in ["simfc -c a.f90", "simrun fc a.o -o a"] {
        let built = sandbox.run(line);
        let is_flangs_own = |line: &str| line.ends_with("in flang is still incomplete");
        assert!(built.status == Some(0) && built.stderr.lines().all(is_flangs_own), "{built:?}");
    }
    for line in ["env ./a", "simrun exec --isolation none ./a"] {
        let ran = sandbox.run(line);
        ran.assert_fails(1, "data: `heat`, 16 bytes");
        assert_eq!(ran.stdout, "first\nkernel\nlast\n", "{line}");
    }
}

#[test]
fn a_compiler_that_will_not_do_is_named() {
    let sandbox = Sandbox::new();
    let about = "flang-new version 19.1.7\\nTarget: x86_64-linux-gnu\\nInstalledDir: /old\\n";
    sandbox.script("old", &format!("printf '{about}'")).write("a.F90", "end");
    for (compiler, message) in [
        ("absent", "cannot use SIMRUN_FC=absent: there is no such program"),
        ("clang-19", "it is not LLVM's flang, and Simrun needs flang 22"),
        ("./old", "it is flang 19, and Simrun needs flang 22"),
    ] {
        sandbox.run(&format!("env SIMRUN_FC={compiler} simrun fc a.F90")).assert_fails(2, message);
    }
    sandbox.run("simrun fc --check a.F90").assert_fails(2, "no --check for Fortran without --gpu");
    let tested = sandbox.run("env SIMRUN_FC=absent simrun test a.F90");
    assert!(tested.stdout.starts_with("COMPILE-ERROR") && tested.stdout.contains("SIMRUN_FC"));
}
