//! A whole program with one kernel: its time, its memory, and what it uses while idle.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use procfs::process::Process;

use crate::runtimes::{Bench, OURS, PEERS, Runtime, duration, print_head};

const PROGRAM: &str = "one_kernel";
const RUNS: u32 = 50;
/// Long enough for every spinning thread to have gone to sleep.
const SETTLE: Duration = Duration::from_millis(400);

pub fn print(bench: &Bench) -> Result<()> {
    bench.build(PROGRAM, &[])?;
    print_head("A program with one kernel");
    bench.compare("time", duration, |runtime| time(bench, runtime, PROGRAM))?;
    let megabytes = |kib: f64| format!("{:.1} MB", kib * 1024.0 / 1e6);
    bench.compare("memory", megabytes, |runtime| {
        while_waiting(bench, runtime, peak_kib).map(Some)
    })?;

    let idle = while_waiting(bench, OURS[0], |processes| {
        thread::sleep(SETTLE);
        let before = nanoseconds_on_cpu(processes)?;
        thread::sleep(Duration::from_secs(1));
        Ok(nanoseconds_on_cpu(processes)? - before)
    })?;
    println!("\nIn one idle second, the program and its device use {} of CPU.", duration(idle));
    on_virtual_gpu(bench)
}

fn on_virtual_gpu(bench: &Bench) -> Result<()> {
    bench.build_with_simrun(PROGRAM, &["--gpu"], "clang")?;
    bench.compile(Command::new("gcc").args(["-fopenmp", "-no-pie"]), PROGRAM, &[], "GCC")?;
    let cases = [(PEERS[0], PROGRAM), (PEERS[1], PROGRAM), (OURS[0], "clang"), (OURS[0], "GCC")];
    let times = bench.best(cases, |(runtime, program)| time(bench, runtime, program))?;
    let [Some(old), Some(new), Some(clang), Some(gcc)] = times else { bail!("{PROGRAM} fails") };
    let [clang, gcc] =
        [clang, gcc].map(|it| format!("{} ({:.2}×)", duration(it), old.min(new) / it));
    println!("On the virtual GPU it takes {clang} from clang, and {gcc} from GCC.");
    Ok(())
}

fn time(bench: &Bench, runtime: Runtime, program: &str) -> Result<Option<f64>> {
    let (start, mut all_right) = (Instant::now(), true);
    for _ in 0..RUNS {
        all_right &= bench.command(runtime, 4, program).status()?.success();
    }
    Ok(all_right.then(|| (start.elapsed() / RUNS).as_nanos() as f64))
}

/// Runs the program past its kernel, and shows `inspect` it and all its descendants.
fn while_waiting(
    bench: &Bench,
    runtime: Runtime,
    inspect: impl Fn(&[Process]) -> Result<f64>,
) -> Result<f64> {
    let mut child = bench.command(runtime, 4, PROGRAM).arg("wait").stdin(Stdio::piped()).spawn()?;
    BufReader::new(child.stdout.as_mut().context("no pipe")?).read_line(&mut String::new())?;
    let (mut processes, mut next) = (vec![Process::new(child.id() as i32)?], 0);
    while let Some(process) = processes.get(next) {
        for thread in process.tasks()? {
            for id in thread?.children()? {
                processes.push(Process::new(id as i32)?);
            }
        }
        next += 1;
    }
    let figure = inspect(&processes);
    child.wait()?;
    figure
}

fn peak_kib(processes: &[Process]) -> Result<f64> {
    processes.iter().map(|it| Ok(it.status()?.vmhwm.context("no peak memory")? as f64)).sum()
}

fn nanoseconds_on_cpu(processes: &[Process]) -> Result<f64> {
    let mut sum = 0;
    for process in processes {
        for thread in process.tasks()? {
            sum += thread?.schedstat()?.sum_exec_runtime;
        }
    }
    Ok(sum as f64)
}
