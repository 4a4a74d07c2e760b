//! `simrun sweep`: fail each device operation in turn.

mod class;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anstream::{print, println};
use anyhow::{Result, ensure};
use simrun_events::Event;
use simrun_events::tally::Count;
use simrun_scenario::config::{Config, Effect, Fault, Op, When};
use simrun_scenario::describe_fault;

use self::class::{Class, leaked_bytes};
use super::trial::{self, Attempt, Trial};
use crate::observed::Observed;
use crate::parallel;
use crate::run::Verdict;
use crate::text::{self, counted, printable};

#[derive(clap::Args)]
pub struct Options {
    /// How many calls to fail at each call site: the first, the last and some between
    #[arg(long, value_name = "N", default_value = "3")]
    per_site: NonZeroUsize,
    /// Fail every call
    #[arg(long, conflicts_with = "per_site")]
    all: bool,
    /// List every run, not only those that fail
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    trial: trial::Options,
}

struct Sweep<'a> {
    trial: Trial<'a>,
    clean: Attempt,
    leaked_when_clean: usize,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut trial = Trial::new(&options.trial)?;
    let clean = trial.first_run(&Config { census: true, ..trial.sim.clone() })?;
    let (ending, said) = (clean.outcome.finished.ending, clean.outcome.finished.quoted());
    let failure = if clean.outcome.has(Count::Findings) {
        clean.outcome.describe_findings()
    } else {
        ending.to_string()
    };
    ensure!(
        clean.outcome.verdict() == Verdict::Passed,
        "the program fails with no fault added ({failure})\n{}",
        said.trim_end()
    );
    trial.ensure_worth_repeating(&clean.outcome)?;
    let census = clean.outcome.observed()?;
    let plan = Plan::of(&census, if options.all { NonZeroUsize::MAX } else { options.per_site })?;
    let (operations, sites) =
        (counted(plan.operations, "operation"), counted(plan.sites, "call site"));
    ensure!(
        plan.operations > 0,
        "the program used no device that can be made to fail; for real GPUs, give --plugin cuda or --plugin hsa"
    );
    println!("The clean run made {operations} at {sites}, and ended with {ending}.");
    let faults = options.trial.shard.select(plan.faults);
    let leaked_when_clean = leaked_bytes(&census)?;
    let sweep = Sweep { trial, clean, leaked_when_clean };

    let progress = text::progress(faults.len(), "runs")?;
    let mut counts = BTreeMap::from([(Class::Handled, 0), (Class::Stopped, 0)]);
    let work = |fault: &Fault| sweep.try_fault(fault).inspect(|_| progress.inc(1));
    parallel::in_order(&faults, sweep.trial.jobs(), work, |_, (class, report)| {
        *counts.entry(class).or_default() += 1;
        if class.is_bad() || options.verbose {
            progress.suspend(|| print!("{report}"));
        }
    })?;
    drop(progress);
    let parts: Vec<_> =
        counts.iter().map(|(class, count)| format!("{count} {}", class.words().2)).collect();
    println!("\n{}: {}", counted(faults.len(), "run"), parts.join(", "));
    Ok(ExitCode::from(u8::from(counts.keys().any(|class| class.is_bad()))))
}

