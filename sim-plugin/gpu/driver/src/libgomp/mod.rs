//! Stands between a program from GCC and libgomp's offload functions.
//!
//! The auditor in `simrun/redirect` sends the program's calls here. Each goes on to libgomp, and on
//! the way the driver learns what no call of CUDA's would tell it: what a construct maps, and whether
//! the host is about to take the place of a device.

mod items;
mod layout;

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Once, OnceLock};

use simrun_sys::loaded::{self, Handle};

use crate::client::stop_untested;
use crate::driver::{Driver, guarded, is_forked_child};
use items::Items;
use layout::Layout;
pub use layout::{allocate_block, before_launch};

/// The device numbers by which GCC asks for the default device, and for the host after a false `if`.
const DEFAULT_DEVICE: c_int = -1;
const HOST: c_int = -2;
/// The flags of `GOMP_target_enter_exit_data`.
const NOWAIT: usize = 1;
const EXIT_DATA: usize = 2;

const REGISTERS: usize = 6;
/// The most arguments that a call can have. Only OpenACC's `wait` clause makes their number vary.
const MAX_ARGUMENTS: usize = 128;

/// One of libgomp's functions, as the auditor describes it.
#[repr(C)]
struct Function {
    address: usize,
    name: *const c_char,
}

/// Takes the place of the [`Function`] that `r11` points to.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn simrunEnterLibgomp() {
    // The directives let a finding's stack be followed through this frame to the construct.
    naked_asm!(
        ".cfi_startproc",
        "push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        ".cfi_adjust_cfa_offset 56",
        "mov rdi, r11; mov rsi, rsp; lea rdx, [rsp + 64]; mov rcx, [rsp + 56]",
        "call {}",
        "add rsp, 56",
        ".cfi_adjust_cfa_offset -56",
        "ret",
        ".cfi_endproc",
        sym enter,
    )
}

/// A call on its way to libgomp.
struct Call {
    function: usize,
    arguments: [usize; MAX_ARGUMENTS],
    /// An address in the program's instruction that made it.
    site: usize,
}

impl Call {
    /// # Safety
    /// The arguments must suit the function.
    unsafe fn make(&self) -> usize {
        /// A struct of this size is passed on the stack, just as its words would be one by one.
        #[repr(C)]
        struct Rest([usize; MAX_ARGUMENTS - REGISTERS]);
        type Any =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, Rest, ...) -> usize;
        let [a, b, c, d, e, f, rest @ ..] = self.arguments;
        // SAFETY: the caller's promise. A function ignores the arguments that it does not have.
        unsafe { std::mem::transmute::<usize, Any>(self.function)(a, b, c, d, e, f, Rest(rest)) }
    }
}

/// # Safety
/// The arguments must be those of a call of the function, in its registers and on the stack.
unsafe extern "C" fn enter(
    function: &Function,
    registers: &[usize; REGISTERS],
    stack: *const usize,
    return_address: usize,
) -> usize {
    // SAFETY: the auditor's names are C strings, and the caller answers for the rest.
    guarded(|| unsafe {
        let name = CStr::from_ptr(function.name).to_str().unwrap_or_default();
        let count = words_on_stack(name, |index| *stack.add(index));
        if count > MAX_ARGUMENTS - REGISTERS {
            stop_untested("a `wait` clause names more queues than the virtual GPU can pass on");
        }
        let mut arguments = [0; MAX_ARGUMENTS];
        arguments[..REGISTERS].copy_from_slice(registers);
        stack.copy_to(arguments[REGISTERS..].as_mut_ptr(), count);
        let call = Call { function: function.address, arguments, site: return_address - 1 };
        match Libgomp::holding(function.address).filter(|_| !is_forked_child()) {
            Some(libgomp) => libgomp.pass_on(name, call),
            None => call.make(),
        }
    })
}

