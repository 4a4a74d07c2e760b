//! Lets threads use the devices one at a time, so that their order can be varied, recorded and replayed.
//!
//! A thread that has taken a step keeps the others out through its copies. It lets them in where it
//! holds none of the runtime's locks: as a construct begins and ends, and before and after its kernel.
//! So the order of steps also decides which thread maps shared data first. If a step takes longer than
//! [`OVERLAP_AFTER`], the next thread starts too, so that kernels which wait for each other can finish.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use simrun_events::{Action, Event, Op, Step, StepKind};
use simrun_plugin_api::{Error, ErrorKind, Result};
use simrun_scenario::config::{Config, Recording, Schedule};
use simrun_sys::{libomp, lock, unpoisoned};

use crate::{context, draw};

const OVERLAP_AFTER: Duration = Duration::from_millis(500);

/// A replay gives up on a step after this long, plus a multiple of what it took when recorded.
const GRACE: Duration = Duration::from_secs(5);
const SLOWDOWN: u32 = 4;

/// The shortest pause. Others are this, doubled up to [`DOUBLINGS`] times.
const PAUSE: Duration = Duration::from_micros(100);
const DOUBLINGS: u64 = 7;

pub struct Scheduler {
    seed: u64,
    /// The steps to follow, in a replay.
    script: Option<Vec<Step>>,
    /// The numbers that libomp sets aside for its helper threads, any of which may take a `nowait` task.
    helpers: RangeInclusive<i32>,
    emit: fn(&Event<'_>),
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    holder: Option<usize>,
    taken: usize,
    last_step: Instant,
    departed: bool,
    /// How often each action has come, by its random number.
    seen: HashMap<u64, u64>,
}

impl Scheduler {
    pub fn of(config: &Config, rank: u32, emit: fn(&Event<'_>)) -> Result<Option<Self>> {
        let script = match &config.schedule {
            Schedule::Free => return Ok(None),
            Schedule::Varied => None,
            Schedule::Replay(path) => {
                let mut recording = Recording::load(path.as_ref()).map_err(|cause| {
                    Error::new(ErrorKind::Failed, format!("cannot replay {path}: {cause}"))
                })?;
                Some(recording.ranks.remove(&rank).unwrap_or_default())
            }
        };
        let state = State {
            holder: None,
            taken: 0,
            last_step: Instant::now(),
            departed: false,
            seen: HashMap::new(),
        };
        let (state, changed) = (Mutex::new(state), Condvar::new());
        Ok(Some(Self {
            seed: config.seed,
            script,
            helpers: 1..=libomp::helper_threads(),
            emit,
            state,
            changed,
        }))
    }

    /// Waits until this thread may take the step, and returns the step's position.
    pub fn step(&self, action: Action) -> Option<usize> {
        if matches!(action.kind, StepKind::Op(Op::Launch) | StepKind::Resume) {
            self.release();
        }
        std::thread::sleep(self.pause(&action));
        let me = context::thread();
        // Its number tells apart the threads that begin one construct, and holds from run to run.
        let thread = (action.kind == StepKind::Begin).then(|| libomp::thread_number().ok());
        let thread = thread.flatten().filter(|number| !self.helpers.contains(number));
        let mut state = lock(&self.state);
        let overlaps = loop {
            if state.departed {
                return None;
            }
            let (is_free, waited) =
                (state.holder.is_none_or(|it| it == me), state.last_step.elapsed());
            let (is_next, may_overlap) =
                match self.script.as_ref().map(|steps| steps.get(state.taken)) {
                    None => (true, true),
                    Some(Some(next)) if !is_hopeless(next, &action, waited) => {
                        // A task may go to another thread than it did, so the wait for that one ends.
                        let is_mine =
                            next.thread == thread || waited > OVERLAP_AFTER + allowance(next);
                        (next.action == action && is_mine, next.overlaps)
                    }
                    Some(next) => {
                        self.depart(state, next, &action);
                        return None;
                    }
                };
            if is_next && (is_free || may_overlap && waited >= OVERLAP_AFTER) {
                break !is_free;
            }
            let woken = self.changed.wait_timeout(state, OVERLAP_AFTER / 10);
            state = unpoisoned(woken).0;
        };
        let gap = state.last_step.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
        (self.emit)(&Event::Stepped(Step { action, thread, overlaps, gap }));
        (state.holder, state.last_step) = (Some(me), Instant::now());
        state.taken += 1;
        Some(state.taken - 1)
    }

    /// Lets the other threads in, if this one is keeping them out.
    pub fn release(&self) {
        if lock(&self.state).holder.take_if(|holder| *holder == context::thread()).is_some() {
            self.changed.notify_all();
        }
    }

    /// Pauses grow rare as an action recurs, so that a loop of a million stays quick.
    fn pause(&self, action: &Action) -> Duration {
        let key = draw(self.seed, (action.device, action.kind, &action.name));
        let count = *lock(&self.state).seen.entry(key).and_modify(|count| *count += 1).or_insert(1);
        let number = draw(key, count);
        let is_paused = (number >> 32) % count.max(6) < 4;
        if is_paused { PAUSE * (1 << (number % (DOUBLINGS + 1))) } else { Duration::ZERO }
    }

    fn depart(&self, mut state: MutexGuard<'_, State>, next: Option<&Step>, found: &Action) {
        state.departed = true;
        self.changed.notify_all();
        (self.emit)(&Event::Departed);
        let expected = next.map_or("no more steps".into(), |next| next.action.to_string());
        let step = state.taken + 1;
        simrun_sys::print(
            "warning",
            format_args!(
                "the run departs from its recording at step {step}, and goes on in any order\n  expected: {expected}\n  found: {found}"
            ),
        );
    }
}

/// Whether the next step will never come, given what one thread is about to do.
fn is_hopeless(next: &Step, action: &Action, waited: Duration) -> bool {
    let is_same_construct = action.construct.is_some() && action.construct == next.action.construct;
    is_same_construct && *action != next.action || waited > GRACE + allowance(next)
}

/// How long a step may take to come on a machine that is only slower.
fn allowance(step: &Step) -> Duration {
    Duration::from_millis(step.gap.into()) * SLOWDOWN
}
