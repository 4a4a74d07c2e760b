//! Safe parsing of what the compiler embeds in a program.

mod amdgpu;
mod container;
mod cuda;
mod entry;
mod error;
mod kernel_name;
mod producer;
mod target;

pub use amdgpu::{AmdFeature, AmdTarget};
pub use container::unwrap_image;
pub use cuda::CudaTarget;
pub use entry::{Entry, EntryKind};
pub use error::ImageError;
pub use kernel_name::{KERNEL_PREFIX, KernelName};
pub use producer::clang_versions;
pub use target::Target;
