//! The arguments of a launch.

use simrun_core::{Error, Result};
use simrun_plugin_api::{Convention, Fallback, LaunchSize};

use crate::MapArrays;

const UP_TO_22: u32 = 3;
const FROM_23: u32 = 5;
const NOWAIT: u64 = 0x1;
const CUDA_STYLE: u64 = 0x2;
const FALLBACK_SHIFT: u32 = 2;

/// `__tgt_kernel_arguments`, versions 3 and 5. No release has used 4.
#[repr(C)]
pub struct KernelArguments {
    version: u32,
    count: u32,
    /// The items.
    pub arrays: MapArrays,
    trip_count: u64,
    flags: u64,
    teams: [i32; 3],
    threads: [i32; 3],
    shared_bytes: u32,
}

impl KernelArguments {
    /// The arguments, if their version is known.
    ///
    /// # Safety
    /// `raw` must point to kernel arguments of any version, valid for `'a`.
    #[inline]
    pub unsafe fn checked<'a>(raw: *const Self) -> Result<&'a Self> {
        // SAFETY: every version starts with its number.
        let version = unsafe { raw.cast::<u32>().read() };
        if !matches!(version, UP_TO_22 | FROM_23) {
            let compiler = match version {
                ..UP_TO_22 => "clang 18 or older",
                UP_TO_22..FROM_23 => "an unreleased clang 23",
                _ => "clang 24 or newer",
            };
            return Err(Error::invalid(format!(
                "this program uses kernel arguments version {version} ({compiler}), and Simrun knows versions {UP_TO_22} and {FROM_23} (clang 19 to 23)"
            )));
        }
        // SAFETY: these versions have this layout.
        let arguments = unsafe { &*raw };
        if arguments.flags & CUDA_STYLE != 0 {
            return Err(Error::invalid("CUDA-style kernel launches are not supported"));
        }
        Ok(arguments)
    }

    /// Whether the construct has a `nowait` clause.
    #[inline]
    pub fn is_nowait(&self) -> bool {
        self.flags & NOWAIT != 0
    }

    /// The number of items. clang 23 adds a last one for the launch environment, which is left out.
    #[inline]
    pub fn count(&self) -> usize {
        self.count.saturating_sub((self.version == FROM_23).into()) as usize
    }

    /// How the kernel takes its arguments.
    #[inline]
    pub fn convention(&self) -> Convention {
        match self.version {
            FROM_23 => Convention::EnvironmentLast,
            _ => Convention::EnvironmentFirst,
        }
    }

    /// The teams and threads that the program asked for.
    #[inline]
    pub fn size(&self) -> LaunchSize {
        LaunchSize {
            trip_count: self.trip_count,
            // -1 stands for a region without a teams construct.
            teams: self.teams.map(|teams| u32::try_from(teams).unwrap_or(1)),
            threads: self.threads.map(|threads| u32::try_from(threads).unwrap_or(0)),
            shared_bytes: self.shared_bytes,
            // Clang 22 sets these bits too, but its device runtime cannot use a fallback.
            fallback: match (self.version, self.flags >> FALLBACK_SHIFT & 3) {
                (FROM_23, 1) => Fallback::Null,
                (FROM_23, 2) => Fallback::DefaultMemory,
                _ => Fallback::Abort,
            },
        }
    }
}
