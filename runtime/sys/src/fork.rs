//! Noticing a `fork` without a system call, and starting afresh after one.

use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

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

/// A value that each process makes for itself at its first use, and never drops. A forked child leaves
/// its parent's alone, since a thread that the child lacks may hold a lock in it.
#[derive(Default)]
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    /// One that no process has used yet.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// The calling process's value.
    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or one of the boxes below, which are never freed.
            if let Some((generation, value)) = unsafe { current.as_ref() }
                && !generation.has_forked()
            {
                return value;
            }
            // The loser of a race leaks its value.
            let new = Box::into_raw(Box::new((Generation::current(), T::default())));
            _ = self.0.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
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
