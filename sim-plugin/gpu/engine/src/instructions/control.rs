//! What ends a basic block, and what a function does when it is entered and left.

use simrun_ptx::{Operand, Space};

use super::{B32, B64, PRED, Result, Translator};
use crate::access::{Address, LOCAL_WINDOW};
use crate::block::BARRIERS;
use crate::code::{Barrier, Call, End, Layout};
use crate::fault::AccessKind;
use crate::lanes::{Class, Slot, Value};

fn wide(index: usize) -> Slot {
    Slot { class: Class::Wide, index }
}

impl Translator<'_> {
    pub(crate) fn prologue(&mut self) -> Result {
        let (layout, function) = (self.layout, self.function);
        if layout.uses_stack {
            self.save_stack(Layout::OLD_TOP);
            self.grow_stack(
                Layout::FRAME,
                Value::Constant(layout.stack_bytes),
                layout.stack_align,
            )?;
        }
        for (parameter, rows) in function.parameters.iter().zip(&layout.parameters) {
            if let Some((register, of)) = self.register(parameter) {
                self.extract(register, wide(rows.start).into(), 0, of)?;
            } else if let Some(start) = self.place_on_stack(parameter) {
                for (offset, row) in (0..).step_by(8).zip(rows.clone()) {
                    let access = self.access(AccessKind::Write, B64, Some(Space::Local));
                    self.store(start.plus(offset), wide(row).into(), access)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn epilogue(&mut self) -> Result {
        let (layout, function) = (self.layout, self.function);
        for (result, rows) in function.results.iter().zip(&layout.results) {
            if let Some((register, of)) = self.register(result) {
                self.extract(wide(rows.start), register.into(), 0, of)?;
            } else if let Some(start) = self.place_on_stack(result) {
                for (offset, row) in (0..).step_by(8).zip(rows.clone()) {
                    let access = self.access(AccessKind::Read, B64, Some(Space::Local));
                    self.load(wide(row), start.plus(offset), access)?;
                }
            }
        }
        if layout.uses_stack && !function.is_entry {
            self.restore_stack(Layout::OLD_TOP.into())?;
        }
        Ok(())
    }

    /// The generic address of a parameter or result that is kept on the stack.
    fn place_on_stack(&mut self, operand: &Operand) -> Option<Address> {
        Some(self.address_in_own_space(operand).ok()?.plus(LOCAL_WINDOW))
    }

    /// The branch for an instruction's guard. The first target is for lanes that pass it.
    pub(crate) fn test(&mut self, [passed, failed]: [u32; 2]) -> Result<End> {
        let (register, targets) = match self.function.instructions[self.instruction as usize].guard
        {
            Some(Operand::Register(register)) => (register, [passed, failed]),
            Some(Operand::Not(register)) => (register, [failed, passed]),
            _ => return Err("a guard must be a predicate register".into()),
        };
        let predicate = self.destination(&Operand::Register(register), PRED)?.index;
        Ok(if passed == failed { End::Jump(passed) } else { End::Branch { predicate, targets } })
    }

    pub(crate) fn table_index(&mut self) -> Result<Value> {
        let [index, _] = self.operands()?;
        self.source(index, B32)
    }

    pub(crate) fn wait(&mut self, next: u32) -> Result<End> {
        if !self.name.starts_with("bar") {
            let members = self.operands.last().ok_or("a mask of lanes is missing")?;
            return Ok(End::WarpBarrier(self.source(members, B32)?, next));
        }
        self.take("cta");
        self.take("aligned");
        let wait =
            match (self.take("warp"), self.take_any(&["sync", "arrive", "red"]), self.operands) {
                (true, Some("sync"), [members]) => {
                    End::WarpBarrier(self.source(members, B32)?, next)
                }
                (false, Some("red"), [_, operands @ .., vote]) => {
                    let vote = self.source(vote, PRED)?;
                    let copy = self.temporary(PRED);
                    self.copy(copy, vote)?;
                    // The other modifiers are read when the instruction takes its result.
                    return self.block_barrier(next, operands, true, Some(copy.index));
                }
                (false, Some("sync"), operands) => {
                    self.block_barrier(next, operands, true, None)?
                }
                (false, Some("arrive"), operands @ [_, _]) => {
                    self.block_barrier(next, operands, false, None)?
                }
                _ => return self.unknown(),
            };
        self.finish()?;
        Ok(wait)
    }

    fn block_barrier(
        &mut self,
        next: u32,
        operands: &[Operand],
        waits: bool,
        vote: Option<usize>,
    ) -> Result<End> {
        let (barrier, threads) = match operands {
            [barrier] => (self.source(barrier, B32)?, Value::Constant(0)),
            [barrier, threads] => (self.source(barrier, B32)?, self.source(threads, B32)?),
            _ => return self.unknown(),
        };
        if matches!(barrier, Value::Constant(number) if number >= BARRIERS as u64) {
            return Err(format!("a block has only {BARRIERS} barriers").into());
        }
        Ok(End::Barrier(Box::new(Barrier { number: barrier, threads, waits, vote }), next))
    }

    pub(crate) fn call(&mut self, next: u32) -> Result<Call> {
        self.take("uni");
        self.finish()?;
        let (results, rest) = match self.operands {
            [Operand::List(results), rest @ ..] => (&results[..], rest),
            rest => (&[][..], rest),
        };
        // An indirect call ends in its prototype.
        let (callee, arguments) = match rest.strip_suffix(&[Operand::Sink]).unwrap_or(rest) {
            [callee] => (callee, &[][..]),
            [callee, Operand::List(arguments)] => (callee, &arguments[..]),
            _ => return self.unknown(),
        };
        let words = |this: &Self, operand: &Operand| match *operand {
            Operand::Local(local) if this.layout.offsets[local as usize].is_none() => {
                Some(this.layout.words[local as usize].clone())
            }
            _ => None,
        };
        let results = results.iter().map(|result| words(self, result)).collect::<Option<_>>();
        let results = results.ok_or("the result of a call must go to a `.param` variable")?;
        let argument = |operand| {
            if let Some(words) = words(self, operand) {
                return Ok(words);
            }
            let of = self.register(operand).map_or(B64, |(_, of)| of);
            let (value, word) = (self.source(operand, of)?, self.temporary(B64));
            self.extract(word, value, 0, of)?;
            Ok(vec![word.index])
        };
        let arguments = arguments.iter().map(argument).collect::<Result<_>>()?;
        Ok(Call { callee: self.source(callee, B64)?, arguments, results, next })
    }
}
