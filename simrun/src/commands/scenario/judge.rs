//! Running one scenario's program, and setting what it did beside what was expected.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use simrun_events::findings::{EXIT_STATUS, Finding};
use simrun_events::tally::Count;
use simrun_scenario::config::{Effect, Fault, Recording, Schedule};
use simrun_scenario::{Code, Error, Exit, Output, Program, Scenario, describe_fault};

use super::{
    build,
    events::{self, Check},
};
use crate::builder::Builder;
use crate::environment::DeviceOptions;
use crate::findings::annotations;
use crate::process::{self, Capture, Ending, Finished};
use crate::run::{NO_DEVICE, Outcome, Run};
use crate::runtime::Runtime;
use crate::text::{BAD, GOOD, printable};

/// A scenario that has a program to run.
pub struct Case {
    pub path: PathBuf,
    pub scenario: Scenario,
    pub program: Program,
    /// What it replays.
    pub recording: Option<Recording>,
}

impl Case {
    pub fn load(path: PathBuf) -> Result<Self, Error> {
        let mut scenario = Scenario::load(&path)?;
        let program = scenario.program.take().ok_or_else(|| {
            let cause = "there is nothing to run: add a [program] with a `source` or a `command`";
            Error::of_file(&path, cause)
        })?;
        let recording = match &scenario.sim.schedule {
            Schedule::Replay(file) => Some(
                Recording::load(file.as_ref())
                    .map_err(|cause| Error::of_file(file.as_ref(), cause))?,
            ),
            Schedule::Free | Schedule::Varied => None,
        };
        Ok(Self { path, scenario, program, recording })
    }

    pub fn run(&self, runtime: &Runtime, builder: Option<&Builder>) -> Result<Verdict> {
        let Self { scenario, program, .. } = self;
        let scratch = process::scratch_folder()?;
        let directory =
            program.directory.iter().fold(scenario.folder.clone(), |base, it| base.join(it));
        let executable = match &program.code {
            Code::Source(source) => {
                let builder = builder.context("no compiler was chosen")?;
                build::executable(builder, source, &scenario.folder, scratch.path())?
            }
            Code::Command(path) if path.contains('/') => std::path::absolute(directory.join(path))?,
            Code::Command(name) => name.into(),
        };
        let mut command = Command::new(executable);
        command.args(&program.args).current_dir(directory);
        let run =
            Run::new(command, &DeviceOptions::default().variables_over(Some(scenario), runtime)?)?;
        let run = if self.needs_events() { run.with_events()? } else { run };
        let capture =
            |texts: &Output| Capture::watching(&[&*texts.contains, &texts.lacks].concat());
        let captures = [&scenario.expect.stdout, &scenario.expect.stderr].map(capture);
        let outcome = run.capture(program.timeout.unwrap_or(process::DEFAULT_TIMEOUT), captures)?;
        outcome.ensure_tested()?;
        let (events, order) = (&scenario.expect.events, &scenario.expect.order);
        anyhow::ensure!(
            !outcome.has(Count::GccPrograms) || events.is_empty() && order.is_empty(),
            "`events` and `order` cannot be expected of a program from GCC, which bypasses Simrun's runtime"
        );
        Verdict::of(self, outcome)
    }

    fn needs_events(&self) -> bool {
        let Scenario { sim, expect, .. } = &self.scenario;
        self.recording.is_some()
            || !(sim.faults.is_empty() && expect.events.is_empty() && expect.order.is_empty())
    }
}

pub struct Verdict {
    pub run: Finished,
    /// What the heading adds about a run that did not offload.
    pub remark: Option<&'static str>,
    checks: Vec<Check>,
}

