//! Runs kernels.

use std::io;

use smallvec::SmallVec;

use super::openmp::{self, OpenMpUse};
use super::stack::on_large_stack;
use super::teams::{self, Launch};

/// A kernel's address, with the [`OpenMpUse`] of its image and the way to call it in the top byte.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(pub u64);

const USE_SHIFT: u32 = 56;
const USE_MASK: u64 = 3;
const ONE_TEAM: u64 = 1 << 62;
const TAKES_TABLE: u64 = 1 << 63;

/// The launch environment, which x86-64 kernels take and never use.
const NO_ENVIRONMENT: u64 = 0;

impl Kernel {
    /// The kernel at an address.
    pub fn new(address: usize, openmp: OpenMpUse) -> Self {
        Self(address as u64 | (openmp as u64) << USE_SHIFT)
    }

    /// Marks it as the code of one team, as flang's kernels are. clang's start their own teams.
    pub fn of_one_team(self) -> Self {
        Self(self.0 | ONE_TEAM)
    }

    /// Marks it as taking a table of pointers to its arguments, as clang 23's kernels do.
    pub fn taking_table(self) -> Self {
        Self(self.0 | TAKES_TABLE)
    }

    /// Where its code starts.
    pub fn address(self) -> usize {
        (self.0 & ((1 << USE_SHIFT) - 1)) as usize
    }

    fn openmp_use(self) -> OpenMpUse {
        use OpenMpUse::*;
        [None, Runs, CountsThreads, Configures][(self.0 >> USE_SHIFT & USE_MASK) as usize]
    }

    /// Whether the kernel would notice that the calling thread is not a fresh initial thread.
    #[inline]
    pub fn needs_other_thread(self) -> bool {
        self.openmp_use() != OpenMpUse::None && !openmp::is_like_new_thread()
    }

    /// Runs the kernel on this thread. `threads` limits each team. Zero leaves a size open.
    ///
    /// # Errors
    /// There is no memory for a stack, and the kernel has not started.
    ///
    /// # Safety
    /// The kernel must be loaded, and is the program's own code.
    #[inline]
    pub unsafe fn run(
        self,
        teams: u32,
        threads: u32,
        shared_bytes: u32,
        arguments: &[u64],
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let call = || unsafe { self.call(arguments) };
        let launch = Launch { teams, threads, shared_bytes, openmp: self.openmp_use() };
        if launch.openmp == OpenMpUse::None {
            call()
        } else if self.0 & ONE_TEAM != 0 {
            teams::run_each_team(launch, &call);
            Ok(())
        } else {
            teams::run_initial_thread(launch, call)
        }
    }

    /// # Safety
    /// As for `run`.
    #[inline]
    unsafe fn call(self, arguments: &[u64]) -> io::Result<()> {
        let address = self.address();
        if self.0 & TAKES_TABLE == 0 {
            // SAFETY: the caller's promise.
            return unsafe { on_large_stack(address, NO_ENVIRONMENT, arguments) };
        }
        let table: SmallVec<[&u64; 64]> = arguments.iter().chain([&NO_ENVIRONMENT]).collect();
        // SAFETY: the caller's promise.
        unsafe { on_large_stack(address, table.as_ptr().expose_provenance() as u64, &[]) }
    }
}
