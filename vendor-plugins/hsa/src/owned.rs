//! Owners of the driver's objects, which release them when they are dropped: memory, signals, AQL
//! queues and executables.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;
use crossbeam::utils::Backoff;
use simrun_gpu::{Allocator, MemoryPool, Settings, bad_image};
use simrun_plugin_api::{DeviceAddr, ErrorKind, Global, Result};
use simrun_sys::lock;

use crate::calls::Hsa;
use crate::machine::{Gpu, Machine, on_queue_error};
use crate::raw::*;

/// The driver's allocator for one of its memory pools.
pub struct DriverAllocator {
    pub hsa: &'static Hsa,
    pub pool: hsa_amd_memory_pool_t,
    /// The agents that reach each allocation besides the pool's owner.
    pub other_agents: Vec<hsa_agent_t>,
    /// Whether an allocation is of no use unless they do.
    pub needs_others: bool,
}

impl Allocator for DriverAllocator {
    fn allocate(&self, size: usize) -> Result<DeviceAddr> {
        let base = self.hsa.allocate(self.pool, size)?;
        if !self.other_agents.is_empty()
            && let Err(error) = self.hsa.allow_access(&self.other_agents, base)
            && (self.needs_others || error.kind == ErrorKind::Lost)
        {
            // The first error is the one to report.
            let _ = self.free(base);
            return Err(error);
        }
        Ok(base)
    }

    fn free(&self, base: DeviceAddr) -> Result<()> {
        // SAFETY: the pool frees only chunks that are unused.
        unsafe { self.hsa.free(base) }
    }
}

/// An allocation that is too large to be worth keeping in a pool. Dropping it frees it.
pub struct Block {
    hsa: &'static Hsa,
    pub address: DeviceAddr,
}

impl Block {
    pub fn new(memory: &MemoryPool<DriverAllocator>, size: usize) -> Result<Self> {
        let allocator = memory.allocator();
        Ok(Self { hsa: allocator.hsa, address: memory.retry_if_full(|| allocator.allocate(size))? })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: its owner is a module, whose kernels have ended.
        let _ = unsafe { self.hsa.free(self.address) };
    }
}

/// How often a sleeping waiter checks whether the device is lost.
const POLLS_PER_SECOND: u64 = 20;
/// How long a waiter spins by default, as under LLVM's runtime. Waking from sleep takes longer than
/// many kernels do.
const DEFAULT_SPIN: Duration = Duration::from_secs(2);
/// How long the copies of a lost device get to end before their memory is taken from them.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);

/// A device's signals, which are reused since they are slow to create.
pub struct SignalPool {
    machine: &'static Machine,
    gpu: &'static Gpu,
    idle: SegQueue<hsa_signal_t>,
    /// How long a waiter spins before it sleeps.
    spin: Duration,
}

impl SignalPool {
    pub fn new(machine: &'static Machine, gpu: &'static Gpu, settings: &Settings) -> Arc<Self> {
        let spin = settings.spin_microseconds.map_or(DEFAULT_SPIN, Duration::from_micros);
        Arc::new(Self { machine, gpu, idle: SegQueue::new(), spin })
    }

    /// The completion of an operation that is about to start.
    pub fn completion_after(
        self: &Arc<Self>,
        previous: Option<Arc<Completion>>,
    ) -> Result<Completion> {
        let hsa = &self.machine.hsa;
        let signal = self.idle.pop().map_or_else(|| hsa.create_signal(), Ok)?;
        hsa.arm(signal);
        Ok(Completion { signal, previous, pool: Arc::clone(self) })
    }
}

impl Drop for SignalPool {
    fn drop(&mut self) {
        // A lost device's signals are leaked, since its engines may go on polling or writing them.
        if self.gpu.health.check().is_ok() {
            while let Some(signal) = self.idle.pop() {
                let _ = self.machine.hsa.destroy_signal(signal);
            }
        }
    }
}

