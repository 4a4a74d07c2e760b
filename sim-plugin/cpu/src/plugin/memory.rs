//! All the memory that a device's addresses can name: its heap, its images' variables, pinned host
//! memory, and the memory that it shares with the other devices. Each copy is checked against these.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

use simrun_events::findings::{AddressKind, address};
use simrun_plugin_api::{Allocation, DeviceAddr, Error, ErrorKind, HostAddr, MemoryKind, Result};
use simrun_sys::fork::Generation;
use simrun_sys::process::file_identity;
use simrun_sys::{PAGE, lock, read, write};

use super::findings;
use crate::cannot;
use crate::heap::{Block, Capacity, Heap, Layout, Space};
use crate::process::DeviceProcess;

/// A variable of an image.
#[derive(Clone, Copy)]
pub struct Variable {
    pub size: usize,
    /// Where the program finds its bytes.
    pub view: usize,
}

/// One device's memory.
pub struct Memory {
    pub group: Arc<DeviceGroup>,
    pub index: u32,
    pub heap: Heap,
    /// The device's process, if it has one. The memory is lost when that process ends.
    process: Option<Arc<DeviceProcess>>,
    /// Whether kernels can reach all of the program's memory.
    unified: bool,
    variables: RwLock<BTreeMap<usize, Variable>>,
    /// The start and length of each pinned range of host memory.
    pins: Mutex<Vec<(usize, usize)>>,
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

impl Memory {
    pub fn new(
        group: Arc<DeviceGroup>,
        index: u32,
        heap: Heap,
        process: Option<Arc<DeviceProcess>>,
        unified: bool,
    ) -> Arc<Self> {
        let (variables, pins) = Default::default();
        let memory = Arc::new(Self { group, index, heap, process, unified, variables, pins });
        memory.group.add(index, &memory);
        memory
    }

