//! Turning the source of a test or a scenario into an executable.

use std::borrow::Cow;
use std::env;
use std::ffi::OsString;
use std::fs;
use std::hash::Hash;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::environment::{self, Variables};
use crate::process::{self, Finished};
use crate::runtime::Runtime;
use crate::toolchain::{self, Compiler, Fortran, Language, Request};

/// How long a build may take when the user names no limit.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// The name of the executable that a build writes.
pub const EXECUTABLE: &str = "main";

const SCRIPT: &str = "build.sh";

/// Something that builds into one executable.
pub enum Source {
    File(PathBuf, Language),
    Fortran(PathBuf),
    /// A folder with a `build.sh` that writes `./main`, from `$CC`, `$CXX`, `$FC` and `$OFFLOAD_FLAGS`.
    Scripted(PathBuf),
}

impl Source {
    /// What `path` is, if it is a source at all.
    pub fn of(path: &Path) -> Option<Self> {
        if path.is_dir() {
            path.join(SCRIPT).is_file().then(|| Self::Scripted(path.to_owned()))
        } else if Fortran::is_source(path) {
            Some(Self::Fortran(path.to_owned()))
        } else {
            Language::of(path).map(|language| Self::File(path.to_owned(), language))
        }
    }

    /// As [`Source::of`], for a path that the user has named as one.
    pub fn named(path: &Path) -> Result<Self> {
        Self::of(path).with_context(|| {
            format!(
                "{} is not a C, C++ or Fortran file, nor a folder with a {SCRIPT}",
                path.display()
            )
        })
    }

    pub fn path(&self) -> &Path {
        let (Self::File(path, _) | Self::Fortran(path) | Self::Scripted(path)) = self;
        path
    }
}

/// Extra compiler flags for each language.
#[derive(Clone)]
pub struct Flags {
    pub c: Vec<OsString>,
    pub cxx: Vec<OsString>,
    pub fortran: Vec<OsString>,
}

impl Flags {
    fn of(&self, language: Language) -> &[OsString] {
        match language {
            Language::C => &self.c,
            Language::Cxx => &self.cxx,
        }
    }
}

/// One build.
pub struct Job<'a> {
    pub source: &'a Source,
    pub flags: Flags,
    /// Where relative paths in the flags start: `.`, or a folder that `source` was joined to.
    pub base: &'a Path,
    /// The absolute path of the folder that gets the executable.
    pub output: &'a Path,
    /// A folder for temporary files, which a compiler that is killed leaves behind.
    pub scratch: &'a Path,
    pub timeout: Duration,
}

/// The compilers for C and C++. Fortran goes through `simrun fc`, so that only its own builds need flang.
pub struct Builder<'a> {
    runtime: &'a Runtime,
    c: Compiler,
    cxx: Compiler,
}

impl<'a> Builder<'a> {
    pub fn new(runtime: &'a Runtime) -> Result<Self> {
        let c = toolchain::find(Language::C, false, runtime)?;
        Ok(Self { runtime, c, cxx: toolchain::find(Language::Cxx, false, runtime)? })
    }

    /// All about the compilers that could change what they build.
    pub fn identity(&self) -> impl Hash {
        (&self.c, &self.cxx, self.runtime.folder(), self.runtime.is_exposed())
    }

    /// Runs a build. Its own failure is in the result; an error is ours.
    pub fn build(&self, job: &Job) -> Result<Finished> {
        let mut command = match job.source {
            Source::File(path, language) => {
                let mut args = vec![operand(path, job.base).into(), "-o".into()];
                args.push(job.output.join(EXECUTABLE).into());
                args.extend_from_slice(job.flags.of(*language));
                let request = Request::new(&args, job.base)?;
                self.compiler(*language, &request)?.command(*language, &request, self.runtime)?
            }
            Source::Fortran(path) => fortran_command(path, job)?,
            Source::Scripted(folder) => self.script_command(folder, job)?,
        };
        // Only a test's own flags choose its device, also where `simrun fc` builds it.
        command.env_remove(toolchain::target::VARIABLE);
        process::watch(command.env("TMPDIR", job.scratch), job.timeout)
    }