/// The signal that marks the end of an operation.
///
/// It holds the completion of the operation before, so that the signal which this one waits for is
/// not reused meanwhile.
pub struct Completion {
    /// 1 until the operation ends; then 0, or negative if it failed.
    pub signal: hsa_signal_t,
    previous: Option<Arc<Completion>>,
    pool: Arc<SignalPool>,
}

impl Completion {
    /// The signal that the operation must wait for.
    pub fn dependency(&self) -> Option<hsa_signal_t> {
        self.previous.as_ref().map(|previous| previous.signal)
    }

    /// Waits for this operation and all before it. Fails only if the device is lost.
    pub fn wait(&self) -> Result<()> {
        // Oldest first, since nothing after a failed operation ever starts.
        self.previous.as_ref().map_or(Ok(()), |previous| previous.wait())?;
        let start = Instant::now();
        loop {
            match self.poll(self.pool.spin.saturating_sub(start.elapsed())) {
                0 => return Ok(()),
                1.. => self.pool.gpu.health.check()?,
                value => {
                    let cause = format!("an asynchronous operation failed: its signal is {value}");
                    return Err(self.pool.gpu.lose(cause));
                }
            }
        }
    }

    /// Waits a while for the copies of a lost device. After a kernel's error the copy engines carry
    /// on, and may be writing the program's memory.
    pub fn wait_for_copies(&self, this_is_a_kernel: bool) {
        let last_copy = if this_is_a_kernel { self.previous.as_deref() } else { Some(self) };
        last_copy.inspect(|copy| _ = copy.ends_before(Instant::now() + COPY_TIMEOUT));
    }

    fn ends_before(&self, deadline: Instant) -> bool {
        if self.previous.as_ref().is_some_and(|previous| !previous.ends_before(deadline)) {
            return false;
        }
        loop {
            let value = self.poll(Duration::ZERO);
            if value <= 0 || Instant::now() >= deadline {
                return value == 0;
            }
        }
    }

    /// Waits for a moment. It spins if any time for that is left, and otherwise sleeps.
    fn poll(&self, spin: Duration) -> i64 {
        let machine = self.pool.machine;
        let most = machine.ticks_per_second / POLLS_PER_SECOND;
        match (spin.as_secs_f64() * machine.ticks_per_second as f64) as u64 {
            0 => machine.hsa.wait(self.signal, most, HSA_WAIT_STATE_BLOCKED),
            ticks => machine.hsa.wait(self.signal, ticks.min(most), HSA_WAIT_STATE_ACTIVE),
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.pool.idle.push(self.signal);
    }
}

/// All processes share the hardware's few queues, so a device creates only this many. Further
/// kernels share them, and still overlap.
const MAX_AQL_QUEUES: usize = 8;
/// The packets in a queue. A kernel takes two at most.
const SLOTS: u32 = 512;

/// An AQL packet, whose first word holds its header.
pub type Packet = [u32; 16];

/// The words of a kernel's packet.
pub fn dispatch_packet(packet: hsa_kernel_dispatch_packet_t) -> Packet {
    // SAFETY: the structure has no padding, and the GPU reads its pointer as a plain address.
    unsafe { std::mem::transmute(packet) }
}

/// A packet that holds back those behind it until `after` is zero, and then decrements `done`.
pub fn barrier_packet(
    flags: u32,
    after: Option<hsa_signal_t>,
    done: Option<hsa_signal_t>,
) -> Packet {
    let header = (HSA_PACKET_TYPE_BARRIER_AND | flags) as u16;
    let mut packet = hsa_barrier_and_packet_t { header, ..Default::default() };
    // HSA ignores a signal whose handle is zero.
    packet.dep_signal[0] = after.unwrap_or_default();
    packet.completion_signal = done.unwrap_or_default();
    // SAFETY: the structure holds only integers, and has no padding.
    unsafe { std::mem::transmute(packet) }
}

/// The AQL queues that a device's kernels are dispatched on.
///
/// A stream holds a reference to a queue while it has a kernel there, so the count of references
/// tells how busy the queue is.
pub struct AqlQueues {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    all: Mutex<Vec<Arc<AqlQueue>>>,
    halted: Once,
}

impl AqlQueues {
    /// Makes the first queue at once: destructors need one at exit, when the driver's own static
    /// data is gone.
    pub fn new(hsa: &'static Hsa, gpu: &'static Gpu) -> Result<Self> {
        let all = Mutex::new(vec![Arc::new(AqlQueue::new(hsa, gpu)?)]);
        Ok(Self { hsa, gpu, all, halted: Once::new() })
    }

