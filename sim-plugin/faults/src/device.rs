//! A started device with the layer around it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use simrun_plugin_api::*;
use simrun_scenario::config::{Feature, Op, StepKind, Subject};
use simrun_sys::lock;

use crate::context::{self, Request};
use crate::injector::Injector;
use crate::link::SlowQueue;
use crate::work::{Work, or_alone};

pub struct FaultyDevice {
    inner: Box<dyn Device>,
    index: u32,
    injector: Arc<Injector>,
    names: Mutex<Names>,
    /// After a crash, the wrapped device must get each call at once, to refuse it.
    has_crashed: AtomicBool,
}

/// What faults can know the device's handles by.
#[derive(Default)]
struct Names {
    images: HashMap<ModuleId, String>,
    /// Each kernel's symbol and image.
    kernels: HashMap<KernelId, (String, String)>,
    /// Each allocation's variable and size.
    blocks: HashMap<DeviceAddr, (String, u64)>,
}

impl FaultyDevice {
    pub fn new(inner: Box<dyn Device>, index: u32, injector: Arc<Injector>) -> Self {
        Self {
            inner,
            index,
            injector,
            names: Mutex::default(),
            has_crashed: AtomicBool::new(false),
        }
    }

    /// The wrapped device, unless a fault has lost it.
    fn alive(&self) -> Result<&dyn Device> {
        self.injector.check_alive(self.index).map(|()| &*self.inner)
    }

    fn watched(&self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| {
            let is_fatal = matches!(error.kind, ErrorKind::KernelFault | ErrorKind::Lost);
            self.has_crashed.fetch_or(is_fatal, Relaxed);
        })
    }

    /// Has `allocate` meet the request at this position of its batch, unless a fault strikes that.
    fn allocate_with(
        &self,
        request: Allocation,
        position: usize,
        allocate: impl FnOnce() -> Result<DeviceAddr>,
    ) -> Result<DeviceAddr> {
        let (variable, size) = (context::variable(position), request.size as u64);
        let subject = Subject { size, variable: &variable, ..Subject::default() };
        self.injector.admit(self.index, Op::Alloc, subject)?;
        let address = allocate()?;
        lock(&self.names).blocks.insert(address, (variable, size));
        Ok(address)
    }

    fn admit_free(&self, address: DeviceAddr) -> Result<()> {
        let (variable, size) = lock(&self.names).blocks.remove(&address).unwrap_or_default();
        let subject = Subject { size, variable: &variable, ..Subject::default() };
        self.injector.admit(self.index, Op::Free, subject).map(drop)
    }

    /// The wrapped device's queue, once it has all of the work so far.
    fn drained<'a>(&self, slow: &'a mut SlowQueue) -> Result<&'a mut Queue> {
        slow.drain(&*self.inner, || self.alive().map(drop)).map(|()| &mut slow.inner)
    }

    /// Does an operation as one step. A construct keeps other threads out afterwards too.
    fn as_step(
        &self,
        op: Op,
        subject: Subject<'_>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.injector.layer.step(self.index, StepKind::Op(op), subject.name(), subject.size);
        let outcome = work();
        if context::construct().is_none() {
            self.injector.layer.release();
        }
        outcome
    }

    fn check_offered(&self, work: Work) -> Result<()> {
        let settings = |index: u32| self.injector.layer.config.devices.get(index as usize);
        let has = |index, feature| settings(index).is_none_or(|device| device.has(feature));
        match work.route() {
            None if !has(self.index, Feature::Fill) => Err(Error::unsupported()),
            Some(Route::ToPeer { peer, .. }) => {
                if !(has(self.index, Feature::PeerAccess) && has(peer, Feature::PeerAccess)) {
                    return Err(Error::unsupported());
                }
                // This device is not the one that is lost.
                let its_fault = |error| {
                    Error::injected(ErrorKind::Failed, format!("its peer is gone: {error}"))
                };
                self.injector.check_alive(peer).map_err(its_fault)
            }
            _ => Ok(()),
        }
    }

    /// Queues the copy or fill at this position of its batch, once it has had its step and its verdict.
    ///
    /// # Safety
    /// As for [`Work::queue`].
    unsafe fn transfer(&self, queue: &mut Queue, work: Work, position: usize) -> Result<()> {
        let Self { inner, index, injector, .. } = self;
        let layer = &injector.layer;
        let variable = &context::variable(position);
        self.check_offered(work)?;
        let subject = Subject { size: work.size() as u64, variable, ..Subject::default() };
        self.as_step(work.op(), subject, || {
            let verdict = injector.judge(*index, work.op(), subject)?;
            let time = work.link(layer.settings(*index)).time(subject.size);
            let time = layer.charge(*index, time.saturating_add(verdict.delay));
            let slow = SlowQueue::of(queue);
            let may_wait = verdict.corrupt.is_none() && layer.scheduler.is_none();
            if may_wait && !time.is_zero() && !work.is_optional() && !self.has_crashed.load(Relaxed)
            {
                // SAFETY: the caller's promise.
                unsafe { slow.defer(work, time) };
                return Ok(());
            }
            let queue = self.drained(slow)?;
            std::thread::sleep(time);
            // SAFETY: the caller's promise.
            unsafe {
                work.queue(self.alive()?, queue)?;
                verdict.corrupt.map_or(Ok(()), |choice| work.corrupt(&**inner, queue, choice))
            }
        })
    }
}

