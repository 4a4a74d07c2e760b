//! What a program has done, in terms that let a real GPU be compared with the virtual one.

use std::collections::BTreeMap;
use std::fmt;

use simrun::{Ending, Outcome, Verdict};
use simrun_events::findings::Kind;

use crate::differences::Difference;
use crate::manifest::{Manifest, Role};

/// The virtual GPU gives a finding where a real one gives an error code or never ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Behaviour {
    Ended(Ending, String),
    KernelFailed,
    Hung,
}

impl Behaviour {
    pub fn of(outcome: &Outcome) -> Self {
        let (ending, stderr) = (outcome.finished.ending, outcome.finished.stderr.text());
        let has_deadlock = outcome.report.findings.iter().any(|it| it.kind == Kind::Deadlock);
        // A GPU that also drives a display ends a kernel that hangs, with this error.
        if has_deadlock
            || matches!(ending, Ending::TimedOut(_))
            || stderr.contains("LAUNCH_TIMEOUT")
        {
            return Self::Hung;
        }
        let has_libgomp_stopped = ending == Ending::Exited(1) && stderr.contains("libgomp: cu");
        match outcome.verdict() {
            Verdict::Findings | Verdict::Stopped => Self::KernelFailed,
            _ if has_libgomp_stopped => Self::KernelFailed,
            _ => Self::Ended(ending, outcome.finished.stdout.text()),
        }
    }
}

impl fmt::Display for Behaviour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended(ending, stdout) => write!(f, "{ending} after printing {stdout:?}"),
            Self::KernelFailed => f.write_str("an error or a finding"),
            Self::Hung => f.write_str("a hang or a deadlock"),
        }
    }
}

/// The behaviour of each program that ran on one GPU, by its name.
pub type Behaviours = BTreeMap<String, Behaviour>;

/// The programs that ran on both GPUs and behaved differently. A mistake may, since a GPU need not
/// notice it.
pub fn compare(manifest: &Manifest, real: &Behaviours, simulated: &Behaviours) -> Vec<Difference> {
    let compare = |(name, real): (&String, &Behaviour)| {
        let simulated = simulated.get(name).filter(|simulated| *simulated != real)?;
        Some(Difference {
            subject: name.clone(),
            real: real.to_string(),
            simulated: simulated.to_string(),
            is_allowed: matches!(manifest.programs[name].role, Role::Mistake(_)),
        })
    };
    real.iter().filter_map(compare).collect()
}
