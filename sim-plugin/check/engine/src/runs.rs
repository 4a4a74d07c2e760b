//! Records a thread's accesses for race detection, compressed into runs.

use std::ops::Range;

use crate::platform::{Access, slot_of};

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
    #[inline(always)]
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

/// How many instructions can be extending a run at once.
const OPEN: usize = 1024;
/// Beyond this many runs, an instruction's new run replaces its last, because scattered accesses would
/// fill any memory.
const KEPT: usize = 16 << 10;

/// One thread's runs. It holds no pointer, so processes can share it. Zeros are an empty recorder.
#[repr(C)]
pub struct Recorder {
    len: usize,
    /// How many slots are taken.
    open: usize,
    /// A hash table with the position, from 1, of the run that each instruction is extending. Instructions
    /// never share a slot, or each of their accesses would count as scattered.
    slots: [u16; 2 * OPEN],
    runs: [Run; KEPT + OPEN],
}

impl Recorder {
    pub fn boxed() -> Box<Self> {
        // SAFETY: zeros are a recorder.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[inline(always)]
    pub fn add(&mut self, access: Access) {
        let Access { address, len, is_write, caller, .. } = access;
        // A copy has one caller for its read and its write.
        let mut slot = slot_of(caller + usize::from(is_write), self.slots.len());
        while let Some(run) = self.open_run(slot) {
            if run.caller != caller || run.is_write() != is_write {
                slot = (slot + 1) % self.slots.len();
            } else if run.len == len && run.extend(address) {
                return;
            } else {
                break;
            }
        }
        self.start_run(slot, access);
    }

    /// The run that a slot names, unless the slot is free.
    #[inline(always)]
    fn open_run(&mut self, slot: usize) -> Option<&mut Run> {
        self.runs.get_mut(usize::from(self.slots[slot]).wrapping_sub(1))
    }

    #[inline(never)]
    fn start_run(&mut self, slot: usize, access: Access) {
        let is_new = self.slots[slot] == 0;
        if is_new && self.open == OPEN {
            self.close_all(KEPT);
            return self.add(access);
        }
        if is_new || self.len < KEPT {
            (self.len, self.open) = (self.len + 1, self.open + usize::from(is_new));
            self.slots[slot] = self.len as u16;
        }
        if let Some(run) = self.open_run(slot) {
            *run = Run { caller: access.caller, ..Run::whole(access.bytes(), access.is_write) };
        }
    }

    /// Lets no run grow any more, and keeps at most so many.
    fn close_all(&mut self, most: usize) {
        (self.len, self.open) = (self.len.min(most), 0);
        self.slots.fill(0);
    }

    /// Whether any run may access a range. It does not take long to find out.
    pub fn may_reach(&self, bytes: &Range<usize>) -> bool {
        const MOST_SEARCHED: usize = 128;
        let reaches = |run: &Run| run.start < bytes.end && bytes.start < run.end();
        self.len > MOST_SEARCHED || self.runs[..self.len].iter().any(reaches)
    }

    /// Moves all runs out.
    pub fn drain(&mut self, runs: &mut Vec<Run>) {
        if self.len > 0 {
            runs.extend(self.runs.iter().take(self.len));
            self.close_all(0);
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
    fn each_instruction_of_a_long_loop_keeps_one_run_however_they_are_spaced() {
        for spacing in 1..300 {
            let mut recorder = Recorder::boxed();
            // Earlier loops have filled nearly all slots.
            (0..OPEN - 10)
                .for_each(|it| recorder.add(Access::new(it, 1, false, (1 << 20) + 7 * it)));
            for (round, instruction) in (0..500).flat_map(|it| (0..100).map(move |at| (it, at))) {
                // As in a copy, each caller both reads and writes.
                let (caller, is_write) = (0x5000 + instruction / 2 * spacing, instruction % 2 == 1);
                recorder.add(Access::new((instruction << 20) + round * 8, 8, is_write, caller));
            }
            let mut runs = Vec::new();
            recorder.drain(&mut runs);
            assert_eq!(runs.iter().filter(|it| it.count > 450).count(), 100, "{spacing}");
        }
    }

    #[test]
    fn a_loop_is_recorded_after_any_number_of_scattered_accesses() {
        let (mut recorder, mut runs) = (Recorder::boxed(), Vec::new());
        for index in 0..10 * KEPT {
            recorder.add(Access::new(index * index, 1, false, 1 + index % 7));
        }
        (0..3 * OPEN).for_each(|caller| recorder.add(Access::new(0, 1, false, 100 + caller)));
        (0..50).for_each(|index| recorder.add(Access::new(8 * index, 8, true, 50)));
        recorder.drain(&mut runs);
        assert!(runs.len() > KEPT && runs.iter().any(|it| it.is_write() && it.count == 50));
        assert!(!recorder.may_reach(&(0..usize::MAX)));
    }

    #[test]
    fn a_run_grows_both_ways_and_refuses_what_is_off_its_grid() {
        let mut run = Run::whole(40..44, false);
        assert!([32, 48, 56, 40, 24].into_iter().all(|address| run.extend(address)));
        assert!(!run.extend(44) && !run.extend(72));
        assert_eq!((run.start, run.stride, run.count), (24, 8, 5));
    }
}
