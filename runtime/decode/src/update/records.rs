//! clang's records of a non-contiguous section, and the sections that they can stand for.
//!
//! There is one record for each dimension, outermost first, and then one for the element. For
//! `a[1:3:2][2:4:3]` of `double a[10][20]` they are:
//!
//! | clang    | Records                                  | The start is      |
//! |----------|------------------------------------------|-------------------|
//! | 19 to 22 | `{1, 3, 320} {2, 4, 24} {0, 1, 8}`       | an index          |
//! | 23       | `{160, 3, 320} {16, 4, 24} {0, 8, 1}`    | a number of bytes |
//!
//! A stride is the product of the step and the *unit*, which is the size of one index. The unit of
//! the innermost dimension is the element's size. An outer unit follows from the step in the
//! clause's text. Without that, every divisor of the stride that holds the inner dimensions is a
//! candidate.

use simrun_core::Section;
use simrun_plugin_api::HostAddr;

use super::clause::Subscript;

/// The most dimensions that a section may have.
const MAX_RANK: usize = 32;

/// The first clang whose records start at a number of bytes.
const FIRST_WITH_BYTES: u32 = 23;

/// The search for units gives up after this many trials.
const MAX_TRIALS: usize = 1 << 17;

/// The record of one dimension.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// Where it starts.
    pub start: usize,
    /// The number of indices.
    pub count: usize,
    /// The bytes from one of them to the next.
    pub stride: usize,
}

/// What the start of a record counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Starts {
    Indices,
    Bytes,
}

pub(super) struct Records {
    pub(super) dimensions: Vec<Dimension>,
    element: Dimension,
}

/// One way to read the dimensions from the innermost up to some dimension.
#[derive(Clone)]
struct Reading {
    /// The unit of that dimension.
    unit: usize,
    /// The bytes from the start of that dimension to the section's first byte, and past its last.
    offset: usize,
    reach: usize,
    /// The count and stride of every dimension.
    grid: Vec<(usize, usize)>,
}

impl Records {
    /// The records at `first`, or none if the memory there holds no such thing.
    ///
    /// The item's size is meant to be their number. But when the innermost length is not a
    /// constant, clang 19 to 22 leave the byte count of that dimension there. So the records are
    /// walked for as long as each fits inside the one before, and the last that can be the
    /// element's ends them.
    ///
    /// # Safety
    /// `first` must point into the stack of the construct's caller. What follows the records there
    /// may be looked at, and is rejected.
    pub(super) unsafe fn read(
        first: *const Dimension,
        size: usize,
        subscripts: &[Subscript],
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        let record = |index| unsafe { first.add(index).read_unaligned() };
        if let (Dimension { stride: 0, .. }, Some(subscript)) = (record(0), subscripts.last()) {
            return Self::of_variable_length_rows([record(0), record(1)], size, *subscript);
        }
        let max_rank = if subscripts.is_empty() { MAX_RANK } else { subscripts.len() };
        let mut rank = None;
        for index in 1..=max_rank.min(MAX_RANK) {
            let (outer, inner) = (record(index - 1), record(index));
            let last_offset = inner.count.saturating_sub(1).checked_mul(inner.stride);
            if inner.stride == 0 || last_offset.is_none_or(|offset| offset >= outer.stride) {
                break;
            }
            let is_element =
                (inner.start, inner.count) == (0, 1) && outer.stride.is_multiple_of(inner.stride);
            // clang 23 records the element as a run of bytes, and always gives the number.
            let is_bytes =
                (inner.start, inner.stride) == (0, 1) && outer.stride.is_multiple_of(inner.count);
            if (is_element || is_bytes) && size == index + 1
                || is_element && Some(size) == outer.count.checked_mul(inner.stride)
            {
                rank = Some(index);
            }
        }
        rank.map(|rank| Self { dimensions: (0..rank).map(record).collect(), element: record(rank) })
    }

    /// For whole rows of a variable-length array, as in `v[0:n:2]`, clang 22 records strides of 0.
    /// The item's size is then that of all the selected rows.
    fn of_variable_length_rows(
        [rows, element]: [Dimension; 2],
        size: usize,
        subscript: Subscript,
    ) -> Option<Self> {
        let is_element = element == Dimension { start: 0, count: 1, stride: 0 };
        // Without a step, the last subscript is not the one that these records are for.
        let step = subscript.step().filter(|step| is_element && *step > 1)?;
        let width = size.checked_div(rows.count).unwrap_or(1);
        let dimensions = vec![Dimension { stride: width.checked_mul(step)?, ..rows }];
        Some(Self { dimensions, element: Dimension { stride: width, ..element } })
    }

    fn width(&self) -> usize {
        self.element.count * self.element.stride
    }

    /// Every section that the records can stand for, or none if there are too many to list.
    ///
    /// `first_byte` is given where it is known from elsewhere. `subscripts` has one for each
    /// dimension, or none at all. `compilers` gives the program's versions of clang.
    pub(super) fn sections(
        &self,
        base: HostAddr,
        first_byte: Option<HostAddr>,
        subscripts: &[Subscript],
        compilers: impl Fn() -> Vec<u32>,
    ) -> Option<Vec<Section>> {
        let mut sections = Vec::new();
        for &starts in self.forms(subscripts, compilers) {
            for reading in self.readings(starts, first_byte.is_some(), subscripts)? {
                let begin = first_byte.or(base.0.checked_add(reading.offset).map(HostAddr));
                sections.extend(begin.and_then(|at| Section::new(at, self.width(), &reading.grid)));
            }
        }
        sections.sort_unstable();
        sections.dedup();
        Some(sections)
    }

