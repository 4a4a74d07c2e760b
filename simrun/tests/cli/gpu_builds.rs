//! `simrun cc --gpu` and its kin, and the programs that NVIDIA's own tools build.

use std::fs;

use simrun_image::{Target, first_image_in};
use simrun_ptx::embedded;
use simrun_test_support::cuda::cuda_home;

use crate::sandbox::{FORGOTTEN_MAP, Sandbox};

/// Its kernel calls `triple`, on which it succeeds only on a device.
const CALLER: &str = r#"
#include <omp.h>
#pragma omp declare target
int triple(int x);
#pragma omp end declare target
int main(void) {
  int x = 2;
#pragma omp target map(x)
  x = triple(x) + omp_is_initial_device();
  return x != 6;
}
"#;

const CALLEE: &str = "
#pragma omp declare target
int triple(int x) { return 3 * x; }
#pragma omp end declare target
";

fn with_sources() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("caller.c", CALLER).write("callee.c", CALLEE).write("wrong.c", FORGOTTEN_MAP);
    sandbox
}

fn image(sandbox: &Sandbox, program: &str) -> Vec<u8> {
    first_image_in(&fs::read(sandbox.path(program)).unwrap()).unwrap().to_vec()
}

/// The command of a user who has NVIDIA's tools, and links against the system's runtime.
fn stock(version: u32) -> String {
    let runtime =
        if version == 19 { "--libomptarget-nvptx-bc-path=/usr/lib/llvm-19/lib" } else { "" };
    format!(
        "clang-{version} -fopenmp --offload-arch=sm_90 '--cuda-path={}' -Wno-unknown-cuda-version \
         -L/usr/lib/llvm-19/lib {runtime}",
        cuda_home().display()
    )
}

#[test]
fn a_program_runs_when_started_directly_and_its_findings_have_lines() {
    let sandbox = with_sources();
    sandbox.run("simrun cc --gpu -Werror caller.c callee.c -o app").success();
    assert_eq!(Target::of(&image(&sandbox, "app")).to_string(), "sm_80 for the virtual GPU");
    sandbox.run("./app").success();
    sandbox.run("simrun c++ --gpu -xc++ wrong.c -o wrong").success();
    sandbox.run("./wrong").assert_fails(66, "wrong.c:5");
    sandbox.assert_no_temporary_files();
}

#[test]
fn a_link_follows_its_objects() {
    let sandbox = with_sources();
    for flags in ["--gpu", "--offload-arch=sm_80"] {
        sandbox.run(&format!("simrun cc {flags} -Werror -c caller.c callee.c")).success();
        sandbox.run("simrun cc -Werror caller.o callee.o -o app").success();
        sandbox.run("./app").success();
    }
}

#[test]
fn a_projects_own_flags_get_our_tools_unless_it_has_a_toolkit() {
    let sandbox = with_sources();
    let toolkit = format!("'--cuda-path={}' -Wno-unknown-cuda-version", cuda_home().display());
    for (flags, target) in [
        ("--offload-arch=sm_70", "sm_70 for the virtual GPU"),
        ("-fopenmp-targets=nvptx64", "sm_80 for the virtual GPU"),
        ("-fopenmp-targets=nvptx64 -Xopenmp-target -march=sm_90", "sm_90 for the virtual GPU"),
        ("--gpu --offload-arch=sm_86 --cuda-path=/absent", "sm_86 for the virtual GPU"),
        (&format!("--offload-arch=sm_90 {toolkit}"), "sm_90"),
    ] {
        sandbox.run(&format!("simrun cc {flags} caller.c callee.c -o app")).success();
        assert_eq!(Target::of(&image(&sandbox, "app")).to_string(), target, "{flags}");
        sandbox.run("simrun exec --plugin sim-gpu ./app").success();
    }
    let for_amd = sandbox.run("simrun cc --gpu --offload-arch=gfx90a caller.c");
    for_amd.assert_fails(2, "--gpu builds for NVIDIA's GPUs, but other options choose another");
}

