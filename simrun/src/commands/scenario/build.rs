//! Building a scenario's program and its libraries.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use simrun_scenario::Source;

use super::build_cache::Entry;
use crate::builder::{self, Builder, EXECUTABLE, Flags, Job};

/// One run of the compiler.
struct Step<'a> {
    path: &'a Path,
    flags: Vec<OsString>,
    /// The name of the file that it makes.
    product: String,
}

/// The program's executable, in the cache or else below `scratch`.
pub fn executable(
    builder: &Builder,
    source: &Source,
    base: &Path,
    scratch: &Path,
) -> Result<PathBuf> {
    let output = scratch.join("built");
    fs::create_dir(&output)?;
    let steps = steps(source, &output);
    let run = |step: &Step, more_flags: &[&str], output: &Path| {
        let mut flags = step.flags.clone();
        flags.extend(more_flags.iter().map(Into::into));
        builder.build(&Job {
            source: &builder::Source::named(&base.join(step.path))?,
            flags: Flags { c: flags.clone(), cxx: flags.clone(), fortran: flags },
            base,
            output,
            scratch,
            timeout: builder::DEFAULT_TIMEOUT,
        })
    };
    let rules = || {
        let mut rules = Vec::new();
        for step in &steps {
            // The two sides have different macros, so they can include different files.
            for side in ["--offload-host-only", "--offload-device-only"] {
                // If this fails, the build will too, and says why.
                if !run(step, &[side, "-M", "-MT", "_", "-Qunused-arguments"], scratch)?.succeeded()
                {
                    return Ok(None);
                }
                rules.push(fs::read_to_string(scratch.join(EXECUTABLE)).ok());
                _ = fs::remove_file(scratch.join(EXECUTABLE));
            }
        }
        Ok(rules.into_iter().collect())
    };

    let entry = Entry::of(builder, source, base, rules)?;
    if let Some(folder) = entry.as_ref().and_then(Entry::find) {
        return Ok(folder.join(EXECUTABLE));
    }
    for step in &steps {
        let build = run(step, &[], &output)?;
        let (path, said) = (step.path.display(), build.quoted());
        ensure!(build.succeeded(), "cannot compile {path} ({})\n{}", build.ending, said.trim_end());
        if step.product != EXECUTABLE {
            fs::rename(output.join(EXECUTABLE), output.join(&step.product))?;
        }
    }
    // If a file changed during the build, nobody knows which version went into it.
    if let Some(entry) = entry
        && Entry::of(builder, source, base, rules)?.as_ref() == Some(&entry)
    {
        // A cache that is full only costs the next run its time.
        _ = entry.store(&output);
    }
    Ok(output.join(EXECUTABLE))
}

/// The libraries in their order, and then the program. All are built in `output`.
fn steps<'a>(source: &'a Source, output: &Path) -> Vec<Step<'a>> {
    let flags = |own: Vec<OsString>, needs: Vec<&String>| {
        // With debug information the runtime's messages name lines and variables.
        let mut flags: Vec<OsString> = vec!["-g".into()];
        flags.extend(source.flags.iter().map(Into::into).chain(own));
        if !source.libraries.is_empty() {
            flags.extend(["-L".into(), output.into(), "-Wl,-rpath,$ORIGIN".into()]);
            flags.extend(needs.iter().map(|name| format!("-l{name}").into()));
        }
        flags
    };
    let libraries = source.libraries.iter().map(|library| {
        let own = ["-fPIC", "-shared"].into_iter().chain(library.flags.iter().map(String::as_str));
        let flags = flags(own.map(Into::into).collect(), library.needs.iter().collect());
        Step { path: &library.path, flags, product: format!("lib{}.so", library.name) }
    });
    let linked = source.libraries.iter().rev().filter(|library| library.is_linked);
    let flags = flags(Vec::new(), linked.map(|library| &library.name).collect());
    libraries.chain([Step { path: &source.path, flags, product: EXECUTABLE.into() }]).collect()
}
