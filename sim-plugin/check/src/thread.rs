//! What the checker keeps for each thread of the program.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::host::Cache;
use crate::notes::{Construct, Queued};
use crate::order::Strand;

#[derive(Default)]
pub struct Thread {
    pub cache: Cache,
    pub strand: Strand,
    /// The construct that it is running.
    pub construct: Option<Construct>,
    pub queued: Queued,
}

/// Stands for the thread's record while that is in use, and once it is gone.
const UNAVAILABLE: *mut Thread = std::ptr::dangling_mut();

thread_local! {
    static THREAD: Cell<*mut Thread> = const { Cell::new(null_mut()) };
}

/// Set in a forked child that cannot trust what it has inherited.
pub static IS_OFF: AtomicBool = AtomicBool::new(false);

/// Runs `work` on this thread's record, unless the checker itself or a signal has led here.
#[inline]
pub fn with<T>(work: impl FnOnce(&mut Thread) -> T) -> Option<T> {
    THREAD.with(|slot| {
        let thread = slot.replace(UNAVAILABLE);
        if thread == UNAVAILABLE || IS_OFF.load(Relaxed) {
            return None;
        }
        let thread = if thread.is_null() { create() } else { thread };
        // SAFETY: nothing else has the record while it is out of its slot.
        let outcome = catch_unwind(AssertUnwindSafe(|| work(unsafe { &mut *thread })));
        slot.set(thread);
        Some(outcome.unwrap_or_else(|_| crate::wording::give_up(format_args!("go on after a bug"))))
    })
}

/// The same for work that may make system calls, which the program must not notice in `errno`.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own.
    unsafe {
        let before = *libc::__errno_location();
        let outcome = work();
        *libc::__errno_location() = before;
        outcome
    }
}

#[cold]
fn create() -> *mut Thread {
    unsafe extern "C" fn end(thread: *mut c_void) {
        THREAD.set(UNAVAILABLE);
        // SAFETY: the key holds the box below.
        unsafe { Box::from_raw(thread.cast::<Thread>()) }.strand.end();
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let thread = Box::into_raw(Box::<Thread>::default());
    // SAFETY: `end` takes the value that is stored here. Without a key the record is merely kept.
    unsafe {
        let key = KEY.get_or_init(|| {
            let mut key = 0;
            (libc::pthread_key_create(&mut key, Some(end)) == 0).then_some(key)
        });
        key.map(|key| libc::pthread_setspecific(key, thread.cast()));
    }
    thread
}
