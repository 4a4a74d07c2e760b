//! The environment that the program started with, which it is free to change or clear later.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString, c_char};
use std::sync::LazyLock;

static AT_START: LazyLock<BTreeMap<OsString, OsString>> =
    LazyLock::new(|| std::env::vars_os().collect());

/// Takes a copy of the environment. Each shared library of ours calls this as it is loaded.
pub fn remember() {
    LazyLock::force(&AT_START);
}

/// The value that a variable had at the start, unless it was unset or empty.
pub fn at_start(name: &str) -> Option<&'static OsStr> {
    AT_START.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
}

/// The variables for one of our own processes: the program's present ones, and those that it has
/// removed since its start. What is preloaded into the program is left out, since it is the host's.
pub fn for_helper_process() -> BTreeMap<OsString, OsString> {
    let mut variables = AT_START.clone();
    variables.extend(std::env::vars_os());
    variables.retain(|name, _| name != "LD_PRELOAD" && name != "LD_AUDIT");
    variables
}

/// Gives a program that has called `clearenv` an empty list of variables instead of a null pointer,
/// on which libomp crashes.
#[inline]
pub fn ensure_list() {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    static EMPTY: usize = 0;
    // SAFETY: the list is only its terminator, and glibc copies a list before it adds to it.
    unsafe {
        if environ.is_null() {
            environ = (&raw const EMPTY).cast();
        }
    }
}
