//! `simrun SCENARIO…`: run scenarios and judge their expectations.

mod build;
mod events;
mod judge;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anstream::{print, println};
use anyhow::{Result, bail, ensure};
use quick_junit::{NonSuccessKind, TestCaseStatus};
use simrun_scenario::Code;

use self::judge::{Case, Verdict};
use super::junit::Junit;
use super::walk;
use crate::builder::Builder;
use crate::process::interrupt;
use crate::runtime::Runtime;
use crate::text::{self, counted, printable};
use crate::{BAD_INPUT, parallel};

#[derive(clap::Args)]
pub struct Options {
    /// Scenario files to run and judge, or folders of them
    #[arg(value_name = "SCENARIO")]
    paths: Vec<PathBuf>,
    /// How many scenarios to run at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let Some(cases) = load_all(&options.paths)? else { return Ok(ExitCode::from(BAD_INPUT)) };
    let inputs: Vec<_> = cases.iter().map(|case| &*case.path).collect();
    let mut junit = options.junit.as_deref().map(|path| Junit::new(path, &inputs)).transpose()?;
    let runtime = Runtime::unpack()?;
    let compiles = cases.iter().any(|case| matches!(case.program.code, Code::Source(_)));
    let builder = compiles.then(|| Builder::new(&runtime)).transpose()?;

    let start = Instant::now();
    let (mut passed, mut failed, mut broken) = (0, 0, 0);
    let work = |case: &Case| {
        let start = Instant::now();
        let result = case.run(&runtime, builder.as_ref());
        interrupt::check().map(|()| (result, start.elapsed()))
    };
    let jobs = options.jobs.unwrap_or_else(parallel::default_jobs);
    parallel::in_order(&cases, jobs, work, |case, (result, time)| {
        let name = printable(&case.path.to_string_lossy());
        if let Some(junit) = &mut junit {
            let output = result.as_ref().ok().map(|verdict| &verdict.run);
            junit.add(
                &name,
                junit_status(&result),
                time,
                output,
                result.as_ref().ok().and_then(|verdict| verdict.remark),
            );
        }
        match result {
            Ok(verdict) => {
                *(if verdict.holds() { &mut passed } else { &mut failed }) += 1;
                print!("{}", verdict.heading(&name, case.scenario.description.as_deref()));
                if cases.len() == 1 || !verdict.holds() {
                    print!("{}{}", verdict.details(), verdict.run.quoted());
                }
            }
            Err(error) => {
                broken += 1;
                text::report_error(&error.context(name));
            }
        }
    })?;
    if cases.len() > 1 {
        let not_run = if broken > 0 { format!(", {broken} not run") } else { String::new() };
        println!(
            "\n{}: {passed} passed, {failed} failed{not_run}",
            counted(cases.len(), "scenario")
        );
    }
    junit.map_or(Ok(()), |junit| junit.write(start.elapsed()))?;
    Ok(ExitCode::from(if broken > 0 { BAD_INPUT } else { u8::from(failed > 0) }))
}

/// An expectation that does not hold is a `failure`; a scenario that could not run is an `error`.
fn junit_status(result: &Result<Verdict>) -> TestCaseStatus {
    let (kind, details) = match result {
        Ok(verdict) if verdict.holds() => return TestCaseStatus::success(),
        Ok(verdict) => (NonSuccessKind::Failure, verdict.failures()),
        Err(error) => (NonSuccessKind::Error, printable(&format!("{error:#}"))),
    };
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(details.lines().next().unwrap_or_default()).set_description(&*details);
    status
}

/// Every scenario, or none after a report on each bad file.
fn load_all(paths: &[PathBuf]) -> Result<Option<Vec<Case>>> {
    ensure!(!paths.is_empty(), "name a scenario file or a command; see `simrun --help`");
    if paths[0].extension().is_none() && !paths[0].exists() {
        bail!("{} is not a command, a file or a folder; see `simrun --help`", paths[0].display());
    }
    let is_scenario = |path: &Path| {
        path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) && path.is_file()
    };
    let files = walk::find(paths, "scenario files", is_scenario)?;
    let cases: Vec<_> = files
        .into_iter()
        .map(|path| Case::load(path).map_err(|error| text::report_error(&error.into())).ok())
        .collect();
    Ok(cases.into_iter().collect())
}
