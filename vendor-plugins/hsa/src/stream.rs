//! Streams, which HSA lacks: copies and kernels that run in order, tied together by signals.
//!
//! Each operation has a signal, and starts when that of the one before is zero. But the GPU is only
//! ever made to wait for a copy. Its copy engines and AQL queues are shared and work in order, so
//! waiting there for a kernel would hold up other threads, which that kernel may be waiting for.
//! What follows a kernel therefore waits on the host.
//!
//! Copy engines reach only memory that the driver knows. Small pieces of the program's memory
//! pass through a staging buffer, and large ones are page-locked for the time of the copy.

use std::sync::Arc;

use simrun_gpu::{GpuContext, GpuStream, Grid, LaunchEnvironment, Pin, Staging, WordFill};
use simrun_plugin_api::{Convention, DeviceAddr, Error, ErrorKind, HostAddr, Result, Route};
use zerocopy::IntoBytes;

use crate::calls::End;
use crate::context::Context;
use crate::kernel::{Dispatch, Kernel};
use crate::machine::{Gpu, Machine};
use crate::owned::{AqlQueue, Completion, barrier_packet, dispatch_packet};
use crate::raw::*;

/// A stream with this many operations in flight waits for them, so that it holds few signals.
const MAX_IN_FLIGHT: usize = 64;
/// The largest piece that is staged at once. For a longer copy, page-locking pays.
const STAGED_PIECE: usize = 1 << 20;
/// Staging so few bytes is cheaper than asking the driver whether it knows their memory.
const ALWAYS_STAGED: usize = 16 << 10;
const STAGING_BYTES: usize = 2 * STAGED_PIECE;

/// Copy engines and the host see none of the GPU's caches, so each kernel is fenced for the whole
/// system. The barrier bit is clear, so that kernels that share a queue overlap.
const DISPATCH_HEADER: u32 = HSA_PACKET_TYPE_KERNEL_DISPATCH
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;

/// Enough for the arguments of most kernels, so that a stream seldom needs a second buffer.
const LEAST_KERNARG_BYTES: usize = 1024;

/// The work on one of the runtime's queues, and what that work holds.
#[derive(Default)]
pub struct Stream {
    /// The latest operation, which keeps those before it.
    last: Option<Arc<Completion>>,
    in_flight: usize,
    /// Whether any operation in flight is a copy to the host.
    is_downloading: bool,
    /// Where the latest operation runs, if it is a kernel.
    aql_queue: Option<Arc<AqlQueue>>,
    /// The block with that kernel's launch environment and reduction buffer.
    launch_environment: Option<DeviceAddr>,
    /// The page-locked host memory that the copies use.
    pins: Vec<Pin>,
    staging: Staging<STAGING_BYTES>,
    /// The buffer for a kernel's arguments and its size, kept from launch to launch.
    kernargs: (DeviceAddr, usize),
}

impl GpuStream for Stream {
    type Context = Context;

    fn new(_: &Context) -> Result<Self> {
        Ok(Self::default())
    }

    unsafe fn copy(&mut self, context: &Context, route: Route, len: usize) -> Result<()> {
        match route {
            Route::ToDevice { from, to } => match self.prepare_direct_copy(context, from, len)? {
                Some(from) => {
                    self.start_copy(context, [on_host(context, from), on_gpu(context, to)], len)
                }
                // SAFETY: the caller's promise.
                None => self
                    .write(context, to, unsafe { std::slice::from_raw_parts(from.as_ptr(), len) }),
            },
            Route::FromDevice { from, to } => match self.prepare_direct_copy(context, to, len)? {
                Some(to) => {
                    self.start_copy(context, [on_gpu(context, from), on_host(context, to)], len)?;
                    self.is_downloading = true;
                    Ok(())
                }
                None => self.download(context, from, to, len),
            },
            Route::OnDevice { from, to } => {
                self.order_next(context, false)?;
                self.start_copy(context, [on_gpu(context, from), on_gpu(context, to)], len)
            }
            Route::ToPeer { from, to, peer } => {
                let peer = context.machine.gpus.get(peer as usize).ok_or(Error::unsupported())?;
                // If the peer is lost, the runtime copies through the host and blames the peer.
                peer.health.check().map_err(|_| Error::unsupported())?;
                allow_peer_access(context.machine, (context.gpu, from), peer)?;
                allow_peer_access(context.machine, (peer, to), context.gpu)?;
                self.order_next(context, false)?;
                let to = End { agent: peer.agent, address: to };
                self.start_copy(context, [on_gpu(context, from), to], len)
            }
        }
    }

