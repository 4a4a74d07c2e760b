//! The driver's one state, its lock, and the checks that every call passes.
//!
//! One lock guards everything. A call lets go of it for whatever takes long or may call back: reading
//! an image, a copy, a kernel and a callback.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, OnceLock};

use simrun_events::findings::CHECK_VARIABLE;
use simrun_events::tally::Count;
use simrun_gpu_engine::Memory;
use simrun_scenario::config::{self, Config, Schedule};
use simrun_sys::fork::Generation;
use simrun_sys::{lock, unpoisoned};

use crate::client::{self, Client};
use crate::cuda::Outcome;
use crate::cuda::status::*;
use crate::device::{Context, GpuModel};
use crate::memory::Region;
use crate::module::{Function, Link, Module};
use crate::probe::Probe;
use crate::stream::{Event, Streams};

/// The number by which the caller knows a context, stream, event, module, function or link.
pub type Handle = usize;

pub static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
/// Signals that a piece of queued work has finished.
static PROGRESS: Condvar = Condvar::new();
/// The address space. It is apart from the state, since the signal handler needs it.
pub static MEMORY: LazyLock<Arc<Memory>> = LazyLock::new(Arc::default);
/// The process that called `cuInit`.
static OWNER: OnceLock<Generation> = OnceLock::new();

thread_local! {
    /// Whether this thread is in a stream's callback, which must not call the driver.
    pub static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// All that the driver knows.
#[derive(Default)]
pub struct State {
    /// The GPUs. `cuInit` takes them from the run's settings, unless a test has chosen them.
    pub gpus: Vec<GpuModel>,
    /// Whether the program's exit has shut the driver down, so that every call fails.
    pub is_shut_down: bool,
    /// What a test sees of the calls.
    pub probe: Probe,
    pub(crate) client: Client,
    /// Decides the order of warps and blocks, in a run whose order is varied or replayed.
    pub(crate) seed: Option<u64>,
    pub(crate) contexts: BTreeMap<Handle, Context>,
    /// The contexts that each thread has made current, the latest last.
    pub(crate) stacks: BTreeMap<u64, Vec<Handle>>,
    /// The memory that the host has allocated or registered, by its start.
    pub(crate) regions: BTreeMap<usize, Region>,
    /// The bytes that are allocated on each GPU.
    pub(crate) used_bytes: BTreeMap<usize, usize>,
    pub(crate) streams: Streams,
    pub(crate) events: BTreeMap<Handle, Event>,
    pub(crate) modules: BTreeMap<Handle, Module>,
    pub(crate) functions: BTreeMap<Handle, Function>,
    pub(crate) links: BTreeMap<Handle, Link>,
    /// The function that the lock's holder is in, for messages.
    call: &'static str,
    is_initialised: bool,
    last_handle: Handle,
}

impl State {
    pub(crate) fn initialise(&mut self) -> Outcome {
        if !self.is_initialised && !self.probe.is_on {
            simrun_sys::environment::remember();
            self.client.connect();
            let config = Config::from_env().unwrap_or_else(|cause| {
                client::stop_untested(format_args!("{} is invalid: {cause}", config::VARIABLE))
            });
            self.gpus = GpuModel::all_in(&config, &self.client);
            self.seed = (config.schedule != Schedule::Free).then_some(config.seed);
            self.client.refuse_unsupported(&config);
            if std::env::var_os(CHECK_VARIABLE).is_some_and(|value| value == "1")
                || self.client.is_built_for_checks()
            {
                MEMORY.start_checking();
            }
        }
        self.client.note_gcc_program();
        if self.gpus.is_empty() {
            return Err(NO_DEVICE);
        }
        if !std::mem::replace(&mut self.is_initialised, true) {
            OWNER.get_or_init(Generation::current);
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(shut_down) };
        }
        Ok(())
    }

    /// Lets a call begin, unless the driver is not running or a test says that it fails.
    fn admit(&mut self, function: &'static str) -> Outcome {
        self.call = function.trim_end_matches("_v2");
        if self.is_shut_down {
            return Err(DEINITIALIZED);
        }
        if IS_IN_CALLBACK.get() {
            return Err(NOT_PERMITTED);
        }
        let comes_first = ["cuInit", "cuDriverGetVersion", "simrunAttach"].contains(&function);
        self.require(self.is_initialised || comes_first, NOT_INITIALIZED, "cuInit was not called")?;
        self.probe.admit(self.call)
    }

    /// Gives the driver's answer to the breach of a rule, unless the rule is kept.
    pub(crate) fn require(&mut self, is_kept: bool, status: u32, breach: &str) -> Outcome {
        if is_kept { Ok(()) } else { Err(self.refuse(status, breach)) }
    }

    /// Says which rule the caller has broken, since a status alone does not, and returns the status.
    pub(crate) fn refuse(&mut self, status: u32, breach: &str) -> u32 {
        let violation = format!("{}: {breach}", self.call);
        match self.probe.is_on {
            true => self.probe.violations.push(violation),
            false => simrun_sys::print("warning", violation),
        }
        status
    }

    /// A handle that has never been used, so that a stale one is always noticed.
    pub(crate) fn new_handle(&mut self) -> Handle {
        self.last_handle += 0x10;
        self.last_handle
    }
}

/// Like NVIDIA's driver, this one is gone before any exit handler that is older than `cuInit` runs.
extern "C" fn shut_down() {
    if !is_forked_child() {
        let mut state = lock(&STATE);
        state.is_shut_down = true;
        state.client.refuse_regions_without_code();
    }
}

/// A forked child cannot use its parent's GPUs. It must not even take the lock, which a thread that
/// it lacks may hold.
pub fn is_forked_child() -> bool {
    OWNER.get().is_some_and(|owner| owner.has_forked())
}

/// The state, while this thread holds its lock.
pub struct Driver(Option<MutexGuard<'static, State>>);

impl Driver {
    pub fn lock() -> Self {
        Self(Some(lock(&STATE)))
    }

    /// Does some work without the lock. Anything in the state may have changed afterwards.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let call = self.call;
        self.0 = None;
        let result = work();
        *self = Self::lock();
        self.call = call;
        result
    }

    /// Lets go of the lock until another thread has called [`Self::announce_progress`].
    pub fn wait_for_progress(&mut self) {
        let call = self.call;
        self.0 = self.0.take().map(|guard| unpoisoned(PROGRESS.wait(guard)));
        self.call = call;
    }

    pub fn announce_progress(&self) {
        PROGRESS.notify_all();
    }
}

impl Deref for Driver {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("the lock is held between calls of the methods")
    }
}

impl DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("the lock is held between calls of the methods")
    }
}

/// Runs the body of an exported function, and gives its `CUresult`.
pub fn call(function: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> u32 {
    if is_forked_child() {
        return NOT_INITIALIZED;
    }
    let outcome = guarded(|| {
        let mut driver = Driver::lock();
        driver.admit(function)?;
        body(&mut driver)
    });
    outcome.err().unwrap_or(0)
}

/// Runs work that was called from C. No panic leaves it.
pub fn guarded<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        client::stop(Count::Panics, 1, "the virtual GPU panicked, which is a bug in Simrun")
    })
}
