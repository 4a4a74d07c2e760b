//! Arrays and text across the C table. Neither side ever frees the other's memory.

use std::borrow::Cow;
use std::ffi::c_void;

use super::Status;
use crate::{Error, ErrorKind, Result};

/// A borrowed array. Text is UTF-8, with no terminator.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Slice<T> {
    /// The first element; may be null if there is none.
    pub start: *const T,
    /// The number of elements.
    pub len: usize,
}

impl<T> Slice<T> {
    pub(super) fn of(items: &[T]) -> Self {
        Self { start: items.as_ptr(), len: items.len() }
    }

    /// # Safety
    /// The array must be valid for `'a`.
    pub(super) unsafe fn items<'a>(self) -> &'a [T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Slice<u8> {
    /// # Safety
    /// The text must be valid for `'a`.
    pub(super) unsafe fn text<'a>(self) -> Cow<'a, str> {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.items() })
    }
}

/// Where a plugin writes the cause of a failure. Valid during the call that receives it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TextSink {
    /// The first argument of `append`.
    pub context: *mut c_void,
    /// Adds text to the cause.
    pub append: unsafe extern "C" fn(*mut c_void, Slice<u8>),
}

/// Calls a function of the table with a sink, and turns its status and cause into a `Result`.
#[inline]
pub(super) fn checked(call: impl FnOnce(TextSink) -> Status) -> Result<()> {
    unsafe extern "C" fn append(message: *mut c_void, text: Slice<u8>) {
        // SAFETY: the context is the string below, and the plugin lends the text for this call.
        unsafe { (*message.cast::<String>()).push_str(&text.text()) }
    }

    let mut message = String::new();
    match call(TextSink { context: (&raw mut message).cast(), append }) {
        0 => Ok(()),
        status => Err(Error {
            kind: ErrorKind::from_repr(status & !super::INJECTED).unwrap_or(ErrorKind::Failed),
            message,
            is_injected: status & super::INJECTED != 0,
        }),
    }
}
