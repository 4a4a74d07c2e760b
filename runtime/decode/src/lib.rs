//! The compiler's C structures, turned once into the core's values. Only this knows their versions.

mod arrays;
mod bits;
mod descriptor;
mod item;
mod kernel;
mod update;

use std::ffi::{CStr, c_char};

pub use arrays::{Items, MapArrays, Selections};
pub use descriptor::Descriptor;
pub use item::{Components, Mapper, RawItem};
pub use kernel::KernelArguments;
use simrun_core::{Runtime, Site};
use simrun_sys::libomp::Ident;
pub use update::Dimension;

/// Where a construct is.
///
/// # Safety
/// `ident` must be null, or valid for `'a` with its text.
#[inline]
pub unsafe fn site<'a>(ident: *const Ident) -> Site<'a> {
    // SAFETY: the caller's promise.
    Site(unsafe { ident.as_ref().map_or(&[], |ident| text(ident.text)) })
}

/// The major versions of clang that a runtime's images name. It reads all of them.
pub fn clang_versions(runtime: &Runtime) -> Vec<u32> {
    let mut versions = Vec::new();
    runtime.visit_images(|image| versions.extend(simrun_image::clang_versions(image)));
    versions
}

/// # Safety
/// `start` must be null, or a C string that is valid for `'a`.
#[inline]
unsafe fn text<'a>(start: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { CStr::from_ptr(start) }.to_bytes() }
}
