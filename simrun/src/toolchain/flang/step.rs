//! The commands that flang's driver would run, and variants of them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use strum::IntoEnumIterator;

/// What a step of the compiler proper writes.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumIter)]
pub enum Action {
    Mlir,
    Ir,
    Bitcode,
    Assembly,
    Object,
}

impl Action {
    fn option(self) -> &'static str {
        match self {
            Self::Mlir => "-emit-hlfir",
            Self::Ir => "-emit-llvm",
            Self::Bitcode => "-emit-llvm-bc",
            Self::Assembly => "-S",
            Self::Object => "-emit-obj",
        }
    }

    fn of(word: &OsStr) -> Option<Self> {
        Self::iter().find(|action| word == action.option())
    }

    /// What asks clang's driver for the same.
    pub fn clang_options(self) -> &'static [&'static str] {
        match self {
            Self::Mlir | Self::Ir => &["-S", "-emit-llvm"],
            Self::Bitcode => &["-c", "-emit-llvm"],
            Self::Assembly => &["-S"],
            Self::Object => &["-c"],
        }
    }
}

/// One command. For the compiler proper, it ends in `-o OUTPUT -x LANGUAGE INPUT`.
#[derive(Clone)]
pub struct Step {
    program: OsString,
    args: Vec<OsString>,
    /// What was set for the driver, which its steps would inherit.
    variables: Vec<(OsString, OsString)>,
}

/// The steps of a command for flang's driver, or `None` if the driver refuses it. This shows the
/// driver's warnings, and all that it says if it `is_verbose`.
pub fn list(driver: &Command, is_verbose: bool) -> Result<Option<Vec<Step>>> {
    let set = driver.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let variables: Vec<(OsString, OsString)> = set.collect();
    let mut asking = Command::new(driver.get_program());
    asking.arg("-###").args(driver.get_args()).envs(variables.clone());
    let answer = asking.output().with_context(|| crate::process::cannot_run(&asking))?;
    if !answer.status.success() {
        return Ok(None);
    }
    let (mut steps, mut remarks) = (Vec::new(), String::new());
    for line in answer.stderr.split_inclusive(|byte| *byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        if line.starts_with(b" \"") {
            let Some(words) = shlex::bytes::split(line) else { return Ok(None) };
            let mut words = words.into_iter().map(OsString::from_vec);
            let program = words.next().unwrap_or_default();
            steps.push(Step { program, args: words.collect(), variables: variables.clone() });
        } else if text.contains("error: ") {
            return Ok(None);
        }
        if is_verbose || !line.starts_with(b" \"") && text.contains("warning: ") {
            remarks += &text;
        }
    }
    eprint!("{remarks}");
    Ok(Some(steps))
}

impl Step {
    /// The step as the driver would run it.
    pub fn command(&self) -> Command {
        self.with_args(&self.args)
    }

    fn with_args(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).envs(self.variables.clone());
        command
    }

    fn has(&self, option: &str) -> bool {
        self.args.iter().any(|word| word == option)
    }

    fn value_of(&self, option: &str) -> Option<&OsStr> {
        self.args.windows(2).rfind(|pair| pair[0] == option).map(|pair| &*pair[1])
    }

    /// What it writes, its input and its output, if it is the compiler proper and makes LLVM's code.
    pub fn compilation(&self) -> Option<(Action, &Path, &Path)> {
        let action = self.args.iter().rev().find_map(|word| Action::of(word))?;
        let (input, output) = (self.args.last()?, self.value_of("-o")?);
        (self.has("-fc1") && action != Action::Mlir)
            .then(|| (action, input.as_ref(), output.as_ref()))
    }

    /// Whether it compiles the output of an earlier step further.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.compilation().zip(earlier.compilation()).is_some_and(|(it, earlier)| it.1 == earlier.2)
    }

    pub fn reads_fortran(&self) -> bool {
        self.value_of("-x").is_some_and(|language| language.as_bytes().starts_with(b"f95"))
    }

    pub fn is_for_host(&self) -> bool {
        !self.has("-fopenmp-is-target-device")
    }

    pub fn has_only_line_tables(&self) -> bool {
        self.has("-debug-info-kind=line-tables-only")
    }

    pub fn targets(&self, triple: &str) -> bool {
        self.value_of("-triple").is_some_and(|own| own == triple)
    }

    pub fn unoptimised(&self) -> Self {
        let mut step = self.clone();
        step.args.retain(|word| !is_optimisation(word));
        step
    }

    /// The step with another action and output, and perhaps another language and input.
    pub fn changed(&self, action: Action, input: Option<(&str, &Path)>, output: &Path) -> Command {
        let mut args = self.args.clone();
        if input.is_some() {
            // The code has the version by now, and flang would repeat its warning about it.
            args.retain(|word| !word.as_bytes().starts_with(b"-fopenmp-version="));
        }
        let last = args.len() - 1;
        for index in 1..=last {
            match (args[index - 1].to_str(), input) {
                (Some("-o"), _) => args[index] = output.into(),
                (Some("-x"), Some((language, input))) => {
                    args[index] = language.into();
                    args[last] = input.into();
                }
                _ if Action::of(&args[index]).is_some() => args[index] = action.option().into(),
                _ => {}
            }
        }
        self.with_args(args)
    }

    /// The command that turns IR into bitcode as it is.
    pub fn assembling(&self, ir: &Path, output: &Path) -> Command {
        let mut command = self.with_args(["-fc1", Action::Bitcode.option(), "-triple"]);
        command.args(self.value_of("-triple")).arg("-o").arg(output).args(["-x", "ir"]).arg(ir);
        command
    }

    /// What clang's driver needs to make the same machine code from IR. The IR itself names the
    /// processor and its features.
    pub fn clang_options(&self) -> Vec<OsString> {
        let model = match self.value_of("-mrelocation-model").is_some_and(|it| it == "pic") {
            true if self.has("-pic-is-pie") => "-fPIE",
            true => "-fPIC",
            false => "-fno-pic",
        };
        let mut options = vec![model.into()];
        for word in &self.args {
            let starts_with = |start: &str| word.as_bytes().starts_with(start.as_bytes());
            if starts_with("-fembed-offload-object=") {
                options.extend(["-Xclang".into(), word.clone()]);
            } else if is_optimisation(word) || starts_with("-mcmodel=") {
                options.push(word.clone());
            }
        }
        options
    }
}

fn is_optimisation(word: &OsStr) -> bool {
    word.as_bytes().starts_with(b"-O")
}
