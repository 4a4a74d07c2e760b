//! The plugin that can see the program's mistakes, if one is loaded.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use simrun_findings::{Frame, WITNESS_SYMBOL, Witness};

static WITNESS: OnceLock<(String, &'static Witness)> = OnceLock::new();

/// Asks an open plugin for its sightings.
pub(crate) fn connect(name: &str, path: &Path) {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return };
    // SAFETY: nothing is loaded, the handle stays open, and the symbol has this type.
    let witness = unsafe {
        let plugin = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let symbol = (!plugin.is_null()).then(|| libc::dlsym(plugin, WITNESS_SYMBOL.as_ptr()));
        // The program's next `dlerror` must not report this search.
        libc::dlerror();
        symbol.and_then(|symbol| symbol.cast::<Witness>().as_ref())
    };
    if let Some(witness) = witness {
        (witness.connect)(super::SINK);
        WITNESS.get_or_init(|| (name.to_owned(), witness));
    }
}

pub(super) fn is_named(plugin: &str) -> bool {
    WITNESS.get().is_some_and(|(name, _)| name == plugin)
}

/// Where the program finds bytes of the witness's device `index`.
pub(super) fn view(index: u32, address: usize, len: usize) -> Option<*mut u8> {
    Some((WITNESS.get()?.1.view)(index, address, len)).filter(|view| !view.is_null())
}

/// Gives a frame the path of a file that another process can read.
pub(super) fn locate(frame: &mut Frame) {
    // Devices load images from files in memory.
    let witness = WITNESS.get().filter(|_| frame.in_image || frame.object.starts_with("/proc/"));
    let instruction = frame.base.wrapping_add(frame.offset);
    let origin = witness.map(|(_, it)| (it.image_at)(instruction, &mut frame.base));
    if let Some(origin) = origin.filter(|path| !path.is_null()) {
        frame.offset = instruction - frame.base;
        // SAFETY: the witness gave a C string that lasts for good.
        frame.object = unsafe { CStr::from_ptr(origin) }.to_string_lossy().into();
        frame.in_image = true;
    } else if frame.object.is_empty() && frame.base == program_base() {
        frame.object = simrun_sys::process::executable().to_string_lossy().into();
    }
}

fn program_base() -> usize {
    // SAFETY: the call has no preconditions.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) } as usize;
    simrun_findings::Trace::of_instruction(entry).first().map_or(0, |frame| frame.base)
}
