//! Checks the accesses of kernels, in the process that runs them.
//!
//! That process knows nothing of variables or constructs. It leaves its violations and its recorded
//! accesses in the [`SharedMemory`], and the program collects them when the kernel has ended.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use simrun_events::checker::InlineCheck;
use simrun_events::findings::{Frame, Kind, Stack};
use simrun_sys::{PAGE, lock, unpoisoned};

use crate::inline::{self, Places};
use crate::platform::{Access, FindingKey, Platform, Reported};
use crate::runs::{Recorder, Run};
use crate::shadow::{
    AddressSpace, Nearby, Piece, ShadowMemory, SpaceId, Storage, WORD, authors_at,
};
use crate::state::{self, Bits, HOST_NEWER, LIVE, UNDEFINED, WRITTEN};
use crate::summary::{self, Line};

/// What kernels leave for the program. Zeros are an empty log.
#[repr(C)]
struct KernelLog {
    /// Whether kernels record their accesses.
    is_recording: AtomicBool,
    /// The number of kernels that have been launched.
    launches: AtomicUsize,
    /// The author that stands for the latest of them.
    author: AtomicU8,
    /// No slot beyond this many has ever been used.
    slots_used: AtomicUsize,
    recorders_used: AtomicUsize,
    /// The locks of the last recorders, which threads share once the others are taken.
    recorder_locks: [AtomicBool; 128],
    slots: [ViolationSlot; 1024],
    recorders: [UnsafeCell<Recorder>; 1024],
}

const LOG_BYTES: usize = size_of::<KernelLog>().next_multiple_of(PAGE);

// The stages of a slot. Whoever makes it busy owns its contents.
const FREE: usize = 0;
const BUSY: usize = 1;
const READY: usize = 2;

#[repr(C)]
struct ViolationSlot {
    stage: AtomicUsize,
    details: UnsafeCell<Details>,
    stack: UnsafeCell<Stack>,
}

/// Its fields are plain numbers, since another process wrote them.
#[derive(Clone, Copy)]
#[repr(C)]
struct Details {
    kind: usize,
    space: SpaceId,
    address: usize,
    len: usize,
    is_write: usize,
    caller: usize,
    /// The author of a stale byte, which later stores of the kernel may replace.
    author: usize,
    defined_nearby: Nearby,
}

/// A kernel's mistake, as the program receives it.
pub struct Violation {
    pub kind: Kind,
    /// The first byte that was wrong.
    pub address: usize,
    pub len: usize,
    pub is_write: bool,
    pub author: u8,
    pub defined_nearby: Nearby,
    pub stack: Vec<Frame>,
}

/// The log of the kernels, followed by the shadow memory. A clone refers to the same memory.
#[derive(Clone)]
pub struct SharedMemory(ShadowMemory);

impl SharedMemory {
    /// The bytes of storage that hold the log, and so many granules and tables of shadow memory.
    pub const fn bytes_for(granules: usize) -> usize {
        LOG_BYTES + ShadowMemory::bytes_for(granules)
    }

    /// Lays it out in a storage, which other processes may be using for the same purpose.
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self(ShadowMemory::new(storage, LOG_BYTES))
    }

    /// The states of one address space.
    pub(crate) fn space(&self, id: SpaceId) -> AddressSpace {
        self.0.space(id)
    }

    fn log(&self) -> &KernelLog {
        // SAFETY: `new` has made this shadow memory.
        unsafe { log_before(&self.0) }
    }
}

/// # Safety
/// The shadow memory must be that of a [`SharedMemory`].
#[inline(always)]
unsafe fn log_before(shadow: &ShadowMemory) -> &KernelLog {
    // SAFETY: these bytes of the storage are reserved for the log, and zeros are a log.
    unsafe { &*((shadow.start() - LOG_BYTES) as *const KernelLog) }
}

/// Checks the accesses of the kernels that run in one address space.
pub struct DeviceChecker<P> {
    space: AddressSpace,
    platform: P,
    reported: Reported,
    /// Held while a violation is written. Otherwise a thread that goes on to crash could end the
    /// process while another is still writing the same violation.
    writing: Mutex<()>,
}

impl<P: Platform> DeviceChecker<P> {
    /// A checker for the kernels that use the addresses of `space`.
    pub fn new(shared: &SharedMemory, space: SpaceId, platform: P) -> Self {
        Self {
            space: shared.space(space),
            platform,
            reported: Reported::new(),
            writing: Mutex::new(()),
        }
    }

