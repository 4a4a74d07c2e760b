//! Which kind of device an image is for, judged by its own bytes.

use std::fmt;

use goblin::elf::Elf;
use goblin::elf::header::{self, EI_ABIVERSION, Header};

const EM_AMDGPU: u16 = 224;
const BITCODE_MAGIC: &[u8] = b"BC\xC0\xDE";

/// The section in which Simrun's `ptxas` and `nvlink` keep modules of PTX, each followed by a zero.
pub const PTX_SECTION: &str = ".simrun.ptx";

/// What an image needs to run on. It displays as users name it: `x86-64`, `sm_90`, `gfx90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An ELF file for x86-64.
    X86_64,
    /// A cubin.
    Cubin(CudaTarget),
    /// A cubin from Simrun's own `nvlink`, which has PTX in [`PTX_SECTION`] instead of machine code.
    /// Only the virtual GPU runs it.
    VirtualCubin(CudaTarget),
    /// PTX text, which the driver compiles.
    Ptx(CudaTarget),
    /// An AMD code object.
    Amd(AmdTarget),
    /// An ELF file for a machine, by its `e_machine`, that no plugin of ours drives.
    OtherElf(u16),
    /// LLVM bitcode, from `-fopenmp-target-jit`.
    Bitcode,
    /// None of these.
    Unknown,
}

impl Target {
    /// Reads an image's headers.
    pub fn of(image: &[u8]) -> Self {
        if image.starts_with(BITCODE_MAGIC) {
            return Self::Bitcode;
        }
        if !image.starts_with(header::ELFMAG) {
            return CudaTarget::of_ptx(image).map_or(Self::Unknown, Self::Ptx);
        }
        let Ok(header) = Elf::parse_header(image) else { return Self::Unknown };
        match header.e_machine {
            header::EM_X86_64 => Self::X86_64,
            header::EM_CUDA if section_named(image, PTX_SECTION).is_some() => {
                Self::VirtualCubin(CudaTarget::of_cubin(&header))
            }
            header::EM_CUDA => Self::Cubin(CudaTarget::of_cubin(&header)),
            EM_AMDGPU => Self::Amd(AmdTarget::of_code_object(&header)),
            other => Self::OtherElf(other),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::X86_64 => f.write_str("x86-64"),
            Self::Cubin(target) => write!(f, "{target}"),
            Self::VirtualCubin(target) => write!(f, "{target} for the virtual GPU"),
            Self::Ptx(target) => write!(f, "PTX for {target}"),
            Self::Amd(target) => write!(f, "{target}"),
            Self::OtherElf(machine) => write!(f, "ELF for {}", header::machine_to_str(*machine)),
            Self::Bitcode => f.write_str("LLVM bitcode (build without -fopenmp-target-jit)"),
            Self::Unknown => f.write_str("an unknown format"),
        }
    }
}

/// The contents of an ELF image's section, if the image is well formed and has it.
pub fn section_named<'a>(image: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let elf = Elf::parse(image).ok()?;
    let mut sections = elf.section_headers.iter();
    let section = sections.find(|it| elf.shdr_strtab.get_at(it.sh_name) == Some(name))?;
    image.get(section.file_range()?)
}

// The architecture of an NVIDIA image.

/// From this ELF ABI version on, the architecture is the second byte of `e_flags`.
const SECOND_ENCODING: u8 = 8;
/// Marks code that uses one chip's own instructions, in each encoding. CUDA 13 does not set it.
const FIRST_ACCELERATED: u32 = 0x800;
const SECOND_ACCELERATED: u32 = 0x8;
/// Marks code with 64-bit addresses, in the first encoding.
const FIRST_64_BIT: u32 = 0x400;

/// A compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaTarget {
    /// Major times ten plus minor: 90 for `sm_90`.
    pub sm: u32,
    /// Whether the code is known to run on this capability alone, as `sm_90a` does.
    pub exact: bool,
}

impl CudaTarget {
    /// The ELF OS ABI of a cubin whose flags are [`Self::elf_flags`].
    pub const OS_ABI: u8 = 0x33;
    /// The ELF ABI version of such a cubin.
    pub const ABI_VERSION: u8 = SECOND_ENCODING - 1;

    /// The capability with a name such as `sm_90` or `sm_90a`.
    pub fn named(name: &str) -> Option<Self> {
        let number = name.strip_prefix("sm_")?.trim_end_matches(char::is_alphabetic);
        Some(Self { sm: number.parse::<u8>().ok()?.into(), exact: name.ends_with('a') })
    }

    /// The `e_flags` of a cubin for it, in the first encoding, which every release of LLVM reads.
    pub fn elf_flags(self) -> u32 {
        self.sm | FIRST_64_BIT | if self.exact { FIRST_ACCELERATED } else { 0 }
    }

