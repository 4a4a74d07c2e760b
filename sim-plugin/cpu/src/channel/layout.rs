//! The layout of a channel's memory.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use simrun_events::findings::Stack;
use simrun_sys::{Access, Mapping, PAGE, limits, memory_file};

use super::command::LAUNCH_HEAD;
use super::handoff::Handoff;
use super::sync::{self, AtomicU32, AtomicU64, Ordering};
use crate::failure::Failure;

/// The most commands that can be in flight. Further callers wait for a free slot.
pub(crate) const SLOTS: usize = if cfg!(loom) { 2 } else { 1024 };
/// The most arguments of a kernel.
pub const MAX_ARGUMENTS: usize = if cfg!(loom) { INLINE_WORDS } else { 32768 };
/// The largest payload, which bounds the size of an image. The payload area follows the header in
/// the channel's file, and is mapped only while it is in use.
const PAYLOAD_BYTES: usize = 4 << 30;
/// How many words of a message are stored beside the slot's handoff word. A launch with up to three
/// arguments then fits in one cache line.
const INLINE_WORDS: usize = 14;
/// The value of `Header::wanted` once the channel is closed.
const NO_MORE_SLOTS: u32 = u32::MAX;

#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
struct SlotHead {
    handoff: Handoff,
    len: AtomicU32,
    words: [AtomicU64; INLINE_WORDS],
}

/// The start of a channel's memory. All zeros is an open channel with no slot in use.
#[repr(C, align(4096))]
struct Header {
    /// How many slots need a server thread.
    wanted: AtomicU32,
    payload_len: AtomicU64,
    /// The most bytes that a payload may have.
    payload_limit: AtomicU64,
    /// Set by the thread that gets to record a failure.
    has_failed: AtomicU32,
    failure_len: AtomicU32,
    /// A [`Failure`] in postcard's encoding.
    failure: UnsafeCell<[u8; 1024]>,
    failure_stack: UnsafeCell<Stack>,
    heads: [SlotHead; SLOTS],
    overflow_words: [[AtomicU64; LAUNCH_HEAD + MAX_ARGUMENTS - INLINE_WORDS]; SLOTS],
}

/// One command slot: the word that says which side owns it, and a message.
pub(crate) struct Slot<'a> {
    head: &'a SlotHead,
    overflow_words: &'a [AtomicU64],
}

