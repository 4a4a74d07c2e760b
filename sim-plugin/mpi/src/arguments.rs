//! Reads the arguments of a call of MPI, and collects the buffers that they describe.

use std::ffi::c_int;
use std::ops::ControlFlow;

use simrun_events::mpi;
use simrun_sys::intercept::Call;
use simrun_sys::{loaded, stack};

use crate::CHECKER;
use crate::abi::{Mpi, MpiHandle};
use crate::buffer::{Block, Buffer, Role};

/// A call's arguments, by their positions. Each position must be one that the routine's prototype has,
/// and each index of an array one that MPI itself is about to read.
pub struct Arguments<'a> {
    pub mpi: &'static Mpi,
    call: &'a Call,
    /// Whether this is the form of the routine whose counts have 64 bits, such as `MPI_Send_c`.
    is_large: bool,
    /// The buffers so far, each with the position of its address.
    pub buffers: Vec<(usize, Buffer)>,
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// Whoever gets the value must keep to the rule that the type's comment gives.
    pub unsafe fn new(mpi: &'static Mpi, call: &'a Call, is_large: bool) -> Self {
        Self { mpi, call, is_large, buffers: Vec::new() }
    }

    /// A pointer, an `MPI_Aint` or a handle.
    pub fn word(&self, position: usize) -> usize {
        // SAFETY: the promise to `new`.
        unsafe { self.call.argument(position) }
    }

    pub fn int(&self, position: usize) -> c_int {
        self.word(position) as c_int
    }

    pub fn count(&self, position: usize) -> isize {
        if self.is_large { self.word(position) as isize } else { self.int(position) as isize }
    }

    /// An element of an array of counts or displacements. A null array is left for MPI to refuse.
    pub fn count_at(&self, position: usize, index: usize) -> isize {
        match self.is_large {
            true => self.address_at(position, index),
            false => self.element::<c_int>(position, index) as isize,
        }
    }

    /// An element of an array of `MPI_Aint`.
    pub fn address_at(&self, position: usize, index: usize) -> isize {
        self.element(position, index)
    }

    pub fn handle_at(&self, position: usize, index: usize) -> MpiHandle {
        // SAFETY: the promise to `new`.
        unsafe { self.mpi.handle_at(self.word(position), index) }
    }

    fn element<T: Copy + Default>(&self, position: usize, index: usize) -> T {
        let array = self.word(position) as *const T;
        // SAFETY: the promise to `new`.
        if array.is_null() { T::default() } else { unsafe { *array.add(index) } }
    }

    pub fn is_in_place(&self, position: usize) -> bool {
        self.word(position) == self.mpi.abi.in_place
    }

    /// Whether a rank is a process, and not `MPI_PROC_NULL`.
    pub fn is_process(&self, position: usize) -> bool {
        self.int(position) != self.mpi.abi.proc_null
    }

    /// Adds the buffer whose address is at a position, unless it is empty or `MPI_IN_PLACE`.
    pub fn add(&mut self, position: usize, role: Role, blocks: impl IntoIterator<Item = Block>) {
        if !self.is_in_place(position) {
            let buffer = Buffer::new(self.mpi, self.word(position), role, blocks);
            self.buffers.extend(buffer.map(|buffer| (position, buffer)));
        }
    }

    /// Adds a buffer whose count and datatype follow its address.
    pub fn add_plain(&mut self, position: usize, role: Role) {
        self.add(position, role, [Block::new(self.count(position + 1), self.word(position + 2))]);
    }
}

/// The address in the program that a call returns to, past MPI's own interface for Fortran or C++.
pub fn programs_caller(call: &Call) -> usize {
    let is_mpis = |address| loaded::containing(address).is_some_and(|it| mpi::is_library(&it));
    let (mut caller, mut has_reached_call) = (call.caller(), false);
    if CHECKER.get().is_some() && is_mpis(caller) {
        stack::walk(|frame| {
            has_reached_call |= frame.resumes_at == caller;
            if !has_reached_call || is_mpis(frame.resumes_at) {
                return ControlFlow::Continue(());
            }
            caller = frame.resumes_at;
            ControlFlow::Break(())
        });
    }
    caller
}
