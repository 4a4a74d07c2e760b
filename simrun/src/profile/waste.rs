//! Work that a program could do without.
//!
//! The runtime cannot see which memory a kernel touches, so any kernel counts as a use of all that
//! is on its device. A span gets one verdict at most, so that savings add up.

use std::collections::BTreeMap;

use super::activity::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::process::{Outcome, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Waste {
    DuplicateTransfer,
    RoundTrip,
    RepeatedAllocation,
    UnusedAllocation,
    UnusedTransfer,
}

/// A wasted span, and how much longer its free took if it is an allocation.
pub(crate) type Verdicts = BTreeMap<usize, (Waste, u64)>;

/// Ranges of addresses that do not overlap: each start, with its end and a span's index.
#[derive(Default)]
struct Ranges(BTreeMap<u64, (u64, usize)>);

impl Ranges {
    fn containing(&self, address: u64) -> Option<usize> {
        let (_, &(end, index)) = self.0.range(..=address).next_back()?;
        (address < end).then_some(index)
    }

    /// Removes the ranges that overlap `start..end`, and returns their spans.
    fn take(&mut self, start: u64, end: u64) -> Vec<usize> {
        let mut taken = Vec::new();
        while let Some((&first, &(last, index))) = self.0.range(..end).next_back()
            && last > start
        {
            self.0.remove(&first);
            taken.push(index);
        }
        taken
    }

    fn replace(&mut self, start: u64, extent: u64, index: usize) -> Vec<usize> {
        let taken = self.take(start, start.saturating_add(extent));
        self.0.insert(start, (start.saturating_add(extent), index));
        taken
    }
}

#[derive(Default)]
struct Device<'a> {
    allocations: Ranges,
    /// What has been allocated and freed again: its host address, size and name.
    freed: FxHashSet<(u64, u64, &'a str)>,
    /// The latest copy of each range of mapped data, by host address, which outlasts a mapping.
    mapped: Ranges,
    /// The same for other device memory, by its own address.
    unmapped: Ranges,
    /// The uploads and the allocations that nothing has used yet.
    unused_uploads: Ranges,
    unused_allocations: FxHashSet<usize>,
    /// When the kernels so far have all ended.
    busy_until: u64,
}

pub(crate) fn find(spans: &[Span<'_>]) -> Verdicts {
    let (mut devices, mut verdicts) = (FxHashMap::<u32, Device<'_>>::default(), Verdicts::new());
    for (index, span) in spans.iter().enumerate() {
        let device = devices.entry(span.device).or_default();
        match span.kind {
            Kind::Kernel => device.use_all(span),
            kind if kind.is_construct() && span.is_exposed => device.use_all(span),
            _ if span.outcome != Outcome::Done => {}
            Kind::Allocate if !span.is_exposed => device.allocate(index, span, &mut verdicts),
            Kind::Free => device.free(span, spans, &mut verdicts),
            Kind::ToDevice | Kind::FromDevice => device.copy(index, spans, &mut verdicts),
            Kind::Fill => device.forget(span, spans),
            Kind::BetweenDevices => {
                device.use_all(span);
                devices.entry(span.destination).or_default().forget(span, spans);
            }
            _ => {}
        }
    }
    for device in devices.into_values() {
        let uploads = device.unused_uploads.0.into_values();
        verdicts.extend(uploads.map(|(_, index)| (index, (Waste::UnusedTransfer, 0))));
        let allocations = device.unused_allocations.into_iter();
        verdicts.extend(allocations.map(|index| (index, (Waste::UnusedAllocation, 0))));
    }
    verdicts
}

impl<'a> Device<'a> {
    fn use_all(&mut self, span: &Span<'_>) {
        self.unused_uploads.0.clear();
        self.unused_allocations = FxHashSet::default();
        self.busy_until = self.busy_until.max(span.end);
    }

    fn allocate(&mut self, index: usize, span: &Span<'a>, verdicts: &mut Verdicts) {
        self.allocations.replace(span.address, span.bytes, index);
        if self.freed.remove(&(span.host, span.bytes, span.name)) {
            verdicts.insert(index, (Waste::RepeatedAllocation, 0));
        }
        if self.busy_until <= span.end {
            self.unused_allocations.insert(index);
        }
    }

    fn free(&mut self, span: &Span<'_>, spans: &[Span<'a>], verdicts: &mut Verdicts) {
        let Some((end, index)) = self.allocations.0.remove(&span.address) else { return };
        let allocation = &spans[index];
        self.freed.insert((allocation.host, allocation.bytes, allocation.name));
        self.unmapped.take(span.address, end);
        for upload in self.unused_uploads.take(span.address, end) {
            verdicts.insert(upload, (Waste::UnusedTransfer, 0));
        }
        if self.unused_allocations.remove(&index) {
            verdicts.insert(index, (Waste::UnusedAllocation, 0));
        }
        verdicts.entry(index).and_modify(|(_, freeing)| *freeing = span.time());
    }

    /// Where the latest copies of a device address are kept, and under which address.
    fn history(&mut self, address: u64, spans: &[Span<'_>]) -> (&mut Ranges, u64) {
        match self.allocations.containing(address).map(|index| &spans[index]) {
            Some(it) if it.host != 0 => (&mut self.mapped, it.host + (address - it.address)),
            _ => (&mut self.unmapped, address),
        }
    }

    /// Memory has been written with bytes that the host has not seen.
    fn forget(&mut self, span: &Span<'_>, spans: &[Span<'_>]) {
        let allocation = self.allocations.containing(span.address).map(|index| &spans[index]);
        let (start, len) =
            allocation.map_or((span.address, span.extent), |it| (it.address, it.bytes));
        let (history, start) = self.history(start, spans);
        history.take(start, start.saturating_add(len));
    }

    fn copy(&mut self, index: usize, spans: &[Span<'_>], verdicts: &mut Verdicts) {
        let span = &spans[index];
        let (history, start) = self.history(span.address, spans);
        let was_there = history.0.contains_key(&start);
        if let [earlier] = history.replace(start, span.extent, index)[..]
            && was_there
            && same_data(span, &spans[earlier])
        {
            let went_back = span.kind != spans[earlier].kind;
            let waste = if went_back { Waste::RoundTrip } else { Waste::DuplicateTransfer };
            verdicts.insert(index, (waste, 0));
        }

        let end = span.address.saturating_add(span.extent);
        let touched = self.unused_uploads.take(span.address, end);
        if span.kind == Kind::FromDevice {
            // New bytes must come from somewhere, such as a vendor's library.
            if !verdicts.contains_key(&index) {
                let allocation = self.allocations.containing(span.address);
                allocation.inspect(|index| _ = self.unused_allocations.remove(index));
            }
            return;
        }
        for earlier in touched {
            let it = &spans[earlier];
            let is_covered = span.address <= it.address && it.address + it.extent <= end;
            if is_covered && span.bytes == span.extent && !verdicts.contains_key(&index) {
                verdicts.insert(earlier, (Waste::UnusedTransfer, 0));
            }
        }
        if self.busy_until <= span.end {
            self.unused_uploads.0.insert(span.address, (end, index));
        }
    }
}

fn same_data<'a>(one: &Span<'a>, other: &Span<'a>) -> bool {
    // A construct may copy through a buffer, while a routine names the host's side itself.
    let is_mapped = one.construct.is_some() && other.construct.is_some();
    // `a[0:n]` and `a` are the same, unlike two variables that had one address in turn.
    let variable = |span: &Span<'a>| span.name.split('[').next();
    one.digest.is_some()
        && (one.digest, one.bytes, one.extent) == (other.digest, other.bytes, other.extent)
        && if is_mapped { variable(one) == variable(other) } else { one.host == other.host }
}
