//! An x86-64 image as bytes. Nothing here trusts them.

mod relocations;
mod segments;
mod symbols;

use std::ops::Range;

use goblin::elf::dynamic::{DT_FINI, DT_FINI_ARRAY, DT_FINI_ARRAYSZ};
use goblin::elf::dynamic::{DT_INIT, DT_INIT_ARRAY, DT_INIT_ARRAYSZ};
use goblin::elf::{Elf, header};

pub(crate) use relocations::{Formula, Operand};
pub(crate) use segments::Segment;
pub(crate) use symbols::Import;
pub use symbols::{Symbol, SymbolKind};

/// An image whose layout has been checked. Its addresses are relative to where it will be loaded.
pub struct ParsedImage<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
    pub(crate) segments: Vec<Segment>,
}

/// Where an image's constructors, or its destructors, are.
#[derive(Clone, Debug)]
pub(crate) struct Routines {
    pub function: Option<usize>,
    pub array: Range<usize>,
}

impl<'a> ParsedImage<'a> {
    /// Reads an image, or says what is wrong with it.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let elf = Elf::parse(bytes).map_err(malformed)?;
        let is_x86_64 = elf.is_64 && elf.little_endian && elf.header.e_machine == header::EM_X86_64;
        if !is_x86_64 || elf.header.e_type != header::ET_DYN {
            return Err("it is not an x86-64 shared object".into());
        }
        let mut image = Self { bytes, segments: segments::read(&elf, bytes.len())?, elf };
        image.open_constants();
        Ok(image)
    }

    /// The names of the libraries that it was linked with.
    pub(crate) fn needed(&self) -> &[&'a str] {
        &self.elf.libraries
    }

    pub(crate) fn elf(&self) -> &Elf<'a> {
        &self.elf
    }

    /// The segment that holds all of `len` bytes at `address`.
    pub(crate) fn segment_of(&self, address: usize, len: usize) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.holds(address, len))
    }

    /// The pages from the first writable segment to the last.
    pub fn data_pages(&self) -> Range<usize> {
        let writable = self.segments.iter().filter(|segment| segment.writable).map(Segment::pages);
        writable.reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    /// The first segment of code, if nothing can write to it.
    pub fn fixed_code(&self) -> Option<Range<usize>> {
        let code = self.segments.iter().find(|segment| segment.executable)?;
        (!code.writable).then(|| code.memory.clone())
    }

    /// The runtime may copy to any exported variable, as on a GPU, even to a `const` one.
    fn open_constants(&mut self) {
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

    pub(crate) fn constructors(&self) -> Result<Routines, String> {
        self.routines([DT_INIT, DT_INIT_ARRAY, DT_INIT_ARRAYSZ])
    }

    pub(crate) fn destructors(&self) -> Result<Routines, String> {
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
