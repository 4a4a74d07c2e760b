//! Follows the runtime's events: constructs, kernels, allocations, mappings and copies.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use simrun_events::findings::{SourcePlace, Variable};
use simrun_events::{Clause, DeviceEvent, Directive, Event, Item, Work};
use simrun_plugin_api::{DeviceAddr, MemoryKind, Route, Rows, Urgency};
use simrun_sys::lock;

use crate::clauses::Clauses;
use crate::construct::{Construct, End};
use crate::device::undefined_offsets;
use crate::engine::{Engine, Program, Thread};
use crate::history::{Accesses, Role};
use crate::mapping::{DeviceCopy, Mapping};
use crate::order::ThreadOrder;
use crate::runs::Run;
use crate::shadow::AddressSpace;
use crate::state::{DEVICE_NEWER, HOST_UNDEFINED, LIVE, UNDEFINED, WRITTEN};
use crate::{host, messages};

impl<P: Program> Engine<P> {
    /// Takes an event of the runtime's, on the thread that caused it.
    pub fn event(&self, thread: &mut Thread, event: Event<'_>) {
        match event {
            Event::Registered { variables, .. } => {
                for (host, len) in variables {
                    self.globals.declare(&self.program, host.0, len);
                }
            }
            Event::Device(device, event) => self.device_event(thread, device, event),
            _ => {}
        }
    }

    fn device_event(&self, thread: &mut Thread, device: u32, event: DeviceEvent<'_>) {
        use DeviceEvent::*;
        let Thread { construct, order, queued, peer, .. } = thread;
        // A queue runs in order, so a kernel also finds all that was queued before it.
        if let Synced(true) | Starting(Work::Kernel(..)) = event {
            for (from, to, Rows { width, count, from_pitch, to_pitch }) in queued.drain(..) {
                for row in 0..count {
                    let from = from.map(|from| from.advanced(row * from_pitch));
                    self.copy(order, construct.as_mut(), from, to.advanced(row * to_pitch), width);
                }
            }
        }
        let is_followed = self.is_followed.get(device as usize);
        let view = |address: DeviceAddr, len| {
            self.follows(device).then(|| self.program.view(device, address.0, len))?
        };
        let count = |construct: &mut Construct, address: DeviceAddr| {
            self.mappings.read().on_device(device, address.0).inspect(|it| construct.count(it));
        };
        let here = |address: DeviceAddr| End::Device(device, address.0);
        match (event, construct.as_mut()) {
            (Numbered(_), _) => is_followed.into_iter().for_each(|it| it.store(true, Relaxed)),
            (Began(directive, site, items), _) => {
                let mut clauses = Clauses::new(directive, SourcePlace::of(site), &items);
                if directive == Directive::EnterData {
                    clauses.callers = self.stack();
                }
                let construct = construct.insert(self.begin(order, device, clauses));
                items.iter().filter(|it| it.len > 0).for_each(|it| self.add_item(construct, it));
            }
            (Starting(Work::Kernel(..)), Some(construct)) => self.launch(order, construct),
            (Finished(Work::Kernel(..)) | Failed(Work::Kernel(..)), Some(construct)) => {
                self.finish_kernel(construct)
            }
            (Ended(_), _) => construct.take().into_iter().for_each(|it| self.end(order, it)),
            (Synced(false), _) => queued.clear(),
            (Finished(Work::Allocate { kind: MemoryKind::Device, address, len, .. }), _) => {
                if let Some(view) = view(address, len) {
                    self.allocate(device, address.0..address.0 + len, view);
                }
            }
            // This must come before the memory is free for another thread to get.
            (Starting(Work::Free(address)), construct) => {
                let Some((space, bytes)) = lock(&self.memory).remove(device, address.0) else {
                    return;
                };
                space.clear(bytes.clone());
                construct.into_iter().for_each(|construct| construct.forget(&bytes));
                self.forget_accesses(thread, bytes);
            }
            (
                Mapped(simrun_events::Mapping { host, device: address, len, name, .. }),
                construct,
            ) => {
                let Some(view) = view(address, len) else { return };
                let made_by = construct.as_ref().map(|construct| Arc::clone(&construct.clauses));
                let mapped_at = made_by.as_ref().and_then(|clauses| clauses.site.clone());
                let variable =
                    Variable { name: name.expression().map(Into::into), bytes: len, mapped_at };
                self.map(device, host.0..host.0 + len, (address.0, view), variable, made_by);
                construct.into_iter().for_each(|construct| count(construct, address));
            }
            (Counted(mapping), Some(construct)) => count(construct, mapping.device),
            (Unmapped(mapping), construct) => {
                self.unmap(device, mapping.device.0, construct.map(|it| Arc::clone(&it.clauses)));
            }
            (
                Starting(Work::Copy(
                    Route::ToDevice { to: at, .. } | Route::FromDevice { from: at, .. },
                    rows,
                    _,
                )),
                Some(construct),
            ) => self.check_host_is_there(order, construct, at.0, rows.width),
            (Starting(Work::Exchange { destination, .. }), _) => *peer = destination,
            (Finished(Work::Copy(route, rows, _)), _) => {
                let (from, to) = match route {
                    Route::ToDevice { from, to } => (End::Host(from.0), here(to)),
                    Route::FromDevice { from, to } => (here(from), End::Host(to.0)),
                    Route::OnDevice { from, to } => (here(from), here(to)),
                    Route::ToPeer { from, to, .. } => (here(from), End::Device(*peer, to.0)),
                };
                queued.push((Some(from), to, rows));
            }
            (Finished(Work::Fill { address, len, .. }), _) => {
                queued.push((None, here(address), Rows::one(len)));
            }
            _ => {}
        }
    }

