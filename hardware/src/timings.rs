//! Running the benchmarks, which print a workload and its nanoseconds on each line.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use simrun::{Finished, Verdict};
use simrun_plugin_api::DeviceInfo;

use crate::manifest::Program;
use crate::process::Runtime;

/// Ends the name of a line that times the bare driver call for the workload before it.
const DRIVER_SUFFIX: &str = "_driver";
const TIMEOUT_FACTOR: u32 = 20;

#[derive(Serialize)]
pub struct Timings {
    gpu: String,
    details: String,
    nanoseconds: Vec<Workload>,
}

#[derive(Serialize)]
struct Workload {
    name: String,
    simrun: f64,
    llvm: Option<f64>,
    driver: Option<f64>,
}

impl Timings {
    pub fn new(gpu: &DeviceInfo) -> Self {
        Self { gpu: gpu.name.clone(), details: gpu.details.clone(), nanoseconds: Vec::new() }
    }

    /// Runs a benchmark, and returns whether it ran to its end on our runtime.
    pub fn measure(
        &mut self,
        benchmark: (&str, &Program),
        ours: &Runtime<'_>,
        llvm: Option<&Runtime<'_>>,
    ) -> Result<bool> {
        let (lines, finished) = time(ours, benchmark, None)?;
        for (name, simrun) in lines.iter().filter(|(name, _)| !name.ends_with(DRIVER_SUFFIX)) {
            // One process for each workload, so that a crash of the peer costs one figure.
            let peer = llvm.map(|llvm| time(llvm, benchmark, Some(name))).transpose()?;
            self.nanoseconds.push(Workload {
                name: name.clone(),
                simrun: *simrun,
                llvm: peer.and_then(|(lines, _)| find(&lines, name)),
                driver: find(&lines, &format!("{name}{DRIVER_SUFFIX}")),
            });
        }
        Ok(finished)
    }
}

type Lines = Vec<(String, f64)>;

fn find(lines: &Lines, name: &str) -> Option<f64> {
    lines.iter().find(|line| line.0 == name).map(|line| line.1)
}

fn time(
    runtime: &Runtime<'_>,
    (benchmark, program): (&str, &Program),
    workload: Option<&str>,
) -> Result<(Lines, bool)> {
    let timeout = runtime.timeout * TIMEOUT_FACTOR;
    let outcome = Runtime { timeout, ..runtime.clone() }.run(benchmark, program, workload)?;
    let finished = outcome.verdict() == Verdict::Passed;
    let Finished { ending, stdout, stderr } = outcome.finished;
    let (stdout, stderr) = (stdout.text(), stderr.text());
    if !finished {
        let (what, why) = (workload.unwrap_or(benchmark), stderr.lines().next());
        println!("{} FAIL {what} {ending}: {}", runtime.name(), why.unwrap_or(""));
    }
    let lines = stdout.lines().filter_map(|line| {
        let (name, nanoseconds) = line.split_once(' ')?;
        Some((name.to_owned(), nanoseconds.parse().ok()?))
    });
    Ok((lines.collect(), finished))
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:24}{:>14}{:>12}{:>12}", "workload", "microseconds", "/ LLVM", "/ driver")?;
        for Workload { name, simrun, llvm, driver } in &self.nanoseconds {
            let [llvm, driver] = [llvm, driver]
                .map(|other| other.map_or("-".into(), |other| format!("{:.3}", simrun / other)));
            writeln!(f, "{name:24}{:>14.2}{llvm:>12}{driver:>12}", simrun / 1000.0)?;
        }
        Ok(())
    }
}
