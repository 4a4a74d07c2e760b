//! The part of HSA's headers that the plugin uses, under its C names.
//!
//! `tests/bindings.rs` generates `generated.rs` with bindgen. That file passes its functions and
//! its enumerators to the two macros here.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are those of the headers")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "bindgen's `Default` zeroes C structures")]

use std::ffi;

use libloading::os::unix::Library;

/// Declares the table of functions, which are looked up at run time.
macro_rules! functions {
    ($(pub fn $name:ident($($_parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        impl Functions {
            /// Looks up every function, or gives the name of the first that is missing.
            ///
            /// # Safety
            /// The library must be an HSA runtime, and stay loaded.
            pub unsafe fn find(library: &Library) -> Result<Self, &'static str> {
                // SAFETY: the caller's promise, and the types are those of the headers.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                    })
                }
            }
        }
    };
}

/// Declares the enumerators, and a table of their names for error messages.
macro_rules! constants {
    ($($name:ident = $value:literal;)*) => {
        $(pub const $name: u32 = $value;)*
        const NAMES: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// The name of the enumerator that has this prefix and this value.
pub fn name_of(prefix: &str, value: u32) -> Option<&'static str> {
    NAMES.iter().find(|it| it.1 == value && it.0.starts_with(prefix)).map(|it| it.0)
}

include!("generated.rs");
