//! One thread's part in the order: the task that it is running, and what that has touched.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{IS_TRACING, NOWAIT_TASKS, Task, World, is_known, is_tracing, world};
use crate::race::{Actor, Footprint, Race, Recorder, Role, Touch};
use crate::{Access, race, thread};

/// The most chains: so many that the host's tasks can start, and so many in all.
const HOST_CHAINS: usize = 256;
pub const CHAINS: usize = 1024;

#[derive(Default)]
pub struct Strand {
    /// The id of the thread's own task, and of the one that it is running. Zero until needed.
    pub(super) base: u64,
    pub(super) current: u64,
    /// The number of the current task, if it is a nowait one.
    nowait: Option<u64>,
    /// Whether the current task is an explicit one.
    is_explicit: bool,
    /// Whether the next task that it makes is that of a nowait construct.
    pub makes_nowait: bool,
    recorder: Option<Box<Recorder>>,
    races: Vec<Race>,
    stack: Option<Range<usize>>,
}

impl Strand {
    #[inline]
    pub fn record(&mut self, access: Access) {
        self.recorder.get_or_insert_with(Recorder::boxed).add(access);
    }

    /// Runs a step of synchronisation. What the thread has touched so far comes before it.
    pub(super) fn synchronise<T>(&mut self, step: impl FnOnce(&mut Self, &mut World) -> T) -> T {
        thread::keeping_errno(|| {
            let mut runs = Vec::new();
            self.recorder.iter_mut().for_each(|recorder| recorder.drain(&mut runs));
            let touch = |run| Touch { device: None, run, role: Role::Host, variable: None };
            let mut world = world();
            self.add(&mut world, Actor::Host, runs.into_iter().map(touch).collect());
            let outcome = step(self, &mut world);
            self.look_around(&mut world);
            drop(world);
            for race in self.races.drain(..).filter(|_| is_known()) {
                crate::report(&race::describe(race), crate::Urgency::Now);
            }
            outcome
        })
    }

