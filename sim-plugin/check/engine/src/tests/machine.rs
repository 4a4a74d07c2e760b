//! Runs a list of [`Step`]s as a program, its runtime and its devices would, and feeds the engine.
//!
//! Each page of the host holds one variable. Kernels name their data by its host address, which is
//! translated through the latest mapping on that page, even if that has been removed or is too short.

use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use simrun_events::findings::{Frame, POISON, RawFinding, Stack};
use simrun_events::{
    Clause, DeviceEvent, DeviceName, Directive, Event, Item, Mapping, Site, VariableName, Work,
};
use simrun_plugin_api::{DeviceAddr, HostAddr, LaunchSize, MemoryKind, Route, Rows, Urgency};
use simrun_sys::PAGE;

use crate::*;

/// The bytes of the host, and of each of the two devices.
const MEMORY: usize = 64 * PAGE;
/// Device `n` has the addresses from `(n + 1) * DEVICE_BASE` on.
const DEVICE_BASE: usize = 1 << 40;

#[derive(Clone, Debug)]
pub enum Op {
    Read(usize, usize),
    /// Sets so many bytes at an address to one value.
    Write(usize, usize, u8),
    AtomicWrite(usize, usize, u8),
    /// A write by uninstrumented code.
    Unseen(usize, usize, u8),
    Memcpy {
        to: usize,
        from: usize,
        len: usize,
    },
    /// Stores the address of the second byte at the first.
    StorePointer(usize, usize),
    /// Reads a byte at each address with one instruction.
    ReadEach(Vec<usize>),
}

#[derive(Clone, Debug)]
pub enum Step {
    Host(Op),
    Enter(Clause, Range<usize>),
    Exit(Clause, Range<usize>),
    Update(Clause, Range<usize>),
    Target(Vec<(Clause, Range<usize>)>, Vec<Op>),
    /// Creates the task of a nowait construct with these dependences, and runs it at once.
    Nowait(Vec<(usize, Dependence)>, Box<Step>),
    Sync(SyncEvent<'static>),
    /// Starts a parallel region of two threads.
    Parallel,
    /// Both threads pass a barrier.
    Barrier,
    OnThread(usize),
    OnDevice(u32),
    Malloc(Range<usize>),
    Free(usize),
    /// Registers a `declare target` variable.
    Declare(Range<usize>),
    /// Loads the image that holds such a variable, where it starts as zeros.
    Load(Range<usize>),
}

pub struct World {
    memory: Vec<Cell<u8>>,
    shared: SharedMemory,
    findings: RefCell<Vec<RawFinding>>,
    kernel_thread: Cell<Option<usize>>,
}

struct Zeros(simrun_sys::Mapping);

// SAFETY: the mapping is new, private and of whole pages.
unsafe impl Storage for Zeros {
    fn addresses(&self) -> Range<usize> {
        self.0.range()
    }
}

impl World {
    pub fn new() -> Self {
        Self::with_storage(SharedMemory::bytes_for(4))
    }

    pub fn with_storage(len: usize) -> Self {
        let storage =
            Zeros(simrun_sys::Mapping::private(0, len, simrun_sys::Access::Full).unwrap());
        Self {
            memory: vec![Cell::new(0); 3 * MEMORY],
            shared: SharedMemory::new(Arc::new(storage)),
            findings: RefCell::default(),
            kernel_thread: Cell::new(None),
        }
    }

    /// The bytes at a host address, at a device address or in a view.
    fn cells(&self, address: usize, len: usize) -> &[Cell<u8>] {
        &self.memory[view_of(address)..][..len]
    }

    fn fill(&self, address: usize, len: usize, value: u8) {
        self.cells(address, len).iter().for_each(|cell| cell.set(value));
    }

    fn store(&self, address: usize, bytes: Vec<u8>) {
        self.cells(address, bytes.len()).iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
    }

    fn copy(&self, to: usize, from: usize, len: usize) {
        self.store(to, self.bytes(from..from + len).to_vec());
    }
}

fn view_of(address: usize) -> usize {
    address / DEVICE_BASE * MEMORY + address % DEVICE_BASE
}

impl Platform for &World {
    fn bytes(&self, addresses: Range<usize>) -> &[u8] {
        let cells = self.cells(addresses.start, addresses.len());
        // SAFETY: a cell is laid out as its byte, and nothing is written while the engine reads.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }

    fn try_read<'a>(&self, address: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        buffer.copy_from_slice(self.bytes(address..address + buffer.len()));
        Some(buffer)
    }

