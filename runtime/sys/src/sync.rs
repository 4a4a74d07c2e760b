//! Locks. None of them minds poisoning: a panic ends the program at the C boundary.
//!
//! The types here are the core's. Under `--cfg loom` they are loom's, so that its models run the code
//! that ships. Each has a [`rank`], and a debug build panics if a thread takes them out of order. A
//! lock under which no other is taken can be a plain one from `std`, used with [`lock`].

use std::ops::{Deref, DerefMut};
#[cfg(not(loom))]
use std::sync as imp;
use std::sync::{LockResult, PoisonError};

pub use imp::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};
#[cfg(loom)]
use loom::sync as imp;

/// The lock order. A thread may take a lock only if all that it holds come earlier in this list.
///
/// The dynamic loader's lock comes before them all, for a device that loads with it. A new lock must
/// also be known to the core's `Runtime::is_at_rest`.
pub mod rank {
    /// A device's start, or its loaded modules. It is held across calls of the plugin.
    pub const DEVICE: u8 = 0;
    /// A library's images. It is held across calls of the plugin.
    pub const IMAGES: u8 = 1;
    /// A device's mapping table. It is held across the plugin's `allocate`, and no other call.
    pub const MAPPINGS: u8 = 2;
    /// The first look-up of one kernel. It is held across that call of the plugin.
    pub const KERNEL: u8 = 3;
    /// A device's index of regions and functions.
    pub const REGIONS: u8 = 4;
    /// The registry, the list of devices, or the warnings that have been given.
    pub const RUNTIME: u8 = 5;
}

/// The guard that an attempt to lock or to wait has given, poisoned or not.
pub fn unpoisoned<G>(result: LockResult<G>) -> G {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// Locks a plain mutex.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    unpoisoned(mutex.lock())
}

/// Locks a plain lock for reading.
pub fn read<T>(lock: &std::sync::RwLock<T>) -> std::sync::RwLockReadGuard<'_, T> {
    unpoisoned(lock.read())
}

/// Locks a plain lock for writing.
pub fn write<T>(lock: &std::sync::RwLock<T>) -> std::sync::RwLockWriteGuard<'_, T> {
    unpoisoned(lock.write())
}

/// loom runs all of a model's threads on one real thread, so there the ranks cannot be told apart.
const CHECKS_ORDER: bool = cfg!(all(debug_assertions, not(loom)));

thread_local! {
    /// A bit for each rank that this thread holds. It has no destructor, so it works during exit.
    static HELD: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

/// The record that this thread holds a lock of some rank.
struct Held<const RANK: u8>;

impl<const RANK: u8> Held<RANK> {
    #[inline]
    #[track_caller]
    fn new() -> Self {
        if CHECKS_ORDER {
            let held = HELD.get();
            assert!(
                held >> RANK == 0,
                "lock order: rank {RANK} is taken under rank {}",
                held.ilog2()
            );
            HELD.set(held | 1 << RANK);
        }
        Self
    }
}

impl<const RANK: u8> Drop for Held<RANK> {
    #[inline]
    fn drop(&mut self) {
        if CHECKS_ORDER {
            HELD.set(HELD.get() & !(1 << RANK));
        }
    }
}

/// Holds a ranked lock, and gives access to its value.
pub struct Guard<G, const RANK: u8>(Held<RANK>, G);

/// The guard of a [`Mutex`].
pub type MutexGuard<'a, T, const RANK: u8> = Guard<imp::MutexGuard<'a, T>, RANK>;
/// The guard of a reader of a [`RwLock`].
pub type ReadGuard<'a, T, const RANK: u8> = Guard<imp::RwLockReadGuard<'a, T>, RANK>;

impl<G: Deref, const RANK: u8> Deref for Guard<G, RANK> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.1
    }
}

impl<G: DerefMut, const RANK: u8> DerefMut for Guard<G, RANK> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.1
    }
}

/// A mutex with a [`rank`].
#[derive(Default)]
pub struct Mutex<T, const RANK: u8>(imp::Mutex<T>);

impl<T, const RANK: u8> Mutex<T, RANK> {
    /// Waits for the lock.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T, RANK> {
        Guard(Held::new(), unpoisoned(self.0.lock()))
    }

    /// Whether nobody holds it, and its value passes a test. Never waits.
    pub fn is_free_and(&self, test: impl FnOnce(&T) -> bool) -> bool {
        self.0.try_lock().is_ok_and(|value| test(&value))
    }

    /// Whether nobody holds it. Never waits.
    pub fn is_free(&self) -> bool {
        self.is_free_and(|_| true)
    }
}

/// A reader-writer lock with a [`rank`].
#[derive(Default)]
pub struct RwLock<T, const RANK: u8>(imp::RwLock<T>);

impl<T, const RANK: u8> RwLock<T, RANK> {
    /// A lock around a value.
    pub fn new(value: T) -> Self {
        Self(imp::RwLock::new(value))
    }

    /// Waits until there is no writer.
    #[inline]
    #[track_caller]
    pub fn read(&self) -> ReadGuard<'_, T, RANK> {
        Guard(Held::new(), unpoisoned(self.0.read()))
    }

    /// Waits until there is no other holder.
    #[track_caller]
    pub fn write(&self) -> Guard<imp::RwLockWriteGuard<'_, T>, RANK> {
        Guard(Held::new(), unpoisoned(self.0.write()))
    }

    /// Whether nobody holds it. Never waits.
    pub fn is_free(&self) -> bool {
        self.0.try_write().is_ok()
    }
}

/// A condition variable for a [`Mutex`].
#[derive(Default)]
pub struct Condvar(imp::Condvar);

impl Condvar {
    /// Releases the lock until another thread notifies, and then takes it again.
    pub fn wait<'a, T, const RANK: u8>(
        &self,
        Guard(held, guard): MutexGuard<'a, T, RANK>,
    ) -> MutexGuard<'a, T, RANK> {
        Guard(held, unpoisoned(self.0.wait(guard)))
    }

    /// Wakes every waiting thread.
    #[inline]
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A value that is computed at most once. The flag and the lock do the ordering, where loom can see them.
pub struct Once<T, const RANK: u8> {
    done: AtomicBool,
    computing: Mutex<(), RANK>,
    value: std::sync::OnceLock<T>,
}

impl<T, const RANK: u8> Default for Once<T, RANK> {
    fn default() -> Self {
        Self {
            done: AtomicBool::new(false),
            computing: Mutex::default(),
            value: Default::default(),
        }
    }
}

impl<T, const RANK: u8> Once<T, RANK> {
    /// The value, if it has been computed. Never waits.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.done.load(Ordering::Acquire).then(|| self.value.get()).flatten()
    }

    /// Whether nobody is computing it. Never waits.
    pub fn is_free(&self) -> bool {
        self.computing.is_free()
    }

    /// The value. The first caller computes it, and the others wait for that.
    #[inline]
    pub fn get_or_init(&self, compute: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| {
            let _alone = self.computing.lock();
            let value = self.value.get_or_init(compute);
            self.done.store(true, Ordering::Release);
            value
        })
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "rank 1 is taken under rank 2")]
    fn a_lock_that_is_taken_out_of_order_panics() {
        let (images, table) =
            (RwLock::<(), { rank::IMAGES }>::default(), Mutex::<(), { rank::MAPPINGS }>::default());
        let _table = table.lock();
        images.read();
    }
}
