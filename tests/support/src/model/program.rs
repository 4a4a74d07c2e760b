//! Valid C programs, and what the model says that they print.
//!
//! A step that would break a rule is left out. A word is read only where its latest value is.

use std::fmt::Write;

use proptest::collection::vec;
use proptest::prelude::*;

use super::state::POINTER_EVERY as ARRAY;
use super::{Item, Model, Modifiers, Value, WORDS, entering, leaving};

/// Two arrays on the stack, a static one, and one behind a pointer.
const PROLOGUE: &str = "long a0[6], a1[6], *a3 = malloc(sizeof a0), sum; static long a2[6];\n";

/// One statement of a program.
#[derive(Clone, Debug)]
pub enum Statement {
    /// `target enter data`
    Enter(Vec<Item>),
    /// `target exit data`
    Exit(Vec<Item>),
    /// `target update`, to the device if the flag is set and otherwise from it.
    Update(Vec<Item>, bool),
    /// `target`, with a kernel that uses its items.
    Target(Vec<Item>),
    /// `target data` around further statements.
    Data(Vec<Item>, Vec<Statement>),
    /// Code on the host that uses the arrays.
    Host,
}

/// A random statement.
pub fn statement() -> impl Strategy<Value = Statement> {
    let simple = prop_oneof![
        2 => vec(entering(), 1..4).prop_map(Statement::Enter),
        2 => vec(leaving(), 1..4).prop_map(Statement::Exit),
        2 => (vec(leaving(), 1..3), any::<bool>()).prop_map(|(it, to)| Statement::Update(it, to)),
        3 => vec(entering(), 1..4).prop_map(Statement::Target),
        1 => Just(Statement::Host),
    ]
    .boxed();
    let nested = (vec(entering(), 1..4), vec(simple.clone(), 1..5));
    prop_oneof![5 => simple, 1 => nested.prop_map(|(items, body)| Statement::Data(items, body))]
}

/// A program's source and output, as far as they have been written.
#[derive(Clone, Default)]
struct Writer {
    model: Model,
    latest: [u64; WORDS],
    writes: u64,
    source: String,
    output: String,
}

/// The source of a program with a block for each list of statements, and its output.
pub fn program(blocks: &[Vec<Statement>]) -> (String, String) {
    let mut it = Writer::default();
    it.source += "#include <omp.h>\n#include <stdio.h>\n#include <stdlib.h>\nint main(void) {\n";
    for block in blocks {
        it.model = Model::default();
        it.source += &format!("{{\n{PROLOGUE}");
        (0..WORDS).for_each(|word| it.model.host[word] = it.write(word));
        it.source += "\n";
        block.iter().for_each(|statement| it.try_statement(statement));
        for mapping in std::mem::take(&mut it.model.mappings) {
            let item = Item { words: mapping.words, modifiers: Default::default(), attach: None };
            it.directive("target exit data", &[item], |_| "map(delete".into());
        }
        it.source += "free(a3);\n}\n";
    }
    (it.source + "}\n", it.output)
}

fn name(word: usize) -> String {
    format!("a{}[{}]", word / ARRAY, word % ARRAY)
}

fn clause(it: Modifiers, kind: &str) -> String {
    let modifier = |is_set, text| if is_set { text } else { "" };
    format!("map({}{}{kind}", modifier(it.always, "always, "), modifier(it.present, "present, "))
}

fn both_ways(it: Modifiers) -> String {
    clause(it, [["alloc", "from"], ["to", "tofrom"]][usize::from(it.to)][usize::from(it.from)])
}

impl Writer {
    /// The items cut to one section of each array, which is wholly mapped or not at all.
    fn sections(&self, items: &[Item]) -> Vec<Item> {
        let mut sections = Vec::<Item>::new();
        for Item { words, modifiers, .. } in items {
            let array = words.start / ARRAY;
            let mut words = words.start..words.end.min((array + 1) * ARRAY);
            if let Some(mapped) = self.model.meeting(&words.clone()).next() {
                words = words.start.max(mapped.words.start)..words.end.min(mapped.words.end);
            }
            if !words.is_empty() && sections.iter().all(|it| it.words.start / ARRAY != array) {
                let (from, hold, implicit) = (modifiers.from && !modifiers.delete, false, false);
                let modifiers = Modifiers { from, hold, implicit, ..*modifiers };
                sections.push(Item { words, modifiers, attach: None });
            }
        }
        sections
    }