    fn write(&mut self, context: &Context, to: DeviceAddr, bytes: &[u8]) -> Result<()> {
        for (index, piece) in bytes.chunks(STAGED_PIECE).enumerate() {
            self.order_next(context, false)?;
            let staged = self.stage(context, piece.len())?;
            // SAFETY: that part of the staging buffer is ours alone.
            unsafe { staged.as_ptr::<u8>().copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            let ends = [
                on_host(context, DeviceAddr(staged.0)),
                on_gpu(context, to + index * STAGED_PIECE),
            ];
            self.start_copy(context, ends, piece.len())?;
        }
        Ok(())
    }

    /// The driver fills only aligned words, and does so at once. The ends around them are copied.
    fn fill(&mut self, context: &Context, fill: WordFill) -> Result<()> {
        let (at, words) = fill.words;
        if words > 0 {
            self.finish(context)?;
            let filled = context.machine.hsa.fill(at, u32::from_ne_bytes(fill.pattern), words);
            filled.map_err(|error| match error.kind {
                // Under unified memory this may be the program's own memory. The driver cannot fill
                // that, but the runtime can do so with copies.
                ErrorKind::InvalidArgument if context.gpu.isas.retries_faults() => {
                    Error::unsupported()
                }
                _ => error,
            })?;
        }
        fill.ends
            .into_iter()
            .try_for_each(|(at, len)| self.write(context, at, &fill.pattern[..len]))
    }

    fn record_event(&mut self, context: &Context) -> Result<Option<Arc<Completion>>> {
        // Staged data reaches the program's memory only when its stream finishes.
        if self.is_downloading {
            self.finish(context)?;
        }
        Ok(self.last.clone())
    }

    /// If the device is lost, this stops the work instead of waiting for it.
    fn finish(&mut self, context: &Context) -> Result<()> {
        let (last, had_kernel) = (self.last.take(), self.aql_queue.is_some());
        let waited = last.as_ref().map_or(Ok(()), |last| last.wait());
        let mut outcome = waited.and_then(|()| context.gpu.health.check());
        if let Err(error) = outcome {
            context.aql_queues.halt();
            last.inspect(|last| last.wait_for_copies(had_kernel));
            let kind = if had_kernel { ErrorKind::KernelFault } else { error.kind };
            outcome = Err(Error { kind, ..error });
            self.staging.clear();
        }
        // SAFETY: the work has finished, and the callers of `copy` keep their memory until now.
        unsafe { self.staging.complete() };
        (self.in_flight, self.is_downloading, self.aql_queue) = (0, false, None);
        if let Some(environment) = self.launch_environment.take() {
            outcome = outcome.and(context.device_memory.free(environment));
        }
        for pin in self.pins.drain(..) {
            outcome = outcome.and(context.pinned().release(context, pin));
        }
        outcome
    }
}

/// Ordering operations.
impl Stream {
    /// Makes sure that the next operation can follow the work in flight. The GPU can wait for a copy
    /// itself, but the host must wait for a kernel, and for data on its way to the program.
    fn order_next(&mut self, context: &Context, next_is_staged_download: bool) -> Result<()> {
        let host_data_pending = self.is_downloading && !next_is_staged_download;
        if self.aql_queue.is_some() || host_data_pending || self.in_flight >= MAX_IN_FLIGHT {
            self.finish(context)?;
        }
        Ok(())
    }

    /// Starts an operation. `start` is given the signal to wait for and the one to decrement.
    fn submit(
        &mut self,
        context: &Context,
        start: impl FnOnce(&Completion) -> Result<()>,
    ) -> Result<()> {
        let completion = context.signals.completion_after(self.last.clone())?;
        start(&completion)?;
        self.last = Some(Arc::new(completion));
        self.in_flight += 1;
        Ok(())
    }
}

/// Copies.
impl Stream {
    fn download(
        &mut self,
        context: &Context,
        from: DeviceAddr,
        to: HostAddr,
        len: usize,
    ) -> Result<()> {
        for offset in (0..len).step_by(STAGED_PIECE) {
            let piece = (len - offset).min(STAGED_PIECE);
            self.order_next(context, true)?;
            let staged = self.stage(context, piece)?;
            self.start_copy(
                context,
                [on_gpu(context, from + offset), on_host(context, DeviceAddr(staged.0))],
                piece,
            )?;
            self.staging.add_download(staged, to + offset, piece);
            self.is_downloading = true;
        }
        Ok(())
    }

    /// Gets ready for a copy that uses host memory in place, and returns where the GPU finds that
    /// memory. Returns `None` if the copy must be staged instead.
    fn prepare_direct_copy(
        &mut self,
        context: &Context,
        at: HostAddr,
        len: usize,
    ) -> Result<Option<DeviceAddr>> {
        if context.host_memory.contains(DeviceAddr(at.0), len)
            || len > ALWAYS_STAGED && context.is_host_allocation(at, len)?
        {
            return self.order_next(context, false).map(|()| Some(DeviceAddr(at.0)));
        }
        // Some memory cannot be locked: constants, mapped files, what is over the user's limit.
        let pin = match len > STAGED_PIECE {
            true => context.pinned().acquire(context, at, len).ok(),
            false => context.pinned().share(at, len),
        };
        let Some(pin) = pin else { return Ok(None) };
        let address = self.order_next(context, false).map(|()| Some(pin.address));
        // The pin is added last, since finishing the earlier work releases the stream's pins.
        self.pins.push(pin);
        address
    }

