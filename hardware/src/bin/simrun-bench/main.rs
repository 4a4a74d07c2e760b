//! Runs the same binaries on Simrun's runtime and on LLVM's, and prints the ratios as Markdown.

mod footprint;
mod kernels;
mod runtimes;
mod scaling;
mod speed;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::runtimes::Bench;

/// Compares Simrun's runtime with LLVM 19's and 22's. Build it with `cargo build --release`.
#[derive(Parser)]
struct Arguments {
    /// The tables to print [default: all]
    tables: Vec<Table>,
    /// Only these workloads of the chosen tables, separated by commas
    #[arg(long, value_delimiter = ',', requires = "tables")]
    only: Vec<String>,
    /// How often to run each program; the best run counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Each workload of overhead.c, alone
    Speed,
    /// Each workload of tradeoffs.c, where the checks and isolation cost the most
    Tradeoffs,
    /// Four programs at once
    Crowded,
    /// A whole program: time, memory and idle CPU
    Program,
    /// The cost of each item at two sizes
    Scaling,
    /// Each workload of kernels.c, on the CPU device and on the virtual GPU
    Kernels,
    /// The same for patterns.c
    Patterns,
    /// Two workloads of kernels.c on the virtual GPU and on Oclgrind
    Oclgrind,
}

fn main() -> Result<()> {
    let Arguments { tables, only, rounds } = Arguments::parse();
    let bench = Bench::new(rounds)?;
    if tables.is_empty()
        || tables.iter().any(|it| !matches!(it, Table::Kernels | Table::Patterns | Table::Oclgrind))
    {
        bench.find_peers()?;
    }
    for table in if tables.is_empty() { Table::value_variants() } else { &tables } {
        match table {
            Table::Speed => speed::alone(&bench, "overhead", &only)?,
            Table::Tradeoffs => speed::alone(&bench, "tradeoffs", &only)?,
            Table::Crowded => speed::crowded(&bench, &only)?,
            Table::Program => footprint::print(&bench)?,
            Table::Scaling => scaling::print(&bench)?,
            Table::Kernels => kernels::print(&bench, "kernels", &only)?,
            Table::Patterns => kernels::print(&bench, "patterns", &only)?,
            Table::Oclgrind => kernels::against_oclgrind(&bench)?,
        }
        println!();
    }
    Ok(())
}
