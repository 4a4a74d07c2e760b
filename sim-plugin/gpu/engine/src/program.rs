//! Linked modules on a GPU: the addresses of their symbols, their kernels and their code.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use rustc_hash::FxHashMap;
use simrun_ptx::{
    Definition, Function, Instruction, Linked, Module, Operand, Space, SymbolId, Variable,
};

use crate::access::window_of;
use crate::check::{Sites, is_runtime_variable};
use crate::code::Code;
use crate::fault::SourceFrame;
use crate::grid::Gpu;
use crate::library;
use crate::memory::{Memory, Usage};

/// The distance between the addresses of functions.
const FUNCTION_BYTES: usize = 16;

/// The constant memory that all the kernels of a program share.
const MAX_CONSTANT_BYTES: usize = 64 << 10;

/// Each shared variable has a slot of this many addresses, with a gap on both sides, so that an
/// access is known to be in or beside it. Addresses in the shared space must fit 32 bits.
const SHARED_SLOT: u64 = 1 << 18;
const SHARED_GAP: u64 = 1 << 14;
const SHARED_SLOTS: usize = ((1 << 32) / SHARED_SLOT) as usize;
/// The slot of the shared memory whose size the launch gives.
pub(crate) const DYNAMIC_SLOT: usize = 0;

/// The slot that an address of the shared space is in.
#[inline(always)]
pub(crate) fn shared_slot(address: u64) -> usize {
    (address / SHARED_SLOT) as usize
}

/// The address of the variable in a slot, in the shared space.
#[inline(always)]
pub(crate) fn shared_address(slot: usize) -> u64 {
    slot as u64 * SHARED_SLOT + SHARED_GAP
}

/// Why modules cannot be loaded.
#[derive(Debug)]
pub enum LoadError {
    /// They are malformed, or a symbol is missing.
    Ptx(simrun_ptx::Error),
    /// There is no room for their variables.
    Memory(io::Error),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ptx(error) => error.fmt(f),
            Self::Memory(error) => write!(f, "there is no room for the variables: {error}"),
        }
    }
}

impl std::error::Error for LoadError {}

/// Modules that have been linked and given memory. Dropping it frees their variables.
pub struct Program {
    memory: Arc<Memory>,
    pub(crate) linked: Linked,
    /// The address of each definition, in its own state space.
    addresses: FxHashMap<SymbolId, u64>,
    names: FxHashMap<String, SymbolId>,
    /// The functions in the order of their addresses, each with its code once it has been called.
    functions: Vec<(SymbolId, OnceLock<Result<Code, simrun_ptx::Error>>)>,
    first_function: u64,
    /// The name of the variable in each slot of shared memory.
    pub(crate) shared_names: Vec<Arc<str>>,
    allocations: Vec<usize>,
    /// Whether its code has the checks' steps, and what those need.
    pub is_checked: bool,
    pub(crate) sites: Sites,
    runtime_slots: Vec<bool>,
    /// In a program from GCC, the slot of shared memory that holds the tops of the warps' stacks.
    pub(crate) soft_stacks: Option<usize>,
}

impl Program {
    /// Links modules with each other and with the engine's library, and allocates their variables.
    pub fn load(gpu: &Gpu, modules: Vec<Module>) -> Result<Arc<Self>, LoadError> {
        let linked = Self::link(modules).map_err(LoadError::Ptx)?;
        let is_function = |id| matches!(linked.symbol(id).definition, Definition::Function(_));
        let defined: Vec<_> = linked.definitions().map(|(id, _)| id).collect();
        let functions =
            defined.iter().filter(|id| is_function(**id) && linked.symbol(**id).is_defined());
        let mut program = Self {
            memory: gpu.memory.clone(),
            functions: functions.map(|id| (*id, OnceLock::new())).collect(),
            linked,
            addresses: FxHashMap::default(),
            names: FxHashMap::default(),
            first_function: 0,
            shared_names: vec!["dynamic shared memory".into()],
            allocations: Vec::new(),
            is_checked: gpu.memory.is_checked(),
            sites: Sites::default(),
            runtime_slots: Vec::new(),
            soft_stacks: None,
        };
        let code_bytes = program.functions.len() * FUNCTION_BYTES;
        program.first_function = program.allocate(Usage::Code, Some(gpu.index), code_bytes, 1)?;
        let addresses = (program.first_function..).step_by(FUNCTION_BYTES);
        program.addresses.extend(program.functions.iter().map(|(id, _)| *id).zip(addresses));
        defined.iter().try_for_each(|id| program.place(*id, gpu.index))?;
        defined.iter().for_each(|id| program.initialise(*id));
        program.runtime_slots =
            program.shared_names.iter().map(|it| is_runtime_variable(it)).collect();
        program.soft_stacks = program.shared_slot_of("__nvptx_stacks");
        Ok(Arc::new(program))
    }

