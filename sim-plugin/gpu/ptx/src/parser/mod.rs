//! The parser, and what it reads outside functions: directives, variables and their initial values.

mod function;
mod tokens;

use rustc_hash::FxHashMap;
use tokens::{Result, Token, Tokens};

use crate::{Definition, Error, Kind, Linkage, Location, Module, Operand, Relocation};
use crate::{Space, Symbol, Type, Variable};

/// The size of the largest text that is read.
pub const MAX_MODULE_BYTES: usize = 256 << 20;
/// How deep scopes, lists and initial values may nest.
pub const MAX_NESTING: usize = 64;
/// The size of the largest variable, which is far more than a GPU has.
const MAX_VARIABLE_BYTES: usize = 1 << 40;
/// The size of the largest parameter, which is all that CUDA allows a kernel.
const MAX_PARAMETER_BYTES: usize = 32 << 10;

/// Reads a module.
pub fn parse(text: impl Into<String>) -> std::result::Result<Module, Error> {
    let text = text.into();
    if text.len() > MAX_MODULE_BYTES {
        let cause = format!("the module is larger than {} MiB", MAX_MODULE_BYTES >> 20);
        return Err(Error::at(&text, 0, cause));
    }
    let mut parser = Parser {
        tokens: Tokens::new(&text),
        module: Module::default(),
        symbols: FxHashMap::default(),
        locations: FxHashMap::default(),
        copied_items: 0,
    };
    parser.module().map_err(|error| *error)?;
    let module = parser.module;
    Ok(Module { text, ..module })
}

struct Parser<'t> {
    tokens: Tokens<'t>,
    module: Module,
    /// The symbols that have been declared outside functions.
    symbols: FxHashMap<&'t str, u32>,
    /// The latest location with each file, line and column. That is how `inlined_at` names one.
    locations: FxHashMap<[u32; 3], u32>,
    /// The total length of the named lists that have been used as operands.
    copied_items: usize,
}

/// What a declaration says before its first name, such as `.align 8 .v2 .u32`.
#[derive(Clone, Copy)]
struct Element {
    of: Type,
    /// The length of a vector, or 1.
    count: usize,
    align: usize,
    is_managed: bool,
}

impl<'t> Parser<'t> {
    fn module(&mut self) -> Result<()> {
        self.tokens.expect(".version")?;
        self.tokens.literal()?;
        self.tokens.expect(".target")?;
        let target = self.tokens.text.strip_prefix("sm_").unwrap_or_default();
        let Ok(target) = target.trim_end_matches(['a', 'f']).parse() else {
            return self.tokens.expected("a target such as sm_80");
        };
        self.module.target = target;
        self.tokens.advance();
        while self.tokens.accept(",") {
            self.tokens.name()?;
        }
        if !(self.tokens.accept(".address_size") && self.tokens.accept("64")) {
            return self.tokens.fail("only `.address_size 64` is supported");
        }
        while self.tokens.token != Token::End {
            self.statement()?;
        }
        Ok(())
    }

    fn statement(&mut self) -> Result<()> {
        if self.annotation()? {
            return Ok(());
        }
        if self.tokens.accept(".section") {
            // Sections hold debug information, which is read only if it is needed.
            let (name, start) = (self.tokens.text, self.tokens.offset());
            self.tokens.skip_past('}')?;
            self.module.debug_information.add_section(name, start..self.tokens.offset());
            return Ok(());
        }
        if self.tokens.accept(".alias") {
            let alias = self.symbol()?;
            self.tokens.expect(",")?;
            self.module.symbols[alias as usize].definition = Definition::Alias(self.symbol()?);
            return self.tokens.expect(";");
        }
        let linkage = self.tokens.accept_directive(|name| match name {
            "extern" => Some(Linkage::Extern),
            "weak" | "common" => Some(Linkage::Weak),
            "visible" => Some(Linkage::Visible),
            _ => None,
        });
        let linkage = linkage.unwrap_or(Linkage::Private);
        if matches!(self.tokens.text, ".entry" | ".func") {
            return self.function(linkage);
        }
        if !matches!(self.tokens.text, ".global" | ".const" | ".shared") {
            return self.tokens.expected("a function or a global, constant or shared variable");
        }
        self.variables(|parser, name, offset, variable| {
            parser.declare(name, offset, linkage, Definition::Variable(variable))
        })
    }

