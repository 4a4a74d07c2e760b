//! MPI programs under MPICH and Open MPI.

use std::fmt::Display;
use std::process::Command;

use serde_json::Value;
use simrun_events::findings::Finding;

use crate::libraries::assert_each_call_is_checked;
use crate::sandbox::{Ran, Sandbox, eventually};

/// One of Debian's MPI libraries.
pub struct Mpi {
    /// What follows the dot in the names of its commands.
    name: &'static str,
    /// The variables with which its ranks talk through shared memory alone, on any machine.
    variables: &'static str,
}

pub const MPICH: Mpi = Mpi { name: "mpich", variables: "UCX_TLS=self,sm" };
const OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    variables: "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 \
        OMPI_MCA_btl=self,vader OMPI_MCA_plm=isolated OMPI_MCA_rmaps_base_oversubscribe=1 \
        OMPI_MCA_btl_vader_single_copy_mechanism=none",
};

impl Mpi {
    /// A sandbox with `tests/libraries`, in which one of those programs has been built into `app`.
    fn build(&self, program: &str, flags: &str) -> Sandbox {
        let sandbox = Sandbox::new();
        let line = format!("simrun cc -g -w {flags} libraries/{program} -o app {}", self.flags());
        sandbox.copy("tests/libraries").run(&line).success();
        sandbox
    }

    /// Runs `app` on two ranks, and leaves its findings in `report.json`.
    fn run(&self, sandbox: &Sandbox, options: &str, arguments: &str) -> Ran {
        let exec = format!("timeout 120 simrun exec --report report.json {options}");
        sandbox.run(&format!("{exec} {} ./app {arguments}", self.launcher(2)))
    }

    /// Runs `app`, which must have one finding, on the line that is marked with its argument.
    #[track_caller]
    fn finds(&self, sandbox: &Sandbox, options: &str, mistake: &str, kind: &str) -> Finding {
        let ran = self.run(sandbox, options, mistake);
        let findings = sandbox.report("report.json").findings;
        let [finding] = &findings[..] else { panic!("{mistake}: {}", ran.shown()) };
        let source = sandbox.read(finding.file.as_ref().unwrap());
        let line = source.lines().nth(finding.line.unwrap() as usize - 1).unwrap();
        let is_right = finding.kind.to_string() == kind && line.ends_with(&format!(" {mistake}"));
        assert!(is_right && ran.status == Some(66), "{mistake}: {}", ran.shown());
        finding.clone()
    }

    /// What its wrapper adds to a C compiler's command.
    pub fn flags(&self) -> String {
        let shown = Ran::of(Command::new(format!("mpicc.{}", self.name)).arg("-show")).success();
        shown.trim().split_once(' ').unwrap().1.to_owned()
    }

    /// The start of a command that runs a program on several ranks.
    pub fn launcher(&self, ranks: impl Display) -> String {
        format!("env {} mpiexec.{} -n {ranks}", self.variables, self.name)
    }
}

/// Ranks 1 and 3 each make a mistake. Given an argument, rank 2 then fails while the rest wait.
const MISTAKEN: &str = "#include <mpi.h>
#include <omp.h>
int main(int count, char **words) {
  int rank, local;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 1) omp_target_free(&local, 0);
  if (rank == 3) omp_target_free(&local, 0);
#pragma omp target map(from : local)
  local = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  if (count > 1 && rank == 2) return 1;
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Finalize();
}
";

fn built() -> Sandbox {
    built_from(include_str!("../../../examples/mpi/sum.c"))
}

fn built_from(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", source).run("env MPICH_CC=simcc mpicc.mpich -g app.c -o sum").success();
    sandbox
}

/// Runs a line that starts ranks. They talk through shared memory, and a hang ends the job.
fn run(sandbox: &Sandbox, line: &str) -> Ran {
    Ran::of(sandbox.command(line).env("MPIEXEC_TIMEOUT", "120").env("UCX_TLS", "self,sm"))
}

fn launch(sandbox: &Sandbox, arguments: &str) -> Ran {
    run(sandbox, &format!("mpiexec.mpich -n 4 simrun exec {arguments}"))
}

/// What the example prints if its ranks ran in these places.
fn output(places: [&str; 4]) -> String {
    let ranks = (0..).zip(places).map(|(rank, place)| format!("rank {rank} ran on {place}\n"));
    format!("total 499999500000\n{}", ranks.collect::<String>())
}

