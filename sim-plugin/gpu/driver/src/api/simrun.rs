//! What Simrun's own runtime can tell this driver, and could not tell NVIDIA's.

use simrun_plugin_api::{Allocation, MemoryKind, Reporter};
use simrun_sys::lock;

use super::Out;
use crate::checker;
use crate::cuda::status::INVALID_VALUE;
use crate::driver::MEMORY;

api! {
    /// Says, before `cuInit`, that Simrun's runtime is the caller, and where findings go.
    fn simrunAttach(driver, reporter: Option<Reporter>) {
        driver.client.is_attached = true;
        driver.client.reporter = reporter.or(driver.client.reporter)
    }

    /// Lets the current context's kernels use all of the host's memory.
    fn simrunReachPageableMemory(driver) {
        lock(&driver.current_context()?.engine.settings).reaches_host = true
    }

    /// Gives the address at which the checker can reach some device memory until that is freed, or
    /// zero. There is none unless the checker also hears of what kernels do there.
    fn simrunView(driver, out: Out<usize>, address: usize, len: usize) {
        let view = driver.unlocked(|| checker::is_connected().then(|| MEMORY.view(address, len))?);
        out.set(view.map_or(0, |view| view.as_ptr().expose_provenance()))?
    }

    /// Allocates at an address that suits the request, so that the caller needs no padding in which
    /// a stray access could hide. The usual calls free the result. `is_limit_chosen` says whether the
    /// user has asked for the limit on this memory.
    fn simrunAllocate(driver, out: Out<usize>, request: Option<&Allocation>, is_limit_chosen: Out<bool>) {
        let (request, gpu) = (*request.ok_or(INVALID_VALUE)?, driver.current_context()?.gpu);
        is_limit_chosen.set(request.kind == MemoryKind::Device && driver.gpus[gpu].is_memory_chosen)?;
        out.set(driver.allocate(request)?)?
    }
}
