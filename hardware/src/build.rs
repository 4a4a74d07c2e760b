//! Building the bundle.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use simrun::parallel;

use crate::catalogue::{self, Entry};
use crate::instructions;
use crate::manifest::{Manifest, Role};
use crate::toolchain::Vendor;
use crate::toolchain::succeed;
use crate::toolchain::{Toolchain, gcc_library};

const MAX_BYTES: u64 = 60 << 20;

/// What `--only` calls the arithmetic instructions.
const INSTRUCTIONS: &str = "instructions";

/// What programs from GCC and flang need, besides the C and C++ libraries.
const GCC_LIBRARIES: [&str; 5] = [
    "libatomic.so.1",
    "libgfortran.so.5",
    "libgomp.so.1",
    "libgomp-plugin-nvptx.so.1",
    "libquadmath.so.0",
];

#[derive(clap::Args)]
pub struct Options {
    /// The GPU's architecture, such as sm_90 or gfx90a.
    architecture: String,
    /// The archive to write, which unpacks to a folder named bundle.
    #[arg(short, long, default_value = "bundle.tar.gz")]
    output: PathBuf,
    /// Take the runtime from this folder, instead of those built with this command.
    #[arg(long, value_name = "DIR")]
    runtime: Option<PathBuf>,
    /// Include only these programs and benchmarks, and the PTX instructions if `instructions` is named.
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
}

pub fn build(options: &Options) -> Result<()> {
    let vendor = Vendor::of(&options.architecture)?;
    let toolchain = Toolchain::new(&options.architecture, vendor)?;
    let mut entries = catalogue::entries(vendor)?;
    for name in &options.only {
        let known = name == INSTRUCTIONS || entries.iter().any(|entry| entry.name == *name);
        ensure!(known, "there is no program or benchmark named {name:?}");
    }
    let is_wanted =
        |name: &str| options.only.is_empty() || options.only.iter().any(|it| it == name);
    entries.retain(|entry| is_wanted(&entry.name));

    let own = (!cfg!(debug_assertions)).then_some(Path::new(simrun::BUILT_RUNTIME));
    let runtime = (options.runtime.as_deref().or(own))
        .context("a debug runtime says nothing about speed: add --release to cargo's options")?;
    let staging = tempfile::tempdir()?;
    let bundle = staging.path().join("bundle");
    add_runtime(runtime, vendor, &bundle.join("runtime"))?;
    copy(&toolchain.libraries.join("libomp.so.5"), &bundle.join("lib/libomp.so.5"))?;
    // LLVM's runtime reaches OMPT only by this name.
    symlink("libomp.so.5", bundle.join("lib/libomp.so"))?;
    if entries.iter().any(|entry| !entry.build.compiler.is_clang()) {
        for name in GCC_LIBRARIES {
            copy(&gcc_library(name)?, &bundle.join("lib").join(name))?;
        }
    }
    copy(&env::current_exe()?, &bundle.join("simrun-bundle"))?;
    compile_all(&entries, &toolchain, &bundle.join("programs"))?;

    let architecture = options.architecture.clone();
    let instructions = match toolchain.cuda.filter(|_| is_wanted(INSTRUCTIONS)) {
        Some(cuda) => instructions::build(
            &cuda.join("bin/ptxas"),
            &architecture,
            &bundle.join(instructions::FILE),
        )?,
        None => Vec::new(),
    };
    let programs = entries.into_iter().map(|entry| (entry.path(), entry.program)).collect();
    let manifest = Manifest { architecture, vendor, programs, instructions };
    fs::write(bundle.join(Manifest::FILE), serde_json::to_string_pretty(&manifest)?)?;
    pack(staging.path(), &options.output)
}

/// Makes a runtime folder for real GPUs of one vendor, and for NVIDIA's also for the virtual GPU.
fn add_runtime(built: &Path, vendor: Vendor, folder: &Path) -> Result<()> {
    for file in
        ["libomptarget.so", "libsimrun_redirect.so", "simrun-explain", &vendor.plugin_file()]
    {
        copy(&built.join(file), &folder.join(file))?;
    }
    if vendor == Vendor::Nvidia {
        copy(
            &built.join("libsimrun_gpu_driver.so"),
            &folder.join(simrun_sys::gpu::VIRTUAL_DRIVER),
        )?;
    }
    Ok(symlink("libomptarget.so", folder.join("libomptarget.so.19.1"))?)
}

fn compile_all(entries: &[Entry], toolchain: &Toolchain, folder: &Path) -> Result<()> {
    let entries: Vec<_> = entries.iter().filter(|it| it.program.left_out.is_none()).collect();
    let compile = |entry: &&Entry| {
        let flags: &[_] = if entry.program.role == Role::Twin { &["-DFIXED"] } else { &[] };
        Ok(toolchain.compile(entry.build, &entry.source, flags, &folder.join(entry.path())))
    };
    let mut broken = Vec::new();
    parallel::in_order(
        &entries,
        parallel::default_jobs(),
        compile,
        |entry, outcome| match outcome {
            Ok(()) => eprintln!("compiled {}", entry.path()),
            Err(error) => {
                eprintln!("{}: {error:#}", entry.path());
                broken.push(entry.path());
            }
        },
    )?;
    let advice = "list what is not for GPUs in hardware/programs.toml";
    ensure!(broken.is_empty(), "cannot build {}: {advice}", broken.join(", "));
    Ok(())
}

/// Copies an executable or a library, without any debug information that it has.
fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    let copied = succeed(Command::new("strip").args(["--strip-debug", "-o"]).args([to, from]));
    copied.map(drop).with_context(|| format!("cannot copy {}", from.display()))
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