    fn call_path(&self, _: FindingKey, is_real: &mut dyn FnMut() -> bool) -> Option<CallPath> {
        is_real().then(CallPath::new)
    }

    fn unwind(&self, _: &mut Stack) {}

    fn kernel_thread_number(&self, next: impl FnOnce() -> usize) -> usize {
        self.kernel_thread.set(self.kernel_thread.get().or_else(|| Some(next())));
        self.kernel_thread.get().unwrap()
    }
}

impl Program for &World {
    const KERNEL_TIMEOUT: Duration = Duration::ZERO;

    fn shared_memory(&self) -> SharedMemory {
        self.shared.clone()
    }

    fn view(&self, _: u32, address: usize, _: usize) -> Option<usize> {
        Some(view_of(address))
    }

    fn poison(&self, view: Range<usize>) {
        self.fill(view.start, view.len(), POISON);
    }

    fn frames_of(&self, offset: usize) -> Vec<Frame> {
        vec![Frame { offset, ..Frame::default() }]
    }

    fn tells_of_frees(&self) -> bool {
        true
    }

    fn tells_of_synchronisation(&self) -> bool {
        true
    }

    fn wait_while(&self, is_pending: impl Fn() -> bool) {
        assert!(!is_pending(), "every task runs at once");
    }

    fn report(&self, finding: RawFinding, _: Urgency) {
        self.findings.borrow_mut().push(finding);
    }

    fn kernels_overlapped(&self) {
        panic!("kernels run one at a time");
    }

    fn give_up(&self, what: Arguments<'_>) -> ! {
        panic!("the checker cannot {what}")
    }
}

/// An entry in the runtime's table of mappings. It has been removed if its count is zero.
struct Entry {
    device: u32,
    host: Range<usize>,
    address: usize,
    count: usize,
}

pub struct Machine<'a> {
    world: &'a World,
    engine: Engine<&'a World>,
    devices: [DeviceChecker<&'a World>; 2],
    /// Each thread, and the task that it is running.
    threads: [(Thread, Id); 2],
    thread: usize,
    device: u32,
    entries: Vec<Entry>,
    /// Counts the constructs, which are on the lines from 1 on.
    line: u32,
    instruction: usize,
}

impl<'a> Machine<'a> {
    pub fn new(world: &'a World) -> Self {
        let checker = |device| DeviceChecker::new(&world.shared, SpaceId::of_device(device), world);
        let mut machine = Self {
            world,
            engine: Engine::new(world),
            devices: [0, 1].map(checker),
            threads: [true, false].map(|is_main| (Thread::new(is_main), 0)),
            thread: 0,
            device: 0,
            entries: vec![],
            line: 0,
            instruction: 0,
        };
        for index in [1, 0] {
            machine.device = index;
            let name = DeviceName { plugin: "test", index, product: "", architecture: "" };
            machine.tell(DeviceEvent::Numbered(name));
        }
        machine.threads[0].1 =
            machine.sync(SyncEvent::ImplicitTaskBegin { region: 0, is_initial: true });
        machine
    }

