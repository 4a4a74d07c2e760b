//! `simrun cc`, `simrun c++` and `simrun fc`.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::runtime::Runtime;
use crate::toolchain::{self, Fortran, Language, Request};
use crate::{cache, process, text};

pub fn run(language: Language, args: &[OsString]) -> Result<ExitCode> {
    let (request, runtime) = (Request::new(args, Path::new("."))?, Runtime::unpack()?);
    let compiler = toolchain::find(language, request.needs_device_runtime(), &runtime)?;
    Ok(start(compiler.command(language, &request, &runtime)?, &request, &runtime))
}

pub fn run_fortran(args: &[OsString]) -> Result<ExitCode> {
    let (request, runtime) = (Request::new(args, Path::new("."))?, Runtime::unpack()?);
    Ok(start(Fortran::find(&request)?.command(&request, &runtime)?, &request, &runtime))
}

fn start(mut compiler: Command, request: &Request, runtime: &Runtime) -> ExitCode {
    if runtime.is_exposed() && request.links() && cache::is_first_time("warned-exposed") {
        text::warn(format_args!(
            "programs that are linked now start only under \
             `simrun exec`\n  \
             note: they cannot name {} in their RUNPATH, since it lies below a folder that other \
             users can write to\n  \
             note: to start them directly, set XDG_CACHE_HOME to a folder of your own and link again",
            runtime.folder().display()
        ));
    }
    process::replace_with(&mut compiler)
}
