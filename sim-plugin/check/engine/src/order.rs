//! The happens-before order of tasks and threads.
//!
//! Each task has a vector clock, which a [`SyncEvent`] releases to or acquires from synchronisation
//! objects. Such an event also ends the thread's segment, which then goes into the access history.
//! Nothing is recorded while the program is a single task that has waited for all others.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use simrun_events::findings::Frame;
use simrun_sys::lock;

use crate::clock::{Epoch, SyncObject, VectorClock};
use crate::history::{Accesses, Actor, History, Race, Role, Segment};
use crate::platform::Access;
use crate::runs::Recorder;

/// The most chains in a vector clock. The host's tasks may start only the first few, so that a program
/// with very many of them leaves room for its constructs.
const CHAINS: usize = 1024;
const HOST_CHAINS: usize = 256;
/// The most frees that are kept for the nowait constructs that have yet to run.
const KEPT_FREES: usize = 4096;

/// Names a task or a parallel region. Zero names none.
pub type Id = u64;

/// A step of synchronisation by the calling thread.
#[derive(Clone, Debug)]
pub enum SyncEvent<'a> {
    /// It starts a parallel region. The answer is the region's id.
    ParallelBegin,
    /// This region, which it started, has ended.
    ParallelEnd(Id),
    /// It starts an implicit task. The answer is the task's id.
    ImplicitTaskBegin {
        /// The task's region.
        region: Id,
        /// Whether this is the thread's initial task, which has no region.
        is_initial: bool,
    },
    /// This implicit task has ended, and its frames lay in this part of the stack.
    ImplicitTaskEnd(Id, Range<usize>),
    /// It creates an explicit task. The answer is the task's id.
    TaskCreate {
        /// Whether the task is that of a `nowait` construct.
        is_nowait: bool,
        /// Whether the OpenMP runtime runs it before the creating task goes on.
        is_undeferred: bool,
    },
    /// The task that it has just created has these dependences, each on an address.
    Dependences(Id, &'a [(usize, Dependence)]),
    /// It leaves one task, and may go on with another.
    TaskSwitch {
        /// The task that it leaves.
        prior: Id,
        /// What has become of that task.
        status: TaskStatus,
        /// The task that it goes on with.
        next: Id,
    },
    /// It has finished a `taskwait`.
    TaskwaitEnd,
    /// It enters a `taskgroup`.
    TaskgroupBegin,
    /// It has waited at the end of a `taskgroup`.
    TaskgroupEnd,
    /// It arrives at a barrier.
    BarrierBegin,
    /// It leaves that barrier.
    BarrierEnd,
    /// It is about to release the lock, or to write the atomic, at this address.
    Release(usize),
    /// It has acquired the lock, or has read the atomic, at this address.
    Acquire(usize),
    /// It is about to start another thread.
    ThreadCreate,
    /// It has joined the thread with this handle.
    ThreadJoin(usize),
    /// It has this handle and ends. This memory, its stack, may become another thread's.
    ThreadEnd(usize, Range<usize>),
    /// Its accesses so far are to be checked, although nothing has been ordered.
    Flush,
}

/// What has become of the task that a thread leaves.
#[derive(Clone, Debug)]
pub enum TaskStatus {
    /// It will go on later.
    Suspended,
    /// It is over, and the memory in these ranges, its private data and its frames, is free again.
    Complete([Range<usize>; 2]),
    /// It stood for a `taskwait` with `depend` clauses, which is now over.
    WaitComplete,
    /// The calling thread has fulfilled its `detach` event.
    Fulfilled {
        /// Whether the task's body had already ended, so that the task is now over.
        is_over: bool,
    },
}

/// A kind of `depend` clause. Two `In` tasks, or two `Set` tasks, do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependence {
    /// `in`
    In,
    /// `out`, `inout` or `mutexinoutset`
    Out,
    /// `inoutset`
    Set,
    /// `omp_all_memory`
    AllMemory,
}

#[derive(Clone, Default)]
struct Region {
    /// The task that started it.
    parent: Id,
    start: VectorClock,
    /// Barriers alternate between these, since a fast thread may reach the next before all have left.
    barriers: [SyncObject; 2],
}

