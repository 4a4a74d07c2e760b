//! The types of variables, from DWARF. They give a name to a byte of an object, and a size to a local.

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, EndianSlice, LittleEndian, UnitOffset,
};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;
type Unit<'a> = gimli::Unit<Bytes<'a>>;

/// The most references that are followed from one entry, since damaged ones may form a circle.
const MAX_DEPTH: u8 = 128;

/// The debug information of one executable or library.
pub struct Types<'a> {
    dwarf: Dwarf<'a>,
    units: Vec<Unit<'a>>,
}

/// An entry of the debug information, which is a type unless it is said to be something else.
#[derive(Clone, Copy)]
pub struct Type<'a> {
    dwarf: &'a Dwarf<'a>,
    unit: &'a Unit<'a>,
    offset: UnitOffset,
    depth: u8,
}

/// One step from an object to a part of it.
pub enum Step<'a> {
    /// A member of this struct, with its name.
    Member(Type<'a>, String),
    /// An element of an array.
    Element,
}

impl<'a> Types<'a> {
    /// Reads the headers of its units.
    pub fn new(dwarf: Dwarf<'a>) -> Self {
        let mut headers = dwarf.units();
        let units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok()).collect();
        Self { dwarf, units }
    }

    /// The type of the variable with a name that is in scope at an instruction, or else declared on a line.
    pub fn of_variable(
        &self,
        name: &str,
        instruction: Option<u64>,
        line: Option<u32>,
    ) -> Option<Type<'_>> {
        let mut best = None;
        for unit in &self.units {
            let (mut entries, mut scopes) = (unit.entries(), Vec::new());
            while let Ok(Some(entry)) = entries.next_dfs() {
                // For each entry around this one, whether the instruction lies in it, if it has any code.
                scopes.truncate(entry.depth() as usize);
                let this = Type { dwarf: &self.dwarf, unit, offset: entry.offset(), depth: 0 };
                if matches!(entry.tag(), gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter)
                    && this.name().as_deref() == Some(name)
                {
                    let is_in_scope = scopes.iter().rev().find_map(|it| *it) == Some(true);
                    let is_on_line = line.is_some()
                        && this.number(gimli::DW_AT_decl_line) == line.map(|it| it as usize);
                    let rank = (is_on_line, is_in_scope, scopes.len());
                    if (is_on_line || is_in_scope) && best.is_none_or(|(best, _)| rank > best) {
                        best = Some((rank, this));
                    }
                }
                scopes.push(this.holds(entry, instruction));
            }
        }
        best?.1.inner()
    }

    /// The arrays and structs that lie at a fixed distance from an address: that address, the distance
    /// and the size of each.
    pub fn aggregates(&self) -> Vec<(u64, u64, usize)> {
        let mut found = Vec::new();
        for unit in &self.units {
            let mut entries = unit.entries();
            while let Ok(Some(entry)) = entries.next_dfs() {
                let this = Type { dwarf: &self.dwarf, unit, offset: entry.offset(), depth: 0 };
                let location =
                    entry.attr_value(gimli::DW_AT_location).and_then(|it| it.exprloc_value());
                found.extend(location.and_then(|location| {
                    let (address, offset) = fixed_place(location.operations(unit.encoding()))?;
                    Some((address, offset, this.aggregate_size()?))
                }));
            }
        }
        found
    }
}

/// The address and the offset of a location that consists of no more than those.
fn fixed_place(mut operations: gimli::OperationIter<Bytes<'_>>) -> Option<(u64, u64)> {
    use gimli::Operation::{Address, PlusConstant};
    match [(); 3].map(|()| operations.next().ok()) {
        [Some(Some(Address { address })), Some(None), _] => Some((address, 0)),
        [Some(Some(Address { address })), Some(Some(PlusConstant { value })), Some(None)] => {
            Some((address, value))
        }
        _ => None,
    }
}

impl<'a> Type<'a> {
    /// The size of a variable that is an array or a struct itself. A compiler may keep a scalar in a
    /// larger slot.
    fn aggregate_size(&self) -> Option<usize> {
        use gimli::{DW_TAG_array_type, DW_TAG_class_type, DW_TAG_structure_type};
        let of = self.unaliased().filter(|of| !of.is_pointer())?;
        let is_aggregate = [DW_TAG_array_type, DW_TAG_structure_type, DW_TAG_class_type]
            .iter()
            .any(|it| of.is(*it));
        of.size().filter(|size| is_aggregate && *size > 0 && self.is(gimli::DW_TAG_variable))
    }

    fn holds(
        &self,
        entry: &DebuggingInformationEntry<Bytes<'a>>,
        instruction: Option<u64>,
    ) -> Option<bool> {
        use gimli::{
            DW_TAG_compile_unit, DW_TAG_inlined_subroutine, DW_TAG_lexical_block, DW_TAG_subprogram,
        };
        let scopes = [
            DW_TAG_compile_unit,
            DW_TAG_subprogram,
            DW_TAG_inlined_subroutine,
            DW_TAG_lexical_block,
        ];
        let instruction = instruction.filter(|_| scopes.contains(&entry.tag()))?;
        let mut ranges = self.dwarf.die_ranges(self.unit, entry).ok()?;
        Some(
            std::iter::from_fn(|| ranges.next().ok()?)
                .any(|it| (it.begin..it.end).contains(&instruction)),
        )
    }

