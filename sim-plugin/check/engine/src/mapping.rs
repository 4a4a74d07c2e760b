//! A mapping as the checker sees it: some host bytes, their copy on a device, and their states.
//!
//! If any host byte is stale or undefined when a mapping is removed, a *former mapping* keeps the
//! states, because a missing `from` shows only when the host reads the data afterwards.
//!
//! The states alone do not decide whether a byte is stale. A write may leave a value as it was, and
//! uninstrumented code writes without telling. So the states are also held against the bytes themselves.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};

use simrun_events::findings::Variable;

use crate::authors::HostAuthors;
use crate::checksums::Checksums;
use crate::clauses::Clauses;
use crate::platform::Platform;
use crate::shadow::{AddressSpace, Piece, WORD};
use crate::state::{self, DEVICE_NEWER, HOST_NEWER, HOST_WROTE, INVALID_ON_HOST};

/// The unit in which a mapping remembers where the host has written.
const BLOCK: usize = 16 << 10;

/// A device's copy of some host bytes.
pub struct DeviceCopy {
    pub space: AddressSpace,
    pub address: usize,
    /// The address at which the program's process can read it.
    pub view: usize,
}

enum States {
    /// They are in the shadow memory of the device's copy.
    Mapped(DeviceCopy),
    /// A former mapping owns them, and keeps the authors of its words and the construct that ended it.
    Former { states: UnsafeCell<Box<[u8]>>, authors: Box<[u8]>, ended_by: Option<Arc<Clauses>> },
}

pub struct Mapping {
    pub host: Range<usize>,
    pub device: u32,
    pub variable: Arc<Variable>,
    /// The construct that made it. A variable of an image has none.
    pub made_by: Option<Arc<Clauses>>,
    pub host_authors: HostAuthors,
    /// How many data constructs hold it. Kernels are left out, since they come and go with the timing.
    pub holders: AtomicUsize,
    states: States,
    checksums: Arc<Checksums>,
    /// The blocks whose host bytes may have changed since the last launch.
    dirty: Box<[AtomicBool]>,
    is_dirty: AtomicBool,
    /// How many nowait tasks had been created at the last host write that none of them waits for.
    written_at: AtomicU64,
}

