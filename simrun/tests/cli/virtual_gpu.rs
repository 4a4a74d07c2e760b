//! Clang's programs on the virtual GPU: when it is chosen, its own findings, and each command.

use crate::sandbox::{FORGOTTEN_MAP, Sandbox};

/// Doubles an array, and prints a sum, where that ran, and how many devices there are.
const DOUBLES: &str = r#"#include <omp.h>
#include <stdio.h>
int main(void) {
  int x[100], on_host = 1;
  for (int i = 0; i < 100; i++) x[i] = i;
#pragma omp target teams distribute parallel for map(x, on_host)
  for (int i = 0; i < 100; i++) {
    x[i] *= 2;
    if (i == 0) on_host = omp_is_initial_device();
  }
  printf("%d on %s of %d\n", x[99], on_host ? "host" : "device", omp_get_num_devices());
}
"#;

/// Prints which of many threads wrote last, which depends on the order of the warps.
pub const LAST_THREAD: &str = r#"#include <stdio.h>
int main(void) {
  int last = -1;
#pragma omp target teams distribute parallel for num_teams(8) map(last)
  for (int i = 0; i < 1024; i++) {
#pragma omp atomic write
    last = i;
  }
  printf("%d\n", last);
}
"#;

/// Exits with 5 from a signal handler, once its endless kernel has had time to start.
pub const EXITS_DURING_KERNEL: &str = "#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
static void leave(int signal) { exit(5); }
int main(void) {
  for (int is_endless = 0; is_endless < 2; is_endless++) {
    if (is_endless) signal(SIGALRM, leave), alarm(1);
#pragma omp target
    for (volatile int goes_on = is_endless; goes_on;) {}
  }
}
";

fn built(source: &str) -> Sandbox {
    Sandbox::with_app(source, "--gpu -g -O1")
}

/// Builds the `app.c` of a sandbox for a real `sm_90` GPU, with the PTX that `-g` lists.
fn build_stock(sandbox: &Sandbox, flags: &str) {
    let cuda = simrun_test_support::cuda::cuda_home();
    let line = format!(
        "clang-19 -g -O1 -fopenmp {flags} '--cuda-path={}' -Wno-unknown-cuda-version \
         --libomptarget-nvptx-bc-path=/usr/lib/llvm-19/lib app.c -o stock",
        cuda.display()
    );
    sandbox.run(&line).success();
}

#[test]
fn it_is_offered_only_if_no_other_device_fits_or_it_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", DOUBLES);
    let both = "-fopenmp-targets=nvptx64,x86_64-pc-linux-gnu -Xopenmp-target=nvptx64 -march=sm_90";
    build_stock(&sandbox, both);
    let run =
        |options| sandbox.run(&format!("simrun exec {options} env LIBOMPTARGET_DEBUG=1 ./stock"));
    for (options, is_gpu) in [("", false), ("--plugin sim-gpu", true)] {
        let ran = run(options);
        ran.assert_prints(0, "198 on device of 4\n");
        assert_eq!(ran.stderr.contains("Simrun virtual GPU"), is_gpu, "{}", ran.shown());
    }
}

#[test]
fn it_stands_in_for_a_driver_without_gpus_but_not_for_one_that_fails() {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", DOUBLES);
    build_stock(&sandbox, "--offload-arch=sm_90");
    // The library has every function that ours has, and each gives one status.
    let driver = format!("{}/gpu/libcuda.so.1", sandbox.runtime());
    let with_status = |status: u32, options: &str| {
        let script = format!(
            r#"nm -D --defined-only '{driver}' | awk '$3 ~ /^cu/ {{ print "int " $3 "() {{ return {status}; }}" }}' |
               cc -shared -x c - -o libcuda.so.1 &&
               LD_LIBRARY_PATH=$PWD OMP_TARGET_OFFLOAD=mandatory simrun exec {options} ./stock"#
        );
        sandbox.shell(&script)
    };
    let (no_device, version_mismatch) = (100, 803);
    with_status(no_device, "").assert_prints(0, "198 on device of 4");
    with_status(version_mismatch, "")
        .assert_fails(1, "does not stand in for a real one whose driver fails");
    with_status(version_mismatch, "--plugin sim-gpu").assert_prints(0, "198 on device of 4");
    let cuda_alone = "env OMP_TARGET_OFFLOAD=mandatory simrun exec --plugin sim-gpu env SIMRUN_PLUGINS=cuda ./stock";
    sandbox.run(cuda_alone).assert_fails(1, "is that of the virtual GPU");
}