    pub(crate) fn begin(&self, thread: &ThreadOrder, device: u32, clauses: Clauses) -> Construct {
        let is_recorded = self.is_recording() && self.program.tells_of_synchronisation();
        // This task's nowait constructs get time to end before data is unmapped. Otherwise a missing
        // wait would show as some other mistake, or not at all.
        if is_recorded && clauses.directive == Directive::ExitData {
            self.program.wait_while(|| self.order.has_runnable_nowait_children(thread));
        }
        Construct::new(device, clauses, is_recorded)
    }

    /// Checks a list item against its object on the host's heap, and notes whether it is to be copied.
    fn add_item(&self, construct: &mut Construct, item: &Item<'_>) {
        let (to, from) = match item.clause {
            Clause::To => (true, false),
            Clause::From => (false, true),
            Clause::ToFrom => (true, true),
            Clause::Alloc | Clause::Delete | Clause::Strided => (false, false),
            _ => return,
        };
        let bytes = item.begin.0..item.begin.0 + item.len;
        let is_exit = construct.clauses.directive == Directive::ExitData;
        let overlaps = |object: &Range<usize>| object.start < bytes.end && bytes.start < object.end;
        let object = self.heap.containing(item.base.0).filter(overlaps);
        let object = object.or_else(|| self.heap.containing(bytes.start));
        let is_exceeded = |it: &Range<usize>| bytes.start < it.start || bytes.end > it.end;
        // A section that is only removed may have any length.
        if let Some(object) = object.filter(|it| (to || from || !is_exit) && is_exceeded(it)) {
            let name = item.name.expression().map(Into::into);
            let finding =
                messages::longer_than_object(construct, name, &bytes, &object, self.stack());
            // The program cannot go on, because a copy back would overwrite whatever follows the object.
            self.program.report(finding, Urgency::Fatal);
        }
        if if is_exit { from } else { to } {
            construct.copied.push(bytes);
        }
    }

    fn launch(&self, thread: &ThreadOrder, construct: &mut Construct) {
        self.mappings.prepare_for_kernel(&self.program, construct.device, thread.nowait);
        self.order.note_launch(thread);
        let Some(shared) = lock(&self.memory).shared.clone() else { return };
        let author = self.kernel_authors.launch(construct.clauses.site.as_ref());
        self.kernels.note_launch(&shared, self.kernel_authors.launches(), author);
        if construct.is_recorded {
            if !self.kernels.start_recording(&shared, P::KERNEL_TIMEOUT) {
                self.program.kernels_overlapped();
            }
            construct.recording_in = Some(shared);
        }
    }

    fn finish_kernel(&self, construct: &mut Construct) {
        let device = construct.device;
        if let Some(shared) = construct.recording_in.take() {
            for run in self.kernels.stop_recording(&shared) {
                self.record(construct, Some(device), run, Role::Kernel);
            }
        }
        let memory = lock(&self.memory);
        let Some((shared, space)) = memory.shared.clone().zip(memory.space(device)) else { return };
        drop(memory);
        for violation in self.kernels.take_violations(&shared, space.id) {
            let finding = messages::in_kernel(
                &self.mappings.read(),
                &lock(&self.memory),
                construct,
                violation,
                self.kernel_authors.launches(),
            );
            self.program.report(finding, Urgency::OnReturn);
        }
    }

    pub(crate) fn record(
        &self,
        construct: &mut Construct,
        device: Option<u32>,
        run: Run,
        role: Role,
    ) {
        construct.record((&self.mappings.read(), &self.memory), device, run, role);
    }

