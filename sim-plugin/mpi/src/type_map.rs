//! The bytes that a datatype stands for, worked out from the calls that built it.

use std::ffi::c_int;
use std::ops::Range;

use crate::abi::{Mpi, MpiHandle, ask};

/// Some bytes, by their offsets from a buffer's address, in the order in which a message holds them.
#[derive(Clone)]
pub enum TypeMap {
    /// So many bytes from offset zero.
    Bytes(usize),
    Repeat {
        count: usize,
        stride: isize,
        each: Box<TypeMap>,
    },
    /// Each part lies at an offset of its own.
    List(Vec<(isize, TypeMap)>),
}

impl TypeMap {
    pub fn repeated(self, count: usize, stride: isize) -> Self {
        match self {
            Self::Bytes(len) if len as isize == stride => Self::Bytes(len.saturating_mul(count)),
            each if count == 1 => each,
            each => Self::Repeat { count, stride, each: Box::new(each) },
        }
    }

    /// The addresses of the first `limit` bytes, with neighbouring ones joined.
    pub fn pieces(&self, base: usize, mut limit: usize) -> Vec<Range<usize>> {
        let mut pieces = Vec::new();
        self.add_pieces(base, &mut limit, &mut pieces);
        pieces
    }

    fn add_pieces(&self, base: usize, left: &mut usize, pieces: &mut Vec<Range<usize>>) {
        match self {
            _ if *left == 0 => {}
            Self::Bytes(0) => {}
            Self::Bytes(len) => {
                let end = base.saturating_add((*len).min(*left));
                *left -= end - base;
                match pieces.last_mut() {
                    Some(last) if last.end == base => last.end = end,
                    _ => pieces.push(base..end),
                }
            }
            Self::Repeat { count, stride, each } => {
                for index in 0..*count as isize {
                    each.add_pieces(
                        base.wrapping_add_signed(index.wrapping_mul(*stride)),
                        left,
                        pieces,
                    );
                }
            }
            Self::List(parts) => {
                for (offset, part) in parts {
                    part.add_pieces(base.wrapping_add_signed(*offset), left, pieces);
                }
            }
        }
    }
}

/// The sizes of a datatype.
#[derive(Clone, Copy)]
pub struct Measures {
    /// The number of bytes that it holds.
    pub size: usize,
    /// The distance from one element of an array to the next.
    pub extent: isize,
    /// The offset of its lowest byte.
    pub lowest: isize,
    /// The distance from there to the end of its highest byte.
    pub true_extent: isize,
}

/// The constructors of datatypes, by the distance of their constants from `MPI_COMBINER_NAMED`. Three
/// have an obsolete twin for Fortran just before them.
mod combiner {
    use std::ffi::c_int;

    pub const NAMED: c_int = 0;
    pub const DUP: c_int = 1;
    pub const CONTIGUOUS: c_int = 2;
    pub const VECTOR: c_int = 3;
    pub const HVECTOR_INTEGER: c_int = 4;
    pub const HVECTOR: c_int = 5;
    pub const INDEXED: c_int = 6;
    pub const HINDEXED_INTEGER: c_int = 7;
    pub const HINDEXED: c_int = 8;
    pub const INDEXED_BLOCK: c_int = 9;
    pub const STRUCT_INTEGER: c_int = 10;
    pub const STRUCT: c_int = 11;
    pub const SUBARRAY: c_int = 12;
    pub const DARRAY: c_int = 13;
    pub const F90_REAL: c_int = 14;
    pub const F90_INTEGER: c_int = 16;
    pub const RESIZED: c_int = 17;
    pub const HINDEXED_BLOCK: c_int = 18;
}

/// A datatype's constructor, and how many arguments of each kind that had.
#[derive(Default)]
struct Envelope {
    combiner: c_int,
    integers: usize,
    addresses: usize,
    /// Only MPI 4 has these, and a library without them gives `None`.
    large_counts: Option<usize>,
    datatypes: usize,
}

impl Envelope {
    fn is_predefined(&self) -> bool {
        matches!(self.combiner, combiner::NAMED | combiner::F90_REAL..=combiner::F90_INTEGER)
    }
}

