//! Builds NVIDIA images with clang 19 and the tools that `scripts/setup-cuda` installs.

use std::path::PathBuf;
use std::{env, fs};

use crate::build;

/// Where NVIDIA's tools and header are.
pub fn cuda_home() -> PathBuf {
    let default = || env::home_dir().expect("HOME is set").join(".cache/simrun/cuda");
    let home = env::var_os("SIMRUN_CUDA").map_or_else(default, PathBuf::from);
    assert!(
        home.join("bin/ptxas").exists(),
        "{} has no ptxas: run scripts/setup-cuda",
        home.display()
    );
    home
}

/// An OpenMP program for an architecture such as `sm_90`, with LLVM's device runtime. With `-g`, its
/// cubin lists its PTX, which the virtual GPU runs.
pub fn nvidia_program(architecture: &str, flags: &str, source: &str) -> PathBuf {
    let flags = format!(
        "-g -Xoffload-linker -g -O2 -fopenmp -fopenmp-version=51 --offload-arch={architecture} -foffload-lto \
         --cuda-path={} -Wno-unknown-cuda-version {flags}",
        cuda_home().display()
    );
    build("clang-19", &flags, source)
}

/// PTX from C with no OpenMP, in which kernels have the attribute `nvptx_kernel`.
pub fn ptx(architecture: &str, source: &str) -> String {
    let flags =
        format!("-O2 -S --target=nvptx64-nvidia-cuda -march={architecture} --cuda-feature=+ptx80");
    fs::read_to_string(build("clang-19", &flags, source)).expect("the compiler wrote it")
}

/// A cubin, made from PTX by `ptxas` (CUDA 13) or `ptxas-12`. It lists that PTX.
pub fn cubin(assembler: &str, architecture: &str, ptx: &str) -> Vec<u8> {
    let assembler = cuda_home().join("bin").join(assembler).display().to_string();
    fs::read(build(&assembler, &format!("-g -arch={architecture}"), ptx)).expect("ptxas wrote it")
}

/// Panics unless each of these C++ expressions is true of NVIDIA's `cuda.h`, which follows `prelude`.
pub fn assert_of_header(prelude: &str, facts: &[String]) {
    let assertions: String = facts.iter().map(|fact| format!("static_assert({fact});\n")).collect();
    let flags = format!("-xc++ -std=c++17 -c -w -I{}", cuda_home().join("include").display());
    build(
        "clang-19",
        &flags,
        &format!("{prelude}\n#include <cuda.h>\n#include <stddef.h>\n{assertions}"),
    );
}
