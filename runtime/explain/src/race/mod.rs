//! Reads the source of a race between two threads of a kernel, to name its variable and its fix.
//!
//! The virtual GPU knows only addresses and instructions. This module finds the statement and the
//! variable that they stand for, and `fix` chooses the advice.

mod fix;

use std::ops::Range;

use simrun_events::findings::{Finding, KernelRace, RawFinding, SourceFrame, SourcePlace};

use crate::place::{is_users_source, locate};
use crate::source::{Source, is_name, root};
use crate::uses::{Use, UseKind};

/// The directives that give work to several teams, threads or lanes.
const PARALLEL: [&str; 8] =
    ["teams", "distribute", "parallel", "kernels", "for", "do", "loop", "simd"];

/// The clauses that give each of them its own copy of a variable.
const PRIVATE: [&str; 5] = ["private", "firstprivate", "lastprivate", "reduction", "linear"];

/// The directives that leave a statement to some of the threads, or to one at a time.
const EXCLUSIVE: [&str; 7] =
    ["master", "masked", "single", "sections", "task", "critical", "ordered"];

/// The innermost frames of a race's two accesses, of which the first is a write.
fn accesses(raw: &RawFinding) -> Option<[Option<&SourceFrame>; 2]> {
    let (own, other) = (raw.source_stack.first(), raw.other.as_ref()?.source_stack.first());
    Some(if raw.kernel_race?.writes[0] { [own, other] } else { [other, own] })
}

/// Whether a race's read is a load from GCC that is, or for all that its source says may be, atomic.
pub fn may_be_atomic_read(raw: &RawFinding) -> bool {
    let is_plain = || {
        let frame = accesses(raw)?[1]?;
        let (file, line) = (frame.file.as_ref()?, frame.line?);
        let source = Source::read(file)?;
        // Any mention of a variable with an atomic type is an atomic access.
        let is_atomic_type = |text: &str| text == "_Atomic" || text.starts_with("atomic_");
        let is_hidden = source.on_line(line).is_empty()
            || source.tokens.iter().any(|it| is_atomic_type(&it.text) || it.text == "_Pragma")
            || source.tokens[source.on_line(line)].iter().any(|it| it.directive.is_some());
        let is_atomic = || {
            let start = source.start_of_statement(source.on_line(line).start);
            let before = start.checked_sub(1).map(|at| &source.tokens[at]);
            source.has_on_line(line, "atomic") || before.is_some_and(|it| it.has(&["atomic"]))
        };
        Some(is_users_source(file) && !is_hidden && !is_atomic())
    };
    raw.kernel_race.is_some_and(|it| it.may_be_atomic_read) && is_plain() != Some(true)
}

/// Gives the finding for a race its fix, and the name of its variable if it has none.
pub fn explain(finding: &mut Finding, raw: &RawFinding) -> Option<()> {
    let [write, other] = accesses(raw)?;
    let (write, file) = (write?, write?.file.as_ref().filter(|file| is_users_source(file))?);
    let source = Source::read(
        &locate(&SourcePlace { file: file.clone(), line: 0 }, finding.stack.iter()).file,
    )?;
    let other = other.filter(|it| it.file == write.file).and_then(|it| it.line);
    let known = finding.variable.as_ref().and_then(|it| it.name.as_deref()).map(root);
    let race = Race::new(&source, raw.kernel_race?, (write.line?, write.column), other, known)?;
    finding.help = race.fix();
    if known.is_none() {
        finding.variable.get_or_insert_default().name = Some(race.name.into());
    }
    Some(())
}

/// A race, with the source that has its write.
#[derive(Clone, Copy)]
struct Race<'a> {
    source: &'a Source,
    facts: KernelRace,
    /// The variable that is written, or through which the write goes.
    name: &'a str,
    /// A token of the write, and one of the other access if that is in the same file.
    write: usize,
    other: Option<usize>,
}

impl<'a> Race<'a> {
    /// It takes the line and column of the write, and the other access's line. `known` is the variable that the runtime
    /// or the image has at the address. There is no result unless it is clear which variable is meant.
    fn new(
        source: &'a Source,
        facts: KernelRace,
        (line, column): (u32, Option<u32>),
        other_line: Option<u32>,
        known: Option<&str>,
    ) -> Option<Self> {
        let mut on_line = source.on_line(line);
        // GCC gives an atomic operation the line of its directive.
        if source.tokens[on_line.clone()].iter().any(|it| it.has(&["atomic"])) {
            on_line = on_line.start..source.end_of_expression(on_line.start);
        }
        let writes = shared_writes(source, on_line.clone());
        let mut names: Vec<_> = writes.iter().map(|it| it.name).collect();
        // A reduction's last step, which adds to the original variable, has the directive's line.
        let clauses = source.tokens[on_line.clone()].iter().flat_map(|it| it.parts());
        for (_, list) in clauses.filter(|(clause, _)| *clause == "reduction") {
            let items = list.iter().skip_while(|it| *it != ":").filter(|it| is_name(it));
            names.extend(items.map(|it| &**it));
        }
        let is_at_column =
            |it: &&Use| source.tokens.get(it.target.end).map(|it| it.column) == column;
        let name = (names.iter().copied().find(|name| Some(*name) == known))
            .or_else(|| names.first().copied().filter(|first| names.iter().all(|it| it == first)))
            .or_else(|| Some(writes.iter().find(is_at_column)?.name))?;
        let write = writes.iter().find(|it| it.name == name);
        let other = other_line.map(|line| source.on_line(line)).filter(|it| !it.is_empty());
        let (at, other) =
            (write.map_or(on_line.start, |it| it.target.start), other.map(|it| it.end - 1));
        let race = Self { source, facts, name, write: at, other };
        let is_confirmed = known == Some(name)
            || other_line
                .is_some_and(|it| it != line && source.texts(source.on_line(it)).contains(&name));
        match write {
            Some(write) if !write.is_whole() && !is_confirmed => race.unless_displaced(write),
            _ => Some(race),
        }
    }

