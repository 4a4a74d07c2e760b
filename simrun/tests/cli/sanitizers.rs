//! Clang's sanitizers and source-based coverage, on the host and in kernels.

use crate::sandbox::Sandbox;

/// Its argument chooses a mistake.
const PROGRAM: &str = r#"#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
  int mistake = atoi(argv[1]), largest = INT_MAX, *a = malloc(64 * sizeof *a), *unmapped[] = {a};
  for (int device = 0; device < 2; device++) {
#pragma omp target teams distribute parallel for map(from : a[0:64]) device(device)
    for (int i = 0; i < 64; i++) {
      int local[4] = {0}, *cell = local;
      cell[mistake == 1 ? 4 : 0] = i;
      a[i] = local[0] + (mistake == 2 ? largest : 0);
      if (mistake == 3)
        *unmapped[0] = 1;
    }
  }
  a[mistake == 4 ? 64 : 0] = mistake == 5 ? largest + argc : 0;
  printf("%d\n", a[63]);
  free(a);
}
"#;

const SANITIZERS: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";

#[track_caller]
fn assert_reports(sandbox: &Sandbox, line: &str, text: &str) {
    let ran = sandbox.run(&format!("timeout 120 {line}"));
    assert!(
        matches!(ran.status, Some(1 | 2)) && ran.stderr.contains(text),
        "{line}: {}",
        ran.shown()
    );
}

#[test]
fn the_host_and_the_cpu_devices_kernels_are_sanitized() {
    for compiler in ["SIMRUN_CC=clang-19 simcc", "SIMRUN_CC=clang-22 simcxx -xc"] {
        let sandbox = Sandbox::new();
        sandbox.write("a.c", PROGRAM);
        sandbox.run(&format!("env {compiler} {SANITIZERS} -w a.c -o app")).success();
        for app in ["./app", "simrun exec --isolation none ./app"] {
            assert_eq!(sandbox.run(&format!("timeout 120 {app} 0")).success(), "63\n");
            assert_reports(&sandbox, &format!("{app} 1"), "a.c:10:34 in __omp_offloading");
            assert_reports(
                &sandbox,
                &format!("{app} 2"),
                "a.c:11:23: runtime error: signed integer",
            );
        }
        assert_reports(&sandbox, "./app 4", "AddressSanitizer: heap-buffer-overflow");
        assert_reports(&sandbox, "./app 5", "runtime error: signed integer overflow");
        sandbox.run("timeout 120 ./app 3").assert_fails(66, "host-pointer-on-device");
    }
}

#[test]
fn the_host_is_sanitized_beside_the_virtual_gpu() {
    let sandbox = Sandbox::with_app(PROGRAM, &format!("--gpu {SANITIZERS}"));
    assert_eq!(sandbox.run("timeout 120 simrun exec ./app 0").success(), "63\n");
    assert_reports(&sandbox, "./app 4", "AddressSanitizer: heap-buffer-overflow");
    assert_reports(&sandbox, "./app 5", "runtime error: signed integer overflow");
}

#[test]
fn check_is_refused_beside_a_sanitizer() {
    let ran = Sandbox::new().write("a.c", PROGRAM).run("simcc --check -fsanitize=address -c a.c");
    ran.assert_fails(2, "--check cannot be combined with -fsanitize=");
}

#[test]
fn coverage_counts_the_lines_that_each_device_ran() {
    let source = "static int magnitude(int value) {
          if (value < 0)
            return -value;
          return value;
        }
        int main(void) {
          int total = 0;
          for (int device = 0; device < 3; device++) {
        #pragma omp target map(total) device(device)
            {
              total += magnitude(device);
            }
          }
          return total - 3;
        }";
    for (clang, isolation) in [(19, "none"), (22, "process")] {
        let script = format!(
            "SIMRUN_CC=clang-{clang} simcc -fprofile-instr-generate -fcoverage-mapping a.c -o app \
             && simrun exec --isolation {isolation} ./app \
             && llvm-profdata-{clang} merge default.profraw -o app.profdata \
             && llvm-cov-{clang} export -format=lcov app -instr-profile app.profdata"
        );
        let counts = Sandbox::new().write("a.c", source).shell(&script).success();
        for line in ["DA:3,0\n", "DA:4,3\n", "DA:11,3\n", "DA:14,1\n"] {
            assert!(counts.contains(line), "clang {clang}: no {line} in {counts}");
        }
    }
}
