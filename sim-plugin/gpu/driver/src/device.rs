//! The GPUs, their contexts, and which context is current on each thread.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use simrun_events::tally::Count;
use simrun_gpu_engine::{Gpu, Kernel, Settings};
use simrun_image::Target;
use simrun_scenario::config::{Config, DeviceConfig};
use simrun_sys::lock;

use crate::client::Client;
use crate::cuda::status::*;
use crate::cuda::{Outcome, limit};
use crate::driver::{Handle, MEMORY, State};
use crate::findings;

/// With this variable at 1, the kernels of a runtime other than Simrun's reach all host memory.
const UNIFIED_VARIABLE: &str = "SIMRUN_GPU_UNIFIED";

/// The largest size of a block and of a grid, in each dimension.
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The shared memory that a block may have without asking, and if it asks.
pub const SHARED_BYTES: u32 = 48 << 10;
pub const SHARED_BYTES_ON_REQUEST: u32 = 163 << 10;
/// The registers of a multiprocessor.
pub const REGISTERS: u32 = 64 << 10;
/// The most stack that a thread of an NVIDIA GPU can have.
const MAX_STACK_BYTES: usize = 512 << 10;

/// A virtual GPU.
#[derive(Clone, Copy, Debug)]
pub struct GpuModel {
    /// The compute capability: 90 for `sm_90`.
    pub sm: u32,
    /// The bytes of its memory.
    pub memory: usize,
    /// Whether the user has chosen that size, so that running out of it counts as an injected fault.
    pub is_memory_chosen: bool,
    /// The number of its multiprocessors.
    pub multiprocessors: u32,
    /// Whether its kernels can reach pageable host memory.
    pub unified: bool,
}

impl Default for GpuModel {
    /// It has few multiprocessors. Runtimes size their launches by that number, and a kernel whose
    /// teams wait for each other should not come to rely on a large GPU unnoticed.
    fn default() -> Self {
        Self {
            sm: 90,
            memory: 1 << 30,
            is_memory_chosen: false,
            multiprocessors: 8,
            unified: false,
        }
    }
}

impl GpuModel {
    /// The GPUs that a run's settings describe.
    pub(crate) fn all_in(config: &Config, client: &Client) -> Vec<Self> {
        let default = Self::default();
        // LLVM's runtime uses only a GPU that has the architecture of the program's image.
        let sm =
            (!client.is_attached).then(architecture_of_program).flatten().unwrap_or(default.sm);
        let unified =
            client.is_attached || std::env::var_os(UNIFIED_VARIABLE).is_some_and(|it| it == "1");
        let model = |device: &DeviceConfig| Self {
            sm,
            memory: device.memory_bytes() as usize,
            is_memory_chosen: device.memory.is_some(),
            multiprocessors: device.multiprocessors.unwrap_or(default.multiprocessors),
            unified,
        };
        config.devices.iter().map(model).collect()
    }

    /// What the engine is told of it.
    pub(crate) fn settings(&self) -> Settings {
        Settings { multiprocessors: self.multiprocessors, ..Settings::default() }
    }