impl Sweep<'_> {
    /// Makes one run, and returns its class and its report.
    fn try_fault(&self, fault: &Fault) -> Result<(Class, String)> {
        let Self { trial, clean, .. } = self;
        let mut sim = trial.sim.clone();
        sim.faults.push(fault.clone());
        sim.check()?;
        let run = trial.run(&sim, &trial.env)?;
        let (outcome, observed) = (&run.outcome, run.outcome.observed()?);
        let struck = observed.strikes()?.remove(&trial.sim.faults.len());
        let difference = trial.difference(clean, &run)?;
        // Memory that could not be freed is the fault's doing.
        let leaked = if fault.op == Op::Free { 0 } else { leaked_bytes(&observed)? };
        let class = match Class::of(outcome, difference.is_none()) {
            Class::Wrong if outcome.verdict() == Verdict::Passed => {
                trial
                    .ensure_steady(clean, "two clean runs", || trial.run(&trial.sim, &trial.env))?;
                Class::Wrong
            }
            class if class.is_bad() => class,
            _ if leaked > self.leaked_when_clean => Class::Leak,
            _ if struck.is_none() => Class::NotReached,
            class => class,
        };

        let onward =
            if matches!(fault.when, When::FromNth(_)) { ", and all later ones" } else { "" };
        let rank = fault.rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        let title = match struck {
            Some(call) => printable(&format!("{rank}failing {call}{onward}")),
            None => describe_fault(fault),
        };
        let (label, style, _) = class.words();
        let mut report = format!("{style}{label:<7}{style:#} {title}\n");
        if !class.is_bad() {
            return Ok((class, report));
        }
        if class == Class::Wrong
            && outcome.verdict() != Verdict::Passed
            && outcome.has(Count::Fallbacks)
        {
            writeln!(report, "  the host took over, and the program then failed")?;
        }
        match &difference {
            _ if outcome.has(Count::Findings) => {
                writeln!(report, "  {}", outcome.describe_findings())?
            }
            Some(difference) if class == Class::Wrong => write!(report, "{difference}")?,
            _ if class == Class::Leak => {
                writeln!(report, "  the runtime left {leaked} bytes on a device")?
            }
            _ => writeln!(report, "  {}", outcome.finished.ending)?,
        }
        let command =
            trial.command_line(trial.exec_words().chain(["--fault".into(), describe_fault(fault)]));
        writeln!(report, "{}  reproduce: {}", outcome.finished.quoted(), printable(&command))?;
        if let Some(folder) = &trial.options.save {
            let scenario = trial.scenario(&title, (&sim, &trial.env), difference.as_ref())?;
            let note = "# If the program should stop here instead, expect `exit = \"failure\"`.";
            let keys = describe_fault(fault).replace(",effect=fail", "").replace("op=", "");
            let stem =
                format!("{}-{}", trial.program_name(), keys.replace('=', "").replace(',', "-"));
            let path = trial::save(folder, &stem, "toml", &format!("{scenario}{note}\n"))?;
            writeln!(report, "  saved as {}", path.display())?;
        }
        Ok((class, report))
    }
}

// Choosing which of a clean run's operations to fail.

pub struct Plan {
    pub operations: usize,
    pub sites: usize,
    /// One for each run.
    pub faults: Vec<Fault>,
}

impl Plan {
    /// Calls share a site if they have the same rank, device, operation, source line and name.
    pub fn of(census: &Observed, per_site: NonZeroUsize) -> Result<Self> {
        let (mut sites, mut operations) = (HashMap::<_, Vec<u64>>::new(), 0);
        for event in census.events() {
            if let (rank, Event::Called(call)) = event? {
                let site = (rank, call.device, call.op, call.site, call.subject.name());
                sites.entry(site).or_default().push(call.nth);
                operations += 1;
            }
        }
        let mut chosen = Vec::new();
        for (&(rank, device, op, ..), calls) in &mut sites {
            calls.sort_unstable();
            chosen.extend(spread(calls, per_site).map(|nth| (rank, device, op, nth)));
        }
        // Shards must agree on the order, which that of threads would not give them.
        chosen.sort_unstable();
        chosen.dedup();
        let faults = chosen.into_iter().flat_map(|(rank, device, op, nth)| {
            // A device starts only once.
            let whens = [Some(When::Nth(nth)), (op != Op::Init).then_some(When::FromNth(nth))];
            let fault = move |when| Fault {
                device: Some(device),
                rank,
                when,
                ..Fault::new(op, Effect::Fail)
            };
            whens.into_iter().flatten().map(fault)
        });
        Ok(Self { operations, sites: sites.len(), faults: faults.collect() })
    }
}

/// The first, the last, and others evenly between them.
fn spread(calls: &[u64], most: NonZeroUsize) -> impl Iterator<Item = u64> {
    let count = calls.len().min(most.get());
    (0..count).map(move |at| calls[at * (calls.len() - 1) / (count - 1).max(1)])
}
