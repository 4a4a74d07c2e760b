//! What the CUDA and HSA plugins share.
//!
//! [`GpuDevice`] implements the plugin interface once for both. It keeps the tables of modules,
//! events and pinned memory, pools the streams, and fills in what LLVM's device runtime expects.
//! It reaches a driver only through three traits, which each plugin implements in files of the
//! same names as here:
//!
//! | Trait | File | What the plugin supplies |
//! |---|---|---|
//! | [`GpuContext`] | `context.rs` | A started GPU: memory, page-locking, events and interop |
//! | [`GpuStream`] | `stream.rs` | Copies and fills that run in order |
//! | [`GpuModule`] | `module.rs` | A loaded image, and the launch of its kernels |

mod context;
mod device;
mod environment;
mod image;
mod memory;
mod module;
mod pinning;
mod rpc;
mod settings;
mod sizing;
mod stream;

pub use context::{GpuContext, Health};
pub use device::GpuDevice;
pub use environment::{DeviceEnvironment, Grid, KernelEnvironment, LaunchEnvironment, Mode};
pub use image::{ImageSymbols, bad_image, missing_symbol};
pub use memory::{ALLOCATOR_ALIGN, Allocator, MemoryPool};
pub use module::GpuModule;
pub use pinning::{PageLock, PageLocker, Pin, PinnedRanges, already_locked};
pub use rpc::{amd_image_uses, ptx_words, refuse_rpc};
pub use settings::Settings;
pub use sizing::Limits;
pub use stream::{GpuStream, Staging, StreamPool, WordFill};
