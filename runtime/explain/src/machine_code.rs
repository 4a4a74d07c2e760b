//! Follows one instrumented load through the x86-64 code of its function.
//!
//! The function is read once from its start, and each register and each place in memory is kept as a sum
//! of unknowns and a constant. That shows which other hooks get an address beside the load's, and what
//! happens to the loaded value up to the next jump. Jumps are not followed, so a loop counts as one round,
//! and neither is aliasing.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind, Register};

/// How many bytes of code may lie between the hooks for two pieces of one copy.
const REACH: usize = 256;

/// What becomes of a loaded value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is compared, or the result of arithmetic on it is kept.
    Used,
    /// It is stored where it came from, after some of its bits have been cleared and some set.
    StoredBack,
    /// It is only moved or chosen among others, as far as the next jump.
    Unknown,
}

pub struct Load {
    pub fate: Fate,
    /// The last byte of each other call nearby, and its first argument less the load's address if that
    /// is a constant.
    pub calls: Vec<(usize, Option<isize>)>,
}

/// A factor for each unknown. The unknown zero is the number one.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Sum(BTreeMap<usize, i64>);

impl Sum {
    fn plus(mut self, other: &Self, factor: i64) -> Self {
        for (unknown, times) in &other.0 {
            let sum = self.0.entry(*unknown).or_default();
            *sum = sum.wrapping_add(times.wrapping_mul(factor));
        }
        self.0.retain(|_, times| *times != 0);
        self
    }

    fn constant(value: i64) -> Self {
        Self::default().plus(&Self([(0, 1)].into()), value)
    }

    fn as_constant(&self) -> Option<i64> {
        self.0.keys().all(|unknown| *unknown == 0).then(|| self.0.values().sum())
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Register(Register),
    Memory(Sum),
}

/// The register of a call's first argument, and those that a call leaves as they are.
const RDI: Place = Place::Register(Register::RDI);
const CALLEE_SAVED: [Register; 7] = {
    use Register::*;
    [RBX, RSP, RBP, R12, R13, R14, R15]
};

#[derive(Clone, Default)]
struct Value {
    sum: Sum,
    /// Whether it depends on the load.
    is_loaded: bool,
}

#[derive(Default)]
struct Machine {
    values: BTreeMap<Place, Value>,
    unknowns: usize,
}

impl Machine {
    fn unknown(&mut self) -> Sum {
        self.unknowns += 1;
        Sum([(self.unknowns, 1)].into())
    }

    fn get(&mut self, place: &Place) -> &mut Value {
        let sum = self.unknown();
        self.values.entry(place.clone()).or_insert(Value { sum, is_loaded: false })
    }

    /// Where an operand of an instruction is.
    fn place(&mut self, instruction: &Instruction, operand: u32) -> Option<Place> {
        match instruction.op_kind(operand) {
            OpKind::Register => return Some(place_of(instruction.op_register(operand))),
            OpKind::Memory => {}
            _ => return None,
        }
        // The decoder has added the instruction pointer to the displacement, where that is the base.
        let base = (instruction.memory_base(), 1);
        let terms = [base, (instruction.memory_index(), instruction.memory_index_scale())];
        let terms =
            terms.into_iter().filter(|(it, _)| ![Register::None, Register::RIP].contains(it));
        let add = |sum: Sum, (register, scale): (_, u32)| {
            sum.plus(&self.get(&place_of(register)).sum, scale.into())
        };
        Some(Place::Memory(
            terms.fold(Sum::constant(instruction.memory_displacement64() as i64), add),
        ))
    }

