//! Compiling programs for one GPU architecture.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::manifest::Vendor;
use crate::process::succeed;

/// The only release for which Debian has the device runtime.
const CC: &str = "clang-19";
const CXX: &str = "clang++-19";

pub struct Toolchain {
    flags: String,
    path: OsString,
    /// Holds libomp, and the libomptarget that programs are linked against.
    pub libraries: PathBuf,
}

impl Toolchain {
    pub fn new(architecture: &str, vendor: Vendor) -> Result<Self> {
        let mut path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        if vendor == Vendor::Nvidia {
            let default = || Some(env::home_dir()?.join(".cache/simrun/cuda"));
            let cuda = env::var_os("SIMRUN_CUDA").map(PathBuf::from).or_else(default);
            let tools = cuda.context("neither SIMRUN_CUDA nor HOME is set")?.join("bin");
            let found = tools.join("ptxas").exists();
            ensure!(found, "{} has no ptxas: run scripts/setup-cuda", tools.display());
            path.insert(0, std::path::absolute(tools)?);
        }
        // With `-g` a cubin lists its PTX, so that a bundle can be tried on the virtual GPU first.
        let own = if vendor == Vendor::Amd { "-DHSA" } else { "-g -Xoffload-linker -g" };
        let flags = format!(
            "-O2 -fopenmp -fopenmp-version=51 --offload-arch={architecture} -nogpulib \
             -foffload-lto -lomptarget.devicertl {own}"
        );
        let resources = succeed(Command::new(CC).arg("-print-resource-dir"))?;
        let libraries = Path::new(resources.trim()).join("../..");
        Ok(Self { flags, path: env::join_paths(path)?, libraries })
    }

    /// Builds `main` in a new folder, from a source file or from a folder with a `build.sh`.
    pub fn compile(&self, source: &Path, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut command;
        if source.is_dir() {
            command = Command::new("sh");
            command.arg(source.join("build.sh"));
            command.envs([("CC", CC), ("CXX", CXX), ("OFFLOAD_FLAGS", &self.flags)]);
        } else {
            let is_c = source.extension().is_some_and(|extension| extension == "c");
            command = Command::new(if is_c { CC } else { CXX });
            command.arg(source).args(self.flags.split_whitespace()).args(["-lm", "-o", "main"]);
        }
        // The linker looks there for what a program's own libraries need.
        command.env("LD_LIBRARY_PATH", &self.libraries);
        succeed(command.current_dir(folder).env("PATH", &self.path)).map(drop)
    }
}
