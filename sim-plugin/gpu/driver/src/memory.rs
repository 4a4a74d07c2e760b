//! Allocations, page-locked memory, copies and fills.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

use simrun_events::findings::{AddressKind, Kind, RawFinding, Stack, Variable, address};
use simrun_gpu_engine::{Extent, Place, Usage, View};
use simrun_plugin_api::{Allocation, MemoryKind};
use simrun_sys::lock;

use crate::cuda::Outcome;
use crate::cuda::status::*;
use crate::driver::{Driver, Handle, MEMORY, State};
use crate::findings::classify;
use crate::stream::Work;

/// An upload from pageable memory that is larger than this goes at once if its stream is idle, which
/// saves keeping a copy of it. NVIDIA's driver does not return before such an upload either.
const MAX_STAGED_BYTES: usize = 1 << 20;

/// Memory that the host has allocated or registered.
pub struct Region {
    /// `None` for the program's own memory, which has been registered.
    kind: Option<MemoryKind>,
    pub context: Handle,
    gpu: usize,
    len: usize,
    /// How much of its GPU's memory it takes up.
    used_bytes: usize,
    /// The starts of the allocations that have taken its place, if it is a block of libgomp's.
    parts: Vec<usize>,
}

/// One mapping in a block of libgomp's.
pub struct Part {
    pub device: Range<usize>,
    /// The address of its data on the host. The table of a kernel's arguments has none.
    pub host: Option<usize>,
    /// An address in the program's call that mapped it.
    pub site: usize,
}

/// The live parts, by their starts. They are apart from the state, since the signal handler needs them.
static PARTS: Mutex<BTreeMap<usize, Part>> = Mutex::new(BTreeMap::new());

/// Says in a finding which of libgomp's mappings it concerns, if it concerns one.
pub fn with_mapping(mut raw: RawFinding) -> RawFinding {
    let parts = lock(&PARTS);
    let part = raw.allocation.as_ref().and_then(|allocation| parts.get(&allocation.start));
    if let Some(&Part { ref device, host: Some(host), site }) = part {
        raw.variable = Some(Variable { name: None, bytes: device.len(), mapped_at: None });
        drop(parts);
        raw.mapped_by = Stack::of_instruction(site);
        raw.host_data = Stack::of_instruction(host).pop();
    }
    raw
}

/// One end of a copy, which has been checked.
#[derive(Clone, Copy)]
pub enum End {
    /// Memory that the driver knows. It is looked up again when the copy runs.
    Known(usize),
    /// The program's own memory.
    Pageable(usize),
}

/// A copy or a fill that waits in a stream.
pub struct Transfer {
    source: Source,
    pub to: End,
    pub len: usize,
}

enum Source {
    Memory(End),
    /// What pageable memory held during the call.
    Staged(Vec<u8>),
    /// Four bytes to repeat.
    Pattern([u8; 4]),
}

impl State {
    /// The bytes allocated in a GPU's own memory.
    pub fn used_memory(&self, gpu: usize) -> usize {
        self.used_bytes.get(&gpu).copied().unwrap_or(0)
    }

    /// The bytes that are left on a GPU, if there is one with this number.
    pub(crate) fn free_memory(&self, gpu: usize) -> Option<usize> {
        Some(self.gpus.get(gpu)?.memory - self.used_memory(gpu))
    }

    pub(crate) fn allocate(&mut self, request: Allocation) -> Outcome<usize> {
        self.allocate_as(request, false)
    }

    /// A block of libgomp's takes up no memory until it is [split](Self::split).
    pub(crate) fn allocate_as(&mut self, request: Allocation, is_block: bool) -> Outcome<usize> {
        let Allocation { kind, size: len, align, offset } = request;
        let context = self.current()?;
        self.require(len > 0, INVALID_VALUE, "the size is zero")?;
        let (gpu, is_on_gpu) = (self.contexts[&context].gpu, kind == MemoryKind::Device);
        let room = match is_on_gpu {
            true => self.gpus[gpu].memory - self.used_memory(gpu),
            false => simrun_sys::limits::machine_memory() as usize,
        };
        let allocate =
            || MEMORY.allocate_at(is_on_gpu.then_some(gpu as u32), len, align, offset).ok();
        let start = (len <= room || is_block).then(allocate).flatten().ok_or(OUT_OF_MEMORY)?;
        let used_bytes = if is_on_gpu && !is_block { len } else { 0 };
        *self.used_bytes.entry(gpu).or_default() += used_bytes;
        let region = Region { kind: Some(kind), context, gpu, len, used_bytes, parts: Vec::new() };
        self.regions.insert(start, region);
        Ok(start)
    }

