//! From addresses to functions and source lines.

use std::collections::HashMap;
use std::path::Path;

use addr2line::gimli::{self, EndianSlice, LittleEndian, SectionId};
use goblin::elf::section_header::SHF_COMPRESSED;
use goblin::elf::sym::{STT_OBJECT, Sym};
use goblin::elf::{Elf, header};
use simrun_events::findings::{Frame, SourceFrame};

/// The starts of the names of files whose frames would tell the user nothing.
const MACHINERY: [&str; 9] = [
    "libomp",
    "libiomp",
    "libgomp",
    "libcuda.so",
    "libsimrun_",
    "simrun-device",
    "libc.so",
    "libgcc_s",
    "ld-linux",
];
/// How far to look back for a line, from an instruction that the optimiser has left without one.
const LOOK_BACK: u64 = 64;

/// A symbol's name as the source has it. The demangler alone would take a C name like `f` for a type.
pub fn demangle(symbol: &str) -> String {
    match symbol.starts_with('_') {
        true => simrun_image::fortran_name(symbol)
            .unwrap_or_else(|| addr2line::demangle_auto(symbol.into(), None).into()),
        false => symbol.into(),
    }
}

type Bytes = EndianSlice<'static, LittleEndian>;
type Dwarf = gimli::Dwarf<Bytes>;

struct Object {
    bytes: &'static [u8],
    elf: Elf<'static>,
    lines: Option<addr2line::Context<Bytes>>,
}

/// The objects read so far, by path and by whether their device image is meant.
#[derive(Default)]
pub struct Symbols(HashMap<(String, bool), Option<Object>>);

impl Symbols {
    /// The functions on a stack, inlined ones included, without those of the runtimes.
    pub fn stack(&mut self, frames: &[Frame]) -> Vec<SourceFrame> {
        let is_users = |frame: &&Frame| {
            let name = Path::new(&frame.object).file_name().unwrap_or_default().to_string_lossy();
            frame.in_image
                || !name.is_empty() && !MACHINERY.iter().any(|start| name.starts_with(start))
        };
        let mut stack: Vec<_> = frames.iter().filter(is_users).flat_map(|it| self.at(it)).collect();
        stack.retain(|frame| frame.function.as_deref() != Some("_start"));
        stack
    }

    /// The name of the static variable that consists of just these bytes of an object.
    pub fn variable_at(&mut self, data: &Frame, bytes: usize) -> Option<String> {
        let (elf, start) = (&self.object(data)?.elf, data.offset as u64);
        let is_exact =
            |it: &Sym| (it.st_type(), it.st_value, it.st_size) == (STT_OBJECT, start, bytes as u64);
        let name = elf.strtab.get_at(elf.syms.iter().find(is_exact)?.st_name)?;
        // GCC numbers a function's static variables after a dot.
        let name = name.split('.').next()?;
        Some(simrun_image::unqualified_fortran_name(name).unwrap_or_else(|| demangle(name)))
    }

    /// The offset at which a frame's function starts, and its machine code.
    pub fn function_at(&mut self, frame: &Frame) -> Option<(usize, &'static [u8])> {
        let Object { bytes, elf, .. } = self.object(frame)?;
        let symbol = function_at(elf, frame.offset as u64)?.0;
        let (start, section) =
            (symbol.st_value as usize, elf.section_headers.get(symbol.st_shndx)?);
        let in_file = start.checked_sub(section.sh_addr as usize)? + section.sh_offset as usize;
        Some((start, bytes.get(in_file..in_file + symbol.st_size as usize)?))
    }

    /// The debug information of a frame's executable or library.
    pub fn dwarf(&mut self, frame: &Frame) -> Option<Dwarf> {
        self.object(frame).and_then(|object| dwarf(&object.elf, object.bytes))
    }

    fn object(&mut self, frame: &Frame) -> Option<&Object> {
        let object = self.0.entry((frame.object.clone(), frame.in_image));
        object.or_insert_with(|| Object::read(frame)).as_ref()
    }

