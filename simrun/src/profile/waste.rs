//! Work that a program could do without.
//!
//! The runtime cannot see which memory a kernel touches, so any kernel counts as a use of all that
//! is on its device. A span gets one verdict at most, so that savings add up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::activity::Kind;
use super::process::{Outcome, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Waste {
    DuplicateTransfer,
    RoundTrip,
    RepeatedAllocation,
    UnusedAllocation,
    UnusedTransfer,
}

/// Takes a wasted span, and how long its free took if it is an allocation.
type Report<'r, 'a> = &'r RefCell<dyn FnMut(&Span<'a>, Waste, u64) + 'r>;

/// An allocation or a copy. Its verdict is final, and is reported, once nothing refers to it any more.
struct Suspect<'r, 'a> {
    span: Span<'a>,
    verdict: Cell<Option<Waste>>,
    freeing: Cell<u64>,
    report: Report<'r, 'a>,
}

impl<'a> Deref for Suspect<'_, 'a> {
    type Target = Span<'a>;

    fn deref(&self) -> &Span<'a> {
        &self.span
    }
}

impl Drop for Suspect<'_, '_> {
    fn drop(&mut self) {
        if let Some(waste) = self.verdict.get() {
            self.report.borrow_mut()(&self.span, waste, self.freeing.get());
        }
    }
}

/// Ranges of addresses that do not overlap: each start, with its end and its span.
#[derive(Default)]
struct Ranges<'r, 'a>(BTreeMap<u64, (u64, Rc<Suspect<'r, 'a>>)>);

impl<'r, 'a> Ranges<'r, 'a> {
    fn containing(&self, address: u64) -> Option<&Suspect<'r, 'a>> {
        let (_, (end, span)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some(span)
    }

    /// Removes the ranges that overlap `start..end`, and returns their spans.
    fn take(&mut self, start: u64, end: u64) -> Vec<Rc<Suspect<'r, 'a>>> {
        let mut taken = Vec::new();
        while let Some((&first, &(last, _))) = self.0.range(..end).next_back()
            && last > start
        {
            taken.extend(self.0.remove(&first).map(|(_, span)| span));
        }
        taken
    }

    fn replace(&mut self, start: u64, span: &Rc<Suspect<'r, 'a>>) -> Vec<Rc<Suspect<'r, 'a>>> {
        let end = start.saturating_add(span.extent);
        let taken = self.take(start, end);
        self.0.insert(start, (end, span.clone()));
        taken
    }
}

#[derive(Default)]
struct Device<'r, 'a> {
    allocations: Ranges<'r, 'a>,
    /// What has been allocated and freed again: its host address, size and name.
    freed: FxHashSet<(u64, u64, &'a str)>,
    /// The latest copy of each range of mapped data, by host address, which outlasts a mapping.
    mapped: Ranges<'r, 'a>,
    /// The same for other device memory, by its own address.
    unmapped: Ranges<'r, 'a>,
    /// The uploads and the allocations that nothing has used yet.
    unused_uploads: Ranges<'r, 'a>,
    unused_allocations: Ranges<'r, 'a>,
    /// When the kernels so far have all ended.
    busy_until: u64,
}

/// Reports each wasted span, with how long its free took if it is an allocation.
pub(crate) fn find<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    report: impl FnMut(&Span<'a>, Waste, u64),
) {
    let report: Report<'_, 'a> = &RefCell::new(report);
    let suspect = |span| Rc::new(Suspect { span, verdict: None.into(), freeing: 0.into(), report });
    let mut devices = FxHashMap::<u32, Device<'_, 'a>>::default();
    for span in spans {
        let device = devices.entry(span.device).or_default();
        match span.kind {
            Kind::Kernel => device.use_all(&span),
            kind if kind.is_construct() && span.is_exposed => device.use_all(&span),
            _ if span.outcome != Outcome::Done => {}
            Kind::Allocate if !span.is_exposed => device.allocate(suspect(span)),
            Kind::Free => device.free(&span),
            Kind::ToDevice | Kind::FromDevice => device.copy(suspect(span)),
            Kind::Fill => device.forget(&span),
            Kind::BetweenDevices => {
                device.use_all(&span);
                devices.entry(span.destination).or_default().forget(&span);
            }
            _ => {}
        }
    }
    devices.values_mut().for_each(|device| device.blame_unused(0, u64::MAX));
}

impl<'r, 'a> Device<'r, 'a> {
    fn use_all(&mut self, span: &Span<'_>) {
        self.unused_uploads.0.clear();
        self.unused_allocations.0.clear();
        self.busy_until = self.busy_until.max(span.end);
    }