    /// Takes a part of the staging buffer, and waits for the copies that use it if it is full.
    fn stage(&mut self, context: &Context, len: usize) -> Result<HostAddr> {
        if !self.staging.has_room(len) {
            self.finish(context)?;
        }
        self.staging.reserve(&context.host_memory, len)
    }

    fn start_copy(&mut self, context: &Context, ends: [End; 2], len: usize) -> Result<()> {
        // SAFETY: the stream or its caller keeps both ends, and the completion both signals.
        self.submit(context, |done| unsafe {
            context.machine.hsa.copy(ends, len, done.dependency(), done.signal)
        })
    }
}

/// Launches.
impl Stream {
    /// Queues a kernel.
    pub fn launch(
        &mut self,
        context: &Context,
        kernel: &Kernel,
        arguments: &[u64],
        convention: Convention,
        grid: &Grid,
    ) -> Result<()> {
        let mut packet = kernel.packet(context, grid)?;
        self.order_next(context, false)?;
        let environment = match grid.launch_environment(&kernel.environment, convention) {
            Some(environment) => self.upload_environment(context, &environment)?,
            None => LaunchEnvironment::NONE,
        };
        let kernargs = self.kernargs(context, kernel.kernarg_bytes)?;
        let queue = context.aql_queues.least_busy()?;
        let dispatch = Dispatch { grid, queue: queue.address(), apertures: queue.apertures() };
        // SAFETY: the buffer is the stream's, which has no kernel in flight.
        let buffer =
            unsafe { std::slice::from_raw_parts_mut(kernargs.as_ptr(), kernel.kernarg_bytes) };
        kernel.layout.write(buffer, environment, arguments, convention, &dispatch)?;
        (packet.header, packet.kernarg_address) = (DISPATCH_HEADER as u16, kernargs.as_ptr());
        self.submit(context, |done| {
            packet.completion_signal = done.signal;
            // SAFETY: the stream keeps the buffers and signals, and the runtime the module.
            unsafe {
                match done.dependency() {
                    Some(copy) => {
                        queue.push(&[barrier_packet(0, Some(copy), None), dispatch_packet(packet)])
                    }
                    None => queue.push(&[dispatch_packet(packet)]),
                }
            }
        })?;
        self.aql_queue = Some(queue);
        Ok(())
    }

    /// Copies a launch environment to the device, and returns the kernel's `dyn_ptr`.
    fn upload_environment(
        &mut self,
        context: &Context,
        environment: &LaunchEnvironment,
    ) -> Result<u64> {
        if self.launch_environment.is_some() {
            // An earlier launch failed after its upload. Finishing frees its block.
            self.finish(context)?;
        }
        let block = context.device_memory.allocate_bytes(environment.block_bytes())?;
        let uploaded = self.write(context, block, environment.words(block).as_bytes());
        self.launch_environment = Some(block);
        uploaded.map(|()| block.0 as u64)
    }

    fn kernargs(&mut self, context: &Context, needed: usize) -> Result<DeviceAddr> {
        let (old, size) = self.kernargs;
        if old.is_null() || size < needed {
            let size = needed.max(LEAST_KERNARG_BYTES);
            self.kernargs = (context.kernarg_memory.allocate_bytes(size)?, size);
            if !old.is_null() {
                context.kernarg_memory.free(old)?;
            }
        }
        Ok(self.kernargs.0)
    }
}

fn on_gpu(context: &Context, address: DeviceAddr) -> End {
    End { agent: context.gpu.agent, address }
}

fn on_host(context: &Context, address: DeviceAddr) -> End {
    End { agent: context.machine.cpu, address }
}

/// Lets another GPU reach the allocation around an address, or answers `Unsupported`. The plugin's own
/// allocations are open already, but those of the program's HIP code may not be.
fn allow_peer_access(
    machine: &Machine,
    (owner, address): (&Gpu, DeviceAddr),
    peer: &Gpu,
) -> Result<()> {
    let (info, reaching) = machine.hsa.pointer_info(address.0)?;
    if reaching.iter().any(|agent| agent.handle == peer.agent.handle) {
        return Ok(());
    }
    // All GPUs that can have access are listed each time, since one that is left out loses it.
    let agents = machine.gpus_reaching(owner.pool)?;
    if info.type_ != HSA_EXT_POINTER_TYPE_HSA
        || info.agentOwner.handle != owner.agent.handle
        || !agents.iter().any(|agent| agent.handle == peer.agent.handle)
    {
        return Err(Error::unsupported());
    }
    // On a card whose memory is not all visible on the PCI bus, only this call fails.
    machine
        .hsa
        .allow_access(&agents, DeviceAddr::from_ptr(info.agentBaseAddress))
        .map_err(|_| Error::unsupported())
}
