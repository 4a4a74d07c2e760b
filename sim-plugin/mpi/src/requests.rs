//! Follows non-blocking and persistent operations, whose writes count when a later call completes them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use simrun_sys::intercept::{Call, Hook};
use simrun_sys::lock;

use crate::abi::{Mpi, MpiHandle};
use crate::arguments::programs_caller;
use crate::buffer::Buffer;

struct Operation {
    buffers: Vec<Buffer>,
    is_persistent: bool,
    is_active: bool,
}

/// The operations of each request. Those that were complete from the start may share one handle.
static OPERATIONS: Mutex<BTreeMap<MpiHandle, Vec<Operation>>> = Mutex::new(BTreeMap::new());

/// Notes a new request.
pub fn add(request: MpiHandle, buffers: Vec<Buffer>, is_persistent: bool) {
    if buffers.iter().any(|buffer| is_persistent || buffer.is_written()) {
        put_back(request, [Operation { buffers, is_persistent, is_active: !is_persistent }]);
    }
}

/// Takes a request's operations out of the table. Once MPI has freed the request, another thread may
/// get its handle, so they must not be in the table during a call that may complete it.
fn take(request: MpiHandle) -> Vec<Operation> {
    lock(&OPERATIONS).remove(&request).unwrap_or_default()
}

fn put_back(request: MpiHandle, operations: impl IntoIterator<Item = Operation>) {
    for operation in operations {
        lock(&OPERATIONS).entry(request).or_default().push(operation);
    }
}

/// The statuses that a call fills. If the program wants none, the hook lends it some.
pub struct Statuses {
    mpi: &'static Mpi,
    address: usize,
    _lent: Vec<u64>,
}

impl Statuses {
    /// # Safety
    /// The argument at `position` must be for `count` statuses, and the value must outlast the call.
    pub unsafe fn new(mpi: &'static Mpi, call: &mut Call, position: usize, count: usize) -> Self {
        let mut lent = Vec::new();
        // SAFETY: the caller's promise.
        let address = unsafe {
            if call.argument(position) == mpi.abi.status_ignore {
                lent.resize((count * mpi.abi.status_bytes).div_ceil(8), 0);
                call.set_argument(position, lent.as_mut_ptr() as usize);
            }
            call.argument(position)
        };
        Self { mpi, address, _lent: lent }
    }

    /// # Safety
    /// The call must have filled that status.
    pub unsafe fn received_bytes(&self, index: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.mpi.received_bytes(self.address + index * self.mpi.abi.status_bytes) }
    }
}

/// Where a routine finds its requests.
#[derive(Clone, Copy)]
enum Requests {
    /// Its first argument is one.
    Value,
    /// Its first argument points to one.
    Pointer,
    /// Its first two arguments are a count and an array.
    Array,
}

impl Requests {
    /// # Safety
    /// The call must take its requests in this way.
    unsafe fn read(self, mpi: &Mpi, call: &Call) -> Vec<MpiHandle> {
        // SAFETY: the caller's promise. A null pointer is left for MPI to refuse.
        unsafe {
            let first = call.argument(0);
            let (array, count) = match self {
                Self::Value => ((&raw const first).expose_provenance(), 1),
                Self::Pointer => (first, 1),
                Self::Array => (call.argument(1), first as c_int),
            };
            (0..count)
                .take_while(|_| array != 0)
                .map(|index| mpi.handle_at(array, index as usize))
                .collect()
        }
    }
}

/// Which requests a routine has completed, by the positions of the arguments that say so.
#[derive(Clone, Copy)]
enum Completed {
    All { flag: Option<usize> },
    One { index: usize },
    Some { count: usize, indices: usize },
}