    /// Links modules as [`Self::load`] does. Fails if a kernel needs a symbol that nothing defines.
    pub fn link(mut modules: Vec<Module>) -> Result<Linked, simrun_ptx::Error> {
        modules.iter_mut().for_each(Module::join_shuffles);
        modules.push(library::module_for(&modules)?);
        let linked = simrun_ptx::link(modules)?;
        let kernels = linked.definitions().filter(|(_, symbol)| {
            matches!(&symbol.definition, Definition::Function(it) if it.is_entry && it.has_body)
        });
        let mut constant_bytes = 0;
        for id in linked.reachable(kernels.map(|(id, _)| id)) {
            let symbol = linked.symbol(id);
            if let Definition::Variable(variable) = &symbol.definition
                && variable.space == Space::Const
            {
                constant_bytes += variable.size;
                if constant_bytes > MAX_CONSTANT_BYTES {
                    let cause = format!(
                        "the kernels use more than the {MAX_CONSTANT_BYTES} bytes of constant memory \
                         that a GPU has"
                    );
                    return Err(linked.error(id, cause));
                }
            }
            let may_be_missing = match &symbol.definition {
                Definition::Variable(variable) => variable.space == Space::Shared,
                _ => symbol.linkage == simrun_ptx::Linkage::Weak,
            };
            if !symbol.is_defined() && !may_be_missing {
                return Err(linked.error(id, format!("nothing defines `{}`", symbol.name)));
            }
        }
        Ok(linked)
    }

    fn allocate(
        &mut self,
        usage: Usage,
        gpu: Option<u32>,
        size: usize,
        align: usize,
    ) -> Result<u64, LoadError> {
        let start = self.memory.allocate_for(usage, gpu, size, align).map_err(LoadError::Memory)?;
        self.allocations.push(start);
        Ok(start as u64)
    }

    /// Gives a symbol its name, and a variable its address.
    fn place(&mut self, id: SymbolId, gpu: u32) -> Result<(), LoadError> {
        let symbol = self.linked.symbol(id);
        if symbol.is_defined() {
            let known = self.names.entry(symbol.name.clone()).or_insert(id);
            if symbol.linkage != simrun_ptx::Linkage::Private {
                *known = id;
            }
        }
        let Definition::Variable(Variable { space, size, align, is_managed, .. }) =
            symbol.definition
        else {
            return Ok(());
        };
        let (name, gpu) = (symbol.name.as_str().into(), (!is_managed).then_some(gpu));
        let address = match space {
            Space::Shared if !symbol.is_defined() => shared_address(DYNAMIC_SLOT),
            Space::Shared if self.shared_names.len() == SHARED_SLOTS => {
                let cause = format!("a program can have {} shared variables", SHARED_SLOTS - 1);
                return Err(LoadError::Ptx(self.linked.error(id, cause)));
            }
            Space::Shared => {
                self.shared_names.push(name);
                shared_address(self.shared_names.len() - 1)
            }
            _ if !symbol.is_defined() => 0,
            Space::Const => self.allocate(Usage::Constant(name), gpu, size, align)?,
            _ => self.allocate(Usage::Variable(name), gpu, size, align)?,
        };
        self.addresses.insert(id, address);
        Ok(())
    }

