//! What a copy or a fill does to the states at its two ends.

use std::ops::Range;
use std::sync::Arc;

use simrun_events::Directive;

use super::Construct;
use super::memory::{allocation_near, space_of};
use crate::order::Strand;
use crate::pair::{Pair, table};
use crate::race::{Role, Run};
use crate::state::{DEVICE_NEWER, HOST_NEWER, HOST_UNDEFINED, HOST_WROTE, UNDEFINED, WRITTEN};
use crate::{device, host};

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

/// A copy, or a fill if it comes from nowhere. Outside a construct, it is a routine's.
pub fn copy(
    from: Option<End>,
    to: End,
    len: usize,
    construct: Option<&mut Construct>,
    strand: &mut Strand,
) {
    let is_routine = construct.is_none();
    let (device, address, host) = match (from, to) {
        (Some(End::Host(host)), End::Device(device, address))
        | (Some(End::Device(device, address)), End::Host(host)) => (device, address, Some(host)),
        (_, End::Device(device, address)) => (device, address, None),
        (_, End::Host(_)) => return,
    };
    // A construct's copy may go through a buffer, to leave attached pointers alone.
    let own = table::read().translate(device, address).map(|(pair, at)| (Arc::clone(pair), at));
    let own = own.filter(|(_, at)| host.is_some_and(|host| !is_routine || host == *at));
    let in_place = |end| match (end, &own) {
        (End::Host(_), Some((_, at))) => End::Host(*at),
        _ => end,
    };
    let (from, to) = (from.map(in_place), in_place(to));
    let changes_host = own
        .as_ref()
        .is_none_or(|(pair, at)| pair.has_any(&(*at..at + len), DEVICE_NEWER | UNDEFINED));

    let undefined = from.map(|from| undefined_runs(from, len)).unwrap_or_default();
    match (to, &own) {
        (End::Device(..), Some((pair, at))) => reconcile(pair, *at..at + len, UNDEFINED),
        (End::Device(device, address), None) => {
            let pieces =
                space_of(device).into_iter().flat_map(|it| it.pieces(address..address + len));
            pieces
                .flat_map(|piece| piece.states)
                .filter(|it| **it != 0)
                .for_each(|it| *it = WRITTEN);
        }
        (End::Host(at), _) => {
            arrive_on_host(at..at + len, own.as_ref().map(|(pair, _)| pair), strand)
        }
    }
    match to {
        End::Device(device, address) => {
            space_of(device).inspect(|space| device::mark_undefined(*space, address, &undefined));
        }
        End::Host(at) => {
            host::mark_undefined(table::read().on_host(&(at..at + len)), at, &undefined)
        }
    }

    let is_explicit = construct.as_ref().is_none_or(|it| it.directive == Directive::Update);
    let role = if is_explicit { Role::Copy } else { Role::Mapping };
    let ends = from.map(|from| (from, false)).into_iter().chain([(to, true)]);
    let touches = ends.filter_map(|(end, is_write)| match end {
        // A kernel's private copy comes from a buffer, or from its task's own memory.
        End::Host(_) if own.is_none() && !is_routine => None,
        // Copying back what the device has not changed harms only a write of the host's.
        End::Host(at) => Some((None, Run::whole(at..at + len, is_write && changes_host), role)),
        End::Device(..) if !is_explicit => None,
        End::Device(device, at) => Some((Some(device), Run::whole(at..at + len, is_write), role)),
    });
    match construct {
        Some(construct) => {
            touches.for_each(|(device, run, role)| construct.touch(device, run, role))
        }
        None => {
            let mut routine = Construct::begin(device, Directive::Update, None, strand);
            touches.for_each(|(device, run, role)| routine.touch(device, run, role));
            routine.end(strand);
        }
    }
}

fn undefined_runs(end: End, len: usize) -> Vec<Range<usize>> {
    match end {
        End::Host(at) => {
            host::undefined_runs(table::read().on_host(&(at..at + len)), &(at..at + len))
        }
        End::Device(device, at) => {
            let allocation = allocation_near(device, at).filter(|it| it.bytes.contains(&at));
            let found = allocation.zip(space_of(device)).map(|(allocation, space)| {
                let view = allocation.view + (at - allocation.bytes.start);
                device::undefined_runs(space, at..at + len, Some(view))
            });
            found.unwrap_or_default()
        }
    }
}

/// The two sides of a pair agree again.
fn reconcile(pair: &Arc<Pair>, bytes: Range<usize>, also_clear: u8) {
    pair.change(&bytes, HOST_NEWER | HOST_WROTE | DEVICE_NEWER | also_clear, 0);
    pair.mark_dirty(&bytes);
}

/// To all other pairs of these bytes, a copy from a device is a write by the host.
fn arrive_on_host(bytes: Range<usize>, own: Option<&Arc<Pair>>, strand: &Strand) {
    let pairs: Vec<_> = table::read().on_host(&bytes).cloned().collect();
    for pair in pairs.iter().filter(|pair| own.is_none_or(|own| !Arc::ptr_eq(own, pair))) {
        if pair.copy().is_none() && pair.clip(&bytes) == pair.host {
            table::change(|table| table.drop_remnants(&pair.host));
        } else {
            pair.host_wrote(&bytes, strand.tasks_not_waiting());
        }
    }
    own.inspect(|own| reconcile(own, bytes, HOST_UNDEFINED));
}
