//! Running tools, and running a bundle's programs on one of the runtimes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use simrun::{Outcome, Run, Variables};

use crate::manifest::Vendor;

/// Runs a tool that must succeed, and returns its output.
pub fn succeed(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {tool}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{tool} failed:\n{}", complaint.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// An offload runtime, and the bundle whose programs run on it.
pub struct Runtime<'a> {
    pub name: &'static str,
    /// Holds `libomptarget.so.19.1`.
    pub folder: PathBuf,
    pub bundle: &'a Path,
    pub vendor: Vendor,
    pub timeout: Duration,
    /// Whether a program fails if it never loads Simrun's runtime.
    pub requires_simrun: bool,
}

impl Runtime<'_> {
    /// Runs a program of the bundle. It may not fall back to the host or to a virtual device.
    pub fn run(
        &self,
        program: &str,
        argument: Option<&str>,
        variables: &BTreeMap<String, String>,
    ) -> Result<Outcome> {
        let folder = self.bundle.join("programs").join(program);
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let libraries = iter::once(self.bundle.join("libomp"))
            .chain([self.folder.clone()])
            .chain(inherited.iter().flat_map(env::split_paths));
        let mut command = Command::new(folder.join("main"));
        command.args(argument).current_dir(&folder).envs(variables);
        let settings = Variables::from([
            ("LD_LIBRARY_PATH".into(), env::join_paths(libraries)?),
            ("OMP_TARGET_OFFLOAD".into(), "mandatory".into()),
            ("SIMRUN_PLUGINS".into(), self.vendor.plugin().into()),
        ]);
        let run = Run::new(command, &settings)?;
        let run = if self.requires_simrun { run } else { run.not_requiring_offload() };
        run.capture(self.timeout, Default::default())
    }
}