    fn at(&mut self, frame: &Frame) -> Vec<SourceFrame> {
        let bare = SourceFrame {
            object: frame.object.clone(),
            on_device: frame.in_image,
            ..SourceFrame::default()
        };
        let Some(object) = self.object(frame) else { return vec![bare] };
        let address = frame.offset as u64;
        let symbol = function_at(&object.elf, address);
        let start = symbol.map_or(address, |(symbol, _)| symbol.st_value);
        let with_line = (address.saturating_sub(LOOK_BACK).max(start)..=address)
            .rev()
            .map(|address| object.source_at(address, &bare))
            .find(|frames| frames.first().is_some_and(|frame| frame.line.is_some()));
        let mut frames = with_line.unwrap_or_else(|| vec![bare]);
        // flang's `main` only calls the main program, which may have been inlined into it.
        if symbol.is_some_and(|(_, name)| name == "main") && object.has_symbol("_QQmain") {
            frames.pop();
        }
        if let (Some(outermost), Some((_, name))) = (frames.last_mut(), symbol) {
            outermost.function = Some(demangle(name));
        }
        frames
    }
}

impl Object {
    fn read(frame: &Frame) -> Option<Self> {
        let mut bytes: &'static [u8] = std::fs::read(&frame.object).ok()?.leak();
        if frame.in_image {
            bytes = device_image(section(&Elf::parse(bytes).ok()?, bytes, ".llvm.offloading")?)?;
        }
        let elf = Elf::parse(bytes).ok()?;
        Some(Self { lines: addr2line::Context::from_dwarf(dwarf(&elf, bytes)?).ok(), elf, bytes })
    }

    fn has_symbol(&self, name: &str) -> bool {
        self.elf.syms.iter().any(|symbol| self.elf.strtab.get_at(symbol.st_name) == Some(name))
    }

    fn source_at(&self, address: u64, bare: &SourceFrame) -> Vec<SourceFrame> {
        let found = self.lines.as_ref().map(|lines| lines.find_frames(address).skip_all_loads());
        let Some(Ok(mut found)) = found else { return vec![] };
        let describe = |frame: addr2line::Frame<'_, _>| {
            let place = frame.location.filter(|place| place.line.is_some_and(|line| line > 0));
            SourceFrame {
                function: frame.function.and_then(|name| Some(demangle(&name.raw_name().ok()?))),
                file: place.as_ref().and_then(|place| place.file).map(|it| it.replace("/./", "/")),
                line: place.as_ref().and_then(|place| place.line),
                column: place.and_then(|place| place.column).filter(|column| *column > 0),
                ..bare.clone()
            }
        };
        std::iter::from_fn(|| found.next().ok()?).map(describe).collect()
    }
}

fn dwarf(elf: &Elf<'_>, bytes: &'static [u8]) -> Option<Dwarf> {
    let section = |id: SectionId| section(elf, bytes, id.name()).unwrap_or_default();
    Dwarf::load(|id| Ok::<_, ()>(EndianSlice::new(section(id), LittleEndian))).ok()
}

/// The symbol of the function that holds an address, and its name.
fn function_at<'a>(elf: &Elf<'a>, address: u64) -> Option<(Sym, &'a str)> {
    let Elf { syms, strtab, dynsyms, dynstrtab, .. } = elf;
    [(syms, strtab), (dynsyms, dynstrtab)].into_iter().find_map(|(symbols, names)| {
        let symbol = (symbols.iter())
            .find(|it| it.is_function() && address.wrapping_sub(it.st_value) < it.st_size)?;
        Some((symbol, names.get_at(symbol.st_name)?))
    })
}

fn section<'a>(elf: &Elf<'_>, bytes: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut sections = elf.section_headers.iter();
    let section = sections.find(|it| elf.shdr_strtab.get_at(it.sh_name) == Some(name))?;
    bytes.get(section.file_range()?).filter(|_| section.sh_flags & u64::from(SHF_COMPRESSED) == 0)
}

/// The x86-64 image among a file's offload binaries, with whatever follows it.
fn device_image(binaries: &[u8]) -> Option<&[u8]> {
    let is_image = |bytes: &&[u8]| {
        bytes.starts_with(header::ELFMAG)
            && Elf::parse_header(bytes).is_ok_and(|it| it.e_machine == header::EM_X86_64)
    };
    (0..binaries.len()).step_by(8).map(|start| &binaries[start..]).find(is_image)
}
