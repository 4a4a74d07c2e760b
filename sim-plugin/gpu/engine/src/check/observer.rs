//! Lets another checker follow a kernel's accesses to global memory.

use std::ops::Range;

use super::Observed;
use super::undefined::is_poison;
use crate::block::Context;
use crate::fault::{AccessKind, SourceFrame};
use crate::lanes::{Mask, lanes_of, lanes_where};

/// Follows one launch of a checked program. All the cores that run the launch call it.
pub trait Observer: Send + Sync {
    /// Gives a number to the instruction with these source lines. Its program keeps that number, and
    /// passes it to the observers of later launches too.
    fn number_instruction(&self, stack: &[SourceFrame]) -> usize;

    /// Takes an access that has just been made without a fault.
    fn access(&self, access: GlobalAccess);
}

/// What some neighbouring lanes of a warp have done to consecutive bytes of global memory.
pub struct GlobalAccess {
    /// The addresses of the bytes.
    pub bytes: Range<usize>,
    /// Whether they were read, written or both.
    pub kind: AccessKind,
    /// Whether that was atomic.
    pub is_atomic: bool,
    /// Whether one lane has loaded poison and uses it. Even where the engine takes such bytes for
    /// defined, the host may have copied them from undefined ones.
    pub uses_poison: bool,
    /// The number of the instruction.
    pub instruction: usize,
}

impl Context<'_> {
    /// Tells the observer of the accesses of some lanes, which use global memory.
    #[inline(always)]
    pub(super) fn observe(&self, observer: &dyn Observer, access: &Observed<'_>, lanes: Mask) {
        let Observed { site, size, addresses, values, is_whole_row } = *access;
        let send = |bytes: Range<u64>, uses_poison| {
            let instruction = *site.observers_number.get_or_init(|| {
                let stack = self.grid.program().source_of(site.function, site.instruction);
                observer.number_instruction(&stack)
            });
            let (bytes, kind) = (bytes.start as usize..bytes.end as usize, site.kind);
            let is_atomic = site.is_atomic;
            observer.access(GlobalAccess { bytes, kind, is_atomic, uses_poison, instruction });
        };
        let may_use_poison = site.uses_value && site.kind != AccessKind::Write;
        let poisoned = if may_use_poison {
            lanes & lanes_where(|lane| is_poison(values.0[lane], size))
        } else {
            0
        };
        lanes_of(poisoned).for_each(|lane| send(addresses.0[lane]..addresses.0[lane] + size, true));
        // A lane joins the one before it if it has the same address, or the next.
        let lanes = lanes & !poisoned;
        let step =
            |lane: usize| addresses.0[lane].wrapping_sub(addresses.0[lane.saturating_sub(1)]);
        let follows = |lane: usize| (step(lane) == 0) | (step(lane) == size);
        let joining =
            lanes & lanes << 1 & if is_whole_row { Mask::MAX } else { lanes_where(follows) };
        for (first, last) in lanes_of(lanes & !joining).zip(lanes_of(lanes & !(joining >> 1))) {
            send(addresses.0[first]..addresses.0[last] + size, false);
        }
    }
}
