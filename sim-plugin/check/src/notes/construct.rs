//! A construct while it runs: its kernel's incidents, and all that it touches.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use simrun_events::Directive;
use simrun_events::findings::SourcePlace;

use super::memory::space_of;
use crate::device::Incident;
use crate::host::heap;
use crate::order::{self, Strand};
use crate::pair::table;
use crate::race::{Actor, Role, Run, Touch, Turn};
use crate::{Urgency, report, wording};

pub struct Construct {
    device: u32,
    pub directive: Directive,
    pub site: Option<SourcePlace>,
    /// Whether anything may be running beside it.
    is_traced: bool,
    /// The host bytes of its items that are to be copied, in the direction of its directive.
    copied: Vec<Range<usize>>,
    /// The host bytes of the mappings that it is the first data construct to hold, or the last.
    turned: Vec<Range<usize>>,
    touches: Vec<Touch>,
    turn: Option<Turn>,
}

impl Construct {
    pub fn begin(
        device: u32,
        directive: Directive,
        site: Option<SourcePlace>,
        strand: &mut Strand,
    ) -> Self {
        let is_traced = order::is_tracing() && order::is_known();
        if is_traced && directive == Directive::ExitData {
            strand.let_nowait_tasks_end();
        }
        let (copied, turned, touches) = Default::default();
        Self { device, directive, site, is_traced, copied, turned, touches, turn: None }
    }

    pub fn add_item(
        &mut self,
        base: usize,
        bytes: Range<usize>,
        (to, from): (bool, bool),
        name: Option<&str>,
    ) {
        let overlaps = |object: &Range<usize>| object.start < bytes.end && bytes.start < object.end;
        let object =
            heap::object_at(base).filter(overlaps).or_else(|| heap::object_at(bytes.start));
        let is_exceeded =
            |object: &Range<usize>| bytes.start < object.start || bytes.end > object.end;
        // A section that is only removed may be as long as it likes.
        let matters = to || from || self.directive != Directive::ExitData;
        if let Some(object) = object.filter(|it| matters && is_exceeded(it)) {
            // A copy back would overwrite whatever follows the object.
            let raw = wording::longer_than_object(&bytes, &object, name, &self.site, self.device);
            report(&raw, Urgency::Fatal);
        }
        if if self.directive == Directive::ExitData { from } else { to } {
            self.copied.push(bytes);
        }
    }

    /// Notes that this construct has taken or let go of a mapping.
    pub fn count(&mut self, device: u32, address: usize) {
        let table = table::read();
        let Some(pair) = table.on_device(device, address) else { return };
        let has_turned = match self.directive {
            Directive::EnterData => pair.holders.fetch_add(1, Relaxed) == 0,
            Directive::ExitData => {
                pair.holders.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)) == Ok(1)
            }
            _ => false,
        };
        self.turned.extend((has_turned && self.is_traced).then(|| pair.host.clone()));
    }

    /// Adds an access to a device's memory, or to the host's. Mapped data goes by its host address,
    /// since whether two constructs share one copy of it depends on their timing.
    pub fn touch(&mut self, device: Option<u32>, mut run: Run, role: Role) {
        let table = table::read();
        while self.is_traced && run.count > 0 {
            let mapped = device.and_then(|device| table.translate(device, run.start));
            let allocation = || {
                super::allocation_near(device?, run.start)
                    .filter(|it| it.bytes.contains(&run.start))
            };
            let (start, room) = match mapped {
                Some((pair, at)) => (at, pair.host.end - at),
                None => (run.start, allocation().map_or(usize::MAX, |it| it.bytes.end - run.start)),
            };
            let variable = mapped.map(|(pair, _)| &pair.variable).or_else(|| {
                let mut pairs = table.on_host(&(run.start..run.start + 1));
                pairs.find(|it| device.is_none() && it.device == self.device).map(|it| &it.variable)
            });
            let part = Run { start, ..run.split_off_first(room) };
            self.touches.push(Touch { device, run: part, role, variable: variable.cloned() });
        }
    }

    /// Drops the accesses to device memory that has been freed.
    pub fn forget(&mut self, bytes: &Range<usize>) {
        self.touches.retain(|touch| !bytes.contains(&touch.run.start));
    }

    pub fn launch(&mut self, strand: &mut Strand) {
        table::settle(self.device, strand.nowait_number());
        strand.note_start();
        crate::board::get().inspect(|board| _ = board.launches.fetch_add(1, Relaxed));
        self.turn = self.is_traced.then(Turn::take);
    }

    pub fn finish(&mut self) {
        for run in self.turn.take().map(Turn::end).unwrap_or_default() {
            self.touch(Some(self.device), run, Role::Kernel);
        }
        let incidents = space_of(self.device).map(Incident::take_all).unwrap_or_default();
        for incident in incidents {
            report(&wording::in_kernel(self.device, incident), Urgency::OnReturn);
        }
    }

    pub fn end(mut self, strand: &mut Strand) {
        if !self.is_traced {
            return;
        }
        // Whether a data construct really copies depends on the kernels that hold the data just then.
        let is_nowait = strand.nowait_number().is_some();
        let role = if is_nowait { Role::Copy } else { Role::Closing };
        let is_entry = self.directive == Directive::EnterData;
        self.turned.sort_unstable_by_key(|bytes| bytes.start);
        for bytes in self.copied.iter().filter(|_| is_nowait || !is_entry) {
            let after = self.turned.partition_point(|mapping| mapping.start <= bytes.start);
            if self.turned[..after].last().is_some_and(|mapping| mapping.contains(&bytes.start)) {
                let run = Run::whole(bytes.clone(), is_entry);
                self.touches.push(Touch { device: Some(self.device), run, role, variable: None });
            }
        }
        strand.submit(
            Actor::Construct { device: self.device, site: self.site, is_nowait },
            self.touches,
        );
    }
}
