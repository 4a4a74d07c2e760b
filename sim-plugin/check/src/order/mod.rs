//! Which tasks and threads are ordered, and so which footprints may race.
//!
//! Nothing is recorded while the program is one task that has waited for all others.

mod clock;
mod ompt;
mod strand;
mod task;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};

use clock::Meeting;
pub use clock::{Clock, Stamp};
pub use strand::Strand;
use task::{Region, Task};

use crate::race::History;

static IS_TRACING: AtomicBool = AtomicBool::new(false);
/// Whether libomp tells of its tasks. It has one tool, which may be the program's own.
static HAS_TASKS: AtomicBool = AtomicBool::new(false);
/// How many nowait tasks have been made.
static NOWAIT_TASKS: AtomicU64 = AtomicU64::new(0);

#[inline(always)]
pub fn is_tracing() -> bool {
    IS_TRACING.load(Relaxed)
}

/// Whether all synchronisation is seen. Otherwise anything could look like a race.
pub fn is_known() -> bool {
    HAS_TASKS.load(Relaxed) && crate::hooks::is_in_front()
}

#[derive(Default)]
struct World {
    last_id: u64,
    tasks: BTreeMap<u64, Task>,
    regions: BTreeMap<u64, Region>,
    /// Locks, atomics and threads, by a hash of their address.
    objects: BTreeMap<usize, Meeting>,
    /// What came before the start of any thread.
    spawns: Meeting,
    /// The end of each chain.
    ends: Clock,
    history: History,
    /// The explicit tasks that are not complete, and the program's threads that are not joined.
    unfinished: usize,
    /// The nowait tasks among them, and whether the kernel of each has started.
    nowait: BTreeMap<u64, bool>,
}

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);

/// Gives a forked child a world without its parent's other threads and tasks, for which it would wait
/// in vain. False if one of them was in the middle of a change.
pub fn forget_other_threads() -> bool {
    let Ok(mut world) = WORLD.try_lock() else { return false };
    *world = World { last_id: world.last_id, ..World::default() };
    true
}

fn world() -> MutexGuard<'static, World> {
    crate::lock(&WORLD)
}

impl World {
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn add(&mut self, task: Task) -> u64 {
        let id = self.new_id();
        self.tasks.insert(id, task);
        id
    }

    /// Two objects that share a meeting can hide a race, but never show a false one.
    fn object(&mut self, address: usize) -> Meeting {
        self.objects.entry(address % 65521).or_default().clone()
    }
}