#[test]
fn each_rank_starts_only_the_device_that_it_uses() {
    let sandbox = built();
    sandbox.write("log.toml", "[program]\nenv = { LIBOMPTARGET_INFO = '16' }");
    let ran = launch(&sandbox, "--scenario log.toml ./sum");
    assert_eq!(ran.status, Some(0), "{}", ran.shown());
    assert_eq!(ran.stdout, output(["device 0", "device 1", "device 2", "device 3"]));
    let starts = ran.stderr.lines().filter_map(|line| line.split_once("started sim device "));
    let mut started: Vec<_> = starts.map(|(_, rest)| &rest[..1]).collect();
    started.sort_unstable();
    assert_eq!(started, ["0", "1", "2", "3"], "{}", ran.stderr);
}

#[test]
fn each_rank_has_its_own_report_and_trace_even_if_the_launcher_kills_it() {
    let sandbox = built_from(MISTAKEN);
    for ending in ["", "fail"] {
        let ran = launch(
            &sandbox,
            &format!("--report r{ending}.json --trace t{ending}.json ./sum {ending}"),
        );
        assert_eq!(ran.status == Some(66), ending.is_empty(), "{}", ran.shown());
        eventually(|| sandbox.path("tmp").read_dir().unwrap().next().is_none());
        for (rank, lines) in [&[][..], &[7], &[], &[8]].into_iter().enumerate() {
            let read = |kind| -> Value {
                serde_json::from_str(&sandbox.read(&format!("{kind}{ending}.rank{rank}.json")))
                    .unwrap()
            };
            let findings = read("r")["findings"].as_array().unwrap().clone();
            assert_eq!(findings.iter().map(|it| &it["line"]).collect::<Vec<_>>(), lines);
            let trace = read("t")["traceEvents"].to_string();
            assert!(trace.contains(&format!("sum, rank {rank}")), "{trace}");
            assert!(trace.contains("kernel app.c:9"), "{trace}");
        }
    }
}

#[test]
fn a_scenario_aims_a_fault_at_one_rank() {
    let sandbox = built();
    sandbox.copy("examples/mpi/broken_rank.toml");
    let ran = launch(&sandbox, "--scenario broken_rank.toml --devices 1 -- ./sum");
    assert_eq!(ran.stdout, output(["device 0", "device 0", "the host", "device 0"]));
    assert_eq!((ran.status, ran.stderr.matches("simrun: warning:").count()), (Some(0), 1));
}

#[test]
fn the_tasks_of_a_slurm_array_each_sweep_their_own_calls_of_several_ranks() {
    let sandbox = built();
    sandbox.copy("examples/mpi/sweep.sbatch");
    sandbox.script("bin/mpiexec", "exec mpiexec.mpich \"$@\"");
    let [first, second] = [1, 2].map(|task| {
        let path = "PATH=bin:$PATH";
        let array = format!("SLURM_PROCID=0 SLURM_ARRAY_TASK_ID={task} SLURM_ARRAY_TASK_COUNT=40");
        let report = run(&sandbox, &format!("sh -c '{path} {array} bash sweep.sbatch'")).success();
        let failed = report.lines().filter(|line| line.contains(": failing "));
        failed.map(str::to_owned).collect::<Vec<_>>()
    });
    assert!(first[0].contains("rank 0: ") && first[1].contains("rank 1: "), "{first:?}");
    assert!(!second.is_empty() && second.iter().all(|call| !first.contains(call)), "{second:?}");
}

#[test]
fn the_checker_knows_the_bytes_that_each_call_reads_and_writes() {
    for (mpi, flags, victim) in [(MPICH, "--check -O0", "first"), (OPEN_MPI, "--check -O1", "last")]
    {
        let sandbox = mpi.build("mpi.c", flags);
        let mut source = sandbox.read("libraries/mpi.c");
        if mpi.name == "openmpi" {
            source = source.replace("MPI(RANGE(0, 3), RANGE(32, 3), MPI_Allreduce_init_c", "");
            source = source.replace("WITH(MPI_Type_create_subarray_c", "");
        }
        assert_each_call_is_checked(&sandbox, &source, victim, |mode| mpi.run(&sandbox, "", mode));
        mpi.run(&sandbox, "--gpu-aware-mpi", "device").assert_prints(0, "");
    }
}

#[test]
fn each_call_takes_device_memory_in_a_plain_build_if_a_scenario_says_so() {
    for (mpi, flags) in [(MPICH, "--gpu -O0"), (OPEN_MPI, "")] {
        let sandbox = mpi.build("mpi.c", flags);
        sandbox.write("aware.toml", "gpu_aware_mpi = true");
        mpi.run(&sandbox, "--scenario aware.toml", "device").assert_prints(0, "");
    }
}

