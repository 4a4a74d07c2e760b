//! The drivers below the GPU plugins: the virtual GPU's, and a stand-in for AMD's.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use simrun_gpu_driver::GpuModel;
use simrun_gpu_driver::testing::{LIBRARY_NAME, WatchedDriver};
use simrun_test_support::hsa;

use crate::backend::{Driver, LOG_VARIABLE, MEMORY, host_library};

pub fn cuda(folder: &Path) -> Box<dyn Driver> {
    let driver = WatchedDriver::default();
    driver.state().gpus = vec![GpuModel { memory: MEMORY, ..Default::default() }; 2];
    // A GPU's constructors and destructors cannot write to the log themselves.
    driver.state().probe.hook = Some(Arc::new(|launch| {
        let phase = launch.kernel.strip_prefix("nvptx$device$")?;
        let log = std::fs::File::options().append(true).open(std::env::var_os(LOG_VARIABLE)?);
        log.unwrap().write_all(if phase == "init" { b"construct;" } else { b"destruct;" }).unwrap();
        None
    }));
    symlink(driver.path(), folder.join(LIBRARY_NAME)).unwrap();
    Box::new(driver)
}

impl Driver for WatchedDriver {
    fn arm_crash(&self) {}

    fn judge(&self, may_leak: bool) {
        let state = self.state();
        assert_eq!(state.probe.violations, [""; 0]);
        assert!(may_leak || state.leaks().is_empty(), "{:?}", state.leaks());
    }
}

/// In place of each kernel, the stand-in runs its build for the host.
pub fn hsa(folder: &Path) -> Box<dyn Driver> {
    let host_kernels = host_library(&["WITH_CONSTRUCTORS", "INIT_FINI_PREFIX \"amdgcn.device.\""]);
    let stand_in = hsa::StandIn::new(&format!(
        "gpus=gfx90a:sramecc+:xnack-,gfx90a:sramecc+:xnack-\nmemory={MEMORY}\nhost_kernels={}",
        host_kernels.display()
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
