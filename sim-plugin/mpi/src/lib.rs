//! Stands between a program and its MPI library. `docs/mpi.md` is its manual.
//!
//! It works out which bytes each call reads and writes, and tells the checker. If those bytes are a
//! virtual device's, it gives MPI the address at which the host can reach them, as a GPU-aware library
//! would manage by itself, or else reports them.
//!
//! - `abi` knows the constants of MPICH and Open MPI, and asks them about communicators.
//! - `type_map` turns a datatype into its bytes.
//! - `arguments` reads a call, and `routines` and `collectives` say which buffers each call has.
//! - `buffer` finds a buffer's memory, and reports its use.
//! - `requests` follows the operations that end in a later call.
//!
//! Only the C functions are hooked, because the Fortran interfaces of both libraries call those: MPICH's
//! mostly by their `MPI_` names, and Open MPI's by their `PMPI_` names.

mod abi;
mod arguments;
mod buffer;
mod collectives;
mod requests;
mod routines;
mod type_map;

use std::sync::{LazyLock, OnceLock};

use simrun_events::mpi::{self, Checker, DeviceMemory};
use simrun_scenario::config::Config;
use simrun_sys::intercept;
use simrun_sys::loaded::{self, Object};

static CHECKER: OnceLock<&Checker> = OnceLock::new();
/// The memory of the CPU devices and that of the virtual GPUs, in the order in which they started.
static DEVICES: [OnceLock<&DeviceMemory>; 2] = [const { OnceLock::new() }; _];
/// Whether MPI may be given device addresses. The runtime refuses settings that cannot be read.
static IS_GPU_AWARE: LazyLock<bool> = LazyLock::new(|| {
    let json = simrun_sys::environment::at_start(simrun_scenario::config::VARIABLE);
    json.is_some_and(|it| Config::from_json(&it.to_string_lossy()).is_ok_and(|it| it.gpu_aware_mpi))
});

#[unsafe(no_mangle)]
extern "C" fn simrun_mpi_attach_checker(checker: &'static Checker) {
    CHECKER.get_or_init(|| checker);
    install_hooks();
}

#[unsafe(no_mangle)]
extern "C" fn simrun_mpi_attach_devices(memory: &'static DeviceMemory) {
    _ = DEVICES.iter().any(|slot| std::ptr::eq(*slot.get_or_init(|| memory), memory));
    install_hooks();
}

fn install_hooks() {
    simrun_sys::environment::remember();
    let Some(library) = abi::Mpi::find() else {
        static WARNING: std::sync::Once = std::sync::Once::new();
        if (CHECKER.get().is_some() || *IS_GPU_AWARE) && loaded::symbol(c"MPI_Init").is_some() {
            let text = "this MPI library has the interface of neither MPICH nor Open MPI, so its buffers are not checked and cannot be device memory";
            WARNING.call_once(|| simrun_sys::print("warning", text));
        }
        return;
    };
    let choose = |object: Object| {
        let is_routine = |name: &str| name.trim_start_matches('P').starts_with("MPI");
        (!object.holds(library.code)).then_some(is_routine)
    };
    // A tool that defines `MPI_Send` is left alone. Its call of `PMPI_Send` is hooked.
    let hook_for = |name: &str, definer: Object| {
        mpi::is_library(&definer).then(|| routines::hook(library, name))?
    };
    // SAFETY: each hook follows the standard's prototype for its name, and nothing closes this library.
    unsafe { intercept::install(choose, hook_for) };
}
