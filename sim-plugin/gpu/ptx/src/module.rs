//! A module of PTX, as data.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Error;
use crate::frames::DebugInformation;

/// One file of PTX.
#[derive(Debug, Default)]
pub struct Module {
    /// The whole text, to which instructions refer.
    pub text: String,
    /// The compute capability that it was written for: 80 for `.target sm_80`.
    pub target: u32,
    /// The paths of its source files, by the number that `.file` gives each.
    pub files: BTreeMap<u32, String>,
    /// The places in those files that its instructions come from.
    pub locations: Vec<Location>,
    /// Its functions and variables, both defined and only declared.
    pub symbols: Vec<Symbol>,
    pub(crate) debug_information: DebugInformation,
}

impl Module {
    /// An instruction's name with its modifiers, such as `add.rn.f32`.
    pub fn opcode(&self, instruction: &Instruction) -> &str {
        &self.text[instruction.opcode.start as usize..instruction.opcode.end as usize]
    }

    /// An error that names an instruction and its line.
    pub fn error(&self, instruction: &Instruction, cause: impl Into<String>) -> Error {
        Error::at(&self.text, instruction.opcode.start as usize, cause)
    }
}

/// A place in the source, from a `.loc` directive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// A key of [`Module::files`].
    pub file: u32,
    /// The line, or zero for code that belongs to none.
    pub line: u32,
    /// The column, or zero.
    pub column: u32,
    /// The call that this code was inlined into, as an earlier index of [`Module::locations`].
    pub inlined_at: Option<u32>,
}

/// A function or a variable.
#[derive(Debug)]
pub struct Symbol {
    /// Its name in the text.
    pub name: String,
    /// How it joins the symbols of that name in other modules.
    pub linkage: Linkage,
    /// Where the text declares it, in bytes.
    pub offset: usize,
    /// What it is.
    pub definition: Definition,
}

impl Symbol {
    /// Whether this is its definition, and not only a declaration.
    pub fn is_defined(&self) -> bool {
        match &self.definition {
            Definition::Variable(_) => self.linkage != Linkage::Extern,
            Definition::Function(function) => function.has_body,
            Definition::Alias(_) => true,
        }
    }
}

/// How a symbol joins others of its name. A later variant wins over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linkage {
    /// No other module sees it.
    Private,
    /// Another module is to define it.
    Extern,
    /// `.weak` or `.common`: one of the definitions is chosen.
    Weak,
    /// It has exactly one definition.
    Visible,
}

/// What a symbol stands for.
#[derive(Debug)]
pub enum Definition {
    /// A variable in global, constant or shared memory.
    Variable(Variable),
    /// A function or a kernel.
    Function(Function),
    /// Another name for the function with this index in [`Module::symbols`].
    Alias(u32),
}

/// The type of a register, of a variable's elements or of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    /// How its bits are read.
    pub kind: Kind,
    /// How many bits it has.
    pub bits: u8,
}

/// How the bits of a [`Type`] are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `.pred`: true or false.
    Predicate,
    /// `.b32` and the like, which have no meaning of their own.
    Bits,
    /// `.u32` and the like.
    Unsigned,
    /// `.s32` and the like.
    Signed,
    /// `.f16`, `.f32` and `.f64`.
    Float,
    /// `.bf16`: the upper half of an `.f32`.
    BrainFloat,
}

impl Type {
    /// The type that a modifier names, given without its dot.
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = match name {
            "pred" => (Kind::Predicate, "8"),
            "bf16" => (Kind::BrainFloat, "16"),
            "f16" | "f32" | "f64" => (Kind::Float, &name[1..]),
            _ => match name.split_at_checked(1)? {
                ("b", bits) => (Kind::Bits, bits),
                ("u", bits) => (Kind::Unsigned, bits),
                ("s", bits) => (Kind::Signed, bits),
                _ => return None,
            },
        };
        let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
        Some(Self { kind, bits })
    }

    /// Its size in memory.
    pub fn bytes(self) -> usize {
        usize::from(self.bits / 8)
    }
}

/// A state space: a kind of memory with addresses of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The device's memory.
    Global,
    /// Device memory that kernels only read.
    Const,
    /// The memory of one block.
    Shared,
    /// The stack of one thread.
    Local,
    /// The arguments and results of calls.
    Param,
}

impl Space {
    /// The space that a modifier names, given without its dot.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "const" => Self::Const,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }
}

/// A variable in memory.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Where it lies.
    pub space: Space,
    /// Its size in bytes, which is zero for an external array of unknown length.
    pub size: usize,
    /// Its alignment in bytes, a power of two.
    pub align: usize,
    /// Whether the host can use its address too.
    pub is_managed: bool,
    /// Its first bytes. The rest are zero.
    pub initial: Vec<u8>,
    /// The addresses that are to be written into those bytes.
    pub relocations: Vec<Relocation>,
}

