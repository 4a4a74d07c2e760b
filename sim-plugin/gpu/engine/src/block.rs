//! A resident block: its shared memory, its barriers, and the order in which its warps run.

use std::hash::{Hash, Hasher};

use simrun_events::findings::POISON;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::access::{Region, Regions, SHARED_WINDOW, window_at};
use crate::check::{BlockChecks, CoreLogs};
use crate::fault::{Cause, Deadlock, Fault};
use crate::grid::{Dice, Grid};
use crate::lanes::{LANES, lanes_of};
use crate::program::{shared_address, shared_slot};
use crate::warp::{Arrival, Pause, Warp};

/// The number of a block's named barriers.
pub(crate) const BARRIERS: usize = 16;
/// How many turns a block's warps get in one slice.
const TURNS_IN_A_SLICE: usize = 4096;
/// How many times a warp may go round loops in one turn. A seeded run picks smaller numbers too.
const LOOPS_IN_A_TURN: usize = 1024;
/// How many rounds of short turns a block gets to repeat its state in, and how short those are.
const ROUNDS_IN_A_PROBE: usize = 128;
const LOOPS_IN_A_PROBE: usize = 12;

/// What one core keeps for all its blocks.
pub(crate) struct CoreState {
    pub(crate) regions: Regions,
    pub(crate) logs: CoreLogs,
}

/// What a step can reach beyond its own warp.
pub(crate) struct Context<'a> {
    pub(crate) grid: &'a Grid,
    pub(crate) regions: &'a mut Regions,
    pub(crate) logs: &'a mut CoreLogs,
    /// The block's place in the grid, and its number.
    pub(crate) block: [u32; 3],
    pub(crate) block_number: u64,
    /// The host address of the block's shared memory.
    shared: u64,
    pub(crate) checks: Option<&'a mut BlockChecks>,
    /// While the block is probed: a digest of its changes to global memory, which is zero for none.
    pub(crate) journal: Option<u64>,
}

impl Context<'_> {
    /// Notes in the journal that a word has gone from one value to another.
    pub(crate) fn note_change(&mut self, address: u64, [old, new]: [u64; 2]) {
        let digest =
            |value: u64| xxh3_64(&(u128::from(address) << 64 | u128::from(value)).to_ne_bytes());
        if let Some(journal) = self.journal.as_mut().filter(|_| window_at(address) == 0) {
            *journal = journal.wrapping_add(digest(new)).wrapping_sub(digest(old));
        }
    }

    /// The shared variable that a generic address is in or beside.
    #[inline(always)]
    pub(crate) fn shared_region(&self, address: u64) -> Option<Region> {
        let slot = shared_slot(address - SHARED_WINDOW);
        let offsets = self.grid.shared.get(slot)?;
        Some(Region {
            start: SHARED_WINDOW + shared_address(slot),
            len: (offsets.end - offsets.start) as u64,
            bytes: self.shared + offsets.start as u64,
            is_writable: true,
        })
    }
}

/// How a block has spent a slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Running,
    /// All its threads are waiting, some of them for memory to change.
    Waiting,
    /// It has come back to an earlier state, and has left global memory as it was.
    Stuck,
    Ended,
}

/// A named barrier. It counts whole warps, as a GPU does.
#[derive(Clone, Copy, Default, Hash)]
struct Barrier {
    arrived: u32,
    /// How many warps it waits for, unless it waits for all.
    expected: Option<u32>,
    /// The warps that have arrived and wait, with one bit for each.
    waiting: u32,
    /// How many of their threads have a true predicate, and how many a false one.
    votes: [u32; 2],
}

pub(crate) struct Block<'g> {
    place: [u32; 3],
    number: u64,
    shared: Vec<u128>,
    checks: Option<Box<BlockChecks>>,
    warps: Warps<'g>,
    /// How many slices it has had.
    pub(crate) slices: u32,
}

/// A block's warps, and the barriers at which they meet.
struct Warps<'g> {
    all: Vec<Warp<'g>>,
    barriers: [Barrier; BARRIERS],
    /// The warps that have not ended, and those of them that are not at a barrier.
    live: u32,
    runnable: u32,
    /// The warp from which the search for the next to run starts.
    next: u32,
}