/// An OpenMP task, or a thread outside any.
#[derive(Default)]
struct Task {
    clock: VectorClock,
    /// The task that created this explicit one.
    parent: Id,
    /// The task that its thread was running when this implicit one began.
    interrupted: Id,
    barriers: [SyncObject; 2],
    barriers_passed: usize,
    /// The taskgroups that it is in, the innermost last.
    groups: Vec<SyncObject>,
    /// What its children release to when they are complete.
    children: SyncObject,
    /// What it acquires when it starts.
    before: Vec<SyncObject>,
    /// What it releases to when it is complete.
    after: Vec<SyncObject>,
    /// Whether its parent waits for it at once.
    is_undeferred: bool,
    /// For a nowait task, its number among those and the epoch of its creation.
    nowait: Option<(u64, Option<Epoch>)>,
    /// For its children's dependences, an object for each of `In`, `Out` and `Set` on each address.
    dependences: BTreeMap<usize, [SyncObject; 3]>,
    /// What its children with any dependence release to, and what those with `AllMemory` do.
    dependents: [SyncObject; 2],
}

impl Task {
    fn next_barrier(&self) -> &SyncObject {
        &self.barriers[self.barriers_passed % 2]
    }

    /// An explicit task that this one, whose id is `id`, creates now.
    fn child(&self, id: Id) -> Self {
        let group = self.groups.last().cloned();
        let after = [self.children.clone(), self.next_barrier().clone()];
        Self {
            clock: self.clock.clone(),
            parent: id,
            barriers: self.barriers.clone(),
            barriers_passed: self.barriers_passed,
            after: after.into_iter().chain(group.clone()).collect(),
            groups: group.into_iter().collect(),
            ..Self::default()
        }
    }

    /// What a child with a dependence acquires, and what it releases to.
    fn objects_for(&mut self, address: usize, kind: Dependence) -> [Vec<SyncObject>; 2] {
        let [any, all_memory] = self.dependents.clone();
        if kind == Dependence::AllMemory {
            return [vec![any.clone()], vec![any, all_memory]];
        }
        let objects = self.dependences.entry(address).or_default();
        let awaited = |(other, _): &(usize, _)| kind == Dependence::Out || *other != kind as usize;
        let before = objects.iter().cloned().enumerate().filter(awaited).map(|(_, it)| it);
        [before.chain([all_memory]).collect(), vec![any, objects[kind as usize].clone()]]
    }

    fn acquire_predecessors(&mut self) {
        self.before.drain(..).for_each(|object| object.acquire(&mut self.clock));
    }
}

/// One thread's part in the order: the task that it is running, and that task's latest accesses.
#[derive(Default)]
pub struct ThreadOrder {
    /// The thread's own task, and the one that it is running. Both are zero until they are needed.
    base: Id,
    current: Id,
    is_main: bool,
    /// The number of the current task among the nowait tasks, if it is one.
    pub nowait: Option<u64>,
    /// Whether the current task is an explicit one.
    is_explicit: bool,
    recorder: Option<Box<Recorder>>,
}

impl ThreadOrder {
    pub fn new(is_main: bool) -> Self {
        Self { is_main, ..Self::default() }
    }

    #[inline(always)]
    pub fn record(&mut self, access: Access) {
        self.recorder.get_or_insert_with(Recorder::boxed).add(access);
    }

    /// Whether an access that is not in the history yet may lie in a range.
    pub fn may_have_accessed(&self, bytes: &Range<usize>) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.may_reach(bytes))
    }
}

#[derive(Default)]
struct State {
    last_id: Id,
    tasks: BTreeMap<Id, Task>,
    regions: BTreeMap<Id, Region>,
    /// Locks, atomics and threads, by a hash of their address.
    objects: BTreeMap<usize, SyncObject>,
    /// What happens before the start of a thread. All threads share it.
    thread_starts: SyncObject,
    /// The last position of each chain.
    ends: VectorClock,
    history: History,
    /// Counts the explicit tasks that are not complete, and the program's threads that are not joined.
    unfinished: usize,
    /// The nowait tasks among them, and whether the kernel of each has started.
    nowait: BTreeMap<Id, bool>,
    /// The host memory that has been freed while any of them was there, the oldest first.
    frees: VecDeque<Free>,
}

struct Free {
    bytes: Range<usize>,
    /// How many nowait tasks had been created by then.
    nowait_tasks: u64,
    stack: Vec<Frame>,
}

impl State {
    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    fn add(&mut self, task: Task) -> Id {
        let id = self.new_id();
        self.tasks.insert(id, task);
        id
    }

