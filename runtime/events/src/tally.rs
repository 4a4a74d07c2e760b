//! What a run's processes count for the `simrun` that supervises them.
//!
//! A verdict must not depend on how a process ends, or on there being room on a disk. So the
//! supervisor keeps a few counters in a file that exists only in its memory, and every process that
//! loads the runtime maps that file. A count is then safe from `_exit`, `exec` and `SIGKILL` as soon
//! as it is made, and forked children add to the same counters.
//!
//! A process finds the file through [`VARIABLE`]. If something between the supervisor and the
//! program has cleared the environment, it finds the supervisor among its ancestors instead.

use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use simrun_sys::process::Status;
use simrun_sys::{Access, Mapping, PAGE, memory_file};

/// Lists the tallies to add to, separated by colons, each as `PID/DESCRIPTOR/NAME`. There are
/// several if one `simrun exec` runs under another.
pub const VARIABLE: &str = "SIMRUN_TALLY";

/// The most faults that a tally tells apart.
pub const MAX_FAULTS: usize = 256;

/// Starts the name of a tally's file. The number changes with the layout of [`Counters`].
const NAME: &str = "simrun-tally-3-";

/// Something that is counted.
#[derive(Clone, Copy)]
pub enum Count {
    /// A process has loaded the runtime.
    Loads,
    /// A process with regions from GCC has found the virtual GPU through libgomp.
    GccPrograms,
    /// A process has used a device for the first time.
    DeviceUsers,
    /// A kernel has started on a device.
    Kernels,
    /// The checker has followed a kernel on the virtual CPU device.
    CheckedCpuKernels,
    /// A kernel has started on the virtual GPU with its checks on.
    CheckedGpuKernels,
    /// A mistake was reported.
    Findings,
    /// A mistake was passed over because a suppression names it.
    Suppressed,
    /// A virtual device has failed, and no injected fault was the cause.
    DeviceFailures,
    /// The host has taken the place of a device.
    Fallbacks,
    /// The runtime has stopped a process with an error.
    Stops,
    /// The runtime has panicked.
    Panics,
    /// Events or findings could not be written to their file.
    LostRecords,
}

/// The first page of the file. Any bytes are valid. The run's variables follow it.
#[repr(C)]
struct Counters {
    /// The process that the supervisor started.
    leader: AtomicU32,
    counts: [AtomicU64; Count::LostRecords as usize + 1],
    has_fired: [AtomicBool; MAX_FAULTS],
}

/// One run's counters, as its supervisor or one of its processes has them.
pub struct Tally(Mapping);

impl Tally {
    fn map(file: &File) -> io::Result<Self> {
        Mapping::part_of(0, file.as_fd(), 0..PAGE, Access::Full).map(Self)
    }

    #[inline]
    fn counters(&self) -> &Counters {
        const { assert!(size_of::<Counters>() <= PAGE) };
        // SAFETY: the page is mapped while this value lives, and holds only atomics.
        unsafe { &*(self.0.start() as *const Counters) }
    }

    /// A count so far.
    pub fn get(&self, count: Count) -> u64 {
        self.counters().counts[count as usize].load(Relaxed)
    }

    /// Whether a count is above zero.
    pub fn any(&self, count: Count) -> bool {
        self.get(count) > 0
    }

    /// Whether the fault at this position in the settings has struck.
    pub fn has_fired(&self, fault: usize) -> bool {
        self.counters().has_fired[fault].load(Relaxed)
    }

    /// Notes that the calling process is the one that the supervisor has started. This only writes a
    /// word, so it may be called between `fork` and `exec`.
    pub fn set_leader(&self) {
        self.counters().leader.store(std::process::id(), Relaxed);
    }
}

/// The supervisor's file for a [`Tally`].
pub struct TallyFile {
    file: File,
    name: String,
}

impl TallyFile {
    /// A new file, with all counts at zero.
    pub fn create() -> io::Result<Self> {
        // The time keeps a stale variable, or one from another machine, from naming some other file.
        let name = format!("{NAME}{}", crate::now());
        Ok(Self { file: memory_file(&CString::new(&*name)?, PAGE)?.into(), name })
    }

