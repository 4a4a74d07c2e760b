//! Whole gfx90a programs on our runtime.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use simrun_test_support::hsa::{Report, amd_program, install};
use simrun_test_support::{runtime_folder, with_check_header};

use crate::rig::TWO_GPUS;

const SAXPY: &str = include_str!("../sources/saxpy.c");
const UNIFIED: &str = include_str!("../sources/unified.c");

struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
    /// The stand-in's, unless the program ended with no exit handlers.
    report: Option<Report>,
}

/// Runs a source's gfx90a build with offloading mandatory, and this folder on the loader's path.
fn run(source: &str, folder: &Path, variables: &[(&str, &str)]) -> Run {
    let runtime = runtime_folder().join("libomptarget.so");
    symlink(runtime, folder.join("libomptarget.so.19.1")).unwrap();
    let mut program = Command::new(amd_program("gfx90a", "", source));
    program.env_clear().env("LD_LIBRARY_PATH", folder).env("OMP_TARGET_OFFLOAD", "mandatory");
    let output = program.envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(!stderr.contains("HSA stand-in:"), "{stderr}");
    let report = std::fs::read_to_string(folder.join("report")).ok();
    Run {
        status: output.status.code(),
        stdout,
        stderr,
        report: report.as_deref().map(Report::parse),
    }
}

/// Likewise on the stand-in, which runs the kernels of the source's x86-64 image.
fn run_on_stand_in(source: &str, settings: &str, variables: &[(&str, &str)]) -> Run {
    let folder = install();
    let [host_kernels, report] = ["host_kernels.so", "report"].map(|file| folder.path().join(file));
    let flags = "-O2 -fopenmp -fopenmp-version=51 -fopenmp-targets=x86_64-pc-linux-gnu";
    std::fs::write(
        &host_kernels,
        simrun_test_support::device_image(simrun_test_support::build("clang-19", flags, source)),
    )
    .unwrap();
    let settings =
        format!("{settings}\nhost_kernels={}\nreport={}", host_kernels.display(), report.display());
    run(source, folder.path(), &[variables, &[("HSA_STAND_IN", &settings)]].concat())
}

#[test]
fn a_program_runs_on_the_gpu_and_its_destructor_at_exit() {
    let run = run_on_stand_in(SAXPY, TWO_GPUS, &[("OMP_DEFAULT_DEVICE", "1")]);
    let report = run.report.as_ref().expect(&run.stderr);
    assert_eq!((run.status, &*run.stderr), (Some(0), ""));
    assert_eq!(run.stdout, "2 devices, 1 199, 5, -xxxxxxx\n");
    let [region, destructor] = &report.dispatches[..] else { panic!("{report:?}") };
    assert_eq!((region.grid, region.threads), ([104 * 8 * 256, 1, 1], [256, 1, 1]));
    assert_eq!(destructor.kernel, "amdgcn.device.fini");
    let large: Vec<_> = report.copies.iter().filter(|copy| copy.ends_with("2000000")).collect();
    assert_eq!(large, ["up locked 2000000", "up locked 2000000", "down locked 2000000"]);
    assert_eq!((report.calls["hsa_queue_create"], report.calls["hsa_amd_memory_fill"]), (1, 1));
    assert!(!report.live.contains_key("executables") && !report.live.contains_key("locks"));
}

#[test]
fn environment_variables_size_launches_and_stacks() {
    let variables = [
        ("OMP_NUM_TEAMS", "10"),
        ("OMP_TEAMS_THREAD_LIMIT", "128"),
        ("LIBOMPTARGET_SHARED_MEMORY_SIZE", "4096"),
        ("LIBOMPTARGET_STACK_SIZE", "20000"),
    ];
    let run = run_on_stand_in(SAXPY, "", &variables);
    let report = run.report.as_ref().expect(&run.stderr);
    let [region, destructor] = &report.dispatches[..] else { panic!("{}", run.stderr) };
    assert_eq!((region.grid[0], region.threads[0], region.group_bytes), (1280, 128, 4096));
    assert_eq!(destructor.private_bytes, 20000);

    let allocating =
        with_check_header(include_str!("../../../../hardware/programs/device_malloc.c"));
    let run = run_on_stand_in(&allocating, "", &[("LIBOMPTARGET_HEAP_SIZE", "9999999999")]);
    assert_fatal(&run, &["a heap of 9999999999 bytes (LIBOMPTARGET_HEAP_SIZE)"]);
}

