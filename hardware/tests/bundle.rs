//! Builds bundles, and runs them on the virtual GPU's driver, taken for NVIDIA's.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use simrun_gpu_driver::testing::{LIBRARY_NAME, install};
use tempfile::TempDir;

/// An empty `only` means every program.
fn build(architecture: &str, only: &str, folder: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simrun-bundle"));
    command.args(["build", architecture, "--runtime", simrun::BUILT_RUNTIME]);
    command.args(["--only", only].iter().filter(|_| !only.is_empty()));
    command.current_dir(folder).output().unwrap()
}

fn unpacked(architecture: &str, only: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let built = build(architecture, only, folder.path());
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut tar = Command::new("tar");
    assert!(tar.args(["-xzf", "bundle.tar.gz"]).current_dir(&folder).status().unwrap().success());
    folder
}

/// Runs a bundle with no compiler in reach, and returns its exit status and all that it printed.
fn run(folder: &TempDir, variables: &[(&str, &Path)], options: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(folder.path().join("bundle/simrun-bundle"));
    command.args(["run", "--timeout", "600"]).args(options).current_dir(folder);
    let output = command.env_clear().envs(variables.iter().copied()).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Runs a bundle with a copy of the virtual GPU's driver in the place of NVIDIA's.
fn run_on_gpu(
    folder: &TempDir,
    has_unified_memory: bool,
    options: &[&str],
) -> (Option<i32>, String) {
    // Where `install` puts it, it might find a runtime in the folder above and give findings through that.
    let driver = folder.path().join("driver");
    fs::create_dir(&driver).unwrap();
    fs::copy(install().path().join(LIBRARY_NAME), driver.join(LIBRARY_NAME)).unwrap();
    let unified = Path::new(if has_unified_memory { "1" } else { "0" });
    run(folder, &[("LD_LIBRARY_PATH", &driver), ("SIMRUN_GPU_UNIFIED", unified)], options)
}

/// Puts a shell script in a program's place. It can run the program as `./real`.
fn replace(folder: &TempDir, program: &str, script: &str) {
    let folder = folder.path().join("bundle/programs").join(program);
    fs::copy(folder.join("main"), folder.join("real")).unwrap();
    fs::write(folder.join("main"), format!("#!/bin/sh\n{script}")).unwrap();
}

fn result(folder: &TempDir, file: &str) -> String {
    fs::read_to_string(folder.path().join("results").join(file)).unwrap()
}

/// The libraries that a bundle's files name, and that it does not hold.
fn libraries_from_the_machine(folder: &TempDir) -> BTreeSet<String> {
    let list = |script: &str| {
        let output = Command::new("sh").args(["-c", script]).current_dir(folder).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect::<BTreeSet<_>>()
    };
    let needed =
        "find bundle -type f -exec readelf -d {} + | sed -n 's/.*(NEEDED).*\\[\\(.*\\)]/\\1/p'";
    &list(needed) - &list("find bundle -printf '%f\\n'")
}

/// This is also the test that each program is right on the virtual GPU, with and without `--check`.
#[test]
fn the_whole_bundle_passes_with_the_virtual_gpu_on_both_sides() {
    let folder = unpacked("sm_90", "");
    let expected =
        ["ld-linux-x86-64.so.2", "libc.so.6", "libgcc_s.so.1", "libm.so.6", "libstdc++.so.6"];
    assert_eq!(Vec::from_iter(libraries_from_the_machine(&folder)), expected);

    let jobs = simrun::parallel::default_jobs().to_string();
    let (status, text) = run_on_gpu(&folder, false, &["--jobs", &jobs]);
    let others: Vec<_> = text.lines().filter(|line| !line.contains(" pass ")).collect();
    assert_eq!(status, Some(0), "{}", others.join("\n"));
    for (build, least) in [("clang-19", 75), ("clang-22", 75), ("flang", 2), ("gcc", 7)] {
        for (side, level) in [("simrun", 0), ("simrun", 2), ("virtual", 0), ("virtual", 2)] {
            let start = format!("{side} pass {build}-O{level}/");
            assert!(text.matches(&start).count() >= least, "{start}\n{text}");
        }
    }
    assert!(text.matches("virtual pass clang-22-O0/mistakes/").count() >= 18, "{text}");
    let compared = text.split_once("instructions: ").and_then(|it| it.1.split_once(" compared"));
    assert!(compared.unwrap().0.parse::<u32>().unwrap() > 500, "{text}");
    // Under plain libgomp the driver can make no finding, so a deadlock looks like any other failure.
    let differences: Vec<_> = others.iter().filter(|it| it.starts_with("differs ")).collect();
    assert!(!differences.is_empty(), "{text}");
    assert!(differences.iter().all(|it| it.contains("gcc-O0/mistakes/")), "{differences:?}");
    let timings = result(&folder, "timings.json");
    assert!(timings.contains("triad_4m") && timings.contains("fill_256mib"), "{timings}");
}

#[test]
fn a_gpu_with_unified_memory_runs_the_programs_that_need_it() {
    let folder = unpacked("sm_90", "unified_memory");
    let (status, text) = run_on_gpu(&folder, true, &[]);
    assert!(status == Some(0) && text.contains("simrun: 4 passed, 0 failed, 0 skipped"), "{text}");
}

#[test]
fn a_run_reports_each_program_on_each_side_and_what_differs() {
    let folder = unpacked("sm_90", "memcpy_zero_bytes,unified_memory,misaligned_load,overhead");
    // The real program runs first, so that the runtime has been loaded.
    replace(&folder, "clang-19-O0/memcpy_zero_bytes", "./real >/dev/null; echo wrong >&2; exit 1");
    replace(&folder, "clang-22-O0/memcpy_zero_bytes", r#"./real; [ "$SIMRUN_PLUGINS" != cuda ]"#);
    replace(&folder, "clang-22-O0/mistakes/misaligned_load", "exit 0");
    replace(&folder, "overhead", "exit 1");
    let (status, text) = run_on_gpu(&folder, false, &["--llvm", "bundle/runtime"]);
    assert_eq!(status, Some(1), "{text}");
    for expected in [
        "simrun pass clang-19-O2/memcpy_zero_bytes",
        "simrun FAIL clang-19-O0/memcpy_zero_bytes exit status 1: wrong",
        "simrun skip clang-19-O2/unified_memory this GPU has no unified shared memory",
        "llvm: 1 passed, 1 failed, 2 skipped",
        "virtual pass clang-22-O0/memcpy_zero_bytes",
        "DIFFERS clang-22-O0/memcpy_zero_bytes: exit status 1 after printing \"ok\\n\" on the real GPU",
        "simrun FAIL clang-22-O0/mistakes/misaligned_load it never reached the GPU",
        "virtual FAIL clang-22-O0/mistakes/misaligned_load it lacks its finding",
        "differences: 1 wrong, 0 allowed",
        "simrun FAIL overhead",
    ] {
        assert!(text.contains(expected), "{expected}\n{text}");
    }
    let result = |file| result(&folder, file);
    assert!(result("junit.xml").contains(r#"name="simrun on Simrun virtual GPU" tests="10""#));
    assert!(result("llvm-junit.xml").contains(r#"failures="1""#));
    assert!(result("virtual-junit.xml").contains(r#"failures="2""#));
    assert!(result("differences.json").contains(r#""subject": "clang-22-O0/memcpy_zero_bytes""#));
    assert!(result("timings.json").contains(r#""gpu": "Simrun virtual GPU""#));
}

#[test]
fn without_a_gpu_a_run_fails() {
    let folder = unpacked("gfx90a", "memcpy_zero_bytes");
    let (status, text) = run(&folder, &[("ROCR_VISIBLE_DEVICES", Path::new(""))], &[]);
    assert!(status == Some(2) && text.contains("error: found no GPU: "), "{text}");
}

#[test]
fn a_wrong_name_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (architecture, only, named) in [("h100", "copies", "h100"), ("sm_90", "copy", "copy")] {
        let output = build(architecture, only, folder.path());
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("{named:?}")));
    }
}

#[test]
fn timings_are_set_against_the_peer_and_the_driver() {
    let folder = unpacked("sm_90", "transfers");
    // Only the peer is given a workload's name. It crashes in one of them.
    let benchmark = "case $1 in\n\
        '') printf 'fill 3000\\nfill_driver 2000\\ncopy 500\\n' ;;\n\
        fill) echo fill 12000 ;;\n*) exit 9 ;;\nesac";
    replace(&folder, "transfers", benchmark);
    let (status, text) = run_on_gpu(&folder, false, &["--llvm", "bundle/runtime"]);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(status == Some(0) && words.ends_with("fill 3.00 0.250 1.500 copy 0.50 - -"), "{text}");
}

#[test]
fn every_program_builds_for_amd_or_is_left_out() {
    assert!(
        unpacked("gfx90a", "").path().join("bundle/programs/clang-19-O2/reductions/main").exists()
    );
}