    /// Runs an instruction. Returns whether it has read the loaded value, and the place that it has set.
    fn run(&mut self, instruction: &Instruction, name: &str) -> (bool, Option<Place>) {
        if name == "call" {
            self.values.retain(|place, _| match place {
                Place::Register(register) => CALLEE_SAVED.contains(register),
                Place::Memory(_) => true,
            });
            return (false, None);
        }
        let operands: Vec<_> =
            (0..instruction.op_count()).map(|it| self.place(instruction, it)).collect();
        let read = |(operand, place): (u32, &Option<Place>)| match (
            place,
            instruction.try_immediate(operand),
        ) {
            (Some(place), _) => self.get(place).clone(),
            (None, Ok(constant)) => Value { sum: Sum::constant(constant as i64), is_loaded: false },
            (None, Err(_)) => Value { sum: self.unknown(), is_loaded: false },
        };
        let values: Vec<_> = (0..).zip(&operands).map(read).collect();
        let is_move = name.starts_with("mov")
            || name == "lea"
            || name.starts_with('v') && !name.starts_with("vf");
        let is_zeroing = name.contains("xor") && operands.last() == operands.iter().nth_back(1);
        let sources = values.iter().skip(usize::from(is_move && !is_comparison(name)));
        let mut is_loaded = !is_zeroing && sources.clone().any(|it| it.is_loaded);
        let sum = match (name, &values[..]) {
            ("mov", [_, from]) => from.sum.clone(),
            ("add", [left, right]) => left.sum.clone().plus(&right.sum, 1),
            ("sub", [left, right]) => left.sum.clone().plus(&right.sum, -1),
            _ if is_zeroing => Sum::default(),
            ("inc", [value]) => value.sum.clone().plus(&Sum::constant(1), 1),
            ("dec", [value]) => value.sum.clone().plus(&Sum::constant(1), -1),
            ("shl", [value, by]) if let Some(by @ 0..32) = by.sum.as_constant() => {
                Sum::default().plus(&value.sum, 1 << by)
            }
            ("lea", _) if let Some(Place::Memory(address)) = operands[1].clone() => {
                // No memory is read, but the address may be arithmetic on the loaded value.
                let is_part = |it: &Value| {
                    it.sum.0.keys().any(|key| *key != 0 && address.0.contains_key(key))
                };
                let mut registers = self
                    .values
                    .iter()
                    .filter(|it| matches!(it.0, Place::Register(it) if it.is_gpr()));
                is_loaded = registers.any(|(_, it)| it.is_loaded && is_part(it));
                address
            }
            _ => self.unknown(),
        };
        let sets =
            !is_comparison(name) && !name.starts_with('j') && !matches!(name, "push" | "nop");
        let place = operands.into_iter().next().flatten().filter(|_| sets);
        self.values.extend(place.clone().map(|place| (place, Value { sum, is_loaded })));
        (is_loaded, place)
    }
}

fn place_of(register: Register) -> Place {
    Place::Register(register.full_register())
}

fn is_comparison(name: &str) -> bool {
    matches!(name, "cmp" | "test" | "bt") || name.contains("comis")
}

impl Load {
    /// The load that follows the call of a hook, whose last byte is at offset `hook` of a function.
    pub fn follow(code: &[u8], hook: usize) -> Option<Self> {
        let (mut machine, mut calls, mut address) = (Machine::default(), Vec::new(), None);
        let (mut fate, mut operations) = (Fate::Unknown, BTreeSet::new());
        let (mut has_jumped, mut is_chosen) = (false, false);
        let is_wanted = |it: &Instruction| (it.ip() as usize) < hook + REACH && !it.is_invalid();
        for instruction in
            Decoder::new(64, code, DecoderOptions::NONE).into_iter().take_while(is_wanted)
        {
            let at = instruction.next_ip() as usize;
            let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
            if name == "call" && at + REACH > hook {
                let argument = machine.get(&RDI).sum.clone();
                if at == hook + 1 {
                    machine.get(&Place::Memory(argument.clone())).is_loaded = true;
                    address = Some(argument);
                } else {
                    calls.push((at - 1, argument));
                }
            }
            let (is_loaded, place) = machine.run(&instruction, &name);
            let Some(address) = address.as_ref().filter(|_| !has_jumped) else { continue };
            has_jumped =
                name.starts_with('j') || name == "ret" || is_loaded && is_comparison(&name);
            if !is_loaded {
                continue;
            }
            let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
            if has(&["cmov", "blend", "and"]) || instruction.op_mask() != Register::None {
                // The optimiser may have computed a result that this then throws away.
                (fate, is_chosen) = (Fate::Unknown, true);
            } else if is_comparison(&name)
                || has(&["add", "sub", "mul", "div", "sqrt", "cvt", "min", "max", "lea"])
            {
                fate = if is_chosen { fate } else { Fate::Used };
            }
            operations.extend((!name.starts_with("mov")).then_some(name));
            if place == Some(Place::Memory(address.clone())) {
                let is_masked = operations == BTreeSet::from(["and".into(), "or".into()]);
                (fate, has_jumped) = (if is_masked { Fate::StoredBack } else { Fate::Used }, true);
            }
        }
        let address = address?;
        let distance =
            |argument: Sum| argument.plus(&address, -1).as_constant().map(|it| it as isize);
        Some(Self {
            fate,
            calls: calls.into_iter().map(|(call, argument)| (call, distance(argument))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
    /// `mov rdi, rbx`, a call, and `mov ebp, [rbx]`
    const LOAD: &[u8] = &[0x48, 0x89, 0xdf, 0xe8, 0, 0, 0, 0, 0x8b, 0x2b];
    /// `mov [rbx], ebp`
    const STORE: &[u8] = &[0x89, 0x2b];

    fn after_load(code: &[&[u8]]) -> Load {
        Load::follow(&[LOAD, &code.concat()].concat(), 7).unwrap()
    }

    #[test]
    fn a_value_is_followed_through_masks_arithmetic_and_choices() {
        let (and, or, add) = (&[0x83, 0xe5, 0xf0][..], &[0x83, 0xcd, 1][..], &[0x83, 0xc5, 1][..]);
        let cmove = &[0x0f, 0x44, 0xc5][..];
        assert_eq!(after_load(&[and, or, CALL, STORE]).fate, Fate::StoredBack);
        assert_eq!(after_load(&[or, STORE]).fate, Fate::Used);
        assert_eq!(after_load(&[add, and, or, STORE]).fate, Fate::Used);
        assert_eq!(after_load(&[add]).fate, Fate::Used);
        assert_eq!(after_load(&[add, cmove, add]).fate, Fate::Unknown);
    }

    #[test]
    fn the_instructions_of_avx512_hide_no_load() {
        let kmovd = &[0xc5, 0xfb, 0x92, 0xc8][..];
        let code = [kmovd, LOAD, &[0x83, 0xc5, 1]].concat();
        assert_eq!(Load::follow(&code, kmovd.len() + 7).unwrap().fate, Fate::Used);
    }

    #[test]
    fn a_calls_argument_may_be_known_to_lie_beside_the_load() {
        let (beside, elsewhere) = (&[0x48, 0x8d, 0x7b, 8][..], &[0x48, 0x8d, 0x78, 8][..]);
        assert_eq!(after_load(&[beside, CALL, elsewhere, CALL]).calls, [(18, Some(8)), (27, None)]);
    }
}
