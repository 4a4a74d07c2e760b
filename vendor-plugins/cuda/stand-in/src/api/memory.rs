//! Allocation, page-locking, copies and fills.

use std::sync::MutexGuard;

use crate::state::{Kind, State, Work, bytes, finish};
use crate::status::*;

const PORTABLE_AND_MAPPED: u32 = 3;
const HOST: u32 = 1;
const DEVICE: u32 = 2;

#[repr(C)]
struct End {
    origin: [usize; 2],
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2D {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

fn upload(state: &mut State, stream: usize, from: usize, to: usize, len: usize) -> Outcome {
    let gpu = state.stream_gpu(stream)?;
    state.device_range(gpu, to, len)?;
    let work = match state.is_locked(from, len)? {
        true => Work::Copy { from, to, len },
        // SAFETY: the caller gives a valid source.
        false => Work::Write { to, data: unsafe { bytes(from, len) }.to_vec() },
    };
    state.enqueue(stream, work);
    Ok(())
}

fn download(
    mut state: MutexGuard<State>,
    stream: usize,
    from: usize,
    to: usize,
    len: usize,
) -> Outcome {
    let gpu = state.stream_gpu(stream)?;
    state.device_range(gpu, from, len)?;
    if state.is_locked(to, len)? {
        state.enqueue(stream, Work::Copy { from, to, len });
        return Ok(());
    }
    // A copy to pageable memory has finished when its call returns.
    drop(state);
    finish(stream)?;
    // SAFETY: the source was checked, and the caller gives a valid destination.
    unsafe { bytes(to, len).copy_from_slice(bytes(from, len)) };
    Ok(())
}

fn fill(state: &mut State, stream: usize, at: usize, pattern: &[u8], count: usize) -> Outcome {
    let (gpu, len) = (state.stream_gpu(stream)?, count * pattern.len());
    state.require(at.is_multiple_of(pattern.len()), INVALID_VALUE, "the address is not aligned")?;
    state.device_range(gpu, at, len)?;
    state.enqueue(stream, Work::Fill { at, pattern: pattern.to_vec(), len });
    Ok(())
}

api! {
    fn cuMemAlloc_v2(state, out: &mut usize, len: usize) {
        let gpu = state.current()?;
        *out = state.allocate(gpu, Kind::Device, len)?;
    }

    fn cuMemAllocManaged(state, out: &mut usize, len: usize, flags: u32) {
        let gpu = state.current()?;
        state.require(flags == 1, INVALID_VALUE, "other streams could not reach the memory")?;
        *out = state.allocate(gpu, Kind::Managed, len)?;
    }

    fn cuMemHostAlloc(state, out: &mut usize, len: usize, flags: u32) {
        let gpu = state.current()?;
        state.require(flags == PORTABLE_AND_MAPPED, INVALID_VALUE, "not every GPU could reach it")?;
        *out = state.allocate(gpu, Kind::HostAllocated, len)?;
    }

    fn cuMemFree_v2(state, at: usize) {
        state.release(at, &[Kind::Device, Kind::Managed], INVALID_VALUE)?
    }

    fn cuMemFreeHost(state, at: usize) {
        state.release(at, &[Kind::HostAllocated], INVALID_VALUE)?
    }

    fn cuMemHostRegister_v2(state, at: usize, len: usize, flags: u32) {
        state.require(flags == PORTABLE_AND_MAPPED, INVALID_VALUE, "not every GPU could reach it")?;
        state.register(at, len)?
    }

    fn cuMemHostUnregister(state, at: usize) {
        state.release(at, &[Kind::Registered], HOST_MEMORY_NOT_REGISTERED)?
    }

    fn cuMemHostGetDevicePointer_v2(state, out: &mut usize, at: usize, flags: u32) {
        state.current()?;
        state.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        *out = state.region(at, 1).map(|_| at).ok_or(INVALID_VALUE)?;
    }

    fn cuMemcpyHtoDAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        upload(&mut state, stream, from, to, len)?
    }

    fn cuMemcpyDtoHAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        download(state, stream, from, to, len)?
    }

    fn cuMemcpyDtoDAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        let gpu = state.stream_gpu(stream)?;
        state.device_range(gpu, from, len).and(state.device_range(gpu, to, len))?;
        state.enqueue(stream, Work::Copy { from, to, len });
    }

    fn cuMemcpyPeerAsync(
        state, to: usize, there: usize, from: usize, here: usize, len: usize, stream: usize
    ) {
        state.stream_gpu(stream)?;
        let (here, there) = (state.context_gpu(here)?, state.context_gpu(there)?);
        state.device_range(here, from, len).and(state.device_range(there, to, len))?;
        state.enqueue(stream, Work::Copy { from, to, len });
    }

    fn cuMemcpy2DAsync_v2(state, copy: &Copy2D, stream: usize) {
        let Copy2D { from, to, width, height } = copy;
        let sound = [from, to].map(|end| {
            end.origin == [0, 0] && end.array == 0 && (*width..=i32::MAX as usize).contains(&end.pitch)
        });
        state.require(sound == [true; 2], INVALID_VALUE, "a pitch or an origin is wrong")?;
        // On the device alone, the driver may refuse any pitch that it did not choose itself.
        let types = (from.memory_type, to.memory_type);
        let has_host_end = types == (HOST, DEVICE) || types == (DEVICE, HOST);
        state.require(has_host_end, INVALID_VALUE, "one end must be on the host")?;
        drop(state);
        for row in 0..*height {
            let (source, target, mut state) = (row * from.pitch, row * to.pitch, crate::state::state());
            if from.memory_type == HOST {
                upload(&mut state, stream, from.host + source, to.device + target, *width)?;
            } else {
                download(state, stream, from.device + source, to.host + target, *width)?;
            }
        }
    }

    fn cuMemsetD8Async(state, at: usize, byte: u8, count: usize, stream: usize) {
        fill(&mut state, stream, at, &[byte], count)?
    }

    fn cuMemsetD32Async(state, at: usize, word: u32, count: usize, stream: usize) {
        fill(&mut state, stream, at, &word.to_le_bytes(), count)?
    }
}
