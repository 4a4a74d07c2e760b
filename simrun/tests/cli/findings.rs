//! How findings are shown, reported and suppressed.

use simrun_events::findings::{Kind, Report};

use crate::defects::DEFECTS;
use crate::sandbox::Sandbox;

/// Frees twice, ten times over, on the line that its argument chooses. Leaves one array mapped.
const FREES: &str = r#"#include <omp.h>
#include <signal.h>
#include <stdio.h>
int main(int count, char **words) {
  static int kept[25];
#pragma omp target enter data map(to : kept)
  void *d = omp_target_alloc(8, 0);
  omp_target_free(d, 0);
  for (int i = 0; i < 10; i++) {
    if (*words[1] == 'a') omp_target_free(d, 0);
    if (*words[1] == 'b') omp_target_free(d, 0);
  }
  if (count > 2) raise(SIGKILL);
  puts("done");
}
"#;

fn built(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", source).run("simrun cc -g app.c -o app").success();
    sandbox
}

fn lines(sandbox: &Sandbox) -> Vec<u32> {
    let report = Report::read(&sandbox.path("r.json")).unwrap();
    let mut lines: Vec<_> = report.findings.iter().map(|it| it.line.unwrap()).collect();
    lines.sort_unstable();
    lines
}

/// What a program of `tests/defects` prints when it is run directly.
pub fn shown(name: &str, flags: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write(name, std::fs::read(format!("{DEFECTS}/{name}")).unwrap());
    sandbox.run(&format!("env SIMRUN_CC=clang-19 simrun cc {flags} {name} -o app")).success();
    sandbox.run("./app").shown()
}

#[test]
fn a_finding_shows_the_line_the_construct_and_the_fix() {
    let filters = [("0x[0-9a-f]+", "ADDRESS"), ("offloading_[0-9a-f]+_[0-9a-f]+", "offloading_ID")];
    insta::with_settings!({ filters => filters }, {
        insta::assert_snapshot!("host_pointer", shown("pointer_not_mapped.c", "-g"));
        insta::assert_snapshot!("without_debug_information", shown("pointer_not_mapped.c", "-g0"));
    });
}

#[test]
fn repeats_are_merged_and_the_program_goes_on() {
    let sandbox = built(FREES);
    let ran = sandbox.run("simrun exec --report r.json ./app a");
    assert_eq!((ran.status, &*ran.stdout), (Some(66), "done\n"));
    assert_eq!(ran.stderr.matches("invalid-free").count(), 1);
    let report: serde_json::Value = serde_json::from_str(&sandbox.read("r.json")).unwrap();
    assert_eq!(report["version"], 1);
    assert_eq!(report["findings"][0]["kind"], "invalid-free");
    assert_eq!(report["mappings_at_exit"][0]["name"], "kept");
    assert_eq!(report["mappings_at_exit"][0]["bytes"], 100);
}

#[test]
fn a_report_survives_a_kill_and_a_later_run_replaces_it() {
    let sandbox = built(FREES);
    assert_eq!(sandbox.run("simrun exec --report r.json ./app a kill").status, Some(66));
    assert_eq!(lines(&sandbox), [10]);
    sandbox.run("simrun exec --report r.json ./app clean").success();
    assert_eq!(lines(&sandbox), [0; 0]);
    sandbox.run("simrun exec --report none/r.json ./app a").assert_fails(2, "none/r.json");
}

#[test]
fn children_share_a_report() {
    let sandbox = built(FREES);
    sandbox.run("simrun exec --report r.json sh -c 'cd tmp; ../app a & ../app b & ../app b; wait'");
    assert_eq!(lines(&sandbox), [10, 11]);
}

#[test]
fn a_suppressed_case_is_no_finding() {
    let sandbox = built(FREES);
    sandbox.write("rules", "# On purpose\ninvalid-free:app.c:10\nrace:main\n");
    assert_eq!(sandbox.run("simrun exec --suppress rules ./app a").status, Some(0));
    assert_eq!(sandbox.run("simrun exec --suppress rules ./app b").status, Some(66));
    sandbox.write("rules", "\nfree:main\n");
    sandbox.run("simrun exec --suppress rules ./app a").assert_fails(2, "rules:2: `free` is none");
}

#[test]
fn the_programs_own_handler_gets_its_own_faults() {
    let sandbox = built(
        r#"#include <omp.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
static sigjmp_buf back;
static void recover(int signal) { siglongjmp(back, 1); }
int main(void) {
  signal(SIGSEGV, recover);
  volatile int *device = omp_target_alloc(4, 0), *volatile null = 0;
  if (!sigsetjmp(back, 1)) *null = 1;
  puts("recovered");
  return *device;
}"#,
    );
    let ran = sandbox.run("simrun exec --report r.json ./app");
    assert_eq!((ran.status, &*ran.stdout), (Some(66), "recovered\n"));
    let report = Report::read(&sandbox.path("r.json")).unwrap();
    assert_eq!(report.findings[0].kind, Kind::DevicePointerOnHost);
}

#[test]
fn a_test_with_a_finding_fails_and_shows_it() {
    let ran = Sandbox::new()
        .write("frees.c", FREES.replace("*words[1]", "'a'"))
        .run("simrun test frees.c -- -g");
    assert_eq!(ran.status, Some(1));
    for text in ["FINDING", "invalid-free at frees.c:10"] {
        assert!(ran.stdout.contains(text), "{}", ran.shown());
    }
}
