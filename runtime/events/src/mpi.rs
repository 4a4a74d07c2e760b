//! The tables through which the checker and the virtual devices reach `libsimrun_mpi.so`, the library
//! that stands between a program and its MPI. Whichever of them comes first loads it.

use std::ffi::CStr;
use std::path::Path;

use simrun_sys::loaded::{self, Handle};

use crate::checker::BufferUse;
use crate::findings::{AccessKind, AddressKind, RawFinding, Stack, UNTESTED_STATUS, address};
use crate::tally;

/// The library's file, in the runtime folder.
pub const FILE: &str = "libsimrun_mpi.so";

/// What the checker does with MPI's buffers. Each `caller` is the address that the program's call returns to.
#[repr(C)]
pub struct Checker {
    /// Whether it needs to hear of any of these host bytes.
    pub watches: extern "C" fn(address: usize, len: usize) -> bool,
    /// Takes a use of host bytes.
    pub on_host: extern "C" fn(address: usize, len: usize, how: BufferUse, caller: usize),
    /// Takes a use of `count` pieces of device memory, each given as its start and its end.
    pub on_device: unsafe extern "C" fn(
        pieces: *const [usize; 2],
        count: usize,
        how: BufferUse,
        caller: usize,
    ),
}

/// The memory of one kind of virtual device.
#[repr(C)]
pub struct DeviceMemory {
    /// Whether an address belongs to one of these devices, even if nothing is allocated there.
    pub holds: extern "C" fn(address: usize) -> bool,
    /// Where the host can use some bytes, or zero unless one live object has them all.
    pub view: extern "C" fn(address: usize, len: usize) -> usize,
    /// Learns that MPI has written some bytes through their view.
    pub note_written: extern "C" fn(address: usize, len: usize),
    /// Ends the program with the finding for a buffer, unless that is suppressed.
    pub refuse: extern "C" fn(buffer: &RefusedBuffer),
}

/// Device memory that MPI must not use.
#[repr(C)]
pub struct RefusedBuffer {
    /// Its first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
    /// Whether MPI would write them.
    pub is_write: bool,
    /// Whether MPI takes device addresses at all. If so, no live object holds these bytes.
    pub is_gpu_aware: bool,
}

impl RefusedBuffer {
    /// Its finding, with the calling thread's stack. `place` is what its first byte is to its device.
    pub fn finding(&self, place: AddressKind) -> RawFinding {
        let Self { address, len, is_write, is_gpu_aware } = *self;
        let raw = if is_gpu_aware {
            let verb = if place.is_inside() { "reaches" } else { "is in" };
            address::misuse(&format!("an MPI buffer of {len} bytes {verb}"), address, place)
        } else {
            let kind = if is_write { AccessKind::Write } else { AccessKind::Read };
            RawFinding {
                message: "MPI was given device memory, and it is not GPU-aware".into(),
                help: Some(
                    "if the MPI that you use on GPUs is GPU-aware, run with `--gpu-aware-mpi`; otherwise pass the host's copy of the data, and keep that current with `target update`".into(),
                ),
                ..address::host_access(kind, address, place)
            }
        };
        RawFinding { stack: Stack::of_caller(), fails_operation: true, ..raw }
    }
}

/// Whether an object is an MPI library, or its interface for Fortran or C++.
pub fn is_library(object: &loaded::Object) -> bool {
    object.is_named(&["libmpi"])
}

/// Has the checker hear of MPI's buffers from now on, if the program has loaded an MPI library.
/// `folder` is the runtime folder. Calling it again takes in the libraries that were loaded since.
pub fn attach_checker(folder: &Path, checker: &'static Checker) {
    attach(folder, c"simrun_mpi_attach_checker", checker);
}

/// Likewise has MPI's buffers looked for in the memory of some devices.
pub fn attach_devices(folder: &Path, memory: &'static DeviceMemory) {
    attach(folder, c"simrun_mpi_attach_devices", memory);
}

fn attach<T>(folder: &Path, function: &CStr, table: &'static T) {
    if loaded::find_map(|object| is_library(&object).then_some(())).is_none() {
        return;
    }
    // SAFETY: the library is Simrun's, and its function takes this table.
    let function = unsafe {
        let library = Handle::open(folder.join(FILE).as_os_str(), libc::RTLD_LOCAL);
        library.and_then(|it| {
            it.bind::<extern "C" fn(&'static T)>(function).ok_or_else(|| FILE.into())
        })
    };
    function.unwrap_or_else(|cause| stop_untested(&format!("cannot follow MPI's calls: {cause}")))(
        table,
    )
}

/// Ends a program whose use of MPI cannot be tested.
pub fn stop_untested(cause: &str) -> ! {
    tally::count(tally::Count::DeviceFailures);
    simrun_sys::print("error", cause);
    // SAFETY: ending the process has no preconditions.
    unsafe { libc::_exit(UNTESTED_STATUS) }
}
