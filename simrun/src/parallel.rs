//! Work on several threads, with the results in order.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};

/// The number of jobs when the user names none.
pub fn default_jobs() -> NonZeroUsize {
    NonZeroUsize::new(simrun_sys::scheduler::processors()).unwrap_or(NonZeroUsize::MIN)
}

/// Does `work` on each item, `jobs` at a time, and hands the results to `report` in the items' order.
///
/// An error stops new work from starting, and is returned once the work under way has ended.
pub fn in_order<'a, T: Sync, R: Send>(
    items: &'a [T],
    jobs: NonZeroUsize,
    work: impl Fn(&T) -> Result<R> + Sync,
    mut report: impl FnMut(&'a T, R),
) -> Result<()> {
    let next = &AtomicUsize::new(0);
    let work = &work;
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, jobs.get().min(items.len())) {
            let worker = thread::Builder::new().spawn_scoped(scope, move || {
                loop {
                    let index = next.fetch_add(1, Relaxed);
                    let Some(item) = items.get(index) else { break };
                    let result = work(item).inspect_err(|_| next.store(items.len(), Relaxed));
                    _ = sender.send((index, result));
                }
            });
            (worker.map_err(simrun_sys::limits::explain).context("cannot start a thread"))
                .inspect_err(|_| next.store(items.len(), Relaxed))?;
        }
        let mut early = BTreeMap::new();
        let mut due = 0;
        for (index, result) in receiver {
            early.insert(index, result);
            while let Some(result) = early.remove(&due) {
                report(&items[due], result?);
                due += 1;
            }
        }
        Ok(())
    })
}
