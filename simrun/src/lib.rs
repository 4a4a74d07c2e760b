//! The `simrun` command, whose manual is `docs/commands.md`. Its way to [run](Run) a program is public,
//! for the bundle that tests real GPUs.

mod builder;
mod cache;
mod commands;
mod environment;
mod findings;
mod observed;
mod outputs;
pub mod parallel;
mod process;
mod profile;
#[path = "../redirect/src/releases.rs"]
mod releases;
mod run;
mod runtime;
mod text;
mod toolchain;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, FromArgMatches, Parser, Subcommand};

use crate::environment::DeviceOptions;
pub use crate::environment::Variables;
pub use crate::process::{Capture, Ending, Finished};
pub use crate::run::{Obstacle, Outcome, Run, Verdict};
use crate::toolchain::Language;

/// The folder in the build tree where `build.rs` has left the runtime's files.
pub const BUILT_RUNTIME: &str = env!("OUT_DIR");

/// The exit status for bad input, or a machine that lacks something. 1 is for a verdict.
const BAD_INPUT: u8 = 2;

/// Run OpenMP offload programs on virtual devices, with no GPU
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
struct Arguments {
    #[command(flatten)]
    scenarios: commands::scenario::Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run an existing program on Simrun's runtime
    Exec(commands::exec::Options),
    /// Run a program as exec does, then print its time and bytes by construct, and its wasted work
    Profile(commands::exec::Options),
    /// Compile C with clang and the flags for offloading; usable as CC
    Cc,
    /// Compile C++ with clang and the flags for offloading; usable as CXX
    #[command(name = "c++")]
    Cxx,
    /// Compile Fortran with flang and the flags for offloading; usable as FC
    Fc,
    /// Compile and run a tree of OpenMP tests
    Test(Box<commands::test::Options>),
    /// Fail each of a program's device operations in turn
    Sweep(commands::sweep::Options),
    /// Vary the timing and order of a program's device operations, and compare the outcomes
    Explore(commands::explore::Options),
    /// Run a program with its device operations in the order of a recording
    Replay(commands::replay::Options),
    /// Print the JSON Schema of scenario files
    Schema,
    /// List each plugin's devices, or why it has none
    Devices(DeviceOptions),
    /// Print the shell commands that make any launcher use Simrun's runtime
    Env(DeviceOptions),
    /// Write the runtime folder, man pages and completions below a package's prefix
    #[command(hide = true)]
    Stage { prefix: PathBuf },
}

/// The variables that `simrun exec` sets for these device options, if its runtime is in this folder.
pub fn variables_for(runtime: &Path, options: &[&str]) -> anyhow::Result<Variables> {
    let parser = DeviceOptions::augment_args(clap::Command::new("exec").no_binary_name(true));
    let options = DeviceOptions::from_arg_matches(&parser.try_get_matches_from(options)?)?;
    options.variables(&runtime::Runtime::at(runtime))
}

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    let result = run();
    process::interrupt::die_if_interrupted();
    result.unwrap_or_else(|error| {
        text::report_error(&error);
        ExitCode::from(BAD_INPUT)
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    // The compiler's arguments, `--help` and `--` among them, are none of the parser's business.
    let compilers = ["cc", "c++", "fc"];
    let is_compiler = words.get(1).is_some_and(|word| compilers.iter().any(|name| word == name));
    let compiler_args = if is_compiler { words.split_off(2) } else { Vec::new() };
    let arguments = Arguments::parse_from(words);
    match arguments.command {
        None => commands::scenario::run(&arguments.scenarios),
        Some(Command::Exec(options)) => commands::exec::run(&options, false),
        Some(Command::Profile(options)) => commands::exec::run(&options, true),
        Some(Command::Cc) => commands::cc::run(Language::C, &compiler_args),
        Some(Command::Cxx) => commands::cc::run(Language::Cxx, &compiler_args),
        Some(Command::Fc) => commands::cc::run_fortran(&compiler_args),
        Some(Command::Test(options)) => commands::test::run(&options),
        Some(Command::Sweep(options)) => commands::sweep::run(&options),
        Some(Command::Explore(options)) => commands::explore::run(&options),
        Some(Command::Replay(options)) => commands::replay::run(&options),
        Some(Command::Schema) => {
            anstream::print!("{}", simrun_scenario::schema());
            Ok(ExitCode::SUCCESS)
        }
        Some(Command::Devices(options)) => commands::devices::run(&options),
        Some(Command::Env(options)) => commands::env::run(&options),
        Some(Command::Stage { prefix }) => commands::stage::run(&prefix),
    }
}
