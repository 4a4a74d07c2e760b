//! An access, what the engine may ask about the process that made it, and the findings made so far.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use simrun_events::findings::{Kind, POISON, Stack};
use simrun_sys::{PAGE, lock};

/// A load or a store by the program or by a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Its first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
    /// Whether it is a store.
    pub is_write: bool,
    /// Whether it is atomic, in which case it races with nothing.
    pub is_atomic: bool,
    /// Whether a function that the program calls makes it, and not one of its own instructions.
    pub is_by_call: bool,
    /// The address that its hook returns to, which identifies the instruction.
    pub caller: usize,
}

impl Access {
    /// An access that is not atomic.
    #[inline(always)]
    pub fn new(address: usize, len: usize, is_write: bool, caller: usize) -> Self {
        Self { address, len, is_write, is_atomic: false, is_by_call: false, caller }
    }

    /// A read by a function such as `memcpy`.
    #[inline(always)]
    pub(crate) fn read_by_call(bytes: Range<usize>, caller: usize) -> Self {
        Self { is_by_call: true, ..Self::new(bytes.start, bytes.len(), false, caller) }
    }

    /// The addresses of its bytes.
    #[inline(always)]
    pub fn bytes(&self) -> Range<usize> {
        // Unlike a saturating sum, this leaves a constant length for the compiler to see. No memory
        // lies in the upper half of the addresses.
        let [start, len] = [self.address, self.len].map(|it| it.min(usize::MAX / 2));
        start..start + len
    }

    /// The bytes within `bounds` that are searched for signs of a write by uninstrumented code. They
    /// lie on the same pages as the access, so they are readable if it is.
    pub(crate) fn neighbourhood(&self, bounds: Range<usize>) -> Range<usize> {
        const REACH: usize = 256;
        let bytes = self.bytes();
        let start = bytes.start.saturating_sub(REACH).max(bytes.start / PAGE * PAGE);
        let end = (bytes.end + REACH).min(bytes.end.next_multiple_of(PAGE));
        start.max(bounds.start)..end.min(bounds.end)
    }
}

/// The slot for an instruction in a table whose length is a power of two. Two instructions may get
/// the same slot, so a table has to check what it finds there.
#[inline(always)]
pub(crate) fn slot_of(caller: usize, len: usize) -> usize {
    const GOLDEN_RATIO: usize = 0x9e37_79b9_7f4a_7c15;
    caller.wrapping_mul(GOLDEN_RATIO) >> (usize::BITS - len.ilog2())
}

/// The return addresses on a stack. It is a set, so that the depth of a recursion does not count.
pub type CallPath = BTreeSet<usize>;

/// The memory and the stacks of the process in which accesses happen.
pub trait Platform {
    /// The bytes at some addresses. The engine asks only for pages that the program is about to
    /// access, and for live device memory.
    fn bytes(&self, addresses: Range<usize>) -> &[u8];

    /// Copies host bytes that may not exist, since `map(alloc:)` promises nothing about them.
    fn try_read<'a>(&self, address: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]>;

    /// The calling thread's call path, if `is_real` says that the access is a mistake. Since both take
    /// long to find out, it may answer `None` at once for a key and a path that it has given before.
    fn call_path(&self, key: FindingKey, is_real: &mut dyn FnMut() -> bool) -> Option<CallPath>;

    /// Adds the calling thread's frames to a stack.
    fn unwind(&self, stack: &mut Stack);

    /// Learns that a kernel's thread has just made a mistake, which is reported when the kernel ends.
    fn kernel_erred(&self) {}

    /// The number of the calling thread among those that run kernels. Its first call takes `next()`.
    fn kernel_thread_number(&self, next: impl FnOnce() -> usize) -> usize;

    /// Whether all of these bytes still hold the value that fills new device memory.
    fn is_poison(&self, addresses: Range<usize>) -> bool {
        self.bytes(addresses).iter().fold(0, |changes, byte| changes | (byte ^ POISON)) == 0
    }
}

/// One instruction's mistake on one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FindingKey {
    /// The address that the instruction's hook returns to.
    pub caller: usize,
    kind: usize,
    object: usize,
}

impl FindingKey {
    /// `object` is any number that tells apart the data that the instruction is used on.
    pub fn new(caller: usize, kind: Kind, object: usize) -> Self {
        Self { caller, kind: kind as usize, object }
    }
}

/// Tells a new mistake from one that a loop is making again.
///
/// Two accesses are the same mistake only if their call paths are the same too, because an accessor
/// that many functions call has one instruction for all of their mistakes.
pub struct Reported(Mutex<BTreeSet<(FindingKey, CallPath)>>);

impl Reported {
    /// Beyond this many the set starts over, which only costs time: the runtime drops repeats too.
    const CAPACITY: usize = 1 << 14;

    pub const fn new() -> Self {
        Self(Mutex::new(BTreeSet::new()))
    }

    /// Whether `is_real` finds a mistake that no thread has made on this call path before.
    pub fn is_new(
        &self,
        platform: &impl Platform,
        key: FindingKey,
        mut is_real: impl FnMut() -> bool,
    ) -> bool {
        let Some(path) = platform.call_path(key, &mut is_real) else { return false };
        let mut reported = lock(&self.0);
        if reported.len() == Self::CAPACITY {
            reported.clear();
        }
        reported.insert((key, path))
    }

    /// Whether no thread is in the middle of a change. It never waits.
    pub fn is_at_rest(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_of_a_negative_length_starts_at_its_address() {
        let bytes = Access::new(4096, -8isize as usize, true, 1).bytes();
        assert!(bytes.start == 4096 && bytes.end > 1 << 47);
        assert_eq!(Access::new(usize::MAX - 3, 8, true, 1).bytes().len(), 8);
    }
}
