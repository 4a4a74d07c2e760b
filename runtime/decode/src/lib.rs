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
use simrun_core::Site;
pub use update::Dimension;

/// `ident_t`: where a construct is.
#[repr(C)]
pub struct Ident {
    _words: [i32; 4],
    text: *const c_char,
}

impl Ident {
    /// A place that the compiler did not record.
    pub const UNKNOWN: Self =
        Self { _words: [0, 2, 0, 0], text: c";unknown;unknown;0;0;;".as_ptr() };

    /// Its text.
    ///
    /// # Safety
    /// `ident` must be null, or valid for `'a` with its text.
    #[inline]
    pub unsafe fn site<'a>(ident: *const Self) -> Site<'a> {
        // SAFETY: the caller's promise.
        Site(unsafe { ident.as_ref().map_or(&[], |ident| text(ident.text)) })
    }
}

/// # Safety
/// `start` must be null, or a C string that is valid for `'a`.
#[inline]
unsafe fn text<'a>(start: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { CStr::from_ptr(start) }.to_bytes() }
}
