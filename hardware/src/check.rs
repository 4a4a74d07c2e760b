//! Judging the programs, and reporting them as JUnit.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use simrun::{Ending, Finished, Outcome, Verdict, parallel};
use simrun_events::tally::Count;
use simrun_plugin_api::{Capabilities, DeviceInfo};

use crate::behaviour::{Behaviour, Behaviours};
use crate::manifest::{Manifest, Program, Role};
use crate::process::{GCC_LAUNCH, Runtime, Side};

/// The exit status of a program that has nothing to check on this machine.
const SKIP: i32 = 77;

#[derive(Debug, PartialEq, Eq)]
enum Judgement {
    Pass,
    Skip(String),
    Fail(String),
}

/// Runs every program, `jobs` at a time, and writes the report. Returns whether none failed, and what
/// each did.
pub fn check_programs(
    manifest: &Manifest,
    gpu: &DeviceInfo,
    runtime: &Runtime<'_>,
    jobs: NonZeroUsize,
    junit: &Path,
) -> Result<(bool, Behaviours)> {
    let is_wanted = |program: &Program| {
        program.role != Role::Benchmark && (runtime.side != Side::Llvm || program.is_from_clang_19)
    };
    let programs: Vec<_> = manifest.programs.iter().filter(|it| is_wanted(it.1)).collect();
    let run = |&(name, program): &(&String, &Program)| {
        let mut case = TestCase::new(name, TestCaseStatus::success());
        if let Some(reason) = reason_not_to_run(program, gpu) {
            return Ok((case, Judgement::Skip(reason.into()), None));
        }
        let start = Instant::now();
        let outcome = runtime.run(name, program, None)?;
        case.set_time(start.elapsed()).set_system_out(outcome.finished.stdout.text());
        case.set_system_err(outcome.finished.stderr.text());
        let judgement = judge_outcome(program, runtime.side, &outcome);
        let has_run = !matches!(judgement, Judgement::Skip(_));
        Ok((case, judgement, has_run.then(|| Behaviour::of(&outcome))))
    };
    let mut suite = TestSuite::new(format!("{} on {}", runtime.name(), gpu.name));
    let mut behaviours = Behaviours::new();
    parallel::in_order(&programs, jobs, run, |(name, _), (mut case, judgement, behaviour)| {
        let (status, word, why) = match &judgement {
            Judgement::Pass => (TestCaseStatus::success(), "pass", ""),
            Judgement::Skip(why) => (TestCaseStatus::skipped(), "skip", why.as_str()),
            Judgement::Fail(why) => {
                (TestCaseStatus::non_success(NonSuccessKind::Failure), "FAIL", why.as_str())
            }
        };
        println!("{}", format!("{} {word} {name} {why}", runtime.name()).trim_end());
        case.status = status;
        case.status.set_message(why);
        suite.add_test_case(case);
        behaviours.extend(behaviour.map(|behaviour| ((*name).clone(), behaviour)));
    })?;
    let (failed, total) = (suite.failures, suite.tests);
    let skipped = suite.skipped;
    let passed = total - failed - skipped;
    println!("{}: {passed} passed, {failed} failed, {skipped} skipped", runtime.name());
    let mut report = Report::new(&manifest.architecture);
    report.add_test_suite(suite);
    fs::write(junit, report.to_string()?)?;
    Ok((failed == 0, behaviours))
}

fn reason_not_to_run<'a>(program: &'a Program, gpu: &DeviceInfo) -> Option<&'a str> {
    let unified = gpu.capabilities.contains(Capabilities::UNIFIED_MEMORY);
    let unmet = program.needs_unified_memory && !unified;
    program.left_out.as_deref().or(unmet.then_some("this GPU has no unified shared memory"))
}

