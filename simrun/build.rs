//! Builds the files of the runtime folder and embeds them, so that `simrun` is one file to install.

use std::fmt::Write as _;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

#[allow(dead_code, reason = "only some names are needed here")]
#[path = "redirect/src/releases.rs"]
mod releases;

use releases::{REDIRECT, VIRTUAL_DRIVER};

/// The workspace's packages that make up the runtime folder, and the file that each builds.
const PACKAGES: &[(&str, &str)] = &[
    ("simrun-libomptarget", "libomptarget.so"),
    ("simrun-plugin-cuda", "libsimrun_plugin_cuda.so"),
    ("simrun-gpu-driver", DRIVER),
    ("simrun-plugin-hsa", "libsimrun_plugin_hsa.so"),
    ("simrun-plugin-sim", "libsimrun_plugin_sim.so"),
    ("simrun-check", "libsimrun_check.so"),
    ("simrun-mpi", "libsimrun_mpi.so"),
    ("simrun-plugin-sim", "simrun-device"),
    ("simrun-explain", "simrun-explain"),
    ("simrun-cubin", "simrun-cubin"),
];

/// The virtual GPU's driver as cargo names it. In the folder it has the name of NVIDIA's.
const DRIVER: &str = "libsimrun_gpu_driver.so";

/// All that those files are built from, relative to the workspace.
const SOURCES: &[&str] =
    &["Cargo.lock", "Cargo.toml", "runtime", "sim-plugin", "simrun/redirect", "vendor-plugins"];

fn main() -> io::Result<()> {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let out = PathBuf::from(variable("OUT_DIR"));
    let mut code = String::new();
    let mut names = Vec::new();
    if cfg!(clippy) {
        // Clippy makes no executable, and cargo keeps its output apart from that of real builds.
        println!("cargo::rerun-if-changed=build.rs");
        code.push_str("#[cfg(not(clippy))] compile_error!(\"the runtime was left out\");\n");
    } else {
        for source in SOURCES {
            println!("cargo::rerun-if-changed={}", workspace.join(source).display());
        }
        build_packages(&workspace, &out)?;
        build_redirect(&workspace, &out)?;
        names.extend(PACKAGES.iter().map(|(_, file)| *file).chain([REDIRECT]));
    }

    // Loading libgcc_s would add to the start of every program under `simrun exec`.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");

    let mut digest = DefaultHasher::new();
    code.push_str("const FILES: &[(&str, &[u8])] = &[\n");
    for name in names {
        let path = out.join(name);
        (name, fs::read(&path)?).hash(&mut digest);
        let name = if name == DRIVER { VIRTUAL_DRIVER } else { name };
        _ = writeln!(code, "    ({name:?}, include_bytes!({path:?})),");
    }
    _ = writeln!(code, "];\nconst DIGEST: &str = \"{:016x}\";", digest.finish());
    fs::write(out.join("embedded.rs"), code)
}

fn build_packages(workspace: &Path, out: &Path) -> io::Result<()> {
    // The outer cargo holds the lock of its own target folder. This one is PROFILE/embedded, not
    // inside PROFILE/build/simrun-HASH/out, so that `cargo check`, `build` and `test` share it.
    let target_dir = out.ancestors().nth(3).unwrap_or(out).join("embedded");
    let target = variable("TARGET");
    let (profile, folder) =
        if variable("PROFILE") == "release" { ("runtime", "runtime") } else { ("dev", "debug") };
    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args(["build", "--locked", "--target", &target, "--profile", profile])
        .args(PACKAGES.iter().flat_map(|(package, _)| ["--package", package]))
        .current_dir(workspace)
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir);
    run(cargo)?;
    for (_, file) in PACKAGES {
        fs::copy(target_dir.join(&target).join(folder).join(file), out.join(file))?;
    }
    Ok(())
}

/// Cargo cannot give one package of a workspace its own panic strategy, so this calls rustc.
fn build_redirect(workspace: &Path, out: &Path) -> io::Result<()> {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["simrun/redirect/src/lib.rs", "--crate-name=simrun_redirect", "--crate-type=cdylib"])
        .args(["--edition=2024", "--target", &variable("TARGET")])
        .args(["-Cpanic=abort", "-Copt-level=s", "-Clto", "-Cstrip=symbols"])
        .args(["-Clink-arg=-nostdlib", "-Clink-arg=-Wl,--no-undefined"])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(out.join(REDIRECT))
        .current_dir(workspace);
    run(rustc)
}

fn run(mut command: Command) -> io::Result<()> {
    // Cargo reads this script's standard output as instructions.
    let status = command.stdout(io::stderr()).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("{command:?}: {status}"))) }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|cause| panic!("cargo sets {name}: {cause}"))
}
