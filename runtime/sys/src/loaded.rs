//! The executable and libraries that the dynamic loader has loaded into this process.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

/// An executable or a library. What it borrows is valid for as long as that stays loaded.
#[derive(Clone, Copy)]
pub struct Object {
    /// What the loader has added to the addresses in its file.
    pub base: usize,
    /// The loader's name for it, which is empty for the executable.
    pub name: &'static CStr,
    /// Its program headers.
    pub segments: &'static [libc::Elf64_Phdr],
}

impl Object {
    /// Whether an address lies in one of its segments.
    pub fn holds(&self, address: usize) -> bool {
        let inside = address.wrapping_sub(self.base) as u64;
        let mut loaded = self.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        loaded.any(|segment| inside.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    /// The absolute path of its file. A relative name is taken from the current directory.
    pub fn path(&self) -> PathBuf {
        match OsStr::from_bytes(self.name.to_bytes()) {
            name if name.is_empty() => crate::process::executable(),
            name => std::path::absolute(name).unwrap_or_else(|_| name.into()),
        }
    }
}

/// Shows `visit` each object, the executable first, until it gives an answer.
///
/// This does not allocate. Unlike `dladdr`, it also does not wait for a `dlopen` whose constructors
/// may be waiting for the caller.
pub fn find_map<T>(mut visit: impl FnMut(Object) -> Option<T>) -> Option<T> {
    type Step<'a> = &'a mut dyn FnMut(Object) -> bool;
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, step: *mut c_void) -> c_int {
        // SAFETY: the loader describes one of its objects, and the step is that below.
        unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let (base, name) = (info.dlpi_addr as usize, CStr::from_ptr(info.dlpi_name));
            (*step.cast::<Step<'_>>())(Object { base, name, segments }).into()
        }
    }
    let mut found = None;
    let mut step: Step<'_> = &mut |object| {
        found = visit(object);
        found.is_some()
    };
    // SAFETY: `call` takes this step, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut step).cast()) };
    found
}

/// The object that holds an address.
pub fn containing(address: usize) -> Option<Object> {
    find_map(|object| object.holds(address).then_some(object))
}

/// The executable or library that this code is linked into.
pub fn this_object() -> Object {
    containing((this_object as *const ()).addr()).expect("running code is loaded")
}

/// A symbol of the executable or of a global library. This takes the dynamic loader's lock.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    let address = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    if address.is_none() {
        // SAFETY: it has no preconditions. The program's next `dlerror` must not report this search.
        unsafe { libc::dlerror() };
    }
    address
}

/// The folders in which the loader looks for the executable's libraries, in order.
pub fn program_search_path() -> Vec<PathBuf> {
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
