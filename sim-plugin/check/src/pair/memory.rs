//! Looking at the program's bytes.

use std::ops::Range;

use simrun_events::findings::POISON;

/// Copies host bytes that may not be there: `map(alloc:)` promises nothing about them.
pub fn read_host(address: usize, buffer: &mut [u8]) -> Option<&[u8]> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as _, ..local };
    // SAFETY: the call writes only to the buffer, and fails on memory that is not there.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    if read < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
        // SAFETY: where a sandbox forbids the call, the program's clause has to be taken on trust.
        unsafe { buffer.as_mut_ptr().copy_from(address as *const u8, buffer.len()) };
        return Some(buffer);
    }
    (read as usize == buffer.len()).then_some(buffer)
}

/// # Safety
/// The bytes must be readable.
pub unsafe fn is_poison(bytes: Range<usize>) -> bool {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.start as *const u8, bytes.len()) };
    bytes.iter().fold(0, |changes, byte| changes | (byte ^ POISON)) == 0
}
