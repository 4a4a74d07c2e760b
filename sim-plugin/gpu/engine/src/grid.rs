//! A launch: which blocks of its grid are resident, and which core runs each.
//!
//! A core takes the next few blocks and runs each to its end, since that is kindest to its caches. It
//! starts further ones early only while those that it has are waiting for something, up to the number that a GPU
//! keeps resident. So blocks can wait for each other exactly when they can on a GPU.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam::sync::WaitGroup;
use crossbeam::utils::CachePadded;
use rand_pcg::Pcg64Mcg;
use rand_pcg::rand_core::{RngCore, SeedableRng};
use simrun_sys::lock;
use simrun_sys::scheduler::processors;

use crate::access::{Regions, SHARED_WINDOW};
use crate::block::{Block, CoreState, Progress};
use crate::check::{CoreLogs, GridChecks, Observer, Violation};
use crate::deadlock::Entry;
use crate::fault::{Cause, Deadlock, Fault, ThreadId};
use crate::lanes::LANES;
use crate::memory::{Extent, Memory, Usage};
use crate::program::{DYNAMIC_SLOT, Kernel, Program, shared_address, shared_slot};

/// A kernel that ends sooner than this is not worth starting threads for.
const TIME_ALONE: Duration = Duration::from_micros(100);
/// After this many slices, a block that has not ended lets others run, in case it waits for them in
/// a way that is not recognised.
const SLICES_BEFORE_SHARING: u32 = 256;
/// After this many, and again and again, it is probed.
const SLICES_BEFORE_PROBING: u32 = 64;
/// A core whose blocks have only waited for this long probes them.
const TIME_BEFORE_PROBING: Duration = Duration::from_millis(50);
/// How long a core whose blocks are stuck rests before it looks again.
const REST: Duration = Duration::from_millis(1);
/// The most blocks in a row that a core takes at once. Their data lies side by side. With one at a time,
/// `triad` of `bench/kernels.c` takes 30% longer.
const NEIGHBOURS: u64 = 32;
/// How many blocks a seeded run interleaves when none of them is waiting.
const INTERLEAVED_BLOCKS: usize = 8;

/// What a GPU has and allows. The default is an A100's.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The stack that each thread has for recursion and `alloca`, in bytes.
    pub stack_bytes: usize,
    /// The size of the heap from which kernels allocate, in bytes.
    pub heap_bytes: usize,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// The most threads that are resident on one.
    pub threads_per_multiprocessor: u32,
    /// The most blocks that are resident on one.
    pub blocks_per_multiprocessor: u32,
    /// The shared memory of one, in bytes.
    pub shared_bytes_per_multiprocessor: usize,
    /// The other GPUs whose memory kernels may use.
    pub peers: BTreeSet<u32>,
    /// Whether kernels may use all of the host's memory.
    pub reaches_host: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            stack_bytes: 1024,
            heap_bytes: 8 << 20,
            multiprocessors: 108,
            threads_per_multiprocessor: 2048,
            blocks_per_multiprocessor: 32,
            shared_bytes_per_multiprocessor: 164 << 10,
            peers: BTreeSet::new(),
            reaches_host: false,
        }
    }
}

impl Settings {
    /// How many blocks of some size one multiprocessor keeps resident. It is zero if none fits.
    pub fn occupancy(&self, threads: u32, shared_bytes: usize) -> u32 {
        let by_threads =
            self.threads_per_multiprocessor / threads.max(1).next_multiple_of(LANES as _);
        let by_memory = self.shared_bytes_per_multiprocessor / shared_bytes.max(1);
        by_memory.min(by_threads.min(self.blocks_per_multiprocessor) as usize) as u32
    }
}

/// Takes the text of one `printf`.
pub type Print = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// A request to run a kernel.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub kernel: Kernel,
    /// The number of blocks in each dimension.
    pub grid: [u32; 3],
    /// The number of threads of a block in each dimension.
    pub block: [u32; 3],
    /// The dynamic shared memory of a block, in bytes.
    pub shared_bytes: usize,
    /// The arguments, laid out as [`Kernel::parameters`] says.
    pub parameters: Vec<u8>,
    /// With a seed, one core runs the warps and blocks, in an order that only the seed decides.
    pub seed: Option<u64>,
    /// Where the kernel's output goes.
    pub print: Print,
}

/// One virtual GPU.
pub struct Gpu {
    pub(crate) memory: Arc<Memory>,
    pub(crate) index: u32,
    /// A launch keeps the settings that it started with.
    pub settings: Mutex<Settings>,
    /// How much of the heap kernels have allocated.
    pub(crate) heap_in_use: AtomicUsize,
}

