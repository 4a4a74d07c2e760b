//! `simrun replay`: run a program with its device operations in the order of a recording.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use simrun_scenario::Scenario;
use simrun_scenario::config::{Config, Recording, Schedule};

use crate::environment::DeviceOptions;
use crate::run::Run;
use crate::runtime::Runtime;

#[derive(clap::Args)]
pub struct Options {
    /// A recording from `simrun explore`
    #[arg(value_name = "FILE")]
    recording: PathBuf,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let path = &options.recording;
    let recording =
        Recording::load(path).with_context(|| format!("cannot replay {}", path.display()))?;
    let schedule = Schedule::Replay(std::path::absolute(path)?.display().to_string());
    let sim = Config { schedule, ..recording.config.clone() };
    let scenario = Scenario { sim, env: recording.env.clone(), ..Scenario::default() };
    let variables =
        DeviceOptions::default().variables_over(Some(&scenario), &Runtime::unpack()?)?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    let outcome =
        match Run::new(command, &variables)?.apart_from_shell().with_events()?.supervise(false)? {
            Ok(outcome) => outcome,
            Err(not_started) => return Ok(not_started.report()),
        };
    Ok(super::exec::conclude(&outcome, || match outcome.observed()?.departure(&recording)? {
        Some(departure) => bail!(
            "the run ({}) departed from {}: {departure}",
            outcome.finished.ending,
            path.display()
        ),
        None => Ok(()),
    }))
}
