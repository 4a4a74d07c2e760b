//! The Fortran compilers, and the flags that they need. flang builds for our runtime, with the C
//! compiler's libomp. gfortran builds for GCC's runtime, and so only for the virtual GPU.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use simrun_events::findings::CHECK_SYMBOL;

use super::flang::{Flang, mpi};
use super::probe::{self, ask};
use super::request::is_linked;
use super::{Device, LINE_TABLES, Language, Request, check, gpu};
use crate::environment::{self, Variables};
use crate::process;
use crate::runtime::Runtime;

/// The entry points that flang's kernels call differ from one release to the next.
const FLANG_VERSION: u32 = 22;

/// flang's own default is OpenMP 3.1, under which it refuses later clauses. This is clang's.
const OPENMP_VERSION: &str = "-fopenmp-version=51";

/// Lets our runtime save what the program has printed, before it stops the program.
const EXPORT_FLUSH: &str =
    "-Wl,--export-dynamic-symbol=_ZN7Fortran7runtime2io18FlushOutputOnCrashERKNS0_10TerminatorE";

/// GCC's name for NVIDIA's GPUs.
const GCC_TARGET: &str = "nvptx-none";

/// GCC links no library into the code for a GPU unless it is told to. In position-independent code it
/// gives each recursive function an alias, which its back end for PTX refuses.
const GCC_DEVICE_FLAGS: &str = "-lgfortran -lm -latomic -fno-pic";

/// The endings of source files, in either case.
const ENDINGS: [&str; 10] = ["f", "for", "fpp", "ftn", "f77", "f90", "f95", "f03", "f08", "f18"];

pub enum Fortran {
    Flang(Flang),
    Gfortran { path: PathBuf },
}

impl Fortran {
    /// Whether a file is Fortran, by its extension.
    pub fn is_source(path: &Path) -> bool {
        path.extension()
            .is_some_and(|ending| ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it)))
    }

    /// The one that `SIMRUN_FC` names, or the first on `PATH` that can build what is asked.
    pub fn find(request: &Request) -> Result<Self> {
        if let Some(found) = probe::named_by("SIMRUN_FC", |path| Self::examine(path, request)) {
            return found;
        }
        let flang = format!("flang-{FLANG_VERSION}");
        let for_gpu = request.device == Device::VirtualGpu;
        let names = [&flang, "flang", "flang-new"].into_iter().chain(for_gpu.then_some("gfortran"));
        let mut refusals = String::new();
        for path in names.filter_map(|name| which::which(name).ok()) {
            match Self::examine(&path, request) {
                Ok(found) => return Ok(found),
                Err(cause) => refusals += &format!("\n  {}: {cause:#}", path.display()),
            }
        }
        ensure!(
            !for_gpu,
            "no Fortran compiler on PATH can build for a GPU: install one (on Debian: apt install \
             gfortran gcc-offload-nvptx), or name it in SIMRUN_FC{refusals}"
        );
        bail!(
            "no working flang {FLANG_VERSION} is on PATH: install it (on Debian: apt install \
             {flang} clang-tools-{FLANG_VERSION}), or name it in SIMRUN_FC{refusals}"
        )
    }

    fn examine(path: &Path, request: &Request) -> Result<Self> {
        let about = ask(path, &["--version"])?;
        match about.starts_with("GNU Fortran") && request.device == Device::VirtualGpu {
            true => Self::examine_gfortran(path, request),
            false => Self::examine_flang(path, &about, request),
        }
    }

    fn examine_flang(path: &Path, about: &str, request: &Request) -> Result<Self> {
        let needed = format!("Simrun needs flang {FLANG_VERSION}");
        let after = |label: &str| about.lines().find_map(|line| Some(line.split_once(label)?.1));
        let version = ["flang version ", "flang-new version "]
            .into_iter()
            .find_map(|label| after(label)?.split('.').next()?.parse::<u32>().ok());
        let ((version, triple), folder) = (version.zip(after("Target: ")))
            .zip(after("InstalledDir: ").map(Path::new))
            .with_context(|| format!("it is not LLVM's flang, and {needed}"))?;
        ensure!(version == FLANG_VERSION, "it is flang {version}, and {needed}");
        let wrapper = "clang-linker-wrapper";
        ensure!(
            folder.join(wrapper).exists() || which::which(wrapper).is_ok(),
            "{wrapper} is missing: install it (on Debian: apt install clang-tools-{FLANG_VERSION})"
        );
        if request.needs_device_runtime() {
            gpu::device_runtime(&folder.join("../lib"), version)?;
        }
        let flang = Flang { path: path.into(), triple: triple.into(), tools: folder.into() };
        ensure!(
            !check::is_given(&request.options) || flang.clang().exists(),
            "{} needs {}: install it (on Debian: apt install clang-{FLANG_VERSION})",
            check::OPTION,
            flang.clang().display()
        );
        Ok(Self::Flang(flang))
    }

    fn examine_gfortran(path: &Path, request: &Request) -> Result<Self> {
        // GCC repeats the bare name of a program that it cannot find.
        let tool = ask(path, &[&format!("-print-prog-name=accel/{GCC_TARGET}/mkoffload")])?;
        ensure!(
            Path::new(&tool).is_absolute(),
            "its compiler for NVIDIA's GPUs is missing: install it (on Debian: apt install \
             gcc-{}-offload-nvptx)",
            ask(path, &["-dumpversion"])?
        );
        ensure!(
            !request.arguments.chooses_targets(),
            "it does not take flang's options that choose a device: give {} instead",
            gpu::OPTION
        );
        Ok(Self::Gfortran { path: path.into() })
    }

    /// The command that does what is asked, with all that offloading needs.
    pub fn command(&self, request: &Request, runtime: &Runtime) -> Result<Command> {
        let mut command = match self {
            Self::Flang(flang) => flang_command(flang, request, runtime)?,
            Self::Gfortran { path } => gfortran_command(path, request, runtime),
        };
        let is_refused =
            |option| matches!(self, Self::Flang(_)) && mpi::is_only_for_gfortran(option);
        command.args(request.options.iter().filter(|it| *it != check::OPTION && !is_refused(it)));
        command.args(request.files);
        Ok(command)
    }

    /// Runs [`Self::command`], in steps if flang has Fortran to compile.
    pub fn run(&self, mut command: Command, request: &Request) -> Result<ExitStatus> {
        let arguments = &request.arguments;
        match self {
            Self::Flang(flang) if arguments.inputs().has_sources && !arguments.has("-###") => {
                flang.build(command, request)
            }
            _ => process::run(&mut command),
        }
    }
}

