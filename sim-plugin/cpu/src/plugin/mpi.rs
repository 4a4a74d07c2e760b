//! Shows the devices' memory to the library that stands before MPI.

use simrun_events::mpi::{self, DeviceMemory, RefusedBuffer};
use simrun_plugin_api::{DeviceAddr, Urgency};
use std::sync::Arc;

use super::findings;
use super::memory::{DeviceGroup, Memory};

static MEMORY: DeviceMemory = DeviceMemory { holds, view, note_written, refuse };

/// Has MPI's buffers looked for on these devices from now on, if the program uses MPI.
pub fn attach() {
    mpi::attach_devices(&simrun_sys::loaded::this_object().path().with_file_name(""), &MEMORY);
}

fn owner(address: usize) -> Option<Arc<Memory>> {
    let group = DeviceGroup::current().filter(|group| !group.generation.has_forked())?;
    // Without isolation, the host may have memory of its own among a device's unused addresses.
    let is_isolated = group.is_isolated_memory(address);
    group
        .members()
        .find(|it| it.owns(address) && (is_isolated || it.find(DeviceAddr(address), 1).is_some()))
}

extern "C" fn holds(address: usize) -> bool {
    owner(address).is_some()
}

extern "C" fn view(address: usize, len: usize) -> usize {
    owner(address)
        .and_then(|it| it.find(DeviceAddr(address), len))
        .map_or(0, |it| it.expose_provenance())
}

/// Only the checker keeps the state of these devices' bytes, and it hears of the write itself.
extern "C" fn note_written(_address: usize, _len: usize) {}

extern "C" fn refuse(buffer: &RefusedBuffer) {
    if let Some(memory) = owner(buffer.address) {
        buffer
            .finding(memory.classify(buffer.address))
            .send_or_print(findings::reporter(), Urgency::Fatal);
    }
}
