//! Keeping the cache small. The modification time of each entry is that of its last use, and those
//! that were used longest ago are removed first.
//!
//! Programs and build trees name a runtime folder, and without it the loader might find LLVM's
//! libomptarget instead. So a link takes its place, which leads to the runtime unpacked last.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::WalkDir;

use crate::cache;

/// Starts the name of each runtime folder.
pub const PREFIX: &str = "runtime-";

/// Removed folders lead to the newest through this one link, so that no chain of links grows.
const LATEST: &str = "latest";

const HOUR: Duration = Duration::from_secs(60 * 60);
const DAY: Duration = HOUR.saturating_mul(24);

/// How much of one kind of entry is kept.
pub struct Limits {
    /// An entry always stays this long after its last use, for whoever has yet to open it.
    grace: Duration,
    age: Duration,
    count: usize,
    bytes: u64,
}

const RUNTIMES: Limits = Limits { grace: HOUR, age: Duration::MAX, count: 4, bytes: u64::MAX };

pub const BUILDS: Limits =
    Limits { grace: HOUR, age: DAY.saturating_mul(30), count: 1000, bytes: 1 << 30 };

pub const COMPILERS: Limits =
    Limits { grace: DAY, age: DAY.saturating_mul(30), count: 100, bytes: u64::MAX };

/// The user has been given the path of each, and may come back to it after a weekend.
pub const RECORDINGS: Limits = Limits {
    grace: DAY.saturating_mul(3),
    age: DAY.saturating_mul(30),
    count: 1000,
    bytes: 256 << 20,
};

/// Notes that a file or folder is in use now.
pub fn mark_used(entry: &Path) -> io::Result<()> {
    File::open(entry)?.set_modified(SystemTime::now())
}

/// Replaces the unused runtime folders beside `newest` with links to it.
pub fn beside(newest: &Path) -> io::Result<()> {
    let (Some(root), Some(name)) = (newest.parent(), newest.file_name()) else { return Ok(()) };
    cache::link(&root.join(LATEST), Path::new(name))?;
    let is_runtime = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
    };
    for folder in surplus(root, &RUNTIMES, is_runtime)? {
        if folder != newest && remove_if_unused(&folder, &RUNTIMES)? {
            cache::link(&folder, Path::new(LATEST))?;
        }
    }
    Ok(())
}

/// Removes entries of `folder` until those that `is_included` accepts are within the limits.
/// What cannot be tidied now will be next time, and is no reason to fail a command.
pub fn within(folder: &Path, limits: &Limits, is_included: impl Fn(&Path) -> bool) {
    for entry in surplus(folder, limits, is_included).unwrap_or_default() {
        _ = remove_if_unused(&entry, limits);
    }
}

/// The entries that are too old, or that newer ones leave no room for.
fn surplus(
    folder: &Path,
    limits: &Limits,
    is_included: impl Fn(&Path) -> bool,
) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    let paths = paths.filter(|path| !path.is_symlink() && is_included(path));
    let mut entries: Vec<_> = paths.filter_map(|it| Some((idle_time(&it).ok()?, it))).collect();
    entries.sort();
    let mut bytes = 0;
    let over = entries.into_iter().enumerate().filter(|(newer, (idle, path))| {
        bytes += size(path);
        *newer >= limits.count || bytes > limits.bytes || *idle > limits.age
    });
    Ok(over.map(|(_, (_, path))| path).collect())
}

/// A last use in the future counts as one just now.
fn idle_time(entry: &Path) -> io::Result<Duration> {
    Ok(entry.metadata()?.modified()?.elapsed().unwrap_or_default())
}

fn size(entry: &Path) -> u64 {
    let files = WalkDir::new(entry).into_iter().filter_map(|file| file.ok()?.metadata().ok());
    files.map(|file| file.len()).sum()
}

/// Returns whether it removed the entry. It goes in one step, so nobody sees a part of it.
fn remove_if_unused(entry: &Path, limits: &Limits) -> io::Result<bool> {
    // The time is read again after the slow search, since another run may have come meanwhile.
    let is_idle = || Ok::<_, io::Error>(idle_time(entry)? > limits.grace);
    if !is_idle()? || entry.is_dir() && is_loaded(entry)? || !is_idle()? {
        return Ok(false);
    }
    let bin = tempfile::tempdir_in(entry.parent().unwrap_or(entry))?;
    fs::rename(entry, bin.path().join("entry"))?;
    Ok(true)
}

/// Whether a process has mapped a file of the folder. It may yet start a device from there.
fn is_loaded(folder: &Path) -> io::Result<bool> {
    let inside = folder.canonicalize()?.join("");
    let mut maps = fs::read_dir("/proc")?
        .filter_map(|process| fs::read(process.ok()?.path().join("maps")).ok());
    Ok(maps.any(|map| memchr::memmem::find(&map, inside.as_os_str().as_bytes()).is_some()))
}