impl Gpu {
    /// The GPU with some number among those that share an address space.
    pub fn new(memory: Arc<Memory>, index: u32) -> Arc<Self> {
        let (settings, heap_in_use) = Default::default();
        Arc::new(Self { memory, index, settings, heap_in_use })
    }

    /// Runs a kernel to its end, on this thread and on others. Several may run at once.
    pub fn run(self: &Arc<Self>, launch: Launch) -> Outcome {
        self.run_observed(launch, None)
    }

    /// Runs a kernel likewise. If its program is checked, the observer hears of its accesses.
    pub fn run_observed(
        self: &Arc<Self>,
        launch: Launch,
        observer: Option<Arc<dyn Observer>>,
    ) -> Outcome {
        let grid = match Grid::new(self.clone(), launch) {
            Ok(grid) => Arc::new(Grid { observer, ..grid }),
            Err(reason) => {
                let fault = Fault::new(Cause::BadLaunch(reason), ThreadId::default(), Vec::new());
                return Outcome { violations: Vec::new(), fault: Some(fault) };
            }
        };
        let others = WaitGroup::new();
        Core::new(&grid).work(&others);
        others.wait();
        let violations = grid.checks.as_ref().map_or_else(Vec::new, |checks| checks.finish(&grid));
        Outcome { violations, fault: lock(&grid.fault).take() }
    }
}

/// How a launch has gone.
#[derive(Debug)]
#[must_use]
pub struct Outcome {
    /// What the checks have found, if the program is checked.
    pub violations: Vec<Violation>,
    /// What has ended the kernel early.
    pub fault: Option<Box<Fault>>,
}

/// What the cores that run one launch share.
pub(crate) struct Grid {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) launch: Launch,
    pub(crate) settings: Settings,
    /// The threads in a block.
    pub(crate) threads: usize,
    /// Where the variable in each slot of shared memory lies among a block's bytes.
    pub(crate) shared: Vec<Range<usize>>,
    blocks: u64,
    max_resident: u64,
    started_at: Instant,
    /// How many blocks have started, and how many of them have ended.
    started: CachePadded<AtomicU64>,
    ended: CachePadded<AtomicU64>,
    cores: AtomicUsize,
    /// The first fault, which stops all cores.
    fault: Mutex<Option<Box<Fault>>>,
    is_stopped: AtomicBool,
    pub(crate) has_exhausted_heap: AtomicBool,
    pub(crate) checks: Option<GridChecks>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

impl Grid {
    fn new(gpu: Arc<Gpu>, launch: Launch) -> Result<Self, String> {
        let Launch { kernel, grid, block, shared_bytes, parameters, .. } = &launch;
        let settings = lock(&gpu.settings).clone();
        let product =
            |sizes: &[u32; 3]| sizes.iter().fold(1, |n, &it| u64::saturating_mul(n, it.into()));
        let (threads, blocks, most) = (product(block), product(grid), kernel.max_threads());
        if !(1..=most.into()).contains(&threads) {
            return Err(format!(
                "a block has {threads} threads, and the kernel allows 1 to {most}"
            ));
        }
        let (given, needed) = (parameters.len(), kernel.parameters().last().map_or(0, |it| it.end));
        if given < needed {
            return Err(format!("the kernel takes {needed} bytes of arguments, not {given}"));
        }
        let all_shared = kernel.static_shared_bytes().saturating_add(*shared_bytes);
        let occupancy = settings.occupancy(threads as u32, all_shared);
        let max_resident = u64::from(occupancy) * u64::from(settings.multiprocessors);
        if max_resident == 0 {
            let block = format!("{threads} threads and {all_shared} bytes of shared memory");
            return Err(format!("a block with {block} fits no multiprocessor"));
        }
        let mut end = 0usize;
        let shared = kernel.0.shared.iter().enumerate().map(|(slot, size)| {
            let start = end.next_multiple_of(16);
            end = start + if slot == DYNAMIC_SLOT { *shared_bytes } else { size.unwrap_or(0) };
            start..end
        });
        // A kernel that reaches all of the host's memory may use any amount.
        let in_use = || if settings.reaches_host { usize::MAX } else { gpu.memory.live_bytes() };
        Ok(Self {
            shared: shared.collect(),
            checks: kernel
                .0
                .program
                .is_checked
                .then(|| GridChecks::new(blocks, threads as usize, in_use())),
            observer: None,
            gpu,
            launch,
            settings,
            threads: threads as usize,
            blocks,
            max_resident,
            started_at: Instant::now(),
            started: CachePadded::default(),
            ended: CachePadded::default(),
            cores: AtomicUsize::new(1),
            fault: Mutex::default(),
            is_stopped: AtomicBool::default(),
            has_exhausted_heap: AtomicBool::default(),
        })
    }