#[test]
fn kernels_reach_host_memory_only_if_the_program_requires_that() {
    built(FORGOTTEN_MAP).run("./app").assert_fails(66, "error[host-pointer-on-device]");
    let sandbox = built(&format!("#pragma omp requires unified_shared_memory\n{FORGOTTEN_MAP}"));
    sandbox.run("./app").success();
}

#[test]
fn a_stack_overflow_and_a_full_heap_name_the_variables_that_help() {
    let sandbox = built(
        "#include <stdlib.h>
        volatile int step = 1;
        #pragma omp declare target(step)
        int depth(int n) { return n ? depth(n - 1) + step : 0; }
        int main(int count, char **words) {
          int sum = 0;
        #pragma omp target map(sum)
          if (count == 1) sum = depth(200);
          else { volatile int *p = malloc(20 << 20); sum = *p = 200; }
          return sum != 200;
        }",
    );
    sandbox.run("./app").assert_fails(66, "set LIBOMPTARGET_STACK_SIZE");
    sandbox.run("env LIBOMPTARGET_STACK_SIZE=100000 ./app").success();
    sandbox.run("./app heap").assert_fails(66, "LIBOMPTARGET_HEAP_SIZE raises");
    sandbox.run("env LIBOMPTARGET_HEAP_SIZE=30000000 ./app heap").success();
}

#[test]
fn a_finding_has_its_variable_reaches_the_report_and_can_be_suppressed() {
    let sandbox = built(
        "int table[4];
        #pragma omp declare target(table)
        int main(int count, char **words) {
          int data[8];
        #pragma omp target map(data[0:4])
          (count == 1 ? data : table)[count + 3] = 1;
        }",
    );
    for (arguments, name) in [("", "data[0:4]"), ("x", "table")] {
        sandbox
            .run(&format!("simrun exec --report r.json ./app {arguments}"))
            .assert_fails(66, "out-of-bounds");
        let report = sandbox.report("r.json");
        let [finding] = &report.findings[..] else { panic!("{report:?}") };
        let variable = finding.variable.as_ref().and_then(|it| it.name.as_deref());
        let construct = finding.construct.as_ref().map(|it| it.line);
        assert_eq!(
            (finding.line, construct, variable, report.kernels),
            (Some(6), Some(5), Some(name), 1)
        );
    }
    sandbox.write("known", "out-of-bounds:app.c:6");
    sandbox.run("simrun exec --suppress known ./app").assert_fails(1, "CUDA_ERROR_ILLEGAL_ADDRESS");
}

#[test]
fn an_instruction_that_is_not_supported_stops_the_run_by_name() {
    let source = r#"int main(void) {
        #pragma omp target
          {
        #ifdef __NVPTX__
            __asm__ volatile("wgmma.fence.sync.aligned;");
        #endif
          }
        }"#;
    built(source).run("simrun exec sh -c './app || true'").assert_fails(2, "wgmma.fence");
}

#[test]
fn the_programs_own_crashes_handlers_and_children_are_left_alone() {
    let sandbox = built(
        r#"#include <signal.h>
        #include <stdlib.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static void leave(int signal) { _exit(7); }
        int main(int count, char **words) {
          if (count > 1) signal(SIGSEGV, leave);
        #pragma omp target
          {}
          int status;
          if (!fork()) exit(0);
          if (wait(&status) < 0 || status) return 1;
          return *(volatile int *)8;
        }"#,
    );
    assert_eq!([sandbox.run("./app").status, sandbox.run("./app x").status], [None, Some(7)]);
}

#[test]
fn a_signal_handler_can_exit_during_a_kernel() {
    assert_eq!(built(EXITS_DURING_KERNEL).run("timeout 120 ./app").status, Some(5));
}

