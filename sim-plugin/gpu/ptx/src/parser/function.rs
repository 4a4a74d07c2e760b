//! Reads a function: its signature, its scopes with their names, and its instructions.

use rustc_hash::FxHashMap;

use super::tokens::{Result, Token};
use super::{Element, Parser};
use crate::frames::depot_number;
use crate::{Definition, Function, Instruction, Linkage, Operand, Space, Symbol, Variable};

/// The names that one pair of braces declares.
#[derive(Default)]
struct Scope<'t> {
    names: FxHashMap<&'t str, Operand>,
    /// The families that `.reg .b32 %r<100>` declares. A member gets its register when it is first
    /// used, so that a short text cannot ask for much memory.
    families: FxHashMap<&'t str, (Family, u32)>,
    /// The instruction that each label stands before.
    labels: FxHashMap<&'t str, u32>,
    /// The names that nothing had declared when they were used, so that they must be labels. Each
    /// has its index of [`Function::labels`] and its offset in the text.
    jumps: Vec<(&'t str, u32, usize)>,
}

/// What the members of a family are.
enum Family {
    Registers(Element),
    Parameters(Variable),
}

/// A function that is being read.
#[derive(Default)]
struct Body<'t> {
    function: Function,
    /// The open scopes, the innermost last.
    scopes: Vec<Scope<'t>>,
    location: Option<u32>,
}

impl<'t> Body<'t> {
    fn scope(&mut self) -> &mut Scope<'t> {
        self.scopes.last_mut().expect("a function's own scope stays open while it is read")
    }

    fn new_register(function: &mut Function, element: Element) -> Operand {
        let first = function.registers.len() as u32;
        function.registers.extend(std::iter::repeat_n(element.of, element.count));
        match element.count as u32 {
            1 => Operand::Register(first),
            count => Operand::List((first..first + count).map(Operand::Register).collect()),
        }
    }

    fn new_local(function: &mut Function, variable: Variable) -> Operand {
        function.locals.push(variable);
        Operand::Local(function.locals.len() as u32 - 1)
    }

    fn find(&mut self, name: &'t str) -> Option<Operand> {
        let family = name.trim_end_matches(|it: char| it.is_ascii_digit());
        for scope in self.scopes.iter_mut().rev() {
            if let Some(operand) = scope.names.get(name) {
                return Some(operand.clone());
            }
            if let Some((members, count)) = scope.families.get(family)
                && name[family.len()..].parse().is_ok_and(|number: u32| number < *count)
            {
                let member = match members {
                    Family::Registers(element) => Self::new_register(&mut self.function, *element),
                    Family::Parameters(variable) => {
                        Self::new_local(&mut self.function, variable.clone())
                    }
                };
                scope.names.insert(name, member.clone());
                return Some(member);
            }
        }
        let (vector, element) = name.split_once('.').filter(|(_, element)| element.len() == 1)?;
        let index = "xyzw".find(element).or("rgba".find(element))?;
        match self.find(vector)? {
            Operand::List(elements) => elements.get(index).cloned(),
            _ => None,
        }
    }
}

impl<'t> Parser<'t> {
    pub(super) fn function(&mut self, linkage: Linkage) -> Result<()> {
        let mut body = Body { scopes: vec![Scope::default()], ..Body::default() };
        let is_entry = self.tokens.advance() == ".entry";
        body.function.results = self.signature(&mut body)?;
        let (offset, name) = (self.tokens.offset(), self.tokens.name()?);
        body.function.parameters = self.signature(&mut body)?;
        while self.tokens.token == Token::Directive {
            self.tuning(&mut body.function)?;
        }
        // It is declared first, since it may call itself.
        let declaration = Function { is_entry, ..Function::default() };
        self.declare(name, offset, linkage, Definition::Function(declaration))?;
        if self.tokens.accept(";") {
            return Ok(());
        }
        self.tokens.expect("{")?;
        self.scope(&mut body)?;
        if let Some((label, _, offset)) = body.scope().jumps.pop() {
            return self.tokens.fail_at(offset, format!("`{label}` is not declared"));
        }
        let mut function = Function { is_entry, has_body: true, ..body.function };
        function.references.sort_unstable();
        function.references.dedup();
        self.declare(name, offset, linkage, Definition::Function(function)).map(drop)
    }

