//! `simrun cc`, `simrun c++` and `simrun fc`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::runtime::Runtime;
use crate::toolchain::{self, Fortran, Language, Request, target};
use crate::{cache, process, text};

pub fn run(language: Language, args: &[OsString]) -> Result<ExitCode> {
    build(args, |request, runtime, must_return| {
        let compiler = toolchain::find(language, request.needs_device_runtime(), runtime)?;
        let mut command = compiler.command(language, request, runtime)?;
        warn_if_exposed(request, runtime);
        match must_return {
            true => Ok(process::end_like(process::run(&mut command)?.into())),
            false => Ok(process::replace_with(&mut command)),
        }
    })
}

pub fn run_fortran(args: &[OsString]) -> Result<ExitCode> {
    build(args, |request, runtime, _| {
        let compiler = Fortran::find(request)?;
        let command = compiler.command(request, runtime)?;
        warn_if_exposed(request, runtime);
        Ok(process::end_like(compiler.run(command, request)?.into()))
    })
}

/// Has `compile` do what the arguments ask. It may become the compiler, unless it is told that it must
/// return, which is so if there is a hint to give after a failure.
fn build(
    args: &[OsString],
    compile: impl FnOnce(&Request, &Runtime, bool) -> Result<ExitCode>,
) -> Result<ExitCode> {
    let replaced = target::replace_flags(args)?;
    let args = replaced.as_deref().unwrap_or(args);
    let hint = target::hint(args);
    let outcome = Request::new(args, Path::new("."))
        .and_then(|request| compile(&request, &Runtime::unpack()?, hint.is_some()));
    match (outcome, hint) {
        (Err(error), Some(hint)) => bail!("{error:#}\n  note: {hint}"),
        (Ok(status), Some(hint)) if status != ExitCode::SUCCESS => {
            text::note(hint);
            Ok(status)
        }
        (outcome, _) => outcome,
    }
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
