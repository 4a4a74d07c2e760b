//! The streams behind the runtime's queues, and what the copies and fills of both drivers share.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam::queue::SegQueue;
use simrun_plugin_api::{DeviceAddr, Error, HostAddr, Queue, Result, Route, Rows};

use crate::context::GpuContext;
use crate::memory::{Allocator, MemoryPool};

/// Operations that take effect in order, and whatever they hold until they have finished.
pub trait GpuStream: Sized + Send + 'static {
    /// The GPU that it runs on.
    type Context: GpuContext;

    /// Creates an idle stream.
    fn new(context: &Self::Context) -> Result<Self>;

    /// Queues a copy.
    ///
    /// # Safety
    /// The host end must stay valid, and a source unchanged, until [`GpuStream::finish`].
    unsafe fn copy(&mut self, context: &Self::Context, route: Route, len: usize) -> Result<()>;

    /// Queues a two-dimensional copy, if the driver has one.
    ///
    /// # Safety
    /// As for [`GpuStream::copy`], for each row.
    unsafe fn copy_rows(&mut self, _: &Self::Context, _: Route, _: Rows) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Queues a copy to the device of bytes that need not outlive the call. They may be empty.
    fn write(&mut self, context: &Self::Context, to: DeviceAddr, bytes: &[u8]) -> Result<()>;

    /// Queues a fill.
    fn fill(&mut self, context: &Self::Context, fill: WordFill) -> Result<()>;

    /// Marks the work queued so far.
    fn record_event(
        &mut self,
        context: &Self::Context,
    ) -> Result<<Self::Context as GpuContext>::Event>;

    /// Waits for all queued work, completes its staged copies, and releases what it held.
    fn finish(&mut self, context: &Self::Context) -> Result<()>;
}

/// A GPU's context with its streams, which are reused since they are slow to create.
///
/// A queue that is not idle holds the address of a boxed stream, and owns that box.
pub struct StreamPool<S: GpuStream> {
    /// Declared before the context, so that the streams are dropped first.
    idle: SegQueue<Box<S>>,
    in_use: AtomicUsize,
    /// The GPU that the streams run on.
    pub context: S::Context,
}

impl<S: GpuStream> StreamPool<S> {
    pub(crate) fn new(context: S::Context) -> Self {
        Self { idle: SegQueue::new(), in_use: AtomicUsize::new(0), context }
    }

    /// The stream behind a queue, which is given one if it is idle.
    pub(crate) fn stream<'q>(&self, queue: &'q mut Queue) -> Result<&'q mut S> {
        if *queue == Queue::IDLE {
            let stream = self.idle.pop().map_or_else(|| S::new(&self.context).map(Box::new), Ok)?;
            self.in_use.fetch_add(1, SeqCst);
            queue.0 = Box::into_raw(stream).expose_provenance() as u64;
        }
        // SAFETY: a queue that is not idle owns the box stored above.
        Ok(unsafe { &mut *ptr::with_exposed_provenance_mut(queue.0 as usize) })
    }

    /// Finishes a queue's work and takes back its stream. The queue becomes idle even on failure.
    pub(crate) fn sync(&self, queue: &mut Queue) -> Result<()> {
        let health = self.context.health();
        if *queue != Queue::IDLE {
            let stream = ptr::with_exposed_provenance_mut(std::mem::take(&mut queue.0) as usize);
            // SAFETY: the queue owned the box, and is idle now.
            let mut stream: Box<S> = unsafe { Box::from_raw(stream) };
            let finished = stream.finish(&self.context);
            self.in_use.fetch_sub(1, SeqCst);
            // A stream that has failed is dropped, since its state is unknown.
            finished.map_err(|error| health.record(error))?;
            self.idle.push(stream);
        }
        health.check()
    }

    /// Queues some work of the plugin's own on a stream, and waits for it.
    pub fn run(&self, work: impl FnOnce(&mut S) -> Result<()>) -> Result<()> {
        let mut queue = Queue::IDLE;
        let queued = self.stream(&mut queue).and_then(work);
        // A failed wait is sticky, so it must not be hidden behind the earlier error.
        self.sync(&mut queue).and(queued)
    }

    /// Copies bytes to the device, and waits for the copy.
    pub fn write(&self, to: DeviceAddr, bytes: &[u8]) -> Result<()> {
        self.run(|stream| stream.write(&self.context, to, bytes))
    }

    /// Copies bytes from the device, and waits for the copy.
    pub fn read(&self, from: DeviceAddr, bytes: &mut [u8]) -> Result<()> {
        let route = Route::FromDevice { from, to: HostAddr::from_ptr(bytes.as_mut_ptr()) };
        // SAFETY: `run` finishes the stream while the bytes are still borrowed.
        self.run(|stream| unsafe { stream.copy(&self.context, route, bytes.len()) })
    }

    /// Whether no work is queued or running.
    pub(crate) fn all_idle(&self) -> bool {
        self.in_use.load(SeqCst) == 0
    }
}

