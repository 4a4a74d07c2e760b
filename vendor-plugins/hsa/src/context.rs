//! A started GPU: its queues, signals and memory, page-locking, and interop.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use simrun_gpu::{
    DeviceEnvironment, GpuContext, Health, MemoryPool, PageLock, PageLocker, PinnedRanges,
    Settings, already_locked,
};
use simrun_plugin_api::{DeviceAddr, HostAddr, Interop, MemoryKind, Result};

use crate::machine::{Gpu, Machine};
use crate::owned::{
    AqlQueue, AqlQueues, Block, Completion, DriverAllocator, SignalPool, barrier_packet,
};
use crate::raw::*;

/// The most unused host memory that a device keeps page-locked.
const HOST_CACHE: usize = 64 << 20;

/// Makes a packet complete after all before it, with their writes visible to the whole system.
const AFTER_ALL_PACKETS: u32 = 1 << HSA_PACKET_HEADER_BARRIER
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;

/// What the streams and modules of a device work with.
pub struct Context {
    pub machine: &'static Machine,
    pub gpu: &'static Gpu,
    pub settings: Settings,
    /// Declared before the memory, so that no kernel is running when that is freed.
    pub aql_queues: AqlQueues,
    pub signals: Arc<SignalPool>,
    pub device_memory: MemoryPool<DriverAllocator>,
    /// Host and shared allocations and staging buffers, which every GPU reaches.
    pub host_memory: MemoryPool<DriverAllocator>,
    pub kernarg_memory: MemoryPool<DriverAllocator>,
    /// The device's one large heap for `malloc` in kernels, while an image has it.
    pub large_heap: Mutex<Weak<Block>>,
}

impl Context {
    pub fn start(machine: &'static Machine, gpu: &'static Gpu) -> Result<Self> {
        let (hsa, host_pool) = (&machine.hsa, machine.host_pool);
        let settings = Settings::from_env()?;
        let memory = |pool, other_agents| {
            let allocator = DriverAllocator { hsa, pool, other_agents, needs_others: true };
            MemoryPool::new(allocator, HOST_CACHE)
        };
        // Kernels on other GPUs and GPU-aware MPI expect to reach a GPU's memory, as they do under LLVM's
        // runtime. On a card whose memory is not all visible on the PCI bus they cannot, and it still works.
        let mut peers = machine.gpus_reaching(gpu.pool)?;
        peers.retain(|agent| agent.handle != gpu.agent.handle);
        let own = DriverAllocator { hsa, pool: gpu.pool, other_agents: peers, needs_others: false };
        let context = Self {
            machine,
            gpu,
            settings,
            aql_queues: AqlQueues::new(hsa, gpu)?,
            signals: SignalPool::new(machine, gpu, &settings),
            device_memory: MemoryPool::for_device(own, &settings),
            host_memory: memory(host_pool, machine.gpus_reaching(host_pool)?),
            large_heap: Mutex::default(),
            kernarg_memory: memory(machine.kernarg_pool, vec![gpu.agent]),
        };
        gpu.started.store(true, Ordering::Relaxed);
        Ok(context)
    }

    /// Whether these bytes lie in host memory that was allocated for this GPU, as by `hipHostMalloc`.
    pub fn is_host_allocation(&self, at: HostAddr, len: usize) -> Result<bool> {
        let (kind, address) = self.look_up(at, len)?;
        Ok(kind == HSA_EXT_POINTER_TYPE_HSA && address == Some(DeviceAddr(at.0)))
    }

    /// What the driver takes some host memory for, and where this GPU reaches all of it if it does.
    fn look_up(&self, at: HostAddr, len: usize) -> Result<(u32, Option<DeviceAddr>)> {
        let (info, agents) = self.machine.hsa.pointer_info(at.0)?;
        let is_gpu = |agent: &hsa_agent_t, gpu: &Gpu| agent.handle == gpu.agent.handle;
        let is_reached = agents.iter().any(|agent| is_gpu(agent, self.gpu))
            && !self.machine.gpus.iter().any(|gpu| is_gpu(&info.agentOwner, gpu));
        let offset = at.0.checked_sub(info.hostBaseAddress.addr());
        let offset = offset.filter(|it| is_reached && it.saturating_add(len) <= info.sizeInBytes);
        Ok((info.type_, offset.map(|offset| DeviceAddr::from_ptr(info.agentBaseAddress) + offset)))
    }
}

impl PageLocker for Context {
    fn lock_pages(&self, at: HostAddr, len: usize) -> Result<PageLock> {
        if self.host_memory.contains(DeviceAddr(at.0), len) {
            return Ok(PageLock::Existing(DeviceAddr(at.0)));
        }
        // Other memory that the driver knows must not be locked, since unlocking would take it from its
        // other users. A lock of the plugin's own is not to be relied on without a share in it.
        match self.look_up(at, len)? {
            (HSA_EXT_POINTER_TYPE_UNKNOWN, _) => self.machine.hsa.lock(at, len).map(PageLock::New),
            (_, Some(address)) if !self.pinned().overlaps(at, len) => {
                Ok(PageLock::Existing(address))
            }
            _ => Err(already_locked(at, len)),
        }
    }

    fn unlock_pages(&self, at: HostAddr) -> Result<()> {
        self.machine.hsa.unlock(at)
    }
}

impl GpuContext for Context {
    type Allocator = DriverAllocator;
    /// The last operation before the event, unless none was in flight.
    type Event = Option<Arc<Completion>>;
    type InteropStream = AqlQueue;

    fn health(&self) -> &Health {
        &self.gpu.health
    }

    fn check_process(&self) -> Result<()> {
        self.machine.hsa.check_process()
    }

    fn is_shut_down(&self) -> bool {
        self.check_process().is_err()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn hardware_environment(&self) -> DeviceEnvironment {
        let hardware_parallelism = (self.gpu.compute_units * self.gpu.waves_per_unit).into();
        DeviceEnvironment {
            clock_hz: self.gpu.clock_hz,
            hardware_parallelism,
            ..Default::default()
        }
    }

    fn shared_memory_limit(&self) -> usize {
        self.gpu.max_team_bytes
    }

    fn memory(&self, kind: MemoryKind) -> &MemoryPool<DriverAllocator> {
        match kind {
            MemoryKind::Device => &self.device_memory,
            MemoryKind::Host | MemoryKind::Shared => &self.host_memory,
        }
    }

    fn pinned(&self) -> &PinnedRanges {
        &self.machine.pinned
    }

    fn wait_event(&self, event: &Self::Event) -> Result<()> {
        event.as_deref().map_or(Ok(()), Completion::wait)
    }

    fn open_interop(&self) -> Result<(Interop, AqlQueue)> {
        let queue = AqlQueue::new(&self.machine.hsa, self.gpu)?;
        let interop = Interop {
            runtime: Interop::HSA,
            vendor: Interop::AMD,
            device: std::ptr::from_ref(&self.gpu.agent).expose_provenance(),
            context: 0,
            stream: queue.address() as usize,
        };
        Ok((interop, queue))
    }

    fn wait_interop(&self, queue: &AqlQueue) -> Result<()> {
        let done = self.signals.completion_after(None)?;
        // SAFETY: the signal lives until the packet has completed, or the device is lost for good.
        unsafe { queue.push(&[barrier_packet(AFTER_ALL_PACKETS, None, Some(done.signal))]) }?;
        done.wait().inspect_err(|_| queue.halt())
    }
}
