//! A whole program with one kernel: its time, its memory, and what it uses while idle.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::runtimes::{Bench, OURS, Runtime, duration, print_head};

const PROGRAM: &str = "one_kernel";
const RUNS: u32 = 50;
/// Long enough for every spinning thread to have gone to sleep.
const SETTLE: Duration = Duration::from_millis(400);

pub fn print(bench: &Bench) -> Result<()> {
    bench.build(PROGRAM, &[])?;
    print_head("A program with one kernel");
    bench.compare("time", duration, |runtime| {
        let (start, mut all_right) = (Instant::now(), true);
        for _ in 0..RUNS {
            all_right &= bench.command(runtime, 4, PROGRAM).status()?.success();
        }
        Ok(all_right.then(|| (start.elapsed() / RUNS).as_nanos() as f64))
    })?;
    let megabytes = |kib: f64| format!("{:.1} MB", kib * 1024.0 / 1e6);
    bench.compare("memory", megabytes, |runtime| {
        while_waiting(bench, runtime, |tasks| total(tasks, peak_kib)).map(Some)
    })?;

    let idle = while_waiting(bench, OURS[0], |processes| {
        thread::sleep(SETTLE);
        let before = total(processes, nanoseconds_on_cpu)?;
        thread::sleep(Duration::from_secs(1));
        Ok(total(processes, nanoseconds_on_cpu)? - before)
    })?;
    println!("\nIn one idle second, the program and its device use {} of CPU.", duration(idle));
    Ok(())
}

/// Runs the program past its kernel, and shows `inspect` the ids of it and all its descendants.
fn while_waiting(
    bench: &Bench,
    runtime: Runtime,
    inspect: impl Fn(&[String]) -> Result<f64>,
) -> Result<f64> {
    let mut child = bench.command(runtime, 4, PROGRAM).arg("wait").stdin(Stdio::piped()).spawn()?;
    BufReader::new(child.stdout.as_mut().context("no pipe")?).read_line(&mut String::new())?;
    let (mut processes, mut next) = (vec![child.id().to_string()], 0);
    while let Some(process) = processes.get(next).cloned() {
        for children in of_each_thread(&process, "children")? {
            processes.extend(children.split_whitespace().map(str::to_owned));
        }
        next += 1;
    }
    let figure = inspect(&processes);
    child.wait()?;
    figure
}

fn of_each_thread(process: &str, file: &str) -> Result<Vec<String>> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))?;
    threads.map(|thread| Ok(fs::read_to_string(thread?.path().join(file))?)).collect()
}

fn total(processes: &[String], figure: fn(&str) -> Result<f64>) -> Result<f64> {
    processes.iter().map(|process| figure(process)).sum()
}

fn first_number(text: &str) -> Result<f64> {
    Ok(text.split_whitespace().next().context("no figure")?.parse()?)
}

fn peak_kib(process: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    first_number(status.split_once("VmHWM:").context("no peak memory")?.1)
}

fn nanoseconds_on_cpu(process: &str) -> Result<f64> {
    of_each_thread(process, "schedstat")?.iter().map(|text| first_number(text)).sum()
}
