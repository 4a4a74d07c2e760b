//! A strict stand-in for `libcuda.so.1`, for tests. It runs no GPU code.
//!
//! It holds its caller to the driver's documented rules: a current context, live handles of that
//! context, ranges inside one allocation, alignment, launch limits and parameter sizes. Queued work
//! runs as late as the rules allow. It can fail any call, and it reports what was never released.
//!
//! A test depends on this crate, makes a [`StandIn`], and gives its path to the plugin. Or it puts
//! the folder from [`install`] on a program's loader path: at exit, the file that
//! `CUDA_STAND_IN_REPORT` names gets a line each for violations, limits, calls and every launch.

mod api;
pub mod compile;
mod state;
pub mod status;

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use libloading::Library;
pub use state::{GpuModel, Launch, State};
use tempfile::TempDir;

/// The name under which the plugin looks for the driver.
pub const LIBRARY_NAME: &str = "libcuda.so.1";

/// A loaded copy of the stand-in, with state of its own. It starts with one [`GpuModel::default`].
pub struct StandIn {
    folder: TempDir,
    state: &'static Mutex<State>,
}

/// Returns a new folder that holds the stand-in as [`LIBRARY_NAME`].
pub fn install() -> TempDir {
    // Cargo builds this crate's shared library in `deps`. Tests lie there, other programs above it.
    let mut deps = std::env::current_exe().expect("the test has a path");
    deps.pop();
    if !deps.ends_with("deps") {
        deps.push("deps");
    }
    let folder = tempfile::tempdir_in(compile::cache()).expect("the cache is writable");
    std::fs::copy(deps.join("libsimrun_cuda_stand_in.so"), folder.path().join(LIBRARY_NAME))
        .expect("the stand-in has been built");
    folder
}

impl Default for StandIn {
    fn default() -> Self {
        let folder = install();
        // SAFETY: the library is this very crate, from the same run of the compiler, so its types
        // are ours. It stays loaded.
        let state = unsafe {
            let library = Library::new(folder.path().join(LIBRARY_NAME));
            let library = ManuallyDrop::new(library.expect("the stand-in loads"));
            let get =
                library.get::<extern "C" fn() -> &'static Mutex<State>>("cuda_stand_in_state");
            get.expect("it is the stand-in")()
        };
        Self { folder, state }
    }
}

impl StandIn {
    /// The library's file.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(LIBRARY_NAME)
    }

    /// Its settings and records. Every call of the driver waits while the result lives.
    pub fn state(&self) -> MutexGuard<'static, State> {
        state::lock(self.state)
    }

    /// Runs a function in place of every kernel, when its stream reaches it. No lock is held then,
    /// device addresses can be dereferenced, and an error becomes the context's sticky one.
    pub fn on_launch(&self, kernel: impl Fn(&Launch) -> status::Outcome + Send + Sync + 'static) {
        self.state().kernel = Some(Arc::new(kernel));
    }

    /// Panics if a rule was broken or anything is still held.
    #[track_caller]
    pub fn assert_clean(&self) {
        let state = self.state();
        assert_eq!((&state.violations, state.leaks()), (&Vec::new(), Vec::new()));
    }
}
