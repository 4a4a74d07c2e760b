//! A started device.

use crate::{
    Allocation, DeviceAddr, Error, ErrorKind, Global, HostAddr, Image, IndirectCall, KernelId,
    Launch, LaunchSize, MemoryKind, ModuleId, Order, Result, Route, Rows, Transfer,
};

/// A sequence of operations that take effect in order, possibly after their calls return.
///
/// The value is the device's to use: it stores a handle at the first operation that needs one, and
/// takes it back in [`Device::sync`]. After any operation on a queue, failed or not, the runtime
/// calls `sync` before it lets the queue go. Different queues run independently.
#[repr(transparent)]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Queue(pub u64);

impl Queue {
    /// A queue with no work on it.
    pub const IDLE: Self = Self(0);
}

/// A point in a queue that other threads can wait for.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event(pub u64);

/// What the text of a [`Device::note`] is about. It is empty where the compiler recorded nothing.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// This thread begins the construct at `file:line in function`. The runtime holds no lock.
    Begin = 0,
    /// That construct has ended. There is no text.
    End = 1,
    /// This thread's next allocation or copy is for this list item.
    Variable = 2,
}

/// A started device. Dropping it releases all that it holds.
///
/// Any thread may call any method at any time, also while the program exits and thread-local
/// storage is gone. Only `load`, `set_indirect_calls`, `construct` and `unload` never overlap each
/// other. A running kernel must not hold up other threads' calls, since it may be waiting for them.
/// Lengths are never zero. Methods with a default body are optional.
///
/// The `_many` methods take a batch, to save calls and locks. Each does its operations in order,
/// stops before any that it would fail, or wherever it likes, and returns how many it has done. The
/// runtime asks for the rest one by one, and so learns the cause. An error means that none was done,
/// except that after `KernelFault` or `Lost` the runtime assumes nothing and repeats nothing.
pub trait Device: Send + Sync {
    /// Loads an image and binds its imports, without running any of its code.
    fn load(&self, image: &Image<'_>) -> Result<ModuleId>;

    /// Finds a kernel of a module.
    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId>;

    /// Finds a variable of a module.
    fn global(&self, module: ModuleId, name: &str) -> Result<Global>;

    /// Replaces the table of indirect functions, sorted by host address, for all modules, present
    /// and future.
    fn set_indirect_calls(&self, _table: &[IndirectCall]) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Runs a module's constructors to their end. Called once, before any of its kernels.
    fn construct(&self, module: ModuleId) -> Result<()>;

    /// Runs a module's destructors, if it was constructed, and releases it.
    fn unload(&self, module: ModuleId) -> Result<()>;

    /// Allocates memory with undefined contents.
    fn allocate(&self, request: Allocation) -> Result<DeviceAddr>;

    /// Frees what `allocate` returned. No queued operation uses it any more.
    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()>;

    /// Queues a copy of `len` bytes.
    ///
    /// # Safety
    /// The host end must stay valid, and a source unchanged, until the queue is synced.
    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()>;

    /// Allocates a batch, and fills in the address of each order that it meets.
    fn allocate_many(&self, _orders: &mut [Order]) -> Result<usize> {
        Err(Error::unsupported())
    }

    /// Frees a batch of allocations of [`MemoryKind::Device`].
    fn free_many(&self, _addresses: &[DeviceAddr]) -> Result<usize> {
        Err(Error::unsupported())
    }

    /// Queues a batch of copies.
    ///
    /// # Safety
    /// As for [`Device::copy`], for each.
    unsafe fn copy_many(&self, _queue: &mut Queue, _transfers: &[Transfer]) -> Result<usize> {
        Err(Error::unsupported())
    }

    /// Queues a two-dimensional copy. Without it, the runtime copies row by row.
    ///
    /// # Safety
    /// As for [`Device::copy`], for each row.
    unsafe fn copy_rows(&self, _queue: &mut Queue, _route: Route, _rows: Rows) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Queues a fill of `len` bytes, at any alignment. Without it, the runtime doubles a small
    /// piece by copies on the device.
    fn fill(&self, _queue: &mut Queue, _at: DeviceAddr, _byte: u8, _len: usize) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Queues a kernel, or runs it to its end.
    ///
    /// Any error but `KernelFault` promises that the kernel did not start and never will.
    ///
    /// # Safety
    /// The kernel is the program's own code: it may do to host memory whatever the device allows.
    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()>;

    /// The teams, threads and shared memory that a launch would really get. Only logs need it.
    fn launch_size(&self, _launch: &Launch<'_>) -> Result<LaunchSize> {
        Err(Error::unsupported())
    }

    /// The most shared memory that a team can have, in bytes.
    fn shared_memory_limit(&self) -> Result<usize> {
        Err(Error::unsupported())
    }

    /// Waits for all of a queue's work and reports its first failure. Either way nothing of it is
    /// running afterwards, and the queue is idle.
    fn sync(&self, queue: &mut Queue) -> Result<()>;

    /// Marks the work queued so far. Without it, the runtime syncs the queue instead.
    fn record_event(&self, _queue: &mut Queue) -> Result<Event> {
        Err(Error::unsupported())
    }

    /// Blocks until the work before an event has finished, even if its queue has been synced.
    fn wait_event(&self, _event: Event) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Gives back an event that nobody waits for any more.
    fn release_event(&self, _event: Event) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Gives the driver's handles, with a new stream for the program's own work.
    fn open_interop(&self) -> Result<Interop> {
        Err(Error::unsupported())
    }

    /// Waits for all that the program has queued on that stream.
    fn wait_interop(&self, _interop: &Interop) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Releases the stream, which has been waited for.
    fn close_interop(&self, _interop: &Interop) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Page-locks host memory for faster copies, and returns its address on the device.
    fn pin(&self, _at: HostAddr, _len: usize) -> Result<DeviceAddr> {
        Err(Error::unsupported())
    }

    /// Undoes the `pin` that began at this address.
    fn unpin(&self, _at: HostAddr) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Tells a device with [`Capabilities::NOTES`](crate::Capabilities::NOTES) what the calling
    /// thread's operations are for.
    fn note(&self, _note: Note, _text: &str) {}
}

/// How many operations of a batch a device has done, given its answer. The rest are asked for one by one.
#[inline]
pub fn taken(answer: Result<usize>) -> Result<usize> {
    match answer {
        // The plugin has panicked or lost its device, perhaps half-way, so nothing may be repeated.
        Err(error) if matches!(error.kind, ErrorKind::KernelFault | ErrorKind::Lost) => Err(error),
        answer => Ok(answer.unwrap_or(0)),
    }
}

// The driver's own handles, for programs that also call the driver or its libraries.

/// What an `omp_interop_t` shows. A handle that the driver has no use for is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interop {
    /// OpenMP's identifier of the foreign runtime, such as [`Interop::CUDA`].
    pub runtime: u32,
    /// OpenMP's identifier of the vendor, such as [`Interop::NVIDIA`].
    pub vendor: u32,
    /// A `CUdevice`, or the address of an `hsa_agent_t`.
    pub device: usize,
    /// A `CUcontext`.
    pub context: usize,
    /// A `CUstream`, or the address of an `hsa_queue_t`, that only the program queues work on.
    pub stream: usize,
}

impl Interop {
    /// The foreign runtime identifier of the CUDA runtime.
    pub const CUDA: u32 = 1;
    /// That of the HSA runtime.
    pub const HSA: u32 = 7;

    /// OpenMP's vendor identifier of AMD.
    pub const AMD: u32 = 1;
    /// That of NVIDIA.
    pub const NVIDIA: u32 = 11;
}
