//! Compiling programs for one GPU architecture.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    pub fn of(architecture: &str) -> Result<Self> {
        let plain = architecture.chars().all(|c| c.is_ascii_alphanumeric() || "_:+-".contains(c));
        match architecture {
            _ if plain && architecture.starts_with("sm_") => Ok(Self::Nvidia),
            _ if plain && architecture.starts_with("gfx") => Ok(Self::Amd),
            _ => bail!("{architecture:?} is not a GPU architecture such as sm_90 or gfx90a"),
        }
    }

    /// Its name in `programs.toml`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Nvidia => "nvidia",
            Self::Amd => "amd",
        }
    }

    pub fn plugin(self) -> &'static str {
        match self {
            Self::Nvidia => "cuda",
            Self::Amd => "hsa",
        }
    }

    pub fn plugin_file(self) -> String {
        format!("libsimrun_plugin_{}.so", self.plugin())
    }
}

/// A family of compilers, and the model that it compiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    Clang19,
    Clang22,
    Flang,
    Gcc,
    GccOpenAcc,
}

/// A way to build a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Build {
    pub compiler: Compiler,
    pub is_optimised: bool,
}

impl Compiler {
    pub fn name(self) -> &'static str {
        match self {
            Self::Clang19 => "clang-19",
            Self::Clang22 => "clang-22",
            Self::Flang => "flang",
            Self::Gcc | Self::GccOpenAcc => "gcc",
        }
    }

    pub fn is_clang(self) -> bool {
        matches!(self, Self::Clang19 | Self::Clang22)
    }

    pub fn is_gcc(self) -> bool {
        matches!(self, Self::Gcc | Self::GccOpenAcc)
    }

    /// The commands for C, C++ and Fortran.
    fn commands(self) -> [&'static str; 3] {
        match self {
            Self::Clang19 => ["clang-19", "clang++-19", "flang-22"],
            Self::Clang22 | Self::Flang => ["clang-22", "clang++-22", "flang-22"],
            Self::Gcc | Self::GccOpenAcc => ["gcc", "g++", "gfortran"],
        }
    }
}

impl Build {
    /// The one build that every bundle has, and that LLVM 19's runtime and the benchmarks use.
    pub const PLAIN: Self = Self { compiler: Compiler::Clang19, is_optimised: true };

    fn level(self) -> &'static str {
        if self.is_optimised { "-O2" } else { "-O0" }
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.compiler.name(), self.level())
    }
}

pub struct Toolchain {
    architecture: String,
    /// The folder of NVIDIA's tools, if the GPU is theirs.
    pub cuda: Option<PathBuf>,
    path: OsString,
    /// Holds libomp, and the libomptarget that programs are linked against.
    pub libraries: PathBuf,
}

impl Toolchain {
    pub fn new(architecture: &str, vendor: Vendor) -> Result<Self> {
        let mut path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let cuda = (vendor == Vendor::Nvidia).then(cuda_folder).transpose()?;
        path.splice(..0, cuda.iter().map(|cuda| cuda.join("bin")));
        let resources = succeed(Command::new("clang-19").arg("-print-resource-dir"))?;
        let libraries = Path::new(resources.trim()).join("../..");
        Ok(Self {
            architecture: architecture.into(),
            cuda,
            path: env::join_paths(path)?,
            libraries,
        })
    }

    /// The flags that all of a build's compilers take.
    fn flags(&self, build: Build) -> String {
        let (level, libraries) = (build.level(), self.libraries.display());
        let llvm = format!("-fopenmp -fopenmp-version=51 --offload-arch={}", self.architecture);
        // GCC would have ptxas check its PTX, which is for older GPUs than ptxas knows.
        let gcc = ["-lm", "-fno-pic", "-Wa,--no-verify"].join(" -foffload-options=");
        let gcc = format!("{level} -g1 -no-pie -foffload-options={gcc}");
        // With line tables, a cubin lists its PTX, which the virtual GPU runs. Its machine code is
        // optimised all the same, as it would not be with `-g`.
        let listed = format!("-gline-tables-only -L{libraries}");
        match (build.compiler, &self.cuda) {
            (Compiler::Gcc, _) => format!("-fopenmp {gcc}"),
            (Compiler::GccOpenAcc, _) => format!("-fopenacc {gcc}"),
            (_, None) => {
                format!("{level} {llvm} -nogpulib -foffload-lto -lomptarget.devicertl -DHSA")
            }
            // With line tables, flang writes debug sections that ptxas refuses in optimised code. Its
            // link lists the device runtime's PTX only with `-g`.
            (Compiler::Flang, _) => {
                format!("{level} {llvm} -gline-directives-only -Xoffload-linker -g -L{libraries}")
            }
            // The link is always optimised, which leaves functions from `-O0` as they are. Otherwise
            // clang 19 crashes, and clang 22 puts megabytes of unused device runtime into each program.
            (_, Some(cuda)) => format!(
                "-O2 -Xclang {level} {llvm} {listed} -foffload-lto --cuda-path={} -Wno-unknown-cuda-version",
                cuda.display()
            ),
        }
    }

    /// Builds `main` in a new folder, from a source file or from a folder with a `build.sh`.
    pub fn compile(
        &self,
        build: Build,
        source: &Path,
        extra: &[&str],
        folder: &Path,
    ) -> Result<()> {
        fs::create_dir_all(folder)?;
        let (flags, [c, cxx, fortran]) = (self.flags(build), build.compiler.commands());
        let mut command;
        if source.is_dir() {
            command = Command::new("sh");
            command.arg(source.join("build.sh"));
            // Beside flang's objects, clang's link only as bitcode, and flang refuses the flag for that.
            let c =
                if build.compiler == Compiler::Flang { &format!("{c} -foffload-lto") } else { c };
            command.envs([("CC", c), ("CXX", cxx), ("FC", fortran), ("OFFLOAD_FLAGS", &flags)]);
        } else {
            command = Command::new(match source.extension().and_then(|ending| ending.to_str()) {
                Some("c") => c,
                Some("cpp") => cxx,
                _ => fortran,
            });
            command.arg(source).args(flags.split_whitespace()).args(extra);
            command.args(["-lm", "-o", "main"]);
        }
        // The linker looks there for what a program's own libraries need.
        command.env("LD_LIBRARY_PATH", &self.libraries);
        succeed(command.current_dir(folder).env("PATH", &self.path)).map(drop)
    }
}

fn cuda_folder() -> Result<PathBuf> {
    let default = || Some(env::home_dir()?.join(".cache/simrun/cuda"));
    let cuda = env::var_os("SIMRUN_CUDA").map(PathBuf::from).or_else(default);
    let cuda = std::path::absolute(cuda.context("neither SIMRUN_CUDA nor HOME is set")?)?;
    let found = cuda.join("bin/ptxas").exists();
    ensure!(found, "{} has no ptxas: run scripts/setup-cuda", cuda.display());
    Ok(cuda)
}

/// The path of one of GCC's shared libraries.
pub fn gcc_library(name: &str) -> Result<PathBuf> {
    Ok(succeed(Command::new("gfortran").arg(format!("-print-file-name={name}")))?.trim().into())
}

/// Runs a tool that must succeed, and returns its output.
pub fn succeed(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {tool}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{tool} failed:\n{}", complaint.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