#[test]
fn scenarios_set_its_devices_and_faults_and_judge_its_events() {
    let sandbox = built(DOUBLES);
    sandbox.write(
        "s.toml",
        "[program]\nsource = 'app.c'\nflags = ['--gpu']
        [[device]]\nprofile = 'a100'\n[[device]]\nmultiprocessors = 2\nmemory = '1 GiB'
        [[fault]]\nop = 'launch'\neffect = 'fail'
        [expect]\nstdout_contains = '198 on host of 2'
        events = [{ event = 'init', device = 0, count = 1 }, { event = 'init', device = 1, count = 0 }]",
    );
    sandbox.run("simrun s.toml").assert_prints(0, "PASS");
    let listing = sandbox.run("simrun devices --scenario s.toml --plugin sim-gpu").success();
    for expected in [
        "0: Simrun virtual GPU (sm_90, 40.0 GiB)",
        "multiprocessors: 108\n",
        "multiprocessors: 2\n",
    ] {
        assert!(listing.contains(expected), "{listing}");
    }
    sandbox.write("small.toml", "[[device]]\nmemory = 100");
    let ran = sandbox.run("simrun exec --scenario small.toml ./app");
    ran.assert_prints(0, "198 on host of 1");
    assert!(ran.stderr.contains("out of memory"), "{}", ran.shown());
}

#[test]
fn test_sweep_profile_and_traces_work_on_it() {
    let sandbox = built(DOUBLES);
    sandbox.write("suite/right.c", DOUBLES).write("suite/wrong.c", FORGOTTEN_MAP);
    let ran = sandbox.run("simrun test suite -- --gpu");
    ran.assert_prints(1, "host-pointer-on-device at wrong.c:5");
    ran.assert_prints(1, "1 passed");
    sandbox.run("simrun sweep --ignore ' on ' ./app").assert_prints(0, " handled");
    sandbox.run("simrun profile --trace t.json ./app").assert_prints(0, "app.c:6");
    assert!(sandbox.read("t.json").contains("Simrun virtual GPU"));
}

#[test]
fn faults_sweep_explore_and_profile_work_through_the_plugin_for_real_gpus() {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", DOUBLES);
    build_stock(&sandbox, "--offload-arch=sm_90");
    // Away from the runtime's folder, the virtual GPU's driver passes for NVIDIA's.
    sandbox.run(&format!("cp '{}/gpu/libcuda.so.1' .", sandbox.runtime())).success();
    let run = |command: &str, options: &str| {
        sandbox.shell(&format!(
            "LD_LIBRARY_PATH=$PWD simrun {command} --plugin cuda {options} ./stock"
        ))
    };
    run("exec", "").assert_prints(0, "198 on device of");
    run("exec", "--fault op=launch").assert_prints(0, "198 on host of");
    run("exec", "--fault op=from_device").assert_fails(1, "injected");
    run("sweep", "-v --ignore ' on '").assert_prints(0, "STOPPED failing from_device #1");
    run("explore", "--seeds 2").assert_prints(0, "one outcome");
    run("profile", "").assert_prints(0, "app.c:6");
}

#[test]
fn the_log_has_the_grid_that_ran_and_a_team_has_a_limit_of_shared_memory() {
    let sandbox = built(
        r#"#include <omp.h>
        #include <stdio.h>
        size_t omp_get_gprivate_limit(int, int);
        int main(void) {
          int teams, threads;
        #pragma omp target teams distribute parallel for map(from : teams, threads)
          for (int i = 0; i < 10000; i++)
            if (i == 0) teams = omp_get_num_teams(), threads = omp_get_num_threads();
          printf("(teams: %d, threads: %d)\n%zu %zu", teams, threads, omp_get_gprivate_limit(0, 0),
                 omp_get_gprivate_limit(omp_get_initial_device(), 0));
        }"#,
    );
    let ran = sandbox.run("env LIBOMPTARGET_INFO=16 ./app");
    let (grid, limits) = ran.stdout.split_once('\n').unwrap();
    ran.assert_fails(0, grid);
    assert_eq!(limits, "166912 0");
}

/// Has `explore` tell outcomes apart, and checks that each recording repeats its own.
pub fn explore_and_replay(sandbox: &Sandbox) {
    let ran = sandbox.run("simrun explore --seeds 4 --save saved ./app");
    ran.assert_prints(1, "different outcomes");
    let (mut expected, mut replays) = ("", 0);
    for line in ran.stdout.lines().map(str::trim) {
        expected = line.strip_prefix("actual ").unwrap_or(expected).trim_matches('"');
        if let Some(command) = line.strip_prefix("reproduce: ") {
            assert_eq!(sandbox.run(command).success().trim_end(), expected, "{}", ran.shown());
            replays += 1;
        }
    }
    assert!(replays > 0, "{}", ran.shown());
}

