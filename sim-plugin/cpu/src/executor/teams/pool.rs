//! The threads that run a league's teams.
//!
//! The launching thread and a few workers from a pool take the teams in ascending order, and run each
//! to its end. A GPU keeps many more teams resident, so that they can wait for each other. To allow
//! that too, a watchdog doubles the number of a league's workers whenever no team has ended for a while.
//!
//! Workers never end: each has a kernel stack and its own threads in libomp, and libomp shuts down its
//! helpers for `nowait` when a thread that it has met ends.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use crossbeam::sync::{Parker, Unparker, WaitGroup};
use crossbeam::utils::{Backoff, CachePadded};
use simrun_sys::fork::PerProcess;
use simrun_sys::thread::spawn;
use simrun_sys::{limits, lock, unpoisoned};

use super::shape::Shape;
use crate::executor::crash;
use crate::executor::stack::{KEEPS_OWN_STACK, on_large_stack};

/// How often the watchdog checks its leagues. It counts ticks rather than time, so that a stop in a
/// debugger does not pass for a stall.
const TICK: Duration = Duration::from_millis(5);
/// The most teams of one league that run at once.
const MOST_RUNNERS: u32 = 1024;
/// How long a stalled league may go on when no more workers can be started. Its teams may just be slow.
const TICKS_BEFORE_GIVING_UP: u32 = 2000;
/// How many workers get a kernel stack if address space is limited. The others use a thread's usual stack.
const LARGE_STACKS_UNDER_A_LIMIT: u32 = 2;

/// Runs the teams whose numbers it is given.
type Work<'a> = dyn Fn(&mut dyn Iterator<Item = u32>) + Sync + 'a;

/// Runs each of a league's teams through `work`, on this thread and on workers, and waits for all
/// of them.
pub(super) fn run_teams(shape: &Shape, work: &Work<'_>) {
    if shape.teams == 1 {
        return work(&mut (0..1));
    }
    let (pool, own_team) = (ThreadPool::get(), shape.teams_at_once - 1);
    let league = League {
        shape: *shape,
        work,
        next_team: AtomicU64::new(shape.teams_at_once.into()).into(),
        regions: CachePadded::default(),
    };
    // SAFETY: before this function returns, the watchdog forgets the league and each worker ends its job.
    let league = unsafe { std::mem::transmute::<&League<'_>, &'static League<'static>>(&league) };
    let stop = |error: io::Error| -> ! { stop_for_lack_of_threads(format_args!("{error}")) };
    // This thread is the first to start. It takes a later team, so that a kernel which needs team 0 to
    // come first does not pass by luck.
    let start = |team| pool.idle_worker().unwrap_or_else(|error| stop(error)).start(league, team);
    let mut workers: Vec<_> = (0..own_team).map(start).collect();
    let needs_watching = shape.teams > shape.teams_at_once;
    if needs_watching {
        pool.watch(league).unwrap_or_else(|error| stop(error));
    }
    league.run_from(own_team);
    // Every team has started by now, so no more workers are needed.
    if needs_watching {
        workers.extend(pool.stop_watching(league));
    }
    workers.iter().for_each(|worker| worker.wait());
    // The first worker is taken first again, since libomp keeps the threads of its last region ready.
    lock(&pool.idle).extend(workers.into_iter().rev());
}

/// Tells the watchdog that the calling thread's team is starting a parallel region.
pub(super) fn note_region() {
    if let Some(league) = RUNNING.get() {
        league.regions.fetch_add(1, Relaxed);
    }
}

/// Takes the lock under which one team at a time combines its part of a reduction with the result.
pub(super) fn lock_reduction() -> MutexGuard<'static, ()> {
    lock(&ThreadPool::get().reducing)
}

struct League<'a> {
    shape: Shape,
    work: &'a Work<'a>,
    next_team: CachePadded<AtomicU64>,
    /// How many parallel regions its teams have started.
    regions: CachePadded<AtomicU64>,
}