    /// Leaves only some parts of a block in use, each as an allocation of its own.
    pub(crate) fn split(&mut self, block: usize, parts: Vec<Part>) {
        // Another thread may have unmapped it already.
        let Some(region) = self.regions.get_mut(&block).filter(|_| !parts.is_empty()) else {
            return;
        };
        MEMORY.split(block, parts.iter().map(|it| it.device.clone()));
        let used = self.used_bytes.entry(region.gpu).or_default();
        let bytes: usize = parts.iter().map(|it| it.device.len()).sum();
        region.used_bytes = bytes.min(self.gpus[region.gpu].memory - *used);
        *used += region.used_bytes;
        region.parts = parts.iter().map(|it| it.device.start).collect();
        lock(&PARTS).extend(parts.into_iter().map(|it| (it.device.start, it)));
    }

    /// # Safety
    /// If the memory exists, it must stay until it is released. No kernel may write it if it is read-only.
    pub(crate) unsafe fn register(
        &mut self,
        start: usize,
        len: usize,
        is_read_only: bool,
    ) -> Outcome {
        let context = self.current()?;
        let last = len.checked_sub(1).and_then(|last| start.checked_add(last));
        let unit = if self.probe.locks_whole_pages { simrun_sys::PAGE } else { 1 };
        let first = start / unit * unit;
        if last.is_some_and(|last| {
            self.overlaps_region(first, (last / unit * unit - first).saturating_add(unit))
        }) {
            return Err(HOST_MEMORY_ALREADY_REGISTERED);
        }
        let is_host = |at| matches!(classify(at, None), AddressKind::Host);
        let exists = is_host(start) && last.is_some_and(is_host);
        self.require(exists, INVALID_VALUE, "the range is not host memory")?;
        // A caller may find out by trying, so this breaks no rule.
        if !is_read_only && simrun_sys::process::mapped_at(start).is_some_and(|(_, writes)| !writes)
        {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller's promise, and it overlaps nothing that the driver has.
        unsafe { MEMORY.register_host(start..start + len) };
        let gpu = self.contexts[&context].gpu;
        let region = Region { kind: None, context, gpu, len, used_bytes: 0, parts: Vec::new() };
        self.regions.insert(start, region);
        Ok(())
    }

    /// Frees or unregisters memory of one of these kinds. It does not wait for queued work, so that
    /// work which still needs the memory is found out.
    pub(crate) fn release(
        &mut self,
        start: usize,
        kinds: &[Option<MemoryKind>],
        status: u32,
    ) -> Outcome {
        self.current_even_if_lost()?;
        let is_known = self.regions.get(&start).is_some_and(|region| kinds.contains(&region.kind));
        self.require(is_known, status, "the address does not start a range of this kind")?;
        self.remove_region(start);
        Ok(())
    }

    /// Frees what a context has allocated. What it has registered is there for all contexts.
    pub(crate) fn free_all(&mut self, context: Handle) {
        let own = self.regions.iter().filter(|(_, it)| it.context == context && it.kind.is_some());
        let starts: Vec<_> = own.map(|(start, _)| *start).collect();
        starts.into_iter().for_each(|start| self.remove_region(start));
    }

    fn remove_region(&mut self, start: usize) {
        let Some(Region { gpu, used_bytes, parts, .. }) = self.regions.remove(&start) else {
            return;
        };
        *self.used_bytes.entry(gpu).or_default() -= used_bytes;
        MEMORY.free(start);
        for part in parts {
            MEMORY.free(part);
            lock(&PARTS).remove(&part);
        }
    }

    fn overlaps_region(&self, at: usize, len: usize) -> bool {
        let last = self.regions.range(..at.saturating_add(len)).next_back();
        last.is_some_and(|(start, region)| start + region.len > at)
    }

    /// The addresses of the allocation or variable that holds an address.
    pub(crate) fn address_range(&mut self, at: usize) -> Outcome<Range<usize>> {
        let gpu = self.current_context()?.gpu;
        // libgomp would refuse a copy that runs past the end, and the driver would never see it.
        let end = |end| if self.client.is_libgomp { isize::MAX as usize } else { end };
        match MEMORY.locate(at) {
            // The start of a block that has been split lies in no allocation any more.
            _ if self.regions.contains_key(&at) => return Ok(at..end(at + self.regions[&at].len)),
            Place::Live(it) if it.holds(at, 1) => return Ok(it.start..end(it.start + it.size)),
            // libgomp asks before each copy and free, and gives up on this answer.
            _ if self.client.is_libgomp => {
                let place = classify(at, Some(gpu));
                let raw = if simrun_sys::libgomp::is_freeing() {
                    let message = "the program freed an address that is no live allocation";
                    address::about(RawFinding::new(Kind::InvalidFree, message), at, place)
                } else {
                    address::misuse("the device's end of a copy is in", at, place)
                };
                self.client.report(raw, gpu, true);
            }
            _ => {}
        }
        Err(NOT_FOUND)
    }

    /// Refuses a range, with the finding that says what is wrong with it if there is one.
    fn refuse_range(&mut self, raw: Option<RawFinding>, gpu: usize, breach: &str) -> u32 {
        match raw.filter(|_| self.client.reporter.is_some()) {
            Some(raw) => self.client.report(raw, gpu, true),
            None => _ = self.refuse(INVALID_VALUE, breach),
        }
        INVALID_VALUE
    }

    fn reaches_host(&self, context: Handle) -> bool {
        lock(&self.contexts[&context].engine.settings).reaches_host
    }

    /// Requires that a range lies in one object that a context's GPU can reach.
    pub(crate) fn device_end(&mut self, context: Handle, at: usize, len: usize) -> Outcome<End> {
        let gpu = self.context(context)?.gpu;
        match MEMORY.locate(at) {
            Place::Live(Extent { usage: Usage::Heap | Usage::Code, .. }) => {
                let breach = "the host cannot copy code, or memory from a kernel's `malloc`";
                return Err(self.refuse(INVALID_VALUE, breach));
            }
            Place::Live(it) if it.holds(at, len) && it.gpu.is_none_or(|it| it as usize == gpu) => {
                return Ok(End::Known(at));
            }
            _ => {}
        }
        match classify(at, Some(gpu)) {
            AddressKind::Host if self.reaches_host(context) => Ok(End::Pageable(at)),
            place => {
                let raw = address::bad_device_end(at, len, place);
                Err(self.refuse_range(raw, gpu, "the range is not in one allocation of this GPU"))
            }
        }
    }

    /// Requires that a range is host memory, and wholly page-locked or not at all.
    pub(crate) fn host_end(&mut self, context: Handle, at: usize, len: usize) -> Outcome<End> {
        let gpu = self.context(context)?.gpu;
        self.require(at >= simrun_sys::PAGE, INVALID_VALUE, "the host's address is null")?;
        match MEMORY.locate(at) {
            Place::Live(it @ Extent { gpu: None, .. }) if it.holds(at, len) => Ok(End::Known(at)),
            Place::Outside if !self.overlaps_region(at, len) => Ok(End::Pageable(at)),
            Place::Live(Extent { gpu: None, .. }) | Place::Outside => {
                Err(self.refuse(INVALID_VALUE, "the range crosses an edge of page-locked memory"))
            }
            _ if self.reaches_host(context) => self.device_end(context, at, len),
            _ => {
                let raw = address::bad_host_end(at, len, classify(at, None));
                Err(self.refuse_range(Some(raw), gpu, "a device address is given as a host one"))
            }
        }
    }

    /// Takes a range as whichever kind of memory its address says.
    pub(crate) fn either_end(&mut self, context: Handle, at: usize, len: usize) -> Outcome<End> {
        match MEMORY.locate(at) {
            Place::Live(it) if it.holds(at, len) => Ok(End::Known(at)),
            Place::Outside => self.host_end(context, at, len),
            _ => self.device_end(context, at, len),
        }
    }
}

impl Driver {
    /// Queues a copy. If it `waits`, it has finished when this returns.
    ///
    /// # Safety
    /// A pageable source must be readable now, and a pageable destination writable until the stream
    /// has finished.
    pub unsafe fn copy(
        &mut self,
        stream: Handle,
        [from, to]: [End; 2],
        len: usize,
        waits: bool,
    ) -> Outcome {
        let (mut source, mut waits) = (Source::Memory(from), waits);
        if let (End::Pageable(at), false) = (from, waits) {
            // The source is read now, so it must have all that earlier copies are to bring to it.
            self.finish_downloads(at..at + len)?;
            waits = len > MAX_STAGED_BYTES && self.is_idle(stream);
            if !waits {
                // SAFETY: the caller's promise.
                let bytes =
                    unsafe { std::slice::from_raw_parts(with_exposed_provenance_mut(at), len) };
                source = Source::Staged(self.unlocked(|| bytes.to_vec()));
            }
        }
        let point = self.enqueue(stream, Work::Transfer(Transfer { source, to, len }))?;
        if waits { self.run_until(point) } else { Ok(()) }
    }

