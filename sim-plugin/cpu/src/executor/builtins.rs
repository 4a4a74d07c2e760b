//! The routines that mean something else on a device than on the host.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, RwLock};

use rustix::mm::{MprotectFlags, mprotect};
use simrun_sys::{Access, Mapping, PAGE, lock, read, write};

use super::crash;
use super::image::ParsedImage;
use super::teams;
use crate::failure::Cause;

/// What kernels can ask about their device.
#[derive(Default)]
pub struct DeviceState {
    number: AtomicU32,
    count: AtomicU32,
    indirect_calls: RwLock<Vec<(usize, usize)>>,
}

impl DeviceState {
    pub fn set_identity(&self, number: u32, count: u32) {
        self.number.store(number, Ordering::Relaxed);
        self.count.store(count, Ordering::Relaxed);
    }

    pub fn set_indirect_calls(&self, table: Vec<(usize, usize)>) {
        *write(&self.indirect_calls) = table;
    }

    pub fn indirect_call(&self, host_address: usize) -> Option<usize> {
        let table = read(&self.indirect_calls);
        table.binary_search_by_key(&host_address, |pair| pair.0).ok().map(|index| table[index].1)
    }
}

/// A routine that gets its device, and then the first argument of the call.
type DeviceRoutine = extern "C" fn(&DeviceState, usize) -> usize;

const PER_DEVICE: [(&str, DeviceRoutine); 5] = [
    ("omp_get_device_num", device_number),
    ("omp_get_num_devices", device_count),
    ("omp_get_initial_device", device_count),
    ("omp_is_initial_device", is_initial_device),
    ("__llvm_omp_indirect_call_lookup", indirect_call_lookup),
];

const THUNK_BYTES: usize = 32;

/// The routines of one device.
///
/// Devices in one process share libomp's threads, so a thread cannot tell which device it works for.
/// Each device's images are therefore bound to thunks of their own, which pass the device's state.
pub struct Builtins {
    /// A thunk for each routine in `PER_DEVICE`.
    code: Mapping,
    pub device: Box<DeviceState>,
}

impl Builtins {
    pub fn new() -> io::Result<Self> {
        let (device, code) =
            (Box::<DeviceState>::default(), Mapping::private(0, PAGE, Access::Full)?);
        // SAFETY: the page is new, and this function's own.
        let page = unsafe { std::slice::from_raw_parts_mut(code.start() as *mut u8, PAGE) };
        for (room, (_, target)) in page.chunks_mut(THUNK_BYTES).zip(PER_DEVICE) {
            let instructions = [
                &[0x48, 0x89, 0xfe][..], // mov rsi, rdi
                &[0x48, 0xbf],           // mov rdi, device
                &(&raw const *device).expose_provenance().to_le_bytes(),
                &[0x48, 0xb8], // mov rax, target
                &(target as usize).to_le_bytes(),
                &[0xff, 0xe0], // jmp rax
            ]
            .concat();
            room[..instructions.len()].copy_from_slice(&instructions);
        }
        // SAFETY: nothing writes to the page again.
        unsafe { mprotect(code.start() as _, PAGE, MprotectFlags::READ | MprotectFlags::EXEC) }?;
        Ok(Self { code, device })
    }

    /// The device's own version of a routine.
    pub fn find(&self, name: &str) -> Option<usize> {
        let function = match name {
            "__cxa_atexit" => add_exit_handler as *const (),
            "exit" | "_exit" | "_Exit" | "quick_exit" => exit as *const (),
            _ => {
                // Fortran adds an underscore to a routine that is declared `external`.
                let plain = name.strip_suffix('_').unwrap_or(name);
                let index = PER_DEVICE.iter().position(|it| it.0 == plain);
                let own = index.map(|index| self.code.start() + index * THUNK_BYTES);
                return own.or_else(|| teams::find(name)).or_else(|| find_for_flang(name));
            }
        };
        Some(function as usize)
    }
}

/// Whether the device's version of a routine has to do with teams, which are built on libomp.
pub fn needs_openmp(name: &str) -> bool {
    teams::find(name).is_some() || find_for_flang(name).is_some()
}

/// The address that imports of the offload runtime's routines are bound to. An image that merely
/// names one loads, and a kernel that calls one fails.
pub fn host_only_routine() -> usize {
    extern "C" fn refuse() -> ! {
        crash::end(Cause::HostOnlyRoutine, None)
    }
    refuse as *const () as usize
}

extern "C" fn device_number(device: &DeviceState, _: usize) -> usize {
    device.number.load(Ordering::Relaxed) as usize
}

extern "C" fn device_count(device: &DeviceState, _: usize) -> usize {
    device.count.load(Ordering::Relaxed) as usize
}

extern "C" fn is_initial_device(_: &DeviceState, _: usize) -> usize {
    0
}

extern "C" fn indirect_call_lookup(device: &DeviceState, function: usize) -> usize {
    device.indirect_call(function).unwrap_or(function)
}

extern "C" fn exit(status: c_int) -> ! {
    crash::end(Cause::Exit(status), None)
}

struct ExitHandler {
    function: usize,
    argument: u64,
    /// An address in the image that registered it.
    owner: usize,
}

/// The images' exit handlers. The C library must not get them, since it would run them at exit
/// while host destructors still launch kernels.
static EXIT_HANDLERS: Mutex<Vec<ExitHandler>> = Mutex::new(Vec::new());

extern "C" fn add_exit_handler(function: usize, argument: u64, owner: usize) -> c_int {
    let owner = if owner == 0 { function } else { owner };
    let mut handlers = lock(&EXIT_HANDLERS);
    handlers.push(ExitHandler { function, argument, owner });
    0
}

/// Removes the latest exit handler of the image at these addresses, and gives it with its argument.
pub fn take_exit_handler(image: &Range<usize>) -> Option<(usize, u64)> {
    let mut handlers = lock(&EXIT_HANDLERS);
    let latest = handlers.iter().rposition(|handler| image.contains(&handler.owner))?;
    let handler = handlers.remove(latest);
    Some((handler.function, handler.argument))
}

/// The routines with which flang's kernels, which are compiled as for a GPU, begin and end.
fn find_for_flang(name: &str) -> Option<usize> {
    match name {
        "__kmpc_target_init" => Some(begin_kernel as *const () as usize),
        "__kmpc_target_deinit" => Some(end_kernel as *const () as usize),
        _ => None,
    }
}

/// What an image's own copy of Fortran's runtime gets in place of an import, if it differs.
pub(crate) fn find_for_fortran(name: &str, image: &ParsedImage<'_>) -> Option<usize> {
    let has_output = || image.exports().any(|(name, _)| name == "_FortranAioEndIoStatement");
    (name == "isatty" && has_output()).then_some(is_terminal as *const () as usize)
}

/// Claims that standard output is a terminal. Fortran's runtime then writes out each statement at
/// once, and otherwise buffers output until it is unloaded.
extern "C" fn is_terminal(descriptor: c_int) -> c_int {
    // SAFETY: it accepts any number.
    if descriptor == libc::STDOUT_FILENO { 1 } else { unsafe { libc::isatty(descriptor) } }
}

/// Tells the calling thread to run the region. On a GPU, the others would wait here for work.
extern "C" fn begin_kernel() -> c_int {
    -1
}

extern "C" fn end_kernel() {}