    fn allocate(&mut self, span: Rc<Suspect<'r, 'a>>) {
        self.allocations.replace(span.address, &span);
        if self.freed.remove(&(span.host, span.bytes, span.name)) {
            span.verdict.set(Some(Waste::RepeatedAllocation));
        }
        if self.busy_until <= span.end {
            self.unused_allocations.replace(span.address, &span);
        }
    }

    fn free(&mut self, span: &Span<'_>) {
        let Some((end, allocation)) = self.allocations.0.remove(&span.address) else { return };
        self.freed.insert((allocation.host, allocation.bytes, allocation.name));
        self.unmapped.take(span.address, end);
        self.blame_unused(span.address, end);
        allocation.freeing.set(span.time());
    }

    /// Nothing can use the memory in `start..end` any more.
    fn blame_unused(&mut self, start: u64, end: u64) {
        for upload in self.unused_uploads.take(start, end) {
            upload.verdict.set(Some(Waste::UnusedTransfer));
        }
        for allocation in self.unused_allocations.take(start, end) {
            allocation.verdict.set(Some(Waste::UnusedAllocation));
        }
    }

    /// Where the latest copies of a device address are kept, and under which address.
    fn history(&mut self, address: u64) -> (&mut Ranges<'r, 'a>, u64) {
        match self.allocations.containing(address) {
            Some(it) if it.host != 0 => (&mut self.mapped, it.host + (address - it.address)),
            _ => (&mut self.unmapped, address),
        }
    }

    /// Memory has been written with bytes that the host has not seen.
    fn forget(&mut self, span: &Span<'_>) {
        let allocation = self.allocations.containing(span.address);
        let (start, len) =
            allocation.map_or((span.address, span.extent), |it| (it.address, it.bytes));
        let (history, start) = self.history(start);
        history.take(start, start.saturating_add(len));
    }

    fn copy(&mut self, span: Rc<Suspect<'r, 'a>>) {
        let (history, start) = self.history(span.address);
        let was_there = history.0.contains_key(&start);
        if let [earlier] = &history.replace(start, &span)[..]
            && was_there
            && same_data(&span, earlier)
        {
            let went_back = span.kind != earlier.kind;
            span.verdict.set(Some(if went_back {
                Waste::RoundTrip
            } else {
                Waste::DuplicateTransfer
            }));
        }

        let (end, is_new) =
            (span.address.saturating_add(span.extent), span.verdict.get().is_none());
        let touched = self.unused_uploads.take(span.address, end);
        if span.kind == Kind::FromDevice {
            // New bytes must come from somewhere, such as a vendor's library.
            if is_new {
                self.unused_allocations.take(span.address, span.address + 1);
            }
            return;
        }
        for earlier in touched {
            let is_covered =
                span.address <= earlier.address && earlier.address + earlier.extent <= end;
            if is_covered && span.bytes == span.extent && is_new {
                earlier.verdict.set(Some(Waste::UnusedTransfer));
            }
        }
        if self.busy_until <= span.end {
            self.unused_uploads.0.insert(span.address, (end, span));
        }
    }
}

fn same_data<'a>(one: &Span<'a>, other: &Span<'a>) -> bool {
    // A construct may copy through a buffer, while a routine names the host's side itself.
    let is_mapped = one.is_in_construct && other.is_in_construct;
    // `a[0:n]` and `a` are the same, unlike two variables that had one address in turn.
    let variable = |span: &Span<'a>| span.name.split('[').next();
    one.digest.is_some()
        && (one.digest, one.bytes, one.extent) == (other.digest, other.bytes, other.extent)
        && if is_mapped { variable(one) == variable(other) } else { one.host == other.host }
}