fn judge_outcome(program: &Program, side: Side, outcome: &Outcome) -> Judgement {
    let Outcome { finished, report, .. } = outcome;
    let has_finding = |kind: Option<&String>| match report
        .findings
        .iter()
        .any(|it| kind.is_none_or(|kind| it.kind.to_string() == *kind))
    {
        true => Judgement::Pass,
        false => Judgement::Fail(format!("it lacks its finding: {}", finished.ending)),
    };
    match (side, &program.role) {
        (Side::Virtual, Role::Mistake(kind)) => has_finding(Some(kind)),
        // The virtual GPU explains a crash with a finding, where a real one names an error code.
        (Side::Virtual, _) if program.error.is_some() => has_finding(None),
        (Side::Real, _) if program.is_from_gcc && !finished.stderr.saw(GCC_LAUNCH) => {
            Judgement::Fail(format!("libgomp ran no kernel on the GPU: {}", finished.ending))
        }
        (_, Role::Mistake(_)) if !program.is_from_gcc && !outcome.has(Count::DeviceUsers) => {
            Judgement::Fail(format!("it never reached the GPU: {}", finished.ending))
        }
        // Whatever a real GPU makes of a mistake is only compared with what the virtual one does.
        (_, Role::Mistake(_)) => Judgement::Pass,
        // Simrun takes no part in this run, so only its ending tells how it went.
        (Side::Real, _) if program.is_from_gcc => match finished.ending {
            Ending::Exited(0) => judge(program, Verdict::Passed, finished),
            _ => judge(program, Verdict::Crashed, finished),
        },
        _ => judge(program, outcome.verdict(), finished),
    }
}

fn judge(program: &Program, verdict: Verdict, finished: &Finished) -> Judgement {
    let (error, stdout, stderr) =
        (program.error.as_deref(), finished.stdout.text(), finished.stderr.text());
    // libgomp's log fills the error stream of a program from GCC, up to the message that ends it.
    let message = if program.is_from_gcc { stderr.lines().last() } else { stderr.lines().next() };
    let message = message.or(stdout.lines().next()).unwrap_or("");
    let has_ended_as_expected = match error {
        None => verdict == Verdict::Passed,
        Some(_) => matches!(verdict, Verdict::Stopped | Verdict::Failed(1)),
    };
    if verdict == Verdict::Failed(SKIP) {
        Judgement::Skip(format!("it has nothing to check here: {message}"))
    } else if let Verdict::Untested(obstacle) = verdict {
        Judgement::Fail(format!("{obstacle}: {message}"))
    } else if !has_ended_as_expected {
        Judgement::Fail(format!("{}: {message}", finished.ending))
    } else if program.role != Role::Twin && stdout != program.stdout.as_deref().unwrap_or("ok\n") {
        Judgement::Fail(format!("it printed {stdout:?}"))
    } else if let Some(error) = error.filter(|error| !stderr.contains(error)) {
        Judgement::Fail(format!("its message lacks {error:?}: {message}"))
    } else {
        Judgement::Pass
    }
}

#[cfg(test)]
mod tests {
    use simrun::Verdict::{Failed, Findings, Passed, Stopped, TimedOut};

    use super::*;
    use crate::toolchain::Build;

    fn verdict(error: &str, verdict: Verdict, stdout: &str, stderr: &str) -> &'static str {
        let mut finished = Finished::silent(simrun::Ending::Exited(0));
        finished.stdout.push(stdout.as_bytes()).unwrap();
        finished.stderr.push(stderr.as_bytes()).unwrap();
        let mut program = Program::new(Role::Correct, Build::PLAIN);
        if !error.is_empty() {
            (program.stdout, program.error) = (Some(String::new()), Some(error.into()));
        }
        match judge(&program, verdict, &finished) {
            Judgement::Pass => "pass",
            Judgement::Skip(_) => "skip",
            Judgement::Fail(_) => "fail",
        }
    }

    #[test]
    fn a_program_must_print_ok_and_exit_0_in_time() {
        assert_eq!(verdict("", Passed, "ok\n", ""), "pass");
        assert_eq!(verdict("", Passed, "", ""), "fail");
        assert_eq!(verdict("", Failed(1), "ok\n", ""), "fail");
        assert_eq!(verdict("", TimedOut, "ok\n", ""), "fail");
        assert_eq!(verdict("", Findings, "ok\n", ""), "fail");
        assert_eq!(verdict("", Failed(SKIP), "", ""), "skip");
    }

    #[test]
    fn an_expected_error_must_happen_and_be_named() {
        assert_eq!(verdict("CRASH", Stopped, "", "a CRASH"), "pass");
        assert_eq!(verdict("CRASH", Stopped, "", "something else"), "fail");
        assert_eq!(verdict("CRASH", Passed, "", "a CRASH"), "fail");
    }
}
