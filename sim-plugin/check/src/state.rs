//! What is known of one byte of device memory, and of its counterpart on the host.

use std::ops::Range;

use simrun_events::findings::POISON;
use simrun_sys::PAGE;

/// It lies in an allocation or a variable. No other bit is set without this one.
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

/// How far around an access to look for signs of a write that no hook saw.
const NEIGHBOURHOOD: usize = 256;

/// The addresses around an access that are as readable as it is, and lie within `bounds`.
pub fn around(bytes: Range<usize>, bounds: Range<usize>) -> Range<usize> {
    let start = bytes.start.saturating_sub(NEIGHBOURHOOD).max(bytes.start / PAGE * PAGE);
    let end = (bytes.end + NEIGHBOURHOOD).min(bytes.end.next_multiple_of(PAGE));
    start.max(bounds.start)..end.min(bounds.end)
}

/// Whether the bytes at `address` that have `flag` in their `states` still hold poison. If one does
/// not, code without hooks has written here, and may have written the poison's value as well.
///
/// # Safety
/// There must be as many readable bytes as states.
pub unsafe fn is_still_poison(address: usize, states: &[u8], flag: u8) -> bool {
    // SAFETY: the caller's promise.
    let byte = |offset| unsafe { ((address + offset) as *const u8).read_volatile() };
    states.iter().enumerate().all(|(offset, state)| state & flag == 0 || byte(offset) == POISON)
}

pub fn any(states: &[u8], flags: u8) -> bool {
    states.chunks(PAGE).any(|chunk| chunk.iter().fold(0, |all, state| all | state) & flags != 0)
}

pub fn all(states: &[u8], flag: u8) -> bool {
    states.iter().fold(flag, |common, state| common & state) != 0
}

/// Adds the runs of `states` that have `flag` to `runs`, as offsets from `first`.
pub fn find_runs(states: &[u8], flag: u8, first: usize, runs: &mut Vec<Range<usize>>) {
    if !any(states, flag) {
        return;
    }
    let mut start = first;
    for run in states.chunk_by(|a, b| (a ^ b) & flag == 0) {
        match runs.last_mut() {
            _ if run[0] & flag == 0 => {}
            Some(last) if last.end == start => last.end += run.len(),
            _ => runs.push(start..start + run.len()),
        }
        start += run.len();
    }
}
