//! flang, and the flags that it needs for our runtime. It borrows the C compiler's libomp.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::arguments::Arguments;
use super::probe::ask;
use super::{Compiler, Language, check};
use crate::runtime::Runtime;

/// The entry points that its kernels call differ from one release to the next.
const VERSION: u32 = 22;

/// flang's own default is OpenMP 3.1, under which it refuses later clauses. This is clang's.
const DEFAULTS: [&str; 2] = ["-fopenmp", "-fopenmp-version=51"];

/// Lets our runtime save what the program has printed, before it stops the program.
const EXPORT_FLUSH: &str =
    "-Wl,--export-dynamic-symbol=_ZN7Fortran7runtime2io18FlushOutputOnCrashERKNS0_10TerminatorE";

pub struct Flang {
    path: PathBuf,
    triple: String,
    clang: Compiler,
}

impl Flang {
    /// The one that `SIMRUN_FC` names, or the first on `PATH` that will do.
    pub fn find(runtime: &Runtime) -> Result<Self> {
        let (path, triple) = match env::var_os("SIMRUN_FC").filter(|name| !name.is_empty()) {
            Some(name) => which::which(&name)
                .ok()
                .context("there is no such program")
                .and_then(examine)
                .with_context(|| format!("cannot use SIMRUN_FC={}", name.display()))?,
            None => search()?,
        };
        let clang = super::find(Language::C, runtime).context("flang needs clang's libomp")?;
        Ok(Self { path, triple, clang })
    }

    /// The command that compiles or links with `args`, and all that offloading needs.
    pub fn command(&self, args: &[OsString], runtime: &Runtime) -> Result<Command> {
        let here = Path::new(".");
        let arguments = Arguments::read(args, here);
        let mut command = Command::new(&self.path);
        // No line tables are added: flang 22 passes the text of each clause without them, and
        // crashes on some optimised kernels with them.
        command.args(DEFAULTS);
        if !arguments.chooses_targets() {
            command.arg(format!("-fopenmp-targets={}", self.triple)).arg("-nogpulib");
        }
        if arguments.links() {
            for folder in [runtime.folder(), &self.clang.support] {
                command.arg("-L").arg(folder);
            }
            command.args(self.clang.runpath_flags(runtime)).arg(EXPORT_FLUSH);
            if check::needs_checker(false, &arguments, here)? {
                command.args(check::link_flags());
            }
        }
        command.args(args);
        Ok(command)
    }
}

fn search() -> Result<(PathBuf, String)> {
    let mut refusals = String::new();
    for name in [&format!("flang-{VERSION}"), "flang", "flang-new"] {
        let Ok(path) = which::which(name) else { continue };
        match examine(path.clone()) {
            Ok(found) => return Ok(found),
            Err(cause) => refusals += &format!("\n  {}: {cause:#}", path.display()),
        }
    }
    bail!(
        "no working flang {VERSION} is on PATH: install it (on Debian: apt install flang-{VERSION} \
         clang-tools-{VERSION}), or name it in SIMRUN_FC{refusals}"
    )
}

/// Gives the path back with the compiler's target, if it will do.
fn examine(path: PathBuf) -> Result<(PathBuf, String)> {
    let needed = format!("Simrun needs flang {VERSION}");
    let about = ask(&path, &["--version"])?;
    let after = |label: &str| about.lines().find_map(|line| Some(line.split_once(label)?.1));
    let version = ["flang version ", "flang-new version "]
        .into_iter()
        .find_map(|label| after(label)?.split('.').next()?.parse::<u32>().ok());
    let ((version, triple), folder) = (version.zip(after("Target: ")).zip(after("InstalledDir: ")))
        .with_context(|| format!("it is not LLVM's flang, and {needed}"))?;
    ensure!(version == VERSION, "it is flang {version}, and {needed}");
    let wrapper = "clang-linker-wrapper";
    ensure!(
        Path::new(folder).join(wrapper).exists() || which::which(wrapper).is_ok(),
        "{wrapper} is missing: install it (on Debian: apt install clang-tools-{VERSION})"
    );
    Ok((path, triple.to_owned()))
}
