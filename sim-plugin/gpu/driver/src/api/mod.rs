//! The exported functions. Their callers owe them what `cuda.h` asks for each pointer.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the signatures are NVIDIA's")]

use std::ffi::{CStr, c_char};

use crate::cuda::Outcome;
use crate::cuda::status::INVALID_VALUE;

/// Exports functions whose bodies get the locked driver once the call is admitted, and lists them.
macro_rules! api {
    ($($(#[$doc:meta])* fn $name:ident($driver:pat $(, $parameter:ident: $type:ty)*) $body:block)*) => {
        $(
            $(#[$doc])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
                crate::driver::call(stringify!($name), |$driver| {
                    $body;
                    Ok(())
                })
            }
        )*

        pub(super) const SIGNATURES: &[super::Signature] = &[$((stringify!($name), &[$(size_of::<$type>()),*])),*];
    };
}

mod code;
mod devices;
mod memory;
mod simrun;
mod streams;

/// A function's name, and the size of each of its parameters.
type Signature = (&'static str, &'static [usize]);

/// The functions that work on the driver's state, for a test to compare with `cuda.h`.
pub fn signatures() -> Vec<Signature> {
    [
        code::SIGNATURES,
        devices::SIGNATURES,
        memory::SIGNATURES,
        simrun::SIGNATURES,
        streams::SIGNATURES,
    ]
    .concat()
}

/// Where a function puts a result. It is null, or writable during the call.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: only a C caller makes a value of this type, and it answers for the pointer.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For a result that the caller may decline with a null pointer.
    fn offer(self, value: T) {
        _ = self.set(value);
    }
}

/// A C string that lasts for the call, or null.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn get(&self) -> Outcome<&str> {
        // SAFETY: only a C caller makes a value of this type, and it answers for the pointer.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        text.and_then(|text| text.to_str().ok()).ok_or(INVALID_VALUE)
    }
}

/// Puts as much of a text as fits into a buffer, with a zero after it.
///
/// # Safety
/// The buffer must be null, or have `len` bytes.
unsafe fn write_text(buffer: *mut u8, len: usize, text: &str) {
    let Some(room) = len.checked_sub(1).filter(|_| !buffer.is_null()) else { return };
    let len = text.floor_char_boundary(room);
    // SAFETY: the caller's promise.
    unsafe {
        buffer.copy_from(text.as_ptr(), len);
        buffer.add(len).write(0);
    }
}
