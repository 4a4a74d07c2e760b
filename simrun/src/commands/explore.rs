//! `simrun explore`: vary the timing and order of device operations, and compare the outcomes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anstream::{print, println};
use anyhow::Result;
use simrun_events::tally::Count;
use simrun_scenario::config::{Config, Recording, Schedule};

use super::trial::{self, Attempt, Difference, Trial};
use crate::environment::HELPERS_VARIABLE;
use crate::process::Ending;
use crate::run::Verdict;
use crate::text::{self, BAD, GOOD, counted, printable};
use crate::{cache, parallel, process};

/// The most outcomes that are told apart.
const MAX_OUTCOMES: usize = 5;

/// The most seeds that are listed for an outcome.
const SEEDS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// How many seeds to try
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    seeds: u32,
    /// The first seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    #[command(flatten)]
    trial: trial::Options,
}

/// Runs that ended alike and printed the same.
struct Group {
    /// That of the first seed, or else the run with nothing varied.
    run: Arc<Attempt>,
    /// The variables of that run.
    env: BTreeMap<String, String>,
    seeds: Vec<u64>,
    is_plain: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut trial = Trial::new(&options.trial)?;
    let plain = trial.first_run(&Config { schedule: Schedule::Free, ..trial.sim.clone() })?;
    if plain.outcome.verdict() == Verdict::Passed || !plain.outcome.has(Count::Loads) {
        trial.ensure_worth_repeating(&plain.outcome)?;
    }
    let (plain, env) = (Arc::new(plain), trial.env.clone());
    let mut outcomes =
        vec![Group { run: Arc::clone(&plain), env, seeds: Vec::new(), is_plain: true }];
    let first = u64::from(options.seed);
    let seeds = options.trial.shard.select((first..first + u64::from(options.seeds)).collect());

    let progress = text::progress(seeds.len(), "seeds")?;
    let (mut unsorted, mut sorted) = (0, Ok(()));
    let needs_helpers = AtomicBool::new(false);
    let work = |seed: &u64| {
        let (run, env) = try_seed(&trial, *seed, &needs_helpers)?;
        let have_passed = [&run, &*plain].iter().all(|it| it.outcome.verdict() == Verdict::Passed);
        if have_passed && trial.difference(&plain, &run)?.is_some() {
            let both = "two runs with the same order of device operations";
            trial.ensure_steady(&run, both, || {
                replay(&trial, &record(&trial, *seed, &run, &env)?)
            })?;
        }
        progress.inc(1);
        Ok((Arc::new(run), env))
    };
    parallel::in_order(&seeds, trial.jobs(), work, |seed, (run, env)| {
        match sort(&trial, &mut outcomes, *seed, run, env) {
            Ok(found_place) => unsorted += usize::from(!found_place),
            Err(error) => sorted = Err(error),
        }
    })?;
    drop(progress);
    sorted?;

    let seeds = counted(seeds.len(), "seed");
    if let [only] = &*outcomes {
        if only.has_passed() {
            println!("{seeds}: {GOOD}one outcome{GOOD:#}, {}", only.describe());
            return Ok(ExitCode::SUCCESS);
        }
        print!("{}", only.run.outcome.finished.quoted());
        println!("  reproduce: {}", printable(&trial.command_line(trial.exec_words())));
        println!("\n{seeds}: {BAD}every run failed alike{BAD:#}, {}", only.describe());
        return Ok(ExitCode::FAILURE);
    }
    outcomes.sort_by_key(|it| Reverse((it.has_passed(), it.is_plain, it.seeds.len())));
    let good = &outcomes[0];
    for outcome in &outcomes {
        report(&trial, outcome, good)?;
    }
    let more = if unsorted > 0 { "more than " } else { "" };
    println!("\n{seeds}: {BAD}{more}{} different outcomes{BAD:#}", outcomes.len());
    if unsorted > 0 {
        println!("If lines such as timings always differ, leave them out with --ignore REGEX.");
    }
    Ok(ExitCode::FAILURE)
}

impl Group {
    fn has_passed(&self) -> bool {
        self.run.outcome.verdict() == Verdict::Passed
    }

    fn describe(&self) -> String {
        describe(&self.run)
    }
}

/// How a run ended, with its findings.
fn describe(Attempt { outcome, .. }: &Attempt) -> String {
    match outcome.verdict() {
        Verdict::Findings => {
            format!("{} ({})", outcome.finished.ending, outcome.describe_findings())
        }
        _ => outcome.finished.ending.to_string(),
    }
}

fn config_for(trial: &Trial, seed: u64) -> Config {
    Config { seed, schedule: Schedule::Varied, ..trial.sim.clone() }
}