/// The place of something in a grid or block of some size, from its number.
pub(crate) fn place_of(number: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [number % x, number / x % y, number / x / y].map(|it| it as u32)
}

impl<'g> Block<'g> {
    pub(crate) fn new(grid: &Grid) -> Self {
        let shared_bytes = grid.shared.last().map_or(0, |offsets| offsets.end);
        let all = (0..grid.threads.div_ceil(LANES)).map(|index| Warp::new(grid, index)).collect();
        Self {
            place: [0; 3],
            number: 0,
            shared: vec![0; shared_bytes.div_ceil(16)],
            checks: None,
            warps: Warps { all, barriers: Default::default(), live: 0, runnable: 0, next: 0 },
            slices: 0,
        }
    }

    /// Makes this the block with some number, about to start.
    pub(crate) fn start(&mut self, grid: &'g Grid, number: u64) -> Result<(), Box<Fault>> {
        (self.place, self.number, self.slices) = (place_of(number, grid.launch.grid), number, 0);
        self.shared.fill(u128::from_ne_bytes([POISON; 16]));
        self.checks = grid.checks.as_ref().map(|_| Box::default());
        let Warps { all, barriers, live, runnable, next } = &mut self.warps;
        *live = u32::MAX >> (32 - all.len());
        (*barriers, *runnable, *next) = (Default::default(), *live, 0);
        all.iter_mut().try_for_each(|warp| warp.start(grid, self.place))
    }

    fn split<'a>(
        &'a mut self,
        grid: &'a Grid,
        CoreState { regions, logs }: &'a mut CoreState,
    ) -> (&'a mut Warps<'g>, Context<'a>) {
        let shared = self.shared.as_mut_ptr().expose_provenance() as u64;
        let (block, block_number, checks) = (self.place, self.number, self.checks.as_deref_mut());
        (
            &mut self.warps,
            Context { grid, regions, logs, block, block_number, shared, checks, journal: None },
        )
    }

    /// Gives its warps turns, until it ends, can only wait, or has had enough for now.
    pub(crate) fn run_slice(
        &mut self,
        grid: &'g Grid,
        core: &mut CoreState,
        mut dice: Option<&mut Dice>,
    ) -> Result<Progress, Box<Fault>> {
        self.slices = self.slices.wrapping_add(1);
        let (warps, mut context) = self.split(grid, core);
        let mut turns = dice.as_mut().map_or(TURNS_IN_A_SLICE, |dice| 1 << dice.below(7));
        // The warps that have done nothing but wait since any other last did something.
        let (mut spinning, mut progress) = (0, Progress::Waiting);
        while warps.runnable & !spinning != 0 && turns > 0 {
            let (mut from, mut loops) = (warps.next, LOOPS_IN_A_TURN);
            if let Some(dice) = &mut dice {
                (from, loops) = (dice.below(warps.all.len()) as u32, 1 << dice.below(8));
            }
            let index =
                (from + (warps.runnable & !spinning).rotate_right(from).trailing_zeros()) % 32;
            warps.next = index + 1;
            match warps.turn(index, grid, &mut context, loops)? {
                Pause::Spinning => spinning |= 1 << index,
                _ => {
                    // A long turn counts as many, so that a slice takes about the same time either way.
                    let cost = 1 + (loops - warps.all[index as usize].loops) / 4;
                    (spinning, progress, turns) =
                        (0, Progress::Running, turns.saturating_sub(cost));
                }
            }
        }
        Ok(if warps.live == 0 { Progress::Ended } else { progress })
    }

    /// Runs the block for a little while, and looks whether it is stuck. It is only waiting if it has
    /// changed global memory before it began to repeat itself.
    pub(crate) fn probe(
        &mut self,
        grid: &'g Grid,
        core: &mut CoreState,
    ) -> Result<Progress, Box<Fault>> {
        let (mut states, mut hashes) = (Vec::new(), [0; 32]);
        while states.len() < ROUNDS_IN_A_PROBE {
            let (warps, context) = self.split(grid, core);
            let journal = states.last().map_or(0, |(_, journal)| *journal);
            let mut context = Context { journal: Some(journal), ..context };
            for index in lanes_of(warps.runnable) {
                warps.turn(index as u32, grid, &mut context, LOOPS_IN_A_PROBE)?;
                let mut hasher = Xxh3Default::new();
                warps.all[index].hash_state(&mut hasher);
                hashes[index] = hasher.finish();
            }
            if warps.live == 0 {
                return Ok(Progress::Ended);
            }
            let (journal, mut hasher) = (context.journal.unwrap_or(0), Xxh3Default::new());
            (&self.shared, self.warps.barriers, self.warps.runnable, hashes).hash(&mut hasher);
            let state = (hasher.finish(), journal);
            if states.contains(&state) {
                return Ok(if journal == 0 { Progress::Stuck } else { Progress::Waiting });
            }
            states.push(state);
        }
        Ok(Progress::Running)
    }

    /// A fault at the place where its first warp that can run is.
    pub(crate) fn fault(&mut self, grid: &Grid, core: &mut CoreState, cause: Cause) -> Box<Fault> {
        let (warps, context) = self.split(grid, core);
        warps.all[warps.runnable.trailing_zeros() as usize].waiting_fault(&context, cause)
    }
}

