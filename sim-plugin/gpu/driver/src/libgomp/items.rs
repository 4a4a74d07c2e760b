//! The items of a construct's map clauses, as GCC passes them to libgomp.
//!
//! There are three arrays: host addresses, sizes and kinds. The low byte of a kind is the map type, and
//! its high byte is the logarithm of the item's alignment.

use std::ops::Range;

/// The map type that only translates an address, and leaves it alone if nothing is mapped there.
pub const USE_IF_PRESENT: u16 = 0x10;

/// What an item can take up in the device's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Nothing,
    /// Its bytes, unless they are mapped already.
    Data,
    /// The same for one pointer. Its size is then an offset, not a length.
    Pointer,
    /// Its bytes in any case, which libgomp does not enter in its table of mappings.
    Firstprivate,
    /// One range for the members that follow it. Its size is their number.
    Struct,
    /// Nothing, as it only sets a pointer in what an earlier item maps.
    Attach,
}

impl Role {
    /// The role of a map type of GCC 12's.
    fn of(kind: u16) -> Option<Self> {
        const IMPLICIT: u8 = 0x60;
        let map_type = kind as u8;
        let is_implicit = map_type & 0x7c == IMPLICIT;
        Some(match if is_implicit { map_type & !IMPLICIT } else { map_type } {
            // `alloc`, `to`, `from` and `tofrom`: plain, with `always`, and forced. Then a descriptor.
            0x00..=0x03 | 0x11..=0x13 | 0x80..=0x83 | 0x05 => Self::Data,
            0x04 | 0x1e | 0x08 => Self::Pointer,
            0x0c => Self::Firstprivate,
            0x1c => Self::Struct,
            0x50 | 0x52 => Self::Attach,
            // Values, sections of no length, look-ups, and the map types of `exit data`.
            0x06 | 0x07 | 0x09..=0x0b | 0x0d..=0x10 | 0x17 | 0x1d | 0x1f | 0x51 | 0xd1 => {
                Self::Nothing
            }
            _ => return None,
        })
    }
}

/// Some host data that libgomp keeps in one piece on the device.
pub struct Piece {
    pub host: Range<usize>,
    /// The number of the item that it starts with.
    pub item: usize,
    pub is_firstprivate: bool,
}

/// A construct's items. The sizes and kinds are copies, since the program's may be shared by threads.
pub struct Items {
    /// The program's own array, in which libgomp answers `use_device_ptr`. It is null for a routine.
    addresses: *mut usize,
    /// What that array held at the start of the call.
    hosts: Vec<usize>,
    sizes: Vec<usize>,
    kinds: Vec<u16>,
    firstprivate_copies: Vec<Vec<u8>>,
}

impl Items {
    /// Reads the items from their number and their three arrays, unless they have a later GCC's form.
    ///
    /// # Safety
    /// The arguments must be those of a construct, whose call outlasts the result.
    pub unsafe fn of_construct([count, addresses, sizes, kinds]: [usize; 4]) -> Option<Self> {
        /// # Safety
        /// The array must have that many elements.
        unsafe fn copy<T: Copy>(array: usize, count: usize) -> Vec<T> {
            // SAFETY: the caller's promise.
            (0..count).map(|index| unsafe { *(array as *const T).add(index) }).collect()
        }
        // SAFETY: the caller's promise.
        let (hosts, sizes, kinds) =
            unsafe { (copy(addresses, count), copy(sizes, count), copy::<u16>(kinds, count)) };
        let roles = kinds.iter().map(|kind| Role::of(*kind)).collect::<Option<Vec<_>>>()?;
        // From GCC 13 on, this pair is a deep copy, whose items point into the array of addresses.
        let is_known = !roles.windows(2).any(|pair| pair == [Role::Firstprivate, Role::Attach]);
        let (addresses, firstprivate_copies) = (addresses as *mut usize, Vec::new());
        is_known.then_some(Self { addresses, hosts, sizes, kinds, firstprivate_copies })
    }

    /// The one item of a routine such as `acc_copyin`.
    pub fn of_routine(host: usize, size: usize) -> Self {
        Self {
            addresses: std::ptr::null_mut(),
            hosts: vec![host],
            sizes: vec![size],
            kinds: vec![0],
            firstprivate_copies: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.kinds.len()
    }

    /// Whether libgomp takes the items' alignment from the call.
    pub fn can_be_aligned(&self) -> bool {
        !self.addresses.is_null()
    }

    fn role(&self, index: usize) -> Role {
        Role::of(self.kinds[index]).unwrap_or(Role::Nothing)
    }

    fn bytes(&self, index: usize) -> Range<usize> {
        let is_pointer = self.role(index) == Role::Pointer;
        let len = if is_pointer { size_of::<usize>() } else { self.sizes[index] };
        self.hosts[index]..self.hosts[index].saturating_add(len)
    }

    /// All that libgomp may put on the device, in the order in which it does so.
    pub fn pieces(&self) -> Vec<Piece> {
        let (mut pieces, mut index) = (Vec::<Piece>::new(), 0);
        while index < self.count() {
            let role = self.role(index);
            let last = if role == Role::Struct { index + self.sizes[index] } else { index };
            let first = if last > index { index + 1 } else { index };
            if self.hosts[index] != 0 && !matches!(role, Role::Nothing | Role::Attach) {
                let host = self.bytes(first).start..self.bytes(last).end;
                // A pointer inside an array's descriptor has no place of its own.
                let is_holder = |it: &Piece| it.host.contains(&host.start) && !it.is_firstprivate;
                if role != Role::Pointer || !pieces.iter().any(is_holder) {
                    let is_firstprivate = role == Role::Firstprivate;
                    pieces.push(Piece { host, item: first, is_firstprivate });
                }
            }
            index = last + 1;
        }
        pieces
    }

    /// The largest distance from the start of an item, or of its struct, to its end.
    pub fn largest_span(&self) -> usize {
        let span = |index: usize| match self.role(index) {
            _ if self.hosts[index] == 0 => 0,
            Role::Nothing | Role::Attach => 0,
            Role::Struct => {
                self.bytes(index + self.sizes[index]).end.saturating_sub(self.hosts[index])
            }
            _ => self.bytes(index).len(),
        };
        (0..self.count()).map(span).max().unwrap_or(0)
    }

    /// Raises every item's alignment to a power of two. Returns the arrays of sizes and of kinds.
    pub fn align(&mut self, alignment: usize) -> [usize; 2] {
        for kind in &mut self.kinds {
            *kind = *kind & 0xff | (alignment.ilog2() as u16) << 8;
        }
        [self.sizes.as_mut_ptr().expose_provenance(), self.kinds.as_mut_ptr().expose_provenance()]
    }

    /// The largest alignment that an item asks for.
    pub fn alignment(&self) -> usize {
        self.kinds.iter().map(|kind| 1 << (kind >> 8).min(32)).max().unwrap_or(1)
    }

    /// Fixes the values of the `firstprivate` items now, as a construct does before it waits.
    pub fn copy_firstprivate_data(&mut self) {
        for index in 0..self.count() {
            if self.role(index) == Role::Firstprivate && self.hosts[index] != 0 {
                // SAFETY: the item's bytes are readable, and the array is writable, during the call.
                unsafe {
                    let bytes = self.hosts[index] as *const u8;
                    let copy = std::slice::from_raw_parts(bytes, self.sizes[index]).to_vec();
                    *self.addresses.add(index) = copy.as_ptr().expose_provenance();
                    self.firstprivate_copies.push(copy);
                }
            }
        }
    }
}
