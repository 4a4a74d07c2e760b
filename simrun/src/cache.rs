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

use crate::prune;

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
    prune::within(&folder, &prune::RECORDINGS, |_| true);
    Ok(folder)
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
