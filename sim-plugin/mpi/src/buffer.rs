//! The memory that one argument of a call stands for, on the host or on a virtual device.

use std::ops::Range;
use std::sync::OnceLock;

use simrun_events::checker::BufferUse;
use simrun_events::mpi::{self, DeviceMemory, RefusedBuffer};

use crate::abi::{Mpi, MpiHandle};
use crate::type_map::{Measures, TypeMap};
use crate::{CHECKER, DEVICES, IS_GPU_AWARE};

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It passes the bytes on.
    Send,
    /// It combines their values with others.
    Reduce,
    /// It writes them all.
    Fill,
    /// It writes as many of them as its status says.
    Receive,
    /// MPI needs to reach them, but what it does with them, or when, is not followed.
    Expose,
}

/// Some elements in a row.
#[derive(Clone, Copy)]
pub struct Block {
    pub count: isize,
    pub datatype: MpiHandle,
    /// Its distance from the buffer's address is the sum of so many elements and so many bytes.
    pub elements_before: isize,
    pub bytes_before: isize,
}

impl Block {
    pub fn new(count: isize, datatype: MpiHandle) -> Self {
        Self { count, datatype, elements_before: 0, bytes_before: 0 }
    }
}

pub struct Buffer {
    /// The address that the program has given.
    address: usize,
    role: Role,
    /// The addresses from its lowest byte to its highest.
    span: Range<usize>,
    bytes: TypeMap,
    /// The size of its values, if it is made of one predefined datatype.
    element: Option<usize>,
    device: Option<&'static DeviceMemory>,
}

fn device_at(address: usize) -> Option<&'static DeviceMemory> {
    DEVICES.iter().filter_map(OnceLock::get).copied().find(|it| (it.holds)(address))
}

impl Buffer {
    /// Gives nothing for a buffer that is empty, or that concerns neither the checker nor a device.
    pub fn new(
        mpi: &Mpi,
        address: usize,
        role: Role,
        blocks: impl IntoIterator<Item = Block>,
    ) -> Option<Self> {
        let measure = |block: Block| {
            let measures = mpi.measures(block.datatype).filter(|it| it.size > 0)?;
            Some((
                block.elements_before.wrapping_mul(measures.extent) + block.bytes_before,
                block,
                measures,
            ))
        };
        // The datatype of an empty block need not be valid.
        let blocks: Vec<_> =
            blocks.into_iter().filter(|it| it.count > 0).filter_map(measure).collect();
        let spans = blocks.iter().map(|&(offset, Block { count, .. }, measures)| {
            let Measures { extent, lowest, true_extent, .. } = measures;
            let (first, reach) =
                (address.wrapping_add_signed(offset + lowest), (count - 1).wrapping_mul(extent));
            first.wrapping_add_signed(reach.min(0))
                ..first.wrapping_add_signed(reach.max(0) + true_extent)
        });
        let span = spans.reduce(|all, it| all.start.min(it.start)..all.end.max(it.end))?;
        let device = device_at(span.start).or_else(|| device_at(span.end.wrapping_sub(1)));
        if device.is_none() && CHECKER.get().is_none() {
            return None;
        }
        let part = |&(offset, block, measures): &(isize, Block, Measures)| {
            Some((
                offset,
                mpi.type_map(block.datatype)?.repeated(block.count as usize, measures.extent),
            ))
        };
        let bytes = TypeMap::List(blocks.iter().map(part).collect::<Option<_>>()?);
        let (_, Block { datatype, .. }, Measures { size, .. }) = blocks[0];
        let element = (role == Role::Reduce && mpi.is_predefined(datatype)).then_some(size);
        Some(Self { address, role, span, bytes, element, device })
    }

    /// The address to give to MPI. Device memory that it must not have is a finding.
    pub fn address_for_mpi(&self) -> usize {
        let Some(device) = self.device else { return self.address };
        let shift = |bytes: &Range<usize>| {
            let view = (device.view)(bytes.start, bytes.len());
            (view != 0).then(|| view.wrapping_sub(bytes.start))
        };
        // A datatype may take in several objects, so a span that is not in one is no mistake yet.
        let is_one_object = shift(&self.span).is_some();
        let pieces = if is_one_object { vec![self.span.clone()] } else { self.pieces(usize::MAX) };
        let mut shifts = pieces.iter().map(|bytes| {
            if !(device.holds)(bytes.start) {
                return 0;
            }
            let (shift, is_gpu_aware) = (shift(bytes), *IS_GPU_AWARE);
            // Memory that needs no shift is the host's as well, as it is without isolation.
            if shift.is_none_or(|shift| shift != 0 && !is_gpu_aware) {
                let (address, len, is_write) = (bytes.start, bytes.len(), self.is_written());
                (device.refuse)(&RefusedBuffer { address, len, is_write, is_gpu_aware });
            }
            shift.unwrap_or(0)
        });
        let first = shifts.next().unwrap_or(0);
        if shifts.any(|shift| shift != first) {
            mpi::stop_untested(
                "one buffer of this MPI call takes in several objects, of which some are on a device, and the virtual device cannot pass that to MPI: send each object by itself",
            );
        }
        self.address.wrapping_add(first)
    }

    pub fn is_written(&self) -> bool {
        matches!(self.role, Role::Fill | Role::Receive)
    }

    /// Reports what an operation reads, as it starts.
    pub fn note_start(&self, caller: usize) {
        if matches!(self.role, Role::Send | Role::Reduce) {
            let how =
                self.element.map_or(BufferUse::Copy, |element| BufferUse::Compute { element });
            self.report(how, usize::MAX, caller);
        }
    }

    /// Reports what an operation has written. `received` gives the number of bytes in its status.
    pub fn note_end(&self, received: impl Fn() -> Option<usize>, caller: usize) {
        if self.is_written() {
            let limit = (self.role == Role::Receive).then(received).flatten().unwrap_or(usize::MAX);
            if let Some(device) = self.device {
                self.pieces(limit).iter().for_each(|it| (device.note_written)(it.start, it.len()));
            }
            self.report(BufferUse::Write, limit, caller);
        }
    }

    fn report(&self, how: BufferUse, limit: usize, caller: usize) {
        let Some(checker) = CHECKER.get() else { return };
        if self.device.is_some() {
            let pieces: Vec<_> =
                self.pieces(limit).into_iter().map(|it| [it.start, it.end]).collect();
            // SAFETY: the pointer leads to that many pieces.
            unsafe { (checker.on_device)(pieces.as_ptr(), pieces.len(), how, caller) };
        } else if (checker.watches)(self.span.start, self.span.len()) {
            for piece in self.pieces(limit) {
                (checker.on_host)(piece.start, piece.len(), how, caller);
            }
        }
    }

    fn pieces(&self, limit: usize) -> Vec<Range<usize>> {
        self.bytes.pieces(self.address, limit)
    }
}