    /// Two addresses that share an object can hide a race, but never show a false one.
    fn object(&mut self, address: usize) -> SyncObject {
        self.objects.entry(address % 65521).or_default().clone()
    }

    /// The task that a thread is running.
    fn task(&mut self, thread: &mut ThreadOrder) -> &mut Task {
        if thread.base == 0 {
            let mut task = Task::default();
            self.thread_starts.acquire(&mut task.clock);
            thread.base = self.add(task);
        }
        if !self.tasks.contains_key(&thread.current) {
            thread.current = thread.base;
        }
        self.tasks.entry(thread.current).or_default()
    }

    /// Adds a segment of the thread's current task to the history, and returns its races.
    fn add_segment(
        &mut self,
        thread: &mut ThreadOrder,
        actor: Actor,
        accesses: Vec<Accesses>,
    ) -> Vec<Race> {
        self.task(thread);
        let task = self.tasks.get_mut(&thread.current).filter(|_| !accesses.is_empty());
        let Some(task) = task else { return vec![] };
        let limit = if matches!(actor, Actor::Host) { HOST_CHAINS } else { CHAINS };
        let Some(epoch) = task.clock.advance(&mut self.ends, limit) else { return vec![] };
        let created = task.nowait.and_then(|(_, created)| created);
        let clock =
            accesses.iter().any(|it| it.role == Role::RegionEnd).then(|| task.clock.clone());
        self.history.add(Segment { actor, accesses, epoch, created, clock }, &task.clock)
    }

    /// Whether everything so far happens before the main thread's own task, which is all that runs.
    fn is_sequential(&self, thread: &ThreadOrder) -> bool {
        thread.is_main
            && self.unfinished == 0
            && thread.current == thread.base
            && self.tasks[&thread.base].clock.covers_all(&self.ends)
            && self.regions.values().all(|region| region.parent != thread.base)
    }

    fn leave_task(&mut self, thread: &mut ThreadOrder, id: Id, status: TaskStatus) {
        if let TaskStatus::Fulfilled { .. } = status {
            let now = self.task(thread).clock.clone();
            self.tasks.get(&id).iter().flat_map(|it| &it.after).for_each(|it| it.release(&now));
        }
        let goes_on =
            matches!(status, TaskStatus::Suspended | TaskStatus::Fulfilled { is_over: false });
        if goes_on || self.tasks.get(&id).is_none_or(|task| task.parent == 0) {
            return;
        }
        let Some(mut task) = self.tasks.remove(&id) else { return };
        task.acquire_predecessors();
        task.after.iter().for_each(|object| object.release(&task.clock));
        if task.is_undeferred || matches!(status, TaskStatus::WaitComplete) {
            self.tasks.entry(task.parent).and_modify(|parent| parent.clock.join(&task.clock));
        }
        self.unfinished = self.unfinished.saturating_sub(1);
        if self.nowait.remove(&id).is_some() && self.nowait.is_empty() {
            self.frees.clear();
        }
        if let TaskStatus::Complete(freed) = status {
            freed.into_iter().for_each(|bytes| self.history.forget(bytes));
        }
    }
}

/// The order of all tasks and threads, and the access history.
pub struct HappensBefore {
    /// Whether anything may run concurrently, so that accesses have to be recorded.
    is_recording: AtomicBool,
    /// How many nowait tasks have been created.
    nowait_tasks: AtomicU64,
    state: LazyLock<Mutex<State>>,
}

impl HappensBefore {
    pub const fn new() -> Self {
        Self {
            is_recording: AtomicBool::new(false),
            nowait_tasks: AtomicU64::new(0),
            state: LazyLock::new(Mutex::default),
        }
    }

    #[inline(always)]
    pub fn is_recording(&self) -> bool {
        self.is_recording.load(Relaxed)
    }

    /// Drops the other threads and tasks of a forked child's parent, for which the child would wait in
    /// vain. It fails if one of them was in the middle of a change.
    pub fn reset_after_fork(&self) -> bool {
        let Ok(mut state) = self.state.try_lock() else { return false };
        *state = State { last_id: state.last_id, ..State::default() };
        true
    }

