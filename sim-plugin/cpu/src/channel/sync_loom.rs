//! `sync.rs` under the model checker, with a futex made of loom's own parts.

use std::ffi::CStr;
use std::ops::Deref;

pub use loom::hint::spin_loop as pause;
pub use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use loom::sync::{Condvar, Mutex, atomic};
pub use loom::thread::yield_now;

/// A word, and the kernel's queue of those who sleep on it.
#[derive(Default)]
pub struct AtomicU32 {
    word: atomic::AtomicU32,
    queue: Mutex<()>,
    sleepers: Condvar,
}

impl Deref for AtomicU32 {
    type Target = atomic::AtomicU32;

    fn deref(&self) -> &Self::Target {
        &self.word
    }
}

pub fn sleep(word: &AtomicU32, expected: u32) {
    let queue = word.queue.lock().unwrap();
    if word.load(Ordering::Relaxed) == expected {
        drop(word.sleepers.wait(queue));
    }
}

pub fn wake(word: &AtomicU32) {
    let _queue = word.queue.lock().unwrap();
    word.sleepers.notify_all();
}

pub unsafe fn zeroed<T: Default>(len: usize) -> Box<[T]> {
    std::iter::repeat_with(T::default).take(len).collect()
}

/// Runs `job` on a thread of the model.
pub fn spawn(_name: &'static CStr, job: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    loom::thread::spawn(job);
    Ok(())
}