    /// Queues a fill with `count` copies of a pattern of one or four bytes.
    pub fn fill(&mut self, stream: Handle, at: usize, pattern: &[u8], count: usize) -> Outcome {
        let (context, stream) = self.stream(stream)?;
        self.require(
            at.is_multiple_of(pattern.len()),
            INVALID_VALUE,
            "the address is not aligned",
        )?;
        let len = count.saturating_mul(pattern.len());
        let to = self.device_end(context, at, len)?;
        let source = Source::Pattern(std::array::from_fn(|index| pattern[index % pattern.len()]));
        self.enqueue(stream, Work::Transfer(Transfer { source, to, len })).map(drop)
    }

    /// Carries out a copy or fill whose turn has come.
    pub fn transfer(
        &mut self,
        Transfer { source, to, len }: Transfer,
        gpu: usize,
        is_in_call: bool,
    ) -> Outcome {
        let work = || {
            let ((target, written), mut read) = (to.bytes(len)?, None);
            // SAFETY: a view keeps its bytes alive, and the program answers for its own.
            unsafe {
                match source {
                    Source::Memory(from) => {
                        let bytes;
                        (bytes, read) = from.bytes(len)?;
                        target.copy_from(bytes, len);
                    }
                    Source::Staged(bytes) => target.copy_from(bytes.as_ptr(), len),
                    Source::Pattern(word) if word == [word[0]; 4] => {
                        target.write_bytes(word[0], len)
                    }
                    Source::Pattern(word) => {
                        (0..len / 4)
                            .for_each(|index| target.cast::<[u8; 4]>().add(index).write(word));
                    }
                }
            }
            written.inspect(|written| written.note_written(len, read.as_ref()));
            Ok(())
        };
        self.unlocked(work).map_err(|at: usize| {
            if self.client.reporter.is_none() {
                return self
                    .refuse(ILLEGAL_ADDRESS, "memory was released while work on it was queued");
            }
            let act = format!("a queued copy or fill of {len} bytes has reached");
            self.client.report(address::misuse(&act, at, classify(at, Some(gpu))), gpu, is_in_call);
            ILLEGAL_ADDRESS
        })
    }
}

impl End {
    /// Where its bytes are, and what keeps them there. Fails with its address if it has been released.
    fn bytes(self, len: usize) -> Result<(*mut u8, Option<View>), usize> {
        match self {
            Self::Known(at) => {
                MEMORY.view(at, len).map(|view| (view.as_ptr(), Some(view))).ok_or(at)
            }
            Self::Pageable(at) => Ok((with_exposed_provenance_mut(at), None)),
        }
    }
}
