//! Stacks from the virtual GPU, which reads their source lines from the kernel's PTX.

use simrun_events::findings::{SourceFrame, SourcePlace, Variable};
use simrun_image::unqualified_fortran_name;

use crate::place::locate;
use crate::symbols::demangle;

/// What follows a function's name in the name of a region that GCC has outlined from it for NVIDIA.
pub const GCC_OUTLINED: &str = "$_omp_fn$";

/// Ends the name of a private copy of a function, which LLVM's optimiser has made.
const OPTIMISED_COPY: &str = "_$_internalized";

/// The starts of the names of functions in LLVM's and GCC's device runtimes.
const DEVICE_RUNTIMES: [&str; 6] = ["__kmpc_", "omp_", "_ZN4ompx", "__llvm_omp_", "gomp_", "GOMP_"];

pub fn is_in_runtime(function: &str) -> bool {
    DEVICE_RUNTIMES.iter().any(|start| function.starts_with(start))
}

/// Whether a frame is outside the compilers' device runtimes.
pub fn is_users(frame: &SourceFrame) -> bool {
    !frame.function.as_deref().is_some_and(is_in_runtime)
        && !frame.file.as_ref().is_some_and(|file| file.contains("/libgomp/"))
}

/// The frames of the user's code, with their names as the source has them. PTX may name a file as the
/// compiler was given it, and the host's `callers` may know its whole path.
pub fn stack(frames: &[SourceFrame], callers: &[SourceFrame]) -> Vec<SourceFrame> {
    let whole_path = |file| locate(&SourcePlace { file, line: 0 }, callers.iter()).file;
    let readable = |frame: &SourceFrame| SourceFrame {
        function: (frame.function.as_ref())
            .map(|name| demangle(name.trim_end_matches(OPTIMISED_COPY))),
        file: frame.file.clone().map(whole_path),
        ..frame.clone()
    };
    let mut stack: Vec<_> = frames.iter().filter(|it| is_users(it)).map(readable).collect();
    // A recursion may have thousands of frames that are all alike.
    stack.dedup();
    stack
}

/// The symbol of the kernel that a stack starts in, if GCC compiled it.
pub fn gcc_kernel(frames: &[SourceFrame]) -> Option<String> {
    frames.last()?.function.clone().filter(|name| name.contains(GCC_OUTLINED))
}

/// A variable under its name in the source, or none if a compiler has made it up. The virtual GPU knows
/// the variables of an image by their symbols.
pub fn in_terms_of_source(variable: Variable) -> Option<Variable> {
    let Some(symbol) = variable.name.as_deref().filter(|_| variable.mapped_at.is_none()) else {
        return Some(variable);
    };
    let name = unqualified_fortran_name(symbol).unwrap_or_else(|| demangle(symbol));
    // LLVM moves a team's variables to `_shared1` and so on, or onto one stack.
    let is_made_up = name.starts_with('_') || name.contains('$') || name.ends_with("SmartStackVal");
    (!is_made_up).then_some(Variable { name: Some(name), ..variable })
}
