//! Building a scenario's program and its libraries.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use simrun_scenario::Source;

use crate::builder::{self, Builder, EXECUTABLE, Flags, Job};
use crate::cache;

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

// Builds that are kept for as long as nothing that they were made from changes.
//
// A build's folder is named after its recipe, and after the path and content of each file that
// the preprocessor reads. The preprocessor is asked anew each time: an earlier list would miss a
// new header that hides another, or that `__has_include` finds.

/// Variables through which clang finds files or takes flags.
const VARIABLES: [&str; 5] =
    ["CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CCC_OVERRIDE_OPTIONS"];

/// The place of one build.
#[derive(PartialEq)]
pub struct Entry {
    folder: PathBuf,
}

impl Entry {
    /// None if the compiler could not list all that the build reads. `rules` has the preprocessor
    /// write that list, as rules for `make`.
    pub fn of(
        builder: &Builder,
        source: &Source,
        base: &Path,
        rules: impl FnOnce() -> Result<Option<Vec<String>>>,
    ) -> Result<Option<Self>> {
        let mut flags = source.libraries.iter().flat_map(|it| &it.flags).chain(&source.flags);
        let mut paths = source.libraries.iter().map(|it| &it.path).chain([&source.path]);
        let is_for_clang =
            |path| matches!(builder::Source::of(&base.join(path)), Some(builder::Source::File(..)));
        if !paths.all(is_for_clang) || !flags.all(|flag| names_no_input(flag)) {
            return Ok(None);
        }
        let base = base.canonicalize()?;
        let inputs = rules()?.and_then(|rules| {
            rules.iter().map(|rule| prerequisites(rule, &base)).collect::<Option<Vec<_>>>()
        });
        let Some(inputs) = inputs else { return Ok(None) };
        let key = (builder.identity(), source, &base, VARIABLES.map(env::var_os), inputs);
        Ok(Some(Self { folder: cache::root()?.join("builds").join(cache::name_for(key)) }))
    }

    /// The folder of the build, if it is kept.
    pub fn find(&self) -> Option<&Path> {
        cache::mark_used(&self.folder).ok()?;
        self.folder.join(builder::EXECUTABLE).is_file().then_some(&self.folder)
    }

    /// Keeps a copy of a build.
    pub fn store(&self, built: &Path) -> Result<()> {
        let builds = self.folder.parent().unwrap_or(&self.folder);
        cache::create_folder(builds)?;
        cache::within(builds, &cache::BUILDS, |_| true);
        let copy = tempfile::tempdir_in(builds)?;
        for file in fs::read_dir(built)? {
            let file = file?;
            cache::write(&copy.path().join(file.file_name()), &fs::read(file.path())?)?;
        }
        Ok(fs::rename(copy.path(), &self.folder)?)
    }
}

/// Each file that a rule names, after a digest of its content. None if one cannot be read.
fn prerequisites(rule: &str, base: &Path) -> Option<Vec<(String, String)>> {
    let words = shlex::split(&rule.replace("\\\n", " ").replace("$$", "$"))?;
    let digest = |file: String| Some((cache::name_for(fs::read(base.join(&file)).ok()?), file));
    words.into_iter().skip(1).map(digest).collect()
}

/// Whether a flag is known to bring in no file but headers, and to write none.
fn names_no_input(flag: &str) -> bool {
    // Some switches read a profile or a module cache under a default name.
    let reads_more = flag.contains('=') || flag.contains("profile") || flag.contains("module");
    let is_switch =
        flag.starts_with("-f") && !reads_more || flag.starts_with("-W") && !flag.contains(',');
    is_switch
        || ["-lm", "-ldl", "-pthread", "-w"].contains(&flag)
        || ["-D", "-U", "-I", "-O", "-g", "-march=", "-std=", "-fopenmp-version="]
            .iter()
            .any(|it| flag.starts_with(it))
}
