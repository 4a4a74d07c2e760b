//! Images that were built with `simrun cc --check`, whose hooks have versions for devices.

use std::ffi::CString;

use simrun_events::checker::{CHECKER_FILE, CHECKER_SYMBOL, Checker};

use crate::Library;
use crate::libraries::File;
use crate::loader::SharedObject;

/// The starts of the names that the instrumentation calls.
const HOOKS: [&str; 2] = ["__simrun_", "__tsan_atomic"];

/// The name of the device's version of an import, if that is a hook.
pub(crate) fn device_hook(name: &str) -> Option<String> {
    HOOKS.iter().any(|start| name.starts_with(start)).then(|| format!("{name}_on_device"))
}

/// The checker, if it is among an image's libraries and this process has loaded it. The runtime has
/// made sure of its version before any device starts.
fn loaded(libraries: &[Library]) -> Option<&'static Checker> {
    let library = libraries.iter().find(|library| library.name == CHECKER_FILE)?;
    let File::Plain(path) = library.files.last()? else { return None };
    // SAFETY: the checker's symbol has this type, and the checker is never unloaded.
    unsafe { SharedObject::loaded(path.to_str()?)?.function(CHECKER_SYMBOL.to_str().ok()?) }
}

/// In the program: the path of the memory that its checker shares with those of device processes.
pub fn checker_board(libraries: &[Library]) -> Option<String> {
    let path = simrun_sys::process::descriptor_path((loaded(libraries)?.shadow_memory)()).ok()?;
    Some(path.to_string_lossy().into())
}

/// In a device process: has its checker open that memory.
pub(crate) fn attach(libraries: &[Library], board: &str, device: u32) -> Result<(), String> {
    let path = CString::new(board).map_err(|error| error.to_string())?;
    // SAFETY: the path is a C string.
    match loaded(libraries).map_or(0, |checker| unsafe { (checker.attach)(path.as_ptr(), device) })
    {
        0 => Ok(()),
        error => {
            let cause = std::io::Error::from_raw_os_error(error);
            Err(format!("the checker cannot open {board}: {cause}"))
        }
    }
}
