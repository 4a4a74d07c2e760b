//! What clang and flang need to build for NVIDIA's GPUs: LLVM's device runtime, and a CUDA toolkit.
//!
//! For the virtual GPU, the toolkit is a folder in the cache with just enough in it for clang to
//! accept it. Its tools are scripts that call `simrun-cubin`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::probe::ask;
use super::{Compiler, check};
use crate::runtime::Runtime;
use crate::{cache, process};

/// The option that asks for the virtual GPU, which is simrun's own among the compiler's.
pub const OPTION: &str = "--gpu";

/// What is built for unless the user names an architecture.
pub const ARCHITECTURE: &str = "sm_80";

/// LLVM's name for NVIDIA's GPUs.
pub const TRIPLE: &str = "nvptx64-nvidia-cuda";

/// Clang takes the version of PTX, and the architectures that it allows, from this.
const CUDA_HEADER: &str = "#define CUDA_VERSION 12080\n";

/// Whether NVIDIA's assembler is in one of the places where clang looks by itself.
pub fn has_toolkit() -> bool {
    let places = ["ptxas", "/usr/local/cuda/bin/ptxas", "/usr/lib/cuda/bin/ptxas"];
    places.iter().any(|ptxas| which::which(ptxas).is_ok())
}

/// The folder with the device runtime for NVIDIA's GPUs, given the `lib` folder of a release of LLVM.
pub fn device_runtime(libraries: &Path, version: u32) -> Result<PathBuf> {
    let name = match version {
        ..20 => format!("libomptarget-nvptx-{ARCHITECTURE}.bc"),
        _ => "libomptarget-nvptx.bc".into(),
    };
    let folders = [libraries.join(TRIPLE), libraries.to_owned()];
    folders.into_iter().find(|folder| folder.join(&name).exists()).with_context(|| {
        format!(
            "it has no device runtime for NVIDIA's GPUs: {name} is not in {}",
            libraries.display()
        )
    })
}

/// Our toolkit for one clang and one runtime folder, made if need be. There is a second one for
/// `--check`, whose tools mark what they write.
pub fn toolkit(clang: &Compiler, runtime: &Runtime, is_checked: bool) -> Result<PathBuf> {
    let program = runtime.folder().join("simrun-cubin");
    let mark = is_checked.then(|| check::OPTION.into());
    let key = cache::name_for((&clang.fingerprint, &program, &mark, CUDA_HEADER));
    let records = cache::compilers()?;
    let folder = records.join(format!("toolkit-{key}"));
    let parts = ["bin/ptxas", "bin/nvlink", "include/cuda.h", "nvvm/libdevice/libdevice.10.bc"];
    let is_whole = || parts.iter().all(|part| folder.join(part).exists());
    if cache::mark_used(&folder).is_ok() && is_whole() {
        return Ok(folder);
    }
    let make = || -> Result<()> {
        let scratch = tempfile::tempdir_in(&records)?;
        let [ptxas, nvlink, header, libdevice] = parts.map(|part| scratch.path().join(part));
        for part in [&ptxas, &header, &libdevice] {
            cache::create_folder(part.parent().unwrap_or(part))?;
        }
        // A link would not do, since flang looks for the toolkit around the real file.
        for tool in [ptxas, nvlink] {
            let words = [program.clone().into(), tool.file_name().unwrap_or_default().into()];
            process::write_executable(&tool, &super::wrapper_script(&words, mark.as_slice())?)?;
        }
        fs::write(header, CUDA_HEADER)?;
        // The maths library is empty, so its functions stay undefined and the virtual GPU supplies
        // them. Clang writes it itself, since it warns about one with another layout of data.
        let (target, output) = (format!("--target={TRIPLE}"), format!("-o{}", libdevice.display()));
        ask(&clang.path, &[&target, "-nogpulib", "-emit-llvm", "-c", "-xc", "/dev/null", &output])?;
        // Each part appears in one step, so builds that run side by side only repeat the work.
        for part in parts {
            let path = folder.join(part);
            cache::create_folder(path.parent().unwrap_or(&path))?;
            fs::rename(scratch.path().join(part), path)?;
        }
        Ok(())
    };
    make().with_context(|| format!("cannot put the tools for the GPU in {}", folder.display()))?;
    Ok(folder)
}
