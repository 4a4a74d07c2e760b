//! Recognises programs that offload through GCC's runtime, libgomp, by the functions that they import.

use std::ffi::CStr;
use std::ops::ControlFlow;

use crate::loaded;

/// What GCC calls for a target region, and for OpenACC's compute constructs.
const REGIONS: [&str; 4] =
    ["GOMP_target_ext", "GOMP_target", "GOACC_parallel_keyed", "GOACC_parallel"];
/// What the constructor of an executable or library with device code calls.
const REGISTRATION: [&str; 2] = ["GOMP_offload_register_ver", "GOMP_offload_register"];

/// What one executable or library asks of libgomp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloading {
    /// Whether it has regions that are meant to run on a device.
    pub has_regions: bool,
    /// Whether it has code for a device. Without that, libgomp runs its regions on the host.
    pub has_device_code: bool,
}

impl Offloading {
    /// Judges an object by its table of dynamic strings.
    pub fn of(strings: &[u8]) -> Self {
        let names = || strings.split(|byte| *byte == 0);
        let has_any =
            |wanted: &[&str]| names().any(|it| wanted.iter().any(|name| name.as_bytes() == it));
        Self { has_regions: has_any(&REGIONS), has_device_code: has_any(&REGISTRATION) }
    }
}

/// Whether libgomp has loaded its plugin for NVIDIA GPUs into this process.
pub fn has_nvptx_plugin() -> bool {
    let is_plugin = |object: loaded::Object| object.is_named(&["libgomp-plugin-nvptx"]);
    loaded::find_map(|object| is_plugin(object).then_some(())).is_some()
}

/// Whether the calling thread is in one of libgomp's routines that free device memory.
pub fn is_freeing() -> bool {
    let mut is_found = false;
    crate::stack::walk(|frame| {
        // SAFETY: all zeros is a valid answer, and a name that the loader gives is a C string.
        let name = unsafe {
            let mut symbol = std::mem::zeroed::<libc::Dl_info>();
            libc::dladdr(frame.instruction() as _, &mut symbol);
            (!symbol.dli_sname.is_null()).then(|| CStr::from_ptr(symbol.dli_sname))
        };
        is_found |= name.is_some_and(|name| [c"omp_target_free", c"acc_free"].contains(&name));
        ControlFlow::Continue(())
    });
    is_found
}

/// The loaded objects that have regions for a device, with what they ask of libgomp.
pub fn objects_with_regions() -> Vec<(loaded::Object, Offloading)> {
    let mut found = Vec::new();
    loaded::find_map(|object| {
        // libgomp has these names because it defines them, and so has LLVM's libomp, for some.
        let is_runtime = object.is_named(&["libgomp", "libomp"]);
        let offloading = Offloading::of((!is_runtime).then(|| object.dynamic_strings())?);
        found.extend(offloading.has_regions.then_some((object, offloading)));
        None::<()>
    });
    found
}