/// Makes a seed's run, and gives it with its variables.
///
/// Pauses can only make a `nowait` construct late, so some seeds have it run at once instead. A kernel
/// that waits for the host can never finish that way, which is no fault of the program's. So after one
/// such run has hung, the program `needs_helpers`, and every seed gets them.
fn try_seed(
    trial: &Trial,
    seed: u64,
    needs_helpers: &AtomicBool,
) -> Result<(Attempt, BTreeMap<String, String>)> {
    let (config, mut env) = (config_for(trial, seed), trial.env.clone());
    if seed.is_multiple_of(4) && !needs_helpers.load(Relaxed) && !env.contains_key(HELPERS_VARIABLE)
    {
        env.insert(HELPERS_VARIABLE.into(), "0".into());
        let run = trial.run(&config, &env)?;
        if !matches!(run.outcome.finished.ending, Ending::TimedOut(_)) {
            return Ok((run, env));
        }
        needs_helpers.store(true, Relaxed);
    }
    Ok((trial.run(&config, &trial.env)?, trial.env.clone()))
}

fn record(
    trial: &Trial,
    seed: u64,
    run: &Attempt,
    env: &BTreeMap<String, String>,
) -> Result<Recording> {
    let ranks = run.outcome.observed()?.steps()?;
    Ok(Recording { config: config_for(trial, seed), env: env.clone(), ranks })
}

/// Repeats a run in its recorded order. Any other repeat could print something else because of the very
/// mistake that is being looked for.
fn replay(trial: &Trial, recording: &Recording) -> Result<Attempt> {
    let folder = process::scratch_folder()?;
    let path = trial::save(folder.path(), "recording", "json", &recording.to_json())?;
    let schedule = Schedule::Replay(path.display().to_string());
    trial.run(&Config { schedule, ..recording.config.clone() }, &recording.env)
}

/// Adds a run to its outcome. False if there are too many to make another.
fn sort(
    trial: &Trial,
    outcomes: &mut Vec<Group>,
    seed: u64,
    run: Arc<Attempt>,
    env: BTreeMap<String, String>,
) -> Result<bool> {
    for outcome in outcomes.iter_mut() {
        if outcome.describe() == describe(&run) && trial.difference(&outcome.run, &run)?.is_none() {
            if outcome.seeds.is_empty() {
                (outcome.run, outcome.env) = (run, env);
            }
            outcome.seeds.push(seed);
            return Ok(true);
        }
    }
    let has_room = outcomes.len() < MAX_OUTCOMES;
    outcomes.extend(has_room.then(|| Group { run, env, seeds: vec![seed], is_plain: false }));
    Ok(has_room)
}

fn report(trial: &Trial, outcome: &Group, good: &Group) -> Result<()> {
    let Group { run, env, seeds, is_plain } = outcome;
    let mut runs: Vec<_> = is_plain.then(|| "nothing varied".to_owned()).into_iter().collect();
    runs.extend(seeds.iter().take(SEEDS_SHOWN).map(|seed| format!("seed {seed}")));
    runs.extend(
        (seeds.len() > SEEDS_SHOWN).then(|| format!("and {} more", seeds.len() - SEEDS_SHOWN)),
    );
    let is_first = std::ptr::eq(outcome, good);
    let is_good = is_first && outcome.has_passed();
    let style = if is_good { GOOD } else { BAD };
    let label = if is_first { "OUTCOME" } else { "DIFFERS" };
    println!("{style}{label}{style:#} {}: {}", outcome.describe(), runs.join(", "));
    if is_good {
        return Ok(());
    }
    let difference = trial.difference(&good.run, run)?;
    print!(
        "{}{}",
        difference.as_ref().map(Difference::to_string).unwrap_or_default(),
        run.outcome.finished.quoted()
    );
    let Some(&seed) = seeds.first() else {
        println!("  reproduce, by chance: {}", printable(&trial.command_line(trial.exec_words())));
        return Ok(());
    };

    let recording = record(trial, seed, run, env)?;
    let folder = match &trial.options.save {
        Some(folder) => folder.clone(),
        None => cache::recordings()?,
    };
    cache::create_folder(&folder)?;
    let stem = format!("{}-seed{seed}", trial.program_name());
    let path = trial::save(&folder, &stem, "json", &recording.to_json())?;
    let command = trial.command_line(["replay".into(), path.display().to_string()]);
    println!("  reproduce: {}", printable(&command));
    if trial.options.save.is_some() {
        let schedule = Schedule::Replay(path.file_name().unwrap_or_default().display().to_string());
        let settings = (&Config { schedule, ..recording.config }, &recording.env);
        let description = format!("The order of device operations from seed {seed}");
        let scenario = trial.scenario(&description, settings, difference.as_ref())?;
        println!("  saved as {}", trial::save(&folder, &stem, "toml", &scenario)?.display());
    }
    Ok(())
}
