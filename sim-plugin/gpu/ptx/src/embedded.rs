//! Finds the PTX in an image.
//!
//! An image is PTX text, a cubin from Simrun's own `nvlink`, or a cubin from NVIDIA's tools. The last
//! kind holds PTX only if it was built with `-g`, as a listing for debuggers. That listing has a blank
//! line in place of each `.loc` and `.file`, which are restored here from the cubin's line tables.

use std::collections::BTreeMap;
use std::fmt::Write;

use gimli::{DebugLine, DebugLineOffset, EndianSlice, LittleEndian};
use goblin::elf::header::ELFMAG;
use goblin::elf::sym::STB_GLOBAL;
use goblin::elf::{Elf, SectionHeader};
use rustc_hash::{FxHashMap, FxHashSet};
use simrun_image::{PTX_SECTION, Target, section_named};

/// The section by which Simrun's `nvlink` marks an image that was built with `--check`.
pub const CHECK_SECTION: &str = ".simrun.check";

/// Starts the name of each section in which NVIDIA's `ptxas` lists a module, with a zero after each
/// line.
const LISTING: &str = ".nv_debug_ptx_txt";

/// The line table that leads from machine code to those listings.
const LISTING_LINES: &str = ".nv_debug_line_sass";

/// The line table that leads from machine code to the source.
const SOURCE_LINES: &str = ".debug_line";

/// The parts of LLVM's device runtime that the optimiser calls when it rewrites a kernel. They are
/// then compiled during the link, where clang 22 ignores `-g`, so the cubin does not list them.
const UNLISTED_RUNTIME: &str = "\
.version 6.0
.target sm_50
.address_size 64
.weak .func (.param .b32 count) __kmpc_get_hardware_num_threads_in_block() {
    .reg .b32 %r;
    mov.u32 %r, %ntid.x;
    st.param.b32 [count], %r;
    ret;
}
.weak .func (.param .b32 thread) __kmpc_get_hardware_thread_id_in_block() {
    .reg .b32 %r;
    mov.u32 %r, %tid.x;
    st.param.b32 [thread], %r;
    ret;
}
.weak .func (.param .b32 lanes) __kmpc_get_warp_size() {
    st.param.b32 [lanes], 32;
    ret;
}
.weak .func __kmpc_barrier_simple_generic(.param .b64 location, .param .b32 thread) {
    barrier.sync 8;
    ret;
}
";

/// Why an image gives no PTX.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// It is a cubin that was built without `-g`.
    #[error(
        "the image has only machine code, and the virtual GPU runs PTX: compile and link the \
         program with -g, or build it with `simrun cc --gpu`"
    )]
    MachineCodeOnly,
    /// The file that defines this function was compiled, or optimised at the link, without `-g`.
    #[error(
        "the image has only machine code for {0}, and the virtual GPU runs PTX: compile every file \
         with -g and link with `-g -Xoffload-linker -g`, or build the program with \
         `simrun cc --gpu`"
    )]
    PartlyMachineCode(String),
    /// It is for another kind of device.
    #[error("the image is {0}, and not a cubin or PTX")]
    OtherTarget(Target),
    /// It is damaged.
    #[error("the image is malformed: {0}")]
    Malformed(String),
}

fn malformed(cause: impl ToString) -> Error {
    Error::Malformed(cause.to_string())
}

/// The text of each module of PTX in an image. The image may end in a zero if it is text itself.
pub fn modules_in(image: &[u8]) -> Result<Vec<String>, Error> {
    match Target::of(image) {
        Target::VirtualCubin(_) => {
            let section = section_named(image, PTX_SECTION).unwrap_or_default();
            Ok(text_of(section)?.split_terminator('\0').map(Into::into).collect())
        }
        Target::Cubin(_) => listed_modules(image),
        // Any other text goes to the parser, which can say what is wrong with it.
        Target::Ptx(_) | Target::Unknown if !image.starts_with(ELFMAG) => {
            Ok(vec![text_of(image)?.trim_end_matches('\0').into()])
        }
        other => Err(Error::OtherTarget(other)),
    }
}

