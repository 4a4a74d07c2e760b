//! The address space under a heap, as kernels see it and as the program does.
//!
//! A heap has far more addresses than it uses. Usually the program maps them all at once. Under a limit
//! on its address space it maps them only as the heap reaches them, so that the program's own data and
//! its other devices keep the rest.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use simrun_plugin_api::Result;
use simrun_sys::{Access, Mapping, PAGE, Protection, limits, lock, memory_file};

use crate::cannot;
use crate::channel::Command;
use crate::process::DeviceProcess;

/// The area for small allocations is handed out in slabs of this size.
pub const SLAB_BYTES: usize = 16 << 20;
/// What could not be done, if a device's space cannot be made.
pub const RESERVE: &str = "reserve address space for the device's memory";

/// The lengths of a heap's two areas. That for small allocations comes first.
#[derive(Clone, Copy)]
pub struct Layout {
    pub small: usize,
    pub large: usize,
}

impl Layout {
    /// Room for `capacity` bytes with their guards and rounding, and for freed blocks.
    pub fn for_capacity(capacity: usize) -> Self {
        Self {
            small: ((2 * capacity).min(64 << 30) + (1 << 30)).next_multiple_of(SLAB_BYTES),
            large: (capacity + capacity / 2 + (4 << 30)).next_multiple_of(1 << 30),
        }
    }

    /// As much of that as fits in a file, and in a share of the address space of a device process,
    /// which maps all of the file.
    fn within_limits(self, share: (usize, usize)) -> Self {
        let allowed = limits::share_of_address_space(self.len(), share).min(limits::file_size());
        if allowed == self.len() {
            return self;
        }
        let small = self.small.min(allowed / 8).max(1).next_multiple_of(SLAB_BYTES);
        Self { small, large: allowed.saturating_sub(small).max(PAGE) }
    }

    fn len(self) -> usize {
        self.small + self.large
    }
}

/// The shares of a device process's address space for the device's own memory, and for the memory that
/// all devices have in common. The checker, the threads' stacks and the libraries have the rest.
const DEVICE_SHARE: (usize, usize) = (7, 16);
const POOL_SHARE: (usize, usize) = (1, 16);

/// Who changes the protection of the pages that kernels see.
enum Protector {
    /// Nobody does, since all pages are always accessible.
    None,
    ThisProcess,
    Device(Arc<DeviceProcess>),
}

pub struct Space {
    /// Its addresses for kernels.
    addresses: Range<usize>,
    layout: Layout,
    view: View,
    protector: Protector,
    _reservation: Option<Mapping>,
}

/// A space's bytes as the program finds them.
struct View {
    start: usize,
    /// One mapping for all of it, or one for as much of each area as has been used.
    parts: Mutex<Vec<Mapping>>,
}

/// The start of a part of the address space that Linux gives neither to programs nor to devices.
const SPACES_START: usize = 0x3c00_0000_0000;
static SPACES_END: AtomicUsize = AtomicUsize::new(SPACES_START);

/// Where Linux may put a position-independent executable, with up to 32 bits of randomness.
const EXECUTABLES: Range<usize> = 0x5500_0000_0000..0x6600_0000_0000;

/// Where to ask for `len` bytes that device processes can map too, with no neighbours but our own.
fn next_space_address(len: usize) -> usize {
    let len = len.next_multiple_of(1 << 30);
    let after = |end| Some(first_free_address(end, len) + len);
    let end = SPACES_END.fetch_update(Ordering::Relaxed, Ordering::Relaxed, after);
    first_free_address(end.unwrap_or_else(|end| end), len)
}

/// The first address from `start` on where `len` bytes keep clear of a device process's executable.
fn first_free_address(start: usize, len: usize) -> usize {
    if start + len <= EXECUTABLES.start { start } else { start.max(EXECUTABLES.end) }
}

impl View {
    /// Maps a file, or else private zeros.
    fn new(layout: Layout, file: Option<BorrowedFd<'_>>, access: Access) -> io::Result<Self> {
        let hint = next_space_address(layout.len());
        let map = |bytes: Range<usize>| match file {
            Some(file) => Mapping::part_of(hint + bytes.start, file, bytes, access),
            None => Mapping::private(hint + bytes.start, bytes.len(), access),
        };
        let parts = match limits::address_space() {
            None => vec![map(0..layout.len())?],
            Some(_) => vec![map(0..PAGE)?, map(layout.small..layout.small + PAGE)?],
        };
        if parts.get(1).is_some_and(|large| large.start() != parts[0].start() + layout.small) {
            return Err(io::Error::other(format!("the addresses from {hint:#x} are taken")));
        }
        Ok(Self { start: parts[0].start(), parts: parts.into() })
    }
}

impl Space {
    /// Whether an address lies in the range where all spaces are put. This is cheaper than asking
    /// each space.
    #[inline]
    pub fn may_hold(address: usize) -> bool {
        (SPACES_START..SPACES_END.load(Ordering::Relaxed)).contains(&address)
    }

    fn of_view(view: View, layout: Layout, protector: Protector) -> Self {
        let addresses = view.start..view.start + layout.len();
        Self { addresses, layout, view, protector, _reservation: None }
    }

    /// Makes a space for kernels that run in this process.
    pub fn private(layout: Layout) -> io::Result<Self> {
        Ok(Self::of_view(View::new(layout, None, Access::None)?, layout, Protector::ThisProcess))
    }