    /// An idle queue if there is one or one can be created, and otherwise the least busy.
    pub fn least_busy(&self) -> Result<Arc<AqlQueue>> {
        let mut all = lock(&self.all);
        // Checked under the lock, so that no queue is created after `halt` has stopped the others.
        self.gpu.health.check()?;
        if all.len() < MAX_AQL_QUEUES && all.iter().all(|queue| Arc::strong_count(queue) > 1) {
            // A driver that has no more queues to give leaves us those that we have.
            all.extend(AqlQueue::new(self.hsa, self.gpu).map(Arc::new));
        }
        let least_busy = all.iter().min_by_key(|queue| Arc::strong_count(queue));
        Ok(Arc::clone(least_busy.unwrap_or(&all[0])))
    }

    /// Ends all kernels of a lost device.
    pub fn halt(&self) {
        self.halted.call_once(|| {
            lock(&self.all).iter().for_each(|queue| queue.halt());
        });
    }
}

impl Drop for AqlQueues {
    fn drop(&mut self) {
        if self.gpu.health.check().is_err() {
            self.halt();
        }
    }
}

/// One of the GPU's queues: a ring buffer of packets in HSA's Architected Queuing Language.
pub struct AqlQueue {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    queue: *mut hsa_queue_t,
    /// Held while packets are written, since the values stored to the doorbell must never fall.
    writer: Mutex<()>,
}

// SAFETY: the queue is made for several producers, and its fields never change.
unsafe impl Send for AqlQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for AqlQueue {}

impl AqlQueue {
    pub fn new(hsa: &'static Hsa, gpu: &'static Gpu) -> Result<Self> {
        let [least, most] = gpu.queue_sizes;
        let (slots, context) = (SLOTS.max(least).min(most), std::ptr::from_ref(gpu).cast_mut());
        // SAFETY: the handler only reads the GPU, which is never freed.
        let queue = unsafe { hsa.create_queue(gpu.agent, slots, on_queue_error, context.cast()) }?;
        Ok(Self { hsa, gpu, queue, writer: Mutex::default() })
    }

    /// Ends its kernels, on a lost device.
    pub fn halt(&self) {
        // SAFETY: the queue is live. The device is lost already, so a failure changes nothing.
        let _ = unsafe { self.hsa.inactivate(self.queue) };
    }

    /// The address of the queue, which kernels are given as a hidden argument.
    pub fn address(&self) -> u64 {
        self.queue.expose_provenance() as u64
    }

    /// The high halves of the flat addresses of shared and of private memory.
    pub fn apertures(&self) -> [u32; 2] {
        // SAFETY: a GPU's queue is the start of an `amd_queue_t`.
        [GROUP_APERTURE_OFFSET, PRIVATE_APERTURE_OFFSET]
            .map(|offset| unsafe { self.queue.byte_add(offset as usize).cast::<u32>().read() })
    }

