//! The machine code with which a kernel tests a summary by itself, in place of the call of a hook.

use simrun_events::checker::InlineCheck;

use crate::shadow::{GRANULE, IS_HEAP, SUMMARIES, TABLE_LEN};
use crate::summary::{LINE, OVERLAP, flag_for};

/// Where the machine code finds the shadow memory of one address space.
pub struct Places {
    pub table: usize,
    /// The address from which the table's offsets count.
    pub start: usize,
    /// The distance from there to a byte that is not zero while every access must be recorded.
    pub is_recording: i32,
}

/// The x86-64 code for one access, as [`InlineCheck`] describes it.
///
/// It does what `AddressSpace::state` and `Line::has` do. An address that is too large for
/// the table may pass as another, but the access itself then faults.
pub fn machine_code(places: &Places, check: &InlineCheck, fallback: usize) -> Vec<u8> {
    let word = |value: usize| (value as u32).to_le_bytes();
    let find_granule: [&[u8]; _] = [
        &[0x48, 0x89, 0xf8],                        // mov rax, rdi
        &[0x48, 0xc1, 0xe8, GRANULE.ilog2() as u8], // shr rax, …
        &[0x25],                                    // and eax, …
        &word(TABLE_LEN - 1),
        &[0x48, 0xb9], // mov rcx, …
        &places.table.to_le_bytes(),
        &[0x48, 0x8b, 0x04, 0xc1], // mov rax, [rcx + rax * 8]
        &[0x48, 0x85, 0xc0],       // test rax, rax
        &[0x0f, 0x84],             // jz back
    ];
    let test_summary: [&[u8]; _] = [
        &[0x48, 0x83, 0xe0, !IS_HEAP as u8], // and rax, …
        &[0x89, 0xfa],                       // mov edx, edi
        &[0x81, 0xe2],                       // and edx, …
        &word(GRANULE - 1),
        &[0xc1, 0xea, LINE.ilog2() as u8], // shr edx, …
        &[0x48, 0xb9],                     // mov rcx, …
        &places.start.to_le_bytes(),
        &[0x48, 0x01, 0xca], // add rdx, rcx
        &[0x80, 0xb9],       // cmp byte [rcx + …], 0
        &places.is_recording.to_le_bytes(),
        &[0],
        &[0x75, 14],         // jne to the fallback
        &[0xf6, 0x84, 0x10], // test byte [rax + rdx + …], …
        &word(SUMMARIES),
        &[flag_for(check.is_write)],
        &[0x0f, 0x85], // jnz back
    ];
    let passing =
        [find_granule.concat(), test_summary.concat()].concat().len() + 2 * size_of::<i32>();
    let (test_len, pass_len): (&[u8], &[u8]) = match check.len {
        // cmp rsi, …; ja to the fallback; and there: mov rdx, rsi
        0 => (&[0x48, 0x83, 0xfe, OVERLAP as u8, 0x77, passing as u8], &[0x48, 0x89, 0xf2]),
        // mov edx, …
        len => (&[], &[0xba, len as u8, 0, 0, 0]),
    };
    let find_caller: [&[u8]; _] = [pass_len, &[0x48, 0x8d, 0x35]]; // lea rsi, [back]
    let fall_back: [&[u8]; _] = [
        &[0x48, 0xb8], // mov rax, …
        &fallback.to_le_bytes(),
        &[0xff, 0xe0], // jmp rax
    ];
    let mut code = test_len.to_vec();
    // Each of these ends in the distance to the instruction after the call.
    for part in [&find_granule[..], &test_summary, &find_caller] {
        code.extend(part.concat());
        code.extend((check.back - (code.len() + size_of::<i32>()) as i32).to_le_bytes());
    }
    [code, fall_back.concat()].concat()
}
