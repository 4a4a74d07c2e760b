//! The libraries that the system's dynamic loader opens for a device: the plain host libraries that
//! images import from, each when it is first searched, and libraries that exist only as bytes.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use goblin::elf::dynamic::{DT_NULL, DT_SONAME, DT_STRTAB, DT_SYMTAB};
use goblin::elf::header::{EM_X86_64, ET_DYN};
use goblin::elf::program_header::{PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD};
use simrun_sys::loaded::Handle;
use simrun_sys::{PAGE, lock, memory_file};

use crate::executor::libraries::{File, Library, library_holds};
use crate::executor::openmp::{self, OpenMpUse};

pub struct Found {
    pub address: usize,
    pub openmp: OpenMpUse,
}

pub struct HostLibraries {
    in_program: bool,
    open: Mutex<HashMap<File, Handle>>,
}

impl HostLibraries {
    pub fn in_program() -> Self {
        Self { in_program: true, open: Mutex::default() }
    }

    pub fn in_device_process() -> Self {
        Self { in_program: false, open: Mutex::default() }
    }

    /// Searches a library, or says why it does not open.
    pub fn find(
        &self,
        library: &Library,
        name: &str,
        version: Option<&str>,
    ) -> Result<Option<Found>, String> {
        let Some(object) = self.open_all(library)? else { return Ok(None) };
        let Some(mut address) = object.find(name, version) else { return Ok(None) };
        // A search of one library goes on into those that it needs.
        if self.in_program && is_in_offloading_library(library, address) {
            return Ok(None);
        }
        if self.in_program {
            // The executable may have taken over a variable (`stdout`) or a function (`malloc`).
            address = Handle::GLOBAL.find(name, version).unwrap_or(address);
        }
        if STANDARD_STREAMS.contains(&name) {
            construct_streams(object);
        }
        let openmp = match openmp::attach(object, !self.in_program) {
            false => OpenMpUse::None,
            true => openmp::use_of(name),
        };
        Ok(Some(Found { address, openmp }))
    }

    fn open_all(&self, library: &Library) -> Result<Option<Handle>, String> {
        let mut open = lock(&self.open);
        let mut last = None;
        for file in &library.files {
            let object = match (open.get(file), file) {
                (Some(object), _) => *object,
                // SAFETY: the image was linked with this library.
                (None, File::Plain(path)) => unsafe { Handle::open(path, libc::RTLD_LOCAL) }?,
                (None, File::Offloading(_)) if self.in_program => continue,
                (None, File::Offloading(name)) => open_stand_in(name)?,
            };
            open.entry(file.clone()).or_insert(object);
            last = Some(object);
        }
        Ok(last)
    }
}

fn is_in_offloading_library(library: &Library, address: usize) -> bool {
    library.files.iter().any(|file| match file {
        File::Offloading(name) => library_holds(name, address),
        File::Plain(_) => false,
    })
}

const STANDARD_STREAMS: [&str; 8] = [
    "_ZSt3cin",
    "_ZSt4cout",
    "_ZSt4cerr",
    "_ZSt4clog",
    "_ZSt4wcin",
    "_ZSt5wcout",
    "_ZSt5wcerr",
    "_ZSt5wclog",
];

/// Before GCC 13, `std::cout` is constructed by an `std::ios_base::Init` in each file that includes
/// `<iostream>`, and clang leaves that object out of device code. The streams outlast the object.
fn construct_streams(libstdcxx: Handle) {
    for name in [c"_ZNSt8ios_base4InitC1Ev", c"_ZNSt8ios_base4InitD1Ev"] {
        // SAFETY: these are the constructor and the destructor of an empty class.
        if let Some(function) = unsafe { libstdcxx.bind::<extern "C" fn(&mut u8)>(name) } {
            function(&mut 0);
        }
    }
}

/// Loads an empty library called `name`, so that a plain library that lists an offloading one can be
/// opened without it.
fn open_stand_in(name: &str) -> Result<Handle, String> {
    const HEADERS: u64 = 64;
    const DYNAMIC: u64 = HEADERS + 3 * 56;
    const NAME: u64 = DYNAMIC + 4 * 16;
    let end = NAME + name.len() as u64 + 1;
    let segment = |kind: u32, start: u64, end: u64| {
        let kind_and_flags = u64::from(kind) | u64::from(PF_R | PF_W) << 32;
        [kind_and_flags, start, start, start, end - start, end - start, PAGE as u64]
    };
    let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let kind_and_version = u64::from(ET_DYN) | u64::from(EM_X86_64) << 16 | 1 << 32;
    let words = [
        &[identity, 0, kind_and_version, 0, HEADERS, 0, HEADERS << 32 | 56 << 48, 3][..],
        &segment(PT_LOAD, 0, end),
        &segment(PT_DYNAMIC, DYNAMIC, NAME),
        &segment(PT_GNU_STACK, 0, 0),
        &[DT_SONAME, 0, DT_STRTAB, NAME, DT_SYMTAB, NAME, DT_NULL, 0],
    ];
    let head = words.concat().into_iter().flat_map(u64::to_le_bytes);
    open_bytes(&head.chain(name.bytes()).chain([0]).collect::<Vec<_>>()).map(|(object, _)| object)
}

/// Has the dynamic loader map a library that is in no file and has no constructors.
pub fn open_bytes(inert: &[u8]) -> Result<(Handle, std::fs::File), String> {
    static OPENED: AtomicU64 = AtomicU64::new(1);
    let write = || {
        let mut file = std::fs::File::from(memory_file(c"simrun-image", inert.len())?);
        // A debugger opens the same path, and must not take `self` for itself.
        file.write_all(inert)?;
        Ok((file, simrun_sys::process::descriptor_folder()?))
    };
    let (file, folder) = write().map_err(|error: io::Error| error.to_string())?;
    // The loader knows objects by their path, and descriptors are reused. So each path spells a new
    // number in binary, with steps that lead nowhere.
    let number = format!("{:b}", OPENED.fetch_add(1, Ordering::Relaxed));
    let steps = number.replace('0', "/").replace('1', "./");
    let path = format!("{}/{steps}{}", folder.display(), file.as_raw_fd());
    // SAFETY: the bytes name no constructors.
    Ok((unsafe { Handle::open(path.as_ref(), libc::RTLD_LOCAL) }?, file))
}
