//! Running an unpacked bundle.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use simrun_plugin_api::{DeviceInfo, LoadedPlugin, Plugin};

use crate::check::check_programs;
use crate::manifest::Manifest;
use crate::process::Runtime;
use crate::timings::Timings;

#[derive(clap::Args)]
pub struct Options {
    /// The folder for junit.xml, timings.json and, with --llvm, llvm-junit.xml.
    #[arg(short, long, value_name = "DIR", default_value = "results")]
    output: PathBuf,
    /// Also run everything on LLVM's libomptarget.so.19.1 in this folder. Its failures don't count.
    #[arg(long, value_name = "DIR")]
    llvm: Option<PathBuf>,
    /// The time limit of each program. A benchmark gets twenty times as long.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    timeout: u32,
}

/// Returns whether every program and benchmark was right on our runtime.
pub fn run(options: &Options) -> Result<bool> {
    let bundle = &env::current_exe()?.with_file_name("");
    let manifest = fs::read(bundle.join(Manifest::FILE))
        .context("this is not in a bundle: run the copy that `build` packs")?;
    let manifest: Manifest = serde_json::from_slice(&manifest)?;
    let runtime = |name, folder| Runtime {
        name,
        folder,
        bundle,
        vendor: manifest.vendor,
        requires_simrun: name == "simrun",
        timeout: Duration::from_secs(options.timeout.into()),
    };
    let ours = runtime("simrun", bundle.join("runtime"));
    let llvm = options.llvm.as_deref().map(llvm_folder).transpose()?;
    let llvm = llvm.map(|folder| runtime("llvm", folder));
    let gpu = first_gpu(&ours.folder.join(manifest.vendor.plugin_file()))?;
    println!("{} ({}), with programs for {}", gpu.name, gpu.architecture, manifest.architecture);

    let output = &options.output;
    fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    let mut passed = check_programs(&manifest, &gpu, &ours, &output.join("junit.xml"))?;
    if let Some(llvm) = &llvm {
        check_programs(&manifest, &gpu, llvm, &output.join("llvm-junit.xml"))?;
    }
    let mut timings = Timings::new(&gpu);
    for benchmark in &manifest.benchmarks {
        passed &= timings.measure(benchmark, &ours, llvm.as_ref())?;
    }
    print!("{timings}");
    fs::write(output.join("timings.json"), serde_json::to_string_pretty(&timings)?)?;
    Ok(passed)
}

fn llvm_folder(folder: &Path) -> Result<PathBuf> {
    let library = folder.join("libomptarget.so.19.1");
    ensure!(library.exists(), "{} does not exist", library.display());
    Ok(std::path::absolute(folder)?)
}

fn first_gpu(plugin: &Path) -> Result<DeviceInfo> {
    // SAFETY: it is our own plugin.
    let plugin = unsafe { LoadedPlugin::open(plugin) }?;
    plugin.devices().context("found no GPU")?.into_iter().next().context("found no GPU")
}
