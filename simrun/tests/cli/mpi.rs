//! `examples/mpi` under MPICH.

use std::fmt::Display;
use std::process::Command;

use serde_json::Value;

use crate::sandbox::{Ran, Sandbox, eventually};

/// One of Debian's MPI libraries.
pub struct Mpi {
    /// What follows the dot in the names of its commands.
    name: &'static str,
    /// The variables with which its ranks talk through shared memory alone, on any machine.
    variables: &'static str,
}

pub const MPICH: Mpi = Mpi { name: "mpich", variables: "UCX_TLS=self,sm" };

impl Mpi {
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