    /// An attribute of its own, or of the entry that it is an inlined or defined instance of.
    fn attribute(&self, name: DwAt) -> Option<AttributeValue<Bytes<'a>>> {
        let entry = self.unit.entry(self.offset).ok()?;
        entry.attr_value(name).or_else(|| {
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            self.at(origin.or(entry.attr_value(gimli::DW_AT_specification))?)?.attribute(name)
        })
    }

    fn at(&self, reference: AttributeValue<Bytes<'a>>) -> Option<Self> {
        let AttributeValue::UnitRef(offset) = reference else { return None };
        (self.depth < MAX_DEPTH).then_some(Self { offset, depth: self.depth + 1, ..*self })
    }

    fn number(&self, name: DwAt) -> Option<usize> {
        self.attribute(name)?.udata_value()?.try_into().ok()
    }

    fn is(&self, tag: gimli::DwTag) -> bool {
        self.unit.entry(self.offset).is_ok_and(|entry| entry.tag() == tag)
    }

    /// Its name in the source.
    pub fn name(&self) -> Option<String> {
        let name = self.dwarf.attr_string(self.unit, self.attribute(gimli::DW_AT_name)?).ok()?;
        Some(name.to_string_lossy().into())
    }

    /// The type of a variable or a member, or what an array or a pointer has. A reference counts as its
    /// object, and aliases and qualifiers are passed over.
    pub fn inner(&self) -> Option<Self> {
        let inner = self.unaliased()?;
        let is_reference = inner.is(gimli::DW_TAG_reference_type) && !self.is(gimli::DW_TAG_member);
        if is_reference { inner.unaliased() } else { Some(inner) }
    }

    fn unaliased(&self) -> Option<Self> {
        use gimli::{
            DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type,
        };
        let inner = self.at(self.attribute(gimli::DW_AT_type)?)?;
        let aliases =
            [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type];
        if aliases.iter().any(|tag| inner.is(*tag)) { inner.unaliased() } else { Some(inner) }
    }

    /// Whether it starts with an address, as the descriptor of a Fortran array does too.
    pub fn is_pointer(&self) -> bool {
        self.is(gimli::DW_TAG_pointer_type)
            || self.is(gimli::DW_TAG_reference_type)
            || self.attribute(gimli::DW_AT_data_location).is_some()
    }

    /// Whether it is the type of a lambda, whose members are what that has captured.
    pub fn is_closure(&self) -> bool {
        self.is(gimli::DW_TAG_class_type) && self.name().is_none()
    }

    fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        if let Ok(mut tree) = self.unit.entries_tree(Some(self.offset))
            && let Ok(root) = tree.root()
        {
            let mut nodes = root.children();
            while let Ok(Some(node)) = nodes.next() {
                children.push(Self { offset: node.entry().offset(), ..*self });
            }
        }
        children
    }

    /// Its size in bytes. Of a descriptor, only the address counts.
    pub fn size(&self) -> Option<usize> {
        if self.is_pointer() {
            return Some(size_of::<usize>());
        }
        if !self.is(gimli::DW_TAG_array_type) {
            return self.number(gimli::DW_AT_byte_size);
        }
        let counts = self.children().into_iter().map(|range| range.number(gimli::DW_AT_count));
        counts
            .chain([self.inner()?.size()])
            .try_fold(1, |size: usize, factor| size.checked_mul(factor?))
    }

    /// The members and bases of a struct, each with its offset.
    fn parts(&self) -> impl Iterator<Item = (Self, usize)> + use<'a> {
        let parts = self.children().into_iter();
        parts.filter_map(|part| Some((part, part.number(gimli::DW_AT_data_member_location)?)))
    }

    /// The type of a member, which may be a base's.
    pub fn member(&self, name: &str) -> Option<Self> {
        self.parts().find_map(|(part, _)| match part.name() {
            Some(own) => part.inner().filter(|_| own == name),
            None => part.inner()?.member(name),
        })
    }

    /// The steps to the pointer that starts at an offset, if there is one.
    pub fn pointer_at(&self, offset: usize) -> Option<Vec<Step<'a>>> {
        if self.is_pointer() {
            return (offset == 0).then(Vec::new);
        }
        if self.is(gimli::DW_TAG_array_type) {
            let element = self.inner().filter(|_| self.size().is_none_or(|size| offset < size))?;
            let rest = element.pointer_at(offset.checked_rem(element.size()?)?)?;
            return Some(self.children().iter().map(|_| Step::Element).chain(rest).collect());
        }
        self.parts().find_map(|(part, start)| {
            let rest = part.inner()?.pointer_at(offset.checked_sub(start)?)?;
            Some(
                part.name().map(|name| Step::Member(*self, name)).into_iter().chain(rest).collect(),
            )
        })
    }
}
