//! Runs the steps of a build by flang one at a time, so that the code can be changed between them.
//!
//! flang 22 has no option that instruments loads and stores, and it leaves most names and places
//! out of what it tells the offload runtime. `flang -###` lists the steps that it would run. Those
//! that compile Fortran are made to stop at LLVM's IR:
//!
//! - `names` gives each mapped item its name, and `sites` gives each construct its place.
//! - `includes` gives the code of included files its right lines.
//! - With `--check`, `hooks` prepares the code, and clang instruments and compiles it.

mod hooks;
mod includes;
mod ir;
pub mod mpi;
mod names;
mod sites;
mod step;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use self::includes::Includes;
use self::step::{Action, Step};
use super::{Request, check};
use crate::process;

/// MLIR spells out a derived type wherever it is used, so its text can be huge. Beyond this size,
/// what it knows is not worth the time.
const MAX_MLIR_BYTES: u64 = 256 << 20;

/// A flang 22.
pub struct Flang {
    pub path: PathBuf,
    /// Its own target, which is also that of the CPU device's images.
    pub triple: String,
    /// The folder with the other programs of its release.
    pub tools: PathBuf,
}

impl Flang {
    /// The clang of the same release, since no other is sure to read flang's IR.
    pub fn clang(&self) -> PathBuf {
        self.tools.join("clang")
    }

    /// Does what `command` would do, and gives the status of the step that failed, if one did.
    pub fn build(&self, mut command: Command, request: &Request) -> Result<ExitStatus> {
        let scratch = process::scratch_folder()?;
        command.env("TMPDIR", scratch.path());
        let Some(steps) = step::list(&command, request.arguments.has_exactly("-v"))? else {
            // flang has an objection, and says it best itself.
            return process::run(&mut command);
        };
        let is_checked = check::is_given(&request.options);
        let build = Build { flang: self, scratch, is_checked };
        for (index, step) in steps.iter().enumerate() {
            let is_last_for_its_code = !steps[index + 1..].iter().any(|it| it.continues(step));
            let status = build.run(step, is_last_for_its_code)?;
            if !status.success() {
                return Ok(status);
            }
        }
        Ok(ExitStatus::default())
    }
}

struct Build<'a> {
    flang: &'a Flang,
    scratch: TempDir,
    is_checked: bool,
}

impl Build<'_> {
    /// With offloading, the host's code takes two steps: from Fortran to IR, which the device's step
    /// reads too, and from that IR and the device's code to an object.
    fn run(&self, step: &Step, is_last_for_its_code: bool) -> Result<ExitStatus> {
        let Some((action, input, output)) = step.compilation() else {
            return process::run(&mut step.command());
        };
        let instruments = self.is_checked && step.targets(&self.flang.triple);
        let has_constructs = step.is_for_host() && !is_last_for_its_code;
        let finish = |ir: &Path| match instruments {
            true => self.instrumenting(step, action, ir, output),
            false => step.changed(action, Some(("ir", ir)), output),
        };
        if !step.reads_fortran() && is_last_for_its_code && instruments {
            return process::run(&mut finish(input));
        }
        let has_stray_variables = !step.is_for_host() && step.has_only_line_tables();
        let may_include = step.reads_fortran() && includes::may_be_in(input);
        let needs_change = instruments || has_constructs || has_stray_variables || may_include;
        if !step.reads_fortran() || !needs_change {
            return process::run(&mut step.command());
        }

        let file = self.scratch.path().join("code.ll");
        // Code must be marked for the sanitizers before it is optimised, or it could load what the
        // source does not. So clang does all the optimising.
        let front = if instruments { step.unoptimised() } else { step.clone() };
        let status = process::run(&mut front.changed(Action::Ir, None, &file))?;
        if !status.success() {
            return Ok(status);
        }
        let mut code = read(&file)?;
        if may_include || has_constructs && names::are_missing(&code) {
            code = self.through_mlir(&front, input).unwrap_or(code);
        }
        if has_constructs {
            code = sites::add(&code, input);
        }
        if has_stray_variables {
            code = without_variables(&code);
        }
        if instruments {
            code = hooks::add(&code);
        }
        fs::write(&file, code).with_context(|| format!("cannot write {}", file.display()))?;
        let mut rest =
            if is_last_for_its_code { finish(&file) } else { step.assembling(&file, output) };
        process::run(&mut rest)
    }

    /// The IR of a source with the names and places that are lost on the way from MLIR, if they can be
    /// had. For that, the source is compiled again with a stop at MLIR.
    fn through_mlir(&self, step: &Step, source: &Path) -> Option<String> {
        let mut lowering = step.changed(Action::Mlir, None, Path::new("-"));
        lowering.args(names::PRINT_OPTIONS.into_iter().flat_map(|option| ["-mmlir", option]));
        // The first compilation has shown any warnings.
        let mut child = lowering.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
        let mut mlir = String::new();
        let read_all = child.stdout.take()?.take(MAX_MLIR_BYTES).read_to_string(&mut mlir);
        child.wait().ok().filter(|status| status.success() && read_all.is_ok())?;

        let [named, result] = ["named.mlir", "named.ll"].map(|it| self.scratch.path().join(it));
        let mut includes = Includes::default();
        fs::write(&named, names::add(&includes.encode(&mlir))).ok()?;
        let mut rest = step.changed(Action::Ir, Some(("mlir", &named)), &result);
        rest.stderr(Stdio::null()).status().ok().filter(ExitStatus::success)?;
        names::restore_file(&includes.decode(&read(&result).ok()?), "named.mlir", source)
    }

    /// The command by which clang instruments IR, and makes of it what `step` would have made.
    fn instrumenting(&self, step: &Step, action: Action, input: &Path, output: &Path) -> Command {
        let mut command = Command::new(self.flang.clang());
        command.args(action.clang_options()).args(step.clang_options());
        command.args(["-Qunused-arguments", "-Wno-override-module"]).args(check::instrumentation());
        command.arg("-o").arg(output).args(["-x", "ir"]).arg(input);
        command
    }
}

/// IR with no debug information about variables. flang gives a kernel one such variable even when it
/// is to write only line tables, and LLVM then crashes on optimised code.
fn without_variables(code: &str) -> String {
    code.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("#dbg_")).collect()
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}
