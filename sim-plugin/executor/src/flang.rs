//! What flang's kernels need besides [teams and threads](crate::teams).

use std::ffi::c_int;

use crate::ParsedImage;

/// The routines with which a kernel that is compiled as for a GPU begins and ends.
pub(crate) fn find(name: &str) -> Option<usize> {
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

/// That runtime writes each statement to a terminal, and holds other output back until it unloads.
extern "C" fn is_terminal(descriptor: c_int) -> c_int {
    // SAFETY: it accepts any number.
    if descriptor == libc::STDOUT_FILENO { 1 } else { unsafe { libc::isatty(descriptor) } }
}

/// Tells the calling thread to run the region. On a GPU, the others would wait here for work.
extern "C" fn begin_kernel() -> c_int {
    -1
}

extern "C" fn end_kernel() {}
