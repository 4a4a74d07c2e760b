//! OMPT: the core's events as a tool's callbacks for devices.
//!
//! libomp finds and starts the tool. Connecting starts libomp, so it waits for the first construct
//! or device routine, which would start libomp anyway. No callback is made while the core holds a
//! lock, since a tool may call the OpenMP API: what happens under one is kept until the thread has
//! let go.

mod devices;
mod operations;
mod tool;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use simrun_core::{Detail, Event};
use simrun_sys::libomp;

use self::operations::Call;
use crate::environment;
use crate::instance::runtime;

const UNASKED: u8 = 0;
const NO_TOOL: u8 = 1;
const CONNECTED: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNASKED);
static LIBRARIES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// It has no destructor, since programs offload after those have run.
    static CURRENT: Cell<*const Call> = const { Cell::new(std::ptr::null()) };
}

fn is_connected() -> bool {
    STATE.load(Ordering::Acquire) == CONNECTED
}

/// Runs the body of an entry point that may use a device.
#[inline]
pub(crate) fn observed<T>(nowait: bool, body: impl FnOnce() -> T) -> T {
    let _call = if STATE.load(Ordering::Acquire) == NO_TOOL { None } else { Entry::new(nowait) };
    body()
}

/// Keeps a call current on its thread.
struct Entry {
    _call: Rc<Call>,
    outer: *const Call,
}

impl Entry {
    #[cold]
    fn new(nowait: bool) -> Option<Self> {
        // Racing threads each connect, so that no lock is held while a tool starts.
        if STATE.load(Ordering::Acquire) == UNASKED {
            tool::connect();
            _ = STATE.compare_exchange(UNASKED, NO_TOOL, Ordering::AcqRel, Ordering::Acquire);
        }
        is_connected().then(|| {
            // libomp crashes if it is asked for the task of a thread that it has not met.
            environment::needed(libomp::thread_number());
            let call = Rc::new(Call::new(nowait));
            Self { outer: CURRENT.replace(Rc::as_ptr(&call)), _call: call }
        })
    }
}

impl Drop for Entry {
    #[cold]
    fn drop(&mut self) {
        CURRENT.set(self.outer);
        devices::catch_up();
    }
}

fn tool_began() {
    runtime().listen(Detail::Timing);
    STATE.store(CONNECTED, Ordering::Release);
}

fn tool_ended() {
    STATE.store(NO_TOOL, Ordering::Release);
}

pub(crate) fn event(event: &Event<'_>) {
    if let (true, Event::Device(device, event)) = (is_connected(), event) {
        devices::note(*device, event);
        // SAFETY: it is null, or an `Entry` further up this thread's stack owns it.
        unsafe { CURRENT.get().as_ref() }.inspect(|call| call.note(*device, event));
    }
}

pub(crate) fn library_registered() {
    LIBRARIES.fetch_add(1, Ordering::Relaxed);
}

/// Devices end with the last library. libomp's own notice comes after the tool has ended.
pub(crate) fn library_unregistered() {
    let was_last = LIBRARIES.fetch_sub(1, Ordering::Relaxed) == 1;
    if is_connected() {
        if was_last {
            devices::finalize_all();
        }
        devices::catch_up();
    }
}