thread_local! {
    /// The league whose teams this thread is taking.
    static RUNNING: Cell<Option<&'static League<'static>>> = const { Cell::new(None) };
}

impl League<'static> {
    fn take_team(&self) -> Option<u32> {
        u32::try_from(self.next_team.fetch_add(1, Relaxed)).ok().filter(|it| *it < self.shape.teams)
    }

    fn run_from(&'static self, first: u32) {
        let before = RUNNING.replace(Some(self));
        (self.work)(&mut std::iter::once(first).chain(std::iter::from_fn(|| self.take_team())));
        RUNNING.set(before);
    }
}

/// A thread of the pool. It has one owner at a time, who gives it a job and waits for that.
///
/// A blocking channel will not do for the job. Those of crossbeam and of the standard library register
/// a thread-local destructor, which takes the dynamic loader's lock, and a library's constructor may
/// hold that lock while it waits for its kernel.
#[derive(Default)]
struct Worker {
    /// The league and the first team that it is to run. It is cleared when the job is done.
    job: Mutex<Option<(&'static League<'static>, u32)>>,
    changed: Condvar,
}

impl Worker {
    fn start(self: Arc<Self>, league: &'static League<'static>, team: u32) -> Arc<Self> {
        *lock(&self.job) = Some((league, team));
        self.changed.notify_all();
        self
    }

    fn wait(&self) {
        self.wait_until_busy_is(false);
    }

    fn serve(&self) -> ! {
        loop {
            if let Some((league, team)) = self.wait_until_busy_is(true) {
                league.run_from(team);
            }
            *lock(&self.job) = None;
            self.changed.notify_all();
        }
    }

    /// Stays awake for a moment first, since many kernels are shorter than a wake-up.
    fn wait_until_busy_is(&self, is_busy: bool) -> Option<(&'static League<'static>, u32)> {
        let backoff = Backoff::new();
        while lock(&self.job).is_some() != is_busy && !backoff.is_completed() {
            backoff.snooze();
        }
        let job = self.changed.wait_while(lock(&self.job), |job| job.is_some() != is_busy);
        *unpoisoned(job)
    }
}

#[derive(Default)]
struct ThreadPool {
    idle: Mutex<Vec<Arc<Worker>>>,
    workers_started: AtomicU32,
    watchdog: Mutex<Watchdog>,
    reducing: Mutex<()>,
}

#[derive(Default)]
struct Watchdog {
    /// Wakes its thread, once there is one.
    thread: Option<Unparker>,
    leagues: Vec<Watched>,
}

