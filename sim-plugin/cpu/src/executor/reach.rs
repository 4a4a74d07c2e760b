//! Whether a kernel can leave its image, judged by following its jumps and calls.
//!
//! One that cannot has no way to reach libomp, whatever the image's other kernels do. So it can run on
//! any thread. Every import is reached through an indirect jump or call, and doubt counts as leaving.
//!
//! This exists for speed. Without it, the benchmark's `nowait_chain` takes 6 times as long with
//! `--isolation none` (23.3 µs against 3.9 µs), because each kernel is handed to another thread.

use std::collections::HashSet;

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

/// The search gives up after this many instructions, or about half a millisecond.
const MOST_INSTRUCTIONS: usize = 5000;

/// Whether all that can run from the offset `entry` lies in `code`.
pub fn stays_within(code: &[u8], entry: usize) -> bool {
    exits(code, entry).is_some_and(|exits| exits.is_empty())
}

/// The ways out of `code` from the offset `entry`, if all are jumps through pointers at fixed places, as
/// calls of imports are. Each is given as the pointer's offset from the start of `code`, wrapping around.
/// A function whose address is taken counts as called, since an import may call it back.
pub(crate) fn exits(code: &[u8], entry: usize) -> Option<Vec<usize>> {
    let (decoder, mut seen, mut open) = (InstDecoder::default(), HashSet::new(), vec![entry]);
    let mut exits = Vec::new();
    while let Some(at) = open.pop() {
        if !seen.insert(at) {
            continue;
        }
        let instruction = decoder
            .decode_slice(code.get(at..)?)
            .ok()
            .filter(|_| seen.len() <= MOST_INSTRUCTIONS)?;
        let next = at + instruction.len().to_const() as usize;
        let place = |operand| match instruction.operand(operand) {
            Operand::Disp { base: RegSpec::RIP, disp } => {
                Some(next.wrapping_add_signed(disp as isize))
            }
            _ => None,
        };
        match instruction.opcode() {
            Opcode::JMP if place(0).is_some() => exits.extend(place(0)),
            Opcode::LEA => {
                open.extend(place(1).filter(|it| *it < code.len()).into_iter().chain([next]))
            }
            _ => open.extend(successors(&instruction, next)?.into_iter().flatten()),
        }
    }
    Some(exits)
}

/// What can run after an instruction that ends at `next`, if that is known.
fn successors(instruction: &Instruction, next: usize) -> Option<[Option<usize>; 2]> {
    use Opcode::*;
    let target = || match instruction.operand(0) {
        Operand::ImmediateI8 { imm } => next.checked_add_signed(imm.into()),
        Operand::ImmediateI32 { imm } => next.checked_add_signed(imm as isize),
        _ => None,
    };
    match instruction.opcode() {
        RETURN | UD2 => Some([None, None]),
        JMP => Some([Some(target()?), None]),
        CALL => Some([Some(next), Some(target()?)]),
        opcode if opcode.is_jcc() => Some([Some(next), Some(target()?)]),
        // A debugger's breakpoint hides an instruction, and a fence marks a call disguised as a return.
        INT | LFENCE => None,
        CALLF | JMPF | RETF | IRET | IRETD | IRETQ | XBEGIN => None,
        LOOP | LOOPZ | LOOPNZ | JRCXZ | JECXZ => None,
        _ => Some([Some(next), None]),
    }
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
        assert_eq!(exits(code, 0), Some(vec![0x10d, 0x213]));
        assert_eq!(exits(code, 7), Some(vec![0x10d]));
    }
}