    pub(crate) fn program(&self) -> &Program {
        &self.launch.kernel.0.program
    }

    /// The shared variable that a generic address is in or beside.
    pub(crate) fn shared_extent(&self, address: u64) -> Option<Extent> {
        let slot = shared_slot(address - SHARED_WINDOW);
        Some(Extent {
            size: self.shared.get(slot)?.len(),
            start: (SHARED_WINDOW + shared_address(slot)) as usize,
            gpu: Some(self.gpu.index),
            usage: Usage::Variable(self.program().shared_names[slot].clone()),
        })
    }

    /// The numbers of up to `most` further blocks, as far as the GPU has room for them. Towards the end of
    /// the grid there are fewer, so that all cores finish together.
    fn claim_blocks(&self, most: u64) -> Range<u64> {
        /// A core takes no more than its share of the remaining blocks, divided by this.
        const CLAIMS_PER_CORE: u64 = 16;
        let (shares, mut end) = (CLAIMS_PER_CORE * processors() as u64, 0);
        let claim = |started: u64| {
            let room = (self.ended.load(Acquire) + self.max_resident)
                .min(self.blocks)
                .saturating_sub(started);
            end = started + room.min(((self.blocks - started) / shares).clamp(1, most));
            (room > 0).then_some(end)
        };
        self.started.fetch_update(AcqRel, Acquire, claim).map_or(0..0, |start| start..end)
    }
}

/// The source of a seeded run's choices.
pub(crate) struct Dice(Pcg64Mcg);

impl Dice {
    /// A number from zero to below `bound`.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0.next_u64() as usize % bound
    }
}

/// One host thread's part in a launch.
struct Core<'g> {
    grid: &'g Arc<Grid>,
    state: CoreState,
    /// The blocks that count as resident on it, but have yet to start.
    claimed: Range<u64>,
    /// Its resident blocks, the next to run first.
    blocks: VecDeque<Block<'g>>,
    /// Blocks that have ended. Their memory is used again.
    spare: Vec<Block<'g>>,
    dice: Option<Dice>,
    entry: Entry<'g>,
}

impl<'g> Core<'g> {
    fn new(grid: &'g Arc<Grid>) -> Self {
        let dice = grid.launch.seed.map(|seed| Dice(Pcg64Mcg::seed_from_u64(seed)));
        let state = CoreState { regions: Regions::new(), logs: CoreLogs::default() };
        let entry = grid.gpu.memory.cores.enter();
        Self { grid, state, claimed: 0..0, blocks: VecDeque::new(), spare: Vec::new(), dice, entry }
    }

    fn work(mut self, others: &WaitGroup) {
        let _defaults = FloatDefaults::set();
        if let Err(mut fault) = self.run_blocks(others) {
            let Grid { has_exhausted_heap, settings, .. } = &**self.grid;
            fault.exhausted_heap = has_exhausted_heap.load(Relaxed).then_some(settings.heap_bytes);
            self.grid.is_stopped.store(true, Relaxed);
            lock(&self.grid.fault).get_or_insert(fault);
        }
    }

    fn run_blocks(&mut self, others: &WaitGroup) -> Result<(), Box<Fault>> {
        let mut may_recruit = self.dice.is_none();
        // How many slices in a row have only waited, and since when no new block has fitted.
        let (mut waits, mut idle_since) = (0, None);
        while !self.grid.is_stopped.load(Relaxed) {
            let fewest = if self.dice.is_some() { INTERLEAVED_BLOCKS } else { 1 };
            while self.blocks.len() < fewest && self.start_block()? {}
            if let Some(dice) = self.dice.as_mut().filter(|_| waits == 0 && self.blocks.len() > 1) {
                self.blocks.swap(0, dice.below(self.blocks.len()));
            }
            let Some(block) = self.blocks.front_mut() else { break };
            self.state.regions.refresh(self.grid);
            let progress = block.run_slice(self.grid, &mut self.state, self.dice.as_mut())?;
            let slices = block.slices;
            (waits, idle_since) =
                if progress == Progress::Waiting { (waits + 1, idle_since) } else { (0, None) };
            match progress {
                Progress::Ended => self.end_block(),
                Progress::Running if slices.is_multiple_of(SLICES_BEFORE_SHARING) => {
                    _ = self.give_way()?
                }
                Progress::Running if slices.is_multiple_of(SLICES_BEFORE_PROBING) => {
                    self.while_stuck()?
                }
                Progress::Running => {}
                Progress::Waiting | Progress::Stuck => {
                    if !self.give_way()? && waits >= self.blocks.len() {
                        std::thread::yield_now();
                        // A seeded run has no other core to wait for, and must not depend on the time.
                        if self.dice.is_some()
                            || idle_since.get_or_insert_with(Instant::now).elapsed()
                                > TIME_BEFORE_PROBING
                        {
                            self.while_stuck()?;
                            (waits, idle_since) = (0, None);
                        }
                    }
                }
            }
            if may_recruit && self.grid.started_at.elapsed() > TIME_ALONE {
                may_recruit = false;
                self.recruit(others);
                self.recruit(others);
            }
        }
        Ok(())
    }

