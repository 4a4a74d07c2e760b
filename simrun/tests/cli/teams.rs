//! The teams and threads of kernels, in what only the virtual device promises.

use crate::sandbox::{Ran, Sandbox};

const MODES: [&str; 2] = ["process", "none"];

fn build(source: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("check.h", include_str!("../../../tests/programs/check.h"));
    sandbox.write("a.c", source).run(&format!("simrun cc -g {flags} a.c -o a")).success();
    sandbox
}

/// Runs the program after the words of `prefix`, in each isolation mode.
fn run(sandbox: &Sandbox, prefix: &str) -> [Ran; 2] {
    MODES.map(|mode| {
        sandbox.run(&format!("timeout 120 env {prefix} simrun exec --isolation {mode} ./a"))
    })
}

fn assert_prints(sandbox: &Sandbox, prefix: &str, expected: &str) {
    for ran in run(sandbox, prefix) {
        assert_eq!(ran.success(), expected, "{prefix}");
    }
}

#[test]
fn the_shape_depends_neither_on_the_machine_nor_on_how_libomp_reduces() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let processor = allowed.trim().split([',', '-']).next().unwrap();
    for source in [
        include_str!("../../../tests/programs/teams_as_asked.c"),
        include_str!("../../../tests/programs/teams_share_loops.c"),
        include_str!("../../../tests/programs/teams_threads_as_asked.c"),
        include_str!("../../../tests/programs/teams_wait_for_each_other.c"),
    ] {
        let sandbox = build(source, "-O1");
        for prefix in [
            &format!("KMP_FORCE_REDUCTION=tree taskset -c {processor}"),
            "KMP_FORCE_REDUCTION=critical OMP_NUM_THREADS=1",
            "KMP_FORCE_REDUCTION=atomic OMP_DYNAMIC=true",
        ] {
            assert_prints(&sandbox, prefix, "ok\n");
        }
    }
}

#[test]
fn settings_fill_in_for_absent_clauses_and_belong_to_the_device() {
    let source = r#"#include "check.h"
        #define SHAPE(construct) _Pragma(construct) _Pragma("omp parallel") \
          if (omp_get_team_num() + omp_get_thread_num() == 0) \
            printf("%dx%d<=%d ", omp_get_num_teams(), omp_get_num_threads(), omp_get_thread_limit());
        int main(void) {
          omp_set_num_teams(9);
          SHAPE("omp target teams")
          SHAPE("omp target teams num_teams(3) thread_limit(40)")
          SHAPE("omp target")
        #pragma omp target
          omp_set_num_teams(6), omp_set_teams_thread_limit(7);
          SHAPE("omp target teams")
          printf("%d\n", omp_get_max_teams());
        }"#;
    let sandbox = build(source, "");
    assert_prints(&sandbox, "OMP_NUM_THREADS=3", "1x3<=1024 3x40<=40 1x3<=1024 6x7<=7 9\n");
    let settings = "OMP_NUM_THREADS=3 OMP_NUM_TEAMS=50 OMP_TEAMS_THREAD_LIMIT=20 KMP_WARNINGS=0";
    assert_prints(&sandbox, settings, "50x20<=20 3x40<=40 1x3<=1024 6x7<=7 9\n");
}

#[test]
fn a_region_has_its_own_clause_up_to_the_limit() {
    let source = r#"#include "check.h"
        #define SIZE(construct) _Pragma(construct) \
          if (omp_get_thread_num() == 0) printf("%d ", omp_get_num_threads());
        int main(int count, char **arguments) {
        #pragma omp target
          {
            SIZE("omp parallel num_threads(5000)")
            SIZE("omp parallel num_threads(50) if(count > 1)")
            SIZE("omp parallel")
          }
        #pragma omp target teams num_teams(1) thread_limit(6)
        #pragma omp parallel
          if (omp_get_thread_num() == 0) omp_set_num_threads(2);
        #pragma omp target thread_limit(6)
          {
            omp_set_max_active_levels(2);
        #pragma omp parallel num_threads(2)
            SIZE("omp parallel num_threads(5)")
          }
        }"#;
    assert_prints(&build(source, ""), "OMP_NUM_THREADS=3", "1024 1 3 3 3 ");
}

