//! The table through which the runtime and the virtual device reach the checker, the library that
//! `simrun cc --check` links into a program.

use std::ffi::{CStr, c_char, c_int, c_void};

use serde::Deserialize;
use simrun_plugin_api::{DeviceAddr, HostAddr, Reporter};
use simrun_sys::loaded;
use smallvec::SmallVec;

use crate::findings::SourceFrame;
use crate::{Event, VERSION};

/// The file of the checker, in the runtime folder.
pub const CHECKER_FILE: &str = "libsimrun_check.so";
/// The symbol of the checker's `static` [`Checker`].
pub const CHECKER_SYMBOL: &CStr = c"simrun_checker";
/// The symbol of its `static` [`GpuChecker`].
pub const GPU_CHECKER_SYMBOL: &CStr = c"simrun_gpu_checker";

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
    /// Wherever kernels run: fills in the code of a check. Returns whether it could.
    pub inline_check: extern "C" fn(&mut InlineCheck) -> bool,
}

/// Machine code that a kernel can jump to instead of calling the hook for a load or a store.
///
/// It takes the address in `rdi`, may change the registers that a call may, and jumps back.
#[repr(C)]
pub struct InlineCheck {
    /// The bytes of the access, or zero if their number is in `rsi`.
    pub len: usize,
    /// Whether it is a store.
    pub is_write: bool,
    /// The distance from the start of the code to the instruction after the call.
    pub back: i32,
    /// The code, which is valid only in the process that has asked for it.
    pub code: [u8; Self::CODE_BYTES],
}

impl InlineCheck {
    /// The room for the code.
    pub const CODE_BYTES: usize = 192;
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
        // The checker follows each allocation, so those of a growing vector would cost more than the event.
        let bytes = postcard::to_extend(event, SmallVec::<[u8; 512]>::new())
            .expect("every event has an encoding");
        // SAFETY: the bytes are valid for their length.
        unsafe { (self.event)(bytes.as_ptr(), bytes.len(), runtime) }
    }
}

/// The checker's functions for the virtual GPU's driver.
#[repr(C)]
pub struct GpuChecker {
    /// Gives a number to an instruction. [`Self::number`] encodes its source lines.
    pub number_instruction: unsafe extern "C" fn(bytes: *const u8, len: usize) -> usize,
    /// Gives a handle for the kernel that the calling thread's construct is launching, or null if the
    /// checker does not follow it. Any threads may use the handle at once.
    pub begin_kernel: extern "C" fn() -> *mut c_void,
    /// Takes an access of that kernel.
    pub access: unsafe extern "C" fn(kernel: *mut c_void, access: &GpuAccess),
    /// Releases the handle.
    pub end_kernel: unsafe extern "C" fn(kernel: *mut c_void),
}

/// An access that the virtual GPU has found to be within bounds.
#[repr(C)]
pub struct GpuAccess {
    /// Its first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
    /// Whether it is a store.
    pub is_write: bool,
    /// Whether it is atomic.
    pub is_atomic: bool,
    /// Whether it has loaded poison and uses it.
    pub uses_poison: bool,
    /// The number of its instruction.
    pub instruction: usize,
}

impl GpuChecker {
    /// The number for an instruction with these source lines.
    pub fn number(&self, stack: &[SourceFrame]) -> usize {
        let bytes = postcard::to_allocvec(stack).expect("every stack has an encoding");
        // SAFETY: the bytes are valid for their length.
        unsafe { (self.number_instruction)(bytes.as_ptr(), bytes.len()) }
    }
}

/// What an uninstrumented library does with a buffer of the program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum BufferUse {
    /// It passes the bytes on without looking at them, so they may be undefined.
    Copy,
    /// It looks at their values.
    Compute {
        /// The size of each value, which is not zero. A value is undefined only if all its bytes are.
        element: usize,
    },
    /// It writes them.
    Write,
}

/// What [`Checker::send`] or [`GpuChecker::number`] has encoded.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// One of the checker's tables, if this process has loaded the checker. This takes no lock of the dynamic
/// loader's, which a library's constructor may hold while it waits for the caller's device.
///
/// # Safety
/// The symbol must have this type.
pub unsafe fn export<T>(symbol: &CStr) -> Option<&'static T> {
    let find = |it: loaded::Object| it.is_named(&[CHECKER_FILE]).then(|| it.export(symbol))?;
    // SAFETY: the caller's promise, and the checker is never unloaded.
    loaded::find_map(find).map(|address| unsafe { &*(address as *const T) })
}
