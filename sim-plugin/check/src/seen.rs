//! Tells a new mistake from one that a loop is making again.
//!
//! Two accesses are the same mistake only if their whole stacks are the same: an accessor that many
//! functions call has one instruction for all of their mistakes. Unwinding at every access of a loop
//! would take far too long. So a thread remembers where the return addresses lay when it last unwound,
//! and knows that it is on the same path if they all still lie there.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Mutex;

use simrun_events::findings::Kind;

use crate::lock;

/// The most frames that are compared. A finding shows no more.
const DEPTH: usize = 40;
/// The most paths that a thread remembers. Beyond that it starts over, which only costs time.
const MOST_PATHS: usize = 1 << 14;

/// An instruction's mistake on one object.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mistake {
    /// Where the instruction's hook returns to.
    pub caller: usize,
    pub kind: usize,
    /// Anything that tells apart the data that the instruction is used on.
    pub object: usize,
}

impl Mistake {
    pub fn new(caller: usize, kind: Kind, object: usize) -> Self {
        Self { caller, kind: kind as usize, object }
    }
}

/// The place on the stack and the value of each return address, the innermost first.
type Path = Vec<(usize, usize)>;

/// One thread's paths, by their mistake and the depth of the stack.
#[derive(Default)]
struct Paths {
    known: BTreeMap<(Mistake, usize), Vec<Path>>,
    count: usize,
}

thread_local! {
    /// It has no destructor, since hooks run until a thread's very end.
    static PATHS: Cell<Option<&'static mut Paths>> = const { Cell::new(None) };
}

/// The mistakes that any thread has reported, each with the set of its callers.
static REPORTED: Mutex<BTreeSet<(Mistake, BTreeSet<usize>)>> = Mutex::new(BTreeSet::new());

/// Whether no thread is in the middle of a change. Never waits.
pub fn is_at_rest() -> bool {
    REPORTED.try_lock().is_ok()
}

/// Whether the calling thread is making this mistake for the first time on its present path. `is_real`
/// is asked only if that is so, and may take long to find out that it is no mistake after all.
#[inline(never)]
pub fn is_new(mistake: Mistake, is_real: &mut dyn FnMut() -> bool) -> bool {
    let depth = (&raw const mistake).addr();
    let paths = PATHS.take().unwrap_or_else(|| Box::leak(Box::default()));
    let is_current = |path: &Path| {
        path.iter().all(|&(place, value)| {
            // SAFETY: the innermost place is in this frame's reach, since the depth is the same as it
            // was. Each further one is read only if all before it match, and so is again a return
            // address on this stack.
            unsafe { (place as *const usize).read_volatile() == value }
        })
    };
    let is_known =
        paths.known.get(&(mistake, depth)).is_some_and(|known| known.iter().any(is_current));
    let is_new = !is_known && is_real() && {
        let mut path = unwind();
        path.retain(|(place, _)| *place > depth);
        let callers = path
            .iter()
            .map(|(_, value)| *value)
            .skip_while(|it| it.abs_diff(mistake.caller) > 1)
            .collect();
        if paths.count == MOST_PATHS {
            *paths = Paths::default();
        }
        paths.known.entry((mistake, depth)).or_default().push(path);
        paths.count += 1;
        let mut reported = lock(&REPORTED);
        if reported.len() == MOST_PATHS {
            reported.clear();
        }
        reported.insert((mistake, callers))
    };
    PATHS.set(Some(paths));
    is_new
}

#[inline(never)]
fn unwind() -> Path {
    let mut path = Path::new();
    simrun_sys::stack::walk(|frame| {
        if !frame.was_interrupted {
            path.push((frame.stack_pointer - size_of::<usize>(), frame.resumes_at));
        }
        if path.len() < DEPTH { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    path
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[inline(never)]
    fn hook(object: usize) -> bool {
        let caller = unwind()[2].1;
        black_box(is_new(Mistake::new(caller, Kind::StaleRead, object), &mut || true))
    }

    #[inline(never)]
    fn accessor(object: usize) -> bool {
        black_box(hook(object))
    }

    #[test]
    fn a_loop_repeats_a_mistake_and_another_caller_or_object_makes_a_new_one() {
        let mut news = Vec::new();
        for object in black_box(vec![1, 1, 2, 1]) {
            news.push([accessor(object), accessor(object)]);
        }
        assert_eq!(news, [[true; 2], [false; 2], [true; 2], [false; 2]]);
    }
}
