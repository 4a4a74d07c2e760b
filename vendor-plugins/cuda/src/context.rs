//! A started GPU: its memory, page-locking, events and peers.

use std::sync::{Arc, Mutex, Weak};

use crossbeam::queue::SegQueue;
use simrun_gpu::{
    DeviceEnvironment, GpuContext, Health, MemoryPool, PageLock, PageLocker, PinnedRanges,
    Settings, already_locked,
};
use simrun_plugin_api::{Error, ErrorKind, HostAddr, Interop, MemoryKind, Result};
use simrun_sys::lock;

use crate::calls::{Current, EventHandle, StreamHandle};
use crate::machine::{Gpu, Machine};
use crate::owned::{DriverAllocator, Owned, PrimaryContext};
use crate::raw::{CU_LIMIT_MALLOC_HEAP_SIZE, CU_LIMIT_STACK_SIZE};

/// The most unused host memory, and the most unused shared memory, that a device keeps.
const HOST_CACHE: usize = 256 << 20;
/// The device runtime reads `%globaltimer`, which counts nanoseconds.
const CLOCK_HZ: u64 = 1_000_000_000;

/// What the streams and modules of a device work with.
pub struct Context {
    machine: Arc<Machine>,
    pub gpu: Gpu,
    pub primary: Arc<PrimaryContext>,
    settings: Settings,
    health: Health,
    /// Indexed by `MemoryKind`.
    pools: [MemoryPool<DriverAllocator>; 3],
    idle_events: SegQueue<Owned<EventHandle>>,
    /// The indices of the peers that copies have gone to.
    connected: Mutex<Vec<u32>>,
}

impl Context {
    pub fn start(machine: &Arc<Machine>, index: u32) -> Result<Self> {
        let (gpu, settings) = (machine.gpus[index as usize].clone(), Settings::from_env()?);
        let primary = Arc::new(PrimaryContext::retain(machine.driver.clone(), gpu.device)?);
        for (limit, bytes) in [
            (CU_LIMIT_STACK_SIZE, settings.stack_bytes),
            (CU_LIMIT_MALLOC_HEAP_SIZE, settings.heap_bytes),
        ] {
            if let Some(bytes) = bytes {
                primary.enter()?.set_limit(limit, bytes)?;
            }
        }
        lock(&machine.started).insert(index, Arc::downgrade(&primary));
        let allocator = |kind| DriverAllocator { context: primary.clone(), kind };
        let pools = [
            MemoryPool::for_device(allocator(MemoryKind::Device), &settings),
            MemoryPool::new(allocator(MemoryKind::Host), HOST_CACHE),
            MemoryPool::new(allocator(MemoryKind::Shared), HOST_CACHE),
        ];
        let (machine, (health, idle_events, connected)) = (machine.clone(), Default::default());
        Ok(Self { machine, gpu, primary, settings, health, pools, idle_events, connected })
    }

    /// Makes the GPU's context current, at least until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        self.primary.enter()
    }

    pub fn device_memory(&self) -> &MemoryPool<DriverAllocator> {
        self.memory(MemoryKind::Device)
    }

    pub fn new_stream(&self) -> Result<Owned<StreamHandle>> {
        Owned::new(&self.primary, |cuda| cuda.create_stream())
    }

    /// An event that has been released, or else a new one.
    pub fn idle_event(&self) -> Result<Owned<EventHandle>> {
        let create = || Owned::new(&self.primary, |cuda| cuda.create_event());
        self.idle_events.pop().map_or_else(create, Ok)
    }

    /// The context of another started GPU, ready for copies to it.
    pub fn peer(&self, index: u32) -> Result<Arc<PrimaryContext>> {
        let peer = lock(&self.machine.started).get(&index).and_then(Weak::upgrade);
        let peer = peer.ok_or(Error::unsupported())?;
        if !lock(&self.connected).contains(&index) {
            self.primary.connect(&peer)?;
            lock(&self.connected).push(index);
        }
        Ok(peer)
    }
}

impl PageLocker for Context {
    fn lock_pages(&self, at: HostAddr, len: usize) -> Result<PageLock> {
        let cuda = self.enter()?;
        let is_new = cuda.register(at, len)?;
        // The driver knows no device address for a byte that is not locked, so asking for both
        // ends detects an existing lock that covers only a part of the range.
        match cuda.device_address(at + (len - 1)).and_then(|_| cuda.device_address(at)) {
            Ok(address) if is_new => Ok(PageLock::New(address)),
            Ok(address) => Ok(PageLock::Existing(address)),
            Err(error) if is_new => cuda.unregister(at).and(Err(error)),
            Err(error) if error.kind == ErrorKind::InvalidArgument => Err(already_locked(at, len)),
            Err(error) => Err(error),
        }
    }

    fn unlock_pages(&self, at: HostAddr) -> Result<()> {
        self.enter()?.unregister(at)
    }
}

impl GpuContext for Context {
    type Allocator = DriverAllocator;
    type Event = Owned<EventHandle>;
    type InteropStream = Owned<StreamHandle>;

    fn health(&self) -> &Health {
        &self.health
    }

    fn select(&self) -> Result<()> {
        self.enter().map(drop)
    }

    fn is_shut_down(&self) -> bool {
        self.machine.driver.is_shut_down()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn hardware_environment(&self) -> DeviceEnvironment {
        let hardware_parallelism = self.gpu.resident_warps.into();
        DeviceEnvironment { clock_hz: CLOCK_HZ, hardware_parallelism, ..Default::default() }
    }

    fn shared_memory_limit(&self) -> usize {
        self.gpu.limits.max_shared_bytes as usize
    }

    fn memory(&self, kind: MemoryKind) -> &MemoryPool<DriverAllocator> {
        &self.pools[kind as usize]
    }

    fn pinned(&self) -> &PinnedRanges {
        &self.machine.pinned
    }

    fn wait_event(&self, event: &Self::Event) -> Result<()> {
        self.enter()?.wait_for_event(event)
    }

    fn release_event(&self, event: Self::Event) {
        self.idle_events.push(event);
    }

    fn open_interop(&self) -> Result<(Interop, Self::InteropStream)> {
        let stream = self.new_stream()?;
        let interop = Interop {
            runtime: Interop::CUDA,
            vendor: Interop::NVIDIA,
            device: self.gpu.device as usize,
            context: self.primary.handle(),
            stream: stream.raw(),
        };
        Ok((interop, stream))
    }

    fn wait_interop(&self, stream: &Self::InteropStream) -> Result<()> {
        self.enter()?.wait_for_stream(stream)
    }
}
