//! The plugin interface's `Device`, for any driver.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use simrun_plugin_api::*;
use simrun_sys::lock;
use slab::Slab;

use crate::context::GpuContext;
use crate::environment::Grid;
use crate::image::missing_symbol;
use crate::module::{GpuModule, IndirectTable, LoadedModule};
use crate::pinning::Pin;
use crate::stream::{GpuStream, StreamPool, WordFill};

type Context<M> = <<M as GpuModule>::Stream as GpuStream>::Context;
type InteropStream<M> = <Context<M> as GpuContext>::InteropStream;

/// A started GPU. The type of its modules determines those of its streams and its context.
pub struct GpuDevice<M: GpuModule> {
    /// The streams of open interops, by the handle that the program sees.
    interops: Mutex<HashMap<usize, Arc<InteropStream<M>>>>,
    events: HandleTable<<Context<M> as GpuContext>::Event>,
    /// Declared before the modules, so that no kernel is running when their code is dropped.
    streams: StreamPool<M::Stream>,
    modules: HandleTable<LoadedModule<M>>,
    indirect_table: Mutex<IndirectTable>,
    /// What the program has pinned for this device, with the address that it gave.
    pins: Mutex<Vec<(HostAddr, Pin)>>,
}

impl<M: GpuModule> GpuDevice<M> {
    /// A device with nothing loaded or queued.
    pub fn new(context: Context<M>) -> Self {
        Self {
            interops: Mutex::default(),
            events: HandleTable::new("event"),
            streams: StreamPool::new(context),
            modules: HandleTable::new("module"),
            indirect_table: Mutex::default(),
            pins: Mutex::default(),
        }
    }

    /// Runs an operation unless the GPU is lost, and marks it as lost after a sticky error.
    fn unless_lost<T>(&self, operation: impl FnOnce(&Context<M>) -> Result<T>) -> Result<T> {
        let context = &self.streams.context;
        context.check_process()?;
        context.health().guard(|| operation(context))
    }

    /// Runs an operation on the stream behind a queue, unless the GPU is lost.
    fn enqueue<T>(
        &self,
        queue: &mut Queue,
        operation: impl FnOnce(&Context<M>, &mut M::Stream) -> Result<T>,
    ) -> Result<T> {
        self.unless_lost(|context| operation(context, self.streams.stream(queue)?))
    }

    /// Runs an operation that cleans up. It succeeds if the driver has shut down, since a program
    /// that exits late, or a forked child that exits, has nothing left to release.
    fn clean_up(&self, operation: impl FnOnce(&Context<M>) -> Result<()>) -> Result<()> {
        let outcome = self.unless_lost(operation);
        if self.streams.context.is_shut_down() { Ok(()) } else { outcome }
    }

    fn interop_stream(&self, interop: &Interop) -> Result<Arc<InteropStream<M>>> {
        let stream = lock(&self.interops).get(&interop.stream).cloned();
        stream.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the interop is not open"))
    }
}

