//! Simrun's own `ptxas` and `nvlink`, which clang runs in place of NVIDIA's. The first argument names the
//! tool, and `--check` marks its output for the virtual GPU's checks.
//!
//! They make no machine code. Each keeps the PTX that it is given, in an ELF file with the header and
//! the symbols of a cubin. Clang's linker reads those symbols to choose the members of archives, and
//! the CUDA plugin reads them as it does any cubin's.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::write::{Object, Symbol, SymbolSection};
use object::{Architecture, BinaryFormat, Endianness, SectionKind, elf};
use object::{FileFlags, SymbolFlags, SymbolKind, SymbolScope};
use simrun_image::{CudaTarget, PTX_SECTION};
use simrun_ptx::embedded::{self, CHECK_SECTION};
use simrun_ptx::{Definition, Linkage, Linked, SymbolId};

/// The functions that NVIDIA's driver supplies when it loads an image, as the virtual GPU does.
const DRIVER_FUNCTIONS: [&str; 4] = ["vprintf", "malloc", "free", "__assertfail"];

/// Starts the name of each function of NVIDIA's maths library, which the virtual GPU supplies too.
const MATHS_PREFIX: &str = "__nv_";

/// The options of NVIDIA's tools that have a value and no meaning here.
const IGNORED_WITH_VALUE: [&str; 8] =
    ["-L", "-l", "-maxrregcount", "--maxrregcount", "--opt-level", "-m", "--machine", "-e"];

