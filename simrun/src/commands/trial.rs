//! What `sweep` and `explore` share: running one program many times, and saving a run that failed.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;
use simrun_events::findings::{CHECK_VARIABLE, SUPPRESS_VARIABLE};
use simrun_events::tally::Count;
use simrun_scenario::Draft;
use simrun_scenario::config::Config;

use super::options::{Shard, parse_timeout};
use crate::environment::{self, DECISIVE_VARIABLES, DeviceOptions, Variables};
use crate::findings::{SuppressOption, SuppressionFile, annotations};
use crate::parallel;
use crate::process::{Capture, Ending};
use crate::run::{Outcome, RACES_NEED_GPU, Run};
use crate::runtime::Runtime;
use crate::text::{self, printable};

/// The limit for the first run, from whose time the others' limit follows.
const FIRST_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
#[group(id = "trial")]
pub struct Options {
    /// How many runs to make at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Make only the Ith of N equal parts of the runs, counting from 1
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    pub shard: Shard,
    /// When a run counts as hung [default: 10s plus 20 times the first run]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Leave lines that match out of the comparison of standard output
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    ignore: Vec<Regex>,
    /// Save each failure as a scenario in this folder
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    #[command(flatten)]
    suppress: SuppressOption,
    #[command(flatten)]
    pub devices: DeviceOptions,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// A program, ready to be run again and again.
pub struct Trial<'a> {
    pub options: &'a Options,
    /// The devices that the user asked for.
    pub sim: Config,
    /// The variables that a saved run must set.
    pub env: BTreeMap<String, String>,
    variables: Variables,
    limit: Duration,
    /// Whether a run has been repeated, and has printed the same again.
    is_steady: AtomicBool,
    _suppressions: Option<SuppressionFile>,
}

/// One run, with its whole standard output.
pub struct Attempt {
    pub outcome: Outcome,
    time: Duration,
    output: Output,
}

impl<'a> Trial<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let scenario = options.devices.scenario()?;
        let mut variables =
            options.devices.virtual_variables_over(scenario.as_ref(), &Runtime::unpack()?)?;
        let sim = environment::sim_of(&variables)?;
        let inherited =
            DECISIVE_VARIABLES.map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
        let env = inherited.into_iter().flatten().chain(scenario.into_iter().flat_map(|it| it.env));
        let mut env: BTreeMap<_, _> = env.collect();
        env.extend(
            environment::asks_for_checks(&variables).then(|| (CHECK_VARIABLE.into(), "1".into())),
        );
        let _suppressions = options.suppress.open(&mut variables)?;
        // A saved run needs them too, but a pipe will be gone by then.
        let lasting = _suppressions.iter().filter(|file| file.in_memory.is_none());
        env.extend(lasting.map(|file| (SUPPRESS_VARIABLE.into(), file.path.display().to_string())));
        if let Some(folder) = &options.save {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        let limit = options.timeout.unwrap_or(FIRST_TIMEOUT);
        Ok(Self {
            options,
            sim,
            env,
            variables,
            limit,
            is_steady: AtomicBool::new(false),
            _suppressions,
        })
    }

    pub fn jobs(&self) -> NonZeroUsize {
        self.options.jobs.unwrap_or_else(parallel::default_jobs)
    }

    /// Makes the run that sets the time-out of the others.
    pub fn first_run(&mut self, sim: &Config) -> Result<Attempt> {
        let run = self.run(sim, &self.env)?;
        if run.outcome.has(Count::CheckedCpuKernels) {
            text::note(RACES_NEED_GPU);
        }
        let scaled = Duration::from_secs(10 + (run.time * 20).as_secs());
        self.limit = self.options.timeout.unwrap_or(scaled);
        Ok(run)
    }

    /// Fails if further runs would test nothing, or not what the user asked for.
    pub fn ensure_worth_repeating(&self, first: &Outcome) -> Result<()> {
        first.ensure_device_was_used()?;
        let unfired =
            self.options.devices.unfired_faults(&self.variables, |at| first.has_fired(at))?;
        ensure!(unfired.is_empty(), environment::describe_unfired(&unfired));
        Ok(())
    }

    /// The words of `simrun exec` with this command's options.
    pub fn exec_words(&self) -> impl Iterator<Item = String> {
        let suppress = self
            .options
            .suppress
            .suppress
            .iter()
            .flat_map(|path| ["--suppress".into(), path.display().to_string()]);
        ["exec".into()].into_iter().chain(self.options.devices.words()).chain(suppress)
    }

    pub fn run(&self, sim: &Config, env: &BTreeMap<String, String>) -> Result<Attempt> {
        let mut command = Command::new(&self.options.command[0]);
        command.args(&self.options.command[1..]).envs(env);
        let mut variables = self.variables.clone();
        variables.insert(simrun_scenario::config::VARIABLE.into(), sim.to_json().into());
        let mut run = Run::new(command, &variables)?.with_events()?;
        let stdout = run.folder()?.join("stdout");
        let file =
            File::create(&stdout).with_context(|| format!("cannot write {}", stdout.display()))?;
        let start = Instant::now();
        let outcome = run.capture(self.limit, [Capture::copying_to(file), Capture::default()])?;
        outcome.ensure_tested()?;
        annotations::print(&outcome.report.findings);
        Ok(Attempt { outcome, time: start.elapsed(), output: Output::new(stdout) })
    }

    /// The first line in which two runs' standard output differs.
    pub fn difference(&self, expected: &Attempt, actual: &Attempt) -> Result<Option<Difference>> {
        Ok(expected.output.difference(&actual.output, &self.options.ignore)?)
    }

    /// Output that differs between two runs proves nothing if it also differs when one of them is
    /// repeated, as timings do. So this has `repeat` make `run` again, unless an earlier call has found the
    /// output steady. `both` names the run and its repeat in the error.
    pub fn ensure_steady(
        &self,
        run: &Attempt,
        both: &str,
        repeat: impl FnOnce() -> Result<Attempt>,
    ) -> Result<()> {
        if !self.is_steady.load(Relaxed) {
            let again = repeat()?;
            if let (Ending::Exited(_), Some(difference)) =
                (again.outcome.finished.ending, self.difference(run, &again)?)
            {
                bail!(
                    "{both} print different lines; if such lines may vary, as timings do, leave them out with --ignore REGEX\n{}",
                    difference.to_string().trim_end()
                );
            }
            self.is_steady.store(true, Relaxed);
        }
        Ok(())
    }

    /// A line for the shell that gives the program to simrun, after these words.
    pub fn command_line(&self, words: impl IntoIterator<Item = String>) -> String {
        let first = ["simrun".to_owned()].into_iter().chain(words).chain(["--".into()]);
        let quoted = |word: String| {
            // The library would quote every `=` and `,`.
            let is_plain =
                |letter: char| letter.is_ascii_alphanumeric() || "_-+./=,".contains(letter);
            match shlex::try_quote(&word) {
                Ok(quoted) if word.is_empty() || !word.chars().all(is_plain) => quoted.into_owned(),
                _ => word,
            }
        };
        first.chain(self.options.command.iter().cloned()).map(quoted).collect::<Vec<_>>().join(" ")
    }

    /// The name that saved files start with.
    pub fn program_name(&self) -> &str {
        simrun_events::file_name(&self.options.command[0])
    }

    /// The scenario of a run with these settings, which expects success, and the line that it failed to print.
    pub fn scenario(
        &self,
        description: &str,
        (sim, env): (&Config, &BTreeMap<String, String>),

        difference: Option<&Difference>,
    ) -> Result<String> {
        let stdout = difference.and_then(|it| it.expected.clone()).filter(|line| !line.is_empty());
        let directory = std::env::current_dir()?;
        let draft = Draft {
            description,
            command: &self.options.command,
            directory: &directory.to_string_lossy(),
            env,
            timeout: self.limit,
            sim,
            status: 0,
            stdout: stdout.as_slice(),
        };
        Ok(draft.to_toml())
    }
}

