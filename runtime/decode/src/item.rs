//! One list item, and what a user-defined mapper makes of it.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use simrun_core::{Directive, Error, ItemKind, MapFlags, MapItem, Result, Selection, VariableName};
use simrun_plugin_api::HostAddr;

use crate::bits::*;

/// The pieces that a mapper function pushes. The mapper's handle points to this.
pub type Components = Vec<RawItem>;

/// A mapper function: a handle, then the fields of [`RawItem`].
pub type Mapper =
    unsafe extern "C" fn(*mut Components, HostAddr, HostAddr, i64, u64, *const c_char);

/// One item as the compiler passes it.
#[derive(Clone, Copy)]
pub struct RawItem {
    /// The address that the program indexes from, or the address of a pointer that holds it.
    pub base: HostAddr,
    /// Its first byte.
    pub begin: HostAddr,
    /// Its size in bytes.
    pub size: i64,
    /// Its map-type bits.
    pub bits: u64,
    /// `;expression;file;line;column;;`, or null.
    pub name: *const c_char,
}

impl RawItem {
    /// Writes the item into `place`. It is completed there, since moving a value that has just been
    /// written field by field stalls the processor for longer than decoding takes.
    ///
    /// # Safety
    /// The item must be as the compiler makes it, valid for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn decode<'a>(
        self,
        directive: Directive,
        place: &mut MaybeUninit<MapItem<'a>>,
    ) -> Result<()> {
        let Self { base, begin, size, mut bits, name } = self;
        // SAFETY: the caller's promise.
        let name = VariableName(unsafe { crate::text(name) });
        // A member lives wherever its struct does.
        if bits & MEMBER_OF != 0 && bits & PTR_AND_OBJ == 0 {
            bits &= !CLOSE;
        }
        let (kind, flags) = (ItemKind::Literal, flags(bits));
        let item = place.write(MapItem { kind, flags, base, begin, len: 0, pointer: None, name });
        if bits & (LITERAL | PTR_AND_OBJ) == LITERAL {
            // clang gives a pointer that it passes by value no size, and any other value its own.
            item.flags.set(MapFlags::POINTER, size == 0);
            return Ok(());
        }

        let len = usize::try_from(size).ok().filter(|len| begin.0.checked_add(*len).is_some());
        item.len = len.ok_or_else(|| impossible_size(name, size))?;
        let is_entering = matches!(directive, Directive::Target | Directive::EnterData);
        // On the way out pointers play no part, and a base may by then hold a device address.
        if bits & (PTR_AND_OBJ | ATTACH) != 0 && (is_entering || bits & NON_CONTIG != 0) {
            item.pointer = Some(base);
            // SAFETY: such an item's base is the address of a pointer.
            item.base = unsafe { base.as_ptr::<HostAddr>().read_unaligned() };
        }
        if bits & LITERAL != 0 {
            // For a captured `this`, clang's begin is the capture itself, not what it points to.
            (item.kind, item.begin, item.len) = (ItemKind::Capture, item.base, 0);
        } else if bits & PRIVATE != 0 {
            item.kind = ItemKind::Private;
        } else if bits & ATTACH != 0 {
            item.kind = ItemKind::Attach;
        } else if bits & NON_CONTIG != 0 && directive != Directive::Update {
            return Err(strided_outside_update(name));
        } else if is_entering && item.base.is_null() && item.len > 0 && bits & (TO | FROM) != 0 {
            return Err(through_null(name, size));
        } else {
            item.kind = ItemKind::Storage;
        }
        Ok(())
    }

    /// Lets a mapper's components take the place of `item`, which is this one decoded.
    ///
    /// # Safety
    /// `mapper` must be this item's.
    #[inline(never)]
    pub(crate) unsafe fn apply(
        self,
        mapper: Mapper,
        item: &mut MapItem<'_>,
        components: &mut Components,
    ) -> Result<()> {
        // SAFETY: the caller's promise, which holds for any part of the item.
        let mut expand = |part: Self| unsafe { part.expand(mapper, components) };
        match item.kind {
            ItemKind::Storage if item.len > 0 => expand(self),
            ItemKind::Strided(Selection::Known(section)) if item.len > 0 => {
                let (size, bits) =
                    (section.width() as i64, self.bits & !(NON_CONTIG | PTR_AND_OBJ));
                for begin in section.runs() {
                    expand(Self { base: begin, begin, size, bits, ..self });
                }
            }
            // A mapper needs its elements before the core could choose among candidates.
            ItemKind::Strided(Selection::Unclear { candidates, error })
                if !candidates.is_empty() =>
            {
                return Err(error.clone());
            }
            _ => return Ok(()),
        }
        item.kind = ItemKind::Expanded;
        Ok(())
    }

    /// Runs a mapper. The compiler passes on only `to` and `from`, so the other modifiers of the
    /// clause are added here.
    ///
    /// # Safety
    /// `mapper` must be this item's.
    unsafe fn expand(self, mapper: Mapper, components: &mut Components) {
        const DROPPED: u64 = MEMBER_OF | TARGET_PARAM | RETURN_PARAM | IMPLICIT;
        const INHERITED: u64 = ALWAYS | DELETE | CLOSE | HOLD | IMPLICIT;
        let first = components.len();
        // SAFETY: the caller's promise; the mapper only hands the handle back to this library.
        unsafe { mapper(components, self.base, self.begin, self.size, self.bits, self.name) };
        for RawItem { bits, .. } in &mut components[first..] {
            *bits = match *bits & PTR_AND_OBJ {
                // A mapper's own `close` on a member cannot move that member out of its struct.
                0 => *bits & !(DROPPED | CLOSE) | self.bits & (INHERITED | PRESENT),
                _ => *bits & !DROPPED | self.bits & INHERITED,
            };
        }
    }
}

#[cold]
fn impossible_size(name: VariableName<'_>, size: i64) -> Error {
    Error::invalid(format!("{name} has an impossible size: {size} bytes"))
}

#[cold]
fn strided_outside_update(name: VariableName<'_>) -> Error {
    Error::invalid(format!("{name} is not contiguous, which only `target update` allows"))
}

#[cold]
fn through_null(name: VariableName<'_>, size: i64) -> Error {
    Error::invalid(format!("cannot map {size} bytes of {name} through a null pointer"))
}
