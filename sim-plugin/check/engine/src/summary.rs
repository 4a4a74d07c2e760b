//! Summaries, which say in one byte that a kernel's accesses to a line of memory need no check.
//!
//! Most data that kernels use is live and current, and stays so for many launches. Its states are as
//! large as the data, while its summaries stay in the processor's cache. Whoever changes states forgets
//! their summaries, and a kernel that has had to read the states makes them again.
//!
//! A device puts the test of a summary [into a kernel's code](machine_code), in place of the call of a hook.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::*};

use simrun_events::checker::InlineCheck;

use crate::shadow::state::{HOST_NEWER, LIVE, UNDEFINED, WRITTEN};
use crate::shadow::{GRANULE, IS_HEAP, SUMMARIES, TABLE_LEN};

/// The bytes that share a summary.
pub const LINE: usize = 512;
/// A summary also describes this many bytes of the next line, so that it holds for all of an access
/// which starts in its own, even one of the widest vectors.
pub const OVERLAP: usize = 64;

/// A summary, with the states that it describes.
pub struct Line<'a> {
    pub summary: &'a AtomicU8,
    pub states: &'a UnsafeCell<[u8; LINE + OVERLAP]>,
}

/// A load of any of the bytes is no mistake.
const MAY_READ: u8 = 1;
/// A store to any of them is no mistake, and changes no state.
const MAY_WRITE: u8 = 2;
/// It has not been forgotten, and the bits above hold the lowest of its launch's number.
const IS_MADE: u8 = 4;
const LAUNCH_SHIFT: u32 = 3;

/// The flag of the summaries under which an access needs no check.
#[inline(always)]
pub fn flag_for(is_write: bool) -> u8 {
    if is_write { MAY_WRITE } else { MAY_READ }
}

/// The lines whose summaries describe any of the bytes at some offsets in a granule.
#[inline]
pub fn lines_describing(offsets: Range<usize>) -> Range<usize> {
    offsets.start.saturating_sub(OVERLAP) / LINE..offsets.end.div_ceil(LINE)
}

/// Call this after the states have changed. It stores even to a summary that seems to be forgotten,
/// since [`Line::summarise`] may be just about to set that.
#[inline]
pub fn forget(summary: &AtomicU8) {
    summary.store(0, Release);
}

impl Line<'_> {
    /// Whether an access that starts here and needs this flag needs no check.
    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.summary.load(Relaxed) & flag != 0
    }

    /// Makes the summary anew, unless it has a flag or has been made during this launch.
    #[inline(always)]
    pub fn summarise(self, flag: u8, launch: usize, is_heap: bool) {
        let stamp = IS_MADE | (launch as u8) << LAUNCH_SHIFT;
        if self.summary.load(Relaxed) & !(MAY_READ | MAY_WRITE) != stamp && !self.has(flag) {
            self.make(stamp, is_heap);
        }
    }

    #[inline(never)]
    fn make(self, stamp: u8, is_heap: bool) {
        let flags = self.flags(is_heap);
        self.summary.swap(stamp | flags, AcqRel);
        // Another thread may have changed the states meanwhile. If it has forgotten the summary before
        // the swap, its change is visible now. Otherwise it has yet to do so.
        if flags != 0 && flags & !self.flags(is_heap) != 0 {
            forget(self.summary);
        }
    }

    fn flags(&self, is_heap: bool) -> u8 {
        // SAFETY: threads share the states as they share the bytes that those describe.
        let states = unsafe { &*self.states.get() };
        let (all, any) = states.iter().fold((u8::MAX, 0), |(all, any), it| (all & it, any | it));
        if all == WRITTEN && any == WRITTEN || any == 0 && !is_heap {
            MAY_READ | MAY_WRITE
        } else if all & LIVE != 0 && any & (UNDEFINED | HOST_NEWER) == 0 {
            MAY_READ
        } else {
            0
        }
    }
}

/// Where the machine code finds the shadow memory of one address space.
pub struct Places {
    pub table: usize,
    /// The address from which the table's offsets count.
    pub start: usize,
    /// The distance from there to a byte that is not zero while every access must be recorded.
    pub is_recording: i32,
}

/// The x86-64 code for one access, as [`InlineCheck`] describes it.
///
/// It does what `AddressSpace::state` and [`Line::has`] do. An address that is too large for
/// the table may pass as another, but the access itself then faults.
pub fn machine_code(places: &Places, check: &InlineCheck, fallback: usize) -> Vec<u8> {
    let word = |value: usize| (value as u32).to_le_bytes();
    let find_granule: [&[u8]; _] = [
        &[0x48, 0x89, 0xf8],                        // mov rax, rdi
        &[0x48, 0xc1, 0xe8, GRANULE.ilog2() as u8], // shr rax, …
        &[0x25],                                    // and eax, …
        &word(TABLE_LEN - 1),
        &[0x48, 0xb9], // mov rcx, …
        &places.table.to_le_bytes(),
        &[0x48, 0x8b, 0x04, 0xc1], // mov rax, [rcx + rax * 8]
        &[0x48, 0x85, 0xc0],       // test rax, rax
        &[0x0f, 0x84],             // jz back
    ];
    let test_summary: [&[u8]; _] = [
        &[0x48, 0x83, 0xe0, !IS_HEAP as u8], // and rax, …
        &[0x89, 0xfa],                       // mov edx, edi
        &[0x81, 0xe2],                       // and edx, …
        &word(GRANULE - 1),
        &[0xc1, 0xea, LINE.ilog2() as u8], // shr edx, …
        &[0x48, 0xb9],                     // mov rcx, …
        &places.start.to_le_bytes(),
        &[0x48, 0x01, 0xca], // add rdx, rcx
        &[0x80, 0xb9],       // cmp byte [rcx + …], 0
        &places.is_recording.to_le_bytes(),
        &[0],
        &[0x75, 14],         // jne to the fallback
        &[0xf6, 0x84, 0x10], // test byte [rax + rdx + …], …
        &word(SUMMARIES),
        &[flag_for(check.is_write)],
        &[0x0f, 0x85], // jnz back
    ];
    let passing =
        [find_granule.concat(), test_summary.concat()].concat().len() + 2 * size_of::<i32>();
    let (test_len, pass_len): (&[u8], &[u8]) = match check.len {
        // cmp rsi, …; ja to the fallback; and there: mov rdx, rsi
        0 => (&[0x48, 0x83, 0xfe, OVERLAP as u8, 0x77, passing as u8], &[0x48, 0x89, 0xf2]),
        // mov edx, …
        len => (&[], &[0xba, len as u8, 0, 0, 0]),
    };
    let find_caller: [&[u8]; _] = [pass_len, &[0x48, 0x8d, 0x35]]; // lea rsi, [back]
    let fall_back: [&[u8]; _] = [
        &[0xb9], // mov ecx, …
        &word(check.is_write.into()),
        &[0x48, 0xb8], // mov rax, …
        &fallback.to_le_bytes(),
        &[0xff, 0xe0], // jmp rax
    ];
    let mut code = test_len.to_vec();
    // Each of these ends in the distance to the instruction after the call.
    for part in [&find_granule[..], &test_summary, &find_caller] {
        code.extend(part.concat());
        code.extend((check.back - (code.len() + size_of::<i32>()) as i32).to_le_bytes());
    }
    [code, fall_back.concat()].concat()
}