/// A stream's page-locked buffer of `CAPACITY` bytes, for copies of the program's pageable memory.
///
/// Parts are handed out from its start, and all become free when the stream has finished.
#[derive(Default)]
pub struct Staging<const CAPACITY: usize> {
    /// Taken from the pool of host memory at first use, and freed with that pool.
    buffer: Option<HostAddr>,
    used: usize,
    downloads: Vec<Download>,
}

/// Bytes that go from the buffer to the program's memory once the stream has finished.
struct Download {
    staged: HostAddr,
    to: HostAddr,
    len: usize,
}

impl<const CAPACITY: usize> Staging<CAPACITY> {
    /// Copy engines are fastest from the start of a cache line.
    const ALIGN: usize = 64;

    /// Whether `len` more bytes fit. If they do not, the stream must finish first.
    pub fn has_room(&self, len: usize) -> bool {
        self.used + len <= CAPACITY
    }

    /// Sets aside `len` bytes until the stream has finished. There must be room.
    pub fn reserve(
        &mut self,
        host_memory: &MemoryPool<impl Allocator>,
        len: usize,
    ) -> Result<HostAddr> {
        assert!(self.has_room(len));
        let buffer = match self.buffer {
            Some(buffer) => buffer,
            None => *self.buffer.insert(HostAddr(host_memory.allocate_bytes(CAPACITY)?.0)),
        };
        let start = buffer + self.used;
        self.used += len.next_multiple_of(Self::ALIGN);
        Ok(start)
    }

    /// Records that the bytes which the GPU is copying to a reserved part are meant for `to`.
    pub fn add_download(&mut self, staged: HostAddr, to: HostAddr, len: usize) {
        self.downloads.push(Download { staged, to, len });
    }

    /// Whether the program's memory still lacks the bytes of a queued copy.
    pub fn has_downloads(&self) -> bool {
        !self.downloads.is_empty()
    }

    /// Copies the downloaded bytes to the program's memory, and empties the buffer.
    ///
    /// # Safety
    /// The stream must have finished, and the destinations must still be valid.
    pub unsafe fn complete(&mut self) {
        for &Download { staged, to, len } in &self.downloads {
            // SAFETY: the caller's promise, and the source lies in the buffer.
            unsafe { ptr::copy_nonoverlapping(staged.as_ptr::<u8>(), to.as_ptr(), len) };
        }
        self.clear();
    }

    /// Empties the buffer, and leaves the program's memory as it is.
    pub fn clear(&mut self) {
        self.downloads.clear();
        self.used = 0;
    }
}

/// A fill, split into the aligned 32-bit words that drivers fill fast and the bytes around them.
#[derive(Clone, Copy)]
pub struct WordFill {
    /// The value of each word: four times the same byte.
    pub pattern: [u8; 4],
    /// The address of the first word, and the number of words, which may be zero.
    pub words: (DeviceAddr, usize),
    /// The address and length of the bytes before the words, and of those after: 0 to 3 each.
    pub ends: [(DeviceAddr, usize); 2],
}

impl WordFill {
    pub(crate) fn new(at: DeviceAddr, byte: u8, len: usize) -> Self {
        let head = (at.0.wrapping_neg() % 4).min(len);
        let (words, tail) = ((len - head) / 4, (len - head) % 4);
        Self {
            pattern: [byte; 4],
            words: (at + head, words),
            ends: [(at, head), (at + (len - tail), tail)],
        }
    }
}