/// Writes `STEM.EXTENSION`, or `STEM-N.EXTENSION` if another file has that name.
pub fn save(folder: &Path, stem: &str, extension: &str, content: &str) -> Result<PathBuf> {
    let mut path = folder.join(format!("{stem}.{extension}"));
    for number in 2.. {
        match File::create_new(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => {
                if fs::read(&path).is_ok_and(|old| old == content.as_bytes()) {
                    break;
                }
                path = folder.join(format!("{stem}-{number}.{extension}"));
            }
            file => {
                (file
                    .and_then(|mut file| std::io::Write::write_all(&mut file, content.as_bytes())))
                .with_context(|| format!("cannot write {}", path.display()))?;
                break;
            }
        }
    }
    Ok(path)
}

// Comparing what two runs printed.

/// The most characters of a line that a report shows.
const SHOWN: usize = 200;

/// A run's whole standard output, in a file.
pub struct Output(PathBuf);

/// The first lines that differ. None stands for the end of the output.
pub struct Difference {
    pub expected: Option<String>,
    actual: Option<String>,
}

impl Output {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn difference(&self, actual: &Self, ignore: &[Regex]) -> io::Result<Option<Difference>> {
        let (mut expected, mut actual) = (self.lines(ignore)?, actual.lines(ignore)?);
        loop {
            let pair = [expected.next().transpose()?, actual.next().transpose()?];
            if pair[0] != pair[1] {
                let text = |line: Vec<u8>| String::from_utf8_lossy(&line).into_owned();
                let [expected, actual] = pair.map(|line| line.map(text));
                return Ok(Some(Difference { expected, actual }));
            }
            if pair[0].is_none() {
                return Ok(None);
            }
        }
    }

    fn lines(&self, ignore: &[Regex]) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        let is_ignored =
            |line: &Vec<u8>| ignore.iter().any(|it| it.is_match(&String::from_utf8_lossy(line)));
        let lines = BufReader::new(File::open(&self.0)?).split(b'\n');
        Ok(lines.filter(move |line| !line.as_ref().is_ok_and(is_ignored)))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |line: &Option<String>| match line {
            Some(line) => format!("{:?}", printable(line).chars().take(SHOWN).collect::<String>()),
            None => "the end of the output".into(),
        };
        writeln!(f, "  expected {}\n    actual {}", show(&self.expected), show(&self.actual))
    }
}
