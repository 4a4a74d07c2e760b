//! The device memory routines of the OpenMP API.
//!
//! A device whose place the host has taken acts as the host here too, so that a program which
//! allocates its own buffers still works when its regions fall back.

mod copy;

use simrun_plugin_api::{Allocation, DeviceAddr, ErrorKind, HostAddr, Interop, MemoryKind};

pub use self::copy::Location;
use crate::devices::{Active, Slot};
use crate::runtime::mandatory;
use crate::stream::{Stream, if_supported};
use crate::{Cause, Error, Operation, Policy, Result, Runtime, Work};

/// A routine's failure, by what the caller should do about it.
#[derive(Debug)]
pub enum RoutineError {
    /// The routine returns its value for failure, and the program may go on.
    Refused(Error),
    /// The program must stop.
    Fatal(Error),
}

impl From<Error> for RoutineError {
    fn from(error: Error) -> Self {
        // Programs ask for more memory than there is, or for an optional feature, to see the answer.
        let is_answer =
            matches!(error.kind(), Some(ErrorKind::OutOfMemory | ErrorKind::Unsupported));
        if error.is_virtual_device_failure() && !is_answer {
            Self::Fatal(error)
        } else {
            Self::Refused(error)
        }
    }
}

/// The result of a device memory routine.
pub type RoutineResult<T> = std::result::Result<T, RoutineError>;

/// Where `None` is returned, the device number means the host, and the caller does the work.
impl Runtime {
    /// Starts a device for the program to work with directly, and returns its number.
    pub fn prepare(&self, device: i64) -> RoutineResult<Option<u32>> {
        self.on_device(device, |device| Ok(device.number))
    }

    /// `omp_target_alloc` and `llvm_omp_target_alloc_*`
    pub fn allocate(
        &self,
        device: i64,
        kind: MemoryKind,
        len: usize,
    ) -> RoutineResult<Option<DeviceAddr>> {
        self.on_device(device, |device| {
            let mappings = &device.slot.mappings;
            let address =
                device.allocate(Allocation::new(kind, len), Default::default(), || {
                    mappings.bytes_in_use()
                })?;
            let recorded = mappings.add_buffer(address, kind, len);
            recorded.inspect_err(|_| drop(device.free(kind, address))).map(|()| address)
        })
    }

    /// `omp_target_free` and `llvm_omp_target_free_*`
    pub fn free(
        &self,
        device: i64,
        kind: MemoryKind,
        address: DeviceAddr,
    ) -> RoutineResult<Option<()>> {
        // libomp's allocators free on whichever device is the default by then.
        let holder = || self.devices.all().position(|slot| slot.mappings.has_buffer(address));
        let holder = (kind != MemoryKind::Device).then(holder).flatten();
        let freed = self.on_device(holder.map_or(device, |number| number as i64), |device| {
            if !device.slot.mappings.remove_buffer(address) {
                return Err(Cause::InvalidFree(address).into());
            }
            device.free(kind, address)
        });
        match freed {
            // A forked child runs its parent's destructors when it exits. The buffer stays the parent's.
            Err(RoutineError::Fatal(error)) if *error.cause() == Cause::Forked => Ok(Some(())),
            freed => freed,
        }
    }

    /// `omp_target_memset`
    pub fn fill(
        &self,
        device: i64,
        address: DeviceAddr,
        byte: u8,
        len: usize,
    ) -> RoutineResult<Option<()>> {
        self.on_device(device, |device| {
            let mut stream = Stream::new(device);
            let queued = stream.fill(address, byte, len);
            stream.finish(queued)
        })
    }

    /// `omp_get_mapped_ptr`. The host, and a device that shares its memory, have every address.
    pub fn mapped_address(&self, device: i64, host: HostAddr) -> RoutineResult<Option<DeviceAddr>> {
        let same = DeviceAddr(host.0);
        let found = self.on_device(device, |device| {
            Ok(device.slot.mappings.translate(host).or(device.unified.then_some(same)))
        })?;
        Ok(found.unwrap_or(Some(same)))
    }

    /// `omp_target_is_present`: whether there is a mapped address.
    pub fn is_present(&self, device: i64, host: HostAddr) -> RoutineResult<bool> {
        let has = |device: Active<'_>| Ok(device.unified || device.slot.mappings.contains(host));
        Ok(self.on_device(device, has)?.unwrap_or(true))
    }

    /// `omp_target_is_accessible`
    pub fn can_reach(&self, device: i64, host: HostAddr, len: usize) -> RoutineResult<bool> {
        let reaches =
            |device: Active<'_>| Ok(device.unified || device.slot.mappings.is_shared(host, len));
        Ok(self.on_device(device, reaches)?.unwrap_or(true))
    }

