//! The table through which the runtime and the virtual device reach the checker, the library that
//! `simrun cc --check` links into a program.

use std::ffi::{CStr, c_char, c_int};

use simrun_plugin_api::{DeviceAddr, HostAddr, Reporter};

use crate::{Event, VERSION};

/// The file of the checker, in the runtime folder.
pub const CHECKER_FILE: &str = "libsimrun_check.so";
/// The checker's one symbol besides its hooks, a `static` [`Checker`].
pub const CHECKER_SYMBOL: &CStr = c"simrun_checker";

/// The checker's functions.
#[repr(C)]
pub struct Checker {
    /// The [`VERSION`] of the events that it reads. A program may come with another build's checker.
    pub version: u32,
    /// Takes an event, encoded as in a file, on the thread that caused it.
    pub event: unsafe extern "C" fn(bytes: *const u8, len: usize, runtime: &'static Runtime),
    /// In the program: gives the descriptor of the shadow memory that device processes share.
    pub shadow_memory: extern "C" fn() -> c_int,
    /// In a device process: opens that memory by its path. Returns 0 or an `errno`.
    pub attach: unsafe extern "C" fn(path: *const c_char, device: u32) -> c_int,
}

/// What the checker needs of the runtime.
#[repr(C)]
pub struct Runtime {
    /// Takes the checker's findings.
    pub reporter: Reporter,
    /// Where the program can read `len` bytes of the memory of a device, or null if it cannot.
    pub view: extern "C" fn(device: u32, address: DeviceAddr, len: usize) -> HostAddr,
}

impl Checker {
    /// Fails unless this checker reads the events of this build.
    pub fn check_version(&self) -> Result<&Self, String> {
        let cause = || {
            format!("{CHECKER_FILE} belongs to another release of Simrun: link the program again")
        };
        (self.version == VERSION).then_some(self).ok_or_else(cause)
    }

    /// Passes an event to the checker.
    pub fn send(&self, event: &Event<'_>, runtime: &'static Runtime) {
        let bytes = postcard::to_allocvec(event).expect("every event has an encoding");
        // SAFETY: the bytes are valid for their length.
        unsafe { (self.event)(bytes.as_ptr(), bytes.len(), runtime) }
    }
}

/// The event that [`Checker::send`] has encoded.
pub fn decode(bytes: &[u8]) -> Option<Event<'_>> {
    postcard::from_bytes(bytes).ok()
}
