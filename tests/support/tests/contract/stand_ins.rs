//! The stand-in drivers. In place of each kernel they run its build for the host.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use libloading::Library;
use simrun_cuda_stand_in as cuda;
use simrun_test_support::hsa;

use crate::backend::{Driver, MEMORY, host_library};

/// Builds the kernels for the host. The prefix starts the names of the init and fini kernels.
fn host_kernels(prefix: &str) -> PathBuf {
    host_library(&["WITH_CONSTRUCTORS", &format!("INIT_FINI_PREFIX {prefix:?}")])
}

pub fn cuda(folder: &Path) -> Box<dyn Driver> {
    let stand_in = cuda::StandIn::default();
    stand_in.state().gpus = vec![cuda::GpuModel { memory: MEMORY, ..Default::default() }; 2];
    // SAFETY: the host kernels have no initialisers.
    let host_kernels = unsafe { Library::new(host_kernels("nvptx$device$")) }.unwrap();
    stand_in.on_launch(move |launch| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| launch.arguments.get(at).copied().unwrap_or(0));
        // SAFETY: each host kernel takes at most four words, and device addresses are valid here.
        unsafe {
            host_kernels.get::<extern "C" fn(u64, u64, u64, u64)>(&*launch.kernel).unwrap()(
                a, b, c, d,
            )
        };
        Ok(())
    });
    symlink(stand_in.path(), folder.join(cuda::LIBRARY_NAME)).unwrap();
    Box::new(stand_in)
}

impl Driver for cuda::StandIn {
    fn arm_crash(&self) {
        self.on_launch(|_| Err(cuda::status::ILLEGAL_ADDRESS));
    }

    fn judge(&self, may_leak: bool) {
        let state = self.state();
        assert_eq!(state.violations, [""; 0]);
        assert!(may_leak || state.leaks().is_empty(), "{:?}", state.leaks());
    }
}

pub fn hsa(folder: &Path) -> Box<dyn Driver> {
    let stand_in = hsa::StandIn::new(&format!(
        "gpus=gfx90a:sramecc+:xnack-,gfx90a:sramecc+:xnack-\nmemory={MEMORY}\nhost_kernels={}",
        host_kernels("amdgcn.device.").display()
    ));
    symlink(stand_in.path(), folder.join(hsa::LIBRARY_NAME)).unwrap();
    Box::new(stand_in)
}

impl Driver for hsa::StandIn {
    fn arm_crash(&self) {
        self.set("fault=trap");
    }

    fn judge(&self, may_leak: bool) {
        let report = self.report();
        assert_eq!(report.violations, [""; 0]);
        assert!(may_leak || report.live.is_empty(), "{:?}", report.live);
    }
}
