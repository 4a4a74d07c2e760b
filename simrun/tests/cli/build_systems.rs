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
