//! Every primitive that the channel synchronises with, so that `sync_loom.rs` can replace them.

pub use std::hint::spin_loop as pause;
pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
pub use std::thread::yield_now;

use rustix::thread::futex;
pub use simrun_sys::thread::spawn;

/// Default values that take no memory until they are used.
///
/// # Safety
/// All zeros must be the default.
pub unsafe fn zeroed<T: Default>(len: usize) -> Box<[T]> {
    // SAFETY: the caller's promise.
    unsafe { Box::new_zeroed_slice(len).assume_init() }
}

/// Sleeps while `word` holds `expected`. May return early. Works between processes.
pub fn sleep(word: &AtomicU32, expected: u32) {
    let _ = futex::wait(word, futex::Flags::empty(), expected, None);
}

/// Wakes everyone who sleeps on `word`.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
