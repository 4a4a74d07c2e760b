//! A resident block: its shared memory, its barriers, and the order in which its warps run.

use simrun_events::findings::POISON;

use crate::access::{Region, Regions, SHARED_WINDOW};
use crate::fault::{Cause, Deadlock, Fault};
use crate::grid::{Dice, Grid};
use crate::lanes::LANES;
use crate::program::{shared_address, shared_slot};
use crate::warp::{Arrival, Pause, Warp};

/// The number of a block's named barriers.
pub(crate) const BARRIERS: usize = 16;
/// How many turns a block's warps get in one slice.
const TURNS_IN_A_SLICE: usize = 4096;
/// How many times a warp may go round loops in one turn. A seeded run picks smaller numbers too.
const LOOPS_IN_A_TURN: usize = 1024;

/// What a step can reach beyond its own warp.
pub(crate) struct Context<'a> {
    pub(crate) grid: &'a Grid,
    pub(crate) regions: &'a mut Regions,
    /// The block's place in the grid, and its number.
    pub(crate) block: [u32; 3],
    pub(crate) block_number: u64,
    /// The host address of the block's shared memory.
    shared: u64,
}

impl Context<'_> {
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
    Ended,
}

/// A named barrier. It counts whole warps, as a GPU does.
#[derive(Clone, Copy, Default)]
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
    warps: Vec<Warp<'g>>,
    shared: Vec<u128>,
    barriers: [Barrier; BARRIERS],
    /// The warps that have not ended, and those of them that are not at a barrier.
    live: u32,
    runnable: u32,
    /// How many slices it has had.
    pub(crate) slices: u32,
}

/// The place of something in a grid or block of some size, from its number.
pub(crate) fn place_of(number: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [number % x, number / x % y, number / x / y].map(|it| it as u32)
}

impl<'g> Block<'g> {
    pub(crate) fn new(grid: &Grid) -> Self {
        let shared_bytes = grid.shared.last().map_or(0, |offsets| offsets.end);
        Self {
            place: [0; 3],
            number: 0,
            warps: (0..grid.threads.div_ceil(LANES)).map(|index| Warp::new(grid, index)).collect(),
            shared: vec![0; shared_bytes.div_ceil(16)],
            barriers: Default::default(),
            live: 0,
            runnable: 0,
            slices: 0,
        }
    }

    /// Makes this the block with some number, about to start.
    pub(crate) fn start(&mut self, grid: &'g Grid, number: u64) -> Result<(), Box<Fault>> {
        (self.place, self.number, self.slices) = (place_of(number, grid.launch.grid), number, 0);
        self.shared.fill(u128::from_ne_bytes([POISON; 16]));
        self.barriers = Default::default();
        self.live = u32::MAX >> (32 - self.warps.len());
        self.runnable = self.live;
        self.warps.iter_mut().try_for_each(|warp| warp.start(grid, self.place))
    }

    /// Gives its warps turns, until it ends, can only wait, or has had enough for now.
    pub(crate) fn run_slice(
        &mut self,
        grid: &'g Grid,
        regions: &mut Regions,
        mut dice: Option<&mut Dice>,
    ) -> Result<Progress, Box<Fault>> {
        let shared = self.shared.as_mut_ptr().expose_provenance() as u64;
        let mut context =
            Context { grid, regions, block: self.place, block_number: self.number, shared };
        self.slices = self.slices.wrapping_add(1);
        let mut turns = dice.as_mut().map_or(TURNS_IN_A_SLICE, |dice| 1 << dice.below(7));
        // The warps that have done nothing but wait since any other last did something.
        let (mut spinning, mut index) = (0, 0);
        let mut progress = Progress::Waiting;
        while self.runnable & !spinning != 0 {
            let mut loops = LOOPS_IN_A_TURN;
            if let Some(dice) = &mut dice {
                (index, loops) = (dice.below(self.warps.len()) as u32, 1 << dice.below(8));
            }
            index = (index + (self.runnable & !spinning).rotate_right(index).trailing_zeros()) % 32;
            let pause = self.warps[index as usize].run(grid, &mut context, loops)?;
            match pause {
                Pause::Spinning => spinning |= 1 << index,
                // A long turn counts as many, so that a slice takes about the same time either way.
                Pause::Preempted => turns = turns.saturating_sub(loops / 4),
                Pause::AtBarrier(arrival) => self.arrive(index, arrival),
                Pause::Ended => {
                    self.live &= !(1 << index);
                    self.runnable &= self.live;
                    if self.runnable != self.live {
                        (0..BARRIERS).for_each(|barrier| self.release_if_complete(barrier));
                    }
                }
            }
            if !matches!(pause, Pause::Spinning) {
                (spinning, progress) = (0, Progress::Running);
                if turns <= 1 {
                    break;
                }
                turns -= 1;
            }
            index += 1;
        }
        if self.live == 0 {
            return Ok(Progress::Ended);
        }
        if self.runnable == 0 {
            let warp = &self.warps[self.live.trailing_zeros() as usize];
            return Err(warp.waiting_fault(&context, Cause::Deadlock(Deadlock::Barrier)));
        }
        Ok(progress)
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
        self.release_if_complete(arrival.barrier.into());
    }

    /// Warps that have ended count as arrived.
    #[inline]
    fn release_if_complete(&mut self, index: usize) {
        let barrier = &mut self.barriers[index];
        let has_all = barrier.waiting == self.live;
        let is_complete = match barrier.expected {
            Some(warps) => {
                barrier.arrived >= warps || has_all && warps as usize <= self.warps.len()
            }
            None => has_all,
        };
        if is_complete {
            let Barrier { waiting, votes, .. } = std::mem::take(barrier);
            self.runnable |= waiting;
            if votes != [0, 0] {
                crate::lanes::lanes_of(waiting)
                    .for_each(|warp| self.warps[warp].state.votes = votes);
            }
        }
    }
}
