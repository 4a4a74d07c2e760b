//! The hooks that the compiler calls for loads, stores, atomics and the `mem` functions.
//!
//! A device binds each of these names with `_on_device` appended, so each hook has two versions.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst, fence};

use simrun_check_engine::{Access, SyncEvent};

use crate::instance::{ENGINE, synchronise};

pub mod host {
    use simrun_check_engine::Access;

    pub use crate::instance::host_access as access;
    use crate::instance::{ENGINE, with_thread};

    #[inline(always)]
    pub fn access_of<const N: usize>(Access { address, is_write, caller, .. }: Access) {
        #[inline(never)]
        extern "C" fn slow_path<const N: usize, const IS_WRITE: bool>(
            address: usize,
            caller: usize,
        ) {
            let access = Access::new(address, N, IS_WRITE, caller);
            with_thread(
                #[inline(always)]
                |thread| ENGINE.host_access(&mut thread.state, access),
            );
        }
        match is_write {
            _ if !ENGINE.watches(address, N) => {}
            true => slow_path::<N, true>(address, caller),
            false => slow_path::<N, false>(address, caller),
        }
    }

    pub fn copy(to: usize, from: usize, len: usize, caller: usize) {
        if ENGINE.watches(from, len) || ENGINE.watches(to, len) {
            with_thread(|thread| ENGINE.host_copy(&mut thread.state, to, from, len, caller));
        }
    }
}

pub mod device {
    use simrun_check_engine::Access;

    use crate::instance::device;
    pub use crate::instance::kernel_access as access;

    #[inline(always)]
    pub fn access_of<const N: usize>(of: Access) {
        access(Access { len: N, ..of });
    }

    pub fn copy(to: usize, from: usize, len: usize, caller: usize) {
        device().inspect(|checker| checker.copy(to, from, len, caller));
    }
}

macro_rules! sized {
    ($side:ident, $suffix:literal, $verb:literal, $is_write:literal, $($len:literal)*) => {$(
        const _: () = {
            extern "C" fn body(address: usize, caller: usize) {
                $side::access_of::<$len>(Access::new(address, $len, $is_write, caller));
            }
            with_caller!(concat!("__simrun_", $verb, $len, $suffix), "rsi", body);
        };
    )*
        const _: () = {
            extern "C" fn body(address: usize, len: usize, caller: usize) {
                $side::access(Access::new(address, len, $is_write, caller));
            }
            with_caller!(concat!("__simrun_", $verb, "N", $suffix), "rdx", body);
        };
    };
}

macro_rules! hooks {
    ($($side:ident $suffix:literal),*) => {$(
        sized!($side, $suffix, "load", false, 1 2 4 8 16);
        sized!($side, $suffix, "store", true, 1 2 4 8 16);
        const _: () = {
            unsafe extern "C" fn copy(to: *mut c_void, from: *const c_void, len: usize, caller: usize) -> *mut c_void {
                $side::copy(to.addr(), from.addr(), len, caller);
                // SAFETY: the program asked for this.
                unsafe { libc::memmove(to, from, len) }
            }
            unsafe extern "C" fn fill(to: *mut c_void, byte: c_int, len: usize, caller: usize) -> *mut c_void {
                $side::access(Access::new(to.addr(), len, true, caller));
                // SAFETY: the program asked for this.
                unsafe { libc::memset(to, byte, len) }
            }
            with_caller!(concat!("__simrun_memcpy", $suffix), "rcx", copy);
            with_caller!(concat!("__simrun_memmove", $suffix), "rcx", copy);
            with_caller!(concat!("__simrun_memset", $suffix), "rcx", fill);
        };
    )*};
}

hooks!(host "", device "_on_device");

