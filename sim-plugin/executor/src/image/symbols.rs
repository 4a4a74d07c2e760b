//! What an image defines and what it imports.

use std::collections::HashMap;

use goblin::elf::section_header::{SHN_ABS, SHN_UNDEF};
use goblin::elf::sym::*;

use super::{ParsedImage, malformed};

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// Code.
    Function,
    /// Data.
    Variable,
    /// Data of which each thread has its own. The address is an offset in the thread's block.
    ThreadLocal,
    /// Code that returns the address of the function to use.
    Resolver,
}

/// A definition that lies inside its image.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Symbol {
    pub kind: SymbolKind,
    pub address: usize,
    pub size: usize,
}

/// A symbol that an image leaves to others.
#[derive(Clone, Copy, Debug)]
pub struct Import<'a> {
    pub name: &'a str,
    /// The library that the linker found it in and its version there, if that library has versions.
    pub version: Option<(&'a str, &'a str)>,
    pub weak: bool,
    pub thread_local: bool,
}

impl<'a> ParsedImage<'a> {
    /// The kernels and variables that the runtime can ask for.
    pub fn exports(&self) -> impl Iterator<Item = (&'a str, Symbol)> {
        let named =
            |raw: Sym| Some((self.elf.dynstrtab.get_at(raw.st_name)?, self.definition(&raw)?));
        self.elf.dynsyms.iter().filter_map(named)
    }

    /// Every writable variable, exported or not. Some occur twice.
    pub fn variables(&self) -> impl Iterator<Item = Symbol> {
        let all = self.elf.dynsyms.iter().chain(&self.elf.syms);
        all.filter_map(|raw| self.definition(&raw)).filter(|symbol| {
            let segment = self.segment_of(symbol.address, symbol.size);
            symbol.kind == SymbolKind::Variable
                && symbol.size > 0
                && segment.is_some_and(|segment| segment.writable)
        })
    }

    /// Whether its code could write to standard output or error, as far as its imports tell.
    pub fn may_print(&self) -> bool {
        const SILENT_STARTS: [&str; 5] = ["__kmpc_", "omp_get_", "omp_is_", "__simrun_", "__tsan_"];
        const SILENT: [&str; 9] = [
            "memcpy",
            "memmove",
            "memset",
            "malloc",
            "free",
            "_Znwm",
            "_ZdlPv",
            "__cxa_atexit",
            "__gxx_personality_v0",
        ];
        let is_silent = |(_, Import { name, version, weak, .. }): &(_, Import<'_>)| {
            let is_maths = version.is_some_and(|(library, _)| library.starts_with("libm.so"));
            let is_start_up = *weak && name.starts_with('_');
            is_maths
                || is_start_up
                || SILENT.contains(name)
                || SILENT_STARTS.iter().any(|it| name.starts_with(it))
        };
        !self.imports().is_ok_and(|imports| imports.iter().all(is_silent))
    }

    /// What later images may bind to: all but the symbols that were `static` in their source.
    ///
    /// Clang hides device functions, so the linker has made them local. lld and gold leave them
    /// marked as hidden; GNU ld lists them after a file symbol with no name.
    pub(crate) fn linkable(&self) -> HashMap<String, Symbol> {
        let mut symbols: HashMap<_, _> =
            self.exports().map(|(name, it)| (name.into(), it)).collect();
        let mut made_local = false;
        for raw in &self.elf.syms {
            let Some(name) = self.elf.strtab.get_at(raw.st_name) else { continue };
            if raw.st_type() == STT_FILE {
                made_local = name.is_empty();
            } else if (made_local || raw.st_visibility() != STV_DEFAULT)
                && let Some(symbol) = self.definition(&raw)
            {
                symbols.entry(name.into()).or_insert(symbol);
            }
        }
        symbols
    }

    pub(super) fn definition(&self, raw: &Sym) -> Option<Symbol> {
        if [SHN_UNDEF, SHN_ABS].contains(&(raw.st_shndx as u32)) {
            return None;
        }
        let (address, size) = (raw.st_value as usize, raw.st_size as usize);
        let kind = match raw.st_type() {
            STT_TLS => SymbolKind::ThreadLocal,
            STT_FUNC if self.is_code(address) => SymbolKind::Function,
            STT_GNU_IFUNC if self.is_code(address) => SymbolKind::Resolver,
            STT_OBJECT | STT_NOTYPE if self.segment_of(address, size).is_some() => {
                SymbolKind::Variable
            }
            _ => return None,
        };
        Some(Symbol { kind, address, size })
    }

    /// The imports, by their index in the dynamic symbol table.
    pub(crate) fn imports(&self) -> Result<Vec<(usize, Import<'a>)>, String> {
        let text = |offset| {
            self.elf.dynstrtab.get_at(offset).ok_or_else(|| malformed("a name lies outside it"))
        };
        let mut versions = HashMap::new();
        for library in self.elf.verneed.iter().flatten() {
            for version in &library {
                versions
                    .insert(version.vna_other, (text(library.vn_file)?, text(version.vna_name)?));
            }
        }
        let symbols = self.elf.dynsyms.iter().enumerate().skip(1);
        let undefined = symbols.filter(|(_, raw)| raw.st_shndx as u32 == SHN_UNDEF);
        undefined
            .map(|(index, raw)| {
                let version = self.elf.versym.as_ref().and_then(|table| table.get_at(index));
                let import = Import {
                    name: text(raw.st_name)?,
                    version: version.and_then(|version| versions.get(&version.version()).copied()),
                    weak: raw.st_bind() == STB_WEAK,
                    thread_local: raw.st_type() == STT_TLS,
                };
                Ok((index, import))
            })
            .collect()
    }
}
