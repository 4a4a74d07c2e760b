//! Turns instructions into steps. This file has what all kinds share: modifiers, operands, and the
//! two ways to apply a formula to lanes.
//!
//! Every modifier must be taken by the code that implements it. One that is left over makes the
//! instruction unsupported, so that none is ever ignored.

mod checks;
mod control;
mod convert;
mod float;
mod integer;
mod memory;
mod soft_stack;
mod warp;

use std::borrow::Cow;
use std::collections::BTreeMap;

use simrun_ptx::{Function, Kind, Module, Operand, SymbolId, Type};
use smallvec::SmallVec;

use crate::block::Context;
use crate::check::Analysis;
use crate::code::{Layout, Step};
use crate::lanes::{Action, Class, PerClass, Row, Scalar, Slot, Source, Value};
use crate::lanes::{index_of, lanes_of, vectorised};
use crate::program::Program;
use crate::warp::WarpState;

/// The error says what is wrong with the instruction.
pub(crate) type Result<T = ()> = std::result::Result<T, Cow<'static, str>>;

const fn bits(bits: u8) -> Type {
    Type { kind: Kind::Bits, bits }
}

pub(crate) const B32: Type = bits(32);
pub(crate) const B64: Type = bits(64);
pub(crate) const PRED: Type = Type { kind: Kind::Predicate, bits: 8 };
pub(crate) const F32: Type = Type { kind: Kind::Float, bits: 32 };
pub(crate) const F64: Type = Type { kind: Kind::Float, bits: 64 };

fn is_float(of: Type) -> bool {
    matches!(of.kind, Kind::Float | Kind::BrainFloat)
}

/// The integer that the low bits of a word stand for.
fn integer_of(word: u64, of: Type) -> i128 {
    let unused = 64 - of.bits;
    match of.kind {
        Kind::Signed => ((word << unused) as i64 >> unused).into(),
        _ => (word << unused >> unused).into(),
    }
}

/// The value of an integer type that is nearest to some number.
fn saturate(value: i128, to: Type) -> u64 {
    let least = if to.kind == Kind::Signed { -1 << (to.bits - 1) } else { 0 };
    value.clamp(least, least + (1 << to.bits) - 1) as u64
}

fn unsupported_type<T>() -> Result<T> {
    Err("the instruction is not supported with this type".into())
}

/// Translates one function.
pub(crate) struct Translator<'a> {
    program: &'a Program,
    module_index: u32,
    module: &'a Module,
    function: &'a Function,
    function_name: &'a str,
    layout: &'a Layout,
    /// It is there if the program is checked.
    analysis: Option<Analysis<'a>>,
    /// The instructions that take the address of a local variable, each with that variable's size.
    frame_variables: BTreeMap<u32, u64>,
    /// The steps of the basic block so far.
    pub(crate) steps: Vec<Step>,
    /// The rows that the function needs, with the temporaries of its most demanding instruction.
    pub(crate) rows: PerClass,
    /// The instruction that is being translated, and what is known of it.
    pub(crate) instruction: u32,
    name: &'a str,
    modifiers: SmallVec<[&'a str; 8]>,
    operands: &'a [Operand],
    /// The rows that are in use, with its temporaries.
    used_rows: PerClass,
}

