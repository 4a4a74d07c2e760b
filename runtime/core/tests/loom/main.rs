//! Every interleaving of a few threads on the core as it ships. See `docs/verification.md`.

#![cfg(loom)]

mod devices;
mod images;
mod mappings;

use std::sync::Arc;

use loom::sync::atomic::{AtomicU32, Ordering};
use loom::thread::{Builder, JoinHandle};
use simrun_plugin_api::Result;
use simrun_test_support::fake::Rig;

/// Runs a model in each order that has at most `LOOM_MAX_PREEMPTIONS`, by default 2.
fn explore(model: impl Fn() + Copy + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(2);
    explorer.check(move || with_stack(model).join().unwrap());
}

/// Loom's own stacks are too small for a debug build.
fn with_stack<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 15).spawn(work).unwrap()
}

fn spawn<T: Send + 'static>(
    rig: &Arc<Rig>,
    work: impl FnOnce(&Rig) -> T + Send + 'static,
) -> JoinHandle<T> {
    let rig = rig.clone();
    with_stack(move || work(&rig))
}

/// Lets loom switch threads at each call of a device, before `hook` answers it. That orders nothing.
fn watched(rig: Rig, hook: impl Fn(&str) -> Result<()> + Send + Sync + 'static) -> Arc<Rig> {
    let steps = Arc::new(AtomicU32::new(0));
    let step = move || _ = steps.fetch_add(1, Ordering::Relaxed);
    rig.on_event(step.clone());
    rig.on_call(move |call| {
        step();
        hook(call)
    });
    Arc::new(rig)
}
