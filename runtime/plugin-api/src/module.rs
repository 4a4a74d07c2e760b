//! Device code: images, what they define, and launches.

use crate::{DeviceAddr, HostAddr};

/// Device code to load, and what that code should be told about its device.
#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    /// The code itself, with no container around it. Valid only during the call.
    pub bytes: &'a [u8],
    /// The path of the executable or library that carries the image.
    pub origin: &'a str,
    /// What `omp_get_device_num` returns in a kernel.
    pub device_number: u32,
    /// What `omp_get_num_devices` and `omp_get_initial_device` return in a kernel.
    pub device_count: u32,
}

/// A loaded image, as its device knows it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ModuleId(pub u64);

/// A kernel, as its device knows it. Valid until its module is unloaded.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KernelId(pub u64);

/// A variable of a loaded image. Copies and fills can reach it like any device memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Global {
    /// Where it lives.
    pub address: DeviceAddr,
    /// Its size in bytes.
    pub size: usize,
}

/// A function that kernels may call through its host address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndirectCall {
    /// The host's version.
    pub host: HostAddr,
    /// The device's version.
    pub device: DeviceAddr,
}

/// What the program asked for in a launch. Zero leaves the choice to the device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct LaunchSize {
    /// The iterations of the distributed loop.
    pub trip_count: u64,
    /// The number of teams. Only bare kernels use the second and third dimension.
    pub teams: [u32; 3],
    /// The number of threads in each team, likewise.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each team, in bytes.
    pub shared_bytes: u32,
    /// What is to happen if a team cannot have that much.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub fallback: Fallback,
}

/// The `fallback` modifier of a `dyn_groupprivate` clause, with the compiler's values.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fallback {
    /// The launch fails.
    #[default]
    Abort = 0,
    /// The kernel gets a null pointer.
    Null = 1,
    /// Each team gets the device's ordinary memory instead.
    DefaultMemory = 2,
}

/// How a kernel takes its arguments and its launch environment (`dyn_ptr`).
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Convention {
    /// The environment, then the arguments: clang 19 to 22, and flang 22.
    #[default]
    EnvironmentFirst = 0,
    /// The arguments, then the environment: clang 23. An x86-64 kernel takes one table of pointers
    /// to them.
    EnvironmentLast = 1,
}

impl Convention {
    /// All of a kernel's parameters, in order.
    pub fn parameters(self, environment: u64, arguments: &[u64]) -> impl Iterator<Item = u64> {
        let at = |place| (self == place).then_some(environment);
        let (first, last) = (at(Self::EnvironmentFirst), at(Self::EnvironmentLast));
        first.into_iter().chain(arguments.iter().copied()).chain(last)
    }
}

/// One run of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The kernel.
    pub kernel: KernelId,
    /// Its arguments. The device adds the launch environment.
    pub arguments: &'a [u64],
    /// How it takes them.
    pub convention: Convention,
    /// Its teams and threads.
    pub size: LaunchSize,
}
