//! No command passes a run in which something was wrong, or in which nothing was tested.

use crate::sandbox::{FORGOTTEN_MAP, Sandbox, WHERE};

/// Has a finding on line 9, and then ends in the way that its argument names.
const ENDINGS: &str = r#"#include <omp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
static void mistake(void) {
  int local;
  omp_target_free(&local, 0);
}
#define IS(name) !strcmp(words[1], name)
int main(int count, char **words) {
  int x;
  if (IS("clearenv")) clearenv();
  if (IS("closefrom")) closefrom(3);
#pragma omp target map(from : x)
  x = 0;
  if (IS("fork") || IS("orphan")) {
    if (fork()) return IS("fork") && wait(NULL) < 0;
    usleep(200000);
  }
  if (!IS("clean")) mistake();
  if (IS("_exit")) _exit(0);
  if (IS("quick_exit")) quick_exit(0);
  if (IS("exec")) execlp("true", "true", NULL);
  if (IS("abort")) raise(SIGKILL);
}
"#;

const HOST_ONLY: &str = "int main(void) {\n#pragma omp target if (0)\n{}\n}";

#[test]
fn a_finding_fails_exec_however_its_process_ends_and_whatever_hides_its_status() {
    let sandbox = Sandbox::with_app(ENDINGS, "-g");
    let endings =
        ["_exit", "quick_exit", "exec", "abort", "fork", "orphan", "clearenv", "closefrom"];
    let hidden = [
        "sh -c './app x | cat'",
        "sh -c './app x; true'",
        "sh -c 'env -i ./app x; true'",
        "sh -c 'simrun exec ./app x; true'",
    ];
    for command in endings.map(|it| format!("./app {it}")).into_iter().chain(hidden.map(Into::into))
    {
        sandbox.run(&format!("simrun exec {command}")).assert_fails(66, "invalid-free");
        sandbox
            .run(&format!("simrun exec --report r.json {command}"))
            .assert_fails(66, "invalid-free");
        let report = sandbox.report("r.json");
        assert_eq!((report.findings[0].line, report.kernels), (Some(9), 1), "{command}");
    }
    sandbox.run("simrun exec sh -c './app clean | cat'").success();
    for ending in ["_exit", "quick_exit"] {
        sandbox.run(&format!("./app {ending}")).assert_fails(66, "invalid-free");
    }
}

#[test]
fn every_judging_command_fails_on_a_finding_that_a_script_swallows() {
    let sandbox = Sandbox::with_app(ENDINGS, "-g");
    let program = "[program]\ncommand = ['sh', '-c', './app x; true']\n";
    sandbox
        .write("s.toml", program)
        .run("simrun s.toml")
        .assert_prints(1, "actual findings: invalid-free at app.c:9");
    sandbox.write("s.toml", "[program]\ncommand = ['./app', 'x']\n[expect]\nexit = 'failure'");
    sandbox.run("simrun s.toml").assert_prints(1, "expected no finding");
    for expect in ["findings = ['invalid-free']", "exit = 66"] {
        sandbox
            .write("s.toml", format!("{program}[expect]\n{expect}"))
            .run("simrun s.toml")
            .success();
    }
    let swallowed = "sh -c './app x; true'";
    sandbox.run(&format!("simrun sweep {swallowed}")).assert_fails(2, "(invalid-free at app.c:9)");
    let explored = sandbox.run(&format!("simrun explore --seeds 2 {swallowed}"));
    explored.assert_prints(1, "every run failed alike, exit status 0 (invalid-free at app.c:9)");
    explored.assert_prints(1, "omp_target_free(&local, 0)");
    sandbox.write("orphan.c", ENDINGS.replace("words[1]", "\"orphan\""));
    sandbox.run("simrun test orphan.c -- -g").assert_prints(1, "FINDING");
}

#[test]
fn a_program_that_always_fails_passes_neither_sweep_nor_explore() {
    let sandbox = Sandbox::with_app("int main(void) {\n#pragma omp target\n{}\nreturn 3;\n}", "");
    sandbox
        .run("simrun explore --seeds 2 ./app")
        .assert_prints(1, "every run failed alike, exit status 3");
    sandbox.run("simrun sweep ./app").assert_fails(2, "fails with no fault added (exit status 3)");
}