impl<'g> Warps<'g> {
    #[inline(always)]
    fn turn(
        &mut self,
        index: u32,
        grid: &'g Grid,
        context: &mut Context<'_>,
        loops: usize,
    ) -> Result<Pause, Box<Fault>> {
        let warp = &mut self.all[index as usize];
        let pause = warp.run(grid, context, loops)?;
        let watched = context.checks.as_deref_mut().zip(warp.state.order.as_deref_mut());
        match pause {
            Pause::Spinning | Pause::Preempted => return Ok(pause),
            Pause::AtBarrier(arrival) => {
                if let Some((checks, order)) = watched {
                    checks.arrived[usize::from(arrival.barrier)].join(order.gather());
                }
                self.arrive(index, arrival);
                self.release_if_complete(arrival.barrier.into(), context);
            }
            Pause::Ended => {
                if let Some((checks, order)) = watched {
                    checks.ended.join(order.gather());
                }
                self.live &= !(1 << index);
                self.runnable &= self.live;
                if self.runnable != self.live {
                    (0..BARRIERS).for_each(|barrier| self.release_if_complete(barrier, context));
                }
            }
        }
        if self.runnable == 0 && self.live != 0 {
            let warp = &self.all[self.live.trailing_zeros() as usize];
            return Err(warp.waiting_fault(context, Cause::Deadlock(Deadlock::Barrier)));
        }
        Ok(pause)
    }

    #[inline]
    fn arrive(&mut self, warp: u32, arrival: Arrival) {
        let barrier = &mut self.barriers[usize::from(arrival.barrier)];
        barrier.arrived += 1;
        barrier.expected = (arrival.threads > 0).then(|| arrival.threads.div_ceil(LANES as u32));
        barrier.votes = [0, 1].map(|vote| barrier.votes[vote] + u32::from(arrival.votes[vote]));
        if arrival.waits {
            barrier.waiting |= 1 << warp;
            self.runnable &= !(1 << warp);
        }
    }

    /// Warps that have ended count as arrived.
    #[inline]
    fn release_if_complete(&mut self, index: usize, context: &mut Context<'_>) {
        let barrier = &mut self.barriers[index];
        let has_all = barrier.waiting == self.live;
        let is_complete = match barrier.expected {
            Some(warps) => barrier.arrived >= warps || has_all && warps as usize <= self.all.len(),
            None => has_all,
        };
        if !is_complete {
            return;
        }
        let Barrier { waiting, votes, .. } = std::mem::take(barrier);
        self.runnable |= waiting;
        if votes != [0, 0] {
            lanes_of(waiting).for_each(|warp| self.all[warp].state.votes = votes);
        }
        if let Some(checks) = &mut context.checks {
            let mut knowledge = std::mem::take(&mut checks.arrived[index]);
            if has_all {
                knowledge.join(&checks.ended);
            }
            for warp in lanes_of(waiting) {
                self.all[warp].state.order.iter_mut().for_each(|order| order.learn(&knowledge));
            }
        }
    }
}
