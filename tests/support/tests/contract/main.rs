//! The contract of `simrun-plugin-api`, tested through the C table of every plugin.
//!
//! A plugin is one object for the life of its process, so each case runs in a process of its own.

mod backend;
mod cases;
mod drivers;
mod started;
mod subject;

use std::path::Path;
use std::process::{Command, ExitCode};

use backend::{BACKENDS, Backend, LOG_VARIABLE};
use libtest_mimic::{Arguments, Failed, Trial};
use simrun_test_support::{cache, runtime_folder};
use subject::Subject;

/// Followed by a case's full name, a plugin's path and the folder on the loader's path, makes this
/// executable run that one case.
const CHILD_FLAG: &str = "--run-case";
/// A case that takes this many seconds has hung.
const TIME_LIMIT: u32 = 120;

fn main() -> ExitCode {
    let mut cases = BACKENDS.iter().flat_map(|backend| {
        let cases = cases::ALL.iter().copied().flatten();
        cases.map(move |(case, test)| (format!("{}::{case}", backend.name), backend, test))
    });
    if let [_, flag, wanted, plugin, folder] = &*std::env::args().collect::<Vec<_>>()
        && flag == CHILD_FLAG
    {
        let (_, backend, test) = cases.find(|(name, ..)| name == wanted).unwrap();
        let subject = Subject::open(backend, Path::new(plugin), Path::new(folder));
        // SAFETY: it has no preconditions.
        unsafe { libc::alarm(TIME_LIMIT) };
        test(subject);
        return ExitCode::SUCCESS;
    }
    let trials = cases
        .map(|(name, backend, _)| Trial::test(name.clone(), move || run_child(&name, backend)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn run_child(name: &str, backend: &Backend) -> Result<(), Failed> {
    let folder = tempfile::tempdir_in(cache())?;
    let log = folder.path().join("log");
    std::fs::write(&log, "")?;
    let plugin = runtime_folder().join(format!("libsimrun_plugin_{}.so", backend.plugin));
    let mut child = Command::new(std::env::current_exe()?);
    child.args([CHILD_FLAG, name]).arg(plugin).arg(folder.path()).current_dir(&folder);
    let output = child.env(LOG_VARIABLE, log).env("LD_LIBRARY_PATH", folder.path()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let passed = match backend.ends_program {
        Some((case, message)) if name.contains(case) => {
            !output.status.success() && errors.contains(message)
        }
        _ => output.status.success(),
    };
    if passed { Ok(()) } else { Err(format!("{}\n{errors}", output.status).into()) }
}
