//! Joins the symbols of several modules.

use rustc_hash::FxHashMap;

use crate::{Definition, Error, Linkage, Module, Symbol};

/// A symbol among linked modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SymbolId {
    /// An index of [`Linked::modules`].
    pub module: u32,
    /// An index of that module's symbols.
    pub index: u32,
}

/// Modules in which each symbol is known by its one definition.
///
/// A symbol that no module defines is known by its first declaration. It is no error here, since the
/// engine has functions of its own.
#[derive(Debug)]
pub struct Linked {
    /// The modules, in the order given.
    pub modules: Vec<Module>,
    /// What each symbol of each module has been resolved to.
    resolved: Vec<Vec<SymbolId>>,
}

/// Links modules. Fails if two of them define a symbol that is not weak.
pub fn link(modules: Vec<Module>) -> Result<Linked, Error> {
    let mut linked = Linked { modules, resolved: Vec::new() };
    let rank = |symbol: &Symbol| if symbol.is_defined() { symbol.linkage } else { Linkage::Extern };
    let mut chosen = FxHashMap::<&str, SymbolId>::default();
    for (id, symbol) in linked.all().filter(|(_, symbol)| rank(symbol) != Linkage::Private) {
        let rival = chosen.entry(&symbol.name).or_insert(id);
        match (rank(linked.symbol(*rival)), rank(symbol)) {
            (Linkage::Visible, Linkage::Visible) if *rival != id => {
                return Err(linked.error(id, "another module defines this name too"));
            }
            (earlier, later) if later > earlier => *rival = id,
            _ => {}
        }
    }
    let public = |id: SymbolId| match linked.symbol(id) {
        symbol if rank(symbol) == Linkage::Private => id,
        symbol => chosen[&*symbol.name],
    };
    let mut resolved = vec![Vec::new(); linked.modules.len()];
    for (id, _) in linked.all() {
        let mut target = public(id);
        if let Definition::Alias(index) = linked.symbol(target).definition {
            target = public(SymbolId { index, ..target });
            if !matches!(linked.symbol(target).definition, Definition::Function(_)) {
                return Err(linked.error(id, "an alias must name a function"));
            }
        }
        resolved[id.module as usize].push(target);
    }
    linked.resolved = resolved;
    Ok(linked)
}

impl Linked {
    fn all(&self) -> impl Iterator<Item = (SymbolId, &Symbol)> {
        (0..).zip(&self.modules).flat_map(|(module, it)| {
            (0..).zip(&it.symbols).map(move |(index, symbol)| (SymbolId { module, index }, symbol))
        })
    }

    /// Each symbol that others are resolved to. None is an alias.
    pub fn definitions(&self) -> impl Iterator<Item = (SymbolId, &Symbol)> {
        self.all().filter(|(id, _)| self.resolve(id.module, id.index) == *id)
    }

    /// What a module means by one of its symbols.
    pub fn resolve(&self, module: u32, index: u32) -> SymbolId {
        self.resolved[module as usize][index as usize]
    }

    /// A symbol, as its module has it.
    pub fn symbol(&self, id: SymbolId) -> &Symbol {
        &self.modules[id.module as usize].symbols[id.index as usize]
    }

    /// The symbols that a symbol's code or initial value mentions.
    pub fn references(&self, id: SymbolId) -> impl Iterator<Item = SymbolId> {
        let (code, data) = match &self.symbol(id).definition {
            Definition::Function(function) => (&function.references[..], &[][..]),
            Definition::Variable(variable) => (&[][..], &variable.relocations[..]),
            Definition::Alias(_) => Default::default(),
        };
        let indices = code.iter().copied().chain(data.iter().map(|relocation| relocation.symbol));
        indices.map(move |index| self.resolve(id.module, index))
    }

    /// The symbols that can be reached from `roots` through references, and the roots themselves.
    pub fn reachable(&self, roots: impl IntoIterator<Item = SymbolId>) -> Vec<SymbolId> {
        let mut found: Vec<_> = roots.into_iter().collect();
        let mut seen: rustc_hash::FxHashSet<_> = found.iter().copied().collect();
        let mut next = 0;
        while let Some(&id) = found.get(next) {
            found.extend(self.references(id).filter(|it| seen.insert(*it)));
            next += 1;
        }
        found
    }

    /// An error that names a symbol's declaration and its line.
    pub fn error(&self, id: SymbolId, cause: impl Into<String>) -> Error {
        Error::at(&self.modules[id.module as usize].text, self.symbol(id).offset, cause)
    }
}
