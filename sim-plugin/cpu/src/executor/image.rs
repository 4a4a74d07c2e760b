//! An x86-64 image as bytes: its segments, symbols and relocations. Nothing here trusts those bytes.

use std::collections::HashMap;
use std::ops::Range;

use goblin::elf::Elf;
use goblin::elf::dynamic::*;
use goblin::elf::header::{self, EM_X86_64};
use goblin::elf::program_header::*;
use goblin::elf::reloc::*;
use goblin::elf::section_header::{SHN_ABS, SHN_UNDEF};
use goblin::elf::sym::*;
use simrun_sys::PAGE;

/// An image whose layout has been checked. Its addresses are relative to where it will be loaded.
pub struct ParsedImage<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
    pub segments: Vec<Segment>,
}

/// Where an image's constructors, or its destructors, are.
/// It may have a single function, an array of pointers to functions, or both.
#[derive(Clone, Debug)]
pub struct Routines {
    pub function: Option<usize>,
    pub array: Range<usize>,
}

impl<'a> ParsedImage<'a> {
    /// Reads an image, or says what is wrong with it.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let elf = Elf::parse(bytes).map_err(malformed)?;
        let is_x86_64 = elf.is_64 && elf.little_endian && elf.header.e_machine == EM_X86_64;
        if !is_x86_64 || elf.header.e_type != header::ET_DYN {
            return Err("it is not an x86-64 shared object".into());
        }
        let mut image = Self { bytes, segments: read_segments(&elf, bytes.len())?, elf };
        image.make_constants_writable();
        Ok(image)
    }

    /// The names of the libraries that it was linked with.
    pub fn needed(&self) -> &[&'a str] {
        &self.elf.libraries
    }

    pub fn elf(&self) -> &Elf<'a> {
        &self.elf
    }

    /// The segment that holds all of `len` bytes at `address`.
    pub fn segment_of(&self, address: usize, len: usize) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.holds(address, len))
    }

    /// The pages from the first writable segment to the last.
    pub fn data_pages(&self) -> Range<usize> {
        let writable = self.segments.iter().filter(|segment| segment.writable).map(Segment::pages);
        writable.reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    /// The address and the bytes of the first segment of code, if nothing can write to it.
    pub fn fixed_code(&self) -> Option<(usize, &'a [u8])> {
        let code = self.segments.iter().find(|segment| segment.executable)?;
        (!code.writable).then(|| (code.memory.start, &self.bytes[code.file.clone()]))
    }

    /// Makes every segment with an exported variable writable. As on a GPU, the runtime may copy to
    /// such a variable even if it is `const`.
    fn make_constants_writable(&mut self) {
        let variables: Vec<_> = self.exports().map(|(_, symbol)| symbol).collect();
        for symbol in variables.iter().filter(|symbol| symbol.kind == SymbolKind::Variable) {
            for segment in &mut self.segments {
                segment.writable |= segment.holds(symbol.address, symbol.size);
            }
        }
    }

    fn dynamic_value(&self, tag: u64) -> Option<usize> {
        let entries = &self.elf.dynamic.as_ref()?.dyns;
        entries.iter().find(|entry| entry.d_tag == tag).map(|entry| entry.d_val as usize)
    }

    pub fn constructors(&self) -> Result<Routines, String> {
        self.routines([DT_INIT, DT_INIT_ARRAY, DT_INIT_ARRAYSZ])
    }

    pub fn destructors(&self) -> Result<Routines, String> {
        self.routines([DT_FINI, DT_FINI_ARRAY, DT_FINI_ARRAYSZ])
    }

    fn routines(&self, tags: [u64; 3]) -> Result<Routines, String> {
        let [function, array, len] = tags.map(|tag| self.dynamic_value(tag));
        let (array, len) = (array.unwrap_or(0), len.unwrap_or(0));
        if function.is_some_and(|function| !self.is_code(function))
            || len % 8 != 0
            || len > 0 && self.segment_of(array, len).is_none()
        {
            return Err(malformed("its constructors or destructors lie outside it"));
        }
        Ok(Routines { function, array: array..array + len })
    }

    fn is_code(&self, address: usize) -> bool {
        self.segment_of(address, 1).is_some_and(|segment| segment.executable)
    }
}