impl Mpi {
    pub fn measures(&self, datatype: MpiHandle) -> Option<Measures> {
        let [mut size, mut bound, mut extent, mut lowest, mut true_extent] = [0isize; 5];
        // SAFETY: these are the standard's prototypes.
        unsafe {
            ask!(self, "Type_size_x", datatype, &raw mut size)?;
            ask!(self, "Type_get_extent_x", datatype, &raw mut bound, &raw mut extent)?;
            ask!(self, "Type_get_true_extent_x", datatype, &raw mut lowest, &raw mut true_extent)?;
        }
        Some(Measures { size: size.try_into().ok()?, extent, lowest, true_extent })
    }

    pub fn is_predefined(&self, datatype: MpiHandle) -> bool {
        self.envelope(datatype).is_some_and(|it| it.is_predefined())
    }

    pub fn type_map(&self, datatype: MpiHandle) -> Option<TypeMap> {
        let envelope = self.envelope(datatype)?;
        if envelope.is_predefined() {
            let Measures { size, true_extent, .. } = self.measures(datatype)?;
            // Only a pair such as `MPI_SHORT_INT` has a gap, which lies before its `int`.
            let int = size_of::<c_int>();
            return Some(match true_extent as usize > size {
                false => TypeMap::Bytes(size),
                true => TypeMap::List(vec![
                    (0, TypeMap::Bytes(size.saturating_sub(int))),
                    (true_extent - int as isize, TypeMap::Bytes(int)),
                ]),
            });
        }
        let (numbers, datatypes) = self.contents(datatype, &envelope)?;
        let element = |it: &MpiHandle| Some((self.type_map(*it)?, self.measures(*it)?.extent));
        let elements: Option<Vec<_>> = datatypes.iter().map(element).collect();
        for mut datatype in datatypes.into_iter().filter(|it| !self.is_predefined(*it)) {
            // SAFETY: MPI has given this handle to its caller to free.
            unsafe { ask!(self, "Type_free", &raw mut datatype) };
        }
        self.construct(envelope.combiner, &numbers, &elements?)
    }

    fn envelope(&self, datatype: MpiHandle) -> Option<Envelope> {
        // A function that stores an `int` leaves the upper half of one of these at zero.
        let (mut it, mut large_counts) = (Envelope::default(), 0usize);
        let (integers, addresses) = (&raw mut it.integers, &raw mut it.addresses);
        let (large, datatypes, combiner) =
            (&raw mut large_counts, &raw mut it.datatypes, &raw mut it.combiner);
        // SAFETY: these are the standard's prototypes.
        unsafe {
            match ask!(
                self,
                "Type_get_envelope_c",
                datatype,
                integers,
                addresses,
                large,
                datatypes,
                combiner
            ) {
                Some(()) => it.large_counts = Some(large_counts),
                None => ask!(
                    self,
                    "Type_get_envelope",
                    datatype,
                    integers,
                    addresses,
                    datatypes,
                    combiner
                )?,
            }
        }
        it.combiner -= self.abi.first_combiner;
        Some(it)
    }

    /// The numbers that a datatype's constructor was given, in their order, and its datatypes.
    fn contents(
        &self,
        datatype: MpiHandle,
        envelope: &Envelope,
    ) -> Option<(Vec<isize>, Vec<MpiHandle>)> {
        let Envelope { combiner, integers, addresses, large_counts, datatypes } = *envelope;
        let mut ints = vec![0 as c_int; integers];
        let [mut offsets, mut counts, mut handles] =
            [addresses, large_counts.unwrap_or(0), datatypes].map(|len| vec![0isize; len]);
        let (ints_at, offsets_at) = (ints.as_mut_ptr(), offsets.as_mut_ptr());
        let (counts_at, handles_at) = (counts.as_mut_ptr(), handles.as_mut_ptr());
        // SAFETY: these are the standard's prototypes, and each array has the room that MPI asked for.
        let handles = unsafe {
            match large_counts {
                Some(large) => ask!(
                    self,
                    "Type_get_contents_c",
                    datatype,
                    integers,
                    addresses,
                    large,
                    datatypes,
                    ints_at,
                    offsets_at,
                    counts_at,
                    handles_at
                ),
                None => ask!(
                    self,
                    "Type_get_contents",
                    datatype,
                    integers,
                    addresses,
                    datatypes,
                    ints_at,
                    offsets_at,
                    handles_at
                ),
            }?;
            (0..datatypes).map(|index| self.handle_at(handles_at as usize, index)).collect()
        };
        let mut numbers: Vec<_> = ints.into_iter().map(|it| it as isize).chain(offsets).collect();
        let first_count = match combiner {
            combiner::SUBARRAY => 1,
            combiner::DARRAY => 3,
            _ => 0,
        };
        numbers.splice(first_count..first_count, counts);
        Some((numbers, handles))
    }

