//! A clang that can build offload programs, and the flags that it needs for ours.

mod arguments;
pub mod check;
mod flang;
mod fortran;
mod gpu;
mod probe;
mod request;
mod sanitizers;
pub mod target;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::fortran::Fortran;
pub use self::probe::find;
pub use self::request::{Device, Request};
use crate::cache;
use crate::runtime::{EXEC_ONLY, Runtime};

/// The link to libomp in a support folder.
const LIBOMP: &str = "libomp.so";

/// Only with these does a program tell the runtime its source lines and the text of its clauses,
/// without which the runtime cannot see that the compiler has dropped a part of a section.
const LINE_TABLES: &str = "-gline-tables-only";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    Cxx,
}

/// A compiler that has built a trial program.
#[derive(Clone, Hash, Serialize, Deserialize)]
pub struct Compiler {
    path: PathBuf,
    version: u32,
    /// Its own target, which is also that of the virtual device's images.
    triple: String,
    has_libatomic: bool,
    linker_wrapper: PathBuf,
    /// The `lib` folder of its release of LLVM.
    libraries: PathBuf,
    /// Stands for the compiler's file, and changes when that does.
    fingerprint: String,
    /// A cache folder with links to `omp.h` and libomp, its own or borrowed. It is better in a
    /// `RUNPATH` than their real folder, since LLVM's libomptarget lies there too.
    support: PathBuf,
}

impl Compiler {
    /// The command that does what is asked, with all that offloading needs.
    pub fn command(
        &self,
        language: Language,
        request: &Request,
        runtime: &Runtime,
    ) -> Result<Command> {
        let arguments = &request.arguments;
        let mut first = self.search_flags(language, request, runtime)?;
        first.extend((!arguments.chooses_debug_level()).then(|| LINE_TABLES.into()));
        first.extend(self.offload_flags(request).into_iter().map(Into::into));
        let is_given = check::is_given(&request.options);
        let has_checker =
            request.links() && check::needs_checker(is_given, arguments, request.base)?;
        let mut last = self.toolkit_flags(request, runtime, is_given || has_checker)?;
        if request.links() {
            first.extend(self.runpath_flags(runtime));
            last.extend(self.link_flags(request)?);
        }
        let mut command = Command::new(&self.path);
        command.args(never_unused(first)).args(check::expand(request, has_checker)?);
        command.args(never_unused(last)).args(request.files).current_dir(request.base);
        Ok(command)
    }

    /// The flags that make an image for the device that is asked for.
    pub fn offload_flags(&self, request: &Request) -> Vec<String> {
        request.offload_flags(&self.triple)
    }

    /// The words before and after a script's arguments, for a command that has the flags in `request`
    /// and finds libomp and our runtime, but leaves offloading to those arguments.
    pub fn plain_command(
        &self,
        language: Language,
        request: &Request,
        runtime: &Runtime,
    ) -> Result<[Vec<OsString>; 2]> {
        let mut first = self.search_flags(language, request, runtime)?;
        // clang takes the last level of debug information, so the user's wins over this one.
        first.push(LINE_TABLES.into());
        let before = [self.path.clone().into()].into_iter().chain(never_unused(first));
        let is_checked = check::is_given(&request.options);
        let mut after = check::expand(request, is_checked)?;
        let toolkit = self.toolkit_flags(request, runtime, is_checked)?;
        after.extend(never_unused(
            [toolkit, self.link_flags(request)?, self.runpath_flags(runtime)].concat(),
        ));
        Ok([before.collect(), after])
    }

    /// These come first, so that `-lomptarget` finds ours before any that the user's flags lead to.
    fn search_flags(
        &self,
        language: Language,
        request: &Request,
        runtime: &Runtime,
    ) -> Result<Vec<OsString>> {
        let support = self.support.as_path();
        let paths = [("-L", runtime.folder()), ("-L", support), ("-idirafter", support)];
        let mut flags: Vec<OsString> =
            paths.into_iter().flat_map(|(flag, path)| [flag.into(), path.into()]).collect();
        flags.extend((language == Language::Cxx).then(|| "--driver-mode=g++".into()));
        // Otherwise each file gets a device runtime of its own, which only that file's kernels start.
        // A function that another file's kernel calls could then use nothing of OpenMP.
        flags.extend(request.leaves_gpu_flags_to_us().then(|| "-foffload-lto".into()));
        if request.needs_device_runtime() {
            // Debian's clang 19 does not look in its own folder.
            flags.push(joined("--libomptarget-nvptx-bc-path=", &self.device_runtime()?));
        }
        Ok(flags)
    }