impl Device for FaultyDevice {
    fn load(&self, image: &Image<'_>) -> Result<ModuleId> {
        let subject = Subject { image: image.origin, ..Subject::default() };
        let verdict = self.injector.admit(self.index, Op::Load, subject)?;
        let len = if verdict.corrupt.is_some() { image.bytes.len() / 2 } else { image.bytes.len() };
        let module = self.inner.load(&Image { bytes: &image.bytes[..len], ..*image })?;
        lock(&self.names).images.insert(module, image.origin.to_owned());
        Ok(module)
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelId> {
        let kernel = self.alive()?.kernel(module, name)?;
        let mut names = lock(&self.names);
        let image = names.images.get(&module).cloned().unwrap_or_default();
        names.kernels.insert(kernel, (name.to_owned(), image));
        Ok(kernel)
    }

    fn global(&self, module: ModuleId, name: &str) -> Result<Global> {
        self.alive()?.global(module, name)
    }

    fn set_indirect_calls(&self, table: &[IndirectCall]) -> Result<()> {
        self.alive()?.set_indirect_calls(table)
    }

    fn construct(&self, module: ModuleId) -> Result<()> {
        self.alive()?.construct(module)
    }

    fn unload(&self, module: ModuleId) -> Result<()> {
        lock(&self.names).images.remove(&module);
        self.alive()?.unload(module)
    }

    fn allocate(&self, request: Allocation) -> Result<DeviceAddr> {
        context::check_repeat(Request::Allocate(request))?;
        self.allocate_with(request, 0, || self.inner.allocate(request))
    }

    fn allocate_many(&self, orders: &mut [Order]) -> Result<usize> {
        let requests: Vec<_> =
            orders.iter().map(|order| Request::Allocate(order.request)).collect();
        Ok(context::batch(requests.into_iter(), |position| {
            let (request, order) = (orders[position].request, &mut orders[position..=position]);
            let allocate = || match taken(self.inner.allocate_many(order))? {
                0 => self.inner.allocate(request),
                _ => Ok(order[0].address),
            };
            order[0].address = self.allocate_with(request, position, allocate)?;
            Ok(())
        }))
    }

    fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        context::check_repeat(Request::Free(address))?;
        self.admit_free(address)?;
        self.inner.free(kind, address)
    }

    fn free_many(&self, addresses: &[DeviceAddr]) -> Result<usize> {
        Ok(context::batch(addresses.iter().copied().map(Request::Free), |position| {
            let address = addresses[position];
            self.admit_free(address)?;
            or_alone(self.inner.free_many(&[address]), || {
                self.inner.free(MemoryKind::Device, address)
            })
        }))
    }

    unsafe fn copy(&self, queue: &mut Queue, route: Route, len: usize) -> Result<()> {
        context::check_repeat(Request::Copy(Transfer { route, len }))?;
        // SAFETY: the caller's promise.
        unsafe { self.transfer(queue, Work::Copy(route, len), 0) }
    }

    unsafe fn copy_many(&self, queue: &mut Queue, transfers: &[Transfer]) -> Result<usize> {
        Ok(context::batch(transfers.iter().copied().map(Request::Copy), |position| {
            let Transfer { route, len } = transfers[position];
            // SAFETY: the caller's promise.
            unsafe { self.transfer(queue, Work::Batched(route, len), position) }
        }))
    }

    unsafe fn copy_rows(&self, queue: &mut Queue, route: Route, rows: Rows) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(queue, Work::Rows(route, rows), 0) }
    }

    fn fill(&self, queue: &mut Queue, at: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        // SAFETY: a fill has no end on the host.
        unsafe { self.transfer(queue, Work::Fill(at, byte, len), 0) }
    }

    unsafe fn launch(&self, queue: &mut Queue, launch: &Launch<'_>) -> Result<()> {
        let (kernel, image) =
            &lock(&self.names).kernels.get(&launch.kernel).cloned().unwrap_or_default();
        let subject = Subject { kernel, image, ..Subject::default() };
        let queue = self.drained(SlowQueue::of(queue))?;
        self.as_step(Op::Launch, subject, || {
            self.injector.admit(self.index, Op::Launch, subject)?;
            // SAFETY: the caller's promise.
            self.watched(unsafe { self.alive()?.launch(queue, launch) })?;
            self.injector.layer.step(self.index, StepKind::Resume, subject.name(), 0);
            Ok(())
        })
    }

    fn launch_size(&self, launch: &Launch<'_>) -> Result<LaunchSize> {
        self.inner.launch_size(launch)
    }

    fn shared_memory_limit(&self) -> Result<usize> {
        self.inner.shared_memory_limit()
    }

    /// If a fault strikes, the pending copies never happen.
    fn sync(&self, queue: &mut Queue) -> Result<()> {
        let mut slow = SlowQueue::take(queue);
        let admitted = self.injector.admit(self.index, Op::Sync, Subject::default());
        let drained = admitted.and_then(|_| self.drained(&mut slow).map(drop));
        self.watched(drained.and(self.inner.sync(&mut slow.inner)))
    }

    fn record_event(&self, queue: &mut Queue) -> Result<Event> {
        self.alive()?.record_event(self.drained(SlowQueue::of(queue))?)
    }

    fn wait_event(&self, event: Event) -> Result<()> {
        self.inner.wait_event(event).and(self.alive().map(drop))
    }

    fn release_event(&self, event: Event) -> Result<()> {
        self.inner.release_event(event)
    }

    fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        self.alive()?.pin(at, len)
    }

    fn unpin(&self, at: HostAddr) -> Result<()> {
        self.alive()?.unpin(at)
    }

    fn open_interop(&self) -> Result<Interop> {
        self.alive()?.open_interop()
    }

    fn wait_interop(&self, interop: &Interop) -> Result<()> {
        self.inner.wait_interop(interop).and(self.alive().map(drop))
    }

    fn close_interop(&self, interop: &Interop) -> Result<()> {
        self.inner.close_interop(interop)
    }

    fn note(&self, note: Note, text: &str) {
        self.inner.note(note, text);
    }
}
