//! The routines that mean something else on a device than on the host.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};

use crate::crash::{self, Cause};
use crate::thunks::{Target, Thunks};
use crate::{flang, teams};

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
        *self.indirect_calls.write().unwrap_or_else(PoisonError::into_inner) = table;
    }

    pub fn indirect_call(&self, host_address: usize) -> Option<usize> {
        let table = self.indirect_calls.read().unwrap_or_else(PoisonError::into_inner);
        table.binary_search_by_key(&host_address, |pair| pair.0).ok().map(|index| table[index].1)
    }
}

const PER_DEVICE: [(&str, Target<DeviceState>); 5] = [
    ("omp_get_device_num", device_number),
    ("omp_get_num_devices", device_count),
    ("omp_get_initial_device", device_count),
    ("omp_is_initial_device", is_initial_device),
    ("__llvm_omp_indirect_call_lookup", indirect_call_lookup),
];

pub struct Builtins(Thunks<DeviceState>);

impl Builtins {
    pub fn new() -> io::Result<Self> {
        Thunks::new(DeviceState::default(), PER_DEVICE.iter().map(|(_, target)| *target)).map(Self)
    }

    pub fn device(&self) -> &DeviceState {
        self.0.context()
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
                let own = index.map(|index| self.0.entry(index));
                return own.or_else(|| teams::find(name)).or_else(|| flang::find(name));
            }
        };
        Some(function as usize)
    }
}

/// Whether the device's version of a routine has to do with teams, which are built on libomp.
pub fn needs_openmp(name: &str) -> bool {
    teams::find(name).is_some() || flang::find(name).is_some()
}

/// What stands in for the offload runtime's routines, so that an image that merely names one loads.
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

/// Kept from the C library, which would run them at exit while host destructors still launch kernels.
static EXIT_HANDLERS: Mutex<Vec<ExitHandler>> = Mutex::new(Vec::new());

extern "C" fn add_exit_handler(function: usize, argument: u64, owner: usize) -> c_int {
    let owner = if owner == 0 { function } else { owner };
    let mut handlers = EXIT_HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
    handlers.push(ExitHandler { function, argument, owner });
    0
}

/// Removes the latest exit handler of the image at these addresses, and gives it with its argument.
pub fn take_exit_handler(image: &Range<usize>) -> Option<(usize, u64)> {
    let mut handlers = EXIT_HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
    let latest = handlers.iter().rposition(|handler| image.contains(&handler.owner))?;
    let handler = handlers.remove(latest);
    Some((handler.function, handler.argument))
}
