//! The virtual GPU's driver: a `libcuda.so.1` that has the engine run kernels on the CPU.
//!
//! It has the functions that Simrun's CUDA plugin, libgomp and LLVM's libomptarget use, and holds its
//! caller to their documented rules: a current context, live handles of that context, ranges inside
//! one allocation, alignment, launch limits and parameter sizes. Queued work runs as late as those
//! rules allow, so that a missing synchronisation shows.
//!
//! | Module | Subject |
//! |---|---|
//! | `api` | The exported functions, which turn pointers into values |
//! | `driver` | The one state, its lock, and the checks that every call passes |
//! | `client` | Whose runtime is calling, and what the verdict on its run needs |
//! | `libgomp` | The calls of GCC's programs to libgomp, which say what each construct maps |
//! | `device` | The GPUs and their contexts |
//! | `memory` | Allocations, copies and fills |
//! | `stream` | Queued work, events, and when the work runs |
//! | `module` | Loading images and launching their kernels |
//! | `findings` | A kernel's faults, and the host's use of device addresses, as findings |
//! | `violations` | What `--check` finds inside a kernel, as findings |
//! | `checker` | Passing kernels' accesses to the checker of the host's code |
//! | `probe`, `testing` | What a test can see and change |

mod api;
mod checker;
mod client;
pub mod cuda;
mod device;
mod driver;
mod findings;
mod libgomp;
mod memory;
mod module;
mod mpi;
mod probe;
mod stream;
#[cfg(feature = "testing")]
pub mod testing;
mod violations;

pub use api::signatures;
pub use device::GpuModel;
pub use driver::State;
pub use probe::{LaunchRecord, Probe};