fn malformed(cause: impl std::fmt::Display) -> String {
    format!("it is malformed: {cause}")
}

const FILE_HEADER_BYTES: usize = 64;
const SEGMENT_HEADER_BYTES: usize = 56;
/// The most address space that an image may span.
const MAX_SPAN: u64 = 1 << 40;

/// A part of the image that is mapped.
#[derive(Clone, Debug)]
pub struct Segment {
    pub memory: Range<usize>,
    pub file: Range<usize>,
    pub writable: bool,
    pub executable: bool,
}

impl Segment {
    pub fn holds(&self, address: usize, len: usize) -> bool {
        (self.memory.start..=self.memory.end).contains(&address) && len <= self.memory.end - address
    }

    pub fn pages(&self) -> Range<usize> {
        self.memory.start / PAGE * PAGE..self.memory.end.next_multiple_of(PAGE)
    }
}

/// The loadable segments, in ascending order, each on pages of its own.
fn read_segments(elf: &Elf<'_>, file_len: usize) -> Result<Vec<Segment>, String> {
    let mut segments: Vec<Segment> = Vec::new();
    for header in elf.program_headers.iter().filter(|header| header.p_type == PT_LOAD) {
        let ProgramHeader { p_offset, p_vaddr, p_filesz, p_memsz, p_align, .. } = *header;
        if p_offset.saturating_add(p_filesz) > file_len as u64 {
            return Err(malformed("it is cut short"));
        }
        if p_vaddr.saturating_add(p_memsz).max(p_align) > MAX_SPAN
            || p_filesz > p_memsz
            || p_vaddr % PAGE as u64 != p_offset % PAGE as u64
            || !header.is_read()
        {
            return Err(malformed("a segment has an impossible size, address or access"));
        }
        let segment = Segment {
            memory: header.vm_range(),
            file: header.file_range(),
            writable: header.is_write(),
            executable: header.is_executable(),
        };
        if segments.last().is_some_and(|last| last.pages().end > segment.pages().start) {
            return Err(malformed("its segments overlap"));
        }
        segments.push(segment);
    }
    if segments.is_empty() || usize::from(elf.header.e_phentsize) != SEGMENT_HEADER_BYTES {
        return Err(malformed("it has no segments"));
    }
    Ok(segments)
}