/// Whether an image was built with `simrun cc --gpu --check`.
pub fn is_checked(image: &[u8]) -> bool {
    section_named(image, CHECK_SECTION).is_some()
}

fn text_of(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(|cause| malformed(format_args!("its PTX is not text: {cause}")))
}

/// The modules that a cubin from NVIDIA's tools lists.
fn listed_modules(image: &[u8]) -> Result<Vec<String>, Error> {
    let cubin = Cubin { image, elf: Elf::parse(image).map_err(malformed)? };
    let mut listings = Vec::new();
    for section in &cubin.elf.section_headers {
        if cubin.name_of(section).starts_with(LISTING) {
            listings.push((cubin.name_of(section), text_of(cubin.contents(section)?)?));
        }
    }
    if listings.is_empty() {
        return Err(Error::MachineCodeOnly);
    }
    let unlisted = cubin.functions_beyond(listings.iter().map(|(_, text)| *text));
    if let Some(name) = unlisted.iter().find(|it| !UNLISTED_RUNTIME.contains(&format!(" {it}("))) {
        return Err(Error::PartlyMachineCode((*name).into()));
    }
    let (listed, source) = (cubin.line_table(LISTING_LINES)?, cubin.line_table(SOURCE_LINES)?);
    let restored = listings.into_iter().map(|(name, text)| {
        let rows = listed.rows.iter().filter_map(|(address, row)| {
            let row = row.filter(|row| listed.files[row.file] == name)?;
            Some((row.line, source.at(*address)?))
        });
        with_locations(text, &rows.collect(), &source.files)
    });
    Ok(restored.chain(unlisted.first().map(|_| UNLISTED_RUNTIME.into())).collect())
}

/// A listing as PTX. `places` has the source of some of its lines, by their numbers.
///
/// The instructions between two blank lines share a `.loc`. If the optimiser has left no machine code
/// for any of them, they get line zero, which means no line, rather than that of their neighbours.
fn with_locations(listing: &str, places: &BTreeMap<usize, Place>, files: &[String]) -> String {
    let lines: Vec<_> = listing.split_terminator('\0').collect();
    let (mut text, mut depth, mut is_between_statements) = (String::new(), 0, false);
    for (index, line) in lines.iter().enumerate() {
        let code = line.split("//").next().unwrap_or_default().trim();
        if !code.is_empty() {
            // The data for debuggers comes last, and the parser has no use for it.
            if code.starts_with(".section") {
                break;
            }
            depth += code.matches('{').count() as isize - code.matches('}').count() as isize;
            is_between_statements = code.ends_with([';', ':', '{', '}']);
            text += line;
        } else if depth > 0 && is_between_statements && !files.is_empty() {
            let length = lines[index + 1..].iter().take_while(|it| !it.trim().is_empty()).count();
            let first = index + 2;
            let place = places.range(first..first + length).next().map(|(_, place)| *place);
            let Place { file, line } = place.unwrap_or_default();
            _ = write!(text, ".loc {} {line} 0", file + 1);
        }
        text.push('\n');
    }
    for (index, path) in files.iter().enumerate() {
        let escaped = path.replace('\\', "\\\\").replace('"', "\\\"");
        _ = writeln!(text, ".file {} \"{escaped}\"", index + 1);
    }
    text
}

/// A cubin from NVIDIA's tools.
struct Cubin<'a> {
    image: &'a [u8],
    elf: Elf<'a>,
}

