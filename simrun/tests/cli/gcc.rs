//! Programs from GCC, which reach the virtual GPU through libgomp and bypass Simrun's runtime.

use crate::defects::DEFECTS;
use crate::sandbox::{FORGOTTEN_MAP, Sandbox};
use crate::virtual_gpu::{EXITS_DURING_KERNEL, LAST_THREAD, explore_and_replay};

/// Succeeds wherever its region runs, and prints where that was.
const WHERE: &str = r#"#include <omp.h>
#include <stdio.h>
int main(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  printf("%s of %d\n", on_host ? "host" : "device", omp_get_num_devices());
}
"#;

fn built_from(name: &str, source: &str, compiler: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(name, source).run(&format!("{compiler} -g -w -no-pie {name} -o app")).success();
    sandbox
}

fn built(source: &str, flags: &str) -> Sandbox {
    built_from("app.c", source, &format!("gcc {flags}"))
}

#[test]
fn its_kernels_run_on_the_virtual_gpus_and_are_counted() {
    let sandbox = built(WHERE, "-fopenmp");
    assert_eq!(
        sandbox.run("simrun exec --devices 2 --report r.json ./app").success(),
        "device of 2\n"
    );
    assert_eq!(sandbox.report("r.json").kernels, 1);
    assert_eq!(
        sandbox.run("env OMP_TARGET_OFFLOAD=mandatory simrun exec ./app").success(),
        "device of 4\n"
    );
    assert_eq!(
        sandbox.run("env OMP_TARGET_OFFLOAD=disabled simrun exec ./app").success(),
        "host of 0\n"
    );
}

#[test]
fn falling_back_to_the_host_is_not_a_pass() {
    let sandbox = built(WHERE, "-fopenmp");
    for line in ["--plugin sim ./app", "--devices 0 sh -c ./app", "env OMP_DEFAULT_DEVICE=4 ./app"]
    {
        sandbox.run(&format!("simrun exec {line}")).assert_fails(2, "ran none on the virtual GPU");
    }
    let ran = built(WHERE, "-fopenmp -foffload=disable").run("simrun exec sh -c './app || true'");
    ran.assert_fails(2, "has regions from GCC but no code for a GPU");
}

#[test]
fn a_program_with_threads_alone_is_not_asked_for_kernels() {
    let source =
        "#include <omp.h>\nint main(void) {\n#pragma omp parallel\n omp_get_num_devices(); }";
    built(source, "-fopenmp").run("simrun exec ./app").success();
}

#[test]
fn a_finding_decides_the_status_reaches_the_report_and_can_be_suppressed() {
    let sandbox = built(FORGOTTEN_MAP, "-fopenmp");
    let ran = sandbox.run("simrun exec --report r.json sh -c './app || true'");
    ran.assert_fails(66, "add `map(v.data[0:n])`");
    let report = sandbox.report("r.json");
    let [finding] = &report.findings[..] else { panic!("{report:?}") };
    let construct = finding.construct.as_ref().map(|it| it.line);
    assert_eq!((finding.line, construct, finding.device), (Some(5), Some(4), Some(0)));
    assert_eq!(finding.kernel.as_deref(), Some("main$_omp_fn$0"));
    sandbox.write("known", "host-pointer-on-device:app.c:5");
    sandbox
        .run("simrun exec --suppress known ./app")
        .assert_fails(1, "libgomp: cuCtxSynchronize error");
}

#[test]
fn each_kind_of_mistake_is_found_at_its_line() {
    for name in [
        "copy_names_wrong_device",
        "device_pointer_on_host",
        "freed_twice",
        "misaligned_double",
        "other_device",
        "used_after_unmap",
        "write_before_section",
    ] {
        let source = std::fs::read_to_string(format!("{DEFECTS}/{name}.c")).unwrap();
        let kind = source.lines().find_map(|line| line.strip_prefix("// finding: ")).unwrap();
        let line = source.lines().position(|line| line.contains("// FAULT")).unwrap() + 1;
        let ran = built(&source, "-fopenmp").run("simrun exec ./app");
        ran.assert_fails(66, &format!("error[{kind}]"));
        ran.assert_fails(66, &format!("--> app.c:{line}"));
    }
}

#[test]
fn a_missing_wait_shows_and_a_kernel_that_nobody_waits_for_still_has_its_finding() {
    let source = r#"#include <stdio.h>
        int x[4], *null;
        int main(int count, char **words) {
          int *target = null;
        #pragma acc parallel copy(x) firstprivate(target) async
          if (count == 3) *target = 1; else x[0] = 1;
          if (count == 2) {
        #pragma acc wait
          }
          printf("%d\n", x[0]);
        }"#;
    let sandbox = built(source, "-fopenacc");
    assert_eq!(sandbox.run("simrun exec ./app wait").success(), "1\n");
    assert_eq!(sandbox.run("simrun exec ./app").success(), "0\n");
    sandbox.run("simrun exec ./app null pointer").assert_fails(66, "in this construct");
}

#[test]
fn a_fortran_program_keeps_its_output_and_gets_its_line() {
    let source = "program main
        integer :: a(4), n
        n = 100000
        print '(a)', 'before'
        !$omp target map(a)
        a(n / 10) = 1
        !$omp end target
        end";
    let sandbox = built_from("app.f90", source, "gfortran -fopenmp");
    sandbox.shell("simrun exec ./app >out").assert_fails(66, "--> app.f90:6");
    assert_eq!(sandbox.read("out"), "before\n");
}

#[test]
fn a_signal_handler_can_exit_during_a_kernel() {
    let ran = built(EXITS_DURING_KERNEL, "-fopenmp").run("timeout 120 simrun exec ./app");
    assert_eq!(ran.status, Some(5), "{}", ran.shown());
}

#[test]
fn scenarios_and_tests_judge_it() {
    let sandbox = built(WHERE, "-fopenmp");
    let scenario = "[program]\ncommand = ['./app']\n[[device]]\ncount = 3\nmemory = '1 GiB'\n\
                    [expect]\nstdout_contains = 'device of 3'\n";
    sandbox.write("s.toml", scenario).run("simrun s.toml").assert_prints(0, "PASS");
    sandbox.write("events.toml", format!("{scenario}events = [{{ event = 'copy', count = 0 }}]"));
    sandbox.run("simrun events.toml").assert_fails(2, "cannot be expected of a program from GCC");
    for (name, flags) in [("on_gpu", ""), ("on_host", "-foffload=disable")] {
        let script =
            format!("gcc -fopenmp -no-pie {flags} \"$(dirname \"$0\")/../../app.c\" -o main");
        sandbox.write(&format!("suite/{name}/build.sh"), script);
    }
    sandbox.run("simrun test suite").assert_prints(2, "1 passed, 1 could not be tested");
}

#[test]
fn what_needs_simruns_runtime_is_refused_by_name() {
    let sandbox = built(WHERE, "-fopenmp");
    sandbox.write("slow.toml", "[[device]]\nprofile = 'h100'");
    for (command, name) in [
        ("exec --fault op=alloc", "faults are"),
        ("exec --trace t.json", "profiles and traces are"),
        ("profile", "profiles and traces are"),
        ("sweep", "`sweep` is"),
        ("exec --scenario slow.toml", "a device's `profile`"),
    ] {
        let ran = sandbox.run(&format!("simrun {command} ./app"));
        ran.assert_fails(2, name);
        ran.assert_fails(2, "not available for a program that offloads through GCC's libgomp");
    }
}

#[test]
fn a_seed_fixes_the_order_of_warps() {
    explore_and_replay(&built(LAST_THREAD, "-fopenmp"));
}
