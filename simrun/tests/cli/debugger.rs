//! gdb, started as `docs/toolchains.md` says.

use crate::sandbox::Sandbox;

/// Only the device's version of line 9 sees `where` as 1, and only the device's `data` holds a 7.
const PROGRAM: &str = "#include <omp.h>
int main(void) {
  int data[2] = {7, 0};
#pragma omp target enter data map(to : data)
  data[0] = 0;
#pragma omp target teams distribute parallel for map(always, from : data)
  for (int i = 1; i < 2; i++) {
    int where = !omp_is_initial_device();
    data[i] = where;
  }
  return data[1] != 42;
}
";

#[test]
fn gdb_stops_at_a_line_of_a_kernel_and_reads_and_writes_its_variables() {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", PROGRAM).write(
        "commands",
        r#"break app.c:9
        run
        printf "i %d, where %d, data %d\n", i, where, data[0]
        set variable where = 42
        delete
        continue"#,
    );
    for version in [19, 22] {
        sandbox.run(&format!("env SIMRUN_CC=clang-{version} simcc -g app.c -o app")).success();
        let session =
            sandbox.run("simrun exec --isolation none -- gdb -batch -x commands --args ./app");
        for expected in ["9\t    data[i] = where;", "i 1, where 1, data 7", "exited normally"] {
            assert!(session.stdout.contains(expected), "{}", session.shown());
        }
    }
}

#[test]
fn a_run_can_stop_at_its_first_finding_and_gdb_then_breaks_at_the_statement() {
    let source = r#"#include <stdio.h>
        int main(int count, char **words) {
          int a[2] = {0}, seen = 0;
        #pragma omp target map(alloc : a) map(seen)
          seen = count > 1 ? a[0] : (a[1] = 1);
          seen += a[1];
          puts("went on");
        }"#;
    let sandbox = Sandbox::with_app(source, "--check -g");
    sandbox.run("simrun exec ./app").assert_prints(66, "went on");
    let ran = sandbox.run("simrun exec --stop-at-finding ./app");
    assert!(ran.status == Some(66) && ran.stdout.is_empty(), "{}", ran.shown());
    let gdb = "simrun exec --stop-at-finding --isolation none -- gdb -batch -ex run -ex backtrace --args ./app";
    for (argument, place) in [("", "app.c:6"), ("in-kernel", "app.c:5")] {
        let session = sandbox.run(&format!("{gdb} {argument}"));
        assert!(
            session.stdout.contains("SIGTRAP") && session.stdout.contains(place),
            "{}",
            session.shown()
        );
    }
}
