//! The variables of a stack frame that LLVM has laid out.
//!
//! All of a function's variables lie in one local, its *depot*. The code takes the address of each with an
//! `add.u64` to the depot's address, and uses other instructions to go on from there. So those additions
//! show where the variables start, and each ends no later than the next starts. An unoptimised build with
//! `-g` also has their exact sizes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::OnceLock;

use gimli::{EndianSlice, LittleEndian, SectionId};
use simrun_image::Types;

use crate::{Function, Module, Operand};

/// The start of a depot's name, which a number follows.
const DEPOT: &str = "__local_depot";
/// What is added to that number to stand for the depot's address. All other symbols count as zero.
const DEPOT_ADDRESS: u64 = 1 << 32;

/// The header of a DWARF 2 line table with no files. A unit needs a table, and PTX leaves that to `ptxas`.
const EMPTY_LINE_TABLE: [u8; 17] = [13, 0, 0, 0, 2, 0, 7, 0, 0, 0, 1, 1, 0, 1, 1, 0, 0];

pub(crate) fn depot_number(name: &str) -> Option<u32> {
    name.strip_prefix(DEPOT)?.parse().ok()
}

/// The sections of a module that have the types of its variables.
#[derive(Debug, Default)]
pub(crate) struct DebugInformation {
    abbreviations: Range<usize>,
    entries: Range<usize>,
    /// The size of each array and struct, by the address of its depot and its offset there.
    sizes: OnceLock<BTreeMap<(u64, u64), usize>>,
}

impl DebugInformation {
    pub(crate) fn add_section(&mut self, name: &str, text: Range<usize>) {
        match name {
            ".debug_abbrev" => self.abbreviations = text,
            ".debug_info" => self.entries = text,
            _ => {}
        }
    }

    fn sizes(&self, text: &str) -> &BTreeMap<(u64, u64), usize> {
        self.sizes.get_or_init(|| {
            let [abbreviations, entries] =
                [&self.abbreviations, &self.entries].map(|it| assemble(&text[it.clone()]));
            let section = |id| match id {
                SectionId::DebugAbbrev => &abbreviations[..],
                SectionId::DebugInfo => &entries[..],
                SectionId::DebugLine => &EMPTY_LINE_TABLE,
                _ => &[],
            };
            let Ok(dwarf) = gimli::Dwarf::load(|id| {
                Ok::<_, std::convert::Infallible>(EndianSlice::new(section(id), LittleEndian))
            });
            let mut variables = Types::new(dwarf).aggregates();
            // Of those that share a place, the largest comes last and stays.
            variables.sort_unstable();
            variables.into_iter().map(|(depot, offset, size)| ((depot, offset), size)).collect()
        })
    }
}

/// The bytes of a section, whose lines are such as `.b8 1,17` and `.b64 __local_depot3`.
fn assemble(section: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for line in section.lines() {
        let line = line.split("//").next().unwrap_or(line).trim();
        let (len, values) = match line.split_once([' ', '\t']) {
            Some((".b8", values)) => (1, values),
            Some((".b16", values)) => (2, values),
            Some((".b32", values)) => (4, values),
            Some((".b64", values)) => (8, values),
            _ => continue,
        };
        for value in values.split(',').map(str::trim) {
            let address = depot_number(value).map(|number| DEPOT_ADDRESS + u64::from(number));
            let value = address.or(value.parse::<i64>().ok().map(|it| it as u64));
            bytes.extend(&value.unwrap_or(0).to_le_bytes()[..len]);
        }
    }
    bytes
}

impl Module {
    /// For each instruction of a function that takes the address of a variable in its depot, the most
    /// bytes that this variable can have.
    pub fn frame_variables(&self, function: &Function) -> BTreeMap<u32, u64> {
        let Some((depot, number)) = function.depot else { return BTreeMap::new() };
        let local = Operand::Local(depot);
        let (mut bases, mut offsets) = (vec![&local], BTreeMap::new());
        for (instruction, index) in function.instructions.iter().zip(0..) {
            match (self.opcode(instruction), &instruction.operands[..]) {
                // The prologue keeps the depot's address in two registers, as a local and a generic one.
                ("mov.u64" | "mov.b64" | "cvta.local.u64", [to, from])
                    if index < 2 && bases.contains(&from) =>
                {
                    bases.push(to);
                }
                ("add.u64", [_, base, Operand::Integer(offset)]) if bases.contains(&base) => {
                    offsets.insert(index, *offset);
                }
                _ => {}
            }
        }
        let end = function.locals[depot as usize].size as u64;
        let starts: BTreeSet<_> = offsets.values().copied().chain([end]).collect();
        let size = |(index, offset): (u32, u64)| {
            let room =
                starts.range(offset.checked_add(1)?..).next().filter(|next| **next <= end)?
                    - offset;
            let known = self
                .debug_information
                .sizes(&self.text)
                .get(&(DEPOT_ADDRESS + u64::from(number), offset));
            Some((index, known.map_or(room, |size| room.min(*size as u64))))
        };
        offsets.into_iter().filter_map(size).collect()
    }
}
