//! The executable and libraries that the dynamic loader has loaded into this process.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::ops::Range;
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
    /// The loader's number for its block of thread-local storage, or zero if it has none.
    pub thread_local_block: usize,
    /// The address of the calling thread's copy of that block, or zero if there is none yet.
    pub thread_local_data: usize,
}

impl Object {
    /// Whether an address lies in one of its segments.
    pub fn holds(&self, address: usize) -> bool {
        self.segment_at(address).is_some()
    }

    /// The addresses of the loaded segment that holds an address.
    pub fn segment_at(&self, address: usize) -> Option<Range<usize>> {
        self.loaded_segments().find(|segment| segment.contains(&address))
    }

    /// The addresses of all its loaded segments, in ascending order.
    pub fn loaded_segments(&self) -> impl Iterator<Item = Range<usize>> {
        let loaded = self.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        loaded.map(|segment| {
            let start = self.base.wrapping_add(segment.p_vaddr as usize);
            start..start + segment.p_memsz as usize
        })
    }

    /// The last part of its name.
    pub fn file_name(&self) -> &'static [u8] {
        self.name.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default()
    }

    /// Whether that name has one of these starts.
    pub fn is_named(&self, starts: &[&str]) -> bool {
        starts.iter().any(|start| self.file_name().starts_with(start.as_bytes()))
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
            let (thread_local_block, thread_local_data) =
                (info.dlpi_tls_modid, info.dlpi_tls_data.addr());
            let object = Object { base, name, segments, thread_local_block, thread_local_data };
            (*step.cast::<Step<'_>>())(object).into()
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

/// How many objects the process has ever loaded.
pub fn load_count() -> u64 {
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes one of its objects, and the count is that below.
        unsafe { *count.cast() = (*info).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: `call` takes this count.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut count).cast()) };
    count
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
    Handle::GLOBAL.lookup(name, None)
}

/// A handle from `dlopen`. Dropping it does not close it. All its methods take the dynamic loader's lock.
#[derive(Clone, Copy)]
pub struct Handle(usize);

impl Handle {
    /// Stands for the executable and all libraries that are loaded globally.
    pub const GLOBAL: Self = Self(0);

    /// The handle of a library that is loaded already.
    pub fn of_loaded(name: &str) -> Option<Self> {
        // SAFETY: nothing is loaded.
        unsafe { Self::open(name.as_ref(), libc::RTLD_NOLOAD) }.ok()
    }

    /// Loads a library with `RTLD_LAZY` and these further flags, or returns the loader's message.
    ///
    /// # Safety
    /// The library's constructors run.
    pub unsafe fn open(file: &OsStr, flags: c_int) -> Result<Self, String> {
        let name = CString::new(file.as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the caller's promise. A message lasts until the next call.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            if !handle.is_null() {
                return Ok(Self(handle.expose_provenance()));
            }
            let cause = NonNull::new(libc::dlerror()).map(|it| CStr::from_ptr(it.as_ptr()));
            Err(cause.unwrap_or_default().to_string_lossy().into_owned())
        }
    }

    /// The handle as `dlinfo` and `dlclose` take it.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// The address of a symbol of this library or of one that it needs.
    pub fn find(self, name: &str, version: Option<&str>) -> Option<usize> {
        let version = version.map(CString::new).transpose().ok()?;
        let address = self.lookup(&CString::new(name).ok()?, version.as_deref())?;
        Some(address.as_ptr().expose_provenance())
    }

    /// The address of a symbol, as a function pointer or a reference.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that symbol.
    pub unsafe fn bind<F>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the caller's promise.
        self.lookup(name, None).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    fn lookup(self, name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the names are C strings.
        let address = NonNull::new(unsafe {
            match version {
                Some(version) => libc::dlvsym(self.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.as_ptr(), name.as_ptr()),
            }
        });
        if address.is_none() {
            // SAFETY: it has no preconditions. The program's next `dlerror` must not report this search.
            unsafe { libc::dlerror() };
        }
        address
    }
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
