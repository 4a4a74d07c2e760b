//! The structures that LLVM's device runtime shares with the host: one for each device, one for
//! each kernel and one for each launch.

use simrun_plugin_api::{Convention, DeviceAddr, Error, ErrorKind, Fallback, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The size of a launch. No dimension is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The number of teams (blocks, work-groups).
    pub teams: [u32; 3],
    /// The number of threads in each.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each, in bytes.
    pub shared_bytes: u32,
    /// What each team gets in place of dynamic shared memory that did not fit, and the bytes asked for.
    pub fallback: Option<(Fallback, u32)>,
}

/// What device code is told about its device. Written into each module before any kernel runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct DeviceEnvironment {
    /// Which of the device runtime's own checks are on.
    pub debug_bits: u32,
    /// What `omp_get_num_devices` returns.
    pub device_count: u32,
    /// What `omp_get_device_num` returns.
    pub device_number: u32,
    /// The dynamic shared memory of each team, in bytes.
    pub shared_bytes: u32,
    /// The rate of the counter behind `omp_get_wtime`.
    pub clock_hz: u64,
    /// The device address of an array of `IndirectCall`, sorted by host address.
    pub indirect_calls: u64,
    /// The number of pairs in that array.
    pub indirect_call_count: u64,
    /// How many warps the device can hold at once.
    pub hardware_parallelism: u64,
}

impl DeviceEnvironment {
    /// The name of the variable that holds it. An image without the device runtime has none.
    pub const SYMBOL: &str = "__omp_rtl_device_environment";
}

/// What a kernel's hidden parameter `dyn_ptr` points to. Each launch needs its own, in one block of
/// device memory with the buffer for its reduction across teams, and any fallback for shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchEnvironment {
    /// The size of the buffer for a reduction across teams.
    pub buffer_bytes: usize,
    convention: Convention,
    /// The dynamic shared memory of each team, or the memory that it has in place of that.
    shared_bytes: u32,
    fallback: Fallback,
    /// The size of that other memory for all teams.
    fallback_bytes: usize,
}

impl LaunchEnvironment {
    /// The `dyn_ptr` of a kernel that needs no launch environment.
    pub const NONE: u64 = u64::MAX;

    /// Where the reduction buffer starts in the block. This keeps it aligned for any type.
    const BUFFER_OFFSET: usize = 256;

    pub(crate) fn of(
        kernel: &KernelEnvironment,
        convention: Convention,
        grid: &Grid,
    ) -> Option<Self> {
        // From LLVM 23, each team has its own slot in the buffer, and the kernel reads the size of its
        // dynamic shared memory from the environment.
        let (slots, (fallback, shared_bytes)) = match convention {
            Convention::EnvironmentFirst => (kernel.reduction_slots, (Fallback::Abort, 0)),
            Convention::EnvironmentLast => match grid.fallback {
                None => (grid.teams[0], (Fallback::Abort, grid.shared_bytes)),
                Some((Fallback::Null, _)) => (grid.teams[0], (Fallback::Null, 0)),
                Some(fallback) => (grid.teams[0], fallback),
            },
        };
        let buffer_bytes = kernel.reduction_bytes as usize * slots as usize;
        let each = if fallback == Fallback::DefaultMemory { shared_bytes as usize } else { 0 };
        let fallback_bytes = grid.teams.iter().fold(each, |all, &it| all.saturating_mul(it as _));
        let environment = Self { buffer_bytes, convention, shared_bytes, fallback, fallback_bytes };
        (buffer_bytes > 0 || shared_bytes > 0 || fallback == Fallback::Null).then_some(environment)
    }

    /// The size of the block.
    pub fn block_bytes(&self) -> usize {
        self.fallback_offset().saturating_add(self.fallback_bytes)
    }

    fn fallback_offset(&self) -> usize {
        let align = if self.fallback_bytes > 0 { Self::BUFFER_OFFSET } else { 1 };
        (Self::BUFFER_OFFSET + self.buffer_bytes).next_multiple_of(align)
    }

