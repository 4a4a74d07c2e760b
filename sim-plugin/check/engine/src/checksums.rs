//! A checksum of each word of a mapping's host bytes, which takes half the memory of a copy.
//!
//! If a stale word's checksum has changed, uninstrumented code such as MPI has written it, and it is stale
//! no more.

use std::cell::UnsafeCell;
use std::ops::Range;

use crate::shadow::WORD;
use crate::state::{DEVICE_NEWER, HOST_WROTE};

const NOT_TAKEN: u16 = 0;

/// They are not atomics, since loops over those are not compiled to vector instructions.
pub struct Checksums {
    words: UnsafeCell<Box<[u16]>>,
    len: usize,
}

// SAFETY: threads share the checksums as they share the bytes that those describe.
unsafe impl Sync for Checksums {}

/// A word as a number. The last of a mapping may be shorter than the others.
#[inline(always)]
fn value_of(word: &[u8]) -> u32 {
    let whole = word.try_into().map(u32::from_le_bytes);
    whole.unwrap_or_else(|_| word.iter().fold(0, |all, byte| all << 8 | u32::from(*byte)))
}

#[inline(always)]
fn of(word: &[u8]) -> u16 {
    ((value_of(word).wrapping_add(1).wrapping_mul(0x9e37_79b1) >> 16) as u16).max(1)
}

impl Checksums {
    pub fn new(len: usize) -> Self {
        Self { words: UnsafeCell::new(vec![NOT_TAKEN; len.div_ceil(WORD)].into()), len }
    }

    /// The checksums from the first word that starts at or after an offset.
    #[expect(clippy::mut_from_ref, reason = "see the implementation of `Sync`")]
    fn from(&self, offset: usize) -> &mut [u16] {
        // SAFETY: see the implementation of `Sync`.
        unsafe { &mut (&mut *self.words.get())[offset.div_ceil(WORD)..] }
    }

    /// Takes the checksums of the bytes at an offset that starts a word.
    pub fn take(&self, offset: usize, bytes: &[u8]) {
        let (slots, (words, rest)) = (self.from(offset), bytes.as_chunks::<WORD>());
        slots.iter_mut().zip(words).for_each(|(slot, word)| *slot = of(word));
        if !rest.is_empty() {
            slots[words.len()] = of(rest);
        }
    }

    /// Drops the checksums of the words that a copy covers only in part. The rest of such a word may
    /// still be stale, and the copy's change must not be taken for an unseen write.
    pub fn forget_edges(&self, offsets: Range<usize>) {
        for edge in [offsets.start, offsets.end].into_iter().filter(|it| it % WORD != 0) {
            self.from(edge - edge % WORD)[0] = NOT_TAKEN;
        }
    }

    /// Whether a whole stale word of the bytes at an offset has changed, other than by a known write.
    pub fn differ(&self, offset: usize, bytes: &[u8], states: &[u8]) -> bool {
        // This has no branch, so that it is done for several words at once.
        let differs = |checksum: u16, word: &[u8], states: &[u8]| {
            let has = |flag: u8| value_of(states) & u32::from_ne_bytes([flag; WORD]) != 0;
            has(DEVICE_NEWER) & !has(HOST_WROTE) & (checksum != NOT_TAKEN) & (checksum != of(word))
        };
        let skipped = (offset.next_multiple_of(WORD) - offset).min(bytes.len());
        let [(words, rest), (states, last_states)] =
            [bytes, states].map(|it| it[skipped..].as_chunks::<WORD>());
        let slots = self.from(offset);
        let whole = slots.iter().zip(words).zip(states);
        whole.fold(false, |any, ((slot, word), states)| any | differs(*slot, word, states))
            || !rest.is_empty()
                && offset + bytes.len() == self.len
                && differs(slots[words.len()], rest, last_states)
    }
}
