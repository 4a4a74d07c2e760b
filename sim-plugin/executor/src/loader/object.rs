//! Has the dynamic loader map bytes that are in no file.

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use goblin::elf::dynamic::{DT_NULL, DT_SONAME, DT_STRTAB, DT_SYMTAB};
use goblin::elf::header::{EM_X86_64, ET_DYN};
use goblin::elf::program_header::{PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD};
use rustix::mm::{self, MprotectFlags, MremapFlags};
use simrun_sim_channel::{PAGE, memory_file};

use super::SharedObject;
use crate::ParsedImage;

/// An image in memory, with nothing of it bound or run. Dropping it unmaps it.
pub struct MappedImage {
    object: SharedObject,
    pub base: usize,
    pub span: Range<usize>,
    /// The number of its block of thread-local storage.
    pub thread_local_block: usize,
    /// A debugger reads symbols as it needs them, by the path that the image was opened with.
    _file_for_debugger: Option<File>,
}

impl MappedImage {
    pub fn new(image: &ParsedImage<'_>) -> Result<Self, String> {
        let (object, file) = open_bytes(&image.inert_copy()?)?;
        let (mut link_map, mut thread_local_block) = (std::ptr::null::<usize>(), 0usize);
        // SAFETY: each request fills a value of its type, and a link map begins with the base.
        let base = unsafe {
            libc::dlinfo(object.0 as _, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            libc::dlinfo(
                object.0 as _,
                libc::RTLD_DI_TLS_MODID,
                (&raw mut thread_local_block).cast(),
            );
            *link_map
        };
        let ends = image.segments.iter().flat_map(|it| [it.memory.start, it.memory.end]);
        let [start, end] =
            [ends.clone().min(), ends.max()].map(|it| base.wrapping_add(it.unwrap_or(0)));
        let _file_for_debugger = simrun_sys::process::tracer().map(|_| file);
        Ok(Self { object, base, span: start..end, thread_local_block, _file_for_debugger })
    }

    /// Moves the writable segments onto shared memory.
    ///
    /// # Safety
    /// `shared` must be shared zeros, as many as the image's data pages, and used for nothing else.
    pub unsafe fn share_data(&self, image: &ParsedImage<'_>, shared: usize) -> io::Result<()> {
        let data_start = image.data_pages().start;
        for segment in image.segments.iter().filter(|segment| segment.writable) {
            let (pages, mut access) = (segment.pages(), MprotectFlags::READ | MprotectFlags::WRITE);
            access.set(MprotectFlags::EXEC, segment.executable);
            let from = (shared + (pages.start - data_start)) as *mut c_void;
            let to = self.base.wrapping_add(pages.start) as *mut c_void;
            let start = self.base.wrapping_add(segment.memory.start) as *const u8;
            // SAFETY: the segment is this value's, and no code of it has run. An old size of zero
            // asks for a second mapping of the same pages.
            unsafe {
                let contents = std::slice::from_raw_parts(start, segment.file.len()).to_vec();
                mm::mremap_fixed(from, 0, pages.len(), MremapFlags::MAYMOVE, to)?;
                mm::mprotect(to, pages.len(), access)?;
                start.cast_mut().copy_from_nonoverlapping(contents.as_ptr(), contents.len());
            }
        }
        Ok(())
    }
}

impl Drop for MappedImage {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        unsafe { libc::dlclose(self.object.0 as _) };
    }
}

/// Loads an empty library called `name`, so that a plain library that lists an offloading one can be
/// opened without it.
pub fn open_stand_in(name: &str) -> Result<SharedObject, String> {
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

fn open_bytes(inert: &[u8]) -> Result<(SharedObject, File), String> {
    static OPENED: AtomicU64 = AtomicU64::new(1);
    let write = || {
        let mut file = File::from(memory_file(c"simrun-image", inert.len())?);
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
    Ok((unsafe { SharedObject::open(path.as_ref()) }?, file))
}
