//! Judging the programs, and reporting them as JUnit.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use simrun::{Finished, Verdict};
use simrun_plugin_api::{Capabilities, DeviceInfo};

use crate::manifest::{Manifest, Program, Vendor};
use crate::process::Runtime;

/// The exit status of a program that has nothing to check on this machine.
const SKIP: i32 = 77;

#[derive(Debug, PartialEq, Eq)]
enum Judgement {
    Pass,
    Skip(String),
    Fail(String),
}

/// Runs every program, writes the report, and returns whether none failed.
pub fn check_programs(
    manifest: &Manifest,
    gpu: &DeviceInfo,
    runtime: &Runtime<'_>,
    junit: &Path,
) -> Result<bool> {
    let mut suite = TestSuite::new(format!("{} on {}", runtime.name, gpu.name));
    for (name, program) in &manifest.programs {
        let mut case = TestCase::new(name, TestCaseStatus::success());
        let verdict = if let Some(reason) = reason_not_to_run(program, manifest.vendor, gpu) {
            Judgement::Skip(reason.into())
        } else {
            let start = Instant::now();
            let outcome = runtime.run(name, None, &program.env)?;
            let finished = &outcome.finished;
            case.set_time(start.elapsed()).set_system_out(finished.stdout.text());
            case.set_system_err(finished.stderr.text());
            judge(program, manifest.vendor, outcome.verdict(), finished)
        };
        let (status, word, why) = match &verdict {
            Judgement::Pass => (TestCaseStatus::success(), "pass", ""),
            Judgement::Skip(why) => (TestCaseStatus::skipped(), "skip", why.as_str()),
            Judgement::Fail(why) => {
                (TestCaseStatus::non_success(NonSuccessKind::Failure), "FAIL", why.as_str())
            }
        };
        println!("{}", format!("{} {word} {name} {why}", runtime.name).trim_end());
        case.status = status;
        case.status.set_message(why);
        suite.add_test_case(case);
    }
    let (failed, total) = (suite.failures, suite.tests);
    let skipped = suite.skipped;
    let passed = total - failed - skipped;
    println!("{}: {passed} passed, {failed} failed, {skipped} skipped", runtime.name);
    let mut report = Report::new(&manifest.architecture);
    report.add_test_suite(suite);
    fs::write(junit, report.to_string()?)?;
    Ok(failed == 0)
}

fn reason_not_to_run<'a>(
    program: &'a Program,
    vendor: Vendor,
    gpu: &DeviceInfo,
) -> Option<&'a str> {
    let unified = gpu.capabilities.contains(Capabilities::UNIFIED_MEMORY);
    let unmet = program.needs_unified_memory && !unified;
    program.left_out.get(vendor).or(unmet.then_some("this GPU has no unified shared memory"))
}

fn judge(program: &Program, vendor: Vendor, verdict: Verdict, finished: &Finished) -> Judgement {
    let (error, stdout, stderr) =
        (program.error.get(vendor), finished.stdout.text(), finished.stderr.text());
    let first_line = stderr.lines().chain(stdout.lines()).next().unwrap_or("");
    let has_ended_as_expected = match error {
        None => verdict == Verdict::Passed,
        Some(_) => matches!(verdict, Verdict::Stopped | Verdict::Failed(1)),
    };
    if verdict == Verdict::Failed(SKIP) {
        Judgement::Skip(format!("it has nothing to check here: {first_line}"))
    } else if let Verdict::Untested(obstacle) = verdict {
        Judgement::Fail(format!("{obstacle}: {first_line}"))
    } else if !has_ended_as_expected {
        Judgement::Fail(format!("{}: {first_line}", finished.ending))
    } else if stdout != program.stdout.as_deref().unwrap_or("ok\n") {
        Judgement::Fail(format!("it printed {stdout:?}"))
    } else if let Some(error) = error.filter(|error| !stderr.contains(error)) {
        Judgement::Fail(format!("its message lacks {error:?}: {first_line}"))
    } else {
        Judgement::Pass
    }
}

#[cfg(test)]
mod tests {
    use simrun::Verdict::{Failed, Findings, Passed, Stopped, TimedOut};

    use super::*;

    fn verdict(special: &str, verdict: Verdict, stdout: &str, stderr: &str) -> &'static str {
        let mut finished = Finished::silent(simrun::Ending::Exited(0));
        finished.stdout.push(stdout.as_bytes()).unwrap();
        finished.stderr.push(stderr.as_bytes()).unwrap();
        match judge(&toml::from_str(special).unwrap(), Vendor::Nvidia, verdict, &finished) {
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
        let special = "stdout = ''\nerror.nvidia = 'CRASH'";
        assert_eq!(verdict(special, Stopped, "", "a CRASH"), "pass");
        assert_eq!(verdict(special, Stopped, "", "something else"), "fail");
        assert_eq!(verdict(special, Passed, "", "a CRASH"), "fail");
    }
}