    /// Reads a list of parameters or results, if one follows.
    fn signature(&mut self, body: &mut Body<'t>) -> Result<Vec<Operand>> {
        if !self.tokens.accept("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            let is_register = parser.tokens.accept(".reg");
            if !is_register {
                parser.tokens.expect(".param")?;
            }
            let (element, name) = (parser.element()?, parser.tokens.name()?);
            let operand = if is_register {
                Body::new_register(&mut body.function, element)
            } else {
                let variable = parser.variable(Space::Param, element)?;
                Body::new_local(&mut body.function, variable)
            };
            body.scope().names.insert(name, operand.clone());
            Ok(operand)
        })
    }

    /// Reads a directive between a function's parameters and its body.
    fn tuning(&mut self, function: &mut Function) -> Result<()> {
        let directive = self.tokens.text;
        match directive {
            ".maxntid" | ".reqntid" => {
                self.tokens.advance();
                let mut threads: u32 = self.tokens.count()?;
                while self.tokens.accept(",") {
                    threads = threads.saturating_mul(self.tokens.count()?);
                }
                function.max_threads = Some(threads);
            }
            ".minnctapersm" | ".maxnctapersm" | ".maxnreg" | ".maxclusterrank" => {
                self.tokens.advance();
                self.tokens.count::<u32>()?;
            }
            ".noreturn" => _ = self.tokens.advance(),
            _ if self.annotation()? => {}
            other => return self.tokens.fail(format!("`{other}` is not supported")),
        }
        Ok(())
    }

    /// Reads items with commas between them, up to and with the closing token.
    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.tokens.descend()?;
        while !self.tokens.accept(close) {
            if !items.is_empty() && !self.tokens.accept(",") {
                return self.tokens.expected(&format!("`,` or `{close}`"));
            }
            items.push(item(self)?);
        }
        self.tokens.ascend();
        Ok(items)
    }

    /// Reads statements up to and with the closing brace.
    fn scope(&mut self, body: &mut Body<'t>) -> Result<()> {
        self.tokens.descend()?;
        body.scopes.push(Scope::default());
        while !self.tokens.accept("}") {
            if self.tokens.token == Token::Directive {
                self.directive(body)?;
            } else if self.tokens.accept("{") {
                self.scope(body)?;
            } else if !self.tokens.accept(";") {
                self.label_or_instruction(body)?;
            }
        }
        let Scope { labels, jumps, .. } = body.scopes.pop().unwrap_or_default();
        for jump @ (name, index, _) in jumps {
            match labels.get(name) {
                Some(&instruction) => body.function.labels[index as usize] = instruction,
                None => body.scope().jumps.push(jump),
            }
        }
        self.tokens.ascend();
        Ok(())
    }

    fn directive(&mut self, body: &mut Body<'t>) -> Result<()> {
        if self.tokens.accept(".loc") {
            body.location = Some(self.location()?);
        } else if self.tokens.accept(".reg") {
            let element = self.element()?;
            self.list(";", |parser| {
                let name = parser.tokens.name()?;
                if parser.tokens.accept("<") {
                    body.scope()
                        .families
                        .insert(name, (Family::Registers(element), parser.tokens.count()?));
                    return parser.tokens.expect(">");
                }
                let register = Body::new_register(&mut body.function, element);
                body.scope().names.insert(name, register);
                Ok(())
            })?;
        } else if !self.annotation()? {
            self.variables(|parser, name, offset, variable| {
                if variable.space == Space::Param && parser.tokens.accept("<") {
                    // GCC declares the arguments of a call as a family.
                    let family = Family::Parameters(variable);
                    body.scope().families.insert(name, (family, parser.tokens.count()?));
                    return parser.tokens.expect(">").map(|()| 0);
                }
                let mut symbol = 0;
                let operand = if matches!(variable.space, Space::Local | Space::Param) {
                    let index = body.function.locals.len() as u32;
                    let depot = depot_number(name).filter(|_| variable.space == Space::Local);
                    body.function.depot =
                        depot.map(|number| (index, number)).or(body.function.depot);
                    Body::new_local(&mut body.function, variable)
                } else {
                    let (linkage, definition) = (Linkage::Private, Definition::Variable(variable));
                    let name = name.into();
                    symbol = parser.add_symbol(Symbol { name, linkage, offset, definition });
                    Operand::Symbol(symbol)
                };
                body.scope().names.insert(name, operand);
                Ok(symbol)
            })?;
        }
        Ok(())
    }

    fn label_or_instruction(&mut self, body: &mut Body<'t>) -> Result<()> {
        let guard = self.tokens.accept("@").then(|| self.operand(body)).transpose()?;
        let start = self.tokens.offset();
        let word = self.tokens.take(Token::Word, "an instruction")?;
        if guard.is_none() && self.tokens.accept(":") {
            return self.label(body, word, start);
        }
        let operands = self.list(";", |parser| {
            let operand = parser.operand(body)?;
            Ok(match parser.tokens.accept("|") {
                true => Operand::Pair(Box::new([operand, parser.operand(body)?])),
                false => operand,
            })
        })?;
        let opcode = start as u32..(start + word.len()) as u32;
        let instruction = Instruction {
            guard,
            opcode,
            operands,
            location: body.location,
            is_wide_shuffle: false,
        };
        body.function.instructions.push(instruction);
        Ok(())
    }

    fn label(&mut self, body: &mut Body<'t>, name: &'t str, offset: usize) -> Result<()> {
        if self.tokens.accept(".branchtargets") {
            let targets = self.list(";", |parser| {
                let (offset, label) = (parser.tokens.offset(), parser.tokens.name()?);
                Ok(Self::jump(body, label, offset))
            })?;
            body.scope().names.insert(name, Operand::List(targets));
        } else if matches!(self.tokens.text, ".callprototype" | ".calltargets") {
            // They help a compiler to make an indirect call. The engine looks at the callee itself.
            self.tokens.skip_past(';')?;
            body.scope().names.insert(name, Operand::Sink);
        } else {
            let next = body.function.instructions.len() as u32;
            if body.scope().labels.insert(name, next).is_some() {
                return self.tokens.fail_at(offset, format!("the label `{name}` is defined twice"));
            }
        }
        Ok(())
    }

    fn jump(body: &mut Body<'t>, label: &'t str, offset: usize) -> Operand {
        let index = body.function.labels.len() as u32;
        body.function.labels.push(0);
        body.scope().jumps.push((label, index, offset));
        Operand::Label(index)
    }

    fn operand(&mut self, body: &mut Body<'t>) -> Result<Operand> {
        let close = match self.tokens.text {
            "{" => "}",
            "(" => ")",
            "[" => {
                self.tokens.advance();
                let address = Operand::Address(self.term(body)?.into(), self.tokens.addend()?);
                self.tokens.expect("]")?;
                return Ok(address);
            }
            "!" => {
                self.tokens.advance();
                return match self.term(body)? {
                    Operand::Register(register) => Ok(Operand::Not(register)),
                    _ => self.tokens.fail("only a register can follow `!`"),
                };
            }
            _ => {
                return Ok(match (self.term(body)?, self.tokens.addend()?) {
                    (term, 0) => term,
                    (term, addend) => Operand::Sum(term.into(), addend),
                });
            }
        };
        self.tokens.advance();
        self.list(close, |parser| parser.operand(body)).map(Operand::List)
    }

    /// Reads a name or a number.
    fn term(&mut self, body: &mut Body<'t>) -> Result<Operand> {
        if self.tokens.token != Token::Word {
            return self.tokens.literal();
        }
        let (offset, name) = (self.tokens.offset(), self.tokens.advance());
        let symbol = || self.symbols.get(name).copied().map(Operand::Symbol);
        let operand = match body.find(name).or_else(symbol) {
            Some(operand) => operand,
            None if name == "_" => Operand::Sink,
            None if name == "WARP_SZ" => Operand::Integer(32),
            None if name.starts_with('%') => Operand::Special(name.into()),
            None => Self::jump(body, name, offset),
        };
        match &operand {
            Operand::Symbol(symbol) => body.function.references.push(*symbol),
            Operand::List(items) => {
                // A list is copied to each of its uses, which could take far more room than the text.
                self.copied_items += items.len();
                if self.copied_items > offset {
                    return self.tokens.fail("a long list of branch targets is used too often");
                }
            }
            _ => {}
        }
        Ok(operand)
    }
}
