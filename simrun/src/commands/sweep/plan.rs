//! Choosing which of a clean run's operations to fail.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use anyhow::Result;
use simrun_events::Event;
use simrun_scenario::config::{Effect, Fault, Op, When};

use crate::observed::Observed;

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
