//! Where a function keeps its registers, parameters and local variables.
//!
//! PTX gives nearly every value a register of its own, and a wide register takes 256 bytes of a
//! warp. To stay in the processor's cache, registers that are never needed at the same time share a
//! row. The variables that carry arguments and results are kept in wide registers too.

use std::ops::Range;

use simrun_ptx::{Function, Kind, Module, Operand, Space, Type};

use super::flow::{Ending, Flow, name_of};
use crate::access::Stacks;
use crate::lanes::{Class, PerClass, Slot};

/// The most rows of one class that a function can need at once.
const MAX_ROWS: usize = 1 << 16;

pub(crate) struct Layout {
    /// The row of each register.
    pub(crate) registers: Vec<Slot>,
    /// The wide rows of each local that is a parameter, eight bytes to a row.
    pub(crate) words: Vec<Vec<usize>>,
    /// The offset in the stack frame of each local that lies there.
    pub(crate) offsets: Vec<Option<u64>>,
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) results: Vec<Range<usize>>,
    /// The rows that all this takes.
    pub(crate) rows: PerClass,
    /// The size and alignment of the stack frame.
    pub(crate) stack_bytes: u64,
    pub(crate) stack_align: u64,
    /// Whether it changes the stack's top, which it must then restore.
    pub(crate) uses_stack: bool,
}

/// When a register or parameter is needed, in steps of the flow's order.
#[derive(Clone)]
struct Lifetime {
    during: Range<usize>,
    /// The first and the last node that mention it.
    nodes: [usize; 2],
    /// Whether its first mention gives it a new value.
    starts_afresh: bool,
}

impl Class {
    pub(crate) fn of(of: Type) -> Self {
        match of {
            Type { kind: Kind::Predicate, .. } => Self::Flag,
            Type { bits: 64, .. } => Self::Wide,
            _ => Self::Narrow,
        }
    }
}

impl Layout {
    /// The carry of extended arithmetic.
    pub(crate) const CARRY: Slot = Slot { class: Class::Flag, index: 0 };
    /// The top of the stack when the function was entered, and the start of its frame.
    pub(crate) const OLD_TOP: Slot = Slot { class: Class::Wide, index: 0 };
    pub(crate) const FRAME: Slot = Slot { class: Class::Wide, index: 1 };

    pub(crate) fn of(module: &Module, function: &Function, flow: &Flow) -> Result<Self, String> {
        let mut layout = Self {
            registers: function
                .registers
                .iter()
                .map(|of| Slot { class: Class::of(*of), index: 0 })
                .collect(),
            words: vec![Vec::new(); function.locals.len()],
            offsets: vec![None; function.locals.len()],
            parameters: Vec::new(),
            results: Vec::new(),
            rows: [1, 0, 2],
            stack_bytes: 0,
            stack_align: 8,
            uses_stack: false,
        };
        layout.parameters = layout.place_signature(function, &function.parameters)?;
        layout.results = layout.place_signature(function, &function.results)?;
        layout.place_on_stack(module, function);
        layout.share_rows(function, lifetimes(module, function, flow))?;
        Ok(layout)
    }

    fn new_rows(&mut self, class: Class, count: usize) -> Result<Range<usize>, String> {
        let rows = &mut self.rows[class as usize];
        *rows += count;
        if *rows > MAX_ROWS {
            return Err(format!("the function needs more than {MAX_ROWS} registers at once"));
        }
        Ok(*rows - count..*rows)
    }

    /// Gives parameters or results rows of their own, where a caller finds them.
    fn place_signature(
        &mut self,
        function: &Function,
        list: &[Operand],
    ) -> Result<Vec<Range<usize>>, String> {
        let place = |operand: &Operand| {
            let Operand::Local(local) = *operand else { return self.new_rows(Class::Wide, 1) };
            let rows =
                self.new_rows(Class::Wide, function.locals[local as usize].size.div_ceil(8))?;
            self.words[local as usize] = rows.clone().collect();
            Ok(rows)
        };
        list.iter().map(place).collect()
    }

    /// Lays out the local variables, and the parameters whose addresses are taken.
    fn place_on_stack(&mut self, module: &Module, function: &Function) {
        let mut is_on_stack: Vec<_> =
            function.locals.iter().map(|it| it.space == Space::Local).collect();
        for instruction in &function.instructions {
            let name = name_of(module, instruction);
            self.uses_stack |= name == "alloca";
            if let ("mov" | "cvta", [_, source]) = (name, &instruction.operands[..]) {
                source.visit(&mut |operand| {
                    if let Operand::Local(local) = *operand {
                        // Only the function's own parameters and results have rows so far.
                        is_on_stack[local as usize] |= !self.words[local as usize].is_empty();
                    }
                });
            }
        }
        for (index, local) in
            function.locals.iter().enumerate().filter(|(index, _)| is_on_stack[*index])
        {
            // A parameter is copied to the stack in whole words.
            let unit = if local.space == Space::Param { 8 } else { 1 };
            let (size, align) =
                (local.size.next_multiple_of(unit) as u64, local.align.max(unit) as u64);
            let offset = self.stack_bytes.next_multiple_of(align);
            self.offsets[index] = Some(offset);
            // A frame that is too large for any stack only has to stay so.
            self.stack_bytes = (offset + size).min(2 * Stacks::MAX_BYTES);
            (self.stack_align, self.uses_stack) = (self.stack_align.max(align), true);
        }
    }

