//! What would otherwise come from libc, for x86-64 Linux.

use core::arch::asm;

const MPROTECT: usize = 10;

/// Sets the protection of the page that holds an address, and says whether that worked.
///
/// # Safety
/// Nothing may need a permission that the page loses.
pub unsafe fn protect_page(address: usize, protection: usize) -> bool {
    const PAGE: usize = 4096;
    let result: usize;
    // SAFETY: the caller's promise, and the registers that the call changes are declared.
    unsafe {
        asm!("syscall", inout("rax") MPROTECT => result, in("rdi") address / PAGE * PAGE,
            in("rsi") PAGE, in("rdx") protection, out("rcx") _, out("r11") _, options(nostack));
    }
    result == 0
}

#[cfg(panic = "abort")]
#[panic_handler]
fn stop(_: &core::panic::PanicInfo) -> ! {
    const EXIT_GROUP: usize = 231;
    // SAFETY: the call ends the process.
    unsafe { asm!("syscall", in("rax") EXIT_GROUP, in("rdi") 1usize, options(noreturn)) }
}

// The functions that compiled Rust calls. Written in Rust, each would be optimised into itself.
#[cfg(panic = "abort")]
core::arch::global_asm!(
    ".globl memcpy, memset, memcmp, bcmp, strlen",
    ".hidden memcpy, memset, memcmp, bcmp, strlen",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcmp: bcmp: mov rcx, rdx; xchg rsi, rdi; xor eax, eax; repe cmpsb; seta al; sbb eax, 0; ret",
    "strlen: xor eax, eax; mov rcx, -1; repne scasb; not rcx; lea rax, [rcx - 1]; ret",
);
