//! All the memory that a device's addresses can name: its heap, its images' variables, pinned host
//! memory, and the memory that it shares with the other devices. Each copy is checked against these.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

use simrun_events::findings::{Kind, RawFinding};
use simrun_plugin_api::{Allocation, DeviceAddr, Error, ErrorKind, HostAddr, MemoryKind, Result};
use simrun_sys::fork::Generation;
use simrun_sys::process::file_identity;
use simrun_sys::{PAGE, lock, read, write};

use super::findings::{self, Place};
use crate::cannot;
use crate::heap::{Capacity, Heap, Layout, Space};
use crate::process::DeviceProcess;

/// A variable of an image.
#[derive(Clone, Copy)]
pub struct Variable {
    pub size: usize,
    /// Where the program finds its bytes.
    pub view: usize,
}

pub struct Memory {
    pub family: Arc<Family>,
    pub index: u32,
    pub heap: Heap,
    /// The process that the memory is lost with.
    process: Option<Arc<DeviceProcess>>,
    /// Whether kernels can reach all of the program's memory.
    unified: bool,
    variables: RwLock<BTreeMap<usize, Variable>>,
    /// The start and length of each pinned range of host memory.
    pins: Mutex<Vec<(usize, usize)>>,
}

const SWAPPED: &str = "check that each pointer goes with the number of the device that holds it";

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

impl Memory {
    pub fn new(
        family: Arc<Family>,
        index: u32,
        heap: Heap,
        process: Option<Arc<DeviceProcess>>,
        unified: bool,
    ) -> Arc<Self> {
        let (variables, pins) = Default::default();
        let memory = Arc::new(Self { family, index, heap, process, unified, variables, pins });
        memory.family.add(index, &memory);
        memory
    }

    /// Fails if the device is lost, or belongs to this process's parent.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        if self.family.generation.has_forked() {
            let cause = "the device was started before fork() and belongs to the parent process";
            return Err(Error::new(ErrorKind::Lost, cause));
        }
        self.process.as_ref().map_or(Ok(()), |process| process.check_alive())
    }

    fn heap_for(&self, kind: MemoryKind) -> &Heap {
        if kind == MemoryKind::Device { &self.heap } else { &self.family.pool }
    }

    pub fn allocate(&self, request: &Allocation) -> Result<DeviceAddr> {
        self.heap_for(request.kind).allocate(request, false).map(DeviceAddr)
    }

    pub fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        match self.heap_for(kind).free(address.0) {
            Some(Err(damage)) if !findings::note(|| findings::damage(damage)) => {
                Err(Error::new(ErrorKind::KernelFault, damage.to_string()))
            }
            Some(_) => Ok(()),
            None => Err(invalid(format!("cannot free {address}: it is {}", self.place(address.0)))),
        }
    }

    pub fn is_isolated(&self) -> bool {
        self.process.is_some()
    }

    /// Whether an address lies in this device's own memory.
    pub fn owns(&self, address: usize) -> bool {
        self.heap.space().addresses().contains(&address) || self.variable_at(address).is_some()
    }

    /// Where the program finds `len` bytes of device memory, which must lie in one object.
    #[inline]
    pub fn view(&self, at: DeviceAddr, len: usize) -> Result<*mut u8> {
        self.find(at, len).map_or_else(|| self.view_elsewhere(at.0, len), Ok)
    }

    /// The same for an allocation or a variable alone, where none is no mistake.
    #[inline]
    pub fn find(&self, DeviceAddr(at): DeviceAddr, len: usize) -> Option<*mut u8> {
        for heap in [&self.heap, &self.family.pool] {
            if heap.holding(at, len, drop).is_some() {
                return Some(heap.space().view(at));
            }
        }
        let (start, Variable { size, view }) = self.variable_at(at)?;
        (len <= size - (at - start)).then_some((view + (at - start)) as *mut u8)
    }

    fn view_elsewhere(&self, at: usize, len: usize) -> Result<*mut u8> {
        let is_pinned =
            |&(start, size): &(usize, usize)| at >= start && len <= size.saturating_sub(at - start);
        let place = self.place(at);
        if matches!(place, Place::Host) && (self.unified || lock(&self.pins).iter().any(is_pinned))
        {
            return Ok(at as *mut u8);
        }
        // A routine that refuses a null pointer or a stray number has answered it well enough.
        if !matches!(place, Place::Null | Place::Unmapped) {
            let act = format!("the device's end of a copy or fill of {len} bytes is in");
            let act = if place.is_inside() {
                format!("a copy or fill of {len} bytes reaches")
            } else {
                act
            };
            let help = matches!(place, Place::Host).then(|| SWAPPED.into());
            findings::note_cause(|| RawFinding { help, ..findings::misuse(&act, at, place) });
        }
        Err(invalid(format!(
            "the {len} bytes at {at:#x} are not all device memory: that address is {place}"
        )))
    }

    /// Where the program finds both ends of a copy between its own memory and an allocation of this
    /// device, as nearly all are. Other copies may be right too.
    #[inline(always)]
    pub fn plain_ends(
        &self,
        host: HostAddr,
        DeviceAddr(at): DeviceAddr,
        len: usize,
    ) -> Option<(*mut u8, *mut u8)> {
        let space = self.heap.space();

        let is_doubtful = Space::may_hold(host.0)
            || space.claims(host.0)
            || self.family.pool.space().claims(host.0);
        if is_doubtful || host.0 < PAGE || host.0.checked_add(len).is_none() {
            return None;
        }
        self.heap.holding(at, len, drop).map(|()| (host.as_ptr(), space.view(at)))
    }

    /// The host end of a copy, checked as far as that takes no system call.
    #[inline]
    pub fn host_view(&self, at: HostAddr, len: usize) -> Result<*mut u8> {
        let is_device_memory = self.heap.space().claims(at.0);
        if self.family.pool.space().claims(at.0) || is_device_memory && self.unified {
            return self.view(DeviceAddr(at.0), len);
        }
        let is_device_memory = is_device_memory || self.family.is_isolated_memory(at.0);
        if is_device_memory || at.0 < PAGE || at.0.checked_add(len).is_none() {
            let place = self.place(at.0);
            if is_device_memory {
                let message =
                    format!("the host's end of a copy of {len} bytes is in device memory");
                let raw = RawFinding::new(Kind::DevicePointerOnHost, message);
                let help = Some(SWAPPED.into());
                findings::note_cause(|| findings::about(RawFinding { help, ..raw }, at.0, place));
            }
            return Err(invalid(format!(
                "the {len} bytes at {at} are not host memory: that address is {place}"
            )));
        }
        Ok(at.as_ptr())
    }

    pub fn place(&self, address: usize) -> Place {
        for (heap, name) in [(&self.heap, "device"), (&self.family.pool, "shared")] {
            if heap.space().addresses().contains(&address) {
                let near = |block| Place::Allocation { heap: name, address, block };
                let nowhere =
                    || Place::Unallocated { heap: name, was_used: heap.was_used(address) };
                return heap.block_near(address).map_or_else(nowhere, near);
            }
        }
        if let Some((start, Variable { size, .. })) = self.variable_at(address) {
            return Place::Variable { address, start, size };
        }
        let owner = self.family.members().find(|other| other.owns(address));
        owner.map_or_else(|| Place::outside(address), |other| Place::OtherDevice(other.index))
    }

    fn variable_at(&self, address: usize) -> Option<(usize, Variable)> {
        let (&start, &variable) = read(&self.variables).range(..=address).next_back()?;
        (address - start < variable.size).then_some((start, variable))
    }

    pub fn change_variables(&self, change: impl FnOnce(&mut BTreeMap<usize, Variable>)) {
        change(&mut write(&self.variables));
    }

    /// Copies are as fast without pinning, so this only lets them name the range as device memory.
    pub fn pin(&self, at: HostAddr, len: usize) -> Result<DeviceAddr> {
        self.host_view(at, len)?;
        lock(&self.pins).push((at.0, len));
        Ok(DeviceAddr(at.0))
    }

    pub fn unpin(&self, at: HostAddr) -> Result<()> {
        let mut pins = lock(&self.pins);
        let index = pins.iter().rposition(|(start, _)| *start == at.0);
        pins.remove(index.ok_or_else(|| invalid(format!("no pinned memory starts at {at}")))?);
        Ok(())
    }
}

