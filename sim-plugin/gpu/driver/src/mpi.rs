//! Shows the virtual GPUs' memory to the library that stands before MPI.

use simrun_events::findings::RawFinding;
use simrun_events::mpi::{self, DeviceMemory, RefusedBuffer};
use simrun_plugin_api::Urgency;

use crate::driver::MEMORY;
use crate::findings::{self, kind_of, variable_at};

static GPUS: DeviceMemory = DeviceMemory { holds, view, note_written, refuse };

/// Has MPI's buffers looked for on the GPUs from now on, if the program uses MPI.
pub fn attach() {
    mpi::attach_devices(&simrun_sys::loaded::this_object().path().with_file_name(".."), &GPUS);
}

extern "C" fn holds(address: usize) -> bool {
    findings::is_on_device(&address)
}

extern "C" fn view(address: usize, len: usize) -> usize {
    MEMORY.view(address, len).map_or(0, |view| view.as_ptr().expose_provenance())
}

extern "C" fn note_written(address: usize, len: usize) {
    MEMORY.view(address, len).inspect(|view| view.note_written(len, None));
}

extern "C" fn refuse(buffer: &RefusedBuffer) {
    let place = MEMORY.locate(buffer.address);
    let raw = buffer.finding(kind_of(buffer.address, &place, None));
    crate::memory::with_mapping(RawFinding { variable: variable_at(&place), ..raw })
        .send_or_print(findings::REPORTER.get().copied(), Urgency::Fatal);
}
