//! What the checks know of an instruction that accesses memory, from the code around it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use simrun_ptx::{Function, Instruction, Module, Operand, SymbolId};
use simrun_sys::lock;

use crate::code::{has_independent_lanes, name_of};
use crate::fault::AccessKind;

/// How many instructions away the parts of one statement are looked for.
const NEARBY: usize = 16;

/// A load, a store or an atomic operation.
pub(crate) struct Site {
    /// Its number in its program, from 1.
    pub(super) number: u32,
    pub(super) function: SymbolId,
    pub(super) instruction: u32,
    pub(crate) kind: AccessKind,
    /// A volatile access counts, since that is what clang 19 makes of an atomic one. So does the load
    /// that starts a loop around a compare-and-swap.
    pub(crate) is_atomic: bool,
    /// Whether its thread looks at what it has read. If not, it cannot have waited for anything.
    pub(crate) has_result: bool,
    /// Whether it acquires without a fence after it. Every read-modify-write does: LLVM's locks and
    /// reductions rely on that.
    pub(crate) acquires: bool,
    /// Whether it releases without a fence before it. It does if a fence follows at once, which is
    /// where clang puts the one for `release` and `seq_cst`.
    pub(crate) releases: bool,
    /// Whether its lanes never run apart for good. In GCC's code a whole warp is one thread.
    pub(crate) is_lockstep: bool,
    /// Whether it belongs to a compiler's device runtime, whose own races are meant.
    pub(crate) is_runtime: bool,
    /// Whether it is a mistake for it to read undefined bytes. It is none to copy a struct.
    pub(super) uses_value: bool,
    /// Whether it has stored where its thread had just loaded from.
    pub(super) is_update: AtomicBool,
    /// The number that an observer has given it.
    pub(super) observers_number: OnceLock<usize>,
}

impl Site {
    pub(super) const NUMBER_BITS: u32 = 18;

    pub(super) fn note_update(&self) {
        // Most of the time it has been noted, and the cores should not fight over the cache line.
        if !self.is_update.load(Relaxed) {
            self.is_update.store(true, Relaxed);
        }
    }
}

/// The sites of a program's functions that have been called so far.
#[derive(Default)]
pub(crate) struct Sites(Mutex<Vec<Arc<Site>>>);

impl Sites {
    /// Sites beyond the last number share it, and cannot be told apart as the earlier of two accesses.
    const LAST: u32 = (1 << Site::NUMBER_BITS) - 1;

    pub(crate) fn add(&self, site: Site) -> Arc<Site> {
        let mut sites = lock(&self.0);
        let site = Arc::new(Site { number: Self::LAST.min(sites.len() as u32 + 1), ..site });
        sites.push(site.clone());
        site
    }

    pub(super) fn get(&self, number: u32) -> Option<Arc<Site>> {
        lock(&self.0).get(number as usize - 1).filter(|_| number < Self::LAST).cloned()
    }
}

/// Whether a shared variable is the state of a device runtime. Its code is often inlined into a
/// kernel, so this is known only by name. The stack on which LLVM puts a team's variables is not.
pub(crate) fn is_runtime_variable(name: &str) -> bool {
    const PARTS: [&str; 14] = [
        "IsSPMDMode",
        "ompx",
        "__kmpc_",
        "__openmp_nvptx_",
        "KernelEnvironmentPtr",
        "KernelLaunchEnvironmentPtr",
        "SharedMemVariableSharingSpace",
        "ThreadDST",
        "_ZL3Cnt",
        "nvptx_",
        "__gomp_",
        "__oacc_bcast",
        "__worker_red",
        "__vector_red",
    ];
    PARTS.iter().any(|part| name.contains(part))
}

