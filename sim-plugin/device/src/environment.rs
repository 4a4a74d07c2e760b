//! The settings that libomp and the C library find in the device process.

use std::env;
use std::sync::Once;

/// Makes the program's environment the device's, before the first image brings in libomp.
pub fn apply_device_settings(device_number: u32) {
    static APPLIED: Once = Once::new();
    // SAFETY: no kernel has run yet, so no other thread reads the environment.
    APPLIED.call_once(|| unsafe {
        // OpenMP's suffixes for devices, from the most general to the most specific.
        for suffix in ["_ALL".into(), "_DEV".into(), format!("_DEV_{device_number}")] {
            for (name, value) in env::vars_os() {
                let name = name.to_str().and_then(|name| name.strip_suffix::<&str>(&suffix));
                if let Some(name) = name.filter(|name| name.starts_with("OMP_")) {
                    env::set_var(name, value);
                }
            }
        }
        // By default libomp's threads spin for 200 ms after each kernel, on the program's processors.
        if ["KMP_BLOCKTIME", "OMP_WAIT_POLICY"].iter().all(|name| env::var_os(name).is_none()) {
            env::set_var("KMP_BLOCKTIME", "1");
        }
        // These concern the program, which has seen to them already.
        env::set_var("OMP_TOOL", "disabled");
        for name in ["OMP_DISPLAY_ENV", "KMP_SETTINGS", "KMP_VERSION"] {
            env::remove_var(name);
        }
    });
}

/// Keeps kernels' lines whole among the program's, and shows them while the kernel still runs.
pub fn buffer_output_by_line() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: nothing has been written to the stream yet.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}

/// `malloc` reserves 64 MiB for each thread, which under a limit would leave none for their stacks.
pub fn spare_address_space() {
    if simrun_sys::limits::address_space().is_some() {
        // SAFETY: the call has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
}
