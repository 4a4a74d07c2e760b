//! Whether a kernel can leave its image, judged by following its jumps and calls.
//!
//! One that cannot has no way to reach libomp, whatever the image's other kernels do. So it can run on
//! any thread. Every import is reached through an indirect jump or call, and doubt counts as leaving.
//!
//! This exists for speed. Without it, the benchmark's `nowait_chain` takes 6 times as long with
//! `--isolation none` (23.3 µs against 3.9 µs), because each kernel is handed to another thread. With
//! process isolation, `empty_launch` takes twice as long, because each kernel gets a team.

use std::collections::HashSet;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

/// The search gives up after this many instructions, or about half a millisecond.
const MOST_INSTRUCTIONS: usize = 5000;

/// Whether all that can run from the offset `entry` lies in `code`.
pub fn stays_within(code: &[u8], entry: usize) -> bool {
    only_calls(code, entry, |_| false, |_| false).is_some()
}

/// Succeeds if the only ways out of `code` from the offset `entry` are jumps through pointers at fixed
/// places, as calls of imports are, and each pointer `is_allowed`. That gets the pointer's offset from the
/// start of `code`, wrapping around.
///
/// A function whose address is taken counts as called, since an import may call it back. A jump to an
/// offset that `comes_back` goes on with the next instruction.
pub(crate) fn only_calls(
    code: &[u8],
    entry: usize,
    is_allowed: impl Fn(usize) -> bool,
    comes_back: impl Fn(usize) -> bool,
) -> Option<()> {
    let (mut seen, mut open) = (HashSet::new(), vec![entry]);
    while let Some(at) = open.pop() {
        if !seen.insert(at) {
            continue;
        }
        let instruction = instruction_at(code, at).filter(|_| seen.len() <= MOST_INSTRUCTIONS)?;
        let (next, target) =
            (instruction.next_ip() as usize, instruction.near_branch_target() as usize);
        match (instruction.flow_control(), instruction.mnemonic()) {
            (FlowControl::IndirectBranch, _) => {
                is_allowed(fixed_place(&instruction)?).then_some(())?
            }
            (_, Mnemonic::Lea) => open.extend(
                fixed_place(&instruction).filter(|it| *it < code.len()).into_iter().chain([next]),
            ),
            (_, Mnemonic::Ret | Mnemonic::Ud2) => {}
            // A fence marks a call that is disguised as a return.
            (_, Mnemonic::Lfence) => return None,
            (FlowControl::Next, _) | (_, Mnemonic::Syscall) => open.push(next),
            (FlowControl::UnconditionalBranch, _) if target >= code.len() && comes_back(target) => {
                open.push(next)
            }
            (FlowControl::UnconditionalBranch, _) => open.push(target),
            (FlowControl::ConditionalBranch, _) | (FlowControl::Call, Mnemonic::Call) => {
                open.extend([next, target])
            }
            // Among these is a debugger's breakpoint, which hides an instruction.
            _ => return None,
        }
    }
    Some(())
}

/// The pointer that the code at an offset jumps through, if that is all that it does, as the linker's stub
/// for an import. It is given as an offset from the start of `code`.
pub(crate) fn import_at(code: &[u8], at: usize) -> Option<usize> {
    let instruction = instruction_at(code, at)?;
    match instruction.mnemonic() {
        Mnemonic::Jmp => fixed_place(&instruction),
        Mnemonic::Endbr64 => import_at(code, instruction.next_ip() as usize),
        _ => None,
    }
}

fn instruction_at(code: &[u8], at: usize) -> Option<Instruction> {
    let instruction =
        Decoder::with_ip(64, code.get(at..)?, at as u64, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

/// The offset of an instruction's operand in memory, if that lies at a fixed distance from it.
fn fixed_place(instruction: &Instruction) -> Option<usize> {
    instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_whose_every_path_is_known_stays() {
        let cases: [(&str, &[u8], bool); 11] = [
            ("inc [rsi]; ret", b"\x48\xff\x06\xc3", true),
            ("a loop", b"\xff\xc8\x75\xfc\xc3", true),
            ("a call of a leaf", b"\xe8\x01\0\0\0\xc3\xc3", true),
            ("a stub that nothing calls", b"\xc3\xff\x25\0\0\0\0", true),
            ("a call of a stub", b"\xe8\x01\0\0\0\xc3\xff\x25\0\0\0\0", false),
            ("a near branch to a stub", b"\x0f\x84\x01\0\0\0\xc3\xff\x25\0\0\0\0", false),
            ("a stub after a call", b"\xe8\x02\0\0\0\xff\xe0\xc3", false),
            ("call rax", b"\xff\xd0\xc3", false),
            ("a jump outside", b"\xeb\xf0", false),
            ("a breakpoint", b"\xcc\xc3", false),
            ("no end", b"\x90", false),
        ];
        for (name, code, stays) in cases {
            assert_eq!(stays_within(code, 0), stays, "{name}");
        }
        let long = [vec![0x90; MOST_INSTRUCTIONS], vec![0xc3]].concat();
        assert_eq!([0, 1].map(|entry| stays_within(&long, entry)), [false, true]);
    }

    #[test]
    fn a_function_whose_address_is_taken_adds_its_exits() {
        // lea rdi, [the last jump]; jmp [rip + 0x100]; jmp [rip + 0x200]
        let code = b"\x48\x8d\x3d\x06\0\0\0\xff\x25\0\x01\0\0\xff\x25\0\x02\0\0";
        let passes = |entry, allowed: &[usize]| {
            only_calls(code, entry, |it| allowed.contains(&it), |_| false).is_some()
        };
        assert!(passes(0, &[0x10d, 0x213]) && passes(7, &[0x10d]));
        assert!(!passes(0, &[0x10d]) && !passes(7, &[0x213]));
    }

    #[test]
    fn the_code_after_an_inline_check_is_followed() {
        // jmp 0x1005; jmp [rip + 0x100]
        let code = b"\xe9\0\x10\0\0\xff\x25\0\x01\0\0";
        let passes =
            |import, check| only_calls(code, 0, |it| it == import, |it| it == check).is_some();
        assert!(passes(0x10b, 0x1005) && !passes(0, 0x1005) && !passes(0x10b, 0));
    }
}
