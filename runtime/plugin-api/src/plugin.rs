//! A family of devices, before any has started.

use crate::{Device, DeviceAddr, HostAddr, Reporter, Result};

bitflags::bitflags! {
    /// The clauses of `#pragma omp requires`, with the compiler's bit values.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Requirements: u32 {
        /// `reverse_offload`
        const REVERSE_OFFLOAD = 0x2;
        /// `unified_address`
        const UNIFIED_ADDRESS = 0x4;
        /// `unified_shared_memory`: kernels must reach all of the program's memory.
        const UNIFIED_SHARED_MEMORY = 0x8;
        /// `dynamic_allocators`
        const DYNAMIC_ALLOCATORS = 0x10;
    }
}

bitflags::bitflags! {
    /// What a device says of itself before it starts.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// It is not real hardware, and is numbered after the devices that are.
        const VIRTUAL = 0x1;
        /// It wants images that have no entries, since other images may link to them.
        const EMPTY_IMAGES = 0x2;
        /// It can start under `requires unified_shared_memory`.
        const UNIFIED_MEMORY = 0x4;
        /// It wants [`Device::note`] to be called.
        const NOTES = 0x8;
        /// Loading and unloading its images takes the lock of the program's dynamic loader.
        const DYNAMIC_LOADER = 0x10;
        /// It takes that lock only if it has started under `requires unified_shared_memory`.
        const DYNAMIC_LOADER_IF_UNIFIED = 0x20;
        /// It is there to test programs. So if it fails, and the failure is not
        /// [injected](crate::Error::is_injected), the run stops and the host does not take its place.
        const NO_FALLBACK = 0x40;
        /// It gets a number only for libraries that no device without this flag can run.
        const LAST_RESORT = 0x80;
        /// A copy to the host can be queued behind a kernel without waiting for that kernel. The runtime
        /// then waits once for a kernel and its small results.
        const QUEUED_KERNELS = 0x100;
        /// Its kernels always reach all of the program's memory, and should use that in place of copies,
        /// even without `requires unified_shared_memory`.
        const ZERO_COPY = 0x200;
    }
}

/// A device's properties.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// The code that it runs: `x86-64`, `sm_90`, `gfx90a:sramecc+:xnack-`.
    pub architecture: String,
    /// An identifier that is unique on this machine and stable between runs.
    pub uid: String,
    /// Further properties for people to read, one `name: value` on each line.
    pub details: String,
    /// The size of its memory in bytes.
    pub memory: u64,
    /// What it can do.
    pub capabilities: Capabilities,
}

/// A family of devices. Creating one does no work: it loads no driver and starts nothing.
///
/// A device's index is its position in [`Plugin::devices`], not its OpenMP device number.
pub trait Plugin: Send + Sync {
    /// Whether `image` is code for this family at all, judged without touching a driver.
    ///
    /// The runtime asks nothing more of a plugin that recognises none of a program's images.
    fn recognises(&self, image: &[u8]) -> bool;

    /// The devices on this machine, the same on every call, or why there are none. Starts none.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// How well a recognised image suits device `index`: 0 if the device cannot run it.
    ///
    /// Of the images in one binary, the runtime loads the one with the highest rank.
    fn rank_image(&self, index: u32, image: &[u8]) -> u32;

    /// Starts device `index`. The runtime asks at most once for each, possibly from several threads
    /// for different devices, and a slow start must not hold up another.
    fn start(&self, index: u32, requirements: Requirements) -> Result<Box<dyn Device>>;

    /// Says where to report the program's mistakes. The runtime calls it once, before any device starts.
    fn connect(&self, _reporter: Reporter) {}

    /// For an instruction in a finding's stack: where the image that holds it is loaded, and the
    /// [`origin`](crate::Image::origin) of that image.
    fn image_at(&self, _instruction: usize) -> Option<(usize, &'static str)> {
        None
    }

    /// Where the program can reach `len` bytes of the memory of the started device `index`. `--check`
    /// follows only the devices that have such a view.
    fn view(&self, _index: u32, _address: DeviceAddr, _len: usize) -> Option<HostAddr> {
        None
    }
}