// SAFETY: threads share a former mapping's states as they share the bytes that those describe.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(
        host: Range<usize>,
        device: u32,
        variable: Variable,
        made_by: Option<Arc<Clauses>>,
        copy: DeviceCopy,
    ) -> Self {
        Self {
            device,
            made_by,
            host_authors: HostAuthors::default(),
            variable: Arc::new(variable),
            holders: AtomicUsize::new(0),
            states: States::Mapped(copy),
            checksums: Arc::new(Checksums::new(host.len())),
            dirty: (0..host.len().div_ceil(BLOCK)).map(|_| AtomicBool::new(false)).collect(),
            is_dirty: AtomicBool::new(false),
            written_at: AtomicU64::new(0),
            host,
        }
    }

    /// The device's copy, unless this is a former mapping.
    #[inline]
    pub fn copy(&self) -> Option<&DeviceCopy> {
        match &self.states {
            States::Mapped(copy) => Some(copy),
            States::Former { .. } => None,
        }
    }

    /// The construct that removed it, if this is a former mapping.
    pub fn ended_by(&self) -> Option<&Clauses> {
        match &self.states {
            States::Mapped(_) => None,
            States::Former { ended_by, .. } => ended_by.as_deref(),
        }
    }

    /// The author of the change to a host byte, or to its copy.
    pub fn author(&self, address: usize) -> u8 {
        match &self.states {
            States::Mapped(_) => self.authors(&(address..address + 1)).next().map_or(0, |it| it[0]),
            States::Former { authors, .. } => authors[(address - self.host.start) / WORD],
        }
    }

    /// The shadow memory of some host bytes in pieces, each with the host address of its first byte,
    /// unless this is a former mapping.
    #[inline]
    fn pieces(&self, bytes: &Range<usize>) -> impl Iterator<Item = (usize, Piece<'_>)> {
        let Range { start, end } = self.offsets(bytes);
        self.copy().into_iter().flat_map(move |DeviceCopy { space, address, .. }| {
            let pieces = space.pieces(address + start..address + end);
            pieces.map(move |piece| (self.host.start + (piece.address - address), piece))
        })
    }

    /// Visits those pieces. Nearly every access is one piece, and then the compiler sees its constant length.
    /// Without that and the inlining around it, `host_loop` of `bench/patterns.c` takes twice as long.
    #[inline(always)]
    fn visit_pieces(&self, bytes: &Range<usize>, mut visit: impl FnMut(usize, Piece<'_>)) {
        #[inline(never)]
        fn in_general(
            this: &Mapping,
            bytes: Range<usize>,
            mut visit: impl FnMut(usize, Piece<'_>),
        ) {
            this.pieces(&bytes).for_each(|(at, piece)| visit(at, piece));
        }
        let (offset, len) =
            (bytes.start.wrapping_sub(self.host.start), bytes.end.wrapping_sub(bytes.start));
        match self.copy() {
            Some(DeviceCopy { space, address, .. })
                if self.host.contains(&bytes.start)
                    && (1..=self.host.end - bytes.start).contains(&len)
                    && let Some(piece) = space.piece(address + offset, len) =>
            {
                visit(bytes.start, piece)
            }
            _ => in_general(self, bytes.clone(), visit),
        }
    }

    /// The authors of those pieces.
    #[inline]
    fn authors(&self, bytes: &Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        self.pieces(bytes).map(|(_, piece)| piece.authors)
    }

    /// The first of some host bytes whose state has a flag.
    pub fn first_with(&self, bytes: &Range<usize>, flag: u8) -> Option<usize> {
        let mut first = None;
        self.visit(bytes, |at, states| {
            first = first.or_else(|| Some(at + states.iter().position(|it| it & flag != 0)?));
        });
        first
    }

    /// The part of a range of host addresses that lies in this mapping.
    #[inline]
    pub fn clip(&self, bytes: &Range<usize>) -> Range<usize> {
        let start = bytes.start.clamp(self.host.start, self.host.end);
        start..bytes.end.clamp(start, self.host.end)
    }

    #[inline]
    fn offsets(&self, bytes: &Range<usize>) -> Range<usize> {
        let bytes = self.clip(bytes);
        bytes.start - self.host.start..bytes.end - self.host.start
    }

    /// Visits the states of some host bytes in pieces, each with the host address of its first byte.
    #[inline(always)]
    pub fn visit(&self, bytes: &Range<usize>, mut visit: impl FnMut(usize, &[u8])) {
        match &self.states {
            States::Former { states, .. } => {
                // SAFETY: see the implementation of `Sync`.
                visit(self.clip(bytes).start, unsafe { &(&*states.get())[self.offsets(bytes)] })
            }
            States::Mapped(_) => self.visit_pieces(
                bytes,
                #[inline(always)]
                |at, it| visit(at, it.states()),
            ),
        }
    }

    /// The same, to change them. With an `author`, that becomes theirs, unless this is a former mapping.
    #[inline(always)]
    fn visit_mut(
        &self,
        bytes: &Range<usize>,
        author: Option<u8>,
        mut visit: impl FnMut(usize, &mut [u8]),
    ) {
        match &self.states {
            States::Former { states, .. } => {
                // SAFETY: see the implementation of `Sync`.
                visit(self.clip(bytes).start, unsafe {
                    &mut (&mut *states.get())[self.offsets(bytes)]
                })
            }
            States::Mapped(_) => self.visit_pieces(
                bytes,
                #[inline(always)]
                |at, mut it| {
                    it.change(|states| visit(at, states));
                    if let Some(author) = author {
                        it.set_author(author);
                    }
                },
            ),
        }
    }

    #[inline(always)]
    pub fn has_any(&self, bytes: &Range<usize>, flags: u8) -> bool {
        let mut found = false;
        self.visit(
            bytes,
            #[inline(always)]
            |_, states| found = found || state::any(states, flags),
        );
        found
    }

    pub fn change(&self, bytes: &Range<usize>, clear: u8, set: u8) {
        self.visit_mut(bytes, None, |_, states| state::change(states, clear, set));
    }

    /// Notes that host bytes have been written, after `tasks` nowait tasks that do not wait for that.
    #[inline(always)]
    pub fn note_host_write(&self, bytes: &Range<usize>, author: u8, tasks: u64) {
        self.visit_mut(
            bytes,
            Some(author),
            #[inline(always)]
            |_, states| state::change(states, INVALID_ON_HOST, HOST_WROTE),
        );
        if self.written_at.load(Relaxed) < tasks {
            self.written_at.store(tasks, Relaxed);
        }
    }

    /// Notes that a copy has made the two sides agree on some bytes.
    pub fn note_copy(&self, bytes: &Range<usize>, also_clear: u8) {
        self.change(bytes, HOST_NEWER | HOST_WROTE | DEVICE_NEWER | also_clear, 0);
        self.checksums.forget_edges(self.offsets(bytes));
        self.host_authors.note_copy();
    }

    /// Has the next launch look at some host bytes again. Returns whether the mapping was clean.
    #[inline(always)]
    pub fn mark_dirty(&self, bytes: &Range<usize>) -> bool {
        let (offsets, mut was_clean) = (self.offsets(bytes), false);
        let blocks = self.dirty.get(offsets.start / BLOCK..offsets.end.div_ceil(BLOCK));
        for block in blocks.unwrap_or_default().iter().filter(|it| !it.load(Relaxed)) {
            block.store(true, SeqCst);
            was_clean |= !self.is_dirty.swap(true, SeqCst);
        }
        was_clean
    }

    /// Finds out which of the host's writes have changed anything, and takes the checksums.
    ///
    /// If the kernel belongs to nowait task number `task`, writes that came after the task's creation
    /// are left for a later kernel. This returns whether that has made the mapping dirty again.
    pub fn prepare_for_kernel(&self, platform: &impl Platform, task: Option<u64>) -> bool {
        self.is_dirty.store(false, SeqCst);
        let is_too_late = task.is_some_and(|task| self.written_at.load(Relaxed) >= task);
        let (mut buffer, mut is_dirty_again) = (vec![0; BLOCK.min(self.host.len())], false);
        let take = |(_, it): &(usize, &AtomicBool)| it.load(Relaxed) && it.swap(false, SeqCst);
        for (index, _) in self.dirty.iter().enumerate().filter(take) {
            let start = self.host.start + index * BLOCK;
            let block = self.clip(&(start..start + BLOCK));
            let Some(bytes) = platform.try_read(start, &mut buffer[..block.len()]) else {
                continue;
            };
            if self.has_unseen_write(start, bytes) {
                self.change(&block, DEVICE_NEWER, 0);
            }
            self.checksums.take(index * BLOCK, bytes);
            if is_too_late {
                is_dirty_again |= self.mark_dirty(&block);
            } else if self.has_any(&block, HOST_WROTE) {
                self.compare(platform, start, bytes, HOST_WROTE, |state, differs| {
                    state & !(HOST_WROTE | HOST_NEWER) | if differs { HOST_NEWER } else { 0 }
                });
            }
        }
        is_dirty_again
    }

    /// The device's copy of some host bytes, unless this is a former mapping.
    pub fn device_bytes<'a>(
        &self,
        platform: &'a impl Platform,
        bytes: &Range<usize>,
    ) -> Option<&'a [u8]> {
        let (view, offsets) = (self.copy()?.view, self.offsets(bytes));
        Some(platform.bytes(view + offsets.start..view + offsets.end))
    }

    /// Replaces each state that has `flag`, given whether the device's byte differs from the host's.
    fn compare(
        &self,
        platform: &impl Platform,
        start: usize,
        host: &[u8],
        flag: u8,
        new: impl Fn(u8, bool) -> u8,
    ) {
        self.visit_mut(&(start..start + host.len()), None, |at, states| {
            let device = self.device_bytes(platform, &(at..at + states.len())).unwrap_or_default();
            for ((state, device), host) in states.iter_mut().zip(device).zip(&host[at - start..]) {
                if *state & flag != 0 {
                    *state = new(*state, device != host);
                }
            }
        });
    }

    /// Whether uninstrumented code has written to stale bytes among those at `start`, now `bytes`.
    pub fn has_unseen_write(&self, start: usize, bytes: &[u8]) -> bool {
        let mut found = false;
        self.visit(&(start..start + bytes.len()), |at, states| {
            let (offset, bytes) = (at - self.host.start, &bytes[at - start..][..states.len()]);
            found = found
                || state::any(states, DEVICE_NEWER) && self.checksums.differ(offset, bytes, states);
        });
        found
    }

    /// Clears `DEVICE_NEWER` from the words among some bytes in which a kernel has stored a device
    /// address. The kernel has linked its own copy of a structure, and the host's pointer is still right.
    pub fn ignore_device_pointers(&self, platform: &impl Platform, bytes: &Range<usize>) {
        const POINTER: usize = size_of::<usize>();
        let Some(copy) = self.copy() else { return };
        let bytes = self.clip(bytes);
        let start = bytes.start.next_multiple_of(POINTER);
        let words = self.device_bytes(platform, &(start..bytes.end)).unwrap_or_default();
        for (word, at) in words.as_chunks::<POINTER>().0.iter().zip((start..).step_by(POINTER)) {
            if copy.space.state(usize::from_ne_bytes(*word)).is_some_and(|(_, is_heap)| is_heap) {
                self.change(&(at..at + POINTER), DEVICE_NEWER, 0);
            }
        }
    }

    /// The former mapping that this one leaves behind, if any host byte is stale or undefined.
    pub fn to_former(
        &self,
        platform: &impl Platform,
        ended_by: Option<Arc<Clauses>>,
    ) -> Option<Self> {
        let (mut buffer, mut kept) = (vec![0; BLOCK.min(self.host.len())], None);
        for start in self.host.clone().step_by(BLOCK) {
            let block = self.clip(&(start..start + BLOCK));
            if self.has_any(&block, DEVICE_NEWER) {
                self.ignore_device_pointers(platform, &block);
                let bytes = platform.try_read(start, &mut buffer[..block.len()])?;
                self.compare(platform, start, bytes, DEVICE_NEWER, |state, differs| {
                    if differs { state } else { state & !DEVICE_NEWER }
                });
            }
            if self.has_any(&block, INVALID_ON_HOST) {
                let len = self.host.len();
                let (kept, authors) =
                    kept.get_or_insert_with(|| (vec![0; len], vec![0; len.div_ceil(WORD)]));
                self.visit(&block, |at, states| {
                    kept[at - self.host.start..][..states.len()].copy_from_slice(states);
                });
                let words =
                    authors[(start - self.host.start) / WORD..].iter_mut().take(BLOCK / WORD);
                words
                    .zip(self.authors(&block).flatten())
                    .for_each(|(word, author)| *word = *author);
            }
        }
        let (states, authors) = kept?;
        Some(Self {
            host: self.host.clone(),
            device: self.device,
            variable: self.variable.clone(),
            holders: AtomicUsize::new(0),
            made_by: self.made_by.clone(),
            host_authors: HostAuthors::default(),
            states: States::Former {
                states: UnsafeCell::new(states.into()),
                authors: authors.into(),
                ended_by,
            },
            checksums: Arc::clone(&self.checksums),
            dirty: Box::default(),
            is_dirty: AtomicBool::new(false),
            written_at: AtomicU64::new(0),
        })
    }

    /// Leaves to a newer former mapping the bytes that it too knows to be stale or undefined, so that
    /// one read gives one finding. Returns whether this one still knows of any others.
    pub fn yield_to(&self, newer: &Self) -> bool {
        newer.visit(&self.host, |first, theirs| {
            self.visit_mut(&(first..first + theirs.len()), None, |at, own| {
                for (own, theirs) in own.iter_mut().zip(&theirs[at - first..]) {
                    *own &= if theirs & INVALID_ON_HOST == 0 { !0 } else { !INVALID_ON_HOST };
                }
            });
        });
        self.has_any(&self.host, INVALID_ON_HOST)
    }
}
