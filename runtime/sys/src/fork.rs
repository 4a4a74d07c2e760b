//! Noticing a `fork` without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made something from the children that inherit it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// That of the calling process.
    #[inline]
    pub fn current() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: the handler only changes a word.
        COUNTING.call_once(|| unsafe { in_child(count) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the calling process is a forked child of this one.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// Has every forked child call `handler` before its `fork` returns.
///
/// # Safety
/// The child has no other thread, so the handler must not wait for anything that one could hold.
pub unsafe fn in_child(handler: extern "C" fn()) {
    // SAFETY: the caller's promise.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}
