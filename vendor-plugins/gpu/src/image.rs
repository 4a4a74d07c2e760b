//! The symbols of a GPU image, which are kept since the image's bytes are valid only during `load`.

use std::collections::BTreeMap;

use goblin::elf::section_header::SHN_UNDEF;
use goblin::elf::sym::{STT_FUNC, Sym};
use goblin::elf::{Elf, SectionHeader};
use simrun_plugin_api::{Error, ErrorKind, Result};

use crate::environment::KernelEnvironment;
use crate::rpc::refuse_rpc;

/// The mark that NVIDIA's tools put on the symbol of a kernel, and not on that of another function.
const STO_CUDA_ENTRY: u8 = 0x10;

/// The symbols that an ELF image defines, and its kernels' environments.
#[derive(Clone, Debug, Default)]
pub struct ImageSymbols {
    names: Vec<String>,
    cuda_kernels: Vec<String>,
    sizes: BTreeMap<String, usize>,
    environments: BTreeMap<String, KernelEnvironment>,
}

impl ImageSymbols {
    /// Reads a cubin or an AMD code object. Refuses one that is malformed or needs RPC.
    pub fn read(image: &[u8]) -> Result<Self> {
        let elf = Elf::parse(image)
            .map_err(|error| bad_image(format!("the image is not valid ELF: {error}")))?;
        // Drivers are given no length, and would read past the end.
        let ends = elf.section_headers.iter().filter_map(SectionHeader::file_range);
        if ends.map(|range| range.end).any(|end| end > image.len()) {
            return Err(bad_image("the image is cut short"));
        }
        refuse_rpc(image)?;
        let mut symbols = Self::default();
        for (table, names) in [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)] {
            for symbol in table.iter().filter(|symbol| symbol.st_shndx != SHN_UNDEF as usize) {
                let Some(name) = names.get_at(symbol.st_name) else { continue };
                if symbols.sizes.insert(name.into(), symbol.st_size as usize).is_none() {
                    symbols.names.push(name.into());
                    if symbol.st_type() == STT_FUNC && symbol.st_other & STO_CUDA_ENTRY != 0 {
                        symbols.cuda_kernels.push(name.into());
                    }
                }
                if let Some(kernel) = name.strip_suffix(KernelEnvironment::SUFFIX)
                    && kernel.starts_with(simrun_image::KERNEL_PREFIX)
                    && symbol.st_type() != STT_FUNC
                {
                    let bytes = contents(image, &elf, &symbol)
                        .ok_or_else(|| bad_image(format!("{name} lies outside the image")))?;
                    let environment = KernelEnvironment::decode(kernel, bytes)?;
                    symbols.environments.insert(kernel.into(), environment);
                }
            }
        }
        Ok(symbols)
    }

    /// The size of a symbol, if the image defines it.
    pub fn size_of(&self, name: &str) -> Option<usize> {
        self.sizes.get(name).copied()
    }

    /// The names of all that the image defines, in the order of its symbol table.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// The names of the kernels of a cubin from NVIDIA's tools.
    pub fn cuda_kernels(&self) -> impl Iterator<Item = &str> {
        self.cuda_kernels.iter().map(String::as_str)
    }

    /// A kernel's environment. A kernel that has none is bare.
    pub fn environment(&self, kernel: &str) -> KernelEnvironment {
        self.environments.get(kernel).copied().unwrap_or_default()
    }
}

fn contents<'a>(image: &'a [u8], elf: &Elf<'_>, symbol: &Sym) -> Option<&'a [u8]> {
    let section = elf.section_headers.get(symbol.st_shndx)?;
    let start = symbol.st_value.checked_sub(section.sh_addr)? as usize;
    image.get(section.file_range()?)?.get(start..)?.get(..symbol.st_size as usize)
}

/// The error for a `kernel` or `variable` that an image does not define.
pub fn missing_symbol(kind: &str, name: &str) -> Error {
    bad_image(format!("the image has no {kind} named {name}"))
}

/// An error of the kind `BadImage`.
pub fn bad_image(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::BadImage, message)
}
