//! Moves the bytes of a copy.

use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

use simrun_sys::PAGE;

/// Both ends of a copy this large outgrow the cache. glibc goes by the cache of the whole processor,
/// of which a virtual machine has a small share, and so reads each line before overwriting it.
/// Without streaming, the benchmark's `map_64mib` takes 37% longer (22.2 ms against 16.2 ms).
const STREAMED: usize = 32 << 20;
const LINE: usize = 64;
/// glibc copies more than this with `rep movsb`. On AMD's Zen 3 that is 17 times slower if, within
/// their pages, the target lies less than `NEAR` bytes above the source. A copy back into a large
/// block of `malloc` mostly does. Without copying in pieces, the benchmark's `map_256kib` takes
/// 6 times as long (177 µs against 29 µs).
const PIECE: usize = 2048;
const NEAR: usize = 32;

/// As `memmove`.
///
/// # Safety
/// Both ends must be valid for `len` bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len <= PIECE { to.copy_from(from, len) } else { copy_long(from, to, len) } }
}

/// # Safety
/// As for `copy`.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    let is_apart = from.addr().abs_diff(to.addr()) >= len;
    // SAFETY: the caller's promise.
    unsafe {
        if is_apart && len >= STREAMED {
            stream(from, to, len);
        } else if is_apart && (1..NEAR).contains(&(to.addr().wrapping_sub(from.addr()) % PAGE)) {
            for offset in (0..len).step_by(PIECE) {
                to.add(offset).copy_from_nonoverlapping(from.add(offset), PIECE.min(len - offset));
            }
        } else {
            to.copy_from(from, len);
        }
    }
}

/// Copies past the cache.
///
/// # Safety
/// As for `copy`. The ends must not overlap, nor be shorter than a line.
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = to.addr().wrapping_neg() % LINE;
    let tail = len - (len - head) % LINE;
    // SAFETY: the caller's promise. The streamed stores are aligned, and fenced before the return.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for offset in (head..tail).step_by(LINE) {
            let (from, to) = (from.add(offset).cast::<__m128i>(), to.add(offset).cast::<__m128i>());
            for part in 0..LINE / size_of::<__m128i>() {
                _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part)));
            }
        }
        _mm_sfence();
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_copy_moves_exactly_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..LINE).flat_map(|offset| (LINE..200).map(move |len| (offset, len)))
        {
            let mut target = [0; 300];
            // SAFETY: both arrays are long enough.
            unsafe { stream(source[3..].as_ptr(), target[offset..].as_mut_ptr(), len) };
            let expected = [&vec![0; offset], &source[3..][..len], &vec![0; 300 - offset - len]];
            assert_eq!(target[..], expected.concat());
        }
    }

    #[test]
    fn every_way_to_copy_agrees_with_memmove() {
        for len in [PIECE, PIECE + 1, 3 * PAGE + 5, STREAMED] {
            let apart = len.next_multiple_of(PAGE);
            for distance in [16, apart, apart + 16] {
                let mut bytes =
                    (1..=251).collect::<Vec<u8>>().repeat((2 * apart + 17).div_ceil(251));
                let (mut expected, start) = (bytes.clone(), bytes.as_mut_ptr());
                expected.copy_within(..len, distance);
                // SAFETY: both ends lie in the vector.
                unsafe { copy(start, start.add(distance), len) };
                assert!(bytes == expected, "{len} bytes, {distance} apart");
            }
        }
    }
}
