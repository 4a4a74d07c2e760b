//! Machines that limit address space, file size, open files or the room on a disk.

use crate::sandbox::{FORGOTTEN_MAP, Sandbox, WHERE};

/// As clusters set them, in KiB.
const CLUSTER: &str = "ulimit -v 8388608 -f 4194304";

/// Sums an array of as many MiB as its first argument says, three times on each of as many devices as
/// the second says.
const LARGE: &str = r#"#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
  long n = atol(words[1]) << 20, sum = 0;
  char *data = calloc(n, 1);
  data[n - 1] = 1;
  for (int round = 0; round < 3 * atoi(words[2]); round++)
#pragma omp target teams distribute parallel for device(round / 3) map(to : data[0 : n]) reduction(+ : sum)
    for (long i = 4095; i < n; i += 4096) sum += data[i];
  printf("%ld", sum);
}"#;

#[test]
fn devices_fit_themselves_to_a_clusters_limits() {
    let sandbox = Sandbox::with_app(LARGE, "-O1");
    for isolation in ["process", "none"] {
        let exec =
            format!("{CLUSTER}; OMP_TARGET_OFFLOAD=mandatory simrun exec --isolation {isolation}");
        assert_eq!(sandbox.shell(&format!("{exec} ./app 50 4")).success(), "12");
        assert_eq!(sandbox.shell(&format!("{exec} ./app 600 1")).success(), "3");
        sandbox.shell(&format!("{exec} ./app 5000 1")).assert_fails(2, "(ulimit -v)");
    }
    sandbox.run("simrun cc -O1 --check app.c -o checked").success();
    assert_eq!(sandbox.shell(&format!("{CLUSTER}; simrun exec ./checked 10 4")).success(), "12");
}

#[test]
fn a_forgotten_map_is_found_under_each_limit() {
    for flags in ["-g", "-g --check"] {
        let sandbox = Sandbox::with_app(FORGOTTEN_MAP, flags);
        for limit in [CLUSTER, "ulimit -v 268435456", "ulimit -f 10485760"] {
            sandbox
                .shell(&format!("{limit}; simrun exec ./app"))
                .assert_fails(66, "host-pointer-on-device");
        }
    }
}

#[test]
fn a_device_that_cannot_start_fails_every_command_with_the_cause() {
    let sandbox = Sandbox::with_app(FORGOTTEN_MAP, "-g");
    sandbox.write("s.toml", "[program]\ncommand = ['./app']");
    sandbox.write("failure.toml", "[program]\ncommand = ['./app']\n[expect]\nexit = 'failure'");
    for command in [
        "./app",
        "LIBOMPTARGET_LAZY_DEVICE_INIT=0 ./app",
        "simrun exec sh -c './app | cat'",
        "simrun s.toml",
        "simrun failure.toml",
        "simrun sweep ./app",
        "simrun explore ./app",
        "simrun profile ./app",
    ] {
        sandbox.shell(&format!("ulimit -f 10240; {command}")).assert_fails(2, "(ulimit -f)");
    }
    sandbox.shell("ulimit -f 10240; simrun test app.c").assert_prints(2, "UNTESTED");
    sandbox.shell("ulimit -v 200000; ./app").assert_fails(2, "(ulimit -v)");
    sandbox.shell("ulimit -n 9; ./app").assert_fails(2, "(ulimit -n)");
}

#[test]
fn under_valgrind_a_device_runs_in_the_program_or_says_so() {
    let sandbox = Sandbox::with_app(WHERE, "");
    let valgrind = "valgrind -q --run-libc-freeres=no --error-exitcode=9 ./app";
    sandbox.run(&format!("simrun exec {valgrind}")).assert_fails(2, "--isolation none");
    sandbox
        .run(&format!("simrun exec --isolation none {valgrind}"))
        .assert_prints(0, "device of 4");
}

#[test]
fn events_that_cannot_be_written_fail_the_scenario() {
    let source = "#include <sys/resource.h>
int main(int count, char **words) {
  for (int i = 0; i < 50000; i++) {
#pragma omp target
    {}
    // To the writer of events, this is a disk that fills up.
    if (i == 0) setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20});
  }
}";
    let sandbox = Sandbox::with_app(source, "");
    let expect = "[expect]\nevents = [{ event = 'launch', max = 30000 }]";
    sandbox.write("s.toml", format!("[program]\ncommand = ['./app']\n{expect}"));
    sandbox.run("simrun s.toml").assert_fails(2, "could not all be written");
    // Here not even the file can be made.
    sandbox.write(
        "s.toml",
        format!("[program]\ncommand = ['sh', '-c', 'SIMRUN_EVENTS=/proc/x ./app']\n{expect}"),
    );
    sandbox.run("simrun s.toml").assert_fails(2, "could not all be written");
    sandbox.run("simrun exec --trace t.json ./app").assert_fails(2, "could not all be written");
}

#[test]
fn a_report_that_cannot_grow_stays_valid_and_says_that_it_is_incomplete() {
    let source = "#include <omp.h>\n#include <sys/resource.h>\nint main(void) {
int local;\n#pragma omp target\n{}\nsetrlimit(RLIMIT_FSIZE, &(struct rlimit){400, 400});\nomp_target_free(&local, 0);\n}";
    let sandbox = Sandbox::with_app(source, "");
    sandbox.run("simrun exec --report r.json ./app").assert_fails(66, "cannot write the report");
    sandbox.run("env SIMRUN_REPORT=own.json simrun exec --report own.json true").success();
    sandbox.run("env SIMRUN_REPORT=own.json ./app").assert_fails(66, "cannot write the report");
    for name in ["r.json", "own.json"] {
        let report = sandbox.report(name);
        assert!(!report.complete && report.findings.is_empty(), "{name}");
    }
}

#[test]
fn a_devices_own_stack_does_not_grow_to_meet_a_stray_access() {
    // The kernel aims where the program's stack could lie: a little below that of the device process.
    let source = "#include <sys/auxv.h>
        int main(void) {
        #pragma omp target
          ((volatile char *)getauxval(AT_RANDOM))[-(1 << 20)] = 1;
        }";
    Sandbox::with_app(source, "-g").run("simrun exec ./app").assert_fails(66, "app.c:4");

    let sandbox = Sandbox::with_app(FORGOTTEN_MAP, "-g");
    for _ in 0..10 {
        let ran = sandbox.shell("ulimit -s $(ulimit -H -s); simrun exec ./app");
        ran.assert_fails(66, "host-pointer-on-device");
    }
}
