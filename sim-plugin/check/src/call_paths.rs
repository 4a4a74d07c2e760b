//! Finds the call path of a faulty access, without unwinding the stack in every round of a loop.
//!
//! A thread remembers where the return addresses lay when it last unwound, and knows that it is on the
//! same path if they all still lie there.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;

use simrun_check_engine::{CallPath, FindingKey};

/// The most frames that are compared. A finding shows no more.
const DEPTH: usize = 40;
/// The most paths that a thread remembers. Beyond that it starts over, which only costs time.
const CAPACITY: usize = 1 << 14;

/// The place on the stack and the value of each return address, the innermost first.
type ReturnAddresses = Vec<(usize, usize)>;

/// One thread's paths, by their mistake and the depth of the stack.
#[derive(Default)]
struct Known {
    paths: BTreeMap<(FindingKey, usize), Vec<ReturnAddresses>>,
    count: usize,
}

thread_local! {
    /// It has no destructor, since hooks run until a thread's very end.
    static KNOWN: Cell<Option<&'static mut Known>> = const { Cell::new(None) };
}

/// The calling thread's path, if the thread has not made this mistake on it before and `is_real` then
/// confirms the mistake.
#[inline(never)]
pub fn if_new(key: FindingKey, is_real: &mut dyn FnMut() -> bool) -> Option<CallPath> {
    let marker = 0u8;
    let depth = std::hint::black_box(&raw const marker).addr();
    let known = KNOWN.take().unwrap_or_else(|| Box::leak(Box::default()));
    let is_current = |path: &ReturnAddresses| {
        path.iter().all(|&(place, value)| {
            // SAFETY: the innermost place is in this frame's reach, since the depth is the same as it
            // was. Each further one is read only if all before it match, and so is again a return
            // address on this stack.
            unsafe { (place as *const usize).read_volatile() == value }
        })
    };
    let is_known = known.paths.get(&(key, depth)).is_some_and(|it| it.iter().any(is_current));
    let callers = (!is_known && is_real()).then(|| {
        let mut path = unwind();
        path.retain(|(place, _)| *place > depth);
        // The checker's own frames come before the hook's caller.
        let callers =
            path.iter().map(|it| it.1).skip_while(|it| it.abs_diff(key.caller) > 1).collect();
        if known.count == CAPACITY {
            *known = Known::default();
        }
        known.paths.entry((key, depth)).or_default().push(path);
        known.count += 1;
        callers
    });
    KNOWN.set(Some(known));
    callers
}

#[inline(never)]
fn unwind() -> ReturnAddresses {
    let mut path = ReturnAddresses::new();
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

    use simrun_events::findings::Kind;

    use super::*;

    #[inline(never)]
    fn hook(object: usize) -> bool {
        let caller = unwind()[2].1;
        black_box(if_new(FindingKey::new(caller, Kind::StaleRead, object), &mut || true).is_some())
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
