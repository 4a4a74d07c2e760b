//! The file in which a process keeps its events. It is complete even after a crash or a kill.
//!
//! A [`Writer`] appends to a shared mapping of the file, so a record is the kernel's to keep as soon
//! as it is written, and costs a lock and a reading of the clock but no system call. The file is a row
//! of frames, each a little-endian `u32` length and that many bytes of [`postcard`], padded to four
//! bytes. The first holds a [`Header`], and the others a [`Record`] each. A length of zero ends the file.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::{Mmap, UncheckedAdvice};
use rustix::mm::{MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};
use simrun_sys::fork::{Generation, PerProcess};

use crate::Event;
use crate::tally::{self, Count};

/// The version of [`Event`]'s encoding, which starts a file's first frame. Raise it with any change.
pub const VERSION: u32 = 4;

/// The extension of the files.
const EXTENSION: &str = "events";

/// The length of a frame that only says that the next one starts the next chunk.
const SKIP: u32 = u32::MAX;

/// The length that ends a file whose writer could not go on.
const CUT_SHORT: u32 = u32::MAX - 1;

/// A file grows by this many bytes at a time, and no frame lies in two chunks.
const CHUNK: usize = 1 << 20;

const LENGTH_SIZE: usize = size_of::<u32>();

/// The process that wrote a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// Its process id.
    pub process: u32,
    /// The path of its executable.
    pub program: String,
    /// Its [`rank`](crate::rank).
    pub rank: Option<u32>,
    /// When it made the file, on the clock of [`Record::time`].
    pub time: u64,
}

/// Something that happened, and when and where. A file's records are in order of time.
#[derive(Clone, Debug, PartialEq)]
pub struct Record<'a> {
    /// Nanoseconds on `CLOCK_MONOTONIC`, which all processes of a machine share.
    pub time: u64,
    /// The kernel's id of the thread.
    pub thread: u32,
    /// What happened.
    pub event: Event<'a>,
}

thread_local! {
    /// The thread's id, and the process in which it had that. It has no destructor, so it works while
    /// the program exits.
    static THREAD: Cell<Option<(Generation, u32)>> = const { Cell::new(None) };
}

fn thread_id() -> u32 {
    let known = THREAD.get().filter(|(generation, _)| !generation.has_forked());
    let ask = || (Generation::current(), rustix::thread::gettid().as_raw_pid().unsigned_abs());
    let known = known.unwrap_or_else(ask);
    THREAD.set(Some(known));
    known.1
}

/// Writes a process's events. Its file is made at the first, and a forked child makes its own.
pub struct Writer {
    folder: PathBuf,
    state: PerProcess<Mutex<State>>,
}

#[derive(Default)]
enum State {
    #[default]
    New,
    Open(Chunk),
    Failed,
}

/// The mapped end of a file. No descriptor stays open for the program to close or inherit.
struct Chunk {
    path: PathBuf,
    number: u64,
    bytes: &'static mut [u8],
    used: usize,
}

impl Writer {
    /// A writer of the file `PID-N.events` in a folder, for the first N that is free.
    pub fn new(folder: &Path) -> Self {
        // The program may change its directory.
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
        Self { folder, state: PerProcess::new() }
    }

    /// Appends a record. The first failure ends the file, gets a warning, and is counted for the
    /// supervisor, which then draws no conclusion from the run.
    pub fn write(&self, event: &Event<'_>) {
        let mut state = simrun_sys::lock(self.state.get());
        let mut append = || {
            if let State::New = *state {
                *state = State::Open(self.create()?);
            }
            let State::Open(chunk) = &mut *state else { return Ok(()) };
            let record = (now(), thread_id(), event);
            chunk.append(&record).inspect_err(|_| chunk.set_length(CUT_SHORT))
        };
        if let Err(cause) = append() {
            *state = State::Failed;
            tally::count(Count::LostRecords);
            let folder = self.folder.display();
            simrun_sys::print("warning", format_args!("cannot write events to {folder}: {cause}"));
        }
    }

    fn create(&self) -> io::Result<Chunk> {
        fs::create_dir_all(&self.folder)?;
        let process = std::process::id();
        // An id recurs after `exec`, and on other machines that share the folder.
        let mut number = 0;
        let path = loop {
            let path = self.folder.join(format!("{process}-{number}.{EXTENSION}"));
            match File::create_new(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
                created => break created.map(|_| path)?,
            }
        };
        let mut chunk = Chunk::map(path, 0)?;
        let program = simrun_sys::process::executable().to_string_lossy().into();
        chunk.append(&(VERSION, Header { process, program, rank: crate::rank(), time: now() }))?;
        Ok(chunk)
    }
}

