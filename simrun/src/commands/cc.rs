//! `simrun cc`, `simrun c++` and `simrun fc`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use crate::runtime::Runtime;
use crate::toolchain::{self, Fortran, Language, Request};
use crate::{cache, process, text};

pub fn run(language: Language, args: &[OsString]) -> Result<ExitCode> {
    let (request, runtime) = (Request::new(args, Path::new("."))?, Runtime::unpack()?);
    let compiler = toolchain::find(language, request.needs_device_runtime(), &runtime)?;
    let mut command = compiler.command(language, &request, &runtime)?;
    warn_if_exposed(&request, &runtime);
    Ok(process::replace_with(&mut command))
}

pub fn run_fortran(args: &[OsString]) -> Result<ExitCode> {
    let (request, runtime) = (Request::new(args, Path::new("."))?, Runtime::unpack()?);
    let compiler = Fortran::find(&request)?;
    let command = compiler.command(&request, &runtime)?;
    warn_if_exposed(&request, &runtime);
    Ok(process::end_like(compiler.run(command, &request)?.into()))
}

fn warn_if_exposed(request: &Request, runtime: &Runtime) {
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
}
