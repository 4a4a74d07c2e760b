//! Checks the host's accesses, and follows its heap.

use std::ops::Range;
use std::sync::Arc;

use simrun_events::findings::Kind;
use simrun_plugin_api::Urgency;

use crate::engine::{Engine, Program, Thread};
use crate::mapping::Mapping;
use crate::messages;
use crate::order::ThreadOrder;
use crate::platform::{Access, FindingKey};
use crate::state::{self, DEVICE_NEWER, HOST_UNDEFINED, INVALID_ON_HOST};

impl<P: Program> Engine<P> {
    /// Whether the engine needs to hear of an access to these host bytes, or of their release. This is
    /// the fast path: it takes no lock and needs no [`Thread`].
    #[inline(always)]
    pub fn watches(&self, address: usize, len: usize) -> bool {
        len > 0 && (self.is_recording() || self.mappings.may_hold(address, len))
    }

    /// Checks a load or a store that the host is about to make, to bytes that the engine watches.
    #[inline(always)]
    pub fn host_access(&self, thread: &mut Thread, access: Access) {
        self.inspect(thread, access, INVALID_ON_HOST);
    }

    /// Checks a `memcpy`. Undefined bytes are no mistake until they are used, so they stay undefined
    /// in the copy. They are reported only if the destination has no states to carry them on.
    pub fn host_copy(
        &self,
        thread: &mut Thread,
        to: usize,
        from: usize,
        len: usize,
        caller: usize,
    ) {
        let read = Access::read_by_call(from..from.saturating_add(len), caller);
        let sources = self.inspect(thread, read, DEVICE_NEWER);
        let undefined = self.undefined_on_host(sources.iter(), &read.bytes());
        let source = sources.first().filter(|_| undefined.first() == Some(&(0..len))).cloned();
        // The write counts as another instruction, so that it does not evict the read's look-up.
        let targets = self.inspect(thread, Access::new(to, len, true, caller + 1), 0);
        mark_undefined(targets.iter(), to, &undefined);
        if let Some(source) = source.filter(|_| targets.is_empty()) {
            self.report_if(Kind::UninitializedRead, &source, read, || true);
        }
    }

    /// Notes a new object on the host's heap.
    pub fn add_heap_object(&self, start: usize, len: usize) {
        self.heap.add(start, len);
    }

    /// Forgets an object on the host's heap, and returns its bytes for [`Self::release`].
    pub fn remove_heap_object(&self, start: usize) -> Option<Range<usize>> {
        self.heap.remove(start)
    }

    /// Notes that the program has given host memory back. What it gets there next is another object.
    pub fn release(&self, thread: &mut Thread, bytes: Range<usize>) {
        // What a nowait construct's own thread frees is the runtime's memory.
        if self.is_recording()
            && thread.order.nowait.is_none()
            && self.program.tells_of_synchronisation()
        {
            for (actor, copy) in self.order.note_free(&mut thread.order, &bytes, || self.stack()) {
                let finding =
                    messages::freed_too_early(self.stack(), &actor, copy.variable.as_deref());
                self.program.report(finding, Urgency::Now);
            }
        }
        if self.mappings.read().on_host(&bytes).next().is_some() {
            self.mappings.change(|table| table.forget_host(&bytes));
        }
        self.forget_accesses(thread, bytes);
    }