impl Verdict {
    pub fn of(case: &Case, outcome: Outcome) -> Result<Self> {
        let (expect, faults) = (&case.scenario.expect, &case.scenario.sim.faults);
        let (run, observed) = (&outcome.finished, &outcome.observed()?);
        let strikes = observed.strikes()?;
        let mut exit = check_exit(expect.exit, run.ending);
        // As under `simrun exec`, a finding in any process stands for the status that a script swallowed.
        let expects_finding = expect.exit == Exit::Status(EXIT_STATUS as u8);
        if expects_finding
            && outcome.has(Count::Findings)
            && !matches!(run.ending, Ending::TimedOut(_))
        {
            exit.actual = None;
        }
        let is_hang = |fault: &Fault| matches!(fault.effect, Effect::Hang(_));
        for (_, call) in
            strikes.iter().filter(|(fault, _)| faults.get(**fault).is_some_and(is_hang))
        {
            exit.actual = exit.actual.map(|ending| format!("{ending}: {call} hung"));
        }
        let mut checks = vec![exit];
        for (name, capture, texts) in
            [("stdout", &run.stdout, &expect.stdout), ("stderr", &run.stderr, &expect.stderr)]
        {
            checks.extend(texts.contains.iter().map(|text| check_contains(name, capture, text)));
            checks.extend(texts.lacks.iter().map(|text| Check {
                expected: format!("{name} lacks {text:?}"),
                actual: capture.saw(text).then(|| format!("{name} contains it; see below")),
            }));
        }
        let is_unexpected = outcome.has(Count::Findings) && !expects_finding;
        let expected = expect.findings.as_deref().or(is_unexpected.then_some(&[]));
        let findings = expected.map(|expected| check_findings(expected, &outcome));
        if findings.as_ref().is_some_and(|check| check.actual.is_some()) {
            annotations::print(&outcome.report.findings);
        }
        checks.extend(findings);
        if outcome.has(Count::Panics) {
            checks.push(Check {
                expected: "no bug in Simrun".into(),
                actual: Some("the runtime panicked".into()),
            });
        }
        checks.extend(events::checks(expect, observed)?);
        for (position, fault) in faults.iter().enumerate().filter(|(_, fault)| !fault.optional) {
            const NEVER: &str = "it never did; if that is fine, add `optional = true`";
            checks.push(Check {
                expected: format!("the fault {} fires", describe_fault(fault)),
                actual: (!outcome.has_fired(position)).then(|| NEVER.into()),
            });
        }
        if let Some(recording) = &case.recording {
            let actual = observed.departure(recording)?;
            checks.push(Check { expected: "the run follows its recording".into(), actual });
        }
        let has_met_device =
            outcome.has(Count::DeviceUsers) || outcome.has(Count::Stops) || !strikes.is_empty();
        let mut verdict = Self { remark: None, run: outcome.finished, checks };
        verdict.remark = (verdict.holds() && !has_met_device).then_some(NO_DEVICE);
        Ok(verdict)
    }

    pub fn holds(&self) -> bool {
        self.checks.iter().all(|check| check.actual.is_none())
    }

    pub fn heading(&self, name: &str, description: Option<&str>) -> String {
        let (style, word) = if self.holds() { (GOOD, "PASS") } else { (BAD, "FAIL") };
        let description = description.map(|text| format!(": {}", printable(text.trim())));
        let remark = self.remark.map(|remark| format!(" ({remark})")).unwrap_or_default();
        format!("{style}{word}{style:#} {name}{remark}{}\n", description.unwrap_or_default())
    }

    /// Each expectation, and what happened instead of those that failed.
    pub fn details(&self) -> String {
        let line = |Check { expected, actual }: &Check| {
            let expected = printable(expected);
            match actual.as_deref().map(printable) {
                None => format!("  {GOOD}ok{GOOD:#}       {expected}\n"),
                Some(actual) => format!("  {BAD}expected{BAD:#} {expected}\n    actual {actual}\n"),
            }
        };
        self.checks.iter().map(line).collect()
    }

    /// Those that failed, without styles.
    pub fn failures(&self) -> String {
        let line = |check: &Check| {
            Some(format!("expected {}; actual: {}\n", check.expected, check.actual.as_ref()?))
        };
        printable(&self.checks.iter().filter_map(line).collect::<String>())
    }
}

fn check_exit(expected: Exit, ending: Ending) -> Check {
    let holds = match (expected, ending) {
        (Exit::Status(expected), Ending::Exited(status)) => status == i32::from(expected),
        (Exit::Failure, Ending::Exited(status)) => status != 0,
        (Exit::Crash, Ending::Killed(_)) => true,
        _ => false,
    };
    Check { expected: expected.to_string(), actual: (!holds).then(|| ending.to_string()) }
}

fn check_findings(expected: &[simrun_scenario::Finding], outcome: &Outcome) -> Check {
    let found = &outcome.report.findings;
    let is = |found: &Finding, expected: &simrun_scenario::Finding| {
        let is_at = |(file, line): &(_, u32)| {
            found.line == Some(*line)
                && found.file.as_ref().is_some_and(|it| Path::new(it).ends_with(file))
        };
        found.kind == expected.kind && expected.place.as_ref().is_none_or(is_at)
    };
    let holds = expected.iter().all(|expected| found.iter().any(|found| is(found, expected)))
        && found.iter().all(|found| expected.iter().any(|expected| is(found, expected)))
        && found.is_empty() != outcome.has(Count::Findings);
    let list = |names: Vec<String>| match names.is_empty() {
        true => "no finding".to_owned(),
        false => format!("findings: {}", names.join(", ")),
    };
    Check {
        expected: list(expected.iter().map(ToString::to_string).collect()),
        actual: (!holds).then(|| {
            list(
                outcome
                    .has(Count::Findings)
                    .then(|| outcome.describe_findings())
                    .into_iter()
                    .collect(),
            )
        }),
    }
}

fn check_contains(stream: &str, capture: &Capture, text: &str) -> Check {
    let actual = || {
        let output = capture.text();
        match output.lines().count() {
            0 => format!("{stream} is empty"),
            1 if output.len() <= 100 => format!("{stream} is {output:?}"),
            _ => format!("{stream} lacks it; see below"),
        }
    };
    Check {
        expected: format!("{stream} contains {text:?}"),
        actual: (!capture.saw(text)).then(actual),
    }
}