/// An address in a variable's initial value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocation {
    /// The bytes of the variable that it fills.
    pub bytes: Range<usize>,
    /// An index of [`Module::symbols`].
    pub symbol: u32,
    /// What is added to that symbol's address.
    pub addend: i64,
    /// Whether the address is generic, rather than one in the symbol's own space.
    pub is_generic: bool,
    /// How many of the address's low bits are dropped. Packed data takes an address byte by byte.
    pub shift: u32,
}

/// A function or a kernel.
#[derive(Debug, Default)]
pub struct Function {
    /// Whether it is a kernel.
    pub is_entry: bool,
    /// Whether the module has its code, and not only its declaration.
    pub has_body: bool,
    /// What it returns. Each is a register or a local in the parameter space.
    pub results: Vec<Operand>,
    /// What it takes, in the same form.
    pub parameters: Vec<Operand>,
    /// The most threads in a block, from `.maxntid` or `.reqntid`.
    pub max_threads: Option<u32>,
    /// The types of the registers that it uses.
    pub registers: Vec<Type>,
    /// Its variables in the local and parameter spaces.
    pub locals: Vec<Variable>,
    /// The local in which LLVM has put all its variables, as an index of these, and the number in its name.
    pub depot: Option<(u32, u32)>,
    /// Its code.
    pub instructions: Vec<Instruction>,
    /// The index of the instruction that each [`Operand::Label`] stands for.
    pub labels: Vec<u32>,
    /// The symbols that its code mentions, each once, as indices of [`Module::symbols`].
    pub references: Vec<u32>,
}

/// One instruction.
#[derive(Debug)]
pub struct Instruction {
    /// The predicate of `@p` or `@!p`, as a register or its negation.
    pub guard: Option<Operand>,
    /// Where [`Module::opcode`] finds its name.
    pub opcode: Range<u32>,
    /// Its operands, the destination first.
    pub operands: Vec<Operand>,
    /// An index of [`Module::locations`].
    pub location: Option<u32>,
    /// Whether it is a `shfl` that moves 64 bits. That is no PTX, but stands for the instructions that do so.
    pub is_wide_shuffle: bool,
}

/// An operand of an instruction.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// An index of [`Function::registers`].
    Register(u32),
    /// `!p`: the opposite of a predicate register.
    Not(u32),
    /// A name that starts with `%` and is not declared, such as `%tid.x`.
    Special(Box<str>),
    /// An integer, in two's complement.
    Integer(u64),
    /// The bits of a `0f` literal.
    Single(u32),
    /// A `0d` literal or a decimal fraction.
    Double(f64),
    /// An index of [`Module::symbols`].
    Symbol(u32),
    /// An index of [`Function::locals`].
    Local(u32),
    /// An index of [`Function::labels`].
    Label(u32),
    /// `name+offset`.
    Sum(Box<Operand>, i64),
    /// `[base+offset]`.
    Address(Box<Operand>, i64),
    /// `{a, b}`, `(a, b)`, a vector register's elements, or a list of branch targets.
    List(Vec<Operand>),
    /// `a|b`: two destinations.
    Pair(Box<[Operand; 2]>),
    /// `_`: a destination that is dropped.
    Sink,
}

impl Operand {
    /// Calls `visit` for each register, symbol or other single thing in it.
    pub fn visit(&self, visit: &mut impl FnMut(&Operand)) {
        match self {
            Self::Sum(base, _) | Self::Address(base, _) => base.visit(visit),
            Self::List(operands) => operands.iter().for_each(|it| it.visit(visit)),
            Self::Pair(operands) => operands.iter().for_each(|it| it.visit(visit)),
            _ => visit(self),
        }
    }

    /// The bits of a literal as a value of some type, if it can be one.
    pub fn literal(&self, of: Type) -> Option<u64> {
        let bits = match (self, of.kind, of.bits) {
            (&Self::Integer(value), Kind::Predicate, _) => u64::from(value != 0),
            (&Self::Integer(value), Kind::Float, 32) => (value as i64 as f32).to_bits().into(),
            (&Self::Integer(value), Kind::Float, 64) => (value as i64 as f64).to_bits(),
            (&Self::Integer(value), Kind::Bits | Kind::Unsigned | Kind::Signed, _) => value,
            (&Self::Single(bits), Kind::Float | Kind::Bits, 32) => bits.into(),
            (&Self::Single(bits), Kind::Float, 64) => f64::from(f32::from_bits(bits)).to_bits(),
            (&Self::Double(value), Kind::Float, 32) => (value as f32).to_bits().into(),
            (&Self::Double(value), Kind::Float | Kind::Bits, 64) => value.to_bits(),
            _ => return None,
        };
        Some(bits & u64::MAX >> (64 - of.bits))
    }
}
