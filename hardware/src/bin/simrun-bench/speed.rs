//! The workloads of a program, alone and four at once.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::runtimes::{Bench, OURS, duration, numbers, print_head};

const AT_ONCE: usize = 4;

/// Builds a program, and asks it for its workloads unless some are chosen.
fn workloads(bench: &Bench, program: &str, only: &[String]) -> Result<Vec<String>> {
    bench.build(program, &[])?;
    workloads_of(bench, program, only)
}

/// The same for a program that has been built.
pub fn workloads_of(bench: &Bench, program: &str, only: &[String]) -> Result<Vec<String>> {
    if !only.is_empty() {
        return Ok(only.to_vec());
    }
    let output = bench.command(OURS[1], 4, program).output()?;
    ensure!(output.status.success(), "{program}.c fails on Simrun");
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.lines().filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect())
}

pub fn alone(bench: &Bench, program: &str, only: &[String]) -> Result<()> {
    print_head("Each operation");
    for name in workloads(bench, program, only)? {
        bench.compare(&name, duration, |runtime| {
            Ok(numbers(bench.command(runtime, 4, program).arg(&name))?.pop())
        })?;
    }
    Ok(())
}

pub fn crowded(bench: &Bench, only: &[String]) -> Result<()> {
    print_head("Four programs at once, in all");
    for name in workloads(bench, "overhead", only)? {
        bench.compare(&name, duration, |runtime| {
            let start = Instant::now();
            let spawn = |_| bench.command(runtime, 4, "overhead").arg(&name).spawn();
            let mut all_right = true;
            for mut child in (0..AT_ONCE).map(spawn).collect::<Result<Vec<_>, _>>()? {
                all_right &= child.wait()?.success();
            }
            Ok(all_right.then(|| start.elapsed().as_nanos() as f64))
        })?;
    }
    Ok(())
}
