//! Each form of a section in `target update`: it copies exactly its elements, or stops with advice.

use std::fmt::Write;

use crate::sandbox::Sandbox;

#[derive(Clone, Copy)]
enum Outcome {
    Copies,
    Stops(&'static str),
    /// The compiler crashes on it.
    Unbuilt,
}
use Outcome::*;

const STEP: Outcome = Stops("clang dropped the step of");
const OFFSET: Outcome = Stops("clang does not record the offset that comes before the section");
const ROWS: Outcome = Stops("clang does not record enough to tell which rows");
const LOST: Outcome = Stops("clang left out the place or shape of a strided section");

/// A clause, the elements that it selects as a statement, and its outcome with clang 19 and 22.
/// `X(n)` and `Y(n)` loop `x` and `y` up to `n`, and `E` names an element.
const FORMS: &[(&str, &str, Outcome, Outcome)] = &[
    ("a[0:4:2]", "X(4) E(a[2 * x])", Copies, Copies),
    ("a[i:4:TWO]", "X(4) E(a[1 + 2 * x])", Copies, Copies),
    ("p[1:n > 1 ? 2 : 3:(1 + 2 * 3) - (1 << 2)]", "X(2) E(a[1 + 3 * x])", Copies, Copies),
    ("global_p[1:4:2u]", "X(4) E(a[1 + 2 * x])", Copies, Copies),
    ("a[1:n:2]", "X(3) E(a[1 + 2 * x])", Copies, Copies),
    ("a[0:n:2]", "X(3) E(a[2 * x])", STEP, Copies),
    ("a[1:4:ENUM_2]", "X(4) E(a[1 + 2 * x])", STEP, Copies),
    ("a[0:4:k]", "", STEP, STEP),
    ("p[i:n:k]", "", STEP, STEP),
    ("a[0:4:one]", "", STEP, STEP),
    ("a[0:4:1]", "X(4) E(a[x])", Copies, Copies),
    ("a[3:1:k]", "E(a[3])", Copies, Copies),
    ("a[0:n - 3:k]", "", Copies, Copies),
    ("a[names::two:names::two]", "X(2) E(a[2 + x])", Copies, Copies),
    ("a[':' - 57:n > 1 ? 2 : 3]", "X(2) E(a[1 + x])", Copies, Copies),
    ("reference[1:3:2]", "X(3) E(a[1 + 2 * x])", Copies, Copies),
    ("(*q)[1:3:2]", "X(3) E(a[1 + 2 * x])", Copies, Copies),
    ("(p + 1)[1:3:2]", "X(3) E(a[2 + 2 * x])", Copies, OFFSET),
    ("b[1:2:2]", "X(2) Y(10) E(b[1 + 2 * x][y])", Copies, Copies),
    ("b[1:2:2][0:10]", "X(2) Y(10) E(b[1 + 2 * x][y])", Copies, Copies),
    ("b[1:2:k][0:10]", "", STEP, STEP),
    ("b[1:2:2][2:3:k]", "X(2) Y(3) E(b[1 + 2 * x][2 + 2 * y])", Copies, Copies),
    ("b[i:n][2:n]", "X(3) Y(3) E(b[1 + x][2 + y])", Copies, Copies),
    ("b[0:2:k][2:3]", "X(2) Y(3) E(b[2 * x][2 + y])", Copies, Copies),
    ("b[1:2:k][2:3]", "", ROWS, ROWS),
    ("second_row[0:2:k][2:3]", "X(2) Y(3) E(b[1 + 2 * x][2 + y])", Copies, Copies),
    // Rows of twice the size would put this outside `b`, and shorter ones cannot hold it.
    ("b[6:1:k][3:7]", "Y(7) E(b[6][3 + y])", Copies, Copies),
    ("b[1:2:k][2:]", "X(2) Y(8) E(b[1 + 2 * x][2 + y])", Copies, Copies),
    ("b[1:2][2: :3]", "X(2) Y(3) E(b[1 + x][2 + 3 * y])", Copies, Copies),
    ("b[1:2][9: :3]", "X(2) E(b[1 + x][9])", Copies, Copies),
    ("b[1:2][1: :k]", "X(2) Y(5) E(b[1 + x][1 + 2 * y])", Copies, Copies),
    ("b[1:2][names::two]", "X(2) E(b[1 + x][2])", Copies, Copies),
    ("b[1:n:2][i]", "X(3) E(b[1 + 2 * x][1])", Copies, Copies),
    ("b[i][2:3:2]", "Y(3) E(b[1][2 + 2 * y])", Copies, OFFSET),
    ("pointers[1][2:3:2]", "Y(3) E(a[2 + 2 * y])", Copies, OFFSET),
    ("c[i][1:n][1:n]", "", OFFSET, OFFSET),
    ("plane[1:n][1:n]", "X(3) Y(3) E(c[1][1 + x][1 + y])", Copies, Copies),
    ("c[0][1:2][1:3]", "X(2) Y(3) E(c[0][1 + x][1 + y])", Copies, Copies),
    ("c[1:2][i][1:3]", "X(2) Y(3) E(c[1 + x][1][1 + y])", Copies, Copies),
    ("c[1:2][1: :2][3]", "X(2) Y(3) E(c[1 + x][1 + 2 * y][3])", Copies, Copies),
    ("vla[1:2:2][2:3:2]", "X(2) Y(3) E(b[1 + 2 * x][2 + 2 * y])", Copies, Copies),
    ("vla[1:2:2]", "X(2) Y(10) E(b[1 + 2 * x][y])", Copies, Copies),
    ("vla_3[1:2][2][1:3:2]", "X(2) Y(3) E(c[1 + x][2][1 + 2 * y])", Copies, Copies),
    ("s.v[1:3:2]", "X(3) E(s.v[1 + 2 * x])", Copies, Copies),
    ("s.v[1:3:k]", "", STEP, STEP),
    ("s.m[i][2:3:2]", "Y(3) E(s.m[1][2 + 2 * y])", Copies, Copies),
    ("s.m[1:2][2:3]", "X(2) Y(3) E(s.m[1 + x][2 + y])", LOST, Copies),
    ("holder.p[1:3:2]", "X(3) E(a[1 + 2 * x])", Copies, Copies),
    ("s.v[1:3:2], s.last", "X(3) E(s.v[1 + 2 * x]); E(s.last)", Copies, Copies),
    ("s.first, s.v[1:3:2]", "X(3) E(s.v[1 + 2 * x]); E(s.first)", Copies, LOST),
    ("s.first, b[1:2][2:3]", "", Unbuilt, LOST),
    ("a[1:3:2], b[1:2][2:3]", "X(3) E(a[1 + 2 * x]); X(2) Y(3) E(b[1 + x][2 + y])", Copies, Copies),
    ("pairs[1:3:2]", "X(3) E(pairs[1 + 2 * x].mapped)", Copies, Copies),
    ("pairs[1:3:k]", "", STEP, STEP),
];

const BEFORE: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define TWO 2
#define X(n) for (int x = 0; x < n; x++)
#define Y(n) for (int y = 0; y < n; y++)
#define E(element) element ^= -1
#define EACH(F) F(a) F(b) F(c) F(s) F(pairs)
#define FILL(object) memset(&object, 0xff, sizeof object);
#define CLEAR(object) memset(&object, 0, sizeof object);
#define CHECK(object) X(sizeof object) if (((char *)&object)[x]) return printf(#object " %d", x);
enum { ENUM_2 = 2 };
namespace names { int two = 2; }
int a[40], b[8][10], c[5][6][7], *global_p = a;
struct { int first, v[20], m[6][10], last; } s;
struct Pair { int mapped, other; } pairs[10];
#pragma omp declare mapper(Pair pair) map(pair.mapped)
int main(int, char **arguments) {
  int n = 3, k = 2, i = 1, one = 1, six = 6, seven = 7, ten = 10;
  int *p = a, (&reference)[40] = a, (*q)[40] = &a, *pointers[2] = {0, a};
  int (*second_row)[10] = &b[1], (*plane)[7] = c[i];
  auto vla = (int (*)[ten])b;
  auto vla_3 = (int (*)[six][seven])c;
  struct { int *p; } holder = {a};
  char *pair_bytes = (char *)pairs;
  EACH(FILL)
#pragma omp target enter data map(to : a, b, c, s, pair_bytes[0 : sizeof pairs])
  EACH(CLEAR)
  switch (atoi(arguments[1])) {
"#;

fn check_forms(clang: u32) {
    let forms = FORMS.iter().map(|it| (it.0, it.1, if clang == 19 { it.2 } else { it.3 }));
    let forms: Vec<_> = forms.filter(|(.., outcome)| !matches!(outcome, Unbuilt)).collect();
    let mut source = BEFORE.to_owned();
    for (index, (clause, elements, _)) in forms.iter().enumerate() {
        let update = format!("#pragma omp target update from({clause})");
        writeln!(source, "case {index}: {{\n{update}\n{elements}; break; }}").unwrap();
    }
    let sandbox = Sandbox::new();
    sandbox.write("a.cpp", source + "} EACH(CHECK) }");
    sandbox.run(&format!("env SIMRUN_CC=clang-{clang} simrun c++ -w a.cpp -o a")).success();
    assert_outcomes(&sandbox, forms.iter().map(|(clause, _, outcome)| (*clause, *outcome)));

    // Without a device there is nothing to copy, so nothing is wrong.
    let refused = forms.iter().position(|(clause, ..)| *clause == "a[0:4:k]").unwrap();
    sandbox.run(&format!("env OMP_TARGET_OFFLOAD=disabled ./a {refused}")).success();
}

/// Runs `./a` with the index of each form.
fn assert_outcomes<'a>(sandbox: &Sandbox, forms: impl Iterator<Item = (&'a str, Outcome)>) {
    let mut failures = String::new();
    for (index, (clause, outcome)) in forms.enumerate() {
        let ran = sandbox.run(&format!("env OMP_TARGET_OFFLOAD=mandatory ./a {index}"));
        let holds = match outcome {
            Stops(message) => ran.status == Some(1) && ran.stderr.contains(message),
            _ => ran.status == Some(0) && ran.stderr.is_empty(),
        };
        if !holds {
            writeln!(failures, "{clause}: {}", ran.shown()).unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn forms_from_clang_19() {
    check_forms(19);
}

#[test]
fn forms_from_clang_22() {
    check_forms(22);
}

#[test]
fn without_line_tables_the_sizes_decide_or_the_program_stops() {
    let source = "int b[8][10];\nint main(void) {\n#pragma omp target enter data map(to : b)
        #pragma omp target update from(b[1 : 2 : 2][2 : 3])\n}";
    let sandbox = Sandbox::new();
    sandbox.write("a.c", source);
    for clang in [19, 22] {
        let build = |source: &str| {
            sandbox.run(&format!("env SIMRUN_CC=clang-{clang} simrun cc {source} -o a")).success();
            sandbox.run("env ./a")
        };
        build("-g0 a.c").assert_fails(1, "compile with -g or -gline-tables-only");
        build("a.c").success();
        for name in ["of_bytes", "shapes", "with_offset"] {
            let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs");
            assert_eq!(build(&format!("-g0 '{folder}/strided_update_{name}.c'")).success(), "ok\n");
        }
    }
}

#[test]
fn a_lost_step_matters_only_if_something_is_mapped_or_must_be() {
    let sandbox = Sandbox::new();
    let run = |modifier: &str| {
        let update = format!("#pragma omp target update to({modifier} a[0 : 4 : k])");
        sandbox.write("a.c", format!("int a[8], k = 2;\nint main(void) {{\n{update}\n}}"));
        sandbox.run("simrun cc a.c -o a").success();
        sandbox.run("env ./a")
    };
    run("").success();
    run("present :").assert_fails(1, "the `present` modifier needs data that is not mapped");
}

const WRONG_SIZE: Outcome = Stops("it drops the step of a section");
const GAPS: Outcome = Stops("as one run of bytes, which cannot be that section");
const MISPLACED: Outcome = Stops("flang passes a wrong address");

/// `a`, `b` and `c` have explicit shapes, and `x`, `y` and `z` are allocatable.
const FORTRAN_FORMS: &[(&str, Outcome)] = &[
    ("a(2:8)", Copies),
    ("a(2:8:2)", WRONG_SIZE),
    ("b(:,2:3)", Copies),
    ("b(2:4,j)", Copies),
    ("b(2:4,2:3)", GAPS),
    ("c(2:4,i,j)", Copies),
    ("c(:,2:3,j)", Copies),
    ("s%v(2:8)", Copies),
    ("s%w(2:8)", Copies),
    ("x(-1:4)", Copies),
    ("x(i:)", Copies),
    ("x(2:8:2)", WRONG_SIZE),
    ("y(:,i:j)", Copies),
    ("y(2:4,j)", Copies),
    ("y(2:4,i:j)", GAPS),
    ("y(2,:)", GAPS),
    ("y(i,j)", MISPLACED),
    ("y(i:i,j:j)", Copies),
    ("z(:,:,j)", Copies),
    ("z(2:4,i,1)", Copies),
    ("z(2:4,i,j)", MISPLACED),
    ("z(2:4,i:i,j:j)", Copies),
];

#[test]
fn forms_from_flang() {
    let mut source = "
        type t
          integer :: first, v(20)
          integer, allocatable :: w(:)
        end type
        type(t) :: s
        integer :: a(40), b(10,8), c(7,6,5), i, j, form
        integer, allocatable :: x(:), y(:,:), z(:,:,:)
        character(8) :: word
        allocate(x(-2:37), y(10,8), z(7,6,5), s%w(20))
        a = 1; b = 1; c = 1; x = 1; y = 1; z = 1; s%v = 1; s%w = 1; i = 2; j = 3
        !$omp target enter data map(to: a, b, c, x, y, z, s%v, s%w)
        a = 0; b = 0; c = 0; x = 0; y = 0; z = 0; s%v = 0; s%w = 0
        call get_command_argument(1, word)
        read(word, *) form\n"
        .to_owned();
    for (index, (section, _)) in FORTRAN_FORMS.iter().enumerate() {
        let update = format!("!$omp target update from({section})");
        writeln!(source, "if (form == {index}) then\n{update}\n{section} = {section} - 1\nend if")
            .unwrap();
    }
    for array in ["a", "b", "c", "x", "y", "z", "s%v", "s%w"] {
        writeln!(source, "if (any({array} /= 0)) error stop 3").unwrap();
    }
    let sandbox = Sandbox::new();
    let built = sandbox.write("a.f90", source + "end").run("simrun fc a.f90 -o a");
    assert_eq!(built.status, Some(0), "{}", built.shown());
    assert_outcomes(&sandbox, FORTRAN_FORMS.iter().copied());
}
