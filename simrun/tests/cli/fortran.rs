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
    let tested = sandbox.run("env SIMRUN_FC=absent simrun test a.F90");
    assert!(tested.stdout.starts_with("COMPILE-ERROR") && tested.stdout.contains("SIMRUN_FC"));
}

/// `data.f90` reads old values on purpose, to see that the host and the device have copies of their own.
#[test]
fn check_finds_only_the_stale_reads_that_the_programs_make_on_purpose() {
    let sandbox = Sandbox::new();
    sandbox
        .write("known", "stale-read:data.f90:42\nstale-read:data.f90:46\nstale-read:data.f90:77");
    let line = "env SIMRUN_CC=clang-22 OMP_NUM_THREADS=4 simrun test --suppress known";
    let report = Ran::of(sandbox.command(line).args([PROGRAMS, "--", "--check", "-O2"])).success();
    assert!(report.contains("3 tests: 3 passed\n"), "{report}");
}

/// Its kernel maps `f%cells` implicitly, and `main` sums a stale copy unless `UPDATE` is defined.
const SOLVER: &str = "module solver
  type :: field
    real(8), allocatable :: cells(:)
  end type
contains
  subroutine step(f, weights)
    type(field) :: f
    real(8) :: weights(4)
    !$omp target teams distribute parallel do
    do i = 1, 4
      f%cells(i) = weights(i)
    end do
#include \"update.h\"
  end subroutine
end module";

const UPDATE: &str = "#ifdef UPDATE\n!$omp target update from(f%cells)\n#endif\n";

const MAIN: &str = "use solver
  type(field) :: f
  real(8) :: weights(4) = 2
  allocate (f%cells(4), source=0d0)
  !$omp target data map(f%cells)
  call step(f, weights)
  print '(f3.1)', sum(f%cells)
  !$omp end target data
end";

/// Builds those sources into `app`, one by one, with their modules in a folder of their own.
fn build_solver(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("my src/solver.F90", SOLVER).write("my src/update.h", UPDATE);
    let script = format!(
        "mkdir mods && simfc {flags} -J mods -c 'my src/solver.F90' && simfc {flags} -I mods -c main.f90 \
         && simfc main.o solver.o -o app && test -f mods/solver.mod"
    );
    let built = sandbox.write("main.f90", MAIN).shell(&script);
    assert_eq!(built.status, Some(0), "{}", built.shown());
    sandbox.assert_no_temporary_files();
    sandbox
}

#[test]
fn objects_that_are_compiled_with_check_are_checked_whatever_the_link_is_given() {
    for flags in ["--check", "--check -O2 -g"] {
        let sandbox = build_solver(flags);
        sandbox
            .run("simrun exec --report run.json ./app")
            .assert_fails(66, "old value of `f%cells`");
        let finding = &sandbox.report("run.json").findings[0];
        let mapped_at = finding.variable.as_ref().unwrap().mapped_at.as_ref().unwrap();
        assert!(mapped_at.file.ends_with("main.f90"), "{flags}: {}", mapped_at.file);
        assert_eq!((finding.line, mapped_at.line, finding.stack.len()), (Some(7), 5, 1), "{flags}");
    }
    assert_eq!(build_solver("--check -DUPDATE").run("env ./app").success(), "8.0\n");
}

#[test]
fn constructs_and_items_have_the_places_and_names_of_the_source() {
    for flags in ["-DUPDATE", "-DUPDATE -O2", "-DUPDATE -O2 -g"] {
        let ran = build_solver(flags).run("env LIBOMPTARGET_INFO=-1 ./app");
        for text in [
            "main.f90:5 in main",
            "my src/solver.F90:9 in solver::step",
            "my src/update.h:2 in ",
            "`weights`",
            "`f%cells`",
        ] {
            assert!(ran.stderr.contains(text), "{flags}: no {text} in {}", ran.stderr);
        }
        assert!(!ran.stderr.contains("unknown"), "{flags}: {}", ran.stderr);
    }
}

#[test]
fn a_fault_selects_a_kernel_by_the_name_of_its_procedure() {
    let sandbox = build_solver("");
    for kernel in ["step", "solver::step_l9"] {
        let ran = sandbox.run(&format!("simrun exec --fault op=launch,kernel={kernel} ./app"));
        assert!(ran.status != Some(0) && ran.stderr.contains("injected"), "{}", ran.shown());
    }
}

#[test]
fn a_mistake_in_the_source_or_the_options_is_reported_once_and_leaves_no_object() {
    let sandbox = Sandbox::new();
    sandbox.write("a.f90", "implicit none\nx = 1\nend");
    for (option, message) in [("", "No explicit type declared"), ("-fwrong", "unknown argument")] {
        let ran = sandbox.run(&format!("simfc --check -c a.f90 {option}"));
        assert_eq!((ran.status, ran.stderr.matches(message).count()), (Some(1), 1), "{ran:?}");
    }
    assert!(!sandbox.path("a.o").exists());
    sandbox.assert_no_temporary_files();
}
