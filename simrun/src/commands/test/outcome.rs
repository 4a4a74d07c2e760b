//! What can come of a test.

use std::time::Duration;

use anstyle::Style;
use simrun_events::findings::Report;

use crate::process::{Ending, Finished};
use crate::run::Verdict;
use crate::text::{BAD, GOOD, NEUTRAL};

/// The exit status by which a test says that it does not apply, as in Automake and Meson.
const SKIP_STATUS: i32 = 77;

pub struct Outcome {
    pub kind: Kind,
    /// Why it is of that kind, such as `exit status 3`.
    pub reason: String,
    /// The run, or the build if there was no run.
    pub last_step: Finished,
    /// The time for both.
    pub time: Duration,
    /// Whether it passed without using any device.
    pub is_host_only: bool,
    /// Whether the checker followed its kernels on the virtual CPU device.
    pub is_checked_on_cpu: bool,
    /// The positions of the faults that struck it.
    pub fired: Vec<usize>,
    /// What its run found.
    pub report: Report,
    /// Whether the runtime ended it after a finding.
    pub was_stopped: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub enum Kind {
    Passed,
    Failed,
    Finding,
    Untested,
    Crashed,
    TimedOut,
    CompileError,
    CompileTimedOut,
    Skipped,
}

impl Kind {
    pub fn of_run(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Passed,
            Verdict::Failed(SKIP_STATUS) => Self::Skipped,
            Verdict::Failed(_) | Verdict::Stopped => Self::Failed,
            Verdict::Findings => Self::Finding,
            Verdict::Untested(_) => Self::Untested,
            Verdict::Crashed => Self::Crashed,
            Verdict::TimedOut => Self::TimedOut,
        }
    }

    pub fn of_failed_build(ending: Ending) -> Self {
        match ending {
            Ending::TimedOut(_) => Self::CompileTimedOut,
            _ => Self::CompileError,
        }
    }

    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Passed | Self::Skipped)
    }

    pub fn label(self) -> &'static str {
        self.words().0
    }

    pub fn past_tense(self) -> &'static str {
        self.words().1
    }

    pub fn style(self) -> Style {
        match self {
            Self::Passed => GOOD,
            Self::Skipped => NEUTRAL,
            _ => BAD,
        }
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Passed => ("PASS", "passed"),
            Self::Failed => ("FAIL", "failed"),
            Self::Finding => ("FINDING", "had findings"),
            Self::Untested => ("UNTESTED", "could not be tested"),
            Self::Crashed => ("CRASH", "crashed"),
            Self::TimedOut => ("TIMEOUT", "timed out"),
            Self::CompileError => ("COMPILE-ERROR", "did not compile"),
            Self::CompileTimedOut => ("COMPILE-TIMEOUT", "timed out compiling"),
            Self::Skipped => ("SKIP", "skipped"),
        }
    }
}
