//! The routines that allocate, look up and associate device memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use simrun_core::Error;
use simrun_plugin_api::{DeviceAddr, HostAddr, MemoryKind};

use crate::instance::runtime;
use crate::report::fallible;

pub(super) const SUCCESS: c_int = 0;
pub(super) const FAILURE: c_int = -1;

macro_rules! allocators {
    ($($kind:ident: $allocate:ident, $free:ident;)*) => {$(
        versioned!($allocate, $free);

        #[unsafe(no_mangle)]
        extern "C" fn $allocate(size: usize, device: c_int) -> *mut c_void {
            allocate(stringify!($allocate), MemoryKind::$kind, size, device)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $free(memory: *mut c_void, device: c_int) {
            // SAFETY: the program passes what the matching routine returned.
            unsafe { free(stringify!($free), MemoryKind::$kind, memory, device) }
        }
    )*};
}

allocators! {
    Device: omp_target_alloc, omp_target_free;
    Device: llvm_omp_target_alloc_device, llvm_omp_target_free_device;
    Host: llvm_omp_target_alloc_host, llvm_omp_target_free_host;
    Shared: llvm_omp_target_alloc_shared, llvm_omp_target_free_shared;
}

fn allocate(routine: &str, kind: MemoryKind, size: usize, device: c_int) -> *mut c_void {
    if size == 0 {
        return null_mut();
    }
    fallible(routine, null_mut(), || {
        let address = runtime().allocate(device.into(), kind, size)?;
        // SAFETY: `malloc` has no preconditions.
        Ok(address.map_or_else(|| unsafe { libc::malloc(size) }, DeviceAddr::as_ptr))
    })
}

/// # Safety
/// If `device` means the host, `memory` must be null or come from `allocate` for the host.
unsafe fn free(routine: &str, kind: MemoryKind, memory: *mut c_void, device: c_int) {
    if memory.is_null() {
        return;
    }
    fallible(routine, (), || {
        if runtime().free(device.into(), kind, DeviceAddr::from_ptr(memory))?.is_none() {
            // SAFETY: the caller's promise.
            unsafe { libc::free(memory) }
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn omp_target_is_present(host: HostAddr, device: c_int) -> c_int {
    fallible("omp_target_is_present", 0, || {
        Ok((!host.is_null() && runtime().is_present(device.into(), host)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn omp_get_mapped_ptr(host: HostAddr, device: c_int) -> DeviceAddr {
    if host.is_null() {
        return DeviceAddr::NULL;
    }
    fallible("omp_get_mapped_ptr", DeviceAddr::NULL, || {
        Ok(runtime().mapped_address(device.into(), host)?.unwrap_or_default())
    })
}

/// flang calls this for `use_device_addr`. Data that is not mapped keeps its host address.
#[unsafe(no_mangle)]
extern "C" fn __tgt_get_mapped_ptr(device: i64, host: HostAddr) -> DeviceAddr {
    let mapped = omp_get_mapped_ptr(host, device as c_int);
    if mapped.is_null() { DeviceAddr(host.0) } else { mapped }
}

#[unsafe(no_mangle)]
extern "C" fn omp_target_is_accessible(host: HostAddr, size: usize, device: c_int) -> c_int {
    fallible("omp_target_is_accessible", 0, || {
        Ok((!host.is_null() && runtime().can_reach(device.into(), host, size)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn omp_target_associate_ptr(
    host: HostAddr,
    buffer: DeviceAddr,
    size: usize,
    offset: usize,
    device: c_int,
) -> c_int {
    fallible("omp_target_associate_ptr", FAILURE, || {
        if host.is_null() || buffer.is_null() {
            return Err(Error::invalid("a pointer is null").into());
        }
        let associated = runtime().associate(device.into(), host, size, buffer + offset)?;
        Ok(associated
            .map(|()| SUCCESS)
            .ok_or_else(|| Error::invalid("the host has no second copy of its data"))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn omp_target_disassociate_ptr(host: HostAddr, device: c_int) -> c_int {
    fallible("omp_target_disassociate_ptr", FAILURE, || {
        Ok(runtime().disassociate(device.into(), host)?.map_or(FAILURE, |()| SUCCESS))
    })
}

#[unsafe(no_mangle)]
extern "C" fn llvm_omp_target_lock_mem(host: HostAddr, size: usize, device: c_int) -> DeviceAddr {
    if host.is_null() || size == 0 {
        return DeviceAddr::NULL;
    }
    fallible("llvm_omp_target_lock_mem", DeviceAddr::NULL, || {
        Ok(runtime().pin(device.into(), host, size)?.unwrap_or(DeviceAddr(host.0)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn llvm_omp_target_unlock_mem(host: HostAddr, device: c_int) {
    fallible("llvm_omp_target_unlock_mem", (), || runtime().unpin(device.into(), host).map(drop));
}

/// The host's version of a region has no dynamic shared memory.
#[unsafe(no_mangle)]
extern "C" fn llvm_omp_target_dynamic_shared_alloc() -> *mut c_void {
    null_mut()
}

versioned!(
    omp_target_is_present,
    omp_get_mapped_ptr,
    __tgt_get_mapped_ptr,
    omp_target_is_accessible,
    omp_target_associate_ptr,
    omp_target_disassociate_ptr,
    llvm_omp_target_lock_mem,
    llvm_omp_target_unlock_mem,
    llvm_omp_target_dynamic_shared_alloc
);
