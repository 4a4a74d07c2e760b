//! Builds AMD images with clang 19, and builds and controls the stand-in for `libhsa-runtime64`.
//!
//! The stand-in's source is in `vendor-plugins/hsa/stand-in`, where `driver.h` says what it
//! enforces. It takes settings as `name=value` lines, from `HSA_STAND_IN` or through
//! [`StandIn::set`]:
//!
//! | Name | Meaning |
//! |---|---|
//! | `gpus` | Target IDs between commas; generic ones follow after `/`. One gfx90a by default. |
//! | `memory`, `uuid` | Each GPU's bytes (256 MiB by default) and identifier |
//! | `peers=no`, `queues=N` | GPUs cannot reach each other's memory; the most AQL queues |
//! | `chip`, `locks=known` | Each GPU's chip number; queries know locked memory by its host address |
//! | `old=yes` | Like ROCm 5.2: no code objects after version 4, and no clock rate |
//! | `fail`, `skip`, `status` | Fail one call of this function (`*`: any), after so many, like so |
//! | `fault` | The next kernel has a `trap`, `memory` fault, `reset` or `hang`; or `copy` fails |
//! | `host_kernels` | A host library whose functions run in place of kernels of the same name |
//! | `report` | The file that gets the [`Report`] at exit |

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libloading::Library;
use serde::Deserialize;
use tempfile::TempDir;

use crate::{build, cache};

/// The name under which the plugin looks for the runtime.
pub const LIBRARY_NAME: &str = "libhsa-runtime64.so.1";

/// An OpenMP program for an AMD target ID, with LLVM's device runtime.
pub fn amd_program(target: &str, flags: &str, source: &str) -> PathBuf {
    let flags = format!(
        "-O2 -fopenmp -fopenmp-version=51 -fopenmp-extensions --offload-arch={target} \
         -nogpulib -lomptarget.devicertl {flags}"
    );
    build("clang-19", &flags, source)
}

/// A code object from C with no OpenMP, in which kernels have the attribute `amdgpu_kernel`.
pub fn amd_code_object(target: &str, flags: &str, source: &str) -> Vec<u8> {
    let flags =
        format!("-O2 --target=amdgcn-amd-amdhsa -mcpu={target} -nogpulib -nostdlib {flags}");
    std::fs::read(build("clang-19", &flags, source)).expect("the compiler wrote it")
}

/// What the stand-in has seen.
#[derive(Debug, Deserialize)]
pub struct Report {
    /// Each breach of the driver's rules.
    pub violations: Vec<String>,
    /// How many objects of each kind exist, for the kinds that have any.
    pub live: BTreeMap<String, usize>,
    /// How often each function that returns a status was called.
    pub calls: BTreeMap<String, usize>,
    /// How many waits for a signal were `spinning`, and how many `sleeping`.
    pub waits: BTreeMap<String, usize>,
    /// The function that `fail` has made fail, or nothing.
    pub failed_call: String,
    /// The kernels that have run.
    pub dispatches: Vec<Dispatch>,
    /// The copies issued: `up`, `down`, `local` or `peer`, `locked` if so, and the size.
    pub copies: Vec<String>,
}

impl Report {
    /// Reads the JSON of a report.
    pub fn parse(text: &str) -> Self {
        serde_json::from_str(text).expect("the stand-in writes valid reports")
    }
}

/// A kernel's packet, and what it pointed to when the kernel ran.
#[derive(Clone, Debug, Deserialize)]
pub struct Dispatch {
    /// The kernel's name.
    pub kernel: String,
    /// The address of its AQL queue.
    pub queue: u64,
    /// The size of a work-group.
    pub threads: [u32; 3],
    /// The size of the grid, in work-items.
    pub grid: [u32; 3],
    /// The size of the group segment.
    pub group_bytes: u32,
    /// The size of the private segment.
    pub private_bytes: u32,
    /// The whole argument buffer.
    pub arguments: Vec<u64>,
    /// If the first argument points to device memory: the counters there, and the bytes that can be
    /// reached from the pointer after them.
    pub environment: Vec<u64>,
}

/// A loaded copy of the stand-in, with state of its own.
pub struct StandIn {
    folder: TempDir,
    library: ManuallyDrop<Library>,
}

/// Builds the stand-in, and returns a new folder that holds it as [`LIBRARY_NAME`].
pub fn install() -> TempDir {
    macro_rules! sources {
        ($($file:literal),*) => { concat!($(include_str!(concat!("../../../vendor-plugins/hsa/stand-in/", $file))),*) };
    }
    // One unit compiles several times faster than seven.
    let source = sources!(
        "driver.h",
        "agents.cpp",
        "code.cpp",
        "control.cpp",
        "dispatch.cpp",
        "memory.cpp",
        "queues.cpp",
        "signals.cpp"
    );
    let source = source.replace("#include \"driver.h\"", "").replace("#pragma once", "");
    let flags = "-xc++ -std=c++20 -Wall -Werror -shared -fPIC -Wl,-Bsymbolic,--no-undefined";
    let built = build("clang++-19", flags, &source);
    let folder = tempfile::tempdir_in(cache()).expect("the cache is writable");
    std::fs::copy(built, folder.path().join(LIBRARY_NAME)).expect("the cache is writable");
    folder
}

impl StandIn {
    /// Loads a new copy with these settings.
    pub fn new(settings: &str) -> Self {
        let folder = install();
        let this = Self { library: ManuallyDrop::new(open(folder.path())), folder };
        this.set(settings);
        this
    }

    /// The library's file.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(LIBRARY_NAME)
    }

    /// Changes some settings.
    pub fn set(&self, settings: &str) {
        let settings = CString::new(settings).expect("settings are text");
        // SAFETY: the function has this type, and only reads the text.
        unsafe {
            let set = self.library.get::<unsafe extern "C" fn(*const c_char)>("hsa_stand_in_set");
            set.expect("it is the stand-in")(settings.as_ptr());
        }
    }

    /// Keeps some memory page-locked while `work` runs, as the program's own HIP code might.
    pub fn while_locked(&self, bytes: &[u8], work: impl FnOnce()) {
        type Lock = unsafe extern "C" fn(*const u8, usize, usize, i32, &mut usize) -> u32;
        type Unlock = unsafe extern "C" fn(*const u8) -> u32;
        // SAFETY: the functions have these types, and the memory outlives its lock.
        unsafe {
            let lock = self.library.get::<Lock>("hsa_amd_memory_lock").expect("it is the stand-in");
            assert_eq!(lock(bytes.as_ptr(), bytes.len(), 0, 0, &mut 0), 0);
            work();
            let unlock = self.library.get::<Unlock>("hsa_amd_memory_unlock");
            assert_eq!(unlock.expect("it is the stand-in")(bytes.as_ptr()), 0);
        }
    }

    /// What it has seen so far.
    pub fn report(&self) -> Report {
        // SAFETY: the function has this type, and returns text from `malloc`.
        unsafe {
            let get =
                self.library.get::<unsafe extern "C" fn() -> *mut c_char>("hsa_stand_in_report");
            let text = get.expect("it is the stand-in")();
            let report = Report::parse(&CStr::from_ptr(text).to_string_lossy());
            libc::free(text.cast());
            report
        }
    }
}

fn open(folder: &Path) -> Library {
    // SAFETY: the stand-in's initialisers have no preconditions.
    unsafe { Library::new(folder.join(LIBRARY_NAME)) }.expect("the stand-in loads")
}
