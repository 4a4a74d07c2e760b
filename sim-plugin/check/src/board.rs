//! The memory that the program's checker shares with those in its device processes.
//!
//! It is one sparse file. Each granule of device addresses that is in use gets as many states, found
//! through a table for each address space. Tables and states are handed out from the rest of the file
//! as they are needed, so that the file can be as small as the limits on the process demand.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};

use simrun_sys::{Access, Mapping, PAGE, limits, lock, memory_file};

use crate::device::Incident;
use crate::race::Recorder;

const GRANULE: usize = 32 << 20;
/// A page of zeros follows each granule's states, so that an access across its end is noticed.
const STRIDE: usize = GRANULE + PAGE;
/// The size of the file where nothing limits it.
const FILE_BYTES: usize = 4 << 40;
const TABLE_LEN: usize = (1 << 47) / GRANULE;
/// The offset in the file of each granule's states, or zero. A table takes the room of one granule's.
type Table = [AtomicUsize; TABLE_LEN];
const _: () = assert!(size_of::<Table>() <= STRIDE);
/// The program's own address space, and that of each device number.
const SPACES: usize = 257;
/// In a table's entry: the granule holds only allocations, so that any other byte is out of bounds.
const IS_HEAP: usize = 1;

#[repr(C, align(4096))]
pub struct Board {
    /// Whether kernels record what they touch.
    pub is_tracing: AtomicBool,
    granules_used: AtomicUsize,
    /// The number of kernels that have been launched.
    pub launches: AtomicUsize,
    /// No incident beyond this many has ever been used.
    pub incidents_used: AtomicUsize,
    pub recorders_used: AtomicUsize,
    /// The locks of the last recorders, which threads share once the others are taken.
    pub recorder_locks: [AtomicBool; 128],
    pub incidents: [Incident; 1024],
    /// What the threads that run kernels have touched.
    pub recorders: [UnsafeCell<Recorder>; 1024],
    /// The offset in the file of each address space's table, or zero.
    tables: [AtomicUsize; SPACES],
}

static BOARD: AtomicPtr<Board> = AtomicPtr::new(std::ptr::null_mut());
/// The address space of the kernels that run in this process.
static LOCAL_SPACE: AtomicUsize = AtomicUsize::new(0);
/// The board's file and its mapping, which is never dropped.
static FILE: Mutex<Option<(OwnedFd, Mapping)>> = Mutex::new(None);

fn install(file: OwnedFd) -> std::io::Result<(OwnedFd, Mapping)> {
    let mapping = Mapping::shared(0, file.as_fd(), Access::Full)?;
    mapping.keep_from_children();
    BOARD.store(mapping.start() as _, Release);
    Ok((file, mapping))
}

#[inline(always)]
pub fn get() -> Option<&'static Board> {
    // SAFETY: it is null or mapped for good, and zeros are a board.
    unsafe { BOARD.load(Acquire).as_ref() }
}

/// Makes the board if need be, and gives its descriptor.
pub extern "C" fn create() -> c_int {
    let create = || {
        let len = limits::share_of_address_space(FILE_BYTES, (1, 4)).min(limits::file_size());
        memory_file(c"simrun-check", len.max(size_of::<Board>()))
    };
    let give_up = |cause| crate::wording::give_up(format_args!("reserve address space: {cause}"));
    lock(&FILE)
        .get_or_insert_with(|| create().and_then(install).unwrap_or_else(give_up))
        .0
        .as_raw_fd()
}

/// Opens the program's board in the process of a device. Returns zero or an error number.
pub unsafe extern "C" fn attach(path: *const c_char, device: u32) -> c_int {
    if get().is_some() {
        return 0;
    }
    LOCAL_SPACE.store(Space::of_process(device).0, Relaxed);
    // SAFETY: the executor passes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    match File::options().read(true).write(true).open(path).and_then(|file| install(file.into())) {
        Ok(opened) => {
            *lock(&FILE) = Some(opened);
            0
        }
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    }
}

/// Keeps a forked child away from its parent's board, so that it makes its own. False if another thread
/// was using the file.
pub fn abandon() -> bool {
    BOARD.store(std::ptr::null_mut(), Release);
    // The mapping is not in the child, and its addresses may be another's by the time it were dropped.
    FILE.try_lock()
        .map(|mut file| file.take().map(|(_, mapping)| std::mem::forget(mapping)))
        .is_ok()
}