#[test]
fn explore_does_not_blame_a_kernel_that_waits_for_the_host() {
    let source = "void *llvm_omp_target_alloc_shared(unsigned long, int);
int main(void) {
  int *flag = llvm_omp_target_alloc_shared(4, 0);
  *flag = 0;
#pragma omp target nowait is_device_ptr(flag)
  while (!__atomic_load_n(flag, __ATOMIC_ACQUIRE)) {}
  __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
#pragma omp taskwait
}";
    Sandbox::with_app(source, "")
        .run("simrun explore --seed 4 --seeds 1 --timeout 8 ./app")
        .success();
}

#[test]
fn a_wrong_result_after_a_fallback_is_wrong_even_if_the_program_says_so() {
    let source = "#include <omp.h>\n#include <stdio.h>\nint main(void) {\nint x = 0;
#pragma omp target map(from : x)\nx = !omp_is_initial_device();\nreturn x ? 0 : fputs(\"bad\", stderr) || 1;\n}";
    let ran = Sandbox::with_app(source, "").run("simrun sweep ./app");
    ran.assert_prints(1, "WRONG   failing init #1 on device 0");
    ran.assert_prints(1, "the host took over, and the program then failed");
}

#[test]
fn a_run_that_used_no_device_says_so() {
    let sandbox = Sandbox::with_app(HOST_ONLY, "");
    for command in ["sweep", "explore", "profile"] {
        sandbox
            .run(&format!("simrun {command} ./app"))
            .assert_fails(2, "used no device: it ran no construct");
        sandbox
            .run(&format!("simrun {command} true"))
            .assert_fails(2, "used no device: no process loaded");
    }
    let mandatory = "env OMP_TARGET_OFFLOAD=mandatory simrun exec";
    sandbox
        .run(&format!("{mandatory} true"))
        .assert_fails(2, "no process loaded the offload runtime");
    sandbox.run(&format!("{mandatory} sh -c ./app")).success();

    let tested =
        sandbox.write("where.c", WHERE).run("simrun test app.c where.c --junit j.xml").success();
    assert!(tested.contains("app.c (used no device)\nPASS            where.c\n"), "{tested}");
    assert!(tested.ends_with("2 tests: 2 passed (1 used no device)\n"), "{tested}");
    assert_eq!(sandbox.read("j.xml").matches("used no device").count(), 1);
    sandbox
        .write("s.toml", "[program]\ncommand = ['./app']")
        .run("simrun s.toml")
        .assert_prints(0, "(used no device)");
    sandbox.write(
        "s.toml",
        "[program]\ncommand = ['true']\nenv = { OMP_TARGET_OFFLOAD = 'mandatory' }",
    );
    sandbox.run("simrun s.toml").assert_fails(2, "no process loaded the offload runtime");
}

#[test]
fn the_report_counts_the_kernels_that_ran_on_a_device() {
    let sandbox = Sandbox::with_app(
        "int main(void) {\nfor (int i = 0; i < 5; i++) {\n#pragma omp target\n{}\n}\n}",
        "",
    );
    for (line, kernels) in [
        ("simrun exec --report r.json ./app", 5),
        ("simrun exec --report r.json sh -c './app; ./app'", 10),
        ("simrun exec --report r.json --fault op=launch,nth=3 ./app", 2),
        ("simrun exec --report r.json --devices 0 ./app", 0),
        ("env SIMRUN_REPORT=r.json ./app", 5),
    ] {
        assert_eq!(sandbox.run(line).status, Some(0), "{line}");
        assert_eq!(sandbox.report("r.json").kernels, kernels, "{line}");
    }
}

#[test]
fn the_shell_cannot_make_a_faulty_program_pass() {
    let sandbox = Sandbox::with_app(FORGOTTEN_MAP, "-g");
    sandbox
        .write("all", "*:*")
        .write("s.toml", "[program]\ncommand = ['./app']\n[expect]\nexit = 66");
    for variable in
        ["OMP_DEFAULT_DEVICE=4", "OMP_TARGET_OFFLOAD=disabled", "SIMRUN_SUPPRESS=$PWD/all"]
    {
        sandbox.shell(&format!("{variable} simrun test app.c")).assert_prints(1, "FINDING");
        sandbox.shell(&format!("{variable} simrun s.toml")).success();
    }
    sandbox.run("env OMP_DEFAULT_DEVICE=4 simrun sweep ./app").assert_fails(2, "used no device");
}