/// Defines the other functions that the two passes call, and that headers call when they see a sanitizer.
macro_rules! ignored {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

ignored! {
    __tsan_acquire __tsan_release __tsan_ignore_thread_begin __tsan_ignore_thread_end
    __tsan_mutex_create __tsan_mutex_destroy __tsan_mutex_pre_lock __tsan_mutex_post_lock
    __tsan_mutex_pre_unlock __tsan_mutex_post_unlock __tsan_mutex_pre_signal __tsan_mutex_post_signal
    __asan_handle_no_return __asan_poison_memory_region __asan_unpoison_memory_region
    __sanitizer_annotate_contiguous_container __sanitizer_annotate_double_ended_contiguous_container
}

/// An integer that atomic operations work on. The instrumentation replaces those operations by calls, so
/// the hooks carry them out. Each is sequentially consistent, which leaves the argument for its memory
/// order free to carry the caller instead.
trait Word: Copy + PartialEq {
    /// # Safety
    /// The program must have asked for an atomic access there.
    unsafe fn load(at: *mut Self) -> Self;
    /// Returns the value that was there.
    ///
    /// # Safety
    /// The program must have asked for an atomic access there.
    unsafe fn swap_if(at: *mut Self, old: Self, new: Self) -> Self;
}

macro_rules! words {
    ($($word:ty: $atomic:ty),*) => {$(
        impl Word for $word {
            unsafe fn load(at: *mut Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { <$atomic>::from_ptr(at) }.load(SeqCst)
            }
            unsafe fn swap_if(at: *mut Self, old: Self, new: Self) -> Self {
                // SAFETY: the caller's promise.
                let atomic = unsafe { <$atomic>::from_ptr(at) };
                atomic.compare_exchange(old, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        }
    )*};
}

words!(u8: AtomicU8, u16: AtomicU16, u32: AtomicU32, u64: AtomicU64);

impl Word for u128 {
    unsafe fn load(at: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::swap_if(at, 0, 0) }
    }
    unsafe fn swap_if(at: *mut Self, old: Self, new: Self) -> Self {
        let (mut low, mut high) = (old as u64, (old >> 64) as u64);
        // SAFETY: the compiler would have used this very instruction. `rbx` is put back.
        unsafe {
            std::arch::asm!(
                "xchg rsi, rbx", "lock cmpxchg16b [rdi]", "mov rbx, rsi",
                in("rdi") at, inout("rsi") new as u64 => _, in("rcx") (new >> 64) as u64,
                inout("rax") low, inout("rdx") high,
            );
        }
        u128::from(high) << 64 | u128::from(low)
    }
}

/// An operation, by what it does with the word.
#[derive(Clone, Copy)]
struct Uses {
    on_device: bool,
    reads: bool,
    writes: bool,
}

/// Checks an operation, and replaces the word by what `change` makes of it. Returns the old word.
///
/// # Safety
/// The program must have asked for it.
#[inline(always)]
unsafe fn apply<W: Word>(
    uses: Uses,
    at: *mut W,
    caller: usize,
    change: impl Fn(W) -> Option<W>,
) -> W {
    for (_, is_write) in [(uses.reads, false), (uses.writes, true)].into_iter().filter(|it| it.0) {
        let access =
            Access { is_atomic: true, ..Access::new(at.addr(), size_of::<W>(), is_write, caller) };
        if uses.on_device { device::access(access) } else { host::access(access) }
    }
    // Even a relaxed operation may order tasks, together with a `flush`.
    let orders = !uses.on_device && ENGINE.is_recording();
    if orders && uses.writes {
        synchronise(|_| Some(SyncEvent::Release(at.addr())));
    }
    // SAFETY: the caller's promise.
    let mut old = unsafe { W::load(at) };
    while let Some(new) = change(old) {
        // SAFETY: the caller's promise.
        let found = unsafe { W::swap_if(at, old, new) };
        if std::mem::replace(&mut old, found) == found {
            break;
        }
    }
    if orders && uses.reads {
        synchronise(|_| Some(SyncEvent::Acquire(at.addr())));
    }
    old
}

macro_rules! operation {
    ($name:expr, $register:literal, $word:ty, $uses:expr, |$old:ident $(, $value:ident)*| $new:expr) => {
        const _: () = {
            unsafe extern "C" fn body(at: *mut $word, $($value: $word,)* caller: usize) -> $word {
                let (on_device, reads, writes) = $uses;
                // SAFETY: the program asked for it.
                unsafe { apply(Uses { on_device, reads, writes }, at, caller, |$old: $word| $new) }
            }
            with_caller!($name, $register, body);
        };
    };
}

macro_rules! width {
    ($bits:literal, $word:ty, $one:literal, $two:literal) => {
        width!($bits, $word, $one, $two, false, "");
        width!($bits, $word, $one, $two, true, "_on_device");
    };
    ($bits:literal, $word:ty, $one:literal, $two:literal, $side:literal, $suffix:literal) => {
        operation!(concat!("__tsan_atomic", $bits, "_load", $suffix), "rsi", $word, ($side, true, false), |_old| None);
        operation!(concat!("__tsan_atomic", $bits, "_store", $suffix), $one, $word, ($side, false, true), |_old, new| Some(new));
        operation!(concat!("__tsan_atomic", $bits, "_compare_exchange_val", $suffix), $two, $word, ($side, true, true),
            |old, expected, new| (old == expected).then_some(new));
        width!(@updates $bits, $word, $one, $side, $suffix,
            "exchange" |_a, b| b, "fetch_add" |a, b| a.wrapping_add(b), "fetch_sub" |a, b| a.wrapping_sub(b),
            "fetch_and" |a, b| a & b, "fetch_or" |a, b| a | b, "fetch_xor" |a, b| a ^ b, "fetch_nand" |a, b| !(a & b));
    };
    (@updates $bits:literal, $word:ty, $one:literal, $side:literal, $suffix:literal, $($name:literal |$a:ident, $b:ident| $new:expr),*) => {$(
        operation!(concat!("__tsan_atomic", $bits, "_", $name, $suffix), $one, $word, ($side, true, true), |$a, $b| Some($new));
    )*};
}

// The registers are those of the memory order, after one value and after two.
width!(8, u8, "rdx", "rcx");
width!(16, u16, "rdx", "rcx");
width!(32, u32, "rdx", "rcx");
width!(64, u64, "rdx", "rcx");
width!(128, u128, "rcx", "r9");

macro_rules! fences {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            fence(SeqCst);
        }
    )*};
}

fences! {
    __tsan_atomic_thread_fence __tsan_atomic_thread_fence_on_device
    __tsan_atomic_signal_fence __tsan_atomic_signal_fence_on_device
}
