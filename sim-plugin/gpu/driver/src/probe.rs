//! What a test can see of the driver's calls, and change in them. In a user's program it is off.

use std::sync::{Arc, Mutex};

use crate::cuda::Outcome;
use crate::driver::{Handle, MEMORY, STATE, State};

/// Runs before each kernel. If it gives an outcome, that is the kernel's, and the engine does not run.
pub type Hook = Arc<dyn Fn(&LaunchRecord) -> Option<Outcome> + Send + Sync>;

/// A kernel's launch, as it reached the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaunchRecord {
    /// The kernel's name.
    pub kernel: String,
    /// The handle of its module.
    pub module: Handle,
    /// The number of blocks.
    pub teams: [u32; 3],
    /// The threads of each block.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// Its parameters, as words.
    pub arguments: Vec<u64>,
}

/// The records that a test reads.
#[derive(Default)]
pub struct Probe {
    /// Whether a test is watching. Work then never starts unless somebody asks for it.
    pub is_on: bool,
    /// Each call so far, without `_v2`, except those that switch contexts or describe errors.
    pub calls: Vec<&'static str>,
    /// The kernels that have run.
    pub launches: Vec<LaunchRecord>,
    /// Each breach of the driver's rules.
    pub violations: Vec<String>,
    /// What runs before each kernel, or in its place.
    pub hook: Option<Hook>,
    /// Whether two ranges in one page count as overlapping when they are page-locked, as they may for
    /// NVIDIA's driver.
    pub locks_whole_pages: bool,
    /// What contexts still owned when they were destroyed.
    pub(crate) abandoned: Vec<String>,
    /// The position in `calls` of a call that is to fail, and its status.
    failure: Option<(usize, u32)>,
}

impl Probe {
    /// Lets `skip` more of the calls that `calls` records succeed, and fails the one after them.
    pub fn fail_after(&mut self, skip: usize, status: u32) {
        self.failure = Some((self.calls.len() + skip, status));
    }

    pub(crate) fn admit(&mut self, call: &'static str) -> Outcome {
        if !self.is_on || call.ends_with("Current") {
            return Ok(());
        }
        let failure = self.failure.take_if(|(at, _)| *at == self.calls.len());
        self.calls.push(call);
        failure.map_or(Ok(()), |(_, status)| Err(status))
    }

    /// Records a kernel that is about to run, and gives the hook.
    pub(crate) fn note_launch(&mut self, launch: &LaunchRecord) -> Option<Hook> {
        self.launches.extend(self.is_on.then(|| launch.clone()));
        self.hook.clone()
    }
}

impl State {
    /// What has been made and not released, and contexts that are still pushed over others.
    pub fn leaks(&self) -> Vec<String> {
        let contexts = [
            ("contexts retained", self.contexts.values().map(|it| it.retained.unwrap_or(1)).sum()),
            ("contexts pushed", self.stacks.values().map(|stack| stack.len() - 1).sum()),
        ];
        [listed(&contexts), self.objects(|_| true), self.probe.abandoned.clone()].concat()
    }

    /// How many objects of each kind some contexts own.
    pub(crate) fn objects(&self, is_wanted: impl Fn(Handle) -> bool) -> Vec<String> {
        let is_default = |stream| self.contexts.values().any(|it| it.default_stream == stream);
        let streams = self.streams.owners().filter(|(stream, _)| !is_default(*stream));
        listed(&[
            ("memory ranges", self.regions.values().filter(|it| is_wanted(it.context)).count()),
            ("modules", self.modules.values().filter(|it| is_wanted(it.context)).count()),
            ("streams", streams.filter(|(_, context)| is_wanted(*context)).count()),
            ("events", self.events.values().filter(|it| is_wanted(it.context)).count()),
        ])
    }
}

fn listed(counts: &[(&str, usize)]) -> Vec<String> {
    counts
        .iter()
        .filter(|(_, count)| *count > 0)
        .map(|(what, count)| format!("{what}: {count}"))
        .collect()
}

/// The statics of a loaded copy of the library. The test has its own copy of this crate, with others.
pub type Statics = (&'static Mutex<State>, &'static simrun_gpu_engine::Memory);

#[unsafe(no_mangle)]
#[expect(improper_ctypes_definitions, reason = "only this very crate calls it")]
extern "C" fn simrun_gpu_driver_statics() -> Statics {
    (&STATE, &MEMORY)
}