macro_rules! formulas {
    ($($(#[$doc:meta])* fn $name:ident($($operand:ident: $Operand:ident),*);)*) => {$(
        $(#[$doc])*
        fn $name<$($Operand: Scalar,)* D: Scalar>(
            &mut self,
            destination: Slot,
            $($operand: Value,)*
            formula: impl Fn($($Operand),*) -> D + Send + Sync + 'static,
        ) -> Result {
            let destination = index_of::<D::Cell>(destination)?;
            $(let $operand = Source::<$Operand::Cell>::new($operand)?;)*
            self.push_vectorised::<D>(
                #[inline(always)]
                move |warp: &mut WarpState, _: &mut Context<'_>| {
                    $(let $operand = $operand.read(&warp.registers);)*
                    let row = Row::from_fn(
                        #[inline(always)]
                        |lane| formula($($Operand::from_cell($operand.0[lane])),*).into_cell(),
                    );
                    warp.registers.row_mut(destination).update(&warp.selection, &row);
                    Ok(())
                },
            );
            Ok(())
        }
    )*};
}

impl<'a> Translator<'a> {
    pub(crate) fn new(
        program: &'a Program,
        id: SymbolId,
        function: &'a Function,
        layout: &'a Layout,
    ) -> Self {
        let module = &program.linked.modules[id.module as usize];
        Self {
            program,
            module_index: id.module,
            module,
            analysis: program.is_checked.then(|| Analysis::of(module, id, function)),
            function,
            function_name: &module.symbols[id.index as usize].name,
            layout,
            frame_variables: module.frame_variables(function),
            steps: Vec::new(),
            rows: layout.rows,
            instruction: 0,
            name: "",
            modifiers: SmallVec::new(),
            operands: &[],
            used_rows: layout.rows,
        }
    }

    /// Makes an instruction the current one.
    pub(crate) fn begin(&mut self, index: u32) {
        (self.instruction, self.used_rows) = (index, self.layout.rows);
        if let Some(instruction) = self.function.instructions.get(index as usize) {
            let mut parts = self.module.opcode(instruction).split('.');
            self.name = parts.next().unwrap_or_default();
            (self.modifiers, self.operands) = (parts.collect(), &instruction.operands);
        }
    }

    /// Adds the steps of an instruction that goes on to the next one.
    pub(crate) fn translate(&mut self, index: u32) -> Result {
        self.begin(index);
        let is_float = |it: &&str| Type::named(it.trim_end_matches("x2")).is_some_and(is_float);
        match self.name {
            "add" if let Some(&size) = self.frame_variables.get(&index) => {
                self.take_address(size)?
            }
            "mov" => self.mov()?,
            "cvt" => self.cvt()?,
            "ld" | "ldu" | "st" | "atom" | "red" | "cvta" | "isspacep" | "membar" | "fence"
            | "alloca" | "stacksave" | "stackrestore" | "prefetch" | "prefetchu" => {
                self.memory()?
            }
            "shfl" | "vote" | "match" | "redux" | "activemask" | "bar" | "barrier"
            | "nanosleep" | "trap" | "brkpt" => self.collective()?,
            "setp" | "set" => self.compare()?,
            "selp" | "slct" => self.select()?,
            "library" if self.program.is_library(self.module_index) => self.library()?,
            name if float::NAMES.contains(&name) && self.modifiers.last().is_some_and(is_float) => {
                self.float()?
            }
            _ => self.integer()?,
        }
        self.finish()
    }

    fn finish(&self) -> Result {
        match self.modifiers.first() {
            Some(modifier) => {
                Err(format!("`{}` is not supported with `.{modifier}`", self.name).into())
            }
            None => Ok(()),
        }
    }

    fn unknown<T>(&self) -> Result<T> {
        Err(format!("the instruction `{}` is not supported in this form", self.name).into())
    }

    /// Takes the first modifier that `named` knows, and returns what it makes of it.
    pub(crate) fn take_with<T>(&mut self, named: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, known) =
            self.modifiers.iter().enumerate().find_map(|(at, it)| Some((at, named(it)?)))?;
        self.modifiers.remove(index);
        Some(known)
    }

    fn take_any(&mut self, modifiers: &[&str]) -> Option<&'a str> {
        self.take_with(|it| modifiers.contains(&it).then_some(it))
    }

    /// Takes a modifier, and says whether it was there.
    fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    fn take_type(&mut self) -> Result<Type> {
        match self.take_with(Type::named) {
            Some(of) => Ok(of),
            None => self.unknown(),
        }
    }

    fn operands<const N: usize>(&self) -> Result<&'a [Operand; N]> {
        self.operands
            .try_into()
            .map_err(|_| format!("`{}` takes {N} operands here", self.name).into())
    }

    /// The destination and the sources of an instruction, which must have these types.
    pub(crate) fn typed<const N: usize>(
        &mut self,
        result: Type,
        sources: [Type; N],
    ) -> Result<(Slot, [Value; N])> {
        let Some((destination, operands)) =
            self.operands.split_first().filter(|it| it.1.len() == N)
        else {
            return Err(format!("`{}` takes {} operands here", self.name, N + 1).into());
        };
        let mut values = [Value::Constant(0); N];
        for ((value, operand), of) in values.iter_mut().zip(operands).zip(sources) {
            *value = self.source(operand, of)?;
        }
        Ok((self.destination(destination, result)?, values))
    }

    /// A register that is free until the next instruction.
    fn temporary(&mut self, of: Type) -> Slot {
        let class = Class::of(of);
        let index = self.used_rows[class as usize];
        self.used_rows[class as usize] += 1;
        self.rows[class as usize] = self.rows[class as usize].max(index + 1);
        Slot { class, index }
    }

    /// Computes something into a temporary.
    fn computed(
        &mut self,
        of: Type,
        compute: impl FnOnce(&mut Self, Slot) -> Result,
    ) -> Result<Value> {
        let temporary = self.temporary(of);
        compute(self, temporary)?;
        Ok(temporary.into())
    }

    /// A register with its declared type.
    fn register(&self, operand: &Operand) -> Option<(Slot, Type)> {
        let Operand::Register(register) = *operand else { return None };
        Some((self.layout.registers[register as usize], self.function.registers[register as usize]))
    }

    fn destination(&mut self, operand: &Operand, of: Type) -> Result<Slot> {
        match self.register(operand) {
            Some((slot, own)) if own.bits == of.bits && slot.class == Class::of(of) => Ok(slot),
            Some(_) => Err("a register does not have the size of the instruction's type".into()),
            None if *operand == Operand::Sink => Ok(self.temporary(of)),
            None => Err("a destination must be a register".into()),
        }
    }

    /// The destinations of `d` or `d|p`.
    fn destinations(&mut self, operand: &Operand, of: Type) -> Result<(Slot, Option<Slot>)> {
        Ok(match operand {
            Operand::Pair(pair) => {
                (self.destination(&pair[0], of)?, Some(self.destination(&pair[1], PRED)?))
            }
            _ => (self.destination(operand, of)?, None),
        })
    }

    /// The value of an operand. Any steps that it takes to find it are added.
    fn source(&mut self, operand: &Operand, of: Type) -> Result<Value> {
        match operand {
            Operand::Register(_) => self.destination(operand, of).map(Value::from),
            &Operand::Not(register) if of == PRED => {
                let predicate = self.source(&Operand::Register(register), PRED)?;
                self.computed(PRED, |this, opposite| this.unary(opposite, predicate, |a: bool| !a))
            }
            Operand::Special(name) => self.special(name, of),
            Operand::Symbol(_) | Operand::Local(_) | Operand::Sum(..) if of.bits >= 32 => {
                let address = self.address_in_own_space(operand)?;
                self.address_value(address, of)
            }
            literal => match literal.literal(of) {
                Some(bits) => Ok(Value::Constant(bits)),
                None => Err("an operand does not suit the instruction's type".into()),
            },
        }
    }

    /// Adds a step that works on one lane at a time, or on none.
    pub(crate) fn push(&mut self, action: impl Action) {
        self.steps.push(Step { action: Box::new(action), instruction: self.instruction });
    }

    /// Adds a step that works on whole rows of some type.
    fn push_vectorised<T: Scalar>(&mut self, action: impl Action) {
        let action = if T::IS_COMMON { vectorised(action) } else { Box::new(action) };
        self.steps.push(Step { action, instruction: self.instruction });
    }

    formulas! {
        /// Adds a step that applies a cheap formula to all lanes, and keeps the active ones' results.
        fn unary(a: A);
        /// The same for two operands.
        fn binary(a: A, b: B);
        /// The same for three.
        fn ternary(a: A, b: B, c: C);
    }

    /// Adds a step that applies a rare or costly formula to the bits of each active lane in turn.
    pub(crate) fn each_lane<const N: usize>(
        &mut self,
        destination: Slot,
        sources: [Value; N],
        formula: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result {
        self.push(move |warp: &mut WarpState, _: &mut Context<'_>| {
            // Neighbours often have the same operands, and in GCC's code all lanes do.
            let mut last = None;
            for lane in lanes_of(warp.active) {
                let operands = sources.map(|source| warp.registers.get(source, lane));
                let result = match last {
                    Some((same, result)) if same == operands => result,
                    _ => formula(operands),
                };
                warp.registers.set(destination, lane, result);
                last = Some((operands, result));
            }
            Ok(())
        });
        Ok(())
    }
}
