//! Safe parsing of what the compiler embeds in a program.

mod container;
mod entry;
mod error;
mod fortran_name;
mod kernel_name;
mod target;
#[cfg(feature = "types")]
mod types;

pub use container::{clang_versions, first_image_in, unwrap_image};
pub use entry::{Entry, EntryKind};
pub use error::ImageError;
pub use fortran_name::{fortran_name, unqualified_fortran_name};
pub use kernel_name::{KERNEL_PREFIX, KernelName};
pub use target::{AmdFeature, AmdTarget, CudaTarget, PTX_SECTION, Target, section_named};
#[cfg(feature = "types")]
pub use types::{Step, Type, Types};