    /// Fails if the device is lost, or belongs to this process's parent.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        if self.group.generation.has_forked() {
            let cause = "the device was started before fork() and belongs to the parent process";
            return Err(Error::new(ErrorKind::Lost, cause));
        }
        self.process.as_ref().map_or(Ok(()), |process| process.check_alive())
    }

    fn heap_for(&self, kind: MemoryKind) -> &Heap {
        if kind == MemoryKind::Device { &self.heap } else { &self.group.pool }
    }

    pub fn allocate(&self, request: &Allocation) -> Result<DeviceAddr> {
        self.heap_for(request.kind).allocate(request, false).map(DeviceAddr)
    }

    pub fn free(&self, kind: MemoryKind, address: DeviceAddr) -> Result<()> {
        match self.heap_for(kind).free(address.0) {
            Some(Err(damage)) if !findings::report(|| findings::damage(damage)) => {
                Err(Error::new(ErrorKind::KernelFault, damage.to_string()))
            }
            Some(_) => Ok(()),
            None => {
                Err(invalid(format!("cannot free {address}: it is {}", self.classify(address.0))))
            }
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

    /// Like `view`, but looks only at allocations and variables, and reports nothing if there is
    /// none.
    #[inline]
    pub fn find(&self, DeviceAddr(at): DeviceAddr, len: usize) -> Option<*mut u8> {
        for heap in [&self.heap, &self.group.pool] {
            if heap.holding(at, len, drop).is_some() {
                return Some(heap.space().view(at));
            }
        }
        let (start, Variable { size, view }) = self.variable_at(at)?;
        (len <= size - (at - start)).then_some((view + (at - start)) as *mut u8)
    }

    /// Accepts pinned or unified host memory as device memory. Any other address is an error, and
    /// most are a finding.
    fn view_elsewhere(&self, at: usize, len: usize) -> Result<*mut u8> {
        let is_pinned =
            |&(start, size): &(usize, usize)| at >= start && len <= size.saturating_sub(at - start);
        let place = self.classify(at);
        if matches!(place, AddressKind::Host)
            && (self.unified || lock(&self.pins).iter().any(is_pinned))
        {
            return Ok(at as *mut u8);
        }
        if let Some(raw) = address::bad_device_end(at, len, place) {
            findings::report_failure(|| raw);
        }
        Err(invalid(format!(
            "the {len} bytes at {at:#x} are not all device memory: that address is {place}"
        )))
    }

    /// The fast path for the usual copy, between plain host memory and an allocation of this
    /// device. Returns the host's and the device's end as the program sees them. `None` means only
    /// that the copy needs the full checks.
    #[inline(always)]
    pub fn fast_path_ends(
        &self,
        host: HostAddr,
        DeviceAddr(at): DeviceAddr,
        len: usize,
    ) -> Option<(*mut u8, *mut u8)> {
        let space = self.heap.space();

        let is_doubtful = Space::may_hold(host.0)
            || space.claims(host.0)
            || self.group.pool.space().claims(host.0);
        if is_doubtful || host.0 < PAGE || host.0.checked_add(len).is_none() {
            return None;
        }
        self.heap.holding(at, len, drop).map(|()| (host.as_ptr(), space.view(at)))
    }

    /// The host end of a copy, checked as far as that takes no system call.
    #[inline]
    pub fn host_view(&self, at: HostAddr, len: usize) -> Result<*mut u8> {
        let is_device_memory = self.heap.space().claims(at.0);
        if self.group.pool.space().claims(at.0) || is_device_memory && self.unified {
            return self.view(DeviceAddr(at.0), len);
        }
        let is_device_memory = is_device_memory || self.group.is_isolated_memory(at.0);
        if is_device_memory || at.0 < PAGE || at.0.checked_add(len).is_none() {
            let place = self.classify(at.0);
            if is_device_memory {
                findings::report_failure(|| address::bad_host_end(at.0, len, place));
            }
            return Err(invalid(format!(
                "the {len} bytes at {at} are not host memory: that address is {place}"
            )));
        }
        Ok(at.as_ptr())
    }

    /// Works out what an address is to this device, for a message.
    pub fn classify(&self, address: usize) -> AddressKind {
        for (heap, name) in [(&self.heap, "device"), (&self.group.pool, "shared")] {
            if heap.space().addresses().contains(&address) {
                let near = |Block { start, size, live: is_live, .. }| AddressKind::Allocation {
                    heap: name,
                    address,
                    start,
                    size,
                    is_live,
                };
                let nowhere =
                    || AddressKind::Unallocated { heap: name, was_used: heap.was_used(address) };
                return heap.block_near(address).map_or_else(nowhere, near);
            }
        }
        if let Some((start, Variable { size, .. })) = self.variable_at(address) {
            return AddressKind::Variable { address, start, size };
        }
        let owner = self.group.members().find(|other| other.owns(address));
        owner.map_or_else(
            || AddressKind::outside(address),
            |other| AddressKind::OtherDevice(other.index),
        )
    }

    fn variable_at(&self, address: usize) -> Option<(usize, Variable)> {
        let (&start, &variable) = read(&self.variables).range(..=address).next_back()?;
        (address - start < variable.size).then_some((start, variable))
    }

    pub fn change_variables(&self, change: impl FnOnce(&mut BTreeMap<usize, Variable>)) {
        change(&mut write(&self.variables));
    }

    /// Pinning makes no copy faster here. It only lets a copy name the range as device memory.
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
static CURRENT: Mutex<Weak<DeviceGroup>> = Mutex::new(Weak::new());

/// What the started devices of one plugin share.
pub struct DeviceGroup {
    pub generation: Generation,
    /// Host and shared memory: the program and every device see it at one address.
    pub pool: Heap,
    pool_file: OwnedFd,
    pool_identity: Option<(u64, u64)>,
    /// Each device's memory, by its index.
    members: Box<[OnceLock<Weak<Memory>>]>,
}

impl DeviceGroup {
    pub fn new(devices: usize, pool_capacity: Capacity) -> Result<Arc<Self>> {
        let (space, pool_file) = Space::pool(Layout::for_capacity(pool_capacity.bytes))
            .map_err(cannot("reserve address space for shared memory"))?;
        let group = Arc::new(Self {
            generation: Generation::current(),
            pool: Heap::new(space, pool_capacity, 0),
            pool_identity: file_identity(&pool_file),
            pool_file,
            members: (0..devices).map(|_| OnceLock::new()).collect(),
        });
        *lock(&CURRENT) = Arc::downgrade(&group);
        Ok(group)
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