    #[inline(always)]
    fn log(&self) -> &KernelLog {
        // SAFETY: `new` has taken the space from a shared memory.
        unsafe { log_before(&self.space.memory) }
    }

    /// The machine code that passes an access by its summary, and otherwise jumps to `fallback` with the
    /// address, the caller and the length. There is none if the storage has no room for an array of summaries.
    pub fn machine_code(&self, check: &InlineCheck, fallback: usize) -> Option<Vec<u8>> {
        let (table, summaries) = self.space.make_table().ok()?;
        let places = Places {
            summaries: summaries?,
            table,
            start: self.space.memory.start(),
            is_recording: self.log().is_recording.as_ptr().addr(),
        };
        Some(inline::machine_code(&places, check, fallback))
    }

    /// Checks an access whose length is `N`, at most 64. It handles a correct access with one load of its
    /// summary or its states, and leaves all else to the slow path.
    #[inline(always)]
    fn access_of<const N: usize>(&self, access: Access) {
        let Access { address, is_write, is_atomic, caller, .. } = access;
        let slow_path = || self.slow_path(address, caller, N, is_write, is_atomic);
        let Some(found) = self.space.state_if_table_is_known(address) else { return slow_path() };
        let Some((state, is_heap)) = found else { return };
        const { assert!(N <= summary::OVERLAP) };
        // SAFETY: that is the address's state.
        let line = unsafe { Line::at(state, address) };
        let (state, log) = (state.cast::<[u8; N]>(), self.log());
        let is_recorded = !is_atomic && log.is_recording.load(Relaxed);
        let record_if = |is_live: bool| {
            if is_live && is_recorded {
                self.record(address, caller, N, is_write);
            }
        };
        // Outside the heaps, bytes that are not live pass too, and those are not recorded.
        if line.passes(is_write) && (is_heap || !is_recorded) {
            return record_if(true);
        }
        // SAFETY: a granule's states are followed by a page of zeros.
        let states = unsafe { state.read() };
        let (mask, bits) = state::settled_for(is_write);
        let is_settled = all_are(&states, mask, bits);
        let is_live = is_settled || is_write && all_are(&states, LIVE, LIVE);
        if !is_live && (is_heap || !all_are(&states, u8::MAX, 0)) {
            return slow_path();
        }
        if is_live && !is_settled {
            // SAFETY: all these states are live, so they lie in the granule.
            unsafe {
                state.write([WRITTEN; N]);
                // Leaving out the last word of an unaligned access makes the length a constant.
                let authors = authors_at(state.cast(), address, N);
                authors.get_unchecked_mut(..N.div_ceil(WORD)).fill(log.author.load(Relaxed));
            }
        } else {
            line.summarise(is_write, log.launches.load(Relaxed), is_heap);
        }
        record_if(is_live);
    }

    /// It is `extern` so that it cannot unwind, which lets a hook jump to it and do without a stack frame.
    #[cold]
    #[inline(never)]
    extern "C" fn slow_path(
        &self,
        address: usize,
        caller: usize,
        len: usize,
        is_write: bool,
        is_atomic: bool,
    ) {
        self.access_in_full(Access { is_atomic, ..Access::new(address, len, is_write, caller) });
    }

    /// Checks an access of any length, by the fast path if it has one.
    #[inline(always)]
    pub fn access(&self, access: Access) {
        match access.len {
            1 => self.access_of::<1>(access),
            2 => self.access_of::<2>(access),
            4 => self.access_of::<4>(access),
            8 => self.access_of::<8>(access),
            16 => self.access_of::<16>(access),
            32 => self.access_of::<32>(access),
            64 => self.access_of::<64>(access),
            _ => self.access_in_full(access),
        }
    }

    #[inline(never)]
    fn access_in_full(&self, access: Access) {
        if self.inspect(access, true) && self.is_undefined_read(access) {
            let is_real = || self.is_still_poison(access);
            self.report_if(Kind::UninitializedRead, access, access.address, is_real);
        }
    }

