//! Running a bundle's programs on one of the runtimes.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use simrun::{Capture, Outcome, Run, Variables};
use simrun_plugin_api::VIRTUAL_GPU;

use crate::manifest::{Program, Role};
use crate::toolchain::Vendor;

/// What libgomp prints for each kernel under `GOMP_DEBUG`. It is the only sign that libgomp has not
/// fallen back to the host.
pub const GCC_LAUNCH: &str = ": launch ";

/// What a bundle's programs run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The real GPU, through Simrun's runtime, or through libgomp for a program from GCC.
    Real,
    /// The virtual GPU.
    Virtual,
    /// The real GPU, through LLVM's runtime.
    Llvm,
}

/// An offload runtime, and the bundle whose programs run on it.
#[derive(Clone)]
pub struct Runtime<'a> {
    pub side: Side,
    /// Holds `libomptarget.so.19.1`.
    pub folder: PathBuf,
    pub bundle: &'a Path,
    pub vendor: Vendor,
    pub timeout: Duration,
}

impl Runtime<'_> {
    pub fn name(&self) -> &'static str {
        match self.side {
            Side::Real => "simrun",
            Side::Virtual => "virtual",
            Side::Llvm => "llvm",
        }
    }

    /// Runs a program of the bundle. It may not fall back to the host or to another kind of device.
    pub fn run(&self, path: &str, program: &Program, argument: Option<&str>) -> Result<Outcome> {
        let mut variables = self.variables(program)?;
        let search_path = (variables.remove("LD_LIBRARY_PATH").or(env::var_os("LD_LIBRARY_PATH")))
            .filter(|path| !path.is_empty());
        let libraries = [self.bundle.join("lib")]
            .into_iter()
            .chain((self.side == Side::Llvm).then(|| self.folder.clone()))
            .chain(search_path.iter().flat_map(env::split_paths));
        variables.insert("LD_LIBRARY_PATH".into(), env::join_paths(libraries)?);
        variables.insert("OMP_TARGET_OFFLOAD".into(), "mandatory".into());

        let folder = self.bundle.join("programs").join(path);
        let mut command = Command::new(folder.join("main"));
        command.args(argument).current_dir(&folder).envs(&program.env);
        let run = Run::new(command, &variables)?;
        // The programs test the runtime. A benchmark only has to finish and print its figures.
        let requires_simrun = self.side != Side::Llvm && program.role != Role::Benchmark;
        let run = if requires_simrun { run } else { run.not_requiring_offload() };
        run.capture(self.timeout, [Capture::default(), Capture::watching(&[GCC_LAUNCH.into()])])
    }

    fn variables(&self, program: &Program) -> Result<Variables> {
        let of_exec = |options: &[&str]| simrun::variables_for(&self.folder, options);
        match (self.side, &program.role) {
            (Side::Real, _) if program.is_from_gcc => {
                Ok([("GOMP_DEBUG".into(), "1".into())].into())
            }
            (Side::Real, _) => of_exec(&["--plugin", self.vendor.plugin()]),
            (Side::Llvm, _) => Ok(Variables::new()),
            // A mistake must come to the end that it has on a GPU, and the checks would name it earlier.
            (Side::Virtual, Role::Mistake(_)) => of_exec(&["--plugin", VIRTUAL_GPU]),
            (Side::Virtual, _) => of_exec(&["--plugin", VIRTUAL_GPU, "--check"]),
        }
    }
}