    pub(crate) fn end(&self, thread: &mut ThreadOrder, construct: Construct) {
        if construct.is_recorded {
            let has_mapper = construct.clauses.has(Clause::Mapper);
            let (actor, accesses) = construct.into_segment(thread.nowait.is_some());
            let on_host =
                accesses.iter().filter(|it| it.device.is_none() && thread.nowait.is_some());
            let on_host: Vec<_> = on_host.cloned().collect();
            self.report_races(self.order.add_construct(thread, actor.clone(), accesses));
            // A `free` from now on finds the segment in the history, and an earlier one is found here.
            for Accesses { run, variable, .. } in on_host.iter().filter(|_| !has_mapper) {
                if let Some(stack) =
                    self.order.freed_since_creation(thread, &(run.start..run.end()))
                {
                    let finding = messages::freed_too_early(stack, &actor, variable.as_deref());
                    self.program.report(finding, Urgency::Now);
                }
            }
        }
    }

    /// Ends the program before a nowait construct copies host memory that has been freed since the
    /// construct was reached. By now that memory may be another object's, or gone.
    fn check_host_is_there(
        &self,
        thread: &ThreadOrder,
        construct: &Construct,
        address: usize,
        len: usize,
    ) {
        if thread.nowait.is_none() {
            return;
        }
        let table = self.mappings.read();
        let Some((mapping, at)) = table.translate(construct.device, address) else { return };
        let variable = Arc::clone(&mapping.variable);
        drop(table);
        // A mapper finds its data only when the task runs, so that may be a newer object.
        let may_be_newer =
            construct.clauses.has(Clause::Mapper) && self.heap.containing(at).is_some();
        if let Some(stack) =
            self.order.freed_since_creation(thread, &(at..at + len)).filter(|_| !may_be_newer)
        {
            let finding = messages::freed_too_early(stack, &construct.actor(true), Some(&variable));
            self.program.report(finding, Urgency::Fatal);
        }
    }

    fn learn_space(&self, device: u32, address: usize, view: usize) -> AddressSpace {
        lock(&self.memory).learn_space(device, (address, view), || self.program.shared_memory())
    }

    fn add_states(&self, space: &AddressSpace, bytes: Range<usize>, is_heap: bool, state: u8) {
        if let Err(limit) = space.add(bytes, is_heap, state) {
            self.program.give_up(format_args!(
                "follow more than {} MiB of device addresses; check the limits on address space (ulimit -v) and file size (ulimit -f)",
                limit >> 20
            ));
        }
    }

    fn allocate(&self, device: u32, bytes: Range<usize>, view: usize) {
        let space = self.learn_space(device, bytes.start, view);
        self.add_states(&space, bytes.clone(), true, LIVE | UNDEFINED);
        // The device fills new memory with poison, but leaves out the middle of a very large allocation.
        let middle = view + bytes.len() / 2;
        if !self.program.is_poison(middle..middle + 1) {
            self.program.poison(view..view + bytes.len());
        }
        lock(&self.memory).add(device, bytes, view);
    }

    fn map(
        &self,
        device: u32,
        host: Range<usize>,
        (address, view): (usize, usize),
        variable: Variable,
        made_by: Option<Arc<Clauses>>,
    ) {
        let is_allocated = lock(&self.memory).containing(device, address).is_some();
        if !is_allocated && !self.globals.is_declared(host.start) {
            return;
        }
        lock(&self.memory).name(device, address, &variable);
        let (space, bytes) =
            (self.learn_space(device, address, view), address..address + host.len());
        let copy = DeviceCopy { space: space.clone(), address, view };
        let mapping =
            Arc::new(Mapping::new(host, device, variable, made_by.filter(|_| is_allocated), copy));
        if !is_allocated {
            self.add_states(&space, bytes, false, LIVE);
            self.globals.mark_changes(&self.program, &mapping);
        }
        if let Err(cause) = self.mappings.insert(mapping, address) {
            self.program.give_up(format_args!("reserve address space: {cause}"));
        }
    }

    fn unmap(&self, device: u32, address: usize, ended_by: Option<Arc<Clauses>>) {
        let removed = self.mappings.change(|table| table.remove(device, address));
        let Some((mapping, has_host)) = removed else { return };
        if self.globals.is_declared(mapping.host.start) {
            mapping.copy().inspect(|copy| copy.space.clear(address..address + mapping.host.len()));
            return;
        }
        // Unless every `free` is known, a former mapping could be taken for the next object there.
        let is_kept = has_host && self.program.tells_of_frees();
        if let Some(former) = is_kept.then(|| mapping.to_former(&self.program, ended_by)).flatten()
        {
            self.mappings.change(|table| table.insert_former(former));
        }
    }