    /// Gives rows to the registers and to the parameters of calls, by a linear scan.
    fn share_rows(
        &mut self,
        function: &Function,
        lifetimes: Vec<Option<Lifetime>>,
    ) -> Result<(), String> {
        let mut events: Vec<_> = (lifetimes.into_iter().enumerate())
            .filter_map(|(item, lifetime)| Some((item, lifetime?.during)))
            .flat_map(|(item, during)| [(during.start, true, item), (during.end, false, item)])
            .collect();
        events.sort_unstable();
        let own_rows = self.rows[Class::Wide as usize];
        let mut free: [Vec<usize>; 3] = Default::default();
        for (_, is_start, item) in events {
            let local = item.checked_sub(function.registers.len());
            let class = if local.is_some() { Class::Wide } else { self.registers[item].class };
            let free = &mut free[class as usize];
            let mut take = |layout: &mut Self| match free.pop() {
                Some(row) => Ok::<_, String>(row),
                None => Ok(layout.new_rows(class, 1)?.start),
            };
            match (local, is_start) {
                (None, true) => self.registers[item].index = take(self)?,
                (None, false) => free.push(self.registers[item].index),
                (Some(local), true) if self.words[local].is_empty() => {
                    let count = function.locals[local].size.div_ceil(8);
                    self.words[local] = (0..count).map(|_| take(self)).collect::<Result<_, _>>()?;
                }
                (Some(_), true) => {}
                (Some(local), false) => {
                    free.extend(self.words[local].iter().filter(|row| **row >= own_rows))
                }
            }
        }
        Ok(())
    }
}

/// The lifetime of each register, and after them of each local, if it is used and is a parameter.
///
/// Outside loops, control only goes forwards, so a value lives from its first mention to its last.
/// In a loop it may be carried to the next iteration, unless one node both sets and uses it up.
fn lifetimes(module: &Module, function: &Function, flow: &Flow) -> Vec<Option<Lifetime>> {
    let mut lifetimes: Vec<Option<Lifetime>> =
        vec![None; function.registers.len() + function.locals.len()];
    let (mut now, mut starts) = (0, Vec::new());
    for (index, node) in flow.nodes.iter().enumerate() {
        starts.push(now);
        let mut mention = |now: usize, operand: &Operand, is_set: bool| {
            operand.visit(&mut |operand| {
                let item = match *operand {
                    Operand::Register(register) | Operand::Not(register) => register as usize,
                    Operand::Local(local)
                        if function.locals[local as usize].space == Space::Param =>
                    {
                        function.registers.len() + local as usize
                    }
                    _ => return,
                };
                let first = Lifetime { during: now..now, nodes: [index; 2], starts_afresh: is_set };
                let lifetime = lifetimes[item].get_or_insert(first);
                (lifetime.during.end, lifetime.nodes[1]) = (now + 1, index);
            });
        };
        if index == 0 {
            function.parameters.iter().for_each(|parameter| mention(now, parameter, true));
        }
        for instruction in node.body.clone().map(|index| &function.instructions[index as usize]) {
            now += 1;
            let Some((first, sources)) = instruction.operands.split_first() else { continue };
            sources.iter().for_each(|source| mention(now, source, false));
            let only_reads = matches!(name_of(module, instruction), "nanosleep" | "stackrestore");
            mention(now, first, !only_reads && !matches!(first, Operand::Address(..)));
        }
        now += 1;
        let last = function.instructions.get(node.last as usize);
        let operands = match (node.ending, last) {
            (Ending::Return, _) => &function.results[..],
            (Ending::Test, Some(last)) => last.guard.as_slice(),
            (Ending::Table | Ending::Wait | Ending::Call, Some(last)) => &last.operands[..],
            _ => &[],
        };
        operands.iter().for_each(|operand| mention(now, operand, false));
        now += 1;
    }
    starts.push(now);
    let mut extents = vec![None; flow.nodes.len()];
    for nodes in &flow.outer_loops {
        extents[nodes.clone()].fill(Some([starts[nodes.start], starts[nodes.end]]));
    }
    for Lifetime { during, nodes: [first, last], starts_afresh } in lifetimes.iter_mut().flatten() {
        if first != last || !*starts_afresh {
            during.start = extents[*first].map_or(during.start, |[start, _]| start);
            during.end = extents[*last].map_or(during.end, |[_, end]| end);
        }
    }
    lifetimes
}