    /// What the starts may count. The element's record tells, except for an array of single bytes.
    fn forms(
        &self,
        subscripts: &[Subscript],
        compilers: impl Fn() -> Vec<u32>,
    ) -> &'static [Starts] {
        if self.element.count > 1 {
            return &[Starts::Bytes];
        }
        // In the innermost dimension an index is an offset. Elsewhere, an offset spans whole rows.
        let mut shifted = self.dimensions.windows(2).filter(|pair| pair[0].start > 0).peekable();
        let could_be_bytes =
            shifted.peek().is_some() && shifted.all(|pair| pair[0].start >= pair[1].count);
        if self.element.stride > 1 || !could_be_bytes {
            return &[Starts::Indices];
        }
        let written = (self.dimensions.iter().zip(subscripts).rev().skip(1))
            .filter_map(|(dimension, subscript)| Some((dimension.start, subscript.start()?)))
            .rfind(|(recorded, _)| *recorded > 0);
        if let Some((recorded, written)) = written {
            return if recorded == written { &[Starts::Indices] } else { &[Starts::Bytes] };
        }
        let versions = compilers();
        let has = |is_new| versions.iter().any(|it| (*it >= FIRST_WITH_BYTES) == is_new);
        match (has(false), has(true)) {
            (true, false) => &[Starts::Indices],
            (false, true) => &[Starts::Bytes],
            _ => &[Starts::Indices, Starts::Bytes],
        }
    }

    /// Works outwards from the innermost dimension, and tries each unit that fits.
    fn readings(
        &self,
        starts: Starts,
        is_placed: bool,
        subscripts: &[Subscript],
    ) -> Option<Vec<Reading>> {
        let (width, rank) = (self.width(), self.dimensions.len());
        let omits_length =
            |index| subscripts.get(index).is_some_and(|it: &Subscript| it.may_omit_length());
        let is_empty =
            (0..rank).any(|index| self.dimensions[index].count == 0 && !omits_length(index));
        let needs_unit = |index: &usize| {
            starts == Starts::Indices && !is_placed && self.dimensions[*index].start > 0
                || omits_length(index + 1)
        };
        // Further out, the unit changes nothing about the section.
        let outermost = (0..rank).find(needs_unit).filter(|_| !is_empty).unwrap_or(rank);

        let grid = self.dimensions.iter().map(|it| (it.count, it.stride)).collect();
        let mut readings = vec![Reading { unit: width, offset: 0, reach: width, grid }];
        let mut trials = MAX_TRIALS;
        for (index, dimension) in self.dimensions.iter().enumerate().rev() {
            let step = subscripts.get(index).and_then(|subscript| subscript.step());
            let mut outer = Vec::new();
            for inner in readings {
                let units = match step {
                    _ if index + 1 == rank => vec![width],
                    Some(step) => vec![dimension.stride / step],
                    None if index >= outermost => units(dimension.stride, &inner, &mut trials)?,
                    None if index + 1 == outermost && !inner.fits(dimension.stride) => continue,
                    None => vec![dimension.stride],
                };
                for unit in units {
                    let mut reading = inner.clone();
                    if omits_length(index + 1) && !is_empty {
                        let inside = (self.dimensions[index + 1], subscripts[index + 1]);
                        let Some(count) = inner.count_to_end(inside, starts, unit) else {
                            continue;
                        };
                        reading.grid[index + 1].0 = count;
                    }
                    outer.extend(reading.within(*dimension, starts, unit));
                }
            }
            readings = outer;
        }
        Some(readings)
    }
}

impl Starts {
    fn offset(self, dimension: Dimension, unit: usize) -> Option<usize> {
        dimension.start.checked_mul(if self == Self::Bytes { 1 } else { unit })
    }
}

impl Reading {
    /// Whether a row of this size is made of whole units, and holds this part of the section.
    fn fits(&self, row: usize) -> bool {
        row >= self.reach && row.is_multiple_of(self.unit)
    }

    /// The same reading, continued into the next dimension out.
    fn within(self, dimension: Dimension, starts: Starts, unit: usize) -> Option<Self> {
        let start = starts.offset(dimension, unit)?;
        let span = dimension.count.saturating_sub(1).checked_mul(dimension.stride)?;
        let reach = start.checked_add(span)?.checked_add(self.reach)?;
        Some(Self { unit: unit.max(1), offset: self.offset + start, reach, grid: self.grid })
    }

    /// The count of a dimension without a length, as in `[2::3]`, in a row of `row` bytes. OpenMP
    /// rounds it up, and clang rounds it down. Returns `None` if neither gives the recorded count.
    fn count_to_end(
        &self,
        (dimension, subscript): (Dimension, Subscript),
        starts: Starts,
        row: usize,
    ) -> Option<usize> {
        if subscript == Subscript::Either && dimension.stride == self.unit {
            // It is an index, or has a step of 1. The count is right in both cases.
            return Some(dimension.count);
        }
        let rest = row.checked_sub(starts.offset(dimension, self.unit)?)?;
        let count = rest.div_ceil(dimension.stride);
        (rest / dimension.stride..=count).contains(&dimension.count).then_some(count)
    }
}

/// The divisors of `stride` that fit `inner`, or none if finding them takes more than `trials`.
fn units(stride: usize, inner: &Reading, trials: &mut usize) -> Option<Vec<usize>> {
    let whole = stride / inner.unit;
    let small = 1..=whole.isqrt().min(stride / inner.reach);
    *trials = trials.checked_sub(*small.end() + 1)?;
    let steps = small.filter(|step| whole.is_multiple_of(*step)).flat_map(|it| [it, whole / it]);
    let mut units: Vec<_> = steps.map(|step| whole / step * inner.unit).collect();
    units.retain(|unit| stride.is_multiple_of(*unit) && inner.fits(*unit));
    units.dedup();
    Some(units)
}