    /// The offsets of the undefined bytes among some host bytes that are about to be read.
    pub(crate) fn undefined_on_host<'a>(
        &self,
        mappings: impl Iterator<Item = &'a Arc<Mapping>>,
        bytes: &Range<usize>,
    ) -> Vec<Range<usize>> {
        let mut offsets = Vec::new();
        for mapping in mappings {
            mapping.visit(bytes, |at, states| {
                let first = at.wrapping_sub(bytes.start);
                state::find_ranges(states, HOST_UNDEFINED, first, &mut offsets);
            });
        }
        offsets.retain(|it| self.program.is_poison(bytes.start + it.start..bytes.start + it.end));
        offsets
    }

    #[inline(always)]
    pub(crate) fn note_host_write(
        &self,
        thread: &ThreadOrder,
        mapping: &Arc<Mapping>,
        bytes: &Range<usize>,
        author: u8,
    ) {
        mapping.note_host_write(bytes, author, self.order.nowait_tasks_not_waiting(thread));
        self.mappings.mark_dirty(mapping, bytes);
    }

    /// Records an access and notes a write. It reports a read of bytes with any of the `wrong` flags.
    /// Returns the mappings that the access lies in.
    #[inline(always)]
    fn inspect<'a>(&self, thread: &'a mut Thread, access: Access, wrong: u8) -> &'a [Arc<Mapping>] {
        let Thread { cache, order, .. } = thread;
        if self.is_recording() && !access.is_atomic {
            order.record(access);
        }
        if !self.mappings.may_hold(access.address, access.len) {
            return &[];
        }
        let (mappings, bytes) = (cache.look_up(&self.mappings, access), access.bytes());
        for mapping in mappings {
            if access.is_write {
                // Nothing can read the device's copy of a former mapping, so it needs no author.
                let author = |_| mapping.host_authors.of(access.caller, || self.stack());
                self.note_host_write(order, mapping, &bytes, mapping.copy().map_or(0, author));
            } else if mapping.has_any(&bytes, wrong) {
                self.report_read(order, mapping, access, wrong);
            }
        }
        mappings
    }

    #[cold]
    fn report_read(&self, thread: &mut ThreadOrder, mapping: &Mapping, access: Access, wrong: u8) {
        if mapping.has_any(&access.bytes(), wrong & DEVICE_NEWER) {
            let is_real = || self.is_stale(thread, mapping, access);
            self.report_if(Kind::StaleRead, mapping, access, is_real);
        }
        if mapping.has_any(&access.bytes(), wrong & HOST_UNDEFINED) {
            let is_real = || self.is_undefined(mapping, access);
            self.report_if(Kind::UninitializedRead, mapping, access, is_real);
        }
    }

    #[cold]
    fn is_stale(&self, thread: &mut ThreadOrder, mapping: &Mapping, access: Access) -> bool {
        // While a nowait kernel works on the device's copy, the host may use its own.
        if self.order.has_concurrent_nowait(thread) {
            return false;
        }
        let (program, bytes) = (&self.program, mapping.clip(&access.bytes()));
        mapping.ignore_device_pointers(program, &bytes);
        let around = access.neighbourhood(mapping.host.clone());
        mapping.has_any(&bytes, DEVICE_NEWER)
            && mapping.device_bytes(program, &bytes) != Some(program.bytes(bytes))
            && !mapping.has_unseen_write(around.start, program.bytes(around))
    }

    /// A load is a mistake only if all its bytes are undefined, since some may be padding.
    #[cold]
    fn is_undefined(&self, mapping: &Mapping, access: Access) -> bool {
        let mut is_undefined = mapping.clip(&access.bytes()).len() == access.len;
        mapping.visit(&access.bytes(), |_, it| is_undefined &= state::all(it, HOST_UNDEFINED));
        mapping.visit(&access.neighbourhood(mapping.host.clone()), |at, states| {
            let bytes = self.program.bytes(at..at + states.len());
            is_undefined = is_undefined && state::is_still_poison(bytes, states, HOST_UNDEFINED);
        });
        is_undefined
    }

    /// Reports an access, unless it is a repeat or `is_real` finds it to be no mistake.
    #[cold]
    fn report_if(
        &self,
        kind: Kind,
        mapping: &Mapping,
        access: Access,
        is_real: impl FnMut() -> bool,
    ) {
        let key = FindingKey::new(access.caller, kind, mapping.host.start);
        if self.reported.is_new(&self.program, key, is_real) {
            self.program.report(
                messages::on_host(kind, mapping, access, &self.kernel_authors, self.stack()),
                Urgency::Now,
            );
        }
    }
}

/// Marks the host bytes at some offsets from `start` as undefined.
pub fn mark_undefined<'a>(
    mappings: impl Iterator<Item = &'a Arc<Mapping>>,
    start: usize,
    offsets: &[Range<usize>],
) {
    for mapping in mappings {
        for range in offsets {
            mapping.change(&(start + range.start..start + range.end), 0, HOST_UNDEFINED);
        }
    }
}
