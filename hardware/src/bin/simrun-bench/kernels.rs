//! The cost of running kernels on each virtual device, with and without `--check`.

use std::process::Command;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::runtimes::{Bench, OURS, duration, numbers};
use crate::speed::workloads_of;

/// Each build's column and options. The others are compared with the first.
const BUILDS: [(&str, &[&str]); 4] = [
    ("The CPU device", &[]),
    ("With `--check`", &["--check"]),
    ("The virtual GPU", &["--gpu"]),
    ("With `--check`", &["--gpu", "--check"]),
];

/// The index of the plain build for the virtual GPU.
const GPU: usize = 2;

pub fn print(bench: &Bench, source: &str, only: &[String]) -> Result<()> {
    let program = |build: usize| format!("{source}-{build}");
    for (build, (_, options)) in BUILDS.iter().enumerate() {
        bench.build_with_simrun(source, &[options, &["-lm"][..]].concat(), &program(build))?;
    }
    let titles = BUILDS.map(|(title, _)| title).join(" | ");
    println!(
        "| Each round | {titles} | The GPU on one core, against all |\n|---|--:|--:|--:|--:|--:|"
    );
    let (workloads, mut products) = (workloads_of(bench, &program(0), only)?, [1.0; BUILDS.len()]);
    for name in &workloads {
        let run = |build| Ok(numbers(bench.command(OURS[0], 1, &program(build)).arg(name))?.pop());
        let measure = |(build, has_all_cores)| {
            if has_all_cores { run(build) } else { on_one_core(|| run(build)) }
        };
        let cases = [(0, true), (1, true), (GPU, true), (3, true), (GPU, false)];
        let times = bench.best(cases, measure)?.into_iter().collect::<Option<Vec<_>>>();
        let times = times.with_context(|| format!("{name} fails"))?;
        print!("| {name} | {} |", duration(times[0]));
        for ((time, base), product) in times[1..].iter().zip([0, 0, 0, GPU]).zip(&mut products) {
            *product *= time / times[base];
            print!(" {:.1}× |", time / times[base]);
        }
        println!();
    }
    let means =
        products.map(|product| format!("{:.1}×", product.powf(1.0 / workloads.len() as f64)));
    println!("| Geometric mean | | {} |", means.join(" | "));
    Ok(())
}

/// Runs `work` while this thread, and any program that it starts, may use only one processor.
fn on_one_core<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let outcome = work();
    sched_setaffinity(None, &allowed)?;
    outcome
}

/// Compares the virtual GPU with Oclgrind, which interprets OpenCL. That takes long, so it runs once.
pub fn against_oclgrind(bench: &Bench) -> Result<()> {
    bench.compile(&mut Command::new("clang-19"), "kernels_opencl", &["-lOpenCL"], "opencl")?;
    println!("| Each launch | Oclgrind | The virtual GPU |\n|---|--:|--:|");
    for (ours, theirs) in [(None, None), (Some("--check"), Some("--data-races"))] {
        let options: Vec<_> = ["--gpu", "-lm"].into_iter().chain(ours).collect();
        bench.build_with_simrun("kernels", &options, "gpu")?;
        for name in ["triad", "matrix_product"] {
            let mut oclgrind = Command::new("oclgrind");
            oclgrind.args(theirs).arg(bench.path("opencl")).arg(name);
            let peer = numbers(&mut oclgrind).context("cannot run oclgrind")?.pop();
            let measure = |()| Ok(numbers(bench.command(OURS[0], 1, "gpu").arg(name))?.pop());
            let [time] = bench.best([()], measure)?;
            let (peer, time) = peer.zip(time).with_context(|| format!("{name} fails"))?;
            let remark = if ours.is_some() { ", with race checks" } else { "" };
            println!(
                "| {name}{remark} | {} | {} ({:.0}×) |",
                duration(peer),
                duration(time),
                peer / time
            );
        }
    }
    Ok(())
}
