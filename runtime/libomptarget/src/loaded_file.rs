//! Which file an address in the process comes from.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const RTLD_DL_LINKMAP: i32 = 2;

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _bias: usize,
    name: *const c_char,
}

/// The absolute path of the executable or library that holds `address`.
pub(crate) fn containing(address: *const c_void) -> Option<PathBuf> {
    let (mut info, mut map) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: both results point to room for them, and a link map's name is a C string.
    let name = unsafe {
        if libc::dladdr1(address, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) == 0 {
            return None;
        }
        CStr::from_ptr((*map.cast::<LinkMap>()).name)
    };
    // The loader has no name for the executable.
    match name.to_bytes() {
        b"" => Some(simrun_sys::process::executable()),
        name => std::path::absolute(OsStr::from_bytes(name)).ok(),
    }
}

/// The folders in which the loader looks for the executable's libraries, in order.
pub(crate) fn program_search_path() -> Vec<PathBuf> {
    /// glibc's `Dl_serinfo`, whose `folders` go on for as many as `count` says.
    #[repr(C)]
    struct SearchPath {
        bytes: usize,
        count: u32,
        folders: [Folder; 0],
    }
    #[repr(C)]
    struct Folder {
        name: *const c_char,
        _flags: u32,
    }
    // SAFETY: this is the sequence that dlinfo(3) describes, with room for as many bytes as it asks for.
    unsafe {
        let program = libc::dlopen(std::ptr::null(), libc::RTLD_LAZY);
        let mut sizes = SearchPath { bytes: 0, count: 0, folders: [] };
        libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, (&raw mut sizes).cast());
        let mut room =
            vec![0usize; sizes.bytes.max(size_of::<SearchPath>()).div_ceil(size_of::<usize>())];
        let (count, list) = (sizes.count as usize, room.as_mut_ptr().cast::<SearchPath>());
        list.write(sizes);
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, list.cast()) != 0 {
            return Vec::new();
        }
        let folders =
            std::slice::from_raw_parts((&raw const (*list).folders).cast::<Folder>(), count);
        folders
            .iter()
            .map(|it| OsStr::from_bytes(CStr::from_ptr(it.name).to_bytes()).into())
            .collect()
    }
}