impl<M: GpuModule> Device for GpuDevice<M> {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        self.unless_lost(|_| {
            let module = LoadedModule::load(&self.streams, image, &lock(&self.indirect_table))?;
            Ok(ModuleId(self.modules.insert(module)))
        })
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        self.unless_lost(|_| self.modules.get(module.0)?.kernel_id(&self.streams, name))
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        let variable = self.unless_lost(|_| self.modules.get(module.0)?.code.variable(name))?;
        variable.ok_or_else(|| missing_symbol("variable", name))
    }

    fn set_indirect_calls(&self, calls: &[IndirectCall]) -> Result<()> {
        self.unless_lost(|_| {
            lock(&self.indirect_table).replace(&self.streams, &self.modules.all(), calls)
        })
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        self.unless_lost(|_| self.modules.get(module.0)?.construct(&self.streams))
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        self.clean_up(|_| self.modules.remove(module.0)?.unload(&self.streams))
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        // The pool may not need the driver, and the program may hand the memory to a library next.
        self.unless_lost(|context| {
            context.select().and_then(|()| context.memory(request.kind).allocate(request))
        })
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        self.clean_up(|context| context.memory(kind).free(address))
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        // SAFETY: the caller's promise, and `sync` finishes the stream.
        self.enqueue(queue, |context, stream| unsafe { stream.copy(context, route, len) })
    }

    unsafe fn copy_rows(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        // SAFETY: the caller's promise, and `sync` finishes the stream.
        self.enqueue(queue, |context, stream| unsafe { stream.copy_rows(context, route, rows) })
    }

    fn fill(&self, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        self.enqueue(queue, |context, stream| stream.fill(context, WordFill::new(at, byte, len)))
    }

    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and the runtime launches only kernels of loaded modules.
        self.enqueue(queue, |context, stream| unsafe {
            let kernel = LoadedModule::<M>::kernel(launch.kernel);
            let grid = M::grid(context.settings(), kernel, &launch.size)?;
            M::launch(context, stream, kernel, launch, &grid)
        })
    }

    fn launch_size(&self, launch: &Launch<'_>) -> Result<LaunchSize> {
        // SAFETY: the runtime asks only about kernels of loaded modules.
        let kernel = unsafe { LoadedModule::<M>::kernel(launch.kernel) };
        let Grid { teams, threads, shared_bytes, .. } =
            M::grid(self.streams.context.settings(), kernel, &launch.size)?;
        Ok(LaunchSize { teams, threads, shared_bytes, ..launch.size })
    }

    fn shared_memory_limit(&self) -> Result<usize> {
        Ok(self.streams.context.shared_memory_limit())
    }

    fn sync(&self, queue: &mut Queue) -> Result<()> {
        self.streams.sync(queue)
    }

    fn record_event(&self, queue: &mut Queue) -> Result<Event> {
        let event = self.enqueue(queue, |context, stream| stream.record_event(context))?;
        Ok(Event(self.events.insert(event)))
    }

    fn wait_event(&self, event: Event) -> Result<()> {
        self.unless_lost(|context| context.wait_event(&*self.events.get(event.0)?))
    }

    fn release_event(&self, event: Event) -> Result<()> {
        self.clean_up(|context| {
            if let Some(event) = Arc::into_inner(self.events.remove(event.0)?) {
                context.release_event(event);
            }
            Ok(())
        })
    }

    fn open_interop(&self) -> Result<Interop> {
        let (interop, stream) = self.unless_lost(GpuContext::open_interop)?;
        lock(&self.interops).insert(interop.stream, Arc::new(stream));
        Ok(interop)
    }

    fn wait_interop(&self, interop: &Interop) -> Result<()> {
        let stream = self.interop_stream(interop)?;
        self.clean_up(|context| context.wait_interop(&stream))
    }

    fn close_interop(&self, interop: &Interop) -> Result<()> {
        self.clean_up(|_| {
            // This reference outlives the table's, so the driver is called with no lock held.
            let _stream = self.interop_stream(interop)?;
            lock(&self.interops).remove(&interop.stream);
            Ok(())
        })
    }

    fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        let pin = self.unless_lost(|context| context.pinned().acquire(context, at, len))?;
        let address = pin.address;
        lock(&self.pins).push((at, pin));
        Ok(address)
    }

    fn unpin(&self, at: HostAddr) -> Result<()> {
        self.clean_up(|context| {
            let mut pins = lock(&self.pins);
            let index = pins.iter().rposition(|(start, _)| *start == at).ok_or_else(|| {
                Error::new(ErrorKind::InvalidArgument, format!("no pinned memory starts at {at}"))
            })?;
            let (_, pin) = pins.remove(index);
            drop(pins);
            context.pinned().release(context, pin)
        })
    }
}

impl<M: GpuModule> Drop for GpuDevice<M> {
    fn drop(&mut self) {
        let context = &self.streams.context;
        for (_, pin) in lock(&self.pins).drain(..) {
            // This fails only when the device or the driver is gone.
            let _ = context.pinned().release(context, pin);
        }
    }
}

/// Objects that the runtime knows by number. They are handed out in an `Arc`, so that the table's
/// lock is not held while the driver works on one.
struct HandleTable<T> {
    /// What the objects are, for error messages.
    noun: &'static str,
    objects: Mutex<Slab<Arc<T>>>,
}

impl<T> HandleTable<T> {
    fn new(noun: &'static str) -> Self {
        Self { noun, objects: Mutex::default() }
    }

    fn insert(&self, object: T) -> u64 {
        lock(&self.objects).insert(Arc::new(object)) as u64
    }

    fn get(&self, handle: u64) -> Result<Arc<T>> {
        lock(&self.objects).get(handle as usize).cloned().ok_or_else(|| self.unknown(handle))
    }

    fn remove(&self, handle: u64) -> Result<Arc<T>> {
        lock(&self.objects).try_remove(handle as usize).ok_or_else(|| self.unknown(handle))
    }

    fn all(&self) -> Vec<Arc<T>> {
        lock(&self.objects).iter().map(|(_, object)| object.clone()).collect()
    }

    fn unknown(&self, handle: u64) -> Error {
        Error::new(ErrorKind::InvalidArgument, format!("there is no {} {handle}", self.noun))
    }
}
