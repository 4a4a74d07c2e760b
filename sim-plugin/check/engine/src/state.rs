//! What is known of one byte of device memory, and of its counterpart on the host.

use std::ops::Range;

use simrun_events::findings::POISON;
use simrun_sys::PAGE;

/// The byte lies in an allocation or a variable. No other bit is set without this one.
pub const LIVE: u8 = 1;
/// Nothing has written the device's byte.
pub const UNDEFINED: u8 = 2;
/// The host has changed its byte since the last copy.
pub const HOST_NEWER: u8 = 4;
/// The device has written its byte since the last copy.
pub const DEVICE_NEWER: u8 = 8;
/// The host has written its byte. The next launch finds out whether that changed it.
pub const HOST_WROTE: u8 = 16;
/// The host's byte is a copy of an undefined one.
pub const HOST_UNDEFINED: u8 = 32;
/// The state after a write on the device.
pub const WRITTEN: u8 = LIVE | DEVICE_NEWER;
/// The flags that make a host byte wrong to read.
pub const INVALID_ON_HOST: u8 = DEVICE_NEWER | HOST_UNDEFINED;

/// A mask, and the bits in it of each state that a kernel's access finds right and leaves as it is.
#[inline(always)]
pub const fn settled_for(is_write: bool) -> (u8, u8) {
    if is_write { (u8::MAX, WRITTEN) } else { (LIVE | UNDEFINED | HOST_NEWER, LIVE) }
}

/// The bits that all of some states have, and those that any has. Finding both takes one pass.
#[derive(Clone, Copy)]
pub struct Bits {
    pub all: u8,
    pub any: u8,
}

impl Bits {
    #[inline(always)]
    pub fn of(states: &[u8]) -> Self {
        let (all, any) = states.iter().fold((u8::MAX, 0), |(all, any), it| (all & it, any | it));
        Self { all, any }
    }

    /// Whether a kernel's access finds all the states right, and leaves them as they are.
    #[inline]
    pub fn are_settled_for(self, is_write: bool) -> bool {
        let (mask, bits) = settled_for(is_write);
        self.all & mask == bits && self.any & mask == bits
    }
}

/// Whether any of the states has any of the flags.
#[inline(always)]
pub fn any(states: &[u8], flags: u8) -> bool {
    let has_any = |chunk: &[u8]| Bits::of(chunk).any & flags != 0;
    let (pages, rest) = states.as_chunks::<PAGE>();
    pages.iter().any(|page| has_any(page)) || has_any(rest)
}

/// Clears some flags of the states and sets others. A state of zero belongs to a mapping that another
/// thread has just removed, and stays zero.
#[inline(always)]
pub fn change(states: &mut [u8], clear: u8, set: u8) {
    states.iter_mut().for_each(|it| *it = if *it == 0 { 0 } else { *it & !clear | set });
}

/// Whether all of the states have a flag.
pub fn all(states: &[u8], flag: u8) -> bool {
    Bits::of(states).all & flag != 0
}

/// Whether the bytes whose states have `flag` still hold poison. If one does not, uninstrumented
/// code has written here, and it may have written the poison's value as well.
pub fn is_still_poison(bytes: &[u8], states: &[u8], flag: u8) -> bool {
    states.iter().zip(bytes).all(|(state, byte)| state & flag == 0 || *byte == POISON)
}

/// Adds the stretches of `states` that have `flag` to `ranges`, counting offsets from `first`.
pub fn find_ranges(states: &[u8], flag: u8, first: usize, ranges: &mut Vec<Range<usize>>) {
    if !any(states, flag) {
        return;
    }
    let mut start = first;
    for alike in states.chunk_by(|a, b| (a ^ b) & flag == 0) {
        match ranges.last_mut() {
            _ if alike[0] & flag == 0 => {}
            Some(last) if last.end == start => last.end += alike.len(),
            _ => ranges.push(start..start + alike.len()),
        }
        start += alike.len();
    }
}