/// The hook for a routine that starts, completes or frees requests, by its name in lower case.
pub fn hook(mpi: &'static Mpi, name: &str) -> Option<Hook> {
    use Requests::*;
    let (requests, completed, statuses) = match name {
        // SAFETY: these are the standard's prototypes.
        "start" | "startall" | "request_free" => unsafe {
            return Some(match name {
                "start" => Box::new(move |call| start(Pointer.read(mpi, call), call)),
                "startall" => Box::new(move |call| start(Array.read(mpi, call), call)),
                _ => Box::new(move |call| free(Pointer.read(mpi, call), call)),
            });
        },
        "wait" => (Pointer, Completed::All { flag: None }, 1),
        "test" => (Pointer, Completed::All { flag: Some(1) }, 2),
        "request_get_status" => (Value, Completed::All { flag: Some(1) }, 2),
        "waitall" => (Array, Completed::All { flag: None }, 2),
        "testall" => (Array, Completed::All { flag: Some(2) }, 3),
        "waitany" => (Array, Completed::One { index: 2 }, 3),
        "testany" => (Array, Completed::One { index: 2 }, 4),
        "waitsome" | "testsome" => (Array, Completed::Some { count: 2, indices: 3 }, 4),
        _ => return None,
    };
    // SAFETY: these are the standard's prototypes.
    Some(Box::new(move |call| unsafe {
        complete(mpi, call, requests.read(mpi, call), completed, statuses)
    }))
}

fn start(requests: Vec<MpiHandle>, call: &Call) {
    let caller = programs_caller(call);
    for request in requests {
        let mut operations = take(request);
        for operation in &mut operations {
            operation.is_active = true;
            operation.buffers.iter().for_each(|buffer| buffer.note_start(caller));
        }
        put_back(request, operations);
    }
}

/// Nothing will say when an active operation ends, so its writes count now.
fn free(requests: Vec<MpiHandle>, call: &Call) {
    requests.into_iter().for_each(|request| end(&mut take(request), || None, call));
}

fn end(operations: &mut Vec<Operation>, received: impl Fn() -> Option<usize>, call: &Call) {
    for operation in operations.iter_mut() {
        if std::mem::take(&mut operation.is_active) {
            operation
                .buffers
                .iter()
                .for_each(|buffer| buffer.note_end(&received, programs_caller(call)));
        }
    }
    operations.retain(|operation| operation.is_persistent);
}

/// # Safety
/// The call must be one that completes these requests, and its last argument must be at `statuses`.
unsafe fn complete(
    mpi: &'static Mpi,
    call: &mut Call,
    requests: Vec<MpiHandle>,
    completed: Completed,
    statuses: usize,
) {
    let mut operations: Vec<_> = requests.iter().map(|request| take(*request)).collect();
    if operations.iter().all(Vec::is_empty) {
        return;
    }
    // SAFETY: the caller's promise. The results are read only if the call has succeeded.
    unsafe {
        let (arguments, statuses) =
            (statuses + 1, Statuses::new(mpi, call, statuses, requests.len()));
        let has_succeeded = call.forward_unhooked(arguments) as c_int == 0;
        let int = |position, index| *(call.argument(position) as *const c_int).add(index);
        let all = 0..requests.len() as c_int;
        // The statuses are in the order of these indices. `MPI_UNDEFINED` is negative, and so is none.
        let indices: Vec<_> = match completed {
            // Taking them all for complete may miss a finding, but makes no false one.
            _ if !has_succeeded => all.collect(),
            Completed::All { flag } => {
                all.filter(|_| flag.is_none_or(|flag| int(flag, 0) != 0)).collect()
            }
            Completed::One { index } => vec![int(index, 0)],
            Completed::Some { count, indices } => {
                (0..int(count, 0)).map(|at| int(indices, at as usize)).collect()
            }
        };
        for (status, index) in indices.into_iter().enumerate() {
            let received = || has_succeeded.then(|| statuses.received_bytes(status))?;
            operations.get_mut(index as usize).into_iter().for_each(|it| end(it, received, call));
        }
    }
    requests.into_iter().zip(operations).for_each(|(request, left)| put_back(request, left));
}