fn main() -> ExitCode {
    let words: Vec<OsString> = std::env::args_os().collect();
    let result = match &words[..] {
        [_, tool, args @ ..] if tool == "ptxas" => assemble(args),
        [_, tool, args @ ..] if tool == "nvlink" => link(args),
        _ => Err(anyhow!("simrun-cubin is a part of Simrun, and only compilers start it")),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    simrun_sys::print("error", format_args!("{error:#}"));
    ExitCode::from(2)
}

/// Makes an object file from PTX.
fn assemble(args: &[OsString]) -> Result<()> {
    let job = Job::read(args)?;
    job.write(&job.link()?, elf::ET_REL)
}

/// Makes an image from object files.
fn link(args: &[OsString]) -> Result<()> {
    let job = Job::read(args)?;
    let linked = job.link()?;
    // As with NVIDIA's linker, code that nothing can call may refer to anything.
    let roots = linked.definitions().filter(|(_, symbol)| match &symbol.definition {
        Definition::Function(function) => function.is_entry,
        _ => symbol.is_defined() && symbol.linkage != Linkage::Private,
    });
    let mut missing = String::new();
    for user in linked.reachable(roots.map(|(id, _)| id)) {
        for used in linked.references(user).filter(|id| is_missing(&linked, *id)) {
            let (used, user) = (&linked.symbol(used).name, &linked.symbol(user).name);
            missing += &format!("\n  undefined reference to `{used}` in `{user}`");
        }
    }
    ensure!(
        missing.is_empty(),
        "cannot link the code for the GPU{missing}\n  \
         note: a kernel can use only what is `declare target`, and has no libraries but OpenMP's \
         routines, the maths functions, printf, malloc, free and assert"
    );
    job.write(&linked, elf::ET_EXEC)
}

fn is_missing(linked: &Linked, id: SymbolId) -> bool {
    let symbol = linked.symbol(id);
    let is_supplied = match &symbol.definition {
        // An external array in shared memory gets its size from each launch.
        Definition::Variable(variable) => variable.space == simrun_ptx::Space::Shared,
        _ => DRIVER_FUNCTIONS.contains(&&*symbol.name) || symbol.name.starts_with(MATHS_PREFIX),
    };
    !symbol.is_defined() && !is_supplied
}

/// What a command line asks of either tool.
struct Job {
    /// The path and the contents of each input.
    inputs: Vec<(PathBuf, Vec<u8>)>,
    output: PathBuf,
    target: CudaTarget,
    is_checked: bool,
}

impl Job {
    fn read(args: &[OsString]) -> Result<Self> {
        let (mut inputs, mut output, mut target) = (Vec::new(), None, None);
        let mut words = args.iter();
        while let Some(word) = words.next() {
            match &*word.to_string_lossy() {
                "-o" | "--output-file" => output = words.next(),
                "-arch" | "--arch" | "--gpu-name" => target = words.next(),
                option if IGNORED_WITH_VALUE.contains(&option) => _ = words.next(),
                // The others tune or describe machine code.
                option if option.starts_with('-') => {}
                path => {
                    let content = fs::read(word).with_context(|| format!("cannot read {path}"))?;
                    inputs.push((word.into(), content));
                }
            }
        }
        let (Some(output), Some(target)) = (output, target.map(|it| it.to_string_lossy())) else {
            bail!("the output and the architecture must be given, as in `-o FILE -arch sm_80`");
        };
        let target = CudaTarget::named(&target)
            .with_context(|| format!("{target} is not an architecture such as sm_80"))?;
        let is_checked = args.iter().any(|it| it == "--check")
            || inputs.iter().any(|(_, it)| embedded::is_checked(it));
        Ok(Self { inputs, output: output.into(), target, is_checked })
    }

    fn link(&self) -> Result<Linked> {
        let mut modules = Vec::new();
        for (path, content) in &self.inputs {
            let cannot_use = || format!("cannot use {} for the virtual GPU", path.display());
            for text in embedded::modules_in(content).with_context(cannot_use)? {
                modules.push(simrun_ptx::parse(text).with_context(cannot_use)?);
            }
        }
        simrun_ptx::link(modules).context("cannot link the code for the GPU")
    }

    fn write(&self, linked: &Linked, kind: elf::FileType) -> Result<()> {
        let write = |path: &Path| Ok::<_, anyhow::Error>(fs::write(path, self.elf(linked, kind)?)?);
        write(&self.output).with_context(|| format!("cannot write {}", self.output.display()))
    }

    fn elf(&self, linked: &Linked, kind: elf::FileType) -> Result<Vec<u8>> {
        let mut file = Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little);
        file.flags = FileFlags::Elf {
            os_abi: elf::OsAbi(CudaTarget::OS_ABI),
            abi_version: CudaTarget::ABI_VERSION,
            e_flags: elf::FileFlags(self.target.elf_flags()),
        };
        let mut section = |name: &str, kind| file.add_section(Vec::new(), name.into(), kind);
        let code = section(PTX_SECTION, SectionKind::Other);
        let initialised = section(".nv.global.init", SectionKind::Data);
        let zeroed = section(".nv.global", SectionKind::UninitializedData);
        if self.is_checked {
            let mark = section(CHECK_SECTION, SectionKind::Other);
            file.append_section_data(mark, &[1], 1);
        }
        for module in &linked.modules {
            file.append_section_data(code, &[module.text.as_bytes(), &[0]].concat(), 1);
        }
        let public = linked.definitions().filter(|(_, it)| it.linkage != Linkage::Private);
        for (_, symbol) in public {
            let is_variable = matches!(symbol.definition, Definition::Variable(_));
            let id = file.add_symbol(Symbol {
                name: symbol.name.clone().into(),
                value: 0,
                size: 0,
                kind: if is_variable { SymbolKind::Data } else { SymbolKind::Text },
                scope: SymbolScope::Dynamic,
                weak: symbol.linkage == Linkage::Weak,
                section: SymbolSection::Undefined,
                flags: SymbolFlags::None,
            });
            match &symbol.definition {
                _ if !symbol.is_defined() => {}
                Definition::Variable(variable) if variable.initial.is_empty() => {
                    file.add_symbol_bss(id, zeroed, variable.size as u64, variable.align as u64);
                }
                Definition::Variable(variable) => {
                    let mut bytes = variable.initial.clone();
                    bytes.resize(variable.size, 0);
                    file.add_symbol_data(id, initialised, &bytes, variable.align as u64);
                }
                _ => file.set_symbol_data(id, code, 0, 0),
            }
        }
        // `object` writes only relocatable files for the machines that it knows, so the two fields that
        // follow the header's identification are replaced.
        let mut bytes = file.write()?;
        bytes[16..18].copy_from_slice(&kind.0.to_le_bytes());
        bytes[18..20].copy_from_slice(&elf::EM_CUDA.0.to_le_bytes());
        Ok(bytes)
    }
}