fn is_runtime_function(module: &Module, name: &str) -> bool {
    const PREFIXES: [&str; 7] =
        ["__kmpc_", "_ZN4ompx", "omp_", "gomp_", "GOMP_", "GOACC_", "__nvptx_"];
    let is_in_libgomp = module.files.values().any(|path| path.contains("-nvptx/libgomp/"));
    is_in_libgomp || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The register and the offset of an address that has them.
fn base_and_offset(operand: &Operand) -> Option<(u32, i64)> {
    match operand {
        Operand::Address(base, offset) if let Operand::Register(base) = **base => {
            Some((base, *offset))
        }
        _ => None,
    }
}

/// What one pass over a function finds out.
pub(crate) struct Analysis<'m> {
    module: &'m Module,
    function: &'m Function,
    id: SymbolId,
    pub(crate) is_lockstep: bool,
    pub(crate) is_runtime: bool,
    /// For each register, the instructions that read it, each with the index of that operand.
    readers: FxHashMap<u32, Vec<(&'m Instruction, usize)>>,
    /// For each register that is the base of an address, its offset if that is always the same.
    offsets: FxHashMap<u32, Option<i64>>,
    /// The source lines that have a compare-and-swap, and the addresses that those are on.
    swapping_lines: FxHashSet<Option<[u32; 2]>>,
    swapped: FxHashSet<(u32, i64)>,
}

impl<'m> Analysis<'m> {
    pub(crate) fn of(module: &'m Module, id: SymbolId, function: &'m Function) -> Self {
        let (readers, offsets, swapping_lines, swapped) = Default::default();
        let mut this = Self {
            module,
            function,
            id,
            is_lockstep: !has_independent_lanes(module),
            is_runtime: is_runtime_function(module, &module.symbols[id.index as usize].name),
            readers,
            offsets,
            swapping_lines,
            swapped,
        };
        function.instructions.iter().for_each(|instruction| this.add(instruction));
        this
    }

    fn add(&mut self, instruction: &'m Instruction) {
        // GCC calls a function for a swap of fewer than four bytes.
        let is_swap = |name: &str| {
            name.contains("_compare_and_swap_") || name.starts_with("__atomic_compare_exchange")
        };
        if self.has(instruction, "cas") || self.callee(instruction).is_some_and(is_swap) {
            self.swapping_lines.insert(self.line(instruction));
            self.swapped.extend(instruction.operands.get(1).and_then(base_and_offset));
        }
        for (index, operand) in instruction.operands.iter().enumerate() {
            if let Some((base, offset)) = base_and_offset(operand) {
                let only = self.offsets.entry(base).or_insert(Some(offset));
                *only = only.filter(|only| *only == offset);
            }
            if index > 0 || matches!(operand, Operand::Address(..)) {
                operand.visit(&mut |operand| {
                    if let &Operand::Register(register) = operand {
                        self.readers.entry(register).or_default().push((instruction, index));
                    }
                });
            }
        }
    }

    fn has(&self, instruction: &Instruction, modifier: &str) -> bool {
        self.module.opcode(instruction).split('.').any(|it| it == modifier)
    }

    /// The function that an instruction calls by name.
    fn callee(&self, instruction: &Instruction) -> Option<&'m str> {
        let operands =
            instruction.operands.iter().filter(|_| name_of(self.module, instruction) == "call");
        operands.take(2).find_map(|operand| match operand {
            Operand::Symbol(symbol) => Some(&*self.module.symbols[*symbol as usize].name),
            _ => None,
        })
    }

    fn line(&self, instruction: &Instruction) -> Option<[u32; 2]> {
        let location = self.module.locations[instruction.location? as usize];
        Some([location.file, location.line])
    }

    fn following(&self, index: u32) -> impl Iterator<Item = &'m Instruction> {
        self.function.instructions[index as usize + 1..].iter().take(NEARBY)
    }

    /// The site for an instruction, without its number. `data` is the register that a load writes.
    pub(crate) fn site(&self, index: u32, kind: AccessKind, data: &Operand, size: u64) -> Site {
        let instruction = &self.function.instructions[index as usize];
        let has_any = |modifiers: &[&str]| modifiers.iter().any(|it| self.has(instruction, it));
        let is_swapped = || {
            base_and_offset(&instruction.operands[1]).is_some_and(|it| self.swapped.contains(&it))
        };
        let starts_swap = kind == AccessKind::Read
            && (self.swapping_lines.contains(&self.line(instruction)) || is_swapped());
        // GCC opens a lock with a fence and a plain store.
        let unlocks = kind == AccessKind::Write && self.is_lockstep && self.follows_fence(index);
        let is_atomic = unlocks
            || kind == AccessKind::Update
            || has_any(&["volatile", "relaxed", "acquire", "release"]);
        Site {
            number: 0,
            function: self.id,
            instruction: index,
            kind,
            is_atomic: is_atomic || starts_swap,
            has_result: kind != AccessKind::Write
                && matches!(data, Operand::Register(it) if self.readers.contains_key(it)),
            acquires: kind == AccessKind::Update || has_any(&["acquire"]),
            releases: has_any(&["release", "acq_rel"])
                || is_atomic && !self.is_runtime && self.precedes_fence(index),
            is_lockstep: self.is_lockstep,
            is_runtime: self.is_runtime,
            uses_value: !self.is_runtime
                && match kind {
                    AccessKind::Read => self.uses_value(index, data, size),
                    // These two may only be replacing what was there.
                    _ => !has_any(&["exch", "cas"]),
                },
            is_update: AtomicBool::new(false),
            observers_number: OnceLock::new(),
        }
    }

    /// Whether the same statement has had a fence since its last access to memory.
    fn follows_fence(&self, index: u32) -> bool {
        let (earlier, rest) = self.function.instructions.split_at(index as usize);
        let same_statement =
            earlier.iter().rev().take(NEARBY).take_while(|it| self.line(it) == self.line(&rest[0]));
        let mut names = same_statement.map(|it| name_of(self.module, it));
        names.find(|name| !["mov", "cvta", "add"].contains(name)) == Some("membar")
    }

    /// Whether a fence comes before any other access to memory that threads can share.
    fn precedes_fence(&self, index: u32) -> bool {
        let line = self.line(&self.function.instructions[index as usize]);
        let mut same_statement = self.following(index).take_while(|it| self.line(it) == line);
        let verdict =
            same_statement.find_map(|instruction| match name_of(self.module, instruction) {
                "membar" | "fence" => Some(true),
                "call" => Some(self.callee(instruction) == Some("__kmpc_flush")),
                "atom" | "red" | "bar" | "barrier" | "ret" => Some(false),
                _ => None,
            });
        verdict.unwrap_or(false)
    }

    /// Whether a load is that of the loop by which GCC's OpenACC hands a whole frame, word by word, to
    /// the other lanes or workers. The loop counts down, and only shuffles or stores each word.
    fn copies_frame(&self, index: u32) -> bool {
        let instructions = &self.function.instructions[(index as usize).saturating_sub(1)..];
        let [before, _, after, ..] = instructions else { return false };
        name_of(self.module, before) == "add"
            && matches!(&before.operands[..], [count, old, Operand::Integer(step)] if count == old && *step as i32 == -1)
            && matches!(self.module.opcode(after), "mov.b64" | "st.u64")
    }

    fn uses_value(&self, index: u32, data: &Operand, size: u64) -> bool {
        let (load, &Operand::Register(register)) =
            (&self.function.instructions[index as usize], data)
        else {
            return false;
        };
        let mut flow = Flow::default();
        if self.is_lockstep && self.copies_frame(index) {
            return false;
        } else if !self.follow(register, Change::None, &mut flow) {
            return true;
        }
        let Some((base, offset)) = base_and_offset(&load.operands[1]) else {
            // A variable is named by its symbol.
            let is_stored_back = |(to, change): &(&Operand, Change)| {
                **to == load.operands[1] && *change == Change::Masked
            };
            return flow.change > Change::None && !flow.stores.iter().any(is_stored_back);
        };
        let distance = |address: &Operand| {
            base_and_offset(address).filter(|it| it.0 == base).map(|it| it.1.abs_diff(offset))
        };
        // A bit-field is set by masking its whole word and storing that back.
        let is_stored_back = |(to, change): &(&Operand, Change)| {
            *change == Change::Masked && distance(to).is_some_and(|it| it < 4)
        };
        // The pieces of a struct's copy share a line and a column.
        let is_another_piece = |it: &&Instruction| {
            name_of(self.module, it) == "ld"
                && it.location.is_some()
                && it.location == load.location
                && it.operands.get(1).and_then(distance) > Some(0)
        };
        let mut nearby = self.function.instructions[(index as usize).saturating_sub(NEARBY)..]
            .iter()
            .take(2 * NEARBY);
        if flow.stores.iter().any(is_stored_back) || nearby.any(|it| is_another_piece(&it)) {
            return false;
        }
        // A struct is also copied in vectors, in bytes, or from several offsets of one address. The last
        // goes for the frame of an unoptimised function too, which copies all its variables about.
        let is_single = self.offsets[&base].is_some() && size > 1 && load.operands[0] == *data;
        flow.change > Change::None || !flow.stores.is_empty() && is_single
    }

    /// Follows a loaded value, which has undergone `change`, to where it is stored or selected. Returns
    /// false if it is compared, is an address or an argument, or is stored after arithmetic.
    fn follow(&self, register: u32, change: Change, flow: &mut Flow<'m>) -> bool {
        // A register may be written more than once, and so lead back to itself.
        if !flow.registers.insert((register, change)) {
            return true;
        }
        flow.change = flow.change.max(change);
        let readers = self.readers.get(&register).map_or(&[][..], |it| it);
        flow.registers.len() < NEARBY && readers.iter().all(|&(reader, index)| {
            let next = match (name_of(self.module, reader), index) {
                ("selp", 1 | 2) => return true,
                ("st", 1) => {
                    flow.stores.push((&reader.operands[0], change));
                    return change < Change::Computed;
                }
                ("and", _) if matches!(reader.operands.last(), Some(Operand::Integer(_))) => Change::Masked,
                ("mov" | "shl" | "shr" | "or" | "bfi" | "prmt", _) => Change::Shifted,
                ("cvt", _) if !self.module.opcode(reader).contains(".f") => Change::Shifted,
                ("cvt" | "add" | "sub" | "mul" | "mad" | "fma" | "neg", _) => Change::Computed,
                _ => return false,
            };
            matches!(reader.operands[0], Operand::Register(result) if self.follow(result, change.max(next), flow))
        })
    }
}

/// The most that has been done to a loaded value.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Change {
    #[default]
    None,
    /// Its bits have been moved, or joined with others.
    Shifted,
    /// Some of its bits have been cleared.
    Masked,
    Computed,
}

/// What becomes of a loaded value.
#[derive(Default)]
struct Flow<'m> {
    /// The addresses at which it is stored, each with its change on the way there.
    stores: Vec<(&'m Operand, Change)>,
    /// The greatest change on any way.
    change: Change,
    registers: FxHashSet<(u32, Change)>,
}
