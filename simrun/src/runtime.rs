//! The runtime folder: embedded in this executable by `build.rs`, and unpacked into the cache unless
//! a package has installed it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use simrun_plugin_api::VIRTUAL_GPU;

use crate::cache;
use crate::releases::{LIBRARY, REDIRECT, SONAMES, VIRTUAL_DRIVER};

include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// The plugins in the folder, in the order that the runtime asks them.
pub const PLUGINS: [&str; 4] = ["cuda", "hsa", "sim", VIRTUAL_GPU];

/// A package's runtime folder, below the prefix of `bin/simrun`. The loader never searches there.
const INSTALLED: &str = "lib/simrun";

/// The file there that says which build the folder belongs to.
const BUILD_ID: &str = "build-id";

/// A program that has no `RUNPATH` to the folder needs this library, which no other folder has. The
/// loader's complaint about it then tells the user what to do. It is a link to the auditor, which
/// has no SONAME and does nothing as an ordinary library.
pub const EXEC_ONLY: &str = "libstart-this-program-with-simrun-exec.so";

/// A folder with our libomptarget under each of its names, the plugins and the device process.
pub struct Runtime {
    folder: PathBuf,
    is_exposed: bool,
}

impl Runtime {
    /// Finds the folder of this build, and writes whatever is missing or damaged in it.
    pub fn unpack() -> Result<Self> {
        if let Some(folder) = installed_folder() {
            return Ok(Self { folder, is_exposed: false });
        }
        let root = cache::root()?;
        let folder = root.join(format!("{}{DIGEST}", cache::PREFIX));
        let runtime = Self { folder, is_exposed: cache::is_exposed(&root) };
        // If the folder was pruned, a link to another build's has its name. A folder is unharmed.
        _ = fs::remove_file(&runtime.folder);
        _ = cache::mark_used(&runtime.folder);
        if runtime.bad_files().next().is_some() || runtime.bad_links().next().is_some() {
            runtime.repair().with_context(|| {
                format!("cannot unpack the runtime into {}", runtime.folder.display())
            })?;
            // What cannot be tidied now will be next time, and is no reason to fail a command.
            _ = cache::beside(&runtime.folder);
        }
        Ok(runtime)
    }

    /// A runtime folder that someone else has put together.
    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into(), is_exposed: false }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether another user could one day put a folder in its place. See [`cache::is_exposed`].
    pub fn is_exposed(&self) -> bool {
        self.is_exposed
    }

    /// The `LD_AUDIT` library that sends every request for libomptarget to this folder.
    pub fn redirect(&self) -> PathBuf {
        self.folder.join(REDIRECT)
    }

    /// The folder with the virtual GPU's driver, under the names that NVIDIA's has.
    pub fn driver_folder(&self) -> PathBuf {
        driver_folder(&self.folder)
    }

    fn bad_files(&self) -> impl Iterator<Item = (PathBuf, &'static [u8])> {
        let files = FILES.iter().map(|(name, content)| (self.folder.join(name), *content));
        files.filter(|(path, content)| !cache::is_intact(path, content.len()))
    }

    fn bad_links(&self) -> impl Iterator<Item = (PathBuf, &'static Path)> {
        let links = links().map(|(name, target)| (self.folder.join(name), Path::new(target)));
        links.filter(|(path, target)| !path.read_link().is_ok_and(|found| found == *target))
    }

    fn repair(&self) -> io::Result<()> {
        cache::create_folder(&self.folder)?;
        cache::create_folder(&self.driver_folder())?;
        // Each file appears in one step, so a file system without locks only repeats the work.
        let lock = File::create(self.folder.join(".lock"))?;
        _ = lock.lock();
        self.bad_files().try_for_each(|(path, content)| cache::write(&path, content))?;
        self.bad_links().try_for_each(|(path, target)| cache::link(&path, target))
    }
}

/// The name and target of each symbolic link in the folder.
fn links() -> impl Iterator<Item = (&'static str, &'static str)> {
    // LLVM's libomptarget asks for the driver without its version.
    let others = [(EXEC_ONLY, REDIRECT), ("gpu/libcuda.so", "libcuda.so.1")];
    SONAMES.into_iter().map(|name| (name, LIBRARY)).chain(others)
}

fn driver_folder(folder: &Path) -> PathBuf {
    folder.join(VIRTUAL_DRIVER).with_file_name("").components().collect()
}

/// Writes the runtime folder of a package below `prefix`.
pub fn install(prefix: &Path) -> io::Result<()> {
    let folder = prefix.join(INSTALLED);
    fs::create_dir_all(driver_folder(&folder))?;
    for (name, content) in FILES {
        fs::write(folder.join(name), content)?;
        // Libraries and data have an extension, and programs have none.
        let mode = if name.contains('.') { 0o644 } else { 0o755 };
        fs::set_permissions(folder.join(name), Permissions::from_mode(mode))?;
    }
    links().try_for_each(|(name, target)| symlink(target, folder.join(name)))?;
    fs::write(folder.join(BUILD_ID), DIGEST)
}

/// The folder that was installed with this very build, if there is one that programs can use.
fn installed_folder() -> Option<PathBuf> {
    let folder = std::env::current_exe().ok()?.parent()?.parent()?.join(INSTALLED);
    let build = fs::read_to_string(folder.join(BUILD_ID)).ok()?;
    (build == DIGEST && cache::suits_loader(&folder)).then_some(folder)
}
