//! A mapping as the checker sees it: host bytes, their copy on a device, and their states.
//!
//! A pair whose host bytes are stale or undefined when it is unmapped stays behind as a *remnant*,
//! since that is how a missing `from` shows.

mod fingerprints;
mod memory;
pub mod table;
mod values;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};

use fingerprints::Fingerprints;
pub use memory::{is_poison, read_host};
use simrun_events::findings::Variable;

use crate::board::Space;
use crate::state::{self, DEVICE_NEWER, HOST_UNDEFINED, HOST_WROTE};

/// The unit in which a pair remembers where the host has written.
const BLOCK: usize = 16 << 10;

/// A device's copy of some bytes.
#[derive(Clone, Copy)]
pub struct OnDevice {
    pub space: Space,
    pub address: usize,
    /// Where the program finds them.
    pub view: usize,
}

pub enum Backing {
    Mapped(OnDevice),
    Remnant(UnsafeCell<Box<[u8]>>),
}

pub struct Pair {
    pub host: Range<usize>,
    pub device: u32,
    pub variable: Arc<Variable>,
    pub backing: Backing,
    /// How many data constructs hold it, leaving out kernels, which come and go with the timing.
    pub holders: AtomicUsize,
    fingerprints: Arc<Fingerprints>,
    /// The blocks whose host bytes may have changed since the last launch.
    dirty: Box<[AtomicBool]>,
    is_dirty: AtomicBool,
    /// How many nowait tasks had been made at the last host write that none of them waits for.
    written_at: AtomicU64,
}

// SAFETY: threads share a remnant's states as they share the bytes that those stand for.
unsafe impl Sync for Pair {}

impl Pair {
    pub fn new(host: Range<usize>, device: u32, variable: Variable, copy: OnDevice) -> Self {
        Self {
            device,
            variable: Arc::new(variable),
            backing: Backing::Mapped(copy),
            holders: AtomicUsize::new(0),
            fingerprints: Arc::new(Fingerprints::new(host.len())),
            dirty: (0..host.len().div_ceil(BLOCK)).map(|_| AtomicBool::new(false)).collect(),
            is_dirty: AtomicBool::new(false),
            written_at: AtomicU64::new(0),
            host,
        }
    }

    pub fn copy(&self) -> Option<OnDevice> {
        match self.backing {
            Backing::Mapped(copy) => Some(copy),
            Backing::Remnant(_) => None,
        }
    }

    /// The part of a range of host addresses that lies in this pair.
    pub fn clip(&self, bytes: &Range<usize>) -> Range<usize> {
        let start = bytes.start.clamp(self.host.start, self.host.end);
        start..bytes.end.clamp(start, self.host.end)
    }

    /// Shows the states of some host bytes, in pieces, each with the address of its first byte.
    #[inline]
    pub fn visit(&self, bytes: &Range<usize>, mut visit: impl FnMut(usize, &mut [u8])) {
        let bytes = self.clip(bytes);
        let offsets = bytes.start - self.host.start..bytes.end - self.host.start;
        match &self.backing {
            Backing::Remnant(states) => {
                // SAFETY: see the implementation of `Sync`.
                visit(bytes.start, unsafe { &mut (&mut *states.get())[offsets] })
            }
            Backing::Mapped(OnDevice { space, address, .. }) => {
                for piece in space.pieces(address + offsets.start..address + offsets.end) {
                    visit(self.host.start + (piece.address - address), piece.states);
                }
            }
        }
    }

    #[inline]
    pub fn has_any(&self, bytes: &Range<usize>, flags: u8) -> bool {
        let mut found = false;
        self.visit(bytes, |_, states| found = found || state::any(states, flags));
        found
    }

    #[inline]
    pub fn change(&self, bytes: &Range<usize>, clear: u8, set: u8) {
        self.visit(bytes, |_, states| {
            // A state of zero belongs to a mapping that another thread has just removed.
            states.iter_mut().for_each(|it| *it = if *it == 0 { 0 } else { *it & !clear | set });
        });
    }

    /// Notes that host bytes have been written, after `tasks` nowait tasks that do not wait for it.
    pub fn host_wrote(self: &Arc<Self>, bytes: &Range<usize>, tasks: u64) {
        self.change(bytes, DEVICE_NEWER | HOST_UNDEFINED, HOST_WROTE);
        if self.written_at.load(Relaxed) < tasks {
            self.written_at.store(tasks, Relaxed);
        }
        self.mark_dirty(bytes);
    }

    /// Has the next launch look at some host bytes again.
    pub fn mark_dirty(self: &Arc<Self>, bytes: &Range<usize>) {
        let bytes = self.clip(bytes);
        let blocks =
            (bytes.start - self.host.start) / BLOCK..(bytes.end - self.host.start).div_ceil(BLOCK);
        for block in
            self.dirty.get(blocks).unwrap_or_default().iter().filter(|it| !it.load(Relaxed))
        {
            block.store(true, SeqCst);
            if !self.is_dirty.swap(true, SeqCst) {
                table::add_dirty(self);
            }
        }
    }
}
