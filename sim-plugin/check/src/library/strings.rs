//! The C library's functions on strings and on memory, other than those that the compiler instruments.

use std::cell::Cell;

use simrun_sys::intercept::{Call, Hook};

use super::hook::{computes_with, copies, is_watching, plain_name, writes};
use crate::instrumentation::host;

const UNLIMITED: usize = usize::MAX;

thread_local! {
    /// The address of the last string whose read this thread has reported.
    pub static LAST_READ: Cell<usize> = const { Cell::new(0) };
}

/// The hook for a symbol, if it is one of these functions. A fortified form only has one more argument.
pub fn hook(symbol: &str) -> Option<Hook> {
    let (name, is_fortified) = plain_name(symbol);
    // SAFETY: each arm follows the prototype of its functions, and reads only what those may read.
    let hook: fn(&mut Call) = unsafe {
        match name {
            "strlen" | "strdup" | "strrchr" | "puts" | "fputs" => {
                |call| _ = read_string(call.argument(0), UNLIMITED, call)
            }
            "strnlen" | "strndup" => {
                |call| _ = read_string(call.argument(0), call.argument(1), call)
            }
            "strcpy" | "stpcpy" => |call| copy_string(call.argument(0), UNLIMITED, call),
            "strncpy" | "stpncpy" => |call| {
                read_string(call.argument(1), call.argument(2), call);
                writes(call.argument(0), call.argument(2), call.caller());
            },
            "strcat" => |call| append(UNLIMITED, call),
            "strncat" => |call| append(call.argument(2), call),
            "strcmp" | "strcoll" => |call| compare(call, UNLIMITED, |a, b| a != b || a == 0, true),
            "strncmp" => |call| compare(call, call.argument(2), |a, b| a != b || a == 0, true),
            "strcasecmp" => |call| compare(call, UNLIMITED, ends_without_case, true),
            "strncasecmp" => |call| compare(call, call.argument(2), ends_without_case, true),
            // These may be comparing structs, whose padding is undefined.
            "memcmp" | "bcmp" => |call| compare(call, call.argument(2), |a, b| a != b, false),
            "strchr" | "strchrnul" => {
                |call| search(call, UNLIMITED, |it| it == call.argument(1) as u8 || it == 0)
            }
            "memchr" => |call| search(call, call.argument(2), |it| it == call.argument(1) as u8),
            "strspn" => |call| search_set(call, false),
            "strcspn" | "strpbrk" => |call| search_set(call, true),
            "strstr" | "strcasestr" => |call| {
                let len = read_string(call.argument(1), UNLIMITED, call);
                let found = call.forward(2);
                let limit = if found == 0 { UNLIMITED } else { found + len - call.argument(0) };
                read_string(call.argument(0), limit, call);
            },
            "strtok" | "strtok_r" => |call| _ = read_string(call.argument(0), UNLIMITED, call),
            "atoi" | "atol" | "atoll" | "atof" | "strtol" | "strtoll" | "strtoul" | "strtoull"
            | "strtof" | "strtod" | "strtold" => |call| {
                let mut has_begun = false;
                search(call, UNLIMITED, |it| {
                    has_begun |= !it.is_ascii_whitespace();
                    has_begun && !it.is_ascii_alphanumeric() && !b"+-.".contains(&it)
                });
            },
            "memcpy" | "memmove" if is_fortified => copy_memory,
            "mempcpy" => copy_memory,
            "bcopy" => |call| {
                host::copy(call.argument(1), call.argument(0), call.argument(2), call.caller())
            },
            "memset" if is_fortified => {
                |call| writes(call.argument(0), call.argument(2), call.caller())
            }
            "bzero" | "explicit_bzero" => {
                |call| writes(call.argument(0), call.argument(1), call.caller())
            }
            "qsort" | "qsort_r" => |call| {
                let (array, len) =
                    (call.argument(0), call.argument(1).saturating_mul(call.argument(2)));
                copies(array, len, call.caller());
                writes(array, len, call.caller());
            },
            _ => return None,
        }
    };
    Some(Box::new(move |call| {
        if is_watching() {
            hook(call)
        }
    }))
}

fn copy_memory(call: &mut Call) {
    // SAFETY: the first arguments are in registers.
    unsafe { host::copy(call.argument(0), call.argument(1), call.argument(2), call.caller()) }
}

/// Reports the read of a string and its terminator, up to `limit` bytes. Returns its length.
///
/// # Safety
/// The address must be null or hold such a string.
pub unsafe fn read_string(address: usize, limit: usize, call: &Call) -> usize {
    if address == 0 {
        return 0;
    }
    // SAFETY: the caller's promise.
    let len = unsafe { libc::strnlen(address as _, limit.min(isize::MAX as usize)) };
    LAST_READ.set(address);
    computes_with(address, limit.min(len + 1), 1, call.caller());
    len
}

/// Reports that a call has written a string and its terminator.
///
/// # Safety
/// The address must be null or hold a string.
pub unsafe fn write_string(address: usize, call: &Call) {
    if address != 0 && is_watching() {
        // SAFETY: the caller's promise.
        writes(address, unsafe { libc::strlen(address as _) } + 1, call.caller());
    }
}

/// # Safety
/// The call's second argument must be a string, or have `limit` bytes.
unsafe fn copy_string(to: usize, limit: usize, call: &Call) {
    // SAFETY: the caller's promise.
    writes(to, unsafe { read_string(call.argument(1), limit, call) } + 1, call.caller());
}

/// # Safety
/// The call must be of `strcat` or `strncat`.
unsafe fn append(limit: usize, call: &Call) {
    // SAFETY: the caller's promise.
    unsafe {
        copy_string(call.argument(0) + read_string(call.argument(0), UNLIMITED, call), limit, call)
    }
}

/// How many bytes a function looks at if it stops at the first index that `is_last`, or after `limit`.
fn extent(limit: usize, is_last: impl FnMut(usize) -> bool) -> usize {
    (0..limit).position(is_last).map_or(limit, |last| last + 1)
}

/// # Safety
/// The call's first argument must be readable that far.
unsafe fn search(call: &Call, limit: usize, mut is_last: impl FnMut(u8) -> bool) {
    // SAFETY: the caller's promise.
    unsafe {
        let start = call.argument(0);
        computes_with(
            start,
            extent(limit, |at| is_last(*((start + at) as *const u8))),
            1,
            call.caller(),
        );
    }
}

/// # Safety
/// The call's first two arguments must be strings.
unsafe fn search_set(call: &Call, stops_inside: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        let set = call.argument(1);
        let set = std::slice::from_raw_parts(set as *const u8, read_string(set, UNLIMITED, call));
        search(call, UNLIMITED, |it| it == 0 || set.contains(&it) == stops_inside);
    }
}

/// # Safety
/// The call's first two arguments must be readable that far.
unsafe fn compare(call: &Call, limit: usize, is_last: impl Fn(u8, u8) -> bool, are_strings: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        let both = [call.argument(0), call.argument(1)];
        let len = extent(limit, |at| {
            is_last(*((both[0] + at) as *const u8), *((both[1] + at) as *const u8))
        });
        for start in both {
            if are_strings {
                computes_with(start, len, 1, call.caller())
            } else {
                copies(start, len, call.caller())
            }
        }
    }
}

fn ends_without_case(a: u8, b: u8) -> bool {
    !a.eq_ignore_ascii_case(&b) || a == 0
}