    /// The task that the thread is running.
    pub(super) fn task<'a>(&mut self, world: &'a mut World) -> &'a mut Task {
        if self.base == 0 {
            let mut task = Task::default();
            world.spawns.acquire(&mut task.clock);
            self.base = world.add(task);
        }
        if !world.tasks.contains_key(&self.current) {
            self.current = self.base;
        }
        world.tasks.entry(self.current).or_default()
    }

    fn look_around(&mut self, world: &mut World) {
        let task = self.task(world);
        (self.nowait, self.is_explicit) = (task.nowait.map(|(number, _)| number), task.parent != 0);
        // SAFETY: neither call has preconditions.
        let is_main = || unsafe { libc::gettid() == libc::getpid() };
        let is_alone = world.unfinished == 0 && self.current == self.base && is_tracing();
        if is_alone
            && world.tasks[&self.base].clock.covers_all(&world.ends)
            && world.regions.values().all(|it| it.maker != self.base)
            && is_main()
        {
            IS_TRACING.store(false, Relaxed);
            self.task(world).forget_dependences();
            world.history.clear();
            world.objects.clear();
        }
    }

    fn add(&mut self, world: &mut World, actor: Actor, touches: Vec<Touch>) {
        if touches.is_empty() {
            return;
        }
        self.task(world);
        let World { tasks, ends, history, .. } = world;
        let Some(task) = tasks.get_mut(&self.current) else { return };
        let limit = if matches!(actor, Actor::Host) { HOST_CHAINS } else { CHAINS };
        let Some(stamp) = task.clock.advance(ends, limit) else { return };
        let created = task.nowait.and_then(|(_, created)| created);
        let clock = touches.iter().any(|it| it.role == Role::Closing).then(|| task.clock.clone());
        self.races
            .extend(history.add(Footprint { actor, touches, stamp, created, clock }, &task.clock));
    }

    /// Adds a construct's footprint.
    pub fn submit(&mut self, actor: Actor, touches: Vec<Touch>) {
        self.synchronise(|strand, world| strand.add(world, actor, touches));
    }

    /// Notes that memory has been given back.
    pub fn forget(&mut self, bytes: Range<usize>) {
        if !is_tracing() {
            return;
        }
        if self.recorder.as_ref().is_some_and(|recorder| recorder.reaches(&bytes)) {
            self.synchronise(|_, _| {});
        }
        world().history.forget(bytes);
    }

    /// The part of the thread's stack that no function is using.
    pub(super) fn unused_stack(&mut self) -> Range<usize> {
        let stack = self.stack.get_or_insert_with(|| {
            let (mut attributes, mut start, mut len) =
                (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
            // SAFETY: the attributes are read and destroyed only once they are filled.
            unsafe {
                if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                    libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
                    libc::pthread_attr_destroy(attributes.as_mut_ptr());
                }
            }
            start.addr()..start.addr() + len
        });
        // The frames of the task that has ended lay where this callback's now do.
        stack.start..super::ompt::CALLER_STACK.get().clamp(stack.start, stack.end)
    }

    pub fn release(&mut self, object: usize) {
        self.synchronise(|strand, world| world.object(object).release(&strand.task(world).clock));
    }

    pub fn acquire(&mut self, object: usize) {
        self.synchronise(|strand, world| {
            world.object(object).acquire(&mut strand.task(world).clock)
        });
    }

    /// The thread is about to start another.
    pub fn spawn(&mut self) {
        self.synchronise(|strand, world| {
            world.spawns.clone().release(&strand.task(world).clock);
            world.unfinished += 1;
            IS_TRACING.store(true, Relaxed);
        });
    }

    pub fn join(&mut self, thread: usize) {
        self.synchronise(|strand, world| {
            world.object(thread).acquire(&mut strand.task(world).clock);
            world.unfinished = world.unfinished.saturating_sub(1);
        });
    }

    /// The thread ends, and its stack and thread-local storage may become another's.
    pub fn end(&mut self) {
        self.unused_stack();
        self.synchronise(|strand, world| {
            // SAFETY: the call has no preconditions.
            world
                .object(unsafe { libc::pthread_self() } as usize)
                .release(&strand.task(world).clock);
            world.history.forget(strand.stack.clone().unwrap_or_default());
        });
        world().tasks.remove(&self.base);
    }

    pub fn nowait_number(&self) -> Option<u64> {
        self.nowait
    }

    /// How many nowait tasks cannot be waiting for what the thread does now. Through a dependence,
    /// any could be waiting for an explicit task.
    #[inline]
    pub fn tasks_not_waiting(&self) -> u64 {
        if self.is_explicit { 0 } else { NOWAIT_TASKS.load(Relaxed) }
    }

    /// Whether a nowait construct may be running, in this run or with another timing.
    pub fn is_beside_nowait(&mut self) -> bool {
        let mut world = world();
        let clock = self.task(&mut world).clock.clone();
        let is_running =
            world.nowait.iter().any(|(id, has_started)| *id != self.current && *has_started);
        is_running || world.history.has_nowait_beside(&clock)
    }

    pub fn note_start(&self) {
        if self.nowait.is_some() {
            world().nowait.entry(self.current).and_modify(|has_started| *has_started = true);
        }
    }

    /// Gives this task's nowait constructs time to end before data is unmapped. Otherwise a
    /// missing wait would show as some other mistake, or not at all.
    pub fn let_nowait_tasks_end(&self) {
        const PATIENCE: Duration = Duration::from_millis(250);
        let start = Instant::now();
        let is_waiting = |world: &World| {
            let is_ours = |id| {
                world
                    .tasks
                    .get(id)
                    .is_some_and(|it| it.parent == self.current && it.before.is_empty())
            };
            world.nowait.keys().any(is_ours)
        };
        while is_waiting(&world()) && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
