//! Builds small bundles, and runs them on the virtual GPU's driver, taken for NVIDIA's.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use simrun_gpu_driver::testing::install;
use simrun_test_support::runtime_folder;
use tempfile::TempDir;

/// An empty `only` means every program.
fn build(architecture: &str, only: &str, folder: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simrun-bundle"));
    command.args(["build", architecture, "--runtime"]).arg(runtime_folder());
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
    command.arg("run").args(options).current_dir(folder);
    let output = command.env_clear().envs(variables.iter().copied()).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_run_reports_each_program_for_both_runtimes() {
    let folder = unpacked("sm_90", "memcpy_zero_bytes,reductions,unified_memory,overhead");
    let driver = install();
    // Two programs are made to fail. One runs first, so that it has loaded the runtime.
    let programs = folder.path().join("bundle/programs");
    fs::copy(programs.join("memcpy_zero_bytes/main"), programs.join("memcpy_zero_bytes/real"))
        .unwrap();
    for (name, first) in [("memcpy_zero_bytes", r#""${0%main}real" >/dev/null"#), ("overhead", "")]
    {
        let script = format!("#!/bin/sh\n{first}\necho wrong >&2\nexit 1");
        fs::write(programs.join(name).join("main"), script).unwrap();
    }
    let (status, text) =
        run(&folder, &[("LD_LIBRARY_PATH", driver.path())], &["--llvm", "bundle/runtime"]);
    assert_eq!(status, Some(1), "{text}");
    for expected in [
        "simrun pass reductions",
        "simrun FAIL memcpy_zero_bytes exit status 1: wrong",
        "simrun skip unified_memory this GPU has no unified shared memory",
        "llvm: 1 passed, 1 failed, 1 skipped",
        "simrun FAIL overhead",
    ] {
        assert!(text.contains(expected), "{text}");
    }
    let result = |file| fs::read_to_string(folder.path().join("results").join(file)).unwrap();
    assert!(result("junit.xml").contains(r#"name="simrun on Simrun virtual GPU" tests="3""#));
    assert!(result("llvm-junit.xml").contains(r#"failures="1""#));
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
    let (folder, driver) = (unpacked("sm_90", "transfers"), install());
    // Only the peer is given a workload's name. It crashes in one of them.
    let benchmark = "#!/bin/sh\ncase $1 in\n\
        '') printf 'fill 3000\\nfill_driver 2000\\ncopy 500\\n' ;;\n\
        fill) echo fill 12000 ;;\n*) exit 9 ;;\nesac";
    fs::write(folder.path().join("bundle/programs/transfers/main"), benchmark).unwrap();
    let (status, text) =
        run(&folder, &[("LD_LIBRARY_PATH", driver.path())], &["--llvm", "bundle/runtime"]);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(status == Some(0) && words.ends_with("fill 3.00 0.250 1.500 copy 0.50 - -"), "{text}");
}

#[test]
fn every_program_builds_for_nvidia_or_is_left_out() {
    assert!(unpacked("sm_90", "").path().join("bundle/programs/reductions/main").exists());
}

#[test]
fn every_program_builds_for_amd_or_is_left_out() {
    assert!(unpacked("gfx90a", "").path().join("bundle/programs/reductions/main").exists());
}
