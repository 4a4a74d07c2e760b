//! Joins the instructions that shuffle a 64-bit value into one.
//!
//! PTX shuffles only 32 bits, so each step of a reduction of doubles takes the value apart, shuffles both
//! halves and puts them together again. Without this, `dot` of `bench/kernels.c` takes a quarter longer.

use crate::{Definition, Function, Instruction, Module, Operand};

/// The instructions that take the value apart, shuffle it and put it together.
const PARTS: usize = 8;

struct Code<'a> {
    text: &'a str,
    function: &'a Function,
    /// How often each register is mentioned.
    mentions: Vec<u32>,
}

impl Module {
    /// Replaces the parts of each 64-bit shuffle by one [instruction](Instruction::is_wide_shuffle).
    pub fn join_shuffles(&mut self) {
        for symbol in &mut self.symbols {
            if let Definition::Function(function) = &mut symbol.definition {
                join_halves(&self.text, function);
            }
        }
    }
}

fn join_halves(text: &str, function: &mut Function) {
    let mut code = Code { text, function, mentions: Vec::new() };
    if !function.instructions.iter().any(|it| code.opcode(it).starts_with("shfl")) {
        return;
    }
    code.mentions = vec![0; function.registers.len()];
    let operands = function.instructions.iter().flat_map(|it| &it.operands);
    for operand in operands.chain(&function.parameters).chain(&function.results) {
        operand.visit(&mut |operand| {
            if let Operand::Register(register) = *operand {
                code.mentions[register as usize] += 1;
            }
        });
    }
    let mut is_target = vec![false; function.instructions.len() + 1];
    function.labels.iter().for_each(|label| is_target[*label as usize] = true);
    let is_straight = |start: &usize| !is_target[start + 1..].iter().take(PARTS - 1).any(|it| *it);
    let joined: Vec<_> = (0..function.instructions.len())
        .map(|start| code.joined(Some(start).filter(is_straight)?))
        .collect();

    let (mut places, mut parts_left) = (Vec::new(), 0);
    for (instruction, joined) in std::mem::take(&mut function.instructions).into_iter().zip(joined)
    {
        places.push(function.instructions.len() as u32);
        if parts_left > 0 {
            parts_left -= 1;
        } else {
            parts_left = if joined.is_some() { PARTS - 1 } else { 0 };
            function.instructions.push(joined.unwrap_or(instruction));
        }
    }
    places.push(function.instructions.len() as u32);
    function.labels.iter_mut().for_each(|label| *label = places[*label as usize]);
}

impl Code<'_> {
    fn opcode(&self, instruction: &Instruction) -> &str {
        &self.text[instruction.opcode.start as usize..instruction.opcode.end as usize]
    }

    /// Whether an operand is a register of so many bits that is mentioned just so often, if that is given.
    fn is_register(&self, operand: &Operand, bits: u8, mentions: Option<u32>) -> bool {
        matches!(*operand, Operand::Register(register)
            if self.function.registers[register as usize].bits == bits
                && mentions.is_none_or(|it| it == self.mentions[register as usize]))
    }

    /// Splits off the one of some instructions that sets a temporary which nothing else uses. Returns it if
    /// its opcode has this start, with those before it.
    fn setting<'i>(
        &self,
        among: &'i [Instruction],
        temporary: &Operand,
        bits: u8,
        opcode: &str,
    ) -> Option<(&'i Instruction, &'i [Instruction])> {
        let sets = |it: &Instruction| match it.operands.first() {
            Some(Operand::List(halves)) => matches!(&halves[..], [low, high]
                if high == temporary && (*low == Operand::Sink || self.is_register(low, 32, Some(1)))),
            first => first == Some(temporary),
        };
        let index =
            among.iter().position(sets).filter(|_| self.is_register(temporary, bits, Some(2)))?;
        self.opcode(&among[index]).starts_with(opcode).then(|| (&among[index], &among[..index]))
    }

    /// The shuffle whose result a temporary holds in 64 bits, and the value whose half `split` has given it.
    fn half<'i>(
        &self,
        among: &'i [Instruction],
        widened: &Operand,
        split: &str,
    ) -> Option<(&'i Instruction, &'i Operand)> {
        let (widen, among) = self.setting(among, widened, 64, "cvt.u64.u32")?;
        let (shuffle, among) = self.setting(among, widen.operands.get(1)?, 32, "shfl.")?;
        let (take, _) = self.setting(among, shuffle.operands.get(1)?, 32, split)?;
        let [taken, whole] = &take.operands[..] else { return None };
        let is_plain = [(widen, "cvt.u64.u32"), (take, split)]
            .iter()
            .all(|(it, opcode)| self.opcode(it) == *opcode && it.operands.len() == 2)
            && matches!(taken, Operand::List(_)) == (split == "mov.b64")
            && matches!(shuffle.operands[0], Operand::Register(_));
        (is_plain && self.is_register(whole, 64, None)).then_some((shuffle, whole))
    }

    /// The one instruction for those from `start` on, if they are all parts of a shuffle.
    fn joined(&self, start: usize) -> Option<Instruction> {
        let parts = self.function.instructions[start..].first_chunk::<PARTS>()?;
        let [among @ .., last] = parts;
        let ("or.b64", [result, high, low]) = (self.opcode(last), &last.operands[..]) else {
            return None;
        };
        let (shift, before) = self.setting(among, high, 64, "shl.b64")?;
        let [_, high, Operand::Integer(32)] = &shift.operands[..] else { return None };
        let (high, low) =
            (self.half(before, high, "mov.b64")?, self.half(among, low, "cvt.u32.u64")?);
        let ((shuffle, whole), partners) = (high, &high.0.operands[2..]);
        let is_alike = (self.opcode(shuffle), partners, whole)
            == (self.opcode(low.0), &low.0.operands[2..], low.1);
        (is_alike && parts.iter().all(|it| it.guard.is_none())).then(|| Instruction {
            guard: None,
            opcode: shuffle.opcode.clone(),
            operands: [result, whole].into_iter().chain(partners).cloned().collect(),
            location: shuffle.location,
            is_wide_shuffle: true,
        })
    }
}
