//! The descriptors by which flang's programs pass arrays: `CFI_cdesc_t`, from the Fortran
//! standard's `ISO_Fortran_binding.h`.

use std::ops::Range;

/// The most dimensions that an array can have.
const MAX_RANK: usize = 15;

/// The start of a descriptor. One [`Dimension`] for each of `rank` follows it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Header {
    data: usize,
    element_len: usize,
    _version: i32,
    rank: u8,
}

/// `CFI_dim_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Dimension {
    /// The first index.
    pub lower: i64,
    /// The number of indices, or -1 for the last dimension of an assumed-size array.
    pub extent: i64,
    /// The bytes from one index to the next.
    pub stride: i64,
}

/// What a descriptor says about its array. A scalar is an array with no dimensions.
#[derive(Clone, Copy)]
pub struct Array {
    /// The address of its first element, or zero if it is not allocated.
    pub data: usize,
    /// The bytes in one element.
    pub element_len: usize,
    rank: usize,
    dimensions: [Dimension; MAX_RANK],
}

impl Array {
    /// The most bytes that [`Self::read`] needs.
    pub const MAX_DESCRIPTOR_LEN: usize = size_of::<Header>() + MAX_RANK * size_of::<Dimension>();

    /// Reads no more than `len` bytes of a descriptor. Gives `None` for a null pointer, or if those
    /// bytes are too few to be a descriptor.
    ///
    /// # Safety
    /// Either `len` bytes or a whole descriptor must be readable there.
    pub unsafe fn read(descriptor: *const u8, len: usize) -> Option<Self> {
        let room = len.checked_sub(size_of::<Header>()).filter(|_| !descriptor.is_null())?;
        // SAFETY: the caller's promise.
        let header = unsafe { descriptor.cast::<Header>().read_unaligned() };
        let rank = usize::from(header.rank).min(MAX_RANK).min(room / size_of::<Dimension>());
        let mut dimensions = [Dimension::default(); MAX_RANK];
        for (index, dimension) in dimensions[..rank].iter_mut().enumerate() {
            let first = descriptor.wrapping_add(size_of::<Header>()).cast::<Dimension>();
            // SAFETY: this dimension lies within both the descriptor and `len`.
            *dimension = unsafe { first.add(index).read_unaligned() };
        }
        Some(Self { data: header.data, element_len: header.element_len, rank, dimensions })
    }

    /// The dimensions, of which the first varies fastest.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.rank]
    }

    /// The number of its elements, which is zero if it is not allocated.
    pub fn count(&self) -> usize {
        let extents = self.dimensions().iter().map(|it| it.extent.max(0) as usize);
        extents.fold(usize::from(self.data != 0), usize::saturating_mul)
    }

    /// The address of an element, by its place in the array's element order.
    pub fn element(&self, mut place: usize) -> usize {
        self.dimensions().iter().fold(self.data, |address, dimension| {
            let extent = dimension.extent.max(1) as usize;
            let index = place % extent;
            place /= extent;
            address.wrapping_add(index.wrapping_mul(dimension.stride as usize))
        })
    }

    /// How many elements in a row lie side by side in memory. It divides [`Self::count`].
    pub fn run_count(&self) -> usize {
        let mut count = 1usize;
        for dimension in self.dimensions().iter().filter(|it| it.extent > 1) {
            if count.checked_mul(self.element_len) != Some(dimension.stride as usize) {
                break;
            }
            count = count.saturating_mul(dimension.extent as usize);
        }
        count
    }

    /// The bytes of each `count` elements in turn, where `count` divides [`Self::run_count`].
    pub fn pieces(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.count()).step_by(count).map(|place| self.element(place));
        starts.map(move |start| start..start.saturating_add(count.saturating_mul(self.element_len)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An array of 8-byte elements at address 1000, from the extent and stride of each dimension.
    fn array(shape: &[[i64; 2]]) -> Array {
        let mut words = vec![1000, 8, (shape.len() as i64) << 32];
        words.extend(shape.iter().flat_map(|[extent, stride]| [1, *extent, *stride]));
        // SAFETY: the words are a whole descriptor.
        unsafe { Array::read(words.as_ptr().cast(), Array::MAX_DESCRIPTOR_LEN) }.unwrap()
    }

    #[test]
    fn an_array_comes_in_the_longest_runs_that_have_no_gaps() {
        let runs =
            |it: Array| it.pieces(it.run_count()).map(|it| (it.start, it.end)).collect::<Vec<_>>();
        assert_eq!(runs(array(&[])), [(1000, 1008)]);
        assert_eq!(runs(array(&[[2, 8], [3, 16]])), [(1000, 1048)]);
        assert_eq!(runs(array(&[[2, 8], [2, 80]])), [(1000, 1016), (1080, 1096)]);
        assert_eq!(runs(array(&[[2, -8]])), [(1000, 1008), (992, 1000)]);
        assert_eq!(runs(array(&[[2, 8], [0, 16]])), []);
    }
}
