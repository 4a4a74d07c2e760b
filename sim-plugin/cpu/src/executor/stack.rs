//! Calls to and from device code, whose number of arguments is known only at run time, and the large
//! stack that such code runs on, whatever stack the calling thread has.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use simrun_sys::thread::Key;
use simrun_sys::{Access, Mapping, Protection, limits};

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
    /// Where this thread's stacks begin, or zero before its first kernel. It has no destructor, so
    /// it works during exit.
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

/// Calls `function(first, rest...)` on the thread's kernel stack.
///
/// # Safety
/// The function must take such arguments, and is trusted.
#[inline]
pub(crate) unsafe fn call(function: usize, first: u64, rest: &[u64]) -> io::Result<u64> {
    if START.get() == 0 {
        create()?;
    }
    // Device code can come back here through host code, under unified shared memory.
    let is_nested = position((&raw const first).addr()) == Position::KernelStack;
    let top = if is_nested { 0 } else { START.get() + SIZES.1 };
    // SAFETY: the caller's promise. The stack is this thread's, and is unused unless the call is nested.
    Ok(unsafe { push_and_call(first, function, rest.as_ptr(), rest.len(), top) })
}

thread_local! {
    /// Set for a thread of the pool that has no kernel stack, to save address space.
    pub(crate) static KEEPS_OWN_STACK: Cell<bool> = const { Cell::new(false) };
}

/// Calls `function(first, rest...)` on the thread's kernel stack, unless it is to do without one.
///
/// # Safety
/// The function must take such arguments, and is trusted.
#[inline]
pub(crate) unsafe fn on_large_stack(function: usize, first: u64, rest: &[u64]) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if KEEPS_OWN_STACK.get() {
            in_place(function, first, rest);
            return Ok(());
        }
        call(function, first, rest).map(drop)
    }
}

/// Calls `function(first, rest...)` on the stack that the thread is using.
///
/// # Safety
/// The function must take such arguments, and is trusted.
pub(crate) unsafe fn in_place(function: usize, first: u64, rest: &[u64]) {
    // SAFETY: the caller's promise.
    unsafe { push_and_call(first, function, rest.as_ptr(), rest.len(), 0) };
}

/// Switches to the stack that ends at `top`, unless that is zero, and calls the function.
///
/// It pushes an odd number of words, five at least, and pops five into registers. The stack is then
/// aligned for the call, and holds the arguments that found no register.
#[unsafe(naked)]
unsafe extern "C" fn push_and_call(
    first: u64,
    function: usize,
    rest: *const u64,
    count: usize,
    top: usize,
) -> u64 {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "test r8, r8",
        "cmovnz rsp, r8",
        "mov r11, rsi",
        "mov eax, 5",
        "cmp rcx, rax",
        "cmova rax, rcx",
        "or rax, 1",
        "sub rax, rcx",
        "shl rax, 3",
        "sub rsp, rax",
        "jrcxz 3f",
        "2:",
        "push qword ptr [rdx + 8 * rcx - 8]",
        "dec rcx",
        "jnz 2b",
        "3:",
        "pop rsi",
        "pop rdx",
        "pop rcx",
        "pop r8",
        "pop r9",
        "call r11",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

#[cold]
fn create() -> io::Result<()> {
    static KEY: Key = Key::new(release);
    let (stack_bytes, total_bytes) = *SIZES;
    let mapping = Box::new(Mapping::private(0, total_bytes, Access::None)?);
    let (start, end) = (mapping.start(), mapping.range().end);
    // SAFETY: the mapping is new, and lasts until `release` has taken the signal stack away.
    unsafe {
        Protection::of(start..start + SIGNAL_BYTES, Access::Full).apply()?;
        Protection::of(end - stack_bytes..end, Access::Full).apply()?;
        // A huge page for each thread would be 2 MiB to clear at its first launch.
        libc::madvise(start as _, total_bytes, libc::MADV_NOHUGEPAGE);
        let mapping = Box::into_raw(mapping);
        if !KEY.set(mapping.cast()) {
            drop(Box::from_raw(mapping));
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        if signal_stack().ss_size < SIGNAL_BYTES {
            let stack = libc::stack_t { ss_sp: start as _, ss_flags: 0, ss_size: SIGNAL_BYTES };
            libc::sigaltstack(&stack, std::ptr::null_mut());
        }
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

/// Defines a routine that clang calls as `routine(location, count, function, arguments...)`. It calls
/// `$body(location, count, function, pointer to the arguments)`.
///
/// The first three arguments arrive in registers and the others on the stack, above the return
/// address. Moving the return address out of the way lets all of them form one array.
macro_rules! variadic_entry {
    ($name:ident, $body:path) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "mov rax, [rsp]",
                "sub rsp, 24",
                ".cfi_def_cfa_offset 32",
                "mov [rsp], rax",
                ".cfi_offset rip, -32",
                "mov [rsp + 8], rcx",
                "mov [rsp + 16], r8",
                "mov [rsp + 24], r9",
                "lea rcx, [rsp + 8]",
                "call {body}",
                "mov rax, [rsp]",
                "mov [rsp + 24], rax",
                ".cfi_offset rip, -8",
                "add rsp, 24",
                ".cfi_def_cfa_offset 8",
                "ret",
                ".cfi_endproc",
                body = sym $body,
            )
        }
    };
}

pub(crate) use variadic_entry;

/// The arguments of an outlined function after the first, which points to libomp's number for the
/// thread: a pointer to its number in the team, and then what the construct captures.
pub(crate) fn later_arguments(
    number: *const i32,
    captures: &[u64],
) -> smallvec::SmallVec<[u64; 32]> {
    let mut arguments = smallvec::smallvec![number.expose_provenance() as u64];
    arguments.extend_from_slice(captures);
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_arguments_arrives_in_order_on_an_aligned_stack() {
        unsafe extern "C" fn collect(
            seen: &mut Vec<u64>,
            count: usize,
            _: usize,
            list: *const u64,
        ) {
            let aligned = 0u128;
            assert!(std::hint::black_box(&raw const aligned).addr().is_multiple_of(16));
            // SAFETY: the test passes this many.
            seen.extend(unsafe { std::slice::from_raw_parts(list, count) });
        }
        variadic_entry!(entry, collect);
        for count in 0..12 {
            let (mut seen, sent) = (Vec::<u64>::new(), Vec::from_iter(100..100 + count));
            let rest = [&[count, 0], &sent[..]].concat();
            // SAFETY: these are the arguments of `collect`.
            unsafe { in_place(entry as *const () as usize, &raw mut seen as u64, &rest) };
            assert_eq!(seen, sent);
        }
    }
}
