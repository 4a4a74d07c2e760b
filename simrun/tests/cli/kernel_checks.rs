//! `--check` as an option of the commands that run programs, and what it says of a race in a kernel.

use crate::sandbox::{Sandbox, WHERE};

/// Lacks a reduction on line 3, and succeeds whatever the sum is.
const LOST_UPDATES: &str = "int main(void) {
  int sum = 0;
#pragma omp target teams distribute parallel for map(sum)
  for (int i = 0; i < 300; i++)
    sum += i;
}
";

const NOTE: &str = "note: races inside kernels are found only on the virtual GPU";

#[test]
fn each_command_checks_a_plain_build_only_if_asked() {
    let sandbox = Sandbox::with_app(LOST_UPDATES, "--gpu");
    sandbox.run("simrun exec ./app").success();
    for command in ["exec", "profile"] {
        sandbox.run(&format!("simrun {command} --check ./app")).assert_fails(66, "error[race]");
    }
    sandbox.run("simrun exec --check env -i ./app").assert_fails(66, "error[race]");
    sandbox.run("simrun test --check app.c -- --gpu").assert_prints(1, "race at app.c:5");
    let explored = sandbox.run("simrun explore --check --seeds 2 ./app");
    explored.assert_prints(1, "race at app.c:5");
    explored.assert_prints(1, "reproduce: simrun exec --check -- ./app");
    sandbox.run("simrun sweep --check ./app").assert_fails(2, "race");
    let scenario = "[program]\ncommand = ['./app']\nenv = { SIMRUN_CHECK = '1' }";
    sandbox.write("s.toml", scenario).run("simrun s.toml").assert_prints(1, "race at app.c:5");
}

#[test]
fn a_race_has_both_threads_and_its_variable_and_can_be_suppressed() {
    let sandbox = Sandbox::with_app(LOST_UPDATES, "--gpu --check");
    sandbox.run("simrun exec --report r.json ./app").assert_fails(66, "use `sum`, one of them");
    let report = sandbox.report("r.json");
    let [race] = &report.findings[..] else { panic!("{report:?}") };
    let lines = [&race.other, &race.construct].map(|it| it.as_ref().map(|it| it.line));
    assert_eq!((race.line, lines, race.is_within_kernel), (Some(5), [Some(5), Some(3)], true));
    assert_eq!(race.notes[0].matches("GPU thread").count(), 2, "{}", race.rendered);
    sandbox.write("known", "race:sum").run("simrun exec --suppress known ./app").success();
}

#[test]
fn a_run_that_checks_nothing_is_no_pass() {
    let sandbox = Sandbox::with_app(WHERE, "");
    sandbox.run("simrun exec --check ./app").assert_fails(2, "kernels ran unchecked");
    sandbox.run("simrun explore --check ./app").assert_fails(2, "kernels ran unchecked");
    sandbox.run("simrun test --check app.c").assert_prints(2, "kernels ran unchecked");
    sandbox.run("simrun exec --check true").assert_fails(2, "nothing was checked");
    sandbox.run("simrun cc --gpu app.c -o for_gpu").success();
    sandbox.run("simrun exec --check ./for_gpu").success();
    sandbox.run("simrun exec --check sh -c './for_gpu && ./app'").assert_fails(2, "ran unchecked");
    sandbox
        .run("env OMP_TARGET_OFFLOAD=disabled simrun exec --check ./for_gpu")
        .assert_fails(2, "nothing was checked");
}

#[test]
fn a_checked_run_on_the_cpu_device_says_once_what_it_cannot_find() {
    let sandbox = Sandbox::with_app(LOST_UPDATES, "--check");
    sandbox.write("suite/a.c", WHERE).write("suite/b.c", WHERE);
    for (line, notes) in [
        ("exec sh -c './app && ./app'", 1),
        ("exec --check ./app", 1),
        ("explore --seeds 2 ./app", 1),
        ("test suite -- --check", 1),
        ("test suite/a.c -- --check --gpu", 0),
    ] {
        let ran = sandbox.run(&format!("simrun {line}"));
        let shown = ran.shown();
        assert_eq!((ran.status, shown.matches(NOTE).count()), (Some(0), notes), "{line}: {shown}");
    }
}

