//! The routines that count, name and describe devices.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Mutex;

use simrun_sys::print;

use crate::instance::runtime;
use crate::log;
use crate::report::{fallible, guarded};

/// `omp_invalid_device` in LLVM's `omp.h`.
const INVALID_DEVICE: c_int = -2;
const HOST_UID: &str = "host";

/// libomp asks this for its own `omp_get_num_devices` and `omp_get_initial_device`.
#[unsafe(no_mangle)]
extern "C" fn __tgt_get_num_devices() -> c_int {
    guarded(|| runtime().device_count() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn omp_get_num_devices() -> c_int {
    __tgt_get_num_devices()
}

#[unsafe(no_mangle)]
extern "C" fn omp_get_initial_device() -> c_int {
    __tgt_get_num_devices()
}

#[unsafe(no_mangle)]
extern "C" fn omp_get_device_num() -> c_int {
    __tgt_get_num_devices()
}

/// Each device's identifier by number, and then the host's.
fn uids() -> Vec<String> {
    runtime().device_infos().into_iter().map(|info| info.uid).chain([HOST_UID.into()]).collect()
}

#[unsafe(no_mangle)]
extern "C" fn omp_get_uid_from_device(device: c_int) -> *const c_char {
    // The program may keep the pointer for as long as it runs.
    static GIVEN: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    guarded(|| {
        let mut uids = uids().into_iter();
        let uid = if device == -1 {
            uids.next_back()
        } else {
            usize::try_from(device).ok().and_then(|n| uids.nth(n))
        };
        let Some(uid) = uid.and_then(|uid| CString::new(uid).ok()) else { return std::ptr::null() };
        let mut given = simrun_sys::lock(&GIVEN);
        let index = given.iter().position(|known| *known == uid).unwrap_or_else(|| {
            given.push(uid);
            given.len() - 1
        });
        given[index].as_ptr()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn omp_get_device_from_uid(uid: *const c_char) -> c_int {
    if uid.is_null() {
        return INVALID_DEVICE;
    }
    // SAFETY: the program passes a C string.
    let wanted = unsafe { CStr::from_ptr(uid) }.to_bytes();
    guarded(|| {
        uids()
            .iter()
            .position(|uid| uid.as_bytes() == wanted)
            .map_or(INVALID_DEVICE, |number| number as c_int)
    })
}

/// The most `dyn_groupprivate` memory of a team. LLVM offers it for no other access group.
#[unsafe(no_mangle)]
extern "C" fn omp_get_gprivate_limit(device: c_int, access_group: c_int) -> usize {
    const CONTENTION_GROUP: c_int = 0;
    if access_group != CONTENTION_GROUP {
        return 0;
    }
    fallible("omp_get_gprivate_limit", 0, || runtime().shared_memory_limit(device.into()))
}

#[unsafe(no_mangle)]
extern "C" fn __tgt_set_info_flag(bits: u32) {
    guarded(|| {
        // First, since creating the runtime reads the environment's value.
        let runtime = runtime();
        log::set_info(bits);
        if log::is_on() {
            runtime.listen(simrun_core::Detail::Events);
        }
    });
}

/// Returns whether there is such a device.
#[unsafe(no_mangle)]
extern "C" fn __tgt_print_device_info(device: i64) -> c_int {
    guarded(|| {
        let infos = runtime().device_infos();
        let Some(info) = usize::try_from(device).ok().and_then(|number| infos.get(number)) else {
            return 0;
        };
        let details: String = info.details.lines().map(|line| format!("\n  {line}")).collect();
        print(
            "info",
            format_args!(
                "device {device}: {} ({}), {} bytes{details}",
                info.name, info.architecture, info.memory
            ),
        );
        1
    })
}

#[unsafe(no_mangle)]
extern "C" fn __tgt_init_all_rtls() {
    for device in 0..__tgt_get_num_devices() {
        fallible("__tgt_init_all_rtls", (), || runtime().prepare(device.into()).map(drop));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ompx_dump_mapping_tables() {
    guarded(|| {
        (0..runtime().device_count()).for_each(|device| log::table(runtime(), device as i64))
    });
}

versioned!(
    __tgt_get_num_devices,
    omp_get_num_devices,
    omp_get_initial_device,
    omp_get_device_num,
    omp_get_uid_from_device,
    omp_get_device_from_uid,
    omp_get_gprivate_limit,
    __tgt_set_info_flag,
    __tgt_print_device_info,
    __tgt_init_all_rtls,
    ompx_dump_mapping_tables
);
