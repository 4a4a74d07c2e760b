//! The objects loaded in this process, read without the lock that `dlopen` holds.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use goblin::elf::dynamic::{DT_NEEDED, DT_NULL, DT_SONAME, DT_STRSZ, DT_STRTAB};
use libc::dl_phdr_info;

use super::{Object, REGISTER, is_offload_runtime};

/// The loaded library that the dynamic loader would take for `name`.
pub(super) fn find(name: &str) -> Option<Object> {
    first(|info| {
        // SAFETY: the loader gives each object a name.
        let path =
            Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes()));
        let (entries, strings) = dynamic_section(info)?;
        let texts = |tag| {
            let offsets = entries.iter().filter(move |entry| entry[0] == tag);
            offsets.filter_map(|entry| {
                CStr::from_bytes_until_nul(strings.get(entry[1] as usize..)?).ok()?.to_str().ok()
            })
        };
        let soname = texts(DT_SONAME).next();
        (soname == Some(name) || path.ends_with(name)).then(|| Object {
            span: span(info),
            path: path.into(),
            needed: texts(DT_NEEDED).map(Into::into).collect(),
            search_path: Vec::new(),
            registers_images: texts(DT_NEEDED).any(is_offload_runtime)
                && strings.split(|byte| *byte == 0).any(|text| text == REGISTER.as_bytes()),
        })
    })
}

/// The block and offset of one of this thread's thread-local variables.
pub fn thread_local_of(address: usize) -> Option<(usize, usize)> {
    first(|info| {
        let header = headers(info).iter().find(|header| header.p_type == libc::PT_TLS)?;
        let offset = address.checked_sub(info.dlpi_tls_data as usize)?;
        (offset < header.p_memsz as usize).then_some((info.dlpi_tls_modid, offset))
    })
}

/// The addresses of the loaded segment that holds an address.
pub fn segment_of(address: usize) -> Option<std::ops::Range<usize>> {
    first(|info| {
        let segments = headers(info).iter().filter(|header| header.p_type == libc::PT_LOAD);
        let addresses = |header: &libc::Elf64_Phdr| {
            let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        };
        segments.map(addresses).find(|segment| segment.contains(&address))
    })
}

fn span(info: &dl_phdr_info) -> std::ops::Range<usize> {
    let end = headers(info).iter().map(|header| header.p_vaddr + header.p_memsz).max();
    info.dlpi_addr as usize..(info.dlpi_addr + end.unwrap_or(0)) as usize
}

fn headers(info: &dl_phdr_info) -> &[libc::Elf64_Phdr] {
    // SAFETY: the loader describes an object that stays loaded during the visit.
    unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) }
}

/// An object's dynamic entries, as tag and value, and its string table.
fn dynamic_section(info: &dl_phdr_info) -> Option<(&[[u64; 2]], &[u8])> {
    let header = headers(info).iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
    let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const [u64; 2];
    // SAFETY: the loader has mapped the section, and reads it up to the same terminator.
    let entries = unsafe {
        let count = (0..).take_while(|index| (*start.add(*index))[0] != DT_NULL).count();
        std::slice::from_raw_parts(start, count)
    };
    let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
    let (table, len) = (value(DT_STRTAB)?, value(DT_STRSZ)?);
    // The loader has added the base already, unless the section is read-only.
    let table = if table < info.dlpi_addr { table + info.dlpi_addr } else { table };
    // SAFETY: the loader has mapped the table.
    Some((entries, unsafe { std::slice::from_raw_parts(table as *const u8, len as usize) }))
}

/// The first answer that `visit` gives for a loaded object.
fn first<T>(mut visit: impl FnMut(&dl_phdr_info) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;
    unsafe extern "C" fn step(info: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given.
        unsafe { (*visitor.cast::<Visitor<'_>>())(&*info).into() }
    }
    let mut answer = None;
    let mut visitor: Visitor<'_> = &mut |info| {
        answer = visit(info);
        answer.is_some()
    };
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visitor).cast()) };
    answer
}
