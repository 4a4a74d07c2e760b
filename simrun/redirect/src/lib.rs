//! An `LD_AUDIT` library that answers every request for libomptarget with the one beside it.
//!
//! `LD_LIBRARY_PATH` loses to a binary's `DT_RPATH`, to a script that sets it anew and to a `dlopen`
//! by path. The loader asks an auditor before all of those; see rtld-audit(7).
//!
//! If it is asked to, it also gives GCC's plugin for NVIDIA the virtual GPU's driver. Nothing else gets
//! that, since MPI and other libraries look for `libcuda.so.1` too, and need more than it has.
//! And it lets that driver see the calls that a program makes to libgomp. For that alone, a program
//! from gfortran names this library in its `DT_AUDIT`, so that it needs no variable.
//!
//! It enters every process that the program starts, in a namespace of its own. A second libc there
//! would cost time and upset Valgrind, so simrun's build script links it with no library at all.

#![cfg_attr(panic = "abort", no_std)]

use core::ffi::{CStr, c_char, c_int, c_long, c_uint};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

mod elf;
mod libgomp;
mod releases;
mod system;

pub use releases::{CLANG_VERSIONS, GCC_VARIABLE, LIBRARY, REDIRECT, SONAMES, VIRTUAL_DRIVER};

/// The loader asks about a name as it was written, before it searches any folder.
const LA_SER_ORIG: c_uint = 1;

const PATH_MAX: usize = 4096;

/// A path, and zeros. It is written once, before there are threads.
struct Path([AtomicU8; PATH_MAX + 1]);

impl Path {
    const fn empty() -> Self {
        Self([const { AtomicU8::new(0) }; _])
    }

    fn set(&self, folder: &[u8], name: &str) {
        let path = folder.iter().chain(name.as_bytes()).take(PATH_MAX);
        self.0.iter().zip(path).for_each(|(slot, byte)| slot.store(*byte, Relaxed));
    }

    fn get(&self) -> &CStr {
        // SAFETY: the last byte is always zero, and none changes after the constructor.
        unsafe { CStr::from_ptr(self.0.as_ptr().cast()) }
    }
}

/// Our libomptarget.
static RUNTIME_PATH: Path = Path::empty();
/// The virtual GPU's driver.
static DRIVER_PATH: Path = Path::empty();
/// Whether GCC's programs are to use that driver in place of NVIDIA's.
static IS_DRIVER_FOR_GCC: AtomicBool = AtomicBool::new(false);

/// The link map of our libomptarget while it is loaded, else 0. The loader's lock guards it.
static RUNTIME_MAP: AtomicUsize = AtomicUsize::new(0);

/// The start of `struct link_map`.
#[repr(C)]
pub struct LinkMap {
    address: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Strings, Strings) = find_runtime;

/// C strings, up to a null pointer.
type Strings = *const *const c_char;

/// Takes the runtime's folder from our own entry in `LD_AUDIT`.
unsafe extern "C" fn find_runtime(_count: c_int, _arguments: Strings, environment: Strings) {
    // SAFETY: glibc gives each constructor the environment, and this stops at its end.
    let variables = (0..).map_while(|index| unsafe {
        let variable = *environment.add(index);
        (!variable.is_null()).then(|| CStr::from_ptr(variable).to_bytes())
    });
    let value = |name: &str| {
        variables.clone().find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    let mut auditors = value("LD_AUDIT").unwrap_or_default().split(|byte| *byte == b':');
    if let Some(folder) = auditors.find_map(|path| path.strip_suffix(REDIRECT.as_bytes())) {
        RUNTIME_PATH.set(folder, LIBRARY);
        DRIVER_PATH.set(folder, VIRTUAL_DRIVER);
        IS_DRIVER_FOR_GCC.store(value(GCC_VARIABLE) == Some(b"1"), Relaxed);
    } else {
        // The program has named this library itself, and finds the driver by itself too.
        DRIVER_PATH.set(b"", "libcuda.so.1");
        IS_DRIVER_FOR_GCC.store(true, Relaxed);
    }
}

/// Agrees on the first version of the auditing interface.
#[unsafe(no_mangle)]
pub extern "C" fn la_version(_newest: c_uint) -> c_uint {
    1
}

/// Replaces a name or path that the loader is about to try.
///
/// # Safety
/// `name` must be a C string, and `cookie` that of the object which asks for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objsearch(
    name: *const c_char,
    cookie: &usize,
    stage: c_uint,
) -> *const c_char {
    // SAFETY: the caller's promise.
    let path = unsafe { CStr::from_ptr(name) };
    let wanted = file_name(path);
    if path == c"libcuda.so.1" && IS_DRIVER_FOR_GCC.load(Relaxed) {
        // SAFETY: a cookie is the address of its object's link map, whose name is a C string.
        let asker = unsafe { CStr::from_ptr((*(*cookie as *const LinkMap)).name) };
        if file_name(asker).starts_with(b"libgomp-plugin-nvptx.") {
            return DRIVER_PATH.get().as_ptr();
        }
    }
    match wanted.strip_prefix(LIBRARY.as_bytes()) {
        _ if RUNTIME_PATH.get().is_empty() => return name,
        // A name such as `libomptarget.so.19.0git` says little about the interface. The runtime judges
        // that by the versions in the program's own structures.
        Some([] | [b'.', b'0'..=b'9', ..]) => {}
        _ => return name,
    }
    // glibc records the name that was asked for only when a replacement loads a new file, and
    // aborts later if it lacks that name. So a second SONAME is replaced during the search instead.
    let is_bare = wanted.len() == path.count_bytes();
    if stage == LA_SER_ORIG && is_bare && RUNTIME_MAP.load(Relaxed) != 0 {
        return name;
    }
    RUNTIME_PATH.get().as_ptr()
}

/// Notes that the runtime or libgomp is loaded. The result asks for no auditing of symbols.
///
/// # Safety
/// `map` must be the loader's record of an object.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objopen(map: &LinkMap, space: c_long, _cookie: *mut usize) -> c_uint {
    // SAFETY: the loader's names are C strings.
    let path = unsafe { CStr::from_ptr(map.name) };
    if path == RUNTIME_PATH.get() {
        RUNTIME_MAP.store(core::ptr::from_ref(map).addr(), Relaxed);
    }
    if space == 0 {
        libgomp::note_open(map, path);
    }
    0
}

/// Notes that the runtime is gone, as after a `dlopen` that failed half-way.
#[unsafe(no_mangle)]
pub extern "C" fn la_objclose(cookie: &usize) -> c_uint {
    // A cookie starts out as the address of the object's link map.
    if RUNTIME_MAP.load(Relaxed) == *cookie {
        RUNTIME_MAP.store(0, Relaxed);
    }
    libgomp::note_close(*cookie);
    0
}

fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}
