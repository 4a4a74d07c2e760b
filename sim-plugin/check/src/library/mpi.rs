//! Takes the buffers of MPI's calls from `libsimrun_mpi.so`.

use simrun_events::checker::BufferUse;
use simrun_events::mpi::{self, Checker};
use simrun_sys::loaded::{self, Object};

use crate::instance::{ENGINE, keeping_errno, with_thread};

static CHECKER: Checker = Checker { watches, on_host, on_device };

/// Starts listening, if the program uses MPI.
pub fn attach() {
    mpi::attach_checker(&loaded::this_object().path().with_file_name(""), &CHECKER);
}

/// Whether an object is MPI or lies below it. Its input and output are MPI's calls all over again.
pub fn is_part_of_mpi(object: &Object) -> bool {
    const STARTS: [&str; 9] = [
        "libopen-",
        "mca_",
        "libmca_",
        "libpmi",
        "libfabric",
        "libucp",
        "libucs",
        "libuct",
        "libucm",
    ];
    mpi::is_library(object) || object.is_named(&STARTS)
}

extern "C" fn watches(address: usize, len: usize) -> bool {
    ENGINE.watches(address, len)
}

extern "C" fn on_host(address: usize, len: usize, how: BufferUse, caller: usize) {
    super::hook::uses(address, len, how, caller);
}

unsafe extern "C" fn on_device(
    pieces: *const [usize; 2],
    count: usize,
    how: BufferUse,
    caller: usize,
) {
    // SAFETY: the library passes that many pieces.
    let pieces = unsafe { std::slice::from_raw_parts(pieces, count) };
    let pieces: Vec<_> = pieces.iter().map(|&[start, end]| start..end).collect();
    keeping_errno(|| {
        with_thread(|it| ENGINE.library_access_on_device(&mut it.state, &pieces, how, caller))
    });
}
