//! The machine code with which a kernel tests a summary by itself, in place of the call of a hook.

use simrun_events::checker::InlineCheck;

use crate::shadow::{ADDRESS_BITS, GRANULE, IS_HEAP};
use crate::state;
use crate::summary::{IS_MADE, LINE, OVERLAP, flag_for};

/// Where the machine code finds the shadow memory of one address space.
pub struct Places {
    /// The array with a summary for each line.
    pub summaries: usize,
    pub table: usize,
    /// The address from which the table's offsets count.
    pub start: usize,
    /// A `bool` that is true while every access must be recorded. Three more bytes can be read there.
    pub is_recording: usize,
}

/// The length of a part of the code, with the distance to the instruction after the call, which follows it.
fn len_of(part: &[&[u8]]) -> u8 {
    (part.concat().len() + size_of::<i32>()) as u8
}

/// The x86-64 code for one access, as [`InlineCheck`] describes it.
///
/// It does what `Line::passes` does. Each instruction of that test counts, since it keeps the processor from
/// starting later loads. An address that is too large for the array may pass as another, but the access
/// itself then faults. Where the summary has been made and says no, as for a small object, an access of up
/// to eight bytes can still pass by its own states.
pub fn machine_code(places: &Places, check: &InlineCheck, fallback: usize) -> Vec<u8> {
    // Any summary but zero is made or has both flags, so none of those passes during a recording.
    const { assert!(IS_MADE == true as u8) };
    const UNUSED_BITS: u32 = usize::BITS - ADDRESS_BITS;
    let word = |value: usize| (value as u32).to_le_bytes();
    let test_summary: [&[u8]; _] = [
        &[0x48, 0x69, 0xcf], // imul rcx, rdi, …
        &word(1 << UNUSED_BITS),
        &[0x48, 0xc1, 0xe9, (UNUSED_BITS + LINE.ilog2()) as u8], // shr rcx, …
        &[0xa1],                                                 // mov eax, […]
        &places.is_recording.to_le_bytes(),
        &[0x83, 0xc8, flag_for(check.is_write)], // or eax, …
        &[0x48, 0xba],                           // mov rdx, …
        &places.summaries.to_le_bytes(),
        &[0x84, 0x04, 0x0a], // test [rdx + rcx], al
        &[0x0f, 0x84],       // jz back
    ];
    let (mask, bits) = state::settled_for(check.is_write);
    let spread =
        |byte: u8| std::array::from_fn::<_, 8, _>(|index| if index < check.len { byte } else { 0 });
    let compare_states: [&[u8]; _] = [
        &[0x48, 0xc1, 0xe9, (GRANULE / LINE).ilog2() as u8], // shr rcx, …
        &[0x48, 0xb8],                                       // mov rax, …
        &places.table.to_le_bytes(),
        &[0x48, 0x8b, 0x04, 0xc8],           // mov rax, [rax + rcx * 8]
        &[0x48, 0x83, 0xe0, !IS_HEAP as u8], // and rax, …
        &[0x48, 0xb9],                       // mov rcx, …
        &places.start.to_le_bytes(),
        &[0x48, 0x01, 0xc8], // add rax, rcx
        &[0x89, 0xfa],       // mov edx, edi
        &[0x81, 0xe2],       // and edx, …
        &word(GRANULE - 1),
        &[0x48, 0xb9], // mov rcx, …
        &spread(mask),
        &[0x48, 0x23, 0x0c, 0x10], // and rcx, [rax + rdx]
        &[0x48, 0xba],             // mov rdx, …
        &spread(bits),
        &[0x48, 0x39, 0xd1], // cmp rcx, rdx
        &[0x0f, 0x84],       // je back
    ];
    let test_states: [&[u8]; _] = [
        &[0xf7, 0xd0],                    // not eax
        &[0x22, 0x04, 0x0a],              // and al, [rdx + rcx]
        &[0xa8, IS_MADE],                 // test al, …
        &[0x74, len_of(&compare_states)], // jz to the fallback
        &compare_states.concat(),
    ];
    let test_states = if (1..=8).contains(&check.len) { &test_states[..] } else { &[] };
    let (test_len, pass_len): (&[u8], &[u8]) = match check.len {
        // cmp rsi, …; ja to the fallback; and there: mov rdx, rsi
        0 => (&[0x48, 0x83, 0xfe, OVERLAP as u8, 0x77, len_of(&test_summary)], &[0x48, 0x89, 0xf2]),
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
    for part in [&test_summary, test_states, &find_caller].into_iter().filter(|it| !it.is_empty()) {
        code.extend(part.concat());
        code.extend((check.back - (code.len() + size_of::<i32>()) as i32).to_le_bytes());
    }
    [code, fall_back.concat()].concat()
}