    /// Follows a copy, or a fill if it has no source. Outside a construct, it is a routine's.
    fn copy(
        &self,
        thread: &mut ThreadOrder,
        construct: Option<&mut Construct>,
        from: Option<End>,
        to: End,
        len: usize,
    ) {
        let is_routine = construct.is_none();
        let (device, address, host) = match (from, to) {
            (Some(End::Host(host)), End::Device(device, address))
            | (Some(End::Device(device, address)), End::Host(host)) => {
                (device, address, Some(host))
            }
            (_, End::Device(device, address)) => (device, address, None),
            (_, End::Host(_)) => return,
        };
        // `own` is the mapping whose two sides the copy connects. A construct's copy may go through a
        // buffer, to leave attached pointers alone, and then stands for a copy of the mapped bytes.
        let own =
            self.mappings.read().translate(device, address).map(|(it, at)| (Arc::clone(it), at));
        let own = own.filter(|(_, at)| host.is_some_and(|host| !is_routine || host == *at));
        let in_place = |end| match (end, &own) {
            (End::Host(_), Some((_, at))) => End::Host(*at),
            _ => end,
        };
        let (from, to) = (from.map(in_place), in_place(to));
        let changes_host = own
            .as_ref()
            .is_none_or(|(it, at)| it.has_any(&(*at..at + len), DEVICE_NEWER | UNDEFINED));
        self.copy_states(thread, from, to, len, own.as_ref().map(|(mapping, at)| (mapping, *at)));

        let is_explicit =
            construct.as_ref().is_none_or(|it| it.clauses.directive == Directive::Update);
        let role = if is_explicit { Role::Copy } else { Role::Mapping };
        let mut routine = is_routine
            .then(|| self.begin(thread, device, Clauses::new(Directive::Update, None, &[])));
        let Some(construct) = construct.or(routine.as_mut()) else { return };
        for (end, is_write) in from.map(|from| (from, false)).into_iter().chain([(to, true)]) {
            let (device, at, is_write) = match end {
                // A kernel's private copy comes from a buffer, or from its task's own memory.
                End::Host(_) if own.is_none() && !is_routine => continue,
                // Copying back what the device has not changed harms only a write of the host's.
                End::Host(at) => (None, at, is_write && changes_host),
                End::Device(..) if !is_explicit => continue,
                End::Device(device, at) => (Some(device), at, is_write),
            };
            self.record(construct, device, Run::whole(at..at + len, is_write), role);
        }
        routine.into_iter().for_each(|routine| self.end(thread, routine));
    }

    /// Changes the states at the destination of a copy. Undefined bytes stay undefined there.
    pub(crate) fn copy_states(
        &self,
        thread: &ThreadOrder,
        from: Option<End>,
        to: End,
        len: usize,
        own: Option<(&Arc<Mapping>, usize)>,
    ) {
        let undefined = from.and_then(|from| self.undefined_at(from, len)).unwrap_or_default();
        if let Some((mapping, at)) = own {
            let overwritten = if matches!(to, End::Host(_)) { HOST_UNDEFINED } else { UNDEFINED };
            mapping.note_copy(&(at..at + len), overwritten);
            self.mappings.mark_dirty(mapping, &(at..at + len));
        }
        match to {
            End::Device(device, address) => {
                let Some(space) = lock(&self.memory).space(device) else { return };
                for mut piece in space.pieces(address..address + len).filter(|_| own.is_none()) {
                    piece.change(|states| {
                        states.iter_mut().for_each(|it| *it = if *it == 0 { 0 } else { WRITTEN });
                    });
                    piece.authors.fill(0);
                }
                space.mark_undefined(address, &undefined);
            }
            End::Host(at) => {
                // To all other mappings of these bytes, a copy from a device is a write by the host.
                let bytes = at..at + len;
                let is_overwritten =
                    |it: &Mapping| it.copy().is_none() && it.clip(&bytes) == it.host;
                if self.mappings.read().on_host(&bytes).any(|it| is_overwritten(it)) {
                    self.mappings.change(|table| table.remove_former(&bytes, is_overwritten));
                }
                let table = self.mappings.read();
                let is_other =
                    |it: &&Arc<Mapping>| own.is_none_or(|(own, _)| !Arc::ptr_eq(own, it));
                for other in table.on_host(&bytes).filter(is_other) {
                    self.note_host_write(thread, other, &bytes, 0);
                }
                host::mark_undefined(table.on_host(&bytes), at, &undefined);
            }
        }
    }

    /// The offsets of the undefined bytes at the source of a copy.
    fn undefined_at(&self, source: End, len: usize) -> Option<Vec<Range<usize>>> {
        Some(match source {
            End::Host(at) => self
                .undefined_on_host(self.mappings.read().on_host(&(at..at + len)), &(at..at + len)),
            End::Device(device, at) => {
                let memory = lock(&self.memory);
                let (space, allocation) = (memory.space(device)?, memory.containing(device, at)?);
                let view = allocation.view + (at - allocation.bytes.start);
                drop(memory);
                undefined_offsets(&self.program, &space, at..at + len, view)
            }
        })
    }
}