impl<'a> Cubin<'a> {
    fn name_of(&self, section: &SectionHeader) -> &'a str {
        self.elf.shdr_strtab.get_at(section.sh_name).unwrap_or_default()
    }

    fn contents(&self, section: &SectionHeader) -> Result<&'a [u8], Error> {
        let bytes = section.file_range().and_then(|range| self.image.get(range));
        bytes.ok_or_else(|| malformed(format_args!("{} is cut short", self.name_of(section))))
    }

    /// The functions that the cubin has and that none of the listings defines.
    fn functions_beyond(&self, listings: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let mut listed = FxHashSet::default();
        for line in listings.flat_map(|text| text.split('\0')) {
            if line.contains(".entry") || line.contains(".func") && !line.starts_with(".extern") {
                listed.extend(line.split([' ', '\t', '(', ')']));
            }
        }
        let functions = self.elf.syms.iter().filter(|symbol| {
            symbol.is_function() && symbol.st_bind() == STB_GLOBAL && symbol.st_shndx != 0
        });
        let names = functions.filter_map(|symbol| self.elf.strtab.get_at(symbol.st_name));
        // NVIDIA's assembler adds functions of its own, for division and the like.
        names.filter(|name| !name.starts_with("__cuda_") && !listed.contains(name)).collect()
    }

    /// Reads a line table. The code of every function starts at address zero, so each is moved to
    /// addresses of its own, whose upper half is the number of its symbol.
    fn line_table(&self, name: &str) -> Result<LineTable, Error> {
        let sections = &self.elf.section_headers;
        let Some(index) = sections.iter().position(|it| self.name_of(it) == name) else {
            return Ok(LineTable::default());
        };
        let mut bytes = self.contents(&sections[index])?.to_vec();
        let lists = self.elf.shdr_relocs.iter();
        let own = lists.filter(|(list, _)| sections[*list].sh_info as usize == index);
        for relocation in own.flat_map(|(_, list)| list) {
            let field = bytes.get_mut(relocation.r_offset as usize..);
            if let Some(field) = field.and_then(<[u8]>::first_chunk_mut) {
                let addend = relocation.r_addend.unwrap_or(i64::from_le_bytes(*field));
                *field = ((relocation.r_sym as i64) << 32).wrapping_add(addend).to_le_bytes();
            }
        }
        LineTable::read(&bytes).map_err(|cause| malformed(format_args!("{name}: {cause}")))
    }
}

/// A line of a file.
#[derive(Clone, Copy, Default)]
struct Place {
    /// An index of [`LineTable::files`].
    file: usize,
    line: usize,
}

/// Where each piece of machine code comes from.
#[derive(Default)]
struct LineTable {
    files: Vec<String>,
    /// The place of the code from each address on, or `None` at the end of a function.
    rows: BTreeMap<u64, Option<Place>>,
}

impl LineTable {
    /// Reads the DWARF line programs in a section, of which each module has one.
    fn read(section: &[u8]) -> gimli::Result<Self> {
        let (mut table, mut numbers, mut offset) = (Self::default(), FxHashMap::default(), 0);
        while offset < section.len() {
            let program = DebugLine::new(section, LittleEndian);
            let mut rows = program.program(DebugLineOffset(offset), 8, None, None)?.rows();
            let header = rows.header();
            offset += header.unit_length() + usize::from(header.format().initial_length_size());
            while let Some((header, row)) = rows.next_row()? {
                let file = row.file(header).filter(|_| !row.end_sequence());
                let place = file.map(|file| {
                    let parts = [file.directory(header), Some(file.path_name())];
                    let path = parts.into_iter().flatten().filter_map(text_of_attribute);
                    let path = path.collect::<std::path::PathBuf>().display().to_string();
                    let file = *numbers.entry(path).or_insert_with_key(|path| {
                        table.files.push(path.clone());
                        table.files.len() - 1
                    });
                    Place { file, line: row.line().map_or(0, |line| line.get() as usize) }
                });
                table.rows.insert(row.address(), place);
            }
        }
        Ok(table)
    }

    fn at(&self, address: u64) -> Option<Place> {
        *self.rows.range(..=address).next_back()?.1
    }
}

fn text_of_attribute(value: gimli::AttributeValue<EndianSlice<'_, LittleEndian>>) -> Option<&str> {
    match value {
        gimli::AttributeValue::String(text) => text.to_string().ok(),
        _ => None,
    }
}
