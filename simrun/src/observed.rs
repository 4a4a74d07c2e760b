//! The events that the processes of a run have written.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use simrun_events::{Call, Event, EventFile, Record, Step};
use simrun_scenario::config::Recording;

use crate::text::printable;

/// The file of each process of a run.
pub struct Observed(pub Vec<EventFile>);

impl Observed {
    /// Reads the folder that the run had in [`simrun_events::VARIABLE`].
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(Self(EventFile::read_all(folder)?))
    }

    /// Each process's events.
    pub fn processes(&self) -> impl Iterator<Item = impl Iterator<Item = Result<Record<'_>>>> {
        self.0.iter().map(|file| file.records().map(|record| Ok(record?)))
    }

    /// All events, each with its process's MPI rank.
    pub fn events(&self) -> impl Iterator<Item = Result<(Option<u32>, Event<'_>)>> {
        self.0
            .iter()
            .flat_map(|file| file.records().map(|record| Ok((file.header.rank, record?.event))))
    }

    /// The first call that each fault struck, by the fault's position.
    pub fn strikes(&self) -> Result<BTreeMap<usize, Call<'_>>> {
        let mut strikes = BTreeMap::new();
        for event in self.events() {
            if let (_, Event::Struck(fault, call)) = event? {
                strikes.entry(fault).or_insert(call);
            }
        }
        Ok(strikes)
    }

    /// The steps that each rank took.
    pub fn steps(&self) -> Result<BTreeMap<u32, Vec<Step>>> {
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        for event in self.events() {
            if let (rank, Event::Stepped(step)) = event? {
                ranks.entry(rank.unwrap_or(0)).or_default().push(step);
            }
        }
        Ok(ranks)
    }

    /// How a replay failed to follow its recording, if it did.
    pub fn departure(&self, recording: &Recording) -> Result<Option<String>> {
        let taken = self.steps()?;
        for (rank, steps) in &recording.ranks {
            let count = taken.get(rank).map_or(0, Vec::len);
            if let Some(Step { action, .. }) = steps.get(count) {
                let (number, all) = (count + 1, steps.len());
                return Ok(Some(printable(&format!(
                    "it did not take step {number} of {all}, {action}"
                ))));
            }
        }
        let went_on = self.events().any(|event| matches!(event, Ok((_, Event::Departed))));
        Ok(went_on.then(|| "it went on after the last step".into()))
    }
}