    fn directive(&mut self, directive: &str, items: &[Item], clause: impl Fn(Modifiers) -> String) {
        self.source += &format!("#pragma omp {directive}");
        for Item { words, modifiers, .. } in items {
            let (array, start, len) = (words.start / ARRAY, words.start % ARRAY, words.len());
            self.source += &format!(" {}: a{array}[{start}:{len}])", clause(*modifiers));
        }
        self.source += "\n";
    }

    fn write(&mut self, word: usize) -> Value {
        self.writes += 1;
        self.latest[word] = self.writes;
        self.source += &format!("{} = {}; ", name(word), self.writes);
        Value::Is(self.writes)
    }

    /// Code that sums the words whose latest value is on its side, and then writes every other one.
    fn work(&mut self, words: Vec<usize>, on_device: bool) {
        let mut values = if on_device { self.model.device } else { self.model.host };
        let readable = words.iter().filter(|word| values[**word] == Value::Is(self.latest[**word]));
        let terms: String = readable.clone().map(|word| format!(" + {}", name(*word))).collect();
        let sum: u64 = readable.map(|word| self.latest[*word]).sum();
        self.source += &format!("{{ sum = 0{terms}; ");
        for word in words.into_iter().skip(self.writes as usize % 2).step_by(2) {
            values[word] = self.write(word);
        }
        *(if on_device { &mut self.model.device } else { &mut self.model.host }) = values;
        self.source += "}\nprintf(\"%ld\\n\", sum);\n";
        self.output += &format!("{sum}\n");
    }

    fn try_statement(&mut self, statement: &Statement) {
        let mut next = self.clone();
        if next.statement(statement).is_some() {
            *self = next;
        }
        let word = self.source.len() % WORDS;
        let _ =
            writeln!(self.source, "printf(\"%d \", omp_target_is_present(&{}, 0));", name(word));
        let _ = write!(self.output, "{} ", u8::from(self.model.mapping_of(word).is_some()));
    }

    fn statement(&mut self, statement: &Statement) -> Option<()> {
        use Statement::*;
        let (Enter(items) | Exit(items) | Update(items, _) | Target(items) | Data(items, _)) =
            statement
        else {
            self.work((0..WORDS).collect(), false);
            return Some(());
        };
        let items = &Some(self.sections(items)).filter(|items| !items.is_empty())?;
        match statement {
            Enter(_) => {
                let kind = |it: Modifiers| clause(it, if it.to { "to" } else { "alloc" });
                self.directive("target enter data", items, kind);
                return self.model.enter(items, false).ok();
            }
            Exit(_) => self.directive("target exit data", items, |it| {
                clause(
                    it,
                    if it.delete { "delete" } else { ["release", "from"][usize::from(it.from)] },
                )
            }),
            Update(_, to_device) => {
                // Without `present`, a motion clause has no colon.
                let start = self.source.len();
                let motion = if *to_device { "to(" } else { "from(" };
                self.directive("target update", items, |it| {
                    format!("{motion}{}", if it.present { "present" } else { "" })
                });
                let line = self.source.split_off(start).replace("(: ", "(");
                self.source += &line;
                return self.model.update(items, *to_device).ok();
            }
            Data(_, body) => {
                self.model.enter(items, true).ok()?;
                self.directive("target data", items, both_ways);
                self.source += "{\n";
                body.iter().for_each(|statement| self.try_statement(statement));
                self.source += "}\n";
                // The body may have removed the region's mappings, and made others in their place.
                let is_whole =
                    |it: &Item| self.model.meeting(&it.words).all(|m| m.covers(&it.words));
                items.iter().all(is_whole).then_some(())?;
            }
            _ => {
                self.model.enter(items, true).ok()?;
                self.directive("target map(from: sum)", items, both_ways);
                self.work(items.iter().flat_map(|item| item.words.clone()).collect(), true);
            }
        }
        self.model.exit(items).ok()
    }
}
