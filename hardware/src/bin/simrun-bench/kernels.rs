//! The cost of running kernels on each virtual device, with and without `--check`.

use std::process::Command;

use anyhow::{Context, Result};

use crate::runtimes::{Bench, OURS, duration, numbers};
use crate::speed::workloads_of;

/// Each build's column and options. The others are compared with the first.
const BUILDS: [(&str, &[&str]); 4] = [
    ("The CPU device", &[]),
    ("With `--check`", &["--check"]),
    ("The virtual GPU", &["--gpu"]),
    ("With `--check`", &["--gpu", "--check"]),
];

pub fn print(bench: &Bench, only: &[String]) -> Result<()> {
    let program = |build: usize| format!("kernels-{build}");
    for (build, (_, options)) in BUILDS.iter().enumerate() {
        bench.build_with_simrun("kernels", &[options, &["-lm"][..]].concat(), &program(build))?;
    }
    println!(
        "| Each launch | {} |\n|---|--:|--:|--:|--:|",
        BUILDS.map(|(title, _)| title).join(" | ")
    );
    let (workloads, mut products) = (workloads_of(bench, &program(0), only)?, [1.0; BUILDS.len()]);
    for name in &workloads {
        let measure =
            |build| Ok(numbers(bench.command(OURS[0], 1, &program(build)).arg(name))?.pop());
        let times = bench.best([0, 1, 2, 3], measure)?.into_iter().collect::<Option<Vec<_>>>();
        let times = times.with_context(|| format!("{name} fails"))?;
        print!("| {name} | {} |", duration(times[0]));
        for (time, product) in times.iter().zip(&mut products).skip(1) {
            *product *= time / times[0];
            print!(" {:.1}× |", time / times[0]);
        }
        println!();
    }
    let means =
        products.map(|product| format!("{:.1}×", product.powf(1.0 / workloads.len() as f64)));
    println!("| Geometric mean | | {} |", means[1..].join(" | "));
    Ok(())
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
