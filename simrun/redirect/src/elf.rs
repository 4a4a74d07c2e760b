//! The dynamic symbols of an object that the loader has mapped, and may not have relocated yet.

use core::ffi::{CStr, c_char};

use crate::{LinkMap, system};

const NEEDED: usize = 1;
const STRING_TABLE: usize = 5;
const SYMBOL_TABLE: usize = 6;
const STRING_BYTES: usize = 10;
const GNU_HASH: usize = 0x6fff_fef5;

/// An `Elf64_Sym`.
#[repr(C)]
struct Entry {
    name: u32,
    kind: [u8; 2],
    section: u16,
    value: usize,
    size: usize,
}

/// A symbol that an object defines.
pub struct Symbol<'a> {
    object: &'a LinkMap,
    entry: *mut Entry,
}

impl LinkMap {
    /// Looks a name up as the loader does, in the object's GNU hash table.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol<'_>> {
        let strings = self.table::<c_char>(STRING_TABLE)?;
        let entries = self.table::<Entry>(SYMBOL_TABLE)?;
        let header = self.table::<u32>(GNU_HASH)?;
        let step = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add(u32::from(*byte));
        let hash = name.to_bytes().iter().fold(5381, step);
        // SAFETY: the tables are mapped, and the loader trusts their contents in the same way.
        unsafe {
            let [bucket_count, first_hashed, filter_words, _] = header.cast::<[u32; 4]>().read();
            let buckets = header.add(4 + 2 * filter_words as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            loop {
                let link = *buckets.add((bucket_count + index.checked_sub(first_hashed)?) as usize);
                let entry = entries.add(index as usize);
                if (*entry).section != 0 && CStr::from_ptr(strings.add((*entry).name as _)) == name
                {
                    return Some(Symbol { object: self, entry });
                }
                // The lowest bit marks the last symbol of a bucket.
                index = (link & 1 == 0).then_some(index + 1)?;
            }
        }
    }

    /// Whether it is linked to a library whose name has this start, and names one of these symbols.
    pub fn imports_any(&self, library: &[u8], names: &[&[u8]]) -> bool {
        let Some(start) = self.table::<u8>(STRING_TABLE) else { return false };
        let len = self.values(STRING_BYTES).next().unwrap_or(0);
        // SAFETY: the table is mapped, and has this size.
        let strings = unsafe { core::slice::from_raw_parts(start, len) };
        self.values(NEEDED).any(|at| strings.get(at..).is_some_and(|it| it.starts_with(library)))
            && strings.split(|byte| *byte == 0).any(|name| names.contains(&name))
    }

    fn values(&self, wanted: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the dynamic section holds pairs of a tag and a value, up to a tag of zero.
        let pair = |index| unsafe { self.dynamic.as_ref().map(|_| *self.dynamic.add(index)) };
        let pairs = (0..).map_while(pair).take_while(|[tag, _]| *tag != 0);
        pairs.filter_map(move |[tag, value]| (tag == wanted).then_some(value))
    }

    fn table<T>(&self, tag: usize) -> Option<*mut T> {
        let value = self.values(tag).next()?;
        // The loader has added the base already, unless the section is read-only.
        Some(if value < self.address { self.address + value } else { value } as *mut T)
    }

    /// The protection of a library's first segment, if that holds an address.
    fn first_segment_protection(&self, address: usize) -> Option<usize> {
        const LOAD: u32 = 1;
        // SAFETY: a library's base is the address of its ELF header, which the program headers follow.
        let (flags, bytes) = unsafe {
            let headers = self.address + *((self.address + 0x20) as *const usize);
            let count = *((self.address + 0x38) as *const u16);
            let mut all = (0..count.into()).map(|index: usize| headers + 0x38 * index);
            let first = all.find(|header| *(*header as *const u32) == LOAD)?;
            (*((first + 4) as *const u32) as usize, *((first + 0x28) as *const usize))
        };
        // ELF has the bits for reading and for executing the other way round than `mprotect`.
        (address - self.address < bytes).then_some(flags >> 2 & 1 | flags & 2 | (flags & 1) << 2)
    }
}

impl Symbol<'_> {
    pub fn address(&self) -> usize {
        // SAFETY: the entry lasts as long as its object.
        self.object.address.wrapping_add(unsafe { (*self.entry).value })
    }

    /// Whether its address lies outside its object's code, which comes before the dynamic section.
    pub fn is_redirected(&self) -> bool {
        !(self.object.address..self.object.dynamic.addr()).contains(&self.address())
    }

    /// Makes every later reference to it lead to another address, unless its table cannot be written.
    ///
    /// # Safety
    /// The code there must be able to take the place of the symbol's.
    pub unsafe fn redirect(&self, address: usize) {
        const WRITABLE: usize = 2;
        // SAFETY: the entry lasts as long as its object.
        let value = unsafe { &raw mut (*self.entry).value };
        let Some(protection) = self.object.first_segment_protection(value.addr()) else { return };
        // SAFETY: the page loses no permission that it had, and nothing is bound to the object yet.
        unsafe {
            if system::protect_page(value.addr(), protection | WRITABLE) {
                value.write(address.wrapping_sub(self.object.address));
                system::protect_page(value.addr(), protection);
            }
        }
    }
}
