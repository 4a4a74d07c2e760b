//! Finds a result that a kernel leaves in its own copy of a scalar, which the host then reads.
//!
//! A scalar that no clause names is firstprivate in a target region. The kernel gets only its value, and an
//! optimiser removes both the kernel's store and the host's load, so no check of accesses can see this. The
//! runtime knows which scalars a construct has passed in that way, and the source must show the rest. Any
//! source that leaves room for doubt gives no finding.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use simrun_events::findings::{
    ImplicitScalar, Kind, RawFinding, SourceFrame, SourcePlace, Variable,
};

use crate::place::locate;
use crate::source::{Source, is_name};
use crate::symbols::Symbols;
use crate::uses::{Use, UseKind};

/// Functions that are known to take a number by value, and statements that look like calls.
const READERS: &str = "if while switch return assert printf fprintf snprintf sqrt fabs abs isnan isfinite \
                       exp log pow min max fmin fmax real dble write";
/// MPI routines that read the buffer in their first argument.
const SENDERS: &str = "mpi_allreduce mpi_reduce mpi_send mpi_isend mpi_gather mpi_allgather";
/// The directives that let several threads run what they enclose, and those that make them take turns.
const PARALLEL: [&str; 4] = ["teams", "parallel", "loop", "simd"];
const ORDERED: [&str; 5] = ["atomic", "critical", "single", "master", "masked"];

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it.eq_ignore_ascii_case(word))
}

/// The finding that a suspicion turns out to be. If there is none, the error has the lines of all the
/// file's target regions that leave no result in any scalar.
pub fn confirm(raw: RawFinding, symbols: &mut Symbols) -> Result<RawFinding, Vec<u32>> {
    // This runs for correct programs too, and reading debug information takes long.
    let construct = raw.construct.clone().unwrap_or_default();
    let place = match Path::new(&construct.file).exists() {
        true => construct,
        false => locate(&construct, symbols.stack(&raw.callers).iter()),
    };
    let source = Source::read(&place.file).ok_or(Vec::new())?;
    finding(&raw, place, &source).ok_or_else(|| lines_without_results(&source))
}

fn lines_without_results(source: &Source) -> Vec<u32> {
    let has_no_result = |start: &usize| {
        let region = *start..source.end_of(*start);
        let names = region.clone().map(|at| source.text(at)).filter(|it| is_name(it));
        let scalar = |name| Scalar { source, name, declaration: None, region: region.clone() };
        !BTreeSet::from_iter(names).into_iter().any(|name| scalar(name).holds_result())
    };
    let is_region = |at: &usize| {
        source.tokens[*at].has(&["target"])
            && !source.tokens[*at].has(&["declare", "data", "update", "end"])
    };
    let regions = (0..source.tokens.len()).filter(is_region).filter(has_no_result);
    regions.flat_map(|at| source.tokens[at].lines.clone()).collect()
}

fn finding(raw: &RawFinding, place: SourcePlace, source: &Source) -> Option<RawFinding> {
    let SourcePlace { file, line } = place;
    let region = source.target_region(line)?;
    let (scalar, read) =
        raw.implicit_scalars.iter().find_map(|ImplicitScalar { name, declared_at }| {
            let declaration = source.on_line((*declared_at)?).find(|at| source.text(*at) == name);
            let scalar = Scalar { source, name, declaration, region: region.clone() };
            let read = scalar.holds_result().then(|| scalar.next_read())??;
            Some((scalar, &source.tokens[read]))
        })?;
    let name = scalar.name;
    let place = SourceFrame {
        file: Some(file.clone()),
        line: Some(read.lines.start),
        column: Some(read.column),
        ..SourceFrame::default()
    };
    Some(RawFinding {
        source_stack: vec![place],
        construct: Some(SourcePlace { file, line }),
        device: raw.device,
        callers: raw.callers.clone(),
        variable: Some(Variable { name: Some(name.into()), ..Variable::default() }),
        notes: vec!["a scalar that no clause names is firstprivate in a target region".into()],
        help: scalar.fix(),
        ..RawFinding::new(
            Kind::StaleRead,
            format!(
                "the host reads an old value of `{name}`: the kernel changed only its own copy"
            ),
        )
    })
}

struct Scalar<'a> {
    source: &'a Source,
    name: &'a str,
    /// Its token where it is declared, if that is in this file.
    declaration: Option<usize>,
    /// The tokens of the target construct.
    region: Range<usize>,
}