#[test]
fn a_seed_fixes_the_order_of_warps() {
    explore_and_replay(&built(LAST_THREAD));
}

#[test]
fn llvms_own_runtime_runs_on_its_driver() {
    let sandbox = Sandbox::new();
    let unified = format!("#pragma omp requires unified_shared_memory\n{FORGOTTEN_MAP}");
    let run = |source: &str, variables: &str| {
        sandbox
            .write("app.c", source)
            .run("env SIMRUN_CC=clang-19 simrun cc --gpu -g app.c -o app")
            .success();
        let path = format!("'LD_LIBRARY_PATH={}/gpu:/usr/lib/llvm-19/lib'", sandbox.runtime());
        sandbox.run(&format!("env {path} OMP_TARGET_OFFLOAD=mandatory {variables} ./app"))
    };
    let ran = run(DOUBLES, "LIBOMPTARGET_INFO=16");
    ran.assert_prints(0, "198 on device of 4");
    assert!(ran.stderr.contains("\"PluginInterface\" device 0 info"), "{}", ran.shown());
    run(FORGOTTEN_MAP, "").assert_fails(66, "app.c:5");
    run(&unified, "SIMRUN_GPU_UNIFIED=1").success();
    // It uses each device's streams from helper threads, without making their context current.
    let on_helpers = "int main(void) {
          int x[2] = {0};
          for (int round = 0; round < 8; round++) {
            int *own = x + round % 2;
        #pragma omp target nowait device(round % 2) map(own[:1]) depend(inout : own[0])
            own[0]++;
          }
        #pragma omp taskwait
          return x[0] != 4 || x[1] != 4;
        }";
    run(on_helpers, "").success();
}

#[test]
fn the_cuda_runtime_library_is_refused_as_out_of_scope() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "app.c",
        r#"#include <dlfcn.h>
        int main(void) {
          int (*ask)(void) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetExportTable");
          return ask(), 0;
        }"#,
    );
    sandbox.run("cc app.c -o app").success();
    sandbox
        .run("simrun exec --plugin sim-gpu ./app")
        .assert_fails(2, "out of the virtual GPU's scope");
}

#[test]
fn a_program_for_the_other_kind_of_virtual_device_is_not_tested() {
    let source = "#include <omp.h>
        int main(int count, char **words) {
          if (count > 1 && omp_get_num_devices() == 0) return 0;
        #pragma omp target
          ;
        }";
    let sandbox = Sandbox::new();
    sandbox
        .write("suite/app.c", source)
        .write("s.toml", "[program]\ncommand = ['./cpu']\nenv.SIMRUN_PLUGINS = 'sim-gpu'");
    sandbox.shell("simrun cc suite/app.c -o cpu && simrun cc --gpu suite/app.c -o gpu").success();
    for line in ["sim-gpu ./cpu", "sim-gpu ./cpu asks", "sim sh -c './gpu || true'"] {
        let ran = sandbox.run(&format!("simrun exec --plugin {line}"));
        ran.assert_fails(2, "no device can run this program");
    }
    sandbox.run("simrun s.toml").assert_fails(2, "was not tested");
    sandbox.run("simrun test --plugin sim-gpu suite").assert_prints(2, "1 could not be tested");
    sandbox.run("env OMP_TARGET_OFFLOAD=disabled simrun exec --plugin sim-gpu ./cpu").success();
}

#[test]
fn an_atomic_on_a_byte_may_use_the_whole_word_that_holds_it() {
    let source = "int main(int count, char **words) {
          char counts[3] = {0};
        #pragma omp target teams distribute parallel for map(counts)
          for (int i = 0; i < 9; i++)
        #pragma omp atomic
            counts[i % 3 + (count - 1) * 4]++;
          return counts[2] != 3;
        }";
    let sandbox = Sandbox::new();
    for level in ["-O0", "-O2"] {
        sandbox
            .write("app.c", source)
            .run(&format!("simrun cc --gpu {level} app.c -o app"))
            .success();
        sandbox.run("./app").success();
        sandbox.run("./app past").assert_fails(66, "error[out-of-bounds]");
    }
}
