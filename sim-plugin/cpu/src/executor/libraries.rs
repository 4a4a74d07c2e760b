//! Finds the host libraries that an image lists, in the program and without loading any.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use serde::{Deserialize, Serialize};
use simrun_sys::dynamic::{NEEDED, SONAME};
use simrun_sys::{libomp, loaded};

use super::image::ParsedImage;

/// A library that an image lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Library {
    /// The name that it is listed by.
    pub name: String,
    /// What to open, in order: all that it needs, and then itself. Empty for a library that must
    /// stay off the device.
    pub files: Vec<File>,
}

/// A library's file, or what stands in for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum File {
    /// A path, or a name for the dynamic loader to search for.
    Plain(OsString),
    /// The offload runtime or a library with device images, by the name that others list it by.
    Offloading(String),
}

/// What the dynamic section of an executable or library says.
struct Object {
    /// Where it is loaded, if it is.
    loaded: Option<loaded::Object>,
    path: PathBuf,
    needed: Vec<String>,
    search_path: Vec<PathBuf>,
    registers_images: bool,
}

/// What a library with device images calls from its constructor.
const REGISTER: &str = "__tgt_register_lib";

pub(crate) fn is_offload_runtime(name: &str) -> bool {
    name.starts_with("libomptarget.")
}

/// Whether an address lies in the loaded library of this name.
pub(crate) fn library_holds(name: &str, address: usize) -> bool {
    find_loaded(name).and_then(|object| object.loaded).is_some_and(|object| object.holds(address))
}

/// The libraries of an image that the file `origin` carries. Those that the program has loaded are
/// the very same files. The program's libomp comes last, if the image lists none.
pub fn find_libraries(image: &ParsedImage<'_>, origin: &Path) -> Vec<Library> {
    let search_path = search_path(image.elf(), origin);
    let library = |name: &&str| {
        let mut files = Vec::new();
        add_files(name, &search_path, &mut HashSet::new(), &mut files);
        if matches!(files.last(), Some(File::Offloading(_))) {
            files.clear();
        }
        Library { name: (*name).to_owned(), files }
    };
    // The device's teams are built on libomp, which `--as-needed` drops from an image that calls only them.
    let is_listed = image.needed().iter().any(|name| libomp::NAMES.contains(name));
    let unlisted = libomp::NAMES.iter().find(|name| !is_listed && find_loaded(name).is_some());
    image.needed().iter().chain(unlisted).map(library).collect()
}

fn add_files(
    name: &str,
    search_path: &[PathBuf],
    seen: &mut HashSet<String>,
    files: &mut Vec<File>,
) {
    if !seen.insert(name.to_owned()) {
        return;
    }
    if is_offload_runtime(name) {
        return files.push(File::Offloading(name.into()));
    }
    let Some(object) = find_loaded(name).or_else(|| search(name, search_path)) else {
        return files.push(File::Plain(name.into()));
    };
    if object.registers_images {
        return files.push(File::Offloading(name.into()));
    }
    let search_path = [&object.search_path, search_path].concat();
    for needed in &object.needed {
        add_files(needed, &search_path, seen, files);
    }
    files.push(File::Plain(std::path::absolute(&object.path).unwrap_or(object.path).into()));
}

/// Reads a library that the program has not loaded.
fn search(name: &str, search_path: &[PathBuf]) -> Option<Object> {
    let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = std::env::split_paths(&variable).filter(|folder| !folder.as_os_str().is_empty());
    folders.chain(search_path.iter().cloned()).find_map(|folder| {
        // A name may be the path of anything, and reading a device or a pipe need never end.
        let path = Some(folder.join(name)).filter(|path| path.is_file())?;
        let bytes = std::fs::read(&path).ok()?;
        let elf = Elf::parse(&bytes).ok()?;
        let mut names = elf.dynsyms.iter().filter_map(|it| elf.dynstrtab.get_at(it.st_name));
        Some(Object {
            loaded: None,
            needed: elf.libraries.iter().map(|name| (*name).into()).collect(),
            search_path: self::search_path(&elf, &path),
            registers_images: names.any(|name| name == REGISTER),
            path,
        })
    })
}

fn search_path(elf: &Elf<'_>, file: &Path) -> Vec<PathBuf> {
    let file = std::path::absolute(file).unwrap_or_default();
    let origin = file.parent().unwrap_or(&file).to_string_lossy();
    let folders = elf.runpaths.iter().chain(&elf.rpaths).flat_map(|list| list.split(':'));
    folders.map(|it| it.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into()).collect()
}

/// The loaded library that the dynamic loader would take for `name`.
/// This does not take the lock that `dlopen` holds.
fn find_loaded(name: &str) -> Option<Object> {
    loaded::find_map(|info| {
        let path = Path::new(OsStr::from_bytes(info.name.to_bytes()));
        let texts = |tag| info.dynamic_texts(tag).filter_map(|it| it.to_str().ok());
        let strings = info.dynamic_strings();
        let soname = texts(SONAME).next();
        (soname == Some(name) || path.ends_with(name)).then(|| Object {
            loaded: Some(info),
            path: path.into(),
            needed: texts(NEEDED).map(Into::into).collect(),
            search_path: Vec::new(),
            registers_images: texts(NEEDED).any(is_offload_runtime)
                && strings.split(|byte| *byte == 0).any(|text| text == REGISTER.as_bytes()),
        })
    })
}

/// The block and offset of one of this thread's thread-local variables.
pub fn thread_local_of(address: usize) -> Option<(usize, usize)> {
    loaded::find_map(|info| {
        let header = info.segments.iter().find(|header| header.p_type == libc::PT_TLS)?;
        let offset = address.checked_sub(info.thread_local_data)?;
        (offset < header.p_memsz as usize).then_some((info.thread_local_block, offset))
    })
}
