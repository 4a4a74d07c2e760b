//! The likely fix for a race between two threads of a kernel.
//!
//! A sum that lacks a `reduction` and a loop's index that lacks `private` make the same accesses, so
//! only the source can tell them apart. Each fix is given only for a shape of source for which it is
//! right, and any other shape gets none.

use super::{EXCLUSIVE, Race, is_parallel_index};
use crate::source::{Source, Token, is_name};
use crate::spelling::Language;
use crate::uses::{Use, UseKind};

impl Race<'_> {
    pub(super) fn fix(&self) -> Option<String> {
        let (source, scope) = (self.source, self.sharing_directive());
        let tokens = scope.map(|scope| scope..source.end_of(scope));
        // If the other access lies elsewhere, the uses in here do not tell the whole story.
        let other = &source.tokens[self.other?];
        let is_local = match &tokens {
            Some(tokens) => tokens.contains(&self.other?),
            // An optimiser gives the directive's line to a load that it moves out of the loop.
            None => other.lines == source.tokens[self.write].lines || other.is_loop_directive(),
        };
        let statement = self.write..source.end_of_expression(self.write);
        let uses = source.uses(self.name, tokens.unwrap_or(statement));
        // A shared scalar may be the index that has led two threads to one element.
        if !is_local || !uses.iter().all(Use::is_whole) && self.on_shared_scalar().is_some() {
            return None;
        }
        if uses.first()?.is_update() && uses.iter().all(Use::is_update) {
            return self.combination(&uses, scope.is_some());
        }
        let fix = self.private_copy(scope?, &uses).or_else(|| self.ordering());
        fix.or_else(|| self.separation(&uses))
    }

    /// The fix for a variable that is only updated.
    fn combination(&self, uses: &[Use], has_directive: bool) -> Option<String> {
        let (source, name) = (self.source, self.name);
        if self.repeats_loop() {
            return None;
        }
        if let UseKind::Update(operator) = uses[0].kind
            && has_directive
            && uses.iter().all(|it| it.is_whole() && it.kind == uses[0].kind)
        {
            let sharers = match self.is_openacc() {
                true => "loop whose iterations",
                false => "directive whose teams or threads",
            };
            return Some(format!(
                "add `reduction({operator}: {name})` to each {sharers} share `{name}`"
            ));
        }
        // A maximum needs `atomic compare`, which not every compiler has, unless it is Fortran's `max`.
        let can_be_atomic = |it: &Use| match it.kind {
            UseKind::Update("max" | "min") => {
                source.is_fortran
                    && source.text(it.target.end + 1).starts_with('m')
                    && source.text(it.target.end + 2) == "("
            }
            kind => !matches!(kind, UseKind::Update("&&" | "||")),
        };
        let atomic = self.directive("atomic");
        uses.iter()
            .all(can_be_atomic)
            .then(|| format!("put `{atomic}` before each update of `{name}`"))
    }

    /// Whether all teams, or all threads, run the whole of a loop around the write. Then a directive that
    /// shares it out is missing, and making the updates safe would only count each several times.
    fn repeats_loop(&self) -> bool {
        let (source, around) = (self.source, self.directives_around(self.write));
        let has = |names: &[&str]| around.iter().any(|at| source.tokens[*at].has(names));
        let before = around.first().map_or(self.write, |at| *at)..self.write;
        let is_loop_around =
            |at: usize| matches!(source.text(at), "for" | "do") && source.end_of(at) > self.write;
        let asks = |routine| {
            source.texts(before.start..source.end_of_expression(self.write)).contains(&routine)
        };
        let by_teams = self.facts.crosses_teams
            && has(&["teams"])
            && !has(&["distribute", "loop"])
            && !asks("omp_get_team_num");
        let by_threads =
            has(&["parallel"]) && !has(&["for", "do", "loop"]) && !asks("omp_get_thread_num");
        (by_teams || by_threads) && before.clone().any(is_loop_around)
    }

    /// The fix for a variable of which each thread needs its own.
    fn private_copy(&self, scope: usize, uses: &[Use]) -> Option<String> {
        let (source, name) = (self.source, self.name);
        // The clause must go on the innermost directive, or the threads of that would still share a copy.
        let last = uses.last()?.target.start;
        let around = self.directives_around(uses[0].target.start);
        let directive = &source.tokens[around.into_iter().rfind(|at| source.end_of(*at) > last)?];
        let is_listed = directive.parts().any(|(_, list)| list.iter().any(|it| it == name));
        let instead = if is_listed { ", in place of the clause that names it now" } else { "" };
        let line = directive.lines.start;
        self.is_temporary(scope, uses)
            .then(|| format!("add `private({name})` to the directive at line {line}{instead}"))
    }

    /// Whether each thread or iteration gives the variable a value before it uses that.
    fn is_temporary(&self, scope: usize, uses: &[Use]) -> bool {
        let (source, first) = (self.source, &uses[0]);
        let is_read = |it: &&Use| it.kind != UseKind::Assignment && !it.is_update();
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
        let is_reduced = |directive: usize| {
            let mut clauses = source.tokens[directive].parts();
            source.tokens[directive].has(&["parallel", "simd", "loop"])
                && clauses.any(|(clause, list)| {
                    clause == "reduction" && list.iter().any(|it| it == self.name)
                })
        };
        let mut around_writes = uses
            .iter()
            .filter(|it| it.writes())
            .flat_map(|it| self.directives_around(it.target.start));
        let is_shared_out = around_writes.any(|it| !around_read.contains(&it) && !is_reduced(it));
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
        // Not all threads would reach a barrier in one branch, in a task or in a section.
        let is_in_the_way =
            |it: &Token| it.text == "else" || it.has(&["barrier", "task", "section"]);
        let is_blocked = source.tokens[first..second].iter().any(is_in_the_way)
            || source
                .directives_around(first, &EXCLUSIVE)
                .iter()
                .any(|it| source.end_of(*it) > second || source.tokens[*it].has(&["task"]));
        let barrier = self.directive("barrier");
        (team.text == "omp" && team.has(&["parallel"]) && !is_blocked && self.facts.writes != [true; 2]).then(|| format!(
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
        let language = if self.source.is_fortran { Language::Fortran } else { Language::C };
        language.directive(&format!("{} {name}", if self.is_openacc() { "acc" } else { "omp" }))
    }
}

/// Whether the expression that starts at a token is one literal.
fn is_constant(source: &Source, at: usize) -> bool {
    let tokens = source.texts(at..source.end_of_expression(at));
    let mut value = tokens.into_iter().take_while(|it| *it != ",");
    value.all(|it| !is_name(it) || matches!(it, "true" | "false"))
}

#[cfg(test)]
mod tests {
    use simrun_events::findings::KernelRace;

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
    fn the_directives_decide_where_a_clause_goes_and_whether_it_helps() {
        let sum = "for (i = 0; i < 9; i++)\ns += i; // W";
        let by_hand = "for (i = omp_get_thread_num(); i < 9; i += 4)\ns += i; // W";
        let inner =
            |clause| format!("#pragma omp parallel for {clause}\nfor (j = 0; j < 9; j++) s += j;");
        let row = |clause| {
            format!("for (i = 0; i < 9; i++) {{\ns = 0; // W\n{}\na[i] = s;\n}}", inner(clause))
        };
        let temporary =
            "{\n#pragma omp parallel for\nfor (i = 0; i < 9; i++) {\nt = i; // W\na[i] = t;\n}}";
        let reset =
            "{\ns = 0; // W\n#pragma omp for\nfor (i = 0; i < 9; i++) s += i;\na[0] = s;\n}";
        for (directive, body, expected) in [
            ("target teams", &*format!("#pragma omp parallel for\n{sum}"), ""),
            ("target parallel", sum, ""),
            ("target parallel", by_hand, "reduction(+: s)"),
            (
                "target teams distribute",
                &row("reduction(+ : s)"),
                "private(s)` to the directive at line 1",
            ),
            ("target teams", temporary, "private(t)` to the directive at line 3"),
            ("target parallel", reset, ""),
        ] {
            let text = format!("#pragma omp {directive}\n{body}");
            assert_fix(&text, fix(&text, true, true), expected);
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
            (&by_master.replace("master", "task"), false, ""),
        ] {
            assert_fix(text, fix(text, crosses_teams, false), expected);
        }
    }
}
