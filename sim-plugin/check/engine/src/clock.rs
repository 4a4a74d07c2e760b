//! Vector clocks.
//!
//! A clock has one entry for each *chain* of segments, in which every segment happens before the next.
//! Tasks take over each other's chains, so a clock's size follows the parallelism of the program and
//! not its number of tasks.

use std::sync::{Arc, Mutex};

use simrun_sys::lock;

/// A position on a chain.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    chain: usize,
    position: u64,
}

/// How much of each chain happens before some point of the program.
#[derive(Clone, Debug, Default)]
pub struct VectorClock(Vec<u64>);

impl VectorClock {
    /// Whether an epoch happens before this point.
    pub fn covers(&self, epoch: Epoch) -> bool {
        self.0.get(epoch.chain).is_some_and(|position| *position >= epoch.position)
    }

    pub fn covers_all(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(chain, &position)| self.covers(Epoch { chain, position }))
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }

    /// Gives a new epoch to this point. It extends a chain whose end this clock covers, or else starts
    /// a chain if there are fewer than `limit`. `ends` holds the last position of each chain.
    pub fn advance(&mut self, ends: &mut Self, limit: usize) -> Option<Epoch> {
        let covered = self.0.iter().zip(&ends.0).position(|(own, end)| own == end);
        let chain = covered.or((ends.0.len() < limit).then_some(ends.0.len()))?;
        for clock in [&mut *self, &mut *ends] {
            clock.0.resize(clock.0.len().max(chain + 1), 0);
            clock.0[chain] += 1;
        }
        Some(Epoch { chain, position: self.0[chain] })
    }
}

/// A lock, a barrier or the like. All that was released to it happens before whoever acquires it next.
/// A clone refers to the same object.
#[derive(Clone, Default)]
pub struct SyncObject(Arc<Mutex<VectorClock>>);

impl SyncObject {
    pub fn release(&self, clock: &VectorClock) {
        lock(&self.0).join(clock);
    }

    pub fn acquire(&self, clock: &mut VectorClock) {
        clock.join(&lock(&self.0));
    }
}