/// The latest devices to start, for callers that have no plugin at hand, such as a signal handler.
static CURRENT: Mutex<Weak<Family>> = Mutex::new(Weak::new());

/// What the started devices of one plugin share.
pub struct Family {
    pub generation: Generation,
    /// Host and shared memory: the program and every device see it at one address.
    pub pool: Heap,
    pool_file: OwnedFd,
    pool_identity: Option<(u64, u64)>,
    /// Each device's memory, by its index.
    members: Box<[OnceLock<Weak<Memory>>]>,
}

impl Family {
    pub fn new(devices: usize, pool_capacity: Capacity) -> Result<Arc<Self>> {
        let (space, pool_file) = Space::pool(Layout::for_capacity(pool_capacity.bytes))
            .map_err(cannot("reserve address space for shared memory"))?;
        let family = Arc::new(Self {
            generation: Generation::current(),
            pool: Heap::new(space, pool_capacity, 0),
            pool_identity: file_identity(&pool_file),
            pool_file,
            members: (0..devices).map(|_| OnceLock::new()).collect(),
        });
        *lock(&CURRENT) = Arc::downgrade(&family);
        Ok(family)
    }

    pub fn current() -> Option<Arc<Self>> {
        lock(&CURRENT).upgrade()
    }

    /// The pool's file, unless the program has closed descriptors that it did not open.
    pub fn pool_file(&self) -> Result<BorrowedFd<'_>> {
        if file_identity(&self.pool_file) != self.pool_identity {
            let cause = "the program has closed the descriptor of the devices' shared memory";
            return Err(Error::new(ErrorKind::Failed, cause));
        }
        Ok(self.pool_file.as_fd())
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn add(&self, index: u32, memory: &Arc<Memory>) {
        let _ = self.members[index as usize].set(Arc::downgrade(memory));
    }

    /// The memory of a device that has started.
    pub fn member(&self, index: u32) -> Option<Arc<Memory>> {
        self.members.get(index as usize)?.get()?.upgrade()
    }

    /// Whether an address is one that only a device process can reach.
    #[inline]
    pub fn is_isolated_memory(&self, address: usize) -> bool {
        Space::may_hold(address) && self.members().any(|it| it.is_isolated() && it.owns(address))
    }

    pub fn members(&self) -> impl Iterator<Item = Arc<Memory>> {
        (0..self.size() as u32).filter_map(|index| self.member(index))
    }
}
