//! The one way to run a user's program, and the one verdict on how that went.
//!
//! An exit status says too little. A shell, a pipeline or a test driver may swallow it, and a program
//! that never reached a device exits with 0 too. So every process of a run also counts what happened to
//! it in a [`Tally`], and the verdict rests on both.

use std::fmt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use simrun_events::findings::{REPORT_VARIABLE, Report, SUPPRESS_VARIABLE};
use simrun_events::tally::{self, Count, Tally, TallyFile};
use simrun_sys::libgomp::Offloading;
use tempfile::TempDir;

use crate::environment::{self, DECISIVE_VARIABLES, OFFLOAD_VARIABLE, Variables};
use crate::observed::Observed;
use crate::process::{self, Capture, Ending, Finished};

/// How long to wait, once a program has ended, for offloading processes that it did not wait for. There
/// has to be a limit, since it may have started a server on purpose.
const WAIT_FOR_STRAGGLERS: Duration = Duration::from_secs(5);

/// The remark on a test or a scenario that passed without offloading anything.
pub const NO_DEVICE: &str = "used no device";

/// The remark on a run that the checker has followed on the virtual CPU device.
pub const RACES_NEED_GPU: &str =
    "races inside kernels are found only on the virtual GPU: build with --gpu --check";

/// A program that is ready to be run.
pub struct Run {
    command: Command,
    file: TallyFile,
    tally: Arc<Tally>,
    /// Holds the run's events and its report, if it needs one.
    folder: Option<TempDir>,
    requires_offload: bool,
}

/// All that is known of a run that has ended.
pub struct Outcome {
    /// How its first process ended, and what it printed if that was captured.
    pub finished: Finished,
    /// What it found, if it was captured.
    pub report: Report,
    tally: Arc<Tally>,
    is_mandatory: bool,
    /// Whether it has regions from GCC, which must run on the virtual GPU.
    needs_gcc_kernel: bool,
    /// Whether the virtual GPU's checks were asked for.
    pub(crate) needs_checks: bool,
    folder: Option<TempDir>,
}

/// What came of a run, by the gravest thing that happened in any of its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// A process had a finding.
    Findings,
    /// The run shows nothing about its program.
    Untested(Obstacle),
    /// It was still running at the time limit.
    TimedOut,
    /// A signal killed it, or the runtime panicked.
    Crashed,
    /// The runtime ended it with an error.
    Stopped,
    /// It exited with this status, which is not 0.
    Failed(i32),
    /// It exited with status 0, and nothing was wrong.
    Passed,
}

/// Why a run shows nothing about its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// A virtual device failed, and no injected fault was the cause.
    DeviceFailed,
    /// Events or findings could not be written.
    RecordsLost,
    /// Offloading was mandatory, and no process loaded the runtime.
    NeverLoaded,
    /// A program from GCC succeeded without running a kernel. libgomp falls back to the host silently.
    GccRanOnHost,
    /// Checks were asked for, and kernels ran where there are none.
    Unchecked,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeviceFailed => "a virtual device failed, so the program was not tested",
            Self::RecordsLost => "the run's events or findings could not all be written; is the disk or the temporary folder full?",
            Self::NeverLoaded => "OMP_TARGET_OFFLOAD is mandatory, but no process loaded the offload runtime: build the program with `simrun cc`, or with -fopenmp-targets",
            Self::GccRanOnHost => "the program has regions from GCC, and ran none on the virtual GPU: check its device numbers and `if` clauses; it also needs -foffload=nvptx-none, libgomp's nvptx plugin, and `sim-gpu` among the plugins",
            Self::Unchecked => "--check was given, but the program's kernels ran unchecked, on another device than the virtual GPU: build it with `simrun cc --gpu` or for NVIDIA's GPUs, and give --plugin sim-gpu if it has code for other devices too",
        })
    }
}

impl Run {
    /// A run of `command` with `variables` set over the inherited ones.
    pub fn new(mut command: Command, variables: &Variables) -> Result<Self> {
        let made = TallyFile::create().and_then(|file| Ok((Arc::new(file.tally()?), file)));
        let (tally, file) = made.context("cannot make the file in which a run is followed")?;
        let counters = Arc::clone(&tally);
        let lead = move || {
            counters.set_leader();
            Ok(())
        };
        // SAFETY: the closure makes one system call and writes one word.
        unsafe { command.envs(variables).pre_exec(lead) };
        Ok(Self { command, file, tally, folder: None, requires_offload: true })
    }

