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
    for line in ["--devices 0 sh -c ./app", "env OMP_DEFAULT_DEVICE=4 ./app"] {
        sandbox.run(&format!("simrun exec {line}")).assert_fails(2, "ran none on the virtual GPU");
    }
    let ran = built(WHERE, "-fopenmp -foffload=disable").run("simrun exec sh -c './app || true'");
    ran.assert_fails(2, "has regions from GCC but no code for a GPU");
}

#[test]
fn a_script_cannot_hide_a_program_that_finds_no_device() {
    let skips = "#include <omp.h>\nint main(void) {\n if (!omp_get_num_devices()) return 0;\n\
                 #pragma omp target\n ; }";
    let openacc = "int main(void) {\n#pragma acc parallel\n ; }";
    for (source, flags) in [(WHERE, "-fopenmp"), (skips, "-fopenmp"), (openacc, "-fopenacc")] {
        let sandbox = built(source, flags);
        let ran = sandbox.run("simrun exec --plugin sim sh -c './app || true'");
        ran.assert_fails(2, "leave `sim-gpu` among the plugins");
        // libgomp passes over a plugin that it cannot load, as it does over a missing one.
        sandbox.write("broken/libgomp-plugin-nvptx.so.1", "");
        let ran = sandbox.run("simrun exec sh -c 'LD_LIBRARY_PATH=broken ./app || true'");
        ran.assert_fails(2, "install libgomp's nvptx plugin");
        sandbox.run("simrun exec --plugin sim sh -c 'OMP_TARGET_OFFLOAD=disabled ./app'").success();
    }
}

#[test]
fn one_file_without_device_code_is_not_hidden_by_the_others() {
    let sandbox = Sandbox::new();
    sandbox.write("other.c", "void other(void) {\n#pragma omp target\n ; }");
    sandbox
        .write("app.c", "void other(void);\nint main(void) {\n#pragma omp target\n ;\n other(); }");
    // This leaves what a GCC that cannot offload would have made.
    sandbox.shell("gcc -fopenmp -c other.c && objcopy -R '.gnu.offload*' other.o").success();
    sandbox.run("gcc -fopenmp -no-pie app.c other.o -o app").success();
    sandbox.run("simrun exec ./app").assert_fails(2, "has regions from GCC but no code for a GPU");
}

/// Runs each case of a program, which takes its number and how far to go past the end of some data.
/// A case must pass if that is 0, and otherwise have a finding at the line that is marked for it.
fn assert_overruns_are_found(sandbox: &Sandbox, start: &str, name: &str) {
    let source = sandbox.read(name);
    let marked = source.lines().zip(1..).filter(|(line, _)| line.ends_with("CASE"));
    for (case, (_, line)) in marked.enumerate() {
        let ran = sandbox.run(&format!("{start} {case} 0"));
        assert_eq!((ran.status, ran.stderr.as_str()), (Some(0), ""), "case {case}");
        let ran = sandbox.run(&format!("{start} {case} 1"));
        ran.assert_fails(66, "error[out-of-bounds]");
        ran.assert_fails(66, &format!("--> {name}:{line}"));
    }
}