    /// The value of a `CUdevice_attribute`, if it is modelled.
    pub(crate) fn attribute(&self, which: u32) -> Option<u32> {
        use crate::cuda::attribute::*;
        let settings = self.settings();
        Some(match which {
            MAX_THREADS_PER_BLOCK => Kernel::MAX_THREADS,
            MAX_BLOCK_DIM_X..=MAX_BLOCK_DIM_Z => MAX_BLOCK[(which - MAX_BLOCK_DIM_X) as usize],
            MAX_GRID_DIM_X..=MAX_GRID_DIM_Z => MAX_GRID[(which - MAX_GRID_DIM_X) as usize],
            MAX_SHARED_MEMORY_PER_BLOCK => SHARED_BYTES,
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => SHARED_BYTES_ON_REQUEST,
            MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => settings.shared_bytes_per_multiprocessor as u32,
            TOTAL_CONSTANT_MEMORY => 64 << 10,
            WARP_SIZE => 32,
            MAX_PITCH => i32::MAX as u32,
            MAX_REGISTERS_PER_BLOCK | MAX_REGISTERS_PER_MULTIPROCESSOR => REGISTERS,
            // In kHz. The engine's clock counts nanoseconds.
            CLOCK_RATE => 1_000_000,
            TEXTURE_ALIGNMENT => 512,
            MULTIPROCESSOR_COUNT => self.multiprocessors,
            MAX_THREADS_PER_MULTIPROCESSOR => settings.threads_per_multiprocessor,
            MAX_BLOCKS_PER_MULTIPROCESSOR => settings.blocks_per_multiprocessor,
            ASYNC_ENGINE_COUNT => 2,
            COMPUTE_CAPABILITY_MAJOR => self.sm / 10,
            COMPUTE_CAPABILITY_MINOR => self.sm % 10,
            PAGEABLE_MEMORY_ACCESS => self.unified.into(),
            GPU_OVERLAP
            | CAN_MAP_HOST_MEMORY
            | CONCURRENT_KERNELS
            | UNIFIED_ADDRESSING
            | MANAGED_MEMORY
            | CONCURRENT_MANAGED_ACCESS
            | COMPUTE_PREEMPTION_SUPPORTED => 1,
            KERNEL_EXEC_TIMEOUT | INTEGRATED | COMPUTE_MODE | ECC_ENABLED | MULTI_GPU_BOARD
            | COOPERATIVE_LAUNCH => 0,
            // Nothing about speed is modelled.
            MEMORY_CLOCK_RATE | GLOBAL_MEMORY_BUS_WIDTH | L2_CACHE_SIZE => 0,
            _ => return None,
        })
    }
}

fn architecture_of_program() -> Option<u32> {
    let file = std::fs::read(simrun_sys::process::executable()).ok()?;
    match Target::of(simrun_image::first_image_in(&file)?) {
        Target::Cubin(code) | Target::VirtualCubin(code) | Target::Ptx(code) => Some(code.sm),
        _ => None,
    }
}

/// One user's share of a GPU, which owns memory, modules, streams and events.
pub struct Context {
    pub gpu: usize,
    pub engine: Arc<Gpu>,
    /// How often it is retained, if it is its GPU's primary context.
    pub retained: Option<usize>,
    /// The stream that a null handle stands for.
    pub default_stream: Handle,
    /// The error of a failed kernel or copy. Every later call in the context gives it again.
    pub sticky: Option<u32>,
    /// The contexts for which `cuCtxEnablePeerAccess` has been called.
    peers: Vec<Handle>,
}

/// A number for the calling thread that no other will have. Unlike the standard library's, it can be
/// had during `exit`.
pub fn this_thread() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    NUMBER.get()
}

impl State {
    pub(crate) fn model(&mut self, device: u32) -> Outcome<GpuModel> {
        let model = self.gpus.get(device as usize).copied();
        model.ok_or_else(|| self.refuse(INVALID_DEVICE, "there is no such device"))
    }

    pub(crate) fn can_access_peer(&mut self, device: u32, peer: u32) -> Outcome<bool> {
        Ok(self.model(device)?.sm == self.model(peer)?.sm && device != peer)
    }

    pub(crate) fn create_context(
        &mut self,
        device: u32,
        retained: Option<usize>,
    ) -> Outcome<Handle> {
        let (model, engine) = (self.model(device)?, Gpu::new(MEMORY.clone(), device));
        // Simrun's runtime knows whether the program requires unified memory, and says so later.
        let reaches_host = model.unified && !self.client.is_attached;
        *lock(&engine.settings) = Settings { reaches_host, ..model.settings() };
        let (handle, gpu) = (self.new_handle(), device as usize);
        let default_stream = self.create_stream(handle, true);
        let context =
            Context { gpu, engine, retained, default_stream, sticky: None, peers: Vec::new() };
        self.contexts.insert(handle, context);
        self.client.count(Count::DeviceUsers);
        self.client.reporter.into_iter().for_each(findings::catch_host_accesses);
        Ok(handle)
    }

    /// A GPU's primary context and how often it is retained, if it is.
    pub(crate) fn primary_context(&mut self, device: u32) -> Option<(Handle, &mut usize)> {
        let mut of_gpu = self.contexts.iter_mut().filter(|(_, it)| it.gpu == device as usize);
        of_gpu.find_map(|(handle, context)| Some((*handle, context.retained.as_mut()?)))
    }