    /// Runs a step, and returns its findings.
    pub fn run(&mut self, step: Step) -> Vec<RawFinding> {
        self.step(step);
        self.world.findings.take()
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Host(op) => self.access(op, false),
            Step::Enter(clause, bytes) => {
                self.construct(Directive::EnterData, &[(clause, bytes)], vec![])
            }
            Step::Exit(clause, bytes) => {
                self.construct(Directive::ExitData, &[(clause, bytes)], vec![])
            }
            Step::Update(clause, bytes) => {
                self.construct(Directive::Update, &[(clause, bytes)], vec![])
            }
            Step::Target(items, ops) => self.construct(Directive::Target, &items, ops),
            Step::Nowait(dependences, step) => {
                let parent = self.threads[self.thread].1;
                let task =
                    self.sync(SyncEvent::TaskCreate { is_nowait: true, is_undeferred: false });
                self.sync(SyncEvent::Dependences(task, &dependences));
                self.sync(SyncEvent::TaskSwitch {
                    prior: parent,
                    status: TaskStatus::Suspended,
                    next: task,
                });
                self.step(*step);
                let status = TaskStatus::Complete([0..0, 0..0]);
                self.sync(SyncEvent::TaskSwitch { prior: task, status, next: parent });
            }
            Step::Sync(event) => _ = self.sync(event),
            Step::Parallel => {
                let region = self.sync(SyncEvent::ParallelBegin);
                for thread in [1, 0] {
                    self.thread = thread;
                    self.threads[thread].1 =
                        self.sync(SyncEvent::ImplicitTaskBegin { region, is_initial: false });
                }
            }
            Step::Barrier => {
                for event in [SyncEvent::BarrierBegin, SyncEvent::BarrierEnd] {
                    for (thread, _) in &mut self.threads {
                        self.engine.synchronise(thread, event.clone());
                    }
                }
            }
            Step::OnThread(thread) => self.thread = thread,
            Step::OnDevice(device) => self.device = device,
            Step::Malloc(bytes) => self.engine.add_heap_object(bytes.start, bytes.len()),
            Step::Free(start) => {
                let bytes = self.engine.remove_heap_object(start).unwrap();
                self.engine.release(&mut self.threads[self.thread].0, bytes);
            }
            Step::Declare(bytes) => {
                let variables = vec![(HostAddr(bytes.start), bytes.len())];
                self.engine
                    .event(&mut self.threads[0].0, Event::Registered { origin: "", variables });
            }
            Step::Load(bytes) => {
                let mapping = self.add_entry(bytes);
                self.tell(DeviceEvent::Mapped(mapping));
            }
        }
    }

    fn sync(&mut self, event: SyncEvent<'_>) -> Id {
        self.engine.synchronise(&mut self.threads[self.thread].0, event).unwrap_or(0)
    }

    fn tell(&mut self, event: DeviceEvent<'_>) {
        self.engine.event(&mut self.threads[self.thread].0, Event::Device(self.device, event));
    }

    fn construct(&mut self, directive: Directive, items: &[(Clause, Range<usize>)], ops: Vec<Op>) {
        self.line += 1;
        let site = format!(";test.c;main;{};1;;", self.line);
        let item = |(clause, bytes): &(Clause, Range<usize>)| {
            let (begin, len, name) = (HostAddr(bytes.start), bytes.len(), name_of(bytes.start));
            Item { clause: *clause, base: begin, begin, len, name, returns_address: false }
        };
        self.tell(DeviceEvent::Began(
            directive,
            Site(site.as_bytes()),
            items.iter().map(item).collect(),
        ));
        for (clause, bytes) in items {
            match directive {
                Directive::EnterData | Directive::Target => self.map(*clause, bytes),
                Directive::Update => self.copy(*clause == Clause::To, bytes),
                Directive::ExitData => {}
            }
        }
        if directive == Directive::Target {
            let size =
                LaunchSize { trip_count: 0, teams: [1; 3], threads: [1; 3], ..Default::default() };
            self.tell(DeviceEvent::Starting(Work::Kernel("kernel", size)));
            ops.into_iter().for_each(|op| self.access(op, true));
            self.tell(DeviceEvent::Finished(Work::Kernel("kernel", size)));
        }
        if let Directive::ExitData | Directive::Target = directive {
            items.iter().for_each(|(clause, bytes)| self.unmap(*clause, bytes));
        }
        self.tell(DeviceEvent::Ended(directive));
    }

    fn entry(&mut self, host: usize) -> Option<&mut Entry> {
        let device = self.device;
        self.entries
            .iter_mut()
            .rfind(|it| it.device == device && it.host.start / PAGE == host / PAGE)
    }

    fn translate(&mut self, host: usize) -> usize {
        self.entry(host).map_or(host, |entry| entry.address + host - entry.host.start)
    }