/// The addresses of one process that runs kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Space(usize);

/// The states of consecutive bytes. Threads change them without a lock, as they do the bytes.
pub struct Piece {
    pub address: usize,
    pub states: &'static mut [u8],
    pub is_heap: bool,
}

impl Space {
    pub const PROGRAM: Self = Self(0);

    pub fn of_process(device: u32) -> Self {
        Self(device as usize + 1)
    }

    #[inline(always)]
    pub fn local() -> Self {
        Self(LOCAL_SPACE.load(Relaxed))
    }

    #[inline(always)]
    fn entry(self, board: &Board, address: usize) -> Option<&AtomicUsize> {
        let offset = board.tables.get(self.0)?.load(Acquire);
        // SAFETY: an offset that is not zero is that of a table in the board's file.
        let table = (offset != 0)
            .then(|| unsafe { &*((std::ptr::from_ref(board).addr() + offset) as *const Table) });
        table?.get(address / GRANULE)
    }

    /// The state of an address, and whether it lies in a heap.
    #[inline(always)]
    pub fn state(self, board: &Board, address: usize) -> Option<(*mut u8, bool)> {
        let entry = self.entry(board, address)?.load(Relaxed);
        let state = std::ptr::from_ref(board).addr() + (entry & !IS_HEAP) + address % GRANULE;
        (entry != 0).then_some((state as *mut u8, entry & IS_HEAP != 0))
    }

    /// The states of those parts of a range that have any.
    pub fn pieces(self, bytes: Range<usize>) -> impl Iterator<Item = Piece> {
        let end = bytes.end.min(TABLE_LEN * GRANULE);
        let granules =
            if bytes.start < end { bytes.start / GRANULE..end.div_ceil(GRANULE) } else { 0..0 };
        granules.filter_map(move |granule| {
            let address = bytes.start.max(granule * GRANULE);
            let (first, is_heap) = self.state(get()?, address)?;
            let len = end.min((granule + 1) * GRANULE) - address;
            // SAFETY: these lie in one granule's states, and any value is a state.
            let states = unsafe { std::slice::from_raw_parts_mut(first, len) };
            Some(Piece { address, states, is_heap })
        })
    }

    /// Gives a range its states, which start at zero.
    pub fn cover(self, bytes: Range<usize>, is_heap: bool) {
        if get().is_none() {
            create();
        }
        let file = lock(&FILE);
        let (Some(board), Some((_, mapping))) = (get(), &*file) else { return };
        let take_room = || {
            let offset = size_of::<Board>() + board.granules_used.fetch_add(1, Relaxed) * STRIDE;
            if offset + STRIDE > mapping.range().len() {
                crate::wording::give_up(format_args!(
                    "follow more than {} MiB of device addresses; check the limits on address space (ulimit -v) and file size (ulimit -f)",
                    (offset - size_of::<Board>()) >> 20
                ));
            }
            offset
        };
        if let Some(table) = board.tables.get(self.0).filter(|table| table.load(Relaxed) == 0) {
            table.store(take_room(), Release);
        }
        for granule in bytes.start / GRANULE..bytes.end.div_ceil(GRANULE) {
            if let Some(entry) =
                self.entry(board, granule * GRANULE).filter(|it| it.load(Relaxed) == 0)
            {
                entry.store(take_room() + usize::from(is_heap), Release);
            }
        }
    }

    /// Sets a range's states to zero, and returns the memory of a long one to the system.
    pub fn clear(self, bytes: Range<usize>) {
        const WORTH_A_CALL: usize = 1 << 20;
        for Piece { states, .. } in self.pieces(bytes) {
            let file = (states.len() >= WORTH_A_CALL).then(|| lock(&FILE));
            let Some((_, mapping)) = file.as_ref().and_then(|file| file.as_ref()) else {
                states.fill(0);
                continue;
            };
            let start = states.as_ptr().addr();
            let pages = start.next_multiple_of(PAGE)..(start + states.len()) / PAGE * PAGE;
            states[..pages.start - start].fill(0);
            states[pages.end - start..].fill(0);
            // SAFETY: these pages hold only the range's states.
            unsafe { mapping.discard(pages) };
        }
    }
}
