//! The user's cache folder. Programs load code from it, so nobody else may be able to write there.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use rustix::fs::{Access, StatVfsMountFlags};
use rustix::process::geteuid;
use walkdir::WalkDir;

/// Cached files are never written in place: readers may be running them.
const FILE_MODE: u32 = 0o500;

/// The modification time of each cached file. Any later write shows by changing it.
const STAMP: Duration = Duration::from_secs(1_000_000_000);

/// The first cache folder that is safe and usable, made if need be.
pub fn root() -> Result<PathBuf> {
    // Under sudo, HOME may be another user's, who could not delete what root puts there.
    let home = folder_in("HOME").filter(|home| home.metadata().is_ok_and(|home| is_ours(&home)));
    let personal = format!("simrun-{}", geteuid().as_raw());
    let candidates = [
        folder_in("XDG_CACHE_HOME").map(|cache| cache.join("simrun")),
        home.map(|home| home.join(".cache/simrun")),
        folder_in("TMPDIR").map(|temporary| temporary.join(&personal)),
        Some(Path::new("/tmp").join(&personal)),
    ];
    let mut refusals = String::new();
    for candidate in candidates.into_iter().flatten() {
        match prepare(&candidate) {
            Ok(()) => return Ok(candidate),
            Err(cause) => refusals += &format!("\n  {}: {cause}", candidate.display()),
        }
    }
    bail!("no folder can hold the runtime; set XDG_CACHE_HOME to one of your own{refusals}")
}

/// The folder for the recordings of `simrun explore`, with the old ones removed.
pub fn recordings() -> Result<PathBuf> {
    let folder = root()?.join("recordings");
    create_folder(&folder)?;
    within(&folder, &RECORDINGS, |_| true);
    Ok(folder)
}

/// The folder for what is known about each compiler, and for what is made for it.
pub fn compilers() -> Result<PathBuf> {
    let folder = root()?.join("compilers");
    create_folder(&folder)?;
    Ok(folder)
}

/// A file with this text, for a compiler to read.
pub fn file_with(text: &str) -> Result<PathBuf> {
    let file = compilers()?.join(format!("options-{}", name_for(text)));
    if mark_used(&file).is_err() {
        write(&file, text.as_bytes())?;
        mark_used(&file)?;
    }
    Ok(file)
}

/// Whether this is the first call with `event` since the cache was made.
pub fn is_first_time(event: &str) -> bool {
    root().is_ok_and(|root| File::create_new(root.join(event)).is_ok())
}

/// A file name that stands for `key`.
pub fn name_for(key: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Whether another user could one day make a folder at this path of the cache: `/tmp` is cleaned,
/// for example, and then anybody can. Such a path must not be written into a program.
///
/// The user has chosen `XDG_CACHE_HOME` and `HOME`, so what lies above them is not looked at.
pub fn is_exposed(path: &Path) -> bool {
    let chosen: Vec<_> = ["XDG_CACHE_HOME", "HOME"].into_iter().filter_map(folder_in).collect();
    let is_exposed_below = |path: &Path, chosen: &[PathBuf]| {
        for folder in path.ancestors() {
            let Ok(about) = folder.metadata() else { return true };
            // Many systems give each user a group of their own, with the same number.
            let is_shared_group = about.gid() != about.uid();
            if about.mode() & 0o002 != 0 || about.mode() & 0o020 != 0 && is_shared_group {
                return true;
            }
            if chosen.iter().any(|it| it == folder) {
                return false;
            }
            if !is_ours(&about) && about.uid() != 0 {
                return true;
            }
        }
        false
    };
    // A symbolic link on the way may lead somewhere else.
    let resolved: Vec<_> = chosen.iter().filter_map(|it| it.canonicalize().ok()).collect();
    is_exposed_below(path, &chosen)
        || path.canonicalize().map_or(true, |path| is_exposed_below(&path, &resolved))
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn prepare(folder: &Path) -> Result<()> {
    ensure!(suits_loader(folder), "the dynamic loader cannot take a path with `:`, `;` or `$`");
    create_folder(folder)?;
    let (name, target) = (folder.symlink_metadata()?, folder.metadata()?);
    ensure!(is_ours(&name) && is_ours(&target), "it belongs to another user");
    ensure!(target.mode() & 0o022 == 0, "other users can write to it");
    rustix::fs::access(folder, Access::WRITE_OK)?;
    let mount_flags = rustix::fs::statvfs(folder)?.f_flag;
    ensure!(!mount_flags.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}

/// Whether a folder can be named in `LD_LIBRARY_PATH` or a `RUNPATH`.
pub fn suits_loader(folder: &Path) -> bool {
    !folder.as_os_str().as_bytes().iter().any(|byte| b":;$".contains(byte))
}

fn is_ours(file: &fs::Metadata) -> bool {
    file.uid() == geteuid().as_raw()
}

/// Makes a folder and its parents, for this user alone.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Whether `path` is still as [`write`] left it, judged without reading it.
pub fn is_intact(path: &Path, length: usize) -> bool {
    path.symlink_metadata().is_ok_and(|file| {
        file.len() == length as u64
            && file.mode() & FILE_MODE == FILE_MODE
            && file.modified().is_ok_and(|time| time == SystemTime::UNIX_EPOCH + STAMP)
    })
}

/// Puts an executable file in place in one step.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut temporary = tempfile::NamedTempFile::new_in(folder_of(path))?;
    temporary.write_all(content)?;
    let file: &File = temporary.as_file();
    file.set_permissions(fs::Permissions::from_mode(FILE_MODE))?;
    file.sync_all()?;
    file.set_modified(SystemTime::UNIX_EPOCH + STAMP)?;
    // Nobody can run a file that is still open for writing.
    Ok(temporary.into_temp_path().persist(path)?)
}

/// Puts a symbolic link in place in one step.
pub fn link(path: &Path, target: &Path) -> io::Result<()> {
    let temporary = tempfile::Builder::new().make_in(folder_of(path), |at| symlink(target, at))?;
    Ok(temporary.persist(path)?)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

// Keeping the cache small. The modification time of each entry is that of its last use, and those
// that were used longest ago are removed first.
//
// Programs and build trees name a runtime folder, and without it the loader might find LLVM's
// libomptarget instead. So a link takes its place, which leads to the runtime unpacked last.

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
    link(&root.join(LATEST), Path::new(name))?;
    let is_runtime = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
    };
    for folder in surplus(root, &RUNTIMES, is_runtime)? {
        if folder != newest && remove_if_unused(&folder, &RUNTIMES)? {
            link(&folder, Path::new(LATEST))?;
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