#[test]
fn an_access_one_byte_outside_any_openmp_mapping_is_found() {
    let source = r#"#include <assert.h>
        #include <omp.h>
        #include <stdlib.h>
        struct { char unmapped[40], first[3], last[5], *data; } s;
        int main(int count, char **words) {
          int far = atoi(words[2]), seen = 0;
          char *a = calloc(64, 1), *b = calloc(64, 1), own[7] = "abcdef";
          switch (atoi(words[1])) {
          case 0:
        #pragma omp target map(a[0:16], b[0:16])
            a[15 + far] = b[15 + far] = 1; // CASE
            return a[15] + b[15] != 2;
          case 1:
        #pragma omp target data map(from: a[0:16], b[0:16])
        #pragma omp target
            a[-far] = b[-far] = 1; // CASE
            return a[0] + b[0] != 2;
          case 2:;
        #pragma omp target enter data map(to: a[0:3])
            a[2] = 7;
        #pragma omp target map(always, to: a[1:2]) map(b[0:9], seen)
            seen = a[2 + far] + b[8]; // CASE
            assert(omp_target_is_present(a, 0) && !omp_target_is_present(b, 0));
        #pragma omp target exit data map(release: a[0:3])
            return seen != 7 || omp_target_is_present(a, 0);
          case 3:
        #pragma omp parallel num_threads(2)
        #pragma omp single
            {
        #pragma omp task depend(out: seen) shared(own)
              own[0] = 'x';
        #pragma omp target firstprivate(own) map(seen, a[0:8]) depend(in: seen) nowait
              seen = own[5] + own[6 + far] + a[0], own[5] = 0; // CASE
            }
            return seen != 'f' || own[5] != 'f';
          case 4:
            s.data = b;
        #pragma omp target map(s.first, s.last, a[0:8])
            s.first[0] = s.last[4 + far] = a[0] + 1; // CASE
            return s.last[4] != 1;
          case 5:
            s.data = b;
        #pragma omp target map(s, s.data[0:5], a[0:8])
            s.data[4 + far] = a[0] + 1; // CASE
            return b[4] != 1 || s.data != b;
          case 6:
        #pragma omp target data map(a[0:8], b[0:8]) use_device_ptr(a)
            omp_target_memcpy(a, own, 7, 1 + far, 0, 0, omp_get_initial_device()); // CASE
        #pragma omp target
            ;
            return a[1] != 'a';
          }
          return 1;
        }"#;
    let sandbox = built(source, "-fopenmp -fno-plt");
    assert_overruns_are_found(&sandbox, "simrun exec ./app", "app.c");
}

#[test]
fn an_access_one_byte_outside_any_openacc_mapping_is_found() {
    let source = r#"#include <openacc.h>
        #include <stdlib.h>
        int main(int count, char **words) {
          int far = atoi(words[2]), seen = 0;
          char *a = calloc(64, 1), *b = calloc(64, 1), own[7] = "abcdef";
          switch (atoi(words[1])) {
          case 0:
        #pragma acc parallel copy(a[0:16], b[0:16]) num_gangs(count - 2) async(70000) wait(1, count)
            a[15 + far] = b[15 + far] = 1; // CASE
        #pragma acc wait
            return a[15] + b[15] != 2;
          case 1:
        #pragma acc data copyout(a[0:16], b[0:16])
        #pragma acc parallel num_gangs(1) present(a[0:16], b[0:16])
            a[-far] = b[-far] = 1; // CASE
            return a[0] + b[0] != 2;
          case 2:;
        #pragma acc enter data copyin(a[0:3], b[0:3]) async(1) wait(2, 3)
        #pragma acc parallel num_gangs(1) present(a[0:3]) wait(1)
            a[2 + far] = 1; // CASE
        #pragma acc exit data copyout(a[0:3], b[0:3])
            return a[2] != 1 || acc_is_present(b, 3);
          case 3:
            acc_copyin(a, 3);
        #pragma acc parallel num_gangs(1) present(a[0:3])
            a[2 + far] = 1; // CASE
            acc_copyout(a, 3);
            return a[2] != 1;
          case 4:
        #pragma acc parallel num_gangs(1) firstprivate(own) copy(seen)
            seen = own[5], own[5] = 0;
        #pragma acc parallel num_gangs(1) copyin(own) copy(seen)
            seen += own[6 + far]; // CASE
            return seen != 'f';
          }
          return 1;
        }"#;
    assert_overruns_are_found(&built(source, "-fopenacc"), "simrun exec ./app", "app.c");
}

#[test]
fn a_fortran_program_that_starts_by_itself_has_its_overruns_found() {
    let source = "program main
        integer, allocatable :: a(:), b(:)
        integer :: c(4), which, far
        character(8) :: word
        call get_command_argument(1, word); read (word, *) which
        call get_command_argument(2, word); read (word, *) far
        allocate(a(8), b(8), source=0)
        if (which == 0) then
          !$omp target map(a(3:6), b, c)
          a(6 + far) = size(b) ! CASE
          !$omp end target
          if (a(6) /= 8) error stop
        else
          !$omp target enter data map(to: a)
          !$omp target map(c, b)
          c(4 + far) = size(a) ! CASE
          !$omp end target
          if (c(4) /= 8) error stop
        end if
        end";
    let sandbox = Sandbox::new();
    sandbox.write("app.f90", source);
    sandbox.run("env SIMRUN_FC=gfortran simrun fc --gpu -g app.f90 -o app").success();
    assert_overruns_are_found(&sandbox, "./app", "app.f90");
    assert_overruns_are_found(&sandbox, "simrun exec ./app", "app.f90");
}

