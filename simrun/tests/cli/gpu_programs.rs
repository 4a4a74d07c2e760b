//! The test programs give the right results on the virtual GPU, from each compiler that can build them
//! for a GPU.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use crate::sandbox::{Ran, Sandbox, in_repository};

/// What is special about some programs on any GPU. The hardware bundle reads the same file.
const SPECIAL: &str = include_str!("../../../hardware/programs.toml");

/// The programs that flang 22 cannot build for NVIDIA's GPUs.
const NOT_FROM_FLANG: [&str; 2] = [
    // It declares OpenMP's routines `external`, and the device runtime has only their names in C.
    "data",
    // Without optimisation it needs Fortran's runtime library on the device. With it, `thread_limit`
    // also counts the warp that runs a team's serial code, so a small limit leaves one thread.
    "teams",
];

/// The programs in some folders of the repository, by name.
fn programs_in(folders: &[&str]) -> BTreeMap<String, PathBuf> {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(in_repository(folder)).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    let sources = paths.filter(|path| path.extension().is_none_or(|ending| ending != "h"));
    sources.map(|path| (path.file_stem().unwrap().display().to_string(), path)).collect()
}

/// Builds programs with `--gpu` and runs each, with these variables. Returns how many there were.
fn check(variables: &str, level: &str, mut programs: BTreeMap<String, PathBuf>) -> usize {
    let special: toml::Table = SPECIAL.parse().unwrap();
    let about = |name: &str, key: &str| special.get(name)?.get(key);
    let for_nvidia = |name: &str, key: &str| {
        let by_vendor = about(name, key)?;
        by_vendor.get("nvidia").or(by_vendor.get("all"))?.as_str()
    };
    programs.retain(|name, _| for_nvidia(name, "left_out").is_none());
    let count = programs.len();

    let sandbox = Sandbox::new();
    let mut failures = String::new();
    for (name, source) in programs {
        // With no device this only builds it. `simrun test` would not compare what it prints.
        let mut test = sandbox.command(&format!("env {variables} simrun test --keep {name}"));
        let built =
            Ran::of(test.args(["--devices", "0"]).arg(&source).args(["--", "--gpu", level]));
        let executable = PathBuf::from(&name).join(source.file_name().unwrap()).join("main");

        let mut exec = sandbox.command("timeout 300 simrun exec --plugin sim-gpu");
        exec.arg(executable).env("OMP_TARGET_OFFLOAD", "mandatory");
        for (variable, value) in
            about(&name, "env").into_iter().flat_map(|it| it.as_table().unwrap())
        {
            exec.env(variable, value.as_str().unwrap());
        }
        let ran = Ran::of(&mut exec);
        let stdout = about(&name, "stdout").map_or("ok\n", |it| it.as_str().unwrap());
        // The virtual GPU explains a crash with a finding, where a real one names an error code.
        let status = if for_nvidia(&name, "error").is_some() { 66 } else { 0 };
        if (ran.status, &*ran.stdout) != (Some(status), stdout) {
            let report = if ran.status == Some(127) { built.stdout } else { ran.shown() };
            failures += &format!("{name}:\n{report}\n");
        }
        // The status is no measure here, since it is 2 for a program that runs no kernel.
        let checked = Ran::of(exec.env("SIMRUN_CHECK", "1"));
        if checked.stdout != stdout || (checked.status == Some(66)) != (status == 66) {
            failures += &format!("{name} with --check:\n{}\n", checked.shown());
        }
    }
    assert!(failures.is_empty(), "{failures}");
    count
}

fn check_clang(version: u32, level: &str) {
    let programs = programs_in(&["tests/programs", "hardware/programs", "tests/gpu/openmp"]);
    let count = check(&format!("SIMRUN_CC=clang-{version}"), level, programs);
    assert!(count >= 80, "only {count} programs");
}

#[test]
fn from_clang_19() {
    check_clang(19, "-O0");
}

#[test]
fn from_clang_19_optimised() {
    check_clang(19, "-O2");
}

#[test]
fn from_clang_22() {
    check_clang(22, "-O0");
}

#[test]
fn from_clang_22_optimised() {
    check_clang(22, "-O2");
}

#[test]
fn from_flang() {
    let mut programs = programs_in(&["tests/fortran", "tests/gpu/fortran"]);
    programs.retain(|name, _| !NOT_FROM_FLANG.contains(&&**name));
    for level in ["-O0", "-O2"] {
        assert_eq!(check("SIMRUN_CC=clang-22 SIMRUN_FC=flang-22", level, programs.clone()), 2);
    }
}

/// Builds the programs of some folders as a user of GCC would, and runs each unchanged.
fn check_gcc(model: &str, folders: &[&str]) {
    let sandbox = Sandbox::new();
    for level in ["-O0", "-O2"] {
        let flags = format!("{model} {level} -foffload-options=-lm -foffload-options=-fno-pic");
        for (name, source) in programs_in(folders) {
            let mut build = match source.extension().and_then(|ending| ending.to_str()) {
                None => sandbox.command(&format!("env CC=gcc 'OFFLOAD_FLAGS={flags}' sh")),
                Some("c") => sandbox.command(&format!("gcc {flags} -o main")),
                // Without inlining, a constructor needs an alias, which GCC 12 cannot write in PTX.
                Some("cpp") if level == "-O0" => continue,
                Some("cpp") => sandbox.command(&format!("g++ {flags} -o main")),
                Some(_) => sandbox.command(&format!("gfortran {flags} -o main")),
            };
            build.arg(if source.is_dir() { source.join("build.sh") } else { source });
            let built = Ran::of(build.arg("-lm"));
            assert_eq!(built.status, Some(0), "{name} {level}\n{}", built.shown());
            for check in ["", "--check"] {
                let ran = sandbox
                    .run(&format!("timeout 300 simrun exec {check} --plugin sim-gpu ./main"));
                assert_eq!(
                    (ran.status, &*ran.stdout),
                    (Some(0), "ok\n"),
                    "{name} {level}\n{}",
                    ran.shown()
                );
            }
        }
    }
}

#[test]
fn from_gcc_with_openmp() {
    check_gcc("-fopenmp", &["tests/gpu/openmp", "tests/gpu/fortran"]);
}

#[test]
fn from_gcc_with_openacc() {
    check_gcc("-fopenacc", &["tests/gpu/openacc"]);
}