    /// Ends the thread's segment, and then runs `step`. Returns its result and the segment's races.
    fn end_segment<T>(
        &self,
        thread: &mut ThreadOrder,
        step: impl FnOnce(&mut State, &mut ThreadOrder) -> T,
    ) -> (T, Vec<Race>) {
        let mut runs = Vec::new();
        thread.recorder.iter_mut().for_each(|recorder| recorder.drain(&mut runs));
        let by_host = |run| Accesses { device: None, run, role: Role::Host, variable: None };
        let mut state = lock(&self.state);
        let races = state.add_segment(thread, Actor::Host, runs.into_iter().map(by_host).collect());
        let outcome = step(&mut state, thread);
        let task = state.task(thread);
        (thread.nowait, thread.is_explicit) = (task.nowait.map(|it| it.0), task.parent != 0);
        if self.is_recording() && state.is_sequential(thread) {
            self.is_recording.store(false, Relaxed);
            state.task(thread).dependences.clear();
            state.history.clear();
            state.objects.clear();
        }
        (outcome, races)
    }

    /// Adds the segment of a construct that the thread has run, and returns the new races.
    pub fn add_construct(
        &self,
        thread: &mut ThreadOrder,
        actor: Actor,
        accesses: Vec<Accesses>,
    ) -> Vec<Race> {
        let (own, mut races) =
            self.end_segment(thread, |state, thread| state.add_segment(thread, actor, accesses));
        races.extend(own);
        races
    }

    /// Takes a step of synchronisation. Returns the id of what it has created, and the new races.
    pub fn synchronise(
        &self,
        thread: &mut ThreadOrder,
        event: SyncEvent<'_>,
    ) -> (Option<Id>, Vec<Race>) {
        let is_last = matches!(event, SyncEvent::ThreadEnd(..));
        let outcome = self.end_segment(thread, |state, thread| self.apply(state, thread, event));
        if is_last {
            lock(&self.state).tasks.remove(&thread.base);
        }
        outcome
    }

    fn apply(
        &self,
        state: &mut State,
        thread: &mut ThreadOrder,
        event: SyncEvent<'_>,
    ) -> Option<Id> {
        use SyncEvent::*;
        if matches!(event, ParallelBegin | TaskCreate { .. } | ThreadCreate) {
            self.is_recording.store(true, Relaxed);
        }
        let task = state.task(thread);
        match event {
            ParallelBegin => {
                let region = Region {
                    parent: thread.current,
                    start: task.clock.clone(),
                    ..Region::default()
                };
                let id = state.new_id();
                state.regions.insert(id, region);
                return Some(id);
            }
            ParallelEnd(region) => {
                let region = state.regions.remove(&region)?;
                if state.tasks.contains_key(&region.parent) {
                    thread.current = region.parent;
                }
                region.barriers.iter().for_each(|it| it.acquire(&mut state.task(thread).clock));
            }
            ImplicitTaskBegin { region, is_initial } => {
                let Some(Region { start, barriers, .. }) = state.regions.get(&region).cloned()
                else {
                    return is_initial.then_some(thread.base);
                };
                let task =
                    Task { clock: start, barriers, interrupted: thread.current, ..Task::default() };
                thread.current = state.add(task);
                return Some(thread.current);
            }
            ImplicitTaskEnd(id, _) if id == thread.base => {}
            ImplicitTaskEnd(id, stack) => {
                let ended = state.tasks.remove(&id)?;
                ended.next_barrier().release(&ended.clock);
                state.history.forget(stack);
                thread.current = ended.interrupted;
            }
            TaskCreate { is_nowait, is_undeferred } => {
                let parent = state.tasks.get_mut(&thread.current)?;
                let nowait = is_nowait.then(|| {
                    let number = self.nowait_tasks.fetch_add(1, Relaxed) + 1;
                    (number, parent.clock.advance(&mut state.ends, CHAINS))
                });
                // With one thread libomp runs a nowait task at once, which the program cannot count on.
                let is_undeferred = is_undeferred && !is_nowait;
                let task = Task { nowait, is_undeferred, ..parent.child(thread.current) };
                let id = state.add(task);
                state.unfinished += 1;
                state.nowait.extend(is_nowait.then_some((id, false)));
                return Some(id);
            }
            Dependences(id, list) => {
                let parent = state.tasks.get(&id)?.parent;
                for &(address, kind) in list {
                    let [before, after] = state.tasks.get_mut(&parent)?.objects_for(address, kind);
                    let task = state.tasks.get_mut(&id)?;
                    task.before.extend(before);
                    task.after.extend(after);
                }
            }
            TaskSwitch { prior, status, next } => {
                state.leave_task(thread, prior, status);
                state.tasks.get_mut(&next)?.acquire_predecessors();
                thread.current = next;
            }
            TaskwaitEnd => {
                task.children.acquire(&mut task.clock);
                task.dependences.clear();
            }
            TaskgroupBegin => task.groups.push(SyncObject::default()),
            TaskgroupEnd => task.groups.pop()?.acquire(&mut task.clock),
            BarrierBegin => task.next_barrier().release(&task.clock),
            BarrierEnd => {
                task.next_barrier().clone().acquire(&mut task.clock);
                task.barriers_passed += 1;
                task.dependences.clear();
            }
            Release(address) => state.object(address).release(&state.task(thread).clock),
            Acquire(address) => state.object(address).acquire(&mut state.task(thread).clock),
            ThreadCreate => {
                state.thread_starts.clone().release(&state.task(thread).clock);
                state.unfinished += 1;
            }
            ThreadJoin(handle) => {
                state.object(handle).acquire(&mut state.task(thread).clock);
                state.unfinished = state.unfinished.saturating_sub(1);
            }
            ThreadEnd(handle, stack) => {
                state.object(handle).release(&state.task(thread).clock);
                state.history.forget(stack);
            }
            Flush => {}
        }
        None
    }