    /// These follow the user's flags, which may name a toolkit that is not there.
    fn toolkit_flags(
        &self,
        request: &Request,
        runtime: &Runtime,
        is_checked: bool,
    ) -> Result<Vec<OsString>> {
        if request.device != Device::VirtualGpu {
            return Ok(Vec::new());
        }
        let toolkit = joined("--cuda-path=", &gpu::toolkit(self, runtime, is_checked)?);
        let mut flags = vec![toolkit, "-Wno-unknown-cuda-version".into()];
        // Clang 19 crashes on the unused parts of its device runtime unless the link removes them. The
        // user's functions are marked to stay unoptimised.
        if self.version < 20
            && request.leaves_gpu_flags_to_us()
            && request.arguments.optimisation() == Some("-O0")
        {
            flags.extend(["--offload-link", "-Wl,--opt-level=O1"].map(Into::into));
        }
        Ok(flags)
    }

    fn device_runtime(&self) -> Result<PathBuf> {
        gpu::device_runtime(&self.libraries, self.version)
    }

    /// Clang gives the device link every library of the host link.
    fn link_flags(&self, request: &Request) -> Result<Vec<OsString>> {
        let mut flags: Vec<OsString> = vec!["-Wl,--push-state,--as-needed".into(), "-lm".into()];
        flags.extend(self.has_libatomic.then(|| "-latomic".into()));
        flags.push("-Wl,--pop-state".into());
        flags.extend(sanitizers::link_flags(self, request)?);
        Ok(flags)
    }

    /// The program also runs when started directly, and finds a libomp that is not the system's.
    ///
    /// These precede the user's. After them, `cmake --install` would leave an empty entry, which
    /// means the current folder.
    ///
    /// A folder that another user could fill one day stays out of the `RUNPATH`.
    fn runpath_flags(&self, runtime: &Runtime) -> Vec<OsString> {
        let libomp = match cache::is_exposed(&self.support) {
            true => self.libomp().canonicalize().ok().and_then(|it| Some(it.parent()?.to_owned())),
            false => Some(self.support.clone()),
        };
        let libomp = libomp.map(|folder| linker_path("-rpath", &folder)).unwrap_or_default();
        // The linker looks for what other libraries need. One with a sysroot, such as conda's,
        // does not follow their RUNPATH.
        [
            runpath_to(runtime.folder(), runtime),
            libomp,
            linker_path("-rpath-link", runtime.folder()),
        ]
        .concat()
    }

    fn header(&self) -> PathBuf {
        self.support.join("omp.h")
    }

    fn libomp(&self) -> PathBuf {
        self.support.join(LIBOMP)
    }
}

impl Language {
    /// The language of a source file, by its extension.
    pub fn of(source: &Path) -> Option<Self> {
        match source.extension()?.to_str()? {
            "c" => Some(Self::C),
            "cpp" | "cc" | "cxx" | "c++" | "C" => Some(Self::Cxx),
            _ => None,
        }
    }
}

/// A shell script that runs a command with some words before its own arguments, and some after them.
pub fn wrapper_script(before: &[OsString], after: &[OsString]) -> Result<Vec<u8>> {
    let quote = |words: &[OsString]| shlex::bytes::try_join(words.iter().map(|it| it.as_bytes()));
    let parts: [&[u8]; _] =
        [b"#!/bin/sh\nexec ", &quote(before)?, b" \"$@\" ", &quote(after)?, b"\n"];
    Ok(parts.concat())
}

/// An option with a path as its value, in one word.
fn joined(option: &str, path: &Path) -> OsString {
    [option.as_ref(), path.as_os_str()].into_iter().collect()
}

/// The flags that let a program find a folder of the runtime when it is started directly. If that is
/// not safe, it must fail to start rather than find LLVM's libomptarget or NVIDIA's driver.
fn runpath_to(folder: &Path, runtime: &Runtime) -> Vec<OsString> {
    match runtime.is_exposed() {
        true => always_needed(EXEC_ONLY),
        false => linker_path("-rpath", folder),
    }
}

fn linker_path(option: &str, folder: &Path) -> Vec<OsString> {
    vec!["-Xlinker".into(), option.into(), "-Xlinker".into(), folder.into()]
}

/// The flags that make a program load a library of the runtime folder, whether it calls it or not.
fn always_needed(file: &str) -> Vec<OsString> {
    let library = format!("-l:{file}");
    ["-Wl,--push-state,--no-as-needed", &library, "-Wl,--pop-state"].map(Into::into).into()
}

/// Wraps flags so that `-Werror` has nothing to say about those that a step has no use for.
fn never_unused(flags: Vec<OsString>) -> impl Iterator<Item = OsString> {
    let [start, end] = ["--start-no-unused-arguments", "--end-no-unused-arguments"];
    [start.into()].into_iter().chain(flags).chain([end.into()])
}