    /// Checks an access by a device that checks bounds itself, and has memory of which the engine knows
    /// nothing. It also knows whether the access `uses_poison`, so its bytes are not looked at.
    #[inline(always)]
    pub fn access_in_bounds(&self, access: Access, uses_poison: bool) {
        // Lanes that are not neighbours come one by one. Without this, `sparse_product` of `bench/patterns.c`
        // takes half as long again on the virtual GPU.
        let passes = |(state, _): (*mut u8, _)| {
            // SAFETY: that is the address's state.
            unsafe { Line::at(state, access.address) }.passes(access.is_write)
        };
        if access.len > summary::OVERLAP
            || self.log().is_recording.load(Relaxed)
            || !self.space.state(access.address).is_some_and(passes)
        {
            self.inspect_in_bounds(access, uses_poison);
        }
    }

    #[inline(never)]
    fn inspect_in_bounds(&self, access: Access, uses_poison: bool) {
        if self.inspect(access, false) && uses_poison && self.is_undefined_read(access) {
            self.report_if(Kind::UninitializedRead, access, access.address, || true);
        }
    }

    /// A load is a mistake only if all its bytes are undefined. Some may be padding, as when the
    /// compiler moves a small struct as one integer.
    fn is_undefined_read(&self, access: Access) -> bool {
        let is_undefined =
            |piece: Piece<'_>| !piece.passes(false) && state::all(piece.states(), UNDEFINED);
        !access.is_write && access.len > 0 && self.space.pieces(access.bytes()).all(is_undefined)
    }

    /// Checks a `memcpy`. Undefined bytes are no mistake until they are used, so they stay undefined
    /// in the copy. They are reported only if the destination has no states to carry them on.
    pub fn copy(&self, to: usize, from: usize, len: usize, caller: usize) {
        let read = Access::new(from, len, false, caller);
        let undefined = match self.inspect(read, true) {
            true => undefined_offsets(&self.platform, &self.space, read.bytes(), from),
            false => vec![],
        };
        if self.inspect(Access::new(to, len, true, caller), true) {
            self.space.mark_undefined(to, &undefined);
        } else if undefined.first() == Some(&(0..len)) {
            self.report_if(Kind::UninitializedRead, read, from, || true);
        }
    }

    /// Reports an access that is stale, or out of bounds if it `checks_bounds`, and notes a write.
    /// Returns whether all its bytes are live.
    fn inspect(&self, access: Access, checks_bounds: bool) -> bool {
        let (mut live, log) = (0, self.log());
        for mut piece in self.space.pieces(access.bytes()) {
            let (address, states) = (piece.address, piece.states());
            if piece.is_heap && piece.passes(access.is_write) {
                live += states.len();
                continue;
            }
            // Outside the heaps, only `declare target` variables have states.
            if !piece.is_heap && states[0] & LIVE == 0 {
                continue;
            }
            // The tests of all states at once compile to vector instructions, and the searches do not.
            let bits = Bits::of(states);
            let first_dead = || states.iter().position(|state| state & LIVE == 0).unwrap_or(0);
            let inside = if bits.all & LIVE != 0 { states.len() } else { first_dead() };
            let is_cut_short = inside < states.len();
            if is_cut_short && checks_bounds {
                self.report_if(Kind::OutOfBounds, access, address + inside, || true);
            }
            let states = &states[..inside];
            live += inside;
            if access.is_write && inside > 0 && !bits.are_settled_for(true) {
                piece.note_kernel_write(inside, log.author.load(Relaxed));
            } else if !access.is_write
                && bits.any & HOST_NEWER != 0
                && let Some(stale) =
                    states.iter().position(|it| it & (HOST_NEWER | UNDEFINED) == HOST_NEWER)
            {
                self.report_if(Kind::StaleRead, access, address + stale, || true);
            } else {
                piece.summarise(access.is_write, log.launches.load(Relaxed));
            }
            if is_cut_short {
                break;
            }
        }
        let is_live = live == access.len;
        if is_live && live > 0 && !access.is_atomic && log.is_recording.load(Relaxed) {
            self.record(access.address, access.caller, access.len, access.is_write);
        }
        is_live
    }

    fn is_still_poison(&self, access: Access) -> bool {
        self.space.pieces(access.neighbourhood(0..usize::MAX)).all(|piece| {
            let bytes = self.platform.bytes(piece.address..piece.address + piece.states().len());
            state::is_still_poison(bytes, piece.states(), UNDEFINED)
        })
    }