#[test]
fn unified_shared_memory_copies_nothing_and_needs_xnack() {
    let run = run_on_stand_in(UNIFIED, "gpus=gfx90a:sramecc+:xnack+", &[]);
    let report = run.report.as_ref().expect(&run.stderr);
    assert_eq!((run.status, &*run.stdout, &*run.stderr), (Some(0), "41\n", ""));
    assert_eq!(report.dispatches.len(), 1);
    assert!(report.copies.iter().all(|copy| copy.starts_with("up") && copy != "up 4"));
    assert!(report.copies.contains(&"up 8".into()), "the link variable gets the host's address");
    assert_fatal(&run_on_stand_in(UNIFIED, "", &[]), &["unified_shared_memory"]);
}

#[test]
fn an_mi300a_shares_memory_and_another_gpu_does_so_on_request() {
    let (shared, copied) = ("41 shared host\n", "41 copied device\n");
    // Its generic ID lets the stand-in's MI300 run the gfx90a build.
    for (settings, asked, expected) in [
        ("gpus=gfx942:xnack+/gfx90a\nchip=29856", "", shared),
        ("gpus=gfx942:xnack-/gfx90a\nchip=29856", "1", copied),
        ("gpus=gfx942:xnack+/gfx90a\nchip=29857", "", copied),
        ("gpus=gfx90a:xnack+", "1", shared),
    ] {
        let source = include_str!("../sources/zero_copy.c");
        let run = run_on_stand_in(source, settings, &[("OMPX_APU_MAPS", asked)]);
        assert_eq!((&*run.stdout, &*run.stderr), (expected, ""), "{settings}");
        let copies = run.report.unwrap().copies;
        assert_eq!(copies.contains(&"up 4000".into()), expected == copied, "{copies:?}");
    }
}

#[test]
fn a_fault_strikes_a_gpu_whose_plugin_is_named() {
    let config = r#"{"devices": [{}], "faults": [{"op": "from_device", "effect": "fail"}]}"#;
    let run = run_on_stand_in(SAXPY, "", &[("SIMRUN_PLUGINS", "hsa"), ("SIMRUN_SIM", config)]);
    assert_fatal(&run, &["Stand-in GPU", "injected"]);
}

#[test]
fn a_wait_spins_for_as_long_as_the_user_allows() {
    for (microseconds, kind) in [("", "spinning"), ("0", "sleeping")] {
        let variables = [("LIBOMPTARGET_AMDGPU_STREAM_BUSYWAIT", microseconds)];
        let waits = run_on_stand_in(SAXPY, "", &variables).report.unwrap().waits;
        assert_eq!(Vec::from_iter(waits.keys()), [kind]);
    }
}

#[test]
fn an_interop_object_has_the_agent_and_a_queue_that_is_waited_for() {
    let source = include_str!("../../../../hardware/programs/interop_hsa.c");
    let run = run_on_stand_in(&with_check_header(source), "", &[]);
    assert_eq!((run.status, &*run.stdout, &*run.stderr), (Some(0), "ok\n", ""));
    assert_eq!(run.report.unwrap().calls["hsa_queue_destroy"], 1);
}

#[test]
fn a_forked_child_never_touches_the_driver() {
    let run = run_on_stand_in(include_str!("../sources/fork.c"), "", &[]);
    assert_eq!((run.status, &*run.stdout), (Some(0), "0 0x100 2\n"), "{}", run.stderr);
    assert_eq!(run.stderr.matches("simrun:").count(), 1, "{}", run.stderr);
    assert!(run.stderr.contains("a forked child cannot use"), "{}", run.stderr);
}

#[track_caller]
fn assert_fatal(run: &Run, texts: &[&str]) {
    assert_eq!((run.status, &*run.stdout), (Some(1), ""), "{}", run.stderr);
    assert!(run.stderr.starts_with("simrun: error:"), "{}", run.stderr);
    assert!(texts.iter().all(|text| run.stderr.contains(text)), "{}", run.stderr);
}

#[test]
fn a_memory_fault_ends_the_program_with_its_cause() {
    let run = run_on_stand_in(SAXPY, "fault=memory", &[("OMP_TARGET_OFFLOAD", "default")]);
    assert_fatal(&run, &["a memory fault at 0xbad000"]);
}

#[test]
fn another_gpu_is_named_beside_the_image() {
    let run = run_on_stand_in(SAXPY, "gpus=gfx1100", &[]);
    assert_fatal(&run, &["gfx90a", "gfx1100"]);
}

#[test]
fn with_no_driver_the_message_names_the_image_and_what_the_machine_offers() {
    let folder = tempfile::tempdir().unwrap();
    // On a machine that has a GPU, this hides it.
    let run = run(SAXPY, folder.path(), &[("ROCR_VISIBLE_DEVICES", "")]);
    assert_fatal(&run, &["gfx90a", "hsa", "x86-64"]);
    assert!(run.stderr.contains("hsa_init failed") || run.stderr.contains("finds no GPU"));
}
