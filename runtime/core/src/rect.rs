//! The geometry of `omp_target_memcpy_rect`.

use simrun_plugin_api::Rows;

use crate::{Error, Result};

/// One array of a rectangular copy, in elements, outermost dimension first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RectSide<'a> {
    /// Where the block starts.
    pub offsets: &'a [usize],
    /// The size of the whole array.
    pub dimensions: &'a [usize],
}

/// A block of one array, to be copied into another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rect {
    /// The source's and the destination's offset of the first byte.
    origin: (usize, usize),
    rows: Rows,
    /// For each further dimension, its count and the two strides.
    outer: Vec<(usize, usize, usize)>,
}

impl RectSide<'_> {
    /// The offset of the block and each dimension's stride, in bytes.
    fn layout(&self, role: &str, element: usize, volume: &[usize]) -> Result<(usize, Vec<usize>)> {
        let too_large = || Error::invalid(format!("the {role} array is larger than memory"));
        let (mut origin, mut stride, mut strides) = (0, element, vec![0; volume.len()]);
        for index in (0..volume.len()).rev() {
            let (offset, count, size) =
                (self.offsets[index], volume[index], self.dimensions[index]);
            if offset.checked_add(count).is_none_or(|end| end > size) {
                return Err(Error::invalid(format!(
                    "{count} elements from offset {offset} do not fit in dimension {index} of the {role} array, which has {size}"
                )));
            }
            strides[index] = stride;
            stride = stride.checked_mul(size).ok_or_else(too_large)?;
            origin += offset * strides[index];
        }
        Ok((origin, strides))
    }
}

impl Rect {
    /// A plain run of bytes between two offsets.
    pub fn contiguous(len: usize, from_offset: usize, to_offset: usize) -> Self {
        Self { origin: (from_offset, to_offset), rows: Rows::one(len), outer: Vec::new() }
    }

    /// A block of `volume` elements. Both sides have as many dimensions as `volume`.
    pub fn new(
        element: usize,
        volume: &[usize],
        from: &RectSide<'_>,
        to: &RectSide<'_>,
    ) -> Result<Self> {
        if element == 0 || volume.contains(&0) {
            return Ok(Self::contiguous(0, 0, 0));
        }
        let (from_origin, from_strides) = from.layout("source", element, volume)?;
        let (to_origin, to_strides) = to.layout("destination", element, volume)?;
        let mut outer: Vec<_> = (0..volume.len())
            .map(|index| (volume[index], from_strides[index], to_strides[index]))
            .filter(|(count, ..)| *count > 1)
            .collect();
        let mut width = element;
        while let Some((count, ..)) = outer.pop_if(|(_, from, to)| *from == width && *to == width) {
            width *= count;
        }
        let (count, from_pitch, to_pitch) = outer.pop().unwrap_or((1, width, width));
        Ok(Self {
            origin: (from_origin, to_origin),
            rows: Rows { width, count, from_pitch, to_pitch },
            outer,
        })
    }

    /// Whether there is nothing to copy.
    pub fn is_empty(&self) -> bool {
        self.rows.width == 0
    }

    pub(crate) fn rows(&self) -> Rows {
        self.rows
    }

    /// The source's and the destination's offset of each plane of rows.
    pub(crate) fn planes(&self) -> impl Iterator<Item = (usize, usize)> {
        let total = self.outer.iter().map(|(count, ..)| count).product();
        (0..total).map(|mut rest: usize| {
            self.outer.iter().rev().fold(
                self.origin,
                |(from, to), (count, from_stride, to_stride)| {
                    let index = rest % count;
                    rest /= count;
                    (from + index * from_stride, to + index * to_stride)
                },
            )
        })
    }

    /// The two offsets of each row.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let Rows { count, from_pitch, to_pitch, .. } = self.rows;
        self.planes().flat_map(move |(from, to)| {
            (0..count).map(move |row| (from + row * from_pitch, to + row * to_pitch))
        })
    }
}
