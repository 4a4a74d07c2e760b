//! What would otherwise come from libc, for x86-64 Linux.

use core::arch::asm;
use core::fmt;

const WRITE: usize = 1;
const MPROTECT: usize = 10;
const EXIT_GROUP: usize = 231;

pub struct Stderr;

impl fmt::Write for Stderr {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        write_error(text.as_bytes());
        Ok(())
    }
}

pub fn write_error(bytes: &[u8]) {
    // SAFETY: the call only reads the slice, and the registers that it changes are declared.
    unsafe {
        asm!("syscall", inout("rax") WRITE => _, in("rdi") 2usize, in("rsi") bytes.as_ptr(),
            in("rdx") bytes.len(), out("rcx") _, out("r11") _, options(nostack, readonly));
    }
}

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

pub fn exit(status: usize) -> ! {
    // SAFETY: the call ends the process.
    unsafe { asm!("syscall", in("rax") EXIT_GROUP, in("rdi") status, options(noreturn)) }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn stop(_: &core::panic::PanicInfo) -> ! {
    exit(1)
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
