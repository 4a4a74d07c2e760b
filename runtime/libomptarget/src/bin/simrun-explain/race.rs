//! Reads the source of a race between two threads of a kernel, to name its variable and its fix.
//!
//! The virtual GPU knows only addresses and instructions, and those look alike for a sum that lacks a
//! `reduction` and for a loop's index that lacks `private`. Each fix is therefore given only for a
//! shape of source for which it is right, and any other shape gets none.

use std::ops::Range;

use simrun_events::findings::{
    Finding, KernelRace, RawFinding, SourceFrame, SourcePlace, Variable,
};

use crate::finding::{is_users_source, locate};
use crate::pointer;
use crate::source::{Source, is_name};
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
    let known = finding.variable.as_ref().and_then(|it| it.name.as_deref()).map(pointer::root);
    let race = Race::new(&source, raw.kernel_race?, (write.line?, write.column), other, known)?;
    finding.help = race.fix();
    if known.is_none() {
        finding.variable = Some(Variable { name: Some(race.name.into()), ..Variable::default() });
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
        let Some(&innermost) = self.directives_around(self.write).last() else { return Some(self) };
        let tokens = innermost..source.end_of(innermost);
        let is_guarded =
            |at| !source.directives_around(at, &[&EXCLUSIVE[..], &["atomic"]].concat()).is_empty();
        let scalars = shared_writes(source, tokens.clone()).into_iter().filter(Use::is_whole);
        let mut rivals = scalars.map(|it| Self { name: it.name, write: it.target.start, ..self });
        let Some(rival) =
            rivals.find(|it| !is_guarded(it.write) && it.sharing_directive().is_some())
        else {
            return Some(self);
        };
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

    /// The likely fix.
    fn fix(&self) -> Option<String> {
        let (source, name) = (self.source, self.name);
        let scope = self.sharing_directive();
        let tokens = scope.map(|scope| scope..source.end_of(scope));
        let statement = self.write..source.end_of_expression(self.write);
        let uses = source.uses(name, tokens.clone().unwrap_or(statement));
        // If the other access lies elsewhere, the uses in here do not tell the whole story.
        let is_local = match (&tokens, self.other) {
            (Some(tokens), Some(other)) => tokens.contains(&other),
            // An optimiser gives the directive's line to a load that it moves out of the loop.
            (None, Some(other)) => {
                let other = &source.tokens[other];
                other.lines == source.tokens[self.write].lines || other.is_loop_directive()
            }
            (_, None) => false,
        };
        let is_update = |it: &Use| matches!(it.kind, UseKind::Update(_));
        let first = uses.first().filter(|_| is_local)?;
        if let (UseKind::Update(operator), Some(_)) = (first.kind, scope)
            && uses.iter().all(|it| it.is_whole() && it.kind == first.kind)
        {
            let sharers = if self.is_openacc() {
                "loop whose iterations"
            } else {
                "directive whose teams or threads"
            };
            return Some(format!(
                "add `reduction({operator}: {name})` to each {sharers} share `{name}`"
            ));
        }
        if uses.iter().all(is_update) {
            // In C, a maximum needs `atomic compare`, which not every compiler has.
            let is_simple = |it: &Use| {
                source.is_fortran
                    && source.text(it.target.start - 1) != ")"
                    && source.text(it.target.start - 2) != "then"
                    || !matches!(it.kind, UseKind::Update("max" | "min" | "&&" | "||"))
            };
            let atomic = self.directive("atomic");
            return uses
                .iter()
                .all(is_simple)
                .then(|| format!("put `{atomic}` before each update of `{name}`"));
        }
        let scope = scope?;
        if self.is_temporary(scope, &uses) {
            let directive = &source.tokens[scope];
            let is_listed = directive.parts().any(|(_, list)| list.iter().any(|it| it == name));
            let instead = if is_listed { ", in place of the clause that names it now" } else { "" };
            let line = directive.lines.start;
            return Some(format!("add `private({name})` to the directive at line {line}{instead}"));
        }
        self.ordering().or_else(|| self.separation(&uses))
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
        if !self.facts.crosses_teams {
            around.retain(|at| !is_for_teams(at));
        }
        around.into_iter().find(|at| !has_own_copies(at))
    }

    /// Whether each thread or iteration gives the variable a value before it uses that.
    fn is_temporary(&self, scope: usize, uses: &[Use]) -> bool {
        let (source, first) = (self.source, &uses[0]);
        let is_read =
            |it: &&Use| it.kind != UseKind::Assignment && !matches!(it.kind, UseKind::Update(_));
        let Some(read) = uses.iter().find(is_read) else { return false };
        let start = source.start_of_statement(first.target.start);
        // A value that is given under a condition may be meant for other threads. The indentation says
        // whether the first read is under that condition too.
        let indentation =
            |at: usize| source.tokens[source.on_line(source.tokens[at].lines.start).start].column;
        let is_outside = |at: usize| {
            source.tokens[at].directive.is_none() && indentation(at) < indentation(start)
        };
        let is_condition = |at: usize| matches!(source.text(at), "if" | "else" | "case");
        let is_conditional = is_condition(start)
            || (scope..start).any(is_condition) && (start..=read.target.start).any(is_outside);
        let is_exclusive = source.directives_around(start, &EXCLUSIVE).iter().any(|at| *at > scope);
        // A loop that shares out the writes leaves each thread with only a part of the values.
        let around_read = self.directives_around(read.target.start);
        let is_shared_out =
            self.directives_around(start).iter().any(|it| !around_read.contains(it));
        first.kind == UseKind::Assignment
            && !(is_conditional || is_exclusive || is_shared_out)
            && (uses.iter().all(Use::is_whole) || self.is_scratch_array(scope, uses))
    }

    /// Whether the variable is an array, of which every iteration uses the same elements.
    fn is_scratch_array(&self, scope: usize, uses: &[Use]) -> bool {
        let source = self.source;
        let declaration = source
            .uses(self.name, 0..scope)
            .into_iter()
            .rfind(|it| it.kind == UseKind::Declaration);
        let is_array = source.is_fortran
            || declaration.is_some_and(|it| {
                source.text(it.target.start + 1) == "[" && source.text(it.target.start - 1) != "*"
            });
        // The index of a sequential loop that starts at a constant is the same in every iteration.
        let is_common_index = |name: &str| {
            let uses = source.uses(name, scope..source.end_of(scope));
            uses.first().is_some_and(|it| {
                let starts_loop =
                    matches!(source.text(source.start_of_statement(it.target.start)), "for" | "do");
                starts_loop
                    && !is_parallel_index(source, it.target.start)
                    && is_constant(source, it.target.end + 1)
            })
        };
        let subscripts = |it: &Use| source.texts(it.target.start + 1..it.target.end);
        is_array && uses.iter().flat_map(subscripts).filter(|it| is_name(it)).all(is_common_index)
    }

    /// The fix for accesses in two phases of a kernel, of which the second must wait for the first.
    fn ordering(&self) -> Option<String> {
        let (source, other) = (self.source, self.other?);
        let (first, second) = (self.write.min(other), self.write.max(other));
        let [first_line, second_line] = [first, second].map(|at| source.tokens[at].lines.start);
        let [around_first, around_second] = [first, second].map(|at| self.directives_around(at));
        let common: Vec<_> = around_first
            .iter()
            .filter(|it| around_second.contains(it))
            .map(|it| &source.tokens[*it])
            .collect();
        let team =
            common.last().filter(|it| first_line != second_line && !it.is_loop_directive())?;
        if self.facts.crosses_teams {
            let are_loops = around_first.len().min(around_second.len()) > common.len();
            let teams = if self.is_openacc() { "gangs" } else { "teams" };
            return (are_loops && !common.iter().any(|it| it.is_loop_directive())).then(|| format!(
                "{teams} do not wait for each other, so put the loops of lines {first_line} and {second_line} into two kernels"
            ));
        }
        let has_barrier = source.tokens[first..second].iter().any(|it| it.has(&["barrier"]));
        let barrier = self.directive("barrier");
        (team.text == "omp" && team.has(&["parallel"]) && !has_barrier && self.facts.writes != [true; 2]).then(|| format!(
            "make the team's threads wait for each other between lines {first_line} and {second_line}, with `{barrier}` or by removing a `nowait`"
        ))
    }

    /// The fix for a loop that changes an array in place, or in which all threads set one flag.
    fn separation(&self, uses: &[Use]) -> Option<String> {
        let (source, name) = (self.source, self.name);
        let sets_flag = |it: &Use| {
            let value =
                |it: &Use| source.texts(it.target.end..source.end_of_expression(it.target.end));
            it.kind == UseKind::Assignment
                && is_constant(source, it.target.end + 1)
                && value(it) == value(&uses[0])
        };
        if uses.iter().all(sets_flag) {
            return Some(format!(
                "put `{}` before each assignment to `{name}`",
                self.directive("atomic write")
            ));
        }
        let around = self.directives_around(self.write);
        let is_in_one_loop = source.tokens[*around.last()?].is_loop_directive()
            && around == self.directives_around(self.other?);
        let mut targets =
            uses.iter().filter(|it| it.writes()).map(|it| source.texts(it.target.clone()));
        let written =
            targets.next().filter(|first| first.len() > 2 && targets.all(|it| it == *first))?;
        let reads_others =
            uses.iter().any(|it| !it.is_whole() && source.texts(it.target.clone()) != written);
        (is_in_one_loop && reads_others && self.facts.writes != [true; 2]).then(|| format!(
            "an iteration reads what another writes: if it needs the old values of `{name}`, write the new ones to a second array, and otherwise the loop cannot be parallel"
        ))
    }

    fn is_openacc(&self) -> bool {
        self.source.is_openacc_at(self.write)
    }

    /// A directive as the source would spell it.
    fn directive(&self, name: &str) -> String {
        let start = if self.source.is_fortran { "!$" } else { "#pragma " };
        format!("{start}{} {name}", if self.is_openacc() { "acc" } else { "omp" })
    }
}

