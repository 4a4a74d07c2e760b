//! Allocations and mappings, as they come and go.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use simrun_events::findings::{POISON, SourcePlace, Variable};

use crate::board::Space;
use crate::pair::{OnDevice, Pair, is_poison, table};
use crate::state::{HOST_UNDEFINED, LIVE, UNDEFINED};
use crate::{hooks, host, lock};

/// How many freed allocations are remembered by name.
const REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Allocation {
    pub bytes: Range<usize>,
    pub view: usize,
    /// The mapping that it was made for.
    pub variable: Option<Variable>,
}

struct Memory {
    spaces: BTreeMap<u32, Space>,
    live: BTreeMap<(u32, usize), Allocation>,
    freed: VecDeque<Allocation>,
}

static MEMORY: Mutex<Memory> =
    Mutex::new(Memory { spaces: BTreeMap::new(), live: BTreeMap::new(), freed: VecDeque::new() });

/// Drops what a forked child knows of its parent's devices. False if another thread was using it.
pub fn forget_devices() -> bool {
    let Ok(mut memory) = MEMORY.try_lock() else { return false };
    (memory.spaces, memory.live, memory.freed) = Default::default();
    true
}

/// The address space of a device, once it has any memory.
pub fn space_of(device: u32) -> Option<Space> {
    lock(&MEMORY).spaces.get(&device).copied()
}

/// A device that runs in the program needs no second view of its memory.
fn learn_space(device: u32, address: usize, view: usize) -> Space {
    let space = if address == view { Space::PROGRAM } else { Space::of_process(device) };
    *lock(&MEMORY).spaces.entry(device).or_insert(space)
}

pub fn allocate(device: u32, bytes: Range<usize>, view: usize) {
    let space = learn_space(device, bytes.start, view);
    space.cover(bytes.clone(), true);
    space.pieces(bytes.clone()).for_each(|piece| piece.states.fill(LIVE | UNDEFINED));
    let middle = view + bytes.len() / 2;
    // SAFETY: the allocation is new. The device leaves out the middle of a very large one.
    unsafe {
        if !is_poison(middle..middle + 1) {
            (view as *mut u8).write_bytes(POISON, bytes.len());
        }
    }
    lock(&MEMORY).live.insert((device, bytes.start), Allocation { bytes, view, variable: None });
}

pub fn free(device: u32, address: usize) -> Option<Range<usize>> {
    let mut memory = lock(&MEMORY);
    let allocation = memory.live.remove(&(device, address))?;
    let (bytes, space) = (allocation.bytes.clone(), *memory.spaces.get(&device)?);
    if memory.freed.len() == REMEMBERED {
        memory.freed.pop_front();
    }
    memory.freed.push_back(allocation);
    drop(memory);
    space.clear(bytes.clone());
    Some(bytes)
}

/// The live allocation that an address lies in, or else nearest to.
pub fn allocation_near(device: u32, address: usize) -> Option<Allocation> {
    let memory = lock(&MEMORY);
    let before = memory.live.range((device, 0)..=(device, address)).next_back();
    let after = memory.live.range((device, address)..(device, usize::MAX)).next();
    let distance = |it: &&Allocation| {
        it.bytes.start.saturating_sub(address).max(address.saturating_sub(it.bytes.end))
    };
    before.into_iter().chain(after).map(|(_, it)| it).min_by_key(distance).cloned()
}

pub fn was_freed(address: usize) -> Option<Allocation> {
    lock(&MEMORY).freed.iter().rfind(|allocation| allocation.bytes.contains(&address)).cloned()
}

pub fn map(
    device: u32,
    host: Range<usize>,
    (address, view): (usize, usize),
    name: Option<&str>,
    site: Option<SourcePlace>,
) {
    let variable = Variable { name: name.map(Into::into), bytes: host.len(), mapped_at: site };
    let is_allocated =
        allocation_near(device, address).is_some_and(|it| it.bytes.contains(&address));
    if !is_allocated && !host::globals::is_declared(host.start) {
        return;
    }
    if let Some(allocation) = lock(&MEMORY).live.get_mut(&(device, address)) {
        allocation.variable = Some(variable.clone());
    }
    let (space, bytes) = (learn_space(device, address, view), address..address + host.len());
    let pair =
        Arc::new(Pair::new(host.clone(), device, variable, OnDevice { space, address, view }));
    if !is_allocated {
        space.cover(bytes.clone(), false);
        space.pieces(bytes).for_each(|piece| piece.states.fill(LIVE));
        host::globals::mark_changes(&pair, view);
    }
    table::change(|table| {
        // What was undefined on the host still is, but the new copy owes nothing to an older one.
        for earlier in table.on_host(&host).filter(|it| it.has_any(&host, HOST_UNDEFINED)) {
            earlier.visit(&host, |at, old| {
                pair.visit(&(at..at + old.len()), |from, new| {
                    new.iter_mut()
                        .zip(&old[from - at..])
                        .for_each(|(new, old)| *new |= old & HOST_UNDEFINED);
                });
            });
        }
        table.insert(Arc::clone(&pair));
    });
    pair.mark_dirty(&host);
}

pub fn unmap(device: u32, address: usize) {
    let found = table::change(|table| {
        let has_host = table.has_host(table.on_device(device, address)?);
        Some((table.remove(device, address)?, has_host))
    });
    let Some((pair, has_host)) = found else { return };
    if host::globals::is_declared(pair.host.start) {
        pair.copy().inspect(|copy| copy.space.clear(address..address + pair.host.len()));
        return;
    }
    // Unless `free` is ours, a remnant could be taken for the next object at its address.
    if let Some(remnant) = (has_host && hooks::is_in_front()).then(|| pair.remnant()).flatten() {
        table::change(|table| table.insert(Arc::new(remnant)));
    }
}
