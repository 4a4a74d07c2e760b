//! Devices and contexts. A context's handle is its GPU's index plus `FIRST_CONTEXT`.

use std::ffi::c_char;

use crate::state::{GpuModel, State, bytes};
use crate::status::{self, *};

const FIRST_CONTEXT: usize = 0xC000_0000;

impl State {
    fn model(&mut self, device: u32) -> Outcome<GpuModel> {
        let model = self.gpus.get(device as usize).copied();
        self.require(model.is_some(), INVALID_DEVICE, "there is no such device")?;
        model.ok_or(INVALID_DEVICE)
    }

    pub(crate) fn context_gpu(&mut self, context: usize) -> Outcome<usize> {
        let gpu = context.wrapping_sub(FIRST_CONTEXT);
        let retained = self.retained.get(&gpu) > Some(&0);
        self.require(retained, INVALID_CONTEXT, "the context is not retained").map(|()| gpu)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: u32, out: &mut *const c_char) -> u32 {
    status::name(status).map(|name| *out = name.as_ptr()).map_or(INVALID_VALUE, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: u32, out: &mut *const c_char) -> u32 {
    status::name(status).map(|_| *out = c"from the stand-in".as_ptr()).map_or(INVALID_VALUE, |()| 0)
}

/// Like the real driver, the stand-in is gone before any exit handler older than `cuInit` runs.
extern "C" fn shut_down() {
    let mut state = crate::state::state();
    state.shut_down = true;
    if let Some(path) = std::env::var_os("CUDA_STAND_IN_REPORT") {
        let report = format!("{:?}\n{:?}\n{:?}", state.violations, state.limits, state.calls);
        let launches = state.launches.iter().map(|launch| format!("\n{launch:?}"));
        std::fs::write(path, report + &launches.collect::<String>()).expect("it can be written");
    }
}

api! {
    fn cuInit(state, flags: u32) {
        state.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        if state.gpus.is_empty() {
            return Err(NO_DEVICE);
        }
        state.initialised = true;
        // SAFETY: the library stays loaded.
        unsafe { libc::atexit(shut_down) };
    }

    fn cuDriverGetVersion(state, out: &mut u32) {
        *out = 12040;
    }

    fn cuDeviceGetCount(state, out: &mut u32) {
        *out = state.gpus.len() as u32;
    }

    fn cuDeviceGet(state, out: &mut u32, ordinal: u32) {
        *out = state.model(ordinal).map(|_| ordinal)?;
    }

    fn cuDeviceGetName(state, out: usize, len: u32, device: u32) {
        state.model(device)?;
        let name = format!("Stand-in GPU {device}\0");
        // SAFETY: the caller gives a buffer of this length.
        let buffer = unsafe { bytes(out, len as usize) };
        buffer.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
    }

    fn cuDeviceGetUuid_v2(state, out: &mut [u8; 16], device: u32) {
        state.model(device)?;
        *out = std::array::from_fn(|index| (index + 16 * device as usize) as u8);
    }

    fn cuDeviceTotalMem_v2(state, out: &mut usize, device: u32) {
        *out = state.model(device)?.memory;
    }

    fn cuDeviceGetAttribute(state, out: &mut u32, which: u32, device: u32) {
        let model = state.model(device)?;
        // An H100's: largest grid, warp, largest pitch, multiprocessors and the threads of each.
        *out = match which {
            5 | 11 => i32::MAX as u32,
            10 => 32,
            16 => 132,
            39 => 2048,
            75 => model.sm / 10,
            76 => model.sm % 10,
            88 => model.unified.into(),
            _ => return state.require(false, INVALID_VALUE, "the attribute is not modelled"),
        };
    }

    fn cuDeviceCanAccessPeer(state, out: &mut u32, device: u32, peer: u32) {
        *out = u32::from(device != peer && state.model(device)?.sm == state.model(peer)?.sm);
    }

    fn cuDevicePrimaryCtxRetain(state, out: &mut usize, device: u32) {
        state.model(device)?;
        *state.retained.entry(device as usize).or_default() += 1;
        *out = FIRST_CONTEXT + device as usize;
    }

    fn cuDevicePrimaryCtxRelease_v2(state, device: u32) {
        let gpu = state.context_gpu(FIRST_CONTEXT + device as usize)?;
        state.retained.entry(gpu).and_modify(|count| *count -= 1);
    }

    fn cuCtxPushCurrent_v2(state, context: usize) {
        let gpu = state.context_gpu(context)?;
        state.stack().push(gpu);
    }

    fn cuCtxPopCurrent_v2(state, out: &mut usize) {
        *out = FIRST_CONTEXT + state.current_even_if_lost()?;
        state.stack().pop();
    }

    fn cuCtxSetLimit(state, which: u32, value: usize) {
        state.current()?;
        state.limits.insert(which, value);
    }

    fn cuCtxEnablePeerAccess(state, peer: usize, flags: u32) {
        let (gpu, peer) = (state.current()?, state.context_gpu(peer)?);
        let possible = flags == 0 && gpu != peer && state.gpus[gpu].sm == state.gpus[peer].sm;
        state.require(possible, INVALID_DEVICE, "these GPUs cannot reach each other")?;
        if state.peers.contains(&(gpu, peer)) {
            return Err(PEER_ACCESS_ALREADY_ENABLED);
        }
        state.peers.push((gpu, peer));
    }
}
