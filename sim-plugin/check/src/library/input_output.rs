//! Unformatted input and output: files, sockets and the streams of C and C++.

use simrun_sys::intercept::{Call, Hook};

use super::hook::{copies, is_watching, plain_name, writes};
use super::strings;

/// The symbols of libstdc++'s streams.
mod stream {
    pub const WRITE: &str = "_ZNSo5writeEPKcl";
    /// `std::__ostream_insert`, which an inlined `operator<<` calls.
    pub const INSERT: &str =
        "_ZSt16__ostream_insertIcSt11char_traitsIcEERSt13basic_ostreamIT_T0_ES6_PKS3_l";
    /// `operator<<` for a `const char *`.
    pub const INSERT_STRING: &str = "_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc";
    pub const READ: &str = "_ZNSi4readEPcl";
    pub const READ_SOME: &str = "_ZNSi8readsomeEPcl";
}

/// The hook for a symbol, if it is one of these functions.
pub fn hook(symbol: &str) -> Option<Hook> {
    let (name, is_fortified) = plain_name(symbol);
    // SAFETY: each arm follows the prototype of its functions, of which none has over six arguments.
    unsafe {
        Some(match name {
            "write" | "pwrite" | "pwrite64" | "send" | "sendto" => {
                Box::new(|call| copies(call.argument(1), call.argument(2), call.caller()))
            }
            "fwrite" => Box::new(|call| {
                copies(
                    call.argument(0),
                    call.argument(1).saturating_mul(call.argument(2)),
                    call.caller(),
                )
            }),
            "writev" | "pwritev" | "pwritev64" | "pwritev2" => {
                Box::new(|call| vector(call, usize::MAX, copies))
            }
            "read" | "pread" | "pread64" | "recv" | "recvfrom" => Box::new(|call| {
                // With `MSG_TRUNC`, the result may be more than the buffer has room for.
                let len = forward_for_count(call).min(call.argument(2));
                writes(call.argument(1), len, call.caller());
            }),
            "readv" | "preadv" | "preadv64" | "preadv2" => Box::new(|call| {
                let len = forward_for_count(call);
                vector(call, len, writes);
            }),
            // The fortified form has the buffer's size before that of an element.
            "fread" => Box::new(move |call| {
                let len = call.forward(6) * call.argument(1 + usize::from(is_fortified));
                writes(call.argument(0), len, call.caller());
            }),
            "fgets" => Box::new(|call| strings::write_string(call.forward(6), call)),
            "getline" | "getdelim" => Box::new(|call| {
                if let len @ 1.. = forward_for_count(call) {
                    writes(*(call.argument(0) as *const usize), len + 1, call.caller());
                }
            }),
            // An inlined `operator<<` has just called `strlen`, and one mistake must give one finding.
            stream::INSERT => Box::new(|call| {
                if strings::LAST_READ.take() != call.argument(1) {
                    copies(call.argument(1), call.argument(2), call.caller());
                }
                call.forward_unhooked(3);
            }),
            stream::WRITE => Box::new(|call| {
                copies(
                    call.argument(1),
                    (call.argument(2) as isize).max(0) as usize,
                    call.caller(),
                );
                call.forward_unhooked(3);
            }),
            stream::INSERT_STRING => Box::new(|call| {
                strings::read_string(call.argument(1), usize::MAX, call);
                call.forward_unhooked(2);
            }),
            stream::READ | stream::READ_SOME => Box::new(|call| {
                call.forward_unhooked(3);
                // A stream starts with the pointer to its virtual functions and the value of `gcount`.
                let [_, len] = *(call.argument(0) as *const [usize; 2]);
                writes(call.argument(1), len, call.caller());
            }),
            _ => {
                let len = extracted_bytes(name)?;
                Box::new(move |call| {
                    let stream = call.forward(2);
                    if !has_failed(stream) {
                        writes(call.argument(1), len, call.caller());
                    }
                })
            }
        })
    }
}

/// Forwards a call whose result is a number of bytes, or negative after an error.
///
/// # Safety
/// The function must have six arguments at most.
unsafe fn forward_for_count(call: &mut Call) -> usize {
    // SAFETY: the caller's promise.
    (unsafe { call.forward(6) } as isize).max(0) as usize
}

/// Reports the first `len` bytes of the `iovec`s that are a call's second and third arguments.
///
/// # Safety
/// The call must have those.
unsafe fn vector(call: &Call, mut len: usize, report: fn(usize, usize, usize)) {
    // SAFETY: the caller's promise.
    let (parts, count) =
        unsafe { (call.argument(1) as *const libc::iovec, call.argument(2) as i32) };
    for index in (0..count).take_while(|_| is_watching() && !parts.is_null()) {
        // SAFETY: the caller's promise.
        let part = unsafe { *parts.add(index as usize) };
        report(part.iov_base.addr(), part.iov_len.min(len), call.caller());
        len = len.saturating_sub(part.iov_len);
    }
}

/// The size of the number that a symbol reads, if it is a form of `std::istream::operator>>`.
fn extracted_bytes(symbol: &str) -> Option<usize> {
    let inner = || symbol.strip_prefix("_ZNSi10_M_extractI")?.strip_suffix("EERSiRT_");
    Some(match symbol.strip_prefix("_ZNSirsER").or_else(inner)? {
        "b" => 1,
        "s" | "t" => 2,
        "i" | "j" | "f" => 4,
        "l" | "m" | "x" | "y" | "d" => 8,
        "e" => 16,
        _ => return None,
    })
}

/// Whether a stream's `failbit` is set.
///
/// # Safety
/// It must be one of libstdc++'s `std::istream`s.
unsafe fn has_failed(stream: usize) -> bool {
    /// The offset of the state in `std::ios_base`.
    const STATE: usize = 32;
    const FAIL_BIT: u32 = 4;
    // SAFETY: the caller's promise. The offset of a virtual base lies three words before the functions.
    unsafe {
        let base = stream.wrapping_add_signed(*(*(stream as *const *const isize)).sub(3));
        *((base + STATE) as *const u32) & FAIL_BIT != 0
    }
}
