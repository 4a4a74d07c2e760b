//! `simrun explore`: vary the timing and order of device operations, and compare the outcomes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::process::ExitCode;

use anstream::{print, println};
use anyhow::Result;
use simrun_sim_config::{Config, Recording, Schedule};

use super::trial::{self, Difference, Run, Trial};
use crate::environment::HELPERS_VARIABLE;
use crate::text::{self, BAD, GOOD, counted, printable};
use crate::{cache, parallel};

/// The most outcomes that are told apart. Output with a timing in it gives one for each seed.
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
struct Outcome {
    /// That of the first seed, or else the run with nothing varied.
    run: Run,
    seeds: Vec<u64>,
    is_plain: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut trial = Trial::new(&options.trial)?;
    let plain = trial.first_run(&Config { schedule: Schedule::Free, ..trial.sim.clone() })?;
    let mut outcomes = vec![Outcome { run: plain, seeds: Vec::new(), is_plain: true }];
    let first = u64::from(options.seed);
    let seeds = options.trial.shard.select((first..first + u64::from(options.seeds)).collect());

    let progress = text::progress(seeds.len(), "seeds")?;
    let (mut unsorted, mut sorted) = (0, Ok(()));
    let work = |seed: &u64| {
        let (sim, env) = settings(&trial, *seed);
        trial.run(&sim, &env).inspect(|_| progress.inc(1))
    };
    parallel::in_order(&seeds, trial.jobs(), work, |seed, run| {
        match sort(&trial, &mut outcomes, *seed, run) {
            Ok(found_place) => unsorted += usize::from(!found_place),
            Err(error) => sorted = Err(error),
        }
    })?;
    drop(progress);
    sorted?;

    let seeds = counted(seeds.len(), "seed");
    if let [only] = &*outcomes {
        println!("{seeds}: {GOOD}one outcome{GOOD:#}, {}", only.run.finished.ending);
        return Ok(ExitCode::SUCCESS);
    }
    outcomes.sort_by_key(|it| Reverse((it.run.finished.succeeded(), it.is_plain, it.seeds.len())));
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

/// Pauses can only make a `nowait` construct late, so some seeds have it run at once instead.
fn settings(trial: &Trial, seed: u64) -> (Config, BTreeMap<String, String>) {
    let mut env = trial.env.clone();
    if seed.is_multiple_of(4) {
        env.entry(HELPERS_VARIABLE.into()).or_insert("0".into());
    }
    (Config { seed, schedule: Schedule::Varied, ..trial.sim.clone() }, env)
}

/// Adds a run to its outcome. False if there are too many to make another.
fn sort(trial: &Trial, outcomes: &mut Vec<Outcome>, seed: u64, run: Run) -> Result<bool> {
    for outcome in outcomes.iter_mut() {
        if outcome.run.finished.ending == run.finished.ending
            && trial.difference(&outcome.run, &run)?.is_none()
        {
            if outcome.seeds.is_empty() {
                outcome.run = run;
            }
            outcome.seeds.push(seed);
            return Ok(true);
        }
    }
    let has_room = outcomes.len() < MAX_OUTCOMES;
    outcomes.extend(has_room.then(|| Outcome { run, seeds: vec![seed], is_plain: false }));
    Ok(has_room)
}

fn report(trial: &Trial, outcome: &Outcome, good: &Outcome) -> Result<()> {
    let Outcome { run, seeds, is_plain } = outcome;
    let mut runs: Vec<_> = is_plain.then(|| "nothing varied".to_owned()).into_iter().collect();
    runs.extend(seeds.iter().take(SEEDS_SHOWN).map(|seed| format!("seed {seed}")));
    runs.extend(
        (seeds.len() > SEEDS_SHOWN).then(|| format!("and {} more", seeds.len() - SEEDS_SHOWN)),
    );
    let is_good = std::ptr::eq(outcome, good);
    let (style, label) = if is_good { (GOOD, "OUTCOME") } else { (BAD, "DIFFERS") };
    println!("{style}{label}{style:#} {}: {}", run.finished.ending, runs.join(", "));
    if is_good {
        return Ok(());
    }
    let difference = trial.difference(&good.run, run)?;
    print!(
        "{}{}",
        difference.as_ref().map(Difference::to_string).unwrap_or_default(),
        run.finished.quoted()
    );
    let Some(&seed) = seeds.first() else {
        let words = ["exec".into()].into_iter().chain(trial.options.devices.words());
        println!("  reproduce, by chance: {}", printable(&trial.command_line(words)));
        return Ok(());
    };

    let (config, env) = settings(trial, seed);
    let recording = Recording { config, env, ranks: run.observed()?.steps()? };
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
        let scenario = trial.scenario(&description, settings, &good.run, difference.as_ref())?;
        println!("  saved as {}", trial::save(&folder, &stem, "toml", &scenario)?.display());
    }
    Ok(())
}
