//! Calls to and from device code whose number of arguments is known only at run time.

use std::arch::naked_asm;
use std::cell::Cell;
use std::io;

use crate::stack;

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
pub(super) use variadic_entry;

/// The arguments of an outlined function after the first, which points to libomp's number for the
/// thread: a pointer to its number in the team, and then what the construct captures.
pub(super) fn later_arguments(
    number: *const i32,
    captures: &[u64],
) -> smallvec::SmallVec<[u64; 32]> {
    let mut arguments = smallvec::smallvec![number.expose_provenance() as u64];
    arguments.extend_from_slice(captures);
    arguments
}

thread_local! {
    /// Set for a thread of the pool that has no kernel stack, to save address space.
    pub(super) static KEEPS_OWN_STACK: Cell<bool> = const { Cell::new(false) };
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
        stack::call(function, first, rest).map(drop)
    }
}

/// Calls `function(first, rest...)` on the stack that the thread is using.
///
/// # Safety
/// The function must take such arguments, and is trusted.
pub(super) unsafe fn in_place(function: usize, first: u64, rest: &[u64]) {
    // SAFETY: the caller's promise.
    unsafe { push_and_call(first, function, rest.as_ptr(), rest.len()) }
}

/// Pushes an odd number of words, five at least, and pops five into registers. The stack is then
/// aligned for the call, and holds the arguments that found no register.
#[unsafe(naked)]
unsafe extern "C" fn push_and_call(first: u64, function: usize, rest: *const u64, count: usize) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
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