    pub(crate) fn context(&mut self, handle: Handle) -> Outcome<&mut Context> {
        self.require(
            self.contexts.contains_key(&handle),
            INVALID_CONTEXT,
            "the context does not exist",
        )?;
        self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)
    }

    pub(crate) fn push_context(&mut self, handle: Handle) -> Outcome {
        self.context(handle)?;
        self.stacks.entry(this_thread()).or_default().push(handle);
        Ok(())
    }

    pub(crate) fn pop_context(&mut self) -> Option<Handle> {
        let stack = self.stacks.get_mut(&this_thread())?;
        let popped = stack.pop();
        if stack.is_empty() {
            self.stacks.remove(&this_thread());
        }
        popped
    }

    /// The context that is current on this thread, if there is one and it has not been destroyed.
    pub(crate) fn current_if_any(&self) -> Option<Handle> {
        let handle = self.stacks.get(&this_thread())?.last()?;
        self.contexts.contains_key(handle).then_some(*handle)
    }

    /// The context that must be current, whatever has happened in it.
    pub(crate) fn current_even_if_lost(&mut self) -> Outcome<Handle> {
        self.current_if_any()
            .ok_or_else(|| self.refuse(INVALID_CONTEXT, "no live context is current"))
    }

    /// The context that must be current, or its sticky error.
    pub(crate) fn current(&mut self) -> Outcome<Handle> {
        let handle = self.current_even_if_lost()?;
        self.contexts[&handle].sticky.map_or(Ok(handle), Err)
    }

    /// The same, for a caller that needs more than its handle.
    pub(crate) fn current_context(&mut self) -> Outcome<&mut Context> {
        let handle = self.current()?;
        self.context(handle)
    }

    /// Requires that the object behind a handle exists, and has the current context as its owner.
    pub(crate) fn require_owner(&mut self, owner: Option<Handle>) -> Outcome {
        let is_ours = owner == Some(self.current_even_if_lost()?);
        self.require(is_ours, INVALID_HANDLE, "the handle is not one of the current context's")
    }

    /// Gives a limit of the current context, after changing it if there is a new value.
    pub(crate) fn limit(&mut self, which: u32, new: Option<usize>) -> Outcome<usize> {
        let engine = self.current_context()?.engine.clone();
        let settings = &mut *lock(&engine.settings);
        let (value, most) = match which {
            limit::STACK_SIZE => (&mut settings.stack_bytes, MAX_STACK_BYTES),
            limit::MALLOC_HEAP_SIZE => (&mut settings.heap_bytes, usize::MAX),
            _ => return Err(self.refuse(UNSUPPORTED_LIMIT, "the limit is not modelled")),
        };
        let new = new.unwrap_or(*value);
        self.require(new <= most, INVALID_VALUE, "a thread can have at most 512 KiB of stack")?;
        *value = new;
        Ok(new)
    }

    pub(crate) fn enable_peer_access(&mut self, peer: Handle) -> Outcome {
        let (here, there) = (self.current_context()?.gpu as u32, self.context(peer)?.gpu as u32);
        let is_possible = self.can_access_peer(here, there)?;
        self.require(is_possible, PEER_ACCESS_UNSUPPORTED, "these GPUs cannot reach each other")?;
        let is_attached = self.client.is_attached;
        let context = self.current_context()?;
        if context.peers.contains(&peer) {
            return Err(PEER_ACCESS_ALREADY_ENABLED);
        }
        context.peers.push(peer);
        // Simrun's runtime asks only for the sake of its copies. A kernel that used the other GPU's
        // memory would work after such a copy, and crash without one.
        if !is_attached {
            lock(&context.engine.settings).peers.insert(there);
        }
        Ok(())
    }

    /// Releases a context with all that it owns, and drops the work that has not started.
    pub(crate) fn destroy_context(&mut self, handle: Handle) {
        if self.probe.is_on {
            let abandoned = self.objects(|owner| owner == handle);
            self.probe.abandoned.extend(abandoned);
        }
        self.free_all(handle);
        self.streams.remove_all(handle);
        self.events.retain(|_, event| event.context != handle);
        self.functions.retain(|_, function| function.context != handle);
        self.modules.retain(|_, module| module.context != handle);
        self.contexts.remove(&handle);
    }
}