    /// What the block at this address must start with when the kernel is launched.
    pub fn words(&self, block: DeviceAddr) -> [u64; 4] {
        let buffer = (block + Self::BUFFER_OFFSET).0 as u64;
        let other = if self.fallback_bytes > 0 { (block + self.fallback_offset()).0 } else { 0 };
        match self.convention {
            // The fields are two 32-bit counters and the buffer.
            Convention::EnvironmentFirst => [0, buffer, 0, 0],
            // The fields are the buffer, memory to use instead of shared memory, a 32-bit counter,
            // the size of the shared memory, and which fallback is in use, where 0 means none.
            Convention::EnvironmentLast => {
                [buffer, other as u64, u64::from(self.shared_bytes) << 32, self.fallback as u64]
            }
        }
    }
}

/// How a kernel uses its threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// `ompx_bare`: no device runtime, and a grid of three dimensions.
    #[default]
    Bare,
    /// One thread of an extra warp runs the region, and wakes the others for parallel parts.
    Generic,
    /// All threads share the distributed loop.
    Spmd,
    /// Written as generic and compiled as SPMD: the teams share the distributed loop.
    GenericSpmd,
    /// SPMD with exactly one iteration for each thread.
    SpmdNoLoop,
}

/// What the compiler has recorded about a kernel. A field that it left open is zero.
///
/// The default is that of a bare kernel, for which an image has no environment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelEnvironment {
    /// How it uses its threads.
    pub mode: Mode,
    /// The fewest threads that a team should have.
    pub min_threads: u32,
    /// The most threads that a team may have.
    pub max_threads: u32,
    /// The most teams that it may have.
    pub max_teams: u32,
    /// The size of one team's part of a reduction across teams.
    pub reduction_bytes: u32,
    /// How many teams can store their part at once. From clang 23, all can.
    pub reduction_slots: u32,
}

#[repr(C)]
#[derive(FromBytes)]
struct RawKernelEnvironment {
    _state_machine_and_nesting: [u8; 2],
    mode: u8,
    min_threads: i32,
    max_threads: i32,
    _min_teams: i32,
    max_teams: i32,
    reduction_bytes: i32,
    /// From clang 23 the pointers start here.
    reduction_slots: i32,
}

/// The sizes of the whole structure, which ends in two pointers that the plugins do not read.
const BYTES_UP_TO_22: usize = 48;
const BYTES_FROM_23: usize = 40;

impl KernelEnvironment {
    /// The variable that holds a kernel's environment has the kernel's name with this suffix.
    pub const SUFFIX: &str = "_kernel_environment";

    /// Decodes the contents of that variable, as clang 18 to 23 write it.
    pub fn decode(kernel: &str, bytes: &[u8]) -> Result<Self> {
        let refuse = |what| Error::new(ErrorKind::BadImage, format!("kernel {kernel} has {what}"));
        let raw = match (RawKernelEnvironment::read_from_prefix(bytes), bytes.len()) {
            (Ok((raw, _)), BYTES_UP_TO_22) => raw,
            (Ok((raw, _)), BYTES_FROM_23) => RawKernelEnvironment { reduction_slots: 0, ..raw },
            (_, len) => {
                let known = "the 48 of clang 18 to 22 or the 40 of clang 23";
                return Err(refuse(format!("an environment of {len} bytes, not {known}")));
            }
        };
        let mode = match raw.mode {
            0 => Mode::Bare,
            1 => Mode::Generic,
            2 => Mode::Spmd,
            3 => Mode::GenericSpmd,
            6 => Mode::SpmdNoLoop,
            other => return Err(refuse(format!("the unknown execution mode {other}"))),
        };
        let stated = |value: i32| u32::try_from(value).unwrap_or(0);
        Ok(Self {
            mode,
            min_threads: stated(raw.min_threads),
            max_threads: stated(raw.max_threads),
            max_teams: stated(raw.max_teams),
            reduction_bytes: stated(raw.reduction_bytes),
            reduction_slots: stated(raw.reduction_slots),
        })
    }
}
