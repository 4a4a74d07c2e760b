//! A whole sm_90 program on our runtime, with the virtual GPU's driver taken for NVIDIA's.

use std::os::unix::fs::symlink;
use std::process::Command;

use simrun_gpu_driver::testing::install;
use simrun_test_support::{cuda, runtime_folder, with_check_header};

/// Returns what the program prints. It must succeed, and break none of the driver's rules.
fn run(source: &str, flags: &str, variables: &[(&str, &str)]) -> String {
    let mut program = Command::new(cuda::nvidia_program("sm_90", flags, source));
    let (driver, runtime) = (install(), runtime_folder().join("libomptarget.so"));
    symlink(runtime, driver.path().join("libomptarget.so.19.1")).unwrap();
    program.env_clear().env("LD_LIBRARY_PATH", driver.path()).env("SIMRUN_PLUGINS", "cuda");
    program.env("OMP_TARGET_OFFLOAD", "mandatory").envs(variables.iter().copied());
    let output = program.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn settings(variables: &[(&str, &str)]) -> String {
    run(include_str!("../sources/settings.c"), "", variables)
}

#[test]
fn exit_handlers_and_device_destructors_run_before_the_driver_shuts_down() {
    let printed = run(include_str!("../sources/lifetime.cpp"), "-xc++ -fno-exceptions", &[]);
    assert_eq!(
        printed,
        ["7\n", &"destroyed on the host\n".repeat(2), &"destroyed on the device\n".repeat(2)]
            .concat()
    );
}

#[test]
fn environment_variables_size_launches_stacks_and_the_heap() {
    assert_eq!(settings(&[]), "782 teams of 128, shared 0, stack 1024, heap 8388608\n");
    let printed = settings(&[
        ("OMP_NUM_TEAMS", "10"),
        ("OMP_TEAMS_THREAD_LIMIT", "64"),
        ("LIBOMPTARGET_SHARED_MEMORY_SIZE", "4096"),
        ("LIBOMPTARGET_STACK_SIZE", "20000"),
        ("LIBOMPTARGET_HEAP_SIZE", "30000"),
    ]);
    assert_eq!(printed, "10 teams of 64, shared 4096, stack 20000, heap 30000\n");
}

#[test]
fn an_interop_object_has_the_context_and_a_stream_that_is_waited_for() {
    let source = with_check_header(include_str!("../../../../hardware/programs/interop_cuda.c"));
    assert_eq!(run(&source, "-DBYTES=1000", &[]), "ok\n");
}

#[test]
fn the_last_gpus_context_stays_current_unless_the_program_has_its_own() {
    for source in [
        include_str!("../../../../hardware/programs/context_stays_current.c"),
        include_str!("../../../../hardware/programs/own_cuda_context.c"),
    ] {
        assert_eq!(run(&with_check_header(source), "", &[]), "ok\n");
    }
}

#[test]
fn disabled_offloading_leaves_the_driver_alone() {
    assert_eq!(settings(&[("OMP_TARGET_OFFLOAD", "disabled")]), "the driver is not loaded\n");
}
