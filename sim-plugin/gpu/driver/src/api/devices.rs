//! Errors, devices and contexts.

use std::ffi::c_char;

use super::{Out, write_text};
use crate::client::stop_untested;
use crate::cuda::status::*;
use crate::cuda::{status_meaning, status_name};
use crate::driver::Handle;

/// CUDA 12.4, as `cuDriverGetVersion` writes it.
const VERSION: u32 = 12040;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(status: u32, out: Out<*const c_char>) -> u32 {
    let name = status_name(status).ok_or(INVALID_VALUE);
    name.and_then(|name| out.set(name.as_ptr())).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(status: u32, out: Out<*const c_char>) -> u32 {
    let name = status_name(status).ok_or(INVALID_VALUE);
    name.and_then(|_| out.set(status_meaning(status).as_ptr())).err().unwrap_or(0)
}

/// Exports the functions through which the CUDA runtime library reaches the driver's private tables.
macro_rules! out_of_scope {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            stop_untested(concat!(
                "the program calls ", stringify!($name), ", as the CUDA runtime library does. That \
                 library needs NVIDIA's undocumented tables, so it is out of the virtual GPU's \
                 scope, and so are cuBLAS and programs from nvcc or nvc++"
            ))
        }
    )*};
}

out_of_scope!(cuGetExportTable, cuGetProcAddress, cuGetProcAddress_v2);

api! {
    fn cuInit(driver, flags: u32) {
        driver.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        driver.initialise()?
    }

    fn cuDriverGetVersion(_, out: Out<u32>) {
        out.set(VERSION)?
    }

    fn cuDeviceGetCount(driver, out: Out<u32>) {
        out.set(driver.gpus.len() as u32)?
    }

    fn cuDeviceGet(driver, out: Out<u32>, ordinal: u32) {
        out.set(driver.model(ordinal).map(|_| ordinal)?)?
    }

    fn cuDeviceGetName(driver, out: *mut u8, len: u32, device: u32) {
        driver.model(device)?;
        // SAFETY: the caller gives a buffer of this length.
        unsafe { write_text(out, len as usize, "Simrun virtual GPU") }
    }

    fn cuDeviceGetUuid_v2(driver, out: Out<[u8; 16]>, device: u32) {
        driver.model(device)?;
        out.set((u128::from_be_bytes(*b"simrun\0\0\0\0\0\0\0\0\0\0") | u128::from(device)).to_be_bytes())?
    }

    fn cuDeviceTotalMem_v2(driver, out: Out<usize>, device: u32) {
        out.set(driver.model(device)?.memory)?
    }

    fn cuDeviceGetAttribute(driver, out: Out<u32>, which: u32, device: u32) {
        let value = driver.model(device)?.attribute(which);
        let breach = || format!("attribute {which} is not modelled");
        out.set(value.ok_or_else(|| driver.refuse(INVALID_VALUE, &breach()))?)?
    }

    fn cuDeviceCanAccessPeer(driver, out: Out<u32>, device: u32, peer: u32) {
        out.set(driver.can_access_peer(device, peer)?.into())?
    }

    fn cuDevicePrimaryCtxRetain(driver, out: Out<Handle>, device: u32) {
        match driver.primary_context(device) {
            Some((context, retained)) => out.set(context).map(|()| *retained += 1)?,
            None => out.set(driver.create_context(device, Some(1))?)?,
        }
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: u32) {
        match driver.primary_context(device) {
            Some((context, 1)) => driver.destroy_context(context),
            Some((_, retained)) => *retained -= 1,
            None => return Err(driver.refuse(INVALID_CONTEXT, "the context is not retained")),
        }
    }

    fn cuDevicePrimaryCtxGetState(driver, device: u32, flags: Out<u32>, is_active: Out<u32>) {
        driver.model(device)?;
        flags.set(0).and(is_active.set(driver.primary_context(device).is_some().into()))?
    }

    /// The flags only say how a thread waits.
    fn cuDevicePrimaryCtxSetFlags_v2(driver, device: u32, _flags: u32) {
        driver.model(device)?
    }

    fn cuCtxCreate_v2(driver, out: Out<Handle>, _flags: u32, device: u32) {
        let context = driver.create_context(device, None)?;
        driver.push_context(context).and(out.set(context))?
    }

    fn cuCtxDestroy_v2(driver, context: Handle) {
        let is_primary = driver.context(context)?.retained.is_some();
        driver.require(!is_primary, INVALID_CONTEXT, "a primary context must be released instead")?;
        if driver.current_if_any() == Some(context) {
            driver.pop_context();
        }
        // libgomp ends so. A kernel that nobody has waited for still runs, and may have a finding.
        driver.streams.cancel_downloads(context);
        _ = driver.finish_context(context);
        driver.destroy_context(context)
    }

    fn cuCtxPushCurrent_v2(driver, context: Handle) {
        driver.push_context(context)?
    }

    fn cuCtxPopCurrent_v2(driver, out: Out<Handle>) {
        let popped = driver.pop_context();
        out.offer(popped.ok_or_else(|| driver.refuse(INVALID_CONTEXT, "no context is current"))?)
    }

    fn cuCtxSetCurrent(driver, context: Handle) {
        let new = (context != 0).then(|| driver.context(context).map(|_| context)).transpose()?;
        driver.pop_context();
        new.map_or(Ok(()), |context| driver.push_context(context))?
    }

    fn cuCtxGetCurrent(driver, out: Out<Handle>) {
        out.set(driver.current_if_any().unwrap_or(0))?
    }

    /// libgomp asks this to learn whether there is a context, so having none breaks no rule.
    fn cuCtxGetDevice(driver, out: Out<u32>) {
        let context = driver.current_if_any().ok_or(INVALID_CONTEXT)?;
        out.set(driver.context(context)?.gpu as u32)?
    }

    fn cuCtxSynchronize(driver) {
        let context = driver.current()?;
        driver.finish_context(context)?
    }

    fn cuCtxGetLimit(driver, out: Out<usize>, which: u32) {
        out.set(driver.limit(which, None)?)?
    }

    fn cuCtxSetLimit(driver, which: u32, value: usize) {
        driver.limit(which, Some(value))?
    }

    fn cuCtxEnablePeerAccess(driver, peer: Handle, flags: u32) {
        driver.require(flags == 0, INVALID_VALUE, "the flags must be zero")?;
        driver.enable_peer_access(peer)?
    }
}