    /// Keeps the variables of the user's shell that would change the verdict from reaching the program.
    pub fn apart_from_shell(mut self) -> Self {
        for name in DECISIVE_VARIABLES.into_iter().chain([SUPPRESS_VARIABLE]) {
            if !self.command.get_envs().any(|(given, _)| given == name) {
                self.command.env_remove(name);
            }
        }
        self
    }

    /// Lets the program be one that never loads the runtime, even if offloading is mandatory.
    pub fn not_requiring_offload(self) -> Self {
        Self { requires_offload: false, ..self }
    }

    /// Has the run write its events, for `Outcome::observed`.
    pub fn with_events(mut self) -> Result<Self> {
        let folder = self.folder()?.to_owned();
        self.command.env(simrun_events::VARIABLE, folder);
        Ok(self)
    }

    /// A temporary folder that lasts as long as the run's outcome.
    pub fn folder(&mut self) -> Result<&std::path::Path> {
        let folder = self.folder.take().map_or_else(process::scratch_folder, Ok)?;
        Ok(self.folder.insert(folder).path())
    }

    /// The counts so far.
    pub fn tally(&self) -> Arc<Tally> {
        Arc::clone(&self.tally)
    }

    /// Runs it with no input and with its output captured, for a command that judges it. When it ends or
    /// `limit` passes, its whole process group is killed.
    pub fn capture(self, limit: Duration, captures: [Capture; 2]) -> Result<Outcome> {
        let mut run = self.apart_from_shell();
        let report = run.folder()?.join("report.json");
        run.command.env(REPORT_VARIABLE, &report);
        // The verdict is this command's to give, so no supervisor further out is told.
        run.prepare(None)?;
        let has_stragglers = |since_end| since_end < WAIT_FOR_STRAGGLERS && run.file.is_in_use();
        let finished = process::watch_into(&mut run.command, limit, captures, has_stragglers)?;
        let report = Report::read_or_empty(&report).context("cannot read the run's findings")?;
        Ok(run.into_outcome(finished, report))
    }

    /// Runs it in our place, with our streams and signals. The inner error says that it did not start.
    /// We let go of standard output, unless we have `more_to_print`.
    pub(crate) fn supervise(
        mut self,
        more_to_print: bool,
    ) -> Result<Result<Outcome, process::NotStarted>> {
        self.prepare(std::env::var(tally::VARIABLE).ok())?;
        let ending = match process::supervise(&mut self.command, more_to_print) {
            Ok(ending) => ending,
            Err(cause) => return Ok(Err(process::NotStarted::new(&self.command, cause))),
        };
        let end = std::time::Instant::now();
        while self.file.is_in_use() && !matches!(ending, Ending::Interrupted(_)) {
            if end.elapsed() > WAIT_FOR_STRAGGLERS {
                crate::text::warn(
                    "the program has left processes running that may offload; what they do from now on does not count",
                );
                break;
            }
            std::thread::sleep(Duration::from_micros(200).max(end.elapsed() / 8));
        }
        Ok(Ok(self.into_outcome(Finished::silent(ending), Report::default())))
    }

    /// Tells the program where its tally is, after those of any `outer` supervisors.
    fn prepare(&mut self, outer: Option<String>) -> Result<()> {
        let entries: Vec<_> = outer.into_iter().chain([self.file.entry()]).collect();
        self.command.env(tally::VARIABLE, entries.join(":"));
        let variables = self.variables();
        let ours = variables.iter().filter(|(name, _)| name.starts_with("SIMRUN_"));
        Ok(self.file.keep_variables(ours.map(|(name, value)| (&**name, &**value)))?)
    }

    /// The variables that the program gets.
    fn variables(&self) -> Variables {
        let mut variables = Variables::new();
        let inherited = std::env::vars_os().map(|(name, value)| (name, Some(value)));
        let given =
            self.command.get_envs().map(|(name, value)| (name.into(), value.map(Into::into)));
        for (name, value) in inherited.chain(given) {
            let name = name.to_string_lossy().into_owned();
            match value {
                Some(value) => variables.insert(name, value),
                None => variables.remove(&name),
            };
        }
        variables
    }

    fn into_outcome(self, finished: Finished, report: Report) -> Outcome {
        let variables = self.variables();
        let policy =
            variables.get(OFFLOAD_VARIABLE).map(|it| it.to_string_lossy()).unwrap_or_default();
        let policy_is = |name| policy.trim().eq_ignore_ascii_case(name);
        let is_mandatory = self.requires_offload && policy_is("mandatory");
        // The driver cannot count a program for which libgomp never loads it.
        let is_unseen_gcc_program = || {
            !self.tally.any(Count::Loads)
                && !environment::may_use_real_gpu(&variables)
                && self.has_gcc_regions()
        };
        let needs_gcc_kernel = !policy_is("disabled")
            && (self.tally.any(Count::GccPrograms) || is_unseen_gcc_program());
        Outcome {
            finished,
            report,
            tally: self.tally,
            is_mandatory,
            needs_gcc_kernel,
            needs_checks: environment::asks_for_checks(&variables),
            folder: self.folder,
        }
    }

