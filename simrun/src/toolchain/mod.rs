//! A clang that can build offload programs, and the flags that it needs for ours.

mod arguments;
pub mod check;
mod flang;
mod probe;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use self::arguments::Arguments;
pub use self::flang::Flang;
pub use self::probe::find;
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
    /// Stands for the compiler's file, and changes when that does.
    fingerprint: String,
    /// A cache folder with links to `omp.h` and libomp, its own or borrowed. It is better in a
    /// `RUNPATH` than their real folder, since LLVM's libomptarget lies there too.
    support: PathBuf,
}

impl Compiler {
    /// The command that compiles or links with `args` in the folder `base`, and all that
    /// offloading needs.
    pub fn command(
        &self,
        language: Language,
        args: &[OsString],
        base: &Path,
        runtime: &Runtime,
    ) -> Result<Command> {
        let arguments = Arguments::read(args, base);
        let mut first = self.search_flags(language, runtime);
        first.extend((!arguments.chooses_debug_level()).then(|| LINE_TABLES.into()));
        if arguments.chooses_targets() {
            first.push("-fopenmp".into());
        } else {
            first.extend(self.offload_flags().map(Into::into));
        }
        if arguments.links() {
            first.extend(self.runpath_flags(runtime));
        }
        let mut command = Command::new(&self.path);
        // Whatever follows `--` is a file name.
        let (options, files) =
            args.split_at(args.iter().position(|arg| arg == "--").unwrap_or(args.len()));
        let has_checker =
            arguments.links() && check::needs_checker(check::is_given(options), &arguments, base)?;
        command.args(never_unused(first)).args(check::expand(options, has_checker));
        if arguments.links() {
            command.args(never_unused(self.link_flags()));
        }
        command.args(files).current_dir(base);
        Ok(command)
    }

    /// The flags that make an x86-64 image. It needs none of LLVM's libraries for GPUs.
    pub fn offload_flags(&self) -> [String; 3] {
        ["-fopenmp".into(), format!("-fopenmp-targets={}", self.triple), "-nogpulib".into()]
    }

    /// The words before and after a user's arguments, for a command that finds libomp and our
    /// runtime but leaves offloading to those arguments.
    pub fn plain_command(&self, language: Language, runtime: &Runtime) -> [Vec<OsString>; 2] {
        // clang takes the last level of debug information, so the user's wins over this one.
        let first = [self.search_flags(language, runtime), vec![LINE_TABLES.into()]].concat();
        let before = [self.path.clone().into()].into_iter().chain(never_unused(first));
        let after = [self.link_flags(), self.runpath_flags(runtime)].concat();
        [before.collect(), never_unused(after).collect()]
    }

    /// These come first, so that `-lomptarget` finds ours before any that the user's flags lead to.
    fn search_flags(&self, language: Language, runtime: &Runtime) -> Vec<OsString> {
        let support = self.support.as_path();
        let paths = [("-L", runtime.folder()), ("-L", support), ("-idirafter", support)];
        let paths = paths.into_iter().flat_map(|(flag, path)| [flag.into(), path.into()]);
        paths.chain((language == Language::Cxx).then(|| "--driver-mode=g++".into())).collect()
    }

    /// Clang gives the device link every library of the host link.
    fn link_flags(&self) -> Vec<OsString> {
        let mut flags: Vec<OsString> = vec!["-Wl,--push-state,--as-needed".into(), "-lm".into()];
        flags.extend(self.has_libatomic.then(|| "-latomic".into()));
        flags.push("-Wl,--pop-state".into());
        flags
    }

    /// The program also runs when started directly, and finds a libomp that is not the system's.
    ///
    /// These precede the user's. After them, `cmake --install` would leave an empty entry, which
    /// means the current folder.
    ///
    /// A folder that another user could fill one day stays out of the `RUNPATH`.
    fn runpath_flags(&self, runtime: &Runtime) -> Vec<OsString> {
        let flags = |option: &str, folder: &Path| {
            vec!["-Xlinker".into(), option.into(), "-Xlinker".into(), folder.into()]
        };
        // Without the folder, the program must fail to start rather than find LLVM's libomptarget.
        let ours = match runtime.is_exposed() {
            true => always_needed(EXEC_ONLY),
            false => flags("-rpath", runtime.folder()),
        };
        let libomp = match cache::is_exposed(&self.support) {
            true => self.libomp().canonicalize().ok().and_then(|it| Some(it.parent()?.to_owned())),
            false => Some(self.support.clone()),
        };
        let libomp = libomp.map(|folder| flags("-rpath", &folder)).unwrap_or_default();
        // The linker looks for what other libraries need. One with a sysroot, such as conda's,
        // does not follow their RUNPATH.
        [ours, libomp, flags("-rpath-link", runtime.folder())].concat()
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

/// Whether a compiler will link, given these arguments.
pub fn links(args: &[OsString]) -> bool {
    Arguments::read(args, Path::new(".")).links()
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
