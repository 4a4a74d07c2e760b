//! A construct's list items, with its user-defined mappers expanded.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use simrun_core::{Directive, MapItem, Result};
use simrun_plugin_api::{DeviceAddr, HostAddr};
use smallvec::SmallVec;

use crate::update::{Selected, Update};
use crate::{Components, Mapper, RawItem};

/// A construct's decoded items.
pub type Items<'a> = SmallVec<[MapItem<'a>; 12]>;

/// Holds what the strided items of a construct refer to, each with the index of its item.
#[derive(Default)]
pub struct Selections(Vec<(usize, Selected)>);

/// The parallel arrays that describe a construct's items. The last two may be null.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MapArrays {
    /// The base address of each item. `use_device_ptr` gets its answers here.
    pub bases: *mut HostAddr,
    /// The first byte of each.
    pub begins: *const HostAddr,
    /// The size of each.
    pub sizes: *const i64,
    /// The map-type bits of each.
    pub types: *const u64,
    /// The name of each, or null without debug information.
    pub names: *const *const c_char,
    /// The user-defined mapper of each, or null if none has one.
    pub mappers: *const Option<Mapper>,
}

impl MapArrays {
    /// Decodes the items into the empty `items` at their own indices, and what mappers add after them.
    /// `compilers` gives the program's versions of clang, and is asked only if that matters.
    ///
    /// # Safety
    /// The arrays must hold `count` items as the compiler makes them, valid for `'a`.
    pub unsafe fn decode<'a>(
        &self,
        count: usize,
        directive: Directive,
        compilers: impl Fn() -> Vec<u32>,
        selections: &'a mut Selections,
        items: &mut Items<'a>,
    ) -> Result<()> {
        let mut components = Components::new();
        // SAFETY: the caller's promise, which covers what the items point to and their mappers. A
        // mapper's components are items like any other. Each closure fills its place.
        unsafe {
            append(items, count, |index, place| self.get(index).0.decode(directive, place))?;
            if directive == Directive::Update {
                let update = Update { arrays: self, items, compilers: &compilers };
                let selected = (0..count).filter_map(|index| Some((index, update.select(index)?)));
                selections.0.extend(selected);
                for (index, selected) in &selections.0 {
                    selected.apply_to(&mut items[*index]);
                }
            }
            if self.mappers.is_null() {
                return Ok(());
            }
            for (index, item) in items.iter_mut().enumerate() {
                if let (raw, Some(mapper)) = self.get(index) {
                    raw.apply(mapper, item, &mut components)?;
                }
            }
            append(items, components.len(), |index, place| {
                components[index].decode(directive, place)
            })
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
    pub(crate) unsafe fn get(&self, index: usize) -> (RawItem, Option<Mapper>) {
        // SAFETY: the caller's promise.
        unsafe {
            let name = if self.names.is_null() { std::ptr::null() } else { *self.names.add(index) };
            let mapper = if self.mappers.is_null() { None } else { *self.mappers.add(index) };
            let (base, begin) = (*self.bases.add(index), *self.begins.add(index));
            let (size, bits) = (*self.sizes.add(index), *self.types.add(index));
            (RawItem { base, begin, size, bits, name }, mapper)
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
