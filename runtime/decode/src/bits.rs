//! The bits of a map type.

use simrun_core::MapFlags;

pub(crate) const TO: u64 = 0x1;
pub(crate) const FROM: u64 = 0x2;
pub(crate) const ALWAYS: u64 = 0x4;
pub(crate) const DELETE: u64 = 0x8;
pub(crate) const PTR_AND_OBJ: u64 = 0x10;
pub(crate) const TARGET_PARAM: u64 = 0x20;
pub(crate) const RETURN_PARAM: u64 = 0x40;
pub(crate) const PRIVATE: u64 = 0x80;
pub(crate) const LITERAL: u64 = 0x100;
pub(crate) const IMPLICIT: u64 = 0x200;
pub(crate) const CLOSE: u64 = 0x400;
pub(crate) const PRESENT: u64 = 0x1000;
pub(crate) const HOLD: u64 = 0x2000;
pub(crate) const ATTACH: u64 = 0x4000;
pub(crate) const FB_NULLIFY: u64 = 0x8000;
pub(crate) const NON_CONTIG: u64 = 1 << 44;
pub(crate) const MEMBER_OF: u64 = 0xffff << 48;

const FLAGS: [(u64, MapFlags); 11] = [
    (TO, MapFlags::TO),
    (FROM, MapFlags::FROM),
    (ALWAYS, MapFlags::ALWAYS),
    (DELETE, MapFlags::DELETE),
    (TARGET_PARAM, MapFlags::ARGUMENT),
    (RETURN_PARAM, MapFlags::RETURN),
    (IMPLICIT, MapFlags::IMPLICIT),
    (CLOSE, MapFlags::CLOSE),
    (PRESENT, MapFlags::PRESENT),
    (HOLD, MapFlags::HOLD),
    (FB_NULLIFY, MapFlags::NULL_IF_ABSENT),
];

#[inline]
pub(crate) fn flags(bits: u64) -> MapFlags {
    let mut flags = MapFlags::empty();
    for (bit, flag) in &FLAGS {
        flags |= if bits & bit != 0 { *flag } else { MapFlags::empty() };
    }
    flags
}

/// The index of the item for the struct that holds this member.
#[inline]
pub(crate) fn parent(bits: u64) -> Option<usize> {
    ((bits >> MEMBER_OF.trailing_zeros()) as usize).checked_sub(1)
}
