//! Judges the host's accesses.

pub mod globals;
pub mod heap;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use simrun_events::findings::Kind;

use crate::order::{self, Strand};
use crate::pair::{Pair, is_poison, table};
use crate::state::{self, DEVICE_NEWER, HOST_UNDEFINED};
use crate::thread::{self, Thread};
use crate::{Access, RUNTIME, Urgency, seen, wording};

/// The pairs that some instructions touched last.
#[derive(Default)]
pub struct Cache([Segment; 32]);

#[derive(Default)]
struct Segment {
    generation: u64,
    bytes: Range<usize>,
    pairs: Vec<Arc<Pair>>,
}

impl Cache {
    #[inline]
    fn pairs(&mut self, access: Access) -> &[Arc<Pair>] {
        let (segment, bytes) = (&mut self.0[access.caller % 31], access.bytes());
        let generation = table::GENERATION.load(Acquire);
        if segment.generation != generation
            || bytes.start < segment.bytes.start
            || bytes.end > segment.bytes.end
        {
            let table = table::read();
            segment.pairs.clear();
            segment.pairs.extend(table.on_host(&bytes).cloned());
            segment.bytes = table.segment(bytes.start);
            // An access across several segments is looked up each time.
            segment.generation = if bytes.end > segment.bytes.end { 0 } else { generation };
        }
        &segment.pairs
    }
}

#[inline(always)]
pub fn access_of<const N: usize>(address: usize, is_write: bool, caller: usize) {
    if order::is_tracing() || table::is_watched(address, N) {
        of_interest(address, N, is_write, caller);
    }
}

#[inline(never)]
fn of_interest(address: usize, len: usize, is_write: bool, caller: usize) {
    access(Access::new(address, len, is_write, caller));
}

#[inline]
pub fn access(access: Access) {
    if access.len == 0 || !(order::is_tracing() || table::is_watched(access.address, access.len)) {
        return;
    }
    thread::with(|thread| {
        for pair in inspect(thread, access) {
            // Part of a load may be padding.
            if !access.is_write && pair.has_any(&access.bytes(), HOST_UNDEFINED) {
                report_if(Kind::UninitializedRead, pair, access, || is_undefined(pair, access));
            }
        }
    });
}

/// A `memcpy`. Undefined bytes are no mistake until they are used, so they stay so in the copy.
pub fn copy(to: usize, from: usize, len: usize, caller: usize) {
    if len == 0
        || !(order::is_tracing() || table::is_watched(from, len) || table::is_watched(to, len))
    {
        return;
    }
    let read = Access::new(from, len, false, caller);
    thread::with(|thread| {
        let sources = inspect(thread, read);
        let undefined = undefined_runs(sources.iter(), &read.bytes());
        let source = sources.first().filter(|_| undefined.first() == Some(&(0..len))).cloned();
        let targets = inspect(thread, Access::new(to, len, true, caller + 1));
        mark_undefined(targets.iter(), to, &undefined);
        if let Some(source) = source.filter(|_| targets.is_empty()) {
            report_if(Kind::UninitializedRead, &source, read, || true);
        }
    });
}

/// The offsets of the undefined bytes among some on the host, which are about to be read.
pub fn undefined_runs<'a>(
    pairs: impl Iterator<Item = &'a Arc<Pair>>,
    bytes: &Range<usize>,
) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    for pair in pairs {
        pair.visit(bytes, |at, states| {
            state::find_runs(states, HOST_UNDEFINED, at.wrapping_sub(bytes.start), &mut runs);
        });
    }
    // SAFETY: the program is about to read them.
    runs.retain(|run| unsafe { is_poison(bytes.start + run.start..bytes.start + run.end) });
    runs
}

pub fn mark_undefined<'a>(
    pairs: impl Iterator<Item = &'a Arc<Pair>>,
    start: usize,
    runs: &[Range<usize>],
) {
    for pair in pairs {
        runs.iter()
            .for_each(|run| pair.change(&(start + run.start..start + run.end), 0, HOST_UNDEFINED));
    }
}

/// The program has given memory back, and what it gets there next is another object.
pub fn release(bytes: Range<usize>) {
    if !(order::is_tracing() || table::is_watched(bytes.start, bytes.len())) {
        return;
    }
    thread::with(|thread| {
        if table::read().on_host(&bytes).next().is_some() {
            table::change(|table| table.forget_host(&bytes));
        }
        thread.strand.forget(bytes);
    });
}

/// Reports a stale read, and notes a write. Gives the pairs that the access touches.
#[inline]
fn inspect(thread: &mut Thread, access: Access) -> &[Arc<Pair>] {
    let Thread { cache, strand, .. } = thread;
    if order::is_tracing() && !access.is_atomic {
        strand.record(access);
    }
    if !table::is_watched(access.address, access.len) {
        return &[];
    }
    let (pairs, bytes) = (cache.pairs(access), access.bytes());
    for pair in pairs {
        if access.is_write {
            pair.host_wrote(&bytes, strand.tasks_not_waiting());
        } else if pair.has_any(&bytes, DEVICE_NEWER) {
            report_if(Kind::StaleRead, pair, access, || is_stale(pair, access, strand));
        }
    }
    pairs
}

#[cold]
fn is_stale(pair: &Pair, access: Access, strand: &mut Strand) -> bool {
    // While a nowait kernel works on the device's copy, the host may use its own.
    if strand.is_beside_nowait() {
        return false;
    }
    pair.excuse_device_pointers(&access.bytes());
    if !pair.has_any(&access.bytes(), DEVICE_NEWER) {
        return false;
    }
    let (bytes, around) =
        (pair.clip(&access.bytes()), state::around(access.bytes(), pair.host.clone()));
    // SAFETY: the program is about to read on these pages, and a view lasts as long as its mapping.
    let at = |start: usize, len| unsafe { std::slice::from_raw_parts(start as *const u8, len) };
    let is_unchanged = pair.copy().is_some_and(|copy| {
        at(copy.view + (bytes.start - pair.host.start), bytes.len()) == at(bytes.start, bytes.len())
    });
    !is_unchanged && !pair.has_unseen_write(around.start, at(around.start, around.len()))
}

#[cold]
fn is_undefined(pair: &Pair, access: Access) -> bool {
    let mut is_undefined = pair.clip(&access.bytes()).len() == access.len;
    pair.visit(&access.bytes(), |_, states| is_undefined &= state::all(states, HOST_UNDEFINED));
    pair.visit(&state::around(access.bytes(), pair.host.clone()), |at, states| {
        // SAFETY: the program is about to read on these pages.
        is_undefined =
            is_undefined && unsafe { state::is_still_poison(at, states, HOST_UNDEFINED) };
    });
    is_undefined
}

/// Reports an access unless it is a repeat, or `is_real` finds it to be no mistake.
#[cold]
fn report_if(kind: Kind, pair: &Pair, access: Access, mut is_real: impl FnMut() -> bool) {
    let mistake = seen::Mistake::new(access.caller, kind, pair.host.start);
    if RUNTIME.get().is_some() && seen::is_new(mistake, &mut is_real) {
        thread::keeping_errno(|| {
            crate::report(&wording::on_host(kind, pair, access), Urgency::Now)
        });
    }
}
