//! The address space under a heap, as kernels see it and as the program does.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use simrun_plugin_api::Result;
use simrun_sim_channel::{Access, Command, Mapping, Protection, memory_file};

use crate::cannot;
use crate::process::DeviceProcess;

/// Who opens and closes pages for kernels.
enum Keeper {
    /// Nobody: all pages are always open.
    None,
    ThisProcess,
    Device(Arc<DeviceProcess>),
}

pub struct Space {
    /// Its addresses for kernels.
    addresses: Range<usize>,
    /// The same bytes, for the program.
    view: Mapping,
    keeper: Keeper,
    _reservation: Option<Mapping>,
}

/// The start of a part of the address space that Linux gives neither to programs nor to devices.
const QUIET_START: usize = 0x3c00_0000_0000;
static QUIET_END: AtomicUsize = AtomicUsize::new(QUIET_START);

/// Where to ask for `len` bytes that device processes can map too, with no neighbours but our own.
fn quiet_address(len: usize) -> usize {
    QUIET_END.fetch_add(len.next_multiple_of(1 << 30), Ordering::Relaxed)
}

impl Space {
    /// Whether an address lies where spaces are put. Cheaper than asking each.
    #[inline]
    pub fn may_hold(address: usize) -> bool {
        (QUIET_START..QUIET_END.load(Ordering::Relaxed)).contains(&address)
    }

    /// For kernels that run in this process.
    pub fn private(len: usize) -> io::Result<Self> {
        let view = Mapping::private(quiet_address(len), len, Access::None)?;
        Ok(Self { addresses: view.range(), view, keeper: Keeper::ThisProcess, _reservation: None })
    }

    /// For memory with one address everywhere. Device processes map the file.
    pub fn pool(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memory_file(c"simrun-pool", len)?;
        let view = Mapping::shared(quiet_address(len), file.as_fd(), Access::Full)?;
        Ok((Self { addresses: view.range(), view, keeper: Keeper::None, _reservation: None }, file))
    }

    /// For the device process that `start` starts, given the file and the address to map it at.
    pub fn remote(
        len: usize,
        start: impl FnOnce(OwnedFd, usize) -> Result<Arc<DeviceProcess>>,
    ) -> Result<(Self, Arc<DeviceProcess>)> {
        let map = || {
            let file = memory_file(c"simrun-arena", len)?;
            let view = Mapping::shared(0, file.as_fd(), Access::Full)?;
            // Holding the device's addresses here makes them fault here, and keeps them from others.
            Ok((file, view, Mapping::private(quiet_address(len), len, Access::None)?))
        };
        let (file, view, reservation) = map().map_err(cannot(super::RESERVE))?;
        let process = start(file, reservation.start())?;
        let (addresses, keeper) = (reservation.range(), Keeper::Device(Arc::clone(&process)));
        Ok((Self { addresses, view, keeper, _reservation: Some(reservation) }, process))
    }

    #[inline]
    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// Whether an address is one of its own, for kernels or in the program's view.
    #[inline]
    pub fn claims(&self, address: usize) -> bool {
        let len = self.addresses.end - self.addresses.start;
        address.wrapping_sub(self.addresses.start) < len
            || address.wrapping_sub(self.view.start()) < len
    }

    /// Where the program finds the byte at a kernel's address.
    #[inline]
    pub fn view(&self, address: usize) -> *mut u8 {
        (self.view.start() + (address - self.addresses.start)) as *mut u8
    }

    /// Changes what kernels can touch.
    ///
    /// # Safety
    /// The pages must be this space's, and those that close must not be in use.
    pub unsafe fn protect(&self, protection: Protection) -> Result<()> {
        let outcome = match &self.keeper {
            Keeper::None => Ok(()),
            // SAFETY: the caller's promise.
            Keeper::ThisProcess => unsafe { protection.apply() },
            Keeper::Device(process) => process.call(Command::Protect(protection))?,
        };
        outcome.map_err(cannot("map device memory"))
    }

    /// Asks for huge pages, where the system has them.
    pub fn prefer_huge_pages(&self, pages: Range<usize>) {
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(self.view(pages.start).cast(), pages.len(), libc::MADV_HUGEPAGE) };
    }

    /// Returns pages to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// The pages must be this space's, and not in use.
    pub unsafe fn discard(&self, pages: Range<usize>) {
        let start = self.view(pages.start).addr();
        // SAFETY: the caller's promise.
        unsafe { self.view.discard(start..start + pages.len()) };
    }
}
