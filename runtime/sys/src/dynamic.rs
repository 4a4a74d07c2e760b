//! The dynamic section of a loaded object: its strings, and the symbols that it imports and exports.

use std::ffi::CStr;

use crate::loaded::Object;

/// The tag of the name of a library that an object needs.
pub const NEEDED: usize = 1;
/// The tag of an object's own name.
pub const SONAME: usize = 14;
const STRINGS: Table = Table { address: 5, bytes: 10 };
const RELOCATIONS: Table = Table { address: 7, bytes: 8 };
const CALL_RELOCATIONS: Table = Table { address: 23, bytes: 2 };
const SYMBOLS: usize = 6;
const GNU_HASH: usize = 0x6fff_fef5;

/// The tags of a table's address and of its size.
struct Table {
    address: usize,
    bytes: usize,
}

/// An `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    _addend: isize,
}

/// `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`, which fill a slot of the global offset table.
const FILLS_SLOT: [u32; 2] = [6, 7];

impl Object {
    /// The string table, which has the names of its symbols and of its libraries.
    pub fn dynamic_strings(&self) -> &'static [u8] {
        self.table(STRINGS)
    }

    /// The texts of its entries with a tag such as [`NEEDED`].
    pub fn dynamic_texts(&self, tag: usize) -> impl Iterator<Item = &'static CStr> + use<> {
        let strings = self.dynamic_strings();
        self.values(tag).filter_map(move |offset| text_at(strings, offset))
    }

    /// The name of each symbol that it reaches through its global offset table, and the address of that slot.
    pub fn imports(&self) -> impl Iterator<Item = (&'static CStr, usize)> + use<> {
        let (base, strings) = (self.base, self.dynamic_strings());
        let symbols = self.address_of(SYMBOLS).map(|it| it as *const libc::Elf64_Sym);
        let relocations =
            self.table::<Relocation>(CALL_RELOCATIONS).iter().chain(self.table(RELOCATIONS));
        relocations.filter(|it| FILLS_SLOT.contains(&it.kind)).filter_map(move |relocation| {
            // SAFETY: the table is loaded, and the loader trusts the index in the same way.
            let symbol = unsafe { &*symbols?.add(relocation.symbol as usize) };
            Some((text_at(strings, symbol.st_name as usize)?, base.wrapping_add(relocation.offset)))
        })
    }

    /// The address of a variable or a plain function that it exports. Unlike `dlsym`, this does not wait
    /// for a `dlopen` whose constructors may be waiting for the caller.
    pub fn export(&self, name: &CStr) -> Option<usize> {
        let symbols = self.address_of(SYMBOLS)? as *const libc::Elf64_Sym;
        let header = self.address_of(GNU_HASH)? as *const [u32; 4];
        let step = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add((*byte).into());
        let hash = name.to_bytes().iter().fold(5381, step);
        // SAFETY: the tables are loaded, and the loader trusts their indices in the same way.
        unsafe {
            // A Bloom filter lies between the header and the buckets, and the chains follow those.
            let [bucket_count, first_hashed, filter_words, _] = header.read();
            let buckets = header.add(1).cast::<u64>().add(filter_words as usize).cast::<u32>();
            let mut index = buckets.add(hash.checked_rem(bucket_count)? as usize).read();
            loop {
                let link = buckets.add((bucket_count + index.checked_sub(first_hashed)?) as usize);
                let symbol = &*symbols.add(index as usize);
                if text_at(self.dynamic_strings(), symbol.st_name as usize) == Some(name) {
                    return Some(self.base + symbol.st_value as usize);
                }
                // The lowest bit marks the end of a chain.
                index = if link.read() & 1 == 0 { index + 1 } else { return None };
            }
        }
    }

    fn values(&self, wanted: usize) -> impl Iterator<Item = usize> + use<> {
        let entries =
            self.segments.iter().find(|it| it.p_type == libc::PT_DYNAMIC).map(|segment| {
                let start = self.base.wrapping_add(segment.p_vaddr as usize) as *const [usize; 2];
                // SAFETY: the section is loaded with its object, and holds pairs of a tag and a value.
                unsafe {
                    std::slice::from_raw_parts(
                        start,
                        segment.p_memsz as usize / size_of::<[usize; 2]>(),
                    )
                }
            });
        let entries = entries.unwrap_or_default().iter().take_while(|[tag, _]| *tag != 0);
        entries.filter_map(move |&[tag, value]| (tag == wanted).then_some(value))
    }

    fn address_of(&self, tag: usize) -> Option<usize> {
        // The loader has added the base already, unless the section is read-only.
        self.values(tag)
            .next()
            .map(|value| if value < self.base { self.base + value } else { value })
    }

    fn table<T>(&self, table: Table) -> &'static [T] {
        let place = self.address_of(table.address).zip(self.values(table.bytes).next());
        let is_loaded = |&(start, len): &(usize, usize)| {
            self.segment_at(start).is_some_and(|it| start + len <= it.end)
        };
        // SAFETY: the bytes lie in a loaded segment, and nothing changes them.
        place.filter(is_loaded).map_or(&[], |(start, len)| unsafe {
            std::slice::from_raw_parts(start as _, len / size_of::<T>())
        })
    }
}

fn text_at(strings: &'static [u8], offset: usize) -> Option<&'static CStr> {
    CStr::from_bytes_until_nul(strings.get(offset..)?).ok()
}

#[cfg(test)]
mod tests {
    use crate::loaded;

    #[test]
    fn exports_are_where_the_loader_finds_them() {
        let libc = loaded::find_map(|it| it.is_named(&["libc.so"]).then_some(it)).unwrap();
        for name in [c"getpid", c"qsort", c"getenv", c"no_such_function"] {
            assert_eq!(
                libc.export(name),
                loaded::symbol(name).map(|it| it.addr().get()),
                "{name:?}"
            );
        }
    }
}
