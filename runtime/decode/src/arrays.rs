//! A construct's list items, with its user-defined mappers expanded.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use simrun_core::{Directive, Error, MapItem, Result, VariableName};
use simrun_plugin_api::{DeviceAddr, HostAddr};
use smallvec::SmallVec;

use crate::bits::{NON_CONTIG, PTR_AND_OBJ, parent};
use crate::{Components, Mapper, RawItem, dimensions};

/// A construct's decoded items.
pub type Items<'a> = SmallVec<[MapItem<'a>; 12]>;

/// The parallel arrays that describe a construct's items. The last two may be null.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each holds that field of `RawItem`")]
pub struct MapArrays {
    pub bases: *mut HostAddr,
    pub begins: *const HostAddr,
    pub sizes: *const i64,
    pub types: *const u64,
    pub names: *const *const c_char,
    pub mappers: *const Option<Mapper>,
}

impl MapArrays {
    /// Decodes the items into the empty `items` at their own indices, and what mappers add after them.
    ///
    /// # Safety
    /// The arrays must hold `count` items as the compiler makes them, valid for `'a`.
    pub unsafe fn decode<'a>(
        &self,
        count: usize,
        directive: Directive,
        doubt: impl Fn(Error),
        items: &mut Items<'a>,
    ) -> Result<()> {
        let mut components = Components::new();
        // SAFETY: the caller's promise, which covers what the items point to and their mappers. A
        // mapper's components are items like any other. Each closure fills its place.
        unsafe {
            append(items, count, |index, place| {
                let (raw, mapper) = self.get(index);
                let item = if raw.bits & NON_CONTIG == 0 {
                    raw.decode(directive, place)?
                } else {
                    self.decode_strided(index, count, directive, place)?
                };
                mapper.map_or(Ok(()), |mapper| {
                    self.get(index).0.apply(mapper, item, &doubt, &mut components)
                })
            })?;
            if components.is_empty() {
                return Ok(());
            }
            append(items, components.len(), |index, place| {
                components[index].decode(directive, place).map(drop)
            })
        }
    }

    /// # Safety
    /// As for `decode`.
    #[cold]
    unsafe fn decode_strided<'a, 'p>(
        &self,
        index: usize,
        count: usize,
        directive: Directive,
        place: &'p mut MaybeUninit<MapItem<'a>>,
    ) -> Result<&'p mut MapItem<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            let raw = self.get(index).0;
            let member_start = self.strided_member_start(raw, count)?;
            let item = raw.decode(directive, place)?;
            item.begin = member_start.unwrap_or(item.begin);
            Ok(item)
        }
    }

    /// Hands the program a device address that it asked for.
    ///
    /// # Safety
    /// `index` must be that of one of the construct's own items.
    pub unsafe fn give_back(&self, index: usize, address: DeviceAddr) {
        // SAFETY: the caller's promise.
        unsafe { self.bases.add(index).cast::<DeviceAddr>().write(address) }
    }

    /// # Safety
    /// `index` must be that of one of the construct's own items.
    #[inline]
    unsafe fn get(&self, index: usize) -> (RawItem, Option<Mapper>) {
        // SAFETY: the caller's promise.
        unsafe {
            let name = if self.names.is_null() { std::ptr::null() } else { *self.names.add(index) };
            let mapper = if self.mappers.is_null() { None } else { *self.mappers.add(index) };
            let (base, begin) = (*self.bases.add(index), *self.begins.add(index));
            let (size, bits) = (*self.sizes.add(index), *self.types.add(index));
            (RawItem { base, begin, size, bits, name }, mapper)
        }
    }

    /// The first byte of a strided section of a struct's member. Its records leave out the member's
    /// offset, but its struct's item starts there if it stands for no other member.
    ///
    /// # Safety
    /// As for `decode`.
    #[inline]
    unsafe fn strided_member_start(
        &self,
        member: RawItem,
        count: usize,
    ) -> Result<Option<HostAddr>> {
        let is_strided = member.bits & (NON_CONTIG | PTR_AND_OBJ) == NON_CONTIG;
        let Some(index) = parent(member.bits).filter(|index| is_strided && *index < count) else {
            return Ok(None);
        };
        // SAFETY: the caller's promise.
        unsafe {
            let members = (0..count).filter(|other| parent(*self.types.add(*other)) == Some(index));
            let start = self.get(index).0.begin;
            // clang 19 leaves the data's own address where that of the records belongs.
            if members.count() > 1 || member.begin == start {
                return Err(dimensions::lost(VariableName(crate::text(member.name))));
            }
            Ok(Some(start))
        }
    }
}

/// Adds `count` items, each written in place by `write`, or none if that fails.
///
/// # Safety
/// `write` must fill the place whenever it succeeds.
#[inline(always)]
unsafe fn append<'a>(
    items: &mut Items<'a>,
    count: usize,
    mut write: impl FnMut(usize, &mut MaybeUninit<MapItem<'a>>) -> Result<()>,
) -> Result<()> {
    items.reserve_exact(count);
    let len = items.len();
    // SAFETY: the room has just been reserved, and the caller's promise.
    unsafe {
        let room = std::slice::from_raw_parts_mut(items.as_mut_ptr().add(len).cast(), count);
        for (index, place) in room.iter_mut().enumerate() {
            write(index, place)?;
        }
        items.set_len(len + count);
    }
    Ok(())
}
