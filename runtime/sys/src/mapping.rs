//! Owned ranges of address space.

use std::ffi::{CStr, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::MemfdFlags;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::limits;

/// The size of a page on x86-64.
pub const PAGE: usize = 4096;
/// The size of a huge one.
pub const HUGE_PAGE: usize = 2 << 20;

/// Our files keep clear of the descriptors below this: the standard streams, should one be closed,
/// and those that a device process finds open when it starts.
pub const FIRST_FREE_DESCRIPTOR: i32 = 6;

/// Whether memory can be touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Any touch faults.
    None,
    /// It can be read and written.
    Full,
}

impl Access {
    /// The same for `mmap`.
    pub fn flags(self) -> ProtFlags {
        match self {
            Self::None => ProtFlags::empty(),
            Self::Full => ProtFlags::READ | ProtFlags::WRITE,
        }
    }
}

/// A change of access to one or more evenly spaced runs of whole pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protection {
    /// The access that the pages are to have.
    pub access: Access,
    /// The address of the first run.
    pub start: usize,
    /// The length of each run in bytes.
    pub len: usize,
    /// The distance in bytes from the start of one run to the start of the next.
    pub stride: usize,
    /// The number of runs.
    pub count: usize,
}

impl Protection {
    /// A change to one run of pages.
    pub fn of(pages: Range<usize>, access: Access) -> Self {
        Self { access, start: pages.start, len: pages.len(), stride: 0, count: 1 }
    }

    /// Makes the change in this process.
    ///
    /// # Safety
    /// The pages must belong to the caller, and no reference may point into those that become inaccessible.
    pub unsafe fn apply(self) -> io::Result<()> {
        let flags = MprotectFlags::from_bits_retain(self.access.flags().bits());
        for run in 0..self.count {
            // SAFETY: the caller's promise.
            unsafe { mm::mprotect((self.start + run * self.stride) as _, self.len, flags) }?;
        }
        Ok(())
    }
}

/// A nameless file of `len` zeros, which take no memory until they are touched.
pub fn memory_file(name: &CStr, len: usize) -> io::Result<OwnedFd> {
    limits::check_file_size(len)?;
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC).map_err(explain)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::io::fcntl_dupfd_cloexec(&file, FIRST_FREE_DESCRIPTOR).map_err(explain)
}

fn explain(error: rustix::io::Errno) -> io::Error {
    limits::explain(error.into())
}

/// Mapped address space, given back when dropped. Pages take memory only once they are touched.
#[derive(Debug)]
pub struct Mapping(Range<usize>);

impl Mapping {
    /// Private zeros, at `hint` if that is not zero and there is room.
    pub fn private(hint: usize, len: usize, access: Access) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `FIXED`, no existing mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(hint as _, len, access.flags(), flags) }
            .map_err(explain)?;
        Ok(Self::own(start, len))
    }

    /// The whole of a file, at `hint` if that is not zero and there is room.
    pub fn shared(hint: usize, file: BorrowedFd<'_>, access: Access) -> io::Result<Self> {
        Self::part_of(hint, file, 0..rustix::fs::fstat(file)?.st_size as usize, access)
    }

    /// The same for some pages of a file.
    pub fn part_of(
        hint: usize,
        file: BorrowedFd<'_>,
        pages: Range<usize>,
        access: Access,
    ) -> io::Result<Self> {
        let (offset, len) = (pages.start as u64, pages.len());
        // SAFETY: without `FIXED`, no existing mapping is replaced.
        let start =
            unsafe { mm::mmap(hint as _, len, access.flags(), MapFlags::SHARED, file, offset) }
                .map_err(explain)?;
        let mapping = Self::own(start, len);
        // A core dump would write out every page, touched or not.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        Ok(mapping)
    }

    /// A second mapping of a shared one's file, from the page at `from` on. It may reach further than
    /// this one does, and needs no descriptor, which the program may have closed.
    pub fn again(&self, from: usize, len: usize) -> io::Result<Self> {
        assert!(self.0.contains(&from));
        // SAFETY: with an old size of zero, the call only adds a mapping.
        let start =
            unsafe { mm::mremap(from as _, 0, len, MremapFlags::MAYMOVE) }.map_err(explain)?;
        Ok(Self::own(start, len))
    }

    /// Lengthens a shared one in place, if the addresses after it are free. The new pages get the access
    /// of its last page.
    pub fn grow_shared(&mut self, len: usize) -> io::Result<()> {
        let last = (self.0.end - PAGE) as *mut c_void;
        // SAFETY: the call neither moves the mapping nor replaces another.
        unsafe { mm::mremap(last, PAGE, PAGE + len - self.0.len(), MremapFlags::empty()) }
            .map_err(explain)?;
        self.0.end = self.0.start + len;
        Ok(())
    }

    /// Lengthens a private one in place, by pages with this access.
    pub fn grow_private(&mut self, len: usize, access: Access) -> io::Result<()> {
        let added = Self::private(self.0.end, len - self.0.len(), access)?;
        if added.start() != self.0.end {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        self.0.end = std::mem::ManuallyDrop::new(added).0.end;
        Ok(())
    }

    /// Leaves it out of forked children, which must then neither use nor drop this value.
    pub fn keep_from_children(&self) {
        // SAFETY: the advice changes nothing in this process.
        let _ = unsafe { mm::madvise(self.0.start as _, self.0.len(), Advice::LinuxDontFork) };
    }

    /// Asks for huge pages in some of it. Under the usual settings, only private memory gets them.
    pub fn prefer_huge_pages(&self, pages: Range<usize>) {
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(pages.start as _, pages.len(), Advice::LinuxHugepage) };
    }

    /// Gives huge pages to the parts of some readable and writable addresses that they fit, as far as the
    /// system has them. From Linux 6.1 on, this works for shared memory too.
    pub fn use_huge_pages(&self, bytes: Range<usize>) {
        for page in
            (bytes.start.div_ceil(HUGE_PAGE)..bytes.end / HUGE_PAGE).map(|it| it * HUGE_PAGE)
        {
            // SAFETY: neither advice changes any contents. The second needs one small page to start from.
            let has_failed = unsafe {
                mm::madvise(page as _, PAGE, Advice::LinuxPopulateWrite).is_err()
                    || libc::madvise(page as _, HUGE_PAGE, libc::MADV_COLLAPSE) != 0
            };
            if has_failed {
                return;
            }
        }
    }

    fn own(start: *mut c_void, len: usize) -> Self {
        let start = start.expose_provenance();
        Self(start..start + len)
    }

    /// The first address.
    #[inline]
    pub fn start(&self) -> usize {
        self.0.start
    }

    /// All its addresses.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.0.clone()
    }

    /// Returns whole pages to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// The pages must lie in this mapping, and nothing may refer to their contents.
    pub unsafe fn discard(&self, pages: Range<usize>) {
        let (start, len) = (pages.start as *mut c_void, pages.len());
        // SAFETY: the caller's promise. The first advice is for shared pages, the second for private.
        let _ = unsafe {
            mm::madvise(start, len, Advice::LinuxRemove)
                .or_else(|_| mm::madvise(start, len, Advice::LinuxDontNeed))
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range.
        let _ = unsafe { mm::munmap(self.0.start as _, self.0.len()) };
    }
}
