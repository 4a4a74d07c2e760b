//! Carries what kernels print to the program's standard output and error.
//!
//! The device process cannot simply inherit those. Test frameworks redirect them with `dup2` or
//! `freopen` around each test, and a pipe that the device kept open would never reach its end. So the
//! device writes into two pipes of ours, and the program copies from them to wherever its streams lead
//! at that moment: from a thread while a kernel runs, and once more before its launch returns.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use simrun_sys::{FIRST_FREE_DESCRIPTOR, limits, lock, process, stdio, thread};

/// The capacity of a pipe, so that one read takes all that is in it.
const PIPE_BYTES: usize = 64 << 10;

unsafe extern "C" {
    fn fileno_unlocked(stream: *mut libc::FILE) -> RawFd;
}

/// The program's ends of the two pipes.
pub struct Output {
    /// The lock is held while bytes are being copied, so its next holder knows that they have been
    /// written.
    pipes: Mutex<[Pipe; 2]>,
    /// The device process, once it has started.
    device: AtomicU32,
}

struct Pipe {
    /// Not owned, since the program may close it and open another file under its number.
    descriptor: RawFd,
    identity: Option<(u64, u64)>,
    /// The number of the stream that it stands for.
    stream: RawFd,
}

impl Output {
    /// Makes the pipes, and gives the files that are to be the device's standard output and error.
    pub fn new() -> io::Result<(Arc<Self>, [OwnedFd; 2])> {
        let pipe = |stream| {
            let (reader, _writer) = io::pipe()?;
            let path = process::descriptor_path(reader.as_raw_fd())?;
            // With a reading end of its own, the device can still write if the program closes ours.
            let both_ways = File::options().read(true).write(true).open(&path)?;
            let descriptor = open_to_read(&path.to_string_lossy())?;
            let pipe = Pipe { descriptor, identity: process::file_identity(&reader), stream };
            io::Result::Ok((pipe, fcntl_dupfd_cloexec(both_ways, FIRST_FREE_DESCRIPTOR)?))
        };
        let pipe = |stream| pipe(stream).map_err(limits::explain);
        let (out, err) = (pipe(libc::STDOUT_FILENO)?, pipe(libc::STDERR_FILENO)?);
        let output = Self { pipes: Mutex::new([out.0, err.0]), device: AtomicU32::new(0) };
        Ok((Arc::new(output), [out.1, err.1]))
    }

    /// Starts the thread that copies for as long as the device process lives.
    pub fn follow(self: &Arc<Self>, device: u32) -> io::Result<()> {
        self.device.store(device, Ordering::Relaxed);
        let output = Arc::clone(self);
        thread::spawn(c"simrun-output", move || {
            while output.flush() {
                let descriptors = lock(&output.pipes).each_ref().map(|pipe| pipe.descriptor);
                wait_for(descriptors, None);
            }
        })
    }

    /// Writes out all that the device has printed so far. Returns false once it can print no more.
    pub fn flush(&self) -> bool {
        let mut pipes = lock(&self.pipes);
        let device = self.device.load(Ordering::Relaxed);
        if !pipes.iter_mut().all(|pipe| pipe.is_ours() || pipe.reopen(device)) {
            return false;
        }
        let ready =
            wait_for(pipes.each_ref().map(|pipe| pipe.descriptor), Some(&Timespec::default()));
        let ready = pipes.iter().zip(ready).filter(|(_, is_ready)| *is_ready);
        ready.filter(|(pipe, _)| !pipe.copy()).count() < pipes.len()
    }
}

impl Pipe {
    fn is_ours(&self) -> bool {
        process::file_identity(borrow(self.descriptor)) == self.identity
    }

    /// Gets the pipe back from the device, after the program has closed descriptors that it did not open.
    fn reopen(&mut self, device: u32) -> bool {
        let path = format!("/proc/{device}/fd/{}", self.stream);
        let is_same =
            rustix::fs::stat(&path).is_ok_and(|it| Some((it.st_dev, it.st_ino)) == self.identity);
        is_same && open_to_read(&path).map(|descriptor| self.descriptor = descriptor).is_ok()
    }

    /// Copies what is in the pipe. Returns false once the pipe has ended.
    fn copy(&self) -> bool {
        let mut bytes = Vec::with_capacity(PIPE_BYTES);
        let read =
            rustix::io::read(borrow(self.descriptor), rustix::buffer::spare_capacity(&mut bytes));
        // SAFETY: glibc never frees its standard streams, and `fwrite` is given the vector's length.
        unsafe {
            let stream =
                if self.stream == libc::STDOUT_FILENO { stdio::output() } else { stdio::errors() };
            // The stream's lock is avoided, since the thread that waits for the kernel may hold it.
            match fileno_unlocked(stream) {
                descriptor @ 0.. => write_all(borrow(descriptor), &bytes),
                _ => _ = libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream),
            }
        }
        read != Ok(0)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: it is still the file that this value opened.
            unsafe { rustix::io::close(self.descriptor) };
        }
    }
}

fn borrow<'a>(descriptor: RawFd) -> BorrowedFd<'a> {
    // SAFETY: at worst it is closed, and the call that is given it fails.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

fn open_to_read(path: &str) -> io::Result<RawFd> {
    let file =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    Ok(fcntl_dupfd_cloexec(file.as_fd(), FIRST_FREE_DESCRIPTOR)?.into_raw_fd())
}

/// Which of the pipes have something to read, or have ended.
fn wait_for(descriptors: [RawFd; 2], limit: Option<&Timespec>) -> [bool; 2] {
    let mut polled = descriptors.map(|it| PollFd::from_borrowed_fd(borrow(it), PollFlags::IN));
    _ = rustix::io::retry_on_intr(|| poll(&mut polled, limit));
    polled.map(|pipe| !pipe.revents().is_empty())
}

/// What cannot be written is dropped, as it is by a `printf` whose result nobody looks at.
fn write_all(file: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(file, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(_) => return,
        }
    }
}