#[test]
fn a_finding_has_the_size_and_construct_of_its_mapping_and_the_name_of_a_static_variable() {
    let source = "int g[5], other[8];
        int main(int count, char **words) {
        #pragma omp target data map(g, other)
        #pragma omp target
          other[0] = g[count + 4];
        }";
    let sandbox = built(source, "-fopenmp");
    sandbox
        .run("simrun exec --report r.json ./app")
        .assert_fails(66, "`g` is mapped here: 20 bytes");
    let variable = sandbox.report("r.json").findings.remove(0).variable.unwrap();
    assert_eq!(variable.mapped_at.map(|it| it.line), Some(3));
}

#[test]
fn threads_can_share_a_mapping_while_they_map_and_launch() {
    let source = "int shared[1000] = {[999] = 5};
        int main(void) {
          int wrong = 0;
        #pragma omp parallel for num_threads(4) reduction(+ : wrong)
          for (int round = 0; round < 200; round++) {
            int seen = 0;
        #pragma omp target data map(to: shared) map(seen)
        #pragma omp target map(to: shared) map(seen)
            seen = shared[999];
            wrong += seen != 5;
          }
          return wrong;
        }";
    built(source, "-fopenmp").run("timeout 120 simrun exec ./app").success();
}

#[test]
fn an_unmapped_pointer_and_a_wrong_device_number_are_explained() {
    let source = "int main(int count, char **words) {
          char *text = words[0];
        #pragma omp target device(9)
          ;
        #pragma omp target
          text[1] = 0;
        }";
    let ran = built(source, "-fopenmp").run("simrun exec ./app");
    ran.assert_fails(66, "warning: there is no device 9");
    ran.assert_fails(66, "null for a pointer to data that is not mapped");
}

#[test]
fn the_gaps_between_mappings_take_up_none_of_the_gpus_memory() {
    let source = "#include <stdlib.h>
        int main(int count, char **words) {
          long n = atol(words[1]) << 20;
          char *a = malloc(n), *b = malloc(n), *c = malloc(n);
        #pragma omp target data map(alloc: a[0:n], b[0:n])
        #pragma omp target map(alloc: a[0:n], b[0:n], c[0:n])
          c[count > 2 ? n : 0] = 1;
        }";
    let sandbox = built(source, "-fopenmp");
    sandbox.write("s.toml", "[[device]]\nmemory = '64 MiB'");
    let run = |words| sandbox.run(&format!("simrun exec --scenario s.toml ./app {words}"));
    run("18").success();
    run("18 past").assert_fails(66, "error[out-of-bounds]");
    run("22").assert_fails(1, "device memory allocation fail");
}

#[test]
fn whole_words_may_be_used_for_strings_and_for_atomics_on_bytes() {
    let source = r#"#include <string.h>
        int main(void) {
          char text[5] = "abcd", counts[3] = {0}, copy[5];
          int length;
        #pragma omp target map(to: text) map(from: length, copy)
          length = strlen(strcpy(copy, text)) + strcmp(copy, text) + !!strchr(text, 'z');
        #pragma omp target teams distribute parallel for map(counts)
          for (int i = 0; i < 9; i++)
        #pragma omp atomic
            counts[i % 3]++;
          return length != 4 || counts[2] != 3;
        }"#;
    let sandbox = built(source, "-fopenmp -foffload-options=-latomic");
    sandbox.run("simrun exec ./app").success();
    sandbox.run("env SIMRUN_CHECK=1 simrun exec ./app").success();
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
    ran.assert_fails(66, "map the memory that the pointer leads to");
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
        "section_too_short",
        "used_after_unmap",
        "write_before_section",
    ] {
        let source = std::fs::read_to_string(format!("{DEFECTS}/{name}.c")).unwrap();
        let kind = crate::defects::field(&source, "finding").unwrap();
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

#[test]
fn a_stack_that_grows_into_another_threads_is_a_finding() {
    let source = "#include <omp.h>
static int fill(void) {
  volatile char large[SIZE];
  large[0] = omp_get_thread_num();
  return large[0];
}
int main(void) {
#pragma omp target parallel num_threads(4)
  if (omp_get_thread_num() == 3) fill();
}";
    built(source, "-fopenmp -DSIZE=100000").run("simrun exec ./app").success();
    let ran = built(source, "-fopenmp -DSIZE=200000").run("simrun exec ./app");
    ran.assert_fails(66, "a thread overflowed its stack of 131072 bytes");
}
