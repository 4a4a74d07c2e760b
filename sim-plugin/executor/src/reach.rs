//! Whether a kernel can leave its image, judged by following its jumps and calls.
//!
//! One that cannot has no way to reach libomp, whatever the image's other kernels do. So it can run on
//! any thread. Every import is reached through an indirect jump or call, and doubt counts as leaving.

use std::collections::HashSet;

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand};

/// The search gives up after this many instructions, or about half a millisecond.
const MOST_INSTRUCTIONS: usize = 5000;

/// Whether all that can run from the offset `entry` lies in `code`.
pub fn stays_within(code: &[u8], entry: usize) -> bool {
    let (decoder, mut seen, mut open) = (InstDecoder::default(), HashSet::new(), vec![entry]);
    while let Some(at) = open.pop() {
        if !seen.insert(at) {
            continue;
        }
        let instruction = code.get(at..).and_then(|bytes| decoder.decode_slice(bytes).ok());
        let successors =
            instruction.and_then(|it| successors(&it, at + it.len().to_const() as usize));
        match successors {
            Some(successors) if seen.len() <= MOST_INSTRUCTIONS => {
                open.extend(successors.into_iter().flatten())
            }
            _ => return false,
        }
    }
    true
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
}