    /// Notes that the objects in a range are gone.
    pub fn forget(&self, bytes: Range<usize>) {
        lock(&self.state).history.forget(bytes);
    }

    /// Notes that the thread frees host memory, which a nowait construct may yet want to copy. Returns
    /// the copies of it that have been made, and that the thread has not waited for.
    pub fn note_free(
        &self,
        thread: &mut ThreadOrder,
        bytes: &Range<usize>,
        stack: impl FnOnce() -> Vec<Frame>,
    ) -> Vec<(Actor, Accesses)> {
        // Unwinding takes the dynamic loader's lock, whose holder may be waiting for this one.
        let is_any_pending = !lock(&self.state).nowait.is_empty();
        let stack = is_any_pending.then(stack);
        let mut state = lock(&self.state);
        if let Some(stack) = stack {
            if state.frees.len() == KEPT_FREES {
                state.frees.pop_front();
            }
            let nowait_tasks = self.nowait_tasks.load(Relaxed);
            state.frees.push_back(Free { bytes: bytes.clone(), nowait_tasks, stack });
        }
        state.task(thread);
        state.history.concurrent_copies(bytes, &state.tasks[&thread.current].clock)
    }

    /// The stack of a `free` of some host bytes since the thread's nowait task was created.
    pub fn freed_since_creation(
        &self,
        thread: &ThreadOrder,
        bytes: &Range<usize>,
    ) -> Option<Vec<Frame>> {
        let (task, state) = (thread.nowait?, lock(&self.state));
        let since = state.frees.range(state.frees.partition_point(|it| it.nowait_tasks < task)..);
        let mut overlapping =
            since.filter(|it| it.bytes.start < bytes.end && bytes.start < it.bytes.end);
        overlapping.next().map(|it| it.stack.clone())
    }

    /// How many nowait tasks cannot be waiting for what the thread does now. Through a dependence,
    /// any of them could be waiting for an explicit task.
    #[inline]
    pub fn nowait_tasks_not_waiting(&self, thread: &ThreadOrder) -> u64 {
        if thread.is_explicit { 0 } else { self.nowait_tasks.load(Relaxed) }
    }

    /// Whether a nowait construct may run concurrently with the thread, with this timing or another.
    pub fn has_concurrent_nowait(&self, thread: &mut ThreadOrder) -> bool {
        let mut state = lock(&self.state);
        let clock = state.task(thread).clock.clone();
        state.nowait.iter().any(|(id, has_started)| *id != thread.current && *has_started)
            || state.history.has_concurrent_nowait(&clock)
    }

    /// Notes that the thread starts a kernel.
    pub fn note_launch(&self, thread: &ThreadOrder) {
        if thread.nowait.is_some() {
            lock(&self.state).nowait.entry(thread.current).and_modify(|started| *started = true);
        }
    }

    /// Whether the thread's task has nowait children that wait for no dependence and are not complete.
    pub fn has_runnable_nowait_children(&self, thread: &ThreadOrder) -> bool {
        let state = lock(&self.state);
        let mut tasks = state.nowait.keys().filter_map(|id| state.tasks.get(id));
        tasks.any(|task| task.parent == thread.current && task.before.is_empty())
    }
}