/// Whether the expression that starts at a token is one literal.
fn is_constant(source: &Source, at: usize) -> bool {
    let tokens = source.texts(at..source.end_of_expression(at));
    let mut value = tokens.into_iter().take_while(|it| *it != ",");
    value.all(|it| !is_name(it) || matches!(it, "true" | "false"))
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The fix for a race whose write is on the line with `W`, and whose other access is on that with
    /// `O` or on the same. Both marks stand in comments.
    fn fix(text: &str, crosses_teams: bool, other_writes: bool) -> Option<String> {
        let source = Source::new(text, text.contains("!$"));
        let line = |mark| Some(text.lines().position(|it| it.ends_with(mark))? as u32 + 1);
        let facts =
            KernelRace { writes: [true, other_writes], crosses_teams, ..Default::default() };
        Race::new(&source, facts, (line(" W")?, None), line(" O").or(line(" W")), None)?.fix()
    }

    fn assert_fix(text: &str, actual: Option<String>, expected: &str) {
        let is_right = actual
            .as_ref()
            .map_or(expected.is_empty(), |it| !expected.is_empty() && it.contains(expected));
        assert!(is_right, "{text}\ngets {actual:?}");
    }

    #[test]
    fn the_body_of_a_loop_decides_the_fix() {
        for (body, expected) in [
            ("s += a[i]; // W", "reduction(+: s)"),
            ("if (a[i]) s--; // W", "reduction(+: s)"),
            ("s = s - a[i] * 2; // W", "reduction(+: s)"),
            ("s = a[i] * s; // W", "reduction(*: s)"),
            ("s = s && a[i] > 0; // W", "reduction(&&: s)"),
            ("s = std::max(a[i], s); // W", "reduction(max: s)"),
            ("if (a[i] > s) s = a[i]; // W", "reduction(max: s)"),
            ("if (s > a[i]) {\n  s = a[i]; // W\n}", "reduction(min: s)"),
            ("if (a[i] > s) {\n  s = a[i]; // W\n  at = i;\n}", ""),
            ("s = s * 2 + a[i]; // W", ""),
            ("s = a[i] - s; // W", ""),
            ("s += a[i]; // W\ns *= 2;", "atomic"),
            ("s += a[i]; // W\nb[i] = s;", ""),
            ("s = 0;\nfor (int k = 0; k < 4; k++) s += k; // W\na[i] = s;", "private(s)"),
            ("for (j = 0; j < 4; j++) // W\n  a[i] += j;", "private(j)"),
            ("if (a[i]) {\n  t = i; // W\n  a[i] = t;\n}", "private(t)"),
            ("if (a[i]) {\n  t = i; // W\n}\nb[i] = t;", ""),
            ("t = i;\na[i] = t; // W", "private(t)"),
            ("t = i;\nbins[t]++; // W", ""),
            ("int t = i;\nbins[t]++; // W", "#pragma omp atomic`"),
            ("last = i; // W", ""),
            ("if (a[i]) found = 1; // W", "#pragma omp atomic write"),
            ("bins[a[i]]++; // W", "#pragma omp atomic`"),
            ("*sum += a[i]; // W", "#pragma omp atomic`"),
            ("p->sum = p->sum + a[i]; // W", "#pragma omp atomic`"),
            ("b[n++] = i; // W", ""),
            ("for (int k = 0; k < 4; k++) w[k] = i; // W\na[i] = w[1];", "private(w)"),
            ("for (int k = 0; k < 4; k++) q[k] = i; // W\na[i] = q[1];", "second array"),
            ("u[i] = u[i - 1] + u[i + 1]; // W", "second array"),
            ("u[i] += u[i - 1]; // W", "second array"),
        ] {
            let text = format!(
                "double w[4], *q;\n#pragma omp target teams distribute \\\n parallel for\n\
                 for (i = 0; i < 9; i++) {{\n{body}\n}}\ns = t = 0;"
            );
            assert_fix(&text, fix(&text, true, false), expected);
        }
    }

    #[test]
    fn fortran_and_openacc_get_their_own_words() {
        for (directive, body, expected) in [
            ("omp target teams &\n!$omp& loop", "S = Max(S, a(i)) ! W", "reduction(max: s)"),
            ("omp target teams loop", "do j = 1, 4 ! W\na(i) = j\nend do", "private(j)"),
            ("omp target teams loop", "b(a(i)) = &\n b(a(i)) + 1 ! W", ""),
            ("omp target teams loop", "b(a(i)) = b(a(i)) + 1 ! W", "`!$omp atomic`"),
            ("acc parallel loop", "b(a(i)) = b(a(i)) + 1 ! W", "`!$acc atomic`"),
            ("acc parallel loop", "s = s + a(i) ! W", "each loop whose iterations"),
        ] {
            let text = format!("!${directive}\ndo i = 1, 9\n{body}\nend do\nprint *, s, b");
            assert_fix(&text, fix(&text, true, false), expected);
        }
    }

    #[test]
    fn two_phases_need_a_barrier_or_two_kernels() {
        let loops = |outer: &str, inner: &str| {
            format!(
                "#pragma omp {outer}\n{{\n#pragma omp {inner}\nfor (i = 0; i < 9; i++) a[i] = i; // W\n\
                 #pragma omp {inner}\nfor (i = 0; i < 9; i++) b[i] = a[8 - i]; // O\n}}"
            )
        };
        let by_master =
            "#pragma omp target parallel\n{\n#pragma omp master\nt = 1; // W\nb[0] = t; // O\n}";
        for (text, crosses_teams, expected) in [
            (&*loops("target teams", "distribute"), true, "two kernels"),
            (&*loops("target parallel", "for nowait"), false, "#pragma omp barrier"),
            (by_master, false, "#pragma omp barrier"),
            (by_master, true, ""),
        ] {
            assert_fix(text, fix(text, crosses_teams, false), expected);
        }
    }
}