    /// Makes the space for host and shared memory, which has the same addresses in every process.
    /// Returns the file that device processes map.
    pub fn pool(layout: Layout) -> io::Result<(Self, OwnedFd)> {
        let layout = layout.within_limits(POOL_SHARE);
        let file = memory_file(c"simrun-pool", layout.len())?;
        let view = View::new(layout, Some(file.as_fd()), Access::Full)?;
        Ok((Self::of_view(view, layout, Protector::None), file))
    }

    /// Makes the space of a device process. `start` starts that process, given the file and the
    /// address at which to map it.
    pub fn remote(
        layout: Layout,
        start: impl FnOnce(OwnedFd, usize) -> Result<Arc<DeviceProcess>>,
    ) -> Result<(Self, Arc<DeviceProcess>)> {
        let layout = layout.within_limits(DEVICE_SHARE);
        let hint = next_space_address(layout.len());
        let map = || {
            let file = memory_file(c"simrun-arena", layout.len())?;
            let view = View::new(layout, Some(file.as_fd()), Access::Full)?;
            // Reserving the device's addresses in the program keeps other mappings out of them. The
            // host faults on them either way.
            let reserve = || Mapping::private(hint, layout.len(), Access::None);
            Ok((file, view, limits::address_space().is_none().then(reserve).transpose()?))
        };
        let (file, view, reservation) = map().map_err(cannot(RESERVE))?;
        // A forked child starts devices of its own, and needs the room.
        lock(&view.parts).iter().for_each(Mapping::keep_from_children);
        let first = reservation.as_ref().map_or(hint, Mapping::start);
        let process = start(file, first)?;
        let (addresses, protector) =
            (first..first + layout.len(), Protector::Device(Arc::clone(&process)));
        Ok((Self { addresses, layout, view, protector, _reservation: reservation }, process))
    }

    #[inline]
    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// The addresses of the area for small allocations, and of that for large ones.
    pub fn areas(&self) -> [Range<usize>; 2] {
        let middle = self.addresses.start + self.layout.small;
        [self.addresses.start..middle, middle..self.addresses.end]
    }

    /// Whether an address is one of its own, for kernels or in the program's view.
    #[inline]
    pub fn claims(&self, address: usize) -> bool {
        let len = self.addresses.end - self.addresses.start;
        address.wrapping_sub(self.addresses.start) < len
            || address.wrapping_sub(self.view.start) < len
    }

    /// Where the program finds the byte at a kernel's address.
    #[inline]
    pub fn view(&self, address: usize) -> *mut u8 {
        (self.view.start + (address - self.addresses.start)) as *mut u8
    }

    /// Calls `work` with the program's mapping of the area in which some pages lie.
    fn with_part<T>(
        &self,
        pages: &Range<usize>,
        work: impl FnOnce(&mut Mapping, Range<usize>) -> T,
    ) -> T {
        let (start, mut parts) = (self.view(pages.start).addr(), lock(&self.view.parts));
        let index = parts.partition_point(|part| part.start() <= start) - 1;
        work(&mut parts[index], start..start + pages.len())
    }

    /// Makes sure that the program has mapped some pages, which are about to be used for the first time.
    pub fn map(&self, pages: Range<usize>) -> io::Result<()> {
        self.with_part(&pages, |part, pages| {
            let len = pages.end - part.start();
            match self.protector {
                _ if len <= part.range().len() => Ok(()),
                Protector::ThisProcess => part.grow_private(len, Access::None),
                Protector::None | Protector::Device(_) => part.grow_shared(len),
            }
        })
    }

    /// Changes what kernels can touch.
    ///
    /// # Safety
    /// The pages must be this space's, and those that close must not be in use.
    pub unsafe fn protect(&self, protection: Protection) -> Result<()> {
        let outcome = match &self.protector {
            Protector::None => Ok(()),
            // SAFETY: the caller's promise.
            Protector::ThisProcess => unsafe { protection.apply() },
            Protector::Device(process) => process.call(Command::Protect(protection))?,
        };
        outcome.map_err(cannot("map device memory"))
    }

    /// Whether only another process's kernels and the program's copies can reach its bytes.
    #[inline]
    pub fn is_remote(&self) -> bool {
        matches!(self.protector, Protector::Device(_))
    }

    /// Asks for huge pages, where the system has them.
    pub fn prefer_huge_pages(&self, pages: Range<usize>) {
        self.with_part(&pages, |part, pages| part.prefer_huge_pages(pages));
    }

    /// Puts huge pages behind as many of some new, open addresses as it can. The bytes must be about to be
    /// written.
    ///
    /// A small page that two processes share costs nearly three times as much as a private one. Without
    /// this, BabelStream on large arrays takes nearly half as long again.
    pub fn use_huge_pages(&self, bytes: Range<usize>) {
        self.with_part(&bytes, |part, bytes| part.use_huge_pages(bytes));
    }

    /// Returns pages to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// The pages must be this space's, and not in use.
    pub unsafe fn discard(&self, pages: Range<usize>) {
        // SAFETY: the caller's promise.
        self.with_part(&pages, |part, pages| unsafe { part.discard(pages) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spaces_of_many_large_devices_keep_clear_of_the_executable() {
        let executable = simrun_sys::loaded::find_map(Some).unwrap().base;
        let (mut end, len) = (SPACES_START, Layout::for_capacity(256 << 30).len());
        for _ in 0..128 {
            let start = first_free_address(end, len);
            assert!(start >= end && !(start..start + len).contains(&executable), "{start:#x}");
            end = start + len;
        }
    }
}