impl ParsedImage<'_> {
    /// A copy that asks nothing of the dynamic loader but to be mapped: it lists no libraries, symbols,
    /// relocations or constructors. What the loader still reads has been checked.
    pub fn inert_copy(&self) -> Result<Vec<u8>, String> {
        let mut copy = self.bytes.to_vec();
        let table = self.elf.header.e_phoff as usize;
        let table = table..table + self.elf.program_headers.len() * SEGMENT_HEADER_BYTES;
        if table.start < FILE_HEADER_BYTES || table.end > copy.len() {
            return Err(malformed("its program headers are misplaced"));
        }
        let mut segments = self.segments.iter();
        for (header, at) in
            self.elf.program_headers.iter().zip(table.clone().step_by(SEGMENT_HEADER_BYTES))
        {
            let (mut kind, mut flags) = (header.p_type, header.p_flags);
            match kind {
                PT_LOAD if segments.next().is_some_and(|segment| segment.writable) => flags |= PF_W,
                PT_LOAD => {}
                PT_GNU_STACK => flags = PF_R | PF_W,
                PT_GNU_EH_FRAME => _ = self.file_range_of(header)?,
                PT_TLS => self.check_thread_locals(header)?,
                PT_DYNAMIC => self.empty_dynamic_section(header, table.end, &mut copy)?,
                _ => kind = PT_NULL,
            }
            copy[at..at + 4].copy_from_slice(&kind.to_le_bytes());
            copy[at + 4..at + 8].copy_from_slice(&flags.to_le_bytes());
        }
        Ok(copy)
    }

    /// Adds a segment of code to an inert copy, at a page beyond all others. It takes the place of a header
    /// that the copy has no use for, and fails if there is none.
    pub fn add_code(&self, copy: &mut Vec<u8>, address: usize, code: &[u8]) -> Option<()> {
        let table = self.elf.header.e_phoff as usize;
        let headers =
            (0..self.elf.program_headers.len()).map(|it| table + it * SEGMENT_HEADER_BYTES);
        let is = |at: &usize, kind: u32| copy[*at..].starts_with(&kind.to_le_bytes());
        let at = headers.rev().take_while(|at| !is(at, PT_LOAD)).find(|at| is(at, PT_NULL))?;
        let offset = copy.len().next_multiple_of(PAGE);
        let numbers =
            [offset, address, address, code.len(), code.len(), PAGE].map(usize::to_le_bytes);
        let header =
            [[PT_LOAD, PF_R | PF_X].map(u32::to_le_bytes).concat(), numbers.concat()].concat();
        copy[at..at + SEGMENT_HEADER_BYTES].copy_from_slice(&header);
        copy.resize(offset, 0);
        copy.extend(code);
        Some(())
    }

    /// The bytes of the file that are mapped at an address.
    fn file_range(&self, address: usize, len: usize) -> Result<Range<usize>, String> {
        let in_file = |segment: &Segment| {
            let start = segment.file.start + (address - segment.memory.start);
            (start + len <= segment.file.end).then_some(start..start + len)
        };
        let range = self.segment_of(address, len).and_then(in_file);
        range.ok_or_else(|| malformed("a table lies outside its segments"))
    }

    fn file_range_of(&self, header: &ProgramHeader) -> Result<Range<usize>, String> {
        self.file_range(header.p_vaddr as usize, header.p_filesz as usize)
    }

    fn check_thread_locals(&self, header: &ProgramHeader) -> Result<(), String> {
        let ProgramHeader { p_filesz, p_memsz, p_align, .. } = *header;
        if p_filesz > p_memsz || p_memsz.max(p_align) > 1 << 30 || !p_align.is_power_of_two() {
            return Err(malformed("its thread-local storage has an impossible size"));
        }
        if p_filesz > 0 {
            self.file_range_of(header)?;
        }
        Ok(())
    }

    fn empty_dynamic_section(
        &self,
        header: &ProgramHeader,
        headers_end: usize,
        copy: &mut [u8],
    ) -> Result<(), String> {
        // The loader insists on the two tables, but reads neither when there is no hash table.
        let entries = [DT_SYMTAB, header.p_vaddr, DT_STRTAB, header.p_vaddr, DT_NULL, 0];
        let entries = entries.map(u64::to_le_bytes).concat();
        let address = header.p_vaddr as usize;
        let range = self.file_range(address, entries.len())?;
        let writable = self.segment_of(address, entries.len()).is_some_and(|it| it.writable);
        if !writable || !address.is_multiple_of(8) || range.start < headers_end {
            return Err(malformed("its dynamic section is misplaced"));
        }
        copy[range].copy_from_slice(&entries);
        Ok(())
    }
}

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
    pub fn linkable(&self) -> HashMap<String, Symbol> {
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

    fn definition(&self, raw: &Sym) -> Option<Symbol> {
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
    pub fn imports(&self) -> Result<Vec<(usize, Import<'a>)>, String> {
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

const DT_RELRSZ: u64 = 35;
const DT_RELR: u64 = 36;

/// What a word refers to.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// Something in the image itself.
    Own(Symbol),
    /// The import with this index.
    Import(usize),
}

/// What a word holds of its operand.
#[derive(Clone, Copy, Debug)]
pub enum Formula {
    /// Its address, or its offset in a thread's block, plus this much.
    Address(isize),
    /// The number of the block of thread-local storage that holds it.
    ThreadLocalBlock,
}

/// One word to fill in. It lies in a writable segment.
#[derive(Clone, Copy, Debug)]
pub struct Fixup {
    pub address: usize,
    pub operand: Operand,
    pub formula: Formula,
}

fn own(kind: SymbolKind, address: usize) -> Operand {
    Operand::Own(Symbol { kind, address, size: 0 })
}

impl ParsedImage<'_> {
    pub fn fixups(&self) -> Result<Vec<Fixup>, String> {
        let listed = self.elf.dynrelas.iter().chain(&self.elf.pltrelocs);
        let listed = listed.filter(|raw| raw.r_type != R_X86_64_NONE).map(|raw| self.fixup(&raw));
        let mut fixups = listed.collect::<Result<Vec<_>, _>>()?;
        for address in self.packed_addresses()? {
            let target = self.words(address, 8)?.next().unwrap_or(0);
            let operand = own(SymbolKind::Variable, target);
            fixups.push(Fixup { address, operand, formula: Formula::Address(0) });
        }
        let writable = |it: &Fixup| self.segment_of(it.address, 8).is_some_and(|it| it.writable);
        if !fixups.iter().all(writable) {
            return Err(malformed("a relocation lies outside its writable segments"));
        }
        Ok(fixups)
    }

    fn fixup(&self, raw: &Reloc) -> Result<Fixup, String> {
        let addend = raw.r_addend.unwrap_or(0) as isize;
        let (operand, formula) = match raw.r_type {
            R_X86_64_RELATIVE => (own(SymbolKind::Variable, 0), Formula::Address(addend)),
            R_X86_64_IRELATIVE if self.is_code(addend as usize) => {
                (own(SymbolKind::Resolver, addend as usize), Formula::Address(0))
            }
            R_X86_64_64 | R_X86_64_DTPOFF64 => (self.operand(raw.r_sym)?, Formula::Address(addend)),
            R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT => {
                (self.operand(raw.r_sym)?, Formula::Address(0))
            }
            R_X86_64_DTPMOD64 => (self.operand(raw.r_sym)?, Formula::ThreadLocalBlock),
            other => {
                let name = r_to_str(other, EM_X86_64);
                return Err(format!("it has a relocation of the unsupported type {name}"));
            }
        };
        Ok(Fixup { address: raw.r_offset as usize, operand, formula })
    }

    fn operand(&self, index: usize) -> Result<Operand, String> {
        let operand = match self.elf.dynsyms.get(index) {
            _ if index == 0 => Some(own(SymbolKind::ThreadLocal, 0)),
            Some(raw) if raw.st_shndx as u32 == SHN_UNDEF => Some(Operand::Import(index)),
            raw => raw.and_then(|raw| self.definition(&raw)).map(Operand::Own),
        };
        operand.ok_or_else(|| malformed("a relocation names a symbol outside it"))
    }

    /// The relative relocations of `-z pack-relative-relocs`: an even entry is an address, and an odd
    /// one has a bit for each of the next 63 words.
    fn packed_addresses(&self) -> Result<Vec<usize>, String> {
        let (Some(table), Some(len)) = (self.dynamic_value(DT_RELR), self.dynamic_value(DT_RELRSZ))
        else {
            return Ok(Vec::new());
        };
        let (mut addresses, mut last) = (Vec::new(), 0usize);
        for entry in self.words(table, len)? {
            if entry & 1 == 0 {
                addresses.push(entry);
                last = entry;
            } else {
                let bits = (1..64).filter(|bit| entry >> bit & 1 == 1);
                addresses.extend(bits.map(|bit| last.wrapping_add(bit * 8)));
                last = last.wrapping_add(63 * 8);
            }
        }
        Ok(addresses)
    }

    fn words(&self, address: usize, len: usize) -> Result<impl Iterator<Item = usize>, String> {
        let (words, _) = self.bytes[self.file_range(address, len)?].as_chunks();
        Ok(words.iter().copied().map(usize::from_le_bytes))
    }
}
