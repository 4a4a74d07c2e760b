//! Allocation, page-locking, copies and fills.

use simrun_gpu_engine::{Extent, Place};
use simrun_plugin_api::{Allocation, MemoryKind};

use super::Out;
use crate::cuda::status::*;
use crate::cuda::{Outcome, flag};
use crate::driver::{Driver, Handle, MEMORY, State};
use crate::memory::End;

/// What `cuMemFree` takes.
const DEVICE_OR_MANAGED: &[Option<MemoryKind>] =
    &[Some(MemoryKind::Device), Some(MemoryKind::Shared)];

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rows {
    origin: [usize; 2],
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2D {
    from: Rows,
    to: Rows,
    width: usize,
    height: usize,
}

/// Checks one end of a copy in a context.
type Side = fn(&mut State, Handle, usize, usize) -> Outcome<End>;
const HOST: Side = State::host_end;
const DEVICE: Side = State::device_end;
const EITHER: Side = State::either_end;

/// NVIDIA's driver aligns each allocation to at least this.
fn request(kind: MemoryKind, size: usize) -> Allocation {
    Allocation { align: 256, ..Allocation::new(kind, size) }
}

/// Queues a copy on a stream. With no stream, it copies on the default one and waits.
///
/// # Safety
/// As for [`Driver::copy`].
unsafe fn copy(
    driver: &mut Driver,
    to: (Side, usize),
    from: (Side, usize),
    len: usize,
    stream: Option<Handle>,
) -> Outcome {
    let (context, own) = driver.stream(stream.unwrap_or(0))?;
    if len == 0 {
        return Ok(());
    }
    let ends = [from.0(driver, context, from.1, len)?, to.0(driver, context, to.1, len)?];
    // SAFETY: the caller's promise.
    unsafe { driver.copy(own, ends, len, stream.is_none()) }
}

api! {
    fn cuMemGetInfo_v2(driver, free: Out<usize>, total: Out<usize>) {
        let gpu = driver.current_context()?.gpu;
        free.offer(driver.gpus[gpu].memory - driver.used_memory(gpu));
        total.offer(driver.gpus[gpu].memory)
    }

    fn cuMemAlloc_v2(driver, out: Out<usize>, len: usize) {
        let allocate = |is_block| driver.allocate_as(request(MemoryKind::Device, len), is_block);
        out.set(crate::libgomp::allocate_block(len, allocate)?)?
    }

    fn cuMemAllocAsync(driver, out: Out<usize>, len: usize, stream: Handle) {
        driver.stream(stream)?;
        out.set(driver.allocate(request(MemoryKind::Device, len))?)?
    }

    fn cuMemAllocManaged(driver, out: Out<usize>, len: usize, flags: u32) {
        driver.require(flags == flag::MEM_ATTACH_GLOBAL, INVALID_VALUE, "other streams could not reach the memory")?;
        out.set(driver.allocate(request(MemoryKind::Shared, len))?)?
    }

    fn cuMemAllocHost_v2(driver, out: Out<usize>, len: usize) {
        out.set(driver.allocate(request(MemoryKind::Host, len))?)?
    }

    fn cuMemHostAlloc(driver, out: Out<usize>, len: usize, flags: u32) {
        let for_all = flag::MEMHOSTALLOC_PORTABLE | flag::MEMHOSTALLOC_DEVICEMAP;
        driver.require(flags == for_all, INVALID_VALUE, "only portable, mapped memory is modelled")?;
        out.set(driver.allocate(request(MemoryKind::Host, len))?)?
    }

    fn cuMemFree_v2(driver, at: usize) {
        driver.release(at, DEVICE_OR_MANAGED, INVALID_VALUE)?
    }

    fn cuMemFreeAsync(driver, at: usize, stream: Handle) {
        let (_, stream) = driver.stream(stream)?;
        driver.finish_stream(stream)?;
        driver.release(at, DEVICE_OR_MANAGED, INVALID_VALUE)?
    }

    fn cuMemFreeHost(driver, at: usize) {
        driver.release(at, &[Some(MemoryKind::Host)], INVALID_VALUE)?
    }

    fn cuMemGetAddressRange_v2(driver, start: Out<usize>, size: Out<usize>, at: usize) {
        let range = driver.address_range(at)?;
        start.offer(range.start);
        size.offer(range.len())
    }

    fn cuMemHostRegister_v2(driver, at: usize, len: usize, flags: u32) {
        let for_all = flag::MEMHOSTREGISTER_PORTABLE | flag::MEMHOSTREGISTER_DEVICEMAP;
        let read_only = flags & flag::MEMHOSTREGISTER_READ_ONLY;
        driver.require(flags - read_only == for_all, INVALID_VALUE, "only portable, mapped memory is modelled")?;
        // SAFETY: the caller keeps the memory until it unregisters it.
        unsafe { driver.register(at, len, read_only != 0) }?
    }

    fn cuMemHostUnregister(driver, at: usize) {
        driver.release(at, &[None], HOST_MEMORY_NOT_REGISTERED)?
    }

    fn cuMemHostGetDevicePointer_v2(driver, out: Out<usize>, at: usize, flags: u32) {
        driver.current()?;
        driver.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        let Place::Live(Extent { gpu: None, .. }) = MEMORY.locate(at) else { return Err(INVALID_VALUE) };
        out.set(at)?
    }

    fn cuMemcpy(driver, to: usize, from: usize, len: usize) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (EITHER, to), (EITHER, from), len, None) }?
    }

    fn cuMemcpyHtoD_v2(driver, to: usize, from: usize, len: usize) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (DEVICE, to), (HOST, from), len, None) }?
    }

    fn cuMemcpyDtoH_v2(driver, to: usize, from: usize, len: usize) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (HOST, to), (DEVICE, from), len, None) }?
    }

    fn cuMemcpyHtoDAsync_v2(driver, to: usize, from: usize, len: usize, stream: Handle) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (DEVICE, to), (HOST, from), len, Some(stream)) }?
    }

    fn cuMemcpyDtoHAsync_v2(driver, to: usize, from: usize, len: usize, stream: Handle) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (HOST, to), (DEVICE, from), len, Some(stream)) }?
    }

    fn cuMemcpyDtoDAsync_v2(driver, to: usize, from: usize, len: usize, stream: Handle) {
        // SAFETY: the caller answers for its own memory.
        unsafe { copy(driver, (DEVICE, to), (DEVICE, from), len, Some(stream)) }?
    }

    fn cuMemcpyPeerAsync(driver, to: usize, there: Handle, from: usize, here: Handle, len: usize, stream: Handle) {
        let (_, stream) = driver.stream(stream)?;
        let ends = [driver.device_end(here, from, len)?, driver.device_end(there, to, len)?];
        // SAFETY: the caller answers for its own memory.
        unsafe { driver.copy(stream, ends, len, false) }?
    }

    fn cuMemcpy2DAsync_v2(driver, shape: Option<&Copy2D>, stream: Handle) {
        let Copy2D { from, to, width, height } = shape.ok_or(INVALID_VALUE)?;
        let is_sound = |end: &Rows| {
            end.origin == [0, 0] && end.array == 0 && (*width..=i32::MAX as usize).contains(&end.pitch)
        };
        driver.require(is_sound(from) && is_sound(to), INVALID_VALUE, "a pitch or an origin is wrong")?;
        // On the device alone, NVIDIA's driver may refuse any pitch that it did not choose itself.
        let (source, target) = match (from.memory_type, to.memory_type) {
            (flag::MEMORYTYPE_HOST, flag::MEMORYTYPE_DEVICE) => ((HOST, from.host), (DEVICE, to.device)),
            (flag::MEMORYTYPE_DEVICE, flag::MEMORYTYPE_HOST) => ((DEVICE, from.device), (HOST, to.host)),
            _ => return Err(driver.refuse(INVALID_VALUE, "one end must be on the host")),
        };
        for row in 0..*height {
            let at = |(side, start): (Side, usize), pitch: usize| (side, start.wrapping_add(row * pitch));
            // SAFETY: the caller answers for its own memory.
            unsafe { copy(driver, at(target, to.pitch), at(source, from.pitch), *width, Some(stream)) }?;
        }
    }

    fn cuMemsetD8Async(driver, at: usize, byte: u8, count: usize, stream: Handle) {
        driver.fill(stream, at, &[byte], count)?
    }

    fn cuMemsetD32Async(driver, at: usize, word: u32, count: usize, stream: Handle) {
        driver.fill(stream, at, &word.to_le_bytes(), count)?
    }
}
