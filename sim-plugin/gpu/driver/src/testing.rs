//! Loads a copy of the driver that a test can watch and steer.
//!
//! A test makes a [`WatchedDriver`] and gives its path to a plugin. Or it puts the folder from
//! [`install`] on a program's loader path, where the driver passes for NVIDIA's.

use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};

use simrun_sys::loaded::Handle;
use tempfile::TempDir;

use crate::cuda::Outcome;
use crate::probe::Statics;
use crate::{GpuModel, LaunchRecord, State};

/// The name under which runtimes look for the driver.
pub const LIBRARY_NAME: &str = "libcuda.so.1";

/// Returns a new folder that holds the driver as [`LIBRARY_NAME`].
pub fn install() -> TempDir {
    // Cargo builds this crate's shared library in `deps`. Tests lie there, other programs above it.
    let mut deps = std::env::current_exe().expect("the test has a path");
    deps.pop();
    if !deps.ends_with("deps") {
        deps.push("deps");
    }
    let folder = tempfile::tempdir_in(&deps).expect("the build folder is writable");
    std::fs::copy(deps.join("libsimrun_gpu_driver.so"), folder.path().join(LIBRARY_NAME))
        .expect("the driver has been built");
    folder
}

/// A loaded copy of the driver, with state of its own. It starts with one [`GpuModel::default`].
pub struct WatchedDriver {
    folder: TempDir,
    statics: Statics,
}

impl Default for WatchedDriver {
    fn default() -> Self {
        let folder = install();
        // SAFETY: the library is this very crate, from the same run of the compiler, so its types are
        // ours. It stays loaded.
        let statics = unsafe {
            let library =
                Handle::open(folder.path().join(LIBRARY_NAME).as_os_str(), libc::RTLD_NOW);
            #[expect(improper_ctypes_definitions, reason = "both sides are this crate")]
            type Get = extern "C" fn() -> Statics;
            let get = library.expect("the driver loads").bind::<Get>(c"simrun_gpu_driver_statics");
            get.expect("it is this driver")()
        };
        let driver = Self { folder, statics };
        driver.state().probe.is_on = true;
        driver.state().gpus = vec![GpuModel::default()];
        driver
    }
}

impl WatchedDriver {
    /// The library's file.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(LIBRARY_NAME)
    }

    /// Its settings and records. Every call of the driver waits while the result lives.
    pub fn state(&self) -> MutexGuard<'static, State> {
        simrun_sys::lock(self.statics.0)
    }

    /// Runs a function in place of every kernel, when its stream reaches it. It is given the device
    /// memory, no lock is held then, and an error becomes the context's sticky one.
    pub fn on_launch(
        &self,
        kernel: impl Fn(&LaunchRecord, DeviceMemory) -> Outcome + Send + Sync + 'static,
    ) {
        let memory = self.memory();
        self.state().probe.hook = Some(Arc::new(move |launch| Some(kernel(launch, memory))));
    }

    /// The memory of all its GPUs.
    pub fn memory(&self) -> DeviceMemory {
        DeviceMemory(self.statics.1)
    }

    /// Panics if a rule was broken or anything is still held.
    #[track_caller]
    pub fn assert_clean(&self) {
        let state = self.state();
        assert_eq!((&state.probe.violations, state.leaks()), (&Vec::new(), Vec::new()));
    }
}

/// Direct access to device memory. Each method panics unless one live allocation has all the bytes.
#[derive(Clone, Copy)]
pub struct DeviceMemory(&'static simrun_gpu_engine::Memory);

impl DeviceMemory {
    fn view(self, at: usize, len: usize) -> simrun_gpu_engine::View {
        self.0.view(at, len).unwrap_or_else(|| panic!("{len} bytes at {at:#x} are not allocated"))
    }

    /// The bytes at a device address.
    pub fn read(self, at: usize, len: usize) -> Vec<u8> {
        let view = self.view(at, len);
        // SAFETY: the view has this many bytes.
        unsafe { std::slice::from_raw_parts(view.as_ptr(), len) }.to_vec()
    }

    /// The words at a device address.
    pub fn words(self, at: usize, count: usize) -> Vec<u64> {
        self.read(at, 8 * count).as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }

    /// Changes the bytes at a device address.
    pub fn write(self, at: usize, bytes: &[u8]) {
        let view = self.view(at, bytes.len());
        // SAFETY: the view has this many bytes.
        unsafe { view.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
    }
}
