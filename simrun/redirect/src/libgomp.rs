//! Sends a program's calls of libgomp's offload functions through the virtual GPU's driver.
//!
//! Only those calls say what a construct maps, and that it wanted a device at all. The functions'
//! symbols are changed as soon as libgomp is mapped. The auditing interface could redirect them too,
//! but it misses code that is built with `-fno-plt`, and in older glibc all that is bound at the start.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_int, c_long};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::{LinkMap, file_name};

/// One of libgomp's functions. The driver gets its address in `r11`, and has the same type.
#[repr(C)]
struct Function {
    /// Its own code.
    address: AtomicUsize,
    name: *const c_char,
}

// SAFETY: the name is a constant.
unsafe impl Sync for Function {}

/// For each name, a [`Function`] and the code that takes its place.
macro_rules! hooks {
    ($($name:literal),* $(,)?) => {
        [$({
            static FUNCTION: Function =
                Function { address: AtomicUsize::new(0), name: $name.as_ptr() };
            #[unsafe(naked)]
            unsafe extern "C" fn stub() {
                naked_asm!("lea r11, [rip + {}]", "jmp {}", sym FUNCTION, sym enter)
            }
            ($name, &FUNCTION, stub as unsafe extern "C" fn())
        }),*]
    };
}

static HOOKS: &[(&CStr, &Function, unsafe extern "C" fn())] = &hooks![
    c"GOMP_target_ext",
    c"GOMP_target_data_ext",
    c"GOMP_target_enter_exit_data",
    c"GOACC_parallel_keyed",
    c"GOACC_data_start",
    c"GOACC_enter_data",
    c"GOACC_enter_exit_data",
    c"GOACC_declare",
    c"acc_copyin",
    c"acc_copyin_async",
    c"acc_create",
    c"acc_create_async",
    c"acc_pcopyin",
    c"acc_pcreate",
    c"acc_present_or_copyin",
    c"acc_present_or_create",
    c"acc_get_num_devices",
    c"omp_get_num_devices",
    c"omp_get_num_devices_",
];

// The loader's lock guards the writes to these.

/// The link map of the libgomp whose functions are redirected, or 0.
static LIBGOMP: AtomicUsize = AtomicUsize::new(0);
/// The address of its own `omp_get_num_devices`.
static DEVICE_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether any object has regions that GCC has compiled for offloading.
static HAS_REGIONS: AtomicBool = AtomicBool::new(false);
/// The addresses of `dlmopen` and `dlsym`.
static LOADER: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; _];

/// Looks at an object of the program's that the loader has mapped.
pub fn note_open(object: &LinkMap, path: &CStr) {
    let name = file_name(path);
    if name.starts_with(b"libc.so") || name.starts_with(b"libdl.so") {
        for (slot, name) in LOADER.iter().zip([c"dlmopen", c"dlsym"]) {
            object.symbol(name).inspect(|symbol| slot.store(symbol.address(), Relaxed));
        }
    }
    if object.imports_any(b"libgomp", &[b"GOMP_target_ext", b"GOACC_parallel_keyed"]) {
        HAS_REGIONS.store(true, Relaxed);
    }
    // LLVM's libomp may go by this name too, but has no OpenACC. A program that names this auditor
    // itself has two of it under `simrun exec`, and the first has then done the work.
    let is_libgomp = name.starts_with(b"libgomp")
        && object.symbol(c"GOACC_parallel_keyed").is_some_and(|it| !it.is_redirected());
    if !is_libgomp || LIBGOMP.load(Relaxed) != 0 {
        return;
    }
    LIBGOMP.store(core::ptr::from_ref(object).addr(), Relaxed);
    object.symbol(c"omp_get_num_devices").inspect(|it| DEVICE_COUNT.store(it.address(), Relaxed));
    for (name, function, stub) in HOOKS {
        let Some(symbol) = object.symbol(name) else { continue };
        function.address.store(symbol.address(), Relaxed);
        // SAFETY: the stub passes all arguments on to the function.
        unsafe { symbol.redirect(*stub as usize) };
    }
}

/// Notes that the object with this link map has been unloaded.
pub fn note_close(object: usize) {
    _ = LIBGOMP.compare_exchange(object, 0, Relaxed, Relaxed);
}

/// Jumps to [`destination`] with the program's arguments, of which none is a floating-point number.
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push r11",
        "mov rdi, r11; call {}; mov r10, rax; xor eax, eax",
        "pop r11; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        "jmp r10",
        sym destination,
    )
}

/// The driver's entry, or the function itself if the driver is not wanted or cannot be loaded.
extern "C" fn destination(function: &Function) -> usize {
    static ENTRY: AtomicUsize = AtomicUsize::new(0);
    if ENTRY.load(Acquire) == 0 && is_driver_wanted() {
        ENTRY.store(load_driver().unwrap_or(0), Release);
    }
    match ENTRY.load(Acquire) {
        0 => function.address.load(Relaxed),
        entry => entry,
    }
}

/// Once the driver is loaded, whoever opens `libcuda.so.1` gets it. So a program that is not meant to
/// use it loads it only after libgomp has found no device, for the driver to report that.
fn is_driver_wanted() -> bool {
    type Count = Option<extern "C" fn() -> c_int>;
    // SAFETY: that is the function's type.
    let count = unsafe { core::mem::transmute::<usize, Count>(DEVICE_COUNT.load(Relaxed)) };
    HAS_REGIONS.load(Relaxed)
        && (crate::IS_DRIVER_FOR_GCC.load(Relaxed) || count.is_some_and(|count| count() == 0))
}

fn load_driver() -> Option<usize> {
    const PROGRAMS_NAMESPACE: c_long = 0;
    const RTLD_NOW: c_int = 2;
    type Open = Option<unsafe extern "C" fn(c_long, *const c_char, c_int) -> usize>;
    type Find = Option<unsafe extern "C" fn(usize, *const c_char) -> usize>;
    let [open, find] = LOADER.each_ref().map(|slot| slot.load(Relaxed));
    // SAFETY: these are the types of the two functions, and the program's libc is running by now.
    unsafe {
        let open = core::mem::transmute::<usize, Open>(open)?;
        let find = core::mem::transmute::<usize, Find>(find)?;
        let driver = open(PROGRAMS_NAMESPACE, crate::DRIVER_PATH.get().as_ptr(), RTLD_NOW);
        (driver != 0).then(|| find(driver, c"simrunEnterLibgomp".as_ptr()))
    }
}
