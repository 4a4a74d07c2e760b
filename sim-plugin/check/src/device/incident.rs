//! A kernel's mistake, left on the board for the program to report when the kernel has ended.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use simrun_events::findings::{Frame, Kind, Stack};

use crate::board::{self, Space};
use crate::{Access, lock, seen};

// The stages of an incident's place on the board.
const FREE: usize = 0;
const BUSY: usize = 1;
const READY: usize = 2;

#[repr(C)]
pub struct Incident {
    stage: AtomicUsize,
    details: UnsafeCell<Details>,
    trace: UnsafeCell<Stack>,
}

/// Plain numbers, since another process wrote them.
#[derive(Clone, Copy)]
#[repr(C)]
struct Details {
    kind: usize,
    space: Space,
    address: usize,
    len: usize,
    is_write: usize,
}

/// What the program learns of an incident.
pub struct Taken {
    pub kind: Kind,
    /// The first byte that was wrong.
    pub address: usize,
    pub len: usize,
    pub is_write: bool,
    pub stack: Vec<Frame>,
}

impl Incident {
    /// Leaves an incident, unless this launch has had the same one or `is_real` finds it to be none.
    #[cold]
    pub fn raise_if(kind: Kind, access: Access, address: usize, mut is_real: impl FnMut() -> bool) {
        // A thread that goes on to crash would take along another that is still writing.
        static WRITING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let Some(board) = board::get() else { return };
        // Only the program knows which variable an address is in. Each launch may bring other ones.
        let mistake = seen::Mistake::new(access.caller, kind, board.launches.load(Relaxed));
        let mut writing = None;
        let mut is_real = || is_real() && writing.replace(lock(&WRITING)).is_none();
        if !seen::is_new(mistake, &mut is_real) {
            return;
        }
        let claim = |it: &Self| it.stage.compare_exchange(FREE, BUSY, Acquire, Relaxed).is_ok();
        let Some(index) = board.incidents.iter().position(claim) else { return };
        board.incidents_used.fetch_max(index + 1, Relaxed);
        let incident = &board.incidents[index];
        let (len, is_write) = (access.len, access.is_write.into());
        // SAFETY: the incident is this thread's until it is ready.
        unsafe {
            *incident.details.get() =
                Details { kind: kind as usize, space: Space::local(), address, len, is_write };
            (*incident.trace.get()).clear();
            (*incident.trace.get()).unwind(None);
        }
        incident.stage.store(READY, Release);
    }

    /// The incidents in a space that nobody has taken yet.
    pub fn take_all(space: Space) -> Vec<Taken> {
        let take = |incident: &Self| {
            incident.stage.compare_exchange(READY, BUSY, Acquire, Relaxed).ok()?;
            // SAFETY: the incident is this thread's while it is busy.
            let (details, trace) = unsafe { (*incident.details.get(), &*incident.trace.get()) };
            let stack = (details.space == space).then(|| trace.frames());
            incident.stage.store(if stack.is_some() { FREE } else { READY }, Release);
            let Details { kind, address, len, is_write, .. } = details;
            let kind = Kind::NAMES.get(kind)?.parse().ok()?;
            Some(Taken { kind, address, len, is_write: is_write != 0, stack: stack? })
        };
        let Some(board) = board::get().filter(|it| it.incidents_used.load(Relaxed) > 0) else {
            return vec![];
        };
        // A thread that looks at another device's incident must not hide it from that device's thread.
        static TAKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _taking = lock(&TAKING);
        board.incidents.iter().take(board.incidents_used.load(Relaxed)).filter_map(take).collect()
    }
}