impl Slot<'_> {
    #[inline]
    pub fn handoff(&self) -> &Handoff {
        &self.head.handoff
    }

    #[inline]
    pub fn write(&self, first: &[u64], second: &[u64]) {
        self.head.len.store((first.len() + second.len()) as u32, Ordering::Relaxed);
        let cells = self.head.words.iter().chain(self.overflow_words);
        for (cell, word) in cells.zip(first.iter().chain(second)) {
            cell.store(*word, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn read(&self) -> impl Iterator<Item = u64> {
        let len = self.head.len.load(Ordering::Relaxed) as usize;
        let cells = self.head.words.iter().chain(self.overflow_words);
        cells.take(len).map(|cell| cell.load(Ordering::Relaxed))
    }
}

/// One side's view of a channel.
pub struct Channel(Mapping);

impl Channel {
    /// A channel between threads, with no room for a payload.
    pub fn local() -> io::Result<Self> {
        let mapping = Mapping::private(0, size_of::<Header>(), Access::Full)?;
        #[cfg(loom)]
        // SAFETY: the mapping is new, and large enough. Loom's atomics cannot start out as zeros.
        unsafe {
            let header = mapping.start() as *mut Header;
            (&raw mut (*header).wanted).write(Default::default());
            (&raw mut (*header).heads).write(Default::default());
            (&raw mut (*header).overflow_words).write(Default::default());
        }
        Ok(Self(mapping))
    }

    /// A channel between processes, and the file that the other one opens.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let room =
            PAYLOAD_BYTES.min(limits::file_size().saturating_sub(size_of::<Header>())).max(PAGE);
        let file = memory_file(c"simrun-channel", size_of::<Header>() + room)?;
        let channel = Self::open(file.as_fd())?;
        channel.0.keep_from_children();
        channel.header().payload_limit.store(room as u64, Ordering::Relaxed);
        Ok((channel, file))
    }

    /// The other side of [`Channel::create`].
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        // This includes the first page of the payload area. `map_payload` maps the rest through
        // that page, because the program may close the file's descriptor.
        let len = size_of::<Header>() + PAGE;
        if (rustix::fs::fstat(file)?.st_size as usize) < len {
            return Err(io::Error::other("the channel was made by another version of Simrun"));
        }
        Mapping::part_of(0, file, 0..len, Access::Full).map(Self)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping is large enough, any bytes are a header, and all of it may be shared.
        unsafe { &*(self.0.start() as *const Header) }
    }

    #[inline]
    pub(crate) fn slot(&self, index: usize) -> Slot<'_> {
        Slot {
            head: &self.header().heads[index],
            overflow_words: &self.header().overflow_words[index],
        }
    }

    /// Asks the server for threads on the first `count` slots.
    #[inline]
    pub(crate) fn want_slots(&self, count: u32) {
        let wanted = &self.header().wanted;
        if wanted.load(Ordering::Relaxed) < count {
            wanted.fetch_max(count, Ordering::Relaxed);
            sync::wake(wanted);
        }
    }

    /// Waits until more than `count` slots are wanted, and says whether the channel is still open.
    pub(crate) fn wait_for_demand(&self, count: u32) -> bool {
        let wanted = &self.header().wanted;
        while wanted.load(Ordering::Relaxed) == count {
            sync::sleep(wanted, count);
        }
        wanted.load(Ordering::Relaxed) != NO_MORE_SLOTS
    }

    /// Ends every wait on either side, present and future.
    pub fn close(&self) {
        self.header().heads.iter().for_each(|head| head.handoff.close());
        self.want_slots(NO_MORE_SLOTS);
    }

    /// Records why the server's process is about to end, and lets `record_stack` add a stack trace. Only
    /// the first call counts, and returns true. It does not allocate, so a signal handler may call it.
    pub fn record_failure(&self, failure: &Failure, record_stack: impl FnOnce(&mut Stack)) -> bool {
        let header = self.header();
        let is_first = header.has_failed.swap(1, Ordering::AcqRel) == 0;
        if is_first {
            // SAFETY: there is one writer, and the reader waits for this process to end.
            let (bytes, stack) =
                unsafe { (&mut *header.failure.get(), &mut *header.failure_stack.get()) };
            let len = postcard::to_slice(failure, bytes).map_or(0, |used| used.len());
            // This comes first, since walking a damaged stack may kill the process.
            header.failure_len.store(len as u32, Ordering::Release);
            record_stack(stack);
        }
        is_first
    }

    /// The failure and the stack trace that the server's process has recorded. Call it only once that
    /// process has ended. A kernel may have overwritten the record, so it is decoded with checks.
    pub fn failure(&self) -> Option<(Failure, &Stack)> {
        let header = self.header();
        let len = header.failure_len.load(Ordering::Acquire) as usize;
        // SAFETY: any bytes are valid, and the writer is gone.
        let (bytes, stack) = unsafe { (&*header.failure.get(), &*header.failure_stack.get()) };
        Some((postcard::from_bytes(bytes.get(..len)?).ok()?, stack))
    }

    /// Maps the first `len` bytes of the payload area.
    fn map_payload(&self, len: usize) -> io::Result<Mapping> {
        let room = self.header().payload_limit.load(Ordering::Relaxed) as usize;
        if len > room {
            return Err(io::Error::other(format!(
                "it is larger than the limit of {} MiB",
                room >> 20
            )));
        }
        self.0.again(self.0.start() + size_of::<Header>(), len.max(1).next_multiple_of(PAGE))
    }

    /// Replaces the payload by these parts, one after the other.
    ///
    /// # Safety
    /// The caller must have the payload to itself: the server while it handles `Command::Payload`, and
    /// otherwise one client thread.
    pub unsafe fn write_payload(&self, parts: &[&[u8]]) -> io::Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let old_len = self.header().payload_len.load(Ordering::Relaxed) as usize;
        let room = self.map_payload(len.max(old_len))?;
        self.header().payload_len.store(len as u64, Ordering::Relaxed);
        let unused = room.start() + len.next_multiple_of(PAGE)..room.range().end;
        let mut at = room.start() as *mut u8;
        // SAFETY: all of it lies in the room, which is the caller's.
        unsafe {
            if !unused.is_empty() {
                room.discard(unused);
            }
            for part in parts {
                at.copy_from_nonoverlapping(part.as_ptr(), part.len());
                at = at.add(part.len());
            }
        }
        Ok(())
    }

    /// Maps the present payload.
    ///
    /// # Safety
    /// As for [`Channel::write_payload`], for as long as the result is used.
    pub unsafe fn payload(&self) -> io::Result<Payload> {
        let len = self.header().payload_len.load(Ordering::Relaxed) as usize;
        Ok(Payload { room: self.map_payload(len)?, len })
    }
}

/// The bytes of a payload.
pub struct Payload {
    room: Mapping,
    len: usize,
}

impl std::ops::Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the room is mapped, and `Channel::payload`'s caller has it to itself.
        unsafe { std::slice::from_raw_parts(self.room.start() as *const u8, self.len) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::failure::{AccessKind, Cause};

    #[test]
    fn only_the_first_failure_reaches_the_other_side() {
        let (client, file) = Channel::create().unwrap();
        let server = Channel::open(file.as_fd()).unwrap();
        assert!(client.failure().is_none());
        let (kind, address) = (AccessKind::Write, usize::MAX);
        let crash = Failure::Crash(Cause::Access { signal: libc::SIGSEGV, kind, address });
        let instruction = (Channel::create as *const ()).addr();
        assert!(server.record_failure(&crash, |stack| stack.push(instruction)));
        assert!(!server.record_failure(&Failure::System("later".into()), Stack::clear));
        let (failure, stack) = client.failure().unwrap();
        assert_eq!((failure, stack.frames().len()), (crash, 1));
    }
}
