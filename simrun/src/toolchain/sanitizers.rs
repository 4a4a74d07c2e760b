//! What a link for the CPU device needs so that clang's sanitizers and coverage work in kernels too.
//!
//! Clang instruments the kernels as it does the host's code, and links their image as a shared library,
//! with the libraries of the host's link.

use std::ffi::OsString;

use anyhow::Result;

use super::probe::library_of;
use super::{Compiler, Device, Request};
use crate::cache;

/// AddressSanitizer's hook for starting early goes into the image too, where the linker refuses it.
const WITHOUT_EARLY_START: &str =
    "SECTIONS { /DISCARD/ : { *(.preinit_array) } } INSERT AFTER .text;\n";

/// The sanitizers that cannot be added to a device process once it has started.
const NEED_WHOLE_PROCESS: [&str; 3] = ["thread", "memory", "leak"];

/// The names of AddressSanitizer's shared runtime, in LLVM's two layouts. The others lie beside it.
const RUNTIMES: [&str; 2] = ["libclang_rt.asan.so", "libclang_rt.asan-x86_64.so"];

/// The flags to add to a link, after the user's.
pub fn link_flags(clang: &Compiler, request: &Request) -> Result<Vec<OsString>> {
    let arguments = &request.arguments;
    if request.device != Device::Cpu && !arguments.chooses_host_as_device() {
        return Ok(Vec::new());
    }
    let for_image = |flag: OsString| [format!("-Xoffload-linker-{}", clang.triple).into(), flag];
    let mut flags = Vec::new();
    if arguments.has("-fprofile-instr-generate") {
        // This pulls in the code that writes the counters out, which clang does for the host alone.
        flags.extend(for_image("-u__llvm_profile_runtime".into()));
    }
    if arguments.sanitizers().any(|name| !NEED_WHOLE_PROCESS.contains(&name)) {
        // A process can have only one runtime, and an image may be loaded into the program's.
        flags.push("-shared-libsan".into());
        let runtime = RUNTIMES.iter().find_map(|name| library_of(&clang.path, name));
        if let Some(folder) = runtime.as_ref().and_then(|it| it.parent()) {
            flags.extend(super::linker_path("-rpath", folder));
        }
        flags.extend(for_image(super::joined("-T", &cache::file_with(WITHOUT_EARLY_START)?)));
    }
    Ok(flags)
}