#[test]
fn a_team_starts_in_an_implicit_task_with_fresh_settings() {
    let source = r#"#include "check.h"
        int main(void) {
          int wrong = 0;
        #pragma omp target teams num_teams(20) thread_limit(5) reduction(+ : wrong)
          {
            int in_task = 0;
        #pragma omp parallel if(0)
        #pragma omp task shared(in_task)
            in_task = omp_in_explicit_task();
            wrong += !in_task + omp_in_explicit_task() + (omp_get_max_threads() != 5);
            omp_set_num_threads(3);
          }
          printf("%d\n", wrong);
        }"#;
    assert_prints(&build(source, ""), "", "0\n");
}

#[test]
fn each_team_has_its_own_memory_and_sees_the_usual_default_device() {
    let source = r#"#include "check.h"
        void *llvm_omp_target_dynamic_shared_alloc(void);
        int main(void) {
          int wrong = 0;
        #pragma omp target teams num_teams(500) thread_limit(4) ompx_dyn_cgroup_mem(16) map(wrong)
        #pragma omp parallel
          {
            int *shared = llvm_omp_target_dynamic_shared_alloc(), own = omp_get_thread_num();
            shared[own] = omp_get_team_num();
        #pragma omp barrier
            if (shared[3 - own] != omp_get_team_num() || omp_get_default_device() != 0) wrong = 1;
          }
          printf("%d\n", wrong);
        }"#;
    assert_prints(&build(source, ""), "", "0\n");
}

#[test]
fn a_combined_loop_that_cannot_count_its_threads_runs_on_few() {
    // The system's number for a thread is no way to count threads on a GPU.
    let source = r#"#include "check.h"
        int gettid(void);
        static int thread[4 * 64];
        __attribute__((noinline)) int ask(void) { return omp_get_thread_num(); }
        #define THREADS_OF_LAST_TEAM(value) for (int round = 0; round < 2; round++) { \
          _Pragma("omp target teams distribute parallel for num_teams(4) thread_limit(64)") \
          for (int i = 0; i < 4 * 64; i++) thread[i] = value; \
          int threads = 1; \
          for (int i = 3 * 64 + 1; i < 4 * 64; i++) threads += thread[i] != thread[i - 1]; \
          if (round == 1) printf("%d ", threads); }
        int main(void) {
          THREADS_OF_LAST_TEAM(gettid())
        #ifdef ASKS
          THREADS_OF_LAST_TEAM(ask())
          THREADS_OF_LAST_TEAM(({ int (*volatile pointer)(void) = ask; pointer(); }))
        #endif
        }"#;
    for (flags, expected) in
        [("", "2 "), ("-DASKS", "2 64 64 "), ("-DASKS -O2 --check", "2 64 64 ")]
    {
        assert_prints(&build(source, flags), "OMP_NUM_THREADS=2", expected);
    }
}

#[test]
fn a_host_team_that_just_fills_the_machine_gets_one_sleeping_thread() {
    let source = r#"#include "check.h"
        int __kmpc_global_num_threads(void *);
        int main(int count, char **words) {
          int team = atoi(words[1]), sum = 0;
          for (int round = 0; round < 3; round++) {
        #pragma omp parallel num_threads(team) reduction(+ : sum)
            sum++;
        #pragma omp target map(sum)
            sum++;
          }
          CHECK(sum == 3 * (team + 1));
          printf("%d", __kmpc_global_num_threads(0) - team);
        }"#;
    for flags in ["", "--check"] {
        let sandbox = build(source, flags);
        let processors = simrun_sys::scheduler::processors();
        for team in [1, processors, processors + 1] {
            let added = if team > 1 && team == processors { "1" } else { "0" };
            assert_eq!(sandbox.run(&format!("simrun exec ./a {team}")).success(), added);
        }
    }
}

