//! Building the programs, and starting one on a chosen runtime.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// The name under which clang 19's programs ask for their runtime.
const SONAME: &str = "libomptarget.so.19.1";

#[derive(Clone, Copy)]
pub enum Runtime {
    Llvm(u32),
    Simrun { isolation: &'static str },
}

pub const PEERS: [Runtime; 2] = [Runtime::Llvm(19), Runtime::Llvm(22)];
pub const OURS: [Runtime; 2] =
    [Runtime::Simrun { isolation: "process" }, Runtime::Simrun { isolation: "none" }];

pub struct Bench {
    folder: TempDir,
    simrun: PathBuf,
    rounds: u32,
}

impl Bench {
    pub fn new(rounds: u32) -> Result<Self> {
        ensure!(!cfg!(debug_assertions), "a debug build says nothing about speed: add --release");
        let simrun = env::current_exe()?.with_file_name("simrun");
        ensure!(simrun.exists(), "{} is missing: run `cargo build --release`", simrun.display());
        Ok(Self { folder: TempDir::new()?, simrun, rounds })
    }

    /// Makes LLVM's runtimes ready for use.
    pub fn find_peers(&self) -> Result<()> {
        for (release, package) in [(19, "libomp-19-dev"), (22, "liboffload-22")] {
            let library =
                PathBuf::from(format!("/usr/lib/llvm-{release}/lib/libomptarget.so.{release}.1"));
            ensure!(library.exists(), "{} is missing: install {package}", library.display());
            let peer = self.path(&format!("llvm-{release}"));
            fs::create_dir(&peer)?;
            symlink(library, peer.join(SONAME))?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Builds one of the C files in `bench`, under the name of its stem.
    pub fn build(&self, name: &str, flags: &[&str]) -> Result<()> {
        let mut clang = Command::new("clang-19");
        self.compile(
            clang.args(["-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"]),
            name,
            flags,
            name,
        )
    }

    /// The same through `simrun cc`, under another name.
    pub fn build_with_simrun(&self, name: &str, flags: &[&str], output: &str) -> Result<()> {
        self.compile(
            Command::new(&self.simrun).arg("cc").env("SIMRUN_CC", "clang-19"),
            name,
            flags,
            output,
        )
    }

    /// The same with any compiler.
    pub fn compile(
        &self,
        compiler: &mut Command,
        name: &str,
        flags: &[&str],
        output: &str,
    ) -> Result<()> {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../bench/{name}.c"));
        let status =
            compiler.arg("-O2").arg(source).args(flags).arg("-o").arg(self.path(output)).status();
        let cannot_run = || format!("cannot run {}", compiler.get_program().display());
        ensure!(status.with_context(cannot_run)?.success(), "{name}.c does not build");
        Ok(())
    }

    /// A built program on a runtime, with its output piped. `devices` applies to Simrun.
    pub fn command(&self, runtime: Runtime, devices: u32, program: &str) -> Command {
        let mut command;
        match runtime {
            Runtime::Llvm(release) => {
                command = Command::new(self.path(program));
                command.env("LD_LIBRARY_PATH", self.path(&format!("llvm-{release}")));
                command.stderr(Stdio::null());
            }
            Runtime::Simrun { isolation } => {
                command = Command::new(&self.simrun);
                command.args(["exec", "--isolation", isolation, "--devices", &devices.to_string()]);
                command.arg(self.path(program)).stderr(Stdio::inherit());
            }
        }
        command
            .current_dir(self.folder.path())
            .env("OMP_TARGET_OFFLOAD", "mandatory")
            .stdout(Stdio::piped());
        command
    }

    /// The least figure for each case. They take turns, so that a busy spell hits them alike. A case
    /// that never gives one has none.
    pub fn best<Case: Copy, const N: usize>(
        &self,
        cases: [Case; N],
        measure: impl Fn(Case) -> Result<Option<f64>>,
    ) -> Result<[Option<f64>; N]> {
        let mut best = [None; N];
        for _ in 0..self.rounds {
            for (case, best) in cases.iter().zip(&mut best) {
                *best = least([*best, measure(*case)?]);
            }
        }
        Ok(best)
    }

    /// Prints a row: both peers' figures, then each of ours with its speed-up over the better peer.
    pub fn compare(
        &self,
        label: &str,
        show: fn(f64) -> String,
        measure: impl Fn(Runtime) -> Result<Option<f64>>,
    ) -> Result<()> {
        let [old, new, ours @ ..] = self.best([PEERS[0], PEERS[1], OURS[0], OURS[1]], measure)?;
        let cell = |figure: Option<f64>| figure.map_or("fails".into(), show);
        let [process, none] = ours.map(|ours| match ours.zip(least([old, new])) {
            Some((ours, peer)) => format!("{} ({:.2}×)", show(ours), peer / ours),
            None => cell(ours),
        });
        println!("| {label} | {} | {} | {process} | {none} |", cell(old), cell(new));
        ensure!(ours.iter().all(Option::is_some), "{label} fails on Simrun");
        Ok(())
    }
}

fn least(figures: [Option<f64>; 2]) -> Option<f64> {
    figures.into_iter().flatten().reduce(f64::min)
}

pub fn print_head(title: &str) {
    println!(
        "| {title} | LLVM 19 | LLVM 22 | Simrun | Simrun, `isolation = \"none\"` |\n|---|--:|--:|--:|--:|"
    );
}

/// The numbers that a program printed, if it succeeded.
pub fn numbers(command: &mut Command) -> Result<Vec<f64>> {
    let output = command.output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let numbers = text.split_whitespace().filter_map(|word| word.parse().ok());
    Ok(numbers.filter(|_| output.status.success()).collect())
}

pub fn duration(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e5 => format!("{:.2} µs", nanoseconds / 1e3),
        _ => format!("{:.2} ms", nanoseconds / 1e6),
    }
}
