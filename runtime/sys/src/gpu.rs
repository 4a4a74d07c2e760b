//! Whether this machine has a real GPU, and where the virtual one's driver is.

use std::path::Path;

/// The virtual GPU's driver, below the runtime's folder. That folder is on the loader's search path,
/// and must not hide NVIDIA's library of the same name.
pub const VIRTUAL_DRIVER: &str = "gpu/libcuda.so.1";

/// Whether the kernel offers an NVIDIA GPU, directly or through WSL. Its library may still be missing
/// or broken.
pub fn has_nvidia() -> bool {
    ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}

/// Whether the kernel offers an AMD GPU for computing.
pub fn has_amd() -> bool {
    Path::new("/dev/kfd").exists()
}
