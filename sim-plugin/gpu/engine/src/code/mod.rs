//! A function, translated: basic blocks of steps, in the order in which lanes run them.

mod flow;
mod registers;

use std::ops::Range;

pub(crate) use flow::name_of;
use flow::{Ending, Flow};
pub(crate) use registers::Layout;
use simrun_ptx::{Error, Function, Module, SymbolId};

use crate::instructions::Translator;
use crate::lanes::{Action, PerClass, Value};
use crate::program::Program;

/// From Volta on, each lane has a program counter of its own.
pub(crate) fn has_independent_lanes(module: &Module) -> bool {
    module.target >= 70
}

/// Whether a function is one of GCC's atomic operations on one or two bytes, which loads and swaps the
/// whole word that holds them.
pub(crate) fn is_atomic_on_bytes(name: &str) -> bool {
    (name.starts_with("__atomic_") || name.starts_with("__sync_"))
        && (name.ends_with("_1") || name.ends_with("_2"))
}

/// A translated function.
pub(crate) struct Code {
    pub(crate) function: SymbolId,
    pub(crate) is_kernel: bool,
    /// Whether a lane that waits in a loop lets the others of its warp go on.
    pub(crate) lanes_are_independent: bool,
    /// Whether it is the function by which LLVM's runtime starts a parallel region.
    pub(crate) starts_region: bool,
    /// The first is the entry.
    pub(crate) blocks: Vec<BasicBlock>,
    /// How many registers it needs.
    pub(crate) rows: PerClass,
    /// The wide registers in which it takes each parameter, and leaves each result.
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) results: Vec<Range<usize>>,
    /// The most that its local variables add to the stack.
    pub(crate) stack_bytes: u64,
}

/// Steps that always run together.
pub(crate) struct BasicBlock {
    /// Its place in [`Code::blocks`].
    pub(crate) index: u32,
    pub(crate) steps: Vec<Step>,
    pub(crate) end: End,
    /// The instruction that its end stands for.
    pub(crate) instruction: u32,
}

pub(crate) struct Step {
    pub(crate) action: Box<dyn Action>,
    /// The index of the instruction that it is a part of.
    pub(crate) instruction: u32,
}

/// Where lanes go after a basic block. Only a jump or a branch leads to an earlier one.
#[repr(u8)]
pub(crate) enum End {
    Jump(u32),
    /// To the first target if a predicate register is true, and otherwise to the second.
    Branch {
        predicate: usize,
        targets: [u32; 2],
    },
    Table {
        index: Value,
        targets: Vec<u32>,
    },
    Barrier(Box<Barrier>, u32),
    /// To a target, once the lanes that a mask names have come to such an end too.
    WarpBarrier(Value, u32),
    Call(Box<Call>),
    Return,
    Exit,
}

pub(crate) struct Call {
    /// The function's address.
    pub(crate) callee: Value,
    /// The caller's wide registers that hold each argument, and that take each result.
    pub(crate) arguments: Vec<Vec<usize>>,
    pub(crate) results: Vec<Vec<usize>>,
    pub(crate) next: u32,
}

/// The operands of an instruction that arrives at one of the block's barriers.
pub(crate) struct Barrier {
    pub(crate) number: Value,
    /// How many threads it is for, or zero for all.
    pub(crate) threads: Value,
    pub(crate) waits: bool,
    /// The predicate register with which the lanes vote.
    pub(crate) vote: Option<usize>,
}

impl Code {
    pub(crate) fn translate(
        program: &Program,
        id: SymbolId,
        function: &Function,
    ) -> Result<Self, Error> {
        let module = &program.linked.modules[id.module as usize];
        let flow = Flow::of(module, function).map_err(|cause| program.linked.error(id, cause))?;
        let layout =
            Layout::of(module, function, &flow).map_err(|cause| program.linked.error(id, cause))?;
        let mut translator = Translator::new(program, id, function, &layout);
        let mut blocks = Vec::with_capacity(flow.nodes.len());
        for (index, node) in (0..).zip(&flow.nodes) {
            let end = translator.basic_block(index == 0, node).map_err(|cause| {
                match function.instructions.get(translator.instruction as usize) {
                    Some(instruction) => module.error(instruction, cause),
                    None => program.linked.error(id, cause),
                }
            })?;
            let steps = std::mem::take(&mut translator.steps);
            blocks.push(BasicBlock { index, steps, end, instruction: node.last });
        }
        Ok(Self {
            function: id,
            is_kernel: function.is_entry,
            lanes_are_independent: has_independent_lanes(module),
            starts_region: ["__kmpc_parallel_51", "__kmpc_parallel_60"]
                .contains(&&*program.linked.symbol(id).name),
            blocks,
            rows: translator.rows,
            stack_bytes: layout.stack_bytes + layout.stack_align,
            parameters: layout.parameters.clone(),
            results: layout.results.clone(),
        })
    }

    /// Whether an instruction at which lanes wait does more than wait.
    pub(crate) fn exchanges_values(&self, program: &Program, instruction: u32) -> bool {
        let (module, instruction) = program.instruction(self.function, instruction);
        name_of(module, instruction) != "bar"
    }

    pub(crate) fn error(&self, program: &Program, instruction: u32, cause: &str) -> Error {
        let (module, instruction) = program.instruction(self.function, instruction);
        module.error(instruction, cause)
    }
}

impl Translator<'_> {
    fn basic_block(
        &mut self,
        is_entry: bool,
        node: &flow::Node,
    ) -> crate::instructions::Result<End> {
        if is_entry {
            self.prologue()?;
        }
        node.body.clone().try_for_each(|instruction| self.translate(instruction))?;
        self.begin(node.last);
        let next = node.successors.first().copied().unwrap_or(0);
        Ok(match node.ending {
            Ending::Jump => End::Jump(next),
            Ending::Test => self.test([next, node.successors[1]])?,
            Ending::Table => {
                End::Table { index: self.table_index()?, targets: node.successors.to_vec() }
            }
            Ending::Wait => self.wait(next)?,
            Ending::Call => End::Call(Box::new(self.call(next)?)),
            Ending::Exit => End::Exit,
            Ending::Return => {
                self.epilogue()?;
                End::Return
            }
        })
    }
}