#[test]
fn an_undefined_symbol_fails_the_link_if_a_kernel_can_reach_it() {
    let sandbox = with_sources();
    let only_for_host = "int triple(int x) { return 3 * x; }";
    let unreachable = CALLER.replace("int main", "#pragma omp declare target\nint f(void) { return triple(1); }\n#pragma omp end declare target\nint main");
    sandbox
        .write("host.c", only_for_host)
        .write("dead.c", unreachable.replace("triple(x) +", "6 +"));
    let failed = sandbox.run("simrun cc --gpu caller.c host.c -o app");
    failed.assert_fails(1, "undefined reference to `triple` in `__omp_offloading_");
    assert!(!sandbox.path("app").exists());
    sandbox.run("simrun cc --gpu dead.c host.c -o app").success();
    sandbox.run("./app").success();
    let twice = sandbox.run("simrun cc --offload-arch=sm_80 caller.c callee.c callee.c");
    twice.assert_fails(1, "another module defines this name too");
}

#[test]
fn a_program_with_more_constants_than_a_gpu_holds_is_refused() {
    let sandbox = Sandbox::new();
    let source = "#include <omp.h>
        char table[BYTES];
        #pragma omp allocate(table) allocator(omp_const_mem_alloc)
        #pragma omp declare target to(table)
        int main(int count, char **words) {
        #pragma omp target map(count)
          count = table[count];
          return count;
        }";
    sandbox.write("a.c", source).run("simrun cc --gpu -DBYTES=65000 a.c -o fits").success();
    sandbox.run("./fits").success();
    sandbox.run("simrun cc --gpu -DBYTES=66000 a.c -o large").success();
    let ran = sandbox.run("./large");
    assert!(ran.status != Some(0) && ran.stderr.contains("65536 bytes of constant"), "{ran:?}");
}

#[test]
fn check_instruments_the_host_and_marks_the_image() {
    let sandbox = with_sources();
    for version in [19, 22] {
        let cc = format!("env SIMRUN_CC=clang-{version} simrun cc --gpu -Werror");
        sandbox.run(&format!("{cc} --check -O1 -c caller.c")).success();
        sandbox.run(&format!("{cc} caller.o callee.c -o checked")).success();
        sandbox.run(&format!("{cc} caller.c callee.c -o plain")).success();
        let checked = image(&sandbox, "checked");
        assert!(embedded::is_checked(&checked) && !embedded::is_checked(&image(&sandbox, "plain")));
        let (device, host) =
            (embedded::modules_in(&checked).unwrap().concat(), sandbox.run("nm checked").success());
        assert!(host.contains("U __simrun_store4") && host.contains("U __tsan_init"), "{host}");
        assert!(!device.contains("__simrun_") && !device.contains("__tsan_"), "{device}");
        sandbox.run("./checked").success();
    }
}

#[test]
fn a_compiler_without_a_device_runtime_is_passed_over_or_named() {
    let sandbox = with_sources();
    let bare = "[ \"$1\" != -print-resource-dir ] || exec echo /bare/lib/clang/22\nexec /usr/bin/clang-22 \"$@\"";
    sandbox.script("bin/clang-22", bare);
    let with_bare = |line: &str| sandbox.shell(&format!("PATH=$PWD/bin:$PATH {line}"));
    assert!(with_bare("simrun cc --version").success().contains("clang version 22."));
    assert!(with_bare("simrun cc --gpu --version").success().contains("clang version 19."));
    let missing =
        "it has no device runtime for NVIDIA's GPUs: libomptarget-nvptx.bc is not in /bare/lib";
    with_bare("SIMRUN_CC=clang-22 simrun cc --gpu caller.c").assert_fails(2, missing);
    let alone =
        sandbox.shell("simrun=$(command -v simrun); PATH=$PWD/bin $simrun cc --gpu caller.c");
    alone.assert_fails(2, "apt install clang-19 clang-tools-19 libomp-19-dev");
}