#[test]
fn suppressions_may_come_through_a_pipe_and_outlast_a_change_of_folder() {
    let sandbox = Sandbox::with_app(ENDINGS, "-g");
    sandbox
        .write("rules", "invalid-free:mistake")
        .write("t.c", ENDINGS.replace("words[1]", "\"x\""));
    for command in [
        "simrun exec --suppress <(cat rules) sh -c './app x && ./app x'",
        "cat rules | simrun exec --suppress /dev/stdin ./app x",
        "simrun exec --suppress /dev/stdin ./app clearenv < rules",
        "SIMRUN_SUPPRESS=rules simrun exec sh -c 'cd tmp && ../app x'",
        "simrun test --suppress <(cat rules) t.c -- -g",
        "simrun explore --seeds 1 --suppress <(cat rules) ./app x",
    ] {
        let ran = sandbox.shell(command);
        assert_eq!(ran.status, Some(0), "{command}\n{}", ran.shown());
    }
    sandbox.shell("simrun exec --suppress <(echo race:x) ./app x").assert_fails(66, "invalid-free");
}

#[test]
fn a_fault_that_never_fires_fails_the_command() {
    let sandbox = Sandbox::with_app(WHERE, "");
    for command in ["exec ./app", "profile ./app", "sweep ./app", "explore ./app", "test app.c"] {
        let (command, program) = command.split_once(' ').unwrap();
        let ran = sandbox.run(&format!("simrun {command} --fault op=alloc,nth=99 {program}"));
        ran.assert_fails(2, "the fault op=alloc,nth=99,effect=fail never fired");
    }
    sandbox.write("s.toml", "[[fault]]\nop = 'fill'\neffect = 'fail'");
    sandbox.run("simrun exec --scenario s.toml ./app").assert_fails(2, "never fired");
    sandbox.run("simrun exec --fault op=fill,optional=true ./app").success();
    sandbox.run("simrun exec --fault op=alloc env -i ./app").assert_fails(0, "injected fault");
    sandbox.run("env PMI_RANK=1 simrun exec --fault op=alloc,rank=0 ./app").success();
    sandbox
        .run("env PMI_RANK=1 simrun exec --fault op=fill,rank=1 ./app")
        .assert_fails(2, "never fired");
}

#[test]
fn a_virtual_device_that_fails_by_itself_stops_the_run() {
    let source = r#"#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
  pid_t device;
  char *huge = words[0];
  if (*words[1] == 'm') {
    if (omp_target_alloc(1L << 40, 0)) return 9;
#pragma omp target map(alloc : huge[0 : 1L << 40])
    {}
  }
#pragma omp target map(from : device) firstprivate(count)
  {
    device = getpid();
    if (count > 2) kill(device, SIGKILL);
  }
  for (kill(device, SIGKILL); !kill(device, 0);) usleep(1000);
  if (*words[1] == 'r') omp_target_alloc(1 << 22, 0);
  if (*words[1] == 'c')
#pragma omp target
  {}
  puts("went on");
}"#;
    let sandbox = Sandbox::with_app(source, "");
    for (words, cause) in [
        ("memory", "out of memory"),
        ("construct", "SIGKILL"),
        ("routine", "SIGKILL"),
        ("in kernel", "SIGKILL"),
    ] {
        let ran = sandbox.run(&format!("simrun exec sh -c './app {words}; true'"));
        ran.assert_fails(2, cause);
        assert_eq!(ran.stdout, "", "{words}");
    }
    sandbox.run("env SIMRUN_SIM=[ ./app x").assert_fails(2, "SIMRUN_SIM is invalid");
}

#[test]
fn the_host_does_not_take_over_from_a_variable_that_was_written_on_the_device() {
    let source = r#"#include <omp.h>
#include <stdio.h>
int value = 1;
#pragma omp declare target(value)
int main(int count, char **words) {
  int new = 2, seen, host = omp_get_initial_device();
  if (*words[1] == 'c') omp_target_memcpy(omp_get_mapped_ptr(&value, 0), &new, 4, 0, 0, 0, host);
  if (*words[1] == 'u')
#pragma omp target data use_device_addr(value)
    omp_target_memcpy(&value, &new, 4, 0, 0, 0, host);
#pragma omp target map(from : seen)
  seen = value;
  printf("%d", seen);
}"#;
    let sandbox = Sandbox::with_app(source, "");
    for way in ["copy", "use_device_addr"] {
        assert_eq!(sandbox.run(&format!("./app {way}")).success(), "2");
        let ran = sandbox.run(&format!("simrun exec --fault op=launch ./app {way}"));
        ran.assert_fails(1, "the host cannot take over: the program has the address of");
    }
    sandbox.run("simrun exec --fault op=launch ./app none").assert_prints(0, "1");
}