    /// Its counters.
    pub fn tally(&self) -> io::Result<Tally> {
        Tally::map(&self.file)
    }

    /// Its entry in [`VARIABLE`].
    pub fn entry(&self) -> String {
        format!("{}/{}/{}", std::process::id(), self.file.as_raw_fd(), self.name)
    }

    /// Keeps the run's variables, for [`lost_variables`].
    pub fn keep_variables<'a>(
        &self,
        variables: impl Iterator<Item = (&'a str, &'a OsStr)>,
    ) -> io::Result<()> {
        let words = variables.flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let bytes = words.collect::<Vec<_>>().join(&0);
        simrun_sys::limits::check_file_size(PAGE + bytes.len())?;
        self.file.write_all_at(&bytes, PAGE as u64)
    }

    /// Whether any process that has loaded the runtime is still running.
    pub fn is_in_use(&self) -> bool {
        let is_free = self.file.try_lock().is_ok();
        _ = self.file.unlock();
        !is_free
    }
}

/// Opens a descriptor of another process if it is a tally's file, and has this name.
fn open(descriptor: &Path, name: &str) -> Option<File> {
    let target = fs::read_link(descriptor).ok()?;
    let is_tally =
        target.to_str()?.strip_prefix("/memfd:")?.starts_with(name) && name.starts_with(NAME);
    is_tally.then(|| File::options().read(true).write(true).open(descriptor).ok())?
}

/// The tallies that this process adds to.
static JOINED: LazyLock<Vec<Tally>> = LazyLock::new(|| {
    let join = |entry: &str| {
        let (pid, (descriptor, name)) =
            entry.split_once('/').and_then(|(pid, rest)| Some((pid, rest.split_once('/')?)))?;
        let file = open(&PathBuf::from_iter(["/proc", pid, "fd", descriptor]), name)?;
        // The lock lasts as long as the mapping, here and in forked children. See `is_in_use`.
        _ = file.lock_shared();
        Tally::map(&file).ok()
    };
    let entries = simrun_sys::environment::at_start(VARIABLE).and_then(OsStr::to_str);
    entries.unwrap_or_default().split(':').filter_map(join).collect()
});

/// Counts something once, if this process is supervised.
#[inline]
pub fn count(count: Count) {
    JOINED.iter().for_each(|it| _ = it.counters().counts[count as usize].fetch_add(1, Relaxed));
}

/// Takes back a [`count`].
pub fn uncount(count: Count) {
    JOINED.iter().for_each(|it| _ = it.counters().counts[count as usize].fetch_sub(1, Relaxed));
}

/// Notes that the fault at this position in the settings has struck.
pub fn fired(fault: usize) {
    JOINED.iter().for_each(|it| it.counters().has_fired[fault].store(true, Relaxed));
}

/// The variables that a supervising `simrun` set for this process, if they did not reach it.
pub fn lost_variables() -> Vec<(OsString, OsString)> {
    let file = std::env::var_os(VARIABLE).is_none().then(find_among_ancestors).flatten();
    let mut bytes = Vec::new();
    if let Some(mut file) = file {
        _ = io::Read::read_to_end(&mut file, &mut bytes);
    }
    let words = bytes.get(PAGE..).unwrap_or_default().split(|byte| *byte == 0);
    let mut words = words.map(|word| OsStr::from_bytes(word).to_owned());
    std::iter::from_fn(|| words.next().zip(words.next())).collect()
}

/// A supervisor may have many runs under way. Ours is the one whose leader we descend from.
fn find_among_ancestors() -> Option<File> {
    let (mut child, mut pid) = (std::process::id(), std::os::unix::process::parent_id());
    loop {
        let status = Status::of(pid)?;
        let descriptors =
            (status.name == "simrun").then(|| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        let mut files = descriptors
            .flatten()
            .into_iter()
            .flatten()
            .filter_map(|it| open(&it.ok()?.path(), NAME));
        let is_ours = |file: &File| {
            Tally::map(file).is_ok_and(|it| it.counters().leader.load(Relaxed) == child)
        };
        if let Some(file) = files.find(is_ours) {
            return Some(file);
        }
        (child, pid) = (pid, status.parent);
    }
}