    /// The default compiler may be unable to build for a GPU, so one that can is sought when needed.
    fn compiler(&self, language: Language, request: &Request) -> Result<Cow<'_, Compiler>> {
        Ok(match language {
            _ if request.needs_device_runtime() => {
                Cow::Owned(toolchain::find(language, true, self.runtime)?)
            }
            Language::C => Cow::Borrowed(&self.c),
            Language::Cxx => Cow::Borrowed(&self.cxx),
        })
    }

    /// A script splits `$CC` and `$OFFLOAD_FLAGS` at spaces, so paths and the user's flags go
    /// into wrappers that it finds on `PATH`.
    fn script_command(&self, folder: &Path, job: &Job) -> Result<Command> {
        let tools = job.scratch.join("tools");
        fs::create_dir(&tools)?;
        let mut variables = Variables::new();
        environment::prepend(&mut variables, "PATH", &tools, |_| false)?;
        let base = std::path::absolute(job.base)?;
        let mut wrap = |variable: &str, name: &str, [before, after]: [Vec<OsString>; 2]| {
            variables.insert(variable.into(), name.into());
            let script = toolchain::wrapper_script(&before, &after)?;
            Ok::<_, anyhow::Error>(process::write_executable(&tools.join(name), &script)?)
        };
        let fortran = vec![env::current_exe()?.into(), "fc".into()];
        wrap("FC", "simrun-fc", [fortran, anchored(&job.flags.fortran, &base)])?;
        let mut offload_flags = Vec::new();
        for (variable, name, language) in
            [("CXX", "simrun-c++", Language::Cxx), ("CC", "simrun-cc", Language::C)]
        {
            let flags = anchored(job.flags.of(language), &base);
            let request = Request::new(&flags, &base)?;
            let compiler = self.compiler(language, &request)?;
            wrap(variable, name, compiler.plain_command(language, &request, self.runtime)?)?;
            offload_flags = compiler.offload_flags(&request);
        }
        variables.insert("OFFLOAD_FLAGS".into(), offload_flags.join(" ").into());

        let script = std::path::absolute(folder.join(SCRIPT))?;
        let mut command = Command::new("/bin/sh");
        if which::which(&script).is_ok() {
            // An executable script chooses its own interpreter.
            command.args(["-c", "exec \"$0\""]);
        }
        command.arg(script).current_dir(job.output).envs(variables);
        Ok(command)
    }
}

fn fortran_command(path: &Path, job: &Job) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("fc").arg(operand(path, job.base)).arg("-o").arg(job.output.join(EXECUTABLE));
    // Builds that run side by side must not share the files of their modules.
    let is_folder = |flag: &OsString| flag == "-module-dir" || flag.as_bytes().starts_with(b"-J");
    if !job.flags.fortran.iter().any(is_folder) {
        command.arg("-J").arg(job.scratch);
    }
    command.args(&job.flags.fortran).current_dir(job.base);
    Ok(command)
}

/// A source's path as short as the user wrote it, since messages repeat it, but never like an option.
fn operand(path: &Path, base: &Path) -> PathBuf {
    let path = path.strip_prefix(base).unwrap_or(path);
    match path.as_os_str().as_bytes() {
        [b'-' | b'@', ..] => Path::new(".").join(path),
        _ => path.to_owned(),
    }
}

/// The flags, with `-I` and `-L` folders that hold in any working folder.
fn anchored(flags: &[OsString], base: &Path) -> Vec<OsString> {
    let mut is_folder = false;
    let anchor = |flag: &OsString| match flag.as_bytes() {
        _ if std::mem::take(&mut is_folder) => base.join(flag).into(),
        b"-I" | b"-L" | b"-isystem" => {
            is_folder = true;
            flag.clone()
        }
        [b'-', option @ (b'I' | b'L'), folder @ ..] => {
            let folder = base.join(std::ffi::OsStr::from_bytes(folder));
            OsString::from_vec([&[b'-', *option], folder.as_os_str().as_bytes()].concat())
        }
        _ => flag.clone(),
    };
    flags.iter().map(anchor).collect()
}