#[test]
fn a_finding_does_not_swallow_an_error_that_has_another_cause() {
    let source =
        "int main(void) {\nint a[3];\n#pragma omp target map(from : a[0 : 2])\na[2] = 1;\n}";
    let ran = Sandbox::with_app(source, "-g").run("simrun exec --fault op=from_device ./app");
    ran.assert_fails(66, "out-of-bounds");
    ran.assert_fails(66, "copying 8 bytes from the device failed: injected fault");
}

#[test]
fn a_crash_beside_another_threads_kernel_names_its_own_construct() {
    let source = r#"#include <omp.h>
#include <unistd.h>
int main(void) {
  int data, *pointer = &data;
  long address = (long)pointer;
#pragma omp parallel num_threads(6)
  if (omp_get_thread_num() != 3) {
#pragma omp target
    sleep(100);
  } else {
    usleep(300000);
#pragma omp target
    *(int *)address = 1;
  }
}"#;
    let sandbox = Sandbox::with_app(source, "-g");
    for _ in 0..5 {
        sandbox.run("simrun exec --report r.json ./app").assert_fails(66, "host-pointer-on-device");
        let places = sandbox
            .report("r.json")
            .findings
            .into_iter()
            .map(|it| (it.line, it.construct.unwrap().line));
        assert_eq!(places.collect::<Vec<_>>(), [(Some(13), 12)]);
    }
}

/// Two stale reads on each side. All four go through line 2, from lines 13, 14, 19 and 20.
const ONE_ACCESSOR: &str = r#"#pragma omp begin declare target
__attribute__((noinline)) int get(int *data, int i) { return data[i]; }
#pragma omp end declare target
int a[2], b[2], sum;
int main(void) {
#pragma omp target data map(to : a, b)
  {
    a[0] = a[1] = 1;
#pragma omp target map(tofrom : sum)
    {
      b[0] = b[1] = 1;
      for (int i = 0; i < 1000; i++) {
        sum += get(a, 0);
        sum += get(a, 1);
      }
    }
    for (int i = 0; i < 1000; i++) {
      sum++;
      sum += get(b, 0);
      sum += get(b, 1);
    }
  }
}
"#;

#[test]
fn mistakes_that_share_an_accessor_are_told_apart_and_suppressed_apart() {
    let sandbox = Sandbox::with_app(ONE_ACCESSOR, "-g --check");
    for (rules, callers) in
        [("race:*", &[13, 14, 19, 20][..]), ("*:app.c:13\n*:app.c:19", &[14, 20])]
    {
        sandbox
            .write("rules", rules)
            .run("simrun exec --report r.json --suppress rules ./app")
            .assert_fails(66, "stale-read");
        let found: Vec<_> =
            sandbox.report("r.json").findings.iter().map(|it| it.stack[1].line.unwrap()).collect();
        assert_eq!(found, callers);
    }
}

#[test]
fn a_suppressed_variable_hides_no_other_in_the_same_kernel_or_routine() {
    let source = r#"#include <omp.h>
void overrun(int *p) {
#pragma omp target
  p[2] = 1;
}
void release(void *p) { omp_target_free(p, 0); }
void on_purpose(void *p) { release(p); }
int main(void) {
  int scratch[3], real[3], *arrays[] = {scratch, real};
#pragma omp target data map(to : scratch[0 : 2], real[0 : 2])
  for (int i = 0; i < 2; i++) overrun(arrays[i]);
  on_purpose(real);
  release(real);
}"#;
    for flags in ["-g", "-g --check"] {
        let sandbox = Sandbox::with_app(source, flags);
        sandbox.write("rules", "*:scratch\n*:on_purpose");
        sandbox
            .run("simrun exec --report r.json --suppress rules ./app")
            .assert_fails(66, "`real[0:2]`");
        let kinds: Vec<_> =
            sandbox.report("r.json").findings.iter().map(|it| it.kind.to_string()).collect();
        assert_eq!(kinds, ["out-of-bounds", "invalid-free"], "{flags}");
    }
}