#[test]
fn fortran_goes_to_gfortran_if_flang_has_no_device_runtime() {
    let sandbox = Sandbox::new();
    let about = "flang version 22.1.8\\nTarget: x86_64-linux-gnu\\nInstalledDir: /bare/bin\\n";
    sandbox.script("bin/flang-22", &format!("printf '{about}'"));
    sandbox.script("bin/clang-linker-wrapper", "").copy("tests/gpu/fortran/stencil.f90");
    sandbox.copy("tests/gpu/openacc/integral.f90");
    let fc = |args: &str| sandbox.shell(&format!("PATH=$PWD/bin:$PATH simrun fc --gpu {args}"));
    assert!(fc("--version").success().starts_with("GNU Fortran"));
    for args in ["stencil.f90", "-fopenacc integral.f90"] {
        fc(&format!("-O2 {args} -o app")).success();
        assert_eq!(sandbox.run("./app").success(), "ok\n");
        assert_eq!(sandbox.run("simrun exec ./app").success(), "ok\n");
    }
    let alone = sandbox.shell("simrun=$(command -v simrun); PATH=$PWD/bin $simrun fc --gpu a.f90");
    alone.assert_fails(2, "apt install gfortran gcc-offload-nvptx");
    alone.assert_fails(2, "flang-22: it has no device runtime");
}

#[test]
fn a_stock_program_with_debug_information_runs_and_its_findings_have_lines() {
    let sandbox = with_sources();
    for (version, level) in [(19, "-O0"), (19, "-O2"), (22, "-O0"), (22, "-O2")] {
        let clang = format!("{} -g {level}", stock(version));
        sandbox.run(&format!("{clang} caller.c callee.c -o app")).success();
        sandbox.run("simrun exec --plugin sim-gpu ./app").success();
        sandbox.run(&format!("{clang} wrong.c -o wrong")).success();
        sandbox.run("simrun exec --plugin sim-gpu ./wrong").assert_fails(66, "wrong.c:5");
    }
}

#[test]
fn a_stock_program_without_ptx_is_refused_with_what_to_do() {
    let sandbox = with_sources();
    let clang = stock(19);
    sandbox.run(&format!("{clang} -Qunused-arguments -c callee.c")).success();
    for (inputs, message) in [
        ("caller.c callee.o", "only machine code, and the virtual GPU runs PTX: compile and link"),
        ("-g caller.c callee.o", "only machine code for triple, and the virtual GPU runs PTX"),
    ] {
        sandbox.run(&format!("{clang} {inputs} -o app")).success();
        let ran = sandbox.run("simrun exec --plugin sim-gpu ./app");
        assert!(ran.status != Some(0) && ran.stderr.contains(message), "{}", ran.shown());
    }
}

#[test]
fn a_damaged_image_gives_an_error_or_text_and_never_a_panic() {
    let sandbox = with_sources();
    sandbox.run(&format!("{} -g -O2 wrong.c -o stock", stock(19))).success();
    sandbox.run("simrun cc --gpu -O2 wrong.c -o ours").success();
    for whole in ["stock", "ours"].map(|program| image(&sandbox, program)) {
        assert!(embedded::modules_in(&whole).unwrap().concat().contains("wrong.c\""));
        assert!(embedded::modules_in(&whole[..whole.len() / 2]).is_err());
        let damaged = (0..whole.len()).step_by(11).map(|at| {
            let mut bytes = whole.clone();
            bytes[at] = 0xff;
            embedded::modules_in(&bytes)
        });
        assert!(damaged.filter(Result::is_err).count() > 30);
    }
}

#[test]
fn only_a_real_use_of_rpc_is_refused() {
    let sandbox = with_sources();
    let call = "unsigned long long __llvm_omp_host_call(void *, void *, unsigned long);
        int triple(int x) {
        #ifdef __NVPTX__
          __llvm_omp_host_call(0, &x, sizeof x);
        #endif
          return 3 * x;
        }";
    sandbox.write("rpc.c", CALLEE.replace("int triple(int x) { return 3 * x; }", call));
    for level in ["-O0", "-O1"] {
        let cc = format!("env SIMRUN_CC=clang-22 simrun cc --gpu {level} caller.c");
        sandbox.run(&format!("{cc} callee.c -o quiet")).success();
        let ptx = embedded::modules_in(&image(&sandbox, "quiet")).unwrap().concat();
        assert!(ptx.contains("__llvm_rpc_client"), "{level}");
        sandbox.run("./quiet").success();
        sandbox.run(&format!("{cc} rpc.c -o calling")).success();
        sandbox.run("./calling").assert_fails(1, "calls the host through RPC");
    }
}
