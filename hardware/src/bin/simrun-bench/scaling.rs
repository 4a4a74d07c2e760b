//! The cost of each item at a large size, and at a tenth of it.

use std::fs;

use anyhow::{Context, Result};

use crate::runtimes::{Bench, OURS, duration, numbers};

const MOST_IMAGES: u32 = 1000;
const MOST_DEVICES: u32 = 64;
const MOST_MAPPINGS: u32 = 1_000_000;
const WORKLOADS: [(&str, u32); 4] = [
    ("mappings", MOST_MAPPINGS),
    ("mapper", MOST_MAPPINGS),
    ("images", MOST_IMAGES),
    ("devices", MOST_DEVICES),
];

pub fn print(bench: &Bench) -> Result<()> {
    bench.build("scaling", &[])?;
    bench.build("plugin", &["-shared", "-fPIC"])?;
    for copy in 0..MOST_IMAGES {
        fs::copy(bench.path("plugin"), bench.path(&format!("{copy}.so")))?;
    }
    let run = |runtime, name: &str, size: u32| {
        numbers(bench.command(runtime, MOST_DEVICES, "scaling").args([name, &size.to_string()]))
    };

    println!("| Each item | Sizes | Simrun | Simrun, `isolation = \"none\"` |\n|---|--:|--:|--:|");
    for (name, size) in WORKLOADS {
        let cases = OURS.map(|runtime| [(runtime, size / 10), (runtime, size)]);
        let cases = [cases[0][0], cases[0][1], cases[1][0], cases[1][1]];
        let each =
            bench.best(cases, |(runtime, size)| Ok(run(runtime, name, size)?.first().copied()))?;
        print!("| {name} | {}, {size} |", size / 10);
        for &[small, large] in each.as_chunks().0 {
            let (small, large) = small.zip(large).with_context(|| format!("{name} fails"))?;
            print!(" {}, {} ({:.2}×) |", duration(small), duration(large), large / small);
        }
        println!();
    }
    let bytes = run(OURS[0], "mappings", MOST_MAPPINGS)?.pop().context("mappings fails")?;
    println!("\nEach of {MOST_MAPPINGS} live mappings takes {bytes} bytes of bookkeeping.");
    Ok(())
}
