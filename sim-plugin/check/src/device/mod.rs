//! Judges a kernel's accesses, in the process that runs it.

mod incident;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub use incident::{Incident, Taken};
use simrun_events::findings::Kind;

use crate::Access;
use crate::board::{self, Board, Piece, Space};
use crate::state::{self, HOST_NEWER, LIVE, UNDEFINED, WRITTEN};

/// An access of `N` bytes. All that is usual is settled here, a word of states at a time.
#[inline(always)]
pub fn access_of<const N: usize>(address: usize, is_write: bool, caller: usize) {
    let Some(board) = board::get() else { return };
    let Some((state, is_heap)) = Space::local().state(board, address) else { return };
    let state = state.cast::<[u8; N]>();
    let word = |bytes: [u8; N]| {
        let mut word = [0; 16];
        word[..N].copy_from_slice(&bytes);
        u128::from_le_bytes(word)
    };
    // SAFETY: a granule's states are followed by a page of zeros.
    let states = word(unsafe { state.read() });
    let watched = if is_write { LIVE } else { LIVE | UNDEFINED | HOST_NEWER };
    if states & word([watched; N]) == word([LIVE; N]) {
        if is_write && states != word([WRITTEN; N]) {
            // SAFETY: as above.
            unsafe { state.write([WRITTEN; N]) };
        }
        if board.is_tracing.load(Relaxed) {
            record(board, address, N, is_write, caller);
        }
    } else if is_heap || states != 0 {
        unusual(address, N, is_write, caller);
    }
}

#[cold]
#[inline(never)]
fn unusual(address: usize, len: usize, is_write: bool, caller: usize) {
    access(Access::new(address, len, is_write, caller));
}

pub fn access(access: Access) {
    // Part of a load may be padding, as when the compiler moves a small struct as one integer.
    if inspect(access) && !access.is_write && is_marked_undefined(access) {
        Incident::raise_if(Kind::UninitializedRead, access, access.address, || {
            is_still_poison(access)
        });
    }
}

/// A `memcpy`. Undefined bytes are no mistake until they are used, so they stay so in the copy.
pub fn copy(to: usize, from: usize, len: usize, caller: usize) {
    let (read, write) = (Access::new(from, len, false, caller), Access::new(to, len, true, caller));
    let undefined =
        if inspect(read) { undefined_runs(Space::local(), read.bytes(), None) } else { vec![] };
    if inspect(write) {
        mark_undefined(Space::local(), to, &undefined);
    } else if undefined.first() == Some(&(0..len)) {
        Incident::raise_if(Kind::UninitializedRead, read, from, || true);
    }
}

/// The offsets of a range's undefined bytes. `view` is where they are, if not at their address.
pub fn undefined_runs(space: Space, bytes: Range<usize>, view: Option<usize>) -> Vec<Range<usize>> {
    let (mut runs, view) = (Vec::new(), view.unwrap_or(bytes.start));
    for Piece { address, states, .. } in space.pieces(bytes.clone()) {
        state::find_runs(states, UNDEFINED, address - bytes.start, &mut runs);
    }
    // SAFETY: live bytes are readable.
    runs.retain(|run| unsafe { crate::pair::is_poison(view + run.start..view + run.end) });
    runs
}

pub fn mark_undefined(space: Space, start: usize, runs: &[Range<usize>]) {
    for piece in runs.iter().flat_map(|run| space.pieces(start + run.start..start + run.end)) {
        piece.states.iter_mut().filter(|it| **it & LIVE != 0).for_each(|it| *it |= UNDEFINED);
    }
}

/// Reports an access that is out of bounds or stale, and notes a write. Says whether all is live.
fn inspect(access: Access) -> bool {
    let mut live = 0;
    for Piece { address, states, is_heap } in Space::local().pieces(access.bytes()) {
        // Outside the heaps, only `declare target` variables have states.
        if !is_heap && states[0] & LIVE == 0 {
            continue;
        }
        let inside = states.iter().position(|state| state & LIVE == 0).unwrap_or(states.len());
        if inside < states.len() {
            Incident::raise_if(Kind::OutOfBounds, access, address + inside, || true);
        }
        let is_cut_short = inside < states.len();
        let states = &mut states[..inside];
        live += inside;
        if access.is_write {
            states.fill(WRITTEN);
        } else if let Some(stale) =
            states.iter().position(|it| it & (HOST_NEWER | UNDEFINED) == HOST_NEWER)
        {
            Incident::raise_if(Kind::StaleRead, access, address + stale, || true);
        }
        if is_cut_short {
            break;
        }
    }
    let board = board::get().filter(|board| board.is_tracing.load(Relaxed));
    if let Some(board) = board.filter(|_| live == access.len && live > 0 && !access.is_atomic) {
        record(board, access.address, access.len, access.is_write, access.caller);
    }
    live == access.len
}

fn is_marked_undefined(access: Access) -> bool {
    Space::local().pieces(access.bytes()).all(|piece| state::all(piece.states, UNDEFINED))
}

fn is_still_poison(access: Access) -> bool {
    (Space::local().pieces(state::around(access.bytes(), 0..usize::MAX)))
        // SAFETY: they lie on the pages of the access.
        .all(|piece| unsafe { state::is_still_poison(piece.address, piece.states, UNDEFINED) })
}

/// Notes an access for the search for races.
///
/// The first threads to come here each get a recorder of their own, which needs no lock. Kernels may
/// have many more threads than the board has recorders, so all later threads share the last few.
#[inline(never)]
fn record(board: &Board, address: usize, len: usize, is_write: bool, caller: usize) {
    thread_local! {
        /// The thread's place in the order of arrival.
        static NUMBER: Cell<Option<usize>> = const { Cell::new(None) };
    }
    let number = NUMBER.get().unwrap_or_else(|| board.recorders_used.fetch_add(1, Relaxed));
    NUMBER.set(Some(number));
    let locks = &board.recorder_locks;
    let (own, shared) = board.recorders.split_at(board.recorders.len() - locks.len());
    let access = Access::new(address, len, is_write, caller);
    if let Some(recorder) = own.get(number) {
        // SAFETY: it is this thread's, and the program reads it only between traced kernels.
        return unsafe { &mut *recorder.get() }.add(access);
    }
    // A thread never waits for a lock, since its holder may have no processor, or may have crashed.
    let mut index = (number - own.len()) % shared.len();
    while locks[index].swap(true, Acquire) {
        index = (index + 1) % shared.len();
        board.recorders_used.fetch_max(board.recorders.len(), Relaxed);
        std::thread::yield_now();
    }
    // SAFETY: this thread holds its lock, and the program reads it only between traced kernels.
    unsafe { &mut *shared[index].get() }.add(access);
    locks[index].store(false, Release);
}