    /// Reads a directive that may stand anywhere and declares nothing. Says whether one was there.
    fn annotation(&mut self) -> Result<bool> {
        if self.tokens.accept(".file") {
            let number = self.tokens.count()?;
            let mut path = self.tokens.quoted()?;
            if self.tokens.token == Token::Text {
                // The first text was the folder.
                let path_in_folder = std::path::Path::new(&path).join(self.tokens.quoted()?);
                path = path_in_folder.to_string_lossy().into();
            }
            while self.tokens.accept(",") {
                self.tokens.literal()?;
            }
            self.module.files.insert(number, path);
        } else if self.tokens.accept(".pragma") {
            self.tokens.skip_past(';')?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Reads what follows `.loc`, and returns the index of the location.
    fn location(&mut self) -> Result<u32> {
        let place = |tokens: &mut Tokens<'_>| -> Result<[u32; 3]> {
            Ok([tokens.count()?, tokens.count()?, tokens.count()?])
        };
        let key @ [file, line, column] = place(&mut self.tokens)?;
        let mut inlined_at = None;
        while self.tokens.accept(",") {
            if self.tokens.accept("inlined_at") {
                inlined_at = self.locations.get(&place(&mut self.tokens)?).copied();
            } else {
                self.tokens.expect("function_name")?;
                self.tokens.advance();
                self.tokens.addend()?;
            }
        }
        let index = self.module.locations.len() as u32;
        self.module.locations.push(Location { file, line, column, inlined_at });
        self.locations.insert(key, index);
        Ok(index)
    }

    /// Reads the name of a symbol that has been declared.
    fn symbol(&mut self) -> Result<u32> {
        let Some(&symbol) = self.symbols.get(self.tokens.text) else {
            return self.tokens.expected("the name of a declared function or variable");
        };
        self.tokens.advance();
        Ok(symbol)
    }

    fn add_symbol(&mut self, symbol: Symbol) -> u32 {
        self.module.symbols.push(symbol);
        self.module.symbols.len() as u32 - 1
    }

    /// Declares a symbol outside functions. A definition replaces an earlier declaration.
    fn declare(
        &mut self,
        name: &'t str,
        offset: usize,
        linkage: Linkage,
        definition: Definition,
    ) -> Result<u32> {
        let symbol = Symbol { name: name.into(), linkage, offset, definition };
        let Some(&index) = self.symbols.get(name) else {
            let index = self.add_symbol(symbol);
            self.symbols.insert(name, index);
            return Ok(index);
        };
        let earlier = &mut self.module.symbols[index as usize];
        if symbol.is_defined() {
            if earlier.is_defined() {
                return self.tokens.fail_at(offset, format!("`{name}` is defined twice"));
            }
            *earlier = symbol;
        }
        Ok(index)
    }

    fn element(&mut self) -> Result<Element> {
        let (mut of, mut count, mut align, mut is_managed) = (None, 1, None, false);
        loop {
            if self.tokens.accept(".align") {
                let bytes: usize = self.tokens.count()?;
                if !bytes.is_power_of_two() || bytes > 1 << 30 {
                    return self.tokens.fail("an alignment must be a power of two up to 1 GiB");
                }
                // After `.ptr`, it is the alignment of what a parameter points to.
                align = align.or(of.is_none().then_some(bytes));
            } else if self.tokens.accept(".attribute") {
                ["(", ".managed", ")"].iter().try_for_each(|it| self.tokens.expect(it))?;
                is_managed = true;
            } else if self.tokens.accept(".ptr") {
                self.tokens.accept_directive(Space::named);
            } else if self.tokens.accept(".v2") {
                count = 2;
            } else if self.tokens.accept(".v4") {
                count = 4;
            } else if self.tokens.accept(".f16x2") {
                of = Some(Type { kind: Kind::Bits, bits: 32 });
            } else if let Some(named) = self.tokens.accept_directive(Type::named) {
                of = Some(named);
            } else {
                let Some(of) = of else { return self.tokens.expected("a supported type") };
                let align = align.unwrap_or(of.bytes() * count);
                return Ok(Element { of, count, align, is_managed });
            }
        }
    }

    /// Reads the lengths that follow a variable's name.
    fn variable(&mut self, space: Space, element: Element) -> Result<Variable> {
        let mut size = element.of.bytes() * element.count;
        while self.tokens.accept("[") {
            let length = if self.tokens.text == "]" { 0 } else { self.tokens.count()? };
            size = size.saturating_mul(length);
            if size > MAX_VARIABLE_BYTES {
                return self.tokens.fail("the variable is larger than 1 TiB");
            }
            if space == Space::Param && size > MAX_PARAMETER_BYTES {
                return self.tokens.fail("the parameter is larger than 32 KiB");
            }
            self.tokens.expect("]")?;
        }
        let (Element { align, is_managed, .. }, initial, relocations) = (element, vec![], vec![]);
        Ok(Variable { space, size, align, is_managed, initial, relocations })
    }

    /// Reads a statement that declares variables. `declare` is given each one's name and offset,
    /// and returns its symbol, or any number for a variable that can have no initial value.
    fn variables(
        &mut self,
        mut declare: impl FnMut(&mut Self, &'t str, usize, Variable) -> Result<u32>,
    ) -> Result<()> {
        let Some(space) = self.tokens.accept_directive(Space::named) else {
            return self.tokens.expected("a supported directive");
        };
        let element = self.element()?;
        loop {
            let (offset, name) = (self.tokens.offset(), self.tokens.name()?);
            let mut variable = self.variable(space, element)?;
            // It is declared first, since its value may hold its own address.
            let symbol = declare(self, name, offset, variable.clone())?;
            if matches!(space, Space::Global | Space::Const) && self.tokens.accept("=") {
                self.initial_value(element.of, &mut variable, 0)?;
                if variable.size == 0 {
                    variable.size = variable.initial.len();
                } else if variable.initial.len() > variable.size {
                    return self.tokens.fail_at(offset, "the value is larger than its variable");
                }
                self.module.symbols[symbol as usize].definition = Definition::Variable(variable);
            }
            if !self.tokens.accept(",") {
                return self.tokens.expect(";");
            }
        }
    }

    /// Appends an element, or a list of them, to a variable's initial bytes.
    fn initial_value(&mut self, of: Type, variable: &mut Variable, depth: usize) -> Result<()> {
        if self.tokens.accept("{") {
            if depth > 0 {
                // A short inner list would have to be padded to its dimension. No compiler writes one.
                return self.tokens.fail("nested lists of initial values are not supported");
            }
            while !self.tokens.accept("}") {
                self.initial_value(of, variable, depth + 1)?;
                if self.tokens.text != "}" {
                    self.tokens.expect(",")?;
                }
            }
            return Ok(());
        }
        let bytes = variable.initial.len()..variable.initial.len() + of.bytes();
        let mut bits = 0;
        if self.tokens.token == Token::Word {
            variable.relocations.push(self.relocation(bytes)?);
        } else {
            match self.tokens.literal()? {
                // `0xFF00(name)` is one byte of an address.
                Operand::Integer(mask) if mask != 0 && self.tokens.accept("(") => {
                    let shift = mask.trailing_zeros();
                    variable.relocations.push(Relocation { shift, ..self.relocation(bytes)? });
                    self.tokens.expect(")")?;
                }
                literal if let Some(value) = literal.literal(of) => bits = value,
                _ => return self.tokens.fail("this value does not suit the variable's type"),
            }
        }
        variable.initial.extend(&bits.to_le_bytes()[..of.bytes()]);
        Ok(())
    }

    fn relocation(&mut self, bytes: std::ops::Range<usize>) -> Result<Relocation> {
        let is_generic = self.tokens.accept("generic");
        if is_generic {
            self.tokens.expect("(")?;
        }
        let symbol = self.symbol()?;
        if is_generic {
            self.tokens.expect(")")?;
        }
        Ok(Relocation { bytes, symbol, addend: self.tokens.addend()?, is_generic, shift: 0 })
    }
}
