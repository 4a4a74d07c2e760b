//! Writing a stream. A record costs a lock and a reading of the clock, and no system call.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use rustix::mm::{MapFlags, ProtFlags};
use serde::Serialize;
use simrun_sys::fork::Generation;

use crate::tally::{self, Count};
use crate::{CHUNK, CUT_SHORT, Header, LENGTH_SIZE, Record, SKIP, VARIABLE, VERSION};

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

/// One stream of records. Its file is made at the first, and a forked child makes its own.
pub struct Writer {
    folder: PathBuf,
    stream: &'static str,
    /// Never freed, so that any thread may hold it.
    current: AtomicPtr<Output>,
}

/// A forked child leaves its parent's alone, since a thread that it lacks may hold the lock.
struct Output {
    generation: Generation,
    state: Mutex<State>,
}

enum State {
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
    /// A writer into the folder that [`VARIABLE`] names, if it names one.
    pub fn from_env(stream: &'static str) -> Option<Self> {
        let folder = std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty())?;
        Some(Self::new(Path::new(&folder), stream))
    }

    /// A writer of the file `PID-N.stream` in a folder, for the first N that is free.
    pub fn new(folder: &Path, stream: &'static str) -> Self {
        // The program may change its directory.
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
        Self { folder, stream, current: AtomicPtr::default() }
    }

    /// Appends a record. The first failure ends the stream, gets a warning, and is counted for the
    /// supervisor, which then draws no conclusion from the run.
    pub fn write(&self, what: &impl Serialize) {
        let mut state = simrun_sys::lock(&self.output().state);
        let mut append = || {
            if let State::New = *state {
                *state = State::Open(self.create()?);
            }
            let State::Open(chunk) = &mut *state else { return Ok(()) };
            let record = Record { time: now(), thread: thread_id(), what };
            chunk.append(&record).inspect_err(|_| chunk.set_length(CUT_SHORT))
        };
        if let Err(cause) = append() {
            *state = State::Failed;
            tally::count(Count::LostRecords);
            let (stream, folder) = (self.stream, self.folder.display());
            _ = writeln!(
                io::stderr(),
                "simrun: warning: cannot write {stream} to {folder}: {cause}"
            );
        }
    }

    fn output(&self) -> &Output {
        let generation = Generation::current();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: it is null, or from the box below.
            if let Some(output) = unsafe { current.as_ref() }
                && output.generation == generation
            {
                return output;
            }
            let new = Box::into_raw(Box::new(Output { generation, state: Mutex::new(State::New) }));
            _ = self.current.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn create(&self) -> io::Result<Chunk> {
        fs::create_dir_all(&self.folder)?;
        let process = std::process::id();
        // An id recurs after `exec`, and on other machines that share the folder.
        let mut number = 0;
        let path = loop {
            let path = self.folder.join(format!("{process}-{number}.{}", self.stream));
            match File::create_new(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
                created => break created.map(|_| path)?,
            }
        };
        let mut chunk = Chunk::map(path, 0)?;
        chunk.append(&(VERSION, Header { process, rank: crate::rank(), time: now() }))?;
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