    /// Probes one block after another, for as long as they are stuck. Fails if that is a deadlock.
    fn while_stuck(&mut self) -> Result<(), Box<Fault>> {
        let (mut era, mut stuck) = (self.entry.era(), 0);
        while let Some(block) =
            self.blocks.front_mut().filter(|_| !self.grid.is_stopped.load(Relaxed))
        {
            self.state.regions.refresh(self.grid);
            match block.probe(self.grid, &mut self.state)? {
                Progress::Stuck => stuck += 1,
                Progress::Waiting => {
                    self.entry.note_progress();
                    (era, stuck) = (self.entry.era(), 0);
                }
                Progress::Running => break,
                Progress::Ended => {
                    self.end_block();
                    break;
                }
            }
            if self.give_way()? {
                self.entry.note_progress();
            } else if stuck >= self.blocks.len() {
                if self.entry.note_stuck(era) {
                    return Err(self.deadlock());
                }
                std::thread::sleep(REST);
                (era, stuck) = (self.entry.era(), 0);
            }
        }
        self.entry.note_progress();
        Ok(())
    }

    fn deadlock(&mut self) -> Box<Fault> {
        let (started, ended) = (self.grid.started.load(Relaxed), self.grid.ended.load(Relaxed));
        let deadlock =
            Deadlock::Loop { resident: started - ended, unstarted: self.grid.blocks - started };
        self.blocks[0].fault(self.grid, &mut self.state, Cause::Deadlock(deadlock))
    }

    fn end_block(&mut self) {
        self.spare.extend(self.blocks.pop_front());
        self.grid.ended.fetch_add(1, Release);
    }

    /// Puts the running block last. Says whether a new one could take its place.
    fn give_way(&mut self) -> Result<bool, Box<Fault>> {
        self.blocks.rotate_left(1);
        self.start_block()
    }

    /// Makes another block resident, as the next to run. Says whether it could.
    fn start_block(&mut self) -> Result<bool, Box<Fault>> {
        if self.claimed.is_empty() {
            self.claimed = self.grid.claim_blocks(if self.dice.is_some() { 1 } else { NEIGHBOURS });
        }
        let Some(number) = self.claimed.next() else { return Ok(false) };
        let mut block = self.spare.pop().unwrap_or_else(|| Block::new(self.grid));
        block.start(self.grid, number)?;
        self.blocks.push_front(block);
        Ok(true)
    }

    /// Starts a thread for another core, if there is one and it would have work. That thread starts
    /// more in its turn. No threads are kept between launches, so none is missed after a `fork`.
    fn recruit(&self, others: &WaitGroup) {
        let grid = self.grid;
        if grid.started.load(Relaxed) == grid.blocks {
            return;
        }
        if grid.cores.fetch_add(1, Relaxed) < processors() {
            let (grid, others) = (grid.clone(), others.clone());
            // If no thread can be had, the cores that are running do all the work.
            let _ = simrun_sys::thread::spawn(c"simrun-gpu", move || {
                Core::new(&grid).work(&others);
                // The launch's program must not outlive the launch.
                drop(grid);
                drop(others);
            });
        }
    }
}

/// Gives a thread IEEE's default arithmetic until it is dropped. A host program may have chosen
/// another rounding, traps, or, with `-ffast-math`, to flush subnormal numbers.
struct FloatDefaults(u32);

impl FloatDefaults {
    fn set() -> Self {
        const ROUND_TO_NEAREST_WITHOUT_TRAPS: u32 = 0x1f80;
        Self(Self::exchange(ROUND_TO_NEAREST_WITHOUT_TRAPS))
    }

    fn exchange(new: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: the instructions touch only these two words and the control register, which gets
        // either what Rust assumes or what the thread had before.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new) };
        old
    }
}

impl Drop for FloatDefaults {
    fn drop(&mut self) {
        Self::exchange(self.0);
    }
}
