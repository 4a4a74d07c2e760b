//! The state of the checker in a program, and what it needs of that program.
//!
//! The methods that take the runtime's events are in `events`, and those that take the host's accesses
//! are in `host`.

use std::fmt::Arguments;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use simrun_events::findings::{Frame, RawFinding, Stack};
use simrun_plugin_api::{Rows, Urgency};
use simrun_sys::lock;

use crate::allocations::{DeviceMemory, Globals, HostHeap};
use crate::authors::KernelAuthors;
use crate::construct::{Construct, End};
use crate::device::{DeviceChecker, Kernels, SharedMemory};
use crate::history::Race;
use crate::messages;
use crate::order::{HappensBefore, Id, SyncEvent, ThreadOrder};
use crate::platform::{Platform, Reported};
use crate::table::{Cache, Mappings};

/// The program that an [`Engine`] checks, with its runtime.
pub trait Program: Platform {
    /// How long a kernel waits for the one before it, when their accesses are recorded.
    const KERNEL_TIMEOUT: Duration;

    /// The memory that the engine shares with the [`DeviceChecker`](crate::DeviceChecker)s. It is asked
    /// for once, when a device first has memory, and again in a forked child.
    fn shared_memory(&self) -> SharedMemory;

    /// The address at which [`Platform::bytes`] finds some device memory, if there is one.
    fn view(&self, device: u32, address: usize, len: usize) -> Option<usize>;

    /// Fills the view of a new device allocation with [`POISON`](simrun_events::findings::POISON).
    fn poison(&self, view: Range<usize>);

    /// The frame of an instruction of the host's.
    fn frames_of(&self, instruction: usize) -> Vec<Frame>;

    /// Whether the engine hears of all host memory that is freed.
    fn tells_of_frees(&self) -> bool;

    /// Whether the engine hears of all synchronisation. Otherwise anything could look like a race.
    fn tells_of_synchronisation(&self) -> bool;

    /// Gives other threads time to make `is_pending` false. It may give up.
    fn wait_while(&self, is_pending: impl Fn() -> bool);

    /// Takes a finding.
    fn report(&self, finding: RawFinding, urgency: Urgency);

    /// Learns that kernels have run at once after `KERNEL_TIMEOUT`, so their races will not be found.
    fn kernels_overlapped(&self);

    /// Ends a program that cannot be checked, because the checker cannot do `what`.
    fn give_up(&self, what: Arguments<'_>) -> !;
}

/// The checker of one program.
///
/// All its threads may call it at once, each with its own [`Thread`].
pub struct Engine<P> {
    pub(crate) program: P,
    pub(crate) mappings: Mappings,
    pub(crate) order: HappensBefore,
    pub(crate) memory: Mutex<DeviceMemory>,
    pub(crate) heap: HostHeap,
    pub(crate) globals: Globals,
    pub(crate) kernels: Kernels,
    pub(crate) kernel_authors: KernelAuthors,
    pub(crate) reported: Reported,
    /// The devices whose whole history the engine has seen. One that was numbered before a library
    /// brought the checker along has allocations that the engine knows nothing of.
    pub(crate) is_followed: [AtomicBool; 256],
}

/// What the engine keeps for one thread of the program.
#[derive(Default)]
pub struct Thread {
    pub(crate) cache: Cache,
    pub(crate) order: ThreadOrder,
    /// The construct that it is running.
    pub(crate) construct: Option<Construct>,
    /// The ends and the shape of its copies that may not have arrived yet. They count once it has
    /// waited for them. A fill is a copy without a source.
    pub(crate) queued: Vec<(Option<End>, End, Rows)>,
    /// The device that its latest copy between two devices goes to.
    pub(crate) peer: u32,
}

impl Thread {
    /// The state of a new thread. Recording stops only when the main thread is all that runs.
    pub fn new(is_main: bool) -> Self {
        Self { order: ThreadOrder::new(is_main), ..Self::default() }
    }

    /// Makes this the main thread of a forked child, in which it runs none of its parent's tasks.
    pub fn reset_after_fork(&mut self) {
        self.order = ThreadOrder::new(true);
    }
}

impl<P: Program> Engine<P> {
    /// An engine that has seen nothing.
    pub const fn new(program: P) -> Self {
        Self {
            program,
            mappings: Mappings::new(),
            order: HappensBefore::new(),
            memory: Mutex::new(DeviceMemory::new()),
            heap: HostHeap::new(),
            globals: Globals::new(),
            kernels: Kernels::new(),
            kernel_authors: KernelAuthors::new(),
            reported: Reported::new(),
            is_followed: [const { AtomicBool::new(false) }; _],
        }
    }

    /// Forgets the parent's devices and other threads in a forked child, which gets devices of its own.
    /// It never waits. If another thread held a lock it returns false, and the engine is unusable.
    pub fn reset_after_fork(&self) -> bool {
        self.mappings.reset_after_fork()
            && self.memory.try_lock().map(|mut memory| *memory = DeviceMemory::new()).is_ok()
            && self.order.reset_after_fork()
            && self.kernels.reset_after_fork()
            && self.kernel_authors.is_at_rest()
            && self.heap.is_at_rest()
            && self.globals.is_at_rest()
            && self.reported.is_at_rest()
    }

    /// Takes the values that constructors have left in the `declare target` variables as their initial
    /// ones, because devices run those constructors too.
    pub fn constructors_have_run(&self) {
        self.globals.redeclare_all(&self.program);
    }

    /// Whether the engine has seen the whole history of a device.
    pub fn follows(&self, device: u32) -> bool {
        self.is_followed.get(device as usize).is_some_and(|it| it.load(Relaxed))
    }

    /// A checker for the kernel that a thread's construct is launching, if its device has any memory.
    /// It is for a device that runs in this process, with an address space of its own.
    pub fn checker_for_kernel<D: Platform>(
        &self,
        thread: &Thread,
        platform: D,
    ) -> Option<DeviceChecker<D>> {
        let memory = lock(&self.memory);
        let space = memory.space(thread.construct.as_ref()?.device)?;
        Some(DeviceChecker::new(memory.shared.as_ref()?, space.id, platform))
    }

    /// Whether anything may run concurrently. If not, locks and atomics need not be reported.
    #[inline(always)]
    pub fn is_recording(&self) -> bool {
        self.order.is_recording()
    }

    /// Takes a step of synchronisation, and returns the id of the task or region that it has created.
    pub fn synchronise(&self, thread: &mut Thread, event: SyncEvent<'_>) -> Option<Id> {
        let (id, races) = self.order.synchronise(&mut thread.order, event);
        self.report_races(races);
        id
    }

    pub(crate) fn report_races(&self, races: Vec<Race>) {
        for race in races.iter().filter(|_| self.program.tells_of_synchronisation()) {
            let finding = messages::race(race, |instruction| self.program.frames_of(instruction));
            self.program.report(finding, Urgency::Now);
        }
    }

    /// Tells the access history that the objects in a range are gone. The thread's own accesses to them
    /// go into the history first, so that they are checked and then forgotten too.
    pub(crate) fn forget_accesses(&self, thread: &mut Thread, bytes: Range<usize>) {
        if self.is_recording() {
            if thread.order.may_have_accessed(&bytes) {
                self.synchronise(thread, SyncEvent::Flush);
            }
            self.order.forget(bytes);
        }
    }

    /// The frames of the calling thread.
    pub(crate) fn stack(&self) -> Vec<Frame> {
        let mut stack = Box::new(Stack::EMPTY);
        self.program.unwind(&mut stack);
        stack.frames()
    }
}