    /// Logs a violation, unless this launch has had the same one or `is_real` finds it to be none.
    #[cold]
    fn report_if(&self, kind: Kind, access: Access, address: usize, is_real: impl Fn() -> bool) {
        let (log, Access { len, caller, .. }) = (self.log(), access);
        // Only the program knows which variable an address is in, and each launch may bring other
        // variables, so the launch stands for the object.
        let key = FindingKey::new(caller, kind, log.launches.load(Relaxed));
        let mut writing = None;
        let is_real = || is_real() && writing.replace(lock(&self.writing)).is_none();
        if !self.reported.is_new(&self.platform, key, is_real) {
            return;
        }
        let claim =
            |it: &ViolationSlot| it.stage.compare_exchange(FREE, BUSY, Acquire, Relaxed).is_ok();
        let Some(index) = log.slots.iter().position(claim) else { return };
        log.slots_used.fetch_max(index + 1, Relaxed);
        let (slot, space, is_write) = (&log.slots[index], self.space.id, access.is_write.into());
        // SAFETY: this thread has made the slot busy.
        let (details, stack) = unsafe { (&mut *slot.details.get(), &mut *slot.stack.get()) };
        let author =
            self.space.pieces(address..address + 1).next().map_or(0, |it| it.authors[0]).into();
        let mut defined_nearby = Nearby::default();
        for piece in self.space.pieces(Nearby::around(access.address)) {
            defined_nearby.add(
                piece.address.wrapping_sub(access.address),
                piece.states(),
                UNDEFINED,
            );
        }
        *details = Details {
            kind: kind as usize,
            space,
            address,
            len,
            is_write,
            caller,
            author,
            defined_nearby,
        };
        stack.clear();
        self.platform.unwind(stack);
        slot.stage.store(READY, Release);
        self.platform.kernel_erred();
    }

    /// Records an access for race detection.
    ///
    /// The first threads to come here each get a recorder of their own, which needs no lock. Kernels may
    /// have many more threads than the log has recorders, so all later threads share the last few.
    #[inline(never)]
    extern "C" fn record(&self, address: usize, caller: usize, len: usize, is_write: bool) {
        let log = self.log();
        let number =
            self.platform.kernel_thread_number(|| log.recorders_used.fetch_add(1, Relaxed));
        let locks = &log.recorder_locks;
        let (own, shared) = log.recorders.split_at(log.recorders.len() - locks.len());
        let access = Access::new(address, len, is_write, caller);
        if let Some(recorder) = own.get(number) {
            // SAFETY: it is this thread's, and the program reads it only between recorded kernels.
            return unsafe { &mut *recorder.get() }.add(access);
        }
        // A thread never waits for a lock, since its holder may have no processor, or may have crashed.
        let mut index = (number - own.len()) % shared.len();
        while locks[index].swap(true, Acquire) {
            index = (index + 1) % shared.len();
            log.recorders_used.fetch_max(log.recorders.len(), Relaxed);
            std::thread::yield_now();
        }
        // SAFETY: this thread holds its lock, and the program reads it only between recorded kernels.
        unsafe { &mut *shared[index].get() }.add(access);
        locks[index].store(false, Release);
    }
}

/// Whether all the states have a value in the bits of a mask. It compares eight at a time.
#[inline(always)]
fn all_are<const N: usize>(states: &[u8; N], mask: u8, value: u8) -> bool {
    let [mask, value] = [mask, value].map(|byte| u64::from_le_bytes([byte; 8]));
    let (words, rest) = states.as_chunks::<8>();
    let mut last = value.to_le_bytes();
    last[..rest.len()].copy_from_slice(rest);
    let mut differences = u64::from_le_bytes(last) & mask ^ value;
    for word in words {
        differences |= u64::from_le_bytes(*word) & mask ^ value;
    }
    differences == 0
}

/// The offsets of the undefined bytes in a range of device memory, which can be read at `view`.
pub fn undefined_offsets(
    platform: &impl Platform,
    space: &AddressSpace,
    bytes: Range<usize>,
    view: usize,
) -> Vec<Range<usize>> {
    let mut offsets = Vec::new();
    for piece in space.pieces(bytes.clone()) {
        state::find_ranges(piece.states(), UNDEFINED, piece.address - bytes.start, &mut offsets);
    }
    offsets.retain(|it| platform.is_poison(view + it.start..view + it.end));
    offsets
}