/// How many of a call's arguments lie on the stack, whose words `word` reads.
fn words_on_stack(name: &str, word: impl Fn(usize) -> usize) -> usize {
    match name {
        "GOMP_target_ext" => 3,
        "GOMP_target_enter_exit_data" => 1,
        // The number of queues to wait for comes first, and is negative for all of them.
        "GOACC_enter_data" | "GOACC_enter_exit_data" => 1 + (word(0) as c_int).max(0) as usize,
        // Tags, each with its own operands, up to a tag of zero.
        "GOACC_parallel_keyed" => {
            let mut count = 0;
            while let tag @ 1.. = word(count) as u32 {
                let operand = tag as u16;
                count += 1 + match tag >> 28 {
                    1 => operand.count_ones() as usize,
                    2 => usize::from(operand == u16::MAX),
                    _ => operand.into(),
                };
            }
            count + 1
        }
        _ => 0,
    }
}

/// The device that a construct goes to.
#[derive(Clone, Copy)]
enum Target {
    OpenMp(c_int),
    /// The calling thread's current device.
    OpenAcc,
}

/// The functions of libgomp that the driver calls itself.
struct Libgomp {
    device_count: extern "C" fn() -> c_int,
    default_device: extern "C" fn() -> c_int,
    has_cancellation: extern "C" fn() -> c_int,
    is_present: extern "C" fn(usize, c_int) -> c_int,
    wait_for_dependences: unsafe extern "C" fn(usize),
    start_data: unsafe extern "C" fn(c_int, usize, *mut usize, *const usize, *const u16),
    end_data: extern "C" fn(),
    acc_device_number: extern "C" fn(c_int) -> c_int,
    acc_device_address: extern "C" fn(usize) -> usize,
    /// Whether it is from GCC 12 or later. How an older one lays out its mappings is not known.
    is_recent: bool,
}