impl Scalar<'_> {
    fn uses(&self) -> Vec<Use<'_>> {
        self.source.uses(self.name, self.region.clone())
    }

    fn is_in_clause(&self, directive: usize, clauses: &[&str]) -> bool {
        let names_it = |list: &[String]| list.iter().any(|word| word == self.name);
        let mut parts = self.source.tokens[directive].parts();
        parts.any(|(clause, list)| {
            (clauses.is_empty() || clauses.contains(&clause)) && names_it(list)
        })
    }

    fn is_in_any_clause(&self, clauses: &[&str]) -> bool {
        self.region.clone().any(|at| self.is_in_clause(at, clauses))
    }

    /// Whether the kernel reduces into it, or gives it a value for which the kernel itself has no use.
    fn holds_result(&self) -> bool {
        let (source, uses) = (self.source, self.uses());
        let is_set = |it: &Use| {
            let at = it.target.start;
            let is_statement = it.kind != UseKind::OtherWrite
                || source.starts_statement(at) && source.text(at + 1) == "=";
            it.writes() && is_statement && source.text(at - 1) != "do"
        };
        let statements = uses.iter().filter(|it| is_set(it)).map(|it| it.target.start);
        let statements: Vec<_> = statements.map(|at| at..source.end_of_expression(at)).collect();
        let is_part_of_one =
            |it: &Use| statements.iter().any(|tokens| tokens.contains(&it.target.start));
        !statements.is_empty()
            && uses.iter().all(|it| it.is_whole() && it.kind != UseKind::Declaration)
            && !self.is_in_any_clause(&["private", "firstprivate", "linear"])
            && (uses.iter().all(is_part_of_one) || self.is_in_any_clause(&["reduction"]))
    }

    /// The token at which the host next uses it, if that is a read.
    fn next_read(&self) -> Option<usize> {
        let source = self.source;
        let function = source.function_around(self.region.start)?;
        let scope = self.declaration.filter(|at| function.contains(at) && *at < self.region.start);
        let is_private =
            scope.is_some_and(|declaration| !self.may_have_alias(declaration, &function));
        let end =
            scope.and_then(|at| source.end_of_block(at)).unwrap_or(usize::MAX).min(function.end);
        let is_loop = |at: &usize| matches!(source.text(*at), "for" | "while" | "do");
        let loops = (function.start..self.region.start).filter(is_loop);
        let loops: Vec<_> =
            loops.map(|at| at..source.end_of(at)).filter(|it| it.end >= self.region.end).collect();
        // The statement that starts here has been passed if it may or may not run.
        let mut optional_until = 0;
        for at in self.region.end..=end {
            let condition = loops
                .iter()
                .rev()
                .filter(|it| it.end == at)
                .find_map(|it| self.in_condition(it.start));
            if let Some(read) =
                condition.or(source.use_at(at).filter(|it| it.0.name == self.name).map(|_| at))
            {
                let is_compiled = source.is_compiled_with(self.region.end - 1, at.min(end - 1));
                return (is_compiled && self.is_read(read)).then_some(read);
            }
            if at == function.end && scope.is_some_and(|it| self.goes_to_caller(it, &function)) {
                return source.is_compiled_with(self.region.end - 1, at - 1).then_some(at - 1);
            }
            let is_jump =
                is_among("break continue goto go throw exit cycle stop else case", source.text(at))
                    || source.text(at) == "return"
                        && !source.texts(at..source.end_of_expression(at)).contains(&self.name);
            if source.text(at) == "if" {
                optional_until = optional_until.max(source.end_of_if(at));
            }
            let may_change_it = source.may_be_macro(at)
                && source.starts_statement(at)
                && !source.texts(at..source.end_of_expression(at)).contains(&self.name)
                || !is_private && source.text(at) == ";" && source.text(at - 1) != "do"
                || at < end && self.is_in_clause(at, &[]);
            if is_jump && at >= optional_until || may_change_it {
                return None;
            }
        }
        None
    }

    /// Whether it is the result of a Fortran function, or an argument that is there for a result.
    fn goes_to_caller(&self, declaration: usize, function: &Range<usize>) -> bool {
        let source = self.source;
        let head = source.texts(function.start..source.end_of_expression(function.start));
        let attributes = source.texts(source.start_of_statement(declaration)..declaration);
        let is_result = head.starts_with(&["function", self.name])
            || head.windows(3).any(|it| it == ["result", "(", self.name]);
        let is_output =
            attributes.windows(3).any(|it| matches!(it, ["intent", "(", "out" | "inout"]));
        source.is_fortran && source.text(function.end - 1) == "end" && (is_result || is_output)
    }

    /// Whether other code could change it without its name.
    fn may_have_alias(&self, declaration: usize, function: &Range<usize>) -> bool {
        let source = self.source;
        let statement = source.texts(source.start_of_statement(declaration)..declaration);
        let is_shared = |word: &&str| is_among("target pointer save common volatile", word);
        let takes_address = |at: usize| match source.texts(at..at + 4)[..] {
            ["&", name, ..] | ["&", _, "=", name] if name == self.name => true,
            ["[", "&", ..] => true,
            _ => false,
        };
        statement.iter().any(is_shared)
            || (declaration - 1..self.region.start).any(takes_address)
            || source.is_fortran && source.text(function.end) == "contains"
    }

    /// Where the loop that starts at a token tests it before each round.
    fn in_condition(&self, start: usize) -> Option<usize> {
        let source = self.source;
        let opening = (start + 1..start + 3).find(|at| source.text(*at) == "(")?;
        let first = match source.text(opening - 1) {
            "for" => source.end_of_expression(opening + 1),
            "while" => opening,
            _ => return None,
        };
        (first..source.skip(opening))
            .find(|at| source.use_at(*at).is_some_and(|it| it.0.name == self.name))
    }

    fn is_read(&self, at: usize) -> bool {
        let source = self.source;
        let Some((found, _)) = source.use_at(at).filter(|it| it.0.is_whole()) else { return false };
        let statement = source.texts(source.start_of_statement(at)..at);
        let start = at - usize::from(source.text(at - 1) == "&");
        // The name before the bracket in which it is a whole argument.
        let is_argument =
            matches!(source.text(start - 1), "(" | ",") && matches!(source.text(at + 1), ")" | ",");
        let opening = (0..start).rfind(|it| source.text(*it) == "(" && source.skip(*it) > at);
        let callee =
            opening.filter(|_| is_argument).map(|it| source.text(it - 1)).filter(|it| is_name(it));
        if callee.is_some_and(|it| is_among(SENDERS, it)) && opening == Some(start - 1) {
            return true;
        }
        let is_by_value = |callee: &str| {
            is_among(READERS, callee)
                || ["ASSERT_", "EXPECT_"].iter().any(|start| callee.starts_with(start))
                || source.is_c && !callee.starts_with(char::is_uppercase)
        };
        !matches!(found.kind, UseKind::Assignment | UseKind::Declaration)
            && start == at
            && callee.is_none_or(is_by_value)
            && !statement.iter().any(|word| is_among("sizeof decltype typeof void read >> &", word))
    }

    fn fix(&self) -> Option<String> {
        let (source, name, uses) = (self.source, self.name, self.uses());
        let line = source.tokens[self.region.start].lines.start;
        let map = format!("add `map(tofrom: {name})` to the directive at line {line}");
        let is_racy = |it: &Use| {
            let around = |names| source.directives_around(it.target.start, names).into_iter();
            let mut parallel = around(&PARALLEL).filter(|at| self.region.contains(at));
            parallel.any(|at| !self.is_in_clause(at, &["reduction", "lastprivate"]))
                && around(&ORDERED).next().is_none()
        };
        if !uses.iter().filter(|it| it.writes()).any(is_racy) {
            return Some(map);
        }
        // With only the map, the kernel's threads would race.
        let UseKind::Update(operator) = uses[0].kind else { return None };
        let is_combined = source.tokens[self.region.start].has(&PARALLEL);
        let also = if is_combined { String::new() } else { format!(", and {map}") };
        uses.iter().all(|it| it.kind == uses[0].kind).then(|| {
            format!("add `reduction({operator}: {name})` to each directive whose teams or threads share `{name}`{also}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the host reads a result in `x`, in a function with this code before and after the region.
    fn is_found(before: &str, kernel: &str, after: &str) -> bool {
        let text = format!(
            "int f(int n) {{ int x = 0; {before}\n#pragma omp target\n{{ {kernel} }}\n{after}\n}}"
        );
        is_found_in(&Source::new(&text, false))
    }

    fn is_found_in(source: &Source) -> bool {
        let start = source.tokens.iter().position(|it| it.has(&["target"])).unwrap();
        let declaration = source.tokens.iter().position(|it| it.text == "x");
        let scalar = Scalar { source, name: "x", declaration, region: start..source.end_of(start) };
        scalar.holds_result() && scalar.next_read().is_some()
    }

    #[test]
    fn a_result_is_a_value_that_the_kernel_does_not_use() {
        for kernel in ["x = 1;", "for (;;) x += n;", "x += n; x = sqrt(x);", "if (n > x) x = n;"] {
            assert!(is_found("", kernel, "return x;"), "{kernel}");
        }
        let private = "\n#pragma omp parallel private(x)\nx = 1;";
        for kernel in
            ["n = x;", "x = 1; n = x;", "while (x--) {}", "int x = 1; x = 2;", "s.x = 1;", private]
        {
            assert!(!is_found("", kernel, "return x;"), "{kernel}");
        }
    }

    #[test]
    fn only_regions_that_may_hold_a_result_are_left_to_ask_about() {
        let regions = ["a[0] = x;", "x += 1;", "{ int t = x; a[t] = 0; }", "y = x;"];
        let text = regions.map(|body| format!("#pragma omp target\n{body}\n")).concat();
        assert_eq!(lines_without_results(&Source::new(&text, false)), [1, 5]);
    }

    #[test]
    fn the_hosts_next_use_must_be_a_read_that_can_follow() {
        for (before, after) in [
            ("", "g(); if (n) return 0; printf(\"%d\", x);"),
            ("while (x < 3) {", "n++; }"),
            ("do {", "} while (x < 3);"),
            ("if (n) {", "} x = x + 1;"),
            ("", "MPI_Allreduce(&x, &n, 1);"),
            ("", "\n#ifdef A\ng();\n#endif\nreturn x;"),
        ] {
            assert!(is_found(before, "x = 1;", after), "{after}");
        }
        for (before, after) in [
            ("", "x = 2; return x;"),
            ("", "g(&x); return x;"),
            ("", "g(x); return x;"),
            ("", "RESET(); return x;"),
            ("", "return sizeof(x);"),
            ("", "return 0; } int g(int x) { return x;"),
            ("int *p = &x;", "*p = 2; return x;"),
            ("if (n) {", "} else { return x; }"),
            ("if (n) {", "return 0; } return x;"),
            ("for (x = 0; n;) {", "}"),
            ("", "\n#ifdef A\nreturn x;\n#endif"),
            ("", "\n#pragma omp target map(from: x)\ng();\nreturn x;"),
        ] {
            assert!(!is_found(before, "x = 1;", after), "{after}");
        }
    }

    #[test]
    fn fortran_is_read_alike() {
        let program = |before: &str, after: &str| {
            let region = "!$omp target\nx = 1\n!$omp end target";
            is_found_in(&Source::new(
                &format!("program p\ninteger :: x\n{before}\n{region}\n{after}\nend program"),
                true,
            ))
        };
        assert!(program("", "call g()\nif (n > 0) then\nstop\nend if\nprint *, x"));
        assert!(program("do while (x < 3)", "end do"));
        assert!(!program("", "call g(x)\nprint *, x"));
        assert!(!program("", "read (*, *) x"));
        assert!(!program("if (n > 0) then", "else\nprint *, x\nend if"));
    }

    #[test]
    fn the_caller_reads_what_a_fortran_procedure_returns() {
        let function = |head: &str, after: &str| {
            let region = "!$omp target\nx = 1\n!$omp end target";
            let source =
                Source::new(&format!("function {head}\n{region}\n{after}\nend function"), true);
            let start = source.tokens.iter().position(|it| it.has(&["target"])).unwrap();
            let declaration = (0..start).rfind(|at| source.text(*at) == "x");
            let region = start..source.end_of(start);
            Scalar { source: &source, name: "x", declaration, region }.next_read().is_some()
        };
        for head in ["f() result(x)\nreal :: x", "x()\nreal :: x", "f(x)\nreal, intent(out) :: x"] {
            assert!(function(head, ""), "{head}");
            assert!(!function(head, "x = 2"), "{head}");
        }
        assert!(!function("f()\nreal :: x", "") && !function("f(x)\nreal, value :: x", ""));
    }
}
