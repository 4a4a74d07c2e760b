//! Running an unpacked bundle.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use simrun_plugin_api::{DeviceInfo, LoadedPlugin, Location, Plugin, VIRTUAL_GPU};

use crate::check::check_programs;
use crate::manifest::{Manifest, Role};
use crate::process::{Runtime, Side};
use crate::timings::Timings;
use crate::toolchain::Vendor;
use crate::{behaviour, differences, instructions};

/// The virtual GPU gets so many times as long for a program.
const VIRTUAL_TIMEOUT_FACTOR: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The folder for the results, as JUnit XML and JSON.
    #[arg(short, long, value_name = "DIR", default_value = "results")]
    output: PathBuf,
    /// Also run clang 19's programs on LLVM's libomptarget.so.19.1 in this folder. Its failures don't count.
    #[arg(long, value_name = "DIR")]
    llvm: Option<PathBuf>,
    /// The time limit of each program. A benchmark gets twenty times as long.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    timeout: u32,
    /// How many programs to run at once.
    #[arg(short, long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
}

/// Returns whether every program and benchmark was right, and the virtual GPU agreed with the real one.
pub fn run(options: &Options) -> Result<bool> {
    let bundle = &env::current_exe()?.with_file_name("");
    let manifest = fs::read(bundle.join(Manifest::FILE))
        .context("this is not in a bundle: run the copy that `build` packs")?;
    let manifest: Manifest = serde_json::from_slice(&manifest)?;
    let timeout = Duration::from_secs(options.timeout.into());
    let (folder, vendor) = (bundle.join("runtime"), manifest.vendor);
    let ours = Runtime { side: Side::Real, folder, bundle, vendor, timeout };
    let llvm = options.llvm.as_deref().map(llvm_folder).transpose()?;
    let llvm = llvm.map(|folder| Runtime { side: Side::Llvm, folder, ..ours });
    let (plugin, gpu) = first_gpu(vendor.plugin(), &ours.folder)?;
    println!("{} ({}), with programs for {}", gpu.name, gpu.architecture, manifest.architecture);

    let output = &options.output;
    fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    let check = |gpu, runtime, file| {
        check_programs(&manifest, gpu, runtime, options.jobs, &output.join(file))
    };
    let (mut passed, real) = check(&gpu, &ours, "junit.xml")?;
    if let Some(llvm) = &llvm {
        check(&gpu, llvm, "llvm-junit.xml")?;
    }
    if vendor == Vendor::Nvidia {
        let (virtual_plugin, virtual_gpu) = first_gpu(VIRTUAL_GPU, &ours.folder)?;
        let timeout = timeout * VIRTUAL_TIMEOUT_FACTOR;
        let runtime = Runtime { side: Side::Virtual, timeout, ..ours.clone() };
        let (is_right, simulated) = check(&virtual_gpu, &runtime, "virtual-junit.xml")?;
        let mut differences = behaviour::compare(&manifest, &real, &simulated);
        if !manifest.instructions.is_empty() {
            let ptx = fs::read(bundle.join(instructions::FILE))?;
            differences.extend(instructions::compare(
                &manifest.instructions,
                &ptx,
                &plugin,
                &virtual_plugin,
            )?);
        }
        passed &= is_right & differences::report(&differences, &output.join("differences.json"))?;
    }
    let mut timings = Timings::new(&gpu);
    for (name, program) in manifest.programs.iter().filter(|it| it.1.role == Role::Benchmark) {
        passed &= timings.measure((name, program), &ours, llvm.as_ref())?;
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

fn first_gpu(plugin: &str, runtime: &Path) -> Result<(LoadedPlugin, DeviceInfo)> {
    // SAFETY: it is our own plugin.
    let plugin = unsafe { LoadedPlugin::open_at(&Location::of(plugin, runtime)) }?;
    let gpu = plugin.devices().context("found no GPU")?.into_iter().next();
    Ok((plugin, gpu.context("found no GPU")?))
}