    /// `omp_get_gprivate_limit`. The host has no such memory, and nor has a device that does not say.
    pub fn shared_memory_limit(&self, device: i64) -> RoutineResult<usize> {
        let limit = |device: Active<'_>| Ok(device.backend.shared_memory_limit().unwrap_or(0));
        Ok(self.on_device(device, limit)?.unwrap_or(0))
    }

    /// `omp_target_associate_ptr`
    pub fn associate(
        &self,
        device: i64,
        host: HostAddr,
        len: usize,
        address: DeviceAddr,
    ) -> RoutineResult<Option<()>> {
        self.on_device(device, |device| {
            if len == 0 || host.0.checked_add(len).is_none() {
                return Err(Error::invalid(format!("cannot associate {len} bytes at {host}")));
            }
            let associate = || device.slot.mappings.associate(device, host, len, address);
            device.work(|_| Work::Associate { host, address, len }, associate)
        })
    }

    /// `omp_target_disassociate_ptr`
    pub fn disassociate(&self, device: i64, host: HostAddr) -> RoutineResult<Option<()>> {
        self.on_device(device, |device| {
            let disassociate = || device.slot.mappings.disassociate(device, host);
            device.work(|_| Work::Disassociate(host), disassociate)
        })
    }

    /// `llvm_omp_target_lock_mem`
    pub fn pin(
        &self,
        device: i64,
        host: HostAddr,
        len: usize,
    ) -> RoutineResult<Option<DeviceAddr>> {
        self.on_device(device, |device| pinning(device.backend.pin(host, len), DeviceAddr(host.0)))
    }

    /// `llvm_omp_target_unlock_mem`
    pub fn unpin(&self, device: i64, host: HostAddr) -> RoutineResult<Option<()>> {
        self.on_device(device, |device| pinning(device.backend.unpin(host), ()))
    }

    fn on_device<T>(
        &self,
        number: i64,
        work: impl FnOnce(Active<'_>) -> Result<T>,
    ) -> RoutineResult<Option<T>> {
        let Some(slot) = self.routine_slot(number)? else { return Ok(None) };
        let Some(device) = self.routine_device(slot)? else {
            return Ok(None);
        };
        match work(device) {
            Ok(value) => Ok(Some(value)),
            Err(error) if *error.cause() == Cause::Retired => Ok(None),
            Err(error) => Err(slot.blame(error).into()),
        }
    }

    fn routine_slot(&self, number: i64) -> RoutineResult<Option<&Slot>> {
        self.survey();
        self.devices.get(number).map_err(|error| match self.policy() {
            Policy::Mandatory => RoutineError::Fatal(mandatory(error)),
            _ => RoutineError::Refused(error),
        })
    }

    /// A device that cannot load a new library's image fails the routine, as it would without one.
    fn routine_device<'a>(&'a self, slot: &'a Slot) -> RoutineResult<Option<Active<'a>>> {
        self.activate(slot).map_err(|error| {
            let is_fatal = error.is_virtual_device_failure() || *error.cause() == Cause::Forked;
            if is_fatal || self.policy() == Policy::Mandatory {
                RoutineError::Fatal(error)
            } else {
                RoutineError::Refused(error)
            }
        })
    }
}

/// Pinning only speeds copies up, so a device without it has nothing to do.
fn pinning<T>(outcome: simrun_plugin_api::Result<T>, without: T) -> Result<T> {
    Ok(if_supported(outcome).map_err(|error| Operation::Pin.failed(error))?.unwrap_or(without))
}

// `#pragma omp interop`: a device's foreign handles.

impl Runtime {
    /// The device's number, with new handles if it has a foreign runtime.
    pub fn open_interop(&self, device: i64) -> RoutineResult<Option<(u32, Option<Interop>)>> {
        self.on_device(device, |device| {
            let handles = if_supported(device.backend.open_interop());
            Ok((device.number, handles.map_err(|error| Operation::Interop.failed(error))?))
        })
    }

    /// Waits for the program's work on the stream, and then releases it if `close`.
    pub fn finish_interop(&self, device: u32, handles: &Interop, close: bool) -> RoutineResult<()> {
        // Also on a device that the host has replaced, since the program's work may be lost.
        let started = self.routine_slot(device.into())?.and_then(|it| it.if_started(&self.events));
        let Some(device) = started else { return Ok(()) };
        (device.backend.wait_interop(handles))
            .and_then(|()| if close { device.backend.close_interop(handles) } else { Ok(()) })
            .map_err(|error| device.slot.blame(Operation::Interop.failed(error)).into())
    }
}
