//! Strided array sections, as in `target update to(a[1:3:2][2:4:3])`.

use simrun_plugin_api::HostAddr;

use crate::Error;

/// Equal runs of bytes on a regular grid.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Section {
    begin: HostAddr,
    width: usize,
    /// Each dimension's count and stride, outermost first.
    grid: Vec<(usize, usize)>,
}

/// The bytes that a strided item selects, as far as the compiler has recorded them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// These bytes.
    Known(Section),
    /// The record leaves something out. The update stops with `error`, unless the device's
    /// mappings rule out all candidates but one, or show that there is nothing to copy.
    Unclear {
        /// Every section that the record can stand for, or none if they cannot be listed.
        candidates: Vec<Section>,
        /// What is missing, and what to write instead.
        error: Error,
    },
}

impl Section {
    /// Elements of `width` bytes from `begin`, with each dimension's count and stride in bytes,
    /// outermost first. Returns `None` if they would reach past the end of memory.
    pub fn new(begin: HostAddr, width: usize, dimensions: &[(usize, usize)]) -> Option<Self> {
        if width == 0 || dimensions.iter().any(|(count, _)| *count == 0) {
            return Some(Self { begin, width: 0, grid: Vec::new() });
        }
        dimensions.iter().try_fold(begin.0.checked_add(width)?, |end, (count, stride)| {
            end.checked_add((count - 1).checked_mul(*stride)?)
        })?;
        let grid = dimensions.iter().copied().filter(|(count, _)| *count > 1).collect();
        let mut section = Self { begin, width, grid };
        while let Some((count, _)) = section.grid.pop_if(|(_, stride)| *stride == section.width) {
            section.width *= count;
        }
        Some(section)
    }

    /// The first byte of the first run.
    pub fn begin(&self) -> HostAddr {
        self.begin
    }

    /// The byte after the last run.
    pub fn end(&self) -> HostAddr {
        self.begin + self.extent()
    }

    /// The length of each run, which is 0 if the section is empty.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The first byte of each run.
    pub fn runs(&self) -> impl Iterator<Item = HostAddr> {
        points(self.begin, &self.grid)
    }

    /// The bytes from the first run's start to the last one's end.
    pub(crate) fn extent(&self) -> usize {
        self.grid.iter().map(|(count, stride)| (count - 1) * stride).sum::<usize>() + self.width
    }

    /// The count and stride of the runs in one plane.
    pub(crate) fn innermost(&self) -> (usize, usize) {
        self.grid.last().copied().unwrap_or((1, self.width))
    }

    /// The first byte of each plane.
    pub(crate) fn planes(&self) -> impl Iterator<Item = HostAddr> {
        points(self.begin, &self.grid[..self.grid.len().saturating_sub(1)])
    }
}

fn points(origin: HostAddr, grid: &[(usize, usize)]) -> impl Iterator<Item = HostAddr> {
    let total = grid.iter().fold(1, |total: usize, (count, _)| total.saturating_mul(*count));
    (0..total).map(move |mut rest| {
        grid.iter().rev().fold(origin, |point, (count, stride)| {
            let index = rest % count;
            rest /= count;
            point + index * stride
        })
    })
}