impl ThreadPool {
    /// The pool of this process. A forked child makes a new one, since it has none of its parent's
    /// threads, and any of those may have held a lock.
    fn get() -> &'static Self {
        static POOL: PerProcess<ThreadPool> = PerProcess::new();
        POOL.get()
    }

    /// A worker that is ready to run a team, with its stack.
    fn idle_worker(&self) -> io::Result<Arc<Worker>> {
        extern "C" fn nothing() {}
        if let Some(worker) = lock(&self.idle).pop() {
            return Ok(worker);
        }
        let keeps_own_stack = self.workers_started.fetch_add(1, Relaxed)
            >= LARGE_STACKS_UNDER_A_LIMIT
            && limits::address_space().is_some();
        let (worker, failure, ready) =
            (Arc::<Worker>::default(), Arc::new(Mutex::new(None)), WaitGroup::new());
        let for_thread = (Arc::clone(&worker), Arc::clone(&failure), ready.clone());
        spawn(c"simrun-team", move || {
            let (worker, failure, ready) = for_thread;
            KEEPS_OWN_STACK.set(keeps_own_stack);
            // SAFETY: the function takes no arguments. The first call reserves the stack.
            match unsafe { on_large_stack(nothing as *const () as usize, 0, &[]) } {
                Err(error) => *lock(&failure) = Some(error),
                Ok(()) => {
                    drop(ready);
                    worker.serve()
                }
            }
        })?;
        ready.wait();
        lock(&failure).take().map_or(Ok(worker), Err)
    }

    fn watch(&'static self, league: &'static League<'static>) -> io::Result<()> {
        let mut watchdog = lock(&self.watchdog);
        if watchdog.thread.is_none() {
            let parker = Parker::new();
            let unparker = parker.unparker().clone();
            spawn(c"simrun-watchdog", move || self.run_watchdog(&parker))?;
            watchdog.thread = Some(unparker);
        }
        watchdog.leagues.push(Watched {
            league,
            workers: Vec::new(),
            seen: [0; 2],
            stalled_ticks: 0,
        });
        watchdog.thread.iter().for_each(Unparker::unpark);
        Ok(())
    }

    /// Returns the workers that the watchdog has added to the league.
    fn stop_watching(&self, league: &League<'static>) -> Vec<Arc<Worker>> {
        let leagues = &mut lock(&self.watchdog).leagues;
        let index = leagues.iter().position(|it| std::ptr::eq(it.league, league));
        index.map(|index| leagues.swap_remove(index).workers).unwrap_or_default()
    }

    fn run_watchdog(&self, parker: &Parker) -> ! {
        loop {
            std::thread::sleep(TICK);
            let mut watchdog = lock(&self.watchdog);
            watchdog.leagues.iter_mut().for_each(|league| league.tick(self));
            if watchdog.leagues.is_empty() {
                drop(watchdog);
                parker.park();
            }
        }
    }
}

/// A league that has teams which have yet to start.
struct Watched {
    league: &'static League<'static>,
    /// Those that the watchdog has added.
    workers: Vec<Arc<Worker>>,
    /// The league's next team and its count of regions, when a team last started.
    seen: [u64; 2],
    stalled_ticks: u32,
}

impl Watched {
    fn tick(&mut self, pool: &ThreadPool) {
        let League { shape, next_team, regions, .. } = self.league;
        let now = [next_team.load(Relaxed), regions.load(Relaxed)];
        if now[0] != self.seen[0] || now[0] >= shape.teams.into() {
            (self.seen, self.stalled_ticks) = (now, 0);
            return;
        }
        self.stalled_ticks = self.stalled_ticks.saturating_add(1);
        let runners = shape.teams_at_once + self.workers.len() as u32;
        // Teams that keep starting regions are most likely at work, and each more would bring its threads.
        let is_at_work = now[1] - self.seen[1] > 2 * u64::from(runners);
        let allowed = ticks_allowed(shape, runners) * if is_at_work { 10 } else { 1 };
        if self.stalled_ticks < allowed {
            return;
        }
        for _ in runners..(2 * runners).min(MOST_RUNNERS) {
            match pool.idle_worker() {
                Ok(worker) => match self.league.take_team() {
                    Some(team) => self.workers.push(worker.start(self.league, team)),
                    None => return lock(&pool.idle).push(worker),
                },
                Err(_) if self.stalled_ticks < allowed + TICKS_BEFORE_GIVING_UP => return,
                Err(error) => stop_for_lack_of_threads(format_args!(
                    "{runners} of its {} teams are running and seem to wait for the others: {error}",
                    shape.teams
                )),
            }
        }
    }
}

/// How long no team may end before more are started. Slow teams look the same as waiting ones, so the
/// time grows with the number of threads that share the processors, and faster beyond 64 teams.
fn ticks_allowed(shape: &Shape, runners: u32) -> u32 {
    (2 + shape.threads / 16) * (runners / shape.teams_at_once) * (runners / 64).max(1)
}

/// Ends this process with an error. It is no finding, since the program has done nothing wrong.
pub(super) fn stop_for_lack_of_threads(cause: fmt::Arguments<'_>) -> ! {
    crash::stop(format_args!(
        "cannot start the threads that a kernel asks for: {cause}. \
         Raise `ulimit -u` and `ulimit -v`, or lower OMP_STACKSIZE"
    ))
}
