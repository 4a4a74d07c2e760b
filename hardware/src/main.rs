//! Builds a bundle of the runtime and test programs for one GPU architecture, and runs it on a
//! machine that has only the GPU's driver. The bundle carries a copy of this program.

mod behaviour;
mod build;
mod catalogue;
mod check;
mod differences;
mod instructions;
mod manifest;
mod process;
mod run;
mod timings;
mod toolchain;

use std::process::ExitCode;

use clap::Parser;

/// Tests and times the runtime on a real GPU.
#[derive(Parser)]
enum Command {
    /// Builds the bundle, which needs the compilers but no GPU.
    Build(build::Options),
    /// Runs an unpacked bundle. Exit 0: all is right; 1: something is not; 2: no GPU, or bad input.
    Run(run::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Build(options) => build::build(&options).map(|()| true),
        Command::Run(options) => run::run(&options),
    };
    match outcome {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("simrun-bundle: error: {error:#}");
            ExitCode::from(2)
        }
    }
}
