//! `examples/vectors` under CMake, CTest and Make: C and C++, a static and a shared library.

use crate::sandbox::Sandbox;

/// Builds the example with the settings and options given, and checks that its test passes.
fn built_with_cmake(settings: &str, options: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy("examples/vectors");
    sandbox.run(&format!("env {settings} cmake -S vectors -B build {options}")).success();
    sandbox.run(&format!("env {settings} cmake --build build")).success();
    let direct = sandbox.run("ctest --test-dir build -V").success();
    assert!(direct.contains("length 5, with 4 devices"), "{direct}");
    sandbox
}

#[test]
fn cmake_takes_one_word_and_ctest_follows_exec_and_env() {
    let sandbox = built_with_cmake(
        "",
        "-DCMAKE_C_COMPILER=simcc -DCMAKE_CXX_COMPILER=simcxx -DCMAKE_BUILD_TYPE=Release \
         -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON",
    );
    let with_two = sandbox.run("simrun exec --devices 2 -- ctest --test-dir build -V").success();
    assert!(with_two.contains("length 5, with 2 devices"), "{with_two}");

    sandbox.write("broken.toml", "[[fault]]\nop = 'init'\neffect = 'fail'");
    sandbox
        .script("ci", "eval \"$(simrun env --scenario broken.toml)\"; ctest --test-dir build -V");
    let broken = sandbox.run("./ci");
    broken.assert_fails(8, "Errors while running CTest");
    assert!(broken.stdout.contains("simrun: error: device 0"), "{}", broken.stdout);
}

#[test]
fn cmake_takes_two_words_and_clang_19() {
    let sandbox = built_with_cmake("SIMRUN_CC=clang-19 CC='simrun cc' CXX='simrun c++'", "");
    sandbox.run("cmake --install build --prefix installed").success();
    let dynamic = sandbox.run("readelf --dynamic installed/bin/check").success();
    let runpath = dynamic.lines().find_map(|line| line.split_once("runpath: [")).unwrap().1;
    assert!(runpath.split(':').all(|folder| folder.starts_with('/')), "{runpath}");
}

#[test]
fn cmake_takes_check_in_the_flags_of_compiler_and_linker() {
    built_with_cmake("CC=simcc CXX=simcxx CFLAGS=--check CXXFLAGS=--check LDFLAGS=--check", "");
}

#[test]
fn make_builds_and_tests() {
    let sandbox = Sandbox::new();
    sandbox.copy("examples/vectors");
    let line = "simrun exec --devices 1 -- make -s -C vectors CC=simcc CXX='simrun c++' test";
    assert_eq!(sandbox.run(line).success(), "length 5, with 1 devices\n");
}

/// A program that prints the kind of processor that its kernel was compiled for.
const WHICH_DEVICE: &str = r#"#include <stdio.h>
int main(void) {
  int is_gpu = 0;
#pragma omp target map(is_gpu)
  {
#ifdef __NVPTX__
    is_gpu = 1;
#else
    is_gpu = 0;
#endif
  }
  puts(is_gpu ? GPU : "cpu");
}"#;

#[test]
fn simrun_target_replaces_a_projects_offload_flags_and_a_failure_suggests_it() {
    let sandbox = Sandbox::new();
    sandbox.write("a.c", WHICH_DEVICE).write("outer flags", "-mp=gpu @inner -Xopenmp-target");
    sandbox.write("inner", r#"'-DGPU="gpu"' -fiopenmp -fopenmp-targets=spir64"#);
    let build = "simcc -Werror '@outer flags' -march=gfx90a -h omp a.c -o app";
    for target in ["cpu", "gpu"] {
        sandbox.run(&format!("env SIMRUN_TARGET={target} {build}")).success();
        assert_eq!(sandbox.run("simrun exec ./app").success().trim(), target);
    }
    let hint = "set SIMRUN_TARGET=cpu or SIMRUN_TARGET=gpu";
    sandbox.run(build).assert_fails(1, hint);
    sandbox.run(&format!("{build} --gpu")).assert_fails(2, hint);
    assert!(!sandbox.run("simcc a.c").stderr.contains(hint));
    let bad = sandbox.run(&format!("env SIMRUN_TARGET=sm_80 {build}"));
    bad.assert_fails(2, "SIMRUN_TARGET must be `cpu` or `gpu`, not `sm_80`");

    sandbox.write("a.f90", "!$omp target map(i)\ni = 1\n!$omp end target\nend");
    let build = "simfc -mp=gpu -gpu=cc80,mem:managed -Minfo=mp a.f90 -o app";
    sandbox.run(build).assert_fails(1, hint);
    sandbox.run(&format!("env SIMRUN_TARGET=cpu {build}")).assert_fails(0, "no managed memory");
    sandbox.run("simrun exec ./app").success();
}

#[test]
fn simrun_target_keeps_nvidias_unified_memory() {
    let source = "int main(void) {
          int value = 0, *pointers[] = {&value};
        #pragma omp target
          *pointers[0] = 1;
          return value - 1;
        }";
    let script = "SIMRUN_TARGET=cpu simcc -mp=gpu -gpu=cc90,mem:unified a.c && simrun exec ./a.out";
    Sandbox::new().write("a.c", source).shell(script).success();
}