/// The word by which an object or a program from gfortran asks for the virtual GPU's checks.
fn mark() -> Cow<'static, str> {
    CHECK_SYMBOL.to_string_lossy()
}

/// Whether `--check` is given, or was when an input of the link was compiled.
fn checks_kernels(request: &Request) -> bool {
    // The driver's library has the word too, and a shared library has its image already.
    let is_marked_object = |content: &[u8]| {
        !is_linked(content) && memmem::find(content, CHECK_SYMBOL.to_bytes()).is_some()
    };
    check::is_given(&request.options)
        || request.links() && request.arguments.inputs().any(request.base, is_marked_object)
}

fn flang_command(flang: &Flang, request: &Request, runtime: &Runtime) -> Result<Command> {
    let clang = probe::find(Language::C, false, runtime).context("flang needs clang's libomp")?;
    let arguments = &request.arguments;
    let mut command = Command::new(&flang.path);
    command.args(request.offload_flags(&flang.triple)).arg(OPENMP_VERSION);
    command.args((!arguments.chooses_debug_level()).then_some(LINE_TABLES));
    if arguments.inputs().has_sources {
        command.args(mpi::folder(flang, request)?.map(|folder| super::joined("-I", &folder)));
    }
    // For the virtual GPU, the option checks the kernels even if no object was compiled with it.
    let must_check_host = check::is_given(&request.options)
        && (request.device != Device::VirtualGpu || arguments.inputs().has_sources);
    let has_checker =
        request.links() && check::needs_checker(must_check_host, arguments, request.base)?;
    if request.device == Device::VirtualGpu {
        // flang has no --cuda-path, and takes the toolkit whose `ptxas` comes first.
        let mut variables = Variables::new();
        let tools =
            gpu::toolkit(&clang, runtime, has_checker || checks_kernels(request))?.join("bin");
        environment::prepend(&mut variables, "PATH", &tools, |_| false)?;
        command.envs(variables);
    }
    if request.arguments.links() {
        for folder in [runtime.folder(), &clang.support] {
            command.arg("-L").arg(folder);
        }
        command.args(clang.runpath_flags(runtime)).arg(EXPORT_FLUSH);
        if has_checker {
            command.args(check::link_flags());
        }
    }
    Ok(command)
}

fn gfortran_command(path: &Path, request: &Request, runtime: &Runtime) -> Command {
    let mut command = Command::new(path);
    // GCC cannot offload OpenMP and OpenACC in one program.
    command.args((!request.arguments.has("-fopenacc")).then_some("-fopenmp"));
    command.arg(format!("-foffload={GCC_TARGET}"));
    command.arg(format!("-foffload-options={GCC_TARGET}={GCC_DEVICE_FLAGS}"));
    command.args((!request.arguments.chooses_debug_level()).then_some("-g1"));
    if check::is_given(&request.options) {
        // Kernels become PTX only in the link, which may not be given the option. So each object
        // records its command line, with an option in it that has no other effect.
        command.args(["-frecord-gcc-switches".into(), format!("-frandom-seed={}", mark())]);
    }
    if request.links() {
        // GCC 12's table of kernels is not position-independent, which the linker warns about.
        command.args((!request.arguments.has("-shared")).then_some("-no-pie"));
        let drivers = runtime.driver_folder();
        command.arg("-L").arg(runtime.folder()).args(super::runpath_to(&drivers, runtime));
        if checks_kernels(request) {
            command.arg(format!("-Wl,--defsym={0}=1,--export-dynamic-symbol={0}", mark()));
        }
        if !runtime.is_exposed() {
            // libgomp opens the driver by name, and gets the one that is loaded already.
            command.arg("-L").arg(drivers).args(super::always_needed("libcuda.so.1"));
            // The auditor shows the driver what each construct maps. Only GNU ld has this option.
            if !request.arguments.has("-fuse-ld=") || request.arguments.has("-fuse-ld=bfd") {
                command.args(super::linker_path("--audit", &runtime.redirect()));
            }
        }
    }
    command
}