impl Libgomp {
    fn holding(address: usize) -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Libgomp>> = OnceLock::new();
        let find = || {
            let library = Handle::of_loaded(loaded::containing(address)?.name.to_str().ok()?)?;
            // SAFETY: these are the functions' types, and the handle keeps the library loaded.
            unsafe {
                Some(Self {
                    device_count: library.bind(c"omp_get_num_devices")?,
                    default_device: library.bind(c"omp_get_default_device")?,
                    has_cancellation: library.bind(c"omp_get_cancellation")?,
                    is_present: library.bind(c"omp_target_is_present")?,
                    wait_for_dependences: library.bind(c"GOMP_taskwait_depend")?,
                    start_data: library.bind(c"GOMP_target_data_ext")?,
                    end_data: library.bind(c"GOMP_target_end_data")?,
                    acc_device_number: library.bind(c"acc_get_device_num")?,
                    acc_device_address: library.bind(c"acc_deviceptr")?,
                    is_recent: library.find("GOMP_teams4", None).is_some(),
                })
            }
        };
        // The search takes the loader's lock, so no other thread may be made to wait for it here.
        let found = FOUND.get().unwrap_or_else(|| {
            let found = find();
            FOUND.get_or_init(|| found)
        });
        found.as_ref()
    }

    /// # Safety
    /// The call must be a valid one of the function with this name.
    unsafe fn pass_on(&'static self, name: &str, mut call: Call) -> usize {
        let [first, second, ..] = call.arguments;
        // SAFETY: the caller's promise. A construct's items are four arguments in a row.
        unsafe {
            let (target, items_at) = match name {
                "omp_get_num_devices" => {
                    let count = call.make();
                    if count as c_int == 0 {
                        let driver = Driver::lock();
                        driver.client.refuse_libgomp_without_devices(driver.gpus.len());
                    }
                    return count;
                }
                "omp_get_num_devices_" | "acc_get_num_devices" => {
                    (self.device_count)();
                    return call.make();
                }
                "GOMP_target_ext" => (self.openmp_target(first, Some(second)), Some(2)),
                "GOMP_target_data_ext" => (self.openmp_target(first, None), Some(1)),
                "GOMP_target_enter_exit_data" => {
                    // libgomp may put this one off, and then maps it when no call is under way here.
                    let (flags, dependences) = (call.arguments[5], call.arguments[6]);
                    if flags & EXIT_DATA != 0 || flags & NOWAIT != 0 && dependences != 0 {
                        return call.make();
                    }
                    (self.openmp_target(first, None), Some(1))
                }
                "GOACC_parallel_keyed" => (self.openacc_target(first as c_int), Some(2)),
                _ if name.starts_with("GOACC_") => (self.openacc_target(first as c_int), Some(1)),
                _ => (self.openacc_target(DEFAULT_DEVICE), None),
            };
            let Some(target) = target else { return call.make() };
            let items = match items_at {
                Some(at) => {
                    Items::of_construct(std::array::from_fn(|index| call.arguments[at + index]))
                }
                None => Some(Items::of_routine(first, second)),
            };
            let Some(mut items) = items.filter(|_| self.is_recent) else {
                layout::warn_of_packing();
                return call.make();
            };
            let dependences_at = match name {
                "GOMP_target_enter_exit_data" => Some(6),
                "GOMP_target_ext" => Some(7),
                _ => None,
            };
            if let Some(at) = dependences_at.filter(|at| call.arguments[*at] != 0) {
                // While libgomp waits it runs other tasks on this thread, whose allocations would be
                // taken for this construct's. So the wait comes first, unless it could be cancelled.
                if (self.has_cancellation)() != 0 {
                    return call.make();
                }
                items.copy_firstprivate_data();
                (self.wait_for_dependences)(std::mem::take(&mut call.arguments[at]));
            }
            let has_table = name == "GOMP_target_ext";
            Layout::new(self, target, items, has_table, call.site).around(|arrays| {
                if let Some((at, arrays)) = items_at.zip(arrays) {
                    call.arguments[at + 2..at + 4].copy_from_slice(&arrays);
                }
                call.make()
            })
        }
    }

    /// How many devices libgomp has, if it has some and they are all virtual.
    fn virtual_devices(&self) -> Option<c_int> {
        let count = (self.device_count)();
        let driver = Driver::lock();
        (driver.client.is_libgomp && count > 0 && driver.gpus.len() == count as usize)
            .then_some(count)
    }

    /// The virtual GPU that an OpenMP construct with this device argument and region goes to, if any.
    fn openmp_target(&self, device: usize, region: Option<usize>) -> Option<Target> {
        let device = match device as c_int {
            HOST => return None,
            DEFAULT_DEVICE => (self.default_device)(),
            device => device,
        };
        let count = self.virtual_devices()?;
        if !(0..count).contains(&device) {
            static WARNING: Once = Once::new();
            if device > count {
                let warning = format!(
                    "there is no device {device}, so libgomp uses the host: the device count is {count}"
                );
                WARNING.call_once(|| simrun_sys::print("warning", warning));
            }
            return None;
        }
        // libgomp keeps the regions that it has kernels for in its table of mappings.
        if let Some(region) = region.filter(|region| (self.is_present)(*region, device) == 0) {
            let object = loaded::containing(region).map(|it| it.path()).unwrap_or_default();
            crate::client::refuse_region_without_code(&object);
        }
        Some(Target::OpenMp(device))
    }

    fn openacc_target(&self, device: c_int) -> Option<Target> {
        (device != HOST && self.virtual_devices().is_some()).then_some(Target::OpenAcc)
    }

    /// The number of a target's GPU.
    fn gpu(&self, target: Target) -> usize {
        const ACC_DEVICE_NVIDIA: c_int = 5;
        match target {
            Target::OpenMp(device) => device as usize,
            Target::OpenAcc => (self.acc_device_number)(ACC_DEVICE_NVIDIA) as usize,
        }
    }

    /// Where some host data lies on a device, if it is mapped.
    fn device_address(&self, target: Target, host: usize) -> Option<usize> {
        let mut address = host;
        match target {
            Target::OpenAcc => address = (self.acc_device_address)(host),
            // GCC 12 has no routine for this, but a `target data` construct can ask.
            Target::OpenMp(device) => {
                // SAFETY: each array has one element, and such an item maps nothing.
                unsafe { (self.start_data)(device, 1, &mut address, &0, &items::USE_IF_PRESENT) };
                (self.end_data)();
            }
        }
        (address != 0 && address != host).then_some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tags_of_an_openacc_launch_say_how_many_arguments_it_has() {
        // Two dimensions, a queue too large for its tag, and a wait for two queues, of which one is 0.
        let words = [0x1000_0005, 8, 32, 0x2000_ffff, 70_000, 0x3000_0002, 0, 1, 0];
        assert_eq!(words_on_stack("GOACC_parallel_keyed", |index| words[index]), words.len());
    }
}