    /// Whether the executable itself has regions that GCC compiled for offloading.
    fn has_gcc_regions(&self) -> bool {
        let read = || {
            let folder = self.command.get_current_dir().unwrap_or(".".as_ref());
            let path =
                which::which_in(self.command.get_program(), std::env::var_os("PATH"), folder);
            let file = std::fs::read(path.ok()?).ok()?;
            let table = goblin::elf::Elf::parse(&file).ok()?.dynamic?.info;
            Some(Offloading::of(file.get(table.strtab..)?.get(..table.strsz)?))
        };
        read().is_some_and(|offloading| offloading.has_regions)
    }
}

impl Outcome {
    /// What came of the run.
    pub fn verdict(&self) -> Verdict {
        match (self.obstacle(), self.finished.ending) {
            _ if self.has(Count::Findings) => Verdict::Findings,
            (Some(obstacle), _) => Verdict::Untested(obstacle),
            (_, Ending::TimedOut(_)) => Verdict::TimedOut,
            (_, Ending::Killed(_) | Ending::Interrupted(_)) => Verdict::Crashed,
            _ if self.has(Count::Panics) => Verdict::Crashed,
            (_, Ending::Exited(0)) => Verdict::Passed,
            _ if self.has(Count::Stops) => Verdict::Stopped,
            (_, Ending::Exited(status)) => Verdict::Failed(status),
        }
    }

    /// Why the run shows nothing about its program, if that is so.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let has_exited = matches!(self.finished.ending, Ending::Exited(_));
        let has_succeeded = self.finished.ending == Ending::Exited(0);
        let obstacles = [
            (self.has(Count::DeviceFailures), Obstacle::DeviceFailed),
            (self.has(Count::LostRecords), Obstacle::RecordsLost),
            (
                self.needs_gcc_kernel && has_succeeded && !self.has(Count::Kernels),
                Obstacle::GccRanOnHost,
            ),
            (
                self.needs_checks && has_succeeded && self.has_unchecked_kernels(),
                Obstacle::Unchecked,
            ),
            (self.is_mandatory && has_exited && !self.has(Count::Loads), Obstacle::NeverLoaded),
        ];
        obstacles.into_iter().find_map(|(holds, obstacle)| holds.then_some(obstacle))
    }

    fn has_unchecked_kernels(&self) -> bool {
        let checked = [Count::CheckedCpuKernels, Count::CheckedGpuKernels];
        self.tally.get(Count::Kernels) > checked.map(|it| self.tally.get(it)).iter().sum()
    }

    /// Fails, with the program's output, if nothing can be concluded from the run.
    pub fn ensure_tested(&self) -> Result<()> {
        match self.obstacle() {
            Some(obstacle) => {
                bail!("{}", format!("{obstacle}\n{}", self.finished.quoted()).trim_end())
            }
            None => Ok(()),
        }
    }

    /// Fails if no process used a device, for a command that would then have nothing to work on.
    pub fn ensure_device_was_used(&self) -> Result<()> {
        let cause = match self.has(Count::Loads) {
            _ if self.has(Count::DeviceUsers) => return Ok(()),
            true => "it ran no construct on one",
            false => {
                "no process loaded the offload runtime; build it with `simrun cc`, or with -fopenmp-targets"
            }
        };
        bail!(
            "{}",
            format!("the program used no device: {cause}\n{}", self.finished.quoted()).trim_end()
        )
    }

    /// Whether something happened in any of its processes.
    pub fn has(&self, count: Count) -> bool {
        self.tally.any(count)
    }

    /// Whether the fault at this position in the settings struck any process.
    pub fn has_fired(&self, fault: usize) -> bool {
        self.tally.has_fired(fault)
    }

    /// The kind and place of each finding.
    pub fn describe_findings(&self) -> String {
        let described: Vec<_> =
            self.report.findings.iter().map(crate::findings::describe).collect();
        match described.is_empty() {
            true => "a finding that is not in this run's report".into(),
            false => described.join(", "),
        }
    }

    /// Its events, if the run was asked for them.
    pub(crate) fn observed(&self) -> Result<Observed> {
        Observed::read(self.folder.as_ref().context("the run wrote no events")?.path())
    }
}
