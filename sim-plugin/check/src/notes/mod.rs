//! Follows the runtime's events.

mod construct;
mod copies;
mod memory;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use construct::Construct;
use copies::End;
pub use memory::{Allocation, allocation_near, forget_devices, was_freed};
use simrun_events::checker::{self, Runtime};
use simrun_events::findings::SourcePlace;
use simrun_events::{Clause, DeviceEvent, Event, Mapping, Work};
use simrun_plugin_api::{DeviceAddr, MemoryKind, Route, Rows};

use crate::thread::{self, Thread};
use crate::{RUNTIME, host};

/// The devices whose whole history the checker has seen. One that was numbered before a library brought
/// the checker along has allocations that it knows nothing of.
static IS_FOLLOWED: [AtomicBool; 256] = [const { AtomicBool::new(false) }; _];

/// A thread's copies and fills that may not have arrived yet. They count once it has waited for them.
#[derive(Default)]
pub struct Queued {
    /// The ends and the shape of each. A fill comes from nowhere.
    copies: Vec<(Option<End>, End, Rows)>,
    /// The device that this thread's latest copy between two devices goes to.
    peer: u32,
}

/// # Safety
/// The bytes must be valid.
pub unsafe extern "C" fn receive(bytes: *const u8, len: usize, runtime: &'static Runtime) {
    RUNTIME.get_or_init(|| runtime);
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    if thread::IS_OFF.load(Relaxed)
        && let Some(Event::Device(_, DeviceEvent::Began(..))) = checker::decode(bytes)
    {
        crate::wording::give_up(format_args!(
            "check this process: it was forked while another thread was busy"
        ));
    }
    let take = |thread: &mut Thread| match checker::decode(bytes).expect("the versions agree") {
        Event::Registered { variables, .. } => {
            variables.into_iter().for_each(|(host, len)| host::globals::declare(host.0, len));
        }
        Event::Device(device, event) => take(thread, device, event, runtime),
        _ => {}
    };
    thread::keeping_errno(|| thread::with(take));
}

fn take(thread: &mut Thread, device: u32, event: DeviceEvent<'_>, runtime: &Runtime) {
    use DeviceEvent::*;
    let Thread { construct, strand, queued, .. } = thread;
    // A queue runs in order, so a kernel also finds all that was queued before it.
    if let Synced(true) | Starting(Work::Kernel(..)) = event {
        for (from, to, Rows { width, count, from_pitch, to_pitch }) in queued.copies.drain(..) {
            for row in 0..count {
                let from = from.map(|from| from.advanced(row * from_pitch));
                copies::copy(from, to.advanced(row * to_pitch), width, construct.as_mut(), strand);
            }
        }
    }
    let is_followed = IS_FOLLOWED.get(device as usize);
    let view = |address: DeviceAddr, len| {
        let view = is_followed?.load(Relaxed).then(|| (runtime.view)(device, address, len))?;
        (!view.is_null()).then_some(view.0)
    };
    let here = |address: DeviceAddr| End::Device(device, address.0);
    match (event, construct.as_mut()) {
        (Numbered(_), _) => is_followed.into_iter().for_each(|it| it.store(true, Relaxed)),
        (Began(directive, site, items), _) => {
            let site = site.place().map(|(file, line)| SourcePlace { file: file.into(), line });
            let construct = construct.insert(Construct::begin(device, directive, site, strand));
            for item in items.iter().filter(|item| item.len > 0) {
                let directions = match item.clause {
                    Clause::To => (true, false),
                    Clause::From => (false, true),
                    Clause::ToFrom => (true, true),
                    Clause::Alloc | Clause::Delete => (false, false),
                    _ => continue,
                };
                let (bytes, name) = (item.begin.0..item.begin.0 + item.len, item.name.expression());
                construct.add_item(item.base.0, bytes, directions, name.as_deref());
            }
        }
        (Starting(Work::Kernel(..)), Some(construct)) => construct.launch(strand),
        (Finished(Work::Kernel(..)) | Failed(Work::Kernel(..)), Some(construct)) => {
            construct.finish()
        }
        (Ended(_), _) => construct.take().into_iter().for_each(|it| it.end(strand)),
        (Synced(false), _) => queued.copies.clear(),
        (Finished(Work::Allocate { kind: MemoryKind::Device, address, len, .. }), _) => {
            if let Some(view) = view(address, len) {
                memory::allocate(device, address.0..address.0 + len, view);
            }
        }
        // This must come before the memory is free for another thread to get.
        (Starting(Work::Free(address)), construct) => {
            let Some(bytes) = memory::free(device, address.0) else { return };
            construct.into_iter().for_each(|construct| construct.forget(&bytes));
            strand.forget(bytes);
        }
        (Mapped(Mapping { host, device: address, len, name, .. }), construct) => {
            let Some(view) = view(address, len) else { return };
            let site = construct.as_ref().and_then(|construct| construct.site.clone());
            let name = name.expression();
            memory::map(device, host.0..host.0 + len, (address.0, view), name.as_deref(), site);
            construct.into_iter().for_each(|construct| construct.count(device, address.0));
        }
        (Counted(mapping), Some(construct)) => construct.count(device, mapping.device.0),
        (Unmapped(mapping), _) => memory::unmap(device, mapping.device.0),
        (Starting(Work::Exchange { destination, .. }), _) => queued.peer = destination,
        (Finished(Work::Copy(route, rows, _)), _) => {
            let (from, to) = match route {
                Route::ToDevice { from, to } => (End::Host(from.0), here(to)),
                Route::FromDevice { from, to } => (here(from), End::Host(to.0)),
                Route::OnDevice { from, to } => (here(from), here(to)),
                Route::ToPeer { from, to, .. } => (here(from), End::Device(queued.peer, to.0)),
            };
            queued.copies.push((Some(from), to, rows));
        }
        (Finished(Work::Fill { address, len, .. }), _) => {
            queued.copies.push((None, here(address), Rows::one(len)));
        }
        _ => {}
    }
}
