//! Only an image that really calls the host through RPC is refused, whatever else it defines.

use simrun_gpu::refuse_rpc;
use simrun_test_support::cuda::cuda_home;
use simrun_test_support::{build, device_image};

/// Its kernel has a state machine, for which clang 22 links the part of its device runtime that also
/// defines the client.
const PROGRAM: &str = r#"
unsigned long long __llvm_omp_host_call(void *function, void *data, unsigned long size);
int other(int x);
int main(void) {
  int x = 0;
#pragma omp target map(x)
  {
#pragma omp parallel
#pragma omp atomic
    x++;
#if CALLS && (__AMDGPU__ || __NVPTX__)
    x = __llvm_omp_host_call(0, &x, sizeof x);
#else
    x = other(x);
#endif
  }
}
int other(int x) { return x * x; }
"#;

fn check(flags: &str) {
    let image = |calls| {
        let flags = format!("-fopenmp -L/usr/lib/llvm-19/lib -DCALLS={calls} {flags}");
        device_image(build("clang-22", &flags, PROGRAM))
    };
    let quiet = image(0);
    assert!(quiet.windows(17).any(|bytes| bytes == b"__llvm_rpc_client"), "{flags}");
    refuse_rpc(&quiet).expect(flags);
    let error = refuse_rpc(&image(1)).expect_err(flags);
    assert!(error.message.contains("calls the host through RPC (__llvm_"), "{error}");
}

#[test]
fn in_cubins() {
    let tools = format!("--cuda-path={} -foffload-lto", cuda_home().display());
    for flags in ["sm_80 -O1", "sm_80 -O0 -g", "sm_90 -O1", "sm_90 -O0 -g"] {
        check(&format!("{tools} --offload-arch={flags}"));
    }
}

#[test]
fn in_amd_code_objects() {
    for flags in ["gfx90a -O0", "gfx90a -O1", "gfx1030 -O1", "gfx1200 -O1"] {
        check(&format!("-nogpulib -Xoffload-linker -lompdevice --offload-arch={flags}"));
    }
}
