//! Builds that are kept for as long as nothing that they were made from changes.
//!
//! A build's folder is named after its recipe, and after the path and content of each file that
//! the preprocessor reads. The preprocessor is asked anew each time: an earlier list would miss a
//! new header that hides another, or that `__has_include` finds.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use simrun_scenario::Source;

use crate::builder::{self, Builder};
use crate::{cache, prune};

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
        prune::mark_used(&self.folder).ok()?;
        self.folder.join(builder::EXECUTABLE).is_file().then_some(&self.folder)
    }

    /// Keeps a copy of a build.
    pub fn store(&self, built: &Path) -> Result<()> {
        let builds = self.folder.parent().unwrap_or(&self.folder);
        cache::create_folder(builds)?;
        prune::within(builds, &prune::BUILDS, |_| true);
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