    fn add_entry(&mut self, host: Range<usize>) -> Mapping<'static> {
        let address = (self.device as usize + 1) * DEVICE_BASE + PAGE + 1024 * self.entries.len();
        self.entries.push(Entry { device: self.device, host, address, count: 1 });
        self.entries.last().unwrap().describe()
    }

    fn map(&mut self, clause: Clause, bytes: &Range<usize>) {
        if let Some(entry) = self.entry(bytes.start).filter(|entry| entry.count > 0) {
            entry.count += 1;
            let mapping = entry.describe();
            return self.tell(DeviceEvent::Counted(mapping));
        }
        let mapping @ Mapping { host, device: address, len, name, .. } =
            self.add_entry(bytes.clone());
        let kind = MemoryKind::Device;
        self.tell(DeviceEvent::Finished(Work::Allocate { kind, len, host, name, address }));
        self.tell(DeviceEvent::Mapped(mapping));
        if let Clause::To | Clause::ToFrom = clause {
            self.copy(true, bytes);
        }
    }

    fn unmap(&mut self, clause: Clause, bytes: &Range<usize>) {
        let entry = self.entry(bytes.start).unwrap();
        entry.count -= 1;
        let (mapping, is_last) = (entry.describe(), entry.count == 0);
        self.tell(DeviceEvent::Counted(mapping));
        if is_last {
            if let Clause::From | Clause::ToFrom = clause {
                self.copy(false, bytes);
            }
            self.tell(DeviceEvent::Unmapped(mapping));
            self.tell(DeviceEvent::Starting(Work::Free(mapping.device)));
        }
    }

    fn copy(&mut self, to_device: bool, bytes: &Range<usize>) {
        let (host, device) = (HostAddr(bytes.start), DeviceAddr(self.translate(bytes.start)));
        let route = if to_device {
            self.world.copy(device.0, host.0, bytes.len());
            Route::ToDevice { from: host, to: device }
        } else {
            self.world.copy(host.0, device.0, bytes.len());
            Route::FromDevice { from: device, to: host }
        };
        self.tell(DeviceEvent::Finished(Work::Copy(
            route,
            Rows::one(bytes.len()),
            name_of(host.0),
        )));
        self.tell(DeviceEvent::Synced(true));
    }

    fn access(&mut self, op: Op, on_device: bool) {
        self.instruction += 8;
        let (world, caller) = (self.world, self.instruction);
        let place = |this: &mut Self, host| if on_device { this.translate(host) } else { host };
        let check = |this: &mut Self, host, len, is_write, is_atomic| {
            let address = place(this, host);
            let access = Access { is_atomic, ..Access::new(address, len, is_write, caller) };
            let device = &this.devices[this.device as usize];
            if on_device {
                device.access(access);
            } else if this.engine.watches(address, len) {
                this.engine.host_access(&mut this.threads[this.thread].0, access);
            }
            address
        };
        match op {
            Op::Read(at, len) => _ = check(self, at, len, false, false),
            Op::ReadEach(all) => {
                all.into_iter().for_each(|at| _ = check(self, at, 1, false, false))
            }
            Op::Write(at, len, value) => world.fill(check(self, at, len, true, false), len, value),
            Op::AtomicWrite(at, len, value) => {
                world.fill(check(self, at, len, true, true), len, value)
            }
            Op::Unseen(at, len, value) => world.fill(place(self, at), len, value),
            Op::StorePointer(at, target) => {
                let pointer = place(self, target).to_ne_bytes().to_vec();
                world.store(check(self, at, 8, true, false), pointer);
            }
            Op::Memcpy { to, from, len } => {
                let (to, from) = (place(self, to), place(self, from));
                match on_device {
                    true => self.devices[self.device as usize].copy(to, from, len, caller),
                    false => self.engine.host_copy(
                        &mut self.threads[self.thread].0,
                        to,
                        from,
                        len,
                        caller,
                    ),
                }
                world.copy(to, from, len);
            }
        }
    }
}

impl Entry {
    fn describe(&self) -> Mapping<'static> {
        let (host, device) = (HostAddr(self.host.start), DeviceAddr(self.address));
        Mapping { host, device, len: self.host.len(), name: name_of(host.0), ..Mapping::default() }
    }
}

/// The variable on the host's first page is `a`, and any other is `b`.
fn name_of(host: usize) -> VariableName<'static> {
    VariableName(if host / PAGE == 1 { b";a;test.c;1;1;;" } else { b";b;test.c;1;1;;" })
}

/// The findings of a whole program.
pub fn findings(steps: impl IntoIterator<Item = Step>) -> Vec<RawFinding> {
    let world = World::new();
    let mut machine = Machine::new(&world);
    let steps = steps.into_iter().chain([Step::Sync(SyncEvent::Flush)]);
    steps.flat_map(|step| machine.run(step)).collect()
}
