//! `--check` on the buffers that a program hands to the C library, to the streams of C++ and to BLAS.

use crate::sandbox::{Ran, Sandbox};

/// Runs a program that `tests/libraries/footprint.h` explains, first as it is, and then with the `victim`
/// among each call's reads made stale. Every call whose mask of reads is not `0` must then be found.
pub fn assert_each_call_is_checked(
    sandbox: &Sandbox,
    source: &str,
    victim: &str,
    run: impl Fn(&str) -> Ran,
) {
    run("").assert_prints(0, "");
    let ran = run(victim);
    let reads = |line: &str| {
        let (name, rest) = line.trim_start().split_once('(').unwrap_or_default();
        ["CALL", "MPI", "BLAS", "WITH"].contains(&name) && !rest.starts_with("0,")
    };
    let expected = (1..).zip(source.lines()).filter(|it| reads(it.1));
    let expected: Vec<_> =
        expected.map(|(number, _)| ("stale-read".to_owned(), Some(number))).collect();
    let findings = sandbox.report("report.json").findings;
    let mut found: Vec<_> = findings.iter().map(|it| (it.kind.to_string(), it.line)).collect();
    found.sort();
    assert!(!expected.is_empty() && found == expected, "{found:?}\n{expected:?}\n{}", ran.shown());
}

fn check(compiler: &str, program: &str, flags: &str, victim: &str) {
    let (sandbox, program) = (Sandbox::new(), format!("libraries/{program}"));
    let build = format!("simrun {compiler} --check -g -w {program} {flags} -o app");
    sandbox.copy("tests/libraries").run(&build).success();
    let run = |mode: &str| {
        sandbox.run(&format!("timeout 120 simrun exec --report report.json ./app {mode}"))
    };
    assert_each_call_is_checked(&sandbox, &sandbox.read(&program), victim, run);
}

#[test]
fn the_c_library() {
    check("cc", "c_library.c", "-O0", "last");
}

#[test]
fn the_fortified_c_library_through_read_only_imports() {
    check("cc", "c_library.c", "-O2 -D_FORTIFY_SOURCE=3 -fno-plt -Wl,-z,now,-z,relro", "first");
}

#[test]
fn the_streams_of_cxx() {
    check("c++", "streams.cpp", "-O0", "first");
    check("c++", "streams.cpp", "-O2", "last");
}

#[test]
fn blas() {
    check("cc", "blas.c", "-Wl,--as-needed -lblas", "last");
}

/// A configure check asks whether a function links, and a program may mean something else by its name.
#[test]
fn the_hooks_do_not_change_what_links() {
    let sandbox = Sandbox::new();
    for name in ["MPI_Send", "dgemm_"] {
        sandbox.write("probe.c", format!("char {name}(); int main(void) {{ return {name}(); }}"));
        sandbox.run("simrun cc --check -w probe.c").assert_fails(1, name);
    }
    sandbox.write("own.c", "int getline(int a) { return a + 1; } int MPI_Send(void) { return 2; }");
    let main = "int getline(int), MPI_Send(void); double ddot_();
        int main(void) {
          int one = 1;
          double x = 3;
        #pragma omp target map(x)
          x++;
          return getline(1) + MPI_Send() + ddot_(&one, &x, &one, &x, &one) != 20;
        }";
    sandbox.write("app.c", main).run("gcc -w -shared -fPIC own.c -o libown.so").success();
    sandbox
        .run("simrun cc --check -w app.c -L. -lown -l:libblas.a -Wl,-rpath,$ORIGIN -o app")
        .success();
    sandbox.run("./app").success();
}
