//! The memory that the program's checker shares with those in its device processes.
//!
//! It is one sparse file. Each gigabyte of device addresses that is in use gets a gigabyte of
//! states, found through a table for each address space.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Mutex, OnceLock};

use simrun_sim_channel::{Access, Mapping, PAGE, memory_file};

use crate::device::Incident;
use crate::race::Recorder;

const GRANULE: usize = 1 << 30;
/// A page of zeros follows each granule's states, so that an access across its end is noticed.
const STRIDE: usize = GRANULE + PAGE;
const GRANULES: usize = 4096;
const TABLE_LEN: usize = (1 << 47) / GRANULE;
/// The program's own address space, and that of each device number.
const SPACES: usize = 257;
/// In a table's entry: the granule holds only allocations, so that any other byte is out of bounds.
const IS_HEAP: usize = 1;

#[repr(C, align(4096))]
pub struct Board {
    /// Whether kernels record what they touch.
    pub is_tracing: AtomicBool,
    granules_used: AtomicUsize,
    pub incidents_used: AtomicUsize,
    pub recorders_used: AtomicUsize,
    /// The locks of the last recorders, which threads share once the others are taken.
    pub recorder_locks: [AtomicBool; 128],
    pub incidents: [Incident; 1024],
    /// What the threads that run kernels have touched.
    pub recorders: [UnsafeCell<Recorder>; 1024],
    /// The offset in the file of each granule's states, or zero.
    tables: [[AtomicUsize; TABLE_LEN]; SPACES],
}

static BOARD: AtomicPtr<Board> = AtomicPtr::new(std::ptr::null_mut());
/// The address space of the kernels that run in this process.
static LOCAL_SPACE: AtomicUsize = AtomicUsize::new(0);
static FILE: OnceLock<(OwnedFd, Mapping)> = OnceLock::new();

fn install(file: OwnedFd) -> std::io::Result<(OwnedFd, Mapping)> {
    let mapping = Mapping::shared(0, file.as_fd(), Access::Full)?;
    BOARD.store(mapping.start() as _, Release);
    Ok((file, mapping))
}

#[inline(always)]
pub fn get() -> Option<&'static Board> {
    // SAFETY: it is null or mapped for good, and zeros are a board.
    unsafe { BOARD.load(Acquire).as_ref() }
}

/// Makes the board if need be, and gives its descriptor.
#[unsafe(export_name = "simrun_check_board")]
pub extern "C" fn create() -> c_int {
    let create = || memory_file(c"simrun-check", size_of::<Board>() + GRANULES * STRIDE);
    let give_up = |cause| crate::wording::give_up(format_args!("reserve address space: {cause}"));
    FILE.get_or_init(|| create().and_then(install).unwrap_or_else(give_up)).0.as_raw_fd()
}

/// Opens the program's board in the process of a device. Returns zero or an error number.
#[unsafe(no_mangle)]
unsafe extern "C" fn simrun_check_attach(path: *const c_char, device: u32) -> c_int {
    if FILE.get().is_some() {
        return 0;
    }
    LOCAL_SPACE.store(Space::of_process(device).0, Relaxed);
    // SAFETY: the executor passes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    match File::options().read(true).write(true).open(path).and_then(|file| install(file.into())) {
        Ok(opened) => FILE.set(opened).map_or(0, |()| 0),
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    }
}

/// Keeps a forked child away from its parent's board.
pub fn abandon() {
    BOARD.store(std::ptr::null_mut(), Release);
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
        board.tables.get(self.0)?.get(address / GRANULE)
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
        static ADDING: Mutex<()> = Mutex::new(());
        create();
        let (Some(board), _adding) = (get(), crate::lock(&ADDING)) else { return };
        for granule in bytes.start / GRANULE..bytes.end.div_ceil(GRANULE) {
            let entry = self.entry(board, granule * GRANULE);
            let Some(entry) = entry.filter(|entry| entry.load(Relaxed) == 0) else { continue };
            let index = board.granules_used.fetch_add(1, Relaxed);
            if index >= GRANULES {
                crate::wording::give_up(format_args!("follow more than 4 TiB of device addresses"));
            }
            entry.store(size_of::<Board>() + index * STRIDE + usize::from(is_heap), Release);
        }
    }

    /// Sets a range's states to zero, and returns the memory of a long one to the system.
    pub fn clear(self, bytes: Range<usize>) {
        const WORTH_A_CALL: usize = 1 << 20;
        for Piece { states, .. } in self.pieces(bytes) {
            let Some((_, mapping)) = FILE.get().filter(|_| states.len() >= WORTH_A_CALL) else {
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
