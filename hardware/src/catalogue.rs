//! Which of the checkout's programs a bundle holds, and which compilers build each.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::manifest::{Program, Role};
use crate::toolchain::Build;
use crate::toolchain::Compiler::{self, Clang19, Clang22, Flang, Gcc, GccOpenAcc};
use crate::toolchain::Vendor;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The folders of correct programs, with the compilers that build them for NVIDIA at both levels.
const FOLDERS: [(&str, &[Compiler]); 6] = [
    ("tests/programs", &[Clang19, Clang22]),
    ("hardware/programs", &[Clang19, Clang22]),
    ("tests/gpu/openmp", &[Clang19, Clang22, Gcc]),
    ("tests/fortran", &[Flang]),
    ("tests/gpu/fortran", &[Flang, Gcc]),
    ("tests/gpu/openacc", &[GccOpenAcc]),
];

/// How many of those folders are for AMD too. The others need libraries that only ROCm has.
const FOLDERS_FOR_AMD: usize = 2;

const BENCHMARKS: [&str; 2] = ["overhead", "transfers"];

/// What `programs.toml` says of one source.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Special {
    left_out: BTreeMap<String, String>,
    env: BTreeMap<String, String>,
    stdout: Option<String>,
    error: BTreeMap<String, String>,
}

/// One executable of the bundle.
pub struct Entry {
    /// The name of its source, which `--only` selects by.
    pub name: String,
    pub source: PathBuf,
    pub build: Build,
    pub program: Program,
}

impl Entry {
    /// Its folder below the bundle's `programs`, which is also its name in the results.
    pub fn path(&self) -> String {
        let Self { name, build, .. } = self;
        match self.program.role {
            Role::Benchmark => name.clone(),
            Role::Correct => format!("{build}/{name}"),
            Role::Mistake(_) => format!("{build}/mistakes/{name}"),
            Role::Twin => format!("{build}/mistakes/{name}_fixed"),
        }
    }
}

/// All that a bundle for this vendor holds.
pub fn entries(vendor: Vendor) -> Result<Vec<Entry>> {
    let special: BTreeMap<String, Special> = toml::from_str(include_str!("../programs.toml"))?;
    let (mut entries, mut names) = (Vec::new(), Vec::new());
    for (position, (folder, compilers)) in FOLDERS.into_iter().enumerate() {
        let builds = compilers.iter().flat_map(|&compiler| {
            [false, true].map(|is_optimised| Build { compiler, is_optimised })
        });
        let is_wanted = |build: &Build| {
            vendor == Vendor::Nvidia || *build == Build::PLAIN && position < FOLDERS_FOR_AMD
        };
        for (name, source) in sources(folder)? {
            ensure!(!names.contains(&name), "two programs are named {name}");
            let special = special.get(&name).cloned().unwrap_or_default();
            let needs_unified_memory = needs_unified_memory(&source)?;
            for build in builds.clone().filter(is_wanted) {
                let program = Program { needs_unified_memory, ..special.program(vendor, build) };
                entries.push(Entry { name: name.clone(), source: source.clone(), build, program });
            }
            names.push(name);
        }
    }
    for name in special.keys() {
        ensure!(names.contains(name), "programs.toml names {name:?}, which is no program");
    }
    if vendor == Vendor::Nvidia {
        entries.extend(mistakes()?);
    }
    for (name, source) in sources("bench")?.into_iter().filter(|it| BENCHMARKS.contains(&&*it.0)) {
        let program = Program::new(Role::Benchmark, Build::PLAIN);
        entries.push(Entry { name, source, build: Build::PLAIN, program });
    }
    Ok(entries)
}

impl Special {
    fn program(&self, vendor: Vendor, build: Build) -> Program {
        let keys = [&build.to_string(), build.compiler.name(), vendor.key(), "all"];
        let pick =
            |texts: &BTreeMap<String, String>| keys.iter().find_map(|key| texts.get(*key).cloned());
        Program {
            left_out: pick(&self.left_out),
            env: self.env.clone(),
            stdout: self.stdout.clone(),
            error: pick(&self.error),
            ..Program::new(Role::Correct, build)
        }
    }
}

/// The mistakes that only a GPU shows, each with its corrected twin. Those that need `--check` are left
/// out, since what a real GPU makes of a race or an undefined value says nothing. So are those that need a
/// level of optimisation, which here never applies to the link.
fn mistakes() -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (name, source) in sources("tests/defects")?.into_iter().filter(|it| it.1.is_file()) {
        let text = fs::read_to_string(&source)?;
        let field =
            |name| text.lines().find_map(|line| line.strip_prefix("// ")?.strip_prefix(name));
        let (Some(kind), Some("gpu")) = (field("finding: "), field("needs: ")) else {
            continue;
        };
        let compiler = match field("compiler: ") {
            Some("gcc") if text.contains("#pragma acc") => GccOpenAcc,
            Some("gcc") => Gcc,
            _ => Clang22,
        };
        let build = Build { compiler, is_optimised: false };
        for role in [Role::Mistake(kind.into()), Role::Twin] {
            let mut program = Program::new(role, build);
            // In a pool, an access beyond an allocation would land in its neighbour.
            program.env.insert("LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD".into(), "0".into());
            entries.push(Entry { name: name.clone(), source: source.clone(), build, program });
        }
    }
    Ok(entries)
}

/// The source files in a folder of the checkout, and its folders with a `build.sh`, by name.
fn sources(folder: &str) -> Result<Vec<(String, PathBuf)>> {
    let is_source = |path: &PathBuf| {
        path.extension().is_some_and(|it| ["c", "cpp", "f90", "F90"].iter().any(|end| it == *end))
            || path.join("build.sh").exists()
    };
    let paths = paths_in(&Path::new(CHECKOUT).join(folder))?.into_iter().filter(is_source);
    let mut sources: Vec<_> = paths
        .map(|path| (path.file_stem().unwrap_or_default().display().to_string(), path))
        .collect();
    sources.sort();
    Ok(sources)
}

fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

fn needs_unified_memory(source: &Path) -> Result<bool> {
    if source.is_dir() {
        return paths_in(source)?
            .iter()
            .try_fold(false, |so_far, file| Ok(so_far || needs_unified_memory(file)?));
    }
    Ok(fs::read_to_string(source)?.contains("omp requires unified_shared_memory"))
}
