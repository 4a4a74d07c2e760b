//! `omp_target_memcpy` and its rectangular form, between any two devices or the host.

use std::sync::Arc;

use simrun_plugin_api::{DeviceAddr, HostAddr, Route};

use super::RoutineResult;
use crate::devices::{Active, Slot};
use crate::stream::Stream;
use crate::{Rect, Result, Runtime, VariableName, Work};

/// The most that a copy between two devices holds on the host at once.
const RELAY_BYTES: usize = 4 << 20;

/// One end of a copy, as the program gives it: the device number says what kind of address it is.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    device: i64,
    address: usize,
}

impl Location {
    /// # Safety
    /// If `device` means the host, the memory at `address` must be valid for the copy.
    pub unsafe fn new(device: i64, address: usize) -> Self {
        Self { device, address }
    }

    fn on_host(self) -> HostAddr {
        HostAddr(self.address)
    }

    fn on_device(self) -> DeviceAddr {
        DeviceAddr(self.address)
    }
}

impl Runtime {
    /// Copies a block, and waits for it.
    pub fn copy(&self, from: Location, to: Location, rect: &Rect) -> RoutineResult<()> {
        let slots = (self.routine_slot(from.device)?, self.routine_slot(to.device)?);
        if rect.is_empty() {
            return Ok(());
        }
        let (device, route) = match (self.activate_end(slots.0)?, self.activate_end(slots.1)?) {
            (None, None) => {
                copy_on_host(from.on_host(), to.on_host(), rect);
                return Ok(());
            }
            (None, Some(device)) => {
                (device, Route::ToDevice { from: from.on_host(), to: to.on_device() })
            }
            (Some(device), None) => {
                (device, Route::FromDevice { from: from.on_device(), to: to.on_host() })
            }
            (Some(source), Some(destination)) if source.number == destination.number => {
                (source, Route::OnDevice { from: from.on_device(), to: to.on_device() })
            }
            (Some(source), Some(destination)) => {
                let (from, to) = (from.on_device(), to.on_device());
                let describe = |_: Option<&()>| {
                    let (first, rows) = (rect.planes().next().unwrap_or_default(), rect.rows());
                    let len = rect.planes().count() * rows.bytes();
                    let (from, to) = (from + first.0, to + first.1);
                    Work::Exchange { from, to, destination: destination.number, len }
                };
                let exchange = || copy_between((source, from), (destination, to), rect);
                return Ok(source.work(describe, exchange)?);
            }
        };
        copy_rect(device, route, rect)?;
        Ok(())
    }

    /// Checks the device numbers of a copy that will run later.
    pub fn check_devices(&self, ends: [Location; 2]) -> RoutineResult<()> {
        ends.iter().try_for_each(|end| self.routine_slot(end.device).map(drop))
    }

    fn activate_end<'a>(&'a self, slot: Option<&'a Slot>) -> RoutineResult<Option<Active<'a>>> {
        slot.map_or(Ok(None), |slot| self.routine_device(slot))
    }
}

fn copy_on_host(from: HostAddr, to: HostAddr, rect: &Rect) {
    for (source, destination) in rect.runs() {
        // SAFETY: the makers of the two locations vouched for this memory.
        unsafe {
            (from + source).as_ptr::<u8>().copy_to((to + destination).as_ptr(), rect.rows().width)
        };
    }
}

/// False if the route is to a peer that the device cannot reach.
fn copy_rect(device: Active<'_>, route: Route, rect: &Rect) -> Result<bool> {
    let mut stream = Stream::new(device);
    let queued = (rect.planes())
        .map(|(from, to)| {
            stream.copy_rows(route.advanced(from, to), rect.rows(), VariableName::default())
        })
        .find(|outcome| *outcome != Ok(true));
    stream.finish(queued.unwrap_or(Ok(true))).map_err(|error| device.slot.blame(error))
}

fn copy_between(
    (source, from): (Active<'_>, DeviceAddr),
    (destination, to): (Active<'_>, DeviceAddr),
    rect: &Rect,
) -> Result<()> {
    let are_peers = Arc::ptr_eq(&source.slot.plugin, &destination.slot.plugin);
    if are_peers
        && copy_rect(source, Route::ToPeer { from, to, peer: destination.slot.index }, rect)?
    {
        return Ok(());
    }
    let width = rect.rows().width;
    let mut buffer = vec![0u8; width.min(RELAY_BYTES)];
    let relay = HostAddr::from_ptr(buffer.as_mut_ptr());
    for (from_offset, to_offset) in rect.runs() {
        for done in (0..width).step_by(RELAY_BYTES) {
            let piece = Rect::contiguous(RELAY_BYTES.min(width - done), 0, 0);
            copy_rect(
                source,
                Route::FromDevice { from: from + from_offset + done, to: relay },
                &piece,
            )?;
            copy_rect(
                destination,
                Route::ToDevice { from: relay, to: to + to_offset + done },
                &piece,
            )?;
        }
    }
    Ok(())
}
