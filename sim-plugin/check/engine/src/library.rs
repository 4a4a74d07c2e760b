//! Checks what an uninstrumented library, such as MPI, does with the program's buffers.
//!
//! One call may use megabytes, of which some are stale, some undefined and the rest right. So a buffer
//! is cut into stretches of like bytes, and only the doubtful ones are checked as accesses.

use std::ops::Range;

use simrun_events::Directive;
use simrun_events::checker::BufferUse;
use simrun_events::findings::Kind;
use simrun_plugin_api::Urgency;
use simrun_sys::{PAGE, lock};

use crate::clauses::Clauses;
use crate::construct::{Construct, End};
use crate::engine::{Engine, Program, Thread};
use crate::history::Role;
use crate::mapping::Mapping;
use crate::messages;
use crate::platform::{Access, FindingKey};
use crate::runs::Run;
use crate::state::{self, DEVICE_NEWER, HOST_NEWER, HOST_UNDEFINED, HOST_WROTE, UNDEFINED};

impl<P: Program> Engine<P> {
    /// Checks a library's use of host bytes that the engine watches, for the call that returns to `caller`.
    pub fn library_access(
        &self,
        thread: &mut Thread,
        bytes: Range<usize>,
        how: BufferUse,
        caller: usize,
    ) {
        let read = |bytes: Range<usize>| Access::read_by_call(bytes, caller);
        if how == BufferUse::Write {
            // The write counts as another instruction, so that it is kept apart from the call's reads.
            return self
                .host_access(thread, Access::new(bytes.start, bytes.len(), true, caller + 1));
        }
        if self.is_recording() {
            thread.order.record(read(bytes.clone()));
        }
        let mut doubtful = Vec::new();
        for mapping in self.mappings.read().on_host(&bytes) {
            // What a kernel has written and left undefined is the padding of a struct that it copied.
            doubtful.extend(stretches(mapping, &bytes, DEVICE_NEWER, UNDEFINED | HOST_UNDEFINED));
            let BufferUse::Compute { element } = how else { continue };
            for undefined in stretches(mapping, &bytes, HOST_UNDEFINED, 0) {
                let first = bytes.start + (undefined.start - bytes.start).next_multiple_of(element);
                doubtful.extend(Some(first..first + element).filter(|it| it.end <= undefined.end));
            }
        }
        doubtful.into_iter().for_each(|bytes| self.host_access(thread, read(bytes)));
    }

    /// Checks a library's use of some pieces of one device's memory. Only a construct's segment can
    /// hold accesses to that, so the call becomes one.
    pub fn library_access_on_device(
        &self,
        thread: &mut Thread,
        pieces: &[Range<usize>],
        how: BufferUse,
        caller: usize,
    ) {
        let Some(device) = pieces.first().and_then(|it| self.owner(it.start)) else { return };
        let order = &mut thread.order;
        let mut construct = self.begin(order, device, Clauses::new(Directive::Update, None, &[]));
        for bytes in pieces {
            let is_write = how == BufferUse::Write;
            if is_write {
                self.copy_states(order, None, End::Device(device, bytes.start), bytes.len(), None);
            } else {
                self.check_device_is_current(&construct, bytes, caller);
            }
            let run = Run { caller, ..Run::whole(bytes.clone(), is_write) };
            self.record(&mut construct, Some(device), run, Role::Host);
        }
        self.end(order, construct);
    }

    /// The device that has an allocation or a variable at an address.
    fn owner(&self, address: usize) -> Option<u32> {
        (0..self.is_followed.len() as u32).filter(|it| self.follows(*it)).find(|device| {
            let is_allocated = lock(&self.memory).containing(*device, address).is_some();
            is_allocated || self.mappings.read().on_device(*device, address).is_some()
        })
    }

    /// Reports device bytes whose counterparts the host has changed since they were copied.
    fn check_device_is_current(&self, copy: &Construct, bytes: &Range<usize>, caller: usize) {
        let found = self
            .mappings
            .read()
            .translate(copy.device, bytes.start)
            .map(|(it, at)| (it.clone(), at));
        let Some((mapping, start)) = found else { return };
        let written =
            stretches(&mapping, &(start..start + bytes.len()), HOST_WROTE | HOST_NEWER, 0);
        let differs = |written: &Range<usize>| {
            let mut buffer = [0; PAGE];
            written.clone().step_by(PAGE).any(|at| {
                let page = at..written.end.min(at + PAGE);
                let host = self.program.try_read(at, &mut buffer[..page.len()]);
                host.is_some() && host != mapping.device_bytes(&self.program, &page)
            })
        };
        let key = FindingKey::new(caller, Kind::StaleRead, mapping.host.start);
        if !written.is_empty()
            && self.reported.is_new(&self.program, key, || written.iter().any(differs))
        {
            let address = written.iter().find(|it| differs(it)).map_or(start, |it| it.start);
            self.program
                .report(messages::in_library(&mapping, address, copy, self.stack()), Urgency::Now);
        }
    }
}

/// The stretches of some host bytes whose states have one of `flags` and none of `unless`.
fn stretches(mapping: &Mapping, bytes: &Range<usize>, flags: u8, unless: u8) -> Vec<Range<usize>> {
    let is_chosen = |state: &u8| state & flags != 0 && state & unless == 0;
    let mut found = Vec::new();
    mapping.visit(bytes, |mut start, states| {
        if state::any(states, flags) {
            for alike in states.chunk_by(|a, b| is_chosen(a) == is_chosen(b)) {
                found.extend(is_chosen(&alike[0]).then(|| start..start + alike.len()));
                start += alike.len();
            }
        }
    });
    found
}