#[test]
fn a_crash_in_any_team_is_found_at_its_line() {
    let source = "#include <omp.h>
        #include <stdlib.h>
        int deep(volatile int *above) { volatile int here[999]; return deep(here) + *above; }
        int main(int count, char **arguments) {
          int team = atoi(getenv(\"TEAM\")), thread = atoi(getenv(\"THREAD\"));
        #pragma omp target teams num_teams(2)
          if (omp_get_team_num() == team) {
            if (thread < 0) deep(&team);
        #pragma omp parallel num_threads(8)
            if (omp_get_thread_num() == thread) *(volatile int *)8 = 1;
          }
        }";
    let sandbox = build(source, "");
    for team in 0..2 {
        for (thread, cause, line) in
            [(-1, "overflowed its stack", 3), (0, "wrote to", 10), (7, "wrote to", 10)]
        {
            for ran in run(&sandbox, &format!("TEAM={team} THREAD={thread}")) {
                let is_found =
                    ran.stderr.contains(cause) && ran.stderr.contains(&format!("a.c:{line}"));
                assert!(ran.status != Some(0) && is_found, "{}", ran.shown());
            }
        }
    }
}

#[test]
fn a_lack_of_threads_is_an_error_and_no_finding() {
    // The first kernel leaves the process that runs the second too little address space for more stacks.
    for construct in ["teams num_teams(2)", "parallel num_threads(64)"] {
        let source = format!(
            r#"#include "check.h"
            #include <sys/resource.h>
            int main(void) {{
            #pragma omp target
              {{
                long pages;
                fscanf(fopen("/proc/self/statm", "r"), "%ld", &pages);
                setrlimit(RLIMIT_AS, &(struct rlimit){{4096 * pages + (4 << 20), -1}});
              }}
            #pragma omp target {construct}
              puts("started");
            }}"#
        );
        for ran in run(&build(&source, ""), "") {
            assert!(ran.status == Some(2) && ran.stdout.is_empty(), "{}", ran.shown());
            assert!(
                ran.stderr.contains("cannot start the threads that a kernel asks for"),
                "{}",
                ran.shown()
            );
            assert!(!ran.stderr.contains("SIGABRT"), "{}", ran.shown());
        }
    }
}

#[test]
fn a_forked_child_starts_its_own_threads() {
    let source = r#"#include "check.h"
        #include <sys/wait.h>
        #include <unistd.h>
        static int count_teams(int device) {
          int teams = 0;
        #pragma omp target teams num_teams(40) reduction(+ : teams) device(device)
          teams++;
          return teams;
        }
        int main(void) {
          int status = -1;
          CHECK(count_teams(0) == 40);
          if (fork() == 0) _exit(count_teams(1));
          wait(&status);
          printf("%d\n", WEXITSTATUS(status));
        }"#;
    assert_prints(&build(source, ""), "", "40\n");
}

#[test]
fn the_checker_sees_a_race_of_any_thread() {
    let source = r#"#include "check.h"
        int main(void) {
          int a[2048] = {0}, b[1] = {0};
        #pragma omp target data map(a, b)
          {
        #pragma omp target teams num_teams(2) thread_limit(1024) nowait
        #pragma omp parallel
            {
              int own = omp_get_team_num() * 1024 + omp_get_thread_num();
              // Thread 0 touches nothing until the rest of its team have taken their recorders.
              if (own > 0) a[own] = 1;
        #pragma omp barrier
              if (own == 0) b[0] = 1;
            }
        #pragma omp target nowait
            b[0] = 2;
        #pragma omp taskwait
          }
        }"#;
    for ran in run(&build(source, "--check"), "") {
        assert!(ran.status != Some(0) && ran.stderr.contains("race"), "{}", ran.shown());
    }
    let ordered = source
        .replace("#pragma omp target nowait", "#pragma omp taskwait\n#pragma omp target nowait");
    assert_prints(&build(&ordered, "--check"), "", "");
}

#[test]
fn an_image_that_lists_no_libomp_gets_the_programs() {
    let sandbox = build(include_str!("../../../tests/programs/teams_as_asked.c"), "");
    // The image follows the program's own list of libraries in the file. It gets another in libomp's place.
    let mut bytes = std::fs::read(sandbox.path("a")).unwrap();
    let places = |bytes: &[u8], text: &[u8]| {
        Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at..].starts_with(text)))
    };
    let image = places(&bytes, b"\x7fELF")[1];
    let name = image + places(&bytes[image..], b"libomp.so.5\0")[0];
    bytes[name..name + 10].copy_from_slice(b"libm.so.6\0");
    std::fs::write(sandbox.path("a"), bytes).unwrap();
    assert_prints(&sandbox, "", "ok\n");
}