    fn initialise(&self, id: SymbolId) {
        let Some(variable) = self.variable_of(id).filter(|it| !it.initial.is_empty()) else {
            return;
        };
        let mut bytes = variable.initial.clone();
        for relocation in &variable.relocations {
            let target = self.linked.resolve(id.module, relocation.symbol);
            let window = if relocation.is_generic { self.window_of(target) } else { 0 };
            let address = (self.address_of(target) + window).wrapping_add_signed(relocation.addend);
            let field = &mut bytes[relocation.bytes.clone()];
            field.copy_from_slice(&(address >> relocation.shift).to_le_bytes()[..field.len()]);
        }
        if let Some(view) = self.memory.view(self.address_of(id) as usize, bytes.len()) {
            // SAFETY: the view has this many bytes, and no kernel knows of them yet.
            unsafe { view.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    pub(crate) fn variable_of(&self, id: SymbolId) -> Option<&Variable> {
        match &self.linked.symbol(id).definition {
            Definition::Variable(variable) => Some(variable),
            _ => None,
        }
    }

    fn function_of(&self, id: SymbolId) -> Option<&Function> {
        match &self.linked.symbol(id).definition {
            Definition::Function(function) => Some(function),
            _ => None,
        }
    }

    /// A symbol's address in its own state space. A weak symbol that nothing defines is null.
    pub(crate) fn address_of(&self, id: SymbolId) -> u64 {
        self.addresses.get(&id).copied().unwrap_or(0)
    }

    /// What makes that address generic.
    pub(crate) fn window_of(&self, id: SymbolId) -> u64 {
        self.variable_of(id).map_or(0, |variable| window_of(variable.space))
    }

    /// The addresses of a global or constant variable.
    pub fn variable(&self, name: &str) -> Option<Range<usize>> {
        let id = *self.names.get(name)?;
        let (size, start) = (self.variable_of(id)?.size, self.address_of(id) as usize);
        (self.window_of(id) == 0).then_some(start..start + size)
    }

    /// The kernel with a name.
    pub fn kernel(self: &Arc<Self>, name: &str) -> Option<Kernel> {
        let id = *self.names.get(name)?;
        let function = self.function_of(id).filter(|function| function.is_entry)?;
        let mut end = 0usize;
        let parameters = function.parameters.iter().map(|parameter| {
            let (size, align) = match parameter {
                Operand::Local(local) => {
                    let Variable { size, align, .. } = function.locals[*local as usize];
                    (size, align)
                }
                _ => (8, 8),
            };
            let start = end.next_multiple_of(align);
            end = start + size;
            start..end
        });
        let (mut shared, mut static_shared_bytes) = (vec![None; 1], 0usize);
        for id in self.linked.reachable([id]) {
            let slot = shared_slot(self.address_of(id));
            if let Some(&Variable { space: Space::Shared, size, align, .. }) = self.variable_of(id)
                && slot != DYNAMIC_SLOT
            {
                shared.resize(shared.len().max(slot + 1), None);
                shared[slot] = Some(size);
                static_shared_bytes = static_shared_bytes.next_multiple_of(align) + size;
            }
        }
        // Clang's environment for a kernel has its mode in the third byte.
        const MADE_SPMD: u8 = 3;
        let environment = self
            .names
            .get(&format!("{name}_kernel_environment"))
            .and_then(|id| self.variable_of(*id));
        Some(Kernel(Arc::new(KernelInfo {
            is_made_spmd: environment.is_some_and(|it| it.initial.get(2) == Some(&MADE_SPMD)),
            program: self.clone(),
            address: self.address_of(id),
            parameters: parameters.collect(),
            max_threads: function.max_threads.unwrap_or(u32::MAX).min(Kernel::MAX_THREADS),
            shared,
            static_shared_bytes,
        })))
    }

    /// Translates every function now, rather than when it is called, to find any that cannot be.
    pub fn translate_all(&self) -> Result<(), simrun_ptx::Error> {
        let addresses = (self.first_function..).step_by(FUNCTION_BYTES);
        let mut codes = addresses.map_while(|address| self.code_at(address));
        codes.try_for_each(|code| code.as_ref().map(drop).map_err(Clone::clone))
    }

    /// The code of the function at an address, if there is one.
    #[inline]
    pub(crate) fn code_at(&self, address: u64) -> Option<&Result<Code, simrun_ptx::Error>> {
        let offset = address.wrapping_sub(self.first_function) as usize;
        let index = offset.is_multiple_of(FUNCTION_BYTES).then_some(offset / FUNCTION_BYTES)?;
        let (id, code) = self.functions.get(index)?;
        if let Some(code) = code.get() {
            return Some(code);
        }
        let function = self.function_of(*id)?;
        Some(code.get_or_init(|| Code::translate(self, *id, function)))
    }

    /// Whether a slot of shared memory holds the state of a device runtime.
    #[inline]
    pub(crate) fn is_runtime_slot(&self, slot: usize) -> bool {
        self.runtime_slots.get(slot).copied().unwrap_or(false)
    }

    /// The slot of the shared variable with a name.
    pub(crate) fn shared_slot_of(&self, name: &str) -> Option<usize> {
        self.names.get(name).map(|id| shared_slot(self.address_of(*id)))
    }

    pub(crate) fn is_library(&self, module: u32) -> bool {
        module as usize == self.linked.modules.len() - 1
    }

    /// An instruction of a translated function, with its module.
    pub(crate) fn instruction(&self, function: SymbolId, index: u32) -> (&Module, &Instruction) {
        let instructions = self.function_of(function).map_or(&[][..], |it| &it.instructions);
        (&self.linked.modules[function.module as usize], &instructions[index as usize])
    }

    /// Where an instruction comes from: the inlined calls first, and the function itself last. The
    /// library's functions have no frames, since they stand for the call.
    pub(crate) fn source_of(&self, function: SymbolId, instruction: u32) -> Vec<SourceFrame> {
        if self.is_library(function.module) {
            return Vec::new();
        }
        let module = &self.linked.modules[function.module as usize];
        let instructions = self.function_of(function).map_or(&[][..], |it| &it.instructions);
        // What a function does on entry has no instruction, and counts as its first line.
        let mut later = instructions.iter().skip(instruction as usize);
        let index = later.find_map(|instruction| instruction.location);
        let location = |index: u32| &module.locations[index as usize];
        let locations =
            std::iter::successors(index.map(location), |it| it.inlined_at.map(location));
        let mut frames: Vec<_> = locations
            .map(|location| SourceFrame {
                function: None,
                file: module.files.get(&location.file).filter(|_| location.line > 0).cloned(),
                line: location.line,
                column: location.column,
            })
            .collect();
        let outermost = frames.pop().unwrap_or_default();
        let function = Some(self.linked.symbol(function).name.clone());
        frames.push(SourceFrame { function, ..outermost });
        frames
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.allocations.iter().for_each(|start| _ = self.memory.free(*start));
    }
}

/// A kernel. It keeps its program loaded.
#[derive(Clone)]
pub struct Kernel(pub(crate) Arc<KernelInfo>);

pub(crate) struct KernelInfo {
    pub(crate) program: Arc<Program>,
    pub(crate) address: u64,
    parameters: Vec<Range<usize>>,
    max_threads: u32,
    /// The size of the variable in each slot of shared memory, if the kernel can reach it.
    pub(crate) shared: Vec<Option<usize>>,
    static_shared_bytes: usize,
    /// Whether LLVM has rewritten it so that all threads run the code that one was to run.
    pub(crate) is_made_spmd: bool,
}

impl Kernel {
    /// The most threads in a block of any kernel.
    pub const MAX_THREADS: u32 = 1024;

    /// Where each parameter lies in [`crate::Launch::parameters`].
    pub fn parameters(&self) -> &[Range<usize>] {
        &self.0.parameters
    }

    /// The most threads in one of its blocks.
    pub fn max_threads(&self) -> u32 {
        self.0.max_threads
    }

    /// The size of the shared variables that it can reach.
    pub fn static_shared_bytes(&self) -> usize {
        self.0.static_shared_bytes
    }
}
