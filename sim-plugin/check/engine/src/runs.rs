//! Records a thread's accesses for race detection, compressed into runs.

use std::ops::Range;

use crate::platform::Access;

/// The accesses of one instruction at evenly spaced addresses.
///
/// Its fields are plain numbers, since another process may have written them. Zeros are an empty run.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Run {
    pub start: usize,
    /// The length of each access.
    pub len: usize,
    pub stride: usize,
    pub count: usize,
    /// The address that the instruction's hook returns to, or zero for a copy.
    pub caller: usize,
    pub writes: usize,
}

impl Run {
    /// A run of one access.
    #[inline]
    pub fn whole(bytes: Range<usize>, is_write: bool) -> Self {
        let (start, len) = (bytes.start, bytes.len());
        Self { start, len, stride: len, count: 1, caller: 0, writes: is_write.into() }
    }

    #[inline]
    pub fn is_write(&self) -> bool {
        self.writes != 0
    }

    pub fn end(&self) -> usize {
        self.start + self.count.saturating_sub(1) * self.stride + self.len
    }

    /// Adds an access of the same length if it continues the run at either end. Returns whether the
    /// run now holds that access.
    #[inline]
    pub fn extend(&mut self, address: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        if self.count == 1 && offset != 0 {
            self.stride = address.abs_diff(self.start);
        }
        if offset == self.count * self.stride {
            self.count += 1;
        } else if offset.wrapping_neg() == self.stride {
            (self.start, self.count) = (address, self.count + 1);
        } else {
            return offset == 0
                || offset < self.count * self.stride && offset.is_multiple_of(self.stride);
        }
        true
    }

    /// Removes and returns the accesses that start in its first `room` bytes.
    pub fn split_off_first(&mut self, room: usize) -> Self {
        let first = Self { count: room.div_ceil(self.stride.max(1)).clamp(1, self.count), ..*self };
        self.count -= first.count;
        self.start = self.start.wrapping_add(first.count * self.stride);
        first
    }

    /// The first of its bytes in a range.
    pub fn first_in(&self, bytes: Range<usize>) -> Option<usize> {
        let passed = (bytes.start + 1).saturating_sub(self.start + self.len);
        let index = passed.div_ceil(self.stride.max(1));
        let first = (self.start + index * self.stride).max(bytes.start);
        (index < self.count && first < bytes.end).then_some(first)
    }

    /// A byte that both runs access.
    pub fn common_byte(&self, other: &Self) -> Option<usize> {
        let (sparse, dense) =
            if self.stride >= other.stride { (self, other) } else { (other, self) };
        let first = (dense.start + 1)
            .saturating_sub(sparse.start + sparse.len)
            .div_ceil(sparse.stride.max(1));
        let starts = (first..sparse.count).map(|index| sparse.start + index * sparse.stride);
        // With equal strides the pattern repeats, so the first few accesses decide.
        let tried = if sparse.stride == dense.stride { 3 } else { usize::MAX };
        (starts.take(tried).take_while(|start| *start < dense.end()))
            .find_map(|start| dense.first_in(start..start + sparse.len))
    }
}

const OPEN: usize = 127;
/// Runs beyond this many are dropped, because scattered accesses would fill any memory.
const CLOSED: usize = 16 << 10;

/// One thread's runs. It holds no pointer, so processes can share it. Zeros are an empty recorder.
#[repr(C)]
pub struct Recorder {
    is_used: usize,
    closed_len: usize,
    /// The run that each instruction is extending, by a hash of the instruction's address.
    open: [Run; OPEN],
    closed: [Run; CLOSED],
}

impl Recorder {
    pub fn boxed() -> Box<Self> {
        // SAFETY: zeros are a recorder.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[inline]
    pub fn add(&mut self, access: Access) {
        let Access { address, len, is_write, caller, .. } = access;
        let run = &mut self.open[caller % OPEN];
        let is_alike = run.caller == caller && run.len == len && run.is_write() == is_write;
        if is_alike && run.extend(address) {
            return;
        }
        let old = std::mem::replace(run, Run { caller, ..Run::whole(access.bytes(), is_write) });
        if let Some(slot) = self.closed.get_mut(self.closed_len).filter(|_| old.count > 0) {
            *slot = old;
            self.closed_len += 1;
        }
        self.is_used = 1;
    }

    /// Whether any run may access a range.
    pub fn may_reach(&self, bytes: &Range<usize>) -> bool {
        let reaches = |run: &Run| run.count > 0 && run.start < bytes.end && bytes.start < run.end();
        self.is_used != 0 && (self.closed_len > 0 || self.open.iter().any(reaches))
    }

    /// Moves all runs out.
    pub fn drain(&mut self, runs: &mut Vec<Run>) {
        if std::mem::take(&mut self.is_used) != 0 {
            runs.extend(self.closed.iter().take(std::mem::take(&mut self.closed_len)));
            runs.extend(self.open.iter_mut().filter(|run| run.count > 0).map(std::mem::take));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(run: &Run) -> Vec<usize> {
        let starts = (0..run.count).map(|index| run.start + index * run.stride);
        starts.flat_map(|start| start..start + run.len).collect()
    }

    #[test]
    fn runs_overlap_exactly_where_they_share_a_byte() {
        let shapes = [(1, 1), (2, 2), (2, 4), (2, 6), (4, 8), (1, 8), (4, 2)];
        let runs: Vec<_> = (0..20)
            .flat_map(|start| {
                shapes.map(|(len, stride)| Run { start, len, stride, ..Run::default() })
            })
            .flat_map(|run| [1, 2, 7].map(|count| Run { count, ..run }))
            .collect();
        for (a, b) in runs.iter().flat_map(|a| runs.iter().map(move |b| (a, b))) {
            let shared: Vec<_> = bytes(a).into_iter().filter(|it| bytes(b).contains(it)).collect();
            assert!(
                a.common_byte(b).map_or(shared.is_empty(), |it| shared.contains(&it)),
                "{a:?} {b:?}"
            );
        }
    }

    #[test]
    fn a_run_grows_both_ways_and_refuses_what_is_off_its_grid() {
        let mut run = Run::whole(40..44, false);
        assert!([32, 48, 56, 40, 24].into_iter().all(|address| run.extend(address)));
        assert!(!run.extend(44) && !run.extend(72));
        assert_eq!((run.start, run.stride, run.count), (24, 8, 5));
    }
}
