//! Simrun's own threads inside a program.
//!
//! They can start while their creator holds the dynamic loader's lock. A thread of the standard
//! library cannot: it begins by registering a thread-local destructor, which takes that lock, so a
//! library constructor that waited for such a thread would wait for ever.
//!
//! They also do not keep the program alive. A process whose main thread calls `pthread_exit` ends
//! with its last thread, and ours never end, so [`end_with_program`] ends the process for it.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Once, OnceLock};
use std::time::Duration;

use crate::process::Status;
use crate::{fork, limits};

/// How many threads are running a job of [`spawn`], or have called [`mark_as_background`].
static RUNNING: AtomicUsize = AtomicUsize::new(0);

type Job = (&'static CStr, Box<dyn FnOnce() + Send>);

/// Runs `job` on a detached thread that takes none of the program's signals.
pub fn spawn(name: &'static CStr, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let job: *mut Job = Box::into_raw(Box::new((name, Box::new(job))));
    let mut thread = MaybeUninit::uninit();
    let [mut blocked, mut before] = [MaybeUninit::<libc::sigset_t>::uninit(); 2];
    // SAFETY: each value is filled before it is read, and either the thread or this function frees
    // the job.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // These are raised by the thread's own code, and kill without a word if blocked.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
        let error = libc::pthread_create(thread.as_mut_ptr(), std::ptr::null(), run, job.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        if error != 0 {
            drop(Box::from_raw(job));
            return Err(limits::explain(io::Error::from_raw_os_error(error)));
        }
        libc::pthread_detach(thread.assume_init());
    }
    Ok(())
}

/// The same, on a thread that then sleeps for ever. When any thread that has called libomp ends, libomp
/// shuts down the helper threads that run `nowait` constructs, and the next such construct crashes or hangs.
pub fn spawn_permanent(name: &'static CStr, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    spawn(name, || {
        job();
        loop {
            // SAFETY: it has no preconditions.
            unsafe { libc::pause() };
        }
    })
}

extern "C" fn run(job: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` gave up this box.
    let (name, job) = *unsafe { Box::from_raw(job.cast::<Job>()) };
    let _ = rustix::thread::set_name(name);
    RUNNING.fetch_add(1, SeqCst);
    job();
    RUNNING.fetch_sub(1, SeqCst);
    null_mut()
}

/// A key for a thread-specific value. Unlike a `thread_local!` with a destructor, it takes no lock of
/// the dynamic loader's, and works during `exit`.
pub struct Key {
    key: OnceLock<Option<libc::pthread_key_t>>,
    destructor: unsafe extern "C" fn(*mut c_void),
}

impl Key {
    /// A key whose destructor is called with a thread's value, unless that is null, when the thread ends.
    pub const fn new(destructor: unsafe extern "C" fn(*mut c_void)) -> Self {
        Self { key: OnceLock::new(), destructor }
    }

    /// Sets the calling thread's value. Returns false if the system has no keys left.
    ///
    /// # Safety
    /// The destructor must accept the value.
    pub unsafe fn set(&self, value: *const c_void) -> bool {
        let key = self.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: the destructor gets only the values that are set below.
            (unsafe { libc::pthread_key_create(&mut key, Some(self.destructor)) } == 0)
                .then_some(key)
        });
        // SAFETY: the key exists, and the value is the caller's promise.
        key.is_some_and(|key| unsafe { libc::pthread_setspecific(key, value) } == 0)
    }
}

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Declares that the calling thread, which [`spawn`] did not start, only ever works for other threads,
/// and so must not keep the program alive.
#[inline]
pub fn mark_as_background() {
    extern "C" fn on_thread_end(_: *mut c_void) {
        if IS_BACKGROUND.replace(false) {
            RUNNING.fetch_sub(1, SeqCst);
        }
    }
    static KEY: Key = Key::new(on_thread_end);
    // SAFETY: the destructor ignores the value.
    if !IS_BACKGROUND.get() && unsafe { KEY.set(std::ptr::dangling()) } {
        IS_BACKGROUND.set(true);
        RUNNING.fetch_add(1, SeqCst);
    }
}

/// Makes the process exit once our own threads and background threads are all that is left of it.
///
/// That cannot be while the calling thread lives, so nothing is looked at until it has ended.
pub fn end_with_program() {
    extern "C" fn in_child() {
        RUNNING.store(0, SeqCst);
        IS_BACKGROUND.set(false);
        end_with_program();
    }
    extern "C" fn on_thread_end(_: *mut c_void) {
        let _ = spawn(c"simrun-exit", exit_when_alone);
    }
    static KEY: Key = Key::new(on_thread_end);
    static WATCHING_FORKS: Once = Once::new();
    // SAFETY: the child's handler waits for nothing, and the destructor ignores the value.
    unsafe {
        KEY.set(std::ptr::dangling());
        WATCHING_FORKS.call_once(|| fork::in_child(in_child));
    }
}

fn exit_when_alone() {
    const LONGEST_PAUSE: Duration = Duration::from_millis(250);
    let mut pause = Duration::from_millis(1);
    loop {
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
        let ours = RUNNING.load(SeqCst);
        let Some(status) = Status::of(std::process::id()) else { continue };
        if status.is_zombie && status.threads == ours + 1 && RUNNING.load(SeqCst) == ours {
            break;
        }
    }
    // SAFETY: this is what glibc does when a program's last thread ends. Signals that were sent
    // meanwhile, and that no thread could take, are delivered first.
    unsafe {
        let mut none = MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), null_mut());
        libc::exit(0)
    }
}