    /// What a constructor makes of its numbers, and of the maps and the extents of its datatypes.
    fn construct(
        &self,
        combiner: c_int,
        numbers: &[isize],
        elements: &[(TypeMap, isize)],
    ) -> Option<TypeMap> {
        use combiner::*;
        let Some((element, extent)) = elements.first() else { return Some(TypeMap::Bytes(0)) };
        let block = |index: usize, len: isize| {
            let (element, extent) = elements.get(index).unwrap_or(&elements[0]);
            element.clone().repeated(len as usize, *extent)
        };
        let count = numbers.first().map_or(0, |count| *count as usize);
        let unit = if matches!(combiner, VECTOR | INDEXED | INDEXED_BLOCK) { *extent } else { 1 };
        let list = |part: &dyn Fn(usize) -> (isize, TypeMap)| {
            TypeMap::List((0..count).map(part).collect())
        };
        Some(match combiner {
            DUP | RESIZED => element.clone(),
            CONTIGUOUS => block(0, numbers[0]),
            VECTOR | HVECTOR | HVECTOR_INTEGER => {
                block(0, numbers[1]).repeated(count, numbers[2] * unit)
            }
            INDEXED | HINDEXED | HINDEXED_INTEGER | STRUCT | STRUCT_INTEGER => {
                list(&|at| (numbers[1 + count + at] * unit, block(at, numbers[1 + at])))
            }
            INDEXED_BLOCK | HINDEXED_BLOCK => {
                list(&|at| (numbers[2 + at] * unit, block(0, numbers[1])))
            }
            SUBARRAY => {
                let dimension = |at: usize| {
                    let [size, len, start] = [0, 1, 2].map(|array| numbers[1 + array * count + at]);
                    (size, vec![(start, len)])
                };
                self.array((element, *extent), (0..count).map(dimension).collect(), numbers)
            }
            DARRAY => self.array((element, *extent), self.distribute(numbers), numbers),
            _ => return None,
        })
    }

    /// The dimensions of a distributed array, from the numbers of its constructor.
    fn distribute(&self, numbers: &[isize]) -> Vec<Dimension> {
        let (mut processes_after, rank, count) = (numbers[0], numbers[1], numbers[2] as usize);
        let dimension = |at: usize| {
            let [size, distribution, argument, processes] =
                [0, 1, 2, 3].map(|array| numbers[3 + array * count + at]);
            // The grid of processes is in C's order, whatever the array's is.
            processes_after /= processes;
            let coordinate = rank / processes_after % processes;
            // Both libraries give `MPI_DISTRIBUTE_DFLT_DARG` a negative value.
            let len = match distribution - self.abi.distribute_block as isize {
                0 | 1 if argument > 0 => argument,
                0 => (size + processes - 1) / processes,
                1 => 1,
                _ => return (size, vec![(0, size)]),
            };
            let starts = (coordinate * len..size).step_by((len * processes).max(1) as usize);
            (size, starts.map(|start| (start, len.min(size - start))).collect())
        };
        (0..count).map(dimension).collect()
    }

    /// Parts of an array of elements. The last of its constructor's `numbers` is its order.
    fn array(
        &self,
        (element, extent): (&TypeMap, isize),
        mut dimensions: Vec<Dimension>,
        numbers: &[isize],
    ) -> TypeMap {
        if numbers.last() == Some(&(self.abi.order_c as isize)) {
            dimensions.reverse();
        }
        let nest = |(inner, stride): (TypeMap, isize), (size, blocks): Dimension| {
            let block = |(start, len): (isize, isize)| {
                (start * stride, inner.clone().repeated(len as usize, stride))
            };
            (TypeMap::List(blocks.into_iter().map(block).collect()), stride * size)
        };
        dimensions.into_iter().fold((element.clone(), extent), nest).0
    }
}

/// The size of one dimension of an array, and the start and the length of each block that is taken of it.
type Dimension = (isize, Vec<(isize, isize)>);
