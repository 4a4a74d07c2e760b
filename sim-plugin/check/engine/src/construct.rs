//! A construct while it runs, and the accesses that will make up its segment.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use simrun_events::Directive;
use simrun_sys::lock;

use crate::allocations::DeviceMemory;
use crate::clauses::Clauses;
use crate::device::SharedMemory;
use crate::history::{Accesses, Actor, Role};
use crate::mapping::Mapping;
use crate::runs::Run;
use crate::table::Table;

pub struct Construct {
    pub device: u32,
    pub clauses: Arc<Clauses>,
    /// Whether anything may run concurrently with it, so that its accesses are recorded.
    pub is_recorded: bool,
    /// The memory in which its kernel is recording accesses just now.
    pub recording_in: Option<SharedMemory>,
    /// The host bytes of its items that are to be copied, in the direction of its directive.
    pub copied: Vec<Range<usize>>,
    /// The host bytes of the mappings that it is the first data construct to hold, or the last.
    outermost: Vec<Range<usize>>,
    accesses: Vec<Accesses>,
}

impl Construct {
    pub fn new(device: u32, clauses: Clauses, is_recorded: bool) -> Self {
        let (recording_in, copied, outermost, accesses) = Default::default();
        Self {
            device,
            clauses: clauses.into(),
            is_recorded,
            recording_in,
            copied,
            outermost,
            accesses,
        }
    }

    /// Notes that this construct has taken or released a reference to a mapping.
    pub fn count(&mut self, mapping: &Mapping) {
        let is_outermost = match self.clauses.directive {
            Directive::EnterData => mapping.holders.fetch_add(1, Relaxed) == 0,
            Directive::ExitData => {
                mapping.holders.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)) == Ok(1)
            }
            _ => false,
        };
        self.outermost.extend((is_outermost && self.is_recorded).then(|| mapping.host.clone()));
    }

    /// Adds accesses to a device's memory, or to the host's. Mapped data goes by its host address,
    /// because it depends on their timing whether two constructs share one device copy of it.
    pub fn record(
        &mut self,
        (table, memory): (&Table, &Mutex<DeviceMemory>),
        device: Option<u32>,
        mut run: Run,
        role: Role,
    ) {
        while self.is_recorded && run.count > 0 {
            let mapped = device.and_then(|device| table.translate(device, run.start));
            let allocated = || Some(lock(memory).containing(device?, run.start)?.bytes.end);
            let (start, room) = match mapped {
                Some((mapping, at)) => (at, mapping.host.end - at),
                None => (run.start, allocated().map_or(usize::MAX, |end| end - run.start)),
            };
            let mapping = mapped.map(|(mapping, _)| mapping).or_else(|| {
                let mut mappings = table.on_host(&(run.start..run.start + 1));
                mappings.find(|it| device.is_none() && it.device == self.device)
            });
            let variable = mapping.map(|it| it.variable.clone());
            let run = Run { start, ..run.split_off_first(room) };
            self.accesses.push(Accesses { device, run, role, variable });
        }
    }

    /// Drops the accesses to device memory that has been freed.
    pub fn forget(&mut self, bytes: &Range<usize>) {
        self.accesses.retain(|it| !bytes.contains(&it.run.start));
    }

    /// The actor and the accesses of its segment.
    pub fn into_segment(mut self, is_nowait: bool) -> (Actor, Vec<Accesses>) {
        // Whether a data construct really copies depends on the kernels that hold the data just then,
        // so the outermost one counts as copying whatever it did in this run.
        let role = if is_nowait { Role::Copy } else { Role::RegionEnd };
        let is_entry = self.clauses.directive == Directive::EnterData;
        self.outermost.sort_unstable_by_key(|bytes| bytes.start);
        for bytes in self.copied.iter().filter(|_| is_nowait || !is_entry) {
            let after = self.outermost.partition_point(|mapping| mapping.start <= bytes.start);
            if self.outermost[..after].last().is_some_and(|mapping| mapping.contains(&bytes.start))
            {
                let run = Run::whole(bytes.clone(), is_entry);
                self.accesses.push(Accesses {
                    device: Some(self.device),
                    run,
                    role,
                    variable: None,
                });
            }
        }
        (self.actor(is_nowait), self.accesses)
    }

    pub fn actor(&self, is_nowait: bool) -> Actor {
        Actor::Construct { device: self.device, site: self.clauses.site.clone(), is_nowait }
    }
}

/// One end of a copy.
#[derive(Clone, Copy, Debug)]
pub enum End {
    Host(usize),
    /// An address on the device with this number.
    Device(u32, usize),
}

impl End {
    pub fn advanced(self, bytes: usize) -> Self {
        match self {
            Self::Host(at) => Self::Host(at + bytes),
            Self::Device(device, at) => Self::Device(device, at + bytes),
        }
    }
}