    /// An optimiser may keep a scalar in a register and store it after the loop, with the line of some
    /// other statement. So if the loop writes a shared scalar, the race may be on that instead of on
    /// the `element` that its line writes. It is if each iteration has an element of its own.
    fn unless_displaced(self, element: &Use) -> Option<Self> {
        let source = self.source;
        let Some(rival) = self.on_shared_scalar() else { return Some(self) };
        let innermost = self.directives_around(self.write).pop()?;
        let tokens = innermost..source.end_of(innermost);
        let text = source.texts(element.target.clone());
        let is_parallel = |name: &str| {
            let uses = source.uses(name, tokens.clone());
            uses.first().is_some_and(|it| is_parallel_index(source, it.target.start))
        };
        let has_own = text.windows(3).any(
            |it| matches!(it, ["[" | "(" | ",", index, "]" | ")" | ","] if is_parallel(index)),
        );
        let uses = source.uses(self.name, tokens.clone());
        (has_own && uses.iter().all(|it| source.texts(it.target.clone()) == text)).then_some(rival)
    }

    /// The race on a scalar that the threads share and write without a guard in the same loop, if any.
    fn on_shared_scalar(&self) -> Option<Self> {
        let (source, innermost) = (self.source, self.directives_around(self.write).pop()?);
        let guards = [&EXCLUSIVE[..], &["atomic"]].concat();
        let writes = shared_writes(source, innermost..source.end_of(innermost));
        let scalars = writes.into_iter().filter(Use::is_whole);
        let mut races = scalars.map(|it| Self { name: it.name, write: it.target.start, ..*self });
        races.find(|it| {
            source.directives_around(it.write, &guards).is_empty()
                && it.sharing_directive().is_some()
        })
    }

    /// The directives around a token that share out work within its kernel, the outermost first.
    fn directives_around(&self, at: usize) -> Vec<usize> {
        let kernel = self.source.directives_around(at, &["target"]).pop().unwrap_or(0);
        let mut directives = self.source.directives_around(at, &PARALLEL);
        directives.retain(|directive| *directive >= kernel);
        directives
    }

    /// The outermost directive around the write whose teams or threads share the variable.
    fn sharing_directive(&self) -> Option<usize> {
        let (source, mut around) = (self.source, self.directives_around(self.write));
        let is_declared_in = |at: &usize| {
            let uses = source.uses(self.name, *at..source.end_of(*at));
            uses.iter().any(|it| it.kind == UseKind::Declaration && it.target.start < self.write)
        };
        let has_own_copies = |at: &usize| {
            let mut clauses = source.tokens[*at].parts().filter(|it| PRIVATE.contains(&it.0));
            is_declared_in(at) || clauses.any(|(_, list)| list.iter().any(|it| it == self.name))
        };
        let is_for_teams = |at: &usize| {
            let directive = &source.tokens[*at];
            directive.text == "omp" && !directive.has(&["parallel", "for", "do", "loop", "simd"])
        };
        // `kernels` alone takes no clause that would help, and leaves parallelism to the compiler.
        around.retain(|at| {
            !source.tokens[*at].has(&["kernels"]) || source.tokens[*at].has(&["loop"])
        });
        around.retain(|at| self.facts.crosses_teams || !is_for_teams(at));
        around.into_iter().find(|at| !has_own_copies(at))
    }
}

/// Whether a token is in the header of a loop whose iterations a directive shares out.
fn is_parallel_index(source: &Source, at: usize) -> bool {
    let Some(directive) = source.tokens[..at].iter().rposition(|it| it.directive.is_some()) else {
        return false;
    };
    let token = &source.tokens[directive];
    let collapsed =
        token.parts().find(|it| it.0 == "collapse").and_then(|it| it.1.first()?.parse().ok());
    let headers = (directive + 1..=at).filter(|at| matches!(source.text(*at), "for" | "do"));
    let is_in_header = |start: usize| match source.is_fortran {
        true => at < source.end_of_expression(start),
        false => at < source.skip(start + 1),
    };
    token.is_loop_directive() && headers.take(collapsed.unwrap_or(1)).any(is_in_header)
}

/// The writes among some tokens, without those to scalars that are plainly each thread's own.
fn shared_writes(source: &Source, tokens: Range<usize>) -> Vec<Use<'_>> {
    let is_threads_own = |found: &Use| {
        let at = found.target.start;
        let innermost = source.directives_around(at, &PARALLEL).pop().unwrap_or(at);
        let earlier = source.uses(found.name, innermost..at);
        is_parallel_index(source, at) || earlier.iter().any(|it| it.kind == UseKind::Declaration)
    };
    let uses = tokens.filter_map(|at| Some(source.use_at(at)?.0));
    uses.filter(|it| it.writes() && !(it.is_whole() && is_threads_own(it))).collect()
}
