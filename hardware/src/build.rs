//! Building the bundle.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::manifest::{Manifest, Program, Vendor};
use crate::process::succeed;
use crate::toolchain::Toolchain;

const MAX_BYTES: u64 = 60 << 20;
const BENCHMARKS: [&str; 2] = ["overhead", "transfers"];
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[derive(clap::Args)]
pub struct Options {
    /// The GPU's architecture, such as sm_90 or gfx90a.
    architecture: String,
    /// The archive to write, which unpacks to a folder named bundle.
    #[arg(short, long, default_value = "bundle.tar.gz")]
    output: PathBuf,
    /// Take the runtime and the plugin from this folder, instead of those built with this command.
    #[arg(long, value_name = "DIR")]
    runtime: Option<PathBuf>,
    /// Include only these programs and benchmarks.
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
}

pub fn build(options: &Options) -> Result<()> {
    let vendor = Vendor::of(&options.architecture)?;
    let toolchain = Toolchain::new(&options.architecture, vendor)?;
    let mut programs = sources(&["tests/programs", "hardware/programs"])?;
    let mut benchmarks = sources(&["bench"])?;
    benchmarks.retain(|name, _| BENCHMARKS.contains(&name.as_str()));
    let mut special: BTreeMap<String, Program> = toml::from_str(include_str!("../programs.toml"))?;
    for name in special.keys().chain(&options.only) {
        let known = programs.contains_key(name) || benchmarks.contains_key(name);
        ensure!(known, "there is no program or benchmark named {name:?}");
    }
    for list in [&mut programs, &mut benchmarks] {
        list.retain(|name, _| options.only.is_empty() || options.only.contains(name));
    }

    let own = (!cfg!(debug_assertions)).then_some(Path::new(simrun::BUILT_RUNTIME));
    let runtime = (options.runtime.as_deref().or(own))
        .context("a debug runtime says nothing about speed: add --release to cargo's options")?;
    let staging = tempfile::tempdir()?;
    let bundle = staging.path().join("bundle");
    for file in ["libomptarget.so", &vendor.plugin_file()] {
        copy(&runtime.join(file), &bundle.join("runtime").join(file))?;
    }
    symlink("libomptarget.so", bundle.join("runtime/libomptarget.so.19.1"))?;
    copy(&toolchain.libraries.join("libomp.so.5"), &bundle.join("libomp/libomp.so.5"))?;
    // LLVM's runtime reaches OMPT only by this name.
    symlink("libomp.so.5", bundle.join("libomp/libomp.so"))?;
    copy(&env::current_exe()?, &bundle.join("simrun-bundle"))?;

    let mut manifest = Manifest {
        architecture: options.architecture.clone(),
        vendor,
        programs: BTreeMap::new(),
        benchmarks: benchmarks.keys().cloned().collect(),
    };
    let mut broken = Vec::new();
    for (name, source) in programs.iter().chain(&benchmarks) {
        let mut program = special.remove(name).unwrap_or_default();
        if program.left_out.get(vendor).is_none() {
            eprintln!("compiling {name}");
            if let Err(error) = toolchain.compile(source, &bundle.join("programs").join(name)) {
                eprintln!("{error:#}");
                broken.push(name.as_str());
            }
        }
        program.needs_unified_memory = needs_unified_memory(source)?;
        if programs.contains_key(name) {
            manifest.programs.insert(name.clone(), program);
        }
    }
    let advice = "list what is not for GPUs in hardware/programs.toml";
    ensure!(broken.is_empty(), "cannot build {}: {advice}", broken.join(", "));
    fs::write(bundle.join(Manifest::FILE), serde_json::to_string_pretty(&manifest)?)?;
    pack(staging.path(), &options.output)
}

/// The C and C++ files in some folders of the checkout, and their folders with a `build.sh`.
fn sources(folders: &[&str]) -> Result<BTreeMap<String, PathBuf>> {
    let mut sources = BTreeMap::new();
    for folder in folders {
        for path in entries(&Path::new(CHECKOUT).join(folder))? {
            let is_source = path.extension().is_some_and(|ending| ending == "c" || ending == "cpp");
            if is_source || path.join("build.sh").exists() {
                let name = path.file_stem().unwrap_or_default().display().to_string();
                ensure!(!sources.contains_key(&name), "two programs are named {name}");
                sources.insert(name, path);
            }
        }
    }
    Ok(sources)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

fn needs_unified_memory(source: &Path) -> Result<bool> {
    if source.is_dir() {
        return entries(source)?
            .iter()
            .try_fold(false, |so_far, file| Ok(so_far || needs_unified_memory(file)?));
    }
    Ok(fs::read_to_string(source)?.contains("omp requires unified_shared_memory"))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

fn pack(staging: &Path, output: &Path) -> Result<()> {
    let archive = std::path::absolute(output)?;
    succeed(Command::new("tar").arg("-czf").arg(&archive).arg("bundle").current_dir(staging))?;
    let bytes = fs::metadata(&archive)?.len();
    let size = format!("{} has {:.1} MiB", output.display(), bytes as f64 / f64::from(1 << 20));
    ensure!(bytes < MAX_BYTES, "{size}, and must stay under {} MiB", MAX_BYTES >> 20);
    eprintln!("{size}");
    Ok(())
}
