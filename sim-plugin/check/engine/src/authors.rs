//! What the authors in the shadow memory stand for, so that a stale read can name who changed the other
//! copy. An author is one byte, so after the first 255 of a table the rest have no name.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use simrun_events::findings::{Frame, SourcePlace};
use simrun_sys::lock;

use crate::platform::slot_of;

/// The author of the entry of a table that `is_it` picks, which `new` adds if there is none.
fn find_or_add<T>(table: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> u8 {
    let index = table.iter().position(is_it).unwrap_or(table.len());
    if index == table.len() && index < u8::MAX.into() {
        table.push(new());
    }
    u8::try_from(index + 1).unwrap_or(0)
}

fn entry<T>(table: &mut [T], author: u8) -> Option<&mut T> {
    table.get_mut(usize::from(author).checked_sub(1)?)
}

/// The target regions of the program, which are the authors of changes on devices.
pub struct KernelAuthors {
    sites: Mutex<Vec<SourcePlace>>,
    launches: AtomicUsize,
}

impl KernelAuthors {
    pub const fn new() -> Self {
        Self { sites: Mutex::new(Vec::new()), launches: AtomicUsize::new(0) }
    }

    /// Whether no thread is in the middle of a change. It never waits.
    pub fn is_at_rest(&self) -> bool {
        self.sites.try_lock().is_ok()
    }

    pub fn launches(&self) -> usize {
        self.launches.load(Relaxed)
    }

    /// Counts a launch of the region at a place, and returns its author.
    pub fn launch(&self, site: Option<&SourcePlace>) -> u8 {
        self.launches.fetch_add(1, Relaxed);
        site.map_or(0, |site| find_or_add(&mut lock(&self.sites), |it| it == site, || site.clone()))
    }

    pub fn place(&self, author: u8) -> Option<SourcePlace> {
        entry(&mut lock(&self.sites), author).cloned()
    }
}

/// The instructions of the host that have written to one mapping.
#[derive(Default)]
pub struct HostAuthors {
    /// Instructions whose stacks are current, each shifted past its author. A loop finds its own here.
    recent: [AtomicUsize; 16],
    all: Mutex<Vec<Store>>,
}

struct Store {
    caller: usize,
    /// A store in a library's function says little without its callers.
    stack: Vec<Frame>,
    /// Whether the stack was taken since the last copy. An older one may be of another call.
    is_current: bool,
}

impl HostAuthors {
    /// The author for the store whose hook returns to `caller`.
    #[inline(always)]
    pub fn of(&self, caller: usize, stack: impl FnOnce() -> Vec<Frame>) -> u8 {
        let slot = &self.recent[slot_of(caller, self.recent.len())];
        let known = slot.load(Relaxed);
        if known >> u8::BITS == caller {
            return known as u8;
        }
        self.look_up(caller, slot, stack)
    }

    #[cold]
    fn look_up(&self, caller: usize, slot: &AtomicUsize, stack: impl FnOnce() -> Vec<Frame>) -> u8 {
        let mut all = lock(&self.all);
        let new = || Store { caller, stack: Vec::new(), is_current: false };
        let author = find_or_add(&mut all, |it| it.caller == caller, new);
        if let Some(store) = entry(&mut all, author).filter(|it| !it.is_current) {
            (store.stack, store.is_current) = (stack(), true);
        }
        slot.store(caller << u8::BITS | usize::from(author), Relaxed);
        author
    }

    pub fn note_copy(&self) {
        lock(&self.all).iter_mut().for_each(|store| store.is_current = false);
        self.recent.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    pub fn stack(&self, author: u8) -> Vec<Frame> {
        entry(&mut lock(&self.all), author).map(|it| it.stack.clone()).unwrap_or_default()
    }
}