impl Chunk {
    fn map(path: PathBuf, number: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(&path)?;
        let offset = number * CHUNK as u64;
        simrun_sys::limits::check_file_size(offset as usize + CHUNK)?;
        // A full disk must be an error now, not a SIGBUS later.
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
        // SAFETY: the descriptor is open.
        match unsafe { libc::posix_fallocate(descriptor, offset as i64, CHUNK as i64) } {
            0 => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping of that many bytes, which only this chunk uses.
        let bytes = unsafe {
            let start =
                rustix::mm::mmap(null_mut(), CHUNK, access, MapFlags::SHARED, file, offset)?;
            std::slice::from_raw_parts_mut(start.cast(), CHUNK)
        };
        Ok(Self { path, number, bytes, used: 0 })
    }

    fn append(&mut self, value: &impl Serialize) -> io::Result<()> {
        loop {
            // There is always room for one more length.
            let room = self.bytes.get_mut(self.used + LENGTH_SIZE..CHUNK - LENGTH_SIZE);
            match postcard::to_slice(value, room.unwrap_or_default()).map(|frame| frame.len()) {
                Ok(len) => {
                    self.set_length(len as u32);
                    self.used += LENGTH_SIZE + len.next_multiple_of(LENGTH_SIZE);
                    return Ok(());
                }
                Err(cause) if self.used == 0 => return Err(io::Error::other(cause.to_string())),
                Err(_) => {
                    let next = Self::map(self.path.clone(), self.number + 1)?;
                    self.set_length(SKIP);
                    *self = next;
                }
            }
        }
    }

    /// Publishes the current frame in one store, so that a kill never leaves half of one.
    fn set_length(&mut self, length: u32) {
        let place = self.bytes[self.used..][..LENGTH_SIZE].as_mut_ptr();
        // SAFETY: frames are aligned, and the bytes are borrowed exclusively.
        unsafe { AtomicU32::from_ptr(place.cast()) }.store(length.to_le(), Ordering::Release);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: `map` made the mapping, and nothing else refers to it.
        _ = unsafe { rustix::mm::munmap(self.bytes.as_mut_ptr().cast(), CHUNK) };
    }
}

/// The time on the clock of [`Record::time`].
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Why a file of events cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The system refused.
    #[error("cannot read {}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
    /// Another release wrote it.
    #[error("a file of events has version {0}, and this simrun reads version {VERSION}")]
    Version(u32),
    /// Its bytes make no sense.
    #[error("a file of events is damaged")]
    Damaged,
    /// Its writer failed, as on a full disk.
    #[error("the program could not write all of its events")]
    CutShort,
}

/// The events that one process wrote.
pub struct EventFile {
    /// That process.
    pub header: Header,
    bytes: Mmap,
}

impl EventFile {
    /// The paths of the files of events in a folder.
    pub fn paths_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut paths =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        Ok(paths)
    }

    /// The files in a folder, the oldest first.
    pub fn read_all(folder: &Path) -> Result<Vec<Self>, ReadError> {
        let mut files = Vec::new();
        for path in Self::paths_in(folder).map_err(|cause| ReadError::Io(folder.into(), cause))? {
            // SAFETY: a writer that still runs never changes a frame that it has published.
            let bytes = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            files.extend(Self::new(bytes.map_err(|cause| ReadError::Io(path, cause))?)?);
        }
        files.sort_by_key(|file| file.header.time);
        Ok(files)
    }

    /// A file's content, or none if its process was killed while making it.
    fn new(bytes: Mmap) -> Result<Option<Self>, ReadError> {
        let Some(first) = frames(&bytes).next().transpose()? else { return Ok(None) };
        let header = match postcard::take_from_bytes(first).or(Err(ReadError::Damaged))? {
            (VERSION, rest) => postcard::from_bytes(rest).or(Err(ReadError::Damaged))?,
            (version, _) => return Err(ReadError::Version(version)),
        };
        Ok(Some(Self { header, bytes }))
    }

    /// Its records, which borrow their texts.
    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>, ReadError>> {
        let decode = |frame| {
            let (time, thread, event) = postcard::from_bytes(frame).or(Err(ReadError::Damaged))?;
            Ok(Record { time, thread, event })
        };
        frames(&self.bytes).skip(1).map(move |frame| frame.and_then(decode))
    }
}

/// The frames of a file. It may be far larger than the memory, so each chunk is let go after its last.
fn frames(bytes: &Mmap) -> impl Iterator<Item = Result<&[u8], ReadError>> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        loop {
            let at = next.take()?;
            let (length, rest) = bytes.get(at..)?.split_first_chunk()?;
            match u32::from_le_bytes(*length) {
                0 => return None,
                SKIP => {
                    let end = (at + 1).next_multiple_of(CHUNK);
                    // The texts of the last few records may have brought back the chunk before.
                    let start = end.saturating_sub(2 * CHUNK);
                    let len = end.min(bytes.len()) - start;
                    // SAFETY: the mapping is shared, so the same bytes come back if they are read again.
                    _ = unsafe {
                        bytes.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len)
                    };
                    next = Some(end);
                }
                CUT_SHORT => return Some(Err(ReadError::CutShort)),
                length => {
                    next = Some(at + LENGTH_SIZE + (length as usize).next_multiple_of(LENGTH_SIZE));
                    return Some(rest.get(..length as usize).ok_or(ReadError::Damaged));
                }
            }
        }
    })
}