#[test]
fn mistakes_with_device_buffers_are_found() {
    for (mpi, flags) in [(MPICH, "--check"), (OPEN_MPI, "--check --gpu -O0")] {
        let (sandbox, aware) = (mpi.build("gpu_aware.c", flags), "--gpu-aware-mpi");
        mpi.run(&sandbox, aware, "").success();
        for size in ["small", "large"] {
            let help = mpi.finds(&sandbox, "", size, "device-pointer-on-host").help.unwrap();
            assert!(help.contains(aware), "{help}");
        }
        for (mistake, kind) in [
            ("host_reads", "device-pointer-on-host"),
            ("too_long", "out-of-bounds"),
            ("no_update_to", "stale-read"),
            ("no_update_from", "stale-read"),
            ("no_taskwait", "race"),
        ] {
            mpi.finds(&sandbox, aware, mistake, kind);
        }
    }
}

/// Only gfortran can read the modules of Debian's MPI libraries.
#[test]
fn each_interface_for_fortran_takes_device_memory() {
    let sandbox = Sandbox::new();
    sandbox.copy("tests/libraries");
    for mpi in [MPICH, OPEN_MPI] {
        let build =
            format!("mpif90.{} -g -w -fopenmp -no-pie libraries/gpu_aware.F90 -o app", mpi.name);
        sandbox.run(&build).success();
        assert_eq!(mpi.run(&sandbox, "--gpu-aware-mpi", "").success(), "ok\nok\n");
    }
    OPEN_MPI.finds(&sandbox, "", "first", "device-pointer-on-host");
}

/// It needs the module's routines and constants, and the addresses that MPI gives a meaning.
const FORTRAN_MODULE_USER: &str =
    "use mpi, only: mpi_init, mpi_finalize, mpi_allreduce, mpi_wtime, &
    mpi_in_place, mpi_integer, mpi_real, mpi_sum, mpi_comm_world, mpi_aint_add, mpi_address_kind
  implicit none
  integer :: ranks(2), error
  real :: half = 0.5
  call mpi_init(error)
  !$omp target map(from: ranks)
  ranks(1) = 1
  ranks(2) = 2
  !$omp end target
  call mpi_allreduce(mpi_in_place, ranks, 2, mpi_integer, mpi_sum, mpi_comm_world, error)
  call mpi_allreduce(mpi_in_place, half, 1, mpi_real, mpi_sum, mpi_comm_world, error)
  if (any(ranks /= [2, 4]) .or. half /= 1 .or. mpi_wtime() < 0) stop 1
  if (mpi_aint_add(8_mpi_address_kind, 4_mpi_address_kind) /= 12) stop 2
  call mpi_finalize(error)
end";

#[test]
fn a_missing_update_before_a_send_is_found_in_fortran() {
    let sandbox = Sandbox::new();
    sandbox.copy("tests/libraries");
    sandbox.write("uses.f90", FORTRAN_MODULE_USER);
    for mpi in [MPICH, OPEN_MPI] {
        let build = format!("env MPICH_FC=simfc OMPI_FC=simfc mpif90.{} --check -o app", mpi.name);
        sandbox.run(&format!("{build} uses.f90")).assert_prints(0, "");
        mpi.run(&sandbox, "", "").success();
        sandbox.run(&format!("{build} libraries/halo.F90")).assert_prints(0, "");
        mpi.run(&sandbox, "", "").success();
        mpi.finds(&sandbox, "", "no_update_from", "stale-read");
    }
}

#[test]
fn a_task_of_a_slurm_step_is_a_rank_and_a_batch_script_is_not() {
    let sandbox = Sandbox::new();
    for (step, report) in [("", "r.json"), ("SLURM_STEP_ID=0", "r.rank0.json")] {
        let slurm = format!("env SLURM_JOB_ID=7 SLURM_PROCID=0 {step}");
        sandbox.run(&format!("{slurm} simrun exec --report r.json true")).success();
        assert!(sandbox.path(report).exists(), "{report}");
    }
}

/// This is how an interpreter loads a solver, and its MPI with it.
#[test]
fn a_library_that_is_opened_locally_may_give_device_memory_to_mpi() {
    let sandbox = MPICH.build("gpu_aware.c", "-fPIC -shared");
    let opener = r#"#include <dlfcn.h>
        int main(int count, char **words) {
          int (*run)(int, char **) = dlsym(dlopen("./solver.so", RTLD_LAZY), "main");
          return run(count, words);
        }"#;
    sandbox.write("opener.c", opener).shell("mv app solver.so && gcc opener.c -o app").success();
    MPICH.run(&sandbox, "--gpu-aware-mpi", "").success();
}
