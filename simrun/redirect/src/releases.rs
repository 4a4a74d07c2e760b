//! The runtime's names, and the releases of LLVM that it stands in for. `simrun` shares this file.

use core::ops::RangeInclusive;

/// The file name of our libomptarget.
pub const LIBRARY: &str = "libomptarget.so";

/// The file name of the auditor, which lies beside it.
pub const REDIRECT: &str = "libsimrun_redirect.so";

/// The virtual GPU's driver, from the same folder. `simrun_sys::gpu` has this path too.
pub const VIRTUAL_DRIVER: &str = "gpu/libcuda.so.1";

/// With this variable at 1, GCC's programs get the virtual GPU's driver in place of NVIDIA's.
pub const GCC_VARIABLE: &str = "SIMRUN_VIRTUAL_GPU_FOR_GCC";

/// The major versions of clang whose programs it runs.
pub const CLANG_VERSIONS: RangeInclusive<u32> = 19..=23;

/// The names under which those programs ask for it.
pub const SONAMES: [&str; 5] = [
    "libomptarget.so.19.1",
    "libomptarget.so.20.1",
    "libomptarget.so.21.1",
    "libomptarget.so.22.1",
    "libomptarget.so.23.1",
];
