//! Calls device code on a large stack, whatever stack the calling thread has.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::sync::{LazyLock, OnceLock};

use simrun_sim_channel::{Access, Mapping, Protection};
use simrun_sys::limits;

/// From the lowest address up: the stack for signal handlers, a guard, and the kernel's stack.
const SIGNAL_BYTES: usize = 256 << 10;

/// The bytes of a kernel's stack, and of all three parts. Under a limit on address space, there must
/// be room for many threads to have them.
static SIZES: LazyLock<(usize, usize)> = LazyLock::new(|| {
    let stack = limits::share_of_address_space(256 << 20, (1, 512));
    let guard = limits::share_of_address_space(768 << 20, (1, 2048));
    (stack, SIGNAL_BYTES + guard + stack)
});

pub(crate) fn stack_bytes() -> usize {
    SIZES.0
}

thread_local! {
    /// Where this thread's stacks begin, or zero. It has no destructor, so it works during exit.
    static START: Cell<usize> = const { Cell::new(0) };
}

/// Where a stack pointer is, as seen from this thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Position {
    Elsewhere,
    KernelStack,
    Guard,
}

pub(crate) fn position(address: usize) -> Position {
    if START.get() == 0 {
        return Position::Elsewhere;
    }
    let (stack, total) = *SIZES;
    match address.wrapping_sub(START.get()) {
        offset if offset < SIGNAL_BYTES || offset >= total => Position::Elsewhere,
        offset if offset < total - stack => Position::Guard,
        _ => Position::KernelStack,
    }
}

/// Calls `function(first, rest...)`.
///
/// # Safety
/// The function must take such arguments, and is trusted.
#[inline]
pub(crate) unsafe fn call(function: usize, first: u64, rest: &[u64]) -> io::Result<u64> {
    if START.get() == 0 {
        create()?;
    }
    let mut registers = [first, 0, 0, 0, 0, 0];
    let (near, far) = rest.split_at(rest.len().min(5));
    for (register, argument) in registers[1..].iter_mut().zip(near) {
        *register = *argument;
    }
    // Device code can come back here through host code, under unified shared memory.
    let nested = position((&raw const registers).addr()) == Position::KernelStack;
    let top = if nested { (&raw const registers).addr() - 4096 } else { START.get() + SIZES.1 };
    let stack = ((top - size_of_val(far)) & !15) as *mut u64;
    // SAFETY: the stack is this thread's, and unused from `top` down.
    unsafe {
        stack.copy_from_nonoverlapping(far.as_ptr(), far.len());
        Ok(switch_and_call(&registers, function, stack))
    }
}

#[unsafe(naked)]
unsafe extern "C" fn switch_and_call(
    registers: &[u64; 6],
    function: usize,
    stack: *mut u64,
) -> u64 {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov r11, rsi",
        "mov rsp, rdx",
        "mov rsi, [rdi + 8]",
        "mov rdx, [rdi + 16]",
        "mov rcx, [rdi + 24]",
        "mov r8, [rdi + 32]",
        "mov r9, [rdi + 40]",
        "mov rdi, [rdi]",
        "call r11",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

#[cold]
fn create() -> io::Result<()> {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `release` takes the values that are stored below.
        (unsafe { libc::pthread_key_create(&mut key, Some(release)) } == 0).then_some(key)
    });
    let key = key.ok_or_else(|| io::Error::from_raw_os_error(libc::EAGAIN))?;
    let (stack_bytes, total_bytes) = *SIZES;
    let mapping = Box::new(Mapping::private(0, total_bytes, Access::None)?);
    let (start, end) = (mapping.start(), mapping.range().end);
    // SAFETY: the mapping is new, and lasts until `release` has taken the signal stack away.
    unsafe {
        Protection::of(start..start + SIGNAL_BYTES, Access::Full).apply()?;
        Protection::of(end - stack_bytes..end, Access::Full).apply()?;
        // A huge page for each thread would be 2 MiB to clear at its first launch.
        libc::madvise(start as _, total_bytes, libc::MADV_NOHUGEPAGE);
        if signal_stack().ss_size < SIGNAL_BYTES {
            let stack = libc::stack_t { ss_sp: start as _, ss_flags: 0, ss_size: SIGNAL_BYTES };
            libc::sigaltstack(&stack, std::ptr::null_mut());
        }
        libc::pthread_setspecific(key, Box::into_raw(mapping).cast());
    }
    START.set(start);
    Ok(())
}

unsafe extern "C" fn release(mapping: *mut c_void) {
    // SAFETY: `create` stored this box, and its thread is ending.
    unsafe {
        let mapping = Box::from_raw(mapping.cast::<Mapping>());
        let stack = signal_stack();
        if stack.ss_sp.addr() == mapping.start() {
            let disabled = libc::stack_t { ss_flags: libc::SS_DISABLE, ..stack };
            libc::sigaltstack(&disabled, std::ptr::null_mut());
        }
    }
    START.set(0);
}

fn signal_stack() -> libc::stack_t {
    let mut stack = MaybeUninit::zeroed();
    // SAFETY: this only asks, and all zeros is a valid answer.
    unsafe {
        libc::sigaltstack(std::ptr::null(), stack.as_mut_ptr());
        stack.assume_init()
    }
}
