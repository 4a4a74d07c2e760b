//! What `/proc` says about a process.

use std::ops::Range;
use std::os::fd::{AsFd, RawFd};
use std::path::PathBuf;
use std::{fs, io};

/// Some fields of `/proc/PID/stat`.
pub struct Status {
    /// The name of its executable, cut to 15 bytes.
    pub name: String,
    /// Whether its main thread has ended.
    pub is_zombie: bool,
    /// Whether a signal has stopped it.
    pub is_stopped: bool,
    /// Its parent's id, or 0 if it has none.
    pub parent: u32,
    /// The number of its threads. A main thread that has ended still counts.
    pub threads: usize,
    /// When it started, in the kernel's ticks. Together with its id, this names it for good.
    pub started: u64,
}

impl Status {
    /// The status of a process, unless it is gone.
    pub fn of(pid: u32) -> Option<Self> {
        let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let line = String::from_utf8_lossy(&line);
        // The name may itself hold spaces and parentheses.
        let (name, rest) = line.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        Some(Self {
            name: name.into(),
            is_zombie: *fields.first()? == "Z",
            is_stopped: *fields.first()? == "T",
            parent: fields.get(1)?.parse().ok()?,
            threads: fields.get(17)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }
}

/// The folder in which other processes find this one's open files. It goes through the calling
/// thread, since the process's own folder is empty once the main thread has ended.
pub fn descriptor_folder() -> io::Result<PathBuf> {
    Ok(PathBuf::from("/proc").join(fs::read_link("/proc/thread-self")?).join("fd"))
}

/// The path by which another process can open one of this process's files.
pub fn descriptor_path(descriptor: RawFd) -> io::Result<PathBuf> {
    Ok(descriptor_folder()?.join(descriptor.to_string()))
}

/// A file's device and inode numbers. They tell it from another file that the program has opened under
/// the same descriptor, after closing descriptors that were not its own.
pub fn file_identity(file: impl AsFd) -> Option<(u64, u64)> {
    rustix::fs::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}

/// The path of this process's executable, also after its main thread has ended.
pub fn executable() -> PathBuf {
    fs::read_link("/proc/thread-self/exe").unwrap_or_default()
}

/// The id of the process that is tracing this one, such as a debugger.
pub fn tracer() -> Option<u32> {
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    let pid = status.lines().find_map(|line| line.strip_prefix("TracerPid:"))?;
    pid.trim().parse().ok().filter(|pid| *pid != 0)
}

/// Reads this process's own memory without faulting, and returns how many bytes were there to read.
pub fn read_memory(address: usize, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as _, ..local };
    // SAFETY: the call writes only to the buffer, and fails on memory that is not there. A thread's
    // id names the process also after its main thread has ended.
    let read = unsafe { libc::process_vm_readv(libc::gettid(), &local, 1, &remote, 1, 0) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

/// The readable mapping of this process that holds an address, and whether it can be written too.
pub fn mapped_at(address: usize) -> Option<(Range<usize>, bool)> {
    let maps = fs::read("/proc/thread-self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (addresses, permissions) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let addresses =
            usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let is_wanted = addresses.contains(&address) && permissions.starts_with('r');
        is_wanted.then(|| (addresses, permissions.starts_with("rw")))
    })
}

/// What a thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It runs, or waits for a processor.
    Running,
    /// It waits for a time, or for something that can come from outside the process.
    Sleeping,
    /// It has ended, or waits without a time limit for another thread of the process.
    Blocked,
}

/// The id, the name and the activity of each thread of this process, if the system tells.
pub fn thread_activities() -> Option<Vec<(i32, String, Activity)>> {
    let describe = |folder: io::Result<fs::DirEntry>| {
        let folder = folder.ok()?;
        let read = |file| fs::read_to_string(folder.path().join(file)).ok();
        // The file has the number of the call that the thread is in, and that call's arguments.
        let activity = match read("syscall")?.split_whitespace().collect::<Vec<_>>()[..] {
            [call, _, _, _, "0x0", ..] if call.parse() == Ok(libc::SYS_futex) => Activity::Blocked,
            ["-1", "0x0", "0x0"] => Activity::Blocked,
            ["running" | "-1", ..] => Activity::Running,
            _ => Activity::Sleeping,
        };
        Some((folder.file_name().to_str()?.parse().ok()?, read("comm")?, activity))
    };
    fs::read_dir("/proc/self/task").ok()?.map(describe).collect()
}
