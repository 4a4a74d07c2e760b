//! Ends the device processes as the very last act of a program that exits.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::ending::Life;
use crate::lock;

static LIVES: Mutex<Vec<Weak<Life>>> = Mutex::new(Vec::new());
/// The thread that has ended them, or zero.
static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);

pub fn end_with_program(life: &Arc<Life>) {
    let mut lives = lock(&LIVES);
    lives.retain(|life| life.strong_count() > 0);
    lives.push(Arc::downgrade(life));
}

/// Other threads' kernels are cut short by the exit. Reporting that would change the exit status.
pub fn wait_if_program_is_ending() {
    let exiting = EXITING_THREAD.load(Ordering::Acquire);
    if exiting != 0 && exiting != rustix::thread::gettid().as_raw_pid() {
        loop {
            // SAFETY: the call has no preconditions.
            unsafe { libc::pause() };
        }
    }
}

/// Runs among the libraries' destructors, some of which may still launch kernels. A handler that is
/// registered now runs after them all.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    unsafe extern "C" {
        fn __cxa_atexit(
            handler: extern "C" fn(),
            argument: *mut c_void,
            owner: *mut c_void,
        ) -> c_int;
    }
    extern "C" fn register() {
        // SAFETY: this library is never unloaded. With no owner, the handler is not run as part of it.
        unsafe { __cxa_atexit(end_all, std::ptr::null_mut(), std::ptr::null_mut()) };
    }
    register
};

extern "C" fn end_all() {
    // In a forked child the lock may be held for ever. The processes die with their program anyway.
    let Ok(lives) = LIVES.try_lock() else { return };
    let ours =
        || lives.iter().filter_map(Weak::upgrade).filter(|life| !life.generation.has_forked());
    EXITING_THREAD.store(rustix::thread::gettid().as_raw_pid(), Ordering::Release);
    ours().for_each(|life| life.ask_to_end());
    ours().for_each(|life| life.ensure_end());
}