#[test]
fn a_link_keeps_the_checks_of_a_fortran_object() {
    let sandbox = Sandbox::new();
    sandbox.copy("tests/defects/no_reduction.F90");
    for compiler in ["flang-22", "gfortran"] {
        let fc = format!("SIMRUN_FC={compiler} simrun fc --gpu -g");
        let script = |check| {
            format!(
                "{fc} {check} -c no_reduction.F90 -o a.o && {fc} a.o -o app && simrun exec ./app"
            )
        };
        sandbox.shell(&script("--check")).assert_fails(66, "reduction(+: total)");
        let plain = sandbox.shell(&script(""));
        assert!(
            matches!(plain.status, Some(0 | 1)) && !plain.stderr.contains("simrun"),
            "{}",
            plain.shown()
        );
    }
}

/// Only if thread 64 takes its ticket before thread 0 do both write one cell.
const RACE_IN_SOME_ORDERS: &str = "#include <omp.h>
int main(void) {
  int tickets = 0, cell = 0;
#pragma omp target parallel num_threads(128) map(tickets, cell)
  if (omp_get_thread_num() % 64 == 0) {
    int ticket;
#pragma omp atomic capture
    ticket = tickets++;
    if (ticket == 0 && omp_get_thread_num() == 64 || omp_get_thread_num() == 0)
      cell = omp_get_thread_num();
  }
}
";

#[test]
fn explore_finds_a_race_that_needs_another_order_and_a_replay_checks_too() {
    let sandbox = Sandbox::with_app(RACE_IN_SOME_ORDERS, "--gpu");
    let ran = sandbox.run("simrun explore --check --seeds 8 --save saved ./app");
    ran.assert_prints(1, "2 different outcomes");
    let mut lines = ran.stdout.lines();
    let replay = lines.find_map(|line| line.trim().strip_prefix("reproduce: ")).unwrap();
    for _ in 0..3 {
        sandbox.run(replay).assert_fails(66, "error[race]");
    }
}

/// Prints the order in which the teams arrive, and that of the first team's warps.
const ARRIVALS: &str = r#"#include <omp.h>
#include <stdio.h>
int main(void) {
  int arrivals[16], count = 0;
#pragma omp target teams distribute parallel for num_teams(4) thread_limit(128) map(arrivals, count)
  for (int i = 0; i < 512; i++)
    if (i % 32 == 0) {
      int place;
#pragma omp atomic capture
      place = count++;
      arrivals[place] = i / 32;
    }
  for (int i = 0; i < 16; i++)
    if (IS_SHOWN(arrivals[i])) printf("%x", arrivals[i]);
  printf("\n");
}
"#;

#[test]
fn explore_varies_the_order_of_warps_and_that_of_blocks() {
    for shown in ["(warp < 4)", "(warp % 4 == 0)"] {
        let source = format!("#define IS_SHOWN(warp) {shown}\n{ARRIVALS}");
        crate::virtual_gpu::explore_and_replay(&Sandbox::with_app(&source, "--gpu --check -O1"));
    }
}

#[test]
fn a_wait_in_the_device_runtime_gets_no_advice_on_the_programs_loops() {
    let sandbox = Sandbox::new();
    sandbox
        .write("app.c", "#include <stdlib.h>\nint main(void) {\n#pragma omp target\nexit(0);\n}");
    sandbox.run("gcc -g -w -fopenmp -no-pie app.c -o app").success();
    let ran = sandbox.run("timeout 120 simrun exec ./app");
    ran.assert_fails(66, "a thread may have called `exit`");
    assert!(!ran.stderr.contains("help:"), "{}", ran.shown());
}