    pub(crate) fn of_cubin(header: &Header) -> Self {
        let flags = header.e_flags;
        if header.e_ident[EI_ABIVERSION] >= SECOND_ENCODING {
            Self { sm: flags >> 8 & 0xff, exact: flags & SECOND_ACCELERATED != 0 }
        } else {
            Self { sm: flags & 0xff, exact: flags & FIRST_ACCELERATED != 0 }
        }
    }

    /// PTX starts, after comments, with a `.version` line and a `.target` line.
    pub(crate) fn of_ptx(image: &[u8]) -> Option<Self> {
        let mut lines = image
            .split(|&byte| byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty() && !line.starts_with(b"//"));
        lines.next()?.strip_prefix(b".version")?;
        let targets = str::from_utf8(lines.next()?.strip_prefix(b".target")?).ok()?;
        targets.split(',').find_map(|target| Self::named(target.trim()))
    }
}

impl fmt::Display for CudaTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.sm, if self.exact { "a" } else { "" })
    }
}

// The architecture of an AMD code object.

/// Processor names by the low byte of `e_flags`.
#[rustfmt::skip]
const PROCESSORS: &[(u8, &str)] = &[
    (0x20, "gfx600"), (0x21, "gfx601"), (0x22, "gfx700"), (0x23, "gfx701"), (0x24, "gfx702"),
    (0x25, "gfx703"), (0x26, "gfx704"), (0x28, "gfx801"), (0x29, "gfx802"), (0x2a, "gfx803"),
    (0x2b, "gfx810"), (0x2c, "gfx900"), (0x2d, "gfx902"), (0x2e, "gfx904"), (0x2f, "gfx906"),
    (0x30, "gfx908"), (0x31, "gfx909"), (0x32, "gfx90c"), (0x33, "gfx1010"), (0x34, "gfx1011"),
    (0x35, "gfx1012"), (0x36, "gfx1030"), (0x37, "gfx1031"), (0x38, "gfx1032"), (0x39, "gfx1033"),
    (0x3a, "gfx602"), (0x3b, "gfx705"), (0x3c, "gfx805"), (0x3d, "gfx1035"), (0x3e, "gfx1034"),
    (0x3f, "gfx90a"), (0x40, "gfx940"), (0x41, "gfx1100"), (0x42, "gfx1013"), (0x43, "gfx1150"),
    (0x44, "gfx1103"), (0x45, "gfx1036"), (0x46, "gfx1101"), (0x47, "gfx1102"), (0x48, "gfx1200"),
    (0x49, "gfx1250"), (0x4a, "gfx1151"), (0x4b, "gfx941"), (0x4c, "gfx942"), (0x4e, "gfx1201"),
    (0x4f, "gfx950"), (0x51, "gfx9-generic"), (0x52, "gfx10-1-generic"), (0x53, "gfx10-3-generic"),
    (0x54, "gfx11-generic"), (0x55, "gfx1152"), (0x58, "gfx1153"), (0x59, "gfx12-generic"),
    (0x5a, "gfx1251"), (0x5f, "gfx9-4-generic"),
];

/// What code assumes about an optional feature of its processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmdFeature {
    /// It runs either way, or the processor has no such feature.
    Any,
    /// It needs the feature off.
    Off,
    /// It needs the feature on.
    On,
}

impl AmdFeature {
    fn from_bits(bits: u32) -> Self {
        match bits & 3 {
            2 => Self::Off,
            3 => Self::On,
            _ => Self::Any,
        }
    }
}

/// A processor and the features that code for it assumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AmdTarget {
    /// The processor's number in `e_flags`.
    pub machine: u8,
    /// Retry of page faults, which unified memory needs.
    pub xnack: AmdFeature,
    /// Error correction of on-chip memory.
    pub sramecc: AmdFeature,
    /// The code object version.
    pub code_object_version: u32,
}

impl AmdTarget {
    pub(crate) fn of_code_object(header: &Header) -> Self {
        Self {
            machine: header.e_flags as u8,
            xnack: AmdFeature::from_bits(header.e_flags >> 8),
            sramecc: AmdFeature::from_bits(header.e_flags >> 10),
            code_object_version: u32::from(header.e_ident[EI_ABIVERSION]) + 2,
        }
    }

    /// The processor's name, if it is a known one.
    pub fn processor(&self) -> Option<&'static str> {
        PROCESSORS.iter().find(|(machine, _)| *machine == self.machine).map(|(_, name)| *name)
    }
}

impl fmt::Display for AmdTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.processor() {
            Some(name) => f.write_str(name)?,
            None => write!(f, "AMD processor {:#x}", self.machine)?,
        }
        for (name, feature) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            match feature {
                AmdFeature::Any => {}
                AmdFeature::Off => write!(f, ":{name}-")?,
                AmdFeature::On => write!(f, ":{name}+")?,
            }
        }
        Ok(())
    }
}
