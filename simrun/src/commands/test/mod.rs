//! `simrun test`: compile and run a tree of OpenMP tests.

mod openmp_vv;
mod options;
mod outcome;
mod runner;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Instant;

use anstream::{print, println};
use anyhow::{Result, bail};
use quick_junit::{NonSuccessKind, TestCaseStatus};
use simrun_events::findings::Report;
use strum::VariantArray;

use super::junit::Junit;
use super::walk;
use crate::builder::Source;
use crate::run::{NO_DEVICE, RACES_NEED_GPU};
use crate::runtime::Runtime;
use crate::text::{self, NEUTRAL, counted};
use crate::{BAD_INPUT, environment, outputs, parallel};
pub use options::Options;
use outcome::{Kind, Outcome};
use runner::Runner;

pub fn run(options: &Options) -> Result<ExitCode> {
    let paths = walk::find(&options.paths, "tests", |path| Source::of(path).is_some())?;
    let tests = paths.iter().map(|path| Source::named(path)).collect::<Result<Vec<_>>>()?;
    let runtime = Runtime::unpack()?;
    let runner = Runner::new(options, &tests, &runtime)?;
    let tests = options.shard.select(tests);
    let inputs: Vec<_> = paths.iter().chain(&options.suppress.suppress).map(|it| &**it).collect();
    let mut junit = options.junit.as_deref().map(|path| Junit::new(path, &inputs)).transpose()?;
    let mut files = options.exports.files();
    files.extend(options.junit.clone().map(|path| (outputs::JUNIT, path)));
    outputs::check(&files, &inputs)?;
    let exports = options.exports.open(runner.suppressions.as_ref())?;

    let progress = text::progress(tests.len(), "tests")?;
    let start = Instant::now();
    let (mut kinds, mut host_only, mut fired) = (Vec::new(), 0, BTreeSet::new());
    let (mut is_checked_on_cpu, mut was_stopped, mut found) = (false, false, Report::default());
    let work = |test: &Source| runner.run(test).inspect(|_| progress.inc(1));
    let jobs = options.jobs.unwrap_or_else(parallel::default_jobs);
    parallel::in_order(&tests, jobs, work, |test, outcome| {
        let name = text::printable(&test.path().to_string_lossy());
        progress.suspend(|| print!("{}", describe(&name, &outcome)));
        if let Some(junit) = &mut junit {
            junit.add(
                &name,
                junit_status(&outcome),
                outcome.time,
                Some(&outcome.last_step),
                outcome.is_host_only.then_some(NO_DEVICE),
            );
        }
        kinds.push(outcome.kind);
        host_only += usize::from(outcome.is_host_only);
        is_checked_on_cpu |= outcome.is_checked_on_cpu;
        fired.extend(outcome.fired);
        was_stopped |= outcome.was_stopped;
        found.complete &= outcome.kind != Kind::Untested;
        found.merge(outcome.report);
    })?;
    drop(progress);

    println!("\n{}", summary(&kinds, host_only));
    if is_checked_on_cpu {
        println!("note: {RACES_NEED_GPU}");
    }
    let exported = exports.write(&found, was_stopped);
    junit.map_or(Ok(()), |junit| junit.write(start.elapsed())).and(exported)?;
    let unfired = options.devices.unfired_faults(&runner.variables, |at| fired.contains(&at))?;
    match environment::describe_unfired(&unfired) {
        _ if unfired.is_empty() => {}
        // It may have struck a test of another shard.
        complaint if tests.len() < paths.len() => {
            text::warn(format_args!("in this shard, {complaint}"))
        }
        complaint => bail!(complaint),
    }
    if kinds.contains(&Kind::Untested) {
        return Ok(ExitCode::from(BAD_INPUT));
    }
    Ok(ExitCode::from(u8::from(kinds.iter().any(|kind| kind.is_bad()))))
}

fn describe(name: &str, outcome: &Outcome) -> String {
    let (style, label) = (outcome.kind.style(), outcome.kind.label());
    let heading = format!("{style}{label:<15}{style:#} {name}");
    if outcome.kind.is_bad() {
        format!("{heading} ({})\n{}", outcome.reason, outcome.last_step.quoted())
    } else if outcome.is_host_only {
        format!("{heading} {NEUTRAL}({NO_DEVICE}){NEUTRAL:#}\n")
    } else {
        heading + "\n"
    }
}

fn summary(kinds: &[Kind], host_only: usize) -> String {
    let count_of = |kind| kinds.iter().filter(|other| **other == kind).count();
    let parts: Vec<String> = Kind::VARIANTS
        .iter()
        .copied()
        .filter(|kind| *kind == Kind::Passed || count_of(*kind) > 0)
        .map(|kind| match kind {
            Kind::Passed if host_only > 0 => {
                format!("{} passed ({host_only} {NO_DEVICE})", count_of(kind))
            }
            _ => format!("{} {}", count_of(kind), kind.past_tense()),
        })
        .collect();
    format!("{}: {}", counted(kinds.len(), "test"), parts.join(", "))
}

/// A test that gave a wrong answer is a `failure`; one that gave none is an `error`.
fn junit_status(outcome: &Outcome) -> TestCaseStatus {
    let mut status = match outcome.kind {
        Kind::Passed => TestCaseStatus::success(),
        Kind::Skipped => TestCaseStatus::skipped(),
        Kind::Failed | Kind::Finding => TestCaseStatus::non_success(NonSuccessKind::Failure),
        _ => TestCaseStatus::non_success(NonSuccessKind::Error),
    };
    status.set_message(outcome.reason.as_str());
    if outcome.kind.is_bad() {
        status.set_type(outcome.kind.label().to_lowercase());
    }
    status
}