/// The program's side of the kernels' log.
///
/// A kernel's thread does not know which kernel it works for. Kernels whose accesses are recorded
/// therefore run one at a time.
pub struct Kernels {
    recorded: Mutex<Recorded>,
    has_ended: Condvar,
    /// Held while violations are collected. A thread that looks at another device's violation would
    /// otherwise hide it from that device's thread.
    collecting: Mutex<()>,
}

struct Recorded {
    running: usize,
    ended: u64,
    /// Whether several have run at once, so that the recorders hold no single kernel's accesses.
    have_overlapped: bool,
}

impl Recorded {
    const NONE: Self = Self { running: 0, ended: 0, have_overlapped: false };
}

impl Kernels {
    pub const fn new() -> Self {
        Self {
            recorded: Mutex::new(Recorded::NONE),
            has_ended: Condvar::new(),
            collecting: Mutex::new(()),
        }
    }

    /// Forgets the kernels of a forked child's parent. It fails if another thread held a lock.
    pub fn reset_after_fork(&self) -> bool {
        self.recorded.try_lock().map(|mut it| *it = Recorded::NONE).is_ok()
            && self.collecting.try_lock().is_ok()
    }

    /// Notes that a kernel starts, whose writes are to have this author.
    pub fn note_launch(&self, shared: &SharedMemory, launches: usize, author: u8) {
        shared.log().launches.store(launches, Relaxed);
        shared.log().author.store(author, Relaxed);
    }

    /// Waits until no other recorded kernel runs, and starts to record. The running kernel may be
    /// waiting for this one, so after `timeout` both run, nothing is recorded, and this returns false.
    pub fn start_recording(&self, shared: &SharedMemory, timeout: Duration) -> bool {
        let mut kernels = lock(&self.recorded);
        while kernels.running > 0 && !kernels.have_overlapped {
            let ended = kernels.ended;
            let is_same = |it: &mut Recorded| it.ended == ended && !it.have_overlapped;
            let wait;
            (kernels, wait) =
                unpoisoned(self.has_ended.wait_timeout_while(kernels, timeout, is_same));
            kernels.have_overlapped |= wait.timed_out();
        }
        kernels.running += 1;
        shared.log().is_recording.store(!kernels.have_overlapped, Relaxed);
        !kernels.have_overlapped
    }

    /// Lets the next kernel start, and returns this one's accesses if they are known.
    pub fn stop_recording(&self, shared: &SharedMemory) -> Vec<Run> {
        let (mut kernels, mut runs, log) = (lock(&self.recorded), Vec::new(), shared.log());
        kernels.running -= 1;
        kernels.ended += 1;
        if kernels.running == 0 {
            log.is_recording.store(false, Relaxed);
            for recorder in log.recorders.iter().take(log.recorders_used.load(Relaxed)) {
                // SAFETY: no recorded kernel is running.
                unsafe { &mut *recorder.get() }.drain(&mut runs);
            }
        }
        runs.retain(|_| !kernels.have_overlapped);
        kernels.have_overlapped &= kernels.running > 0;
        self.has_ended.notify_all();
        runs
    }

    /// Removes and returns the violations in one address space.
    pub fn take_violations(&self, shared: &SharedMemory, space: SpaceId) -> Vec<Violation> {
        let take = |slot: &ViolationSlot| {
            slot.stage.compare_exchange(READY, BUSY, Acquire, Relaxed).ok()?;
            // SAFETY: this thread has made the slot busy.
            let (details, stack) = unsafe { (*slot.details.get(), &*slot.stack.get()) };
            let stack = (details.space == space).then(|| stack.frames());
            slot.stage.store(if stack.is_some() { FREE } else { READY }, Release);
            let (
                Details { kind, address, len, is_write, caller, author, defined_nearby, .. },
                mut stack,
            ) = (details, stack?);
            // A platform that cannot unwind still knows the instruction.
            if stack.is_empty() {
                stack.push(Frame::in_some_image(caller.wrapping_sub(1)));
            }
            let kind = Kind::NAMES.get(kind)?.parse().ok()?;
            Some(Violation {
                kind,
                address,
                len,
                is_write: is_write != 0,
                author: author as u8,
                defined_nearby,
                stack,
            })
        };
        let log = shared.log();
        let used = log.slots_used.load(Relaxed);
        let _collecting = (used > 0).then(|| lock(&self.collecting));
        log.slots.iter().take(used).filter_map(take).collect()
    }
}