    /// Hands packets to the GPU. Fails only if the device is lost, and then the last is not written.
    ///
    /// # Safety
    /// All that the packets refer to must stay valid until they have completed.
    pub unsafe fn push(&self, packets: &[Packet]) -> Result<()> {
        // SAFETY: the queue is live.
        let hsa_queue_t { base_address, doorbell_signal, size, .. } = unsafe { *self.queue };
        let slots = base_address.cast::<Packet>();
        let _writer = lock(&self.writer);
        for [header, body @ ..] in packets {
            // SAFETY: the queue is live, and a slot is ours once the read index has passed it.
            unsafe {
                let index = self.hsa.reserve(self.queue);
                let backoff = Backoff::new();
                while index - self.hsa.read_index(self.queue) >= size.into() {
                    self.gpu.health.check()?;
                    backoff.snooze();
                }
                let slot = slots.add((index % u64::from(size)) as usize).cast::<u32>();
                slot.add(1).copy_from_nonoverlapping(body.as_ptr(), body.len());
                // The GPU may take the packet as soon as it has a header.
                AtomicU32::from_ptr(slot).store(*header, Ordering::Release);
                self.hsa.ring_doorbell(doorbell_signal, index);
            }
        }
        Ok(())
    }
}

impl Drop for AqlQueue {
    fn drop(&mut self) {
        // A lost device's queue is leaked: after a memory fault, destroying it would wait for ever
        // for its error handler.
        if self.gpu.health.check().is_ok() {
            // SAFETY: the queue is live, and nothing refers to it any more.
            let _ = unsafe { self.hsa.destroy_queue(self.queue) };
        }
    }
}

/// A code object that the driver has loaded.
pub struct Executable {
    hsa: &'static Hsa,
    agent: hsa_agent_t,
    handles: Mutex<(Option<hsa_executable_t>, Option<hsa_code_object_reader_t>)>,
    /// The driver goes on reading the image, for debuggers.
    bytes: Vec<u8>,
}

impl Executable {
    pub fn load(hsa: &'static Hsa, gpu: &Gpu, image: &[u8]) -> Result<Self> {
        let bytes = image.to_vec();
        // SAFETY: `release` destroys the executable and then the reader, before the bytes go.
        let reader = unsafe { hsa.create_reader(&bytes) }?;
        let handles = Mutex::new((None, Some(reader)));
        let this = Self { hsa, agent: gpu.agent, handles, bytes };
        let executable = hsa.create_executable(gpu.profile)?;
        lock(&this.handles).0 = Some(executable);
        hsa.load_and_freeze(executable, gpu.agent, reader)?;
        Ok(this)
    }

    pub fn variable(&self, name: &str) -> Result<Option<Global>> {
        let Some(symbol) = self.symbol(name)? else { return Ok(None) };
        let kind: u32 = self.hsa.symbol_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_TYPE)?;
        if kind != HSA_SYMBOL_KIND_VARIABLE {
            return Ok(None);
        }
        let address = self.hsa.symbol_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS)?;
        let size: u32 = self.hsa.symbol_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE)?;
        Ok(Some(Global { address: DeviceAddr(address), size: size as usize }))
    }

    /// The address of the kernel descriptor with this name.
    pub fn kernel_object(&self, descriptor: &str) -> Result<u64> {
        let missing = || bad_image(format!("the image lacks the descriptor {descriptor}"));
        let symbol = self.symbol(descriptor)?.ok_or_else(missing)?;
        self.hsa.symbol_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)
    }

    /// Unloads the code as dropping it would, but reports a failure.
    pub fn release(&self) -> Result<()> {
        let (executable, reader) = &mut *lock(&self.handles);
        executable.map_or(Ok(()), |it| self.hsa.destroy_executable(it))?;
        *executable = None;
        reader.map_or(Ok(()), |it| self.hsa.destroy_reader(it))?;
        *reader = None;
        Ok(())
    }

    fn symbol(&self, name: &str) -> Result<Option<hsa_executable_symbol_t>> {
        lock(&self.handles).0.map_or(Ok(None), |it| self.hsa.symbol(it, self.agent, name))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if self.release().is_err() {
            // The driver still has the code object, and may read its bytes.
            std::mem::take(&mut self.bytes).leak();
        }
    }
}
