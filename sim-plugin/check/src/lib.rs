//! The library that `simrun cc --check` links into a program. `docs/findings.md` is its manual.
//!
//! It holds one instance of `simrun-check-engine`, and translates for it what the program does:
//!
//! - `instrumentation` takes the calls that the compiler has put before each access.
//! - `allocator` and `interposers` stand in front of the C library's allocator, threads and locks.
//! - `library` takes the buffers that the program hands to uninstrumented libraries.
//! - `fortran` takes those that `simrun fc` has put before calls of Fortran's runtime library.
//! - `ompt` takes libomp's callbacks about regions, tasks and locks.
//! - `virtual_gpu` takes the accesses of kernels that the virtual GPU runs, and `instructions` has
//!   their source lines.
//! - `instance` holds the engine, takes the runtime's events, and is the engine's view of the process.

/// Exports a function that gets its caller's return address in `register`, as one more argument.
#[cfg(not(test))]
macro_rules! with_caller {
    ($name:expr, $register:literal, $function:path) => {
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn entry() {
                std::arch::naked_asm!(
                    concat!("mov ", $register, ", [rsp]"),
                    "jmp {body}",
                    body = sym $function,
                )
            }
        };
    };
}

// A test program must keep its own `malloc` and threads.
#[cfg(not(test))]
mod allocator;
mod call_paths;
#[cfg(not(test))]
mod fortran;
#[cfg(not(test))]
mod instance;
#[cfg(not(test))]
mod instructions;
#[cfg(not(test))]
mod instrumentation;
#[cfg(not(test))]
mod interposers;
#[cfg(not(test))]
mod library;
#[cfg(not(test))]
mod ompt;
#[cfg(not(test))]
mod virtual_gpu;
