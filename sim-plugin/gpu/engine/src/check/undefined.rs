//! Tells undefined bytes from data.
//!
//! All new memory is filled with poison, so a load is undefined if all its bytes are poison. But data
//! can have that value too. So the bytes in which something has stored it are listed, and since that
//! is seldom, it costs far less than a shadow of all bytes would.

use rustc_hash::FxHashMap;
use simrun_events::findings::POISON;
use simrun_sys::lock;

use super::Observed;
use crate::access::{LOCAL_WINDOW, SHARED_WINDOW, window_at};
use crate::block::Context;
use crate::fault::AccessKind;
use crate::lanes::{LANES, lanes_of, lanes_where};
use crate::warp::WarpState;

const POISON_WORD: u64 = u64::from_ne_bytes([POISON; 8]);
/// The bytes that one entry has bits for.
const LINE: u64 = 64;

/// The bytes that have been written with the value of poison, by their addresses.
#[derive(Default)]
pub(crate) struct Lookalikes(FxHashMap<u64, u64>);

impl Lookalikes {
    /// The bits of an aligned access.
    fn bits(address: u64, size: u64) -> u64 {
        ((1 << size) - 1) << (address % LINE)
    }

    pub(crate) fn add(&mut self, address: u64, size: u64) {
        *self.0.entry(address / LINE).or_default() |= Self::bits(address, size);
    }

    pub(crate) fn has_any(&self, address: u64, size: u64) -> bool {
        self.0.get(&(address / LINE)).is_some_and(|bits| bits & Self::bits(address, size) != 0)
    }
}

/// Whether any byte of a word is zero.
#[inline(always)]
fn has_zero_byte(word: u64) -> bool {
    const ONES: u64 = u64::MAX / 0xff;
    word.wrapping_sub(ONES) & !word & ONES << 7 != 0
}

/// Whether all the bytes of a value of some size are poison.
#[inline(always)]
pub(super) fn is_poison(value: u64, size: u64) -> bool {
    (value ^ POISON_WORD) << (64 - 8 * size) == 0
}

impl Context<'_> {
    /// Notes the lookalikes that a store has written, or finds a lane whose load is undefined.
    #[inline(always)]
    pub(super) fn check_definedness(
        &mut self,
        warp: &WarpState,
        access: &Observed<'_>,
    ) -> Option<usize> {
        let Observed { site, size, values, .. } = *access;
        let bytes = u64::MAX >> (64 - 8 * size);
        let suspects = match site.kind {
            AccessKind::Write => {
                lanes_where(|lane| has_zero_byte(values.0[lane] & bytes ^ POISON_WORD))
            }
            _ if site.uses_value => lanes_where(|lane| is_poison(values.0[lane], size)),
            _ => 0,
        };
        let mut suspects = lanes_of(suspects & warp.active);
        suspects.find(|lane| self.is_undefined(warp.index * LANES + lane, access, *lane))
    }

    #[inline(never)]
    fn is_undefined(&mut self, thread: usize, access: &Observed<'_>, lane: usize) -> bool {
        let (address, size) = (access.addresses.0[lane], access.size);
        let look = |lookalikes: &mut Lookalikes, address| {
            if access.site.kind == AccessKind::Write {
                lookalikes.add(address, size);
            }
            !lookalikes.has_any(address, size)
        };
        let Some(block) = self.checks.as_deref_mut() else { return false };
        match window_at(address) {
            SHARED_WINDOW => look(&mut block.lookalikes, address),
            LOCAL_WINDOW => look(&mut block.lookalikes, address + ((thread as u64) << 32)),
            _ => self.regions.lookalikes_at(address).is_some_and(|it| look(&mut lock(it), address)),
        }
    }

    /// Notes that an atomic operation has changed a word of global or shared memory. What it has made
    /// of poison is left alone, for the check of its read that follows.
    pub(crate) fn note_update(&mut self, address: u64, size: u64, [old, new]: [u64; 2]) {
        if has_zero_byte(new ^ POISON_WORD) && old != POISON_WORD >> (64 - 8 * size) {
            match (self.regions.lookalikes_at(address), self.checks.as_deref_mut()) {
                (Some(lookalikes), _) => lock(lookalikes).add(address, size),
                (None, Some(block)) if window_at(address) == SHARED_WINDOW => {
                    block.lookalikes.add(address, size)
                }
                (None, _) => {}
            }
        }
    }
}
